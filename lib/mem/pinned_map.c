/*
 * Shared memory that is pinned for DMA, though its owner may discard pages at any time. The owner
 * then gets a new page, and the drives keep the old one. Nothing prevents or announces that.
 *
 * So the memory is pinned through an alias: a second mapping, whose page table entries are made
 * only here, just before a step is pinned. A discard removes the entry. While a page can be read
 * through the alias, it is therefore still the page that the drives have.
 */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "dma.h"
#include "userfault.h"
#include "vscsi/pinned_map.h"

/* The pages that one call of pinned_map_scan() probes, which takes a millisecond or two. */
#define SCAN_PAGES 65536

_Atomic uintptr_t alias_distances[USER_ADDRESS_BYTES / DMA_STEP_BYTES];
_Thread_local uint64_t pinned_bytes_checked;

static size_t step_offset(const struct pinned_map *map, size_t step)
{
	return step * map->step_bytes;
}

static size_t step_bytes(const struct pinned_map *map, size_t step)
{
	return MIN(map->step_bytes, map->bytes - step_offset(map, step));
}

static void set_distance(const struct pinned_map *map, size_t step, uintptr_t distance)
{
	uintptr_t start = (uintptr_t)map->base + step_offset(map, step);

	for (uintptr_t at = start; at < start + step_bytes(map, step); at += DMA_STEP_BYTES)
		if (alias_distance(at) != distance)
			alias_distances[at / DMA_STEP_BYTES] = distance;
}

/* From any thread. Only pinning the step anew undoes it. */
static void forbid_dma(const struct pinned_map *map, size_t step)
{
	set_distance(map, step, 0);
}

static int clear_entries(void *address, size_t bytes)
{
	return madvise(address, bytes, MADV_DONTNEED);
}

/* ---- Opening and closing ---- */

struct pinned_map *pinned_map_create(const struct shared_map *shared)
{
	size_t step_size = MAX(DMA_STEP_BYTES, shared->page_bytes);
	size_t count = howmany(shared->mapped_bytes, step_size);
	struct pinned_map *map = xalloc(sizeof(*map) + count * sizeof(*map->steps));

	map->base = shared->base;
	map->bytes = shared->mapped_bytes;
	map->page_bytes = shared->page_bytes;
	map->step_bytes = step_size;
	map->step_count = count;
	return map;
}

static int open_alias(struct pinned_map *map, int fd, uint64_t file_offset, struct error *error)
{
	void *alias = mmap(NULL, map->bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd,
			   (off_t)(file_offset - file_offset % map->page_bytes));

	if (alias == MAP_FAILED)
		return fail(error, ENOMEM, "Cannot map guest memory a second time: %m.");
	map->alias = alias;
	madvise(alias, map->bytes, MADV_DONTDUMP);
	if (clear_entries(alias, map->bytes))
		return fail(error, ENOTSUP, "Zero copy from hugepages needs Linux 5.18.");
	return userfault_register(alias, map->bytes, error);
}

int pinned_map_open(struct pinned_map *map, int fd, uint64_t file_offset, struct error *error)
{
	int rc = open_alias(map, fd, file_offset, error);
	const struct dma_range range = { map->alias, map->bytes, map->step_bytes, clear_entries };

	return rc ?: dma_reserve(&range, &map->mapping, &map->iova, error);
}

static void unpin_for_good(struct pinned_map *map)
{
	if (map->mapping)
		dma_unmap(map->iova, map->bytes);
	map->mapping = NULL;
	for (size_t step = 0; step < map->step_count; step++) {
		forbid_dma(map, step);
		map->steps[step].state = STEP_UNPINNED;
	}
}

void pinned_map_destroy(struct pinned_map *map)
{
	unpin_for_good(map);
	if (map->alias)
		munmap(map->alias, map->bytes);
	free(map);
}

/* ---- Pinning ---- */

/* A discard at any point makes a later call fail, or removes an entry for good. */
static int pin(struct pinned_map *map, size_t step, struct error *error)
{
	size_t offset = step_offset(map, step), bytes = step_bytes(map, step);
	int rc = -EFAULT;

	if (!clear_entries(map->alias + offset, bytes) &&
	    !madvise(map->base + offset, bytes, MADV_POPULATE_WRITE) &&
	    userfault_fill(map->alias + offset, bytes))
		rc = dma_pin_step(map->mapping, step, error);
	if (rc == 0) {
		set_distance(map, step, (uintptr_t)map->alias - (uintptr_t)map->base);
		map->steps[step].state = STEP_PINNED;
	}
	map->steps[step].wanted = false;
	/* If a page is missing, the next request to the step asks again. */
	return rc == -EFAULT ? 0 : rc;
}

int pinned_map_pin_all(struct pinned_map *map, struct error *error)
{
	int rc = 0;

	for (size_t step = 0; step < map->step_count && rc == 0; step++)
		rc = pin(map, step, error);
	if (rc)
		unpin_for_good(map);
	return rc;
}

static bool awaits_pinning(const struct pinned_map *map, size_t step)
{
	return map->mapping && map->steps[step].wanted && map->steps[step].state == STEP_UNPINNED;
}

bool pinned_map_has_wanted(const struct pinned_map *map)
{
	for (size_t step = 0; step < map->step_count; step++)
		if (awaits_pinning(map, step))
			return true;
	return false;
}

/* Steps take turns, so one that is discarded again and again starves no other. */
int pinned_map_pin_wanted(struct pinned_map *map, struct error *error)
{
	for (size_t left = map->step_count; left; left--) {
		map->last_pinned = (map->last_pinned + 1) % map->step_count;
		if (awaits_pinning(map, map->last_pinned))
			return pin(map, map->last_pinned, error);
	}
	return 0;
}

/* ---- Steps that have lost a page ---- */

void pinned_map_miss(const struct mem_table *table, uintptr_t address)
{
	struct pinned_map *map = mem_find_host(table, (void *)address)->pinned;
	size_t step = (address - (uintptr_t)map->base) / map->step_bytes;

	forbid_dma(map, step);
	if (!map->steps[step].wanted)
		map->steps[step].wanted = true;
}

static bool is_stale(const struct pinned_map *map, size_t step)
{
	return map->steps[step].state == STEP_PINNED &&
	       !alias_distance((uintptr_t)map->base + step_offset(map, step));
}

static bool has_every_page(const struct pinned_map *map, size_t step)
{
	const uint8_t *start = map->alias + step_offset(map, step);

	for (size_t offset = 0; offset < step_bytes(map, step); offset += map->page_bytes)
		if (!mem_probe(start + offset))
			return false;
	return true;
}

size_t pinned_map_scan(struct pinned_map *map)
{
	size_t count = 0;

	for (size_t pages = 0; count < map->step_count && pages < SCAN_PAGES; count++) {
		size_t step = map->last_scanned = (map->last_scanned + 1) % map->step_count;

		if (map->steps[step].state != STEP_PINNED)
			continue;
		if (!has_every_page(map, step))
			forbid_dma(map, step);
		pages += step_bytes(map, step) / map->page_bytes;
	}
	return count;
}

bool pinned_map_has_stale(const struct pinned_map *map)
{
	for (size_t step = 0; step < map->step_count; step++)
		if (is_stale(map, step))
			return true;
	return false;
}

bool pinned_map_retire_stale(struct pinned_map *map)
{
	bool any = false;

	for (size_t step = 0; step < map->step_count; step++) {
		if (is_stale(map, step)) {
			forbid_dma(map, step); /* a reactor may be only half done with that */
			map->steps[step].state = STEP_RETIRED;
			any = true;
		}
	}
	return any;
}

void pinned_map_unpin_retired(struct pinned_map *map)
{
	for (size_t step = 0; step < map->step_count; step++) {
		if (map->steps[step].state == STEP_RETIRED) {
			dma_unpin_step(map->mapping, step);
			map->steps[step].state = STEP_UNPINNED;
		}
	}
}
