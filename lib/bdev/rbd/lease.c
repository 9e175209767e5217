/*
 * A disk serves only while it has lately seen that its image exists and that it is not blocklisted.
 * Waiting for a request to fail is not enough: a blocklisting expires, and a daemon that was idle,
 * frozen or cut off meanwhile would then write over whoever has taken the image.
 */
#include <string.h>
#include <unistd.h>

#include "rbd.h"

#define LONGEST_LEASE_S	   15 /* well under the 30 s after which Ceph gives up on a client */
#define RENEWALS_PER_LEASE 4
#define POLL_US		   (10 * 1000)

/* It goes on while the host is suspended. */
static uint64_t boottime_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_BOOTTIME, &now);
	return now.tv_sec * NS_PER_S + now.tv_nsec;
}

uint64_t ceph_lease_ns(const struct ceph_disk *disk)
{
	return MIN(disk->timeout_s, LONGEST_LEASE_S) * NS_PER_S;
}

static uint64_t age_ns(const struct ceph_disk *disk)
{
	uint64_t renewed_ns = disk->lease.renewed_ns; /* before the clock, so that it is no later */

	return boottime_ns() - renewed_ns;
}

time_t ceph_lease_renewed_at(const struct ceph_disk *disk)
{
	return time(NULL) - (time_t)(age_ns(disk) / NS_PER_S) - 1;
}

static bool has_lapsed(const struct ceph_disk *disk)
{
	return age_ns(disk) > ceph_lease_ns(disk);
}

/* ---- Losing the image ---- */

static void announce_loss(struct message *message)
{
	struct ceph_disk *disk = container_of(message, struct ceph_disk, lease.loss_message);
	const char *cause = "the monitors no longer know whether this disk's connection was "
			    "blocklisted while it was out of touch";

	if (disk->lease.loss == -EBLOCKLISTED)
		cause = "Ceph has blocklisted this disk's connection, as it does when another host "
			"takes the image over";
	else if (disk->lease.loss == -ENOENT)
		cause = "the image has been removed";
	control_lock();
	bdev_enter_state(&disk->bdev, BDEV_FAILED,
			 "%s: %s. Delete the disk, and create it again if it is still wanted here.",
			 disk->spec, cause);
	control_unlock();
}

void ceph_lose_image(struct ceph_disk *disk, int cause)
{
	if (atomic_compare_exchange_strong(&disk->lease.loss, &(int){ 0 }, cause))
		workqueue_post(&disk->events, &disk->lease.loss_message, announce_loss);
}

/*
 * ---- Taking the image over ----
 *
 * For a write, librbd breaks the exclusive lock of an owner that has been silent for 20 to 30 s,
 * and blocklists it for only an hour. If that owner is frozen, the writes that it has would land
 * when it thaws after that. So a disk that writes blocklists it sooner, and for longer, if it is
 * one of our daemons.
 */

static void check_owner(struct ceph_disk *disk)
{
	ceph_use(disk);
	ceph_end_use(disk, ceph_check_owner(disk, ceph_lease_ns(disk) / 2 / NS_PER_MS));
	disk->lease.owner_checked_ns = boottime_ns();
}

/* Control. A write may be waiting for the lock until a later tick has found the disk idle. */
static bool may_want_lock(struct ceph_lease *lease)
{
	if (atomic_exchange(&lease->has_written, false))
		lease->checks_owed = RENEWALS_PER_LEASE + 1;
	else if (lease->checks_owed && !lease->was_busy)
		lease->checks_owed--;
	return lease->checks_owed && (lease->was_busy || lease->checks_owed > RENEWALS_PER_LEASE);
}

/* ---- Renewal, on a thread of its own ---- */

/* Asynchronous, as the connection has no time-out and the disk's deletion must not wait. */
static int stat_header(struct ceph_disk *disk)
{
	rados_completion_t request;
	int rc = libceph.rados_aio_create_completion2(NULL, NULL, &request);

	if (rc)
		return rc;
	rc = libceph.rados_aio_stat(disk->pool, disk->header, request, NULL, NULL);
	while (rc == 0 && !libceph.rados_aio_is_complete(request)) {
		if (disk->lease.ending)
			libceph.rados_aio_cancel(disk->pool, request);
		usleep(POLL_US);
	}
	rc = rc ?: libceph.rados_aio_get_return_value(request);
	libceph.rados_aio_release(request);
	return rc;
}

static int renew_once(struct ceph_disk *disk)
{
	uint64_t start_ns = boottime_ns();
	int rc;

	ceph_use(disk);
	rc = stat_header(disk);
	if (rc == 0 && has_lapsed(disk) && !disk->unheld)
		rc = ceph_search_blocklists(disk, disk->cluster, false);
	if (rc == 0)
		disk->lease.renewed_ns = start_ns;
	return ceph_end_use(disk, rc);
}

static void renew(void *arg)
{
	struct ceph_disk *disk = arg;
	bool writes;
	int rc;

	if (disk->lease.loss || disk->lease.suspended)
		return;
	writes = may_want_lock(&disk->lease);
	control_unlock();
	do
		rc = renew_once(disk);
	while (rc == 0 && has_lapsed(disk) && !disk->lease.ending);
	if (rc == 0 && writes)
		check_owner(disk);
	if (rc == 0)
		ceph_tend_members(disk);
	control_lock();
	if (rc == -ENOENT || rc == -ENODATA)
		ceph_lose_image(disk, rc);
	else if (rc && !disk->lease.ending && !disk->lease.suspended && !disk->lease.loss)
		log_error("%s: cannot check that %s is still this disk's, so I/O may have to wait: "
			  "%s",
			  disk->bdev.name, disk->spec, strerror(-rc));
}

/* ---- For the rest of the driver ---- */

void ceph_lease_init(struct ceph_disk *disk)
{
	disk->lease.renewed_ns = boottime_ns();
}

int ceph_lease_start(struct ceph_disk *disk, struct error *error)
{
	disk->lease.renewer = periodic_start(
		"ceph-lease", ceph_lease_ns(disk) / NS_PER_MS / RENEWALS_PER_LEASE, renew, disk);
	if (!disk->lease.renewer)
		return fail(error, EAGAIN,
			    "Cannot start a thread. Raise this user's process limit.");
	return 0;
}

void ceph_lease_stop(struct ceph_disk *disk)
{
	disk->lease.ending = true;
	if (disk->lease.renewer)
		periodic_stop(disk->lease.renewer);
}

bool ceph_lease_holds(const struct ceph_disk *disk)
{
	return !has_lapsed(disk) && !disk->lease.suspended && !disk->lease.loss;
}

int ceph_lease_await(struct ceph_disk *disk)
{
	while (!ceph_lease_holds(disk)) {
		if (disk->lease.loss || disk->lease.suspended)
			return disk->lease.loss ?: -ESUSPENDED;
		usleep(POLL_US);
	}
	return 0;
}

/* While writes keep coming, the renewals make the checks. */
int ceph_lease_await_write(struct ceph_disk *disk)
{
	uint64_t checked_ns = disk->lease.owner_checked_ns;
	int rc = ceph_lease_await(disk);

	if (!disk->lease.has_written)
		disk->lease.has_written = true;
	if (rc || boottime_ns() - checked_ns < ceph_lease_ns(disk) / 2)
		return rc;
	check_owner(disk);
	return ceph_lease_await(disk);
}
