/* How much of a request a driver can take as it is. */
#include "core.h"

inline uint32_t bdev_most_blocks(const struct bdev_limits *limits, enum bdev_op op, uint64_t lba)
{
	uint32_t most = bdev_op_has_data(op)	  ? limits->max_blocks
			: op == BDEV_UNMAP	  ? limits->max_unmap_blocks
			: op == BDEV_WRITE_ZEROES ? limits->max_zero_blocks
						  : UINT32_MAX;

	if (limits->boundary_blocks &&
	    !((op == BDEV_UNMAP || op == BDEV_WRITE_ZEROES) && limits->clears_across_boundary))
		most = MIN(most, limits->boundary_blocks - lba % limits->boundary_blocks);
	return most;
}

inline size_t bdev_usable_bytes(const struct bdev_limits *limits, const struct mem_table *mem,
				struct io_cursor data, size_t wanted, uint32_t most_segments)
{
	uintptr_t previous_end = 0;
	size_t bytes = 0;

	if (limits->dma && !(mem && atomic_load_explicit(&mem->dma_ready, memory_order_acquire)))
		return 0;
	for (uint32_t count = 0; bytes < wanted && count < most_segments; count++) {
		struct iovec piece = io_cursor_next(&data, wanted - bytes);
		uintptr_t start = (uintptr_t)piece.iov_base;
		size_t ragged = piece.iov_len & (limits->length_align - 1);

		if (start & (limits->address_align - 1))
			break;
		if (count && limits->whole_pages && (previous_end | start) % PAGE_BYTES)
			break;
		bytes += piece.iov_len - ragged;
		if (ragged)
			break;
		previous_end = start + piece.iov_len;
	}
	return bytes;
}

bool bdev_io_fits(const struct bdev_chan *chan, const struct bdev_io *io)
{
	const struct bdev_limits *limits = &chan->limits;

	if (unlikely(io->op == BDEV_FLUSH || io->op == BDEV_COPY))
		return true;
	if (io->nblocks > bdev_most_blocks(limits, io->op, io->device_lba))
		return false;
	if (!bdev_op_has_data(io->op))
		return true;
	return !bdev_checks_tuples(chan->bdev) &&
	       bdev_usable_bytes(limits, io->data.mem, (struct io_cursor){ io->data.iov, 0 },
				 io->data.bytes, limits->max_segments) == io->data.bytes;
}
