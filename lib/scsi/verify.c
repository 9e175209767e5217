/* VERIFY, and WRITE AND VERIFY. */
#include "job.h"

enum byte_check {
	READ_ONLY_CHECK,
	COMPARE_ALL,
	COMPARE_WITH_ONE_BLOCK = 3,
};

static enum byte_check byte_check_of(const struct scsi_task *task)
{
	return task->cdb[1] >> 1 & 0x03;
}

bool scsi_job_matches(struct scsi_job *job, const uint8_t *ours, uint32_t guest_offset,
		      uint32_t bytes)
{
	struct io_cursor cursor = { job->task->data.iov, 0 };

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
		return !scsi_fail_at(job->task, MISCOMPARE_DURING_VERIFY,
				     guest_offset + offset + same);
	}
	return true;
}

static bool piece_matches(struct scsi_job *job)
{
	const struct scsi_task *task = job->task;
	unsigned shift = task->chan->block_shift;

	if (byte_check_of(task) == COMPARE_ALL)
		return scsi_job_matches(job, job->base.buffer, scsi_job_guest_offset(job),
					job->base.io.nblocks << shift);
	if (byte_check_of(task) == COMPARE_WITH_ONE_BLOCK)
		for (uint32_t block = 0; block < job->base.io.nblocks; block++)
			if (!scsi_job_matches(job, job->base.buffer + (block << shift), 0,
					      1U << shift))
				return false;
	return true;
}

static scsi_step read_piece;

static void check_piece(struct scsi_job *job)
{
	if (piece_matches(job) && job->rest.nblocks)
		read_piece(job);
	else
		scsi_job_finish(job);
}

static void read_piece(struct scsi_job *job)
{
	job->io_flags = BDEV_FUA; /* from the medium, not from a cache */
	scsi_job_transfer(job, job->task->chan, BDEV_READ,
			  scsi_job_take(job, BDEV_JOB_BUFFER_BYTES), job->task->cdb[1] >> 5,
			  check_piece);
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
	       scsi_job_start(task, range, read_piece);
}

static void write_first(struct scsi_job *job)
{
	job->base.io = job->task->io;
	job->base.io.flags |= BDEV_FUA;
	scsi_job_submit(job, job->task->chan, read_piece);
}

bool scsi_write_and_verify(struct scsi_task *task)
{
	return !scsi_prepare_write(task) || scsi_job_start(task, cdb_range(task->cdb), write_first);
}
