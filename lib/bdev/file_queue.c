/*
 * A file disk on one reactor. A transfer is first offered to the kernel with RWF_NOWAIT. If that
 * would have to wait, or cannot be trusted not to, the engine has another thread start it. Helper
 * threads make every other call that blocks.
 */
#include <stdlib.h>

#include "file.h"

#define MOST_SLOTS_PER_DISK (FILE_RING_SLOTS / 4)
/* Hung disks could fill the ring between them. The others then get this depth from helpers. */
#define ASSURED_DEPTH 4
/* The kernel holds a batch back until it has prepared the last request, and the drive idles. */
#define MOST_PER_SUBMISSION 4

struct file_queue {
	struct file_disk *disk;
	struct file_ring *ring;
	unsigned slots_used;
	unsigned on_helpers;
	int nowait_flag[2]; /* by READ or WRITE; 0 where the kernel does not honour it */
	uint64_t size_checked_ns;
	uint64_t size_checked_blocks;
};

static struct file_request *request_of(struct message *message)
{
	return container_of(message, struct file_request, message);
}

/* ---- Helpers ---- */

static struct strand *least_busy_helper(struct file_disk *disk)
{
	struct strand *best = disk->helpers;

	for (unsigned i = 1; i < FILE_HELPERS && !strand_is_idle(best); i++)
		if (disk->helpers[i].pending < best->pending)
			best = &disk->helpers[i];
	return best;
}

static bool is_transfer(const struct bdev_io *io)
{
	return io->op == BDEV_READ || io->op == BDEV_WRITE;
}

static void return_from_helper(struct message *message)
{
	struct file_request *request = request_of(message);
	struct bdev_io *io = bdev_io_of_scratch(request);

	request->queue->on_helpers -= is_transfer(io);
	bdev_complete(io, io->status);
}

static void execute_on_helper(struct message *message)
{
	struct file_request *request = request_of(message);
	struct bdev_io *io = bdev_io_of_scratch(request);
	struct file_disk *disk = request->queue->disk;

	if (io->op == BDEV_FLUSH) {
		io->status = file_sync(disk, request->sync_mark);
	} else {
		io->status = file_execute(disk, io);
		if (!is_transfer(io))
			disk->long_calls--;
	}
	reactor_post(request->ring->reactor, message, return_from_helper);
}

static enum bdev_result give_to_helper(struct file_request *request)
{
	struct bdev_io *io = bdev_io_of_scratch(request);
	struct file_disk *disk = request->queue->disk;

	if (io->op == BDEV_FLUSH) {
		request->sync_mark = file_sync_mark(disk);
		strand_post(&disk->flusher, &request->message, execute_on_helper);
		return BDEV_QUEUED;
	}
	if (is_transfer(io))
		request->queue->on_helpers++;
	else
		disk->long_calls++;
	strand_post(least_busy_helper(disk), &request->message, execute_on_helper);
	return BDEV_QUEUED;
}

/* These are many and mostly quick, so that a whole batch should cost one wake-up. */
static bool is_routine(struct file_request *request)
{
	return bdev_io_of_scratch(request)->op == BDEV_WRITE &&
	       !file_is_device(request->queue->disk);
}

bool file_may_start_together(struct file_request *one, struct file_request *other)
{
	return one->queue == other->queue && is_routine(one) && is_routine(other);
}

void file_start_on_helper(struct file_request *request, void (*start)(struct message *message))
{
	struct file_disk *disk = request->queue->disk;

	strand_post(is_routine(request) ? &disk->writers[request->ring->reactor % FILE_HELPERS]
					: least_busy_helper(disk),
		    &request->message, start);
}

/* ---- The ring ---- */

static void release_slot(struct file_queue *queue)
{
	queue->slots_used--;
	queue->ring->slots_used--;
}

static COLD void handle_setback(struct file_request *request, int64_t result)
{
	struct bdev_io *io = bdev_io_of_scratch(request);
	struct file_queue *queue = request->queue;

	if (request->rw_flags & RWF_NOWAIT && (result == -EAGAIN || result == -EOPNOTSUPP)) {
		if (result == -EOPNOTSUPP)
			queue->nowait_flag[io->op] = 0;
		request->rw_flags &= ~RWF_NOWAIT;
		queue->ring->engine->stage(queue->ring, request);
		return;
	}
	release_slot(queue);
	/* Doing it again with plain calls either finishes it or shows the real cause. */
	if (result >= 0 || result == -EAGAIN || result == -EINTR || result == -ENOMEM ||
	    result == -ENOSPC || result == -ECANCELED)
		give_to_helper(request);
	else
		bdev_complete(io, file_failure(queue->disk, io, -result));
}

void file_request_ended(struct file_request *request, int64_t result)
{
	struct bdev_io *io = bdev_io_of_scratch(request);

	if (unlikely(result != io->data.bytes)) {
		handle_setback(request, result);
		return;
	}
	release_slot(request->queue);
	bdev_complete(io, BDEV_OK);
}

static void end_refused(struct message *message)
{
	handle_setback(request_of(message), -request_of(message)->refusal);
}

void file_request_refused(struct file_request *request, int errnum)
{
	request->refusal = errnum;
	reactor_post(request->ring->reactor, &request->message, end_refused);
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

static enum bdev_result start_in_ring(struct file_queue *queue, struct file_request *request)
{
	struct bdev_io *io = bdev_io_of_scratch(request);
	struct file_disk *disk = queue->disk;
	struct file_ring *ring = queue->ring;

	/* No disk takes more than it leaves for the others. */
	if (unlikely(queue->slots_used >=
		     MIN(MOST_SLOTS_PER_DISK, FILE_RING_SLOTS - ring->slots_used)))
		return queue->slots_used + queue->on_helpers < ASSURED_DEPTH
			       ? give_to_helper(request)
			       : BDEV_BUSY;
	queue->slots_used++;
	ring->slots_used++;
	poller_wake(&ring->poller);

	request->fd = disk->fd;
	request->offset = io->device_lba * disk->bdev.block_size;
	request->rw_flags = queue->nowait_flag[io->op] | (io->flags & BDEV_FUA ? RWF_DSYNC : 0);
	ring->unsubmitted += queue->nowait_flag[io->op] != 0;
	ring->engine->stage(ring, request);
	if (ring->unsubmitted == MOST_PER_SUBMISSION)
		submit_staged(ring);
	return BDEV_QUEUED;
}

/* ---- The driver's calls ---- */

static bool must_leave_write_to_helper(struct file_queue *queue, const struct bdev_io *io)
{
	struct file_disk *disk = queue->disk;

	if (file_is_device(disk))
		return false;
	if (disk->access == FILE_IN_MEMORY &&
	    atomic_load_explicit(&disk->long_calls, memory_order_relaxed))
		return true;
	/* The helper refuses a write past the end of a file that has shrunk. */
	if (queue->size_checked_ns != reactor_now_ns()) {
		queue->size_checked_ns = reactor_now_ns();
		queue->size_checked_blocks = file_blocks_now(disk);
	}
	return io->device_lba + io->nblocks > queue->size_checked_blocks;
}

enum bdev_result file_submit(void *opaque, struct bdev_io *io)
{
	struct file_request *request = bdev_io_scratch(io, struct file_request);
	struct file_queue *queue = opaque;
	enum file_access access = queue->disk->access;

	request->queue = queue;
	request->ring = queue->ring;
	if (unlikely(!is_transfer(io)))
		return io->op == BDEV_FLUSH && access == FILE_IN_MEMORY ? BDEV_DONE
									: give_to_helper(request);
	if (io->op == BDEV_WRITE && unlikely(must_leave_write_to_helper(queue, io)))
		return give_to_helper(request);
	/* io_uring would pass each of these to a kernel thread, and libaio copies just the same. */
	if (access == FILE_IN_MEMORY)
		return bdev_done(io, file_transfer(queue->disk, io));
	if (unlikely(file_needs_sync(queue->disk, io)))
		return give_to_helper(request);
	return start_in_ring(queue, request);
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
	queue->nowait_flag[BDEV_READ] = RWF_NOWAIT;
	/* Even with RWF_NOWAIT, a write to a file waits for a thaw, and to journal its mtime. */
	queue->nowait_flag[BDEV_WRITE] = file_is_device(disk) ? RWF_NOWAIT : 0;
	return queue;
}

void file_close_queue(void *queue)
{
	free(queue);
}
