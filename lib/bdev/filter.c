#include "filter.h"

#include <stdlib.h>

static uint64_t size_of(struct filter *filter)
{
	return filter->size ? filter->size(filter) : filter->base->nblocks;
}

static void follow_size(struct bdev_holder *holder)
{
	struct filter *filter = container_of(holder, struct filter, holder);

	bdev_resize(&filter->bdev, size_of(filter), NULL);
}

static void evict(struct bdev_holder *holder)
{
	bdev_delete(&container_of(holder, struct filter, holder)->bdev);
}

static void change_channel(void *arg)
{
	struct filter *filter = arg;
	struct filter_queue *queue = filter->queues[reactor_self()];

	queue->base = bdev_channel(filter->base, reactor_self());
}

static void change_base(struct bdev_holder *holder, struct bdev *successor)
{
	struct filter *filter = container_of(holder, struct filter, holder);

	filter->base = successor;
	reactors_call(change_channel, filter);
}

struct bdev *filter_register(struct filter *filter, const char *name, const uuid_t uuid,
			     struct error *error)
{
	struct bdev *bdev = &filter->bdev;

	bdev_inherit(bdev, filter->base);
	if (filter->adjust)
		filter->adjust(filter);
	bdev->nblocks = size_of(filter);
	if (uuid_is_null(uuid))
		bdev_derive_uuid(bdev->uuid, filter->base->uuid, "%s", bdev->driver->name);
	else
		uuid_copy(bdev->uuid, uuid);
	filter->holder.name = bdev->name;
	filter->holder.resized = follow_size;
	filter->holder.evict = evict;
	filter->holder.replaced = change_base;
	if (bdev_hold(filter->base, &filter->holder, error) || bdev_register(bdev, name, error)) {
		bdev->driver->destroy(bdev);
		return NULL;
	}
	return bdev;
}

struct bdev *filter_base(struct bdev *bdev, unsigned index)
{
	return index == 0 ? filter_of(bdev)->base : NULL;
}

int filter_check_comparable(struct bdev *bdev, struct bdev *since, struct error *error)
{
	return bdev_check_comparable(filter_of(bdev)->base, since, error);
}

void filter_destroy(struct bdev *bdev)
{
	bdev_release_holder(filter_of(bdev)->base, &filter_of(bdev)->holder);
	free(filter_of(bdev));
}
