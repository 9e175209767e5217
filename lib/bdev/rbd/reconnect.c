/*
 * A disk that may have missed a fence is suspended. Its requests go back to their reactors and come
 * again, until its logical units have reloaded and cancelled those that are now forbidden.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rbd.h"

#define RETRY_US (500 * 1000)

void ceph_use(struct ceph_disk *disk)
{
	pthread_rwlock_rdlock(&disk->connection_lock);
}

int ceph_end_use(struct ceph_disk *disk, int rc)
{
	if (rc == -EBLOCKLISTED)
		ceph_suspend(disk, disk->resumptions, rc);
	pthread_rwlock_unlock(&disk->connection_lock);
	return rc == -EBLOCKLISTED && !disk->lease.loss ? -EAGAIN : rc;
}

/* ---- A new connection ---- */

struct barrier {
	struct message message;
	atomic_bool passed;
};

static void pass_barrier(struct message *message)
{
	struct barrier *barrier = container_of(message, struct barrier, message);

	barrier->passed = true;
	control_wake(barrier);
}

/* Afterwards the submitter has seen that the disk is suspended, and calls librbd no more. */
static void await_submitter(struct ceph_disk *disk)
{
	struct barrier barrier = { 0 };

	workqueue_post(&disk->submitter, &barrier.message, pass_barrier);
	control_lock();
	control_wait(&barrier, barrier.passed);
	control_unlock();
}

#define SWAP(a, b)                                                                                 \
	do {                                                                                       \
		typeof(a) was = (a);                                                               \
		(a) = (b);                                                                         \
		(b) = was;                                                                         \
	} while (0)

static void swap_connections(struct ceph_disk *disk, struct ceph_disk *other)
{
	pthread_rwlock_wrlock(&disk->connection_lock);
	SWAP(disk->cluster, other->cluster);
	SWAP(disk->pool, other->pool);
	SWAP(disk->image, other->image);
	SWAP(disk->enrolled, other->enrolled);
	SWAP(disk->watched, other->watched);
	SWAP(disk->watch, other->watch);
	disk->lease.renewed_ns = other->lease.renewed_ns;
	disk->lease.searched_epoch = other->lease.searched_epoch;
	pthread_rwlock_unlock(&disk->connection_lock);
}

/* By its numbers, as it may have been renamed. */
static int open_again(struct ceph_disk *disk, struct ceph_disk *fresh, struct error *error)
{
	int rc = ceph_connect(disk->access, &fresh->cluster, error);

	if (rc)
		return rc;
	rc = libceph.rados_ioctx_create2(fresh->cluster, libceph.rados_ioctx_get_id(disk->pool),
					 &fresh->pool);
	if (rc == 0) {
		libceph.rados_set_pool_full_try(fresh->pool);
		rc = libceph.rbd_open_by_id(fresh->pool, disk->image_id, &fresh->image, NULL);
	}
	return rc ? ceph_failure(disk, "open", rc, error) : 0;
}

/* Whoever else has blocklisted the disk, even for a while, means it to stay out. */
static int check_welcome(struct ceph_disk *disk, struct ceph_disk *fresh, struct error *error)
{
	int rc = ceph_members_were_cut_off(disk, fresh) ?: -EBLOCKLISTED;

	if (rc > 0)
		rc = ceph_search_blocklists(disk, fresh->cluster, true);
	return rc ? ceph_failure(disk, "find out who has blocklisted this user of", rc, error) : 0;
}

static bool is_final(int rc)
{
	return rc == -EBLOCKLISTED || rc == -ENODATA || rc == -ENOENT;
}

/* Closing the old connection ends every request that it still has. */
static int reconnect(struct ceph_disk *disk, struct error *error)
{
	struct ceph_disk *other = xalloc(sizeof(*other));
	int rc;

	memcpy(other->bdev.name, disk->bdev.name, NAME_BYTES);
	other->spec = disk->spec;
	other->header = disk->header;
	other->timeout_s = disk->timeout_s;
	ceph_lease_init(other);
	rc = open_again(disk, other, error) ?: ceph_skip_old_blocklists(other, error);
	rc = rc ?: check_welcome(disk, other, error);
	if (rc == 0 && !disk->bdev.read_only)
		rc = ceph_enrol_writer(other, error);
	if (rc == 0) {
		ceph_set_timeout(other->cluster, 0);
		await_submitter(disk);
		swap_connections(disk, other);
		ceph_set_timeout(other->cluster, disk->timeout_s);
		ceph_members_unwatch(disk, other);
		if (!disk->bdev.read_only)
			ceph_follow_image(disk);
		log_notice("%s: has a new connection to %s, as another daemon blocklisted the last "
			   "one to enforce a reservation",
			   disk->bdev.name, disk->spec);
	}
	ceph_disconnect(other);
	free(other);
	return rc;
}

/* ---- Resuming ---- */

static int read_stamp(struct ceph_disk *disk)
{
	char stamp[CEPH_STAMP_BYTES];
	int rc = libceph.rados_getxattr(disk->pool, disk->header, CEPH_STAMP, stamp, sizeof(stamp));

	memset(disk->stamp, 0, sizeof(disk->stamp));
	memcpy(disk->stamp, stamp, MAX(rc, 0));
	return rc == -ENODATA ? 0 : MIN(rc, 0);
}

static int try_to_resume(struct ceph_disk *disk, bool *is_connected)
{
	struct error error;
	int rc = 0;

	pthread_mutex_lock(&disk->members_mutex);
	if (disk->unheld) {
		await_submitter(disk);
		rc = read_stamp(disk);
	} else if (!*is_connected) {
		rc = reconnect(disk, &error);
		*is_connected = rc == 0;
		if (rc && !is_final(rc))
			log_error("%s: its I/O waits. %s", disk->bdev.name, error.text);
	}
	if (rc == 0 && (rc = ceph_members_rejoin(disk)) == -EAGAIN)
		*is_connected = false;
	pthread_mutex_unlock(&disk->members_mutex);
	return rc;
}

static void resume(struct message *message)
{
	struct ceph_disk *disk = container_of(message, struct ceph_disk, lease.resume_message);
	bool is_connected = false;
	int rc;

	while ((rc = try_to_resume(disk, &is_connected)) && !is_final(rc) && !disk->lease.ending)
		usleep(RETRY_US);
	if (rc) {
		ceph_lose_image(disk, rc);
		return;
	}
	disk->resumptions++;
	disk->lease.suspended = false;
}

void ceph_suspend(struct ceph_disk *disk, unsigned resumptions, int cause)
{
	if (resumptions != disk->resumptions || disk->lease.suspended)
		return;
	if (cause != -ESTALE && (disk->unheld || !disk->member_count))
		ceph_lose_image(disk, cause);
	else if (!atomic_exchange(&disk->lease.suspended, true))
		workqueue_post(&disk->events, &disk->lease.resume_message, resume);
}
