/* Describing a buffer to the drive. */
#pragma once

#include "rings.h"

#define NVME_SGL_DATA	   0x00
#define NVME_SGL_LAST_LIST 0x30

/* Each outstanding command has this much room for a PRP list, an SGL or a range. */
#define NVME_LIST_BYTES		1024
#define NVME_MAX_TRANSFER_BYTES (NVME_LIST_BYTES / sizeof(uint64_t) * PAGE_BYTES)
#define NVME_MAX_SGL_SEGMENTS	(NVME_LIST_BYTES / sizeof(struct nvme_sgl_descriptor))

struct nvme_list {
	void *start;
	uint64_t iova;
};

/* Out of line, so that a transfer within one page does not pay for its registers. */
__attribute__((noinline)) void nvme_describe_by_list(struct nvme_command *command,
						     const struct io_vec *data,
						     const struct nvme_list *list);

/*
 * Fills in the zeroed data pointer: with PRPs, which every drive gets right, unless only an SGL can
 * express the shape. The caller gives such shapes only to drives that have SGLs.
 */
static inline void nvme_describe(struct nvme_command *command, const struct io_vec *data,
				 const struct nvme_list *list)
{
	uint64_t iova = mem_iova(data->mem, data->iov[0].iov_base);

	command->prp[0] = iova;
	if (data->count > 1 || iova % 4 || iova % PAGE_BYTES + data->bytes > PAGE_BYTES)
		nvme_describe_by_list(command, data, list);
}
