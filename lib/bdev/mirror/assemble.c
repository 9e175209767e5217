/* Making a mirror from the members that are there: a new one, or the one that they describe. */
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "bdev/raid/raid.h"
#include "mirror.h"
#include "vscsi/sharing.h"

/* Small regions are quick to resynchronise, and large ones are marked dirty less often. */
#define USUAL_REGIONS	   256
#define LEAST_REGION_BYTES MiB
#define USUAL_REGION_BYTES (64 * MiB)

#define TO_FORCE "call bdev_raid_create again with `force`"

struct assembly {
	struct mirror *mirror;
	const struct bdev_mirror_config *config;
	struct error *error;
	bool is_vouched_for; /* the state folder knows the latest members */
	struct mirror_record folder;
	unsigned count;
	struct finding findings[MIRROR_SLOTS];
};

#define FOR_EACH_FINDING(finding, assembly)                                                        \
	for (struct finding * (finding) = (assembly)->findings;                                    \
	     (finding) < (assembly)->findings + (assembly)->count; (finding)++)

static const char *name_of(const struct finding *finding)
{
	return finding->member->bdev->name;
}

static void name_this_daemon(uuid_t owner)
{
	char host[HOST_NAME_MAX + 1] = "";

	gethostname(host, sizeof(host));
	bdev_derive_uuid(owner, NULL, "owner %s on %s", bdev_instance(), host);
}

/* ---- A new mirror ---- */

static unsigned choose_region_shift(const struct mirror_header *header, uint32_t wanted_bytes)
{
	uint64_t bytes = header->nblocks * header->block_size;
	uint64_t region = MAX(wanted_bytes ?: LEAST_REGION_BYTES, header->block_size);

	while (region * MAX_REGIONS < bytes ||
	       (!wanted_bytes && region < USUAL_REGION_BYTES && region * USUAL_REGIONS < bytes))
		region *= 2;
	return __builtin_ctzll(region / header->block_size);
}

static void design(struct assembly *assembly)
{
	struct mirror_header *header = &assembly->mirror->record.header;
	uint64_t nblocks = UINT64_MAX, data_lba;

	memset(&assembly->mirror->record, 0, sizeof(struct mirror_record));
	header->block_size = assembly->findings[0].member->bdev->block_size;
	header->flags = MIRROR_UNMAPS;
	uuid_generate_random(header->id);
	/*
	 * From the members', so that a mirror of RAM disks also has the same one after a restart.
	 */
	FOR_EACH_FINDING(finding, assembly) {
		const struct bdev *bdev = finding->member->bdev;
		char text[UUID_STR_LEN];

		nblocks = MIN(nblocks, bdev->nblocks);
		if (!bdev->unmap_zeroes)
			header->flags &= ~MIRROR_UNMAPS;
		uuid_unparse_lower(header->uuid, text);
		bdev_derive_uuid(header->uuid, bdev->uuid, "mirror %s", text);
	}
	if (!uuid_is_null(assembly->config->uuid))
		uuid_copy(header->uuid, assembly->config->uuid);
	data_lba = mirror_data_lba(assembly->mirror);
	header->nblocks = MAX(nblocks, data_lba + 1) - data_lba;
	header->region_shift = choose_region_shift(header, assembly->config->region_bytes);
}

/* Clears `*same` unless the member is known to read as zeroes. */
static int check_newcomer(const struct assembly *assembly, const struct finding *finding,
			  bool *same)
{
	enum bdev_raid_labels labels = assembly->config->labels;
	struct bdev *bdev = finding->member->bdev;
	struct error *error = assembly->error;
	bool zeroes = false;
	int rc = member_check_fit(finding->member, error);

	if (rc == 0 && !finding->flushes)
		rc = fail(error, EIO, "%s", finding->member->reason.text);
	if (rc == 0 && !assembly->mirror->labelled && !bdev->ephemeral && !bdev_state_dir())
		rc = fail(error, EINVAL, "A mirror without labels needs a state folder.");
	if (rc == 0 && (labels == BDEV_RAID_LABELS_AUTO || labels == BDEV_RAID_LABELS_CREATE))
		WITHOUT_CONTROL_LOCK(
			rc = raid_check_blank(
				bdev, labels == BDEV_RAID_LABELS_AUTO ? &zeroes : NULL, error));
	*same &= zeroes;
	return rc;
}

static int check_may_be_new(struct assembly *assembly)
{
	const struct bdev_mirror_config *config = assembly->config;

	if (config->missing && !config->force)
		return fail(assembly->error, ENODEV,
			    "It needs '%s', since nothing shows that another member is up to date.",
			    config->missing);
	if (config->labels != BDEV_RAID_LABELS_UNCHECKED || config->force)
		return 0;
	FOR_EACH_FINDING(finding, assembly)
		if (!finding->member->bdev->ephemeral)
			return fail(assembly->error, ESTALE,
				    "The state folder has no record of the mirror '%s', so any "
				    "member may be stale. Restore the folder, or list an "
				    "up-to-date member first and " TO_FORCE ".",
				    config->name);
	return 0;
}

static void declare_in_sync(struct mirror *mirror)
{
	FOR_EACH_SLOT(slot, mirror->attached)
		mirror->record.header.slots[slot].state = SLOT_IN_SYNC;
	memset(mirror->record.missed, 0, sizeof(mirror->record.missed));
	mirror->slots_changed = true;
}

/* As if the first member were added to, so that a crash leaves a mirror that starts. */
static int enrol_all(struct assembly *assembly, bool same)
{
	struct mirror *mirror = assembly->mirror;
	struct error *error = assembly->error;
	int rc = 0;

	name_this_daemon(mirror->record.header.owner);
	FOR_EACH_FINDING(finding, assembly) {
		rc = rc ?: member_take_new_slot(finding, error);
		if (finding == assembly->findings)
			declare_in_sync(mirror);
		if (mirror->labelled)
			rc = rc ?: mirror_commit_to_all(mirror, error);
	}
	declare_in_sync(mirror);
	if (!same)
		regions_fill(&mirror->record.dirty, record_region_count(&mirror->record.header));
	return rc ?: mirror_commit_to_all(mirror, error);
}

static int make_new(struct assembly *assembly)
{
	bool same = true;
	int rc = check_may_be_new(assembly);

	design(assembly);
	FOR_EACH_FINDING(finding, assembly)
		rc = rc ?: check_newcomer(assembly, finding, &same);
	FOR_EACH_FINDING(finding, assembly)
		rc = rc ?: member_wipe_label(finding->member, assembly->error);
	assembly->mirror->is_new = true;
	return rc ?: enrol_all(assembly, same || assembly->config->assume_clean);
}

/* ---- Judging the members of an old one ---- */

static bool has_label(const struct assembly *assembly, const struct finding *finding)
{
	return assembly->mirror->labelled && finding->content == RECORD_FOUND;
}

static void take_newest_record(struct assembly *assembly)
{
	struct mirror_record *newest = &assembly->mirror->record;

	*newest = assembly->folder;
	FOR_EACH_FINDING(finding, assembly)
		if (has_label(assembly, finding) &&
		    record_is_newer(&finding->label.header, &newest->header))
			*newest = finding->label;
	assembly->is_vouched_for = assembly->folder.header.generation == newest->header.generation;
}

static unsigned slots_found(struct assembly *assembly)
{
	const struct mirror_header *header = &assembly->mirror->record.header;
	unsigned slots = 0;

	FOR_EACH_FINDING(finding, assembly)
		if (finding->usable && member_standing(finding) == STANDING_KNOWN &&
		    member_check_fit(finding->member, &finding->member->reason) == 0)
			slots |= BIT(record_find_slot(header, finding->member_id));
	return slots;
}

/* One is harmless if this host's operator has since forced the mirror to go on without it. */
static const struct finding *find_split_brain(struct assembly *assembly)
{
	uint64_t forced_here = assembly->folder.header.generation / FORCED_GENERATIONS;

	FOR_EACH_FINDING(finding, assembly)
		if (member_standing(finding) == STANDING_DIVERGED &&
		    finding->label.header.generation / FORCED_GENERATIONS >= forced_here)
			return finding;
	return NULL;
}

static int refuse_without(struct assembly *assembly, unsigned slots, const char *consequence)
{
	const char *name = assembly->mirror->record.header.slots[__builtin_ctz(slots)].name;
	const struct member *member = mirror_find_member(assembly->mirror, name);
	const char *reason = member ? member->reason.text : "";

	return fail(assembly->error, ESTALE,
		    "It needs '%s', %s. %s%sTo give up any writes that only that has, " TO_FORCE
		    ".",
		    name, consequence, reason, *reason ? " " : "");
}

/*
 * Unless the folder vouches for them, any member that got the last record may have gone on alone.
 */
static int check_up_to_date(struct assembly *assembly)
{
	const struct mirror_header *header = &assembly->mirror->record.header;
	const struct finding *diverged = find_split_brain(assembly);
	unsigned found = slots_found(assembly), in_sync = mirror_in_sync(assembly->mirror);
	unsigned unknown = 0;

	if (diverged)
		return fail(assembly->error, ESTALE,
			    "'%s' and another member have been served apart, and each may hold "
			    "writes that the other lacks. List first the one to keep, and " TO_FORCE
			    ".",
			    name_of(diverged));
	if (!(found & in_sync))
		return refuse_without(assembly, in_sync, "as the members that are there are stale");
	FOR_EACH_SLOT(slot, ~record_slots_in(header, SLOT_EMPTY) & ~found & (BIT(MIRROR_SLOTS) - 1))
		unknown |= (header->slots[slot].generation == header->generation) << slot;
	if (unknown && !assembly->is_vouched_for)
		return refuse_without(assembly, unknown,
				      "as the state folder does not show that the others are up to "
				      "date");
	return 0;
}

/* Nothing else keeps two daemons off such storage, and each would undo the other's record. */
static int check_owner(struct assembly *assembly)
{
	uuid_t self;

	name_this_daemon(self);
	if (assembly->config->force || !uuid_compare(self, assembly->mirror->record.header.owner))
		return 0;
	FOR_EACH_FINDING(finding, assembly)
		if (bdev_is_shared(finding->member->bdev))
			return fail(assembly->error, EBUSY,
				    "Another daemon served this mirror last, and can still reach "
				    "'%s'. Once it has deleted the mirror or is dead, " TO_FORCE
				    ".",
				    name_of(finding));
	return 0;
}

/* ---- Forcing ---- */

static int force(struct assembly *assembly)
{
	struct mirror *mirror = assembly->mirror;
	struct mirror_header *header = &mirror->record.header;
	uint64_t generation = header->generation;
	bool by_order = find_split_brain(assembly);
	const struct finding *chosen = NULL;

	FOR_EACH_FINDING(finding, assembly)
		if (finding->usable && finding_is_whole(finding) &&
		    (!chosen ||
		     (!by_order && record_is_newer(&finding->label.header, &chosen->label.header))))
			chosen = finding;
	if (!chosen)
		return fail(assembly->error, ESTALE,
			    "No member of '%s' that can be read was completely rebuilt.",
			    assembly->config->name);
	mirror->record = chosen->label;
	header->generation = roundup(generation + 1, FORCED_GENERATIONS);
	FOR_EACH_SLOT(slot, mirror_in_sync(mirror) | record_slots_in(header, SLOT_BEHIND))
		if ((int)slot != record_find_slot(header, chosen->member_id))
			mirror_forget_content(mirror, slot);
	log_warning("%s: the operator has forced it to go on from '%s'", assembly->config->name,
		    name_of(chosen));
	assembly->is_vouched_for = true;
	return member_check_fit(chosen->member, assembly->error);
}

/* ---- Going on with an old one ---- */

static void attach_found(struct assembly *assembly)
{
	struct mirror *mirror = assembly->mirror;
	struct mirror_header *header = &mirror->record.header;
	unsigned unflushed = 0;

	FOR_EACH_FINDING(finding, assembly) {
		struct member *member = finding->member;

		if (has_label(assembly, finding))
			header->sequence = MAX(header->sequence, finding->label.header.sequence);
		if (!finding->usable || member_standing(finding) > STANDING_ROLLED_BACK ||
		    member_check_fit(member, &member->reason))
			continue;
		member_take_slot(finding);
		unflushed |= !finding->flushes << member->slot;
	}
	FOR_EACH_SLOT(slot, mirror_in_sync(mirror) & ~mirror->attached)
		header->slots[slot].state = SLOT_BEHIND;
	FOR_EACH_SLOT(slot, mirror_in_sync(mirror))
		memset(&mirror->record.missed[slot], 0, sizeof(struct regions));
	/* It may have lost writes that the others have. */
	if (mirror_in_sync(mirror) & ~unflushed)
		mirror_drop(mirror, unflushed, "It failed a flush.");
}

/* Without labels nothing shows what became of the others, so the first member starts anew. */
static int force_unlabelled(struct assembly *assembly)
{
	struct mirror_header old = assembly->mirror->record.header;
	int rc;

	assembly->count = 1;
	rc = make_new(assembly);
	if (rc == 0)
		WITHOUT_CONTROL_LOCK(folder_remove_all(&old));
	return rc;
}

static int go_on(struct assembly *assembly)
{
	struct mirror *mirror = assembly->mirror;
	int rc;

	take_newest_record(assembly);
	rc = check_owner(assembly) ?: check_up_to_date(assembly);
	if (rc && assembly->config->force && !mirror->labelled)
		return force_unlabelled(assembly);
	if (rc && assembly->config->force)
		rc = force(assembly);
	if (rc)
		return rc;
	name_this_daemon(mirror->record.header.owner);
	attach_found(assembly);
	if (!assembly->is_vouched_for && !assembly->config->force)
		return mirror_commit_to_all(mirror, assembly->error);
	return mirror_commit(mirror, assembly->error) == BDEV_OK ? 0 : -EIO;
}

/* ---- Which of the two ---- */

static int check_label(const struct assembly *assembly, const struct finding *finding,
		       const struct finding *first)
{
	struct bdev *bdev = finding->member->bdev;
	int rc = 0;

	if (finding->content == RECORD_NEWER)
		return fail(assembly->error, EINVAL,
			    "'%s' has a label from a later version of vscsid. Use that version.",
			    bdev->name);
	if (first && finding->content == RECORD_FOUND &&
	    uuid_compare(finding->mirror_id, first->mirror_id))
		return fail(assembly->error, EINVAL,
			    "'%s' and '%s' belong to different mirrors. Name the members of one.",
			    name_of(first), bdev->name);
	if (assembly->config->labels == BDEV_RAID_LABELS_NONE && finding->usable)
		WITHOUT_CONTROL_LOCK(rc = raid_check_unlabelled(bdev, assembly->error));
	return rc;
}

static int read_folder(struct assembly *assembly, const uuid_t id)
{
	struct mirror *mirror = assembly->mirror;
	unsigned copy = 1;
	int rc = -ENOENT;

	if (bdev_state_dir())
		WITHOUT_CONTROL_LOCK(
			rc = folder_read(id, &assembly->folder, &copy, assembly->error));
	if (rc)
		memset(&assembly->folder, 0, sizeof(assembly->folder));
	mirror->next_folder_copy = !copy;
	mirror->uses_folder = mirror->has_folder_record = rc != -ENOENT;
	return rc;
}

static int reopen(struct assembly *assembly, const struct finding *first)
{
	struct mirror *mirror = assembly->mirror;
	const struct mirror *twin = mirror_find_by_id(first->mirror_id);
	int rc;

	if (twin)
		return fail(assembly->error, EEXIST,
			    "'%s' belongs to the mirror '%s', or once did. Add it to that one.",
			    name_of(first), twin->bdev.name);
	uuid_copy(mirror->record.header.id, first->mirror_id);
	rc = read_folder(assembly, first->mirror_id);
	if (rc == 0 || mirror->labelled)
		return go_on(assembly);
	return rc == -ENOENT || assembly->config->force ? make_new(assembly) : rc;
}

static int assemble(struct assembly *assembly)
{
	const struct finding *first = NULL, *damaged = NULL;
	int rc = 0;

	FOR_EACH_FINDING(finding, assembly) {
		member_examine(finding->member, finding);
		first = first ?: finding->content == RECORD_FOUND ? finding : NULL;
		damaged = finding->content == RECORD_DAMAGED ? finding : damaged;
	}
	if (assembly->config->labels == BDEV_RAID_LABELS_OVERWRITE)
		return make_new(assembly);
	FOR_EACH_FINDING(finding, assembly)
		rc = rc ?: check_label(assembly, finding, first);
	if (rc == 0 && !first && damaged &&
	    (assembly->mirror->labelled || !assembly->config->force))
		rc = fail(assembly->error, EINVAL,
			  "The label of '%s', or its note in the state folder, is damaged, and no "
			  "other member has one.",
			  name_of(damaged));
	return rc ?: first ? reopen(assembly, first) : make_new(assembly);
}

static int hold_members(struct assembly *assembly)
{
	const struct bdev_mirror_config *config = assembly->config;

	if (config->member_count == 0 || config->member_count > MIRROR_SLOTS)
		return fail(assembly->error, EINVAL, "A mirror has 1 to %d members, not %u.",
			    MIRROR_SLOTS, config->member_count);
	for (; assembly->count < config->member_count; assembly->count++) {
		struct bdev *bdev = config->members[assembly->count];
		struct finding *finding = &assembly->findings[assembly->count];

		if (mirror_find_member(assembly->mirror, bdev->name))
			return fail(assembly->error, EINVAL,
				    "'%s' is named twice. Name each member once.", bdev->name);
		finding->member = member_hold(assembly->mirror, bdev, assembly->error);
		if (!finding->member)
			return -EBUSY;
	}
	return 0;
}

struct bdev *bdev_mirror_create(const struct bdev_mirror_config *config, struct error *error)
{
	struct assembly *assembly;
	struct mirror *mirror;
	int rc = bdev_check_unused(config->name, config->uuid, error);

	if (rc)
		return NULL;
	mirror = mirror_new(config->name, bdev_raid_is_labelled(config->labels));
	assembly = xalloc(sizeof(*assembly));
	assembly->mirror = mirror;
	assembly->config = config;
	assembly->error = error;
	object_lock(&mirror->lock);
	rc = hold_members(assembly) ?: assemble(assembly) ?: mirror_register(mirror, config->uuid, error);
	object_unlock(&mirror->lock);
	free(assembly);
	if (rc == 0)
		return &mirror->bdev;
	mirror_free(mirror);
	return NULL;
}
