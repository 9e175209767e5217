/*
 * Pausing a device, and putting another in its place.
 *
 * A forwarded request never comes back, so a device cannot count those. It counts only the requests
 * that were submitted to it, and a pause drains the devices above it first.
 */
#include <stdlib.h>

#include "core.h"

struct bdev_pause {
	struct bdev *bdev;
	struct bdev_pause *next; /* a device that was paused earlier */
};

/* ---- On a reactor ---- */

void bdev_update_gate(struct bdev_chan *chan)
{
	chan->gated = chan->throttled || chan->paused;
}

enum bdev_result bdev_admit_unless_paused(struct bdev_chan *chan, struct bdev_io *io)
{
	if (!chan->paused)
		return bdev_admit(chan, io);
	/* A COPY that waited here would hold up a pause of its source. */
	if (io->op == BDEV_COPY)
		return bdev_done(io, BDEV_UNSUPPORTED);
	STAILQ_INSERT_TAIL(&chan->paused_requests, io, link);
	bdev_cancel_watch(chan);
	return BDEV_QUEUED;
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

	chan->paused = bdev->core->pauses > 0;
	bdev_update_gate(chan);
	while (!chan->paused && (io = bdev_io_dequeue(&chan->paused_requests)))
		if (bdev_admit(chan, io) == BDEV_DONE)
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
	struct waiter waiter;
	struct poller poller;
	struct bdev_chan *chan;
};

static void end_drain(struct message *message)
{
	waiter_wake(container_of(message, struct waiter, message));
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
	if (waiting < chan->outstanding)
		return POLL_WAITING;
	/* By a message, since the reactor still uses the poller after this returns. */
	reactor_post(reactor_self(), &drain->waiter.message, end_drain);
	return POLL_DONE;
}

static void begin_drain(struct message *message)
{
	poller_wake(&container_of(message, struct drain, waiter.message)->poller);
}

/* ---- Pausing ---- */

static bool includes(const struct bdev_pause *pause, const struct bdev *bdev)
{
	while (pause && pause->bdev != bdev)
		pause = pause->next;
	return pause;
}

static struct bdev_pause *pause_stack(struct bdev *bdev, struct bdev_pause *earlier)
{
	struct bdev_pause *pause = xalloc(sizeof(*pause));

	refcount_get(&bdev->core->references);
	for (struct bdev *above = NULL; (above = bdev_next_above(bdev, above));)
		if (!includes(earlier, above))
			earlier = pause_stack(above, earlier);
	if (bdev->core->pauses++ == 0)
		reactors_call(follow_pauses, bdev);
	for (unsigned reactor = 0; reactor < reactor_count(); reactor++) {
		struct drain drain = { .poller.poll = check_drained,
				       .chan = bdev_channel(bdev, reactor) };

		WITHOUT_CONTROL_LOCK(reactor_post_and_wait(reactor, &drain.waiter, begin_drain));
	}
	*pause = (struct bdev_pause){ bdev, earlier };
	return pause;
}

struct bdev_pause *bdev_pause(struct bdev *bdev)
{
	return pause_stack(bdev, NULL);
}

void bdev_resume(struct bdev_pause *pause)
{
	while (pause) {
		struct bdev_pause *next = pause->next;

		if (--pause->bdev->core->pauses == 0)
			reactors_call(follow_pauses, pause->bdev);
		refcount_put(&pause->bdev->core->references);
		free(pause);
		pause = next;
	}
}

/* ---- Replacing ---- */

struct replacement {
	struct bdev *old, *successor;
};

static bool is_any(struct bdev_io *io)
{
	return true;
}

static void move_waiting_requests(void *arg)
{
	const struct replacement *replacement = arg;
	struct bdev_chan *from = bdev_channel(replacement->old, reactor_self());
	struct bdev_chan *to = bdev_channel(replacement->successor, reactor_self());
	struct bdev_io_queue moving = STAILQ_HEAD_INITIALIZER(moving);
	struct bdev_io *io;

	bdev_take_waiting(from, is_any, &moving);
	while ((io = bdev_io_dequeue(&moving))) {
		uint64_t lba = io->origin == from ? io->lba : io->device_lba;

		if (io->origin == from) {
			bdev_full_forget(io);
			from->outstanding--;
			to->outstanding++;
			io->origin = to;
		}
		io->status = BDEV_OK;
		if (bdev_enter(to, io, lba) == BDEV_DONE)
			bdev_complete(io, io->status);
	}
}

struct reopening {
	struct bdev *bdev;
	void *queues[MAX_REACTORS];
};

static void change_queue(void *arg)
{
	const struct reopening *reopening = arg;
	struct bdev_chan *chan = bdev_channel(reopening->bdev, reactor_self());

	reopening->bdev->driver->close_queue(chan->queue);
	chan->queue = reopening->queues[reactor_self()];
}

void bdev_reopen_queues(struct bdev *bdev)
{
	struct reopening reopening = { .bdev = bdev };

	if (!bdev_channel(bdev, 0)->queue)
		return; /* its deletion has closed them */
	for (unsigned reactor = 0; reactor < reactor_count(); reactor++)
		reopening.queues[reactor] = bdev->driver->open_queue(bdev, reactor, NULL);
	reactors_call(change_queue, &reopening);
}

/* Whether `successor` could cut a write that `old` keeps whole. */
static bool tears_more(const struct bdev *old, const struct bdev *successor)
{
	uint32_t whole = MIN(old->atomic_blocks, old->limits.max_blocks ?: UINT32_MAX);

	return whole > 1 &&
	       (successor->atomic_blocks % whole || successor->limits.boundary_blocks % whole ||
		(successor->limits.max_blocks ?: UINT32_MAX) < whole);
}

/* How `successor` falls short of what the users of `old` rely on, or NULL. */
static const char *shortfall(struct bdev *old, struct bdev *successor)
{
	if (successor->holder || successor->core->deleting)
		return "it is in use";
	if (successor == old || bdev_is_above(successor, old))
		return "it depends on that device";
	if (successor->block_size != old->block_size || successor->pi_type != old->pi_type)
		return "its blocks have another size or protection type";
	if (successor->nblocks < old->nblocks)
		return "it is smaller";
	if (successor->read_only > old->read_only || successor->write_cache > old->write_cache ||
	    successor->can_unmap < old->can_unmap || successor->unmap_zeroes < old->unmap_zeroes ||
	    successor->can_write_same < old->can_write_same || successor->compare != old->compare ||
	    successor->atomic_blocks < old->atomic_blocks ||
	    successor->atomic_unaligned < old->atomic_unaligned || tears_more(old, successor))
		return "it promises less about writes";
	if (!bdev_has_same_marks(old, successor))
		return "one of them is on a file, a kernel block device or a Ceph image, whose "
		       "marks "
		       "of users and fences cannot be moved";
	for (const struct bdev_holder *holder = old->holder; holder; holder = holder->next)
		if (!holder->replaced)
			return "a user of that device is being added or removed";
	return NULL;
}

static void copy_limits(struct bdev *old, struct bdev *successor)
{
	for (enum bdev_rate rate = 0; rate < BDEV_RATE_COUNT; rate++)
		bdev_budget_set(bdev_own_budget(successor), rate,
				bdev_budget_get(bdev_own_budget(old), rate));
	bdev_set_group_budget(successor, bdev_group_budget(old));
	bdev_set_full_timeout(successor, bdev_own_full_timeout(old));
}

int bdev_replace(struct bdev *old, struct bdev *successor, struct error *error)
{
	const char *reason = shortfall(old, successor);

	assert(old->core->pauses);
	if (old->core->deleting)
		return fail(error, ENODEV, "'%s' is being deleted.", old->name);
	if (reason)
		return fail(error, EINVAL, "'%s' cannot take the place of '%s': %s.",
			    successor->name, old->name, reason);
	/* Serial numbers and reservations go by the UUID, also for users that come later. */
	bdev_exchange_uuids(old, successor);
	WITHOUT_WAITING(copy_limits(old, successor));
	successor->holder = old->holder;
	old->holder = NULL;
	for (struct bdev_holder *holder = successor->holder; holder; holder = holder->next)
		WITHOUT_WAITING(holder->replaced(holder, successor));
	reactors_call(move_waiting_requests, &(struct replacement){ old, successor });
	for (struct bdev_holder *holder = successor->holder; holder; holder = holder->next)
		if (holder->resized && successor->nblocks > old->nblocks)
			holder->resized(holder);
	return 0;
}
