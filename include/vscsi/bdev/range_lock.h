/*
 * A range lock keeps requests on all reactors off some blocks. It has one holder at a time.
 *
 * Whoever submits requests that must respect it has a tracker on each reactor. Before submitting,
 * it asks range_is_locked(), and holds the request back if so. It tracks each request that does
 * not complete at once. Neither touches memory that another reactor writes.
 */
#pragma once

#include "vscsi/bdev.h"
#include "vscsi/reactor.h"

struct block_range {
	uint64_t lba;
	uint64_t nblocks;
};

#define NO_BLOCKS ((struct block_range){ 0, 0 })

/* Also correct for a range that runs past 2^64, as an unchecked one may. */
static inline bool ranges_overlap(struct block_range a, struct block_range b)
{
	return a.nblocks && b.nblocks && (a.lba - b.lba < b.nblocks || b.lba - a.lba < a.nblocks);
}

struct range_lock *range_lock_create(void); /* Control */

/* Control, waits. Only when nobody holds or wants it, and its trackers are closed. */
void range_lock_free(struct range_lock *lock);

/* ---- Ordinary requests. On the tracker's reactor. ---- */

struct tracked_request {
	TAILQ_ENTRY(tracked_request) link;
	struct bdev_io *io; /* what it has submitted, or will */
	struct block_range range;
};

TAILQ_HEAD(tracked_requests, tracked_request);

struct range_tracker {
	struct tracked_requests running; /* its owner may read this */
	/* private */
	struct block_range locked;
	struct range_lock_chan *chan;
	void (*unlocked)(struct range_tracker *tracker);
	LIST_ENTRY(range_tracker) link;
};

/* `unlocked` starts the requests that were held back. They go before the lock's next holder. */
void range_tracker_open(struct range_tracker *tracker, struct range_lock *lock,
			void (*unlocked)(struct range_tracker *tracker));
void range_tracker_close(struct range_tracker *tracker); /* when it tracks nothing */

static inline bool range_is_locked(const struct range_tracker *tracker, struct block_range range)
{
	return unlikely(tracker->locked.nblocks) && ranges_overlap(tracker->locked, range);
}

/* The request's range must not be locked, and must not change until range_untrack(). */
static inline void range_track(struct range_tracker *tracker, struct tracked_request *request)
{
	TAILQ_INSERT_TAIL(&tracker->running, request, link);
}

/* private */
void range_lock_request_ended(struct range_tracker *tracker, struct tracked_request *request) COLD;

static inline void range_untrack(struct range_tracker *tracker, struct tracked_request *request)
{
	TAILQ_REMOVE(&tracker->running, request, link);
	if (unlikely(tracker->locked.nblocks))
		range_lock_request_ended(tracker, request);
}

/* ---- Taking the lock. On any reactor. ---- */

struct range_lock_request {
	struct block_range range; /* not empty */
	void (*done)(struct range_lock_request *request, bool granted);
	/* private */
	struct range_lock *lock;
	unsigned reactor;
	bool refused;
	struct message message;
	STAILQ_ENTRY(range_lock_request) link;
};

/*
 * Requests are served in order. `done` runs later, on this reactor, once the tracked requests that
 * overlap the range have ended, so the caller must not have one itself.
 *
 * The lock is refused if one of them is waiting for room, because the UNMAP that would make room
 * might otherwise wait for the lock. Try again later.
 */
void range_lock_acquire(struct range_lock *lock, struct range_lock_request *request);
void range_lock_release(struct range_lock *lock);
