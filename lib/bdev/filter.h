/* A device that has all the blocks of one base, and only changes how requests get there. */
#pragma once

#include "driver.h"

/* The first member of each of the driver's queues. */
struct filter_queue {
	struct bdev_chan *base;
};

/* The first member of a driver's own device, which comes from xalloc(). */
struct filter {
	struct bdev bdev;
	struct bdev *base;
	struct bdev_holder holder;
	void *queues[MAX_REACTORS]; /* the driver's open_queue() sets these */

	/* Optional, for a device that does not have exactly its base's blocks and promises. */
	uint64_t (*size)(struct filter *filter);
	void (*adjust)(struct filter *filter); /* what it has inherited */
};

static inline struct filter *filter_of(struct bdev *bdev)
{
	return container_of(bdev, struct filter, bdev);
}

/* Set the driver, `base` and `holder.kind` first. On failure it calls destroy(). */
struct bdev *filter_register(struct filter *filter, const char *name, const uuid_t uuid,
			     struct error *error);

/* For struct bdev_driver. */
struct bdev *filter_base(struct bdev *bdev, unsigned index);
int filter_check_comparable(struct bdev *bdev, struct bdev *since, struct error *error);
void filter_destroy(struct bdev *bdev);

/* An offloaded copy would slip past the filter. */
static inline enum bdev_result filter_pass(struct bdev_chan *base, struct bdev_io *io)
{
	return io->op == BDEV_COPY ? bdev_done(io, BDEV_UNSUPPORTED)
				   : bdev_forward(base, io, io->device_lba);
}

/* For a request that submit() has kept. */
static inline void filter_resume(struct bdev_chan *base, struct bdev_io *io)
{
	if (filter_pass(base, io) == BDEV_DONE)
		bdev_complete(io, io->status);
}
