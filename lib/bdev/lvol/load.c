/* Building a store in memory from its tables, which may hold anything. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "store.h"

struct loader {
	struct table_reader reader;
	struct lvol_store *store;
	uint64_t highest_sequence;
	struct table_block first_of_pair; /* both come from one read */
	uint8_t *unnamed;		  /* a bit for each slot whose partner does not name it */
};

int store_allocate_tables(struct lvol_store *store, struct error *error)
{
	const struct superblock *super = &store->super;
	struct home *home = &store->home;
	int rc = map_open(&store->map, super, error);

	rc = rc ?: pool_open(&home->clusters, super->clusters, error);
	rc = rc ?: pool_open(&home->slots, 1 + format_records(super), error);
	if (rc)
		return rc;
	store->layers = mem_reserve((1 + format_layers(super)) * sizeof(struct layer), error);
	store->stale = xalloc(format_table_blocks(super));
	space_add(home, super, NULL);
	return store->layers ? 0 : -ENOMEM;
}

static void note_block(struct loader *loader, const struct table_block *block)
{
	loader->store->stale[block->number] = block->stale;
	for (unsigned i = 0; i < SECTORS_PER_BLOCK; i++)
		if (block->sectors[i])
			loader->highest_sequence =
				MAX(loader->highest_sequence, block->sectors[i]->sequence);
}

/* ---- The catalog ---- */

/* It has no size, so it is found lost again if this is ever written. */
static void give_up(struct layer *layer)
{
	layer->lost = true;
	layer->entry = (struct catalog_entry){ .state = LAYER_SNAPSHOT, .birth = layer->number };
	snprintf(layer->entry.name, LVOL_NAME_BYTES, "lost-%u", layer->number);
	bdev_derive_uuid(layer->entry.uuid, layer->store->super.uuid, "%s", layer->entry.name);
}

static bool is_valid_entry(const struct superblock *super, const struct catalog_entry *entry)
{
	return entry->state <= LAYER_DELETED && entry->parent <= format_layers(super) &&
	       entry->clear_method <= LVOL_CLEAR_WRITE_ZEROES &&
	       (entry->bytes | entry->external.bytes) % super->block_size == 0 &&
	       entry->bytes <= (uint64_t)MAX_CLUSTERS * super->cluster_bytes &&
	       entry->external.bytes <= (entry->parent ? 0 : entry->bytes) &&
	       (entry->state == LAYER_DELETED ||
		(entry->bytes && format_name_is_valid(entry->name)));
}

static void load_entry(struct loader *loader, uint32_t number, const struct sector *sector)
{
	struct lvol_store *store = loader->store;
	const struct catalog_entry *entry =
		sector ? format_current_entry(&store->super, sector) : NULL;
	struct layer *layer;

	if (sector && format_has_uncommitted(&store->super, sector))
		store->stale[(number - 1) / SECTORS_PER_BLOCK] = BOTH_COPIES;
	if (entry && entry->state == LAYER_FREE)
		return;
	layer = layer_at(store, number);
	if (entry && is_valid_entry(&store->super, entry))
		layer->entry = *entry;
	else
		give_up(layer);
	TAILQ_INSERT_TAIL(&store->used_layers, layer, link);
	store->layer_count++;
}

static void load_catalog_block(struct table_reader *reader, const struct table_block *block)
{
	struct loader *loader = container_of(reader, struct loader, reader);

	note_block(loader, block);
	for (unsigned i = 0; i < SECTORS_PER_BLOCK; i++)
		load_entry(loader, 1 + block->number * SECTORS_PER_BLOCK + i, block->sectors[i]);
}

static bool can_be_parent(const struct layer *parent, const struct layer *child)
{
	return parent->lost || (parent->entry.state >= LAYER_SNAPSHOT && parent->entry.bytes &&
				parent->entry.bytes <= child->entry.bytes);
}

/* A layer that no root leads to is in a cycle, or under one. */
static void break_cycles(struct lvol_store *store)
{
	bool *reached = xalloc(1 + format_layers(&store->super));
	struct layer *layer;

	TAILQ_FOREACH(layer, &store->used_layers, link)
		if (!layer->parent)
			LAYER_FOREACH_IN_TREE(each, layer)
				reached[each->number] = true;
	TAILQ_FOREACH(layer, &store->used_layers, link) {
		if (!reached[layer->number]) {
			layer_set_parent(layer, NULL);
			give_up(layer);
		}
	}
	free(reached);
}

static void link_layers(struct lvol_store *store)
{
	struct layer *layer;

	TAILQ_FOREACH(layer, &store->used_layers, link) {
		struct layer *parent = &store->layers[layer->entry.parent];

		if (layer->entry.parent && can_be_parent(parent, layer))
			layer_set_parent(layer, parent);
		else if (layer->entry.parent)
			give_up(layer);
	}
	break_cycles(store);
}

static int compare_births(const void *a, const void *b)
{
	const struct layer *first = *(struct layer *const *)a, *second = *(struct layer *const *)b;

	if (first->entry.birth != second->entry.birth)
		return first->entry.birth < second->entry.birth ? -1 : 1;
	return (int)first->number - (int)second->number;
}

static int open_layer(struct layer *layer, struct error *error)
{
	struct lvol_store *store = layer->store;

	layer->is_volume = layer->entry.state == LAYER_VOLUME;
	layer->clear_method = layer->entry.clear_method;
	if (layer->entry.state != LAYER_DELETED) {
		layer->volume = volume_alloc(store);
		layer->volume->layer = layer;
		TAILQ_INSERT_TAIL(&store->volumes, layer->volume, link);
	}
	if (layer->entry.bytes == 0)
		return 0;
	return layer_open_cache(store, &layer->cache, layer->entry.bytes, error);
}

static int open_layers(struct lvol_store *store, struct error *error)
{
	struct layer **sorted = xalloc((store->layer_count + 1) * sizeof(*sorted)), *layer;
	unsigned count = 0;
	int rc = 0;

	TAILQ_FOREACH(layer, &store->used_layers, link)
		sorted[count++] = layer;
	qsort(sorted, count, sizeof(*sorted), compare_births);
	for (unsigned i = 0; i < count && rc == 0; i++)
		rc = open_layer(sorted[i], error);
	free(sorted);
	return rc;
}

/* ---- The map ---- */

static bool is_tombstone(const struct stored_record *record, uint32_t slot)
{
	return record->index == format_tombstone(record->layer, slot).index && !record->data;
}

static bool is_valid_record(const struct lvol_store *store, uint32_t slot,
			    const struct stored_record *record)
{
	const struct layer *layer;

	if (record->layer > format_layers(&store->super))
		return false;
	layer = &store->layers[record->layer];
	return layer->entry.state != LAYER_FREE &&
	       (record->index < (layer->cache.length ?: MAX_CLUSTERS) ||
		is_tombstone(record, slot)) &&
	       !(record->present & ~store->map.all_subclusters) &&
	       !(record->data & ~record->present) && !record->data == !record->cluster &&
	       map_find(&store->map, record->layer, record->index) == NO_SLOT;
}

/* Whether a merge had given the parent's cluster to its child, and not yet freed its record. */
static bool is_taken_over(const struct layer *parent, struct holding of_parent,
			  struct holding of_child)
{
	return parent->entry.state == LAYER_DELETED &&
	       !LIST_NEXT(LIST_FIRST(&parent->children), sibling_link) &&
	       of_parent.cluster == of_child.cluster && !(of_parent.data & ~of_child.present);
}

static void rewrite_before_writes_to(struct layer *layer, uint32_t slot)
{
	mark_record_stale(layer->store, slot);
	layer->unsettled = true;
}

struct placed_record {
	struct layer *layer;
	uint32_t index, slot;
	struct holding holding;
};

static void add_record(struct placed_record record)
{
	pool_take_this(&record.layer->store->home.slots, record.slot);
	map_insert(record.layer, record.index, record.slot, record.holding);
}

static struct placed_record take_back_record(struct layer *layer, uint32_t index)
{
	struct placed_record record = { layer, index,
					map_find(&layer->store->map, layer->number, index),
					map_holding(layer, index) };

	map_update(layer, record.slot, (struct holding){ 0 });
	map_remove(layer, record.slot);
	pool_add(&layer->store->home.slots, record.slot, record.slot + 1);
	return record;
}

/*
 * The record that stays must be in both copies and have its name already, as the store may be cut
 * again once the other has gone. That holds of the parent's until the merge starts to free it, and
 * of the child's from then on.
 */
static void choose_owner(const struct loader *loader, struct placed_record parent,
			 struct placed_record child)
{
	if (isset(loader->unnamed, parent.slot) || child.holding.data & ~parent.holding.data) {
		rewrite_before_writes_to(child.layer, parent.slot);
	} else {
		add_record(parent);
		child.holding =
			(struct holding){ .present = child.holding.present & ~child.holding.data };
		rewrite_before_writes_to(child.layer, child.slot);
	}
	if (child.holding.present)
		add_record(child);
}

/* For a record whose cluster is not free. False unless an unfinished merge explains that. */
static bool resolve_sharing(const struct loader *loader, struct placed_record record)
{
	struct layer *parent = record.layer->parent, *child = LIST_FIRST(&record.layer->children);
	uint32_t index = record.index;

	if (child && is_taken_over(record.layer, record.holding, map_holding(child, index)))
		choose_owner(loader, record, take_back_record(child, index));
	else if (parent && is_taken_over(parent, map_holding(parent, index), record.holding))
		choose_owner(loader, take_back_record(parent, index), record);
	else
		return false;
	return true;
}

static bool load_record(struct loader *loader, uint32_t slot, const struct stored_record *stored)
{
	struct lvol_store *store = loader->store;
	struct placed_record record;

	if (!is_valid_record(store, slot, stored))
		return false;
	record = (struct placed_record){ &store->layers[stored->layer],
					 stored->index,
					 slot,
					 { stored->present, stored->data, stored->cluster } };
	if (stored->cluster && !pool_take_this(&store->home.clusters, stored->cluster))
		return resolve_sharing(loader, record);
	add_record(record);
	if (is_tombstone(stored, slot))
		record.layer->incomplete = true;
	return true;
}

/* NULL if it is lost. */
static const struct stored_record *record_at(const struct table_block *block, unsigned place)
{
	const struct sector *sector = block->sectors[place / RECORDS_PER_SECTOR];

	return sector ? &sector->records[place % RECORDS_PER_SECTOR] : NULL;
}

/* An old store's records are in no order, so it pays to walk a block's chains side by side. */
static void prefetch_chains(const struct map *map, const struct table_block *block)
{
	const _Atomic uint32_t *links[RECORDS_PER_BLOCK];
	unsigned count = 0;

	for (unsigned place = 0; place < RECORDS_PER_BLOCK; place++) {
		const struct stored_record *record = record_at(block, place);

		if (record && record->present)
			prefetch_to_read(links[count++] =
						 map_bucket(map, record->layer, record->index));
	}
	while (count) {
		unsigned longer = 0;

		for (unsigned i = 0; i < count; i++) {
			uint32_t slot = *links[i];

			links[longer] = &map_record(map, slot)->next;
			prefetch_to_read(links[longer]);
			longer += slot != NO_SLOT;
		}
		count = longer;
	}
}

/* `partner` is the record at the same place in the partner block. Either is NULL if it is lost. */
static void load_slot(struct loader *loader, uint32_t slot, const struct stored_record *record,
		      const struct stored_record *partner)
{
	struct findings *findings = loader->reader.findings;
	struct lvol_store *store = loader->store;
	struct stored_record tombstone;

	if (!record && partner && partner->partner_layer) {
		tombstone = format_tombstone(partner->partner_layer, slot);
		record = &tombstone;
	}
	if (record && (!partner || partner->partner_layer != record->layer))
		setbit(loader->unnamed, slot);
	if (!record) {
		findings->needs_salvage |= !partner;
	} else if (!record->present) {
		if (partner && partner->partner_layer)
			mark_record_stale(store, slot);
	} else if (!load_record(loader, slot, record)) {
		findings->needs_salvage = true;
		findings_add(
			findings, true,
			"Record %u (layer %u, index %u, cluster %u) contradicts the rest of the "
			"store.",
			slot, record->layer, record->index, record->cluster);
	} else if (isset(loader->unnamed, slot)) {
		rewrite_before_writes_to(&store->layers[record->layer], slot);
	}
}

static void load_records(struct loader *loader, const struct table_block *block,
			 const struct table_block *partner)
{
	const struct lvol_store *store = loader->store;
	uint32_t first_slot = 1 + (block->number - store->super.catalog_blocks) * RECORDS_PER_BLOCK;

	prefetch_chains(&store->map, block);
	for (unsigned place = 0; place < RECORDS_PER_BLOCK; place++)
		load_slot(loader, first_slot + place, record_at(block, place),
			  record_at(partner, place));
}

static void load_map_block(struct table_reader *reader, const struct table_block *block)
{
	struct loader *loader = container_of(reader, struct loader, reader);

	note_block(loader, block);
	if (format_partner_block(&loader->store->super, block->number) > block->number) {
		loader->first_of_pair = *block;
		return;
	}
	load_records(loader, &loader->first_of_pair, block);
	load_records(loader, block, &loader->first_of_pair);
}

/* ---- The whole ---- */

static int check_base(const struct lvol_store *store, struct error *error)
{
	const struct superblock *super = &store->super;
	const struct bdev *base = store->base;

	if (super->block_size != base->block_size)
		return fail(
			error, EINVAL,
			"The store '%s' was made with blocks of %u bytes, but those of '%s' have "
			"%u. Give the device that block size.",
			super->name, super->block_size, base->name, base->block_size);
	if (cluster_offset(store, super->clusters) > base->nblocks * base->block_size)
		return fail(
			error, EINVAL,
			"'%s' is smaller than the store '%s' on it, so it has been cut short or "
			"is only a part of that store's device.",
			base->name, super->name);
	return 0;
}

int store_load(struct lvol_store *store, struct findings *findings, struct error *error)
{
	struct loader loader = { .reader = { findings, load_catalog_block }, .store = store };
	const struct superblock *super = &store->super;
	struct layer *layer;
	int rc = superblock_read(store, &store->super, &store->stale_superblocks, error);

	rc = rc ?: check_base(store, error) ?: store_allocate_tables(store, error);
	rc = rc ?: tables_read(store, 0, super->catalog_blocks, &loader.reader, error);
	if (rc)
		return rc;
	findings_add_superblocks(findings, store->stale_superblocks);
	link_layers(store);
	loader.reader.visit = load_map_block;
	loader.unnamed = xalloc(format_records(super) / NBBY + 1);
	map_set_loading(&store->map, true);
	rc = open_layers(store, error)
		     ?: tables_read(store, super->catalog_blocks, format_table_blocks(super),
				    &loader.reader, error);
	map_set_loading(&store->map, false);
	free(loader.unnamed);
	TAILQ_FOREACH(layer, &store->used_layers, link) {
		if (!layer->parent)
			layer_spread_to_descendants(layer);
		space_reserve(layer, entry_reserved_clusters(store, &layer->entry), true);
	}
	findings_add_withheld(findings, store);
	/* A copy that could not be read may be a little ahead, and readable another day. */
	store->sequence = MAX(loader.highest_sequence, super->sequence) + 1024;
	store_count_damage(store);
	return rc;
}
