/* How a device becomes a member of a mirror, or becomes one again. */
#include <stdlib.h>

#include "bdev/raid/raid.h"
#include "mirror.h"

#define TO_OVERWRITE "To lose what it holds, add it with `overwrite`."

/* ---- Slots ---- */

void mirror_forget_content(struct mirror *mirror, unsigned slot)
{
	mirror->record.header.slots[slot].state = SLOT_BEHIND;
	mirror->record.header.slots[slot].sequence = 0;
	regions_fill(&mirror->record.missed[slot], record_region_count(&mirror->record.header));
}

static void occupy(struct member *member, int slot)
{
	struct mirror *mirror = member->mirror;

	if (member->slot >= 0)
		mirror->slots[member->slot] = NULL;
	member->slot = slot;
	mirror->slots[slot] = member;
	regions_add_all(&mirror->record.missed[slot], &mirror->record.dirty);
	mirror_attach(member);
}

void member_take_slot(const struct finding *finding)
{
	struct mirror *mirror = finding->member->mirror;
	int slot = record_find_slot(&mirror->record.header, finding->member_id);

	if (member_standing(finding) == STANDING_ROLLED_BACK)
		mirror_forget_content(mirror, slot);
	occupy(finding->member, slot);
}

int mirror_slot_named(const struct mirror *mirror, const char *name)
{
	FOR_EACH_SLOT(slot, record_slots_in(&mirror->record.header, SLOT_BEHIND))
		if (!mirror->slots[slot] && !strcmp(mirror->record.header.slots[slot].name, name))
			return (int)slot;
	return -1;
}

/* Its own old one, or that of the missing member that it is named after, or an empty one. */
static int choose_slot(const struct finding *finding)
{
	const struct member *member = finding->member;
	const struct mirror *mirror = member->mirror;
	unsigned empty = record_slots_in(&mirror->record.header, SLOT_EMPTY);
	int slot = record_find_slot(&mirror->record.header, finding->member_id);

	if (member->slot >= 0)
		return member->slot;
	if (slot < 0 || mirror->slots[slot])
		slot = mirror_slot_named(mirror, member->bdev->name);
	return slot < 0 && empty ? __builtin_ctz(empty) : slot;
}

static int refuse_ninth(const struct mirror *mirror, struct error *error)
{
	return fail(error, EINVAL, "'%s' has %d members, which is the most. Remove one first.",
		    mirror->bdev.name, MIRROR_SLOTS);
}

int member_take_new_slot(const struct finding *finding, struct error *error)
{
	struct member *member = finding->member;
	struct mirror *mirror = member->mirror;
	struct mirror_header *header = &mirror->record.header;
	int slot = choose_slot(finding), rc = 0;

	if (slot < 0)
		return refuse_ninth(mirror, error);
	if (!mirror->labelled && !member->bdev->ephemeral)
		WITHOUT_CONTROL_LOCK(rc = folder_write_note(finding->member_id, header->id, error));
	if (rc)
		return rc;
	if (mirror->labelled)
		uuid_generate_random(header->slots[slot].member_id);
	else
		uuid_copy(header->slots[slot].member_id, finding->member_id);
	header->slot_count = MAX(header->slot_count, slot + 1U);
	mirror_forget_content(mirror, slot);
	occupy(member, slot);
	return 0;
}

/* ---- Joining ---- */

static int check_stranger(const struct finding *finding, enum bdev_mirror_consent consent,
			  struct error *error)
{
	struct bdev *bdev = finding->member->bdev;
	bool asked = consent == BDEV_MIRROR_IF_FORMER;
	int rc;

	if (finding->content == RECORD_DAMAGED && !asked)
		return fail(error, EINVAL,
			    "The label of '%s' is damaged. bdev_raid_add_base_bdev rebuilds it.",
			    bdev->name);
	if (finding->content == RECORD_DAMAGED)
		return 0;
	if (finding->content != RECORD_NONE)
		return fail(error, EINVAL, "'%s' belongs to another mirror. " TO_OVERWRITE,
			    bdev->name);
	/* A mirror without labels is SPDK's kind, and SPDK adds a device whatever it holds. */
	WITHOUT_CONTROL_LOCK(rc = asked && !finding->member->mirror->labelled
					  ? raid_check_unlabelled(bdev, error)
					  : raid_check_blank(bdev, NULL, error));
	return rc == -EINVAL
		       ? fail(error, EINVAL, "'%s' holds other data. " TO_OVERWRITE, bdev->name)
		       : rc;
}

static int check_consent(const struct finding *finding, enum bdev_mirror_consent consent,
			 struct error *error)
{
	enum standing standing = member_standing(finding);

	if (choose_slot(finding) < 0)
		return refuse_ninth(finding->member->mirror, error);
	if (consent == BDEV_MIRROR_OVERWRITE)
		return 0;
	if (standing == STANDING_STRANGER)
		return check_stranger(finding, consent, error);
	if (standing == STANDING_DIVERGED)
		return fail(error, EINVAL,
			    "'%s' has been served apart from the mirror, and may hold writes that "
			    "the mirror lacks. " TO_OVERWRITE,
			    finding->member->bdev->name);
	if (consent == BDEV_MIRROR_IF_FORMER)
		return 0;
	return fail(error, EINVAL,
		    "'%s' is no longer a member, or is a copy of one. bdev_raid_add_base_bdev "
		    "rebuilds it.",
		    finding->member->bdev->name);
}

static int enter(const struct finding *finding, bool is_known, struct error *error)
{
	struct member *member = finding->member;
	struct mirror *mirror = member->mirror;
	int rc = 0;

	if (member->leaving || mirror->closing ||
	    (is_known && member_standing(finding) > STANDING_ROLLED_BACK))
		return fail(error, ENODEV, "'%s' was removed meanwhile.", member->bdev->name);
	if (is_known)
		member_take_slot(finding);
	else
		rc = member_take_new_slot(finding, error);
	if (rc)
		return rc;
	log_notice("%s: '%s' joins it", mirror->bdev.name, member->bdev->name);
	mirror_commit(mirror, NULL);
	return 0;
}

static int join(struct finding *finding, enum bdev_mirror_consent consent, struct error *error)
{
	struct member *member = finding->member;
	bool is_known;
	int rc = 0;

	member_examine(member, finding);
	if (!finding->flushes)
		return fail(error, EIO, "%s", member->reason.text);
	is_known = member_standing(finding) <= STANDING_ROLLED_BACK &&
		   consent != BDEV_MIRROR_OVERWRITE;
	if (!is_known)
		rc = check_consent(finding, consent, error) ?: member_wipe_label(member, error);
	if (rc)
		return rc;
	object_lock(&member->mirror->lock);
	rc = enter(finding, is_known, error);
	object_unlock(&member->mirror->lock);
	return rc;
}

int member_join(struct member *member, enum bdev_mirror_consent consent, struct error *error)
{
	struct finding *finding;
	int rc = member_check_fit(member, error);

	if (rc)
		return rc;
	if (member->late_requests || refcount_read(&member->users))
		return fail(error, EBUSY,
			    "'%s' has not ended its old requests, which could overwrite newer "
			    "data. It joins by itself once it has.",
			    member->bdev->name);
	finding = xalloc(sizeof(*finding));
	finding->member = member;
	refcount_get(&member->users);
	member_allow_replacing(member, false);
	rc = join(finding, consent, error);
	member_allow_replacing(member, true);
	refcount_put(&member->users);
	mirror_start_jobs(member->mirror);
	free(finding);
	return rc;
}

/* ---- The operator's calls ---- */

static int resume_rebuild(struct member *member, struct error *error)
{
	struct mirror *mirror = member->mirror;

	if (member->job || mirror_in_sync(mirror) & BIT(member->slot))
		return fail(error, EEXIST, "'%s' is a member of '%s' already.", member->bdev->name,
			    mirror->bdev.name);
	member->retry_ns = 0;
	mirror_start_jobs(mirror);
	return 0;
}

int bdev_mirror_add(struct bdev *bdev, struct bdev *added, enum bdev_mirror_consent consent,
		    struct error *error)
{
	struct mirror *mirror = mirror_of(bdev);
	struct member *held = mirror_find_member(mirror, added->name), *member;
	int rc;

	if (held && held->bdev != added)
		held = NULL;
	if (held && held->leaving)
		return fail(error, EBUSY, "'%s' has been removed, and still has old requests.",
			    added->name);
	if (held && member_is_attached(held))
		return resume_rebuild(held, error);
	member = held ?: member_hold(mirror, added, error);
	if (!member)
		return -EBUSY;
	refcount_get(&mirror->users);
	member->failures = 0;
	member->retry_ns = 0;
	rc = member_join(member, consent, error);
	member->leaving |= rc && !held;
	if (rc)
		mirror_release_leavers(mirror);
	refcount_put(&mirror->users);
	return rc;
}

void bdev_mirror_offer(struct bdev *bdev, struct bdev *offered)
{
	struct mirror *mirror = mirror_of(bdev);
	const struct member *held = mirror_find_member(mirror, offered->name);
	struct error error;

	if (held && held->bdev == offered)
		return;
	if (!member_hold(mirror, offered, &error))
		log_error("%s: cannot take back its member: %s", bdev->name, error.text);
	mirror_upkeep_soon(mirror);
}
