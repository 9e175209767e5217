/* Shared memory that drives reach by DMA, and the check that its owner has not discarded it. */
#pragma once

#include "vscsi/mem.h"

/* Memory is pinned in steps of 64 MiB, or of one hugepage if that is larger. */
enum step_state {
	STEP_UNPINNED,
	STEP_PINNED,  /* the only state in which a new request may use it for DMA */
	STEP_STALE,   /* a page has been discarded */
	STEP_RETIRED, /* and it is unpinned once the requests in flight have ended */
};

struct pinned_map {
	/* What a request reads. */
	uint8_t *base;	/* of the shared map */
	uint8_t *alias; /* the same pages, for mem_probe() alone */
	size_t page_mask;
	unsigned step_shift;

	size_t bytes;
	size_t step_count;
	uint64_t iova;		     /* of `base` */
	struct dma_mapping *mapping; /* NULL if nothing will ever be pinned */
	int userfault_fd;
	size_t last_pinned, last_scanned;

	alignas(CACHE_LINE) struct pinned_step {
		_Atomic uint8_t state;
		_Atomic bool wanted; /* a request to it had to be copied */
	} steps[];
};

/* ---- From one thread at a time, which may block ---- */

/* Until it is opened, and if that fails, every request to it is copied. */
struct pinned_map *pinned_map_create(const struct shared_map *shared);
int pinned_map_open(struct pinned_map *map, int fd, uint64_t file_offset, struct error *error);
void pinned_map_destroy(struct pinned_map *map);

/* Before any request uses the map. After a failure nothing is pinned, now or later. */
int pinned_map_pin_all(struct pinned_map *map, struct error *error);

/* Pins one step that a request has wanted. */
bool pinned_map_has_wanted(const struct pinned_map *map);
int pinned_map_pin_wanted(struct pinned_map *map, struct error *error);

/* Looks for discards in the next few steps, and returns how many steps that was. */
size_t pinned_map_scan(struct pinned_map *map);

/* Between the last two, every request that was in flight must end. */
bool pinned_map_has_stale(const struct pinned_map *map);
bool pinned_map_retire_stale(struct pinned_map *map); /* false if there was none */
void pinned_map_unpin_retired(struct pinned_map *map);

/* ---- On a reactor ---- */

void pinned_map_miss(struct pinned_map *map, size_t offset) COLD;

/* Whether DMA to a buffer would reach the pages that its owner now has there. */
static inline bool pinned_map_check(struct pinned_map *map, const void *buffer, size_t bytes)
{
	size_t offset = (const uint8_t *)buffer - map->base, end = offset + bytes;

	do {
		if (unlikely(map->steps[offset >> map->step_shift].state != STEP_PINNED ||
			     !mem_probe(map->alias + offset))) {
			pinned_map_miss(map, offset);
			return false;
		}
		offset = (offset | map->page_mask) + 1;
	} while (offset < end);
	return true;
}

/* Whether a drive may use the next `bytes` of a vector where they are. */
static inline bool mem_allows_dma(const struct mem_table *table, struct io_cursor data,
				  size_t bytes)
{
	if (!table || !atomic_load_explicit(&table->dma_ready, memory_order_acquire))
		return false;
	while (bytes) {
		struct iovec piece = io_cursor_next(&data, bytes);
		struct pinned_map *map = mem_find_host(table, piece.iov_base)->pinned;

		if (map && !pinned_map_check(map, piece.iov_base, piece.iov_len))
			return false;
		bytes -= piece.iov_len;
	}
	return true;
}

/* The check misses the TLB and the cache. This starts both, in a table that is `dma_ready`. */
static inline void mem_prefetch_check(const struct mem_table *table, const void *buffer)
{
	const struct pinned_map *map = mem_find_host(table, buffer)->pinned;

	if (map)
		prefetch_to_read(
			(void *)((uintptr_t)map->alias + ((const uint8_t *)buffer - map->base)));
}
