/* How daemons with one state folder find and exclude each other: by locks on files in it. */
#include <fcntl.h>
#include <isa-l/crc64.h>
#include <pthread.h>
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

/* ---- Presence: a shared lock on one byte for each disk, all through one descriptor ---- */

#define PRESENCE_FILE "presence.lock"

static struct {
	pthread_mutex_t mutex;
	int fd; /* open while there are disks */
	int disk_count;
} presence = { PTHREAD_MUTEX_INITIALIZER, -1, 0 };

/* Returns the type that fcntl() leaves. */
static int lock_byte(const uuid_t disk, int command, short type, struct error *error)
{
	struct flock lock = byte_of(disk, type);
	int rc;

	pthread_mutex_lock(&presence.mutex);
	if (presence.fd < 0) /* this also works in a folder that has become read-only */
		presence.fd = scsi_state_open(PRESENCE_FILE, O_RDONLY, error);
	rc = MIN(presence.fd, 0);
	if (rc == 0 && fcntl(presence.fd, command, &lock))
		rc = fail(error, EIO, LOCK_FAILED, PRESENCE_FILE);
	if (command == F_OFD_SETLK && (rc == 0 || type == F_UNLCK))
		presence.disk_count += type == F_UNLCK ? -1 : 1;
	if (presence.disk_count == 0 && presence.fd >= 0) {
		close(presence.fd);
		presence.fd = -1;
	}
	pthread_mutex_unlock(&presence.mutex);
	return rc ? rc : lock.l_type;
}

int scsi_state_set_present(const uuid_t disk, bool present, struct error *error)
{
	int type = lock_byte(disk, F_OFD_SETLK, present ? F_RDLCK : F_UNLCK, error);

	return MIN(type, 0);
}

int scsi_state_check_alone(const uuid_t disk, struct error *error)
{
	int type = lock_byte(disk, F_OFD_GETLK, F_WRLCK, error);

	if (type < 0 || type == F_UNLCK)
		return MIN(type, 0);
	return fail(error, EBUSY,
		    "Another daemon is running a VM on this disk, and would not shut it out. Serve "
		    "all of the disk's VMs from one daemon.");
}
