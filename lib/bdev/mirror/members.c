/* The devices that a mirror holds, and how they leave it. */
#include <stdlib.h>

#include "mirror.h"

#define FIRST_RETRY_NS	    (5 * NS_PER_S)
#define RETRY_DOUBLINGS	    7
#define LEAVING_PATIENCE_NS NS_PER_S

/* ---- Holding ---- */

static bool is_last_in_sync(const struct member *member)
{
	return member->slot >= 0 && mirror_in_sync(member->mirror) == BIT(member->slot);
}

/* With the mirror's lock, so that no reactor still has it in its view. */
bool member_release_if_idle(struct member *member)
{
	struct mirror *mirror = member->mirror;

	if (member->late_requests || refcount_read(&member->users))
		return false;
	if (member->slot >= 0)
		mirror->slots[member->slot] = NULL;
	TAILQ_REMOVE(&mirror->members, member, link);
	bdev_release_holder(member->bdev, &member->holder);
	free(member);
	return true;
}

/* Gives it a moment, as I/O to a healthy device ends soon. Otherwise upkeep releases it. */
static void let_go(struct member *member)
{
	uint64_t deadline_ns = monotonic_ns() + LEAVING_PATIENCE_NS;
	struct mirror *mirror = member->mirror;

	job_cancel(member->job, NULL);
	control_poll_until((!member->late_requests && refcount_read(&member->users) == 1) ||
			   monotonic_ns() > deadline_ns);
	refcount_put(&member->users);
	mirror_release_leavers(mirror);
}

static void evict(struct bdev_holder *holder)
{
	struct member *member = container_of(holder, struct member, holder);
	struct mirror *mirror = member->mirror;
	bool is_fatal;

	member->leaving = true;
	refcount_get(&mirror->users);
	refcount_get(&member->users);
	object_lock(&mirror->lock);
	is_fatal = mirror->running && is_last_in_sync(member);
	if (mirror->running && member_is_attached(member) && !is_fatal) {
		mirror_drop(mirror, BIT(member->slot), "It has gone.");
		mirror_commit(mirror, NULL);
	}
	object_unlock(&mirror->lock);
	if (is_fatal)
		refcount_put(&member->users);
	else
		let_go(member);
	refcount_put(&mirror->users);
	if (is_fatal)
		bdev_delete(&mirror->bdev);
}

static void follow_successor(struct bdev_holder *holder, struct bdev *successor)
{
	struct member *member = container_of(holder, struct member, holder);

	member->bdev = successor;
	mirror_follow_replacement(member);
}

/* Without labels, the record knows a member by its storage, which a move would change. */
void member_allow_replacing(struct member *member, bool allowed)
{
	member->holder.replaced = allowed && member->mirror->labelled ? follow_successor : NULL;
}

struct member *member_hold(struct mirror *mirror, struct bdev *bdev, struct error *error)
{
	struct member *member = xalloc(sizeof(*member));

	*member = (struct member){
		.bdev = bdev,
		.holder = { .kind = "the mirror", .name = mirror->bdev.name, .evict = evict },
		.mirror = mirror,
		.slot = -1,
	};
	if (bdev_hold(bdev, &member->holder, error)) {
		free(member);
		return NULL;
	}
	TAILQ_INSERT_TAIL(&mirror->members, member, link);
	return member;
}

/* One that keeps failing is tried less often, since each hang costs guests a time-out. */
void member_retry_later(struct member *member)
{
	member->retry_ns =
		monotonic_ns() + (FIRST_RETRY_NS << MIN(member->failures, RETRY_DOUBLINGS));
	member->failures++;
}

struct member *mirror_find_member(const struct mirror *mirror, const char *name)
{
	struct member *member;

	/* The newest first: one that is being deleted may have a successor of its name. */
	TAILQ_FOREACH_REVERSE(member, &mirror->members, member_list, link)
		if (!strcmp(member->bdev->name, name))
			break;
	return member;
}

/* ---- Removing ---- */

bool bdev_mirror_needs(struct bdev *bdev, const char *name)
{
	const struct member *member = mirror_find_member(mirror_of(bdev), name);

	return member && is_last_in_sync(member);
}

static int empty_slot(struct mirror *mirror, int index, struct error *error)
{
	struct mirror_slot *slot = &mirror->record.header.slots[index], old = *slot;

	if (mirror->slots[index])
		mirror->slots[index]->slot = -1;
	mirror->slots[index] = NULL;
	mirror->attached &= ~BIT(index);
	mirror->slots_changed = true;
	memset(slot, 0, sizeof(*slot));
	memset(&mirror->record.missed[index], 0, sizeof(struct regions));
	mirror_stop_reading(mirror);
	if (mirror_commit(mirror, error) != BDEV_OK)
		return -EIO;
	if (!mirror->labelled && mirror->uses_folder)
		WITHOUT_CONTROL_LOCK(folder_remove_note(old.member_id, mirror->record.header.id));
	return 0;
}

int bdev_mirror_remove(struct bdev *bdev, const char *name, struct error *error)
{
	struct mirror *mirror = mirror_of(bdev);
	struct member *member;
	int slot, rc = 0;

	refcount_get(&mirror->users);
	object_lock(&mirror->lock);
	member = mirror_find_member(mirror, name);
	slot = member && member->slot >= 0 ? member->slot : mirror_slot_named(mirror, name);
	if (member && is_last_in_sync(member)) {
		rc = fail(error, EBUSY,
			  "'%s' is the only member of '%s' that is in sync. Add another, and wait "
			  "until it is rebuilt.",
			  name, bdev->name);
		member = NULL;
	} else if (member) {
		member->leaving = true;
		refcount_get(&member->users);
	}
	if (rc == 0 && slot >= 0)
		rc = empty_slot(mirror, slot, error);
	object_unlock(&mirror->lock);
	if (member)
		let_go(member);
	mirror_show_state(mirror);
	refcount_put(&mirror->users);
	return rc;
}
