#include "vscsi/resident_map.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "userfault.h"

/* A miss costs a signal and a wake-up, and filling this much costs little more. */
#define FILL_AROUND_BYTES (256 * KiB)

struct resident_map {
	uint8_t *start;
	size_t bytes;
};

struct resident_map *resident_map_open(int fd, uint64_t bytes)
{
	struct resident_map *map = xalloc(sizeof(*map));
	struct error ignored;

	mem_catch_sigbus();
	map->bytes = roundup(bytes, PAGE_BYTES);
	/* userfaultfd refuses a shared mapping of a read-only file. Unwritten, a private one is
	 * equal. */
	map->start = mmap(NULL, map->bytes, PROT_READ, MAP_PRIVATE | MAP_NORESERVE, fd, 0);
	if (map->start != MAP_FAILED) {
		madvise(map->start, map->bytes, MADV_DONTDUMP);
		if (userfault_register(map->start, map->bytes, &ignored) == 0)
			return map;
		munmap(map->start, map->bytes);
	}
	free(map);
	return NULL;
}

void resident_map_close(struct resident_map *map)
{
	munmap(map->start, map->bytes);
	free(map);
}

void resident_map_fill(const struct resident_map *map, uint64_t offset, size_t bytes)
{
	uint64_t around = offset & -FILL_AROUND_BYTES, end = MIN(offset + bytes, map->bytes);

	if (offset >= end)
		return;
	/* The kernel stops at the first hole, or page that is filled already. */
	userfault_fill(map->start + around, MIN(FILL_AROUND_BYTES, map->bytes - around));
	for (uint64_t at = offset & -(uint64_t)PAGE_BYTES; at < end; at += PAGE_BYTES)
		userfault_fill(map->start + at, PAGE_BYTES);
}

bool resident_map_read(const struct resident_map *map, uint64_t offset, const struct io_vec *to)
{
	if (offset + to->bytes > map->bytes)
		return false;
	for (const struct iovec *segment = to->iov; segment < to->iov + to->count; segment++) {
		if (!mem_try_copy(segment->iov_base, map->start + offset, segment->iov_len))
			return false;
		offset += segment->iov_len;
	}
	return true;
}
