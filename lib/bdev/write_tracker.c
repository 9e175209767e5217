/*
 * Each write to the source goes there as a child request, so that its end is seen.
 *
 * A write-behind could reach the destination in another order than its write reached the source,
 * if another write or the copy is at the same blocks. No lock prevents that. Instead each takes a
 * claim on its blocks, and one that has not had them to itself leaves its chunks dirty.
 */
#include "write_tracker.h"

#include <stdlib.h>

#include "child.h"
#include "core.h"
#include "dirty_map.h"
#include "vscsi/buffer_pool.h"

#define CHILDREN     256
#define BUFFERS	     256
#define BUFFER_BYTES (64 * KiB)
#define MAX_SEGMENTS 32 /* a larger write only leaves its chunks dirty */

/* How long a write waits for buffers while the destination answers nothing. */
#define PATIENCE_NS (100 * NS_PER_MS)

/* Pages share slots by their number. A slot counts its claims: those held, and above that, all. */
#define SLOTS	  BIT(18)
#define ONE_HELD  UINT64_C(1)
#define ONE_TAKEN BIT(24)

struct claim {
	struct block_range range; /* empty if there is none */
	uint64_t taken;		  /* the sum of its slots' counts, with its own */
};

struct tracked_write {
	struct bdev_child child;
	struct claim claim;
};

struct write_behind {
	struct bdev_io io;
	struct tracker_queue *queue;
	struct claim claim;
	struct iovec segments[MAX_SEGMENTS + 1]; /* its data, and then any tuples */
};

/* One reactor's part. */
struct tracker_queue {
	alignas(CACHE_LINE) struct write_tracker *tracker;
	bool writes_behind;
	_Atomic unsigned buffers_in_use;
	_Atomic uint64_t bytes_behind;
	struct bdev_io_queue waiting; /* children that have ended, and need buffers */
	struct timer patience;
	bool destination_is_silent;
};

struct write_tracker {
	struct dirty_map map;
	struct bdev *source, *destination;
	struct bdev_children *children;
	struct buffer_pool *requests, *buffers;
	_Atomic uint64_t *slots; /* NULL until write-behind starts */
	struct claim copy_claim;
	_Atomic enum bdev_status failure;
	struct tracker_queue queues[];
};

/* ---- Claims ---- */

/* Adds `amount` to each slot of the range. Returns the sum of what they held before. */
static uint64_t add_to_slots(struct write_tracker *tracker, struct block_range range,
			     uint64_t amount, uint64_t *count)
{
	uint32_t block_size = tracker->source->block_size;
	uint64_t first = range.lba * block_size / PAGE_BYTES, sum = 0;

	*count = MIN(howmany((range.lba + range.nblocks) * block_size, PAGE_BYTES) - first, SLOTS);
	for (uint64_t page = first; page < first + *count; page++)
		sum += atomic_fetch_add(&tracker->slots[page % SLOTS], amount);
	return sum;
}

/* Returns whether nobody else has one there. */
static bool take_claim(struct write_tracker *tracker, struct claim *claim, struct block_range range)
{
	uint64_t count, sum = add_to_slots(tracker, range, ONE_TAKEN + ONE_HELD, &count);

	*claim = (struct claim){ range, sum / ONE_TAKEN + count };
	return sum % ONE_TAKEN == 0;
}

/* Returns whether nobody else has taken one there since. */
static bool drop_claim(struct write_tracker *tracker, struct claim *claim)
{
	uint64_t count, sum = add_to_slots(tracker, claim->range, -ONE_HELD, &count);

	claim->range = NO_BLOCKS;
	return sum / ONE_TAKEN == claim->taken;
}

/* ---- Write-behind ---- */

static struct block_range range_of(const struct bdev_io *io)
{
	return (struct block_range){ io->lba, io->nblocks };
}

static unsigned buffers_for(const struct bdev_io *io)
{
	return howmany(io->data.bytes, BUFFER_BYTES) + (io->pi.tuples.count > 0);
}

static void finish_write_behind(struct write_behind *behind)
{
	struct tracker_queue *queue = behind->queue;
	struct write_tracker *tracker = queue->tracker;
	unsigned buffers = buffers_for(&behind->io);

	if (!drop_claim(tracker, &behind->claim) || behind->io.status != BDEV_OK)
		dirty_map_mark(&tracker->map, range_of(&behind->io));
	if (behind->io.status != BDEV_OK)
		tracker->failure = behind->io.status;
	for (unsigned i = 0; i < buffers; i++)
		buffer_pool_put(tracker->buffers, behind->segments[i].iov_base);
	buffer_pool_put(tracker->requests, behind);
	queue->buffers_in_use -= buffers;
}

static bool has_buffers_for(const struct tracker_queue *queue, const struct bdev_io *io)
{
	return queue->buffers_in_use + buffers_for(io) <= BUFFERS;
}

/* Each goes through end_write() again, and waits no longer. */
static void wake_waiting(struct tracker_queue *queue)
{
	struct bdev_io *io;

	while ((io = STAILQ_FIRST(&queue->waiting)) &&
	       (queue->destination_is_silent || has_buffers_for(queue, io))) {
		STAILQ_REMOVE_HEAD(&queue->waiting, link);
		io->done(io);
	}
	if (STAILQ_EMPTY(&queue->waiting))
		timer_stop(&queue->patience);
	else
		timer_start(&queue->patience, reactor_now_ns() + PATIENCE_NS);
}

static void lose_patience(struct timer *timer)
{
	struct tracker_queue *queue = container_of(timer, struct tracker_queue, patience);

	queue->destination_is_silent = true;
	wake_waiting(queue);
}

static void write_behind_ended(struct bdev_io *io)
{
	struct write_behind *behind = container_of(io, struct write_behind, io);
	struct tracker_queue *queue = behind->queue;

	finish_write_behind(behind);
	queue->destination_is_silent = false;
	wake_waiting(queue);
}

/* The destination may hang, so it never gets the guest's memory. */
static struct io_vec copy_to_buffers(struct buffer_pool *pool, const struct io_vec *from,
				     struct iovec *segments)
{
	struct io_cursor cursor = { from->iov, 0 };
	struct io_vec vec = { .iov = segments, .bytes = from->bytes };

	for (uint32_t left = from->bytes; left; left -= segments[vec.count++].iov_len) {
		struct iovec *segment = &segments[vec.count];

		vec.mem = buffer_pool_vec(pool, segment, buffer_pool_get(pool),
					  MIN(left, BUFFER_BYTES))
				  .mem;
		io_cursor_read(&cursor, segment->iov_base, segment->iov_len);
	}
	return vec;
}

static void start_write_behind(struct tracker_queue *queue, struct tracked_write *write)
{
	struct write_tracker *tracker = queue->tracker;
	struct write_behind *behind = buffer_pool_get(tracker->requests);
	const struct bdev_io *original = write->child.io.parent;
	struct bdev_io *io = &behind->io;

	queue->buffers_in_use += buffers_for(original);
	counter_add(&queue->bytes_behind, original->data.bytes);
	behind->queue = queue;
	behind->claim = write->claim;
	*io = (struct bdev_io){ .op = BDEV_WRITE,
				.flags = BDEV_INDIVISIBLE,
				.lba = original->device_lba,
				.nblocks = original->nblocks,
				.done = write_behind_ended };
	io->data = copy_to_buffers(tracker->buffers, &original->data, behind->segments);
	if (original->pi.tuples.count) {
		io->pi.ref_tag = original->pi.ref_tag;
		io->pi.tuples = copy_to_buffers(tracker->buffers, &original->pi.tuples,
						&behind->segments[io->data.count]);
	}
	if (bdev_submit(bdev_channel(tracker->destination, reactor_self()), io) == BDEV_DONE)
		finish_write_behind(behind);
}

/* ---- Writes to the source ---- */

static struct tracker_queue *queue_of(const struct bdev_child *child)
{
	return &child->io.parent->chan->bdev->core->tracker->queues[reactor_self()];
}

static bool is_worth_writing_behind(const struct write_tracker *tracker, const struct bdev_io *io)
{
	return io->op == BDEV_WRITE && io->data.bytes <= MAX_SEGMENTS * BUFFER_BYTES &&
	       !(dirty_map_test(&tracker->map, io->lba) &&
		 dirty_map_test(&tracker->map, io->lba + io->nblocks - 1));
}

/* Like the splitter's children, it stays on the channel, and only its parent is counted. */
static enum bdev_result start_write(void *unused, struct bdev_child *child)
{
	struct tracked_write *write = container_of(child, struct tracked_write, child);
	struct tracker_queue *queue = queue_of(child);
	struct bdev_io *io = &child->io;

	bdev_child_parent(child)->next++;
	io->chan = io->parent->chan;
	io->origin = NULL;
	io->device_lba = io->lba;
	write->claim.range = NO_BLOCKS;
	if (queue->writes_behind && is_worth_writing_behind(queue->tracker, io) &&
	    !take_claim(queue->tracker, &write->claim, range_of(io)))
		drop_claim(queue->tracker, &write->claim);
	return bdev_admit(io->chan, io);
}

static enum bdev_result end_write(void *unused, struct bdev_child *child)
{
	struct tracked_write *write = container_of(child, struct tracked_write, child);
	struct tracker_queue *queue = queue_of(child);
	struct bdev_io *io = &child->io;

	if (io->status == BDEV_MISCOMPARE)
		io->parent->mismatch_byte = io->mismatch_byte;
	if (write->claim.range.nblocks && io->status == BDEV_OK) {
		if (has_buffers_for(queue, io->parent)) {
			start_write_behind(queue, write);
			return BDEV_DONE;
		}
		if (!queue->destination_is_silent) {
			STAILQ_INSERT_TAIL(&queue->waiting, io, link);
			if (!queue->patience.running)
				timer_start(&queue->patience, reactor_now_ns() + PATIENCE_NS);
			return BDEV_QUEUED;
		}
	}
	if (write->claim.range.nblocks)
		drop_claim(queue->tracker, &write->claim);
	dirty_map_mark(&queue->tracker->map, range_of(io));
	return BDEV_DONE;
}

enum bdev_result write_tracker_submit(struct write_tracker *tracker, struct bdev_io *io)
{
	if (io->op == BDEV_COPY)
		return bdev_done(io, BDEV_UNSUPPORTED);
	return bdev_start_children(tracker->children, io, 1);
}

/* ---- The copy ---- */

uint64_t write_tracker_dirty_bytes(const struct write_tracker *tracker)
{
	return dirty_map_blocks(&tracker->map) * tracker->source->block_size;
}

struct block_range write_tracker_next_dirty(const struct write_tracker *tracker, uint64_t lba)
{
	return dirty_map_next(&tracker->map, lba);
}

/* A write that meets the copy finds that out itself. */
void write_tracker_begin_copy(struct write_tracker *tracker, struct block_range range)
{
	dirty_map_clean(&tracker->map, range);
	if (tracker->slots)
		take_claim(tracker, &tracker->copy_claim, range);
}

void write_tracker_end_copy(struct write_tracker *tracker)
{
	if (tracker->copy_claim.range.nblocks)
		drop_claim(tracker, &tracker->copy_claim);
}

uint64_t write_tracker_bytes_behind(const struct write_tracker *tracker)
{
	uint64_t bytes = 0;

	for (unsigned reactor = 0; reactor < reactor_count(); reactor++)
		bytes += counter_read(&tracker->queues[reactor].bytes_behind);
	return bytes;
}

bool write_tracker_is_idle(const struct write_tracker *tracker)
{
	for (unsigned reactor = 0; reactor < reactor_count(); reactor++)
		if (tracker->queues[reactor].buffers_in_use)
			return false;
	return true;
}

enum bdev_status write_tracker_failure(const struct write_tracker *tracker)
{
	return tracker->failure;
}

/* ---- Starting and stopping ---- */

static void attach(void *arg)
{
	struct write_tracker *tracker = arg;
	struct bdev_chan *chan = bdev_channel(tracker->source, reactor_self());

	chan->tracker = tracker;
	bdev_update_gate(chan);
	tracker->queues[reactor_self()].writes_behind = tracker->slots;
}

static void detach(void *source)
{
	struct bdev_chan *chan = bdev_channel(source, reactor_self());

	chan->tracker = NULL;
	bdev_update_gate(chan);
}

static void free_tracker(struct write_tracker *tracker)
{
	bdev_children_free(tracker->children);
	buffer_pool_free(tracker->requests);
	buffer_pool_free(tracker->buffers);
	if (tracker->slots)
		mem_unreserve(tracker->slots, SLOTS * sizeof(*tracker->slots));
	dirty_map_close(&tracker->map);
	free(tracker);
}

struct write_tracker *write_tracker_start(struct bdev *source, struct bdev *destination,
					  struct error *error)
{
	static const struct bdev_child_ops ops = { .child_bytes = sizeof(struct tracked_write),
						   .start = start_write,
						   .end = end_write };
	struct write_tracker *tracker =
		xalloc(sizeof(*tracker) + reactor_count() * sizeof(tracker->queues[0]));

	tracker->source = source;
	tracker->destination = destination;
	for (unsigned reactor = 0; reactor < reactor_count(); reactor++) {
		tracker->queues[reactor].tracker = tracker;
		tracker->queues[reactor].patience.expire = lose_patience;
		STAILQ_INIT(&tracker->queues[reactor].waiting);
	}
	if (dirty_map_open(&tracker->map, source, error) == 0)
		tracker->children = bdev_children_create(&ops, CHILDREN, false, error);
	if (!tracker->children) {
		free_tracker(tracker);
		return NULL;
	}
	source->core->tracker = tracker;
	reactors_call(attach, tracker);
	bdev_resume(bdev_pause(source));
	return tracker;
}

int write_tracker_start_write_behind(struct write_tracker *tracker, struct error *error)
{
	bool dma = tracker->destination->wants_dma;

	if (tracker->slots)
		return 0;
	tracker->requests = buffer_pool_create(sizeof(struct write_behind), BUFFERS, false, error);
	if (tracker->requests)
		WITHOUT_CONTROL_LOCK(tracker->buffers =
					     buffer_pool_create(BUFFER_BYTES, BUFFERS, dma, error));
	if (tracker->buffers)
		tracker->slots = mem_reserve(SLOTS * sizeof(*tracker->slots), error);
	if (!tracker->slots)
		return -ENOMEM;
	reactors_call(attach, tracker);
	return 0;
}

void write_tracker_stop(struct write_tracker *tracker)
{
	struct bdev *source = tracker->source;

	reactors_call(detach, source);
	bdev_resume(bdev_pause(source));
	control_poll_until(write_tracker_is_idle(tracker));
	source->core->tracker = NULL;
	free_tracker(tracker);
}
