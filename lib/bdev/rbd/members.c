/* Joining the daemons of a logical unit, answering them, and keeping the unit's record. */
#include "members.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define RECORD_PREFIX	  "vscsid.unit." /* stored: an attribute, followed by the unit's UUID */
#define MOST_RECORD_BYTES (128 * KiB)

/* ---- Answering ---- */

struct delivery {
	struct message message;
	struct ceph_member *to;
	uint64_t notify_id, watch;
	struct ceph_notification notification;
};

/* An empty answer only saves the sender from waiting. */
static void acknowledge(struct ceph_disk *disk, uint64_t notify_id, uint64_t watch,
			const struct bdev_answer *answer)
{
	ceph_use(disk);
	libceph.rados_notify_ack(disk->pool, disk->header, notify_id, watch, (const char *)answer,
				 answer ? CEPH_ANSWER_BYTES : 0);
	ceph_end_use(disk, 0);
}

/* Our next write must come after any that a blocklisted daemon can still land. */
static int catch_up(struct ceph_disk *disk)
{
	ceph_use(disk);
	return ceph_end_use(disk, libceph.rados_wait_for_latest_osdmap(disk->cluster));
}

static void deliver(struct message *message)
{
	struct delivery *delivery = container_of(message, struct delivery, message);
	const struct ceph_notification *notification = &delivery->notification;
	struct bdev_member *member = delivery->to->member;
	struct ceph_disk *disk = delivery->to->disk;
	struct bdev_answer answer = { .daemon = member->daemon };
	bool done = true;

	control_lock();
	if (notification->is_question)
		answer.value = member->answer(member, notification->question);
	else
		member->reload(member, false);
	control_unlock();
	if (!notification->is_question)
		done = catch_up(disk) == 0;
	acknowledge(disk, delivery->notify_id, delivery->watch, done ? &answer : NULL);
	free(delivery);
}

/* On a thread of librados's, which must not wait for Ceph. */
static void notified(void *arg, uint64_t notify_id, uint64_t watch, uint64_t sender, void *data,
		     size_t bytes)
{
	struct ceph_member *to = arg;
	struct ceph_notification expected = ceph_notification_for(to->member);
	struct delivery *delivery;

	if (bytes != sizeof(expected) ||
	    memcmp(data, &expected, offsetof(struct ceph_notification, is_question)) != 0) {
		acknowledge(to->disk, notify_id, watch, NULL);
		return;
	}
	delivery = xalloc(sizeof(*delivery));
	*delivery = (struct delivery){ .to = to, .notify_id = notify_id, .watch = watch };
	memcpy(&delivery->notification, data, bytes - 1);
	workqueue_post(&to->inbox, &delivery->message, deliver);
}

/* ceph_tend_members() finds the error. */
static void ignore_error(void *arg, uint64_t watch, int error)
{
}

/* ---- Joining and leaving. The caller has `members_mutex`. ---- */

static void unwatch(struct ceph_member *ours, struct ceph_disk *disk)
{
	if (ours->watch)
		libceph.rados_unwatch2(disk->pool, ours->watch);
	ours->watch = 0;
}

static char *cut_off_name(const struct ceph_member *ours)
{
	return xasprintf(CEPH_CUT_OFF_PREFIX "%s", ours->cookie);
}

/* 1 if the attribute, read through `through`, names the disk's present connection; 0 or -errno. */
static int is_cut_off(const struct ceph_member *ours, struct ceph_disk *through)
{
	char *name = cut_off_name(ours), client[32] = "";
	int rc = libceph.rados_getxattr(through->pool, through->header, name, client,
					sizeof(client) - 1);

	free(name);
	return rc < 0 && rc != -ENODATA && rc != -ERANGE ? rc : ceph_is_us(ours->disk, client);
}

static void forget_earlier_cut_off(const struct ceph_member *ours)
{
	char *name = cut_off_name(ours);

	if (is_cut_off(ours, ours->disk) == 0)
		libceph.rados_rmxattr(ours->disk->pool, ours->disk->header, name);
	free(name);
}

static int enrol(struct ceph_member *ours)
{
	struct ceph_disk *disk = ours->disk;
	uint64_t watch = ours->watch;
	int rc = 0;

	ceph_use(disk);
	if (!watch)
		rc = libceph.rados_watch2(disk->pool, disk->header, &watch, notified, ignore_error,
					  ours);
	if (rc == 0) {
		ours->watch = watch;
		rc = ceph_lock(disk, CEPH_MEMBERS_LOCK, ours->cookie, "");
	}
	if (rc == 0) {
		forget_earlier_cut_off(ours);
		rc = libceph.rados_wait_for_latest_osdmap(disk->cluster);
	}
	return ceph_end_use(disk, rc);
}

static struct ceph_member *add_member(struct ceph_disk *disk, struct bdev_member *member)
{
	struct ceph_member *ours = xalloc(sizeof(*ours));
	char unit[UUID_STR_LEN];

	ours->member = member;
	ours->disk = disk;
	uuid_unparse_lower(member->unit, unit);
	snprintf(ours->cookie, sizeof(ours->cookie), "%s.%016" PRIx64, unit, member->daemon);
	LIST_INSERT_HEAD(&disk->members, ours, link);
	disk->member_count++;
	return ours;
}

static int join(struct bdev_member *member, struct error *error)
{
	struct ceph_disk *disk = ceph_disk_of(member->keeper);
	int rc;

	pthread_mutex_lock(&disk->members_mutex);
	if (!member->driver)
		member->driver = add_member(disk, member);
	rc = disk->unheld ? 0 : enrol(member->driver);
	pthread_mutex_unlock(&disk->members_mutex);
	return rc ? ceph_failure(disk, "join the daemons that serve", rc, error) : 0;
}

static void leave(struct bdev_member *member)
{
	struct ceph_member *ours = member->driver;
	struct ceph_disk *disk = ceph_disk_of(member->keeper);

	if (!ours)
		return;
	pthread_mutex_lock(&disk->members_mutex);
	ceph_use(disk);
	if (!disk->unheld)
		ceph_unlock_soon(disk, CEPH_MEMBERS_LOCK, ours->cookie);
	if (ours->watch)
		ceph_unwatch_soon(disk, ours->watch);
	ceph_end_use(disk, 0);
	LIST_REMOVE(ours, link);
	disk->member_count--;
	pthread_mutex_unlock(&disk->members_mutex);
	control_lock();
	workqueue_drain(&ours->inbox);
	control_unlock();
	free(ours);
	member->driver = NULL;
}

/* A spread waits for as long as a lease lasts before it gives a daemon up. */
static bool is_current(struct bdev_member *member)
{
	return ceph_lease_holds(ceph_disk_of(member->keeper));
}

/* ---- For the rest of the driver ---- */

static void reload(struct ceph_member *ours, bool was_cut_off)
{
	control_lock();
	ours->member->reload(ours->member, was_cut_off);
	control_unlock();
}

static void reload_unasked(struct message *message)
{
	struct ceph_member *ours = container_of(message, struct ceph_member, reload);

	ours->reload_posted = false;
	reload(ours, false);
}

static bool has_lost_watch(struct ceph_member *ours)
{
	struct ceph_disk *disk = ours->disk;

	ceph_use(disk);
	if (ours->watch && libceph.rados_watch_check(disk->pool, ours->watch) < 0)
		unwatch(ours, disk);
	ceph_end_use(disk, 0);
	return !ours->watch;
}

/* Not on the lease's thread: a reload waits for aborted requests, and those for the lease. */
static void reload_soon(struct ceph_member *ours)
{
	if (!atomic_exchange(&ours->reload_posted, true))
		workqueue_post(&ours->inbox, &ours->reload, reload_unasked);
}

void ceph_tend_members(struct ceph_disk *disk)
{
	struct ceph_member *ours;

	pthread_mutex_lock(&disk->members_mutex);
	LIST_FOREACH(ours, &disk->members, link)
		if (!disk->lease.suspended &&
		    (disk->unheld || (has_lost_watch(ours) && enrol(ours) == 0)))
			reload_soon(ours);
	pthread_mutex_unlock(&disk->members_mutex);
}

int ceph_members_were_cut_off(struct ceph_disk *disk, struct ceph_disk *fresh)
{
	struct ceph_member *ours;
	int rc = 0;

	LIST_FOREACH(ours, &disk->members, link)
		rc = rc ?: is_cut_off(ours, fresh);
	return rc;
}

void ceph_members_unwatch(struct ceph_disk *disk, struct ceph_disk *old)
{
	struct ceph_member *ours;

	LIST_FOREACH(ours, &disk->members, link)
		unwatch(ours, old);
}

int ceph_members_rejoin(struct ceph_disk *disk)
{
	struct ceph_member *ours;
	int rc = 0;

	LIST_FOREACH(ours, &disk->members, link) {
		if (!disk->unheld)
			rc = rc ?: enrol(ours);
		if (rc == 0)
			reload(ours, true);
	}
	return rc;
}

/* ---- The record ---- */

static char *record_name(const struct bdev_member *member)
{
	char unit[UUID_STR_LEN];

	uuid_unparse_lower(member->unit, unit);
	return xasprintf(RECORD_PREFIX "%s", unit);
}

static int load(struct bdev_member *member, struct bdev_record *record, struct error *error)
{
	struct ceph_disk *disk = ceph_disk_of(member->keeper);
	char *name = record_name(member), *data = xalloc(MOST_RECORD_BYTES);
	int rc;

	ceph_use(disk);
	rc = libceph.rados_getxattr(disk->pool, disk->header, name, data, MOST_RECORD_BYTES);
	rc = ceph_end_use(disk, rc);
	free(name);
	*record = (struct bdev_record){ rc > 0 ? data : NULL, MAX(rc, 0) };
	if (rc <= 0)
		free(data);
	if (rc >= 0 || rc == -ENODATA)
		return 0;
	return ceph_failure(disk, "read the reservations of", rc, error);
}

/* An attribute that is missing compares equal to an empty one. */
static int replace(struct bdev_member *member, struct bdev_record old, struct bdev_record new,
		   struct error *error)
{
	struct ceph_disk *disk = ceph_disk_of(member->keeper);
	rados_write_op_t op = libceph.rados_create_write_op();
	char *name = record_name(member), stamp[UUID_STR_LEN];
	uuid_t random;
	int rc;

	uuid_generate_random(random);
	uuid_unparse_lower(random, stamp);
	libceph.rados_write_op_assert_exists(op);
	libceph.rados_write_op_cmpxattr(op, name, LIBRADOS_CMPXATTR_OP_EQ, old.data ?: "",
					old.bytes);
	libceph.rados_write_op_setxattr(op, name, new.data, new.bytes);
	libceph.rados_write_op_setxattr(op, CEPH_STAMP, stamp, CEPH_STAMP_BYTES);
	ceph_use(disk);
	rc = ceph_end_use(disk,
			  libceph.rados_write_op_operate(op, disk->pool, disk->header, NULL, 0));
	libceph.rados_release_write_op(op);
	free(name);
	if (rc == -ECANCELED)
		return -ESTALE;
	return rc < 0 ? ceph_failure(disk, "store the reservations of", rc, error) : 0;
}

const struct bdev_record_ops ceph_record_ops = {
	.join = join,
	.leave = leave,
	.is_current = is_current,
	.load = load,
	.replace = replace,
	.spread = ceph_spread,
	.ask = ceph_ask,
};
