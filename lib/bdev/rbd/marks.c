/*
 * Marks on a Ceph image: attributes of its header object. They outlast a daemon that dies, as its
 * writes may too. Other versions read them: never change the names.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bdev/marks.h"
#include "rbd.h"

#define POLL_US 1000

static const char *const prefixes[] = {
	[BDEV_MARK_IN_USE] = "vscsid.user.",
	[BDEV_MARK_FENCED] = "vscsid.fence.",
};

/* One mark's place. */
struct attribute {
	struct ceph_disk *disk;
	rados_ioctx_t pool;
	char *object;
	char *name;
};

static int attribute_open(struct attribute *attribute, struct bdev *bdev,
			  const struct bdev_mark *mark)
{
	struct ceph_disk *disk = ceph_disk_of(bdev);
	char *text = bdev_mark_text(mark), local_id[UUID_STR_LEN];
	int rc;

	/*
	 * The daemons of a group have one fence, but come and go one by one. Only the start of
	 * their ID fits, as an OSD takes names of up to 100 bytes.
	 */
	uuid_unparse_lower(mark->local_id, local_id);
	*attribute = (struct attribute){
		.disk = disk,
		.object = xasprintf("rbd_header.%s", disk->image_id),
		.name = mark->kind == BDEV_MARK_IN_USE
				? xasprintf("%s%s.%.13s", prefixes[mark->kind], text, local_id)
				: xasprintf("%s%s", prefixes[mark->kind], text),
	};
	free(text);
	rc = libceph.rados_ioctx_create2(disk->cluster, libceph.rados_ioctx_get_id(disk->pool),
					 &attribute->pool);
	if (rc == 0) /* in a full pool, fail and do not wait */
		libceph.rados_set_pool_full_try(attribute->pool);
	return rc;
}

static void attribute_close(struct attribute *attribute)
{
	if (attribute->pool)
		libceph.rados_ioctx_destroy(attribute->pool);
	free(attribute->object);
	free(attribute->name);
}

static bool is_shared(struct bdev *bdev)
{
	return true;
}

static int set(struct bdev *bdev, const struct bdev_mark *mark, struct error *error)
{
	struct attribute at;
	char value;
	int rc = attribute_open(&at, bdev, mark);

	if (rc == 0 && libceph.rados_getxattr(at.pool, at.object, at.name, &value, 1) < 0)
		rc = libceph.rados_setxattr(at.pool, at.object, at.name, "1", 1);
	attribute_close(&at);
	/* A key that may only read can leave no mark, and can break no write fence either. */
	if (rc == 0 || (rc == -EPERM && bdev->read_only && mark->kind == BDEV_MARK_IN_USE))
		return 0;
	ceph_failure(at.disk, "leave a mark for other daemons on", rc, error);
	return -EIO;
}

/* With a time-out, so that a cluster that is down does not keep the daemon from stopping. */
static int remove_attribute(const struct attribute *at)
{
	uint64_t deadline_ns = monotonic_ns() + at->disk->timeout_s * NS_PER_S;
	rados_completion_t request;
	int rc = libceph.rados_aio_create_completion2(NULL, NULL, &request);

	if (rc)
		return rc;
	rc = libceph.rados_aio_rmxattr(at->pool, at->object, request, at->name);
	while (rc == 0 && !libceph.rados_aio_is_complete(request)) {
		if (at->disk->timeout_s && monotonic_ns() > deadline_ns)
			rc = -ETIMEDOUT;
		usleep(POLL_US);
	}
	rc = rc ?: libceph.rados_aio_get_return_value(request);
	libceph.rados_aio_release(request);
	return rc;
}

static void clear(struct bdev *bdev, const struct bdev_mark *mark)
{
	struct attribute at;
	int rc = attribute_open(&at, bdev, mark) ?: remove_attribute(&at);

	if (rc && rc != -ENODATA && !bdev->read_only)
		log_warning("%s: the attribute %s may be left on %s of %s: %s", bdev->name, at.name,
			    at.object, at.disk->spec, strerror(-rc));
	attribute_close(&at);
}

static int name_rival(const struct attribute *at, const struct bdev_mark *mark, const char *name,
		      struct error *error)
{
	return fail(
		error, EBUSY,
		"%s is %s. If that is gone for good, remove the mark: rados -p POOL rmxattr %s %s",
		at->disk->spec,
		mark->kind == BDEV_MARK_FENCED
			? "reserved through another disk, or a daemon with another state folder"
			: "also served by a blk controller, another disk, or a daemon with "
			  "another state folder, which would not enforce this",
		at->object, name);
}

static int find_rival(struct bdev *bdev, const struct bdev_mark *mark, bool *is_set,
		      struct error *error)
{
	const char *prefix = prefixes[mark->kind], *name, *value;
	rados_xattrs_iter_t all;
	struct attribute at;
	size_t bytes;
	int rc = attribute_open(&at, bdev, mark)
			 ?: libceph.rados_getxattrs(at.pool, at.object, &all);
	int rival = 0;

	if (rc == 0) {
		while (!(rc = libceph.rados_getxattrs_next(all, &name, &value, &bytes)) && name) {
			*is_set |= !strcmp(name, at.name);
			if (!strncmp(name, prefix, strlen(prefix)) &&
			    bdev_mark_is_rival(mark, name + strlen(prefix)))
				rival = name_rival(&at, mark, name, error);
		}
		libceph.rados_getxattrs_end(all);
	}
	attribute_close(&at);
	if (rc == 0)
		return rival;
	ceph_failure(at.disk, "look for other daemons' marks on", rc, error);
	return -EIO;
}

const struct bdev_mark_ops ceph_mark_ops = { is_shared, set, clear, find_rival };
