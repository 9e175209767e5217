/* How a job's thread has a reactor submit requests and take range locks. */
#include <inttypes.h>
#include <string.h>

#include "core.h"
#include "job_private.h"

#define RECANCEL_NS   (10 * NS_PER_MS)
#define LOCK_RETRY_NS (20 * NS_PER_MS)

/* ---- Requests ---- */

struct job_batch {
	struct job *job;
	struct job_request *requests;
	unsigned count, unfinished;
	uint64_t began_ns, ended_ns; /* on the reactor */
	atomic_bool ended;
	struct message message;
};

static void count_down(struct job_batch *batch)
{
	const struct job *job = batch->job;

	if (--batch->unfinished)
		return;
	batch->ended_ns = monotonic_ns();
	batch->ended = true; /* the batch may now be gone */
	control_wake(job);
}

static void request_ended(struct bdev_io *io)
{
	count_down(container_of(io, struct job_request, io)->batch);
}

static enum bdev_result submit(struct job_request *request)
{
	struct bdev_chan *chan = bdev_channel(request->bdev, reactor_self());

	return request->ignores_limits
		       ? bdev_submit_past_gate(chan, &request->io, request->own_pauses)
		       : bdev_submit(chan, &request->io);
}

static void submit_batch(struct message *message)
{
	struct job_batch *batch = container_of(message, struct job_batch, message);

	batch->began_ns = monotonic_ns();
	batch->unfinished = 1;
	for (unsigned i = 0; i < batch->count; i++) {
		struct job_request *request = &batch->requests[i];

		request->batch = batch;
		request->io.done = request_ended;
		request->io.flags |= BDEV_INDIVISIBLE;
		if (submit(request) == BDEV_QUEUED)
			batch->unfinished++;
	}
	count_down(batch);
}

static void cancel_batch(void *arg)
{
	const struct job_batch *batch = arg;

	for (unsigned i = 0; i < batch->count; i++)
		bdev_cancel(&batch->requests[i].io);
}

static int check_result(const struct job_request *request, struct error *error)
{
	const struct bdev_io *io = &request->io;
	const char *name = request->name;

	if (io->status == BDEV_OK)
		return 0;
	if (io->status == BDEV_CANCELLED)
		return -ECANCELED;
	if (io->op == BDEV_FLUSH)
		return fail(error, EIO, "A flush of '%s' failed: %s.", name,
			    bdev_status_text(io->status));
	return fail(error, EIO, "A %s at block %" PRIu64 " of '%s' failed: %s.",
		    bdev_op_name(io->op), io->lba, name, bdev_status_text(io->status));
}

unsigned job_prepare_requests(struct job *job, struct job_request *requests, unsigned count)
{
	for (unsigned i = 0; i < count; i++) {
		/* The device may be replaced and deleted meanwhile. */
		memcpy(requests[i].name, requests[i].bdev->name, NAME_BYTES);
		job_pace_note(job, requests[i].bdev);
	}
	return job->reactor;
}

int job_submit(struct job *job, struct job_request *requests, unsigned count, struct error *error)
{
	struct job_batch batch = { .job = job, .requests = requests, .count = count };
	uint64_t called_ns = monotonic_ns();
	int rc = 0;

	reactor_post(job_prepare_requests(job, requests, count), &batch.message, submit_batch);
	control_wait(job, batch.ended || job->cancelled);
	while (!control_wait_deadline(job, batch.ended, monotonic_ns() + RECANCEL_NS))
		reactor_call(job->reactor, cancel_batch, &batch);
	job->pace.idle_ns += monotonic_ns() - called_ns - (batch.ended_ns - batch.began_ns);
	for (unsigned i = 0; i < count && rc == 0; i++)
		rc = check_result(&requests[i], error);
	return rc;
}

int job_submit_op(struct job *job, struct bdev *bdev, enum bdev_op op, uint8_t flags,
		  struct block_range range, struct error *error)
{
	struct job_request request = {
		.bdev = bdev,
		.io = { .op = op, .flags = flags, .lba = range.lba, .nblocks = range.nblocks },
	};

	assert(range.nblocks <= UINT32_MAX);
	return job_submit(job, &request, 1, error);
}

/* ---- Range locks ---- */

struct lock_attempt {
	struct range_lock_request request;
	struct range_lock *lock;
	bool granted;
	struct waiter waiter;
};

static void lock_answered(struct range_lock_request *request, bool granted)
{
	struct lock_attempt *attempt = container_of(request, struct lock_attempt, request);

	attempt->granted = granted;
	waiter_wake(&attempt->waiter);
}

static void ask_for_lock(struct message *message)
{
	struct lock_attempt *attempt = container_of(message, struct lock_attempt, waiter.message);

	range_lock_acquire(attempt->lock, &attempt->request);
}

int job_lock_range(struct job *job, struct range_lock *lock, struct block_range range)
{
	struct lock_attempt attempt = { .request = { .range = range, .done = lock_answered },
					.lock = lock };

	while (!job->cancelled) {
		WITHOUT_CONTROL_LOCK(
			reactor_post_and_wait(job->reactor, &attempt.waiter, ask_for_lock));
		if (attempt.granted)
			return 0;
		control_wait_deadline(job, job->cancelled, monotonic_ns() + LOCK_RETRY_NS);
	}
	return -ECANCELED;
}
