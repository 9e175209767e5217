/* COMPARE AND WRITE, ORWRITE and WRITE ATOMIC, which run under the unit's range lock. */
#include "journal.h"
#include "sequence.h"

#define RETRY_NS (100 * NS_PER_MS)

struct attempt {
	scsi_step *first; /* runs once the lock is held */
	uint64_t before;  /* the checksum of the blocks that are being written */
};

static struct attempt *attempt_of(struct scsi_sequence *seq)
{
	return scsi_sequence_data(seq, struct attempt);
}

uint32_t scsi_max_compare_blocks(const struct bdev *bdev)
{
	if (bdev->compare != BDEV_COMPARE_BY_CALLER)
		return bdev->compare == BDEV_COMPARE_BY_DEVICE;
	return MIN(UINT8_MAX, BDEV_SEQUENCE_BUFFER_BYTES / bdev->block_size);
}

/* ---- Taking the lock ---- */

static scsi_step take_lock;

/* On full storage. The command has changed nothing, and holds nothing up while it waits. */
static void retry_later(struct scsi_sequence *seq)
{
	bdev_sequence_unlock(&seq->base);
	if (seq->task->entry.cancelled) {
		scsi_abandon(seq->task, SCSI_CANCELLED);
		scsi_sequence_finish(seq);
	} else {
		scsi_sequence_sleep(seq, RETRY_NS, take_lock);
	}
}

static void lock_answered(struct bdev_sequence *base)
{
	struct scsi_sequence *seq = scsi_sequence_from(base);
	/* A reservation may have changed hands while it waited. */
	enum scsi_verdict verdict =
		scsi_condition_verdict(seq->task->chan->conditions & CHECKS_FOR_WRITE);

	if (verdict)
		scsi_sequence_end(seq, verdict);
	else if (base->holds_lock)
		attempt_of(seq)->first(seq);
	else
		retry_later(seq);
}

static void take_lock(struct scsi_sequence *seq)
{
	seq->rest = cdb_range(seq->task->cdb);
	bdev_sequence_lock(&seq->base, seq->task->chan->nexus->lu->lock, seq->rest, lock_answered);
}

static void lock_then(struct scsi_sequence *seq, scsi_step *first)
{
	attempt_of(seq)->first = first;
	take_lock(seq);
}

/* The sequence names no blocks, or the lock would wait for the sequence itself. */
static bool start_locked(struct scsi_task *task, scsi_step *first)
{
	return scsi_sequence_start(task, NO_BLOCKS, first);
}

/* ---- Reading and writing under it ---- */

static void write_buffer(struct scsi_sequence *seq, struct block_range range, scsi_step *next)
{
	struct scsi_task *task = seq->task;

	seq->io_flags = (task->cdb[1] & CDB_FUA ? BDEV_FUA : 0) | task->chan->write_flags;
	scsi_sequence_transfer(seq, task->chan, BDEV_WRITE, range, 0, next);
}

static void read_piece(struct scsi_sequence *seq, scsi_step *next)
{
	seq->io_flags = 0;
	scsi_sequence_transfer(seq, seq->task->chan, BDEV_READ,
			       scsi_sequence_take(seq, BDEV_SEQUENCE_BUFFER_BYTES), 0, next);
}

static uint64_t checksum_of_last_read(const struct scsi_sequence *seq)
{
	return scsi_checksum(seq->base.buffer,
			     seq->base.io.nblocks << seq->task->chan->block_shift);
}

static void end_note(struct scsi_task *task, enum scsi_effect effect)
{
	if (task->chan->nexus->lu->shared)
		scsi_note_effect(task, effect);
	else
		scsi_journal_end(task, INTENT_WRITE, effect);
}

/* A command that is partly written cannot start again, as others would see it half done. */
static void retry_if_unchanged(struct scsi_sequence *seq)
{
	if (checksum_of_last_read(seq) != attempt_of(seq)->before) {
		scsi_sequence_end(seq, SPACE_ALLOCATION_FAILED);
		return;
	}
	if (seq->cleanup) /* only COMPARE AND WRITE keeps a note */
		end_note(seq->task, EFFECT_NONE);
	seq->cleanup = NULL;
	retry_later(seq);
}

static void read_back(struct scsi_sequence *seq)
{
	seq->rest = (struct block_range){ seq->base.io.lba, seq->base.io.nblocks };
	read_piece(seq, retry_if_unchanged);
}

/* ---- COMPARE AND WRITE ---- */

static void note_result(struct scsi_sequence *seq)
{
	const struct bdev_io *io = &seq->base.io;
	enum scsi_effect effect = EFFECT_UNKNOWN;

	if (seq->task->outcome == SCSI_COMPLETED && io->status == BDEV_OK)
		effect = EFFECT_LANDED;
	else if (io->status == BDEV_MISCOMPARE || io->status == BDEV_CANCELLED)
		effect = EFFECT_NONE;
	/* A READ here is that of read_back(), which says nothing about the write. */
	end_note(seq->task, io->op == BDEV_READ ? EFFECT_UNKNOWN : effect);
}

/* Where another host may write meanwhile, the blocks cannot show whether this write landed. */
static void note_write(struct scsi_sequence *seq, struct scsi_intent intent)
{
	if (seq->task->chan->nexus->lu->shared)
		scsi_note_effect(seq->task, EFFECT_UNKNOWN);
	else
		scsi_journal_begin(seq->task, INTENT_WRITE, intent);
	seq->cleanup = note_result;
}

static void compare_then_write(struct scsi_sequence *seq)
{
	struct block_range range = cdb_range(seq->task->cdb);
	uint32_t bytes = range.nblocks << seq->task->chan->block_shift;
	struct scsi_intent intent = { .range = range };

	if (!scsi_sequence_matches(seq, seq->base.buffer, 0, bytes)) {
		scsi_sequence_finish(seq);
		return;
	}
	intent.before = attempt_of(seq)->before = checksum_of_last_read(seq);
	io_vec_read(&seq->task->data, bytes, seq->base.buffer, bytes);
	intent.after = scsi_checksum(seq->base.buffer, bytes);
	note_write(seq, intent);
	seq->on_no_space = read_back;
	write_buffer(seq, range, scsi_sequence_finish);
}

static void read_to_compare(struct scsi_sequence *seq)
{
	read_piece(seq, compare_then_write);
}

static void lock_to_compare(struct scsi_sequence *seq)
{
	lock_then(seq, read_to_compare);
}

/* Our lock would not keep other hosts out. */
static void compare_on_device(struct scsi_sequence *seq)
{
	struct scsi_task *task = seq->task;
	uint32_t bytes = 2U << task->chan->block_shift;

	io_vec_read(&task->data, 0, seq->base.buffer, bytes);
	seq->base.io = (struct bdev_io){ .op = BDEV_COMPARE_AND_WRITE,
					 .lba = seq->rest.lba,
					 .nblocks = 1,
					 .data = io_vec_over(&seq->base.segment, seq->base.buffer,
							     bytes) };
	note_write(seq, (struct scsi_intent){ 0 });
	scsi_sequence_submit(seq, task->chan, scsi_sequence_finish);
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
		       ? scsi_sequence_start(task, range, compare_on_device)
		       : start_locked(task, lock_to_compare);
}

/* ---- ORWRITE ---- */

static scsi_step or_more;

static void or_then_write(struct scsi_sequence *seq)
{
	const struct bdev_io *io = &seq->base.io;
	struct io_cursor cursor = { seq->task->data.iov, 0 };

	/* Once the first piece is written, it is too late to start again. */
	seq->on_no_space = scsi_sequence_guest_offset(seq) ? NULL : read_back;
	if (seq->on_no_space)
		attempt_of(seq)->before = checksum_of_last_read(seq);
	io_cursor_skip(&cursor, scsi_sequence_guest_offset(seq));
	for (uint8_t *ours = seq->base.buffer,
		     *end = ours + (io->nblocks << seq->task->chan->block_shift);
	     ours < end;) {
		struct iovec piece = io_cursor_next(&cursor, end - ours);

		for (size_t i = 0; i < piece.iov_len; i++)
			*ours++ |= ((const uint8_t *)piece.iov_base)[i];
	}
	write_buffer(seq, (struct block_range){ io->lba, io->nblocks }, or_more);
}

static void or_more(struct scsi_sequence *seq)
{
	if (seq->rest.nblocks)
		read_piece(seq, or_then_write);
	else
		scsi_sequence_finish(seq);
}

static void lock_to_or(struct scsi_sequence *seq)
{
	lock_then(seq, or_more);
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
static void write_whole(struct scsi_sequence *seq)
{
	struct scsi_task *task = seq->task;

	io_vec_read(&task->data, 0, seq->base.buffer, seq->rest.nblocks << task->chan->block_shift);
	seq->on_no_space = retry_later; /* the device writes all of it or none */
	write_buffer(seq, seq->rest, scsi_sequence_finish);
}

static void lock_to_write(struct scsi_sequence *seq)
{
	lock_then(seq, write_whole);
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
