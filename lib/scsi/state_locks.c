/* How daemons with one state folder find and exclude each other: by locks on files in it. */
#include <fcntl.h>
#include <isa-l/crc64.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/file.h>
#include <unistd.h>

#include "state.h"

#define LOCK_FAILED "Cannot lock %s in the state folder: %m."

/* Daemons of every version must choose the same byte. */
static struct flock byte_of(const uuid_t disk, short type)
{
	return (struct flock){
		.l_type = type,
		.l_start = (off_t)(crc64_ecma_refl(0, disk, sizeof(uuid_t)) >> 2),
		.l_len = 1,
	};
}

/* ---- Saves. Each disk has a byte, so one whose storage hangs holds up no other. ---- */

#define SAVES_FILE "saves.lock"

/* Version 0.1.0 locks the whole of this one instead. */
#define FOLDER_FILE "reservations.lock"

int scsi_state_lock(const uuid_t disk, struct scsi_state_lock *lock, struct error *error)
{
	struct flock byte = byte_of(disk, F_WRLCK);
	int rc;

	lock->folder_fd = scsi_state_open(FOLDER_FILE, O_RDWR, error);
	lock->disk_fd =
		lock->folder_fd < 0 ? lock->folder_fd : scsi_state_open(SAVES_FILE, O_RDWR, error);
	rc = MIN(lock->disk_fd, 0);
	if (rc == 0 && TEMP_FAILURE_RETRY(flock(lock->folder_fd, LOCK_SH)))
		rc = fail(error, EIO, LOCK_FAILED, FOLDER_FILE);
	if (rc == 0 && TEMP_FAILURE_RETRY(fcntl(lock->disk_fd, F_OFD_SETLKW, &byte)))
		rc = fail(error, EIO, LOCK_FAILED, SAVES_FILE);
	if (rc)
		scsi_state_unlock(lock);
	return rc;
}

void scsi_state_unlock(struct scsi_state_lock *lock)
{
	close_if_open(lock->disk_fd);
	close_if_open(lock->folder_fd);
}

void scsi_state_await_saves(const uuid_t disk)
{
	struct scsi_state_lock lock;

	if (scsi_state_exists(disk) && scsi_state_lock(disk, &lock, NULL) == 0)
		scsi_state_unlock(&lock);
}

/* ---- Presence: a shared lock on one byte for each disk ---- */

/*
 * The kernel keeps a file's locks in one list, so thousands take quadratic time. A daemon's first
 * disks go in the file that every version looks in, and the rest are spread over more.
 */
#define FIRST_FILE_DISKS 1024
#define MORE_FILES	 64

struct presence_file {
	int fd; /* open while it has disks */
	unsigned disk_count;
};

static pthread_mutex_t presence_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct presence_file first_file, more_files[MORE_FILES];
static off_t bytes_in_first_file[FIRST_FILE_DISKS];

static struct presence_file *later_file_of(const uuid_t disk)
{
	return &more_files[byte_of(disk, F_UNLCK).l_start % MORE_FILES];
}

/* Returns the type that fcntl() leaves. */
static int lock_byte(struct presence_file *file, const uuid_t disk, int command, short type,
		     struct error *error)
{
	struct flock lock = byte_of(disk, type);
	char name[40] = "presence.lock";
	int rc;

	if (file != &first_file)
		snprintf(name, sizeof(name), "presence-%td.lock", file - more_files);
	if (!file->disk_count) /* this also works in a folder that has become read-only */
		file->fd = scsi_state_open(name, O_RDONLY, error);
	rc = MIN(file->fd, 0);
	if (rc == 0 && fcntl(file->fd, command, &lock))
		rc = fail(error, EIO, LOCK_FAILED, name);
	if (command == F_OFD_SETLK && (rc == 0 || type == F_UNLCK))
		file->disk_count += type == F_UNLCK ? -1 : 1;
	if (!file->disk_count)
		close_if_open(file->fd);
	return rc ? rc : lock.l_type;
}

static int arrive(const uuid_t disk, struct error *error)
{
	if (first_file.disk_count == FIRST_FILE_DISKS)
		return lock_byte(later_file_of(disk), disk, F_OFD_SETLK, F_RDLCK, error);
	bytes_in_first_file[first_file.disk_count] = byte_of(disk, F_RDLCK).l_start;
	return lock_byte(&first_file, disk, F_OFD_SETLK, F_RDLCK, error);
}

static int depart(const uuid_t disk, struct error *error)
{
	off_t byte = byte_of(disk, F_UNLCK).l_start;

	for (unsigned i = 0; i < first_file.disk_count; i++) {
		if (bytes_in_first_file[i] == byte) {
			bytes_in_first_file[i] = bytes_in_first_file[first_file.disk_count - 1];
			return lock_byte(&first_file, disk, F_OFD_SETLK, F_UNLCK, error);
		}
	}
	return lock_byte(later_file_of(disk), disk, F_OFD_SETLK, F_UNLCK, error);
}

int scsi_state_set_present(const uuid_t disk, bool present, struct error *error)
{
	int type;

	pthread_mutex_lock(&presence_mutex);
	type = present ? arrive(disk, error) : depart(disk, error);
	pthread_mutex_unlock(&presence_mutex);
	return MIN(type, 0);
}

int scsi_state_check_alone(const uuid_t disk, struct error *error)
{
	int type;

	pthread_mutex_lock(&presence_mutex);
	type = lock_byte(&first_file, disk, F_OFD_GETLK, F_WRLCK, error);
	if (type == F_UNLCK)
		type = lock_byte(later_file_of(disk), disk, F_OFD_GETLK, F_WRLCK, error);
	pthread_mutex_unlock(&presence_mutex);
	if (type < 0 || type == F_UNLCK)
		return MIN(type, 0);
	return fail(error, EBUSY,
		    "Another daemon is running a VM on this disk, and would not shut it out. Serve "
		    "all of the disk's VMs from one daemon.");
}
