#include "power_cut_disk.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NO_BLOCK     UINT64_MAX
#define HANG_POLL_NS 200000

struct queue {
	struct disk *disk;
	struct bdev_io_queue pending;
	struct poller poller;
	struct timer timer; /* polls while every request hangs, so that the reactor can sleep */
};

struct disk {
	struct cut_disk public;
	struct cut_disk_options options;
	struct cut_image *image;
	uint64_t random, spoiled_lba;
	struct queue queues[];
};

/* In a request's scratch space. */
struct request {
	unsigned passes_left;
	bool took_effect;
	uint64_t write;	      /* its number in the image, or 0 */
	uint64_t flush_began; /* by the image's clock */
};

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

void cut_disks_lock(void)
{
	pthread_mutex_lock(&lock);
}

void cut_disks_unlock(void)
{
	pthread_mutex_unlock(&lock);
}

static struct disk *disk_of(struct cut_disk *public)
{
	return container_of(public, struct disk, public);
}

static uint64_t bytes_of(const struct disk *disk, uint64_t blocks)
{
	return blocks * disk->public.bdev.block_size;
}

/* ---- What each op does ---- */

static bool covers_spoiled_block(const struct disk *disk, const struct bdev_io *io)
{
	return disk->spoiled_lba - io->device_lba < io->nblocks;
}

static void read_blocks(struct disk *disk, struct bdev_io *io)
{
	uint8_t *data = xalloc(io->data.bytes);

	if (covers_spoiled_block(disk, io))
		io->status = BDEV_IO_ERROR;
	if (io->status == BDEV_OK)
		cut_image_read(disk->image, bytes_of(disk, io->device_lba), data, io->data.bytes);
	else
		cut_fill_stale(data, 0, io->data.bytes);
	io_vec_write(&io->data, 0, data, io->data.bytes);
	free(data);
}

static void query_extent(struct disk *disk, struct bdev_io *io)
{
	bool hole = cut_image_is_hole(disk->image, bytes_of(disk, io->device_lba));
	uint32_t count = 1;

	while (count < io->nblocks &&
	       cut_image_is_hole(disk->image, bytes_of(disk, io->device_lba + count)) == hole)
		count++;
	io->extent.nblocks = count;
	io->extent.allocated = !hole;
}

static void fill_unmapped(struct disk *disk, uint8_t *data, uint64_t offset, size_t bytes)
{
	size_t block_size = bytes_of(disk, 1);

	cut_image_read(disk->image, offset, data, bytes);
	for (size_t at = 0; at < bytes; at += block_size) {
		uint64_t choice = cut_random(&disk->random, 4);

		if (choice < 2)
			memset(data + at, choice ? 0xff : 0, block_size);
		else if (choice == 2)
			cut_fill_stale(data + at, offset + at, block_size);
	}
}

static void write_blocks(struct disk *disk, struct bdev_io *io)
{
	bool zeroes = disk->options.unmap == CUT_UNMAP_ZEROES, failed = io->status != BDEV_OK;
	bool hole = io->op == BDEV_UNMAP ||
		    (io->op == BDEV_WRITE_ZEROES && io->flags & BDEV_MAY_UNMAP && zeroes);
	uint64_t offset = bytes_of(disk, io->device_lba);
	size_t bytes = bytes_of(disk, failed ? cut_random(&disk->random, io->nblocks + 1ULL)
					     : io->nblocks);
	uint8_t *data = NULL;

	if (bytes == 0)
		return;
	if (io->op == BDEV_WRITE)
		io_vec_read(&io->data, 0, data = xalloc(bytes), bytes);
	else if (io->op == BDEV_UNMAP && !zeroes)
		fill_unmapped(disk, data = xalloc(bytes), offset, bytes);
	bdev_io_scratch(io, struct request)->write =
		cut_image_write(disk->image, offset, data, bytes, hole);
	if (!failed && covers_spoiled_block(disk, io))
		disk->spoiled_lba = NO_BLOCK;
	free(data);
}

/* ---- The two steps of a request ---- */

static void take_effect(struct disk *disk, struct bdev_io *io)
{
	struct cut_disk *public = &disk->public;

	bdev_io_scratch(io, struct request)->took_effect = true;
	io->status = public->fault ? public->fault(public, io) : BDEV_OK;
	if (public->failing_ops & BIT(io->op))
		io->status = BDEV_IO_ERROR;
	if (io->op == BDEV_READ) {
		read_blocks(disk, io);
	} else if (io->op == BDEV_QUERY_EXTENT) {
		query_extent(disk, io);
	} else {
		if (io->op != BDEV_FLUSH)
			write_blocks(disk, io);
		if (public->on_write)
		public->on_write(public, io);
	}
}

static void finish(struct disk *disk, struct bdev_io *io)
{
	const struct request *request = bdev_io_scratch(io, struct request);
	bool fua = io->op == BDEV_WRITE && io->flags & BDEV_FUA && io->status == BDEV_OK;

	if (request->write)
		cut_image_complete(disk->image, request->write,
				   fua || disk->options.no_write_cache);
	if (io->op == BDEV_FLUSH && io->status == BDEV_OK)
		cut_image_end_flush(disk->image, request->flush_began);
	disk->public.in_flight--;
}

static bool hangs(const struct disk *disk, const struct bdev_io *io)
{
	return disk->public.hanging_ops & BIT(io->op);
}

static unsigned choose_delay(struct disk *disk)
{
	return cut_random(&disk->random, disk->options.max_delay_passes + 1ULL);
}

/* One pass. Returns whether the request has finished. */
static bool advance(struct disk *disk, struct bdev_io *io)
{
	struct request *request = bdev_io_scratch(io, struct request);

	if (request->passes_left == 0 && !request->took_effect) {
		take_effect(disk, io);
		request->passes_left = choose_delay(disk);
	}
	if (request->passes_left > 0) {
		request->passes_left--;
		return false;
	}
	finish(disk, io);
	return true;
}

/* ---- Queues ---- */

/* Completes each request as it finishes, so that hooks see the effects of all earlier ones. */
static enum poll_result serve(struct poller *poller)
{
	struct queue *queue = container_of(poller, struct queue, poller);
	struct bdev_io_queue due = STAILQ_HEAD_INITIALIZER(due);
	bool moving = false;
	struct bdev_io *io;

	STAILQ_CONCAT(&due, &queue->pending);
	while ((io = bdev_io_dequeue(&due))) {
		bool finished = false;

		if (!hangs(queue->disk, io)) {
			cut_disks_lock();
			finished = advance(queue->disk, io);
			cut_disks_unlock();
			moving |= !finished;
		}
		if (finished)
			bdev_complete(io, io->status);
		else
			STAILQ_INSERT_TAIL(&queue->pending, io, link);
	}
	if (!moving && !STAILQ_EMPTY(&queue->pending))
		timer_start(&queue->timer, reactor_now_ns() + HANG_POLL_NS);
	return moving ? POLL_PROGRESS : POLL_DONE;
}

static void look_again(struct timer *timer)
{
	poller_wake(&container_of(timer, struct queue, timer)->poller);
}

static bool supports(const struct disk *disk, enum bdev_op op)
{
	if (op == BDEV_UNMAP)
		return disk->public.bdev.can_unmap;
	if (op == BDEV_WRITE_ZEROES)
		return !disk->options.no_write_zeroes;
	return op <= BDEV_FLUSH || op == BDEV_QUERY_EXTENT;
}

static enum bdev_result submit(void *opaque, struct bdev_io *io)
{
	struct queue *queue = opaque;
	struct disk *disk = queue->disk;
	bool at_once = disk->options.completes_inline && !hangs(disk, io);

	if (!supports(disk, io->op))
		return bdev_done(io, BDEV_UNSUPPORTED);
	disk->public.requests[io->op]++;
	disk->public.blocks[io->op] += io->nblocks;
	disk->public.in_flight++;
	cut_disks_lock();
	*bdev_io_scratch(io, struct request) =
		(struct request){ .passes_left = choose_delay(disk),
				  .flush_began = cut_image_begin_flush(disk->image) };
	if (at_once) {
		take_effect(disk, io);
		finish(disk, io);
	}
	cut_disks_unlock();
	if (at_once)
		return BDEV_DONE;
	STAILQ_INSERT_TAIL(&queue->pending, io, link);
	poller_wake(&queue->poller);
	return BDEV_QUEUED;
}

static void *open_queue(struct bdev *bdev, unsigned reactor, struct error *error)
{
	struct disk *disk = container_of(bdev, struct disk, public.bdev);
	struct queue *queue = &disk->queues[reactor];

	*queue = (struct queue){ .disk = disk, .poller.poll = serve, .timer.expire = look_again };
	STAILQ_INIT(&queue->pending);
	return queue;
}

static void close_queue(void *opaque)
{
	struct queue *queue = opaque;

	poller_cancel(&queue->poller);
	timer_stop(&queue->timer);
}

static void destroy(struct bdev *bdev)
{
	struct disk *disk = container_of(bdev, struct disk, public.bdev);

	cut_image_free(disk->image);
	free(disk);
}

/* ---- For tests ---- */

struct cut_disk *cut_disk_create(const char *name, const struct cut_disk_options *options)
{
	static const struct bdev_driver driver = { .name = "power_cut",
						   .product = "Power-cut disk",
						   .submit = submit,
						   .open_queue = open_queue,
						   .close_queue = close_queue,
						   .destroy = destroy };
	struct disk *disk = xalloc(sizeof(*disk) + reactor_count() * sizeof(struct queue));
	struct bdev *bdev = &disk->public.bdev;
	struct error error;

	*bdev = (struct bdev){ .driver = &driver,
			       .block_size = options->block_size ?: CUT_SECTOR,
			       .nblocks = options->nblocks,
			       .numa_node = -1,
			       .write_cache = !options->no_write_cache,
			       .can_unmap = options->unmap != CUT_UNMAP_NONE,
			       .unmap_zeroes = options->unmap == CUT_UNMAP_ZEROES,
			       .limits = options->limits };
	bdev_derive_uuid(bdev->uuid, NULL, "power-cut disk %s", name);
	disk->options = *options;
	disk->random = options->seed;
	disk->spoiled_lba = NO_BLOCK;
	disk->image = cut_image_create(bytes_of(disk, options->nblocks), bdev->block_size,
				       options->starts_zeroed);
	if (bdev_register(bdev, name, &error)) {
		fprintf(stderr, "%s\n", error.text);
		abort();
	}
	return &disk->public;
}

struct cut_image *cut_disk_image(struct cut_disk *disk, enum cut_kind kind, uint64_t seed)
{
	struct cut_image *image;

	cut_disks_lock();
	image = cut_image_copy(disk_of(disk)->image, kind, seed);
	cut_disks_unlock();
	return image;
}

void cut_disk_load(struct cut_disk *public, struct cut_image *image)
{
	struct disk *disk = disk_of(public);

	cut_disks_lock();
	assert(public->in_flight == 0);
	cut_image_free(disk->image);
	disk->image = image;
	/* With no cache, the writes that a kill left under way are durable by now. */
	if (disk->options.no_write_cache)
		cut_image_end_flush(image, cut_image_begin_flush(image));
	disk->spoiled_lba = NO_BLOCK;
	cut_disks_unlock();
}

void cut_disk_peek(struct cut_disk *disk, uint64_t offset, void *buffer, size_t bytes)
{
	cut_disks_lock();
	cut_image_read(disk_of(disk)->image, offset, buffer, bytes);
	cut_disks_unlock();
}

void cut_disk_poke(struct cut_disk *disk, uint64_t offset, const void *data, size_t bytes)
{
	uint64_t start = offset - offset % CUT_SECTOR;
	size_t length = roundup(offset + bytes, CUT_SECTOR) - start;
	uint8_t *sectors = xalloc(length);
	struct cut_image *image;

	cut_disks_lock();
	image = disk_of(disk)->image;
	cut_image_read(image, start, sectors, length);
	memcpy(sectors + (offset - start), data, bytes);
	cut_image_complete(image, cut_image_write(image, start, sectors, length, false), true);
	cut_disks_unlock();
	free(sectors);
}

void cut_disk_spoil(struct cut_disk *disk, uint64_t lba)
{
	cut_disks_lock();
	disk_of(disk)->spoiled_lba = lba;
	cut_disks_unlock();
}
