/*
 * The daemons that serve a logical unit on an image. Each watches the image's header, and then
 * takes a lock there, and only then loads the unit's record. A daemon that has changed the record
 * lists the lock's holders, and then notifies. So each either loads the change as it joins, or is
 * on the list, and must answer or be blocklisted.
 */
#pragma once

#include "rbd.h"
#include "vscsi/bdev/reservations.h"

#define CEPH_COOKIE_BYTES (UUID_STR_LEN + 1 + 16)

/* Stored: an attribute, followed by a cookie. Its value names the client. */
#define CEPH_CUT_OFF_PREFIX "vscsid.cut-off."

struct ceph_member {
	struct bdev_member *member;
	struct ceph_disk *disk;
	char cookie[CEPH_COOKIE_BYTES]; /* stored: "<unit's UUID>.<daemon in hex>" */
	struct workqueue inbox;
	struct message reload;
	atomic_bool reload_posted;

	/* Under the disk's `members_mutex`. */
	uint64_t watch; /* 0 if there is none */
	LIST_ENTRY(ceph_member) link;
};

/*
 * librbd watches the header too, and answers only what it can decode. So this starts as its own
 * messages do, with an operation that it does not know. Little-endian.
 */
struct ceph_notification {
	uint8_t version, oldest_version;
	uint32_t rest_bytes;
	char operation[4];
	uuid_t unit;
	uint8_t is_question;
	char question[NAME_BYTES];
} __attribute__((packed));

/* What a member answers is a struct bdev_answer up to the end of `value`. */
#define CEPH_ANSWER_BYTES 12

static inline struct ceph_notification ceph_notification_for(const struct bdev_member *member)
{
	struct ceph_notification notification = {
		.version = 1,
		.oldest_version = 1,
		.rest_bytes = sizeof(notification) - offsetof(struct ceph_notification, operation),
		.operation = { 'v', 's', 'c', '1' },
	};

	uuid_copy(notification.unit, member->unit);
	return notification;
}

/* ---- spread.c ---- */

int ceph_spread(struct bdev_member *member, bool is_reserved, struct error *error);
int ceph_ask(struct bdev_member *member, const char *question, struct bdev_answer *answers,
	     unsigned most, struct error *error);
