/*
 * A mirror's requests. A write's data is copied once, and the members get the copy. So they store
 * the same bytes even if the guest changes its buffer, and one that hangs can be left behind.
 */
#include <stdlib.h>

#include "queue.h"
#include "vscsi/buffer_pool.h"

#define WATCHDOG_NS    (250 * NS_PER_MS)
#define BYTES_PER_POLL (256 * KiB)

static const struct {
	uint32_t buffer_bytes;
	unsigned count;
	unsigned pinned_count; /* fewer, as these cost memory even if they are never used */
} classes[CLASS_COUNT] = {
	[CLASS_UNBUFFERED] = { 0, 256, 256 },
	[CLASS_PAGE] = { PAGE_BYTES, 256, 256 },
	[CLASS_MEDIUM] = { 32 * KiB, 128, 32 },
	[CLASS_LARGE] = { MAX_TRANSFER_BYTES, 64, 16 },
	[CLASS_CLEAR] = { 0, 4, 4 },
};

/* In a parent's scratch space. */
struct attempt {
	uint8_t unreadable; /* the slots that a read has failed on */
	uint8_t status;	    /* of the first of those */
};

static enum bdev_result start(struct mirror_queue *queue, struct bdev_io *io);

static struct attempt *attempt_of(struct bdev_io *io)
{
	return bdev_io_scratch(io, struct attempt);
}

static bool reads(const struct bdev_io *io)
{
	return io->op == BDEV_READ || io->op == BDEV_QUERY_EXTENT;
}

static struct block_range range_of(const struct bdev_io *io)
{
	return (struct block_range){ io->device_lba, io->nblocks };
}

/* ---- Reports ---- */

static void report_failure(struct mirror_queue *queue, unsigned slot, enum bdev_op op,
			   enum bdev_status status)
{
	queue->reports.failed |= BIT(slot);
	queue->reports.failures[slot].op = op;
	queue->reports.failures[slot].status = status;
	mirror_alert(queue->mirror);
}

static void report_doubt(struct mirror_queue *queue, const struct bdev_io *io)
{
	FOR_EACH_REGION(region, queue, range_of(io))
		regions_add(&queue->reports.doubted, region);
	queue->reports.flush_failed |= io->op == BDEV_FLUSH;
	mirror_alert(queue->mirror);
}

/* A member that fails faster than it can be repaired is dropped. */
static COLD void report_damage(struct mirror_queue *queue, struct bdev_io *io)
{
	struct reports *reports = &queue->reports;
	const struct attempt *attempt = attempt_of(io);

	if (reports->damage_count == MAX_DAMAGE_REPORTS || attempt->status == BDEV_NO_DEVICE) {
		FOR_EACH_SLOT(slot, attempt->unreadable)
			report_failure(queue, slot, io->op, attempt->status);
		return;
	}
	reports->damages[reports->damage_count++] =
		(struct damage){ attempt->unreadable, range_of(io) };
	mirror_alert(queue->mirror);
}

static void watch(struct mirror_queue *queue)
{
	uint64_t timeout_ns = mirror_timeout_ns;

	timer_start(&queue->watchdog, reactor_now_ns() + MIN(timeout_ns, WATCHDOG_NS));
}

static void report_slow_members(struct timer *timer)
{
	struct mirror_queue *queue = container_of(timer, struct mirror_queue, watchdog);
	struct tracked_request *tracked;
	unsigned slow = 0;

	TAILQ_FOREACH(tracked, &queue->tracker.running, link)
		if (reactor_now_ns() - transfer_of(tracked)->began_ns >= mirror_timeout_ns)
			slow |= transfer_of(tracked)->pending & queue->view.attached;
	queue->reports.slow |= slow;
	if (slow)
		mirror_alert(queue->mirror);
	if (!TAILQ_EMPTY(&queue->tracker.running))
		watch(queue);
}

/* ---- Ending ---- */

static inline void free_transfer(struct transfer *transfer)
{
	struct mirror_queue *queue = transfer->queue;
	struct transfer_pools *pools = transfer->pools;
	struct transfer **spare = &pools->spares[reactor_self()].first[transfer->class];

	if (unlikely(!STAILQ_EMPTY(&queue->starved[transfer->class])))
		poller_wake(&queue->poller);
	transfer->next_spare = *spare;
	*spare = transfer;
	if (unlikely(transfer->outlived_pools))
		refcount_put(&pools->users);
}

static inline void end_transfer(struct transfer *transfer)
{
	range_untrack(&transfer->queue->tracker, &transfer->tracked);
	transfer->tracked.io = NULL;
	if (likely(!transfer->late))
		free_transfer(transfer);
}

static inline enum bdev_result end_with(struct transfer *transfer, enum bdev_status status)
{
	struct bdev_io *io = transfer->tracked.io;

	end_transfer(transfer);
	return bdev_done(io, status);
}

static enum bdev_result start_again(struct transfer *transfer)
{
	struct mirror_queue *queue = transfer->queue;
	struct bdev_io *io = transfer->tracked.io;

	end_transfer(transfer);
	return start(queue, io);
}

static enum bdev_status status_on(const struct transfer *transfer, unsigned slots)
{
	return transfer->children[__builtin_ctz(slots)].io.status;
}

/* These say nothing about the member. */
static bool is_blameless(enum bdev_status status)
{
	return status == BDEV_CANCELLED || status == BDEV_UNSUPPORTED;
}

static COLD enum bdev_result conclude_failed_read(struct transfer *transfer)
{
	enum bdev_status status =
		transfer->failed ? status_on(transfer, transfer->failed) : BDEV_OK;
	struct attempt *attempt = attempt_of(transfer->tracked.io);

	if (is_blameless(status))
		return end_with(transfer, status);
	attempt->unreadable |= transfer->failed;
	attempt->status = attempt->status ?: status;
	return start_again(transfer);
}

static inline enum bdev_result conclude_read(struct transfer *transfer)
{
	struct bdev_io *io = transfer->tracked.io;

	transfer->queue->reads[transfer->reader]--;
	if (unlikely(!transfer->succeeded))
		return conclude_failed_read(transfer);
	if (unlikely(io->op == BDEV_QUERY_EXTENT))
		io->extent = transfer->children[transfer->reader].io.extent;
	else if (unlikely(attempt_of(io)->unreadable))
		report_damage(transfer->queue, io);
	if (transfer->buffer.iov_base)
		io_vec_write(&io->data, 0, transfer->buffer.iov_base, io->data.bytes);
	return end_with(transfer, BDEV_OK);
}

/* If it has succeeded on some members, it waits until the others have been dropped. */
static COLD enum bdev_result conclude_uneven_write(struct transfer *transfer)
{
	struct mirror_queue *queue = transfer->queue;
	const struct bdev_io *io = transfer->tracked.io;
	unsigned failed_in_sync = transfer->failed & queue->view.in_sync;
	enum bdev_status status = queue->view.refusal;

	FOR_EACH_SLOT(slot, transfer->failed)
		if (is_blameless(status_on(transfer, BIT(slot))))
			status = status_on(transfer, BIT(slot));
	if (status == BDEV_OK && !(transfer->succeeded & queue->view.in_sync)) {
		if (!failed_in_sync)
			return start_again(transfer); /* all that it was sent to have gone */
		status = status_on(transfer, failed_in_sync);
	}
	if (status != BDEV_OK) {
		report_doubt(queue, io);
		return end_with(transfer, status);
	}
	FOR_EACH_SLOT(slot, transfer->failed)
		report_failure(queue, slot, io->op, status_on(transfer, BIT(slot)));
	return BDEV_QUEUED;
}

/* When nothing is pending. BDEV_DONE if the parent has its status, and is for the caller to end. */
static inline enum bdev_result conclude(struct transfer *transfer)
{
	const struct view *view = &transfer->queue->view;

	if (reads(transfer->tracked.io))
		return conclude_read(transfer);
	if (unlikely(transfer->failed || view->refusal || !(transfer->succeeded & view->in_sync)))
		return conclude_uneven_write(transfer);
	return end_with(transfer, BDEV_OK);
}

static inline void conclude_and_complete(struct transfer *transfer)
{
	struct bdev_io *io = transfer->tracked.io;

	if (conclude(transfer) == BDEV_DONE)
		bdev_complete(io, io->status);
}

static inline void note_result(struct transfer *transfer, const struct mirror_child *child)
{
	unsigned bit = child->bit;

	transfer->pending &= ~bit;
	if (likely(child->io.status == BDEV_OK))
		transfer->succeeded |= bit;
	else
		transfer->failed |= bit;
}

static COLD void end_late_child(struct transfer *transfer, struct mirror_child *child)
{
	unsigned bit = child->bit;
	struct member *member = child->late_on;

	child->late_on = NULL;
	transfer->late &= ~bit;
	if (transfer->pending & bit) {
		transfer->pending = 0; /* a direct read, which now goes to another member */
		conclude_and_complete(transfer);
	} else if (!transfer->tracked.io && !transfer->late) {
		free_transfer(transfer);
	}
	member->late_requests--;
}

static FLAT void end_child(struct bdev_io *io)
{
	struct mirror_child *child = container_of(io, struct mirror_child, io);
	struct transfer *transfer = child->transfer;

	if (unlikely(child->late_on)) {
		end_late_child(transfer, child);
		return;
	}
	note_result(transfer, child);
	if (!transfer->pending)
		conclude_and_complete(transfer);
}

/* ---- Sending ---- */

static inline void send_child(struct transfer *transfer, unsigned slot, const struct io_vec *data)
{
	const struct mirror_queue *queue = transfer->queue;
	struct mirror_child *child = &transfer->children[slot];
	struct bdev_io *parent = transfer->tracked.io, *io = &child->io;

	io->op = parent->op;
	io->flags = parent->flags & (BDEV_FUA | BDEV_MAY_UNMAP | BDEV_INDIVISIBLE);
	io->nblocks = parent->nblocks;
	io->lba = queue->data_lba + parent->device_lba;
	io->data = *data;
	io->since = NULL;
	io->pi.tuples.count = 0;
	/* An UNMAP is a hint, which one member could take and another decline. */
	if (unlikely(io->op == BDEV_UNMAP)) {
		io->op = BDEV_WRITE_ZEROES;
		io->flags |= BDEV_MAY_UNMAP;
	}
	bdev_io_set_parent(io, parent);
	if (bdev_submit(queue->view.channels[slot], io) == BDEV_DONE)
		note_result(transfer, child);
}

static inline enum bdev_result send(struct transfer *transfer, unsigned slots)
{
	const struct bdev_io *io = transfer->tracked.io;
	struct io_vec data = io->data;

	if (transfer->buffer.iov_base) {
		transfer->buffer.iov_len = data.bytes;
		data = (struct io_vec){ &transfer->buffer, 1, data.bytes, transfer->buffer_table };
		if (io->op == BDEV_WRITE)
			io_vec_read(&io->data, 0, transfer->buffer.iov_base, data.bytes);
	}
	transfer->pending = slots;
	FOR_EACH_SLOT(slot, slots)
		send_child(transfer, slot, &data);
	return transfer->pending ? BDEV_QUEUED : conclude(transfer);
}

/* ---- Starting ---- */

static inline enum transfer_class class_of(const struct mirror_queue *queue,
					   const struct bdev_io *io)
{
	if (unlikely(io->op > BDEV_WRITE))
		return io->op == BDEV_UNMAP || io->op == BDEV_WRITE_ZEROES ? CLASS_CLEAR
									   : CLASS_UNBUFFERED;
	if (io->op == BDEV_READ && queue->view.reads_direct)
		return CLASS_UNBUFFERED;
	return CLASS_PAGE + (io->data.bytes > classes[CLASS_PAGE].buffer_bytes) +
	       (io->data.bytes > classes[CLASS_MEDIUM].buffer_bytes);
}

static COLD struct transfer *new_transfer(struct mirror_queue *queue, enum transfer_class class)
{
	struct transfer *transfer = buffer_pool_get(queue->pools->transfers[class]);
	struct buffer_pool *buffers = queue->pools->buffers[class];

	if (!transfer)
		return NULL;
	transfer->queue = queue;
	transfer->pools = queue->pools;
	transfer->class = class;
	if (buffers)
		transfer->buffer_table =
			buffer_pool_vec(buffers, &transfer->buffer, buffer_pool_get(buffers), 0)
				.mem;
	for (unsigned slot = 0; slot < MIRROR_SLOTS; slot++) {
		transfer->children[slot].transfer = transfer;
		transfer->children[slot].io.done = end_child;
		transfer->children[slot].bit = BIT(slot);
	}
	return transfer;
}

/* The one that was used last, as it may still be in the cache. */
static inline struct transfer *take_transfer(struct mirror_queue *queue, enum transfer_class class)
{
	struct transfer **spare = &queue->pools->spares[reactor_self()].first[class];
	struct transfer *transfer = *spare;

	if (unlikely(!transfer))
		return new_transfer(queue, class);
	*spare = transfer->next_spare;
	return transfer;
}

/* NULL if the request must wait for a transfer to end. */
static inline struct transfer *begin_transfer(struct mirror_queue *queue, struct bdev_io *io,
					      struct block_range written)
{
	enum transfer_class class = class_of(queue, io);
	struct transfer *transfer =
		STAILQ_EMPTY(&queue->starved[class]) ? take_transfer(queue, class) : NULL;

	if (unlikely(!transfer)) {
		STAILQ_INSERT_TAIL(&queue->starved[class], io, link);
		return NULL;
	}
	transfer->tracked.io = io;
	transfer->tracked.range = written;
	transfer->succeeded = transfer->failed = transfer->late = 0;
	transfer->began_ns = reactor_now_ns();
	range_track(&queue->tracker, &transfer->tracked);
	if (unlikely(!queue->watchdog.running))
		watch(queue);
	return transfer;
}

/* The least busy, in turn among equals. A sequential run stays on a drive that has to seek. */
static inline unsigned choose_reader(struct mirror_queue *queue, const struct bdev_io *io,
				     unsigned slots)
{
	unsigned last = queue->last_reader;
	unsigned best = __builtin_ctz(slots & -BIT(last + 1) ?: slots);

	FOR_EACH_SLOT(slot, slots)
		best = queue->reads[slot] < queue->reads[best] ? slot : best;
	if (unlikely(queue->mirror->bdev.rotational) && io->device_lba == queue->next_read_lba &&
	    slots & BIT(last))
		best = last;
	queue->next_read_lba = io->device_lba + io->nblocks;
	queue->reads[best]++;
	return queue->last_reader = best;
}

static inline enum bdev_result start_read(struct mirror_queue *queue, struct bdev_io *io)
{
	unsigned slots = queue->view.readable & ~attempt_of(io)->unreadable;
	struct transfer *transfer;

	if (unlikely(!slots))
		return bdev_done(io, BDEV_IO_ERROR);
	transfer = begin_transfer(queue, io, NO_BLOCKS);
	if (unlikely(!transfer))
		return BDEV_QUEUED;
	transfer->reader =
		choose_reader(queue, io, slots & queue->view.preferred ?: lowest_bit(slots));
	return send(transfer, BIT(transfer->reader));
}

static inline bool has_intent(const struct mirror_queue *queue, struct block_range range)
{
	FOR_EACH_REGION(region, queue, range)
		if (unlikely(!regions_have(&queue->intent, region)))
			return false;
	return true;
}

static COLD enum bdev_result hold(struct mirror_queue *queue, struct bdev_io *io)
{
	if (bdev_io_is_cancelled(io))
		return bdev_done(io, BDEV_CANCELLED);
	STAILQ_INSERT_TAIL(&queue->held, io, link);
	bdev_cancel_watch(io->chan);
	if (has_intent(queue, range_of(io)))
		return BDEV_QUEUED;
	FOR_EACH_REGION(region, queue, range_of(io))
		regions_add(&queue->reports.wanted, region);
	mirror_alert(queue->mirror);
	return BDEV_QUEUED;
}

static inline enum bdev_result start_write(struct mirror_queue *queue, struct bdev_io *io)
{
	struct block_range range = range_of(io);
	struct transfer *transfer;

	if (unlikely(queue->view.refusal))
		return bdev_done(io, queue->view.refusal);
	if (unlikely(!has_intent(queue, range) || range_is_locked(&queue->tracker, range)))
		return hold(queue, io);
	FOR_EACH_REGION(region, queue, range)
		regions_add(&queue->written, region);
	transfer = begin_transfer(queue, io, range);
	if (unlikely(!transfer))
		return BDEV_QUEUED;
	return send(transfer, queue->view.attached);
}

static FLAT enum bdev_result start(struct mirror_queue *queue, struct bdev_io *io)
{
	return reads(io) ? start_read(queue, io) : start_write(queue, io);
}

enum bdev_result mirror_submit(void *opaque, struct bdev_io *io)
{
	struct mirror_queue *queue = opaque;

	if (unlikely(io->op > BDEV_FLUSH) && io->op != BDEV_QUERY_EXTENT)
		return bdev_done(io, BDEV_UNSUPPORTED);
	if (unlikely(io->op == BDEV_UNMAP) && !queue->mirror->bdev.can_unmap)
		return BDEV_DONE;
	if (unlikely(io->op == BDEV_FLUSH))
		io->device_lba = 0; /* a forwarded one has an offset */
	*attempt_of(io) = (struct attempt){ 0 };
	return start(queue, io);
}

/* ---- Requests that have waited ---- */

static void resume(struct mirror_queue *queue, struct bdev_io *io)
{
	if (start(queue, io) == BDEV_DONE)
		bdev_complete(io, io->status);
}

/* Returns whether it stopped only so as not to hold up the reactor. */
static bool feed_class(struct mirror_queue *queue, enum transfer_class class)
{
	struct bdev_io_queue *starved = &queue->starved[class];
	struct bdev_io_queue waiting = STAILQ_HEAD_INITIALIZER(waiting);
	size_t bytes = 0;
	struct bdev_io *io;

	STAILQ_CONCAT(&waiting, starved);
	while (STAILQ_EMPTY(starved) && bytes < BYTES_PER_POLL &&
	       (io = bdev_io_dequeue(&waiting))) {
		bytes += classes[class].buffer_bytes;
		resume(queue, io);
	}
	STAILQ_CONCAT(starved, &waiting);
	return bytes >= BYTES_PER_POLL;
}

static enum poll_result feed_starved(struct poller *poller)
{
	struct mirror_queue *queue = container_of(poller, struct mirror_queue, poller);
	bool more = false;

	for (enum transfer_class class = 0; class < CLASS_COUNT; class ++)
		more |= feed_class(queue, class);
	return more ? POLL_PROGRESS : POLL_DONE;
}

static void resume_held(struct mirror_queue *queue, enum bdev_status commit_status)
{
	struct bdev_io_queue held = STAILQ_HEAD_INITIALIZER(held);
	struct bdev_io *io;

	STAILQ_CONCAT(&held, &queue->held);
	while ((io = bdev_io_dequeue(&held))) {
		if (commit_status == BDEV_OK || has_intent(queue, range_of(io)))
			resume(queue, io);
		else
			bdev_complete(io, commit_status);
	}
}

static void resume_unlocked(struct range_tracker *tracker)
{
	resume_held(container_of(tracker, struct mirror_queue, tracker), BDEV_OK);
}

void mirror_end_cancelled(void *queue)
{
	resume_held(queue, BDEV_OK);
}

/* ---- Following a new view ---- */

/* A direct read has the guest's memory, so its parent must still wait for it. */
static void leave_behind(struct transfer *transfer, unsigned slot)
{
	struct mirror_child *child = &transfer->children[slot];

	child->late_on = transfer->queue->view.members[slot];
	child->late_on->late_requests++;
	child->io.flags = (child->io.flags & ~BDEV_CHILD) | BDEV_INDIVISIBLE;
	bdev_cancel(&child->io);
	transfer->late |= BIT(slot);
	if (child->io.op != BDEV_READ || transfer->buffer.iov_base)
		transfer->pending &= ~BIT(slot);
}

static void forget_dropped(struct transfer *transfer)
{
	const struct mirror_queue *queue = transfer->queue;

	FOR_EACH_SLOT(slot, transfer->pending & ~transfer->late & ~queue->view.attached)
		leave_behind(transfer, slot);
	transfer->succeeded &= queue->view.attached;
	transfer->failed &= queue->view.attached;
}

void mirror_queue_follow_view(struct mirror_queue *queue, enum bdev_status commit_status)
{
	struct tracked_request *tracked, *next;

	TAILQ_FOREACH(tracked, &queue->tracker.running, link)
		forget_dropped(transfer_of(tracked));
	/* One that this starts joins the end of the list, and may be looked at too. */
	for (tracked = TAILQ_FIRST(&queue->tracker.running); tracked; tracked = next) {
		next = TAILQ_NEXT(tracked, link);
		if (!transfer_of(tracked)->pending)
			conclude_and_complete(transfer_of(tracked));
	}
	resume_held(queue, commit_status);
}

/* ---- Setting up ---- */

void mirror_queue_open(struct mirror_queue *queue)
{
	for (enum transfer_class class = 0; class < CLASS_COUNT; class ++)
		STAILQ_INIT(&queue->starved[class]);
	STAILQ_INIT(&queue->held);
	queue->poller.poll = feed_starved;
	queue->watchdog.expire = report_slow_members;
	range_tracker_open(&queue->tracker, queue->mirror->range_lock, resume_unlocked);
}

struct transfer_pools *transfer_pools_create(bool dma, struct error *error)
{
	struct transfer_pools *pools =
		xalloc(sizeof(*pools) + reactor_count() * sizeof(pools->spares[0]));

	for (enum transfer_class class = 0; class < CLASS_COUNT; class ++) {
		unsigned count = dma ? classes[class].pinned_count : classes[class].count;
		unsigned bytes = classes[class].buffer_bytes;

		pools->transfers[class] = buffer_pool_create(
			roundup(sizeof(struct transfer), CACHE_LINE), count, false, error);
		pools->buffers[class] = bytes ? buffer_pool_create(bytes, count, dma, error) : NULL;
		if (!pools->transfers[class] || (bytes && !pools->buffers[class])) {
			transfer_pools_free(pools);
			return NULL;
		}
	}
	return pools;
}

void transfer_pools_free(struct transfer_pools *pools)
{
	for (enum transfer_class class = 0; pools && class < CLASS_COUNT; class ++) {
		buffer_pool_free(pools->transfers[class]);
		buffer_pool_free(pools->buffers[class]);
	}
	free(pools);
}
