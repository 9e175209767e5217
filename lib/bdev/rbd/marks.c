/*
 * Marks on a Ceph image: attributes of its header object. They outlast a daemon that dies, as its
 * writes may too. Other versions read them: never change the names.
 */
#include <stdlib.h>
#include <string.h>

#include "bdev/marks.h"
#include "rbd.h"

static const char *const prefixes[] = {
	[BDEV_MARK_IN_USE] = "vscsid.user.",
	[BDEV_MARK_FENCED] = "vscsid.fence.",
};

/*
 * The daemons of a group have one fence, but come and go one by one. Only the start of their ID
 * fits, as an OSD takes names of up to 100 bytes.
 */
static char *name_of(const struct bdev_mark *mark)
{
	char *text = bdev_mark_text(mark), *name, local_id[UUID_STR_LEN];

	uuid_unparse_lower(mark->local_id, local_id);
	name = mark->kind == BDEV_MARK_IN_USE
		       ? xasprintf("%s%s.%.13s", prefixes[mark->kind], text, local_id)
		       : xasprintf("%s%s", prefixes[mark->kind], text);
	free(text);
	return name;
}

static bool is_shared(struct bdev *bdev)
{
	return true;
}

static int set_attribute(struct ceph_disk *disk, const struct bdev_mark *mark, const char *name,
			 struct error *error)
{
	char value;
	int rc = 0;

	if (libceph.rados_getxattr(disk->pool, disk->header, name, &value, 1) < 0)
		rc = libceph.rados_setxattr(disk->pool, disk->header, name, "1", 1);
	/* A key that may only read can leave no mark, and can break no write fence either. */
	if (rc == 0 || (rc == -EPERM && disk->bdev.read_only && mark->kind == BDEV_MARK_IN_USE))
		return 0;
	return ceph_failure(disk, "leave a mark for other daemons on", rc, error);
}

static int set(struct bdev *bdev, const struct bdev_mark *mark, struct error *error)
{
	struct ceph_disk *disk = ceph_disk_of(bdev);
	char *name = name_of(mark);
	int rc;

	ceph_use(disk);
	rc = set_attribute(disk, mark, name, error);
	if (rc == 0 && mark->kind == BDEV_MARK_FENCED)
		rc = ceph_bar_old_writers(disk, name, error);
	free(name);
	return ceph_end_use(disk, rc) ? -EIO : 0;
}

static void clear(struct bdev *bdev, const struct bdev_mark *mark)
{
	struct ceph_disk *disk = ceph_disk_of(bdev);
	char *name = name_of(mark);
	int rc;

	ceph_use(disk);
	if (mark->kind == BDEV_MARK_FENCED)
		ceph_admit_old_writers(disk, name);
	rc = ceph_end_use(disk, ceph_remove_attribute_soon(disk, name));
	if (rc && rc != -ENODATA && !bdev->read_only)
		log_warning("%s: the attribute %s may be left on %s of %s: %s", bdev->name, name,
			    disk->header, disk->spec, strerror(-rc));
	free(name);
}

static int name_rival(struct ceph_disk *disk, const struct bdev_mark *mark, const char *name,
		      struct error *error)
{
	return fail(
		error, EBUSY,
		"%s is %s. If that is gone for good, remove the mark: rados -p POOL rmxattr %s %s",
		disk->spec,
		mark->kind == BDEV_MARK_FENCED
			? "reserved through another disk, or a daemon with another state folder"
			: "also served by a blk controller, another disk, or a daemon with "
			  "another state folder, which would not enforce this",
		disk->header, name);
}

static int find_rival(struct bdev *bdev, const struct bdev_mark *mark, bool *is_set,
		      struct error *error)
{
	const char *prefix = prefixes[mark->kind], *name, *value;
	rados_xattrs_iter_t all;
	struct ceph_disk *disk = ceph_disk_of(bdev);
	char *ours = name_of(mark);
	size_t bytes;
	int rc, rival = 0;

	ceph_use(disk);
	rc = ceph_end_use(disk, libceph.rados_getxattrs(disk->pool, disk->header, &all));
	if (rc == 0) {
		while (!(rc = libceph.rados_getxattrs_next(all, &name, &value, &bytes)) && name) {
			*is_set |= !strcmp(name, ours);
			if (!strncmp(name, prefix, strlen(prefix)) &&
			    bdev_mark_is_rival(mark, name + strlen(prefix)))
				rival = name_rival(disk, mark, name, error);
		}
		libceph.rados_getxattrs_end(all);
	}
	free(ours);
	if (rc == 0)
		return rival;
	ceph_failure(disk, "look for other daemons' marks on", rc, error);
	return -EIO;
}

const struct bdev_mark_ops ceph_mark_ops = { is_shared, set, clear, find_rival };
