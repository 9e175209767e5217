/* The engine on Linux's native asynchronous I/O. */
#include <libaio.h>
#include <string.h>

#include "file.h"

#define EVENT_RING_MAGIC 0xa10a10a1

/* What a context's handle points to. The kernel keeps this layout but exports no header for it. */
struct event_ring {
	unsigned id;
	unsigned size;
	_Atomic unsigned head;
	_Atomic unsigned tail;
	unsigned magic;
	unsigned compatible_features;
	unsigned incompatible_features;
	unsigned header_bytes;
	struct io_event events[];
};

struct aio_ring {
	struct file_ring common;
	io_context_t context;
	unsigned staged;
	struct iocb *pointers[FILE_RING_SLOTS];
	struct iocb blocks[FILE_RING_SLOTS];
};

static struct aio_ring *aio_ring_of(struct file_ring *ring)
{
	return container_of(ring, struct aio_ring, common);
}

static bool has_known_layout(io_context_t context)
{
	const struct event_ring *events = (const struct event_ring *)context;

	return events->magic == EVENT_RING_MAGIC && events->incompatible_features == 0 &&
	       events->header_bytes == sizeof(*events);
}

static struct file_ring *open_ring(struct error *error)
{
	io_context_t context = NULL;
	int rc = io_setup(FILE_RING_SLOTS, &context);
	struct aio_ring *ring;

	if (rc) {
		fail(error, -rc, "Cannot set up asynchronous I/O: %s. %s", strerror(-rc),
		     rc == -EAGAIN ? "Raise the sysctl fs.aio-max-nr." : "Use a uring disk.");
		return NULL;
	}
	if (!has_known_layout(context)) {
		io_destroy(context);
		fail(error, ENOTSUP,
		     "This kernel's ring of AIO events has an unknown layout. Use a "
		     "uring disk.");
		return NULL;
	}
	ring = xalloc(sizeof(*ring));
	ring->context = context;
	for (unsigned i = 0; i < FILE_RING_SLOTS; i++)
		ring->pointers[i] = &ring->blocks[i];
	return &ring->common;
}

static void describe(struct iocb *block, struct file_request *request)
{
	const struct bdev_io *io = bdev_io_of_scratch(request);

	*block = (struct iocb){
		.data = request,
		.aio_rw_flags = request->rw_flags,
		.aio_lio_opcode = io->op == BDEV_READ ? IO_CMD_PREADV : IO_CMD_PWRITEV,
		.aio_fildes = request->fd,
		.u.c = { .buf = io->data.iov, .nbytes = io->data.count, .offset = request->offset },
	};
}

/* The kernel stops at a transfer that it refuses, and says why only if that is the first. */
static void submit_blocks(io_context_t context, struct iocb **blocks, unsigned count)
{
	for (unsigned next = 0; next < count;) {
		int taken = io_submit(context, count - next, &blocks[next]);

		if (likely(taken > 0))
			next += taken;
		else
			file_request_return(blocks[next++]->data, taken);
	}
}

/* Not plain writes: ext4 would keep the inode locked until each had reached the drive. */
static void start(struct file_request *request)
{
	io_context_t context = aio_ring_of(request->ring)->context;
	struct iocb blocks[FILE_MOST_PER_WORKER_CALL], *pointers[FILE_MOST_PER_WORKER_CALL];

	while (request) {
		unsigned count = 0;

		for (struct file_request *next; request && count < FILE_MOST_PER_WORKER_CALL;
		     request = next) {
			next = STAILQ_NEXT(request, link);
			pointers[count] = &blocks[count];
			describe(&blocks[count++], request);
			/* Pairs with reap(), which may have it before io_submit() returns. */
			atomic_store_explicit(&request->handed_over, true, memory_order_release);
		}
		submit_blocks(context, pointers, count);
	}
}

static void stage(struct file_ring *common, struct file_request *request)
{
	struct aio_ring *ring = aio_ring_of(common);

	describe(&ring->blocks[ring->staged++], request);
}

static void submit(struct file_ring *common)
{
	struct aio_ring *ring = aio_ring_of(common);

	submit_blocks(ring->context, ring->pointers, ring->staged);
	ring->staged = 0;
}

static bool reap(struct file_ring *common)
{
	struct event_ring *events = (struct event_ring *)aio_ring_of(common)->context;
	unsigned head = atomic_load_explicit(&events->head, memory_order_relaxed);
	unsigned tail = atomic_load_explicit(&events->tail, memory_order_acquire);

	if (head == tail)
		return false;
	while (head != tail) {
		struct io_event event = events->events[head];
		struct file_request *request = event.data;

		head = head + 1 == events->size ? 0 : head + 1;
		atomic_store_explicit(&events->head, head, memory_order_release);
		atomic_load_explicit(&request->handed_over, memory_order_acquire);
		file_request_ended(request, (long)event.res);
	}
	return true;
}

static struct file_ring *rings[MAX_REACTORS];

const struct file_engine file_aio_engine = {
	.open = open_ring,
	.stage = stage,
	.submit = submit,
	.reap = reap,
	.start = start,
	.rings = rings,
};
