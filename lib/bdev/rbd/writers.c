/*
 * A dead daemon's writes may still be in a socket or an OSD's queue, and Ceph does not order them
 * with its successor's. So each writer holds a shared lock on the image's header. One that finds a
 * lock under its own name, whose holder does not answer, blocklists that address.
 *
 * The locks' names, cookies and tags are stored: never change them.
 */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rbd.h"

/* Held by writers of version 0.1.0, which know of no fences. */
#define OLD_WRITERS_LOCK "vscsid.writers"
#define LIBRBD_LOCK	 "rbd_lock"
#define FENCED_TAG	 "fenced"

#define ROLL_CALL_MS 1000 /* the least that Ceph takes; a dead client uses it all */

struct cookie {
	char text[2 + UUID_STR_LEN];
};

/* With the host's name, as hosts made from one image may share an instance and must not fence. */
static struct cookie our_cookie(void)
{
	struct cookie cookie = { "1 " };
	char host[HOST_NAME_MAX + 1] = "";
	uuid_t writer;

	gethostname(host, sizeof(host));
	bdev_derive_uuid(writer, NULL, "writer %s on %s", bdev_instance(), host);
	uuid_unparse_lower(writer, cookie.text + 2);
	return cookie;
}

/*
 * Containers can give two live daemons one name. librbd takes an empty notification for news of the
 * header, and answers it. Returns 1 if the client did, 0 if not, or -errno if nobody was asked.
 */
static int call_roll(struct ceph_disk *disk, const char *client, uint64_t patience_ms)
{
	struct ceph_acks acks;
	bool alive = false;
	int rc = ceph_notify(disk, NULL, 0, patience_ms, &acks);

	for (size_t i = 0; i < acks.count; i++)
		alive |= ceph_is_client(client, acks.all[i].notifier_id);
	ceph_free_acks(&acks);
	return rc ?: alive;
}

static bool still_holds(struct ceph_disk *disk, const char *lock, const struct ceph_locker *writer)
{
	struct ceph_lockers lockers;
	bool holds = ceph_list_lockers(disk, lock, &lockers) || ceph_is_among(writer, &lockers);

	ceph_free_lockers(&lockers);
	return holds;
}

/* Returns 1 if it has blocklisted the writer. */
static int shut_out_if_silent(struct ceph_disk *disk, const char *lock,
			      const struct ceph_locker *writer, uint64_t patience_ms,
			      uint32_t seconds)
{
	int rc = call_roll(disk, writer->client, patience_ms);

	if (rc || !still_holds(disk, lock, writer))
		return MIN(rc, 0);
	rc = ceph_blocklist(disk, writer->address, seconds);
	return rc ?: ceph_forget_client(disk, writer->client) ?: 1;
}

static int fence_predecessors(struct ceph_disk *disk, const char *lock)
{
	struct ceph_lockers lockers;
	int rc = ceph_list_lockers(disk, lock, &lockers);

	for (const struct ceph_locker *each = lockers.all; each->client && rc == 0; each++) {
		if (!strcmp(each->cookie, our_cookie().text))
			rc = shut_out_if_silent(disk, lock, each, ROLL_CALL_MS,
						CEPH_BLOCKLIST_DEAD_S);
		if (rc <= 0)
			continue;
		log_notice("%s: blocklisted %s, an earlier run of this daemon that left %s open",
			   disk->bdev.name, each->address, disk->spec);
		rc = ceph_break_lock(disk, lock, each);
	}
	ceph_free_lockers(&lockers);
	return rc;
}

int ceph_enrol_writer(struct ceph_disk *disk, struct error *error)
{
	int rc = fence_predecessors(disk, CEPH_WRITERS_LOCK)
			 ?: fence_predecessors(disk, OLD_WRITERS_LOCK);

	if (rc)
		return ceph_failure(disk, "blocklist a dead daemon that may still write to", rc,
				    error);
	rc = ceph_lock(disk, CEPH_WRITERS_LOCK, our_cookie().text, "");
	disk->enrolled = rc == 0;
	return rc ? ceph_failure(disk, "enrol as a writer of", rc, error) : 0;
}

/* If it fails, a successor blocklists an address that is no longer in use. */
void ceph_withdraw_writer(struct ceph_disk *disk)
{
	libceph.rados_unlock(disk->pool, disk->header, CEPH_WRITERS_LOCK, our_cookie().text);
}

/* Returns 1, 0 or -errno. */
static int holds(struct ceph_disk *disk, const char *lock, const char *client)
{
	struct ceph_lockers lockers;
	int rc = ceph_list_lockers(disk, lock, &lockers);

	for (const struct ceph_locker *each = lockers.all; each->client && rc == 0; each++)
		rc = !strcmp(each->client, client);
	ceph_free_lockers(&lockers);
	return rc;
}

int ceph_is_owner(struct ceph_disk *disk, const char *client)
{
	return holds(disk, LIBRBD_LOCK, client);
}

/* A daemon enrols before its first write, and stays enrolled until it has closed or is shut out. */
static int is_daemon(struct ceph_disk *disk, const char *client)
{
	return holds(disk, CEPH_WRITERS_LOCK, client) ?: holds(disk, OLD_WRITERS_LOCK, client);
}

int ceph_check_owner(struct ceph_disk *disk, uint64_t patience_ms)
{
	struct ceph_lockers owners;
	int rc = ceph_list_lockers(disk, LIBRBD_LOCK, &owners);
	const struct ceph_locker *owner = owners.all;

	/* Another program's connection may serve other images too, as the kernel's does. */
	if (owner->client && !ceph_is_us(disk, owner->client))
		rc = is_daemon(disk, owner->client);
	if (rc > 0)
		rc = shut_out_if_silent(disk, LIBRBD_LOCK, owner, MAX(patience_ms, ROLL_CALL_MS),
					CEPH_BLOCKLIST_SILENT_S);
	if (rc > 0)
		log_warning(
			"%s: blocklisted %s, a daemon that has the lock of %s and did not answer",
			disk->bdev.name, owner->address, disk->spec);
	ceph_free_lockers(&owners);
	return MIN(rc, 0);
}

/* A writer that an operator has blocklisted is gone for good. */
static int forget_blocklisted(struct ceph_disk *disk, const struct ceph_lockers *old)
{
	int rc = 0;

	for (const struct ceph_locker *each = old->all; each->client && rc == 0; each++) {
		if (!strncmp(each->cookie, "1 ", 2))
			rc = ceph_is_blocklisted(disk, each->address);
		if (rc > 0)
			rc = libceph.rados_wait_for_latest_osdmap(disk->cluster)
				     ?: ceph_break_lock(disk, OLD_WRITERS_LOCK, each);
	}
	return rc;
}

/* ---- All holders of a lock have one tag, so a fence and an old writer exclude each other. ---- */

int ceph_bar_old_writers(struct ceph_disk *disk, const char *fence, struct error *error)
{
	struct ceph_lockers lockers;
	int rc = ceph_list_lockers(disk, OLD_WRITERS_LOCK, &lockers);
	const struct ceph_locker *found = lockers.all;

	while (found->client && strcmp(found->cookie, fence) != 0)
		found++;
	if (rc == 0 && !found->client)
		rc = forget_blocklisted(disk, &lockers)
			     ?: ceph_lock(disk, OLD_WRITERS_LOCK, fence, FENCED_TAG);
	if (rc == -EBUSY)
		error_set(error,
			  "%s is also open in vscsid 0.1.0 at %s, which would not enforce this. "
			  "Upgrade that daemon. If it is gone for good, blocklist that address.",
			  disk->spec, lockers.count ? lockers.all->address : "another address");
	else if (rc)
		ceph_failure(disk, "keep older daemons off", rc, error);
	ceph_free_lockers(&lockers);
	return rc;
}

void ceph_admit_old_writers(struct ceph_disk *disk, const char *fence)
{
	struct ceph_lockers lockers;

	ceph_list_lockers(disk, OLD_WRITERS_LOCK, &lockers);
	for (const struct ceph_locker *each = lockers.all; each->client; each++)
		if (!strcmp(each->cookie, fence))
			ceph_break_lock(disk, OLD_WRITERS_LOCK, each);
	ceph_free_lockers(&lockers);
}
