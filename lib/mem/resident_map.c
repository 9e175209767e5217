#include "vscsi/resident_map.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "userfault.h"

/* A group of pages shares a word of bits. Filling it all costs little more than one miss. */
#define GROUP_PAGES 64

struct resident_map {
	uint8_t *start;
	size_t pages;
	/* Only a hint, which saves a signal for each read of a hole. The kernel has the truth. */
	_Atomic uint64_t *filled;
};

static size_t bitmap_bytes(const struct resident_map *map)
{
	return howmany(map->pages, GROUP_PAGES) * sizeof(*map->filled);
}

static uint64_t bit_of(size_t page)
{
	return 1ULL << page % GROUP_PAGES;
}

static bool seems_filled(const struct resident_map *map, size_t page)
{
	return atomic_load_explicit(&map->filled[page / GROUP_PAGES], memory_order_relaxed) &
	       bit_of(page);
}

struct resident_map *resident_map_open(int fd, uint64_t bytes)
{
	struct resident_map *map = xalloc(sizeof(*map));
	struct error ignored;

	mem_catch_sigbus();
	map->pages = howmany(bytes, PAGE_BYTES);
	map->filled = mmap(NULL, bitmap_bytes(map), PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	/* userfaultfd refuses a shared mapping of a read-only file. Unwritten, a private one is
	 * equal. */
	map->start =
		mmap(NULL, map->pages * PAGE_BYTES, PROT_READ, MAP_PRIVATE | MAP_NORESERVE, fd, 0);
	if (map->filled == MAP_FAILED || map->start == MAP_FAILED ||
	    userfault_register(map->start, map->pages * PAGE_BYTES, &ignored)) {
		resident_map_close(map);
		return NULL;
	}
	madvise(map->start, map->pages * PAGE_BYTES, MADV_DONTDUMP);
	return map;
}

void resident_map_close(struct resident_map *map)
{
	if (map->start != MAP_FAILED)
		munmap(map->start, map->pages * PAGE_BYTES);
	if (map->filled != MAP_FAILED)
		munmap((void *)map->filled, bitmap_bytes(map));
	free(map);
}

/* Within one group. The kernel stops at the first hole, or page that is filled already. */
static bool fill_pages(const struct resident_map *map, size_t first, size_t end)
{
	size_t count = end - first;

	if (count == 0)
		return true;
	if (!userfault_fill(map->start + first * PAGE_BYTES, count * PAGE_BYTES) &&
	    (count > 1 || errno != EEXIST))
		return false;
	map->filled[first / GROUP_PAGES] |= (UINT64_MAX >> (GROUP_PAGES - count)) * bit_of(first);
	return true;
}

void resident_map_fill(const struct resident_map *map, uint64_t offset, size_t bytes)
{
	size_t end = MIN(howmany(offset + bytes, PAGE_BYTES), map->pages);

	for (size_t page = offset / PAGE_BYTES; page < end; page++) {
		size_t group = page - page % GROUP_PAGES;

		if (seems_filled(map, page) || !fill_pages(map, page, page + 1))
			continue;
		fill_pages(map, group, page);
		fill_pages(map, page + 1, MIN(group + GROUP_PAGES, map->pages));
	}
}

static COLD bool forget_pages(const struct resident_map *map, size_t page, size_t end)
{
	for (; page < end; page++)
		map->filled[page / GROUP_PAGES] &= ~bit_of(page);
	return false;
}

bool resident_map_read(const struct resident_map *map, uint64_t offset, const struct io_vec *to)
{
	size_t first = offset / PAGE_BYTES, end = howmany(offset + to->bytes, PAGE_BYTES);

	if (end > map->pages)
		return false;
	for (size_t page = first; page < end; page++)
		if (!seems_filled(map, page))
			return false;
	for (const struct iovec *segment = to->iov; segment < to->iov + to->count; segment++) {
		if (!mem_try_copy(segment->iov_base, map->start + offset, segment->iov_len))
			return forget_pages(map, first, end);
		offset += segment->iov_len;
	}
	return true;
}
