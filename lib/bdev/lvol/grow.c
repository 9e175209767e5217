/* Growing a store with its base. */
#include <stdlib.h>
#include <string.h>

#include "store.h"

struct superblock store_grown(const struct lvol_store *store)
{
	struct superblock super = store->super;

	super.clusters = format_clusters_within(&super, store->base->nblocks * super.block_size);
	return super;
}

struct growth {
	struct lvol_store *store;
	struct superblock super;
	struct pool clusters, slots;
	_Atomic uint8_t *stale;
};

static void grow_at_home(void *arg)
{
	struct growth *growth = arg;
	struct lvol_store *store = growth->store;

	memcpy(growth->stale, store->stale, format_table_blocks(&store->super));
	RTE_SWAP(growth->stale, store->stale);
	pool_grow(&store->home.clusters, &growth->clusters);
	pool_grow(&store->home.slots, &growth->slots);
	space_add(&store->home, &growth->super, &store->super);
	store->super.clusters = growth->super.clusters;
}

static int grow(struct lvol_store *store, struct error *error)
{
	struct growth growth = { .store = store, .super = store_grown(store) };
	const struct superblock *super = &growth.super;
	int rc;

	if (super->clusters == store->super.clusters)
		return 0;
	growth.stale = xalloc(format_table_blocks(super));
	rc = pool_open(&growth.clusters, super->clusters, error);
	rc = rc ?: pool_open(&growth.slots, 1 + format_records(super), error);
	rc = rc ?: map_grow(&store->map, format_records(super), error);
	rc = rc ?: tables_format(store, super, format_table_blocks(&store->super), error);
	object_lock(&store->tables_lock);
	rc = rc ?: superblock_write(store, *super, error);
	if (rc == 0)
		reactor_call(store->home.reactor, grow_at_home, &growth);
	object_unlock(&store->tables_lock);
	store_repair_soon(store);
	pool_close(&growth.clusters);
	pool_close(&growth.slots);
	free(growth.stale);
	return rc;
}

int lvol_store_grow(struct lvol_store *store, struct error *error)
{
	int rc = store_enter_to_change(store, error);

	if (rc)
		return rc;
	rc = grow(store, error);
	store_leave(store);
	return rc;
}

static void grow_in_background(struct message *message)
{
	struct lvol_store *store = container_of(message, struct lvol_store, growth);
	struct error error;

	control_lock();
	store->growth_posted = false;
	if (lvol_store_grow(store, &error) && !store->closing)
		log_error("%s: cannot grow: %s", store->super.name, error.text);
	control_unlock();
}

void store_follow_size(struct bdev_holder *holder)
{
	struct lvol_store *store = container_of(holder, struct lvol_store, holder);

	if (!store->claimed || store->read_only || store->closing || store->growth_posted ||
	    store_grown(store).clusters == store->super.clusters)
		return;
	store->growth_posted = true;
	workqueue_post(&store->grower, &store->growth, grow_in_background);
}
