/* Mappings whose owner can take the memory away, and the SIGBUS handler that survives it. */
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "sanitizer.h"
#include "vscsi/mem.h"

#define MAX_MAPS    32768
#define MAX_PATCHES 256 /* each may split the mapping, and a process can have only so many */

/* What the handler reads. `base` is set last and cleared first. */
static struct slot {
	uint8_t *_Atomic base;
	size_t bytes;
	struct shared_map *map;
} slots[MAX_MAPS];
static _Atomic unsigned slots_used;
static pthread_mutex_t slots_lock = PTHREAD_MUTEX_INITIALIZER;
static struct sigaction previous_action;

static bool replace_with_zeroes(uint8_t *start, size_t bytes)
{
	return mmap(start, bytes, PROT_READ | PROT_WRITE,
		    MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) == start;
}

/* Replaces only the missing page, as writes in flight may still need the others. */
static bool patch(struct shared_map *map, size_t offset)
{
	map->lost = true;
	if (map->also_set)
		*map->also_set = true;
	if (++map->patches > MAX_PATCHES)
		return replace_with_zeroes(map->base, map->mapped_bytes);
	return replace_with_zeroes(map->base + offset - offset % map->page_bytes, map->page_bytes);
}

/* The linker marks the ends of the section. A program with no probe has none. */
extern const struct probe_fixup fixups[] __asm__("__start_probe_fixups") __attribute__((weak));
extern const struct probe_fixup fixups_end[] __asm__("__stop_probe_fixups") __attribute__((weak));

static greg_t address_in(const int32_t *field)
{
	return (greg_t)field + *field;
}

static bool fail_probe(ucontext_t *context)
{
	greg_t *next_instruction = &context->uc_mcontext.gregs[REG_RIP];

	for (const struct probe_fixup *fixup = fixups; fixup < fixups_end; fixup++) {
		if (*next_instruction == address_in(&fixup->probe)) {
			*next_instruction = address_in(&fixup->failure);
			return true;
		}
	}
	return false;
}

static void on_sigbus(int signal, siginfo_t *info, void *context)
{
	if (fail_probe(context))
		return;
	for (struct slot *slot = slots; slot < slots + slots_used; slot++) {
		uint8_t *base = slot->base;
		size_t offset = (uintptr_t)info->si_addr - (uintptr_t)base;

		if (base && offset < slot->bytes && patch(slot->map, offset))
			return;
	}
	sigaction(SIGBUS, &previous_action, NULL); /* not ours: fault again, for real */
}

static void install_handler(void)
{
	struct sigaction action = { .sa_sigaction = on_sigbus, .sa_flags = SA_SIGINFO };

	sigaction(SIGBUS, &action, &previous_action);
}

void mem_catch_sigbus(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, install_handler);
}

static bool guard(struct shared_map *map)
{
	unsigned index = 0;

	mem_catch_sigbus();
	pthread_mutex_lock(&slots_lock);
	while (index < MAX_MAPS && slots[index].base)
		index++;
	if (index < MAX_MAPS) {
		map->slot = index;
		slots[index].bytes = map->mapped_bytes;
		slots[index].map = map;
		slots[index].base = map->base;
		slots_used = MAX(slots_used, index + 1);
	}
	pthread_mutex_unlock(&slots_lock);
	return index < MAX_MAPS;
}

/* Reserves more addresses than it needs, and gives back those on both sides. */
static void *map_aligned(int fd, uint64_t offset, size_t bytes, size_t align)
{
	uint8_t *room = mmap(NULL, bytes + align, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	size_t lead = -(uintptr_t)room % align;

	if (room == MAP_FAILED)
		return MAP_FAILED;
	if (mmap(room + lead, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE | MAP_FIXED,
		 fd, (off_t)offset) == MAP_FAILED) {
		munmap(room, bytes + align);
		return MAP_FAILED;
	}
	if (lead)
		munmap(room, lead);
	munmap(room + lead + bytes, align - lead);
	return room + lead;
}

static struct shared_map *map_pages(int fd, uint64_t offset, uint64_t bytes, size_t page_bytes,
				    size_t align, struct error *error)
{
	struct shared_map *map = xalloc(sizeof(*map));
	size_t lead = offset % page_bytes;

	map->bytes = bytes;
	map->page_bytes = page_bytes;
	map->mapped_bytes = roundup(lead + bytes, page_bytes);
	map->base = map_aligned(fd, offset - lead, map->mapped_bytes, MAX(align, page_bytes));
	if (map->base == MAP_FAILED) {
		error_set(error, "Cannot map %" PRIu64 " bytes of shared memory: %m.", bytes);
	} else if (!guard(map)) {
		error_set(error, "There are %d shared mappings already, which is the limit.",
			  MAX_MAPS);
		munmap(map->base, map->mapped_bytes);
	} else {
		map->start = map->base + lead;
		madvise(map->base, map->mapped_bytes, MADV_DONTDUMP);
		mark_ordered_by_guest(map->base, map->mapped_bytes);
		return map;
	}
	free(map);
	return NULL;
}

struct shared_map *shared_map_open_device(int fd, uint64_t offset, uint64_t bytes,
					  struct error *error)
{
	return map_pages(fd, offset, bytes, PAGE_BYTES, PAGE_BYTES, error);
}

struct shared_map *shared_map_open_empty(uint64_t bytes, struct error *error)
{
	int fd = memfd_create("unmapped", MFD_CLOEXEC);
	struct shared_map *map;

	if (fd < 0) {
		error_set(error, "Cannot create a memory file: %m.");
		return NULL;
	}
	map = map_pages(fd, 0, bytes, PAGE_BYTES, DMA_STEP_BYTES, error);
	close(fd);
	return map;
}

/* Only tmpfs and hugetlbfs have seals. fstatfs() could hang on a dead file server. */
bool shared_map_accepts(int fd)
{
	return fcntl(fd, F_GET_SEALS) >= 0;
}

static struct shared_map *map_file(int fd, uint64_t offset, uint64_t bytes, size_t align,
				   struct error *error)
{
	struct statfs mount;
	struct stat file;

	if (!shared_map_accepts(fd) || fstatfs(fd, &mount) || fstat(fd, &file) ||
	    !S_ISREG(file.st_mode)) {
		error_set(error,
			  "Shared memory must be on tmpfs or hugetlbfs. Use memory-backend-memfd, "
			  "or a mem-path under /dev/shm or /dev/hugepages.");
		return NULL;
	}
	if (bytes == 0 || offset > (uint64_t)file.st_size || bytes > file.st_size - offset) {
		error_set(error,
			  "%" PRIu64 " bytes at offset %" PRIu64
			  " do not lie in a memory file of %jd bytes.",
			  bytes, offset, (intmax_t)file.st_size);
		return NULL;
	}
	return map_pages(fd, offset, bytes, mount.f_bsize, align, error);
}

struct shared_map *shared_map_open(int fd, uint64_t offset, uint64_t bytes, struct error *error)
{
	return map_file(fd, offset, bytes, PAGE_BYTES, error);
}

struct shared_map *shared_map_open_guest(int fd, uint64_t offset, uint64_t bytes,
					 struct error *error)
{
	return map_file(fd, offset, bytes, DMA_STEP_BYTES, error);
}

void shared_map_close(struct shared_map *map)
{
	slots[map->slot].base = NULL;
	munmap(map->base, map->mapped_bytes);
	free(map);
}
