#include "data_pointer.h"

/* False if the buffer starts off a dword, or two segments meet inside a page. */
static bool describe_by_prps(struct nvme_command *command, const struct io_vec *data,
			     const struct nvme_list *list)
{
	uint64_t *pages = list->start; /* all but the first */
	uint64_t end = command->prp[0] + data->iov[0].iov_len;
	uint64_t page = (command->prp[0] | (PAGE_BYTES - 1)) + 1;
	unsigned count = 0;

	if (command->prp[0] % 4)
		return false;
	for (uint32_t next = 1;; next++) {
		for (; page < end; page += PAGE_BYTES)
			pages[count++] = page;
		if (next == data->count)
			break;
		page = mem_iova(data->mem, data->iov[next].iov_base);
		if ((end | page) % PAGE_BYTES)
			return false;
		end = page + data->iov[next].iov_len;
	}
	command->prp[1] = count == 1 ? pages[0] : list->iova;
	return true;
}

static void describe_by_sgl(struct nvme_command *command, const struct io_vec *data,
			    const struct nvme_list *list)
{
	struct nvme_sgl_descriptor *descriptors = data->count == 1 ? &command->sgl : list->start;

	command->flags = NVME_PSDT_SGL;
	command->sgl = (struct nvme_sgl_descriptor){
		.address = list->iova,
		.bytes = data->count * sizeof(*descriptors),
		.type = NVME_SGL_LAST_LIST,
	};
	for (uint32_t i = 0; i < data->count; i++)
		descriptors[i] = (struct nvme_sgl_descriptor){
			.address = mem_iova(data->mem, data->iov[i].iov_base),
			.bytes = data->iov[i].iov_len,
			.type = NVME_SGL_DATA,
		};
}

void nvme_describe_by_list(struct nvme_command *command, const struct io_vec *data,
			   const struct nvme_list *list)
{
	if (!describe_by_prps(command, data, list))
		describe_by_sgl(command, data, list);
}
