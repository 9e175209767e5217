#include "dirty_map.h"

#define WORD_BITS	64
#define MIN_CHUNK_BYTES (64 * KiB)
#define MAX_CHUNKS	BIT(26)
#define MAX_GAP_CHUNKS	4 /* reading past so many costs less than another request */
#define MAX_RUN_CHUNKS	BIT(16)

static size_t map_bytes(const struct dirty_map *map)
{
	return howmany(map->chunks, WORD_BITS) * sizeof(uint64_t);
}

/* The first chunk that starts at or after `lba`. */
static uint64_t chunk_from(const struct dirty_map *map, uint64_t lba)
{
	return howmany(lba, BIT(map->chunk_shift));
}

int dirty_map_open(struct dirty_map *map, const struct bdev *bdev, struct error *error)
{
	map->nblocks = bdev->nblocks;
	map->chunk_shift = __builtin_ctzll(MIN_CHUNK_BYTES / bdev->block_size);
	while (chunk_from(map, map->nblocks) > MAX_CHUNKS)
		map->chunk_shift++;
	map->chunks = chunk_from(map, map->nblocks);
	map->clean = mem_reserve(map_bytes(map), error);
	return map->clean ? 0 : -ENOMEM;
}

void dirty_map_close(struct dirty_map *map)
{
	if (map->clean)
		mem_unreserve(map->clean, map_bytes(map));
}

/* The device may have grown past the map. */
static void set_chunks(struct dirty_map *map, uint64_t chunk, uint64_t end, bool clean)
{
	int64_t change = 0;

	for (end = MIN(end, map->chunks); chunk < end;) {
		unsigned first = chunk % WORD_BITS, count = MIN(WORD_BITS - first, end - chunk);
		uint64_t mask = UINT64_MAX >> (WORD_BITS - count) << first;
		_Atomic uint64_t *word = &map->clean[chunk / WORD_BITS];

		if (clean)
			change += __builtin_popcountll(~atomic_fetch_or(word, mask) & mask);
		else if (*word & mask) /* or reactors would fight over its cache line */
			change -= __builtin_popcountll(atomic_fetch_and(word, ~mask) & mask);
		chunk += count;
	}
	if (change)
		map->clean_count += change;
}

void dirty_map_mark(struct dirty_map *map, struct block_range range)
{
	atomic_thread_fence(memory_order_seq_cst); /* as it may only read the map */
	set_chunks(map, range.lba >> map->chunk_shift, chunk_from(map, range.lba + range.nblocks),
		   false);
}

void dirty_map_clean(struct dirty_map *map, struct block_range range)
{
	set_chunks(map, chunk_from(map, range.lba), chunk_from(map, range.lba + range.nblocks),
		   true);
}

static bool is_dirty(const struct dirty_map *map, uint64_t chunk)
{
	return chunk >= map->chunks || !(map->clean[chunk / WORD_BITS] & BIT(chunk % WORD_BITS));
}

bool dirty_map_test(const struct dirty_map *map, uint64_t lba)
{
	return is_dirty(map, lba >> map->chunk_shift);
}

uint64_t dirty_map_blocks(const struct dirty_map *map)
{
	return (map->chunks - map->clean_count) << map->chunk_shift;
}

struct block_range dirty_map_next(const struct dirty_map *map, uint64_t lba)
{
	uint64_t first = chunk_from(map, lba), last, end;

	while (!is_dirty(map, first))
		first += map->clean[first / WORD_BITS] == UINT64_MAX ? WORD_BITS - first % WORD_BITS
								     : 1;
	if (first >= map->chunks)
		return NO_BLOCKS;
	last = first;
	end = MIN(map->chunks, first + MAX_RUN_CHUNKS);
	for (uint64_t chunk = first + 1; chunk < end && chunk - last - 1 <= MAX_GAP_CHUNKS; chunk++)
		last = is_dirty(map, chunk) ? chunk : last;
	lba = first << map->chunk_shift;
	return (struct block_range){ lba, MIN((last + 1) << map->chunk_shift, map->nblocks) - lba };
}
