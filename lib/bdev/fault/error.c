/* A device that fails, holds or corrupts chosen requests. For tests. */
#include <stdio.h>
#include <stdlib.h>

#include "bdev/filter.h"
#include "vscsi/bdev/fault.h"

#define FAULTY_OPS (BDEV_FLUSH + 1)

struct error_disk {
	struct filter filter;
	struct bdev_fault faults[FAULTY_OPS];
	_Atomic uint32_t strikes_left[FAULTY_OPS];
};

/* Stands in for a request whose end must be seen, since a forwarded one never comes back. */
struct proxy {
	struct bdev_io io;
	struct bdev_io *original;
	struct error_queue *queue;
	struct iovec copy; /* of a write's data, so that the caller's is not corrupted */
	uint64_t corrupt_offset;
	uint8_t corrupt_mask;
};

struct error_queue {
	struct error_disk *disk;
	struct bdev_chan *base;
	struct bdev_fault faults[FAULTY_OPS];
	struct bdev_io_queue held;
	bool counts_depth;
	unsigned depth;
	struct proxy proxies[BDEV_FAULT_MAX_DEPTH + 1];
};

static struct error_disk *error_of(struct bdev *bdev)
{
	return container_of(bdev, struct error_disk, filter.bdev);
}

/* ---- Proxies ---- */

static void corrupt(const struct proxy *proxy)
{
	uint8_t byte;

	if (proxy->corrupt_mask && io_vec_read(&proxy->io.data, proxy->corrupt_offset, &byte, 1)) {
		byte ^= proxy->corrupt_mask;
		io_vec_write(&proxy->io.data, proxy->corrupt_offset, &byte, 1);
	}
}

static struct bdev_io *retire(struct proxy *proxy)
{
	struct bdev_io *original = proxy->original;

	if (proxy->io.op == BDEV_READ && proxy->io.status == BDEV_OK)
		corrupt(proxy);
	original->status = proxy->io.status;
	original->pi.failed_block = proxy->io.pi.failed_block;
	free(proxy->copy.iov_base);
	proxy->original = NULL;
	proxy->queue->depth--;
	return original;
}

static void proxy_done(struct bdev_io *io)
{
	struct bdev_io *original = retire(container_of(io, struct proxy, io));

	bdev_complete(original, original->status);
}

/* `corruption` may be NULL. */
static enum bdev_result send_proxy(struct error_queue *queue, struct bdev_io *io,
				   const struct bdev_fault *corruption)
{
	struct proxy *proxy = queue->proxies;

	while (proxy->original)
		proxy++;
	*proxy = (struct proxy){ .io = *io, .original = io, .queue = queue };
	proxy->io.lba = io->device_lba;
	proxy->io.done = proxy_done;
	bdev_io_set_parent(&proxy->io, io);
	queue->depth++;
	if (corruption) {
		proxy->corrupt_offset = corruption->corrupt_offset;
		proxy->corrupt_mask = corruption->corrupt_mask;
	}
	if (corruption && io->op == BDEV_WRITE) {
		proxy->io.data = io_vec_over(&proxy->copy, xalloc(io->data.bytes), io->data.bytes);
		io_vec_read(&io->data, 0, proxy->copy.iov_base, io->data.bytes);
		corrupt(proxy);
	}
	if (bdev_submit(queue->base, &proxy->io) == BDEV_QUEUED)
		return BDEV_QUEUED;
	retire(proxy);
	return BDEV_DONE;
}

/* ---- Requests ---- */

static const struct bdev_fault *draw_fault(struct error_queue *queue, const struct bdev_io *io)
{
	enum bdev_op op = io->op == BDEV_WRITE_ZEROES ? BDEV_WRITE : io->op;
	const struct bdev_fault *fault = &queue->faults[op];
	_Atomic uint32_t *strikes_left = &queue->disk->strikes_left[op];
	uint32_t left = *strikes_left;

	if (queue->depth < fault->queue_depth ||
	    (fault->kind == BDEV_FAULT_CORRUPT && io->op > BDEV_WRITE))
		return NULL;
	while (left && !atomic_compare_exchange_weak(strikes_left, &left, left - 1))
		;
	return left ? fault : NULL;
}

static enum bdev_result error_submit(void *opaque, struct bdev_io *io)
{
	struct error_queue *queue = opaque;
	const struct bdev_fault *fault;

	if (io->op >= FAULTY_OPS)
		return filter_pass(queue->base, io);
	if (queue->depth == ARRAY_SIZE(queue->proxies))
		return BDEV_BUSY;
	fault = draw_fault(queue, io);
	if (!fault)
		return queue->counts_depth ? send_proxy(queue, io, NULL)
					   : filter_pass(queue->base, io);
	switch (fault->kind) {
	case BDEV_FAULT_HOLD:
		STAILQ_INSERT_TAIL(&queue->held, io, link);
		return BDEV_QUEUED;
	case BDEV_FAULT_CORRUPT:
		return send_proxy(queue, io, fault);
	case BDEV_FAULT_BUSY:
		return BDEV_BUSY;
	default:
		io->pi.failed_block = 0;
		return bdev_done(io, fault->status);
	}
}

/* ---- Control ---- */

static void take_faults(void *opaque)
{
	struct error_disk *disk = opaque;
	struct error_queue *queue = disk->filter.queues[reactor_self()];

	queue->counts_depth = false;
	for (unsigned op = 0; op < FAULTY_OPS; op++) {
		queue->faults[op] = disk->faults[op];
		queue->counts_depth |= disk->faults[op].queue_depth > 0;
	}
}

void bdev_error_inject(struct bdev *bdev, enum bdev_op op, const struct bdev_fault *fault)
{
	struct error_disk *disk = error_of(bdev);

	disk->strikes_left[op] = 0;
	disk->faults[op] = *fault;
	reactors_call(take_faults, disk);
	disk->strikes_left[op] = fault->count;
}

static void resume_held(void *opaque)
{
	struct error_queue *queue = filter_of(opaque)->queues[reactor_self()];
	struct bdev_io *io;

	while ((io = STAILQ_FIRST(&queue->held))) {
		STAILQ_REMOVE_HEAD(&queue->held, link);
		filter_resume(queue->base, io);
	}
}

void bdev_error_clear(struct bdev *bdev)
{
	for (enum bdev_op op = 0; op < FAULTY_OPS; op++)
		bdev_error_inject(bdev, op, &(struct bdev_fault){ .count = 0 });
	reactors_call(resume_held, bdev);
}

static void *error_open_queue(struct bdev *bdev, unsigned reactor, struct error *error)
{
	struct error_queue *queue = xalloc(sizeof(*queue));

	queue->disk = error_of(bdev);
	queue->base = bdev_channel(filter_of(bdev)->base, reactor);
	STAILQ_INIT(&queue->held);
	return filter_of(bdev)->queues[reactor] = queue;
}

static const struct bdev_driver error_driver = {
	.name = "error",
	.product = "Error Injection Disk",
	.submit = error_submit,
	.open_queue = error_open_queue,
	.close_queue = free,
	.base = filter_base,
	.stop_holding = bdev_error_clear,
	.destroy = filter_destroy,
};

void bdev_error_clear_all(void)
{
	for (struct bdev *bdev = NULL; (bdev = bdev_next(bdev));)
		if (bdev->driver == &error_driver)
			bdev_error_clear(bdev);
}

struct bdev *bdev_error_create(struct bdev *base, const uuid_t uuid, struct error *error)
{
	struct error_disk *disk = xalloc(sizeof(*disk));
	char name[NAME_BYTES + 3];

	snprintf(name, sizeof(name), "EE_%s", base->name);
	disk->filter.bdev.driver = &error_driver;
	disk->filter.base = base;
	disk->filter.holder.kind = "the error device";
	return filter_register(&disk->filter, name, uuid, error);
}
