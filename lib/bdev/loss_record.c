/*
 * The record is one line: "1 <cause> <boot ID> <power cycles>". It is written when the storage is
 * opened, and always has the same length. So a mark overwrites it in place, within one sector, and
 * needs no free space. It is open only while it is read or written, as a daemon has many disks.
 */
#include "loss_record.h"

#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define RECORD_BYTES	62
#define CAUSE_AT	2
#define BOOT_ID_AT	4
#define POWER_CYCLES_AT 41

/* Far past the storage's end, and apart from the other bytes that are locked there. */
#define USE_LOCK_BYTES	    (INT64_C(1) << 60)
#define FIRST_USE_LOCK_BYTE (6 * USE_LOCK_BYTES)

static void format(char text[RECORD_BYTES + 1], const struct loss_record *record)
{
	char boot_id[UUID_STR_LEN];

	uuid_unparse_lower(record->boot_id, boot_id);
	snprintf(text, RECORD_BYTES + 1, "1 %c %s %020" PRIu64 "\n", record->cause, boot_id,
		 record->power_cycles);
}

static bool parse(const char *text, struct loss_record *record)
{
	char expected[RECORD_BYTES + 1];

	record->cause = (unsigned char)text[CAUSE_AT];
	record->power_cycles = strtoull(text + POWER_CYCLES_AT, NULL, 10);
	if (!record->cause ||
	    uuid_parse_range(text + BOOT_ID_AT, text + POWER_CYCLES_AT - 1, record->boot_id))
		return false;
	format(expected, record);
	return strcmp(text, expected) == 0;
}

static bool read_from(int fd, struct loss_record *record)
{
	char text[RECORD_BYTES + 2] = "";

	if (pread(fd, text, RECORD_BYTES + 1, 0) < 0)
		return false;
	/* A crash of the host can leave a record that was not durable empty, or full of zeroes. */
	if (is_zero(text, sizeof(text)))
		*record = (struct loss_record){ .cause = BDEV_LOSS_NONE };
	else if (!parse(text, record))
		*record = (struct loss_record){ .cause = BDEV_LOSS_DAMAGED_RECORD };
	return true;
}

/* A daemon that may not enter its state folder has never put anything there. */
static bool cannot_exist(const char *path)
{
	char *copy = xstrdup(path);
	bool hidden = access(dirname(copy), F_OK) && errno == EACCES;

	free(copy);
	return hidden || (access(path, F_OK) && (errno == ENOENT || errno == ENOTDIR));
}

int loss_record_read(const struct loss_file *file, struct loss_record *record, struct error *error)
{
	int fd, rc = 0;

	*record = (struct loss_record){ .cause = BDEV_LOSS_NONE };
	if (cannot_exist(file->path))
		return 0;
	fd = open(file->path, O_RDONLY | O_CLOEXEC);
	if (fd < 0 ? errno != ENOENT : !read_from(fd, record))
		rc = fail(error, EIO,
			  "Cannot read %s, which says whether the storage has lost writes: %m.",
			  file->path);
	close_if_open(fd);
	return rc;
}

/* ---- Who uses a record. Each user locks a byte of the storage that stands for the record. ---- */

static struct flock use_lock(const struct loss_file *file, short type)
{
	return (struct flock){ .l_type = type,
			       .l_start = FIRST_USE_LOCK_BYTE + file->inode % USE_LOCK_BYTES,
			       .l_len = 1 };
}

static void join_users(struct loss_file *file, ino_t inode)
{
	struct flock lock;

	if (file->used && file->inode == inode)
		return;
	file->used = true;
	file->inode = inode;
	lock = use_lock(file, F_RDLCK);
	fcntl(file->storage_fd, F_OFD_SETLK, &lock);
}

/* Returns whether any is left. Storage that has no locks shows none. */
static bool leave_users(const struct loss_file *file)
{
	struct flock ours = use_lock(file, F_UNLCK), other = use_lock(file, F_WRLCK);

	fcntl(file->storage_fd, F_OFD_SETLK, &ours);
	return fcntl(file->storage_fd, F_OFD_GETLK, &other) == 0 && other.l_type != F_UNLCK;
}

/* ---- Writing and removing ---- */

/* A record of the wrong length counts as a mark, and cutting one short takes no descriptor. */
static int fail_to_open(const char *path, const struct loss_record *record, struct error *error)
{
	int errnum = errno, rc = fail(error, EIO, "Cannot create %s: %m.", path);

	if ((errnum == EMFILE || errnum == ENFILE) && record->cause != BDEV_LOSS_NONE &&
	    truncate(path, RECORD_BYTES - 1))
		log_error("Cannot mark %s: %m", path);
	return rc;
}

/* Returns a descriptor or -errno. The last other user may remove the file before we lock it. */
static int open_locked(struct loss_file *file, const struct loss_record *record,
		       struct error *error)
{
	for (;;) {
		char *copy = xstrdup(file->path);
		int fd, rc = make_folders(dirname(copy), error);
		struct stat status = { .st_nlink = 1 };

		free(copy);
		if (rc)
			return rc;
		fd = open(file->path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
		if (fd < 0)
			return fail_to_open(file->path, record, error);
		flock(fd, LOCK_SH);
		fstat(fd, &status);
		if (status.st_nlink) {
			join_users(file, status.st_ino);
			return fd;
		}
		close(fd);
	}
}

int loss_record_write(struct loss_file *file, const struct loss_record *record, bool durable,
		      struct error *error)
{
	char text[RECORD_BYTES + 1];
	int fd = open_locked(file, record, error), rc = 0;

	if (fd < 0)
		return fd;
	format(text, record);
	if (pwrite(fd, text, RECORD_BYTES, 0) != RECORD_BYTES || ftruncate(fd, RECORD_BYTES) ||
	    (durable && (fsync(fd) || !sync_parent_folder(file->path))))
		rc = fail(error, EIO, "Cannot write %s: %m.", file->path);
	close(fd);
	return rc;
}

void loss_record_remove(const struct loss_file *file)
{
	int fd = file->used ? open(file->path, O_RDWR | O_CLOEXEC) : -1;
	struct loss_record record;

	if (fd < 0)
		return;
	if (flock(fd, LOCK_EX) == 0 && !leave_users(file) && read_from(fd, &record) &&
	    record.cause == BDEV_LOSS_NONE)
		unlink(file->path);
	close(fd);
}
