/*
 * The write-intent bitmap, and what else reactors report. A region is durably dirty before any
 * write to it starts. It is cleared once it has been idle for a while, and every member has been
 * flushed.
 */
#include "mirror.h"

/* Each commit stops the writes that wait for it, so it also marks regions that may come next. */
#define REGIONS_AHEAD 3	 /* of a sequential writer */
#define GROUP_REGIONS 16 /* are marked together, for one that writes all over the mirror */

/* So many regions wanted in so short a time show such a writer. */
#define BURST_REGIONS 32
#define BURST_NS      NS_PER_S

/* ---- Answering the reactors ---- */

void mirror_doubt(struct mirror *mirror, const struct regions *regions)
{
	if (mirror->attached == lowest_bit(mirror->attached))
		return;
	regions_add_all(&mirror->unsynced, regions);
	regions_add_all(&mirror->doubted, regions);
	mirror->doubts += regions_count(regions);
}

static bool is_burst(struct mirror *mirror, unsigned wanted)
{
	uint64_t now_ns = monotonic_ns();

	if (now_ns >= mirror->burst_end_ns) {
		mirror->burst_end_ns = now_ns + BURST_NS;
		mirror->burst_regions = 0;
	}
	mirror->burst_regions += wanted;
	return mirror->burst_regions > BURST_REGIONS;
}

static void mark_dirty(struct mirror *mirror, const struct regions *wanted)
{
	unsigned count = record_region_count(&mirror->record.header);
	bool in_groups = is_burst(mirror, regions_count(wanted));

	for (unsigned region = 0; (region = regions_next(wanted, region)) < count; region++) {
		unsigned first = region, end = region + 1;

		if (in_groups) {
			first -= region % GROUP_REGIONS;
			end = first + GROUP_REGIONS;
		} else if (region >= 2 && regions_have(&mirror->intent, region - 1) &&
			   regions_have(&mirror->intent, region - 2)) {
			end += REGIONS_AHEAD;
		}
		while (first < MIN(end, count))
			regions_add(&mirror->record.dirty, first++);
	}
}

static void drop_reported(struct mirror *mirror, const struct reports *reports)
{
	FOR_EACH_SLOT(slot, reports->failed) {
		struct error reason;

		error_set(&reason, "It failed a request (%s): %s.",
			  bdev_op_name(reports->failures[slot].op),
			  bdev_status_text(reports->failures[slot].status));
		mirror_drop(mirror, BIT(slot), reason.text);
	}
}

/* Damage that does not fit is found again by the next read. */
static void queue_repairs(struct mirror *mirror, const struct reports *reports)
{
	for (unsigned i = 0; i < reports->damage_count; i++)
		if (mirror->damage_count < MAX_DAMAGE_REPORTS)
			mirror->damages[mirror->damage_count++] = reports->damages[i];
}

void mirror_take_reports(struct mirror *mirror)
{
	struct reports reports;

	mirror_collect(mirror, &reports);
	mirror_doubt(mirror, reports.flush_failed ? &mirror->record.dirty : &reports.doubted);
	regions_remove_all(&reports.wanted, &mirror->intent);
	mark_dirty(mirror, &reports.wanted);
	drop_reported(mirror, &reports);
	queue_repairs(mirror, &reports);
	if (reports.slow & mirror->attached)
		mirror_drop_slow(mirror, reports.slow);
	if (mirror->slots_changed || regions_count(&reports.wanted))
		mirror_commit(mirror, NULL);
	else
		mirror_publish(mirror, BDEV_OK);
	mirror_start_jobs(mirror);
}

static void answer_alert(struct message *message)
{
	struct mirror *mirror = container_of(message, struct mirror, alert);

	control_lock();
	object_lock(&mirror->lock);
	mirror->alerted = false;
	mirror_take_reports(mirror);
	object_unlock(&mirror->lock);
	control_unlock();
}

void mirror_alert(struct mirror *mirror)
{
	if (!atomic_exchange(&mirror->alerted, true))
		workqueue_post(&mirror->urgent_work, &mirror->alert, answer_alert);
}

/* ---- Cleaning ---- */

static void clear_idle(struct mirror *mirror, struct regions *idle, uint64_t doubts_before)
{
	mirror_take_reports(mirror);
	if (mirror->doubts != doubts_before)
		return;
	mirror_revoke_idle(mirror, idle);
	regions_remove_all(&mirror->record.dirty, idle);
	mirror_commit(mirror, NULL);
}

void mirror_clean(struct mirror *mirror)
{
	uint64_t doubts = mirror->doubts;
	struct regions idle;

	if (!regions_count(&mirror->record.dirty))
		return;
	object_lock(&mirror->cleaning);
	idle = mirror->intent;
	regions_remove_all(&idle, &mirror->unsynced);
	mirror_find_idle(mirror, &idle);
	if (regions_count(&idle) && mirror_flush_members(mirror, mirror->attached)) {
		object_lock(&mirror->lock);
		clear_idle(mirror, &idle, doubts);
		object_unlock(&mirror->lock);
	}
	object_unlock(&mirror->cleaning);
}
