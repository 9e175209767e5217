/* A bit for each chunk of a device. Any thread may change any of it. All start dirty. */
#pragma once

#include "vscsi/bdev/range_lock.h"

struct dirty_map {
	uint64_t nblocks;
	unsigned chunk_shift; /* from blocks */
	uint64_t chunks;
	_Atomic uint64_t *clean;
	alignas(CACHE_LINE) _Atomic int64_t clean_count;
};

int dirty_map_open(struct dirty_map *map, const struct bdev *bdev, struct error *error);
void dirty_map_close(struct dirty_map *map); /* also if opening failed */

/* Both are full memory barriers. */
void dirty_map_mark(struct dirty_map *map, struct block_range range);  /* all that it touches */
void dirty_map_clean(struct dirty_map *map, struct block_range range); /* all that start in it */

bool dirty_map_test(const struct dirty_map *map, uint64_t lba);
uint64_t dirty_map_blocks(const struct dirty_map *map); /* that are dirty, in whole chunks */

/* The next dirty chunks from `lba` on, and any short gaps between them. Empty if there are none. */
struct block_range dirty_map_next(const struct dirty_map *map, uint64_t lba);
