/*
 * Copying what a layer inherits into it, and then cutting it loose. It follows the layer, so after
 * a snapshot it is the snapshot that gets the new parent, and the volume through that.
 */
#include <inttypes.h>
#include <stdlib.h>

#include "update.h"

#define MOST_LOOKUPS 4096 /* for one step, as it is planned on a reactor */

struct lvol_inflation {
	struct lvol_store *store; /* NULL once that has closed */
	enum lvol_inflation_kind kind;
	struct layer *layer;
	struct layer *floor; /* the first ancestor that stays, or NULL */
	bool copies_external;
	uint32_t next_index, end_index;
	struct lvol_progress progress;
	struct update_batch *batch;
	LIST_ENTRY(lvol_inflation) link;
};

/* ---- Beginning and ending ---- */

static void pin_chain(struct layer *layer, int change)
{
	for (; layer; layer = layer->parent)
		layer->pins += change;
}

static int check_inflatable(const struct lvol *volume, enum lvol_inflation_kind kind,
			    struct error *error)
{
	const struct layer *layer = volume->layer;
	const struct lvol_store *store = volume->store;
	uint64_t needed = layer->cache.length - counter_read(&layer->clusters);
	bool busy = layer->pins;

	for (const struct layer *each = layer; each; each = each->parent)
		busy |= each->inflating;
	if (busy)
		return fail(error, EBUSY,
			    "'%s', or a volume in its chain, is being inflated. Wait for that.",
			    layer->entry.name);
	if (kind == LVOL_DECOUPLE && !layer->parent && !layer->external)
		return fail(error, EINVAL, "'%s' has no parent.", layer->entry.name);
	if (kind == LVOL_INFLATE && layer->is_volume &&
	    !entry_reserved_clusters(store, &layer->entry) && needed > space_free_clusters(store))
		return fail(error, ENOSPC,
			    "Inflating '%s' needs %" PRIu64 " MiB, but the store has %" PRIu64
			    " MiB free. Free some space, or decouple it instead.",
			    layer->entry.name, howmany(needed * store->super.cluster_bytes, MiB),
			    space_free_clusters(store) * store->super.cluster_bytes / MiB);
	return 0;
}

static struct lvol_inflation *begin(struct layer *layer, enum lvol_inflation_kind kind)
{
	const struct layer *parent = kind == LVOL_DECOUPLE ? layer_visible_parent(layer) : NULL;
	struct lvol_inflation *inflation = xalloc(sizeof(*inflation));

	*inflation = (struct lvol_inflation){
		.store = layer->store,
		.kind = kind,
		.layer = layer,
		.floor = parent ? parent->parent : NULL,
		.copies_external = !parent,
		.end_index = layer->parent || layer->external ? layer->cache.length : 0,
		.progress.total_bytes = layer->entry.bytes,
		.batch = batch_alloc(layer->store),
	};
	layer->inflating = true;
	pin_chain(layer, 1);
	LIST_INSERT_HEAD(&layer->store->inflations, inflation, link);
	return inflation;
}

struct lvol_inflation *lvol_inflation_begin(struct lvol *volume, enum lvol_inflation_kind kind,
					    struct error *error)
{
	struct lvol_inflation *inflation = NULL;

	if (volume_enter(volume, error))
		return NULL;
	if (volume_check_available(volume, error) == 0 &&
	    check_inflatable(volume, kind, error) == 0)
		inflation = begin(volume->layer, kind);
	store_leave(volume->store);
	return inflation;
}

static void detach(struct lvol_inflation *inflation)
{
	struct lvol_store *store = inflation->store;

	if (!store)
		return;
	inflation->store = NULL;
	inflation->layer->inflating = false;
	pin_chain(inflation->layer, -1);
	LIST_REMOVE(inflation, link);
	reclaim_start(store);
}

void inflations_abandon(struct lvol_store *store)
{
	while (!LIST_EMPTY(&store->inflations))
		detach(LIST_FIRST(&store->inflations));
}

void lvol_inflation_end(struct lvol_inflation *inflation)
{
	detach(inflation);
	free(inflation->batch);
	free(inflation);
}

/* ---- Copying ---- */

/* At home. */
static void plan(void *arg)
{
	struct lvol_inflation *inflation = arg;
	struct layer *layer = inflation->layer;
	unsigned lookups = 0;

	while (inflation->next_index < inflation->end_index && lookups < MOST_LOOKUPS &&
	       batch_has_room(inflation->batch)) {
		uint32_t index = inflation->next_index++;
		struct survey survey = map_survey(layer->parent, inflation->floor, index);
		uint64_t lacking = ~map_holding(layer, index).present, data = survey.data;

		if (inflation->copies_external)
			data |= map_external_subclusters(layer, index) & ~survey.present;
		/* Zeroes matter only while something stays under them. */
		batch_add_copies(inflation->batch, layer, index,
				 lacking & (inflation->copies_external ? data : survey.present),
				 lacking & data);
		lookups += survey.layers + 1;
	}
}

static int copy_some(struct lvol_inflation *inflation, struct error *error)
{
	struct external *external = inflation->layer->external;
	struct lvol_store *store = inflation->store;
	struct update_batch *batch = inflation->batch;
	uint32_t first_index = inflation->next_index;
	int rc;

	if (external && (!external->bdev || external->evicting))
		return fail(error, ENODEV, "The device that it was cloned from is gone.");
	batch_reset(batch);
	reactor_call(store->home.reactor, plan, inflation);
	if (external)
		refcount_get(&external->readers);
	batch_run(batch);
	if (external)
		refcount_put(&external->readers);
	rc = batch_check(batch, error);
	if (rc)
		inflation->next_index = first_index;
	else
		inflation->progress.copied_bytes += batch->copied_bytes;
	inflation->progress.done_bytes =
		MIN(cluster_offset(store, inflation->next_index), inflation->progress.total_bytes);
	return rc ?: 1;
}

/* ---- Cutting loose ---- */

static int check_wanted(const struct lvol_inflation *inflation, struct error *error)
{
	const struct layer *layer = inflation->layer;

	if (!inflation->store || inflation->store->closing)
		return fail(error, ENODEV, "The volume's store has been closed.");
	if (!layer->volume && LIST_EMPTY(&layer->children))
		return fail(error, ENODEV, "The volume has been deleted or reverted meanwhile.");
	return 0;
}

static int cut_loose(struct lvol_inflation *inflation, struct error *error)
{
	struct layer *layer = inflation->layer;
	struct external_id external = { 0 };
	int rc = check_wanted(inflation, error);

	if (rc)
		return rc;
	if (layer->external && !inflation->floor && !inflation->copies_external)
		external = layer->external->id;
	/* The reclaimer waits for the store, so the chain stays as it is. */
	detach(inflation);
	transaction_edit(layer)->entry.thick = inflation->kind == LVOL_INFLATE;
	rc = layer_reparent(layer, inflation->floor, external, error);
	if (rc == 0)
		inflation->progress.done_bytes = inflation->progress.total_bytes;
	return rc;
}

int lvol_inflation_step(struct lvol_inflation *inflation, struct lvol_progress *progress,
			struct error *error)
{
	struct lvol_store *store = inflation->store;
	int rc = check_wanted(inflation, error);

	if (rc)
		return rc;
	/* Copying does not enter the store, since an external device may hang. */
	refcount_get(&store->references);
	if (inflation->next_index < inflation->end_index) {
		rc = copy_some(inflation, error);
	} else if ((rc = store_enter(store, error)) == 0) {
		rc = cut_loose(inflation, error);
		store_leave(store);
	}
	store_put(store);
	*progress = inflation->progress;
	return rc;
}
