/*
 * Turns a request that the driver cannot take into child requests that it can. They are split at
 * its limits, use a bounce buffer where the caller's memory is unsuitable, and carry protection
 * tuples in the device's own form. It also writes out zeroes for a driver without WRITE_ZEROES.
 */
#include <string.h>

#include "child.h"
#include "core.h"
#include "vscsi/buffer_pool.h"

#define CHILDREN	   256
#define CHILD_SEGMENTS	   256
#define TUPLE_BUFFER_BYTES PAGE_BYTES

struct split_child {
	struct bdev_child child;
	uint32_t first_block; /* within the parent */
	struct io_cursor parent_data;
	struct iovec tuples; /* empty without protection */
	struct iovec segments[CHILD_SEGMENTS];
};

/* In the parent's scratch space. */
struct split_parent {
	struct bdev_parent blocks;
	struct io_cursor data;
	bool write_out_zeroes;
};

static struct split_parent *state_of(struct bdev_io *parent)
{
	return bdev_io_scratch(parent, struct split_parent);
}

/* ---- A child's size ---- */

/*
 * A guest that sends no tuples may change a buffer while it is in use, and still expects success.
 * One that does send them must not get bad data stored: a drive checks again, but a copy does not.
 */
static bool needs_stable_data(const struct bdev *bdev, const struct bdev_io *io)
{
	return bdev_checks_tuples(bdev) &&
	       (io->pi.tuples.count == 0 || (io->op == BDEV_WRITE && !bdev->limits.dma));
}

/* Sets `io->nblocks`. Returns whether the data needs a bounce buffer. */
static bool choose_size(struct bdev_io *io)
{
	const struct bdev_chan *chan = io->chan;
	const struct split_parent *state = state_of(io->parent);
	uint32_t block_size = chan->bdev->block_size;
	size_t wanted, usable = 0;

	io->nblocks = MIN(state->blocks.end - state->blocks.next,
			  bdev_most_blocks(&chan->limits, io->op, io->device_lba));
	if (!bdev_op_has_data(io->op))
		return false;

	if (chan->bdev->pi_type)
		io->nblocks = MIN(io->nblocks, TUPLE_BUFFER_BYTES / BDEV_PI_BYTES);
	wanted = (size_t)io->nblocks * block_size;
	if (!state->write_out_zeroes && !needs_stable_data(chan->bdev, io->parent))
		usable = bdev_usable_bytes(&chan->limits, io->data.mem, state->data, wanted,
					   MIN(chan->limits.max_segments, CHILD_SEGMENTS));
	if (usable == wanted)
		return false;
	if (usable >= BDEV_NEVER_SPLIT_BYTES) {
		io->nblocks = usable / block_size;
		return false;
	}
	io->nblocks = MIN(wanted, BDEV_MAX_BOUNCE_BYTES) / block_size;
	return true;
}

/* ---- A child's data and tuples ---- */

static void attach_data(struct split_child *split, struct split_parent *state, uint32_t bytes)
{
	struct bdev_io *io = &split->child.io;
	void *bounce = split->child.bounce.iov_base;

	split->parent_data = state->data;
	if (!bounce) {
		io->data = (struct io_vec){ split->segments, 0, bytes, io->data.mem };
		while (bytes) {
			io->data.iov[io->data.count] = io_cursor_next(&state->data, bytes);
			bytes -= io->data.iov[io->data.count++].iov_len;
		}
	} else if (state->write_out_zeroes) {
		memset(bounce, 0, bytes);
	} else {
		counter_add(&io->chan->bounced_bytes, bytes);
		if (io->op == BDEV_WRITE)
			io_cursor_read(&state->data, bounce, bytes);
		else
			io_cursor_skip(&state->data, bytes);
	}
}

static bool has_tuples(const struct bdev_io *parent)
{
	return bdev_op_has_data(parent->op) && parent->pi.tuples.count;
}

static enum bdev_status attach_tuples(struct split_child *split)
{
	struct bdev_io *io = &split->child.io, *parent = io->parent;
	const struct bdev *bdev = parent->chan->bdev;
	struct buffer_pool *pool = bdev->core->tuple_buffers;

	io->pi.ref_tag += split->first_block;
	io->pi.tuples = buffer_pool_vec(pool, &split->tuples, buffer_pool_get(pool),
					io->nblocks * BDEV_PI_BYTES);
	if (io->op == BDEV_WRITE && has_tuples(parent))
		io_vec_read(&parent->pi.tuples, split->first_block * BDEV_PI_BYTES,
			    split->tuples.iov_base, split->tuples.iov_len);

	if (!bdev_checks_tuples(bdev)) {
		io->pi.tuples.count = has_tuples(parent);
		return BDEV_OK;
	}
	if (!has_tuples(parent))
		io->flags |= BDEV_CHECK_GUARD | BDEV_CHECK_REF_TAG;
	if (bdev->pi_type != 1)
		io->flags &= ~BDEV_CHECK_REF_TAG;
	if (io->op == BDEV_WRITE && has_tuples(parent)) {
		enum bdev_status status = bdev_pi_verify(bdev, io);

		bdev_pi_retag(bdev, io, io->device_lba);
		return status;
	}
	io->pi.ref_tag = io->device_lba;
	if (io->op == BDEV_WRITE)
		bdev_pi_generate(bdev, io);
	return BDEV_OK;
}

/* Checks what was read, and copies it to the caller only if it is good. */
static enum bdev_status finish_read(struct split_child *split)
{
	struct bdev_io *io = &split->child.io, *parent = io->parent;
	const struct bdev *bdev = parent->chan->bdev;
	enum bdev_status status = bdev_checks_tuples(bdev) ? bdev_pi_verify(bdev, io) : BDEV_OK;

	if (status != BDEV_OK)
		return status;
	if (bdev->pi_type && has_tuples(parent)) {
		bdev_pi_retag(bdev, io, parent->pi.ref_tag + split->first_block);
		io_vec_write(&parent->pi.tuples, split->first_block * BDEV_PI_BYTES,
			     split->tuples.iov_base, split->tuples.iov_len);
	}
	if (split->child.bounce.iov_base)
		io_cursor_write(&split->parent_data, split->child.bounce.iov_base, io->data.bytes);
	return BDEV_OK;
}

/* ---- Starting and ending ---- */

/* The child stays on its parent's channel, and has no origin, as the parent is what is counted. */
static enum bdev_result start_child(void *queue, struct bdev_child *child)
{
	struct split_child *split = container_of(child, struct split_child, child);
	struct bdev_io *io = &child->io;
	struct split_parent *state = state_of(io->parent);
	struct bdev_chan *chan = io->parent->chan;

	split->first_block = state->blocks.next;
	split->tuples.iov_base = NULL;
	io->chan = chan;
	io->origin = NULL;
	io->device_lba = io->lba += split->first_block;
	if (state->write_out_zeroes) {
		io->op = BDEV_WRITE;
		io->flags &= BDEV_CHILD | BDEV_HOST_MASK;
	}
	if (choose_size(io) && !bdev_child_bounce(child, io->nblocks * chan->bdev->block_size))
		return BDEV_BUSY;
	/* The first extent is the whole answer. */
	state->blocks.next =
		io->op == BDEV_QUERY_EXTENT ? state->blocks.end : split->first_block + io->nblocks;

	if (bdev_op_has_data(io->op)) {
		attach_data(split, state, io->nblocks * chan->bdev->block_size);
		if (chan->bdev->pi_type)
			io->status = attach_tuples(split);
	}
	return io->status == BDEV_OK ? bdev_issue(chan, io) : BDEV_DONE;
}

static enum bdev_result end_child(void *queue, struct bdev_child *child)
{
	struct split_child *split = container_of(child, struct split_child, child);
	struct bdev_io *io = &child->io;

	if (io->status == BDEV_OK && io->op == BDEV_READ)
		io->status = finish_read(split);
	if (unlikely(io->status != BDEV_OK)) {
		io->pi.failed_block += split->first_block;
		bdev_child_parent(child)->next = bdev_child_parent(child)->end;
	}
	if (split->tuples.iov_base)
		buffer_pool_put(io->parent->chan->bdev->core->tuple_buffers,
				split->tuples.iov_base);
	return BDEV_DONE;
}

bool bdev_is_split_child(const struct bdev_io *io)
{
	return !io->origin &&
	       container_of(io, struct bdev_child, io)->owner == io->chan->bdev->core->splitter;
}

enum bdev_result bdev_split_request(struct bdev_io *io, bool write_out_zeroes)
{
	state_of(io)->data = (struct io_cursor){ io->data.iov, 0 };
	state_of(io)->write_out_zeroes = write_out_zeroes;
	return bdev_start_children(io->chan->bdev->core->splitter, io, io->nblocks);
}

/* ---- Control ---- */

int bdev_splitter_open(struct bdev *bdev, struct error *error)
{
	static const struct bdev_child_ops ops = {
		.child_bytes = sizeof(struct split_child),
		.start = start_child,
		.end = end_child,
		.bounces = true,
		.interleaves = true,
	};
	struct bdev_core *core = bdev->core;
	/* A stacked device's buffers go to its bases, which bounce them again if they must. */
	bool dma = bdev->limits.dma;

	if (bdev->driver->passes_through && !bdev_channel(bdev, 0)->shaped)
		return 0;
	core->splitter = bdev_children_create(&ops, CHILDREN, dma, error);
	if (!core->splitter || !bdev->pi_type)
		return core->splitter ? 0 : -ENOMEM;
	core->tuple_buffers = buffer_pool_create(TUPLE_BUFFER_BYTES, CHILDREN, dma, error);
	return core->tuple_buffers ? 0 : -ENOMEM;
}

void bdev_splitter_close(struct bdev *bdev)
{
	bdev_children_free(bdev->core->splitter);
	buffer_pool_free(bdev->core->tuple_buffers);
}
