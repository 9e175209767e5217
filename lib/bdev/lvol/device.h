/* A volume's block device. */
#pragma once

#include "bdev/child.h"
#include "store.h"

/* What one reactor needs for a request, in one cache line. */
struct device_queue {
	alignas(CACHE_LINE) _Atomic uint32_t *own; /* the layer's cache; NULL for a snapshot */
	const struct layer *below;		   /* the snapshot that has the rest, if any */
	struct layer *layer;
	struct lvol_store *store;
	struct shard *shard;
	struct device *device;
	uint32_t cluster_mask;			 /* its blocks, less 1 */
	uint8_t block_shift;			 /* of bytes */
	uint8_t cluster_shift, subcluster_shift; /* of blocks */
	uint8_t forwarded_ops;			 /* a bit for READ and for WRITE */
	bool writable;
};

struct device {
	struct bdev bdev;
	struct lvol *volume;
	struct bdev_children *children;
	bool leaving; /* its deletion has begun */
	struct device_queue queues[];
};

static inline struct device *device_of(const struct bdev *bdev)
{
	return container_of(bdev, struct device, bdev);
}

/* ---- device.c. Control. ---- */

void device_publish(struct lvol *volume);   /* if it can have a device, and has none */
void device_unpublish(struct lvol *volume); /* waits */

/* On each reactor, while a control thread waits for that. Follows the volume and its store. */
void device_refresh(struct device *device);

/* ---- io.c ---- */

enum bdev_result device_submit(void *opaque, struct bdev_io *io);
void device_end_cancelled(void *opaque);
struct bdev_children *device_create_children(struct error *error);

/* ---- extent.c ---- */

/* Answers a QUERY_EXTENT, or returns false if the external device must, for `extent.nblocks`. */
bool extent_query(const struct layer *layer, struct bdev_io *io);
