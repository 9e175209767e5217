/* Notifying the other daemons of a logical unit, and blocklisting those that do not answer. */
#include <stdlib.h>
#include <string.h>

#include "members.h"

/* One notification, and the lock's holders before and after it. */
struct round {
	struct ceph_member *ours;
	bool is_reserved;
	struct ceph_lockers before, after;
	struct ceph_acks acks;
};

static bool is_peer(const struct ceph_member *ours, const struct ceph_locker *locker)
{
	return !strncmp(locker->cookie, ours->cookie, UUID_STR_LEN) &&
	       !ceph_is_us(ours->disk, locker->client);
}

static bool has_peers(const struct ceph_member *ours, const struct ceph_lockers *lockers)
{
	for (const struct ceph_locker *each = lockers->all; each->client; each++)
		if (is_peer(ours, each))
			return true;
	return false;
}

/* A daemon that is frozen for as long as this waits has lost its lease when it thaws. */
static int run_round(struct round *round, const struct ceph_notification *notification)
{
	struct ceph_disk *disk = round->ours->disk;
	int rc = ceph_list_lockers(disk, CEPH_MEMBERS_LOCK, &round->before);

	if (rc || !has_peers(round->ours, &round->before))
		return rc;
	return ceph_notify(disk, notification, sizeof(*notification),
			   ceph_lease_ns(disk) / NS_PER_MS, &round->acks)
		       ?: ceph_list_lockers(disk, CEPH_MEMBERS_LOCK, &round->after);
}

static void free_round(struct round *round)
{
	ceph_free_lockers(&round->before);
	ceph_free_lockers(&round->after);
	ceph_free_acks(&round->acks);
}

/* librbd answers too, through the same connection. */
static bool has_answered(const struct round *round, const struct ceph_locker *peer)
{
	uint64_t daemon = strtoull(peer->cookie + UUID_STR_LEN, NULL, 16);

	for (size_t i = 0; i < round->acks.count; i++) {
		const struct notify_ack_t *ack = &round->acks.all[i];

		if (ack->payload_len == CEPH_ANSWER_BYTES &&
		    !memcmp(ack->payload, &daemon, sizeof(daemon)) &&
		    ceph_is_client(peer->client, ack->notifier_id))
			return true;
	}
	return false;
}

/* It has neither just left nor just come. */
static bool is_silent(const struct round *round, const struct ceph_locker *locker)
{
	return is_peer(round->ours, locker) && ceph_is_among(locker, &round->after) &&
	       !has_answered(round, locker);
}

/*
 * Returns 1 if the peer must not reconnect, as no reservation guards whoever takes its place: it is
 * blocklisted already, or is about to lose the exclusive lock.
 */
static int must_stay_out(const struct round *round, const struct ceph_locker *peer)
{
	struct ceph_disk *disk = round->ours->disk;
	int rc = round->is_reserved ? 0 : ceph_is_owner(disk, peer->client);

	return rc ?: ceph_is_blocklisted(disk, peer->address);
}

/* The attribute lets the peer reconnect. */
static int cut_off(const struct round *round, const struct ceph_locker *peer)
{
	struct ceph_disk *disk = round->ours->disk;
	char *name = xasprintf(CEPH_CUT_OFF_PREFIX "%s", peer->cookie);
	int stays_out = must_stay_out(round, peer), rc = MIN(stays_out, 0);

	if (stays_out == 0)
		rc = libceph.rados_setxattr(disk->pool, disk->header, name, peer->client,
					    strlen(peer->client));
	if (rc == 0)
		rc = ceph_blocklist(disk, peer->address, CEPH_BLOCKLIST_SILENT_S);
	if (rc == 0)
		log_warning("%s: blocklisted %s, a daemon that serves %s and did not answer",
			    disk->bdev.name, peer->address, disk->spec);
	if (rc == 0 && !stays_out)
		log_notice(
			"%s: that daemon will reconnect when it can. To keep it out: rados -p POOL "
			"rmxattr %s %s",
			disk->bdev.name, disk->header, name);
	else if (stays_out == 0)
		libceph.rados_rmxattr(disk->pool, disk->header, name);
	free(name);
	return rc;
}

/*
 * A peer's lock goes only in the round after its blocklisting, by when the others have the OSD map
 * with that. Returns 1 if another round is needed.
 */
static int deal_with_silent(const struct round *round, const struct round *last)
{
	struct ceph_disk *disk = round->ours->disk;
	int rc = 0, again = 0;

	for (const struct ceph_locker *each = round->before.all; each->client && !rc; each++) {
		if (is_silent(round, each) &&
		    !(ceph_is_among(each, &last->before) && is_silent(last, each))) {
			rc = cut_off(round, each);
			again = 1;
		}
	}
	for (const struct ceph_locker *each = round->before.all; each->client && !rc; each++)
		if (!again && is_silent(round, each))
			rc = ceph_forget_client(disk, each->client);
	return rc ?: again;
}

static bool has_twin(const struct round *round)
{
	for (const struct ceph_locker *each = round->before.all; each && each->client; each++)
		if (is_peer(round->ours, each) && !strcmp(each->cookie, round->ours->cookie) &&
		    has_answered(round, each))
			return true;
	return false;
}

int ceph_spread(struct bdev_member *member, bool is_reserved, struct error *error)
{
	struct ceph_notification notification = ceph_notification_for(member);
	struct ceph_disk *disk = ceph_disk_of(member->keeper);
	struct round last = { .ours = member->driver };
	bool twins;
	int rc;

	ceph_use(disk);
	do {
		struct round round = { .ours = member->driver, .is_reserved = is_reserved };

		rc = run_round(&round, &notification) ?: deal_with_silent(&round, &last);
		free_round(&last);
		last = round;
	} while (rc > 0);
	twins = has_twin(&last);
	free_round(&last);
	rc = ceph_end_use(disk, rc ?: libceph.rados_wait_for_latest_osdmap(disk->cluster));
	if (rc)
		return ceph_failure(disk, "reach or blocklist every daemon that serves", rc, error);
	if (twins)
		return fail(error, EEXIST,
			    "Another daemon on %s has this one's machine ID, host name and RPC "
			    "socket, so their VMs cannot be told apart. Change one of those.",
			    disk->spec);
	return 0;
}

int ceph_ask(struct bdev_member *member, const char *question, struct bdev_answer *answers,
	     unsigned most, struct error *error)
{
	struct ceph_notification notification = ceph_notification_for(member);
	struct ceph_disk *disk = ceph_disk_of(member->keeper);
	struct round round = { .ours = member->driver };
	unsigned count = 0;
	int rc;

	notification.is_question = true;
	memccpy(notification.question, question, 0, NAME_BYTES - 1);
	ceph_use(disk);
	rc = ceph_end_use(disk, run_round(&round, &notification));
	for (size_t i = 0; i < round.acks.count && count < most; i++) {
		if (round.acks.all[i].payload_len != CEPH_ANSWER_BYTES)
			continue;
		memcpy(&answers[count], round.acks.all[i].payload, CEPH_ANSWER_BYTES);
		count += answers[count].daemon != member->daemon;
	}
	free_round(&round);
	return rc ? ceph_failure(disk, "ask the other daemons that serve", rc, error) : (int)count;
}
