#include "inflight.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define INFLIGHT_VERSION 2

_Static_assert(sizeof(struct inflight_entry) == 16 && offsetof(struct inflight_entry, next) == 6,
	       "a stored layout");

int inflight_create_file(struct vhost_inflight_area *area, struct error *error)
{
	int fd = memfd_create("vscsid-inflight", MFD_CLOEXEC | MFD_ALLOW_SEALING);

	area->bytes = area->queue_count * inflight_queue_bytes(area->queue_size);
	area->file_offset = 0;
	if (fd < 0 || ftruncate(fd, area->bytes) ||
	    fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)) {
		error_set(error, "Cannot create in-flight records: %m.");
		close_if_open(fd);
		return -ENOMEM;
	}
	return fd;
}

/* The last daemon may have died between showing a batch to the guest and crossing it off. */
static void end_last_batch(inflight_t *records, unsigned ring_size, uint16_t used_index)
{
	unsigned count = MIN((uint16_t)(used_index - records->used_index), ring_size);

	for (uint16_t head = records->last_batch_head; count-- && head < ring_size;
	     head = records->entries[head].next)
		inflight_end(records, head);
}

struct survivor {
	uint64_t order;
	uint16_t head;
};

static int compare_order(const void *a, const void *b)
{
	uint64_t first = ((const struct survivor *)a)->order;
	uint64_t second = ((const struct survivor *)b)->order;

	return (first > second) - (first < second);
}

int inflight_recover(inflight_t *records, unsigned ring_size, uint16_t used_index, uint16_t *heads,
		     struct error *error)
{
	unsigned version = records->version, count = 0;
	struct survivor *survivors;

	if (version > INFLIGHT_VERSION)
		return fail(error, EPROTO, "Its in-flight records have the unknown version %u.",
			    version);
	if (version)
		end_last_batch(records, ring_size, used_index);
	for (unsigned head = 0; head < ring_size; head++) {
		if (version == 0 || !records->entries[head].in_flight)
			inflight_end(records, head);
		else if (version == 1)
			records->entries[head].note = INFLIGHT_NOTE_UNKNOWN;
	}
	/* Also in fresh records: after a migration the ring does not start at 0. */
	records->used_index = used_index;
	records->size = ring_size;
	records->version = INFLIGHT_VERSION;

	survivors = xalloc(ring_size * sizeof(*survivors));
	for (unsigned head = 0; head < ring_size; head++)
		if (records->entries[head].in_flight)
			survivors[count++] =
				(struct survivor){ records->entries[head].order, head };
	qsort(survivors, count, sizeof(*survivors), compare_order);
	for (unsigned i = 0; i < count; i++)
		heads[i] = survivors[i].head;
	free(survivors);
	return count;
}
