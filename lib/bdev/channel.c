/* A request's way to the driver and back. */
#include "core.h"

/* ---- Completion ---- */

static inline struct op_counters *count_request(struct bdev_chan *chan, const struct bdev_io *io)
{
	struct op_counters *counters = &chan->counters[io->op];

	counter_add(&counters->requests, 1);
	counter_add(&counters->blocks, io->nblocks);
	return counters;
}

static inline void account(const struct bdev_io *io)
{
	if (unlikely(io->status != BDEV_OK)) {
		counter_add(&io->origin->errors,
			    io->status != BDEV_UNSUPPORTED && io->status != BDEV_MISCOMPARE &&
				    io->status != BDEV_CONFLICT && io->status != BDEV_CANCELLED);
		return;
	}
	latency_record(&count_request(io->origin, io)->latency, io->start_ns);
}

static inline void stop_counting(struct bdev_io *io)
{
	if (io->counted_in) {
		--*io->counted_in;
		io->counted_in = NULL;
	}
}

/* Does what the driver said it cannot, where the core can. */
static enum bdev_result emulate(struct bdev_io *io)
{
	struct bdev_io *root = bdev_io_root(io);
	struct bdev_chan *chan = io->chan;

	if (io->op == BDEV_QUERY_EXTENT) {
		io->extent = (struct bdev_extent){ io->nblocks, .allocated = true };
		return bdev_done(io, BDEV_OK);
	}
	/* Rate limits took it for an unmap, so it must pass them again as a write. */
	if (bdev_zeroes_by_unmapping(root->origin->bdev, root)) {
		if (io != root)
			return BDEV_DONE;
		io->flags &= ~BDEV_MAY_UNMAP;
		return bdev_resubmit(io);
	}
	/*
	 * One of this device's own split children passes the answer up, and its parent comes here.
	 */
	if (io->op == BDEV_WRITE_ZEROES && chan->bdev->core->splitter && !bdev_is_split_child(io)) {
		io->status = BDEV_OK;
		return bdev_split_request(io, true);
	}
	return BDEV_DONE;
}

/* BDEV_QUEUED if the request is not over after all. */
static COLD enum bdev_result handle_failure(struct bdev_io *io)
{
	stop_counting(io);
	if (io->status == BDEV_UNSUPPORTED)
		return emulate(io);
	return io->status == BDEV_NO_SPACE ? bdev_wait_for_room(io) : BDEV_DONE;
}

void bdev_complete(struct bdev_io *io, enum bdev_status status)
{
	io->status = status;
	stop_counting(io);
	if (unlikely(status != BDEV_OK) && handle_failure(io) == BDEV_QUEUED)
		return;
	if (likely(io->origin)) {
		io->origin->outstanding--;
		account(io);
	}
	io->done(io);
}

/* ---- Submission ---- */

static inline enum bdev_result offer(struct bdev_chan *chan, struct bdev_io *io)
{
	enum bdev_result result = chan->submit(chan->queue, io);

	if (result == BDEV_DONE && unlikely(io->status != BDEV_OK))
		return handle_failure(io);
	return result;
}

static enum poll_result retry_backlog(struct poller *poller)
{
	struct bdev_chan *chan = container_of(poller, struct bdev_chan, retry);
	enum poll_result progress = POLL_WAITING;
	struct bdev_io *io;

	while ((io = STAILQ_FIRST(&chan->backlog))) {
		enum bdev_result result;

		STAILQ_REMOVE_HEAD(&chan->backlog, link);
		result = offer(chan, io);
		if (result == BDEV_BUSY) {
			STAILQ_INSERT_HEAD(&chan->backlog, io, link);
			return progress;
		}
		if (result == BDEV_DONE)
			bdev_complete(io, io->status);
		progress = POLL_PROGRESS;
	}
	return POLL_DONE;
}

inline enum bdev_result bdev_issue(struct bdev_chan *chan, struct bdev_io *io)
{
	if (likely(STAILQ_EMPTY(&chan->backlog))) {
		enum bdev_result result = offer(chan, io);

		if (likely(result != BDEV_BUSY))
			return result;
	}
	STAILQ_INSERT_TAIL(&chan->backlog, io, link);
	poller_wake(&chan->retry);
	return BDEV_QUEUED;
}

inline enum bdev_result bdev_admit(struct bdev_chan *chan, struct bdev_io *io)
{
	if (chan->shaped && unlikely(!bdev_io_fits(chan, io)))
		return bdev_split_request(io, false);
	return bdev_issue(chan, io);
}

inline enum bdev_result bdev_enter(struct bdev_chan *chan, struct bdev_io *io, uint64_t lba)
{
	io->chan = chan;
	io->device_lba = lba;
	if (likely(!chan->gated))
		return bdev_admit(chan, io);
	return chan->throttled ? bdev_throttle(chan, io) : bdev_admit_unless_paused(chan, io);
}

enum bdev_result bdev_resubmit(struct bdev_io *io)
{
	io->status = BDEV_OK;
	return bdev_enter(io->origin, io, io->lba);
}

enum bdev_result bdev_forward(struct bdev_chan *base, struct bdev_io *io, uint64_t lba)
{
	count_request(base, io);
	return bdev_enter(base, io, lba);
}

enum bdev_result bdev_forward_counted(struct bdev_chan *base, struct bdev_io *io, uint64_t lba,
				      uint32_t *in_flight)
{
	io->counted_in = in_flight;
	++*in_flight;
	if (likely(bdev_forward(base, io, lba) == BDEV_QUEUED))
		return BDEV_QUEUED;
	stop_counting(io);
	return BDEV_DONE;
}

static inline bool in_range(uint64_t device_blocks, uint64_t lba, uint32_t nblocks)
{
	return lba < device_blocks && (uint64_t)nblocks - 1 < device_blocks - lba;
}

static COLD enum bdev_status check_copy_source(const struct bdev_chan *chan,
					       const struct bdev_io *io)
{
	const struct bdev_chan *source = bdev_channel(io->source.bdev, reactor_self());

	if (!in_range(source->nblocks, io->source.lba, io->nblocks))
		return BDEV_OUT_OF_RANGE;
	/* An offload would slip past the source's rate limits, or a pause. */
	for (struct bdev *on = io->source.bdev; on; on = bdev_partition_base(on, NULL))
		if (bdev_channel(on, reactor_self())->gated)
			return BDEV_UNSUPPORTED;
	return BDEV_OK;
}

static inline enum bdev_status check(const struct bdev_chan *chan, struct bdev_io *io)
{
	if (unlikely(io->op == BDEV_FLUSH)) {
		io->lba = io->nblocks = 0;
		return BDEV_OK;
	}
	if (unlikely(!in_range(chan->nblocks, io->lba, io->nblocks)))
		return BDEV_OUT_OF_RANGE;
	return BDEV_OK;
}

static inline enum bdev_result start(struct bdev_chan *chan, struct bdev_io *io,
				     enum bdev_status status)
{
	io->origin = chan;
	io->cancelled = false;
	io->counted_in = NULL;
	io->start_ns = reactor_now_ns();
	io->status = status;
	if (likely(io->status == BDEV_OK) && bdev_enter(chan, io, io->lba) == BDEV_QUEUED) {
		chan->outstanding++;
		return BDEV_QUEUED;
	}
	account(io);
	return BDEV_DONE;
}

/* A COPY, a QUERY_EXTENT, or a write to a read-only device. */
static COLD enum bdev_result submit_special(struct bdev_chan *chan, struct bdev_io *io)
{
	enum bdev_status status = check(chan, io);

	if (io->op == BDEV_QUERY_EXTENT) {
		io->extent = (struct bdev_extent){ 0 };
		return start(chan, io, status);
	}
	if (status == BDEV_OK)
		status = chan->bdev->read_only ? BDEV_READ_ONLY : check_copy_source(chan, io);
	if (start(chan, io, status) == BDEV_DONE)
		return BDEV_DONE;
	bdev_count_at_source(io);
	return BDEV_QUEUED;
}

enum bdev_result bdev_submit(struct bdev_chan *chan, struct bdev_io *io)
{
	if (unlikely(chan->special_ops & BIT(io->op)))
		return submit_special(chan, io);
	return start(chan, io, check(chan, io));
}

/* ---- From a thread that may wait ---- */

struct waited_io {
	struct bdev_io io;
	struct bdev *bdev;
	struct waiter waiter;
};

static void wake_waiter(struct bdev_io *io)
{
	waiter_wake(&container_of(io, struct waited_io, io)->waiter);
}

bool bdev_io_blocks_thread(struct bdev_io *io)
{
	return bdev_io_root(io)->done == wake_waiter;
}

static void submit_for_waiter(struct message *message)
{
	struct waited_io *waited = container_of(message, struct waited_io, waiter.message);

	if (bdev_submit(bdev_channel(waited->bdev, reactor_self()), &waited->io) == BDEV_DONE)
		wake_waiter(&waited->io);
}

enum bdev_status bdev_submit_and_wait(struct bdev *bdev, struct bdev_io *io)
{
	struct waited_io waited = { .io = *io, .bdev = bdev };

	waited.io.done = wake_waiter;
	waited.io.flags |= BDEV_INDIVISIBLE;
	reactor_post_and_wait(0, &waited.waiter, submit_for_waiter);
	*io = waited.io;
	return io->status;
}

/* ---- Opening and closing ---- */

struct bdev_chan *bdev_channel(struct bdev *bdev, unsigned reactor)
{
	return &bdev->core->chans[reactor];
}

struct bdev *bdev_of_channel(const struct bdev_chan *chan)
{
	return chan->bdev;
}

void *bdev_queue_of_channel(const struct bdev_chan *chan)
{
	return chan->queue;
}

/* Returns whether there is any limit. */
static bool spell_out_limits(struct bdev_limits *limits)
{
	uint32_t *maxima[] = { &limits->max_blocks, &limits->max_unmap_blocks,
			       &limits->max_zero_blocks, &limits->max_segments };
	bool any = limits->boundary_blocks || limits->address_align > 1 ||
		   limits->length_align > 1 || limits->whole_pages || limits->dma;

	for (unsigned i = 0; i < ARRAY_SIZE(maxima); i++) {
		any |= *maxima[i] != 0;
		*maxima[i] = *maxima[i] ?: UINT32_MAX;
	}
	limits->address_align = limits->address_align ?: 1;
	limits->length_align = limits->length_align ?: 1;
	return any;
}

static int open_channel(struct bdev *bdev, unsigned reactor, struct error *error)
{
	const struct bdev_driver *driver = bdev->driver;
	struct bdev_chan *chan = bdev_channel(bdev, reactor);

	chan->bdev = bdev;
	chan->submit = driver->submit;
	chan->nblocks = bdev->nblocks;
	chan->special_ops = bdev_special_ops(bdev);
	bdev_channel_keep_promises(chan);
	chan->limits = bdev->limits;
	chan->shaped = spell_out_limits(&chan->limits) || bdev_checks_tuples(bdev);
	chan->max_direct_blocks = bdev_checks_tuples(bdev) ? 0 : chan->limits.max_blocks;
	chan->retry.poll = retry_backlog;
	STAILQ_INIT(&chan->backlog);
	STAILQ_INIT(&chan->paused_requests);
	chan->queue = driver->open_queue ? driver->open_queue(bdev, reactor, error) : bdev;
	return chan->queue ? 0 : -ENODEV;
}

static void close_channel(void *bdev)
{
	struct bdev_chan *chan = bdev_channel(bdev, reactor_self());

	bdev_cancel_unwatch(chan);
	poller_cancel(&chan->retry);
	if (chan->queue && chan->bdev->driver->close_queue)
		chan->bdev->driver->close_queue(chan->queue);
	chan->queue = NULL;
}

int bdev_channels_open(struct bdev *bdev, struct error *error)
{
	int rc = bdev_histograms_open(bdev, error);

	for (unsigned reactor = 0; reactor < reactor_count() && rc == 0; reactor++)
		rc = open_channel(bdev, reactor, error);
	if (rc == 0)
		rc = bdev_splitter_open(bdev, error);
	if (rc) {
		reactors_call(close_channel, bdev);
		bdev_splitter_close(bdev);
		bdev_histograms_close(bdev);
		return rc;
	}
	bdev_throttle_open(bdev);
	bdev_full_open(bdev);
	return 0;
}

void bdev_channels_close(struct bdev *bdev)
{
	bdev_full_close(bdev);
	reactors_call(close_channel, bdev);
	bdev_throttle_close(bdev);
	bdev_splitter_close(bdev);
	bdev_histograms_close(bdev);
}
