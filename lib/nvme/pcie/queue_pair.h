/* An I/O queue on a drive's rings. */
#pragma once

#include "data_pointer.h"
#include "nvme/queue.h"

#define NVME_STAGED_COMMANDS 32

struct nvme_queue_pair {
	struct nvme_queue queue;
	uint32_t staged_count;
	uint32_t unreleased; /* completions that we have read, and the drive may not yet reuse */
	struct nvme_rings rings;
	alignas(CACHE_LINE) struct nvme_command
		staged[NVME_STAGED_COMMANDS]; /* not yet in the ring */
	struct nvme_memory list_memory;
	struct nvme_list *lists; /* one for each slot */
};

static inline struct nvme_queue_pair *nvme_pair_of(struct nvme_queue *queue)
{
	return container_of(queue, struct nvme_queue_pair, queue);
}

/* Both block. The caller sets up `queue` first, and allocates the rings. */
int nvme_pair_init(struct nvme_queue_pair *pair, struct error *error);
void nvme_pair_free(struct nvme_queue_pair *pair);

void nvme_pair_clear(struct nvme_queue_pair *pair); /* while it is paused */
