/* How much of a request a driver can take as it is. */
#include "core.h"
#include "vscsi/pinned_map.h"

static inline uint32_t blocks_to_boundary(const struct bdev_limits *limits, uint64_t lba)
{
	uint32_t boundary = limits->boundary_blocks, mask = boundary - 1;

	/* Nearly all are powers of two, and a division is slow. */
	return boundary - (likely(!(boundary & mask)) ? lba & mask : lba % boundary);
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

/* How many of a segment's first `wanted` bytes the driver can take. */
static inline size_t usable_in_segment(const struct bdev_limits *limits,
				       const struct mem_table *mem, uintptr_t start, size_t wanted)
{
	size_t whole = wanted & -(size_t)limits->length_align;

	if (unlikely(start & (limits->address_align - 1)))
		return 0;
	if (!limits->dma)
		return whole;
	if (unlikely(!mem || !atomic_load_explicit(&mem->dma_ready, memory_order_acquire)))
		return 0;
	return !mem->discard_mask || pinned_map_check(mem, start, whole) ? whole : 0;
}

FLAT __attribute__((noinline)) size_t bdev_usable_bytes(const struct bdev_limits *limits,
							const struct mem_table *mem,
							struct io_cursor data, size_t wanted,
							uint32_t most_segments)
{
	const struct iovec *segment = data.segment;
	uintptr_t start = (uintptr_t)segment->iov_base + data.offset;
	size_t length = segment->iov_len - data.offset, bytes = 0;

	for (;;) {
		size_t usable = usable_in_segment(limits, mem, start, MIN(length, wanted - bytes));

		bytes += usable;
		if (bytes == wanted || usable != length || --most_segments == 0)
			return bytes;
		segment++;
		if (limits->whole_pages &&
		    ((start + length) | (uintptr_t)segment->iov_base) % PAGE_BYTES)
			return bytes;
		start = (uintptr_t)segment->iov_base;
		length = segment->iov_len;
	}
}

static inline bool data_fits(const struct bdev_limits *limits, const struct io_vec *data)
{
	if (likely(data->count == 1))
		return usable_in_segment(limits, data->mem, (uintptr_t)data->iov->iov_base,
					 data->bytes) == data->bytes;
	return bdev_usable_bytes(limits, data->mem, (struct io_cursor){ data->iov, 0 }, data->bytes,
				 limits->max_segments) == data->bytes;
}

inline bool bdev_io_fits(const struct bdev_chan *chan, const struct bdev_io *io)
{
	const struct bdev_limits *limits = &chan->limits;

	if (unlikely(!bdev_op_has_data(io->op)))
		return io->op == BDEV_FLUSH || io->op == BDEV_COPY ||
		       io->nblocks <= bdev_most_blocks(limits, io->op, io->device_lba);
	return io->nblocks <= chan->max_direct_blocks &&
	       (!limits->boundary_blocks ||
		io->nblocks <= blocks_to_boundary(limits, io->device_lba)) &&
	       data_fits(limits, &io->data);
}
