/* Runs a command as a job of the block layer, which aborts and failed requests end. */
#include "job.h"

#define OPCODE_UNMAP 0x42

static bool has_free_job(const struct scsi_chan *chan, enum scsi_wait wait)
{
	return chan->job_count <
	       (wait == WAIT_FOR_UNMAP_JOB ? JOBS_PER_CHAN : GENERAL_JOBS_PER_CHAN);
}

static void wake_for_job(struct scsi_chan *chan, enum scsi_wait wait)
{
	while (has_free_job(chan, wait) && !TAILQ_EMPTY(&chan->parked[wait]))
		scsi_wake_first(&chan->parked[wait]);
}

void scsi_job_finish(struct scsi_job *job)
{
	struct scsi_task *task = job->task;
	struct scsi_chan *chan = task->chan;

	if (job->cleanup)
		job->cleanup(job);
	bdev_job_unlock(&job->base);
	scsi_task_set_remove(chan, &task->entry);
	task->entry.has_job = false;
	bdev_job_free(&job->base);
	chan->job_count--;
	wake_for_job(chan, WAIT_FOR_JOB);
	wake_for_job(chan, WAIT_FOR_UNMAP_JOB);
	task->done(task);
}

void scsi_job_end(struct scsi_job *job, enum scsi_verdict verdict)
{
	scsi_end(job->task, verdict);
	scsi_job_finish(job);
}

/* Checked only before more work starts, so a job that has done it all reports its real result. */
static bool finish_if_aborted(struct scsi_job *job)
{
	enum scsi_outcome abort_outcome = job->task->entry.abort_outcome;

	if (abort_outcome == SCSI_COMPLETED)
		return false;
	scsi_abandon(job->task, abort_outcome);
	scsi_job_finish(job);
	return true;
}

static void wake_up(struct bdev_job *base)
{
	struct scsi_job *job = scsi_job_from(base);

	if (!finish_if_aborted(job))
		job->next(job);
}

void scsi_job_sleep(struct scsi_job *job, uint64_t delay_ns, scsi_step *next)
{
	job->next = next;
	bdev_job_sleep(&job->base, delay_ns, wake_up);
}

bool scsi_job_start(struct scsi_task *task, struct block_range range, scsi_step *first)
{
	enum scsi_wait wait = task->cdb[0] == OPCODE_UNMAP ? WAIT_FOR_UNMAP_JOB : WAIT_FOR_JOB;
	struct scsi_chan *chan = task->chan;
	struct scsi_job *job;

	if (range_is_locked(&chan->tracker, range))
		return scsi_park(task, WAIT_FOR_LOCK);
	if (!has_free_job(chan, wait))
		return scsi_park(task, wait);

	job = scsi_job_from(bdev_job_alloc());
	job->task = task;
	job->rest = range;
	job->cleanup = job->on_no_space = NULL;
	job->io_flags = 0;
	chan->job_count++;
	scsi_job_track(job, chan, &task->entry, range);
	scsi_job_sleep(job, 0, first);
	return false;
}

/* ---- Requests ---- */

void scsi_job_fail_io(struct scsi_job *job)
{
	scsi_fail_io(job->task, &job->base.io);
	scsi_job_finish(job);
}

static void request_ended(struct bdev_job *base)
{
	struct scsi_job *job = scsi_job_from(base);
	const struct bdev_io *io = &base->io;

	if (io->status == BDEV_OK || (io->op == BDEV_COPY && io->status == BDEV_UNSUPPORTED))
		job->next(job);
	else if (io->status == BDEV_NO_SPACE && job->on_no_space && bdev_may_wait_for_room(io))
		job->on_no_space(job);
	else
		scsi_job_fail_io(job);
}

void scsi_job_submit(struct scsi_job *job, struct scsi_chan *chan, scsi_step *next)
{
	if (finish_if_aborted(job))
		return;
	job->next = next;
	bdev_job_submit(&job->base, chan->bdev_chan, request_ended);
}

void scsi_job_transfer(struct scsi_job *job, struct scsi_chan *chan, enum bdev_op op,
		       struct block_range range, unsigned protect_code, scsi_step *next)
{
	bdev_job_prepare(&job->base, chan->bdev_chan, op, range);
	job->base.io.flags = job->io_flags;
	if (chan->pi_type)
		scsi_protect(&job->base.io, chan, protect_code);
	scsi_job_submit(job, chan, next);
}

void scsi_job_flush(struct scsi_job *job, struct scsi_chan *chan, scsi_step *next)
{
	job->base.io = (struct bdev_io){ .op = BDEV_FLUSH };
	scsi_job_submit(job, chan, next);
}

void scsi_job_finish_write(struct scsi_job *job)
{
	if (job->task->chan->write_flags & BDEV_FUA)
		scsi_job_flush(job, job->task->chan, scsi_job_finish);
	else
		scsi_job_finish(job);
}

/* ---- The workqueue ---- */

static void back_from_workqueue(struct bdev_job *base)
{
	struct scsi_job *job = scsi_job_from(base);

	job->task->entry.on_workqueue = false;
	job->next(job);
}

/* The nexus and the unit are not freed while they have a command. */
static void run_on_workqueue(struct bdev_job *base)
{
	struct scsi_job *job = scsi_job_from(base);

	control_lock();
	job->work(job);
	control_unlock();
}

void scsi_job_on_workqueue(struct scsi_job *job, scsi_step *work, scsi_step *next)
{
	job->work = work;
	job->next = next;
	job->task->entry.on_workqueue = true;
	bdev_job_call(&job->base, &job->task->chan->nexus->lu->workqueue, run_on_workqueue,
		      back_from_workqueue);
}
