/* Memory: the guest's, our own, vectors over either, and what a drive may reach by DMA. */
#pragma once

#include <sys/uio.h>

#include "vscsi/util.h"

/* ---- Our own memory ---- */

/* The host's memory in bytes, or the limit of our control group if that is less. */
uint64_t mem_limit(void);

/* Bulk memory comes from this hugetlbfs mount from now on, not from transparent hugepages. */
int mem_use_huge_dir(const char *path, struct error *error);

/* Zeroed address space that costs memory only where it is touched. For pools. */
void *mem_reserve(size_t bytes, struct error *error);
/* The same, on transparent hugepages where the host has them. For memory that will all be used. */
void *mem_reserve_huge(size_t bytes, struct error *error);
void mem_unreserve(void *memory, size_t bytes);

/* Zeroed memory on hugepages where possible, committed as it is touched. For RAM disks. */
void *mem_bulk_alloc(size_t bytes, struct error *error);
void mem_bulk_free(void *memory, size_t bytes);

/*
 * Whether bulk memory comes from hugetlbfs, which reserves it at once and commits even on a read.
 */
bool mem_bulk_is_reserved(void);

/* Keeps its committed pages out of swap. False if the host has swap and does not allow that. */
bool mem_bulk_lock(void *memory, size_t bytes);

/* Commits any range of it ahead of its use. It blocks. */
void mem_bulk_commit(void *memory, size_t bytes);

/* Zeroes any range of it, and commits no memory to do so. */
void mem_bulk_zero(void *memory, size_t bytes);

/* The same, and frees the whole hugepages within. It blocks. */
#define MEM_HUGEPAGE_BYTES (2 * MiB)
void mem_bulk_discard(void *memory, size_t bytes);

/* ---- DMA ---- */

/* Memory is pinned in steps of this size, so that other callers can run in between. */
#define DMA_STEP_BYTES (64 * MiB)

/*
 * Pins whole pages and gives every drive, present or future, access to them at `*iova`. Blocks,
 * for seconds if the range is huge, so do not hold the control lock over a guest's memory.
 */
int dma_map(void *address, size_t bytes, uint64_t *iova, struct error *error);
void dma_unmap(uint64_t iova, size_t bytes);

/* The one address space that all drives share: a VFIO container, or a test's model of one. */
struct iommu {
	int (*map)(void *address, uint64_t iova, size_t bytes); /* 0 or -errno */
	void (*unmap)(uint64_t iova, size_t bytes);		/* as it was mapped */
	unsigned range_count;
	struct iova_range {
		uint64_t first, last;
	} ranges[32]; /* the usable addresses, ascending */
};

/*
 * For the NVMe driver, which makes one of these calls at a time. It calls dma_use_iommu() again
 * whenever the ranges change. It gives a new IOMMU every mapping so far, and blocks meanwhile.
 */
int dma_use_iommu(const struct iommu *iommu, struct error *error);
void dma_forget_iommu(void); /* it is about to go, and will drop its mappings itself */

/* ---- Memory that another process shares with us ---- */

/*
 * A mapping of another process's file. If the owner truncates it, an access does not kill the
 * daemon: the missing pages become private zeroes, and `lost` is set.
 */
struct shared_map {
	uint8_t *start;
	size_t bytes;
	_Atomic bool lost;
	_Atomic bool *also_set; /* optional: one flag for several mappings */
	/* private */
	uint8_t *base;
	size_t mapped_bytes;
	size_t page_bytes;
	unsigned slot;
	_Atomic unsigned patches;
};

/* Whether a file is on tmpfs or hugetlbfs, which never make a reactor wait. */
bool shared_map_accepts(int fd);

/* Fails unless shared_map_accepts(fd). Leaves `fd` open. */
struct shared_map *shared_map_open(int fd, uint64_t offset, uint64_t bytes, struct error *error);
struct shared_map *shared_map_open_device(int fd, uint64_t offset, uint64_t bytes,
					  struct error *error); /* a device's registers */

/* For guest memory. It starts at a multiple of DMA_STEP_BYTES, so that no two share a step. */
struct shared_map *shared_map_open_guest(int fd, uint64_t offset, uint64_t bytes,
					 struct error *error);
struct shared_map *shared_map_open_empty(uint64_t bytes, struct error *error); /* all is missing */

void shared_map_close(struct shared_map *map);

/*
 * Where the SIGBUS handler resumes after a probe. Each is relative to its own address. Probes are
 * in assembly because neither C nor EAL can survive a fault without a sigsetjmp() for each access.
 */
struct probe_fixup {
	int32_t probe, failure;
};

#define PROBE_FIXUP                                                                                \
	".pushsection probe_fixups, \"aR\"\n"                                                      \
	".balign 4\n"                                                                              \
	".long 1b - ., %l[failure] - .\n"                                                          \
	".popsection"

/*
 * Installs the handler that mem_probe() and mem_try_copy() need. Opening a shared map does it too.
 */
void mem_catch_sigbus(void);

/* Reads a byte. False if that raises SIGBUS. */
static inline bool mem_probe(const void *address)
{
	__asm__ goto("1: cmpb $0, %0\n" PROBE_FIXUP
		     :
		     : "m"(*(const char *)address)
		     : "cc"
		     : failure);
	return true;
failure:
	return false;
}

/* False if either side raises SIGBUS. */
static inline bool mem_try_copy(void *to, const void *from, size_t bytes)
{
	__asm__ volatile goto("1: rep movsb\n" PROBE_FIXUP
			      : "+D"(to), "+S"(from), "+c"(bytes)
			      :
			      : "memory"
			      : failure);
	return true;
failure:
	return false;
}

/* ---- Address translation ---- */

struct mem_region {
	uint64_t guest_address;
	uint64_t bytes;
	uint8_t *host;
	uint64_t iova;		   /* valid once the table is `dma_ready` */
	struct pinned_map *pinned; /* the same, for guest memory */
	bool unmapped; /* `host` is only addresses: touching them makes the table `lost` */
};

/* Constant while any request refers to it, except that it may become ready for DMA. */
struct mem_table {
	_Atomic bool dma_ready;
	_Atomic bool lost; /* its owner took some of it away, and that now reads as zeroes */
	bool has_unmapped;
	/* Valid with `dma_ready`. The smallest page's size less 1; 0 if nobody discards this
	 * memory. */
	uintptr_t discard_mask;
	unsigned count;
	struct mem_region *regions;
};

static inline const struct mem_region *mem_find_guest(const struct mem_table *table,
						      uint64_t guest_address)
{
	for (unsigned i = 0; i < table->count; i++)
		if (guest_address - table->regions[i].guest_address < table->regions[i].bytes)
			return &table->regions[i];
	return NULL;
}

/* `host` must lie in the table. */
static inline const struct mem_region *mem_find_host(const struct mem_table *table,
						     const void *host)
{
	const struct mem_region *region = table->regions;

	while ((uintptr_t)host - (uintptr_t)region->host >= region->bytes)
		region++;
	return region;
}

static inline uint64_t mem_iova(const struct mem_table *table, const void *host)
{
	const struct mem_region *region = mem_find_host(table, host);

	return region->iova + ((const uint8_t *)host - region->host);
}

/* ---- Vectors ---- */

/* No segment is empty, and none crosses from one region into another. */
struct io_vec {
	struct iovec *iov;
	uint32_t count;
	uint32_t bytes;		     /* in all segments */
	const struct mem_table *mem; /* NULL for memory that no drive can reach */
};

static inline struct io_vec io_vec_over(struct iovec *segment, void *buffer, uint32_t bytes)
{
	*segment = (struct iovec){ buffer, bytes };
	return (struct io_vec){ .iov = segment, .count = 1, .bytes = bytes };
}

/* Both stop at the vector's end, and return the bytes copied. */
size_t io_vec_read(const struct io_vec *vec, size_t offset, void *to, size_t bytes);
size_t io_vec_write(const struct io_vec *vec, size_t offset, const void *from, size_t bytes);

/* Keeps the first `bytes`, shortening the last remaining segment in place. */
void io_vec_truncate(struct io_vec *vec, uint32_t bytes);

/* Walks a vector once, front to back. The caller keeps within the vector's length. */
struct io_cursor {
	const struct iovec *segment;
	size_t offset;
};

/* The next contiguous piece, of 1 to `most` bytes. */
static inline struct iovec io_cursor_next(struct io_cursor *cursor, size_t most)
{
	struct iovec piece = { (uint8_t *)cursor->segment->iov_base + cursor->offset,
			       MIN(most, cursor->segment->iov_len - cursor->offset) };

	cursor->offset += piece.iov_len;
	if (cursor->offset == cursor->segment->iov_len)
		*cursor = (struct io_cursor){ cursor->segment + 1, 0 };
	return piece;
}

void io_cursor_skip(struct io_cursor *cursor, size_t bytes);
void io_cursor_read(struct io_cursor *cursor, void *to, size_t bytes);
void io_cursor_write(struct io_cursor *cursor, const void *from, size_t bytes);
