/* What the parts of the rbd driver share. */
#pragma once

#include "driver.h"
#include "rbd_library.h"
#include "vscsi/ceph.h"

/* The most that every librbd compares and writes at once. */
#define CEPH_COMPARE_BYTES 512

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
	uuid_t image_uuid; /* derived, even where the device was given another */

	bool claimed;  /* Control */
	bool enrolled; /* as a writer, in the cluster */
	LIST_ENTRY(ceph_disk) claims;

	bool watched;
	uint64_t watch;
	atomic_bool changed; /* `change` is on its way to `follower` */
	struct message change;
	struct strand follower;
	unsigned resizes; /* under way; Control */

	alignas(CACHE_LINE) struct strand submitter;
};

static inline struct ceph_disk *ceph_disk_of(struct bdev *bdev)
{
	return container_of(bdev, struct ceph_disk, bdev);
}

/* ---- rbd_cluster.c. These block, so they run without the control lock. ---- */

/* The connection starts with the time-out of `access`. */
int ceph_connect(const struct ceph_access *access, rados_t *cluster, struct error *error);

/* For requests from now on. With 0 they wait for as long as it takes. */
void ceph_set_timeout(rados_t cluster, unsigned seconds);

/* Fails if the image or its pool overrides a setting that the driver depends on. */
int ceph_check_overrides(const struct ceph_disk *disk, struct error *error);

/* "Cannot <action> <spec>: <cause and cure>", for a negative result of the libraries. */
int ceph_failure(const struct ceph_disk *disk, const char *action, int rc, struct error *error);

/* ---- rbd_writers.c. These block too. ---- */

/* Shuts out this daemon's dead predecessors, and records the disk's connection for a successor. */
int ceph_enrol_writer(struct ceph_disk *disk, struct error *error);
void ceph_withdraw_writer(struct ceph_disk *disk);

/* ---- rbd_queue.c ---- */

void *ceph_open_queue(struct bdev *bdev, unsigned reactor, struct error *error);
enum bdev_result ceph_submit(void *opaque, struct bdev_io *io);
