/* T10 protection tuples: making, checking and renumbering them. */
#include <endian.h>
#include <isa-l/crc.h>

#include "core.h"

#define ESCAPE_APP_TAG 0xffff
#define ESCAPE_REF_TAG 0xffffffff

/* Big-endian. */
struct tuple {
	uint16_t guard;
	uint16_t app_tag;
	uint32_t ref_tag;
};

static struct tuple *tuples_of(const struct bdev_io *io)
{
	return io->pi.tuples.iov->iov_base;
}

/* Marks a block that was never written, or is unmapped, and so cannot be checked. */
static bool is_escape(const struct bdev *bdev, const struct tuple *tuple)
{
	return tuple->app_tag == ESCAPE_APP_TAG &&
	       (bdev->pi_type == 1 || tuple->ref_tag == ESCAPE_REF_TAG);
}

static uint16_t guard_of_next_block(const struct bdev *bdev, struct io_cursor *data)
{
	uint16_t crc = 0;

	for (size_t left = bdev->block_size; left;) {
		struct iovec piece = io_cursor_next(data, left);

		crc = crc16_t10dif(crc, piece.iov_base, piece.iov_len);
		left -= piece.iov_len;
	}
	return crc;
}

void bdev_pi_generate(const struct bdev *bdev, struct bdev_io *io)
{
	struct io_cursor data = { io->data.iov, 0 };

	for (uint32_t i = 0; i < io->nblocks; i++)
		tuples_of(io)[i] = (struct tuple){
			.guard = htobe16(guard_of_next_block(bdev, &data)),
			.app_tag = io->flags & BDEV_CHECK_APP_TAG ? htobe16(io->pi.app_tag) : 0,
			.ref_tag = htobe32(io->pi.ref_tag + i),
		};
}

static enum bdev_status verify_block(const struct bdev *bdev, const struct bdev_io *io,
				     uint32_t block, struct io_cursor *data)
{
	const struct tuple *tuple = &tuples_of(io)[block];
	unsigned checks = is_escape(bdev, tuple) ? 0 : io->flags;

	if (!(checks & BDEV_CHECK_GUARD))
		io_cursor_skip(data, bdev->block_size);
	else if (be16toh(tuple->guard) != guard_of_next_block(bdev, data))
		return BDEV_BAD_GUARD;
	if ((checks & BDEV_CHECK_APP_TAG) &&
	    (be16toh(tuple->app_tag) ^ io->pi.app_tag) & io->pi.app_mask)
		return BDEV_BAD_APP_TAG;
	if ((checks & BDEV_CHECK_REF_TAG) && be32toh(tuple->ref_tag) != io->pi.ref_tag + block)
		return BDEV_BAD_REF_TAG;
	return BDEV_OK;
}

enum bdev_status bdev_pi_verify(const struct bdev *bdev, struct bdev_io *io)
{
	struct io_cursor data = { io->data.iov, 0 };

	for (uint32_t block = 0; block < io->nblocks; block++) {
		enum bdev_status status = verify_block(bdev, io, block, &data);

		if (unlikely(status != BDEV_OK)) {
			io->pi.failed_block = block;
			return status;
		}
	}
	return BDEV_OK;
}

/* Shifts tags rather than setting them, so that a wrong one that went unchecked stays wrong. */
void bdev_pi_retag(const struct bdev *bdev, struct bdev_io *io, uint32_t ref_tag)
{
	uint32_t shift = ref_tag - io->pi.ref_tag;

	io->pi.ref_tag = ref_tag;
	if (bdev->pi_type != 1 || shift == 0)
		return;
	for (struct tuple *tuple = tuples_of(io); tuple < tuples_of(io) + io->nblocks; tuple++)
		if (!is_escape(bdev, tuple))
			tuple->ref_tag = htobe32(be32toh(tuple->ref_tag) + shift);
}
