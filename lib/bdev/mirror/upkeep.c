/* What a mirror does by itself: it cleans its bitmap, takes members back, and starts its jobs. */
#include "mirror.h"

#define CLEANING_NS (5 * NS_PER_S)
#define PROBE_NS    (5 * NS_PER_S)

/* ---- Jobs. Each holds a reference to the mirror, which its body puts. ---- */

static uint64_t start_job(struct mirror *mirror, struct job_spec spec)
{
	spec.device = mirror->bdev.name;
	spec.bytes_per_s = mirror_options.bytes_per_s;
	spec.arg = spec.arg ?: mirror;
	refcount_get(&mirror->users);
	return job_start(&spec);
}

static void start_rebuild(struct member *member)
{
	struct mirror *mirror = member->mirror;

	refcount_get(&member->users);
	member->reason.text[0] = '\0';
	member->job = start_job(
		mirror, (struct job_spec){ .kind = "rebuild",
					   .destination = member->bdev->name,
					   .total_bytes = mirror_bytes_in(
						   mirror, &mirror->record.missed[member->slot]),
					   .run = mirror_rebuild,
					   .arg = member });
}

void mirror_start_jobs(struct mirror *mirror)
{
	uint64_t now_ns = monotonic_ns();

	if (!mirror->running || mirror->closing)
		return;
	/* A member must not be copied to before the reactors send it their writes. */
	FOR_EACH_SLOT(slot, mirror->slots_changed ? 0 : mirror->attached & ~mirror_in_sync(mirror))
		if (!mirror->slots[slot]->job && mirror->slots[slot]->retry_ns <= now_ns)
			start_rebuild(mirror->slots[slot]);
	if (!mirror->resync_job && mirror->next_resync_ns <= now_ns &&
	    regions_count(&mirror->unsynced))
		mirror->resync_job =
			start_job(mirror, (struct job_spec){ .kind = "resync",
							     .total_bytes = mirror_bytes_in(
								     mirror, &mirror->unsynced),
							     .run = mirror_resync });
	if (!mirror->repair_job && mirror->damage_count)
		mirror->repair_job = start_job(
			mirror, (struct job_spec){ .kind = "repair", .run = mirror_repair });
}

int bdev_mirror_scrub(struct bdev *bdev, bool repair, uint64_t *job, struct error *error)
{
	struct mirror *mirror = mirror_of(bdev);

	if (mirror->is_scrubbing || regions_count(&mirror->unsynced))
		return fail(error, EBUSY, "'%s' is being %s. Wait for that job.", bdev->name,
			    mirror->is_scrubbing ? "scrubbed" : "resynchronised");
	if (__builtin_popcount(mirror_in_sync(mirror)) < 2)
		return fail(error, EINVAL,
			    "'%s' has only one member in sync, so there is nothing to compare.",
			    bdev->name);
	*job = start_job(mirror, (struct job_spec){ .kind = "scrub",
						    .total_bytes = bdev->nblocks * bdev->block_size,
						    .run = mirror_scrub });
	mirror->scrub = (struct bdev_scrub_report){ .job = *job, .repairs = repair };
	mirror->is_scrubbing = true;
	return 0;
}

/* ---- Members ---- */

static bool can_be_released(const struct member *member)
{
	return member->leaving && !member_is_attached(member) && !member->late_requests &&
	       !refcount_read(&member->users);
}

static bool may_join(const struct member *member)
{
	return !member->leaving && !member_is_attached(member) && !member->late_requests &&
	       !refcount_read(&member->users) && member->retry_ns <= monotonic_ns();
}

static struct member *find_member(const struct mirror *mirror, bool (*test)(const struct member *))
{
	struct member *member;

	TAILQ_FOREACH(member, &mirror->members, link)
		if (test(member))
			break;
	return member;
}

void mirror_release_leavers(struct mirror *mirror)
{
	struct member *member;

	if (!find_member(mirror, can_be_released))
		return;
	object_lock(&mirror->lock);
	while ((member = find_member(mirror, can_be_released)))
		member_release_if_idle(member);
	object_unlock(&mirror->lock);
	mirror_show_state(mirror);
}

static void take_back(struct member *member)
{
	struct error error;
	int rc = member_join(member, BDEV_MIRROR_IF_KNOWN, &error);

	if (rc == 0)
		return;
	member->reason = error;
	member->retry_ns = rc == -EINVAL ? NO_DEADLINE : monotonic_ns() + PROBE_NS;
	mirror_show_state(member->mirror);
}

/* ---- The worker ---- */

static bool needs_cleaning(const struct mirror *mirror)
{
	return mirror->next_cleaning_ns <= monotonic_ns() && regions_count(&mirror->record.dirty);
}

/* Writes are refused until a change of members is stored, so none of them would ask for it. */
static void commit_again(struct mirror *mirror)
{
	object_lock(&mirror->lock);
	if (mirror->slots_changed)
		mirror_commit(mirror, NULL);
	object_unlock(&mirror->lock);
}

static void do_upkeep(struct message *message)
{
	struct mirror *mirror = container_of(message, struct mirror, upkeep);
	struct member *member;

	control_lock();
	mirror->upkeep_posted = false;
	mirror_release_leavers(mirror);
	mirror_release_leftovers(mirror);
	if (mirror->slots_changed)
		commit_again(mirror);
	while (!mirror->closing && (member = find_member(mirror, may_join)))
		take_back(member);
	if (!mirror->closing && needs_cleaning(mirror)) {
		mirror_clean(mirror);
		mirror->next_cleaning_ns = monotonic_ns() + CLEANING_NS;
	}
	control_unlock();
}

void mirror_upkeep_soon(struct mirror *mirror)
{
	if (mirror->upkeep_posted || mirror->closing)
		return;
	mirror->upkeep_posted = true;
	workqueue_post(&mirror->upkeep_work, &mirror->upkeep, do_upkeep);
}

void mirror_tick(struct bdev *bdev)
{
	struct mirror *mirror = mirror_of(bdev);

	mirror_review_direct_reads(mirror);
	mirror_start_jobs(mirror);
	if (mirror->slots_changed || needs_cleaning(mirror) || !SLIST_EMPTY(&mirror->leftovers) ||
	    find_member(mirror, may_join) || find_member(mirror, can_be_released))
		mirror_upkeep_soon(mirror);
}
