#include "vscsi/io_buffer.h"

int io_buffer_open(struct io_buffer *buffer, size_t bytes, bool dma, struct error *error)
{
	struct mem_region *region = &buffer->region;
	int rc;

	*buffer = (struct io_buffer){ .region.bytes = roundup(bytes, PAGE_BYTES),
				      .table = { .count = 1, .regions = region } };
	/* Direct I/O pins its pages for each request, which costs far less for a hugepage. */
	buffer->data = region->host = bytes >= MEM_HUGEPAGE_BYTES
					      ? mem_reserve_huge(region->bytes, error)
					      : mem_reserve(region->bytes, error);
	if (!buffer->data)
		return -ENOMEM;
	rc = dma ? dma_map(region->host, region->bytes, &region->iova, error) : 0;
	if (rc)
		io_buffer_close(buffer);
	else
		buffer->table.dma_ready = dma;
	return rc;
}

void io_buffer_close(struct io_buffer *buffer)
{
	if (buffer->table.dma_ready)
		dma_unmap(buffer->region.iova, buffer->region.bytes);
	if (buffer->data)
		mem_unreserve(buffer->data, buffer->region.bytes);
	*buffer = (struct io_buffer){ 0 };
}

struct io_vec io_buffer_vec(const struct io_buffer *buffer, struct iovec *segment, size_t offset,
			    uint32_t bytes)
{
	struct io_vec vec = io_vec_over(segment, buffer->data + offset, bytes);

	vec.mem = &buffer->table;
	return vec;
}
