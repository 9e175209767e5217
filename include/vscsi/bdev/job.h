/*
 * A job is work that takes several steps, all on one reactor. Each step does a bounded amount, and
 * ends by naming the next or by freeing the job. The reactor serves others between any two.
 */
#pragma once

#include "vscsi/bdev/blocking.h"
#include "vscsi/bdev/range_lock.h"

#define BDEV_JOB_BYTES	      (8 * KiB) /* for a structure that begins with a struct bdev_job */
#define BDEV_JOB_BUFFER_BYTES (256 * KiB)

struct bdev_job;
typedef void bdev_job_step(struct bdev_job *job);

struct bdev_job {
	struct bdev_io io;
	uint8_t *buffer; /* page-aligned; it holds whatever the last job left there */
	struct iovec segment;
	bool holds_lock;

	/* private */
	bdev_job_step *next, *work;
	struct timer timer;
	struct blocking_call call;
	struct range_lock_request lock_request;
	SLIST_ENTRY(bdev_job) link;
};

/* Control. Entitles the caller to `count` jobs at a time on each reactor. It does the counting. */
int bdev_jobs_reserve(unsigned count, struct error *error);
void bdev_jobs_unreserve(unsigned count);

/* On a reactor. Never fails within a reservation. Only the struct bdev_job itself is cleared. */
struct bdev_job *bdev_job_alloc(void);
void bdev_job_free(struct bdev_job *job); /* when it holds no lock */

/* Sets `io` up to READ into the buffer, or WRITE from it. */
void bdev_job_prepare(struct bdev_job *job, struct bdev_chan *chan, enum bdev_op op,
		      struct block_range range);

void bdev_job_unlock(struct bdev_job *job); /* if it holds a lock */

/* ---- Ways to end a step. `next` never runs inside these calls. ---- */

void bdev_job_sleep(struct bdev_job *job, uint64_t delay_ns, bdev_job_step *next);

/* Submits `io`. Under a lock it is BDEV_INDIVISIBLE, so that others never wait for room with it. */
void bdev_job_submit(struct bdev_job *job, struct bdev_chan *chan, bdev_job_step *next);

/* As range_lock_acquire(). `holds_lock` tells `next` whether it was granted. */
void bdev_job_lock(struct bdev_job *job, struct range_lock *lock, struct block_range range,
		   bdev_job_step *next);

/* Runs `work`, which may block, on a worker thread. */
void bdev_job_call(struct bdev_job *job, struct workqueue *workqueue, bdev_job_step *work,
		   bdev_job_step *next);
