/* The block device of one NVMe namespace. All is Control. */
#pragma once

#include "vscsi/bdev.h"
#include "vscsi/bdev/nvme.h"
#include "vscsi/nvme.h"

/* Waits. The device is `ns->user` until it is deleted. */
int bdev_nvme_add_disk(struct bdev_nvme_drive *drive, struct nvme_namespace *ns,
		       struct error *error);

/* Brings the device's state in line with its drive's. */
void bdev_nvme_show_state(struct bdev *bdev);

/* Waits. After a reset: stores a loss of the cache, and the drive's count of power cycles. */
void bdev_nvme_record_reset(struct bdev *bdev);
