/*
 * Pausing a device, and the rest of the gate that only some devices' requests pass.
 *
 * A forwarded request never comes back, so a device cannot count those. It counts only the requests
 * that were submitted to it, and a pause drains the devices above it first.
 */
#include <stdlib.h>

#include "core.h"
#include "write_tracker.h"

#define REVIEW_NS (100 * NS_PER_MS)

struct bdev_pause {
	struct bdev *bdev;
	struct bdev_pause *next; /* a device that was paused earlier */
};

/* ---- On a reactor ---- */

void bdev_update_gate(struct bdev_chan *chan)
{
	chan->gated = chan->throttled || chan->pauses || chan->tracker || chan->unmaps;
}

static enum bdev_result leave_gate(struct bdev_chan *chan, struct bdev_io *io)
{
	if (io->op == BDEV_UNMAP && chan->unmaps == UNMAP_IGNORED)
		return bdev_done(io, BDEV_OK);
	if (io->op == BDEV_UNMAP && chan->unmaps == UNMAP_BY_ZEROING) {
		io->op = BDEV_WRITE_ZEROES;
		io->flags |= BDEV_MAY_UNMAP;
	}
	if (chan->tracker && BDEV_WRITING_OPS & BIT(io->op))
		return write_tracker_submit(chan->tracker, io);
	return bdev_admit(chan, io);
}

enum bdev_result bdev_admit_unless_paused(struct bdev_chan *chan, struct bdev_io *io)
{
	if (!chan->pauses)
		return leave_gate(chan, io);
	/* A COPY that waited here would hold up a pause of its source. */
	if (io->op == BDEV_COPY)
		return bdev_done(io, BDEV_UNSUPPORTED);
	STAILQ_INSERT_TAIL(&chan->paused_requests, io, link);
	bdev_cancel_watch(chan);
	return BDEV_QUEUED;
}

enum bdev_result bdev_submit_past_gate(struct bdev_chan *chan, struct bdev_io *io,
				       unsigned own_pauses)
{
	enum bdev_result result;

	assert(!(BDEV_WRITING_OPS & BIT(io->op)));
	chan->gated = chan->pauses > own_pauses;
	result = bdev_submit(chan, io);
	bdev_update_gate(chan);
	return result;
}

static void end_copy(struct bdev_io *copy)
{
	bdev_channel(copy->source.bdev, reactor_self())->outstanding--;
	copy->done = copy->source.done;
	copy->done(copy);
}

/* A COPY reads its source without passing through it, yet a pause there must wait for it. */
void bdev_count_at_source(struct bdev_io *copy)
{
	bdev_channel(copy->source.bdev, reactor_self())->outstanding++;
	copy->source.done = copy->done;
	copy->done = end_copy;
}

static void follow_pauses(void *arg)
{
	struct bdev *bdev = arg;
	struct bdev_chan *chan = bdev_channel(bdev, reactor_self());
	struct bdev_io *io;

	chan->pauses = bdev->core->pauses;
	bdev_update_gate(chan);
	while (!chan->pauses && (io = bdev_io_dequeue(&chan->paused_requests)))
		if (leave_gate(chan, io) == BDEV_DONE)
			bdev_complete(io, io->status);
}

static unsigned count_own(const struct bdev_chan *chan, const struct bdev_io_queue *queue)
{
	const struct bdev_io *io;
	unsigned count = 0;

	STAILQ_FOREACH(io, queue, link)
		count += io->origin == chan;
	return count;
}

struct drain {
	struct message message;
	struct poller poller;
	struct bdev_chan *chan;
	atomic_bool abandoned, ended;
};

static void end_drain(struct message *message)
{
	struct drain *drain = container_of(message, struct drain, message);

	drain->ended = true; /* it may now be gone */
	control_wake(drain);
}

/* Requests that wait at the device's rate limit or for room are not under way, and may stay. */
static enum poll_result check_drained(struct poller *poller)
{
	struct drain *drain = container_of(poller, struct drain, poller);
	const struct bdev_chan *chan = drain->chan;
	unsigned waiting =
		count_own(chan, &chan->paused_requests) + count_own(chan, &chan->full.waiting);

	for (unsigned i = 0; i < ARRAY_SIZE(chan->throttle.queues); i++)
		waiting += count_own(chan, &chan->throttle.queues[i].held);
	if (waiting < chan->outstanding && !drain->abandoned)
		return POLL_WAITING;
	/* By a message, since the reactor still uses the poller after this returns. */
	reactor_post(reactor_self(), &drain->message, end_drain);
	return POLL_DONE;
}

static void begin_drain(struct message *message)
{
	poller_wake(&container_of(message, struct drain, message)->poller);
}

/* ---- Pausing ---- */

static bool includes(const struct bdev_pause *pause, const struct bdev *bdev)
{
	while (pause && pause->bdev != bdev)
		pause = pause->next;
	return pause;
}

/* A mirror drops a member that hangs, and must then go on without it. */
static void resume_those_not_above(struct bdev_pause **list, struct bdev *bottom)
{
	while (*list) {
		struct bdev_pause *pause = *list;

		if (bdev_is_above(pause->bdev, bottom)) {
			list = &pause->next;
			continue;
		}
		*list = pause->next;
		pause->next = NULL;
		bdev_resume(pause);
	}
}

struct pausing {
	struct bdev *bottom;
	struct bdev_pause *paused;
	uint64_t deadline_ns;
	bool abandoned;
};

static void drain_channel(struct pausing *pausing, struct bdev *bdev, unsigned reactor)
{
	struct drain drain = { .poller.poll = check_drained, .chan = bdev_channel(bdev, reactor) };

	reactor_post(reactor, &drain.message, begin_drain);
	while (!control_wait_deadline(&drain, drain.ended, monotonic_ns() + REVIEW_NS)) {
		resume_those_not_above(&pausing->paused, pausing->bottom);
		drain.abandoned = pausing->abandoned = monotonic_ns() >= pausing->deadline_ns;
	}
}

static void pause_stack(struct pausing *pausing, struct bdev *bdev)
{
	struct bdev_pause *pause = xalloc(sizeof(*pause));

	refcount_get(&bdev->core->references);
	for (struct bdev *above = NULL;
	     !pausing->abandoned && (above = bdev_next_above(bdev, above));)
		if (!includes(pausing->paused, above))
			pause_stack(pausing, above);
	bdev->core->pauses++;
	reactors_call(follow_pauses, bdev);
	for (unsigned reactor = 0; reactor < reactor_count() && !pausing->abandoned; reactor++)
		drain_channel(pausing, bdev, reactor);
	*pause = (struct bdev_pause){ bdev, pausing->paused };
	pausing->paused = pause;
}

struct bdev_pause *bdev_pause_by(struct bdev *bdev, uint64_t deadline_ns)
{
	struct pausing pausing = { .bottom = bdev, .deadline_ns = deadline_ns };

	pause_stack(&pausing, bdev);
	if (!pausing.abandoned)
		return pausing.paused;
	bdev_resume(pausing.paused);
	return NULL;
}

struct bdev_pause *bdev_pause(struct bdev *bdev)
{
	return bdev_pause_by(bdev, NO_DEADLINE);
}

void bdev_resume(struct bdev_pause *pause)
{
	while (pause) {
		struct bdev_pause *next = pause->next;

		pause->bdev->core->pauses--;
		reactors_call(follow_pauses, pause->bdev);
		refcount_put(&pause->bdev->core->references);
		free(pause);
		pause = next;
	}
}
