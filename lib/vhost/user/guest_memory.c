#include "guest_memory.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vscsi/pinned_map.h"
#include "vscsi/reactor.h"

#define MAX_GUEST_BYTES (16 * 1024 * GiB)

/* However much a guest discards, pinning it again takes at most a quarter of a core. */
#define PIN_TURN_NS	 (10 * NS_PER_MS)
#define PIN_PAUSE_FACTOR 3
#define PIN_RETRY_NS	 (60 * NS_PER_S)

#define UNKNOWN_BLOCKS (-1)

struct guest_region {
	struct vhost_region where;
	int fd; /* -1 if it is unmapped, as a reactor could have to wait for its file */
	dev_t device;
	ino_t inode;
	struct shared_map *map;
	struct pinned_map *pinned; /* NULL until a disk wants DMA */
	blkcnt_t file_blocks;	   /* when last seen; UNKNOWN_BLOCKS after pinning has changed it */
	size_t steps_to_scan;
};

static bool is_unmapped(const struct guest_region *region)
{
	return region->fd < 0;
}

static void rebuild_table(struct guest_memory *memory, unsigned count)
{
	struct mem_table *table = &memory->table;

	free(table->regions);
	table->regions = count ? xalloc(count * sizeof(*table->regions)) : NULL;
	table->count = count;
	table->dma_ready = false;
	table->has_unmapped = false;
	for (unsigned i = 0; i < count; i++) {
		table->regions[i] = (struct mem_region){
			.guest_address = memory->regions[i]->where.guest_address,
			.bytes = memory->regions[i]->where.bytes,
			.host = memory->regions[i]->map->start,
			.unmapped = is_unmapped(memory->regions[i]),
		};
		table->has_unmapped |= table->regions[i].unmapped;
	}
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

	if (memcmp(&region->where, where, sizeof(*where)) != 0)
		return false;
	if (!shared_map_accepts(fd))
		return is_unmapped(region);
	return fstat(fd, &file) == 0 && file.st_dev == region->device &&
	       file.st_ino == region->inode;
}

static int map_region(struct guest_region *region, int fd, struct error *error)
{
	const struct vhost_region *where = &region->where;
	struct stat file;

	if (!shared_map_accepts(fd)) {
		region->map = shared_map_open_empty(where->bytes, error);
		return region->map ? 0 : -EINVAL;
	}
	region->fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
	if (region->fd < 0 || fstat(fd, &file))
		return fail(error, EMFILE, "Cannot keep a memory file open: %m.");
	region->device = file.st_dev;
	region->inode = file.st_ino;
	region->map = shared_map_open_guest(fd, where->file_offset, where->bytes, error);
	return region->map ? 0 : -EINVAL;
}

int guest_memory_add(struct guest_memory *memory, const struct vhost_region *region, int fd,
		     struct error *error)
{
	struct guest_region added = { .where = *region, .fd = -1 };
	unsigned count = memory->table.count;
	int rc = check_room(memory, region, error) ?: map_region(&added, fd, error);

	if (rc) {
		close_if_open(added.fd);
		return rc;
	}
	added.map->also_set = &memory->table.lost;
	memory->regions[count] = xalloc(sizeof(added));
	*memory->regions[count] = added;
	rebuild_table(memory, count + 1);
	return 0;
}

/* Blocks: unpinning and unmapping a large guest takes seconds. */
static void free_region(struct guest_region *region)
{
	if (region->pinned)
		pinned_map_destroy(region->pinned);
	shared_map_close(region->map);
	close_if_open(region->fd);
	free(region);
}

static void remove_at(struct guest_memory *memory, unsigned index)
{
	struct guest_region *region = memory->regions[index];

	memory->regions[index] = memory->regions[memory->table.count - 1];
	rebuild_table(memory, memory->table.count - 1);

	WITHOUT_CONTROL_LOCK(free_region(region));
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

void *guest_memory_at(const struct guest_memory *memory, uint64_t user_address, uint64_t bytes)
{
	for (unsigned i = 0; i < memory->table.count; i++) {
		const struct guest_region *region = memory->regions[i];
		uint64_t offset = user_address - region->where.user_address;

		if (offset < region->where.bytes && bytes <= region->where.bytes - offset &&
		    !is_unmapped(region))
			return region->map->start + offset;
	}
	return NULL;
}

/* ---- Pinning ---- */

/*
 * Pinning allocates. So it is done in advance only for the RAM that the VM boots from, and for
 * files that are allocated already. Any other may be a virtio-mem device that is mostly unplugged.
 */
static bool is_pinned_in_advance(const struct guest_memory *memory,
				 const struct guest_region *region)
{
	const struct guest_region *lowest = region;
	struct stat file;

	for (unsigned i = 0; i < memory->table.count; i++)
		if (!is_unmapped(memory->regions[i]) &&
		    memory->regions[i]->where.guest_address < lowest->where.guest_address)
			lowest = memory->regions[i];
	return (lowest->device == region->device && lowest->inode == region->inode) ||
	       (fstat(region->fd, &file) == 0 && file.st_blocks * S_BLKSIZE >= file.st_size);
}

/* True if the file has gained or lost pages since the last call. */
static bool has_changed(struct guest_region *region)
{
	struct stat file;

	if (fstat(region->fd, &file) || file.st_blocks == region->file_blocks)
		return false;
	region->file_blocks = file.st_blocks;
	return true;
}

static int start_pinning(const struct guest_memory *memory, struct guest_region *region,
			 struct error *error)
{
	struct pinned_map *pinned = pinned_map_create(region->map);
	bool in_advance = is_pinned_in_advance(memory, region);
	int rc;

	WITHOUT_CONTROL_LOCK(
		rc = pinned_map_open(pinned, region->fd, region->where.file_offset, error));
	if (rc == 0 && in_advance)
		WITHOUT_CONTROL_LOCK(rc = pinned_map_pin_all(pinned, error));
	region->pinned = pinned;
	region->file_blocks = UNKNOWN_BLOCKS;
	return rc;
}

int guest_memory_enable_dma(struct guest_memory *memory, struct error *error)
{
	size_t smallest_page = DMA_STEP_BYTES; /* as a request checks each step at least */
	struct error later_error;
	int first_rc = 0;

	for (unsigned i = 0; i < memory->table.count; i++) {
		struct guest_region *region = memory->regions[i];
		struct mem_region *entry = &memory->table.regions[i];

		if (is_unmapped(region))
			continue;
		if (!region->pinned) {
			int rc = start_pinning(memory, region, first_rc ? &later_error : error);

			first_rc = first_rc ?: rc;
		}
		smallest_page = MIN(smallest_page, region->map->page_bytes);
		entry->pinned = region->pinned;
		entry->iova = region->pinned->iova + (entry->host - region->pinned->base);
	}
	memory->table.discard_mask = smallest_page - 1;
	memory->table.dma_ready = true;
	return first_rc;
}

/* ---- Discards ---- */

/*
 * A request notices if its own pages were discarded. The scan finds the other discarded pages,
 * which would otherwise stay pinned.
 */
bool guest_memory_needs_maintenance(struct guest_memory *memory)
{
	bool needed = memory->has_retired_steps, may_pin = monotonic_ns() >= memory->next_pin_ns;

	for (unsigned i = 0; i < memory->table.count; i++) {
		struct guest_region *region = memory->regions[i];

		if (!region->pinned || !region->pinned->mapping)
			continue;
		if (has_changed(region))
			region->steps_to_scan = region->pinned->step_count;
		needed |= region->steps_to_scan || pinned_map_has_stale(region->pinned) ||
			  (may_pin && pinned_map_has_wanted(region->pinned));
	}
	return needed;
}

void guest_memory_retire_stale(struct guest_memory *memory)
{
	for (unsigned i = 0; i < memory->table.count; i++) {
		struct guest_region *region = memory->regions[i];

		if (region->steps_to_scan) {
			size_t scanned;

			WITHOUT_CONTROL_LOCK(scanned = pinned_map_scan(region->pinned));
			region->steps_to_scan -= MIN(scanned, region->steps_to_scan);
		}
		if (region->pinned && pinned_map_retire_stale(region->pinned))
			memory->has_retired_steps = true;
	}
}

void guest_memory_unpin_retired(struct guest_memory *memory)
{
	for (unsigned i = 0; i < memory->table.count; i++)
		if (memory->regions[i]->pinned)
			WITHOUT_CONTROL_LOCK(pinned_map_unpin_retired(memory->regions[i]->pinned));
	memory->has_retired_steps = false;
}

/* Regions take turns. NULL if none has a step to pin. */
static struct guest_region *next_to_pin(struct guest_memory *memory)
{
	for (unsigned left = memory->table.count; left; left--) {
		struct guest_region *region;

		memory->last_pinned_region = (memory->last_pinned_region + 1) % memory->table.count;
		region = memory->regions[memory->last_pinned_region];
		if (region->pinned && pinned_map_has_wanted(region->pinned))
			return region;
	}
	return NULL;
}

int guest_memory_pin_wanted(struct guest_memory *memory, struct error *error)
{
	uint64_t start_ns = monotonic_ns(), spent_ns = 0;
	struct guest_region *region;
	int rc = 0;

	if (start_ns < memory->next_pin_ns)
		return 0;
	while (rc == 0 && spent_ns < PIN_TURN_NS && (region = next_to_pin(memory))) {
		/* The wait for the lock afterwards is not time spent on pinning. */
		WITHOUT_CONTROL_LOCK(rc = pinned_map_pin_wanted(region->pinned, error);
				     spent_ns = monotonic_ns() - start_ns);
		region->file_blocks = UNKNOWN_BLOCKS;
	}
	memory->next_pin_ns = monotonic_ns() + (rc ? PIN_RETRY_NS : PIN_PAUSE_FACTOR * spent_ns);
	return rc;
}
