/*
 * A RAM disk. Copies are put off until the end of the pass, when the next ones are known and
 * their memory can be fetched while this one is made: waiting for DRAM is most of a small copy's
 * cost.
 */
#include <immintrin.h>
#include <inttypes.h>
#include <isa-l/mem_routines.h>
#include <stdlib.h>
#include <string.h>

#include "memory_disk.h"
#include "vscsi/bdev/blocking.h"

#define SMALL_BYTES	  (64 * KiB)  /* up to this, a copy is made in one go */
#define SLICE_BYTES	  (128 * KiB) /* of larger copies, each pass makes this much */
#define STEP_BYTES	  256
#define EARLY_BYTES	  512 /* of a read, fetched as it is submitted: the smallest block */
#define LEAST_LEAD_BYTES  (4 * KiB)
#define MOST_LEAD_BYTES	  (16 * KiB) /* well within the first-level cache */
#define EXTENT_SCAN_BYTES (64 * MiB)

struct ram_disk {
	struct bdev bdev;
	uint8_t *data;
	uint64_t *tuples;	 /* inverted, so that untouched memory reads as the escape value */
	_Atomic bool *committed; /* by hugepage; a wrong entry costs only time */
	struct workqueue slow_work;
};

static uint64_t promised_bytes; /* to all RAM disks; Control */

struct ram_queue {
	struct ram_disk *disk;
	uint8_t *data;
	const _Atomic bool *committed;
	bool any_use_commits;
	unsigned block_shift;
	struct bdev_io_queue small_reads, small_changes;
	struct bdev_io_queue large;
	struct poller poller;
	struct io_cursor large_cursor; /* how far the first large copy has come */
	uint32_t large_done_bytes;
};

/* ---- Reads, writes, and clearing less than a hugepage ---- */

static inline size_t length_of(const struct ram_queue *queue, const struct bdev_io *io)
{
	return (size_t)io->nblocks << queue->block_shift;
}

static inline bool clears(const struct bdev_io *io)
{
	return io->op == BDEV_UNMAP || io->op == BDEV_WRITE_ZEROES;
}

static inline uint8_t *address_of(const struct ram_queue *queue, const struct bdev_io *io)
{
	return queue->data + (io->device_lba << queue->block_shift);
}

__attribute__((target("avx512f"))) static void stream_wide(uint8_t *disk, const uint8_t *from,
							   size_t bytes)
{
	for (size_t i = 0; i < bytes; i += sizeof(__m512i))
		_mm512_stream_si512((void *)(disk + i), _mm512_loadu_si512(from + i));
}

/* Around the cache, which saves reading the lines that it replaces. Needs a fence afterwards. */
static void stream_lines(uint8_t *disk, const uint8_t *from, size_t bytes)
{
	if (__builtin_cpu_supports("avx512f")) {
		stream_wide(disk, from, bytes);
		return;
	}
	for (size_t i = 0; i < bytes; i += sizeof(__m128i))
		_mm_stream_si128((void *)(disk + i), _mm_loadu_si128((const void *)(from + i)));
}

/* Runs ahead of the copies, and asks for the memory that reads will need. */
struct prefetcher {
	const struct ram_queue *queue;
	const struct bdev_io *next; /* in a list of reads */
	const uint8_t *at, *end;
	size_t lead_bytes;
};

static inline void prefetcher_enter_next(struct prefetcher *prefetcher)
{
	prefetcher->at = address_of(prefetcher->queue, prefetcher->next);
	prefetcher->end = prefetcher->at + prefetcher->next->data.bytes;
	prefetcher->next = STAILQ_NEXT(prefetcher->next, link);
}

/* False if it stays where it is. */
static inline bool prefetcher_step(struct prefetcher *prefetcher)
{
	if (prefetcher->lead_bytes >= MOST_LEAD_BYTES)
		return false;
	if (prefetcher->at == prefetcher->end) {
		if (!prefetcher->next)
			return false;
		prefetcher_enter_next(prefetcher);
	}
	for (size_t i = 0; i < STEP_BYTES; i += CACHE_LINE)
		prefetch_to_read_once(prefetcher->at + i);
	prefetcher->at += STEP_BYTES;
	prefetcher->lead_bytes += STEP_BYTES;
	return true;
}

/* In small steps while the prefetcher moves: a burst of prefetches would stall the core. */
static inline void copy(const struct bdev_io *io, struct io_cursor *cursor, uint8_t *disk,
			size_t bytes, struct prefetcher *prefetcher)
{
	if (unlikely(clears(io))) {
		mem_bulk_zero(disk, bytes);
		return;
	}
	while (bytes) {
		struct iovec piece = io_cursor_next(
			cursor, prefetcher_step(prefetcher) ? MIN(bytes, STEP_BYTES) : bytes);

		if (io->op == BDEV_READ) {
			memcpy(piece.iov_base, disk, piece.iov_len);
			prefetcher->lead_bytes -= MIN(prefetcher->lead_bytes, piece.iov_len);
		} else if (likely(((uintptr_t)disk | piece.iov_len) % CACHE_LINE == 0)) {
			stream_lines(disk, piece.iov_base, piece.iov_len);
		} else {
			memcpy(disk, piece.iov_base, piece.iov_len);
		}
		disk += piece.iov_len;
		bytes -= piece.iov_len;
	}
}

static void copy_tuples(const struct ram_disk *disk, const struct bdev_io *io)
{
	uint64_t *stored = disk->tuples + io->device_lba, *given = io->pi.tuples.iov->iov_base;
	uint64_t *to = io->op == BDEV_READ ? given : stored;
	const uint64_t *from = io->op == BDEV_READ ? stored : given;

	for (uint32_t i = 0; i < io->nblocks; i++)
		to[i] = ~from[i];
}

static inline void finish_copy(const struct ram_queue *queue, struct bdev_io *io)
{
	uint64_t *tuples = queue->disk->tuples;

	if (tuples && unlikely(clears(io)))
		mem_bulk_zero(tuples + io->device_lba, (size_t)io->nblocks * BDEV_PI_BYTES);
	else if (tuples)
		copy_tuples(queue->disk, io);
	bdev_complete(io, BDEV_OK);
}

/* Only this close together do the page walks overlap. */
static void prefetch_pages(const struct ram_queue *queue, const struct bdev_io_queue *batch)
{
	const struct bdev_io *io;

	STAILQ_FOREACH(io, batch, link) {
		prefetch_to_read_once(address_of(queue, io));
		if (!clears(io))
			prefetch_to_read(io->data.iov->iov_base);
		if (queue->disk->tuples)
			prefetch_to_read(queue->disk->tuples + io->device_lba);
	}
}

static inline void copy_whole(struct bdev_io *io, struct prefetcher *prefetcher)
{
	copy(io, &(struct io_cursor){ io->data.iov, 0 }, address_of(prefetcher->queue, io),
	     length_of(prefetcher->queue, io), prefetcher);
}

static void copy_small(struct ram_queue *queue)
{
	struct bdev_io_queue changes = STAILQ_HEAD_INITIALIZER(changes);
	struct bdev_io_queue reads = STAILQ_HEAD_INITIALIZER(reads);
	struct prefetcher prefetcher = { .queue = queue,
					 .next = STAILQ_FIRST(&queue->small_reads) };
	struct bdev_io *io, *next;

	STAILQ_CONCAT(&changes, &queue->small_changes);
	STAILQ_CONCAT(&reads, &queue->small_reads);
	prefetch_pages(queue, &changes);
	prefetch_pages(queue, &reads);
	while (prefetcher.lead_bytes < LEAST_LEAD_BYTES && prefetcher_step(&prefetcher))
		;
	/* Writes first: they need no waiting, and the reads' memory is on its way meanwhile. */
	STAILQ_FOREACH(io, &changes, link)
		copy_whole(io, &prefetcher);
	_mm_sfence();
	for (io = STAILQ_FIRST(&changes); io; io = next) {
		next = STAILQ_NEXT(io, link);
		finish_copy(queue, io);
	}
	/* Each read ends while memory for the next is on its way. */
	for (io = STAILQ_FIRST(&reads); io; io = next) {
		next = STAILQ_NEXT(io, link);
		if (prefetcher.next == io) /* it must never be left at one that has ended */
			prefetcher_enter_next(&prefetcher);
		copy_whole(io, &prefetcher);
		finish_copy(queue, io);
	}
}

static void copy_large_slice(struct ram_queue *queue)
{
	struct bdev_io *io = STAILQ_FIRST(&queue->large);
	size_t bytes = MIN(length_of(queue, io) - queue->large_done_bytes, SLICE_BYTES);
	uint8_t *disk = address_of(queue, io) + queue->large_done_bytes;

	if (queue->large_done_bytes == 0)
		queue->large_cursor = (struct io_cursor){ io->data.iov, 0 };
	copy(io, &queue->large_cursor, disk, bytes, &(struct prefetcher){ 0 });
	_mm_sfence();
	queue->large_done_bytes += bytes;
	if (queue->large_done_bytes == length_of(queue, io)) {
		queue->large_done_bytes = 0;
		STAILQ_REMOVE_HEAD(&queue->large, link);
		finish_copy(queue, io);
	}
}

static enum poll_result make_copies(struct poller *poller)
{
	struct ram_queue *queue = container_of(poller, struct ram_queue, poller);

	copy_small(queue);
	if (!STAILQ_EMPTY(&queue->large))
		copy_large_slice(queue);
	return STAILQ_EMPTY(&queue->large) ? POLL_DONE : POLL_PROGRESS;
}

static inline enum bdev_result queue_copy(struct ram_queue *queue, struct bdev_io *io)
{
	struct bdev_io_queue *list = length_of(queue, io) > SMALL_BYTES ? &queue->large
				     : io->op == BDEV_READ		? &queue->small_reads
									: &queue->small_changes;

	/* Memory would be idle while the rest of the batch is parsed. */
	if (io->op == BDEV_READ)
		for (size_t i = 0; i < EARLY_BYTES; i += CACHE_LINE)
			prefetch_to_read_once(address_of(queue, io) + i);
	STAILQ_INSERT_TAIL(list, io, link);
	poller_wake(&queue->poller);
	return BDEV_QUEUED;
}

/* ---- Committing memory: the kernel zeroes a hugepage, and may first have to free one ---- */

static inline size_t first_hugepage(const struct ram_queue *queue, const struct bdev_io *io)
{
	return (io->device_lba << queue->block_shift) / MEM_HUGEPAGE_BYTES;
}

static inline size_t last_hugepage(const struct ram_queue *queue, const struct bdev_io *io)
{
	return ((io->device_lba + io->nblocks - 1) << queue->block_shift) / MEM_HUGEPAGE_BYTES;
}

static inline bool would_commit(const struct ram_queue *queue, const struct bdev_io *io)
{
	if (io->op != BDEV_WRITE && !queue->any_use_commits)
		return false;
	for (size_t i = first_hugepage(queue, io); i <= last_hugepage(queue, io); i++)
		if (unlikely(!atomic_load_explicit(&queue->committed[i], memory_order_relaxed)))
			return true;
	return false;
}

static void commit(const struct ram_queue *queue, const struct bdev_io *io)
{
	size_t blocks_each = MEM_HUGEPAGE_BYTES >> queue->block_shift;
	struct ram_disk *disk = queue->disk;

	for (size_t i = first_hugepage(queue, io); i <= last_hugepage(queue, io); i++) {
		if (disk->committed[i])
			continue;
		mem_bulk_commit(disk->data + i * MEM_HUGEPAGE_BYTES, MEM_HUGEPAGE_BYTES);
		if (disk->tuples)
			mem_bulk_commit(disk->tuples + i * blocks_each,
					blocks_each * BDEV_PI_BYTES);
		disk->committed[i] = true;
	}
}

/* ---- What takes too long for a reactor ---- */

struct slow_request {
	struct blocking_call call;
	struct ram_queue *queue;
};

static void discard(const struct ram_queue *queue, const struct bdev_io *io)
{
	struct ram_disk *disk = queue->disk;
	size_t block_size = disk->bdev.block_size;

	for (size_t i = first_hugepage(queue, io); i <= last_hugepage(queue, io); i++)
		if (disk->committed[i])
			disk->committed[i] = false;
	mem_bulk_discard(disk->data + io->device_lba * block_size, io->nblocks * block_size);
	if (disk->tuples)
		mem_bulk_discard(disk->tuples + io->device_lba,
				 (size_t)io->nblocks * BDEV_PI_BYTES);
}

/* A block that reads as an unmapped one does counts as unmapped, so writes keep no map. */
static bool is_allocated(const struct ram_disk *disk, uint64_t lba)
{
	return (disk->tuples && disk->tuples[lba]) ||
	       isal_zero_detect(disk->data + lba * disk->bdev.block_size, disk->bdev.block_size);
}

static void find_extent(const struct ram_disk *disk, struct bdev_io *io)
{
	uint32_t most = MIN(io->nblocks, EXTENT_SCAN_BYTES / disk->bdev.block_size), nblocks = 1;
	bool allocated = is_allocated(disk, io->device_lba);

	while (nblocks < most && is_allocated(disk, io->device_lba + nblocks) == allocated)
		nblocks++;
	io->extent = (struct bdev_extent){ nblocks, allocated, .zeroes = !allocated };
}

static inline bool is_copy(const struct ram_queue *queue, const struct bdev_io *io)
{
	return likely(io->op <= BDEV_WRITE) ||
	       (clears(io) && length_of(queue, io) < MEM_HUGEPAGE_BYTES);
}

static void return_from_worker(struct blocking_call *call)
{
	struct ram_queue *queue = container_of(call, struct slow_request, call)->queue;
	struct bdev_io *io = bdev_io_of_scratch(call);

	if (is_copy(queue, io))
		queue_copy(queue, io);
	else
		bdev_complete(io, BDEV_OK);
}

static void run_on_worker(struct blocking_call *call)
{
	struct slow_request *request = container_of(call, struct slow_request, call);
	struct bdev_io *io = bdev_io_of_scratch(request);

	if (is_copy(request->queue, io))
		commit(request->queue, io);
	else if (io->op == BDEV_QUERY_EXTENT)
		find_extent(request->queue->disk, io);
	else
		discard(request->queue, io);
}

static COLD enum bdev_result submit_other(struct ram_queue *queue, struct bdev_io *io)
{
	static const struct blocking_ops ops = { .work = run_on_worker,
						 .done = return_from_worker };
	struct slow_request *request = bdev_io_scratch(io, struct slow_request);

	if (io->op == BDEV_FLUSH || io->op == BDEV_COPY)
		return bdev_done(io, io->op == BDEV_FLUSH ? BDEV_OK : BDEV_UNSUPPORTED);
	request->queue = queue;
	blocking_call_start(&request->call, &queue->disk->slow_work, &ops);
	return BDEV_QUEUED;
}

/* ---- The driver ---- */

static enum bdev_result ram_submit(void *queue, struct bdev_io *io)
{
	if (unlikely(!is_copy(queue, io) || would_commit(queue, io)))
		return submit_other(queue, io);
	return queue_copy(queue, io);
}

static void *ram_open_queue(struct bdev *bdev, unsigned reactor, struct error *error)
{
	struct ram_queue *queue = xalloc(sizeof(*queue));

	queue->disk = container_of(bdev, struct ram_disk, bdev);
	queue->data = queue->disk->data;
	queue->committed = queue->disk->committed;
	queue->any_use_commits = mem_bulk_is_reserved();
	queue->block_shift = __builtin_ctz(bdev->block_size);
	queue->poller.poll = make_copies;
	STAILQ_INIT(&queue->small_reads);
	STAILQ_INIT(&queue->small_changes);
	STAILQ_INIT(&queue->large);
	return queue;
}

static void ram_close_queue(void *arg)
{
	struct ram_queue *queue = arg;

	poller_cancel(&queue->poller);
	free(queue);
}

static size_t data_bytes(const struct bdev *bdev)
{
	return bdev->nblocks * bdev->block_size;
}

static size_t tuple_bytes(const struct bdev *bdev)
{
	return bdev->pi_type ? bdev->nblocks * BDEV_PI_BYTES : 0;
}

static size_t hugepage_count(const struct bdev *bdev)
{
	return howmany(data_bytes(bdev), MEM_HUGEPAGE_BYTES);
}

static void free_disk(struct ram_disk *disk)
{
	if (disk->data)
		mem_bulk_free(disk->data, data_bytes(&disk->bdev));
	if (disk->tuples)
		mem_bulk_free(disk->tuples, tuple_bytes(&disk->bdev));
	if (disk->committed)
		mem_unreserve(disk->committed, hugepage_count(&disk->bdev));
	free(disk);
}

static void ram_destroy(struct bdev *bdev)
{
	struct ram_disk *disk = container_of(bdev, struct ram_disk, bdev);
	uint64_t bytes = data_bytes(bdev) + tuple_bytes(bdev);

	workqueue_drain(&disk->slow_work);
	/* Giving back many GiB takes seconds. */
	WITHOUT_CONTROL_LOCK(free_disk(disk));
	promised_bytes -= bytes;
}

static const struct bdev_driver ram_driver = {
	.name = "malloc",
	.product = "Malloc disk",
	.submit = ram_submit,
	.stores_pi = true,
	.open_queue = ram_open_queue,
	.close_queue = ram_close_queue,
	.destroy = ram_destroy,
};

/* Or one guest could fill its disk and have the kernel kill the daemon. */
static bool fits_in_memory(const struct bdev *bdev, struct error *error)
{
	uint64_t bytes = promised_bytes + data_bytes(bdev) + tuple_bytes(bdev), limit = mem_limit();

	if (bytes <= limit || mem_bulk_is_reserved())
		return true;
	fail(error, ENOMEM,
	     "RAM disks would hold %" PRIu64 " MiB together, but the host or the daemon's "
	     "control group has %" PRIu64 " MiB of memory. Ask for less, or pass `overcommit`.",
	     howmany(bytes, MiB), limit / MiB);
	return false;
}

static bool allocate(struct ram_disk *disk, struct error *error)
{
	const struct bdev *bdev = &disk->bdev;

	disk->data = mem_bulk_alloc(data_bytes(bdev), error);
	if (disk->data)
		disk->committed = mem_reserve(hugepage_count(bdev), error);
	if (!disk->committed || !bdev->pi_type)
		return disk->committed;
	disk->tuples = mem_bulk_alloc(tuple_bytes(bdev), error);
	return disk->tuples;
}

static void keep_out_of_swap(struct ram_disk *disk)
{
	const struct bdev *bdev = &disk->bdev;

	if (!mem_bulk_lock(disk->data, data_bytes(bdev)) ||
	    (disk->tuples && !mem_bulk_lock(disk->tuples, tuple_bytes(bdev))))
		log_warning(
			"%s may be swapped out, and other VMs would then wait for it: raise the "
			"daemon's limit on locked memory",
			bdev->name);
}

static int publish(struct ram_disk *disk, const struct bdev_memory_config *config,
		   struct error *error)
{
	struct bdev *bdev = &disk->bdev;
	bool fits = fits_in_memory(bdev, error);
	int rc;

	if ((!fits && !config->overcommit) || !allocate(disk, error))
		return -ENOMEM;
	bdev->unmap_granularity = MEM_HUGEPAGE_BYTES / bdev->block_size;
	/* Nothing outlives a crash, so no write is ever found half done after one. */
	bdev->atomic_blocks = SLICE_BYTES / bdev->block_size;
	bdev->atomic_unaligned = true;
	rc = bdev_register(bdev, config->name, error);
	if (rc)
		return rc;
	promised_bytes += data_bytes(bdev) + tuple_bytes(bdev);
	if (fits)
		keep_out_of_swap(disk);
	else
		log_warning("%s overcommits memory: guests that fill their RAM disks can have the "
			    "daemon swapped out or killed",
			    bdev->name);
	return 0;
}

struct bdev *bdev_malloc_create(const struct bdev_memory_config *config, struct error *error)
{
	struct ram_disk *disk = xalloc(sizeof(*disk));

	if (memory_disk_describe(&disk->bdev, &ram_driver, config, error) == 0 &&
	    publish(disk, config, error) == 0)
		return &disk->bdev;
	free_disk(disk);
	return NULL;
}
