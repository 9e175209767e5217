/* Memory of our own: reserved pools and bulk storage. */
#include <fcntl.h>
#include <inttypes.h>
#include <isa-l/mem_routines.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "sanitizer.h"
#include "vscsi/mem.h"

static int huge_dir = -1;
static size_t hugepage_bytes = MEM_HUGEPAGE_BYTES;

int mem_use_huge_dir(const char *path, struct error *error)
{
	int fd = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
	struct statfs mount;

	if (fd < 0)
		return fail(error, ENOENT, "Cannot open the hugepage folder %s: %m.", path);
	if (fstatfs(fd, &mount) || mount.f_type != HUGETLBFS_MAGIC) {
		close(fd);
		return fail(
			error, EINVAL,
			"%s is not a hugetlbfs mount. Mount one there, or leave out --huge-dir.",
			path);
	}
	huge_dir = fd;
	hugepage_bytes = mount.f_bsize;
	return 0;
}

void *mem_reserve(size_t bytes, struct error *error)
{
	void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
			    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	if (memory == MAP_FAILED) {
		fail(error, errno, "Cannot reserve %zu bytes of address space: %m.", bytes);
		return NULL;
	}
	/* Or one touched byte could cost 2 MiB. */
	madvise(memory, bytes, MADV_NOHUGEPAGE);
	return memory;
}

void mem_unreserve(void *memory, size_t bytes)
{
	munmap(memory, bytes);
}

static void *map_hugetlbfs(size_t bytes, struct error *error)
{
	int fd = openat(huge_dir, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
	void *memory;

	if (fd < 0) {
		fail(error, errno, "Cannot create a file in the hugepage folder: %m.");
		return NULL;
	}
	memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	close(fd);
	if (memory == MAP_FAILED) {
		fail(error, ENOMEM,
		     "There are not %" PRIu64 " MiB of free hugepages. Raise vm.nr_hugepages.",
		     bytes / MiB);
		return NULL;
	}
	return memory;
}

void *mem_reserve_huge(size_t bytes, struct error *error)
{
	uint8_t *padded = mmap(NULL, bytes + hugepage_bytes, PROT_READ | PROT_WRITE,
			       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	size_t lead = -(uintptr_t)padded % hugepage_bytes;

	if (padded == MAP_FAILED) {
		fail(error, ENOMEM,
		     "This host cannot give %" PRIu64 " MiB of memory. Ask for less.", bytes / MiB);
		return NULL;
	}
	if (lead)
		munmap(padded, lead);
	munmap(padded + lead + bytes, hugepage_bytes - lead);
	madvise(padded + lead, bytes, MADV_HUGEPAGE);
	return padded + lead;
}

void *mem_bulk_alloc(size_t bytes, struct error *error)
{
	void *memory;

	bytes = roundup(bytes, hugepage_bytes);
	memory = huge_dir >= 0 ? map_hugetlbfs(bytes, error) : mem_reserve_huge(bytes, error);
	if (memory) {
		madvise(memory, bytes, MADV_DONTDUMP);
		mark_ordered_by_guest(memory, bytes);
	}
	return memory;
}

void mem_bulk_free(void *memory, size_t bytes)
{
	munmap(memory, roundup(bytes, hugepage_bytes));
}

bool mem_bulk_is_reserved(void)
{
	return huge_dir >= 0;
}

bool mem_bulk_lock(void *memory, size_t bytes)
{
	struct sysinfo host;

	return huge_dir >= 0 ||
	       mlock2(memory, roundup(bytes, hugepage_bytes), MLOCK_ONFAULT) == 0 ||
	       (sysinfo(&host) == 0 && host.totalswap == 0);
}

void mem_bulk_commit(void *memory, size_t bytes)
{
	size_t lead = (uintptr_t)memory % PAGE_BYTES;

	madvise((uint8_t *)memory - lead, lead + bytes, MADV_POPULATE_WRITE);
}

void mem_bulk_zero(void *memory, size_t bytes)
{
	for (uint8_t *at = memory, *end = at + bytes; at < end;) {
		size_t piece = MIN((size_t)(end - at), PAGE_BYTES - (uintptr_t)at % PAGE_BYTES);

		if (isal_zero_detect(at, piece))
			memset(at, 0, piece);
		at += piece;
	}
}

/* Freeing part of a hugepage would split it, and slow the rest of it for good. */
void mem_bulk_discard(void *memory, size_t bytes)
{
	size_t lead = MIN(bytes, -(uintptr_t)memory % MEM_HUGEPAGE_BYTES);
	size_t whole = (bytes - lead) / MEM_HUGEPAGE_BYTES * MEM_HUGEPAGE_BYTES;
	uint8_t *start = memory;

	/* hugetlbfs pages are kept: one given back might not be there for the next write. */
	if (huge_dir >= 0 || (madvise(start + lead, whole, MADV_DONTNEED) &&
			      madvise(start + lead, whole, MADV_DONTNEED_LOCKED)))
		whole = 0;
	mem_bulk_zero(start, lead);
	mem_bulk_zero(start + lead + whole, bytes - lead - whole);
}
