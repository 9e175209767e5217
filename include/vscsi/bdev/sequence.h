/*
 * A sequence is work that takes several steps, all on one reactor. Each step does a bounded amount,
 * and ends by naming the next or by freeing the sequence. The reactor serves others between any
 * two.
 */
#pragma once

#include "vscsi/bdev/blocking.h"
#include "vscsi/bdev/range_lock.h"

/* The room for a structure that begins with a struct bdev_sequence. */
#define BDEV_SEQUENCE_BYTES	   (8 * KiB)
#define BDEV_SEQUENCE_BUFFER_BYTES (256 * KiB)

struct bdev_sequence;
typedef void bdev_sequence_step(struct bdev_sequence *seq);

struct bdev_sequence {
	struct bdev_io io;
	uint8_t *buffer; /* page-aligned; it holds whatever the last sequence left there */
	struct iovec segment;
	bool holds_lock;

	/* private */
	bdev_sequence_step *next, *work;
	struct timer timer;
	struct blocking_call call;
	struct range_lock_request lock_request;
	SLIST_ENTRY(bdev_sequence) link;
};

/* Control. Entitles the caller to `count` at a time on each reactor. It does the counting. */
int bdev_sequences_reserve(unsigned count, struct error *error);
void bdev_sequences_unreserve(unsigned count);

/* On a reactor. Never fails within a reservation. Only this structure itself is cleared. */
struct bdev_sequence *bdev_sequence_alloc(void);
void bdev_sequence_free(struct bdev_sequence *seq); /* when it holds no lock */

/* Sets `io` up to READ into the buffer, or WRITE from it. */
void bdev_sequence_prepare(struct bdev_sequence *seq, struct bdev_chan *chan, enum bdev_op op,
			   struct block_range range);

void bdev_sequence_unlock(struct bdev_sequence *seq); /* if it holds a lock */

/* ---- Ways to end a step. `next` never runs inside these calls. ---- */

void bdev_sequence_sleep(struct bdev_sequence *seq, uint64_t delay_ns, bdev_sequence_step *next);

/* Submits `io`. Under a lock it is BDEV_INDIVISIBLE, so that others never wait for room with it. */
void bdev_sequence_submit(struct bdev_sequence *seq, struct bdev_chan *chan,
			  bdev_sequence_step *next);

/* As range_lock_acquire(). `holds_lock` tells `next` whether it was granted. */
void bdev_sequence_lock(struct bdev_sequence *seq, struct range_lock *lock,
			struct block_range range, bdev_sequence_step *next);

/* Runs `work`, which may block, on a worker thread. */
void bdev_sequence_call(struct bdev_sequence *seq, struct workqueue *workqueue,
			bdev_sequence_step *work, bdev_sequence_step *next);
