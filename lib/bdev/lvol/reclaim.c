/* Freeing deleted layers in the background, by dropping their records or merging them. */
#include <stdlib.h>

#include "update.h"

#define SLOTS_PER_SCAN (1U << 20)
#define FIRST_RETRY_NS (10 * NS_PER_MS)
#define LAST_RETRY_NS  (10 * NS_PER_S)

struct reclaimer {
	struct lvol_store *store;
	struct layer *layer, *child;
	uint32_t next_slot; /* where the search for its records goes on */

	/* Of one step. */
	unsigned count;
	uint32_t indexes[BATCH_UPDATES];
	uint32_t slots[BATCH_UPDATES];
	struct update_batch *merges, *drops;
};

/* ---- Choosing ---- */

/* An incomplete layer stays under its child, which would otherwise seem whole. */
static bool is_reclaimable(const struct layer *layer)
{
	const struct layer *child = LIST_FIRST(&layer->children);

	return layer->entry.state == LAYER_DELETED && !layer->pins &&
	       !(child && (LIST_NEXT(child, sibling_link) || layer->incomplete));
}

/* Children first, so that nothing is copied twice, and those that need no copying before all. */
static struct layer *choose_layer(const struct lvol_store *store)
{
	struct layer *layer, *best = NULL;

	TAILQ_FOREACH(layer, &store->used_layers, link) {
		if (!is_reclaimable(layer))
			continue;
		if (LIST_EMPTY(&layer->children))
			return layer;
		if (!best && !is_reclaimable(LIST_FIRST(&layer->children)))
			best = layer;
	}
	return best;
}

/* Without the control lock. A slot that is being reused may mislead it, so plan() looks again. */
static void find_records(struct reclaimer *reclaimer)
{
	const struct lvol_store *store = reclaimer->store;
	uint32_t most = MIN(counter_read(&reclaimer->layer->records), BATCH_UPDATES);
	uint32_t last = format_records(&store->super), slot = reclaimer->next_slot;

	reclaimer->count = 0;
	for (uint32_t i = 0; i < MIN(last, SLOTS_PER_SCAN) && reclaimer->count < most; i++) {
		const struct record *record = map_record(&store->map, slot);

		if (record->layer == reclaimer->layer->number && record->present) {
			reclaimer->indexes[reclaimer->count] = record->index;
			reclaimer->slots[reclaimer->count++] = slot;
		}
		slot = slot == last ? 1 : slot + 1;
	}
	reclaimer->next_slot = slot;
}

/* ---- One step ---- */

static void plan_merge(struct reclaimer *reclaimer, uint32_t index, struct holding holding)
{
	struct holding of_child = map_holding(reclaimer->child, index);
	uint64_t lacking = holding.present & ~of_child.present;

	if (of_child.cluster)
		batch_add_copies(reclaimer->merges, reclaimer->child, index, lacking,
				 holding.data & lacking);
	else if (lacking)
		batch_add(reclaimer->merges, CHANGE_MERGE, reclaimer->child, index, UINT64_MAX);
}

/* At home. */
static void plan(void *arg)
{
	struct reclaimer *reclaimer = arg;
	const struct map *map = &reclaimer->store->map;

	for (unsigned i = 0; i < reclaimer->count; i++) {
		uint32_t index = reclaimer->indexes[i], slot = reclaimer->slots[i];

		if (!batch_has_room(reclaimer->merges)) {
			reclaimer->next_slot = slot;
			return;
		}
		if (map_find(map, reclaimer->layer->number, index) != slot)
			continue;
		if (reclaimer->child)
			plan_merge(reclaimer, index, map_read(map, slot));
		batch_add(reclaimer->drops, CHANGE_DROP, reclaimer->layer, index, UINT64_MAX);
	}
}

/* Keeps the drops whose merges have all succeeded. Both are in the order of plan(). */
static void follow_merges(struct update_batch *drops, const struct update_batch *merges)
{
	unsigned kept = 0, next = 0;

	for (unsigned i = 0; i < drops->count; i++) {
		struct change *drop = &drops->updates[i].change;
		bool merged = true;

		for (; next < merges->count && merges->updates[next].change.index == drop->index;
		     next++) {
			merged &= merges->updates[next].change.status == BDEV_OK;
			drop->shared_cluster = merges->updates[next].change.shared_cluster;
		}
		if (merged)
			drops->updates[kept++] = drops->updates[i];
	}
	drops->count = kept;
}

static void forget_sources(const struct layer *layer, const struct update_batch *drops)
{
	for (unsigned i = 0; i < drops->count && !layer->is_volume; i++) {
		_Atomic uint32_t *source = &layer->cache.by_cluster[drops->updates[i].change.index];

		if (*source)
			*source = 0;
	}
}

/* A cache is cleared only when no reactor can still find what it is to forget. */
static void merge_and_drop(const struct reclaimer *reclaimer)
{
	struct update_batch *merges = reclaimer->merges, *drops = reclaimer->drops;

	reclaimer->child->merging = true;
	batch_run(merges);
	follow_merges(drops, merges);
	reactors_call(NULL, NULL);
	LAYER_FOREACH_IN_TREE(each, reclaimer->child)
		forget_sources(each, drops);
	batch_run(drops);
	reactors_call(NULL, NULL);
	forget_sources(reclaimer->layer, drops);
	batch_run(merges);
	reclaimer->child->merging = false;
}

static int move_records(struct reclaimer *reclaimer, struct error *error)
{
	struct update_batch *merges = reclaimer->merges, *drops = reclaimer->drops;

	batch_reset(merges);
	batch_reset(drops);
	WITHOUT_CONTROL_LOCK(find_records(reclaimer));
	reactor_call(reclaimer->store->home.reactor, plan, reclaimer);
	if (reclaimer->child)
		merge_and_drop(reclaimer);
	else
		batch_run(drops);
	/* With few records free, each drop makes room for another merge. */
	return drops->count ? batch_check(drops, error) : batch_check(merges, error);
}

static int free_layer(struct layer *layer, struct layer *child, struct error *error)
{
	if (child) {
		struct catalog_entry *entry = &transaction_edit(child)->entry;

		entry->parent = layer->entry.parent;
		entry->external = layer->entry.external;
	}
	transaction_edit(layer)->entry.state = LAYER_FREE;
	return transaction_commit(layer->store, error);
}

/* Returns 1 if there may be more to do. */
static int step(struct reclaimer *reclaimer, struct error *error)
{
	struct lvol_store *store = reclaimer->store;
	struct layer *layer = choose_layer(store);
	int rc;

	if (!layer)
		return 0;
	if (layer != reclaimer->layer)
		reclaimer->next_slot = 1;
	reclaimer->layer = layer;
	reclaimer->child = LIST_FIRST(&layer->children);
	if (!counter_read(&layer->records)) {
		reclaimer->layer = NULL;
		return free_layer(layer, reclaimer->child, error) ?: 1;
	}
	rc = move_records(reclaimer, error);
	/* One that is stuck lets the others go first. */
	if (rc) {
		TAILQ_REMOVE(&store->used_layers, layer, link);
		TAILQ_INSERT_TAIL(&store->used_layers, layer, link);
	}
	return rc ?: 1;
}

/* ---- The worker ---- */

static void reclaim_all(struct reclaimer *reclaimer)
{
	struct lvol_store *store = reclaimer->store;
	struct error error;
	uint64_t retry_ns = FIRST_RETRY_NS;
	int rc = 1;

	while ((rc || store->reclaim_wanted) && store_enter(store, NULL) == 0) {
		store->reclaim_wanted = false;
		rc = step(reclaimer, &error);
		store_leave(store);
		if (rc >= 0)
			continue;
		if (rc != -EAGAIN)
			log_error("%s: cannot free the space of a deleted volume yet. %s",
				  store->super.name, error.text);
		control_wait_deadline(&store->reclaiming, store->closing || store->reclaim_wanted,
				      monotonic_ns() + retry_ns);
		retry_ns = MIN(2 * retry_ns, LAST_RETRY_NS);
	}
}

static void run(struct message *message)
{
	struct lvol_store *store = container_of(message, struct lvol_store, reclaim);
	struct reclaimer reclaimer = { store, .merges = batch_alloc(store),
				       .drops = batch_alloc(store) };

	control_lock();
	reclaim_all(&reclaimer);
	store->reclaiming = false;
	control_wake(&store->reclaiming);
	control_unlock();
	free(reclaimer.merges);
	free(reclaimer.drops);
}

void reclaim_start(struct lvol_store *store)
{
	if (store->closing || store->read_only || !choose_layer(store))
		return;
	store->reclaim_wanted = true;
	control_wake(&store->reclaiming);
	if (!store->reclaiming)
		workqueue_post(&store->reclaimer, &store->reclaim, run);
	store->reclaiming = true;
}

void lvol_store_await_reclaim(struct lvol_store *store, uint64_t deadline_ns)
{
	refcount_get(&store->references);
	control_wait_deadline(&store->reclaiming, !store->reclaiming, deadline_ns);
	store_put(store);
}
