/* The UUID of a file or block device. Guests store it, so these recipes must never change. */
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <sys/xattr.h>

#include "file.h"

/* Holds "1 <uuid> <inode number>". The number tells the file from a copy of it. */
#define ATTRIBUTE    "user.vscsi.identity"
#define RECORD_BYTES 80

static void format_record(char *record, const uuid_t uuid, uint64_t inode)
{
	char text[UUID_STR_LEN];

	uuid_unparse_lower(uuid, text);
	snprintf(record, RECORD_BYTES, "1 %s %" PRIu64, text, inode);
}

static bool parse_record(const char *record, uint64_t inode, uuid_t uuid)
{
	char expected[RECORD_BYTES];

	if (uuid_parse_range(record + 2, record + 2 + UUID_STR_LEN - 1, uuid))
		return false;
	format_record(expected, uuid, inode);
	return strcmp(record, expected) == 0;
}

/* A UUID that comes from a path stays the same when other storage takes that path. */
enum purpose {
	FOR_GUESTS,
	FOR_TELLING_APART,
};

static bool has_birth_time(const struct statx *status)
{
	return status->stx_mask & STATX_BTIME && status->stx_btime.tv_sec;
}

/* Few such file systems keep their inode numbers. NFS does, and may or may not pass births on. */
static void tell_file_apart(const char *real_path, const struct statx *status, uuid_t uuid)
{
	struct statfs mount;
	uuid_t path;

	uuid_copy(path, uuid);
	if (statfs(real_path, &mount) == 0 && mount.f_type == NFS_SUPER_MAGIC)
		bdev_derive_uuid(uuid, path, "inode %llu", status->stx_ino);
	else if (has_birth_time(status))
		bdev_derive_uuid(uuid, path, "born %lld.%09u", status->stx_btime.tv_sec,
				 status->stx_btime.tv_nsec);
}

static void identify_file(const char *real_path, enum purpose purpose, uuid_t uuid)
{
	char record[RECORD_BYTES] = "";
	struct statx status = { 0 };

	if (statx(AT_FDCWD, real_path, 0, STATX_INO | STATX_BTIME, &status) ||
	    (getxattr(real_path, ATTRIBUTE, record, sizeof(record) - 1) < 0 && errno == ENOTSUP)) {
		bdev_derive_uuid(uuid, NULL, "path %s", real_path);
		if (purpose == FOR_TELLING_APART)
			tell_file_apart(real_path, &status, uuid);
		return;
	}
	if (parse_record(record, status.stx_ino, uuid))
		return;

	/* Not random, so that it is the same next time even if the record cannot be stored. */
	if (has_birth_time(&status))
		bdev_derive_uuid(uuid, NULL, "inode %llu born %lld.%09u", status.stx_ino,
				 status.stx_btime.tv_sec, status.stx_btime.tv_nsec);
	else
		bdev_derive_uuid(uuid, NULL, "path %s inode %llu", real_path, status.stx_ino);
	format_record(record, uuid, status.stx_ino);
	setxattr(real_path, ATTRIBUTE, record, strlen(record), 0);
}

bool file_was_served(const struct file_disk *disk)
{
	char record[RECORD_BYTES] = "";
	uuid_t uuid;

	return fgetxattr(disk->fd, ATTRIBUTE, record, sizeof(record) - 1) > 0 &&
	       parse_record(record, disk->status.st_ino, uuid);
}

static bool identify_drive(dev_t device, enum purpose purpose, uuid_t uuid)
{
	static const char *const attributes[] = { "dm/uuid", "md/uuid", "wwid", "device/wwid" };
	char text[PATH_MAX];
	uuid_t backing;

	for (unsigned i = 0; i < ARRAY_SIZE(attributes); i++) {
		if (file_device_text(device, attributes[i], text, sizeof(text))) {
			bdev_derive_uuid(uuid, NULL, "drive %s", text);
			return true;
		}
	}
	if (!file_device_text(device, "loop/backing_file", text, sizeof(text)))
		return false;
	identify_file(text, purpose, backing);
	bdev_derive_uuid(uuid, backing, "loop %" PRIu64, file_device_number(device, "loop/offset"));
	return true;
}

/* By its serial number or, failing that, by where it is plugged in. */
static void tell_device_apart(dev_t device, uuid_t uuid)
{
	char text[PATH_MAX] = "", link[64];
	uuid_t path;

	snprintf(link, sizeof(link), "/sys/dev/block/%u:%u", major(device), minor(device));
	if (!file_device_text(device, "serial", text, sizeof(text)) &&
	    !file_device_text(device, "device/serial", text, sizeof(text)) &&
	    realpath(link, text)) {
		/* The kernel's own name for it follows, and may change at each boot. */
		char *name = strstr(text, "/block/");

		if (name && !strstr(text, "/virtual/"))
			*name = '\0';
	}
	uuid_copy(path, uuid);
	bdev_derive_uuid(uuid, path, "device %s sector %" PRIu64, text,
			 file_device_number(device, "start"));
}

static void identify(const struct file_disk *disk, enum purpose purpose, uuid_t uuid)
{
	dev_t device = disk->status.st_rdev;
	uuid_t drive;

	if (!file_is_device(disk)) {
		identify_file(disk->real_path, purpose, uuid);
	} else if (identify_drive(device, purpose, drive)) {
		bdev_derive_uuid(uuid, drive, "sector %" PRIu64,
				 file_device_number(device, "start"));
	} else {
		/*
		 * A link such as /dev/disk/by-path/... lasts, while the name it leads to may not.
		 */
		bdev_derive_uuid(uuid, NULL, "path %s",
				 disk->path[0] == '/' ? disk->path : disk->real_path);
		if (purpose == FOR_TELLING_APART)
			tell_device_apart(device, uuid);
	}
}

void file_identify(struct file_disk *disk)
{
	identify(disk, FOR_GUESTS, disk->bdev.uuid);
	identify(disk, FOR_TELLING_APART, disk->bdev.storage);
}
