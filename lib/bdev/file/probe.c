/* What a file system or block device can do, found out without changing its data. */
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <linux/major.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "file.h"

#define SECTOR_BYTES 512U
/* The kernel cannot start more than this without waiting, nor should a reactor pin more at once. */
#define MOST_TRANSFER_BYTES (1 * MiB)
/* A file system holds up the file's other I/O while it frees or zeroes a range. */
#define MOST_RANGE_BYTES (256 * MiB)

/* Not in Debian 12's headers. */
#define ZFS_MAGIC      0x2fc12fc1
#define BCACHEFS_MAGIC 0xca451a4e
#ifndef STATX_DIO_READ_ALIGN
#define STATX_DIO_READ_ALIGN 0x20000U
#endif

/* ---- sysfs ---- */

bool file_device_text(dev_t device, const char *attribute, char *text, size_t size)
{
	char path[128];

	for (int up = 0; up < 2; up++) {
		snprintf(path, sizeof(path), "/sys/dev/block/%u:%u/%s%s", major(device),
			 minor(device), up ? "../" : "", attribute);
		if (file_read_line(path, text, size))
			return true;
	}
	return false;
}

uint64_t file_device_number(dev_t device, const char *attribute)
{
	char text[32];

	return file_device_text(device, attribute, text, sizeof(text)) ? strtoull(text, NULL, 10)
								       : 0;
}

/* ---- Direct I/O ---- */

static bool change_flag(int fd, int flag, bool on)
{
	int flags = fcntl(fd, F_GETFL);

	return fcntl(fd, F_SETFL, on ? flags | flag : flags & ~flag) == 0;
}

/* For a file system that does not say. A read from a hole would pass at any alignment. */
static uint32_t find_alignment(const struct file_disk *disk)
{
	uint32_t align = file_device_number(disk->status.st_dev, "queue/logical_block_size");
	alignas(PAGE_BYTES) uint8_t buffer[2 * PAGE_BYTES];

	for (align = MAX(align, SECTOR_BYTES); align < PAGE_BYTES; align *= 2)
		if (pread(disk->fd, buffer + align, align, align) >= 0)
			break;
	return align;
}

/* An overlay takes the flag even if the file system under it has no direct I/O. */
static bool can_read_directly(const struct file_disk *disk)
{
	alignas(PAGE_BYTES) uint8_t buffer[PAGE_BYTES];

	return pread(disk->fd, buffer, sizeof(buffer), 0) >= 0 || errno != EINVAL;
}

/* Turns direct I/O on if there is any. Returns the alignment of its offsets and lengths, or 0. */
static uint32_t try_direct_io(const struct file_disk *disk, uint32_t *address_align)
{
	struct statx status;
	int sector_bytes;

	if (!change_flag(disk->fd, O_DIRECT, true))
		return 0;
	if (statx(disk->fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &status) == 0 &&
	    status.stx_mask & STATX_DIOALIGN) {
		*address_align = status.stx_dio_mem_align;
		return status.stx_dio_offset_align;
	}
	if (file_is_device(disk) && ioctl(disk->fd, BLKSSZGET, &sector_bytes) == 0)
		return *address_align = sector_bytes;
	return *address_align = can_read_directly(disk) ? find_alignment(disk) : 0;
}

static void use_direct_io(struct file_disk *disk, uint32_t address_align, uint32_t length_align)
{
	disk->access = FILE_DIRECT;
	disk->bdev.limits.address_align = MIN(address_align, PAGE_BYTES);
	disk->bdev.limits.length_align = MIN(length_align, disk->bdev.block_size);
	disk->align[BDEV_READ] = disk->align[BDEV_WRITE] = length_align;
}

/* ---- Block devices ---- */

/*
 * md may write one mirror and skip the other if asked not to wait. Device mapper passes the flag
 * on, and can be moved onto md while it is in use. nbd waits for its socket all the same.
 */
static bool honours_nowait(dev_t device)
{
	char text[NAME_MAX + 1];

	return !file_device_text(device, "md/level", text, sizeof(text)) &&
	       !file_device_text(device, "dm/name", text, sizeof(text)) &&
	       major(device) != NBD_MAJOR;
}

static int probe_device(struct file_disk *disk, uint32_t block_size, struct error *error)
{
	struct bdev *bdev = &disk->bdev;
	dev_t device = disk->status.st_rdev;
	uint32_t address_align = 0, sector_bytes = try_direct_io(disk, &address_align);
	unsigned physical_bytes = 0;
	int lead_bytes = 0;

	if (!sector_bytes || sector_bytes > PAGE_BYTES)
		return fail(error, EINVAL, "%s has no direct I/O in blocks of 4096 bytes or less.",
			    disk->path);
	if (block_size && block_size < sector_bytes)
		return fail(error, EINVAL,
			    "%s has %" PRIu32 "-byte blocks, so it cannot serve %" PRIu32
			    "-byte ones. Leave the block size out.",
			    disk->path, sector_bytes, block_size);
	bdev->block_size = block_size ? block_size : sector_bytes;
	use_direct_io(disk, address_align, sector_bytes);
	disk->honours_nowait = honours_nowait(device);

	ioctl(disk->fd, BLKPBSZGET, &physical_bytes);
	ioctl(disk->fd, BLKALIGNOFF, &lead_bytes);
	bdev->physical_block_size = MAX(physical_bytes, bdev->block_size);
	bdev->aligned_lba = MAX(lead_bytes, 0) / bdev->block_size;
	bdev->rotational = file_device_number(device, "queue/rotational");
	bdev->can_unmap = !bdev->read_only && file_device_number(device, "queue/discard_max_bytes");
	bdev->unmap_granularity =
		file_device_number(device, "queue/discard_granularity") / bdev->block_size;
	return 0;
}

/* ---- Files ---- */

/* A guest may change a buffer while it is written, which would make its checksum wrong. */
static bool has_checksums(const struct file_disk *disk, const struct statfs *mount)
{
	int flags = 0;

	return mount->f_type == BTRFS_SUPER_MAGIC &&
	       (ioctl(disk->fd, FS_IOC_GETFLAGS, &flags) || !(flags & FS_NOCOW_FL));
}

/* No other host can mount it at the same time. */
static bool is_local(const struct statfs *mount)
{
	switch (mount->f_type) {
	case BCACHEFS_MAGIC:
	case BTRFS_SUPER_MAGIC:
	case EROFS_SUPER_MAGIC_V1:
	case EXT4_SUPER_MAGIC:
	case F2FS_SUPER_MAGIC:
	case ISOFS_SUPER_MAGIC:
	case OVERLAYFS_SUPER_MAGIC:
	case SQUASHFS_MAGIC:
	case XFS_SUPER_MAGIC:
	case ZFS_MAGIC:
		return true;
	default:
		return false;
	}
}

/* Others may ask a server or take a cluster's lock, in spite of AT_STATX_DONT_SYNC. */
static bool caches_sizes(const struct statfs *mount)
{
	switch (mount->f_type) {
	case BTRFS_SUPER_MAGIC:
	case EXT4_SUPER_MAGIC:
	case FUSE_SUPER_MAGIC:
	case NFS_SUPER_MAGIC:
	case RAMFS_MAGIC:
	case TMPFS_MAGIC:
	case XFS_SUPER_MAGIC:
		return true;
	default:
		return false;
	}
}

/*
 * Once a file has been reflinked, which can happen at any time, XFS sends a write of less than
 * one of its blocks through the page cache. It still reads any sector directly.
 */
static void allow_for_reflinks(struct file_disk *disk, const struct statfs *mount)
{
	disk->may_be_reflinked = true;
	disk->align[BDEV_WRITE] = MAX(disk->align[BDEV_WRITE], (uint32_t)mount->f_bsize);
	disk->align[BDEV_READ] = find_alignment(disk);
	disk->bdev.limits.length_align = MIN(disk->align[BDEV_READ], disk->bdev.block_size);
}

/* Only a kernel that tells reads from writes shows a reflink in the alignment. */
bool file_takes_any_write_now(const struct file_disk *disk)
{
	unsigned wanted = STATX_DIOALIGN | STATX_DIO_READ_ALIGN;
	struct statx status;

	return disk->may_be_reflinked && statx(disk->fd, "", AT_EMPTY_PATH, wanted, &status) == 0 &&
	       (status.stx_mask & wanted) == wanted &&
	       status.stx_dio_offset_align <= disk->bdev.block_size;
}

static void choose_access(struct file_disk *disk, const struct statfs *mount)
{
	uint32_t address_align = 0, length_align;

	if (mount->f_type == TMPFS_MAGIC || mount->f_type == RAMFS_MAGIC) {
		disk->access = FILE_IN_MEMORY;
		return;
	}
	length_align = has_checksums(disk, mount) ? 0 : try_direct_io(disk, &address_align);
	/* NFS takes any alignment. It reports a page only as what its server may prefer. */
	if (length_align && mount->f_type == NFS_SUPER_MAGIC)
		address_align = length_align = 1;
	if (!length_align || length_align > FILE_MOST_ALIGN || !powerof2(length_align)) {
		change_flag(disk->fd, O_DIRECT, false);
		disk->access = FILE_CACHED;
		return;
	}
	use_direct_io(disk, address_align, length_align);
	if (mount->f_type == XFS_SUPER_MAGIC)
		allow_for_reflinks(disk, mount);
}

/* Well past the end, where there is no data even if the file is being extended. */
static bool can_punch_holes(const struct file_disk *disk)
{
	return fallocate(disk->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
			 roundup(disk->status.st_size, GiB) + GiB, PAGE_BYTES) == 0;
}

static int probe_file(struct file_disk *disk, uint32_t block_size, struct error *error)
{
	struct bdev *bdev = &disk->bdev;
	struct statfs mount;

	if (fstatfs(disk->fd, &mount))
		return fail(error, EIO, "Cannot examine the file system of %s: %m.", disk->path);
	if (mount.f_type == HUGETLBFS_MAGIC)
		return fail(error, EINVAL,
			    "%s is on hugetlbfs, whose files cannot be written. Use a malloc disk.",
			    disk->path);
	/*
	 * Not the host's own, and no larger physical block: an image must look the same wherever it
	 * is copied to, and a file system does not promise to write more than a sector whole.
	 */
	bdev->block_size = block_size ? block_size : SECTOR_BYTES;
	disk->size_is_cached = caches_sizes(&mount);
	choose_access(disk, &mount);
	if (disk->access == FILE_CACHED && disk->shared && !is_local(&mount))
		return fail(
			error, EINVAL,
			"%s has no direct I/O, so this host's cache could hide what another host "
			"writes to it. Mount it with direct I/O, or leave `shared` out.",
			disk->path);
	if (disk->access == FILE_CACHED)
		log_notice("%s goes through the page cache: %s has no safe direct I/O", disk->name,
			   disk->path);

	bdev->unmap_granularity = MIN(mount.f_bsize, (long)MiB) / bdev->block_size;
	bdev->rotational = file_device_number(disk->status.st_dev, "queue/rotational");
	bdev->can_unmap = bdev->unmap_zeroes = !bdev->read_only && can_punch_holes(disk);
	return 0;
}

int file_probe(struct file_disk *disk, uint32_t block_size, struct error *error)
{
	struct bdev *bdev = &disk->bdev;
	int rc = file_is_device(disk) ? probe_device(disk, block_size, error)
				      : probe_file(disk, block_size, error);

	if (rc)
		return rc;
	/* Another daemon's may be under way at any time, so every write must lock its range. */
	disk->partial_writes = disk->shared && file_has_partial_writes(disk);
	change_flag(disk->fd, O_NOATIME, true); /* only the owner may */
	bdev->numa_node = -1;
	/* Even in memory: a guest remembers this, and the file may move between restarts. */
	bdev->write_cache = true;
	bdev->limits.max_segments = IOV_MAX;
	bdev->limits.max_blocks = MOST_TRANSFER_BYTES / bdev->block_size;
	bdev->limits.max_unmap_blocks = MOST_RANGE_BYTES / bdev->block_size;
	bdev->limits.max_zero_blocks = MOST_RANGE_BYTES / bdev->block_size;
	return 0;
}
