/* The engine on io_uring. */
#include <liburing.h>
#include <stdlib.h>
#include <string.h>

#include "file.h"

struct uring_ring {
	struct file_ring common;
	struct io_uring uring;
	cpu_set_t worker_cpus;
	bool workers_placed;
};

static struct io_uring *uring_of(struct file_ring *ring)
{
	return &container_of(ring, struct uring_ring, common)->uring;
}

void file_uring_order_mappings(void)
{
	static _Atomic unsigned changes;

	changes++;
}

static struct file_ring *open_ring(struct error *error)
{
	struct uring_ring *ring = xalloc(sizeof(*ring));
	/* Or the kernel interrupts the reactor for each completion, which halves its rate. */
	int rc = io_uring_queue_init(FILE_RING_SLOTS, &ring->uring,
				     IORING_SETUP_COOP_TASKRUN | IORING_SETUP_TASKRUN_FLAG);
	unsigned most_workers[2] = { FILE_RING_SLOTS, 0 };

	if (rc) {
		fail(error, -rc,
		     "Cannot set up io_uring: %s. Allow it (see the sysctl "
		     "kernel.io_uring_disabled and any seccomp filter; it needs Linux 5.19), "
		     "or use an aio disk.",
		     strerror(-rc));
		free(ring);
		return NULL;
	}
	file_uring_order_mappings();
	/* Or one hung disk could occupy all the kernel's workers. */
	io_uring_register_iowq_max_workers(&ring->uring, most_workers);
	sched_getaffinity(0, sizeof(ring->worker_cpus), &ring->worker_cpus);
	return &ring->common;
}

/*
 * On the cores of our own workers, away from reactors. Only a thread that has submitted something
 * may ask, and the answer does not move a worker that exists already.
 */
static COLD void place_workers(struct uring_ring *ring)
{
	struct io_uring_sqe *entry = io_uring_get_sqe(&ring->uring);

	io_uring_prep_nop(entry);
	entry->flags = IOSQE_CQE_SKIP_SUCCESS;
	io_uring_submit(&ring->uring);
	io_uring_register_iowq_aff(&ring->uring, sizeof(ring->worker_cpus), &ring->worker_cpus);
	ring->workers_placed = true;
}

void file_uring_describe(struct io_uring_sqe *entry, struct file_request *request)
{
	const struct bdev_io *io = bdev_io_of_scratch(request);
	const struct iovec *iov = io->data.iov;
	bool read = io->op == BDEV_READ;

	if (io->data.count == 1)
		io_uring_prep_rw(read ? IORING_OP_READ : IORING_OP_WRITE, entry, request->fd,
				 iov->iov_base, iov->iov_len, request->offset);
	else
		io_uring_prep_rw(read ? IORING_OP_READV : IORING_OP_WRITEV, entry, request->fd, iov,
				 io->data.count, request->offset);
	entry->rw_flags = request->rw_flags;
	entry->flags = request->rw_flags & RWF_NOWAIT ? 0 : IOSQE_ASYNC;
	io_uring_sqe_set_data(entry, request);
}

static void stage(struct file_ring *common, struct file_request *request)
{
	struct uring_ring *ring = container_of(common, struct uring_ring, common);

	if (unlikely(!ring->workers_placed))
		place_workers(ring);
	file_uring_describe(io_uring_get_sqe(&ring->uring), request);
}

/* Also lets the kernel post completions. What it does not take waits for the next pass. */
static void submit(struct file_ring *ring)
{
	struct io_uring *uring = uring_of(ring);

	if (io_uring_sq_ready(uring) || IO_URING_READ_ONCE(*uring->sq.kflags) & IORING_SQ_TASKRUN)
		io_uring_submit(uring);
}

static bool reap(struct file_ring *ring)
{
	struct io_uring *uring = uring_of(ring);
	unsigned ready = io_uring_cq_ready(uring);

	for (unsigned i = 0; i < ready; i++) {
		struct io_uring_cqe entry = uring->cq.cqes[*uring->cq.khead & uring->cq.ring_mask];

		io_uring_cq_advance(uring, 1);
		file_request_ended(io_uring_cqe_get_data(&entry), entry.res);
	}
	return ready;
}

static struct file_ring *rings[MAX_REACTORS];

const struct file_engine file_uring_engine = {
	.open = open_ring,
	.stage = stage,
	.submit = submit,
	.reap = reap,
	.rings = rings,
};
