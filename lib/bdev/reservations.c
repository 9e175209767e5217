/* Finding the device that keeps a logical unit's reservations for all hosts. */
#include "vscsi/bdev/reservations.h"

#include "driver.h"

/* Cutting a host off from one base of several, or from a store of volumes, fences no one unit. */
static struct bdev *only_base(struct bdev *bdev)
{
	if (bdev->driver->guards_bases || !bdev_base(bdev, 0))
		return NULL;
	return bdev_base(bdev, 1) ? NULL : bdev_base(bdev, 0);
}

struct bdev *bdev_reservation_keeper(struct bdev *bdev)
{
	bool is_part = false;

	for (; bdev && !bdev->driver->reservations; bdev = only_base(bdev))
		is_part |= bdev_partition_base(bdev, NULL) != NULL;
	return bdev && is_part && bdev->driver->reservations->whole_device ? NULL : bdev;
}

const struct bdev_reservation_ops *bdev_reservation_ops(const struct bdev *keeper)
{
	return keeper->driver->reservations;
}
