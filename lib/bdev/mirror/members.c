/* How a device becomes a member of a mirror, and stops being one. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "bdev/raid/raid.h"
#include "mirror.h"

#define FIRST_RETRY_NS	 (5 * NS_PER_S)
#define RETRY_DOUBLINGS	 7
#define LEAVING_PATIENCE NS_PER_S

#define TO_OVERWRITE "To lose what it holds, add it with `overwrite`."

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
	uint64_t deadline_ns = monotonic_ns() + LEAVING_PATIENCE;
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

/* ---- Examining ---- */

int member_check_fit(const struct member *member, struct error *error)
{
	const struct mirror_header *header = &member->mirror->record.header;
	uint64_t nblocks = header->nblocks + mirror_data_lba(member->mirror);
	const struct bdev *bdev = member->bdev;

	if (bdev == &member->mirror->bdev || bdev_is_above(member->bdev, &member->mirror->bdev))
		return fail(error, EINVAL, "'%s' cannot be a member of '%s', which it depends on.",
			    bdev->name, member->mirror->bdev.name);
	if (bdev->read_only)
		return fail(error, EINVAL, "'%s' is read-only, and a member must take writes.",
			    bdev->name);
	if (bdev->block_size != header->block_size)
		return fail(error, EINVAL, "'%s' has %u-byte blocks, and the mirror has %u.",
			    bdev->name, bdev->block_size, header->block_size);
	if (bdev->nblocks < nblocks)
		return fail(error, EINVAL,
			    "'%s' is too small: it has %" PRIu64 " blocks, and a member of this "
			    "mirror needs %" PRIu64 ".",
			    bdev->name, (uint64_t)bdev->nblocks, nblocks);
	return 0;
}

static enum bdev_status run_on_label(struct member_batch *batch, struct member *member,
				     enum bdev_op op)
{
	const struct bdev *bdev = member->bdev;
	uint32_t nblocks = MIN(RECORD_AREA_BYTES / bdev->block_size, bdev->nblocks);

	batch->memory = xalloc(RECORD_AREA_BYTES);
	member_batch_add(batch, member,
			 &(struct bdev_io){ .op = op,
					    .flags = op == BDEV_WRITE ? BDEV_FUA : 0,
					    .nblocks = nblocks,
					    .data = io_vec_over(&(struct iovec){ 0 }, batch->memory,
								nblocks * bdev->block_size) });
	member_batch_run_briefly(batch);
	return member_batch_status(batch, 0);
}

static void read_label(struct member *member, const void *area, struct finding *finding)
{
	unsigned copy;

	finding->content = mirror_record_decode(area, &finding->label, &copy);
	member->next_copy = finding->content == RECORD_FOUND && !copy;
	uuid_copy(finding->mirror_id, finding->label.header.id);
	uuid_copy(finding->member_id, finding->label.header.member_id);
}

/* A device in RAM has no note. It is only known for as long as the mirror holds it. */
static void read_note(struct member *member, struct finding *finding)
{
	int rc = member->was_attached ? 0 : -ENOENT;

	uuid_copy(finding->member_id, member->bdev->storage);
	uuid_copy(finding->mirror_id, member->mirror->record.header.id);
	if (!member->was_attached && !member->bdev->ephemeral && bdev_state_dir())
		WITHOUT_CONTROL_LOCK(
			rc = folder_read_note(finding->member_id, finding->mirror_id, NULL));
	finding->content = rc == 0 ? RECORD_FOUND : rc == -ENOENT ? RECORD_NONE : RECORD_DAMAGED;
}

/*
 * The flush is for a label that a killed daemon left in the cache: the other copy is about to be
 * overwritten.
 */
void member_examine(struct member *member, struct finding *finding)
{
	struct member_batch *read = member_batch_create(member->mirror, 1),
			    *flush = member_batch_create(member->mirror, 1);
	enum bdev_status status = run_on_label(read, member, BDEV_READ);

	finding->member = member;
	finding->usable = status == BDEV_OK;
	if (finding->usable) {
		member_batch_add(flush, member, &(struct bdev_io){ .op = BDEV_FLUSH });
		member_batch_run_briefly(flush);
		status = member_batch_status(flush, 0);
		finding->flushes = status == BDEV_OK;
		finding->usable = !member_batch_is_late(flush);
	}
	if (status != BDEV_OK)
		error_set(&member->reason, "'%s' cannot be %s: %s.", member->bdev->name,
			  flush->count ? "flushed" : "read",
			  member->late_requests ? "it does not answer" : bdev_status_text(status));
	if (!member->mirror->labelled)
		read_note(member, finding);
	else if (flush->count)
		read_label(member, read->memory, finding);
	member_batch_free(read);
	member_batch_free(flush);
}

bool finding_is_whole(const struct finding *finding)
{
	const struct mirror_header *own = &finding->label.header;
	int slot = record_find_slot(own, finding->member_id);

	return finding->content == RECORD_FOUND && slot >= 0 &&
	       own->slots[slot].state == SLOT_IN_SYNC;
}

enum standing member_standing(const struct finding *finding)
{
	const struct mirror *mirror = finding->member->mirror;
	const struct mirror_header *header = &mirror->record.header, *own = &finding->label.header;
	int slot = record_find_slot(header, finding->member_id);

	if (finding->content != RECORD_FOUND || uuid_compare(finding->mirror_id, header->id))
		return STANDING_STRANGER;
	if (slot < 0 || (mirror->slots[slot] && mirror->slots[slot] != finding->member))
		return STANDING_FORMER;
	if (!mirror->labelled)
		return STANDING_KNOWN;
	if (own->generation > header->slots[slot].generation)
		return finding_is_whole(finding) ? STANDING_DIVERGED : STANDING_ROLLED_BACK;
	return own->sequence < header->slots[slot].sequence ? STANDING_ROLLED_BACK : STANDING_KNOWN;
}

int member_wipe_label(struct member *member, struct error *error)
{
	struct member_batch *batch = member_batch_create(member->mirror, 1);
	enum bdev_status status =
		member->mirror->labelled ? run_on_label(batch, member, BDEV_WRITE) : BDEV_OK;

	member_batch_free(batch);
	member->next_copy = 0;
	if (status == BDEV_OK)
		return 0;
	return fail(error, EIO, "Cannot write the label of '%s': %s.", member->bdev->name,
		    bdev_status_text(status));
}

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

struct member *mirror_find_member(const struct mirror *mirror, const char *name)
{
	struct member *member;

	/* The newest first: one that is being deleted may have a successor of its name. */
	TAILQ_FOREACH_REVERSE(member, &mirror->members, member_list, link)
		if (!strcmp(member->bdev->name, name))
			break;
	return member;
}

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
