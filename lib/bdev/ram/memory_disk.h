/* What the malloc and null drivers share. */
#pragma once

#include "bdev/driver.h"
#include "vscsi/bdev/memory.h"

/* Fills in a disk that has no storage of its own to take its shape or identity from. */
static inline int memory_disk_describe(struct bdev *bdev, const struct bdev_driver *driver,
				       const struct bdev_memory_config *config, struct error *error)
{
	bdev->driver = driver;
	bdev->nblocks = config->nblocks;
	bdev->block_size = config->block_size;
	bdev->physical_block_size = config->physical_block_size;
	bdev->pi_type = config->pi_type;
	bdev->numa_node = -1;
	bdev->ephemeral = true;
	bdev->never_hangs = true;
	bdev->can_unmap = true;
	bdev->unmap_zeroes = true;
	if (uuid_is_null(config->uuid))
		bdev_derive_uuid(bdev->uuid, NULL, "%s\n%s\n%s", driver->name, bdev_instance(),
				 config->name);
	else
		uuid_copy(bdev->uuid, config->uuid);
	return bdev_check_geometry(bdev, error);
}
