/*
 * The record is one line: "1 <cause> <boot ID> <power cycles>". It is written when the storage is
 * opened, and always has the same length. So a mark overwrites it in place, within one sector, and
 * needs neither free space nor a free descriptor.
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

/* Another user of the storage may remove the file just before we lock it. */
static int keep_open(struct loss_file *file, struct error *error)
{
	struct stat status;

	while (file->fd < 0 || (fstat(file->fd, &status) == 0 && status.st_nlink == 0)) {
		char *copy = xstrdup(file->path);
		int rc = make_folders(dirname(copy), error);

		free(copy);
		if (rc)
			return rc;
		close_if_open(file->fd);
		file->fd = open(file->path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
		if (file->fd < 0)
			return fail(error, EIO, "Cannot create %s: %m.", file->path);
		flock(file->fd, LOCK_SH);
	}
	return 0;
}

int loss_record_write(struct loss_file *file, const struct loss_record *record, bool durable,
		      struct error *error)
{
	char text[RECORD_BYTES + 1];
	int rc = keep_open(file, error);

	if (rc)
		return rc;
	format(text, record);
	if (pwrite(file->fd, text, RECORD_BYTES, 0) != RECORD_BYTES ||
	    ftruncate(file->fd, RECORD_BYTES) ||
	    (durable && (fsync(file->fd) || !sync_parent_folder(file->path))))
		return fail(error, EIO, "Cannot write %s: %m.", file->path);
	return 0;
}

void loss_record_remove(const struct loss_file *file)
{
	struct loss_record record;

	if (file->fd >= 0 && flock(file->fd, LOCK_EX | LOCK_NB) == 0 &&
	    read_from(file->fd, &record) && record.cause == BDEV_LOSS_NONE)
		unlink(file->path);
}
