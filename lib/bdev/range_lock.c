/*
 * Requests for a lock queue on one reactor, its home. The home sends the next range to every
 * reactor, and each replies when its requests that conflict with the range have ended.
 */
#include "vscsi/bdev/range_lock.h"

#include <stdlib.h>

#define RECHECK_NS (10 * NS_PER_MS)

/* One reactor's part. */
struct range_lock_chan {
	alignas(CACHE_LINE) struct range_lock *lock;
	LIST_HEAD(, range_tracker) trackers;
	struct block_range locked;
	unsigned conflicts; /* 0 once it has replied */
	bool refuses;
	struct timer recheck;
	struct message message;
};

struct range_lock {
	unsigned home;
	struct refcount refs; /* one while `active` */

	/* The home reactor's. */
	STAILQ_HEAD(, range_lock_request) waiters;
	struct range_lock_request *holder;
	struct block_range range;
	unsigned replies_due;
	bool active;
	struct message release;

	struct range_lock_chan chans[];
};

static void set_range(struct message *message);

/* ---- On the home reactor ---- */

static void serve_next(struct range_lock *lock)
{
	if (lock->holder || lock->replies_due)
		return;
	lock->holder = STAILQ_FIRST(&lock->waiters);
	if (lock->holder) {
		STAILQ_REMOVE_HEAD(&lock->waiters, link);
	} else if (!lock->range.nblocks) {
		lock->active = false;
		refcount_put(&lock->refs);
		return;
	}
	lock->range = lock->holder ? lock->holder->range : NO_BLOCKS;
	lock->replies_due = reactor_count();
	for (unsigned i = 0; i < reactor_count(); i++)
		reactor_post(i, &lock->chans[i].message, set_range);
}

/* This one runs on the requester's reactor. */
static void report_result(struct message *message)
{
	struct range_lock_request *request =
		container_of(message, struct range_lock_request, message);

	request->done(request, !request->refused);
}

static void take_reply(struct message *message)
{
	struct range_lock_chan *chan = container_of(message, struct range_lock_chan, message);
	struct range_lock *lock = chan->lock;
	struct range_lock_request *request = lock->holder;

	if (chan->refuses)
		request->refused = true;
	if (--lock->replies_due)
		return;
	if (request) {
		if (request->refused)
			lock->holder = NULL;
		reactor_post(request->reactor, &request->message, report_result);
	}
	serve_next(lock);
}

static void enqueue(struct message *message)
{
	struct range_lock_request *request =
		container_of(message, struct range_lock_request, message);
	struct range_lock *lock = request->lock;

	if (!lock->active)
		refcount_get(&lock->refs);
	lock->active = true;
	STAILQ_INSERT_TAIL(&lock->waiters, request, link);
	serve_next(lock);
}

static void take_release(struct message *message)
{
	struct range_lock *lock = container_of(message, struct range_lock, release);

	lock->holder = NULL;
	serve_next(lock);
}

/* ---- On every reactor ---- */

static void reply(struct range_lock_chan *chan)
{
	chan->conflicts = 0;
	timer_stop(&chan->recheck);
	reactor_post(chan->lock->home, &chan->message, take_reply);
}

void range_lock_request_ended(struct range_tracker *tracker, struct tracked_request *request)
{
	struct range_lock_chan *chan = tracker->chan;

	if (chan->conflicts && range_is_locked(tracker, request->range) && --chan->conflicts == 0)
		reply(chan);
}

/* Repeats, because a write may start to wait for room at any time. */
static void count_conflicts(struct timer *timer)
{
	struct range_lock_chan *chan = container_of(timer, struct range_lock_chan, recheck);
	struct tracked_request *request;
	struct range_tracker *tracker;

	chan->conflicts = 0;
	chan->refuses = false;
	LIST_FOREACH(tracker, &chan->trackers, link) {
		TAILQ_FOREACH(request, &tracker->running, link) {
			if (!range_is_locked(tracker, request->range))
				continue;
			chan->conflicts++;
			chan->refuses |= !!(request->io->flags & BDEV_WAITED_FOR_ROOM);
		}
	}
	if (chan->conflicts && !chan->refuses)
		timer_start(timer, reactor_now_ns() + RECHECK_NS);
	else
		reply(chan);
}

static void set_range(struct message *message)
{
	struct range_lock_chan *chan = container_of(message, struct range_lock_chan, message);
	struct range_tracker *tracker;

	chan->locked = chan->lock->range;
	LIST_FOREACH(tracker, &chan->trackers, link) {
		tracker->locked = NO_BLOCKS;
		tracker->unlocked(tracker);
		tracker->locked = chan->locked;
	}
	count_conflicts(&chan->recheck);
}

void range_lock_acquire(struct range_lock *lock, struct range_lock_request *request)
{
	request->lock = lock;
	request->reactor = reactor_self();
	request->refused = false;
	reactor_post(lock->home, &request->message, enqueue);
}

void range_lock_release(struct range_lock *lock)
{
	reactor_post(lock->home, &lock->release, take_release);
}

void range_tracker_open(struct range_tracker *tracker, struct range_lock *lock,
			void (*unlocked)(struct range_tracker *tracker))
{
	struct range_lock_chan *chan = &lock->chans[reactor_self()];

	*tracker = (struct range_tracker){ .locked = chan->locked,
					   .chan = chan,
					   .unlocked = unlocked };
	TAILQ_INIT(&tracker->running);
	LIST_INSERT_HEAD(&chan->trackers, tracker, link);
}

void range_tracker_close(struct range_tracker *tracker)
{
	LIST_REMOVE(tracker, link);
}

/* ---- Control ---- */

struct range_lock *range_lock_create(void)
{
	static unsigned created;
	struct range_lock *lock = xalloc(sizeof(*lock) + reactor_count() * sizeof(lock->chans[0]));

	lock->home = created++ % reactor_count();
	STAILQ_INIT(&lock->waiters);
	for (unsigned i = 0; i < reactor_count(); i++)
		lock->chans[i] =
			(struct range_lock_chan){ .lock = lock, .recheck.expire = count_conflicts };
	return lock;
}

void range_lock_free(struct range_lock *lock)
{
	refcount_drain(&lock->refs); /* the last release may still be on its way */
	free(lock);
}
