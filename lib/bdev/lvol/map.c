#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "store.h"

#define MOST_SUBCLUSTERS 64
#define FEWEST_BUCKETS	 (1U << 18) /* they cannot grow while the store is open */
#define CHUNK_BYTES	 (MAP_CHUNK_SLOTS * sizeof(struct record))

#define STORE_RELEASE(field, value) atomic_store_explicit(field, value, memory_order_release)

/* ---- Memory ---- */

static size_t bucket_bytes(const struct map *map)
{
	return (map->bucket_mask + 1UL) * sizeof(*map->buckets);
}

int map_grow(struct map *map, uint32_t records, struct error *error)
{
	for (uint32_t i = 0; i <= records / MAP_CHUNK_SLOTS; i++)
		if (!map->chunks[i] && !(map->chunks[i] = mem_reserve(CHUNK_BYTES, error)))
			return -ENOMEM;
	return 0;
}

int map_open(struct map *map, const struct superblock *super, struct error *error)
{
	uint32_t subcluster_bytes = MAX(super->cluster_bytes / MOST_SUBCLUSTERS, PAGE_BYTES);

	map->subcluster_shift = __builtin_ctz(subcluster_bytes);
	map->subclusters_shift = __builtin_ctz(super->cluster_bytes / subcluster_bytes);
	map->all_subclusters = subcluster_run(0, BIT(map->subclusters_shift));
	arc4random_buf(&map->hash_seed, sizeof(map->hash_seed));
	map->bucket_mask = MAX(rte_align32pow2(super->clusters), FEWEST_BUCKETS) - 1;
	map->buckets = mem_reserve(bucket_bytes(map), error);
	return map->buckets ? map_grow(map, format_records(super), error) : -ENOMEM;
}

/* Huge pages speed up loading a large store. Later, faulting one in would hold up a reactor. */
void map_set_loading(struct map *map, bool loading)
{
	int advice = loading ? MADV_HUGEPAGE : MADV_NOHUGEPAGE;

	if (map->bucket_mask < FEWEST_BUCKETS)
		return;
	madvise(map->buckets, bucket_bytes(map), advice);
	for (unsigned i = 0; i < ARRAY_SIZE(map->chunks) && map->chunks[i]; i++)
		madvise(map->chunks[i], CHUNK_BYTES, advice);
}

void map_close(struct map *map)
{
	for (unsigned i = 0; i < ARRAY_SIZE(map->chunks) && map->chunks[i]; i++)
		mem_unreserve(map->chunks[i], CHUNK_BYTES);
	if (map->buckets)
		mem_unreserve(map->buckets, bucket_bytes(map));
}

static size_t cache_bytes(const struct cache *cache, const struct map *map)
{
	return (2 + BIT(map->subclusters_shift)) * cache->length * sizeof(uint32_t);
}

int cache_open(struct cache *cache, const struct map *map, uint64_t bytes, struct error *error)
{
	cache->length = howmany(bytes, BIT(map->subcluster_shift + map->subclusters_shift));
	cache->own = mem_reserve(cache_bytes(cache, map), error);
	if (!cache->own)
		return -ENOMEM;
	cache->by_cluster = cache->own + cache->length;
	cache->by_subcluster = cache->by_cluster + cache->length;
	return 0;
}

void cache_close(struct cache *cache, const struct map *map)
{
	if (cache->own)
		mem_unreserve(cache->own, cache_bytes(cache, map));
	*cache = (struct cache){ 0 };
}

void cache_empty(struct cache *cache, const struct map *map)
{
	/* Locked memory cannot be given back. */
	if (cache->own && madvise(cache->own, cache_bytes(cache, map), MADV_DONTNEED))
		memset(cache->own, 0, cache_bytes(cache, map));
}

/* ---- Records ---- */

uint32_t map_find(const struct map *map, uint32_t layer, uint32_t index)
{
	uint32_t slot = *map_bucket(map, layer, index);

	while (slot != NO_SLOT) {
		const struct record *record = map_record(map, slot);

		if (record->layer == layer && record->index == index)
			break;
		slot = record->next;
	}
	return slot;
}

struct holding map_holding(const struct layer *layer, uint32_t index)
{
	const struct map *map = &layer->store->map;
	uint32_t slot = map_find(map, layer->number, index);

	return slot == NO_SLOT ? (struct holding){ 0 } : map_read(map, slot);
}

static void set_holding(struct layer *layer, struct record *record, struct holding old,
			struct holding new)
{
	counter_add(&layer->clusters, (new.cluster != NO_CLUSTER) - (old.cluster != NO_CLUSTER));
	counter_add(&layer->subclusters,
		    __builtin_popcountll(new.data) - __builtin_popcountll(old.data));
	/* A record loses its cluster only when it has had no data for a while. */
	STORE_RELEASE(&record->cluster, new.cluster);
	STORE_RELEASE(&record->data, new.data);
	STORE_RELEASE(&record->present, new.present);
}

void map_insert(struct layer *layer, uint32_t index, uint32_t slot, struct holding holding)
{
	const struct map *map = &layer->store->map;
	_Atomic uint32_t *bucket = map_bucket(map, layer->number, index);
	struct record *record = map_record(map, slot);

	STORE_RELEASE(&record->layer, layer->number);
	STORE_RELEASE(&record->index, index);
	STORE_RELEASE(&record->next, *bucket);
	set_holding(layer, record, (struct holding){ 0 }, holding);
	STORE_RELEASE(bucket, slot);
	counter_add(&layer->records, 1);
}

static void forget_own(const struct layer *layer, uint32_t index)
{
	if (layer->is_volume)
		layer->cache.own[index] = 0;
}

void map_update(struct layer *layer, uint32_t slot, struct holding holding)
{
	const struct map *map = &layer->store->map;
	struct record *record = map_record(map, slot);

	set_holding(layer, record, map_read(map, slot), holding);
	forget_own(layer, record->index);
}

/* The record keeps its key and its link, as a reactor may be passing through it. */
void map_remove(struct layer *layer, uint32_t slot)
{
	const struct map *map = &layer->store->map;
	struct record *record = map_record(map, slot);
	_Atomic uint32_t *link = map_bucket(map, layer->number, record->index);

	while (*link != slot)
		link = &map_record(map, *link)->next;
	*link = record->next;
	forget_own(layer, record->index);
	counter_add(&layer->records, -1);
}

void map_encode_record(struct stored_record *stored, uint32_t layer, uint32_t index,
		       struct holding holding)
{
	stored->present = holding.present;
	stored->data = holding.data;
	stored->layer = holding.present ? layer : 0;
	stored->index = holding.present ? index : 0;
	stored->cluster = holding.data ? holding.cluster : NO_CLUSTER;
}

void map_encode_block(const struct map *map, uint32_t map_block, struct sector *sectors)
{
	for (unsigned i = 0; i < RECORDS_PER_BLOCK; i++) {
		uint32_t slot = 1 + map_block * RECORDS_PER_BLOCK + i;
		const struct record *record = map_record(map, slot);
		const struct record *partner =
			map_record(map, 1 + (map_block ^ 1) * RECORDS_PER_BLOCK + i);
		struct stored_record *stored =
			&sectors[i / RECORDS_PER_SECTOR].records[i % RECORDS_PER_SECTOR];

		map_encode_record(stored, record->layer, record->index, map_read(map, slot));
		stored->partner_layer = partner->present ? partner->layer : 0;
	}
}

/* ---- Chains ---- */

struct survey map_survey(const struct layer *top, const struct layer *floor, uint32_t index)
{
	struct survey survey = { 0 };

	for (; top && top != floor; top = top->parent, survey.layers++) {
		struct holding holding = map_holding(top, index);

		survey.data |= holding.data & ~survey.present;
		survey.any_data |= holding.data;
		survey.present |= holding.present;
	}
	survey.found_floor = top == floor;
	return survey;
}

uint64_t map_external_subclusters(const struct layer *layer, uint32_t index)
{
	const struct map *map = &layer->store->map;
	const struct external *external = layer->external;
	uint64_t first = (uint64_t)index << map->subclusters_shift;
	uint64_t end = external ? howmany(external->id.bytes, BIT(map->subcluster_shift)) : 0;

	if (end <= first)
		return 0;
	return subcluster_run(0, MIN(end - first, BIT(map->subclusters_shift)));
}

/* ---- Caches ---- */

/*
 * The element holds this reactor's mark meanwhile. If the record changes, the home clears the mark,
 * and the answer is not kept.
 */
uint32_t map_fill_own(const struct layer *layer, uint32_t index)
{
	const struct map *map = &layer->store->map;
	uint32_t mark = reactor_self() + 1, element = OWN_NOTHING, slot;
	_Atomic uint32_t *place = &layer->cache.own[index];

	atomic_compare_exchange_strong(place, &(uint32_t){ 0 }, mark);
	slot = map_find(map, layer->number, index);
	if (slot != NO_SLOT) {
		struct holding holding = map_read(map, slot);

		element = holding.data == map->all_subclusters ? OWN_WHOLE | holding.cluster
							       : OWN_PART | slot;
	}
	atomic_compare_exchange_strong(place, &mark, element);
	return element;
}

static void set_sources(uint32_t *sources, uint64_t subclusters, uint32_t source)
{
	for (; subclusters; subclusters &= subclusters - 1)
		sources[__builtin_ctzll(subclusters)] = source;
}

static void find_sources(const struct layer *top, uint32_t index, uint32_t *sources)
{
	uint64_t open = top->store->map.all_subclusters;

	for (const struct layer *layer = top; layer && open; layer = layer->parent) {
		struct holding holding = map_holding(layer, index);

		set_sources(sources, open & holding.present, SOURCE_ZEROES);
		set_sources(sources, open & holding.data, holding.cluster);
		open &= ~holding.present;
	}
	set_sources(sources, open, SOURCE_ZEROES);
	set_sources(sources, open & map_external_subclusters(top, index), SOURCE_EXTERNAL);
}

/* A snapshot's content is constant, so any answer will do. Merging clears outdated ones. */
uint32_t map_fill_source(const struct layer *layer, uint32_t index, unsigned subcluster)
{
	unsigned shift = layer->store->map.subclusters_shift;
	_Atomic uint32_t *table = &layer->cache.by_subcluster[(size_t)index << shift];
	uint32_t sources[MOST_SUBCLUSTERS] = { 0 };
	bool mixed;

	find_sources(layer, index, sources);
	mixed = memcmp(sources, sources + 1, (BIT(shift) - 1) * sizeof(*sources)) != 0;
	for (unsigned i = 0; mixed && i < BIT(shift); i++)
		STORE_RELEASE(&table[i], sources[i]);
	STORE_RELEASE(&layer->cache.by_cluster[index], mixed ? SOURCE_MIXED : sources[0]);
	return sources[subcluster];
}

uint32_t map_inherited(const struct layer *layer, uint32_t index, unsigned subcluster)
{
	const struct layer *parent = layer->parent;

	if (!parent)
		return map_external_subclusters(layer, index) & BIT(subcluster) ? SOURCE_EXTERNAL
										: SOURCE_ZEROES;
	return cache_source(&parent->cache, index,
			    ((uint64_t)index << layer->store->map.subclusters_shift) + subcluster)
		       ?: map_fill_source(parent, index, subcluster);
}
