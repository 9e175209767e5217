/* Memory that the driver shares with drives. */
#include "rings.h"

#include <string.h>

int nvme_memory_alloc(struct nvme_memory *memory, size_t bytes, struct error *error)
{
	int rc;

	memory->bytes = roundup(bytes, PAGE_BYTES);
	memory->start = mem_reserve(memory->bytes, error);
	if (!memory->start)
		return -ENOMEM;
	rc = dma_map(memory->start, memory->bytes, &memory->iova, error);
	if (rc) {
		mem_unreserve(memory->start, memory->bytes);
		memory->start = NULL;
	}
	return rc;
}

void nvme_memory_free(struct nvme_memory *memory)
{
	if (!memory->start)
		return;
	dma_unmap(memory->iova, memory->bytes);
	mem_unreserve(memory->start, memory->bytes);
	memory->start = NULL;
}

int nvme_rings_alloc(struct nvme_rings *rings, uint32_t entries, uint8_t *doorbells,
		     size_t stride_bytes, struct error *error)
{
	size_t sq_bytes = roundup(entries * sizeof(*rings->sq), PAGE_BYTES);
	int rc = nvme_memory_alloc(&rings->memory, sq_bytes + entries * sizeof(*rings->cq), error);

	if (rc)
		return rc;
	rings->entries = entries;
	rings->sq = (struct nvme_command *)rings->memory.start;
	rings->sq_iova = rings->memory.iova;
	rings->sq_doorbell = (uint32_t *)doorbells;
	rings->cq = (struct nvme_completion *)(rings->memory.start + sq_bytes);
	rings->cq_iova = rings->memory.iova + sq_bytes;
	rings->cq_doorbell = (uint32_t *)(doorbells + stride_bytes);
	return 0;
}

void nvme_rings_clear(struct nvme_rings *rings)
{
	memset(rings->memory.start, 0, rings->memory.bytes);
	rings->sq_tail = 0;
	rings->cq_head = 0;
	rings->phase = 1;
}
