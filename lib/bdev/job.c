/* How a job gets from one step to the next. */
#include "vscsi/bdev/job.h"

#include <string.h>

static void wake_up(struct timer *timer)
{
	struct bdev_job *job = container_of(timer, struct bdev_job, timer);

	job->next(job);
}

void bdev_job_sleep(struct bdev_job *job, uint64_t delay_ns, bdev_job_step *next)
{
	job->next = next;
	job->timer.expire = wake_up;
	timer_start(&job->timer, reactor_now_ns() + delay_ns);
}

void bdev_job_prepare(struct bdev_job *job, struct bdev_chan *chan, enum bdev_op op,
		      struct block_range range)
{
	uint32_t bytes = range.nblocks * bdev_of_channel(chan)->block_size;

	/* A null disk reads nothing, and the buffer may hold another guest's data. */
	if (op == BDEV_READ)
		memset(job->buffer, 0, bytes);
	job->io = (struct bdev_io){ .op = op,
				    .lba = range.lba,
				    .nblocks = range.nblocks,
				    .data = io_vec_over(&job->segment, job->buffer, bytes) };
}

static void request_ended(struct bdev_io *io)
{
	struct bdev_job *job = container_of(io, struct bdev_job, io);

	job->next(job);
}

void bdev_job_submit(struct bdev_job *job, struct bdev_chan *chan, bdev_job_step *next)
{
	job->next = next;
	job->io.done = request_ended;
	if (job->holds_lock)
		job->io.flags |= BDEV_INDIVISIBLE;
	if (bdev_submit(chan, &job->io) == BDEV_DONE)
		bdev_job_sleep(job, 0, next);
}

static void lock_answered(struct range_lock_request *request, bool granted)
{
	struct bdev_job *job = container_of(request, struct bdev_job, lock_request);

	job->holds_lock = granted;
	job->next(job);
}

void bdev_job_lock(struct bdev_job *job, struct range_lock *lock, struct block_range range,
		   bdev_job_step *next)
{
	job->next = next;
	job->lock_request = (struct range_lock_request){ .range = range, .done = lock_answered };
	range_lock_acquire(lock, &job->lock_request);
}

void bdev_job_unlock(struct bdev_job *job)
{
	if (job->holds_lock)
		range_lock_release(job->lock_request.lock);
	job->holds_lock = false;
}

static void run_work(struct blocking_call *call)
{
	struct bdev_job *job = container_of(call, struct bdev_job, call);

	job->work(job);
}

static void work_done(struct blocking_call *call)
{
	struct bdev_job *job = container_of(call, struct bdev_job, call);

	job->next(job);
}

void bdev_job_call(struct bdev_job *job, struct workqueue *workqueue, bdev_job_step *work,
		   bdev_job_step *next)
{
	static const struct blocking_ops ops = { .work = run_work, .done = work_done };

	job->work = work;
	job->next = next;
	blocking_call_start(&job->call, workqueue, &ops);
}
