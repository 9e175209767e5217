/*
 * A wipe zeroes in the device's own way, which frees thin space and spares flash. Some drives take
 * that for a hint, so it reads back whatever is not a known hole, and overwrites what is left.
 */
#include "vscsi/bdev/wipe.h"

#include <stdlib.h>
#include <string.h>

#include "core.h"
#include "vscsi/bdev/copy.h"
#include "vscsi/bdev/move.h"
#include "vscsi/io_buffer.h"
#include "vscsi/sharing.h"

#define PIECE_BYTES GiB

struct wipe {
	struct bdev *bdev;
	struct bdev_holder holder;
	struct bdev_user *user;
	uint64_t id;
	struct job *job;
	struct copy copy;
	struct io_buffer buffer;
};

static int transfer(struct wipe *wipe, enum bdev_op op, struct block_range range,
		    struct error *error)
{
	struct iovec segment;
	struct job_request request = {
		.bdev = wipe->bdev,
		.io = { .op = op,
			.lba = range.lba,
			.nblocks = range.nblocks,
			.data = io_buffer_vec(&wipe->buffer, &segment, 0,
					      range.nblocks * wipe->bdev->block_size) },
	};

	return job_submit(wipe->job, &request, 1, error);
}

static int overwrite_unless_zero(struct wipe *wipe, struct block_range range, struct error *error)
{
	size_t bytes = range.nblocks * wipe->bdev->block_size;
	int rc = transfer(wipe, BDEV_READ, range, error);

	/* A block that cannot be read now might be later. */
	if (rc == -EIO || (rc == 0 && !is_zero(wipe->buffer.data, bytes))) {
		memset(wipe->buffer.data, 0, bytes);
		rc = transfer(wipe, BDEV_WRITE, range, error);
	}
	return rc ?: job_pace(wipe->job, bytes);
}

static int verify(struct wipe *wipe, struct block_range rest, struct error *error)
{
	int rc = 0;

	while (rc == 0 && rest.nblocks) {
		struct job_request query = {
			.bdev = wipe->bdev,
			.io = { .op = BDEV_QUERY_EXTENT, .lba = rest.lba, .nblocks = rest.nblocks },
		};
		uint64_t nblocks;

		rc = job_submit(wipe->job, &query, 1, error);
		nblocks = query.io.extent.nblocks;
		if (rc == 0 && !query.io.extent.zeroes) {
			nblocks = MIN(nblocks, job_step_bytes(wipe->job) / wipe->bdev->block_size);
			rc = overwrite_unless_zero(wipe, (struct block_range){ rest.lba, nblocks },
						   error);
		}
		rest = (struct block_range){ rest.lba + nblocks, rest.nblocks - nblocks };
	}
	return rc;
}

static int flush(struct wipe *wipe, struct error *error)
{
	return job_submit_op(wipe->job, wipe->bdev, BDEV_FLUSH, 0, NO_BLOCKS, error);
}

/* The device may grow meanwhile. */
static int wipe_all(struct wipe *wipe, struct error *error)
{
	const struct bdev *bdev = wipe->bdev;
	struct block_range piece = NO_BLOCKS;
	int rc = 0;

	for (; rc == 0 && piece.lba < bdev->nblocks; piece.lba += piece.nblocks) {
		piece.nblocks = MIN(bdev->nblocks - piece.lba, PIECE_BYTES / bdev->block_size);
		job_set_progress(wipe->job, piece.lba * bdev->block_size,
				 bdev->nblocks * bdev->block_size);
		rc = copy_zeroes(&wipe->copy, piece, error) ?: verify(wipe, piece, error);
		if (rc == 0 && piece.lba + piece.nblocks == bdev->nblocks)
			rc = flush(wipe, error);
	}
	return rc;
}

static int run(struct job *job, void *arg, struct error *error)
{
	struct wipe *wipe = arg;
	int rc;

	wipe->job = job;
	wipe->copy.to = wipe->bdev;
	WITHOUT_CONTROL_LOCK(rc = io_buffer_open(&wipe->buffer, JOB_MAX_STEP_BYTES,
						 wipe->bdev->wants_dma, error));
	rc = rc ?: copy_open(&wipe->copy, job, error) ?: wipe_all(wipe, error);
	rc = rc ?: bdev_accept_stale(wipe->bdev, error);
	copy_close(&wipe->copy);
	io_buffer_close(&wipe->buffer);
	bdev_release_unfenced(wipe->user);
	free(wipe);
	return rc;
}

static void evict(struct bdev_holder *holder)
{
	job_stop(container_of(holder, struct wipe, holder)->id);
}

int bdev_wipe_start(struct bdev *bdev, uint64_t bytes_per_s, uint64_t *id, struct error *error)
{
	struct wipe *wipe;

	if (bdev_is_moving(bdev))
		return fail(error, EBUSY, "'%s' is part of a move. Cancel that first.", bdev->name);
	if (bdev->read_only)
		return fail(error, EROFS, "'%s' is read-only, so it cannot be wiped.",
			    bdev_shown_name(bdev));
	wipe = xalloc(sizeof(*wipe));
	wipe->bdev = bdev;
	wipe->holder = (struct bdev_holder){ "the wipe of", bdev->name, .evict = evict };
	wipe->user = bdev_hold_alone(bdev, &wipe->holder, error);
	if (!wipe->user) {
		free(wipe);
		return -EBUSY;
	}
	*id = wipe->id =
		job_start(&(struct job_spec){ .kind = "wipe",
					      .device = bdev->name,
					      .total_bytes = bdev->nblocks * bdev->block_size,
					      .bytes_per_s = bytes_per_s,
					      .run = run,
					      .arg = wipe });
	return 0;
}
