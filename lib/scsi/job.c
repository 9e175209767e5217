/* Jobs: the passage from one step to the next. */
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
	if (job->holds_lock)
		scsi_job_unlock(job);
	scsi_claim_remove(path, &task->claim);
	scsi_job_put(job);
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

/* Asked only before more is begun, so a job that got to its end reports what it really did. */
static bool finish_if_aborted(struct scsi_job *job)
{
	enum scsi_outcome fate = job->task->claim.fate;

	if (fate == SCSI_COMPLETED)
		return false;
	scsi_abandon(job->task, fate);
	scsi_job_finish(job);
	return true;
}

static void pause_ended(struct timer *timer)
{
	struct scsi_job *job = container_of(timer, struct scsi_job, timer);

	if (!finish_if_aborted(job))
		job->next(job);
}

void scsi_job_pause(struct scsi_job *job, uint64_t delay_ns, scsi_step *next)
{
	job->next = next;
	job->timer.expire = pause_ended;
	timer_start(&job->timer, reactor_now_ns() + delay_ns);
}

bool scsi_job_start(struct scsi_task *task, struct scsi_range range, scsi_step *first)
{
	enum scsi_wait wait = task->cdb[0] == OPCODE_UNMAP ? WAIT_FOR_UNMAP_JOB : WAIT_FOR_JOB;
	struct scsi_path *path = task->path;
	struct scsi_job *job;

	if (scsi_is_locked(path, range))
		return scsi_park(task, WAIT_FOR_LOCK);
	if (!has_free_job(path, wait))
		return scsi_park(task, wait);

	job = scsi_job_get();
	memset(job, 0, offsetof(struct scsi_job, locals));
	job->task = task;
	job->rest = range;
	job->reactor = reactor_self();
	task->job = job;
	path->job_count++;
	scsi_claim_add(path, &task->claim, task, range);
	scsi_job_pause(job, 0, first);
	return false;
}

/* ---- Requests ---- */

static void request_ended(struct bdev_io *io)
{
	struct scsi_job *job = container_of(io, struct scsi_task, io)->job;

	if (io->status == BDEV_OK || (io->op == BDEV_COPY && io->status == BDEV_UNSUPPORTED)) {
		job->next(job);
	} else {
		scsi_fail_io(job->task);
		scsi_job_finish(job);
	}
}

static void request_ended_at_once(struct timer *timer)
{
	request_ended(&container_of(timer, struct scsi_job, timer)->task->io);
}

void scsi_job_submit(struct scsi_job *job, struct scsi_path *path, scsi_step *next)
{
	if (finish_if_aborted(job))
		return;
	job->next = next;
	job->task->io.done = request_ended;
	/* It must not be left half done, nor keep the lock while it waits for room. */
	if (job->holds_lock)
		job->task->io.flags |= BDEV_INDIVISIBLE;
	if (bdev_submit(path->chan, &job->task->io) == BDEV_DONE) {
		job->timer.expire = request_ended_at_once;
		timer_start(&job->timer, 0);
	}
}

void scsi_job_transfer(struct scsi_job *job, struct scsi_path *path, enum bdev_op op,
		       struct scsi_range range, unsigned protect_code, scsi_step *next)
{
	uint32_t bytes = range.nblocks << path->block_shift;
	struct bdev_io *io = &job->task->io;

	/* A null disk reads nothing, and the buffer may hold another guest's data. */
	if (op == BDEV_READ)
		memset(job->buffer, 0, bytes);
	*io = (struct bdev_io){ .op = op,
				.flags = job->io_flags,
				.lba = range.lba,
				.nblocks = range.nblocks,
				.data = io_vec_over(&job->segment, job->buffer, bytes) };
	if (path->pi_type)
		scsi_protect(io, path, protect_code);
	scsi_job_submit(job, path, next);
}

void scsi_job_flush(struct scsi_job *job, struct scsi_path *path, scsi_step *next)
{
	job->task->io = (struct bdev_io){ .op = BDEV_FLUSH };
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

static void back_from_workqueue(struct message *message)
{
	struct scsi_job *job = container_of(message, struct scsi_job, message);

	job->task->claim.on_workqueue = false;
	job->next(job);
}

static void run_on_workqueue(struct message *message)
{
	struct scsi_job *job = container_of(message, struct scsi_job, message);

	/* The command's claim keeps its nexus and unit alive. */
	control_lock();
	job->on_workqueue(job);
	control_unlock();
	reactor_post(job->reactor, message, back_from_workqueue);
}

void scsi_job_on_workqueue(struct scsi_job *job, scsi_step *work, scsi_step *next)
{
	job->on_workqueue = work;
	job->next = next;
	job->task->claim.on_workqueue = true;
	workqueue_post(&job->task->path->nexus->lu->workqueue, &job->message, run_on_workqueue);
}
