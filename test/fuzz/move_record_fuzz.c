/* The line of a .moved file. The input is tried as it is, and as changes to a valid line. */
#include <stdlib.h>
#include <string.h>

#include "bdev/move_record.h"

static void check(const char *line)
{
	struct move_record record = { 0 };

	if (!move_record_parse(line, &record))
		return;
	if ((record.staleness != NOT_STALE && record.staleness != STALE_MOVED_AWAY &&
	     record.staleness != STALE_INCOMPLETE) ||
	    record.identity.unmap_zeroes > record.identity.can_unmap || record.identity.read_only ||
	    strnlen(record.other, NAME_BYTES) == NAME_BYTES || !strstr(line, record.other))
		abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
	char changed[UINT8_MAX + 2] = "1 M 00000000-0000-0000-0000-000000000001 "
				      "00000000-0000-0000-0000-000000000002 3 other";
	char *line = strndup((const char *)data, bytes);

	check(line);
	free(line);
	for (size_t at = 0; at + 1 < bytes; at += 2)
		changed[data[at]] = (char)data[at + 1];
	line = xstrdup(changed); /* so that a read past its end is seen */
	check(line);
	free(line);
	return 0;
}
