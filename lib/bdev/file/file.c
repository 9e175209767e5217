/* The aio and uring drivers: creating, growing and destroying their disks. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bdev/loss.h"
#include "bdev/marks.h"
#include "file.h"

static void free_disk(struct file_disk *disk)
{
	file_free_queues(disk);
	bdev_loss_close(&disk->bdev);
	if (disk->fd >= 0) {
		/* The last close of a file may write it back, or free all its blocks. */
		control_unlock();
		if (disk->map)
			resident_map_close(disk->map);
		file_unclaim(disk);
		control_lock();
	}
	pthread_mutex_destroy(&disk->sync_lock);
	pthread_mutex_destroy(&disk->ranges_lock);
	pthread_cond_destroy(&disk->range_unlocked);
	free(disk->path);
	free(disk->real_path);
	free(disk);
}

static void destroy(struct bdev *bdev)
{
	struct file_disk *disk = file_disk_of(bdev);

	for (unsigned i = 0; i < FILE_HELPERS; i++)
		workqueue_drain(&disk->helpers[i]);
	workqueue_drain(&disk->flusher);
	refcount_drain(&disk->refs);
	file_watch_stop(disk);
	free_disk(disk);
}

#define FILE_DRIVER(driver_name, product_name)                                                     \
	{                                                                                          \
		.name = (driver_name), .product = (product_name), .submit = file_submit,           \
		.open_queue = file_open_queue, .close_queue = file_close_queue,                    \
		.marks = &file_mark_ops, .progress = file_progress, .tick = file_watch_tick,       \
		.destroy = destroy                                                                 \
	}

static const struct {
	struct bdev_driver driver;
	const struct file_engine *engine;
} kinds[] = {
	[BDEV_FILE_AIO] = { FILE_DRIVER("aio", "AIO disk"), &file_aio_engine },
	[BDEV_FILE_URING] = { FILE_DRIVER("uring", "URING bdev"), &file_uring_engine },
};

struct file_disk *file_disk_of(struct bdev *bdev)
{
	return bdev->driver->submit == file_submit ? container_of(bdev, struct file_disk, bdev)
						   : NULL;
}

static int count_blocks(const struct file_disk *disk, uint64_t *nblocks, struct error *error)
{
	uint32_t block_size = disk->bdev.block_size;
	const char *path = disk->path;
	off_t bytes = lseek(disk->fd, 0, SEEK_END);

	if (bytes < 0)
		return fail(error, EIO, "Cannot find the size of %s: %m.", path);
	if (bytes < block_size)
		return fail(error, EINVAL,
			    "%s holds %jd bytes, less than one block. Give it a size first, for "
			    "example with `truncate -s 10G`.",
			    path, (intmax_t)bytes);
	if (bytes % block_size)
		log_warning(
			"%s: the last %jd bytes of %s are less than a block, and are not served",
			disk->name, (intmax_t)(bytes % block_size), path);
	*nblocks = bytes / block_size;
	return 0;
}

static int open_disk(struct file_disk *disk, const struct bdev_file_config *config,
		     struct error *error)
{
	struct bdev *bdev = &disk->bdev;
	uint64_t nblocks = 0;
	int rc;

	disk->real_path = realpath(disk->path, NULL);
	if (!disk->real_path || stat(disk->real_path, &disk->status))
		return fail(error, ENOENT, "Cannot find %s: %m. Name a file or a block device.",
			    disk->path);
	if (!S_ISREG(disk->status.st_mode) && !file_is_device(disk))
		return fail(error, EINVAL, "%s is neither a regular file nor a block device.",
			    disk->path);
	rc = file_claim(disk, error);
	if (rc == 0)
		rc = file_probe(disk, config->block_size, error);
	/* A guest that has had the file may have written anything to it. */
	if (rc == 0 && !config->raw && !file_was_served(disk))
		rc = file_check_raw(disk, error);
	if (rc == 0)
		rc = count_blocks(disk, &nblocks, error);
	if (rc)
		return rc;
	bdev->nblocks = nblocks;
	if (disk->access == FILE_IN_MEMORY)
		disk->map = resident_map_open(disk->fd, nblocks * bdev->block_size);
	file_identify(disk);
	if (!uuid_is_null(config->uuid))
		uuid_copy(bdev->uuid, config->uuid);
	return 0;
}

/*
 * Two disks over one file have their own reservations and locks, so a guest must not take them
 * for two paths to one disk.
 */
static void set_apart_from_twin(struct file_disk *disk)
{
	for (struct bdev *other = bdev_next(NULL); other; other = bdev_next(other)) {
		if (uuid_compare(other->uuid, disk->bdev.uuid) == 0) {
			log_notice("%s takes its identity from its name, as %s has that of %s",
				   disk->name, other->name, disk->path);
			bdev_derive_uuid(disk->bdev.uuid, other->uuid, "twin %s", disk->name);
			return;
		}
	}
}

struct bdev *bdev_file_create(const struct bdev_file_config *config, struct error *error)
{
	struct file_disk *disk;
	int rc;

	if ((config->block_size && bdev_check_block_size(config->block_size, error)) ||
	    bdev_check_unused(config->name, config->uuid, error))
		return NULL;
	disk = xalloc(sizeof(*disk));
	disk->bdev.driver = &kinds[config->engine].driver;
	disk->bdev.read_only = config->read_only;
	memccpy(disk->name, config->name, 0, NAME_BYTES);
	disk->engine = kinds[config->engine].engine;
	disk->path = xstrdup(config->path);
	disk->fd = -1;
	disk->shared = config->shared;
	pthread_mutex_init(&disk->sync_lock, NULL);
	pthread_mutex_init(&disk->ranges_lock, NULL);
	pthread_cond_init(&disk->range_unlocked, NULL);

	WITHOUT_CONTROL_LOCK(rc = open_disk(disk, config, error));

	rc = rc ?: file_check_for_loss(disk, error);
	if (rc == 0 && uuid_is_null(config->uuid))
		set_apart_from_twin(disk);
	if (rc || bdev_register(&disk->bdev, config->name, error)) {
		free_disk(disk);
		return NULL;
	}
	return &disk->bdev;
}

int bdev_file_rescan(struct bdev *bdev, struct error *error)
{
	struct file_disk *disk = file_disk_of(bdev);
	uint64_t nblocks = 0;
	int rc;

	if (!disk)
		return fail(error, EINVAL, "%s is not on a file or block device.", bdev->name);
	refcount_get(&disk->refs);
	WITHOUT_CONTROL_LOCK(rc = count_blocks(disk, &nblocks, error));
	refcount_put(&disk->refs);
	if (bdev_find(bdev->name, NULL) != bdev)
		return fail(error, ENODEV, "%s has been deleted.", bdev->name);
	return rc ? rc : bdev_resize(bdev, nblocks, error);
}
