/* Requests that a closing disk makes. The connection itself has no time-out. */
#include <unistd.h>

#include "rbd.h"

#define POLL_US 1000

static rados_completion_t new_completion(void)
{
	rados_completion_t completion;

	libceph.rados_aio_create_completion2(NULL, NULL, &completion);
	return completion;
}

/* `rc` is the result of starting the request. */
static int await(const struct ceph_disk *disk, rados_completion_t request, int rc)
{
	uint64_t deadline_ns = monotonic_ns() + disk->timeout_s * NS_PER_S;

	while (rc == 0 && !libceph.rados_aio_is_complete(request)) {
		if (disk->timeout_s && monotonic_ns() > deadline_ns)
			rc = -ETIMEDOUT;
		usleep(POLL_US);
	}
	rc = rc ?: libceph.rados_aio_get_return_value(request);
	libceph.rados_aio_release(request);
	return rc;
}

int ceph_remove_attribute_soon(struct ceph_disk *disk, const char *name)
{
	rados_completion_t request = new_completion();

	return await(disk, request,
		     libceph.rados_aio_rmxattr(disk->pool, disk->header, request, name));
}

void ceph_unlock_soon(struct ceph_disk *disk, const char *lock, const char *cookie)
{
	rados_completion_t request = new_completion();

	await(disk, request,
	      libceph.rados_aio_unlock(disk->pool, disk->header, lock, cookie, request));
}

/* librados forgets the watch at once, whether or not the OSD answers. */
void ceph_unwatch_soon(struct ceph_disk *disk, uint64_t watch)
{
	rados_completion_t request = new_completion();

	await(disk, request, libceph.rados_aio_unwatch(disk->pool, watch, request));
	libceph.rados_watch_flush(disk->cluster);
}
