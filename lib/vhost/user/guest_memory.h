/* A VM's memory, mapped into the daemon. Changed only while none of its queues runs. */
#pragma once

#include <sys/types.h>

#include "vhost/protocol.h"
#include "vscsi/mem.h"

#define MAX_GUEST_REGIONS 256

struct guest_memory {
	struct mem_table table;
	struct guest_region *regions[MAX_GUEST_REGIONS]; /* in step with the table's */
	bool has_retired_steps;				 /* which wait for the requests in flight */
	uint64_t next_pin_ns;
	unsigned last_pinned_region;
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

/* Control, waits. Queues may be running. What it fails to pin goes through bounce buffers. */
int guest_memory_enable_dma(struct guest_memory *memory, struct error *error);

/*
 * Following a VM that discards pages, as a balloon does. A step that has lost a page is retired,
 * is unpinned once the requests in flight have ended, and is pinned again if a request wants it.
 */
bool guest_memory_needs_maintenance(struct guest_memory *memory); /* Control */

/* Control, waits. Queues may be running. */
void guest_memory_retire_stale(struct guest_memory *memory);
void guest_memory_unpin_retired(struct guest_memory *memory);
int guest_memory_pin_wanted(struct guest_memory *memory, struct error *error);

/* A range of the front end's addresses, if it lies in one region. */
void *guest_memory_at(const struct guest_memory *memory, uint64_t user_address, uint64_t bytes);
