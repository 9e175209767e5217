/* What the parts of the rbd driver share. */
#pragma once

#include "bdev/driver.h"
#include "library.h"
#include "vscsi/bdev/rbd.h"

/* The most that every librbd compares and writes at once. */
#define CEPH_COMPARE_BYTES 512

#define EBLOCKLISTED ESHUTDOWN

struct ceph_lease {
	_Atomic uint64_t renewed_ns;
	_Atomic int loss; /* the -errno for which the disk has failed for good, or 0 */
	atomic_bool ending;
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
	rados_t cluster;
	rados_ioctx_t pool;
	rbd_image_t image;
	char image_id[64];
	char *header; /* the object's name */
	bool unheld;  /* opened with no watch, so Ceph lets it be removed */
	struct ceph_lease lease;
	uuid_t image_uuid; /* derived, even where the device was given another */

	bool claimed;  /* Control */
	bool enrolled; /* as a writer, in the cluster */
	LIST_ENTRY(ceph_disk) claims;

	bool watched;
	uint64_t watch;
	atomic_bool changed; /* `change` is on its way to `events` */
	struct message change;
	struct workqueue events;
	struct refcount refs;

	alignas(CACHE_LINE) struct workqueue submitter;
};

static inline struct ceph_disk *ceph_disk_of(struct bdev *bdev)
{
	return container_of(bdev, struct ceph_disk, bdev);
}

/* ---- rbd_cluster.c. These block, so they run without the control lock. ---- */

/* The connection starts with the time-out of `access`. */
int ceph_connect(const struct ceph_access *access, rados_t *cluster, struct error *error);

/* For requests to OSDs from now on. With 0 they wait for as long as it takes. */
void ceph_set_timeout(rados_t cluster, unsigned seconds);

/* Fails if the image or its pool overrides a setting that the driver depends on. */
int ceph_check_overrides(const struct ceph_disk *disk, struct error *error);

/* "Cannot <action> <spec>: <cause and cure>", for a negative result of the libraries. */
int ceph_failure(const struct ceph_disk *disk, const char *action, int rc, struct error *error);

/* ---- rbd_writers.c. These block too. ---- */

/* Shuts out this daemon's dead predecessors, and records the disk's connection for a successor. */
int ceph_enrol_writer(struct ceph_disk *disk, struct error *error);
void ceph_withdraw_writer(struct ceph_disk *disk);

/* ---- rbd_lease.c ---- */

void ceph_lease_init(struct ceph_disk *disk);			   /* before it connects */
int ceph_lease_start(struct ceph_disk *disk, struct error *error); /* Control */
void ceph_lease_stop(struct ceph_disk *disk);			   /* Control, waits */

/* Blocks until requests may go to Ceph. Returns the lease's `loss` if they never may again. */
int ceph_lease_await(struct ceph_disk *disk);

/* From any thread. Fails the disk for good. */
void ceph_lose_image(struct ceph_disk *disk, int cause);

/* ---- rbd_blocklist.c ---- */

/* Blocks. For a new writer: what befell its host before does not concern it. */
int ceph_skip_old_blocklists(struct ceph_disk *disk, struct error *error);

/* Blocks. -EBLOCKLISTED if the disk has been at any time since, or -ENODATA if nobody knows. */
int ceph_search_blocklists(struct ceph_disk *disk, time_t since);

/* ---- rbd_queue.c ---- */

void *ceph_open_queue(struct bdev *bdev, unsigned reactor, struct error *error);
const struct bdev_progress *ceph_progress(void *queue);
enum bdev_result ceph_submit(void *opaque, struct bdev_io *io);

extern const struct bdev_mark_ops ceph_mark_ops;
