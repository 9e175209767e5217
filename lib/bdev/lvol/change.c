/* Locks on subclusters, and a change's way to the home reactor and back. */
#include "store.h"

static struct home *home_of(const struct change *change)
{
	return &change->layer->store->home;
}

static void run_next(struct message *message)
{
	struct change *change = container_of(message, struct change, message);

	change->next(change);
}

static void reply(struct change *change, enum bdev_status status)
{
	change->status = status;
	reactor_post(change->reactor, &change->message, run_next);
}

static void send_home(struct change *change, void (*run)(struct message *message),
		      void (*next)(struct change *change))
{
	change->reactor = reactor_self();
	change->next = next;
	reactor_post(home_of(change)->reactor, &change->message, run);
}

/* ---- Locking ---- */

static unsigned lock_bucket(const struct change *change)
{
	return (change->layer->number * 37 + change->index) % LOCK_BUCKETS;
}

static struct change *find_holder(const struct change *change, uint64_t subclusters)
{
	struct change *other;

	LIST_FOREACH(other, &home_of(change)->locks[lock_bucket(change)], lock_link)
		if (other->layer == change->layer && other->index == change->index &&
		    other->subclusters & subclusters)
			return other;
	return NULL;
}

static void grant(struct change *change)
{
	change->locked = true;
	STAILQ_INIT(&change->waiters);
	LIST_INSERT_HEAD(&home_of(change)->locks[lock_bucket(change)], change, lock_link);
	reply(change, BDEV_OK);
}

static bool is_overwrite(const struct change *change)
{
	return change->kind == CHANGE_WRITE &&
	       !(change->subclusters & ~map_holding(change->layer, change->index).data);
}

/* A merge does not wait for such a change, as every change to the catalog waits for the merge. */
static bool may_read_external(const struct change *change)
{
	return change->kind == CHANGE_WRITE &&
	       change->subclusters & map_external_subclusters(change->layer, change->index) &
		       ~map_survey(change->layer, NULL, change->index).present;
}

static void try_lock(struct change *change)
{
	struct lvol_store *store = change->layer->store;
	struct change *holder = find_holder(change, change->subclusters);
	enum allocation allocation;

	if (awaits_settling(store, change->layer) && change->kind != CHANGE_DROP) {
		STAILQ_INSERT_TAIL(&store->home.held, change, link);
		store_settle_soon(store);
	} else if (holder && change->kind == CHANGE_MERGE && may_read_external(holder)) {
		reply(change, BDEV_CANCELLED);
	} else if (holder) {
		STAILQ_INSERT_TAIL(&holder->waiters, change, link);
	} else if (is_overwrite(change)) {
		reply(change, BDEV_OK);
	} else if ((allocation = space_allocate(change)) == ALLOCATED) {
		grant(change);
	} else if (allocation == ALLOCATE_LATER && !store->unsettled) {
		STAILQ_INSERT_TAIL(&store->home.held, change, link);
	} else {
		if (allocation == ALLOCATE_LATER)
			store_settle_soon(store);
		reply(change, BDEV_NO_SPACE);
	}
}

static void retry(struct change_queue *queue)
{
	struct change_queue all = STAILQ_HEAD_INITIALIZER(all);
	struct change *change;

	STAILQ_CONCAT(&all, queue);
	while ((change = change_dequeue(&all)))
		try_lock(change);
}

void changes_retry_held(struct lvol_store *store)
{
	retry(&store->home.held);
}

void changes_fail_held(struct lvol_store *store, enum bdev_status status)
{
	struct change_queue all = STAILQ_HEAD_INITIALIZER(all);
	struct change *change;

	STAILQ_CONCAT(&all, &store->home.held);
	while ((change = change_dequeue(&all))) {
		if (awaits_settling(store, change->layer))
			reply(change, status);
		else
			try_lock(change);
	}
}

static void lock_at_home(struct message *message)
{
	try_lock(container_of(message, struct change, message));
}

void change_lock(struct change *change, void (*next)(struct change *change))
{
	change->locked = change->wrote_data = change->stays_locked = false;
	change->interrupted = false;
	atomic_store_explicit(&change->cancelled, false, memory_order_relaxed);
	change->written = change->zeroed = 0;
	send_home(change, lock_at_home, next);
}

static void unlock(struct change *change)
{
	change->locked = false;
	LIST_REMOVE(change, lock_link);
	if (!find_holder(change, UINT64_MAX))
		space_release(change);
	retry(&change->waiters);
}

/* ---- Committing ---- */

struct holding change_apply(const struct change *change, struct holding holding)
{
	if (change->kind == CHANGE_MERGE && change->shared_cluster)
		holding.cluster = change->shared_cluster;
	holding.data = (holding.data | change->written) & ~change->zeroed;
	holding.present = (holding.present | change->written | change->zeroed) & ~change->forgotten;
	return holding;
}

void change_end(struct change *change, enum bdev_status status)
{
	if (!change->stays_locked)
		unlock(change);
	reply(change, status);
}

/*
 * Zeroes need no record where no ancestor has data. One that is hidden counts too, as decoupling
 * may uncover it. During a merge, the parent's cache may name clusters that it no longer has, and
 * after one that has failed, so may the device.
 */
static uint64_t find_forgotten(const struct change *change)
{
	const struct layer *layer = change->layer;

	if (!change->zeroed || change->kind == CHANGE_DROP)
		return change->zeroed;
	if ((layer->merging || layer->unsettled) && change->kind != CHANGE_MERGE)
		return 0;
	return change->zeroed & ~map_survey(layer->parent, NULL, change->index).any_data &
	       ~map_external_subclusters(layer, change->index);
}

static void commit_at_home(struct message *message)
{
	struct change *change = container_of(message, struct change, message);

	change->forgotten = find_forgotten(change);
	if (change->written | change->zeroed)
		commit_add(change);
	else
		change_end(change, change->status);
}

void change_commit(struct change *change, void (*next)(struct change *change))
{
	send_home(change, commit_at_home, next);
}

/* ---- Cancelling ---- */

void changes_end_cancelled(struct change_queue *queue)
{
	struct change_queue all = STAILQ_HEAD_INITIALIZER(all);
	struct change *change;

	STAILQ_CONCAT(&all, queue);
	while ((change = change_dequeue(&all))) {
		if (!change->cancelled)
			STAILQ_INSERT_TAIL(queue, change, link);
		else if (change->locked)
			change_end(change, BDEV_CANCELLED);
		else
			reply(change, BDEV_CANCELLED);
	}
}

static void sweep(struct message *message)
{
	struct home *home = container_of(message, struct home, sweep);
	struct change *holder;

	home->sweep_posted = false;
	changes_end_cancelled(&home->held);
	for (unsigned bucket = 0; bucket < LOCK_BUCKETS; bucket++)
		LIST_FOREACH(holder, &home->locks[bucket], lock_link)
			changes_end_cancelled(&holder->waiters);
	commit_end_cancelled(&home->commit);
}

void change_cancel(struct change *change)
{
	struct home *home = home_of(change);

	change->cancelled = true;
	if (!atomic_exchange(&home->sweep_posted, true))
		reactor_post(home->reactor, &home->sweep, sweep);
}
