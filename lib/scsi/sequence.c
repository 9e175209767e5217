/* Runs a command as a sequence of the block layer, which aborts and failed requests end. */
#include "sequence.h"

#define OPCODE_UNMAP 0x42

static bool has_free_sequence(const struct scsi_chan *chan, enum scsi_wait wait)
{
	return chan->sequence_count <
	       (wait == WAIT_FOR_UNMAP_SEQUENCE ? SEQUENCES_PER_CHAN : GENERAL_SEQUENCES_PER_CHAN);
}

static void wake_for_sequence(struct scsi_chan *chan, enum scsi_wait wait)
{
	while (has_free_sequence(chan, wait) && !TAILQ_EMPTY(&chan->parked[wait]))
		scsi_wake_first(&chan->parked[wait]);
}

void scsi_sequence_finish(struct scsi_sequence *seq)
{
	struct scsi_task *task = seq->task;
	struct scsi_chan *chan = task->chan;

	if (seq->cleanup)
		seq->cleanup(seq);
	bdev_sequence_unlock(&seq->base);
	scsi_task_set_remove(chan, &task->entry);
	task->entry.has_sequence = false;
	bdev_sequence_free(&seq->base);
	chan->sequence_count--;
	wake_for_sequence(chan, WAIT_FOR_SEQUENCE);
	wake_for_sequence(chan, WAIT_FOR_UNMAP_SEQUENCE);
	task->done(task);
}

void scsi_sequence_end(struct scsi_sequence *seq, enum scsi_verdict verdict)
{
	scsi_end(seq->task, verdict);
	scsi_sequence_finish(seq);
}

/* Checked only before more work starts, so one that has done it all reports its real result. */
static bool finish_if_aborted(struct scsi_sequence *seq)
{
	enum scsi_outcome abort_outcome = seq->task->entry.abort_outcome;

	if (abort_outcome == SCSI_COMPLETED)
		return false;
	scsi_abandon(seq->task, abort_outcome);
	scsi_sequence_finish(seq);
	return true;
}

static void wake_up(struct bdev_sequence *base)
{
	struct scsi_sequence *seq = scsi_sequence_from(base);

	if (!finish_if_aborted(seq))
		seq->next(seq);
}

void scsi_sequence_sleep(struct scsi_sequence *seq, uint64_t delay_ns, scsi_step *next)
{
	seq->next = next;
	bdev_sequence_sleep(&seq->base, delay_ns, wake_up);
}

bool scsi_sequence_start(struct scsi_task *task, struct block_range range, scsi_step *first)
{
	enum scsi_wait wait =
		task->cdb[0] == OPCODE_UNMAP ? WAIT_FOR_UNMAP_SEQUENCE : WAIT_FOR_SEQUENCE;
	struct scsi_chan *chan = task->chan;
	struct scsi_sequence *seq;

	if (range_is_locked(&chan->tracker, range))
		return scsi_park(task, WAIT_FOR_LOCK);
	if (!has_free_sequence(chan, wait))
		return scsi_park(task, wait);

	seq = scsi_sequence_from(bdev_sequence_alloc());
	seq->task = task;
	seq->rest = range;
	seq->cleanup = seq->on_no_space = NULL;
	seq->io_flags = 0;
	chan->sequence_count++;
	scsi_sequence_track(seq, chan, &task->entry, range);
	scsi_sequence_sleep(seq, 0, first);
	return false;
}

/* ---- Requests ---- */

void scsi_sequence_fail_io(struct scsi_sequence *seq)
{
	scsi_fail_io(seq->task, &seq->base.io);
	scsi_sequence_finish(seq);
}

static void request_ended(struct bdev_sequence *base)
{
	struct scsi_sequence *seq = scsi_sequence_from(base);
	const struct bdev_io *io = &base->io;

	if (io->status == BDEV_OK || (io->op == BDEV_COPY && io->status == BDEV_UNSUPPORTED))
		seq->next(seq);
	else if (io->status == BDEV_NO_SPACE && seq->on_no_space && bdev_may_wait_for_room(io))
		seq->on_no_space(seq);
	else
		scsi_sequence_fail_io(seq);
}

void scsi_sequence_submit(struct scsi_sequence *seq, struct scsi_chan *chan, scsi_step *next)
{
	if (finish_if_aborted(seq))
		return;
	seq->next = next;
	seq->base.io.flags = (seq->base.io.flags & ~BDEV_HOST_MASK) | chan->io_flags;
	bdev_sequence_submit(&seq->base, chan->bdev_chan, request_ended);
}

void scsi_sequence_transfer(struct scsi_sequence *seq, struct scsi_chan *chan, enum bdev_op op,
			    struct block_range range, unsigned protect_code, scsi_step *next)
{
	bdev_sequence_prepare(&seq->base, chan->bdev_chan, op, range);
	seq->base.io.flags = seq->io_flags;
	if (chan->pi_type)
		scsi_protect(&seq->base.io, chan, protect_code);
	scsi_sequence_submit(seq, chan, next);
}

void scsi_sequence_flush(struct scsi_sequence *seq, struct scsi_chan *chan, scsi_step *next)
{
	seq->base.io = (struct bdev_io){ .op = BDEV_FLUSH };
	scsi_sequence_submit(seq, chan, next);
}

void scsi_sequence_finish_write(struct scsi_sequence *seq)
{
	if (seq->task->chan->write_flags & BDEV_FUA)
		scsi_sequence_flush(seq, seq->task->chan, scsi_sequence_finish);
	else
		scsi_sequence_finish(seq);
}

/* ---- The workqueue ---- */

static void back_from_workqueue(struct bdev_sequence *base)
{
	struct scsi_sequence *seq = scsi_sequence_from(base);

	seq->task->entry.on_workqueue = false;
	seq->next(seq);
}

/* The nexus and the unit are not freed while they have a command. */
static void run_on_workqueue(struct bdev_sequence *base)
{
	struct scsi_sequence *seq = scsi_sequence_from(base);

	control_lock();
	seq->work(seq);
	control_unlock();
}

void scsi_sequence_on_workqueue(struct scsi_sequence *seq, scsi_step *work, scsi_step *next)
{
	seq->work = work;
	seq->next = next;
	seq->task->entry.on_workqueue = true;
	bdev_sequence_call(&seq->base, &seq->task->chan->nexus->lu->workqueue, run_on_workqueue,
			   back_from_workqueue);
}
