/*
 * Writes that find no room. Each waits whole, at the device that it was submitted to, so it holds
 * nothing of the devices below that a read or an UNMAP needs. A reactor retries one at a time, and
 * all the others once that has succeeded.
 *
 * The time-out runs from when the device became full. One for each request would never end, as a
 * guest aborts a slow write and sends it again.
 */
#include <inttypes.h>

#include "core.h"
#include "vscsi/bdev/identity.h"

#define RETRY_NS (100 * NS_PER_MS)
/* A full disk still takes overwrites, so one success shows room only if refusals have stopped. */
#define QUIET_NS NS_PER_S

#define ALLOCATING_OPS (BDEV_WRITING_OPS & ~BIT(BDEV_UNMAP))

static struct workqueue reviewer;

static uint64_t count_writes(struct bdev *bdev)
{
	uint64_t writes = 0;

	for (unsigned reactor = 0; reactor < reactor_count(); reactor++)
		for (unsigned op = 0; op < BDEV_OP_COUNT; op++)
			if (ALLOCATING_OPS & BIT(op))
				writes += counter_read(
					&bdev_channel(bdev, reactor)->counters[op].requests);
	return writes;
}

static bool has_timed_out(const struct fullness *fullness, uint64_t now_ns)
{
	uint64_t since_ns = fullness->since_ns;
	int64_t timeout_s = fullness->timeout_s;

	/* Another reactor's clock may be ahead of the caller's. */
	return since_ns && timeout_s != BDEV_FULL_FOREVER &&
	       MAX(now_ns, since_ns) - since_ns >= timeout_s * NS_PER_S;
}

/* ---- The state. Control. ---- */

static bool has_room(struct bdev *bdev)
{
	const struct fullness *fullness = &bdev->core->fullness;

	return monotonic_ns() >= fullness->refused_ns + QUIET_NS &&
	       count_writes(bdev) != fullness->writes_at_refusal;
}

static void announce(struct bdev *bdev, enum full_stage stage)
{
	if (stage == FULL_NO_MORE) {
		bdev_leave_state(bdev, BDEV_FULL);
		return;
	}
	bdev_enter_state(bdev, BDEV_FULL, "Its storage has no room, so writes %s. Free some space.",
			 stage == FULL_WAITING ? "wait" : "fail");
	if (stage == FULL_FAILING && bdev->core->fullness.announced == FULL_WAITING)
		log_error("%s: still full after %" PRId32 " s, so writes fail from now on",
			  bdev_shown_name(bdev), bdev_full_timeout(bdev));
}

static void review(struct message *message)
{
	struct bdev_core *core = container_of(message, struct bdev_core, fullness.review);
	struct fullness *fullness = &core->fullness;
	enum full_stage stage = FULL_NO_MORE;

	control_lock();
	if (has_room(core->bdev))
		fullness->since_ns = 0;
	if (fullness->since_ns)
		stage = has_timed_out(fullness, monotonic_ns()) ? FULL_FAILING : FULL_WAITING;
	if (stage != fullness->announced)
		announce(core->bdev, stage);
	fullness->announced = stage;
	fullness->review_posted = false;
	control_wake(fullness);
	control_unlock();
}

/* ---- On a reactor ---- */

static struct fullness *fullness_of(const struct bdev_chan *chan)
{
	return &chan->bdev->core->fullness;
}

static void keep_watch(struct bdev_chan *chan)
{
	struct fullness *fullness = fullness_of(chan);

	if (chan->full.timer.running)
		return;
	timer_start(&chan->full.timer, reactor_now_ns() + RETRY_NS);
	if (!atomic_exchange(&fullness->review_posted, true))
		workqueue_post(&reviewer, &fullness->review, review);
}

static void note_refusal(struct bdev_chan *chan)
{
	struct fullness *fullness = fullness_of(chan);

	fullness->refused_ns = reactor_now_ns();
	fullness->writes_at_refusal = count_writes(chan->bdev);
	atomic_compare_exchange_strong(&fullness->since_ns, &(uint64_t){ 0 }, reactor_now_ns());
	keep_watch(chan);
}

static void retry(struct bdev_io *io)
{
	if (bdev_resubmit(io) == BDEV_DONE)
		bdev_complete(io, io->status);
}

static void retry_all(struct full_queue *queue)
{
	struct bdev_io_queue going = STAILQ_HEAD_INITIALIZER(going);
	struct bdev_io *io;

	STAILQ_CONCAT(&going, &queue->waiting);
	while ((io = bdev_io_dequeue(&going)))
		retry(io);
}

static void end_probe(struct full_queue *queue)
{
	queue->probe->done = queue->probe_done;
	queue->probe = NULL;
}

void bdev_full_forget(struct bdev_io *io)
{
	if (io == io->origin->full.probe)
		end_probe(&io->origin->full);
}

static void probe_completed(struct bdev_io *io)
{
	struct full_queue *queue = &io->origin->full;

	end_probe(queue);
	if (io->status == BDEV_OK)
		retry_all(queue);
	io->done(io);
}

static void start_probe(struct full_queue *queue)
{
	queue->probe = bdev_io_dequeue(&queue->waiting);
	queue->probe_done = queue->probe->done;
	queue->probe->done = probe_completed;
	retry(queue->probe);
}

static void tick(struct timer *timer)
{
	struct bdev_chan *chan = container_of(timer, struct bdev_chan, full.timer);
	struct full_queue *queue = &chan->full;

	if (has_timed_out(fullness_of(chan), reactor_now_ns()))
		retry_all(queue); /* for the last time */
	else if (!queue->probe && !STAILQ_EMPTY(&queue->waiting))
		start_probe(queue);
	if (fullness_of(chan)->since_ns || !STAILQ_EMPTY(&queue->waiting))
		keep_watch(chan);
}

bool bdev_may_wait_for_room(const struct bdev_io *io)
{
	return !has_timed_out(fullness_of(io->origin), reactor_now_ns());
}

enum bdev_result bdev_wait_for_room(struct bdev_io *io)
{
	struct bdev_chan *origin = io->origin;

	if (!(ALLOCATING_OPS & BIT(io->op)))
		return BDEV_DONE;
	/* Waiting, it would hold up a pause of its source. It comes back as reads and writes. */
	if (io->op == BDEV_COPY)
		return bdev_done(io, BDEV_UNSUPPORTED);
	note_refusal(io->chan);
	if (bdev_io_parent(io))
		return BDEV_DONE; /* its parent fails, and comes here in turn */
	note_refusal(origin);
	if (io->flags & BDEV_INDIVISIBLE || !bdev_may_wait_for_room(io))
		return BDEV_DONE;
	io->flags |= BDEV_WAITED_FOR_ROOM;
	bdev_full_forget(io);
	STAILQ_INSERT_TAIL(&origin->full.waiting, io, link);
	bdev_cancel_watch(origin);
	return BDEV_QUEUED;
}

/* ---- Control ---- */

static int32_t inherited_timeout(struct bdev *bdev)
{
	int32_t timeout_s = bdev_own_full_timeout(bdev);
	struct bdev *base;

	for (unsigned i = 0; timeout_s == BDEV_FULL_INHERIT && (base = bdev_base(bdev, i)); i++)
		timeout_s = inherited_timeout(base);
	return timeout_s == BDEV_FULL_INHERIT ? bdev->driver->full_timeout_s ?: timeout_s
					      : timeout_s;
}

static void adopt_timeout(struct bdev *bdev)
{
	int32_t timeout_s = inherited_timeout(bdev);

	bdev->core->fullness.timeout_s =
		timeout_s == BDEV_FULL_INHERIT ? BDEV_FULL_DEFAULT_S : timeout_s;
}

int32_t bdev_full_timeout(const struct bdev *bdev)
{
	return bdev->core->fullness.timeout_s;
}

int32_t bdev_own_full_timeout(const struct bdev *bdev)
{
	return bdev->core->fullness.own_timeout_s;
}

void bdev_set_full_timeout(struct bdev *bdev, int32_t timeout_s)
{
	bdev->core->fullness.own_timeout_s = timeout_s;
	for (struct bdev *each = NULL; (each = bdev_next(each));)
		adopt_timeout(each);
}

void bdev_full_open(struct bdev *bdev)
{
	bdev->core->fullness.own_timeout_s = BDEV_FULL_INHERIT;
	adopt_timeout(bdev);
	for (unsigned reactor = 0; reactor < reactor_count(); reactor++) {
		struct full_queue *queue = &bdev_channel(bdev, reactor)->full;

		STAILQ_INIT(&queue->waiting);
		queue->timer.expire = tick;
	}
}

static void stop_timer(void *bdev)
{
	timer_stop(&bdev_channel(bdev, reactor_self())->full.timer);
}

void bdev_full_close(struct bdev *bdev)
{
	if (!bdev->core->fullness.refused_ns)
		return;
	reactors_call(stop_timer, bdev);
	control_wait(&bdev->core->fullness, !bdev->core->fullness.review_posted);
}
