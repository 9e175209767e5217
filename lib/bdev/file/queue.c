/*
 * A file disk on one reactor. The reactor never reads or writes through a file system: even with
 * RWF_NOWAIT, one waits for its journal, its metadata and room in the drive's queue. Another thread
 * starts those transfers, a batch at a time, and the reactor reaps them. It starts a transfer
 * itself only on a block device that honours RWF_NOWAIT, and copies from tmpfs only what is in
 * memory. Helper threads make every other call that blocks.
 */
#include <stdlib.h>

#include "submitter.h"

/* Hung disks could fill the ring between them. The others then get this depth from helpers. */
#define ASSURED_DEPTH 4
/* A virtqueue's turn limits small transfers, but one request can become many large ones. */
#define SMALL_BYTES	     (16 * KiB)
#define LARGE_BYTES_PER_PASS (256 * KiB)

struct file_queue {
	struct file_disk *disk;
	struct file_ring *ring;
	unsigned slots_used;
	unsigned on_helpers;
	bool takes_nowait; /* until the kernel says that it does not */
	struct bdev_progress progress;

	/* By READ or WRITE, so that a frozen file system is still read. */
	struct submitter submitters[2];

	uint64_t pass_ns; /* the next two hold for that pass */
	uint32_t large_bytes;
	uint64_t file_blocks; /* 0 until it is needed */

	_Atomic unsigned writes_in_ring; /* counted only if the disk has partial writes */
	SLIST_ENTRY(file_queue) link;
};

static bool is_transfer(const struct bdev_io *io)
{
	return io->op == BDEV_READ || io->op == BDEV_WRITE;
}

static bool clears(const struct bdev_io *io)
{
	return io->op == BDEV_UNMAP || io->op == BDEV_WRITE_ZEROES;
}

struct file_disk *file_request_disk(const struct file_request *request)
{
	return request->queue->disk;
}

void file_request_complete(struct file_request *request, enum bdev_status status)
{
	counter_add(&request->queue->progress.ended, 1);
	bdev_complete(bdev_io_of_scratch(request), status);
}

/* ---- What is left of this pass, and what is known in it ---- */

static void catch_up_with_pass(struct file_queue *queue)
{
	if (queue->pass_ns == reactor_now_ns())
		return;
	queue->pass_ns = reactor_now_ns();
	queue->large_bytes = 0;
	queue->file_blocks = 0;
}

/* The reactor's cost of a transfer grows with its size, and other disks wait meanwhile. */
static bool take_share_of_pass(struct file_queue *queue, const struct bdev_io *io)
{
	if (likely(io->data.bytes <= SMALL_BYTES))
		return true;
	catch_up_with_pass(queue);
	if (queue->large_bytes + io->data.bytes > LARGE_BYTES_PER_PASS)
		return false;
	queue->large_bytes += io->data.bytes;
	return true;
}

/* False if the file may have shrunk. A helper then finds out, and refuses the request. */
static bool is_within_file(struct file_queue *queue, const struct bdev_io *io)
{
	if (!queue->disk->size_is_cached)
		return false;
	catch_up_with_pass(queue);
	if (!queue->file_blocks)
		queue->file_blocks = file_blocks_now(queue->disk);
	return io->device_lba + io->nblocks <= queue->file_blocks;
}

/* ---- Helpers, which do one whole request at a time ---- */

static struct workqueue *least_busy_helper(struct file_disk *disk)
{
	struct workqueue *best = disk->helpers;

	for (unsigned i = 1; i < FILE_HELPERS && !workqueue_is_idle(best); i++)
		if (disk->helpers[i].pending < best->pending)
			best = &disk->helpers[i];
	return best;
}

static void return_from_helper(struct blocking_call *call)
{
	struct file_request *request = file_request_of(call);
	struct bdev_io *io = bdev_io_of_scratch(request);

	request->queue->on_helpers -= is_transfer(io);
	if (clears(io))
		request->queue->disk->clearing--;
	file_request_complete(request, io->status);
}

static void execute_on_helper(struct blocking_call *call)
{
	struct file_request *request = file_request_of(call);
	struct bdev_io *io = bdev_io_of_scratch(request);
	struct file_disk *disk = request->queue->disk;

	io->status =
		io->op == BDEV_FLUSH ? file_sync(disk, request->sync_mark) : file_execute(disk, io);
}

static enum bdev_result give_to_helper(struct file_request *request)
{
	static const struct blocking_ops ops = { .work = execute_on_helper,
						 .done = return_from_helper };
	struct bdev_io *io = bdev_io_of_scratch(request);
	struct file_disk *disk = request->queue->disk;

	if (io->op == BDEV_FLUSH) {
		request->sync_mark = file_sync_mark(disk);
		blocking_call_start(&request->call, &disk->flusher, &ops);
		return BDEV_QUEUED;
	}
	request->queue->on_helpers += is_transfer(io);
	if (clears(io))
		disk->clearing++;
	blocking_call_start(&request->call, least_busy_helper(disk), &ops);
	return BDEV_QUEUED;
}

static void fail_on_helper(struct blocking_call *call)
{
	struct file_request *request = file_request_of(call);
	struct bdev_io *io = bdev_io_of_scratch(request);

	io->status = file_transfer_failure(request->queue->disk, io, -request->result);
}

/* On the flusher, so that no later flush overtakes the mark of lost writes. */
static void fail_after_marking(struct file_request *request, int errnum)
{
	static const struct blocking_ops ops = { .work = fail_on_helper,
						 .done = return_from_helper };

	request->result = -errnum;
	request->queue->on_helpers++;
	blocking_call_start(&request->call, &request->queue->disk->flusher, &ops);
}

static enum bdev_result give_to_submitter(struct file_request *request)
{
	submitter_add(&request->queue->submitters[bdev_io_of_scratch(request)->op], request);
	return BDEV_QUEUED;
}

/* ---- Keeping the ring's writes away from a read-modify-write ---- */

static bool is_counted_write(const struct file_queue *queue, const struct bdev_io *io)
{
	return io->op == BDEV_WRITE && file_has_partial_writes(queue->disk);
}

/* Pairs with the helper, which counts itself and then reads this count: one sees the other. */
static bool admit_write(struct file_queue *queue)
{
	queue->writes_in_ring++;
	if (likely(!queue->disk->partial_writes))
		return true;
	queue->writes_in_ring--;
	return false;
}

bool file_has_writes_in_rings(const struct file_disk *disk)
{
	struct file_queue *queue;

	SLIST_FOREACH(queue, &disk->queues, link)
		if (queue->writes_in_ring)
			return true;
	return false;
}

/* ---- The ring ---- */

static void release_slot(struct file_queue *queue, const struct bdev_io *io)
{
	queue->slots_used--;
	queue->ring->slots_used--;
	if (is_counted_write(queue, io))
		queue->writes_in_ring--;
}

static void start_elsewhere(struct file_request *request)
{
	struct file_ring *ring = request->ring;

	if (ring->engine->start)
		give_to_submitter(request);
	else
		ring->engine->stage(ring, request);
}

static COLD void handle_setback(struct file_request *request, int64_t result)
{
	struct bdev_io *io = bdev_io_of_scratch(request);
	struct file_queue *queue = request->queue;

	if (request->rw_flags & RWF_NOWAIT && (result == -EAGAIN || result == -EOPNOTSUPP)) {
		queue->takes_nowait &= result == -EAGAIN;
		request->rw_flags &= ~RWF_NOWAIT;
		start_elsewhere(request);
		return;
	}
	release_slot(queue, io);
	/* Doing it again with plain calls either finishes it or shows the real cause. */
	if (result >= 0 || result == -EAGAIN || result == -EINTR || result == -ENOMEM ||
	    result == -ENOSPC || result == -ECANCELED)
		give_to_helper(request);
	else if (file_may_have_failed_to_sync(queue->disk, io, -result))
		fail_after_marking(request, -result);
	else
		file_request_complete(request, file_failure(queue->disk, io, -result));
}

void file_request_ended(struct file_request *request, int64_t result)
{
	struct bdev_io *io = bdev_io_of_scratch(request);

	if (unlikely(result != io->data.bytes)) {
		handle_setback(request, result);
		return;
	}
	release_slot(request->queue, io);
	file_request_complete(request, BDEV_OK);
}

static void end_returned(struct blocking_call *call)
{
	file_request_ended(file_request_of(call), file_request_of(call)->result);
}

void file_request_return(struct file_request *request, int result)
{
	static const struct blocking_ops ops = { .done = end_returned };

	request->result = result;
	request->call = (struct blocking_call){ .ops = &ops, .reactor = request->ring->reactor };
	blocking_call_return(&request->call);
}

static void submit_staged(struct file_ring *ring)
{
	ring->unsubmitted = 0;
	ring->engine->submit(ring);
}

static enum poll_result poll_ring(struct poller *poller)
{
	struct file_ring *ring = container_of(poller, struct file_ring, poller);
	bool progress;

	submit_staged(ring);
	progress = ring->engine->reap(ring);
	if (ring->slots_used == 0)
		return POLL_DONE;
	return progress ? POLL_PROGRESS : POLL_WAITING;
}

static void start_here(struct file_ring *ring, struct file_request *request)
{
	request->rw_flags |= RWF_NOWAIT;
	ring->engine->stage(ring, request);
	if (++ring->unsubmitted == FILE_MOST_PER_SUBMISSION)
		submit_staged(ring);
}

static enum bdev_result start_in_ring(struct file_queue *queue, struct file_request *request)
{
	struct bdev_io *io = bdev_io_of_scratch(request);
	struct file_disk *disk = queue->disk;
	struct file_ring *ring = queue->ring;

	/* No disk takes more than it leaves for the others. */
	if (unlikely(queue->slots_used >=
		     MIN(FILE_MOST_SLOTS_PER_DISK, FILE_RING_SLOTS - ring->slots_used)))
		return queue->slots_used + queue->on_helpers < ASSURED_DEPTH
			       ? give_to_helper(request)
			       : BDEV_BUSY;
	if (is_counted_write(queue, io) && !admit_write(queue))
		return give_to_helper(request);
	queue->slots_used++;
	ring->slots_used++;
	poller_wake(&ring->poller);

	request->fd = disk->fd;
	request->offset = io->device_lba * disk->bdev.block_size;
	request->rw_flags = io->flags & BDEV_FUA ? RWF_DSYNC : 0;
	if (disk->honours_nowait && queue->takes_nowait && take_share_of_pass(queue, io))
		start_here(ring, request);
	else if (queue->submitters[io->op].own_ring && queue->takes_nowait)
		give_to_submitter(request);
	else
		start_elsewhere(request);
	return BDEV_QUEUED;
}

/* ---- The driver's calls ---- */

static bool needs_helper(struct file_queue *queue, const struct bdev_io *io)
{
	const struct file_disk *disk = queue->disk;

	if (file_needs_sync(disk, io) || !file_is_aligned(disk, io))
		return true;
	if (io->op == BDEV_WRITE)
		return !file_is_device(disk) && !is_within_file(queue, io);
	/* A submitter would wait for each miss in turn. */
	return disk->access == FILE_CACHED && disk->engine->start;
}

/*
 * Not a write, which a kill could leave with half a sector copied. Nor while a hole is punched, as
 * the kernel makes a fault in it wait.
 */
static bool may_use_map(struct file_queue *queue, const struct bdev_io *io)
{
	return io->op == BDEV_READ && queue->disk->map &&
	       !atomic_load_explicit(&queue->disk->clearing, memory_order_relaxed) &&
	       take_share_of_pass(queue, io);
}

static enum bdev_result start_in_memory(struct file_queue *queue, struct file_request *request)
{
	struct bdev_io *io = bdev_io_of_scratch(request);

	if (io->op == BDEV_FLUSH)
		return BDEV_DONE;
	if (unlikely(!is_transfer(io) || !is_within_file(queue, io)))
		return give_to_helper(request);
	request->offset = io->device_lba * queue->disk->bdev.block_size;
	request->missed_map = may_use_map(queue, io);
	if (request->missed_map && resident_map_read(queue->disk->map, request->offset, &io->data))
		return BDEV_DONE;
	return give_to_submitter(request);
}

static enum bdev_result start(struct file_queue *queue, struct file_request *request)
{
	struct bdev_io *io = bdev_io_of_scratch(request);

	if (queue->disk->access == FILE_IN_MEMORY)
		return start_in_memory(queue, request);
	if (unlikely(!is_transfer(io) || needs_helper(queue, io)))
		return give_to_helper(request);
	return start_in_ring(queue, request);
}

enum bdev_result file_submit(void *opaque, struct bdev_io *io)
{
	struct file_request *request = bdev_io_scratch(io, struct file_request);
	struct file_queue *queue = opaque;
	enum bdev_result result;

	request->queue = queue;
	request->ring = queue->ring;
	result = start(queue, request);
	counter_add(&queue->progress.started, result == BDEV_QUEUED);
	return result;
}

const struct bdev_progress *file_progress(void *queue)
{
	return &((struct file_queue *)queue)->progress;
}

void *file_open_queue(struct bdev *bdev, unsigned reactor, struct error *error)
{
	struct file_disk *disk = file_disk_of(bdev);
	struct file_ring *ring = disk->engine->rings[reactor];
	struct file_queue *queue;

	if (!ring) {
		ring = disk->engine->open(error);
		if (!ring)
			return NULL;
		ring->engine = disk->engine;
		ring->poller.poll = poll_ring;
		ring->reactor = reactor;
		disk->engine->rings[reactor] = ring;
	}
	queue = xalloc(sizeof(*queue));
	queue->disk = disk;
	queue->ring = ring;
	queue->takes_nowait = true;
	for (enum bdev_op op = BDEV_READ; op <= BDEV_WRITE; op++)
		submitter_init(&queue->submitters[op], disk, reactor, op);
	SLIST_INSERT_HEAD(&disk->queues, queue, link);
	return queue;
}

void file_close_queue(void *opaque)
{
	struct file_queue *queue = opaque;

	submitter_stop(&queue->submitters[BDEV_READ]);
	submitter_stop(&queue->submitters[BDEV_WRITE]);
}

void file_free_queues(struct file_disk *disk)
{
	struct file_queue *queue;

	while ((queue = SLIST_FIRST(&disk->queues))) {
		SLIST_REMOVE_HEAD(&disk->queues, link);
		submitter_destroy(&queue->submitters[BDEV_READ]);
		submitter_destroy(&queue->submitters[BDEV_WRITE]);
		free(queue);
	}
}
