/* A mirror as a block device: publishing it, describing it, and taking it apart. */
#include <inttypes.h>
#include <stdlib.h>

#include "bdev/raid/raid.h"
#include "mirror.h"

struct dissolution {
	int rc;
	struct error *error;
};

struct bdev_mirror_options mirror_options = { .window_bytes = MiB,
					      .timeout_ms = BDEV_MIRROR_TIMEOUT_MS };
_Atomic uint64_t mirror_timeout_ns = BDEV_MIRROR_TIMEOUT_MS * NS_PER_MS;

static LIST_HEAD(, mirror) mirrors;

/* ---- Jobs and options ---- */

static void for_each_job(struct mirror *mirror, void (*call)(uint64_t id))
{
	struct member *member;

	TAILQ_FOREACH(member, &mirror->members, link)
		call(member->job);
	call(mirror->resync_job);
	call(mirror->repair_job);
	call(mirror->scrub.job);
}

static void cancel(uint64_t id)
{
	job_cancel(id, NULL);
}

static void take_rate(uint64_t id)
{
	job_set_rate(id, mirror_options.bytes_per_s, NULL);
}

struct bdev_mirror_options bdev_mirror_get_options(void)
{
	return mirror_options;
}

void bdev_mirror_set_options(const struct bdev_mirror_options *wanted)
{
	bool changes_rate = wanted->bytes_per_s != mirror_options.bytes_per_s;
	struct mirror *mirror;

	mirror_options = *wanted;
	mirror_timeout_ns = wanted->timeout_ms * NS_PER_MS;
	LIST_FOREACH(mirror, &mirrors, link)
		if (changes_rate)
			for_each_job(mirror, take_rate);
}

/* ---- Taking apart ---- */

static void begin_closing(struct bdev *bdev)
{
	mirror_of(bdev)->closing = true;
	for_each_job(mirror_of(bdev), cancel);
}

static void stop_work(struct mirror *mirror)
{
	struct member *member;

	mirror->closing = true;
	refcount_drain(&mirror->users);
	workqueue_drain(&mirror->upkeep_work);
	workqueue_drain(&mirror->urgent_work);
	TAILQ_FOREACH(member, &mirror->members, link)
		member_allow_replacing(member, false);
}

/* Each member goes as soon as it can, so that one that hangs keeps no other. */
static bool release_members(struct mirror *mirror)
{
	for (struct member *member = TAILQ_FIRST(&mirror->members), *next; member; member = next) {
		next = TAILQ_NEXT(member, link);
		member_release_if_idle(member);
	}
	return TAILQ_EMPTY(&mirror->members) && !refcount_read(&mirror->users);
}

void mirror_free(struct mirror *mirror)
{
	mirror->running = false;
	LIST_REMOVE(mirror, link);
	control_poll_until(release_members(mirror));
	mirror_release_leftovers(mirror);
	mirror_close_queues(mirror);
	range_lock_free(mirror->range_lock);
	free(mirror);
}

/*
 * The last record shows a start that there is nothing to resynchronise, and that no member is old.
 */
static void close_record(struct mirror *mirror)
{
	mirror_find_idle(mirror, &(struct regions){ 0 });
	mirror_clean(mirror);
	object_lock(&mirror->lock);
	mirror->slots_changed = true;
	mirror_commit(mirror, NULL);
	mirror->running = false;
	object_unlock(&mirror->lock);
}

static int erase_record(struct mirror *mirror, struct error *error)
{
	int rc = 0;

	FOR_EACH_SLOT(slot, mirror->labelled ? mirror->attached : 0)
		rc = rc ?: raid_free_member(mirror->slots[slot]->bdev, error);
	if (rc == 0 && mirror->uses_folder)
		folder_remove_all(&mirror->record.header);
	return rc;
}

static void destroy(struct bdev *bdev)
{
	struct mirror *mirror = mirror_of(bdev);
	struct dissolution *dissolution = mirror->dissolution;

	stop_work(mirror);
	close_record(mirror);
	if (dissolution) {
		object_lock(&mirror->lock);
		WITHOUT_CONTROL_LOCK(dissolution->rc = erase_record(mirror, dissolution->error));
		object_unlock(&mirror->lock);
	}
	mirror_free(mirror);
}

int bdev_mirror_dissolve(struct bdev *bdev, struct error *error)
{
	struct dissolution dissolution = { .error = error };

	mirror_of(bdev)->dissolution = &dissolution;
	bdev_delete(bdev);
	return dissolution.rc;
}

/* ---- The driver ---- */

static void *open_queue(struct bdev *bdev, unsigned reactor, struct error *error)
{
	return mirror_of(bdev)->queues[reactor];
}

/* A member that has been dropped is no base: its state is not the mirror's. */
static struct bdev *attached_member(struct bdev *bdev, unsigned index)
{
	const struct mirror *mirror = mirror_of(bdev);

	FOR_EACH_SLOT(slot, mirror->attached)
		if (index-- == 0)
			return mirror->slots[slot]->bdev;
	return NULL;
}

static const struct bdev_driver mirror_driver = {
	.name = "raid",
	.product = "Raid Volume",
	.submit = mirror_submit,
	.open_queue = open_queue,
	.end_cancelled = mirror_end_cancelled,
	.tick = mirror_tick,
	.base = attached_member,
	.changes_bases = true,
	.guards_bases = true,
	.stop_holding = begin_closing,
	.destroy = destroy,
};

bool bdev_is_mirror(const struct bdev *bdev)
{
	return bdev->driver == &mirror_driver;
}

bool bdev_mirror_is_new(struct bdev *bdev)
{
	return mirror_of(bdev)->is_new;
}

/* ---- Making ---- */

struct mirror *mirror_new(const char *name, bool labelled)
{
	struct mirror *mirror = xalloc(sizeof(*mirror));

	memccpy(mirror->bdev.name, name, 0, NAME_BYTES);
	mirror->labelled = labelled;
	mirror->range_lock = range_lock_create();
	TAILQ_INIT(&mirror->members);
	LIST_INSERT_HEAD(&mirrors, mirror, link);
	return mirror;
}

struct mirror *mirror_find_by_id(const uuid_t id)
{
	struct mirror *mirror;

	LIST_FOREACH(mirror, &mirrors, link)
		if (uuid_compare(mirror->record.header.id, id) == 0)
			break;
	return mirror;
}

uint64_t mirror_data_lba(const struct mirror *mirror)
{
	return mirror->labelled ? RAID_LABEL_AREA_BYTES / mirror->record.header.block_size : 0;
}

/* It promises only what it can keep with any member that may join later. */
static void describe_device(struct mirror *mirror)
{
	const struct mirror_header *header = &mirror->record.header;
	struct bdev *bdev = &mirror->bdev;

	bdev_inherit(bdev, attached_member(bdev, 0));
	FOR_EACH_SLOT(slot, mirror->attached)
		raid_share_promises(bdev, mirror->slots[slot]->bdev, 1);
	bdev->driver = &mirror_driver;
	bdev->nblocks = header->nblocks;
	bdev->pi_type = 0;
	bdev->write_cache = true;
	bdev->can_unmap = bdev->unmap_zeroes = header->flags & MIRROR_UNMAPS;
	bdev->compare = BDEV_COMPARE_BY_CALLER;
	if (mirror->labelled)
		uuid_copy(bdev->storage, header->id);
}

int mirror_register(struct mirror *mirror, const uuid_t uuid, struct error *error)
{
	struct member *member;
	int rc;

	describe_device(mirror);
	uuid_copy(mirror->bdev.uuid, uuid_is_null(uuid) ? mirror->record.header.uuid : uuid);
	mirror_doubt(mirror, &mirror->record.dirty);
	rc = mirror_open_queues(mirror, error)
		     ?: bdev_register(&mirror->bdev, mirror->bdev.name, error);
	if (rc)
		return rc;
	mirror->running = true;
	TAILQ_FOREACH(member, &mirror->members, link)
		member_allow_replacing(member, true);
	mirror_show_state(mirror);
	mirror_start_jobs(mirror);
	mirror_upkeep_soon(mirror);
	return 0;
}

/* ---- Describing ---- */

static void describe_held(const struct member *held, struct bdev_mirror_member *member)
{
	const struct mirror *mirror = held->mirror;

	member->name = held->bdev->name;
	member->bdev = held->bdev;
	member->reason = held->reason.text;
	member->repaired_blocks = held->repaired_blocks;
	member->job = member_is_attached(held) ? held->job : 0;
	member->state = !member_is_attached(held)		   ? BDEV_MEMBER_DROPPED
			: mirror_in_sync(mirror) & BIT(held->slot) ? BDEV_MEMBER_IN_SYNC
								   : BDEV_MEMBER_REBUILDING;
}

static void describe_slot(const struct mirror *mirror, unsigned index,
			  struct bdev_mirror_member *member)
{
	const struct mirror_slot *slot = &mirror->record.header.slots[index];
	const struct member *held = mirror->slots[index] ?: mirror_find_member(mirror, slot->name);

	if (slot->state == SLOT_EMPTY) {
		member->state = BDEV_MEMBER_REMOVED;
		return;
	}
	member->name = slot->name;
	member->state = BDEV_MEMBER_MISSING;
	if (slot->state == SLOT_BEHIND)
		member->behind_bytes = mirror_bytes_in(mirror, &mirror->record.missed[index]);
	if (held && (held->slot < 0 || held->slot == (int)index))
		describe_held(held, member);
}

bool bdev_mirror_member(struct bdev *bdev, unsigned index, struct bdev_mirror_member *member)
{
	const struct mirror *mirror = mirror_of(bdev);
	const struct member *held;

	*member = (struct bdev_mirror_member){ .reason = "" };
	if (index < mirror->record.header.slot_count) {
		describe_slot(mirror, index, member);
		return true;
	}
	index -= mirror->record.header.slot_count;
	TAILQ_FOREACH(held, &mirror->members, link) {
		if (held->slot < 0 && !held->leaving &&
		    mirror_slot_named(mirror, held->bdev->name) < 0 && index-- == 0) {
			describe_held(held, member);
			return true;
		}
	}
	return false;
}

static bool explain_degradation(struct mirror *mirror, struct error *reason)
{
	static const char *const texts[] = { [BDEV_MEMBER_REBUILDING] = "is being rebuilt",
					     [BDEV_MEMBER_DROPPED] = "has been dropped",
					     [BDEV_MEMBER_MISSING] = "is missing" };
	const struct bdev_scrub_report *scrub = &mirror->scrub;
	unsigned in_sync = __builtin_popcount(mirror_in_sync(mirror));
	struct bdev_mirror_member member;

	for (unsigned i = 0; bdev_mirror_member(&mirror->bdev, i, &member); i++) {
		if (member.state == BDEV_MEMBER_IN_SYNC || member.state == BDEV_MEMBER_REMOVED)
			continue;
		error_set(reason, "Its member '%s' %s, which leaves %u in sync.%s%s", member.name,
			  texts[member.state], in_sync, *member.reason ? " " : "", member.reason);
		return true;
	}
	if (in_sync == 1)
		error_set(reason, "It has one member. Add another with bdev_raid_add_base_bdev.");
	else
		error_set(reason,
			  "A scrub has found %" PRIu64 " blocks in which its members differ. Check "
			  "the data, and scrub it with `repair`.",
			  scrub->differing_blocks);
	return in_sync == 1 || (scrub->differing_blocks && !scrub->repairs);
}

void mirror_show_state(struct mirror *mirror)
{
	struct error reason;

	if (!mirror->running || mirror->closing)
		return;
	if (explain_degradation(mirror, &reason))
		bdev_enter_state(&mirror->bdev, BDEV_DEGRADED, "%s", reason.text);
	else
		bdev_leave_state(&mirror->bdev, BDEV_DEGRADED);
}

void bdev_mirror_describe(struct bdev *bdev, struct bdev_mirror_info *info)
{
	struct mirror *mirror = mirror_of(bdev);
	const struct mirror_header *header = &mirror->record.header;

	*info = (struct bdev_mirror_info){
		.data_lba = mirror_data_lba(mirror),
		.degraded = explain_degradation(mirror, NULL),
		.generation = header->generation,
		.region_bytes = (uint64_t)header->block_size << header->region_shift,
		.dirty_bytes = mirror_bytes_in(mirror, &mirror->record.dirty),
		.resync_job = mirror->resync_job,
		.scrub = mirror->scrub,
	};
}
