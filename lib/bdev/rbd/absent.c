/* Stands in for rbd*.c in a build without librbd. */
#include "vscsi/bdev/rbd.h"

static int refuse(struct error *error)
{
	return fail(error, ENOTSUP,
		    "This vscsid was built without Ceph. Install librbd-dev, and build it again "
		    "after ./configure --with-rbd.");
}

int ceph_check_access(const struct ceph_access *access, struct error *error)
{
	return refuse(error);
}

struct bdev *bdev_rbd_create(const struct bdev_rbd_config *config, struct error *error)
{
	refuse(error);
	return NULL;
}

int bdev_rbd_resize(struct bdev *bdev, uint64_t bytes, struct error *error)
{
	return refuse(error);
}
