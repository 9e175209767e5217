/* COMPARE AND WRITE, ORWRITE and WRITE ATOMIC, which run under the unit's range lock. */
#include "job.h"
#include "journal.h"

#define RETRY_NS (100 * NS_PER_MS)

struct attempt {
	scsi_step *first; /* runs once the lock is held */
	uint64_t before;  /* the checksum of the blocks that are being written */
};

static struct attempt *attempt_of(struct scsi_job *job)
{
	return scsi_job_data(job, struct attempt);
}

uint32_t scsi_max_compare_blocks(const struct bdev *bdev)
{
	if (bdev->compare != BDEV_COMPARE_BY_CALLER)
		return bdev->compare == BDEV_COMPARE_BY_DEVICE;
	return MIN(UINT8_MAX, BDEV_JOB_BUFFER_BYTES / bdev->block_size);
}

/* ---- Taking the lock ---- */

static scsi_step take_lock;

/* On full storage. The command has changed nothing, and holds nothing up while it waits. */
static void retry_later(struct scsi_job *job)
{
	bdev_job_unlock(&job->base);
	if (job->task->entry.cancelled) {
		scsi_abandon(job->task, SCSI_CANCELLED);
		scsi_job_finish(job);
	} else {
		scsi_job_sleep(job, RETRY_NS, take_lock);
	}
}

static void lock_answered(struct bdev_job *base)
{
	struct scsi_job *job = scsi_job_from(base);
	/* A reservation may have changed hands while it waited. */
	enum scsi_verdict verdict =
		scsi_condition_verdict(job->task->chan->conditions & CHECKS_FOR_WRITE);

	if (verdict)
		scsi_job_end(job, verdict);
	else if (base->holds_lock)
		attempt_of(job)->first(job);
	else
		retry_later(job);
}

static void take_lock(struct scsi_job *job)
{
	job->rest = cdb_range(job->task->cdb);
	bdev_job_lock(&job->base, job->task->chan->nexus->lu->lock, job->rest, lock_answered);
}

static void lock_then(struct scsi_job *job, scsi_step *first)
{
	attempt_of(job)->first = first;
	take_lock(job);
}

/* The job names no blocks, or the lock would wait for the job itself. */
static bool start_locked(struct scsi_task *task, scsi_step *first)
{
	return scsi_job_start(task, NO_BLOCKS, first);
}

/* ---- Reading and writing under it ---- */

static void write_buffer(struct scsi_job *job, struct block_range range, scsi_step *next)
{
	struct scsi_task *task = job->task;

	job->io_flags = (task->cdb[1] & CDB_FUA ? BDEV_FUA : 0) | task->chan->write_flags;
	scsi_job_transfer(job, task->chan, BDEV_WRITE, range, 0, next);
}

static void read_piece(struct scsi_job *job, scsi_step *next)
{
	job->io_flags = 0;
	scsi_job_transfer(job, job->task->chan, BDEV_READ,
			  scsi_job_take(job, BDEV_JOB_BUFFER_BYTES), 0, next);
}

static uint64_t checksum_of_last_read(const struct scsi_job *job)
{
	return scsi_checksum(job->base.buffer,
			     job->base.io.nblocks << job->task->chan->block_shift);
}

static void end_note(struct scsi_task *task, enum scsi_effect effect)
{
	if (task->chan->nexus->lu->shared)
		scsi_note_effect(task, effect);
	else
		scsi_journal_end(task, INTENT_WRITE, effect);
}

/* A command that is partly written cannot start again, as others would see it half done. */
static void retry_if_unchanged(struct scsi_job *job)
{
	if (checksum_of_last_read(job) != attempt_of(job)->before) {
		scsi_job_end(job, SPACE_ALLOCATION_FAILED);
		return;
	}
	if (job->cleanup) /* only COMPARE AND WRITE keeps a note */
		end_note(job->task, EFFECT_NONE);
	job->cleanup = NULL;
	retry_later(job);
}

static void read_back(struct scsi_job *job)
{
	job->rest = (struct block_range){ job->base.io.lba, job->base.io.nblocks };
	read_piece(job, retry_if_unchanged);
}

/* ---- COMPARE AND WRITE ---- */

static void note_result(struct scsi_job *job)
{
	const struct bdev_io *io = &job->base.io;
	enum scsi_effect effect = EFFECT_UNKNOWN;

	if (job->task->outcome == SCSI_COMPLETED && io->status == BDEV_OK)
		effect = EFFECT_LANDED;
	else if (io->status == BDEV_MISCOMPARE || io->status == BDEV_CANCELLED)
		effect = EFFECT_NONE;
	/* A READ here is that of read_back(), which says nothing about the write. */
	end_note(job->task, io->op == BDEV_READ ? EFFECT_UNKNOWN : effect);
}

/* Where another host may write meanwhile, the blocks cannot show whether this write landed. */
static void note_write(struct scsi_job *job, struct scsi_intent intent)
{
	if (job->task->chan->nexus->lu->shared)
		scsi_note_effect(job->task, EFFECT_UNKNOWN);
	else
		scsi_journal_begin(job->task, INTENT_WRITE, intent);
	job->cleanup = note_result;
}

static void compare_then_write(struct scsi_job *job)
{
	struct block_range range = cdb_range(job->task->cdb);
	uint32_t bytes = range.nblocks << job->task->chan->block_shift;
	struct scsi_intent intent = { .range = range };

	if (!scsi_job_matches(job, job->base.buffer, 0, bytes)) {
		scsi_job_finish(job);
		return;
	}
	intent.before = attempt_of(job)->before = checksum_of_last_read(job);
	io_vec_read(&job->task->data, bytes, job->base.buffer, bytes);
	intent.after = scsi_checksum(job->base.buffer, bytes);
	note_write(job, intent);
	job->on_no_space = read_back;
	write_buffer(job, range, scsi_job_finish);
}

static void read_to_compare(struct scsi_job *job)
{
	read_piece(job, compare_then_write);
}

static void lock_to_compare(struct scsi_job *job)
{
	lock_then(job, read_to_compare);
}

/* Our lock would not keep other hosts out. */
static void compare_on_device(struct scsi_job *job)
{
	struct scsi_task *task = job->task;
	uint32_t bytes = 2U << task->chan->block_shift;

	io_vec_read(&task->data, 0, job->base.buffer, bytes);
	job->base.io = (struct bdev_io){ .op = BDEV_COMPARE_AND_WRITE,
					 .lba = job->rest.lba,
					 .nblocks = 1,
					 .data = io_vec_over(&job->base.segment, job->base.buffer,
							     bytes) };
	note_write(job, (struct scsi_intent){ 0 });
	scsi_job_submit(job, task->chan, scsi_job_finish);
}

bool scsi_compare_and_write(struct scsi_task *task)
{
	struct block_range range = cdb_range(task->cdb);
	uint32_t bytes = 2 * range.nblocks << task->chan->block_shift;

	/* In a buffer of any other size, the two halves are not where the guest meant. */
	if (range.nblocks > scsi_max_compare_blocks(scsi_bdev(task)) ||
	    bytes != scsi_buffer_bytes(task, SCSI_TO_DEVICE))
		return scsi_bad_cdb_field(task, 13);
	if (!scsi_check_range(task, range, UINT8_MAX) || range.nblocks == 0 ||
	    !scsi_use_buffer(task, SCSI_TO_DEVICE, bytes))
		return true;
	return scsi_bdev(task)->compare == BDEV_COMPARE_BY_DEVICE
		       ? scsi_job_start(task, range, compare_on_device)
		       : start_locked(task, lock_to_compare);
}

/* ---- ORWRITE ---- */

static scsi_step or_more;

static void or_then_write(struct scsi_job *job)
{
	const struct bdev_io *io = &job->base.io;
	struct io_cursor cursor = { job->task->data.iov, 0 };

	/* Once the first piece is written, it is too late to start again. */
	job->on_no_space = scsi_job_guest_offset(job) ? NULL : read_back;
	if (job->on_no_space)
		attempt_of(job)->before = checksum_of_last_read(job);
	io_cursor_skip(&cursor, scsi_job_guest_offset(job));
	for (uint8_t *ours = job->base.buffer,
		     *end = ours + (io->nblocks << job->task->chan->block_shift);
	     ours < end;) {
		struct iovec piece = io_cursor_next(&cursor, end - ours);

		for (size_t i = 0; i < piece.iov_len; i++)
			*ours++ |= ((const uint8_t *)piece.iov_base)[i];
	}
	write_buffer(job, (struct block_range){ io->lba, io->nblocks }, or_more);
}

static void or_more(struct scsi_job *job)
{
	if (job->rest.nblocks)
		read_piece(job, or_then_write);
	else
		scsi_job_finish(job);
}

static void lock_to_or(struct scsi_job *job)
{
	lock_then(job, or_more);
}

bool scsi_orwrite(struct scsi_task *task)
{
	struct block_range range = cdb_range(task->cdb);

	return !scsi_check_range(task, range, scsi_max_transfer_blocks(task)) ||
	       range.nblocks == 0 ||
	       !scsi_use_buffer(task, SCSI_TO_DEVICE, range.nblocks << task->chan->block_shift) ||
	       start_locked(task, lock_to_or);
}

/* ---- WRITE ATOMIC ---- */

/* The most that the block layer never cuts, even when it has to bounce it. */
#define MOST_ATOMIC_BYTES (128 * KiB)

/* Zero if there is nothing to offer: any disk writes one block whole. */
uint32_t scsi_max_atomic_blocks(const struct bdev *bdev)
{
	uint32_t blocks = MIN(bdev->atomic_blocks, MOST_ATOMIC_BYTES / bdev->block_size);

	if (bdev->limits.max_blocks)
		blocks = MIN(blocks, bdev->limits.max_blocks);
	if (blocks < 2 || !powerof2(blocks) || bdev->atomic_blocks % blocks ||
	    bdev->limits.boundary_blocks % blocks)
		return 0;
	return blocks;
}

/* From our own buffer, since the shape of the guest's might have the request cut in two. */
static void write_whole(struct scsi_job *job)
{
	struct scsi_task *task = job->task;

	io_vec_read(&task->data, 0, job->base.buffer, job->rest.nblocks << task->chan->block_shift);
	job->on_no_space = retry_later; /* the device writes all of it or none */
	write_buffer(job, job->rest, scsi_job_finish);
}

static void lock_to_write(struct scsi_job *job)
{
	lock_then(job, write_whole);
}

bool scsi_write_atomic(struct scsi_task *task)
{
	struct block_range range = cdb_range(task->cdb);
	uint32_t most_blocks = scsi_max_atomic_blocks(scsi_bdev(task));

	if (!scsi_check_range(task, range, most_blocks) || range.nblocks == 0)
		return true;
	if (!scsi_bdev(task)->atomic_unaligned &&
	    (range.lba & (most_blocks - 1)) + range.nblocks > most_blocks)
		return scsi_bad_cdb_field(task, 2);
	return !scsi_use_buffer(task, SCSI_TO_DEVICE, range.nblocks << task->chan->block_shift) ||
	       start_locked(task, lock_to_write);
}
