/* What the parts of the rbd driver share. */
#pragma once

#include <pthread.h>

#include "bdev/driver.h"
#include "library.h"
#include "vscsi/bdev/rbd.h"

/* The most that every librbd compares and writes at once. */
#define CEPH_COMPARE_BYTES 512

#define EBLOCKLISTED ESHUTDOWN
#define ESUSPENDED   ENOLINK /* of a request, which must come again */

/* Stored: locks on the image's header, and an attribute that changes with any unit's record. */
#define CEPH_WRITERS_LOCK "vscsid.writers.2"
#define CEPH_MEMBERS_LOCK "vscsid.members"
#define CEPH_STAMP	  "vscsid.stamp"
#define CEPH_STAMP_BYTES  (UUID_STR_LEN - 1)

/* A frozen daemon sends the writes that librbd already had whenever it thaws. An entry
 * in the blocklist cannot be prolonged. */
#define CEPH_BLOCKLIST_SILENT_S (365 * 24 * 3600)
#define CEPH_BLOCKLIST_DEAD_S	(30 * 24 * 3600)

struct ceph_lease {
	_Atomic uint64_t renewed_ns;
	_Atomic int loss; /* the -errno for which the disk has failed for good, or 0 */
	atomic_bool ending;
	atomic_bool suspended; /* see reconnect.c */
	struct message resume_message;
	atomic_bool has_written; /* since the last renewal; only with `has_exclusive_lock` */
	bool was_busy;		 /* Control; at the last tick */
	unsigned checks_owed;	 /* Control; of the owner */
	_Atomic uint64_t owner_checked_ns;
	int64_t searched_epoch; /* no OSD map up to this one has blocklisted the disk */
	struct message loss_message;
	struct periodic *renewer;
};

/*
 * Each disk has a connection of its own. Ceph throttles and blocklists whole connections, so a
 * shared one would spread one disk's trouble to the others.
 */
struct ceph_disk {
	struct bdev bdev;
	char *spec; /* "pool/image", for messages */
	unsigned timeout_s;
	struct ceph_access *access;
	pthread_rwlock_t connection_lock; /* see ceph_use() */
	_Atomic unsigned resumptions;
	rados_t cluster;
	rados_ioctx_t pool;
	rbd_image_t image;
	char image_id[64];
	char *header;			  /* the object's name */
	bool unheld;			  /* opened with no watch, so Ceph lets it be removed */
	char stamp[CEPH_STAMP_BYTES + 1]; /* if `unheld`: the one that its units have seen */
	bool has_exclusive_lock;	  /* the feature */
	struct ceph_lease lease;
	uuid_t image_uuid; /* derived, even where the device was given another */

	bool claimed;  /* Control */
	bool enrolled; /* as a writer, in the cluster */
	LIST_ENTRY(ceph_disk) claims;

	pthread_mutex_t members_mutex; /* before `connection_lock` and the control lock */
	LIST_HEAD(, ceph_member) members;
	_Atomic unsigned member_count;

	bool watched;
	uint64_t watch;
	atomic_bool changed; /* `change` is on its way to `events` */
	struct message change;
	struct workqueue events;
	struct workqueue queries; /* of extents, which take long */
	struct refcount refs;

	alignas(CACHE_LINE) struct workqueue submitter;
};

static inline struct ceph_disk *ceph_disk_of(struct bdev *bdev)
{
	return container_of(bdev, struct ceph_disk, bdev);
}

/* ---- rbd.c. These block. ---- */

void ceph_follow_image(struct ceph_disk *disk); /* as it grows */
void ceph_disconnect(struct ceph_disk *disk);

/* ---- cluster.c. These block, so they run without the control lock. ---- */

/* The connection starts with the time-out of `access`. */
int ceph_connect(const struct ceph_access *access, rados_t *cluster, struct error *error);

struct ceph_access *ceph_copy_access(const struct ceph_access *access);
void ceph_free_access(struct ceph_access *access);

/* For requests to OSDs from now on. With 0 they wait for as long as it takes. */
void ceph_set_timeout(rados_t cluster, unsigned seconds);

/* Fails if the image or its pool overrides a setting that the driver depends on. */
int ceph_check_overrides(const struct ceph_disk *disk, struct error *error);

/* "Cannot <action> <spec>: <cause and cure>", for a negative result of the libraries. */
int ceph_failure(const struct ceph_disk *disk, const char *action, int rc, struct error *error);

/* ---- impatient.c. These give up after the disk's time-out, so that the daemon can stop. ---- */

int ceph_remove_attribute_soon(struct ceph_disk *disk, const char *name);
void ceph_unlock_soon(struct ceph_disk *disk, const char *lock, const char *cookie);
void ceph_unwatch_soon(struct ceph_disk *disk, uint64_t watch); /* no callback runs afterwards */

/* ---- locks.c. These block too. ---- */

struct ceph_locker {
	const char *client, *cookie, *address;
};

struct ceph_lockers {
	struct ceph_locker *all; /* and then one with no client */
	unsigned count;
	char *text;
};

struct ceph_acks {
	struct notify_ack_t *all;
	size_t count;
	struct notify_timeout_t *silent;
};

/* Free the results of these two, also after a failure. */
int ceph_list_lockers(struct ceph_disk *disk, const char *lock, struct ceph_lockers *lockers);
int ceph_notify(struct ceph_disk *disk, const void *payload, size_t bytes, uint64_t timeout_ms,
		struct ceph_acks *acks);
void ceph_free_lockers(struct ceph_lockers *lockers);
void ceph_free_acks(struct ceph_acks *acks);

bool ceph_is_among(const struct ceph_locker *locker, const struct ceph_lockers *lockers);
bool ceph_is_client(const char *client, uint64_t instance_id);
bool ceph_is_us(struct ceph_disk *disk, const char *client);
int ceph_lock(struct ceph_disk *disk, const char *lock, const char *cookie, const char *tag);
int ceph_break_lock(struct ceph_disk *disk, const char *lock, const struct ceph_locker *locker);
int ceph_forget_client(struct ceph_disk *disk, const char *client); /* once it is blocklisted */

/* ---- writers.c. These block too. ---- */

/* Shuts out this daemon's dead predecessors, and records the disk's connection for a successor. */
int ceph_enrol_writer(struct ceph_disk *disk, struct error *error);
void ceph_withdraw_writer(struct ceph_disk *disk);

/* 1 if the client has librbd's exclusive lock, 0 if not, or -errno. */
int ceph_is_owner(struct ceph_disk *disk, const char *client);

/* Blocklists the owner of librbd's exclusive lock, if that is another daemon and is silent. */
int ceph_check_owner(struct ceph_disk *disk, uint64_t patience_ms);

/* Keeps version 0.1.0 from opening the image for writing. -EBUSY if it has. */
int ceph_bar_old_writers(struct ceph_disk *disk, const char *fence, struct error *error);
void ceph_admit_old_writers(struct ceph_disk *disk, const char *fence);

/* ---- members.c. These block too, and all but the first need `members_mutex`. ---- */

void ceph_tend_members(struct ceph_disk *disk); /* reloads those that have no watch */
int ceph_members_were_cut_off(struct ceph_disk *disk, struct ceph_disk *fresh); /* or -errno */
void ceph_members_unwatch(struct ceph_disk *disk, struct ceph_disk *old);
int ceph_members_rejoin(struct ceph_disk *disk);

/* ---- reconnect.c ---- */

/*
 * Between these two the connection is not replaced. Only the submitter needs neither. The second
 * returns `rc`, or -EAGAIN if that shows that the disk must reconnect.
 */
void ceph_use(struct ceph_disk *disk);
int ceph_end_use(struct ceph_disk *disk, int rc);

/*
 * From any thread. The `cause` is -EBLOCKLISTED, or -ESTALE for a stamp that has changed. It was
 * found when the disk had had that many `resumptions`.
 */
void ceph_suspend(struct ceph_disk *disk, unsigned resumptions, int cause);

/* ---- lease.c ---- */

uint64_t ceph_lease_ns(const struct ceph_disk *disk);
bool ceph_lease_holds(const struct ceph_disk *disk);
time_t ceph_lease_renewed_at(const struct ceph_disk *disk);

void ceph_lease_init(struct ceph_disk *disk);			   /* before it connects */
int ceph_lease_start(struct ceph_disk *disk, struct error *error); /* Control */
void ceph_lease_stop(struct ceph_disk *disk);			   /* Control, waits */

/* Blocks until requests may go to Ceph. Returns -ESUSPENDED or the lease's `loss` if not. */
int ceph_lease_await(struct ceph_disk *disk);
int ceph_lease_await_write(struct ceph_disk *disk); /* for an image with the exclusive lock */

/* From any thread. Fails the disk for good. */
void ceph_lose_image(struct ceph_disk *disk, int cause);

/* ---- blocklist.c ---- */

/* Blocks. Our requests then carry the new map's epoch, and an OSD serves none until it has that. */
int ceph_blocklist(struct ceph_disk *disk, const char *address, uint32_t seconds);
int ceph_is_blocklisted(struct ceph_disk *disk, const char *address); /* blocks; 1, 0 or -errno */

/* Blocks. For a new connection: what befell its host before does not concern it. */
int ceph_skip_old_blocklists(struct ceph_disk *disk, struct error *error);

/*
 * Blocks. -EBLOCKLISTED if the disk has been at any time since its lease was renewed, or -ENODATA
 * if nobody knows. If it `was_cut_off`, the entry that a daemon made for that does not count.
 */
int ceph_search_blocklists(struct ceph_disk *disk, rados_t through, bool was_cut_off);

/* ---- extent.c ---- */

enum bdev_result ceph_query_extent(struct ceph_disk *disk, struct bdev_io *io); /* on a reactor */

/* ---- queue.c ---- */

void ceph_tick(struct bdev *bdev);
void *ceph_open_queue(struct bdev *bdev, unsigned reactor, struct error *error);
const struct bdev_progress *ceph_progress(void *queue);
enum bdev_result ceph_submit(void *opaque, struct bdev_io *io);

extern const struct bdev_mark_ops ceph_mark_ops;
extern const struct bdev_record_ops ceph_record_ops;
