/* An NVMe namespace as a block device. */
#pragma once

#include "vscsi/bdev.h"
#include "vscsi/nvme.h"

/* Control. The device is the namespace's `user` until it is destroyed. */
int bdev_nvme_add_disk(struct bdev_nvme_drive *drive, struct nvme_namespace *ns,
		       struct error *error);
