/* A submission queue and its completion queue, as the drive sees them. */
#pragma once

#include <rte_atomic.h>

#include "nvme/command.h"

#define NVME_DOORBELLS 0x1000

/* Whole pages of our own that drives can reach. */
struct nvme_memory {
	uint8_t *start;
	uint64_t iova;
	size_t bytes;
};

/* Both block. */
int nvme_memory_alloc(struct nvme_memory *memory, size_t bytes, struct error *error);
void nvme_memory_free(struct nvme_memory *memory);

/* The user keeps fewer than `entries` commands outstanding, so neither ring can overflow. */
struct nvme_rings {
	struct nvme_command *sq;
	struct nvme_completion *cq;
	volatile uint32_t *sq_doorbell, *cq_doorbell;
	uint32_t entries;
	uint32_t sq_tail, cq_head;
	uint32_t phase; /* of completions that are new */
	uint64_t sq_iova, cq_iova;
	struct nvme_memory memory;
};

/* Blocks. Free them with nvme_memory_free(). */
int nvme_rings_alloc(struct nvme_rings *rings, uint32_t entries, uint8_t *doorbells,
		     size_t stride_bytes, struct error *error);
void nvme_rings_clear(struct nvme_rings *rings);

static inline struct nvme_command *nvme_rings_push(struct nvme_rings *rings)
{
	struct nvme_command *command = &rings->sq[rings->sq_tail];

	if (unlikely(++rings->sq_tail == rings->entries))
		rings->sq_tail = 0;
	return command;
}

/*
 * The drive must see the commands and their lists before the doorbell. This is rte_write32() with
 * an atomic store, which ThreadSanitizer can follow to a model of a drive.
 */
static inline void nvme_rings_ring_sq(struct nvme_rings *rings)
{
	rte_io_wmb();
	__atomic_store_n(rings->sq_doorbell, rings->sq_tail, __ATOMIC_RELEASE);
}

/* The entry stays ours until nvme_rings_ring_cq(). */
static inline const struct nvme_completion *nvme_rings_pop(struct nvme_rings *rings)
{
	const struct nvme_completion *completion = &rings->cq[rings->cq_head];

	/* Acquire: the rest of the entry, and the data, are read after the phase. */
	if ((__atomic_load_n(&completion->status_and_phase, __ATOMIC_ACQUIRE) & 1) != rings->phase)
		return NULL;
	rte_io_rmb();
	if (unlikely(++rings->cq_head == rings->entries)) {
		rings->cq_head = 0;
		rings->phase ^= 1;
	}
	return completion;
}

/* Release: the entries have been read before the drive may write over them. */
static inline void nvme_rings_ring_cq(struct nvme_rings *rings)
{
	__atomic_store_n(rings->cq_doorbell, rings->cq_head, __ATOMIC_RELEASE);
}
