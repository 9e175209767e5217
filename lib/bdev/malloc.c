/*
 * A RAM disk. Copies are put off until the end of the pass, when the next ones are known and
 * their memory can be fetched while this one is made: waiting for DRAM is most of a small copy's
 * cost.
 */
#include <immintrin.h>
#include <isa-l/mem_routines.h>
#include <stdlib.h>
#include <string.h>

#include "memory_disk.h"

#define SMALL_BYTES	  (64 * KiB)  /* up to this, a copy is made in one go */
#define SLICE_BYTES	  (128 * KiB) /* of larger copies, each pass makes this much */
#define STEP_BYTES	  256
#define LEAST_LEAD_BYTES  (4 * KiB)
#define MOST_LEAD_BYTES	  (16 * KiB) /* well within the first-level cache */
#define EXTENT_SCAN_BYTES (64 * MiB)

struct ram_disk {
	struct bdev bdev;
	uint8_t *data;
	uint64_t *tuples; /* inverted, so that untouched memory reads as the escape value */
	struct strand slow_work;
};

struct ram_queue {
	struct ram_disk *disk;
	uint8_t *data;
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
struct scout {
	const struct ram_queue *queue;
	const struct bdev_io *next; /* in a list of reads */
	const uint8_t *at, *end;
	size_t lead_bytes;
};

/* False if it stays where it is. */
static inline bool scout_step(struct scout *scout)
{
	if (scout->lead_bytes >= MOST_LEAD_BYTES)
		return false;
	if (scout->at == scout->end) {
		if (!scout->next)
			return false;
		scout->at = address_of(scout->queue, scout->next);
		scout->end = scout->at + scout->next->data.bytes;
		scout->next = STAILQ_NEXT(scout->next, link);
	}
	for (size_t i = 0; i < STEP_BYTES; i += CACHE_LINE)
		prefetch_to_read(scout->at + i);
	scout->at += STEP_BYTES;
	scout->lead_bytes += STEP_BYTES;
	return true;
}

/* In small steps while the scout moves: a burst of prefetches would stall the core. */
static inline void copy(const struct bdev_io *io, struct io_cursor *cursor, uint8_t *disk,
			size_t bytes, struct scout *scout)
{
	if (unlikely(clears(io))) {
		mem_bulk_zero(disk, bytes);
		return;
	}
	while (bytes) {
		struct iovec piece =
			io_cursor_next(cursor, scout_step(scout) ? MIN(bytes, STEP_BYTES) : bytes);

		if (io->op == BDEV_READ) {
			memcpy(piece.iov_base, disk, piece.iov_len);
			scout->lead_bytes -= MIN(scout->lead_bytes, piece.iov_len);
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

static void copy_small(struct ram_queue *queue)
{
	struct bdev_io_queue batch = STAILQ_HEAD_INITIALIZER(batch);
	struct scout scout = { .queue = queue, .next = STAILQ_FIRST(&queue->small_reads) };
	struct bdev_io *io, *next;

	/* Writes first: they need no waiting, and the reads' memory is on its way meanwhile. */
	STAILQ_CONCAT(&batch, &queue->small_changes);
	STAILQ_CONCAT(&batch, &queue->small_reads);
	/* Only this close together do the page walks overlap. */
	STAILQ_FOREACH(io, &batch, link) {
		prefetch_to_read(address_of(queue, io));
		if (queue->disk->tuples)
			prefetch_to_read(queue->disk->tuples + io->device_lba);
	}
	while (scout.lead_bytes < LEAST_LEAD_BYTES && scout_step(&scout))
		;
	STAILQ_FOREACH(io, &batch, link)
		copy(io, &(struct io_cursor){ io->data.iov, 0 }, address_of(queue, io),
		     length_of(queue, io), &scout);
	_mm_sfence();
	for (io = STAILQ_FIRST(&batch); io; io = next) {
		next = STAILQ_NEXT(io, link);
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
	copy(io, &queue->large_cursor, disk, bytes, &(struct scout){ 0 });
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

/* ---- What takes too long for a reactor ---- */

struct errand {
	struct message message;
	struct ram_disk *disk;
	unsigned reactor;
};

static void discard(struct ram_disk *disk, const struct bdev_io *io)
{
	size_t block_size = disk->bdev.block_size;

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
	io->extent.nblocks = nblocks;
	io->extent.allocated = allocated;
}

static void finish_errand(struct message *message)
{
	bdev_complete(bdev_io_of_scratch(message), BDEV_OK);
}

static void run_errand(struct message *message)
{
	struct errand *errand = container_of(message, struct errand, message);
	struct bdev_io *io = bdev_io_of_scratch(errand);

	if (io->op == BDEV_QUERY_EXTENT)
		find_extent(errand->disk, io);
	else
		discard(errand->disk, io);
	reactor_post(errand->reactor, message, finish_errand);
}

static COLD enum bdev_result submit_other(struct ram_disk *disk, struct bdev_io *io)
{
	struct errand *errand = bdev_io_scratch(io, struct errand);

	if (io->op == BDEV_FLUSH || io->op == BDEV_COPY)
		return bdev_done(io, io->op == BDEV_FLUSH ? BDEV_OK : BDEV_UNSUPPORTED);
	errand->disk = disk;
	errand->reactor = reactor_self();
	strand_post(&disk->slow_work, &errand->message, run_errand);
	return BDEV_QUEUED;
}

/* ---- The driver ---- */

static enum bdev_result ram_submit(void *arg, struct bdev_io *io)
{
	struct ram_queue *queue = arg;
	size_t bytes = length_of(queue, io);
	struct bdev_io_queue *list = bytes > SMALL_BYTES   ? &queue->large
				     : io->op == BDEV_READ ? &queue->small_reads
							   : &queue->small_changes;

	if (unlikely(io->op > BDEV_WRITE) && (!clears(io) || bytes >= MEM_HUGEPAGE_BYTES))
		return submit_other(queue->disk, io);
	STAILQ_INSERT_TAIL(list, io, link);
	poller_wake(&queue->poller);
	return BDEV_QUEUED;
}

static void *ram_open_queue(struct bdev *bdev, unsigned reactor, struct error *error)
{
	struct ram_queue *queue = xalloc(sizeof(*queue));

	queue->disk = container_of(bdev, struct ram_disk, bdev);
	queue->data = queue->disk->data;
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

static void ram_destroy(struct bdev *bdev)
{
	struct ram_disk *disk = container_of(bdev, struct ram_disk, bdev);

	control_wait_until(strand_is_idle(&disk->slow_work));
	if (disk->data)
		mem_bulk_free(disk->data, bdev->nblocks * bdev->block_size);
	if (disk->tuples)
		mem_bulk_free(disk->tuples, bdev->nblocks * BDEV_PI_BYTES);
	free(disk);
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

static bool allocate(struct ram_disk *disk, struct error *error)
{
	const struct bdev *bdev = &disk->bdev;

	disk->data = mem_bulk_alloc(bdev->nblocks * bdev->block_size, error);
	if (!disk->data || !bdev->pi_type)
		return disk->data;
	disk->tuples = mem_bulk_alloc(bdev->nblocks * BDEV_PI_BYTES, error);
	return disk->tuples;
}

struct bdev *bdev_malloc_create(const struct bdev_memory_config *config, struct error *error)
{
	struct ram_disk *disk = xalloc(sizeof(*disk));
	struct bdev *bdev = &disk->bdev;

	if (memory_disk_describe(bdev, &ram_driver, config, error) == 0 && allocate(disk, error)) {
		bdev->unmap_granularity = MEM_HUGEPAGE_BYTES / bdev->block_size;
		/* Nothing outlives a crash, so no write is ever found half done after one. */
		bdev->atomic_blocks = SLICE_BYTES / bdev->block_size;
		if (bdev_register(bdev, config->name, error) == 0)
			return bdev;
	}
	ram_destroy(bdev);
	return NULL;
}
