/* Shared memory that drives reach by DMA, and the check that its owner has not discarded it. */
#pragma once

#include "vscsi/mem.h"

/* It is pinned in steps of DMA_STEP_BYTES, or of one hugepage if that is larger. */
enum step_state {
	STEP_UNPINNED,
	STEP_PINNED,
	/* It has lost a page, and is unpinned once the requests in flight have ended. */
	STEP_RETIRED,
};

struct pinned_map {
	uint8_t *base;	/* of the shared map */
	uint8_t *alias; /* the same pages, for mem_probe() alone */
	size_t bytes;
	size_t page_bytes;
	size_t step_bytes;
	size_t step_count;
	uint64_t iova;		     /* of `base` */
	struct dma_mapping *mapping; /* NULL if nothing will ever be pinned */
	size_t last_pinned, last_scanned;
	struct pinned_step {
		_Atomic uint8_t state;
		_Atomic bool wanted; /* a request to it had to be copied */
	} steps[];
};

/* ---- From one thread at a time, which may block ---- */

/*
 * `shared` is from shared_map_open_guest(). Requests to the map go through bounce buffers until it
 * is opened, and for good if that fails.
 */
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

/* Between retiring a step and unpinning it, every request that was in flight must end. */
bool pinned_map_has_stale(const struct pinned_map *map);
bool pinned_map_retire_stale(struct pinned_map *map); /* false if there was none */
void pinned_map_unpin_retired(struct pinned_map *map);

/* ---- On a reactor ---- */

#define USER_ADDRESS_BYTES BIT(47)

/*
 * For each step of our address space, the distance to its alias, or 0 if a new request may not use
 * it for DMA. With one table for all VMs, a request need not look for its region.
 */
extern _Atomic uintptr_t alias_distances[USER_ADDRESS_BYTES / DMA_STEP_BYTES];

static inline uintptr_t alias_distance(uintptr_t address)
{
	return atomic_load_explicit(&alias_distances[address / DMA_STEP_BYTES],
				    memory_order_acquire);
}

/* How much has passed pinned_map_check() on this thread, and so needs no copy. */
extern _Thread_local uint64_t pinned_bytes_checked;

/* Any byte of the page will do. This one differs from page to page, to spread over cache sets. */
static inline const void *probe_address(uintptr_t address, uintptr_t distance)
{
	return (void *)((address ^ address / (PAGE_BYTES / CACHE_LINE) % PAGE_BYTES) + distance);
}

void pinned_map_miss(const struct mem_table *table, uintptr_t address) COLD;

/* Whether DMA to a guest's buffer would reach the pages that the guest now has there. */
static inline bool pinned_map_check(const struct mem_table *table, uintptr_t address, size_t bytes)
{
	uintptr_t end = address + bytes;

	do {
		uintptr_t distance = alias_distance(address);

		if (unlikely(!distance || !mem_probe(probe_address(address, distance)))) {
			pinned_map_miss(table, address);
			return false;
		}
		address = (address | table->discard_mask) + 1;
	} while (unlikely(address < end));
	pinned_bytes_checked += bytes;
	return true;
}

/* pinned_map_check() usually misses the TLB and the cache, so prefetch what it reads. */
static inline void pinned_map_prefetch(const void *buffer)
{
	prefetch_to_read(probe_address((uintptr_t)buffer, alias_distance((uintptr_t)buffer)));
}
