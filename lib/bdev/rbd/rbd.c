/* The rbd driver: creating, growing and destroying its disks. */
#include "rbd.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/marks.h"

/* librbd starts on every object of a request at once. */
#define MOST_REQUEST_BYTES (64 * MiB)

/* Disks that write, from before they enrol until they have closed. */
static LIST_HEAD(, ceph_disk) writers;

/* ---- Size ---- */

/* Control, waits. */
static int follow_size(struct ceph_disk *disk, struct error *error)
{
	struct bdev *bdev = &disk->bdev;
	uint64_t blocks_before = bdev->nblocks, bytes, nblocks;
	int rc;

	WITHOUT_CONTROL_LOCK(ceph_use(disk);
			     rc = ceph_end_use(disk, libceph.rbd_get_size(disk->image, &bytes)));
	if (rc)
		return ceph_failure(disk, "find the size of", rc, error);
	nblocks = bytes / bdev->block_size;
	if (nblocks < blocks_before)
		return fail(error, EINVAL, "%s has shrunk, so requests beyond its end fail.",
			    disk->spec);
	if (nblocks <= bdev->nblocks || bdev_find(bdev->name, NULL) != bdev)
		return 0;
	return bdev_resize(bdev, nblocks, error);
}

static void follow_change(struct message *message)
{
	struct ceph_disk *disk = container_of(message, struct ceph_disk, change);
	struct error error;

	disk->changed = false;
	control_lock();
	if (follow_size(disk, &error))
		log_error("%s: %s", disk->bdev.name, error.text);
	control_unlock();
}

/* On a thread of librbd's, whenever anyone changes the image's header. */
static void note_change(void *arg)
{
	struct ceph_disk *disk = arg;

	if (!atomic_exchange(&disk->changed, true))
		workqueue_post(&disk->events, &disk->change, follow_change);
}

static void watch_size(struct ceph_disk *disk)
{
	disk->watched = libceph.rbd_update_watch(disk->image, &disk->watch, note_change, disk) == 0;
}

void ceph_follow_image(struct ceph_disk *disk)
{
	watch_size(disk);
	note_change(disk);
}

static int ignore_progress(uint64_t done, uint64_t total, void *arg)
{
	return 0;
}

int bdev_rbd_resize(struct bdev *bdev, uint64_t bytes, struct error *error)
{
	struct ceph_disk *disk = ceph_disk_of(bdev);
	int rc;

	if (bdev->read_only)
		return fail(error, EROFS, "'%s' is read-only, so it cannot resize its image.",
			    bdev->name);
	refcount_get(&disk->refs);
	control_unlock();
	ceph_use(disk);
	rc = ceph_end_use(disk,
			  libceph.rbd_resize2(disk->image, bytes, false, ignore_progress, NULL));
	control_lock();
	if (rc == -EINVAL)
		error_set(error,
			  "%s cannot have %" PRIu64
			  " MiB. It can only grow, as a guest may have data "
			  "anywhere on it, and only as far as Ceph allows.",
			  disk->spec, bytes / MiB);
	else
		rc = rc ? ceph_failure(disk, "resize", rc, error) : follow_size(disk, error);
	refcount_put(&disk->refs);
	return rc;
}

/* ---- Closing ---- */

static void stop_following(struct ceph_disk *disk)
{
	if (disk->watched)
		libceph.rbd_update_unwatch(disk->image, disk->watch);
	disk->watched = false;
}

void ceph_disconnect(struct ceph_disk *disk)
{
	if (!disk->cluster)
		return;
	stop_following(disk);
	ceph_set_timeout(disk->cluster, disk->timeout_s);
	if (disk->image)
		libceph.rbd_close(disk->image);
	if (disk->enrolled)
		ceph_withdraw_writer(disk);
	if (disk->pool)
		libceph.rados_ioctx_destroy(disk->pool);
	libceph.rados_shutdown(disk->cluster);
}

static void destroy(struct bdev *bdev)
{
	struct ceph_disk *disk = ceph_disk_of(bdev);

	ceph_lease_stop(disk);
	refcount_drain(&disk->refs);
	workqueue_drain(&disk->queries);
	if (disk->lease.suspended) /* it may be replacing the connection */
		workqueue_drain(&disk->events);
	WITHOUT_CONTROL_LOCK(stop_following(disk));
	/* In this order, as the first may post to the second. */
	workqueue_drain(&disk->submitter);
	workqueue_drain(&disk->events);
	WITHOUT_CONTROL_LOCK(ceph_disconnect(disk));
	if (disk->claimed)
		LIST_REMOVE(disk, claims);
	ceph_free_access(disk->access);
	free(disk->header);
	free(disk->spec);
	free(disk);
}

static const struct bdev_driver driver = {
	.name = "rbd",
	.product = "Ceph Rbd Disk",
	.submit = ceph_submit,
	.open_queue = ceph_open_queue,
	.close_queue = free,
	.progress = ceph_progress,
	.tick = ceph_tick,
	.full_timeout_s = BDEV_FULL_FOREVER, /* as Ceph's own clients wait */
	.marks = &ceph_mark_ops,
	.records = &ceph_record_ops,
	.destroy = destroy,
};

/* ---- Opening ---- */

static int open_image(struct ceph_disk *disk, const struct bdev_rbd_config *config,
		      struct error *error)
{
	int rc = libceph.rados_ioctx_create(disk->cluster, config->pool, &disk->pool);

	if (rc == -ENOENT)
		return fail(error, ENOENT, "Ceph has no pool '%s'. `ceph osd pool ls` lists them.",
			    config->pool);
	if (rc == 0) {
		/* Or in a full pool librados would hold back even discards, and opening itself. */
		libceph.rados_set_pool_full_try(disk->pool);
		rc = libceph.rbd_open(disk->pool, config->image, &disk->image, NULL);
		/* That watches the header, which a key that may only read cannot do. */
		disk->unheld = rc == -EPERM && config->read_only;
	}
	if (disk->unheld)
		rc = libceph.rbd_open_read_only(disk->pool, config->image, &disk->image, NULL);
	if (rc == -ENOENT)
		return fail(error, ENOENT, "Ceph has no image %s. Make it with `rbd create`.",
			    disk->spec);
	return rc ? ceph_failure(disk, "open", rc, error) : 0;
}

/* From numbers that no renaming changes. Guests store it, so the recipe must never change. */
static int identify(struct ceph_disk *disk, struct error *error)
{
	char fsid[UUID_STR_LEN];
	int rc = libceph.rbd_get_id(disk->image, disk->image_id, sizeof(disk->image_id));

	if (rc == -EINVAL)
		return fail(error, EINVAL,
			    "%s has Ceph's old image format 1. Convert it with `rbd migration`.",
			    disk->spec);
	if (rc == 0)
		rc = libceph.rados_cluster_fsid(disk->cluster, fsid, sizeof(fsid));
	if (rc < 0)
		return ceph_failure(disk, "identify", rc, error);
	bdev_derive_uuid(disk->image_uuid, NULL, "rbd %s %" PRId64 " %s", fsid,
			 libceph.rados_ioctx_get_id(disk->pool), disk->image_id);
	uuid_copy(disk->bdev.storage, disk->image_uuid);
	disk->header = xasprintf("rbd_header.%s", disk->image_id);
	return 0;
}

static int describe(struct ceph_disk *disk, struct error *error)
{
	struct bdev *bdev = &disk->bdev;
	uint64_t bytes = 0, stripe_bytes = 0, features = 0;
	int rc = libceph.rbd_get_size(disk->image, &bytes)
			 ?: libceph.rbd_get_stripe_unit(disk->image, &stripe_bytes)
 ?: libceph.rbd_get_features(disk->image, &features);

	if (rc)
		return ceph_failure(disk, "find the size of", rc, error);
	bdev->nblocks = bytes / bdev->block_size;
	disk->has_exclusive_lock = features & RBD_FEATURE_EXCLUSIVE_LOCK;
	bdev->numa_node = -1;
	bdev->can_unmap = bdev->unmap_zeroes = bdev->can_write_same = true;
	/* librbd aborts if a block's length from a mismatch reaches the next stripe unit. */
	bdev->compare = bdev->block_size == CEPH_COMPARE_BYTES && stripe_bytes > CEPH_COMPARE_BYTES
				? BDEV_COMPARE_BY_DEVICE
				: BDEV_COMPARE_NEVER;
	bdev->limits.max_blocks = MOST_REQUEST_BYTES / bdev->block_size;
	bdev->limits.max_unmap_blocks = bdev->limits.max_zero_blocks = bdev->limits.max_blocks;
	return bdev_check_geometry(bdev, error);
}

/* Control, waits. */
static int open_disk(struct ceph_disk *disk, const struct bdev_rbd_config *config,
		     struct error *error)
{
	int rc;

	control_unlock();
	ceph_lease_init(disk);
	rc = ceph_connect(config->access, &disk->cluster, error);
	rc = rc ?: open_image(disk, config, error);
	rc = rc ?: identify(disk, error);
	rc = rc ?: describe(disk, error);
	rc = rc ?: ceph_check_overrides(disk, error);
	if (rc == 0 && !disk->unheld)
		rc = ceph_skip_old_blocklists(disk, error);
	control_lock();
	uuid_copy(disk->bdev.uuid, uuid_is_null(config->uuid) ? disk->image_uuid : config->uuid);
	return rc;
}

/* Control, waits. Two disks on one image would each have their own locks and reservations. */
static int become_writer(struct ceph_disk *disk, struct error *error)
{
	struct ceph_disk *other;
	int rc;

	LIST_FOREACH(other, &writers, claims) {
		if (uuid_compare(other->image_uuid, disk->image_uuid) == 0)
			return fail(error, EBUSY,
				    "%s is in use by the block device '%s'. Use that one, or wait "
				    "until it is deleted.",
				    disk->spec, other->bdev.name);
	}
	LIST_INSERT_HEAD(&writers, disk, claims);
	disk->claimed = true;
	control_unlock();
	rc = ceph_enrol_writer(disk, error);
	if (rc == 0)
		watch_size(disk);
	control_lock();
	return rc;
}

/*
 * Control. The lease's thread needs the control lock, so it first runs once the disk is published.
 */
struct bdev *bdev_rbd_create(const struct bdev_rbd_config *config, struct error *error)
{
	struct ceph_disk *disk;
	int rc;

	if (bdev_check_unused(config->name, config->uuid, error))
		return NULL;
	disk = xalloc(sizeof(*disk));
	disk->bdev.driver = &driver;
	disk->bdev.block_size = config->block_size;
	disk->bdev.read_only = config->read_only;
	memccpy(disk->bdev.name, config->name, 0, NAME_BYTES);
	disk->spec = xasprintf("%s/%s", config->pool, config->image);
	disk->timeout_s = config->access->timeout_s;
	disk->access = ceph_copy_access(config->access);
	pthread_rwlock_init(&disk->connection_lock, NULL);
	pthread_mutex_init(&disk->members_mutex, NULL);

	rc = open_disk(disk, config, error);
	if (rc == 0 && !config->read_only)
		rc = become_writer(disk, error);
	if (rc == 0) {
		/* A write that had timed out could still land, after the guest's next. */
		WITHOUT_CONTROL_LOCK(ceph_set_timeout(disk->cluster, 0));
	}
	if (rc || ceph_lease_start(disk, error) ||
	    bdev_register(&disk->bdev, config->name, error)) {
		destroy(&disk->bdev);
		return NULL;
	}
	note_change(disk); /* it may have grown since it was measured */
	return &disk->bdev;
}
