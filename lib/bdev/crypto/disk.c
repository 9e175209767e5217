/*
 * Data always goes through a bounce buffer. So the base sees only ciphertext that no guest can
 * change, and a guest sees only plaintext.
 */
#include "disk.h"

#include <stdlib.h>

#include "bdev/child.h"
#include "bdev/filter.h"

#define CHILDREN       128
#define MEDIUM_BUFFERS 32
#define CHECK_FLAGS    (BDEV_CHECK_GUARD | BDEV_CHECK_REF_TAG | BDEV_CHECK_APP_TAG)

struct crypto_disk {
	struct filter filter;
	struct bdev_children *children;
	uint64_t first_base_lba;
	unsigned base_shift; /* from its blocks to the base's */
	uint64_t fixed_blocks;
	bool passes_unmaps;
};

struct crypto_queue {
	struct filter_queue filter;
	struct crypto_disk *disk;
	struct xts xts;
};

struct crypto_child {
	struct bdev_child child;
	struct io_cursor plain;
	uint64_t lba;
};

/* In the parent's scratch space. */
struct crypto_parent {
	struct bdev_parent blocks;
	struct io_cursor plain;
};

static struct crypto_disk *disk_of(struct filter *filter)
{
	return container_of(filter, struct crypto_disk, filter);
}

/* ---- Requests ---- */

/* False if there is no buffer yet. */
static bool attach_ciphertext(struct crypto_queue *queue, struct crypto_child *part)
{
	struct bdev_io *io = &part->child.io;
	struct crypto_parent *parent = bdev_io_scratch(io->parent, struct crypto_parent);
	uint32_t block_size = queue->xts.format.block_size;

	if (unlikely(io->nblocks * (uint64_t)block_size > BDEV_MAX_BOUNCE_BYTES))
		io->nblocks = BDEV_MAX_BOUNCE_BYTES / block_size;
	if (!bdev_child_bounce(&part->child, io->nblocks * block_size))
		return false;
	/* If the base has protection, the core makes it from the ciphertext. */
	io->pi = (typeof(io->pi)){ 0 };
	io->flags &= ~CHECK_FLAGS;
	part->plain = parent->plain;
	if (io->op == BDEV_WRITE)
		xts_encrypt(&queue->xts, part->lba, io->nblocks, &parent->plain,
			    part->child.bounce.iov_base);
	else if (parent->blocks.next + io->nblocks < parent->blocks.end)
		io_cursor_skip(&parent->plain, io->data.bytes);
	return true;
}

static enum bdev_result start_child(void *opaque, struct bdev_child *child)
{
	struct crypto_child *part = container_of(child, struct crypto_child, child);
	struct bdev_parent *blocks = bdev_child_parent(child);
	struct crypto_queue *queue = opaque;
	const struct crypto_disk *disk = queue->disk;
	struct bdev_io *io = &child->io;

	part->lba = io->lba + blocks->next;
	io->nblocks = MIN(blocks->end - blocks->next, UINT32_MAX >> disk->base_shift);
	if (io->op <= BDEV_WRITE && !attach_ciphertext(queue, part))
		return BDEV_BUSY;
	/* The first extent is the whole answer. */
	blocks->next = io->op == BDEV_QUERY_EXTENT ? blocks->end : blocks->next + io->nblocks;
	io->lba = disk->first_base_lba + (part->lba << disk->base_shift);
	io->nblocks <<= disk->base_shift;
	return bdev_submit(queue->filter.base, io);
}

/* Zeroes on the base decrypt to noise. A block whose parts differ may be anything. */
static struct bdev_extent extent_above(struct bdev_extent below, unsigned base_shift)
{
	below.nblocks >>= base_shift;
	below.zeroes = false;
	return below.nblocks ? below : (struct bdev_extent){ .nblocks = 1, .allocated = true };
}

static enum bdev_result end_child(void *opaque, struct bdev_child *child)
{
	struct crypto_child *part = container_of(child, struct crypto_child, child);
	struct crypto_queue *queue = opaque;
	unsigned base_shift = queue->disk->base_shift;
	struct bdev_io *io = &child->io;

	if (unlikely(io->status != BDEV_OK)) {
		bdev_child_parent(child)->next = bdev_child_parent(child)->end;
		/* Its users know of no protection. */
		if (io->status >= BDEV_BAD_GUARD && io->status <= BDEV_BAD_REF_TAG)
			io->status = BDEV_IO_ERROR;
	} else if (io->op == BDEV_READ) {
		xts_decrypt(&queue->xts, part->lba, io->nblocks >> base_shift, &part->plain,
			    child->bounce.iov_base);
	} else if (io->op == BDEV_QUERY_EXTENT) {
		io->extent = extent_above(io->extent, base_shift);
	}
	return BDEV_DONE;
}

static enum bdev_result crypto_submit(void *opaque, struct bdev_io *io)
{
	struct crypto_queue *queue = opaque;

	if (likely(io->op <= BDEV_WRITE))
		bdev_io_scratch(io, struct crypto_parent)->plain =
			(struct io_cursor){ io->data.iov, 0 };
	else if (io->op == BDEV_FLUSH)
		return filter_pass(queue->filter.base, io);
	/* The base would store any other op's data as it is. The core sends zeroes as writes. */
	else if (io->op == BDEV_UNMAP ? !queue->disk->passes_unmaps : io->op != BDEV_QUERY_EXTENT)
		return bdev_done(io, BDEV_UNSUPPORTED);
	return bdev_start_children(queue->disk->children, io, io->nblocks);
}

/* ---- Control ---- */

static uint64_t size_on_base(struct filter *filter)
{
	const struct crypto_disk *disk = disk_of(filter);

	return disk->fixed_blocks
		       ?: (filter->base->nblocks - disk->first_base_lba) >> disk->base_shift;
}

/* Of the base's runs of `base_blocks`, as they fall on this device. 0 if they do not line up. */
static uint32_t aligned_run(const struct crypto_disk *disk, uint32_t base_blocks)
{
	return base_blocks && disk->first_base_lba % base_blocks == 0
		       ? base_blocks >> disk->base_shift
		       : 0;
}

static void adjust_promises(struct filter *filter)
{
	const struct crypto_disk *disk = disk_of(filter);
	const struct bdev *base = filter->base;
	struct bdev *bdev = &filter->bdev;
	uint32_t per_physical = base->physical_block_size / base->block_size;
	uint32_t atomic = base->atomic_unaligned ? base->atomic_blocks >> disk->base_shift
						 : aligned_run(disk, base->atomic_blocks);

	bdev->block_size <<= disk->base_shift;
	bdev->physical_block_size = MAX(base->physical_block_size, bdev->block_size);
	bdev->aligned_lba =
		(base->aligned_lba - disk->first_base_lba) % per_physical >> disk->base_shift;
	bdev->unmap_granularity >>= disk->base_shift;
	/* A longer write is split, at blocks that suit the base only if its runs divide them. */
	bdev->atomic_blocks = bdev->atomic_unaligned || powerof2(atomic)
				      ? MIN(atomic, BDEV_MAX_BOUNCE_BYTES / bdev->block_size)
				      : 0;
	bdev->pi_type = 0;
	bdev->can_unmap = disk->passes_unmaps;
	bdev->unmap_zeroes = false;
	bdev->wants_dma = false; /* only its own buffers reach the base */
	/* Storage that compares ciphertext cannot say which byte of the plaintext differs. */
	if (bdev->compare == BDEV_COMPARE_BY_DEVICE)
		bdev->compare = BDEV_COMPARE_NEVER;
}

static void *crypto_open_queue(struct bdev *bdev, unsigned reactor, struct error *error)
{
	struct crypto_queue *queue = filter_of(bdev)->queues[reactor];

	queue->filter.base = bdev_channel(filter_of(bdev)->base, reactor);
	return queue;
}

static void crypto_destroy(struct bdev *bdev)
{
	struct filter *filter = filter_of(bdev);

	bdev_children_free(disk_of(filter)->children);
	for (unsigned reactor = 0; reactor < reactor_count() && filter->queues[reactor];
	     reactor++) {
		struct crypto_queue *queue = filter->queues[reactor];

		xts_close(&queue->xts);
		free(queue);
	}
	filter_destroy(bdev);
}

#define DRIVER(its_name)                                                                           \
	{                                                                                          \
		.name = (its_name), .product = (its_name), .submit = crypto_submit,                \
		.open_queue = crypto_open_queue, .base = filter_base,                              \
		.check_comparable = filter_check_comparable, .destroy = crypto_destroy,            \
	}

static const struct bdev_driver crypto_driver = DRIVER("crypto"), luks_driver = DRIVER("luks");

bool bdev_is_encrypted(struct bdev *bdev)
{
	unsigned count = 0;
	struct bdev *base;

	if (bdev->driver->submit == crypto_submit)
		return true;
	for (; (base = bdev_base(bdev, count)); count++)
		if (!bdev_is_encrypted(base))
			return false;
	return count > 0;
}

bool bdev_has_encrypted_data(struct bdev *bdev)
{
	bool found = bdev->driver->submit == crypto_submit;
	struct bdev *base;

	for (unsigned i = 0; !found && (base = bdev_base(bdev, i)); i++)
		found = bdev_has_encrypted_data(base);
	return found;
}

static int create_queues(struct crypto_disk *disk, const struct crypto_volume *volume,
			 struct error *error)
{
	static const struct bdev_child_ops ops = {
		.child_bytes = sizeof(struct crypto_child),
		.start = start_child,
		.end = end_child,
		.bounces = true,
		.medium_buffers = MEDIUM_BUFFERS,
		.interleaves = true,
	};
	int rc = 0;

	for (unsigned reactor = 0; reactor < reactor_count() && rc == 0; reactor++) {
		struct crypto_queue *queue = disk->filter.queues[reactor] = xalloc(sizeof(*queue));

		queue->disk = disk;
		rc = xts_open(&queue->xts, &volume->format, volume->key, volume->key_bytes, error);
	}
	if (rc)
		return rc;
	disk->children = bdev_children_create(&ops, CHILDREN, disk->filter.base->wants_dma, error);
	return disk->children ? 0 : -ENOMEM;
}

struct bdev *crypto_disk_create(struct bdev *base, const struct crypto_volume *volume,
				const char *name, const uuid_t uuid, struct error *error)
{
	struct crypto_disk *disk = xalloc(sizeof(*disk));
	struct filter *filter = &disk->filter;

	filter->bdev.driver = volume->is_luks ? &luks_driver : &crypto_driver;
	uuid_copy(filter->bdev.storage, volume->storage);
	filter->base = base;
	filter->holder.kind = "the encrypted device";
	filter->size = size_on_base;
	filter->adjust = adjust_promises;
	disk->first_base_lba = volume->offset_bytes / base->block_size;
	disk->base_shift = __builtin_ctz(volume->format.block_size / base->block_size);
	disk->fixed_blocks = volume->bytes / volume->format.block_size;
	disk->passes_unmaps = volume->passes_unmaps && base->can_unmap;
	if (create_queues(disk, volume, error) == 0)
		return filter_register(filter, name, uuid, error);
	crypto_destroy(&filter->bdev);
	return NULL;
}
