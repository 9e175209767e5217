/* A device that fails, holds or corrupts chosen requests. For tests. */
#include <stdio.h>
#include <stdlib.h>

#include "bdev/child.h"
#include "bdev/filter.h"
#include "vscsi/bdev/fault.h"

#define FAULTY_OPS (BDEV_FLUSH + 1)

struct error_disk {
	struct filter filter;
	struct bdev_children *children;
	struct bdev_fault faults[FAULTY_OPS];
	_Atomic uint32_t strikes_left[FAULTY_OPS];
};

/* A request whose end must be seen goes on as a child, since a forwarded one never comes back. */
struct error_parent {
	struct bdev_parent parent;
	uint64_t corrupt_offset;
	uint8_t corrupt_mask; /* 0 if the data is left alone */
	struct iovec copy;    /* of a write's data, so that the caller's is not corrupted */
};

struct error_queue {
	struct filter_queue filter;
	struct error_disk *disk;
	struct bdev_fault faults[FAULTY_OPS];
	struct bdev_io_queue held;
	bool counts_depth;
	unsigned depth;
};

static struct error_disk *error_of(struct bdev *bdev)
{
	return container_of(bdev, struct error_disk, filter.bdev);
}

/* ---- Child requests ---- */

static void corrupt(const struct bdev_io *io, const struct error_parent *state)
{
	uint8_t byte;

	if (state->corrupt_mask && io_vec_read(&io->data, state->corrupt_offset, &byte, 1)) {
		byte ^= state->corrupt_mask;
		io_vec_write(&io->data, state->corrupt_offset, &byte, 1);
	}
}

static enum bdev_result start_child(void *opaque, struct bdev_child *child)
{
	struct error_queue *queue = opaque;
	struct bdev_io *io = &child->io;
	struct error_parent *state = bdev_io_scratch(io->parent, struct error_parent);

	state->parent.next++;
	if (state->corrupt_mask && io->op == BDEV_WRITE) {
		io->data = io_vec_over(&state->copy, xalloc(io->data.bytes), io->data.bytes);
		io_vec_read(&io->parent->data, 0, state->copy.iov_base, io->data.bytes);
		corrupt(io, state);
	}
	return bdev_submit(queue->filter.base, io);
}

static enum bdev_result end_child(void *opaque, struct bdev_child *child)
{
	struct error_queue *queue = opaque;
	struct error_parent *state = bdev_io_scratch(child->io.parent, struct error_parent);

	if (child->io.op == BDEV_READ && child->io.status == BDEV_OK)
		corrupt(&child->io, state);
	free(state->copy.iov_base);
	queue->depth--;
	return BDEV_DONE;
}

static enum bdev_result send_as_child(struct error_queue *queue, struct bdev_io *io,
				      uint64_t corrupt_offset, uint8_t corrupt_mask)
{
	*bdev_io_scratch(io, struct error_parent) =
		(struct error_parent){ .corrupt_offset = corrupt_offset,
				       .corrupt_mask = corrupt_mask };
	queue->depth++;
	return bdev_start_children(queue->disk->children, io, 1);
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
		return filter_pass(queue->filter.base, io);
	fault = draw_fault(queue, io);
	if (!fault)
		return queue->counts_depth ? send_as_child(queue, io, 0, 0)
					   : filter_pass(queue->filter.base, io);
	switch (fault->kind) {
	case BDEV_FAULT_HOLD:
		STAILQ_INSERT_TAIL(&queue->held, io, link);
		return BDEV_QUEUED;
	case BDEV_FAULT_CORRUPT:
		return send_as_child(queue, io, fault->corrupt_offset, fault->corrupt_mask);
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

	while ((io = bdev_io_dequeue(&queue->held)))
		filter_resume(queue->filter.base, io);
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
	queue->filter.base = bdev_channel(filter_of(bdev)->base, reactor);
	STAILQ_INIT(&queue->held);
	return filter_of(bdev)->queues[reactor] = queue;
}

static void error_destroy(struct bdev *bdev)
{
	bdev_children_free(error_of(bdev)->children);
	filter_destroy(bdev);
}

static const struct bdev_driver error_driver = {
	.name = "error",
	.product = "Error Injection Disk",
	.submit = error_submit,
	.open_queue = error_open_queue,
	.close_queue = free,
	.base = filter_base,
	.check_comparable = filter_check_comparable,
	.passes_through = true,
	.stop_holding = bdev_error_clear,
	.destroy = error_destroy,
};

void bdev_error_clear_all(void)
{
	for (struct bdev *bdev = NULL; (bdev = bdev_next(bdev));)
		if (bdev->driver == &error_driver)
			bdev_error_clear(bdev);
}

struct bdev *bdev_error_create(struct bdev *base, const uuid_t uuid, struct error *error)
{
	static const struct bdev_child_ops ops = { .child_bytes = sizeof(struct bdev_child),
						   .start = start_child,
						   .end = end_child };
	struct error_disk *disk = xalloc(sizeof(*disk));
	char name[NAME_BYTES + 3];

	disk->children = bdev_children_create(&ops, BDEV_FAULT_MAX_DEPTH + 1, false, error);
	if (!disk->children) {
		free(disk);
		return NULL;
	}
	snprintf(name, sizeof(name), "EE_%s", base->name);
	disk->filter.bdev.driver = &error_driver;
	disk->filter.base = base;
	disk->filter.holder.kind = "the error device";
	return filter_register(&disk->filter, name, uuid, error);
}
