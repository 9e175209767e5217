#include "child.h"

#include <stdlib.h>

#include "core.h"
#include "vscsi/buffer_pool.h"

#define CHILDREN_PER_POLL 64
#define BYTES_PER_POLL	  (256 * KiB) /* the reactor may have to copy them, and other VMs wait */
#define LARGE_BUFFERS	  16
#define MEDIUM_BYTES	  (32 * KiB)

/* One reactor's parents that have more children to start. */
struct parent_queue {
	alignas(CACHE_LINE) struct bdev_io_queue waiting;
	struct poller poller;
	struct bdev_children *owner;
};

struct bdev_children {
	const struct bdev_child_ops *ops;
	struct buffer_pool *requests;
	struct buffer_pool *pages;	    /* one for each child, so these never run out */
	struct buffer_pool *medium_buffers; /* may be NULL */
	struct buffer_pool *large_buffers;
	struct parent_queue queues[];
};

/* ---- Bounce buffers ---- */

static struct buffer_pool *pool_for(const struct bdev_children *children, size_t bytes)
{
	if (bytes <= PAGE_BYTES)
		return children->pages;
	return bytes <= MEDIUM_BYTES && children->medium_buffers ? children->medium_buffers
								 : children->large_buffers;
}

bool bdev_child_bounce(struct bdev_child *child, uint32_t bytes)
{
	struct buffer_pool *pool = pool_for(child->owner, bytes);
	void *buffer = buffer_pool_get(pool);

	if (buffer)
		child->io.data = buffer_pool_vec(pool, &child->bounce, buffer, bytes);
	return buffer;
}

/* ---- Ending ---- */

static void put_parent(struct bdev_io *parent)
{
	if (--bdev_io_scratch(parent, struct bdev_parent)->unfinished == 0)
		bdev_complete(parent, parent->status);
}

static void free_child(struct bdev_child *child)
{
	struct bdev_children *children = child->owner;
	struct parent_queue *queue = &children->queues[reactor_self()];

	if (child->bounce.iov_base)
		buffer_pool_put(pool_for(children, child->bounce.iov_len), child->bounce.iov_base);
	buffer_pool_put(children->requests, child);
	if (!STAILQ_EMPTY(&queue->waiting))
		poller_wake(&queue->poller);
}

static void end_child(struct bdev_io *io)
{
	struct bdev_child *child = container_of(io, struct bdev_child, io);
	const struct bdev_child_ops *ops = child->owner->ops;
	struct bdev_io *parent = io->parent;

	if (ops->end && ops->end(parent->chan->queue, child) == BDEV_QUEUED)
		return;
	if (unlikely(io->op == BDEV_QUERY_EXTENT))
		parent->extent = io->extent;
	if (unlikely(io->status != BDEV_OK) && parent->status == BDEV_OK) {
		parent->status = io->status;
		parent->pi.failed_block = io->pi.failed_block;
	}
	free_child(child);
	put_parent(parent);
}

/* ---- Starting ---- */

static void copy_request(struct bdev_io *io, struct bdev_io *parent)
{
	io->op = parent->op;
	io->flags = parent->flags;
	io->status = BDEV_OK;
	io->counted_in = NULL;
	io->nblocks = parent->nblocks;
	io->lba = parent->device_lba;
	io->data = parent->data;
	io->pi = parent->pi;
	io->pi.failed_block = 0;
	io->done = end_child;
	bdev_io_set_parent(io, parent);
}

/* Adds the size of the child's data to `*bytes`. False if it must wait for another child to end. */
static bool start_child(struct bdev_children *children, struct bdev_io *parent, size_t *bytes)
{
	struct bdev_child *child = buffer_pool_get(children->requests);
	enum bdev_result result;

	if (!child)
		return false;
	child->owner = children;
	child->bounce = (struct iovec){ 0 };
	copy_request(&child->io, parent);
	result = children->ops->start(parent->chan->queue, child);
	if (result == BDEV_BUSY) {
		buffer_pool_put(children->requests, child);
		return false;
	}
	bdev_child_parent(child)->unfinished++;
	if (bdev_op_has_data(child->io.op))
		*bytes += child->io.data.bytes;
	if (result == BDEV_DONE)
		end_child(&child->io);
	return true;
}

static bool has_more(struct bdev_io *parent)
{
	const struct bdev_parent *state = bdev_io_scratch(parent, struct bdev_parent);

	return state->next < state->end;
}

static enum poll_result serve_parents(struct poller *poller)
{
	struct parent_queue *queue = container_of(poller, struct parent_queue, poller);
	size_t bytes = 0;

	for (unsigned i = 0; i < CHILDREN_PER_POLL && bytes < BYTES_PER_POLL; i++) {
		struct bdev_io *parent = STAILQ_FIRST(&queue->waiting);

		if (!parent || (has_more(parent) && !start_child(queue->owner, parent, &bytes)))
			return POLL_DONE; /* until a parent arrives or a child ends */
		if (!has_more(parent)) {
			STAILQ_REMOVE_HEAD(&queue->waiting, link);
			put_parent(parent);
		} else if (queue->owner->ops->interleaves) {
			STAILQ_REMOVE_HEAD(&queue->waiting, link);
			STAILQ_INSERT_TAIL(&queue->waiting, parent, link);
		}
	}
	return POLL_PROGRESS;
}

enum bdev_result bdev_start_children(struct bdev_children *children, struct bdev_io *parent,
				     uint32_t end)
{
	struct parent_queue *queue = &children->queues[reactor_self()];

	/* Its place in the queue counts as one unfinished child. */
	*bdev_io_scratch(parent, struct bdev_parent) =
		(struct bdev_parent){ .end = end, .unfinished = 1 };
	STAILQ_INSERT_TAIL(&queue->waiting, parent, link);
	poller_wake(&queue->poller);
	return BDEV_QUEUED;
}

/* ---- Control ---- */

static bool create_pools(struct bdev_children *children, unsigned count, bool dma,
			 struct error *error)
{
	children->requests = buffer_pool_create(children->ops->child_bytes, count, false, error);
	if (!children->requests || !children->ops->bounces)
		return children->requests;
	children->pages = buffer_pool_create(PAGE_BYTES, count, dma, error);
	if (children->pages)
		children->large_buffers =
			buffer_pool_create(BDEV_MAX_BOUNCE_BYTES, LARGE_BUFFERS, dma, error);
	if (!children->large_buffers || !children->ops->medium_buffers)
		return children->large_buffers;
	children->medium_buffers =
		buffer_pool_create(MEDIUM_BYTES, children->ops->medium_buffers, dma, error);
	return children->medium_buffers;
}

struct bdev_children *bdev_children_create(const struct bdev_child_ops *ops, unsigned count,
					   bool dma, struct error *error)
{
	struct bdev_children *children =
		xalloc(sizeof(*children) + reactor_count() * sizeof(struct parent_queue));

	children->ops = ops;
	for (unsigned reactor = 0; reactor < reactor_count(); reactor++) {
		struct parent_queue *queue = &children->queues[reactor];

		STAILQ_INIT(&queue->waiting);
		queue->poller.poll = serve_parents;
		queue->owner = children;
	}
	if (create_pools(children, count, dma, error))
		return children;
	bdev_children_free(children);
	return NULL;
}

static void stop_poller(void *arg)
{
	struct bdev_children *children = arg;

	poller_cancel(&children->queues[reactor_self()].poller);
}

void bdev_children_free(struct bdev_children *children)
{
	if (!children)
		return;
	reactors_call(stop_poller, children);
	buffer_pool_free(children->large_buffers);
	buffer_pool_free(children->medium_buffers);
	buffer_pool_free(children->pages);
	buffer_pool_free(children->requests);
	free(children);
}
