/* Copying and zeroing for a job, in paced steps. Every call is Control, waits, inside its run(). */
#pragma once

#include "vscsi/bdev/job.h"

struct copy {
	/*
	 * The owner holds both, and they have the same block size. It may change any of these
	 * fields whenever it has the control lock, as in a holder's `replaced` hook.
	 */
	struct bdev *from, *to;
	uint64_t from_lba, to_lba; /* where block 0 of a range is on each */

	/* Optional. Each step holds its range of this, so that nobody writes there meanwhile. */
	struct range_lock *lock;

	bool ignores_limits; /* those of `from`, which are its guests' to use */
	bool from_is_paused; /* by the owner, who has set the above; the copy then hurries */

	/* Optional; Control. Runs before each step reads. The step may end short of the range. */
	void (*copying)(struct copy *copy, struct block_range range);

	/* Optional; Control. Runs after each step that succeeds, before its range is unlocked. */
	void (*copied)(struct copy *copy, struct block_range range);

	/* Optional: takes the place of job_submit(). All the requests are for one of the two. */
	int (*submit)(struct copy *copy, struct job_request *requests, unsigned count,
		      struct error *error);

	/* After a failure: which of the two it was, or NULL. Compare it, but do not follow it. */
	const struct bdev *failed;

	/* private */
	struct job *job;
	struct copy_state *state;
};

/* Set the fields above first. */
int copy_open(struct copy *copy, struct job *job, struct error *error);
void copy_close(struct copy *copy); /* also if opening failed */

/*
 * Makes the range read the same on both, with its protection tuples, and adds it to the job's
 * progress. Holes and zeroes take no space on `to`, if it can unmap. It does not flush.
 */
int copy_range(struct copy *copy, struct block_range range, struct error *error);

/* Makes the range of `to` read as zeroes, in the same way. `from` may be NULL. */
int copy_zeroes(struct copy *copy, struct block_range range, struct error *error);
