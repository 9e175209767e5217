/* For pinned_map.c: a range of the drives' addresses that is pinned a step at a time. */
#pragma once

#include "vscsi/mem.h"

struct dma_range {
	uint8_t *address;
	size_t bytes;
	size_t step_bytes;
	/* May be NULL. A step that was pinned had pages missing when a new IOMMU came. */
	int (*step_lost)(void *address, size_t bytes);
};

/* Takes addresses, and pins nothing yet. dma_unmap() undoes it. These all block. */
struct dma_mapping;
int dma_reserve(const struct dma_range *range, struct dma_mapping **reserved, uint64_t *iova,
		struct error *error);
int dma_pin_step(struct dma_mapping *mapping, size_t step, struct error *error);
void dma_unpin_step(struct dma_mapping *mapping, size_t step);
