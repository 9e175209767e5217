/* Changes to the catalog: staged in memory, made durable, and only then applied. */
#include <inttypes.h>
#include <stdlib.h>

#include "device.h"

/* For so long, a pause lets no other thread have the control lock, which that might keep. */
#define SHORT_PAUSE_NS (10 * NS_PER_MS)

/*
 * How long a volume's requests may take to end, while every other change waits. They may hang on
 * a device that the store does not need: under a clone, or beside the volume in an array.
 */
#define CLONE_PATIENCE_S 2
#define PATIENCE_S	 30

/* NOLINTBEGIN(bugprone-macro-parentheses): the argument is declared */
#define STAGED_FOREACH(layer, store)                                                               \
	for (struct layer *layer = STAILQ_FIRST(&(store)->staged); layer;                          \
	     layer = STAILQ_NEXT(layer, staged.link))
/* NOLINTEND(bugprone-macro-parentheses) */

/* ---- Staging ---- */

struct staged_layer *transaction_edit(struct layer *layer)
{
	if (!layer->staged.listed) {
		layer->staged = (struct staged_layer){ .listed = true,
						       .entry = layer->entry,
						       .volume = layer->volume };
		layer->staged.entry.transaction = layer->store->super.transaction + 1;
		STAILQ_INSERT_TAIL(&layer->store->staged, layer, staged.link);
	}
	return &layer->staged;
}

struct layer *transaction_add(struct lvol_store *store, struct error *error)
{
	for (uint32_t number = 1; number <= format_layers(&store->super); number++) {
		const struct layer *layer = &store->layers[number];

		if (layer->entry.state == LAYER_FREE && !layer->staged.listed) {
			transaction_edit(layer_at(store, number));
			return layer_at(store, number);
		}
	}
	fail(error, ENOSPC,
	     "The store '%s' has its limit of %u volumes and snapshots. Delete some.",
	     store->super.name, format_layers(&store->super));
	return NULL;
}

/* Also after a commit. */
void transaction_abort(struct lvol_store *store)
{
	struct layer *layer;

	while ((layer = STAILQ_FIRST(&store->staged))) {
		STAILQ_REMOVE_HEAD(&store->staged, staged.link);
		if (layer->staged.volume && !layer->staged.volume->layer)
			volume_free(layer->staged.volume);
		space_reserve(layer, entry_reserved_clusters(store, &layer->entry), true);
		layer_close_cache(store, &layer->staged.cache);
		layer->staged.listed = false;
	}
}

/* ---- Preparing ---- */

static int acquire_resources(struct layer *layer, struct error *error)
{
	struct lvol_store *store = layer->store;
	const struct catalog_entry *entry = &layer->staged.entry;
	uint32_t reserved = entry_reserved_clusters(store, entry);

	if (reserved > counter_read(&layer->reserved_clusters) &&
	    !space_reserve(layer, reserved, false))
		return fail(error, ENOSPC,
			    "The store '%s' has %" PRIu64
			    " MiB free, too little for the thick volume "
			    "'%s' to have %" PRIu64 " MiB. Free some space, or grow the store.",
			    store->super.name,
			    space_free_clusters(store) * store->super.cluster_bytes / MiB,
			    entry->name, howmany(entry->bytes, MiB));
	if (entry->bytes <= layer->entry.bytes)
		return 0;
	return layer_open_cache(store, &layer->staged.cache, entry->bytes, error);
}

static void mark_staged_blocks(struct lvol_store *store)
{
	STAGED_FOREACH(layer, store)
		store->stale[(layer->number - 1) / SECTORS_PER_BLOCK] = BOTH_COPIES;
}

/* The catalog must not get ahead of the map, as by freeing a layer whose records remain. */
static int settle_if_needed(struct lvol_store *store, struct error *error)
{
	return store->unsettled ? store_settle(store, error) : 0;
}

static int write_entries(struct lvol_store *store, struct error *error)
{
	int rc;

	object_lock(&store->tables_lock);
	rc = settle_if_needed(store, error);
	if (rc == 0) {
		mark_staged_blocks(store);
		rc = catalog_rewrite_stale(store, error);
	}
	object_unlock(&store->tables_lock);
	return rc;
}

/* ---- Pausing ---- */

struct pauses {
	unsigned count;
	struct bdev_pause *list[];
};

static int pause_device(struct pauses *pauses, const struct layer *layer, struct error *error)
{
	struct device *device = layer->volume ? layer->volume->device : NULL;
	unsigned seconds = layer->external ? CLONE_PATIENCE_S : PATIENCE_S;
	struct bdev_pause *pause;

	if (!device || (device->leaving && !device->bdev.holder))
		return 0;
	pause = bdev_pause_by(&device->bdev, monotonic_ns() + seconds * NS_PER_S);
	if (!pause)
		return fail(error, EBUSY,
			    "Requests to '%s' have not ended in %u s, so nothing was changed. Try "
			    "again once %s answers.",
			    layer->entry.name, seconds,
			    layer->external ? "the device that it was cloned from" : "its storage");
	pauses->list[pauses->count++] = pause;
	return 0;
}

static int pause_devices(struct lvol_store *store, struct pauses *pauses, struct error *error)
{
	uint64_t end_ns = monotonic_ns() + SHORT_PAUSE_NS;
	int rc = 0;

	STAGED_FOREACH(layer, store) {
		if (!layer->staged.pauses)
			continue;
		control_keep_lock_until(end_ns);
		LAYER_FOREACH_IN_TREE(each, layer)
			rc = rc ?: pause_device(pauses, each, error);
	}
	return rc;
}

static void resume_devices(struct pauses *pauses)
{
	while (pauses->count)
		bdev_resume(pauses->list[--pauses->count]);
	control_keep_lock_until(0);
}

/* ---- Applying ---- */

/* At home, which writes to the cache. */
static void exchange_caches(void *arg)
{
	struct layer *layer = arg;

	RTE_SWAP(layer->cache, layer->staged.cache);
}

static void move_volume(struct layer *layer)
{
	struct lvol *old = layer->volume, *new = layer->staged.volume;
	struct lvol_store *store = layer->store;

	if (new && !new->layer)
		TAILQ_INSERT_TAIL(&store->volumes, new, link);
	if (new)
		new->layer = layer;
	layer->volume = new;
	if (old && old->deleting && !new) {
		old->layer = NULL;
		TAILQ_REMOVE(&store->volumes, old, link);
		TAILQ_INSERT_TAIL(&store->deleted_volumes, old, link);
	}
}

static void apply_entry(struct layer *layer)
{
	struct lvol_store *store = layer->store;

	if (layer->entry.state == LAYER_FREE) {
		TAILQ_INSERT_TAIL(&store->used_layers, layer, link);
		store->layer_count++;
		exchange_caches(layer);
	} else if (layer->staged.cache.own) {
		reactor_call(store->home.reactor, exchange_caches, layer);
	}
	layer->entry = layer->staged.entry;
	layer->is_volume = layer->entry.state == LAYER_VOLUME;
	layer->clear_method = layer->entry.clear_method;
	move_volume(layer);
	/* Reactors may still pass through one that is being freed. */
	if (layer->entry.state != LAYER_FREE)
		layer_set_parent(layer,
				 layer->entry.parent ? &store->layers[layer->entry.parent] : NULL);
}

static void refresh_devices(void *arg)
{
	struct lvol_store *store = arg;

	STAGED_FOREACH(layer, store)
		if (layer->volume && layer->volume->device)
			device_refresh(layer->volume->device);
}

static void free_layer(struct layer *layer)
{
	struct lvol_store *store = layer->store;

	layer_set_parent(layer, NULL);
	layer_close_cache(store, &layer->cache);
	layer->entry = (struct catalog_entry){ 0 };
	layer->external = NULL;
	layer->lost = layer->incomplete = false;
	TAILQ_REMOVE(&store->used_layers, layer, link);
	store->layer_count--;
}

static void apply(struct lvol_store *store)
{
	store->super.transaction++;
	STAGED_FOREACH(layer, store)
		apply_entry(layer);
	STAGED_FOREACH(layer, store) {
		if (layer->entry.state != LAYER_FREE)
			layer_spread_to_descendants(layer);
		if (layer->volume && layer->volume->device && layer->entry.read_only)
			layer->volume->device->bdev.read_only = true;
		if (layer->staged.has_new_ancestors)
			LAYER_FOREACH_IN_TREE(each, layer)
				cache_empty(&each->cache, &store->map);
	}
	reactors_call(refresh_devices, store);
	STAGED_FOREACH(layer, store)
		if (layer->entry.state == LAYER_FREE)
			free_layer(layer);
}

/* ---- Committing ---- */

static int commit_and_apply(struct lvol_store *store, struct error *error)
{
	struct superblock super;
	int rc;

	object_lock(&store->tables_lock);
	super = store->super;
	super.transaction++;
	rc = settle_if_needed(store, error) ?: superblock_write(store, super, error);
	if (rc == 0)
		apply(store);
	object_unlock(&store->tables_lock);
	return rc;
}

static int commit_while_paused(struct lvol_store *store, struct error *error)
{
	struct pauses *pauses =
		xalloc(sizeof(*pauses) + store->layer_count * sizeof(pauses->list[0]));
	int rc = pause_devices(store, pauses, error) ?: commit_and_apply(store, error);

	resume_devices(pauses);
	free(pauses);
	return rc;
}

/* Or the next transaction would commit this one's entries too. */
static void disown_entries(struct lvol_store *store)
{
	object_lock(&store->tables_lock);
	mark_staged_blocks(store);
	store->unsettled = true;
	store_settle_soon(store);
	transaction_abort(store);
	object_unlock(&store->tables_lock);
}

int transaction_commit(struct lvol_store *store, struct error *error)
{
	int rc = 0;

	STAGED_FOREACH(layer, store)
		rc = rc ?: acquire_resources(layer, error);
	if (rc) {
		transaction_abort(store);
		return rc;
	}
	/* A device that came now would miss its pause. */
	store->committing = true;
	rc = write_entries(store, error) ?: commit_while_paused(store, error);
	if (rc)
		disown_entries(store);
	transaction_abort(store);
	store->committing = false;
	store_repair_soon(store);
	if (store->publish_later)
		lvol_store_publish(store);
	return rc;
}
