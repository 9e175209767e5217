#include "guest_memory.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vscsi/reactor.h"

#define MAX_GUEST_BYTES (16 * 1024 * GiB)

struct guest_region {
	struct vhost_region where;
	int fd;
	dev_t device;
	ino_t inode;
	uint64_t file_bytes;
	struct shared_map *map;
	_Atomic bool dma_mapped;
	uint64_t base_iova;    /* of the mapping's first page */
	uint64_t filled_bytes; /* the most that its file has held, or had to, since it was pinned */
};

static void rebuild_table(struct guest_memory *memory, unsigned count)
{
	struct mem_table *table = &memory->table;

	free(table->regions);
	table->regions = count ? xalloc(count * sizeof(*table->regions)) : NULL;
	table->count = count;
	table->dma_ready = false;
	memory->dma_refused = false;
	for (unsigned i = 0; i < count; i++)
		table->regions[i] = (struct mem_region){
			.guest_address = memory->regions[i]->where.guest_address,
			.bytes = memory->regions[i]->where.bytes,
			.host = memory->regions[i]->map->start,
		};
}

static int check_room(const struct guest_memory *memory, const struct vhost_region *added,
		      struct error *error)
{
	uint64_t total_bytes = added->bytes;

	if (memory->table.count == MAX_GUEST_REGIONS)
		return fail(error, E2BIG, "A VM may have at most %d memory regions.",
			    MAX_GUEST_REGIONS);
	if (added->bytes > MAX_GUEST_BYTES || added->guest_address + added->bytes < added->bytes ||
	    added->user_address + added->bytes < added->bytes)
		return fail(error, EINVAL, "The memory region at %#" PRIx64 " is too large.",
			    added->guest_address);
	for (unsigned i = 0; i < memory->table.count; i++) {
		const struct vhost_region *old = &memory->regions[i]->where;

		if (added->guest_address < old->guest_address + old->bytes &&
		    old->guest_address < added->guest_address + added->bytes)
			return fail(error, EINVAL,
				    "The memory regions at %#" PRIx64 " and %#" PRIx64 " overlap.",
				    old->guest_address, added->guest_address);
		total_bytes += old->bytes;
	}
	if (total_bytes > MAX_GUEST_BYTES)
		return fail(error, E2BIG, "A VM may have at most 16 TiB of memory.");
	return 0;
}

static bool is_same(const struct guest_region *region, const struct vhost_region *where, int fd)
{
	struct stat file;

	return !memcmp(&region->where, where, sizeof(*where)) && fstat(fd, &file) == 0 &&
	       file.st_dev == region->device && file.st_ino == region->inode;
}

int guest_memory_add(struct guest_memory *memory, const struct vhost_region *region, int fd,
		     struct error *error)
{
	unsigned count = memory->table.count;
	struct shared_map *map;
	struct stat file;
	int rc = check_room(memory, region, error);

	if (rc)
		return rc;
	map = shared_map_open(fd, region->file_offset, region->bytes, error);
	if (!map)
		return -EINVAL;
	fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
	if (fd < 0) {
		rc = fail(error, EMFILE, "Cannot keep a memory file open: %m.");
		shared_map_close(map);
		return rc;
	}
	map->also_set = &memory->table.lost;
	fstat(fd, &file);
	memory->regions[count] = xalloc(sizeof(struct guest_region));
	*memory->regions[count] = (struct guest_region){ .where = *region,
							 .fd = fd,
							 .device = file.st_dev,
							 .inode = file.st_ino,
							 .file_bytes = file.st_size,
							 .map = map };
	rebuild_table(memory, count + 1);
	return 0;
}

/* Blocks. */
static void unpin(struct guest_region *region)
{
	if (region->dma_mapped)
		dma_unmap(region->base_iova, region->map->mapped_bytes);
	region->dma_mapped = false;
}

static void remove_at(struct guest_memory *memory, unsigned index)
{
	struct guest_region *region = memory->regions[index];

	memory->regions[index] = memory->regions[memory->table.count - 1];
	rebuild_table(memory, memory->table.count - 1);

	/* Unpinning and unmapping a large guest takes seconds. */
	control_unlock();
	unpin(region);
	shared_map_close(region->map);
	close(region->fd);
	control_lock();
	free(region);
}

int guest_memory_remove(struct guest_memory *memory, const struct vhost_region *region,
			struct error *error)
{
	for (unsigned i = 0; i < memory->table.count; i++) {
		const struct vhost_region *where = &memory->regions[i]->where;

		if (where->guest_address == region->guest_address &&
		    where->bytes == region->bytes) {
			remove_at(memory, i);
			return 0;
		}
	}
	return fail(error, ENOENT, "There is no memory region at %#" PRIx64 " to remove.",
		    region->guest_address);
}

int guest_memory_replace(struct guest_memory *memory, const struct vhost_region *regions,
			 const int *fds, unsigned count, struct error *error)
{
	unsigned kept =
		0; /* a bit for each new region that is mapped, and perhaps pinned, already */
	int rc = 0;

	for (unsigned old = memory->table.count; old--;) {
		unsigned added = 0;

		while (added < count && !is_same(memory->regions[old], &regions[added], fds[added]))
			added++;
		if (added < count)
			kept |= BIT(added);
		else
			remove_at(memory, old);
	}
	for (unsigned added = 0; added < count && rc == 0; added++)
		if (!(kept & BIT(added)))
			rc = guest_memory_add(memory, &regions[added], fds[added], error);
	return rc;
}

void guest_memory_clear(struct guest_memory *memory)
{
	while (memory->table.count)
		remove_at(memory, 0);
}

/* What all the regions in the same file take up. */
static uint64_t bytes_in_file_of(const struct guest_memory *memory,
				 const struct guest_region *region)
{
	uint64_t bytes = 0;

	for (unsigned i = 0; i < memory->table.count; i++)
		if (memory->regions[i]->device == region->device &&
		    memory->regions[i]->inode == region->inode)
			bytes += memory->regions[i]->where.bytes;
	return MIN(bytes, region->file_bytes);
}

int guest_memory_enable_dma(struct guest_memory *memory, struct error *error)
{
	for (unsigned i = 0; i < memory->table.count; i++) {
		struct guest_region *region = memory->regions[i];
		const struct shared_map *map = region->map;

		if (!region->dma_mapped) {
			int rc;

			control_unlock();
			rc = dma_map(map->base, map->mapped_bytes, &region->base_iova, error);
			control_lock();
			if (rc) {
				memory->dma_refused = true;
				return rc;
			}
			region->dma_mapped = true;
			region->filled_bytes = bytes_in_file_of(memory, region);
		}
		memory->table.regions[i].iova = region->base_iova + (map->start - map->base);
	}
	memory->table.dma_ready = true;
	return 0;
}

void guest_memory_unpin(struct guest_memory *memory)
{
	control_unlock();
	for (unsigned i = 0; i < memory->table.count; i++)
		unpin(memory->regions[i]);
	control_lock();
}

/*
 * A balloon punches holes in the file, and the guest's next touch brings a new page while drives
 * keep the old one. Nothing prevents or announces that, but pinning leaves no hole of its own.
 */
static bool has_lost_pages(struct guest_region *region)
{
	struct stat file;
	uint64_t filled_bytes;

	if (fstat(region->fd, &file))
		return false;
	filled_bytes = file.st_blocks * S_BLKSIZE;
	region->filled_bytes = MAX(region->filled_bytes, filled_bytes);
	return filled_bytes < region->filled_bytes;
}

bool guest_memory_notice_discards(struct guest_memory *memory)
{
	for (unsigned i = 0; i < memory->table.count && memory->table.dma_ready; i++) {
		if (has_lost_pages(memory->regions[i])) {
			memory->discards = true;
			memory->table.dma_ready = false;
			return true;
		}
	}
	return false;
}

bool guest_memory_is_pinned_in_vain(const struct guest_memory *memory)
{
	for (unsigned i = 0; i < memory->table.count && memory->discards; i++)
		if (memory->regions[i]->dma_mapped)
			return true;
	return false;
}

void *guest_memory_at(const struct guest_memory *memory, uint64_t user_address, uint64_t bytes)
{
	for (unsigned i = 0; i < memory->table.count; i++) {
		const struct guest_region *region = memory->regions[i];
		uint64_t offset = user_address - region->where.user_address;

		if (offset < region->where.bytes && bytes <= region->where.bytes - offset)
			return region->map->start + offset;
	}
	return NULL;
}
