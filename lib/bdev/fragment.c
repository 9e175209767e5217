/*
 * Requests that a driver cannot take as they are. They go on as fragments that it can: cut at its
 * limits, copied through a bounce buffer where their memory will not do, with tuples of our own.
 */
#include <stdlib.h>
#include <string.h>

#include "core.h"

#define FRAGMENT_SEGMENTS  256
#define FRAGMENTS_PER_POLL 64
#define BYTES_PER_POLL	   (256 * KiB) /* the reactor may have to copy them, and other VMs wait */
#define SMALL_BUFFER_BYTES PAGE_BYTES
#define LARGE_BUFFER_BYTES (128 * KiB)
#define TUPLE_BUFFER_BYTES PAGE_BYTES

struct fragment {
	struct bdev_io io;
	struct bdev_io *parent;
	struct bdev_chan *chan;
	uint32_t first_block; /* within the parent */
	struct io_cursor parent_data;
	uint8_t *bounce; /* NULL if the data is used in place */
	struct iovec tuple_segment;
	SLIST_ENTRY(fragment) link;
	struct iovec segments[FRAGMENT_SEGMENTS];
};

/* In the parent's scratch space. */
struct progress {
	struct io_cursor data;
	uint32_t started_blocks;
	uint32_t unfinished; /* fragments, plus one while more are to be started */
	bool write_out_zeroes;
};

struct cutter_memory {
	struct fragment *fragments;
	size_t fragment_bytes;
	struct mem_region buffers;
	struct mem_table table;
};

/* ---- Planning ---- */

/*
 * A guest that sends no tuples may change a buffer while it is in use, and still expects success.
 * One that does send them must not get bad data stored: a drive checks again, but a copy does not.
 */
static bool needs_steady_data(const struct bdev *bdev, const struct bdev_io *io)
{
	return bdev_checks_tuples(bdev) &&
	       (io->pi.tuples.count == 0 || (io->op == BDEV_WRITE && !bdev->limits.dma));
}

/* Sizes the parent's next fragment. Returns whether its data must be bounced. */
static bool plan(const struct bdev_chan *chan, struct bdev_io *parent, struct bdev_io *io)
{
	const struct progress *progress = bdev_io_scratch(parent, struct progress);
	uint32_t block_size = chan->bdev->block_size;
	size_t wanted, usable = 0;

	io->op = progress->write_out_zeroes ? BDEV_WRITE : parent->op;
	io->device_lba = parent->device_lba + progress->started_blocks;
	io->nblocks = MIN(parent->nblocks - progress->started_blocks,
			  bdev_most_blocks(&chan->limits, io->op, io->device_lba));
	if (!bdev_op_has_data(io->op))
		return false;

	if (chan->bdev->pi_type)
		io->nblocks = MIN(io->nblocks, TUPLE_BUFFER_BYTES / BDEV_PI_BYTES);
	wanted = (size_t)io->nblocks * block_size;
	if (!progress->write_out_zeroes && !needs_steady_data(chan->bdev, parent))
		usable = bdev_usable_bytes(&chan->limits, parent->data.mem, progress->data, wanted,
					   MIN(chan->limits.max_segments, FRAGMENT_SEGMENTS));
	if (usable == wanted)
		return false;
	io->nblocks = (usable >= BDEV_NEVER_CUT_BYTES ? usable : MIN(wanted, LARGE_BUFFER_BYTES)) /
		      block_size;
	return usable < BDEV_NEVER_CUT_BYTES;
}

/* ---- The pools ---- */

static size_t small_buffer_stride(const struct bdev *bdev)
{
	return SMALL_BUFFER_BYTES + (bdev->pi_type ? TUPLE_BUFFER_BYTES : 0);
}

static uint8_t *small_buffer(const struct bdev_chan *chan, const struct fragment *fragment)
{
	return chan->cutter.small_buffers +
	       (fragment - chan->cutter.fragments) * small_buffer_stride(chan->bdev);
}

/* The one that take_fragment() will take. Fresh ones come last, so that few pages are touched. */
static struct fragment *spare_fragment(struct cutter *cutter)
{
	if (SLIST_EMPTY(&cutter->free_fragments) && cutter->fragments_touched < FRAGMENTS) {
		struct fragment *fresh = &cutter->fragments[cutter->fragments_touched++];

		SLIST_INSERT_HEAD(&cutter->free_fragments, fresh, link);
	}
	return SLIST_FIRST(&cutter->free_fragments);
}

static bool take_fragment(struct bdev_chan *chan, struct fragment *fragment, bool with_bounce)
{
	struct cutter *cutter = &chan->cutter;

	if (!with_bounce) {
		fragment->bounce = NULL;
	} else if (fragment->io.nblocks * chan->bdev->block_size <= SMALL_BUFFER_BYTES) {
		fragment->bounce = small_buffer(chan, fragment);
	} else if (cutter->free_large_buffers) {
		unsigned index = __builtin_ctz(cutter->free_large_buffers);

		cutter->free_large_buffers &= ~BIT(index);
		fragment->bounce = cutter->large_buffers + index * LARGE_BUFFER_BYTES;
	} else {
		return false;
	}
	SLIST_REMOVE_HEAD(&cutter->free_fragments, link);
	return true;
}

static void give_back(struct cutter *cutter, struct fragment *fragment)
{
	if (fragment->bounce && fragment->bounce >= cutter->large_buffers)
		cutter->free_large_buffers |=
			BIT((fragment->bounce - cutter->large_buffers) / LARGE_BUFFER_BYTES);
	SLIST_INSERT_HEAD(&cutter->free_fragments, fragment, link);
	if (!STAILQ_EMPTY(&cutter->parents))
		poller_wake(&cutter->poller);
}

bool bdev_io_is_fragment(const struct bdev_chan *chan, const struct bdev_io *io)
{
	return (uintptr_t)io - (uintptr_t)chan->cutter.fragments <
	       FRAGMENTS * sizeof(struct fragment);
}

/* ---- A fragment's data and tuples ---- */

static void attach_data(struct fragment *fragment, struct progress *progress)
{
	struct bdev_chan *chan = fragment->chan;
	struct bdev_io *io = &fragment->io;
	uint32_t bytes = io->nblocks * chan->bdev->block_size;

	fragment->parent_data = progress->data;
	if (!fragment->bounce) {
		io->data =
			(struct io_vec){ fragment->segments, 0, bytes, fragment->parent->data.mem };
		while (bytes) {
			io->data.iov[io->data.count] = io_cursor_next(&progress->data, bytes);
			bytes -= io->data.iov[io->data.count++].iov_len;
		}
		return;
	}
	io->data = io_vec_over(fragment->segments, fragment->bounce, bytes);
	io->data.mem = chan->cutter.mem;
	if (progress->write_out_zeroes) {
		memset(fragment->bounce, 0, bytes);
		return;
	}
	counter_add(&chan->bounced_bytes, bytes);
	if (io->op == BDEV_WRITE)
		io_cursor_read(&progress->data, fragment->bounce, bytes);
	else
		io_cursor_skip(&progress->data, bytes);
}

static bool caller_has_tuples(const struct fragment *fragment)
{
	return bdev_op_has_data(fragment->parent->op) && fragment->parent->pi.tuples.count;
}

/* The reference tag that the caller uses for the fragment's first block. */
static uint32_t callers_ref_tag(const struct fragment *fragment)
{
	return fragment->parent->pi.ref_tag + fragment->first_block;
}

static enum bdev_status attach_tuples(struct fragment *fragment)
{
	const struct bdev *bdev = fragment->chan->bdev;
	struct bdev_io *io = &fragment->io;

	io->pi = fragment->parent->pi;
	io->pi.failed_block = 0;
	io->pi.ref_tag = callers_ref_tag(fragment);
	io->pi.tuples = io_vec_over(&fragment->tuple_segment,
				    small_buffer(fragment->chan, fragment) + SMALL_BUFFER_BYTES,
				    io->nblocks * BDEV_PI_BYTES);
	io->pi.tuples.mem = fragment->chan->cutter.mem;
	if (io->op == BDEV_WRITE && caller_has_tuples(fragment))
		io_vec_read(&fragment->parent->pi.tuples, fragment->first_block * BDEV_PI_BYTES,
			    fragment->tuple_segment.iov_base, io->pi.tuples.bytes);

	if (!bdev_checks_tuples(bdev)) {
		io->pi.tuples.count = caller_has_tuples(fragment);
		return BDEV_OK;
	}
	if (!caller_has_tuples(fragment))
		io->flags |= BDEV_CHECK_GUARD | BDEV_CHECK_REF_TAG;
	if (bdev->pi_type != 1)
		io->flags &= ~BDEV_CHECK_REF_TAG;
	if (io->op == BDEV_WRITE && caller_has_tuples(fragment)) {
		enum bdev_status status = bdev_pi_verify(bdev, io);

		bdev_pi_retag(bdev, io, io->device_lba);
		return status;
	}
	io->pi.ref_tag = io->device_lba;
	if (io->op == BDEV_WRITE)
		bdev_pi_generate(bdev, io);
	return BDEV_OK;
}

/* Hands over what a read brought, once it is known to be good. */
static enum bdev_status deliver(struct fragment *fragment)
{
	const struct bdev *bdev = fragment->chan->bdev;
	struct bdev_io *io = &fragment->io;
	enum bdev_status status = bdev_checks_tuples(bdev) ? bdev_pi_verify(bdev, io) : BDEV_OK;

	if (status != BDEV_OK)
		return status;
	if (bdev->pi_type && caller_has_tuples(fragment)) {
		bdev_pi_retag(bdev, io, callers_ref_tag(fragment));
		io_vec_write(&fragment->parent->pi.tuples, fragment->first_block * BDEV_PI_BYTES,
			     fragment->tuple_segment.iov_base, io->pi.tuples.bytes);
	}
	if (fragment->bounce)
		io_cursor_write(&fragment->parent_data, fragment->bounce, io->data.bytes);
	return BDEV_OK;
}

/* ---- Running fragments ---- */

static void put_parent(struct bdev_io *parent)
{
	if (--bdev_io_scratch(parent, struct progress)->unfinished == 0)
		bdev_complete(parent, parent->status);
}

static void finish_fragment(struct bdev_io *io)
{
	struct fragment *fragment = container_of(io, struct fragment, io);
	struct bdev_io *parent = fragment->parent;

	if (io->status == BDEV_OK && io->op == BDEV_READ)
		io->status = deliver(fragment);
	if (unlikely(io->op == BDEV_QUERY_EXTENT))
		parent->extent = io->extent;
	if (unlikely(io->status != BDEV_OK) && parent->status == BDEV_OK) {
		parent->status = io->status;
		parent->pi.failed_block = fragment->first_block + io->pi.failed_block;
	}
	give_back(&fragment->chan->cutter, fragment);
	put_parent(parent);
}

static void start_fragment(struct bdev_chan *chan, struct fragment *fragment,
			   struct bdev_io *parent)
{
	struct progress *progress = bdev_io_scratch(parent, struct progress);
	struct bdev_io *io = &fragment->io;

	fragment->parent = parent;
	fragment->chan = chan;
	fragment->first_block = progress->started_blocks;
	io->flags = progress->write_out_zeroes ? 0 : parent->flags;
	io->status = BDEV_OK;
	io->lba = parent->lba + progress->started_blocks;
	io->done = finish_fragment;
	io->chan = chan;
	io->origin = NULL;
	bdev_io_set_parent(io, parent);
	progress->unfinished++;
	/* The first extent is the whole answer. */
	progress->started_blocks = io->op == BDEV_QUERY_EXTENT
					   ? parent->nblocks
					   : progress->started_blocks + io->nblocks;

	if (bdev_op_has_data(io->op)) {
		attach_data(fragment, progress);
		if (chan->bdev->pi_type)
			io->status = attach_tuples(fragment);
	}
	if (io->status != BDEV_OK || bdev_issue(chan, io) == BDEV_DONE)
		finish_fragment(io);
}

/* Parents take turns, so that a huge one does not keep small ones waiting. */
static enum poll_result start_fragments(struct poller *poller)
{
	struct bdev_chan *chan = container_of(poller, struct bdev_chan, cutter.poller);
	struct cutter *cutter = &chan->cutter;
	size_t bytes = 0;

	for (unsigned i = 0; i < FRAGMENTS_PER_POLL && bytes < BYTES_PER_POLL; i++) {
		struct bdev_io *parent = STAILQ_FIRST(&cutter->parents);

		if (!parent)
			return POLL_DONE;
		if (parent->status == BDEV_OK) {
			struct fragment *fragment = spare_fragment(cutter);

			if (!fragment ||
			    !take_fragment(chan, fragment, plan(chan, parent, &fragment->io)))
				return POLL_DONE; /* until give_back() */
			if (bdev_op_has_data(fragment->io.op))
				bytes += (size_t)fragment->io.nblocks * chan->bdev->block_size;
			start_fragment(chan, fragment, parent);
		}
		STAILQ_REMOVE_HEAD(&cutter->parents, link);
		if (parent->status == BDEV_OK &&
		    bdev_io_scratch(parent, struct progress)->started_blocks < parent->nblocks)
			STAILQ_INSERT_TAIL(&cutter->parents, parent, link);
		else
			put_parent(parent);
	}
	return POLL_PROGRESS;
}

void bdev_cut(struct bdev_chan *chan, struct bdev_io *io, bool write_out_zeroes)
{
	*bdev_io_scratch(io, struct progress) = (struct progress){
		.data = { io->data.iov, 0 },
		.unfinished = 1,
		.write_out_zeroes = write_out_zeroes,
	};
	STAILQ_INSERT_TAIL(&chan->cutter.parents, io, link);
	poller_wake(&chan->cutter.poller);
}

/* ---- Set-up ---- */

static size_t buffer_bytes_per_reactor(const struct bdev *bdev)
{
	return FRAGMENTS * small_buffer_stride(bdev) + LARGE_BUFFERS * LARGE_BUFFER_BYTES;
}

static int reserve_memory(struct cutter_memory *memory, const struct bdev *bdev,
			  struct error *error)
{
	struct mem_region *buffers = &memory->buffers;
	int rc;

	memory->table = (struct mem_table){ .count = 1, .regions = buffers };
	memory->fragment_bytes = sizeof(struct fragment) * FRAGMENTS * reactor_count();
	memory->fragments = mem_reserve(memory->fragment_bytes, error);
	buffers->bytes = buffer_bytes_per_reactor(bdev) * reactor_count();
	buffers->host = mem_reserve(buffers->bytes, error);
	if (!memory->fragments || !buffers->host)
		return -ENOMEM;
	/* A stacked device's buffers go to its bases, which can bounce them again if they must. */
	if (!bdev->limits.dma)
		return 0;
	rc = dma_map(buffers->host, buffers->bytes, &buffers->iova, error);
	memory->table.dma_ready = rc == 0;
	return rc;
}

int bdev_cutters_open(struct bdev *bdev, struct error *error)
{
	struct cutter_memory *memory;
	int rc;

	/* Any device at the bottom may need its zeroes written out. */
	if (bdev->driver->base && !bdev_channel(bdev, 0)->shaped)
		return 0;
	memory = bdev->core->cutter_memory = xalloc(sizeof(*memory));
	rc = reserve_memory(memory, bdev, error);
	if (rc) {
		bdev_cutters_close(bdev);
		return rc;
	}
	for (size_t reactor = 0; reactor < reactor_count(); reactor++) {
		struct cutter *cutter = &bdev_channel(bdev, reactor)->cutter;

		STAILQ_INIT(&cutter->parents);
		cutter->poller.poll = start_fragments;
		cutter->fragments = memory->fragments + reactor * FRAGMENTS;
		cutter->small_buffers =
			memory->buffers.host + reactor * buffer_bytes_per_reactor(bdev);
		cutter->large_buffers =
			cutter->small_buffers + FRAGMENTS * small_buffer_stride(bdev);
		cutter->free_large_buffers = BIT(LARGE_BUFFERS) - 1;
		cutter->mem = &memory->table;
	}
	return 0;
}

void bdev_cutters_close(struct bdev *bdev)
{
	struct cutter_memory *memory = bdev->core->cutter_memory;

	if (!memory)
		return;
	if (memory->table.dma_ready)
		dma_unmap(memory->buffers.iova, memory->buffers.bytes);
	if (memory->buffers.host)
		mem_unreserve(memory->buffers.host, memory->buffers.bytes);
	if (memory->fragments)
		mem_unreserve(memory->fragments, memory->fragment_bytes);
	free(memory);
	bdev->core->cutter_memory = NULL;
}
