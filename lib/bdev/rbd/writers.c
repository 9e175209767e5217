/*
 * A dead daemon's writes may still be in a socket or an OSD's queue, and Ceph does not order them
 * with its successor's. So each writer holds a shared advisory lock on the image's header, where
 * Ceph records its address. One that finds a lock under its own name, whose holder does not answer,
 * blocklists that address.
 *
 * The lock's name and cookie are stored: never change them.
 */
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rbd.h"

#define LOCK_NAME    "vscsid.writers"
#define ROLL_CALL_MS 1000 /* the least that Ceph takes; a dead client uses it all */

/* Long, as a frozen daemon sends the writes that librbd already had whenever it thaws. */
#define BLOCKLIST_S (30 * 24 * 3600)

struct record {
	const char *object;
	char cookie[2 + UUID_STR_LEN];
};

/* Lists of strings, end to end, in one allocation that starts at `clients`. */
struct lockers {
	char *clients, *cookies, *addresses;
};

/* With the host's name, as hosts made from one image may share an instance and must not fence. */
static struct record our_record(const struct ceph_disk *disk)
{
	struct record record = { .object = disk->header, .cookie = "1 " };
	char host[HOST_NAME_MAX + 1] = "";
	uuid_t writer;

	gethostname(host, sizeof(host));
	bdev_derive_uuid(writer, NULL, "writer %s on %s", bdev_instance(), host);
	uuid_unparse_lower(writer, record.cookie + 2);
	return record;
}

/* Returns their number or -errno. */
static ssize_t list_lockers(struct ceph_disk *disk, const char *object, struct lockers *lockers)
{
	ssize_t count = -ERANGE;

	for (size_t room = KiB; count == -ERANGE; room *= 2) {
		size_t bytes[4] = { room, room, room, room };
		int exclusive;

		free(lockers->clients);
		lockers->clients = xalloc(ARRAY_SIZE(bytes) * room);
		lockers->cookies = lockers->clients + room;
		lockers->addresses = lockers->cookies + room;
		count = libceph.rados_list_lockers(disk->pool, object, LOCK_NAME, &exclusive,
						   lockers->addresses + room, &bytes[0],
						   lockers->clients, &bytes[1], lockers->cookies,
						   &bytes[2], lockers->addresses, &bytes[3]);
	}
	return count;
}

/*
 * Containers can give two live daemons one name. librbd takes an empty notification for news of the
 * header, and answers it. Returns 1 if the client did, 0 if not, or -errno if nobody was asked.
 */
static int call_roll(struct ceph_disk *disk, const char *object, const char *client)
{
	struct notify_ack_t *acks = NULL;
	struct notify_timeout_t *silent = NULL;
	size_t reply_bytes = 0, ack_count = 0, silent_count = 0;
	char *reply = NULL, name[32];
	bool alive = false;
	int rc = libceph.rados_notify2(disk->pool, object, NULL, 0, ROLL_CALL_MS, &reply,
				       &reply_bytes);

	if (!reply)
		return rc ?: -EPROTO;
	rc = libceph.rados_decode_notify_response(reply, reply_bytes, &acks, &ack_count, &silent,
						  &silent_count);
	for (size_t i = 0; i < ack_count; i++) {
		snprintf(name, sizeof(name), "client.%" PRIu64, acks[i].notifier_id);
		alive |= !strcmp(name, client);
	}
	libceph.rados_free_notify_response(acks, ack_count, silent);
	libceph.rados_buffer_free(reply);
	return rc ?: alive;
}

/* Our requests then carry the new map's epoch, and an OSD serves none until it has that map. */
static int fence(struct ceph_disk *disk, const struct record *record, const struct lockers *dead)
{
	int rc = libceph.rados_blocklist_add(disk->cluster, dead->addresses, BLOCKLIST_S);

	if (rc == 0)
		rc = libceph.rados_wait_for_latest_osdmap(disk->cluster);
	if (rc)
		return rc;
	log_notice("%s: blocklisted %s, an earlier run of this daemon that left %s open",
		   disk->bdev.name, dead->addresses, disk->spec);
	return libceph.rados_break_lock(disk->pool, record->object, LOCK_NAME, dead->clients,
					record->cookie);
}

static void skip_string(char **list)
{
	*list += strlen(*list) + 1;
}

static int fence_predecessors(struct ceph_disk *disk, const struct record *record)
{
	struct lockers all = { 0 };
	ssize_t count = list_lockers(disk, record->object, &all);
	int rc = MIN(count, 0);

	for (struct lockers one = all; count > 0 && rc == 0; count--) {
		if (!strcmp(one.cookies, record->cookie)) {
			int answer = call_roll(disk, record->object, one.clients);

			rc = answer ? MIN(answer, 0) : fence(disk, record, &one);
		}
		skip_string(&one.clients);
		skip_string(&one.cookies);
		skip_string(&one.addresses);
	}
	free(all.clients);
	return rc;
}

int ceph_enrol_writer(struct ceph_disk *disk, struct error *error)
{
	struct record record = our_record(disk);
	int rc = fence_predecessors(disk, &record);

	if (rc)
		return ceph_failure(disk, "blocklist a dead daemon that may still write to", rc,
				    error);
	rc = libceph.rados_lock_shared(disk->pool, record.object, LOCK_NAME, record.cookie, "", "",
				       NULL, 0);
	disk->enrolled = rc == 0;
	return rc ? ceph_failure(disk, "enrol as a writer of", rc, error) : 0;
}

/* If it fails, a successor blocklists an address that is no longer in use. */
void ceph_withdraw_writer(struct ceph_disk *disk)
{
	struct record record = our_record(disk);

	libceph.rados_unlock(disk->pool, record.object, LOCK_NAME, record.cookie);
}
