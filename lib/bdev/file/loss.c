/*
 * Evidence that a file has lost writes. The kernel reports a failed writeback once to fdatasync(),
 * so a daemon that is killed just then takes the report with it. But the kernel also reports it
 * once to syncfs(), for the whole file system, and that is how the next daemon finds out.
 */
#include <string.h>
#include <unistd.h>

#include "bdev/loss.h"
#include "file.h"

/* Control. They are never freed. */
struct syncfs_result {
	dev_t device;
	bool examined, failed;
	SLIST_ENTRY(syncfs_result) link;
};

static SLIST_HEAD(, syncfs_result) results;

static bool uses_page_cache(const struct file_disk *disk)
{
	return disk->access == FILE_CACHED;
}

static bool is_from_drive(int errnum)
{
	return errnum == EIO || errnum == ENODATA || errnum == EREMOTEIO || errnum == ETIMEDOUT ||
	       errnum == ENOLINK;
}

/*
 * For a drive without FUA the kernel flushes the whole cache, and does not say which step failed.
 */
bool file_may_have_failed_to_sync(const struct file_disk *disk, const struct bdev_io *io,
				  int errnum)
{
	return is_from_drive(errnum) && io->op == BDEV_WRITE && io->flags & BDEV_FUA &&
	       disk->access == FILE_DIRECT && !file_needs_sync(disk, io);
}

void file_note_failed_sync(struct file_disk *disk, int errnum)
{
	bool saved;

	log_error("%s: cannot flush %s: %s", disk->name, disk->path, strerror(errnum));
	control_lock();
	saved = bdev_mark_loss(&disk->bdev, BDEV_LOSS_FAILED_FLUSH);
	control_unlock();
	/* Use up the second report, or a later crash would blame the file's neighbours. */
	if (saved && uses_page_cache(disk))
		syncfs(disk->fd);
}

int file_sync_through(struct file_disk *disk, int fd)
{
	int errnum = fsync(fd) ? errno : 0;

	if (is_from_drive(errnum) && !disk->bdev.read_only)
		file_note_failed_sync(disk, errnum);
	errno = errnum;
	return errnum ? -1 : 0;
}

/* Control, waits. The one report must serve every disk on the file system. */
static bool has_failed_writeback(const struct file_disk *disk)
{
	struct syncfs_result *result;
	bool failed;

	SLIST_FOREACH(result, &results, link) {
		if (result->device == disk->status.st_dev) {
			control_wait(result, result->examined);
			return result->failed;
		}
	}
	result = xalloc(sizeof(*result));
	result->device = disk->status.st_dev;
	SLIST_INSERT_HEAD(&results, result, link);
	WITHOUT_CONTROL_LOCK(failed = syncfs(disk->fd) != 0);
	result->examined = true;
	control_wake(result);
	result->failed = failed;
	return failed;
}

int file_check_for_loss(struct file_disk *disk, struct error *error)
{
	struct bdev *bdev = &disk->bdev;
	int rc;

	memcpy(bdev->name, disk->name, NAME_BYTES); /* for the log */
	rc = bdev_loss_open(bdev, disk->fd, 0, error);
	if (rc || bdev->read_only || !bdev_was_interrupted(bdev))
		return rc;
	if (uses_page_cache(disk) && has_failed_writeback(disk))
		bdev_mark_loss(bdev, BDEV_LOSS_FAILED_WRITEBACK);
	WITHOUT_CONTROL_LOCK(file_sync(disk, file_sync_mark(disk)));
	return 0;
}
