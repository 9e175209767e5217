/* Each kind of request to a file or block device, as plain system calls that may block. */
#include <fcntl.h>
#include <inttypes.h>
#include <linux/fs.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "file.h"

static uint64_t to_bytes(const struct file_disk *disk, uint64_t blocks)
{
	return blocks * disk->bdev.block_size;
}

enum bdev_status file_failure(struct file_disk *disk, const struct bdev_io *io, int errnum)
{
	static const char *const verbs[BDEV_OP_COUNT] = {
		[BDEV_READ] = "read",	 [BDEV_WRITE] = "write",
		[BDEV_UNMAP] = "unmap",	 [BDEV_WRITE_ZEROES] = "zero",
		[BDEV_COPY] = "copy to", [BDEV_QUERY_EXTENT] = "look for holes in",
	};
	bool full = errnum == ENOSPC || errnum == EDQUOT;

	/* The core tries such a request again and again, and reports the full storage once. */
	if (full && (io->op == BDEV_WRITE || io->op == BDEV_WRITE_ZEROES))
		return BDEV_NO_SPACE;
	log_error("%s: cannot %s %s at byte %" PRIu64 ": %s", disk->name, verbs[io->op], disk->path,
		  to_bytes(disk, io->device_lba), strerror(errnum));
	if (full)
		return BDEV_NO_SPACE;
	return errnum == ENODEV ? BDEV_NO_DEVICE : BDEV_IO_ERROR;
}

/* ---- Files that have shrunk ---- */

uint64_t file_blocks_now(const struct file_disk *disk)
{
	struct statx status;
	uint64_t bytes = 0;

	if (file_is_device(disk))
		ioctl(disk->fd, BLKGETSIZE64, &bytes);
	/* Asking a file server each time would double the cost of a write. */
	else if (statx(disk->fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_SIZE, &status) == 0)
		bytes = status.stx_size;
	return bytes / disk->bdev.block_size;
}

static enum bdev_status report_shrunk(const struct file_disk *disk)
{
	log_error("%s: %s has shrunk, so requests beyond its end fail", disk->name, disk->path);
	return BDEV_IO_ERROR;
}

/* ---- Flushing ---- */

enum bdev_status file_sync(struct file_disk *disk, uint64_t mark)
{
	bool failed;

	if (disk->bdev.read_only)
		return BDEV_OK;
	pthread_mutex_lock(&disk->sync_lock);
	if (disk->syncs_begun == mark) {
		disk->syncs_begun++;
		if (fdatasync(disk->fd))
			file_note_failed_sync(disk, errno);
	}
	failed = bdev_has_lost_writes(&disk->bdev);
	pthread_mutex_unlock(&disk->sync_lock);
	return failed ? BDEV_IO_ERROR : BDEV_OK;
}

/* ---- Reading and writing ---- */

static ssize_t move(const struct file_disk *disk, const struct bdev_io *io, const struct iovec *iov,
		    unsigned count, size_t skipped_bytes)
{
	off_t offset = to_bytes(disk, io->device_lba) + skipped_bytes;
	bool write_through = io->flags & BDEV_FUA && !file_needs_sync(disk, io);

	if (io->op == BDEV_WRITE)
		return TEMP_FAILURE_RETRY(
			pwritev2(disk->fd, iov, count, offset, write_through ? RWF_DSYNC : 0));
	return TEMP_FAILURE_RETRY(count == 1 ? pread(disk->fd, iov->iov_base, iov->iov_len, offset)
					     : preadv(disk->fd, iov, count, offset));
}

enum bdev_status file_transfer_failure(struct file_disk *disk, const struct bdev_io *io, int errnum)
{
	if (file_may_have_failed_to_sync(disk, io, errnum))
		file_note_failed_sync(disk, errnum);
	return file_failure(disk, io, errnum);
}

enum bdev_status file_transfer(struct file_disk *disk, struct bdev_io *io)
{
	ssize_t moved = move(disk, io, io->data.iov, io->data.count, 0);
	struct io_cursor cursor = { io->data.iov, 0 };

	for (size_t done = moved; moved > 0; done += moved) {
		struct io_cursor ahead;
		struct iovec piece;

		if (likely(done == io->data.bytes))
			return BDEV_OK;
		io_cursor_skip(&cursor, moved);
		ahead = cursor;
		piece = io_cursor_next(&ahead, SIZE_MAX);
		moved = move(disk, io, &piece, 1, done);
	}
	return moved == 0 ? report_shrunk(disk) : file_transfer_failure(disk, io, errno);
}

static enum bdev_status transfer_and_sync(struct file_disk *disk, struct bdev_io *io)
{
	bool sync = file_needs_sync(disk, io);
	enum bdev_status status = BDEV_OK;

	if (sync && io->op == BDEV_READ)
		status = file_sync(disk, file_sync_mark(disk));
	if (status == BDEV_OK)
		status = file_is_aligned(disk, io) ? file_transfer(disk, io)
						   : file_transfer_unaligned(disk, io);
	if (status == BDEV_OK && sync && io->op == BDEV_WRITE)
		status = file_sync(disk, file_sync_mark(disk));
	return status;
}

/* ---- Space ---- */

static enum bdev_status status_of(struct file_disk *disk, const struct bdev_io *io, int rc)
{
	if (rc == 0)
		return BDEV_OK;
	return errno == EOPNOTSUPP ? BDEV_UNSUPPORTED : file_failure(disk, io, errno);
}

static enum bdev_status allocate(struct file_disk *disk, const struct bdev_io *io, int mode)
{
	return status_of(disk, io,
			 TEMP_FAILURE_RETRY(fallocate(disk->fd, mode | FALLOC_FL_KEEP_SIZE,
						      to_bytes(disk, io->device_lba),
						      to_bytes(disk, io->nblocks))));
}

static enum bdev_status unmap(struct file_disk *disk, const struct bdev_io *io)
{
	uint64_t range[2] = { to_bytes(disk, io->device_lba), to_bytes(disk, io->nblocks) };

	if (!disk->bdev.can_unmap)
		return BDEV_UNSUPPORTED;
	if (file_is_device(disk))
		return status_of(disk, io, ioctl(disk->fd, BLKDISCARD, range));
	return allocate(disk, io, FALLOC_FL_PUNCH_HOLE);
}

static enum bdev_status write_zeroes(struct file_disk *disk, const struct bdev_io *io)
{
	enum bdev_status status = BDEV_UNSUPPORTED;

	if (io->flags & BDEV_MAY_UNMAP)
		status = allocate(disk, io, FALLOC_FL_PUNCH_HOLE);
	return status == BDEV_UNSUPPORTED ? allocate(disk, io, FALLOC_FL_ZERO_RANGE) : status;
}

static enum bdev_status copy(struct file_disk *disk, const struct bdev_io *io)
{
	uint64_t source_lba;
	struct file_disk *source = file_disk_of(bdev_copy_source(io, &source_lba));
	off_t from = to_bytes(disk, source_lba), to = to_bytes(disk, io->device_lba);
	size_t left = to_bytes(disk, io->nblocks);

	if (!source || file_is_device(source) || file_is_device(disk))
		return BDEV_UNSUPPORTED;
	while (left) {
		ssize_t copied = copy_file_range(source->fd, &from, disk->fd, &to, left, 0);

		/* Reading and writing instead will either work, or show which side is at fault. */
		if (copied <= 0)
			return BDEV_UNSUPPORTED;
		left -= copied;
	}
	return BDEV_OK;
}

static enum bdev_status query_extent(struct file_disk *disk, struct bdev_io *io)
{
	uint32_t block_size = disk->bdev.block_size;
	off_t start = to_bytes(disk, io->device_lba), edge;

	if (file_is_device(disk))
		return BDEV_UNSUPPORTED;
	edge = lseek(disk->fd, start, SEEK_DATA);
	if (edge < 0 && errno == ENXIO)
		edge = start + to_bytes(disk, io->nblocks);
	if (edge < 0)
		return file_failure(disk, io, errno);

	/* A block with any data in it is allocated. */
	io->extent.allocated = edge - start < block_size;
	io->extent.zeroes = !io->extent.allocated;
	if (io->extent.allocated) {
		edge = lseek(disk->fd, edge, SEEK_HOLE);
		if (edge < 0)
			return file_failure(disk, io, errno);
		edge = roundup(MAX(edge, start + 1), block_size);
	}
	io->extent.nblocks = MIN((edge - start) / block_size, io->nblocks);
	return BDEV_OK;
}

static enum bdev_status execute(struct file_disk *disk, struct bdev_io *io)
{
	/* A write past the end would regrow the file, and the lost part would read as zeroes. */
	if (io->device_lba + io->nblocks > file_blocks_now(disk))
		return report_shrunk(disk);
	switch (io->op) {
	case BDEV_UNMAP:
		return unmap(disk, io);
	case BDEV_WRITE_ZEROES:
		return write_zeroes(disk, io);
	case BDEV_COPY:
		return copy(disk, io);
	case BDEV_QUERY_EXTENT:
		return query_extent(disk, io);
	default:
		return transfer_and_sync(disk, io);
	}
}

enum bdev_status file_execute(struct file_disk *disk, struct bdev_io *io)
{
	struct file_range range;
	enum bdev_status status;

	if (!file_has_partial_writes(disk) || io->op == BDEV_READ || io->op == BDEV_QUERY_EXTENT)
		return execute(disk, io);
	file_lock_range(disk, io, &range);
	status = execute(disk, io);
	file_unlock_range(disk, &range);
	return status;
}
