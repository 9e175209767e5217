/*
 * Transfers that cover only part of a unit of direct I/O, such as 512 bytes of 4096. A helper does
 * them through a bounce buffer, and a write is a read-modify-write. The page cache is no way out:
 * the kernel does not keep it coherent with direct writes that are in flight.
 */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "file.h"

#define BOUNCE_BYTES	 FILE_MOST_ALIGN /* on a worker's small stack */
#define FIRST_PAUSE_US	 20U
#define LONGEST_PAUSE_US 10000U
/* Beyond the bytes that file_claim.c locks. */
#define FIRST_RANGE_LOCK_BYTE (INT64_C(1) << 41)

static off_t start_of(const struct file_disk *disk, const struct bdev_io *io)
{
	return io->device_lba * disk->bdev.block_size;
}

static off_t end_of(const struct file_disk *disk, const struct bdev_io *io)
{
	return (io->device_lba + io->nblocks) * disk->bdev.block_size;
}

/* ---- Keeping other changes away ---- */

static bool overlaps_locked(const struct file_disk *disk, const struct file_range *range)
{
	const struct file_range *other;

	LIST_FOREACH(other, &disk->ranges, link)
		if (other->start < range->end && range->start < other->end)
			return true;
	return false;
}

/* Another daemon may be changing other sectors of the same unit. */
static void lock_for_others(const struct file_disk *disk, const struct file_range *range,
			    short type)
{
	struct flock lock = { .l_type = type,
			      .l_whence = SEEK_SET,
			      .l_start = FIRST_RANGE_LOCK_BYTE + range->start,
			      .l_len = range->end - range->start };

	if (disk->shared)
		TEMP_FAILURE_RETRY(fcntl(disk->fd, F_OFD_SETLKW, &lock));
}

void file_lock_range(struct file_disk *disk, const struct bdev_io *io, struct file_range *range)
{
	range->start = start_of(disk, io) & -(off_t)disk->align[BDEV_WRITE];
	range->end = roundup(end_of(disk, io), disk->align[BDEV_WRITE]);
	pthread_mutex_lock(&disk->ranges_lock);
	while (overlaps_locked(disk, range))
		pthread_cond_wait(&disk->range_unlocked, &disk->ranges_lock);
	LIST_INSERT_HEAD(&disk->ranges, range, link);
	pthread_mutex_unlock(&disk->ranges_lock);
	lock_for_others(disk, range, F_WRLCK);
}

void file_unlock_range(struct file_disk *disk, struct file_range *range)
{
	lock_for_others(disk, range, F_UNLCK);
	pthread_mutex_lock(&disk->ranges_lock);
	LIST_REMOVE(range, link);
	pthread_cond_broadcast(&disk->range_unlocked);
	pthread_mutex_unlock(&disk->ranges_lock);
}

/*
 * Writes in a ring lock no range. Reactors give new ones to helpers until the count is back at 0.
 */
static void drain_rings(struct file_disk *disk)
{
	disk->partial_writes++;
	for (unsigned pause_us = FIRST_PAUSE_US; file_has_writes_in_rings(disk);
	     pause_us = MIN(2 * pause_us, LONGEST_PAUSE_US))
		usleep(pause_us);
}

/* ---- One bounce buffer's worth. These return 0, or -1 and set errno. ---- */

/* Whole units from `offset` on, of which the request has the bytes from `first` to `end`. */
struct window {
	uint8_t *buffer;
	off_t offset;
	size_t bytes, first, end;
};

static ssize_t fill(int fd, const struct window *window, size_t at, size_t bytes)
{
	return TEMP_FAILURE_RETRY(pread(fd, window->buffer + at, bytes, window->offset + at));
}

static int store(int fd, const struct window *window, size_t at, size_t end)
{
	for (ssize_t written; at < end; at += written) {
		written = TEMP_FAILURE_RETRY(
			pwrite(fd, window->buffer + at, end - at, window->offset + at));
		if (written < 0)
			return -1;
	}
	return 0;
}

/* A direct write to a unit that the file ends in would lengthen the file. */
static int store_through_cache(struct file_disk *disk, const struct window *window)
{
	char path[32];
	int fd, rc;

	snprintf(path, sizeof(path), "/proc/self/fd/%d", disk->fd);
	fd = open(path, O_RDWR | O_CLOEXEC);
	if (fd < 0)
		return -1;
	rc = store(fd, window, window->first, window->end) ?: file_sync_through(disk, fd);
	posix_fadvise(fd, window->offset, 0, POSIX_FADV_DONTNEED);
	close(fd);
	return rc;
}

static int read_window(struct file_disk *disk, const struct window *window, struct io_cursor *data)
{
	ssize_t filled = fill(disk->fd, window, 0, window->bytes);

	if (filled < (ssize_t)window->end) {
		errno = filled < 0 ? errno : EIO;
		return -1;
	}
	io_cursor_write(data, window->buffer + window->first, window->end - window->first);
	return 0;
}

static int write_window(struct file_disk *disk, const struct window *window, struct io_cursor *data)
{
	ssize_t unit = disk->align[BDEV_WRITE], head = unit, tail = unit;
	size_t last_unit = window->bytes - unit;

	if (window->first)
		head = fill(disk->fd, window, 0, unit);
	if (head >= 0 && window->end < window->bytes && (last_unit || !window->first))
		tail = fill(disk->fd, window, last_unit, unit);
	if (head < 0 || tail < 0)
		return -1;
	io_cursor_read(data, window->buffer + window->first, window->end - window->first);
	return head < unit || tail < unit ? store_through_cache(disk, window)
					  : store(disk->fd, window, 0, window->bytes);
}

/* ---- A whole request ---- */

static enum bdev_status bounce(struct file_disk *disk, struct bdev_io *io)
{
	alignas(PAGE_BYTES) uint8_t buffer[BOUNCE_BYTES];
	off_t start = start_of(disk, io), end = end_of(disk, io), unit = disk->align[io->op];
	struct io_cursor data = { io->data.iov, 0 };

	for (off_t at = start & -unit; at < end; at += BOUNCE_BYTES) {
		struct window window = { .buffer = buffer,
					 .offset = at,
					 .first = MAX(start - at, 0),
					 .end = MIN(end - at, (off_t)BOUNCE_BYTES) };

		window.bytes = roundup(window.end, unit);
		if ((io->op == BDEV_READ ? read_window : write_window)(disk, &window, &data))
			return file_failure(disk, io, errno);
	}
	return BDEV_OK;
}

enum bdev_status file_transfer_unaligned(struct file_disk *disk, struct bdev_io *io)
{
	enum bdev_status status;

	if (io->op == BDEV_READ || file_covers_whole_units(disk, io))
		return bounce(disk, io);
	if (file_takes_any_write_now(disk))
		return file_transfer(disk, io);
	drain_rings(disk);
	status = bounce(disk, io);
	disk->partial_writes--;
	return status;
}
