/*
 * The map in memory, and how a subcluster's content is found.
 *
 * One reactor, the store's home, changes records. Any reactor reads them with no lock. What it has
 * read stays valid until its pass ends, or for as long as it counts a request in `in_flight`.
 */
#pragma once

#include "format.h"

#define MAP_CHUNK_SLOTS (1U << 18)
#define HASH_RUN	4096 /* indexes that get adjacent buckets */
#define HASH_FACTOR	UINT64_C(0x9e3779b97f4a7c15)
#define NO_SLOT		0 /* records are numbered from 1 */
#define NO_CLUSTER	0 /* that one holds a superblock */

struct record {
	_Atomic uint64_t present, data; /* a bit for each subcluster */
	_Atomic uint32_t cluster;
	_Atomic uint32_t layer, index;
	_Atomic uint32_t next; /* in its hash chain */
};

/* A consistent copy of a record. */
struct holding {
	uint64_t present, data;
	uint32_t cluster;
};

struct map {
	unsigned subclusters_shift; /* of their number in a cluster */
	unsigned subcluster_shift;  /* of its bytes */
	uint64_t all_subclusters;
	uint64_t hash_seed; /* random, so that no forged store can fill one chain */
	uint32_t bucket_mask;
	_Atomic uint32_t *buckets;
	struct record *chunks[MAX_RECORDS / MAP_CHUNK_SLOTS];
};

/* Where a subcluster's content is: in the cluster of that number, or else one of these. */
#define SOURCE_ZEROES	(MAX_CLUSTERS + 1)
#define SOURCE_EXTERNAL (MAX_CLUSTERS + 2)
#define SOURCE_MIXED	(MAX_CLUSTERS + 3) /* only in `by_cluster` */

/*
 * Answers that have been looked up, by index. An element is 0 until a reactor needs it, and costs
 * no memory until then.
 */
struct cache {
	_Atomic uint32_t *own; /* of a volume: an OWN_* kind, and a number */
	/* Of a snapshot: the source in its whole chain. The second is only for mixed clusters. */
	_Atomic uint32_t *by_cluster, *by_subcluster;
	uint32_t length;
};

#define OWN_NOTHING (1U << 30)
#define OWN_PART    (2U << 30) /* with the record's slot */
#define OWN_WHOLE   (3U << 30) /* with the cluster */
#define OWN_NUMBER  (OWN_NOTHING - 1)

struct layer;

/* ---- Control ---- */

int map_open(struct map *map, const struct superblock *super, struct error *error);
int map_grow(struct map *map, uint32_t records, struct error *error);
void map_set_loading(struct map *map, bool loading);
void map_close(struct map *map); /* also if it is zeroed, or opening failed */

int cache_open(struct cache *cache, const struct map *map, uint64_t bytes, struct error *error);
void cache_close(struct cache *cache, const struct map *map); /* also if it is zeroed */
void cache_empty(struct cache *cache, const struct map *map); /* reactors may be using it */

/* ---- Records ---- */

static inline struct record *map_record(const struct map *map, uint32_t slot)
{
	return &map->chunks[slot / MAP_CHUNK_SLOTS][slot % MAP_CHUNK_SLOTS];
}

/* A layer's neighbouring indexes share cache lines. */
static inline _Atomic uint32_t *map_bucket(const struct map *map, uint32_t layer, uint32_t index)
{
	uint64_t hash = (((uint64_t)layer << 32 | index / HASH_RUN) ^ map->hash_seed) * HASH_FACTOR;

	hash = (hash ^ hash >> 32) * HASH_FACTOR >> 32;
	return &map->buckets[(hash + index) & map->bucket_mask];
}

/* In the reverse of map_update()'s order, so that no mixture of old and new misleads. */
static inline struct holding map_read(const struct map *map, uint32_t slot)
{
	const struct record *record = map_record(map, slot);
	struct holding holding;

	do {
		holding.cluster = record->cluster;
		holding.present = record->present;
		holding.data = record->data;
	} while (unlikely(holding.cluster != record->cluster));
	holding.present |= holding.data;
	return holding;
}

uint32_t map_find(const struct map *map, uint32_t layer, uint32_t index); /* or NO_SLOT */
struct holding map_holding(const struct layer *layer, uint32_t index);

/* At home, or while loading. */
void map_insert(struct layer *layer, uint32_t index, uint32_t slot, struct holding holding);
void map_update(struct layer *layer, uint32_t slot, struct holding holding);
void map_remove(struct layer *layer, uint32_t slot); /* it holds nothing */

/* Leaves `partner_layer` as it is. */
void map_encode_record(struct stored_record *stored, uint32_t layer, uint32_t index,
		       struct holding holding);
void map_encode_block(const struct map *map, uint32_t map_block, struct sector *sectors);

/* ---- Chains of layers. On a reactor. ---- */

/* What the layers from one down to just above `floor` hold together. */
struct survey {
	uint64_t present;
	uint64_t data;	   /* in the nearest layer that has it present */
	uint64_t any_data; /* in any of them */
	unsigned layers;
	bool found_floor;
};

struct survey map_survey(const struct layer *top, const struct layer *floor, uint32_t index);

/* The subclusters that start within the external device under the layer's chain. */
uint64_t map_external_subclusters(const struct layer *layer, uint32_t index);

uint32_t map_fill_own(const struct layer *layer, uint32_t index); /* returns the element */
uint32_t map_fill_source(const struct layer *layer, uint32_t index, unsigned subcluster);

/* 0 if the cache does not know yet. This `subcluster` counts from the start of the volume. */
static inline uint32_t cache_source(const struct cache *cache, uint32_t index, uint64_t subcluster)
{
	uint32_t source;

	if (unlikely(index >= cache->length))
		return SOURCE_ZEROES;
	source = cache->by_cluster[index];
	if (source != SOURCE_MIXED)
		return source;
	return cache->by_subcluster[subcluster];
}

/* What the layer gets from under it. */
uint32_t map_inherited(const struct layer *layer, uint32_t index, unsigned subcluster);

/* `count` is from 1 to 64. */
static inline uint64_t subcluster_run(unsigned first, unsigned count)
{
	return UINT64_MAX >> (64 - count) << first;
}
