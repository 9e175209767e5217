/* Runs a command as a job of the block layer, which aborts and failed requests end. */
#include "job.h"

#define OPCODE_UNMAP 0x42

static bool has_free_job(const struct scsi_path *path, enum scsi_wait wait)
{
	return path->job_count <
	       (wait == WAIT_FOR_UNMAP_JOB ? JOBS_PER_PATH : GENERAL_JOBS_PER_PATH);
}

static void wake_for_job(struct scsi_path *path, enum scsi_wait wait)
{
	while (has_free_job(path, wait) && !TAILQ_EMPTY(&path->parked[wait]))
		scsi_wake_first(&path->parked[wait]);
}

void scsi_job_finish(struct scsi_job *job)
{
	struct scsi_task *task = job->task;
	struct scsi_path *path = task->path;

	if (job->cleanup)
		job->cleanup(job);
	bdev_job_unlock(&job->base);
	scsi_claim_remove(path, &task->claim);
	task->claim.has_job = false;
	bdev_job_free(&job->base);
	path->job_count--;
	wake_for_job(path, WAIT_FOR_JOB);
	wake_for_job(path, WAIT_FOR_UNMAP_JOB);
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
	enum scsi_outcome fate = job->task->claim.fate;

	if (fate == SCSI_COMPLETED)
		return false;
	scsi_abandon(job->task, fate);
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
	struct scsi_path *path = task->path;
	struct scsi_job *job;

	if (range_is_locked(&path->tracker, range))
		return scsi_park(task, WAIT_FOR_LOCK);
	if (!has_free_job(path, wait))
		return scsi_park(task, wait);

	job = scsi_job_from(bdev_job_alloc());
	job->task = task;
	job->rest = range;
	job->cleanup = job->on_no_space = NULL;
	job->io_flags = 0;
	path->job_count++;
	scsi_job_track(job, path, &task->claim, range);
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

void scsi_job_submit(struct scsi_job *job, struct scsi_path *path, scsi_step *next)
{
	if (finish_if_aborted(job))
		return;
	job->next = next;
	bdev_job_submit(&job->base, path->chan, request_ended);
}

void scsi_job_transfer(struct scsi_job *job, struct scsi_path *path, enum bdev_op op,
		       struct block_range range, unsigned protect_code, scsi_step *next)
{
	bdev_job_prepare(&job->base, path->chan, op, range);
	job->base.io.flags = job->io_flags;
	if (path->pi_type)
		scsi_protect(&job->base.io, path, protect_code);
	scsi_job_submit(job, path, next);
}

void scsi_job_flush(struct scsi_job *job, struct scsi_path *path, scsi_step *next)
{
	job->base.io = (struct bdev_io){ .op = BDEV_FLUSH };
	scsi_job_submit(job, path, next);
}

void scsi_job_finish_write(struct scsi_job *job)
{
	if (job->task->path->write_flags & BDEV_FUA)
		scsi_job_flush(job, job->task->path, scsi_job_finish);
	else
		scsi_job_finish(job);
}

/* ---- The workqueue ---- */

static void back_from_workqueue(struct bdev_job *base)
{
	struct scsi_job *job = scsi_job_from(base);

	job->task->claim.on_workqueue = false;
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
	job->task->claim.on_workqueue = true;
	bdev_job_call(&job->base, &job->task->path->nexus->lu->workqueue, run_on_workqueue,
		      back_from_workqueue);
}
