/* VERIFY, and WRITE AND VERIFY. */
#include "sequence.h"

enum byte_check {
	READ_ONLY_CHECK,
	COMPARE_ALL,
	COMPARE_WITH_ONE_BLOCK = 3,
};

static enum byte_check byte_check_of(const struct scsi_task *task)
{
	return task->cdb[1] >> 1 & 0x03;
}

bool scsi_sequence_matches(struct scsi_sequence *seq, const uint8_t *ours, uint32_t guest_offset,
			   uint32_t bytes)
{
	struct io_cursor cursor = { seq->task->data.iov, 0 };

	io_cursor_skip(&cursor, guest_offset);
	for (uint32_t offset = 0; offset < bytes;) {
		struct iovec piece = io_cursor_next(&cursor, bytes - offset);
		const uint8_t *theirs = piece.iov_base;
		uint32_t same = 0;

		if (memcmp(ours + offset, theirs, piece.iov_len) == 0) {
			offset += piece.iov_len;
			continue;
		}
		/* Bounded, as the guest may have changed its bytes since. */
		while (same < piece.iov_len - 1 && ours[offset + same] == theirs[same])
			same++;
		return !scsi_fail_at(seq->task, MISCOMPARE_DURING_VERIFY,
				     guest_offset + offset + same);
	}
	return true;
}

static bool piece_matches(struct scsi_sequence *seq)
{
	const struct scsi_task *task = seq->task;
	unsigned shift = task->chan->block_shift;

	if (byte_check_of(task) == COMPARE_ALL)
		return scsi_sequence_matches(seq, seq->base.buffer, scsi_sequence_guest_offset(seq),
					     seq->base.io.nblocks << shift);
	if (byte_check_of(task) == COMPARE_WITH_ONE_BLOCK)
		for (uint32_t block = 0; block < seq->base.io.nblocks; block++)
			if (!scsi_sequence_matches(seq, seq->base.buffer + (block << shift), 0,
						   1U << shift))
				return false;
	return true;
}

static scsi_step read_piece;

static void check_piece(struct scsi_sequence *seq)
{
	if (piece_matches(seq) && seq->rest.nblocks)
		read_piece(seq);
	else
		scsi_sequence_finish(seq);
}

static void read_piece(struct scsi_sequence *seq)
{
	seq->io_flags = BDEV_FUA; /* from the medium, not from a cache */
	scsi_sequence_transfer(seq, seq->task->chan, BDEV_READ,
			       scsi_sequence_take(seq, BDEV_SEQUENCE_BUFFER_BYTES),
			       seq->task->cdb[1] >> 5, check_piece);
}

bool scsi_verify(struct scsi_task *task)
{
	struct block_range range = cdb_range(task->cdb);
	enum byte_check check = byte_check_of(task);
	unsigned protect_code = task->cdb[1] >> 5;
	uint32_t guest_blocks = check == COMPARE_ALL ? range.nblocks : check != READ_ONLY_CHECK;

	/* We compare data, and never the guest's tuples. */
	if (check == 2 || (check != READ_ONLY_CHECK && protect_code))
		return scsi_bad_cdb_field(task, 1);
	return !scsi_check_protect_code(task, protect_code) ||
	       !scsi_check_range(task, range, scsi_max_transfer_blocks(task)) ||
	       range.nblocks == 0 ||
	       !scsi_use_buffer(task, SCSI_TO_DEVICE, guest_blocks << task->chan->block_shift) ||
	       scsi_sequence_start(task, range, read_piece);
}

static void write_first(struct scsi_sequence *seq)
{
	seq->base.io = seq->task->io;
	seq->base.io.flags |= BDEV_FUA;
	scsi_sequence_submit(seq, seq->task->chan, read_piece);
}

bool scsi_write_and_verify(struct scsi_task *task)
{
	return !scsi_prepare_write(task) ||
	       scsi_sequence_start(task, cdb_range(task->cdb), write_first);
}
