/*
 * Child requests, for a device that must see a request end, or that turns one request into several.
 * The core keeps the parent waiting until a child is free, and completes it after its last child,
 * with the first failure if there was one.
 *
 * No request can wait for ever. Each device has its own children and buffers, and a child gets all
 * that it needs before it starts, so it waits only for the devices below.
 */
#pragma once

#include "driver.h"

#define BDEV_MAX_BOUNCE_BYTES (128 * KiB)

/* The start of a parent's scratch space. The driver may use the rest. */
struct bdev_parent {
	/* The work that no child has yet, in the driver's own unit: blocks, members, ... */
	uint32_t next, end;
	uint32_t unfinished; /* private */
};

/* The start of the driver's own structure for a child. */
struct bdev_child {
	struct bdev_io io;
	struct iovec bounce; /* see bdev_child_bounce(); empty without one */
	/* private */
	struct bdev_children *owner;
};

/* These run on the parent's reactor. `queue` is the one that the driver's submit() got. */
struct bdev_child_ops {
	size_t child_bytes; /* of the driver's structure */

	/*
	 * `child->io` is a copy of the parent, with `lba` set to its `device_lba`. Change what
	 * differs, advance the parent's `next`, and return what bdev_submit() does. If there is no
	 * bounce buffer, change nothing and return BDEV_BUSY.
	 */
	enum bdev_result (*start)(void *queue, struct bdev_child *child);

	/*
	 * Optional. Sees the child's result, and may change it. Returns BDEV_DONE, or BDEV_QUEUED
	 * if it has submitted the child again, as for a retry or a second step.
	 */
	enum bdev_result (*end)(void *queue, struct bdev_child *child);

	bool bounces; /* start() calls bdev_child_bounce() */
	/* Optional, if it bounces often: so many buffers of 32 KiB, to spare the few large ones. */
	unsigned medium_buffers;
	/* Parents start one child each in turn, so that a huge one does not hold up small ones. */
	bool interleaves;
};

/* Control. `count` children for each reactor, at most 256. `dma` is for their bounce buffers. */
struct bdev_children *bdev_children_create(const struct bdev_child_ops *ops, unsigned count,
					   bool dma, struct error *error);
void bdev_children_free(struct bdev_children *children); /* may be NULL */

/* For submit(), which returns the result. Starts children until `next` gets from 0 to `end`. */
enum bdev_result bdev_start_children(struct bdev_children *children, struct bdev_io *parent,
				     uint32_t end);

/*
 * For start(). Makes the child's data a buffer of up to BDEV_MAX_BOUNCE_BYTES, which it keeps until
 * it has ended. The buffer holds old data. False if none is free.
 */
bool bdev_child_bounce(struct bdev_child *child, uint32_t bytes);

static inline struct bdev_parent *bdev_child_parent(const struct bdev_child *child)
{
	return bdev_io_scratch(child->io.parent, struct bdev_parent);
}
