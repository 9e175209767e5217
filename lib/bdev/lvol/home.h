/*
 * What a store's home reactor does for all others: it locks subclusters, allocates, commits records
 * in batches, and frees space. Requests that need none of that never come here.
 */
#pragma once

#include "map.h"
#include "pool.h"
#include "request.h"
#include "vscsi/io_buffer.h"

#define LOCK_BUCKETS   256
#define COMMIT_BLOCKS  64
#define CLEAR_REQUESTS 8

enum change_kind {
	CHANGE_WRITE,	    /* needs a cluster, and no lock if all its subclusters have data */
	CHANGE_COPY,	    /* of inherited data into the layer; needs a cluster */
	CHANGE_COPY_ZEROES, /* the same, of subclusters that are zeroes; needs a record */
	CHANGE_ZERO,	    /* needs a record */
	CHANGE_UNMAP,	    /* the same, but only one that no write could need */
	CHANGE_MERGE,	    /* needs a record, and may take those that are kept for this */
	CHANGE_DROP,	    /* frees a deleted layer's record, in memory even if the commit fails */
};

STAILQ_HEAD(change_queue, change);

/* A change to one record. */
struct change {
	enum change_kind kind;
	struct layer *layer;
	uint32_t index;
	uint64_t subclusters; /* to lock */

	/* Results. */
	enum bdev_status status;
	bool locked;
	bool interrupted; /* its commit was cancelled for another's sake */
	uint32_t slot;

	/* To be set while it is locked. */
	uint64_t written, zeroed;
	uint32_t shared_cluster; /* that a MERGE takes from the parent, and its DROP leaves */
	bool wrote_data;	 /* so a flush must come first */
	bool stays_locked;	 /* until it is committed once more */

	/* private */
	atomic_bool cancelled;
	uint64_t forgotten; /* zeroed, with nothing under them to hide */
	unsigned reactor;
	uint8_t position, partner_position; /* in the commit; the same if it needs no partner */
	void (*next)(struct change *change);
	struct message message;
	LIST_ENTRY(change) lock_link;
	STAILQ_ENTRY(change) link;
	struct change_queue waiters;
};

static inline struct change *change_dequeue(struct change_queue *queue)
{
	struct change *change = STAILQ_FIRST(queue);

	if (change)
		STAILQ_REMOVE_HEAD(queue, link);
	return change;
}

struct commit {
	struct change_queue ready, batch;
	struct poller starter;
	unsigned freezes;
	atomic_bool running;

	/* Of the batch. */
	unsigned block_count, next_copy, unfinished;
	bool uses_fua;
	bool writing; /* its blocks, so no change can leave it any more */
	bool cancelled;
	uint32_t blocks[COMMIT_BLOCKS];
	struct io_buffer buffer;
	struct request flush, writes[COMMIT_BLOCKS][COPIES];
};

/* Retired numbers wait until the requests that were under way on each reactor have ended. */
struct grace {
	atomic_bool running;
	bool skips_clearing;
	unsigned reactor, unfinished;
	uint32_t slots, clusters; /* how many of the oldest it covers */
	uint32_t clearing;	  /* of those clusters */
	struct message message;
	struct timer timer;
	struct request requests[CLEAR_REQUESTS];
};

struct home {
	unsigned reactor;
	struct pool clusters, slots;
	counter_t reserved; /* clusters that thick volumes have yet to take, and as many slots */
	struct change_queue held; /* until space is free, or the store is settled */
	LIST_HEAD(, change) locks[LOCK_BUCKETS];
	struct commit commit;
	struct grace grace;
	atomic_bool sweep_posted;
	struct message sweep; /* for cancelled changes */
};

/* ---- change.c ---- */

/* On any reactor. `next` runs there later, with the results. A commit also unlocks. */
void change_lock(struct change *change, void (*next)(struct change *change));
void change_commit(struct change *change, void (*next)(struct change *change));

/* On its reactor. If it waits at home, it ends soon with BDEV_CANCELLED. Call it until it does. */
void change_cancel(struct change *change);

/* At home. */
void changes_end_cancelled(struct change_queue *queue);
struct holding change_apply(const struct change *change, struct holding holding);
void change_end(struct change *change, enum bdev_status status); /* of its commit */
void changes_retry_held(struct lvol_store *store);
void changes_fail_held(struct lvol_store *store, enum bdev_status status); /* or retries them */

/* ---- commit.c ---- */

void commit_init(struct commit *commit);
void commit_add(struct change *change);		  /* at home */
void commit_end_cancelled(struct commit *commit); /* at home */

/* Control, waits until no commit runs. None starts until the thaw. */
void commits_freeze(struct lvol_store *store);
void commits_thaw(struct lvol_store *store);

/* Control, while frozen. The store is settled, or else all that waits for that fails. */
void commits_note_settling(struct lvol_store *store, enum bdev_status status);

/* ---- space.c ---- */

enum allocation {
	ALLOCATED,
	ALLOCATE_LATER, /* the space is retired */
	ALLOCATION_REFUSED,
};

/* At home. */
enum allocation space_allocate(struct change *change); /* what it needs; sets `slot` */
void space_release(const struct change *change);       /* what its record no longer needs */
void space_recycle(struct lvol_store *store);	       /* starts on what is retired */

/* At home, or while loading. Adds the clusters and slots that `super` has beyond those of `old`. */
void space_add(struct home *home, const struct superblock *super, const struct superblock *old);

/* Control. False if that is more than is free, unless `forced`. */
bool space_reserve(struct layer *layer, uint32_t clusters, bool forced);
uint64_t space_free_clusters(const struct lvol_store *store); /* from any thread */
void space_stop(struct lvol_store *store);		      /* Control, waits */
