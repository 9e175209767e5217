/* How much of a request a driver can take as it is. */
#include "core.h"
#include "vscsi/pinned_map.h"

static inline uint32_t blocks_to_boundary(const struct bdev_limits *limits, uint64_t lba)
{
	return limits->boundary_blocks - lba % limits->boundary_blocks;
}

inline uint32_t bdev_most_blocks(const struct bdev_limits *limits, enum bdev_op op, uint64_t lba)
{
	uint32_t most = bdev_op_has_data(op)	  ? limits->max_blocks
			: op == BDEV_UNMAP	  ? limits->max_unmap_blocks
			: op == BDEV_WRITE_ZEROES ? limits->max_zero_blocks
						  : UINT32_MAX;

	if (limits->boundary_blocks &&
	    !((op == BDEV_UNMAP || op == BDEV_WRITE_ZEROES) && limits->clears_across_boundary))
		most = MIN(most, blocks_to_boundary(limits, lba));
	return most;
}

/* `discardable` is the data's table if its pages must be checked, or else NULL. */
static inline size_t usable_bytes(const struct bdev_limits *limits,
				  const struct mem_table *discardable, struct io_cursor data,
				  size_t wanted, uint32_t most_segments)
{
	const struct iovec *segment = data.segment;
	uintptr_t start = (uintptr_t)segment->iov_base + data.offset;
	size_t length = segment->iov_len - data.offset, bytes = 0;

	while (!(start & (limits->address_align - 1))) {
		size_t whole = MIN(length, wanted - bytes) & -(size_t)limits->length_align;

		if (discardable && !pinned_map_check(discardable, start, whole))
			break;
		bytes += whole;
		if (likely(bytes == wanted) || whole != length || --most_segments == 0)
			break;
		segment++;
		if (limits->whole_pages &&
		    ((start + length) | (uintptr_t)segment->iov_base) % PAGE_BYTES)
			break;
		start = (uintptr_t)segment->iov_base;
		length = segment->iov_len;
	}
	return bytes;
}

inline size_t bdev_usable_bytes(const struct bdev_limits *limits, const struct mem_table *mem,
				struct io_cursor data, size_t wanted, uint32_t most_segments)
{
	if (limits->dma) {
		if (!mem || !atomic_load_explicit(&mem->dma_ready, memory_order_acquire))
			return 0;
		if (likely(mem->discard_mask))
			return usable_bytes(limits, mem, data, wanted, most_segments);
	}
	return usable_bytes(limits, NULL, data, wanted, most_segments);
}

FLAT __attribute__((noinline)) bool bdev_io_fits(const struct bdev_chan *chan,
						 const struct bdev_io *io)
{
	const struct bdev_limits *limits = &chan->limits;

	if (unlikely(!bdev_op_has_data(io->op)))
		return io->op == BDEV_FLUSH || io->op == BDEV_COPY ||
		       io->nblocks <= bdev_most_blocks(limits, io->op, io->device_lba);
	return io->nblocks <= chan->max_direct_blocks &&
	       (!limits->boundary_blocks ||
		io->nblocks <= blocks_to_boundary(limits, io->device_lba)) &&
	       bdev_usable_bytes(limits, io->data.mem, (struct io_cursor){ io->data.iov, 0 },
				 io->data.bytes, limits->max_segments) == io->data.bytes;
}
