/* A VM's memory, mapped into the daemon. Changed only while none of its queues runs. */
#pragma once

#include <sys/types.h>

#include "protocol.h"
#include "vscsi/mem.h"

#define MAX_GUEST_REGIONS 256

struct guest_memory {
	struct mem_table table;
	struct guest_region *regions[MAX_GUEST_REGIONS]; /* in step with the table's */
	bool dma_refused;
	bool discards; /* the VM gives pages back to the host, so no drive may keep any */
};

/* Control. */
int guest_memory_add(struct guest_memory *memory, const struct vhost_region *region, int fd,
		     struct error *error);

/* Control, waits. */
int guest_memory_remove(struct guest_memory *memory, const struct vhost_region *region,
			struct error *error);
int guest_memory_replace(struct guest_memory *memory, const struct vhost_region *regions,
			 const int *fds, unsigned count, struct error *error);
void guest_memory_clear(struct guest_memory *memory);

/* Control, waits. Queues may be running. After a failure, requests go through bounce buffers. */
int guest_memory_enable_dma(struct guest_memory *memory, struct error *error);

/* Control. True if pinned pages have been discarded. New requests are then bounced. */
bool guest_memory_notice_discards(struct guest_memory *memory);
bool guest_memory_is_pinned_in_vain(const struct guest_memory *memory);

/* Control, waits. */
void guest_memory_unpin(struct guest_memory *memory);

/* A range of the front end's addresses, if it lies in one region. */
void *guest_memory_at(const struct guest_memory *memory, uint64_t user_address, uint64_t bytes);
