#include "worker_ring.h"

#include <liburing.h>
#include <stdlib.h>
#include <unistd.h>

#include "bound_worker.h"

#define RETRY_US 1000

struct worker_ring {
	struct bound_worker worker;
	struct io_uring uring;	 /* open only during a stay */
	unsigned *_Atomic flags; /* the kernel's; NULL unless it is open */
	_Atomic unsigned in_kernel;
	struct poller poller;
	struct blocking_call collection;
};

/* ---- On the worker ---- */

static _Thread_local struct worker_ring *self;

static bool has_ended_requests(const unsigned *flags)
{
	return IO_URING_READ_ONCE(*flags) & IORING_SQ_TASKRUN;
}

static void return_ended(void)
{
	struct io_uring_cqe *entry;

	/* This enters the kernel whenever the flag is set. */
	while (io_uring_peek_cqe(&self->uring, &entry) == 0) {
		file_request_return(io_uring_cqe_get_data(entry), entry->res);
		io_uring_cqe_seen(&self->uring, entry);
		self->in_kernel--;
	}
}

static void collect(struct blocking_call *unused)
{
	return_ended();
}

static void submit(void)
{
	while (io_uring_sq_ready(&self->uring))
		if (io_uring_submit(&self->uring) <= 0)
			usleep(RETRY_US);
}

static void start_reads(struct blocking_call *call)
{
	for (struct file_request *request = file_request_of(call); request;
	     request = STAILQ_NEXT(request, link)) {
		/* Or this thread would get workers of its own. The reactor retries what fails. */
		request->rw_flags |= RWF_NOWAIT;
		file_uring_describe(io_uring_get_sqe(&self->uring), request);
		self->in_kernel++;
		if (io_uring_sq_ready(&self->uring) == FILE_MOST_PER_WORKER_CALL)
			submit();
	}
	submit();
	return_ended();
}

/* Deferring spares the reactor's core an interrupt for each completion. It needs Linux 6.1. */
static bool open_ring(struct bound_worker *worker)
{
	struct io_uring_params params = {
		.flags = IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN |
			 IORING_SETUP_TASKRUN_FLAG | IORING_SETUP_CQSIZE,
		.cq_entries = FILE_MOST_SLOTS_PER_DISK,
	};

	self = container_of(worker, struct worker_ring, worker);
	if (io_uring_queue_init_params(FILE_MOST_PER_WORKER_CALL, &self->uring, &params))
		return false;
	file_uring_order_mappings();
	self->flags = self->uring.sq.kflags;
	return true;
}

static void close_ring(struct bound_worker *worker)
{
	self->flags = NULL;
	while (self->in_kernel) {
		io_uring_submit_and_wait(&self->uring, 1);
		return_ended();
	}
	reactor_call(worker->reactor, NULL, NULL); /* it may be reading the flags */
	file_uring_order_mappings();
	io_uring_queue_exit(&self->uring);
}

/* ---- On the reactor ---- */

static enum poll_result watch_flags(struct poller *poller)
{
	static const struct blocking_ops ops = { .work = collect, .asynchronous = true };
	struct worker_ring *ring = container_of(poller, struct worker_ring, poller);
	const unsigned *flags = ring->flags;

	if (!flags || (!bound_worker_is_busy(&ring->worker) && !ring->in_kernel))
		return POLL_DONE;
	if (has_ended_requests(flags) && bound_worker_start(&ring->worker, &ring->collection, &ops))
		return POLL_PROGRESS;
	return POLL_WAITING;
}

bool worker_ring_offer(struct worker_ring *ring, struct file_request *first)
{
	static const struct blocking_ops ops = { .work = start_reads, .asynchronous = true };

	if (!bound_worker_offer(&ring->worker, &first->call, &ops))
		return false;
	poller_wake(&ring->poller);
	return true;
}

void worker_ring_stop(struct worker_ring *ring)
{
	poller_cancel(&ring->poller);
	bound_worker_stop(&ring->worker);
}

/* ---- Control ---- */

struct worker_ring *worker_ring_new(unsigned reactor)
{
	static const struct bound_hooks hooks = { .arrive = open_ring, .depart = close_ring };
	struct worker_ring *ring = xalloc(sizeof(*ring));

	bound_worker_init(&ring->worker, reactor, &hooks);
	ring->poller.poll = watch_flags;
	return ring;
}

void worker_ring_free(struct worker_ring *ring)
{
	bound_worker_destroy(&ring->worker);
	free(ring);
}
