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
	while (bdev && !bdev->driver->records)
		bdev = only_base(bdev);
	return bdev;
}

const struct bdev_record_ops *bdev_record_ops(const struct bdev *keeper)
{
	return keeper->driver->records;
}
