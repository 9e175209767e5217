/* Clusters and records: who may take one, and when a freed one may be taken again. At home. */
#include "store.h"

#define SLOTS_FOR_MERGING 8 /* so that a snapshot can be deleted in a full store */
#define GRACE_POLL_NS	  (50 * NS_PER_US)
#define MOST_CLEAR_BYTES  GiB
#define MOST_CLEAR_RUN	  1024 /* clusters */

/* ---- Accounting ---- */

/* What a thick volume has yet to take. */
static uint64_t unused_reservation(const struct layer *layer)
{
	uint64_t reserved = counter_read(&layer->reserved_clusters);

	return reserved - MIN(reserved, counter_read(&layer->clusters));
}

static int64_t unreserved(const struct home *home, const struct pool *pool)
{
	return counter_read(&pool->available) - counter_read(&home->reserved);
}

uint64_t space_free_clusters(const struct lvol_store *store)
{
	const struct home *home = &store->home;
	int64_t clusters = unreserved(home, &home->clusters);
	int64_t slots = unreserved(home, &home->slots) - SLOTS_FOR_MERGING;

	return MAX(MIN(clusters, slots), 0);
}

static void set_cluster(const struct change *change, uint32_t cluster)
{
	struct layer *layer = change->layer;
	struct holding holding = map_read(&layer->store->map, change->slot);
	uint64_t before = unused_reservation(layer);

	holding.cluster = cluster;
	map_update(layer, change->slot, holding);
	counter_add(&layer->store->home.reserved, unused_reservation(layer) - before);
}

struct reservation {
	struct layer *layer;
	uint32_t clusters;
	bool granted;
};

static void reserve(void *arg)
{
	struct reservation *wanted = arg;
	struct layer *layer = wanted->layer;
	uint64_t before = unused_reservation(layer);
	uint64_t after = wanted->clusters - MIN(wanted->clusters, counter_read(&layer->clusters));

	wanted->granted |= after <= before + space_free_clusters(layer->store);
	if (!wanted->granted)
		return;
	counter_set(&layer->reserved_clusters, wanted->clusters);
	counter_add(&layer->store->home.reserved, after - before);
}

bool space_reserve(struct layer *layer, uint32_t clusters, bool forced)
{
	struct reservation wanted = { layer, clusters, forced };

	if (clusters == counter_read(&layer->reserved_clusters))
		return true;
	if (layer->store->listed)
		reactor_call(layer->store->home.reactor, reserve, &wanted);
	else
		reserve(&wanted);
	return wanted.granted;
}

void space_add(struct home *home, const struct superblock *super, const struct superblock *old)
{
	pool_add(&home->slots, 1 + (old ? format_records(old) : 0), 1 + format_records(super));
	for (uint32_t i = 0; i < format_group_count(super); i++) {
		struct group group = format_group(super, i);
		uint32_t first = MAX(group.first_data_cluster, old ? old->clusters : 0);

		if (first < group.end_cluster)
			pool_add(&home->clusters, first, group.end_cluster);
	}
}

/* ---- Allocating ---- */

static bool may_take(const struct change *change, const struct pool *pool)
{
	const struct home *home = &change->layer->store->home;

	if (unused_reservation(change->layer))
		return counter_read(&pool->available) > 0;
	if (pool == &home->clusters || change->kind == CHANGE_MERGE)
		return unreserved(home, pool) > 0;
	if (change->kind == CHANGE_UNMAP &&
	    unreserved(home, pool) - SLOTS_FOR_MERGING <= unreserved(home, &home->clusters))
		return false;
	return unreserved(home, pool) > SLOTS_FOR_MERGING;
}

static bool is_unwritable(const struct lvol_store *store, uint32_t block)
{
	return (store->stale[block] & BOTH_COPIES) == BOTH_COPIES;
}

/* They stay retired until the store is settled. */
static void skip_unwritable_slots(struct lvol_store *store)
{
	struct pool *slots = &store->home.slots;

	while (pool_has_free(slots)) {
		uint32_t block = block_of_slot(store, pool_lowest(slots));

		if (!is_unwritable(store, block) &&
		    !is_unwritable(store, format_partner_block(&store->super, block)))
			return;
		pool_retire(slots, pool_take(slots));
	}
}

enum allocation space_allocate(struct change *change)
{
	struct layer *layer = change->layer;
	struct home *home = &layer->store->home;
	uint32_t slot = map_find(&layer->store->map, layer->number, change->index);
	bool needs_slot = slot == NO_SLOT;
	bool needs_cluster = (change->kind == CHANGE_WRITE || change->kind == CHANGE_COPY) &&
			     (needs_slot || !map_record(&layer->store->map, slot)->cluster);

	if ((needs_slot && !may_take(change, &home->slots)) ||
	    (needs_cluster && !may_take(change, &home->clusters)))
		return ALLOCATION_REFUSED;
	if (needs_slot && layer->store->unsettled)
		skip_unwritable_slots(layer->store);
	if ((needs_slot && !pool_has_free(&home->slots)) ||
	    (needs_cluster && !pool_has_free(&home->clusters)))
		return ALLOCATE_LATER;
	change->slot = needs_slot ? pool_take(&home->slots) : slot;
	if (needs_slot)
		map_insert(layer, change->index, change->slot, (struct holding){ 0 });
	if (needs_cluster)
		set_cluster(change, pool_take(&home->clusters));
	return ALLOCATED;
}

void space_release(const struct change *change)
{
	struct layer *layer = change->layer;
	struct lvol_store *store = layer->store;
	struct holding holding = map_read(&store->map, change->slot);
	uint32_t method = layer->clear_method ?: store->super.clear_method;

	if (holding.cluster && !holding.data) {
		set_cluster(change, NO_CLUSTER);
		if (holding.cluster != change->shared_cluster)
			pool_retire(&store->home.clusters,
				    holding.cluster | method << POOL_NUMBER_BITS);
	}
	if (!holding.present) {
		pool_retire(&store->home.slots, change->slot);
		map_remove(layer, change->slot);
	}
	space_recycle(store);
}

/* ---- Clearing clusters whose grace period is over ---- */

static struct lvol_store *store_of(struct grace *grace)
{
	return container_of(grace, struct lvol_store, home.grace);
}

static void clear_more(struct grace *grace);

static void run_cleared(struct bdev_io *io)
{
	struct grace *grace = request_of(io)->context;

	if (--grace->unfinished == 0)
		clear_more(grace);
}

/* Takes the next adjacent clusters. A failure is harmless, as nothing reads them. */
static void clear_run(struct grace *grace)
{
	struct lvol_store *store = store_of(grace);
	const struct pool *pool = &store->home.clusters;
	struct bdev_chan *base = store_shard(store)->base;
	struct request *request = &grace->requests[grace->unfinished];
	uint32_t first = pool_peek_retired(pool, grace->clearing), count = 1;
	uint32_t most = MIN(MOST_CLEAR_BYTES / store->super.cluster_bytes, MOST_CLEAR_RUN);
	enum lvol_clear_method method = first >> POOL_NUMBER_BITS;

	while (++grace->clearing < grace->clusters && count < most &&
	       pool_peek_retired(pool, grace->clearing) == first + count)
		count++;
	if (method == LVOL_CLEAR_NONE || grace->skips_clearing ||
	    (method != LVOL_CLEAR_WRITE_ZEROES && !bdev_of_channel(base)->can_unmap))
		return;
	request_prepare(request, bdev_of_channel(base),
			method == LVOL_CLEAR_WRITE_ZEROES ? BDEV_WRITE_ZEROES : BDEV_UNMAP,
			cluster_offset(store, pool_number(first)), cluster_offset(store, count));
	request->context = grace;
	grace->unfinished++;
	request_submit(request, base, run_cleared);
}

static void clear_more(struct grace *grace)
{
	struct lvol_store *store = store_of(grace);

	do {
		pool_free_retired(&store->home.clusters, grace->clearing);
		grace->clusters -= grace->clearing;
		grace->clearing = 0;
		while (grace->clearing < grace->clusters && grace->unfinished < CLEAR_REQUESTS)
			clear_run(grace);
	} while (grace->clearing && !grace->unfinished);
	changes_retry_held(store);
	if (grace->unfinished)
		return;
	grace->running = false;
	space_recycle(store);
	if (grace->skips_clearing)
		control_wake(grace);
}

static void end_grace(struct message *message)
{
	struct grace *grace = container_of(message, struct grace, message);

	pool_free_retired(&store_of(grace)->home.slots, grace->slots);
	clear_more(grace);
}

/* ---- The grace period. It visits each reactor in turn. ---- */

static void visit_reactor(struct message *message);

static uint32_t *other_count(struct shard *shard)
{
	return &shard->counts[shard->in_flight == shard->counts];
}

static void await_requests(struct timer *timer)
{
	struct grace *grace = container_of(timer, struct grace, timer);
	struct lvol_store *store = store_of(grace);

	if (*other_count(store_shard(store)))
		timer_start(timer, reactor_now_ns() + GRACE_POLL_NS);
	else if (++grace->reactor < reactor_count())
		reactor_post(grace->reactor, &grace->message, visit_reactor);
	else
		reactor_post(store->home.reactor, &grace->message, end_grace);
}

static void visit_reactor(struct message *message)
{
	struct grace *grace = container_of(message, struct grace, message);
	struct shard *shard = store_shard(store_of(grace));

	shard->in_flight = other_count(shard);
	grace->timer.expire = await_requests;
	await_requests(&grace->timer);
}

/* While the store is unsettled, the device may still have records that name what is retired. */
void space_recycle(struct lvol_store *store)
{
	struct home *home = &store->home;
	struct grace *grace = &home->grace;

	if (grace->running || store->unsettled ||
	    !(home->slots.retired_count | home->clusters.retired_count))
		return;
	grace->running = true;
	grace->slots = home->slots.retired_count;
	grace->clusters = home->clusters.retired_count;
	grace->reactor = 0;
	reactor_post(0, &grace->message, visit_reactor);
}

/* ---- Control ---- */

static void stop(void *arg)
{
	struct home *home = arg;

	home->grace.skips_clearing = true;
	poller_cancel(&home->commit.starter);
}

void space_stop(struct lvol_store *store)
{
	struct home *home = &store->home;

	/* The last call also waits for the reactor to leave the code that cleared `running`. */
	do {
		control_wait(&home->grace, !home->grace.running || !home->grace.skips_clearing);
		reactor_call(home->reactor, stop, home);
	} while (home->grace.running);
}
