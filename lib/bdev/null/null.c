/*
 * A disk that stores nothing, to measure everything else. A read leaves the buffer as it was, so
 * nothing is promised about what it reads as.
 */
#include <stdlib.h>

#include "bdev/ram/memory_disk.h"

static enum bdev_result null_submit(void *queue, struct bdev_io *io)
{
	return bdev_done(io, likely(io->op <= BDEV_FLUSH) ? BDEV_OK : BDEV_UNSUPPORTED);
}

static void null_destroy(struct bdev *bdev)
{
	free(bdev);
}

static const struct bdev_driver null_driver = {
	.name = "null",
	.product = "Null disk",
	.submit = null_submit,
	.destroy = null_destroy,
};

struct bdev *bdev_null_create(const struct bdev_memory_config *config, struct error *error)
{
	struct bdev *bdev;
	int rc;

	if (config->pi_type) {
		error_set(error, "A null disk stores nothing to protect. Use a malloc disk.");
		return NULL;
	}
	bdev = xalloc(sizeof(*bdev));
	rc = memory_disk_describe(bdev, &null_driver, config, error);
	bdev->unmap_zeroes = false;
	if (rc || bdev_register(bdev, config->name, error)) {
		free(bdev);
		return NULL;
	}
	return bdev;
}

int bdev_null_resize(struct bdev *bdev, uint64_t nblocks, struct error *error)
{
	if (bdev->driver != &null_driver)
		return fail(error, EINVAL, "'%s' is not a null disk.", bdev->name);
	return bdev_resize(bdev, nblocks, error);
}
