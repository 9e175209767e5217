/* Equal parts of one device. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "bdev/driver.h"
#include "vscsi/bdev/split.h"

#define MAX_PARTS 65536

struct split {
	struct bdev_holder holder;
	struct bdev *_Atomic base; /* reactors read it for a COPY */
	uint32_t count;
	unsigned references;  /* a part each, and whoever is walking them */
	struct part *parts[]; /* NULL where gone */
};

struct part {
	struct bdev bdev;
	struct split *split;
	uint32_t index;
	uint64_t offset_blocks;
};

struct part_queue {
	struct bdev_chan *base;
	uint64_t offset_blocks;
};

static struct part *part_of(struct bdev *bdev)
{
	return container_of(bdev, struct part, bdev);
}

static void put_split(struct split *split)
{
	if (--split->references == 0) {
		bdev_release(split->base);
		free(split);
	}
}

static enum bdev_result part_submit(void *arg, struct bdev_io *io)
{
	const struct part_queue *queue = arg;

	return bdev_forward(queue->base, io, io->device_lba + queue->offset_blocks);
}

static void *part_open_queue(struct bdev *bdev, unsigned reactor, struct error *error)
{
	struct part_queue *queue = xalloc(sizeof(*queue));

	queue->base = bdev_channel(part_of(bdev)->split->base, reactor);
	queue->offset_blocks = part_of(bdev)->offset_blocks;
	return queue;
}

static struct bdev *part_base(struct bdev *bdev, unsigned index)
{
	return index == 0 ? part_of(bdev)->split->base : NULL;
}

static uint64_t part_start(struct bdev *bdev)
{
	return part_of(bdev)->offset_blocks;
}

static void part_destroy(struct bdev *bdev)
{
	struct part *part = part_of(bdev);

	part->split->parts[part->index] = NULL;
	put_split(part->split);
	free(part);
}

static const struct bdev_driver part_driver = {
	.name = "split",
	.product = "Split Disk",
	.submit = part_submit,
	.open_queue = part_open_queue,
	.close_queue = free,
	.base = part_base,
	.partition_start = part_start,
	.passes_through = true,
	.destroy = part_destroy,
};

static void delete_parts(struct bdev_holder *holder)
{
	struct split *split = container_of(holder, struct split, holder);

	split->references++;
	for (uint32_t i = split->count; i--;)
		if (split->parts[i])
			bdev_delete(&split->parts[i]->bdev);
	put_split(split);
}

static void change_base(struct bdev_holder *holder, struct bdev *successor)
{
	struct split *split = container_of(holder, struct split, holder);

	split->base = successor;
	holder->name = successor->name;
	for (uint32_t i = 0; i < split->count; i++)
		if (split->parts[i])
			bdev_reopen_queues(&split->parts[i]->bdev);
}

static int add_part(struct split *split, uint32_t index, uint64_t nblocks, struct error *error)
{
	const struct bdev *base = split->base;
	uint32_t physical_blocks = base->physical_block_size / base->block_size;
	struct part *part = xalloc(sizeof(*part));
	struct bdev *bdev = &part->bdev;
	char name[NAME_BYTES + 16];
	int rc;

	part->split = split;
	part->index = index;
	part->offset_blocks = index * nblocks;
	bdev_inherit(bdev, base);
	bdev->driver = &part_driver;
	bdev->nblocks = nblocks;
	bdev->can_write_same = base->can_write_same;
	bdev->aligned_lba = (base->aligned_lba - part->offset_blocks) % physical_blocks;
	if (base->atomic_blocks && part->offset_blocks % base->atomic_blocks)
		bdev->atomic_blocks = 1;
	/* By its place, not its number: another way of splitting gives other disks. */
	bdev_derive_uuid(bdev->uuid, base->uuid, "split %" PRIu64 "+%" PRIu64,
			 part->offset_blocks * base->block_size, nblocks * base->block_size);
	snprintf(name, sizeof(name), "%sp%u", base->name, index);

	rc = bdev_register(bdev, name, error);
	if (rc) {
		free(part);
		return rc;
	}
	split->parts[index] = part;
	split->references++;
	return 0;
}

int bdev_split_create(struct bdev *base, uint32_t count, uint64_t blocks_each, struct error *error)
{
	uint64_t base_blocks = base->nblocks;
	struct split *split;
	int rc;

	if (count == 0 || count > MAX_PARTS)
		return fail(error, EINVAL, "A device splits into 1 to %d parts, not %u.", MAX_PARTS,
			    count);
	blocks_each = blocks_each ?: MAX(base_blocks / count, 1);
	if (blocks_each > base_blocks / count)
		return fail(error, EINVAL,
			    "'%s' has %" PRIu64 " blocks, too few for %u parts of %" PRIu64
			    ". Ask for fewer or smaller parts.",
			    base->name, base_blocks, count, blocks_each);

	split = xalloc(sizeof(*split) + count * sizeof(split->parts[0]));
	split->holder = (struct bdev_holder){ .kind = "the parts of",
					      .name = base->name,
					      .evict = delete_parts,
					      .replaced = change_base };
	split->base = base;
	split->count = count;
	split->references = 1;
	rc = bdev_hold(base, &split->holder, error);
	if (rc) {
		free(split);
		return rc;
	}
	for (uint32_t i = 0; i < count && rc == 0; i++)
		rc = add_part(split, i, blocks_each, error);
	if (rc)
		delete_parts(&split->holder);
	put_split(split);
	return rc;
}

int bdev_split_delete(struct bdev *base, struct error *error)
{
	if (!base->holder || base->holder->evict != delete_parts)
		return fail(error, ENOENT,
			    "'%s' is not split. Name the device that the parts were made from.",
			    base->name);
	delete_parts(base->holder);
	return 0;
}
