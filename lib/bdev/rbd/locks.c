/*
 * Advisory locks on an image's header, which list its users. Ceph records each holder's address,
 * so one that has stopped answering can be blocklisted.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rbd.h"

static const char *take_string(const char **list)
{
	const char *string = *list;

	*list += strlen(string) + 1;
	return string;
}

static void unpack(struct ceph_lockers *lockers, size_t room)
{
	const char *clients = lockers->text, *cookies = clients + room, *addresses = cookies + room;

	lockers->all = xalloc((lockers->count + 1) * sizeof(*lockers->all));
	for (unsigned i = 0; i < lockers->count; i++) {
		lockers->all[i].client = take_string(&clients);
		lockers->all[i].cookie = take_string(&cookies);
		lockers->all[i].address = take_string(&addresses);
	}
}

int ceph_list_lockers(struct ceph_disk *disk, const char *lock, struct ceph_lockers *lockers)
{
	ssize_t count = -ERANGE;
	size_t room = KiB / 2;
	char *text = NULL;

	while (count == -ERANGE) {
		room *= 2;
		size_t bytes[4] = { room, room, room, room };
		int exclusive;

		free(text);
		text = xalloc(ARRAY_SIZE(bytes) * room);
		count = libceph.rados_list_lockers(
			disk->pool, disk->header, lock, &exclusive, text + 3 * room, &bytes[0],
			text, &bytes[1], text + room, &bytes[2], text + 2 * room, &bytes[3]);
	}
	*lockers = (struct ceph_lockers){ .text = text, .count = MAX(count, 0) };
	unpack(lockers, room);
	return MIN(count, 0);
}

void ceph_free_lockers(struct ceph_lockers *lockers)
{
	free(lockers->all);
	free(lockers->text);
}

bool ceph_is_among(const struct ceph_locker *locker, const struct ceph_lockers *lockers)
{
	for (const struct ceph_locker *each = lockers->all; each && each->client; each++)
		if (!strcmp(each->client, locker->client) && !strcmp(each->cookie, locker->cookie))
			return true;
	return false;
}

bool ceph_is_client(const char *client, uint64_t instance_id)
{
	char name[32];

	snprintf(name, sizeof(name), "client.%" PRIu64, instance_id);
	return !strcmp(name, client);
}

bool ceph_is_us(struct ceph_disk *disk, const char *client)
{
	return ceph_is_client(client, libceph.rados_get_instance_id(disk->cluster));
}

int ceph_lock(struct ceph_disk *disk, const char *lock, const char *cookie, const char *tag)
{
	int rc =
		libceph.rados_lock_shared(disk->pool, disk->header, lock, cookie, tag, "", NULL, 0);

	return rc == -EEXIST ? 0 : rc;
}

int ceph_break_lock(struct ceph_disk *disk, const char *lock, const struct ceph_locker *locker)
{
	int rc = libceph.rados_break_lock(disk->pool, disk->header, lock, locker->client,
					  locker->cookie);

	return rc == -ENOENT ? 0 : rc;
}

int ceph_forget_client(struct ceph_disk *disk, const char *client)
{
	static const char *const locks[] = { CEPH_MEMBERS_LOCK, CEPH_WRITERS_LOCK };
	int rc = 0;

	for (unsigned i = 0; i < ARRAY_SIZE(locks) && rc == 0; i++) {
		struct ceph_lockers lockers;

		rc = ceph_list_lockers(disk, locks[i], &lockers);
		for (const struct ceph_locker *each = lockers.all; each->client && rc == 0; each++)
			if (!strcmp(each->client, client))
				rc = ceph_break_lock(disk, locks[i], each);
		ceph_free_lockers(&lockers);
	}
	return rc;
}

int ceph_notify(struct ceph_disk *disk, const void *payload, size_t bytes, uint64_t timeout_ms,
		struct ceph_acks *acks)
{
	size_t reply_bytes = 0;
	char *reply = NULL;
	int rc = libceph.rados_notify2(disk->pool, disk->header, payload, (int)bytes, timeout_ms,
				       &reply, &reply_bytes);

	*acks = (struct ceph_acks){ 0 };
	if (!reply)
		return rc ?: -EPROTO;
	rc = libceph.rados_decode_notify_response(reply, reply_bytes, &acks->all, &acks->count,
						  &acks->silent, &(size_t){ 0 });
	libceph.rados_buffer_free(reply);
	return rc;
}

void ceph_free_acks(struct ceph_acks *acks)
{
	libceph.rados_free_notify_response(acks->all, acks->count, acks->silent);
}
