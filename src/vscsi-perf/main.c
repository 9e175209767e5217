/* vscsi-perf: a load generator for vhost-user-scsi and vhost-user-blk back ends. */
#include <stdlib.h>

#include "run.h"

int main(int argc, char **argv)
{
	struct options options;
	struct run run = { .options = &options, .report = stdout, .messages = stderr };
	bool succeeded;

	options_parse(&options, argc, argv);
	succeeded = run_and_report(&run);
	options_free(&options);
	return succeeded ? EXIT_SUCCESS : EXIT_FAILURE;
}
