/* vscsi-perf: a load generator for vhost-user-scsi and vhost-user-blk back ends. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "run.h"

static int open_vms(struct run *run, struct error *error)
{
	const struct options *options = run->options;
	struct vm *vm = run->vms;
	struct error cause;

	for (const struct job *job = options->jobs; job < options->jobs + options->job_count;
	     job++) {
		for (unsigned i = 0; i < job->socket_count; i++, vm++) {
			vm->job = job;
			vm->socket_path = job->sockets[i];
			if (vm_open(vm, scramble(scramble(options->seed) + (vm - run->vms)),
				    &cause))
				return vm_blame(vm, &cause, error);
		}
	}
	return 0;
}

int main(int argc, char **argv)
{
	struct options options;
	struct run run = { .options = &options };
	struct error error;
	int result;

	options_parse(&options, argc, argv);
	raise_limit(RLIMIT_NOFILE); /* each VM takes about a dozen */
	run.vms = xalloc(options.socket_count * sizeof(*run.vms));
	result = open_vms(&run, &error) ?: run_execute(&run, &error);
	if (!result) {
		report_print(&run);
		if (fflush(stdout))
			result = fail(&error, EIO, "cannot write the report: %m");
	}
	if (result)
		fprintf(stderr, "vscsi-perf: %s\n", error.text);

	workers_free(&run);
	for (unsigned i = 0; i < options.socket_count; i++)
		vm_close(&run.vms[i]);
	free(run.vms);
	options_free(&options);
	return result ? EXIT_FAILURE : EXIT_SUCCESS;
}
