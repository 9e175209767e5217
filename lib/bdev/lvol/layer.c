/* The tree of layers. */
#include "store.h"

/* Caches cost only address space until they are used, but a forged store could take all of that. */
#define MOST_CACHED_CLUSTERS BIT(32)

struct layer *layer_at(struct lvol_store *store, uint32_t number)
{
	struct layer *layer = &store->layers[number];

	if (!layer->store) {
		layer->store = store;
		layer->number = number;
	}
	return layer;
}

void layer_set_parent(struct layer *layer, struct layer *parent)
{
	if (layer->parent)
		LIST_REMOVE(layer, sibling_link);
	if (parent)
		LIST_INSERT_HEAD(&parent->children, layer, sibling_link);
	layer->parent = parent;
}

struct layer *layer_next_in_tree(const struct layer *root, const struct layer *layer)
{
	if (!LIST_EMPTY(&layer->children))
		return LIST_FIRST(&layer->children);
	while (layer != root && !LIST_NEXT(layer, sibling_link))
		layer = layer->parent;
	return layer == root ? NULL : LIST_NEXT(layer, sibling_link);
}

static struct external *external_under(const struct layer *layer)
{
	const struct layer *parent = layer->parent;

	if (parent)
		return parent->external;
	return layer->entry.external.bytes ? external_get(layer->store, &layer->entry.external)
					   : NULL;
}

void layer_spread_to_descendants(struct layer *layer)
{
	LAYER_FOREACH_IN_TREE(each, layer) {
		each->external = external_under(each);
		each->over_lost = each->lost || (each->incomplete && !each->store->salvaging) ||
				  (each->parent && each->parent->over_lost);
	}
}

struct layer *layer_visible_parent(const struct layer *layer)
{
	struct layer *parent = layer->parent;

	while (parent && !parent->volume)
		parent = parent->parent;
	return parent;
}

bool layer_descends_from(const struct layer *layer, const struct layer *ancestor)
{
	while (layer && layer != ancestor)
		layer = layer->parent;
	return layer;
}

int layer_open_cache(struct lvol_store *store, struct cache *cache, uint64_t bytes,
		     struct error *error)
{
	uint64_t clusters = howmany(bytes, store->super.cluster_bytes);
	int rc;

	if (store->cached_clusters + clusters > MOST_CACHED_CLUSTERS)
		return fail(error, ENOSPC,
			    "The volumes and snapshots of '%s' would span more than 2^32 clusters "
			    "together. Delete some.",
			    store->super.name);
	rc = cache_open(cache, &store->map, bytes, error);
	if (rc)
		*cache = (struct cache){ 0 };
	store->cached_clusters += cache->length;
	return rc;
}

void layer_close_cache(struct lvol_store *store, struct cache *cache)
{
	store->cached_clusters -= cache->length;
	cache_close(cache, &store->map);
}

uint32_t entry_reserved_clusters(const struct lvol_store *store, const struct catalog_entry *entry)
{
	if (entry->state != LAYER_VOLUME || !entry->thick || entry->parent || entry->external.bytes)
		return 0;
	return howmany(entry->bytes, store->super.cluster_bytes);
}
