/* The virtio-blk device, shared by its controller and its requests. */
#pragma once

#include <linux/virtio_blk.h>

#include "vhost/user/ctrlr.h"
#include "vscsi/sharing.h"

#define BLK_SECTOR_BYTES      512
#define BLK_MAX_RANGE_SECTORS (GiB / BLK_SECTOR_BYTES) /* of a discard, or of zeroes */

struct blk_ctrlr {
	struct vhost_ctrlr ctrlr;
	struct bdev *_Atomic serving; /* NULL from when the device is being taken away */
	struct bdev *held;	      /* until no request is left on it */
	struct bdev_holder holder;
	struct bdev_user *user; /* of `held` */
	bool attaching;
	bool asked_read_only;
	/* What a VM is told. It outlasts the disk, and the next disk must live up to it. */
	bool read_only;
	bool can_discard;
	struct bdev shown; /* a copy of the disk as it was attached, for its topology */
	uint32_t block_size;
	uint64_t nblocks;
	bool config_changed; /* since the front end last read it */
	bool change_announced;
	bool serial_chosen;
	char serial[VIRTIO_BLK_ID_BYTES + 1];
};

static inline struct blk_ctrlr *blk_ctrlr_of(struct vhost_ctrlr *ctrlr)
{
	return container_of(ctrlr, struct blk_ctrlr, ctrlr);
}

/* Firecracker never offers its guest the feature. */
static inline bool virtio_blk_hides_block_size(const struct blk_ctrlr *blk, uint64_t features)
{
	return blk->block_size != BLK_SECTOR_BYTES && !(features & BIT(VIRTIO_BLK_F_BLK_SIZE));
}

extern const struct vq_handler virtio_blk_handler;
