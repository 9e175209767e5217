/* Publishing a volume as a block device. */
#include "device.h"

#include <stdlib.h>
#include <string.h>

static void fill_queue(struct device *device, unsigned reactor)
{
	struct lvol_store *store = device->volume->store;
	struct layer *layer = device->volume->layer;
	unsigned block_shift = __builtin_ctz(store->super.block_size);
	bool writable = store->claimed && !device->bdev.read_only;

	device->queues[reactor] = (struct device_queue){
		.own = layer->is_volume ? layer->cache.own : NULL,
		.below = layer->is_volume ? layer->parent : layer,
		.layer = layer,
		.store = store,
		.shard = &store->shards[reactor],
		.device = device,
		.cluster_mask = (store->super.cluster_bytes >> block_shift) - 1,
		.block_shift = block_shift,
		.cluster_shift = __builtin_ctz(store->super.cluster_bytes) - block_shift,
		.subcluster_shift = store->map.subcluster_shift - block_shift,
		.writable = writable,
	};
	/* A base with protection reads fields that a volume's users do not set. */
	if (!store->base->pi_type)
		device->queues[reactor].forwarded_ops = BIT(BDEV_READ) | writable << BDEV_WRITE;
}

void device_refresh(struct device *device)
{
	fill_queue(device, reactor_self());
}

/* ---- The driver ---- */

static void *open_queue(struct bdev *bdev, unsigned reactor, struct error *error)
{
	fill_queue(device_of(bdev), reactor);
	return &device_of(bdev)->queues[reactor];
}

static struct bdev *base_at(struct bdev *bdev, unsigned index)
{
	const struct lvol *volume = device_of(bdev)->volume;
	const struct external *external = volume->layer->external;

	if (index == 0)
		return volume->store->base;
	return index == 1 && external ? external->held : NULL;
}

static int check_comparable(struct bdev *bdev, struct bdev *since, struct error *error)
{
	const struct layer *layer = device_of(bdev)->volume->layer;
	const struct lvol *earlier = lvol_of_bdev(since);

	if (layer->is_volume)
		return fail(error, EINVAL,
			    "'%s' is not a snapshot, so it may still change. Take one first.",
			    layer->entry.name);
	if (!earlier || !layer_descends_from(layer, earlier->layer))
		return fail(error, EINVAL,
			    "'%s' is not a snapshot that '%s' descends from, so their differences "
			    "are not known.",
			    earlier ? earlier->layer->entry.name : since->name, layer->entry.name);
	return 0;
}

static void note_leaving(struct bdev *bdev)
{
	device_of(bdev)->leaving = true;
}

static void destroy(struct bdev *bdev)
{
	struct device *device = device_of(bdev);

	device->volume->device = NULL;
	control_wake(device->volume);
	bdev_children_free(device->children);
	free(device);
}

static const struct bdev_driver driver = {
	.name = "lvol",
	.product = "Logical Volume",
	.submit = device_submit,
	.open_queue = open_queue,
	.end_cancelled = device_end_cancelled,
	.base = base_at,
	.passes_through = true,
	.guards_bases = true,
	.check_comparable = check_comparable,
	.stop_holding = note_leaving,
	.destroy = destroy,
};

struct lvol *lvol_of_bdev(struct bdev *bdev)
{
	return bdev->driver == &driver ? device_of(bdev)->volume : NULL;
}

/* ---- Publishing ---- */

static void describe(struct bdev *bdev, const struct lvol *volume)
{
	const struct lvol_store *store = volume->store;
	const struct layer *layer = volume->layer;
	uint32_t subcluster_bytes = BIT(store->map.subcluster_shift);

	bdev_inherit(bdev, store->base);
	bdev->driver = &driver;
	memcpy(bdev->uuid, layer->entry.uuid, sizeof(uuid_t));
	bdev->nblocks = layer->entry.bytes / bdev->block_size;
	bdev->read_only = store->read_only || !layer->is_volume || layer->entry.read_only;
	bdev->physical_block_size = MIN(bdev->physical_block_size, subcluster_bytes);
	bdev->aligned_lba %= bdev->physical_block_size / bdev->block_size;
	bdev->unmap_granularity = subcluster_bytes / bdev->block_size;
	bdev->atomic_blocks = powerof2(bdev->atomic_blocks)
				      ? MIN(bdev->atomic_blocks, bdev->unmap_granularity)
				      : 1;
	bdev->atomic_unaligned = false;
	bdev->pi_type = 0;
	bdev->can_unmap = bdev->unmap_zeroes = true;
	bdev->wants_dma |= layer->external && layer->external->held->wants_dma;
	bdev->compare = BDEV_COMPARE_BY_CALLER;
}

void device_publish(struct lvol *volume)
{
	char name[UUID_STR_LEN];
	struct device *device;
	struct error error;

	if (volume->device || volume->deleting || volume->store->closing ||
	    volume_withholding(volume))
		return;
	device = xalloc(sizeof(*device) + reactor_count() * sizeof(struct device_queue));
	device->volume = volume;
	volume->device = device;
	describe(&device->bdev, volume);
	uuid_unparse_lower(device->bdev.uuid, name);
	free(volume->refusal);
	volume->refusal = NULL;
	device->children = device_create_children(&error);
	if (device->children && bdev_register(&device->bdev, name, &error) == 0) {
		store_note_published(volume);
		return;
	}
	volume->refusal = xstrdup(error.text);
	destroy(&device->bdev);
}

void device_unpublish(struct lvol *volume)
{
	if (volume->device)
		bdev_delete(&volume->device->bdev);
	control_wait(volume, !volume->device);
}
