/*
 * Jobs: work that takes seconds to days, such as a move, a rebuild or a wipe. The operator lists,
 * cancels and slows them. Each is plain blocking code on a worker thread of its own, and all here
 * is Control. For a request that takes a few steps on a reactor, see sequence.h.
 *
 * Jobs end with the daemon. Whoever must go on after a restart stores that, and starts a new one.
 */
#pragma once

#include "vscsi/bdev/range_lock.h"

#define JOB_HISTORY 64 /* so many that have ended stay in the list */

enum job_state {
	JOB_RUNNING,
	JOB_DONE,
	JOB_FAILED,
	JOB_CANCELLED,
};

const char *job_state_name(enum job_state state); /* "running", ... */

/* What anybody may know of a job. */
struct job_info {
	uint64_t id; /* from 1 */
	const char *kind;
	char device[NAME_BYTES];
	char destination[NAME_BYTES]; /* may be empty */
	enum job_state state;
	uint64_t done_bytes, total_bytes;
	uint64_t bytes_per_s; /* 0 for the default pace, which yields to guests */
	uint64_t started_ns, ended_ns;
	struct error error; /* if it has failed */
};

/* ---- From outside. Keep a job's ID, since the list forgets old ones. ---- */

struct job;

struct job_spec {
	const char *kind;	 /* "move", "rebuild", ...; must last */
	const char *device;	 /* the name of the one that the operator would look for */
	const char *destination; /* may be NULL */
	uint64_t total_bytes;
	uint64_t bytes_per_s;
	/*
	 * Control, waits. Does the work and cleans up; it runs even if the job is cancelled at
	 * once. Returns 0, -ECANCELED, or another error with a sentence in `error`.
	 */
	int (*run)(struct job *job, void *arg, struct error *error);
	void *arg;
};

uint64_t job_start(const struct job_spec *spec); /* its ID; it begins once the lock is free */

/* These last until the control lock is given up. */
const struct job_info *job_find(uint64_t id, struct error *error);
const struct job_info *job_next(const struct job_info *previous); /* by age; NULL starts and ends */

/* Both fail if it is not running. A job that is nearly over may end as done all the same. */
int job_cancel(uint64_t id, struct error *error);
int job_set_rate(uint64_t id, uint64_t bytes_per_s, struct error *error);

/* These wait until run() has returned. Any ID will do, 0 too. */
void job_wait(uint64_t id);
void job_stop(uint64_t id); /* cancels it first, as a holder's evict() should */
void jobs_stop_all(void);

/* ---- Inside run() ---- */

bool job_is_cancelled(const struct job *job);
void job_set_progress(struct job *job, uint64_t done_bytes, uint64_t total_bytes);
void job_advance(struct job *job, uint64_t bytes); /* adds to what is done */

/*
 * Waits. Call it after each step of a few milliseconds, while holding nothing that a guest needs.
 * It rests for as long as the job's rate or pace demands. `bytes` is what the step read or wrote,
 * counting a copied byte once. Returns 0, or -ECANCELED.
 */
int job_pace(struct job *job, uint64_t bytes);

/*
 * Says that guests have had to copy so many bytes because the job is not over. It may copy as many
 * beyond its share of a reactor, since to linger would cost them more.
 */
void job_excuse(struct job *job, uint64_t bytes);

/* For one that guests outrun, so that it may never end. Halves its rests, down to an eighth. */
void job_hurry(struct job *job);

#define JOB_MAX_STEP_BYTES (4 * MiB)

/* How much the next step should read or write: a power of two from 64 KiB to the above. */
uint32_t job_step_bytes(const struct job *job);

struct job_request {
	struct bdev *bdev;
	struct bdev_io io; /* without `done`; for its data, see io_buffer.h */
	/* For a read: it skips the rate limits, and so many pauses that the job has made itself. */
	bool ignores_limits;
	unsigned own_pauses;
	/* private */
	struct job_batch *batch;
	char name[NAME_BYTES];
};

/*
 * Waits. Submits all the requests at once, and returns 0 once all have succeeded. Otherwise it
 * returns -ECANCELED, or -EIO with a sentence, and each has its `status`. None waits for room,
 * nor at a pause or rate limit once the job is cancelled.
 *
 * The caller holds the devices. They are submitted before the lock is given up, so they follow a
 * bdev_replace(); but read the holder's pointer afresh for each call.
 */
int job_submit(struct job *job, struct job_request *requests, unsigned count, struct error *error);

/* For a job that submits requests itself: counts them for its pace, and chooses their reactor. */
unsigned job_prepare_requests(struct job *job, struct job_request *requests, unsigned count);

/* Waits. As job_submit(), for one request without data. A FLUSH takes NO_BLOCKS. */
int job_submit_op(struct job *job, struct bdev *bdev, enum bdev_op op, uint8_t flags,
		  struct block_range range, struct error *error);

/* Waits until it has the lock, and returns 0, or -ECANCELED. End with range_lock_release(). */
int job_lock_range(struct job *job, struct range_lock *lock, struct block_range range);
