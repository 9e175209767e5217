/*
 * Bringing a member that is behind up to date. It gets every new write, so only the regions that it
 * missed are copied. Progress is stored now and then, and a restart goes on from there.
 */
#include <stdlib.h>

#include "mirror.h"
#include "vscsi/bdev/copy.h"

#define CHECKPOINT_NS (5 * NS_PER_S)

struct copier {
	struct copy copy;
	struct member *target;
	uint64_t next_lba;
	bool is_late; /* a member has hung with its buffer */
};

/* ---- Regions ---- */

struct block_range mirror_region(const struct mirror *mirror, unsigned region)
{
	const struct mirror_header *header = &mirror->record.header;
	uint64_t lba = (uint64_t)region << header->region_shift;

	return (struct block_range){ lba, MIN(BIT(header->region_shift), header->nblocks - lba) };
}

uint64_t mirror_bytes_in(const struct mirror *mirror, const struct regions *regions)
{
	const struct mirror_header *header = &mirror->record.header;
	unsigned last = record_region_count(header) - 1;
	uint64_t nblocks = (uint64_t)regions_count(regions) << header->region_shift;

	if (regions_have(regions, last))
		nblocks -= BIT(header->region_shift) - mirror_region(mirror, last).nblocks;
	return nblocks * header->block_size;
}

/* ---- Copying ---- */

/* The copy's source stands for whichever member is the first in sync. */
static int submit(struct copy *copy, struct job_request *requests, unsigned count,
		  struct error *error)
{
	struct copier *copier = container_of(copy, struct copier, copy);
	struct member *member = copier->target;
	const struct mirror *mirror = member->mirror;
	enum bdev_status status = BDEV_NO_DEVICE;

	if (requests[0].bdev == copy->from)
		member = mirror->slots[__builtin_ctz(mirror_in_sync(mirror))];
	if (member_is_attached(member))
		status = member_submit(member, copy->job, requests, count, &copier->is_late);
	if (status == BDEV_OK)
		return 0;
	return fail(error, EIO, "It failed a request of its rebuild: %s.",
		    bdev_status_text(status));
}

static void note_copied(struct copy *copy, struct block_range range)
{
	container_of(copy, struct copier, copy)->next_lba = range.lba + range.nblocks;
}

static void free_copier(void *object)
{
	struct copier *copier = object;

	copy_close(&copier->copy);
	free(copier);
}

static void close_copier(struct copier *copier)
{
	if (copier && copier->is_late)
		mirror_release_later(copier->target->mirror, free_copier, copier);
	else if (copier)
		free_copier(copier);
}

static int open_copier(struct copier **copier, struct member *target, struct job *job,
		       struct error *error)
{
	uint64_t data_lba = mirror_data_lba(target->mirror);

	if (*copier && !(*copier)->is_late)
		return 0;
	close_copier(*copier);
	*copier = xalloc(sizeof(**copier));
	**copier = (struct copier){ .target = target,
				    .copy = { .from = &target->mirror->bdev,
					      .to = target->bdev,
					      .from_lba = data_lba,
					      .to_lba = data_lba,
					      .lock = target->mirror->range_lock,
					      .copied = note_copied,
					      .submit = submit } };
	return copy_open(&(*copier)->copy, job, error);
}

/* Where the first member fails, the others may still have the data. */
static int copy_region(struct copier *copier, struct block_range range, struct error *error)
{
	uint64_t end = range.lba + range.nblocks;
	int rc;

	copier->next_lba = range.lba;
	rc = copy_range(&copier->copy, range, error);
	if (rc != -EIO || !member_is_attached(copier->target))
		return rc;
	if (copier->copy.failed == copier->copy.from)
		return mirror_salvage(
			copier->target, copier->copy.job,
			(struct block_range){ copier->next_lba, end - copier->next_lba }, error);
	member_drop(copier->target, error->text);
	return rc;
}

/* ---- Storing progress ---- */

static int check_attached(const struct member *member, struct error *error)
{
	if (member_is_attached(member))
		return 0;
	return fail(error, EIO, "'%s' has been dropped. %s", member->bdev->name,
		    member->leaving ? "It is no longer a member." : member->reason.text);
}

static int store_progress(struct member *member, const struct regions *copied, struct error *error)
{
	struct mirror *mirror = member->mirror;
	struct regions *missed = &mirror->record.missed[member->slot];

	/* The member must be on record as attached before it can be the only one in sync. */
	if (mirror->slots_changed && mirror_commit(mirror, error) != BDEV_OK)
		return -EIO;
	if (!member_is_attached(member))
		return 0;
	regions_remove_all(missed, copied);
	if (!regions_count(missed)) {
		mirror->record.header.slots[member->slot].state = SLOT_IN_SYNC;
		mirror->slots_changed = true;
	}
	return mirror_commit(mirror, error) == BDEV_OK ? 0 : -EIO;
}

static int checkpoint(struct member *member, const struct regions *copied, struct error *error)
{
	struct mirror *mirror = member->mirror;
	int rc = 0;

	if (member_is_attached(member))
		mirror_flush_members(mirror, BIT(member->slot));
	object_lock(&mirror->lock);
	if (member_is_attached(member))
		rc = store_progress(member, copied, error);
	object_unlock(&mirror->lock);
	return rc ?: check_attached(member, error);
}

/* ---- The job ---- */

static int copy_missed(struct member *member, struct job *job, struct error *error)
{
	struct mirror *mirror = member->mirror;
	struct regions missed = mirror->record.missed[member->slot], copied = { 0 };
	uint64_t checkpoint_ns = monotonic_ns() + CHECKPOINT_NS;
	struct copier *copier = NULL;
	int rc = 0;

	for (unsigned region = 0; !rc && (region = regions_next(&missed, region)) < MAX_REGIONS;
	     region++) {
		rc = open_copier(&copier, member, job, error)
			     ?: copy_region(copier, mirror_region(mirror, region), error);
		if (rc == 0)
			regions_add(&copied, region);
		if (rc == 0 && monotonic_ns() >= checkpoint_ns &&
		    regions_next(&missed, region + 1) < MAX_REGIONS) {
			rc = checkpoint(member, &copied, error);
			checkpoint_ns = monotonic_ns() + CHECKPOINT_NS;
		}
	}
	close_copier(copier);
	if (rc == 0)
		return checkpoint(member, &copied, error);
	if (regions_count(&copied))
		checkpoint(member, &copied, NULL);
	return rc == -ECANCELED ? rc : check_attached(member, error) ?: rc;
}

int mirror_rebuild(struct job *job, void *arg, struct error *error)
{
	struct member *member = arg;
	struct mirror *mirror = member->mirror;
	int rc;

	member_allow_replacing(member, false);
	rc = check_attached(member, error) ?: copy_missed(member, job, error);
	if (rc == -ECANCELED && member_is_attached(member)) {
		error_set(&member->reason,
			  "Its rebuild was cancelled. bdev_raid_add_base_bdev resumes it.");
		member->retry_ns = NO_DEADLINE;
	} else if (rc && member_is_attached(member)) {
		member->reason = *error;
		member_retry_later(member);
	}
	member_allow_replacing(member, true);
	member->job = 0;
	mirror_show_state(mirror);
	refcount_put(&member->users);
	refcount_put(&mirror->users);
	return rc;
}
