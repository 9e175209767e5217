/* Ending requests that the core keeps waiting, at a rate limit, at a pause or for room. */
#include "core.h"

static enum poll_result sweep(struct poller *poller);

/* This reactor's channels at which a request has ever waited. */
static _Thread_local LIST_HEAD(, bdev_chan) watched;
static _Thread_local struct poller sweeper = { .poll = sweep };

void bdev_cancel_watch(struct bdev_chan *chan)
{
	if (!chan->watched)
		LIST_INSERT_HEAD(&watched, chan, watched_link);
	chan->watched = true;
}

void bdev_cancel_unwatch(struct bdev_chan *chan)
{
	if (chan->watched)
		LIST_REMOVE(chan, watched_link);
	chan->watched = false;
}

bool bdev_io_is_cancelled(struct bdev_io *io)
{
	const struct bdev_io *root = bdev_io_root(io);

	/* Other parts of it may have been written already. */
	if (root != io && root->flags & BDEV_INDIVISIBLE)
		return false;
	return root->cancelled;
}

void bdev_take_from(struct bdev_io_queue *from, bdev_io_test *wanted, struct bdev_io_queue *to)
{
	struct bdev_io_queue all = STAILQ_HEAD_INITIALIZER(all);
	struct bdev_io *io;

	STAILQ_CONCAT(&all, from);
	while ((io = bdev_io_dequeue(&all))) {
		struct bdev_io_queue *queue = wanted(io) ? to : from;

		STAILQ_INSERT_TAIL(queue, io, link);
	}
}

void bdev_take_waiting(struct bdev_chan *chan, bdev_io_test *wanted, struct bdev_io_queue *to)
{
	bdev_take_from(&chan->full.waiting, wanted, to);
	bdev_take_from(&chan->paused_requests, wanted, to);
	bdev_throttle_take(chan, wanted, to);
}

/* Collects them all first, as a completion may submit more. */
static enum poll_result sweep(struct poller *poller)
{
	struct bdev_io_queue cancelled = STAILQ_HEAD_INITIALIZER(cancelled);
	struct bdev_chan *chan;
	struct bdev_io *io;

	LIST_FOREACH(chan, &watched, watched_link)
		bdev_take_waiting(chan, bdev_io_is_cancelled, &cancelled);
	while ((io = bdev_io_dequeue(&cancelled)))
		bdev_complete(io, BDEV_CANCELLED);
	LIST_FOREACH(chan, &watched, watched_link)
		if (chan->bdev->driver->end_cancelled)
			chan->bdev->driver->end_cancelled(chan->queue);
	return POLL_DONE;
}

void bdev_cancel(struct bdev_io *io)
{
	io->cancelled = true;
	poller_wake(&sweeper);
}
