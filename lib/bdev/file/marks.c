/*
 * Marks on a file or block device. Each is a lock on a byte far past the end, which the kernel
 * keeps until a dead daemon's last I/O is over. A fence is also an extended attribute, so that it
 * outlasts the daemon. Other versions read both: never change the bytes or the names.
 */
#include <fcntl.h>
#include <linux/limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "bdev/marks.h"
#include "file.h"

/* Each kind has a region, each group a slot in it, and each user a byte of that. */
#define REGION_BYTES (INT64_C(1) << 60)
#define SLOT_BYTES   (INT64_C(1) << 20)

static bool is_shared(struct bdev *bdev)
{
	return file_disk_of(bdev)->shared;
}

/* ---- Locks ---- */

static off_t hash_below(const uuid_t uuid, off_t limit)
{
	uint64_t hash;

	memcpy(&hash, uuid, sizeof(hash));
	return (off_t)(hash % limit);
}

static off_t region_of(const struct bdev_mark *mark)
{
	return (mark->kind == BDEV_MARK_IN_USE ? 4 : 5) * REGION_BYTES;
}

static off_t slot_of(const struct bdev_mark *mark)
{
	return region_of(mark) + hash_below(mark->group, REGION_BYTES / SLOT_BYTES) * SLOT_BYTES;
}

static int lock_byte(const struct file_disk *disk, const struct bdev_mark *mark, short type)
{
	struct flock lock = { .l_type = type,
			      .l_start = slot_of(mark) + hash_below(mark->user, SLOT_BYTES),
			      .l_len = 1 };

	return fcntl(disk->fd, F_OFD_SETLK, &lock);
}

static int check_unlocked(const struct file_disk *disk, off_t start, off_t end)
{
	struct flock lock = { .l_type = F_WRLCK, .l_start = start, .l_len = end - start };

	if (start == end)
		return 0;
	if (fcntl(disk->fd, F_OFD_GETLK, &lock))
		return -ENOLCK;
	return lock.l_type == F_UNLCK ? 0 : -EBUSY;
}

/* A lock does not say which bytes its holder uses, so any of another group's counts. */
static int check_other_slots(const struct file_disk *disk, const struct bdev_mark *mark)
{
	return check_unlocked(disk, region_of(mark), slot_of(mark))
		       ?: check_unlocked(disk, slot_of(mark) + SLOT_BYTES,
					 region_of(mark) + REGION_BYTES);
}

/* ---- Attributes ---- */

/* With the inode's number, so that a copy of the file is not fenced. */
static char *attribute_prefix(const struct file_disk *disk)
{
	return xasprintf("user.vscsi.fence.%ju.", (uintmax_t)disk->status.st_ino);
}

static char *attribute_name(const struct file_disk *disk, const struct bdev_mark *mark)
{
	char *prefix = attribute_prefix(disk), *text = bdev_mark_text(mark);
	char *name = xasprintf("%s%s", prefix, text);

	free(prefix);
	free(text);
	return name;
}

/* Through a descriptor of its own, or it would use up the disk's one report of a lost write. */
static bool sync_attributes(struct file_disk *disk)
{
	char *path = xasprintf("/proc/self/fd/%d", disk->fd);
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	bool synced = fd >= 0 && file_sync_through(disk, fd) == 0;

	close_if_open(fd);
	free(path);
	return synced;
}

static bool set_attribute(struct file_disk *disk, const struct bdev_mark *mark)
{
	char *name = attribute_name(disk, mark);
	bool done = fgetxattr(disk->fd, name, NULL, 0) >= 0 ||
		    (fsetxattr(disk->fd, name, "1", 1, 0) == 0 && sync_attributes(disk));

	free(name);
	return done;
}

static int check_attributes(const struct file_disk *disk, const struct bdev_mark *mark,
			    bool *is_set, struct error *error)
{
	char *names = xalloc(XATTR_LIST_MAX), *prefix = attribute_prefix(disk);
	char *ours = attribute_name(disk, mark);
	ssize_t bytes = flistxattr(disk->fd, names, XATTR_LIST_MAX);
	int rc = 0;

	if (bytes < 0 && errno != ENOTSUP)
		rc = fail(error, EIO, "Cannot list the attributes of %s: %m.", disk->path);
	for (const char *name = names; name < names + MAX(bytes, 0); name += strlen(name) + 1) {
		*is_set |= !strcmp(name, ours);
		if (!strncmp(name, prefix, strlen(prefix)) &&
		    bdev_mark_is_rival(mark, name + strlen(prefix)))
			rc = fail(error, EBUSY,
				  "%s is reserved through another disk, or a daemon with another "
				  "state folder. Release it there or, if that is gone for good, "
				  "remove the file's attribute %s with setfattr -x.",
				  disk->path, name);
	}
	free(ours);
	free(prefix);
	free(names);
	return rc;
}

/* ---- Marks. A disk that is not `shared` has shut other writers out as it opened. ---- */

static int set(struct bdev *bdev, const struct bdev_mark *mark, struct error *error)
{
	struct file_disk *disk = file_disk_of(bdev);

	/* Where locks fail, so does looking for them, and then no fence is granted. */
	if (mark->kind == BDEV_MARK_IN_USE) {
		lock_byte(disk, mark, F_RDLCK);
		return 0;
	}
	if (disk->shared && file_is_device(disk))
		return fail(
			error, ENOTSUP,
			"%s is a shared block device, and cannot tell whether another host uses "
			"it. Create the disk without `shared`.",
			disk->path);
	if (set_attribute(disk, mark))
		return 0;
	if (disk->shared)
		return fail(
			error, ENOTSUP,
			"%s is shared, and cannot keep a fence in an extended attribute: %m. Use "
			"a file system that has them, or create the disk without `shared`.",
			disk->path);
	lock_byte(disk, mark, F_RDLCK);
	return 0;
}

static void clear(struct bdev *bdev, const struct bdev_mark *mark)
{
	const struct file_disk *disk = file_disk_of(bdev);
	char *name = attribute_name(disk, mark);

	lock_byte(disk, mark, F_UNLCK);
	if (mark->kind == BDEV_MARK_FENCED && fgetxattr(disk->fd, name, NULL, 0) >= 0 &&
	    fremovexattr(disk->fd, name))
		log_warning("%s: other daemons stay shut out of %s: cannot remove %s: %m",
			    disk->name, disk->path, name);
	free(name);
}

static int find_rival(struct bdev *bdev, const struct bdev_mark *mark, bool *is_set,
		      struct error *error)
{
	const struct file_disk *disk = file_disk_of(bdev);
	int rc = check_other_slots(disk, mark);

	if (mark->kind == BDEV_MARK_FENCED)
		return rc == -EBUSY ? fail(error, EBUSY,
					   "%s is reserved through another disk, or a daemon with "
					   "another state folder. Release it there.",
					   disk->path)
				    : check_attributes(disk, mark, is_set, error);
	if (rc == -EBUSY)
		return fail(error, EBUSY,
			    "%s is also served by a blk controller, another disk, or a daemon with "
			    "another state folder, which would not enforce this. Serve all of its "
			    "VMs from one disk of one daemon.",
			    disk->path);
	if (rc && disk->shared)
		return fail(error, ENOLCK,
			    "%s is shared, and its file system has no locks by which to find its "
			    "other users. Create the disk without `shared`.",
			    disk->path);
	return 0;
}

const struct bdev_mark_ops file_mark_ops = { is_shared, set, clear, find_rival };
