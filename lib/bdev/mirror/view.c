/* How control code tells the reactors what a mirror is like now, and hears from them. */
#include <stdlib.h>

#include "queue.h"

static struct mirror_queue *own_queue(const struct mirror *mirror)
{
	return mirror->queues[reactor_self()];
}

/* ---- Publishing ---- */

struct publication {
	struct mirror *mirror;
	struct view view;
	enum bdev_status status;
};

static void take_view(void *arg)
{
	const struct publication *publication = arg;
	const struct mirror *mirror = publication->mirror;
	struct mirror_queue *queue = own_queue(mirror);
	struct view view = publication->view;

	/* Requests may still be on a member that has just been dropped. */
	FOR_EACH_SLOT(slot, queue->view.attached & ~view.attached)
		view.members[slot] = queue->view.members[slot];
	FOR_EACH_SLOT(slot, view.attached)
		view.channels[slot] = bdev_channel(view.members[slot]->bdev, reactor_self());
	queue->view = view;
	queue->intent = mirror->intent;
	mirror_queue_follow_view(queue, publication->status);
}

static struct view make_view(const struct mirror *mirror)
{
	struct view view = { .attached = mirror->attached, .reads_direct = true };

	view.in_sync = view.readable = view.preferred = mirror_in_sync(mirror);
	if (regions_count(&mirror->unsynced))
		view.preferred = lowest_bit(view.in_sync);
	FOR_EACH_SLOT(slot, view.attached) {
		struct bdev *bdev = mirror->slots[slot]->bdev;

		view.members[slot] = mirror->slots[slot];
		view.reads_direct &= bdev_bounds_io(bdev) || !(view.in_sync & BIT(slot));
	}
	return view;
}

static void take_pools(void *arg)
{
	struct mirror *mirror = arg;
	struct mirror_queue *queue = own_queue(mirror);
	struct tracked_request *tracked;

	TAILQ_FOREACH(tracked, &queue->tracker.running, link) {
		struct transfer *transfer = transfer_of(tracked);

		if (!transfer->outlived_pools)
			refcount_get(&transfer->pools->users);
		transfer->outlived_pools = true;
	}
	queue->pools = mirror->pools;
	poller_wake(&queue->poller);
}

static void free_old_pools(void *object)
{
	struct transfer_pools *pools = object;

	refcount_drain(&pools->users);
	transfer_pools_free(pools);
}

/* A member that has hung may have every buffer. */
static void replace_pools(struct mirror *mirror)
{
	struct error error;
	struct transfer_pools *pools = transfer_pools_create(mirror->bdev.wants_dma, &error)
					       ?: transfer_pools_create(false, &error);

	if (!pools) {
		log_error("%s: requests may wait for a member that hangs: %s", mirror->bdev.name,
			  error.text);
		return;
	}
	mirror_release_later(mirror, free_old_pools, mirror->pools);
	mirror->pools = pools;
	reactors_call(take_pools, mirror);
}

void mirror_publish(struct mirror *mirror, enum bdev_status status)
{
	struct publication publication = { mirror, make_view(mirror), status };
	struct view old;
	bool has_late_requests = false;

	if (!mirror->pools)
		return;
	old = mirror->queues[0]->view;
	if (mirror->slots_changed)
		publication.view.refusal = status;
	reactors_call(take_view, &publication);
	FOR_EACH_SLOT(slot, old.attached & ~mirror->attached)
		has_late_requests |= old.members[slot]->late_requests > 0;
	if (has_late_requests)
		replace_pools(mirror);
	control_wake(mirror);
	mirror_show_state(mirror);
}

static void narrow_readable(void *mirror)
{
	own_queue(mirror)->view.readable &= mirror_in_sync(mirror);
}

/* Or one reactor could read old data there after another has acknowledged a write without it. */
void mirror_stop_reading(struct mirror *mirror)
{
	if (mirror->pools)
		reactors_call(narrow_readable, mirror);
	control_wake(mirror);
}

static void change_channel(void *arg)
{
	const struct member *member = arg;
	struct view *view = &own_queue(member->mirror)->view;

	FOR_EACH_SLOT(slot, view->attached) {
		if (view->members[slot] != member)
			continue;
		view->channels[slot] = bdev_channel(member->bdev, reactor_self());
		view->reads_direct &= bdev_bounds_io(member->bdev);
	}
}

void mirror_follow_replacement(struct member *member)
{
	reactors_call(change_channel, member);
}

/* A device further down may have been moved to storage that can hang. */
void mirror_review_direct_reads(struct mirror *mirror)
{
	FOR_EACH_SLOT(slot, mirror_in_sync(mirror))
		if (mirror->queues[0]->view.reads_direct &&
		    !bdev_bounds_io(mirror->slots[slot]->bdev))
			mirror_follow_replacement(mirror->slots[slot]);
}

/* ---- Asking ---- */

struct question {
	struct mirror *mirror;
	struct reports *reports;
	struct regions *idle;
};

static void hand_over_reports(void *arg)
{
	const struct question *question = arg;
	struct reports *all = question->reports, *own = &own_queue(question->mirror)->reports;

	regions_add_all(&all->wanted, &own->wanted);
	regions_add_all(&all->doubted, &own->doubted);
	all->flush_failed |= own->flush_failed;
	all->slow |= own->slow;
	all->failed |= own->failed;
	FOR_EACH_SLOT(slot, own->failed)
		all->failures[slot] = own->failures[slot];
	for (unsigned i = 0; i < own->damage_count && all->damage_count < MAX_DAMAGE_REPORTS; i++)
		all->damages[all->damage_count++] = own->damages[i];
	memset(own, 0, sizeof(*own));
}

void mirror_collect(struct mirror *mirror, struct reports *reports)
{
	memset(reports, 0, sizeof(*reports));
	reactors_call(hand_over_reports, &(struct question){ mirror, .reports = reports });
}

static void begin_interval(void *arg)
{
	const struct question *question = arg;
	struct mirror_queue *queue = own_queue(question->mirror);
	struct tracked_request *tracked;

	regions_remove_all(question->idle, &queue->written);
	memset(&queue->written, 0, sizeof(queue->written));
	TAILQ_FOREACH(tracked, &queue->tracker.running, link)
		FOR_EACH_REGION(region, queue, tracked->range)
			regions_add(&queue->written, region);
}

void mirror_find_idle(struct mirror *mirror, struct regions *idle)
{
	reactors_call(begin_interval, &(struct question){ mirror, .idle = idle });
}

static void give_up_intent(void *arg)
{
	const struct question *question = arg;
	struct mirror_queue *queue = own_queue(question->mirror);

	regions_remove_all(question->idle, &queue->written);
	regions_remove_all(&queue->intent, question->idle);
}

void mirror_revoke_idle(struct mirror *mirror, struct regions *idle)
{
	reactors_call(give_up_intent, &(struct question){ mirror, .idle = idle });
}

/* ---- Opening and closing ---- */

static void open_queue(void *mirror)
{
	mirror_queue_open(own_queue(mirror));
}

int mirror_open_queues(struct mirror *mirror, struct error *error)
{
	struct bdev_limits *limits = &mirror->bdev.limits;

	limits->max_blocks = MAX_TRANSFER_BYTES / mirror->bdev.block_size;
	limits->max_unmap_blocks = MAX_CLEAR_BYTES / mirror->bdev.block_size;
	limits->max_zero_blocks = limits->max_unmap_blocks;
	mirror->pools = transfer_pools_create(mirror->bdev.wants_dma, error);
	if (!mirror->pools)
		return -ENOMEM;
	for (unsigned reactor = 0; reactor < reactor_count(); reactor++) {
		struct mirror_queue *queue = mirror->queues[reactor] = xalloc(sizeof(*queue));

		queue->mirror = mirror;
		queue->pools = mirror->pools;
		queue->data_lba = mirror_data_lba(mirror);
		queue->region_shift = mirror->record.header.region_shift;
	}
	reactors_call(open_queue, mirror);
	mirror_publish(mirror, BDEV_OK);
	return 0;
}

static void close_queue(void *mirror)
{
	struct mirror_queue *queue = own_queue(mirror);

	timer_stop(&queue->watchdog);
	poller_cancel(&queue->poller);
	range_tracker_close(&queue->tracker);
}

void mirror_close_queues(struct mirror *mirror)
{
	if (!mirror->pools)
		return;
	reactors_call(close_queue, mirror);
	for (unsigned reactor = 0; reactor < reactor_count(); reactor++)
		free(mirror->queues[reactor]);
	transfer_pools_free(mirror->pools);
	mirror->pools = NULL;
}
