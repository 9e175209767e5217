/* Devices outside the store that volumes are clones of. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "device.h"
#include "update.h"

#define FINGERPRINT_BYTES (64 * KiB) /* at each end */
#define COPY_BUFFERS	  32

struct external *external_get(struct lvol_store *store, const struct external_id *id)
{
	struct external *external;

	LIST_FOREACH(external, &store->externals, link)
		if (memcmp(&external->id, id, sizeof(*id)) == 0)
			return external;
	external = xalloc(sizeof(*external));
	external->id = *id;
	external->store = store;
	LIST_INSERT_HEAD(&store->externals, external, link);
	return external;
}

/* ---- Detaching ---- */

static void release(struct external *external)
{
	if (external->held)
		bdev_release_holder(external->held, &external->holder);
	copy_buffers_free(external->buffers);
	external->buffers = NULL;
	external->bdev = external->held = NULL;
}

void externals_collect(struct lvol_store *store)
{
	struct external *external, *next;
	const struct layer *layer;

	if (LIST_EMPTY(&store->externals))
		return;
	LIST_FOREACH(external, &store->externals, link)
		external->has_clones = false;
	TAILQ_FOREACH(layer, &store->used_layers, link)
		if (layer->external)
			layer->external->has_clones = true;
	for (external = LIST_FIRST(&store->externals); external; external = next) {
		next = LIST_NEXT(external, link);
		if (external->has_clones || external->evicting)
			continue;
		LIST_REMOVE(external, link);
		release(external);
		free(external);
	}
}

static struct lvol *find_published_clone(const struct external *external)
{
	struct lvol *volume;

	TAILQ_FOREACH(volume, &external->store->volumes, link)
		if (volume->device && volume->layer->external == external)
			return volume;
	return NULL;
}

static void evict(struct bdev_holder *holder)
{
	struct external *external = container_of(holder, struct external, holder);
	struct lvol_store *store = external->store;
	struct lvol *volume;

	refcount_get(&store->references);
	external->evicting = true;
	while ((volume = find_published_clone(external)))
		device_unpublish(volume);
	refcount_drain(&external->readers);
	external->evicting = false;
	release(external);
	store_put(store);
}

static void follow_replacement(struct bdev_holder *holder, struct bdev *successor)
{
	struct external *external = container_of(holder, struct external, holder);

	external->bdev = external->held = successor;
	reactors_call(NULL, NULL);
}

/* ---- Attaching ---- */

static bool depends_on(struct bdev *bdev, const struct bdev *lower)
{
	struct bdev *base;

	for (unsigned i = 0; bdev != lower && (base = bdev_base(bdev, i)); i++)
		if (depends_on(base, lower))
			return true;
	return bdev == lower;
}

static int check_suitable(const struct lvol_store *store, struct bdev *bdev, struct error *error)
{
	uint32_t block_size = store->super.block_size;
	const struct lvol *volume = lvol_of_bdev(bdev);

	if (depends_on(bdev, store->base))
		return fail(
			error, EINVAL,
			"'%s' lies in or under the store '%s'. Clone one of its snapshots instead.",
			volume ? volume->layer->entry.name : bdev->name, store->super.name);
	if (bdev->block_size > block_size)
		return fail(error, EINVAL,
			    "'%s' has blocks of %u bytes, larger than the %u of the store '%s'.",
			    bdev->name, bdev->block_size, block_size, store->super.name);
	return 0;
}

static int read_fingerprint(struct bdev *bdev, struct external_id *id, struct error *error)
{
	uint32_t bytes = MIN(id->bytes, FINGERPRINT_BYTES);
	enum bdev_status status = BDEV_OK;
	struct io_buffer buffer;
	int rc = io_buffer_open(&buffer, 2 * FINGERPRINT_BYTES, false, error);

	if (rc)
		return rc;
	for (size_t end = 0; end < 2 && status == BDEV_OK; end++) {
		struct request request = { 0 };

		request_prepare(&request, bdev, BDEV_READ, end * (id->bytes - bytes), bytes);
		request.io.data = io_buffer_vec(&buffer, &request.segment, end * bytes, bytes);
		WITHOUT_CONTROL_LOCK(status = bdev_submit_and_wait(bdev, &request.io));
	}
	id->fingerprint = format_crc(buffer.data, 2 * (size_t)bytes);
	io_buffer_close(&buffer);
	if (status != BDEV_OK)
		return fail(error, EIO, "Cannot read '%s': %s.", bdev->name,
			    bdev_status_text(status));
	return 0;
}

static int attach(struct external *external, struct bdev *bdev, struct error *error)
{
	int rc;

	if (external->held)
		return external->held == bdev && !external->evicting
			       ? 0
			       : fail(error, EBUSY, "An earlier '%s' is still being deleted.",
				      bdev->name);
	external->holder = (struct bdev_holder){ .kind = "clones in the volume store",
						 .name = external->store->super.name,
						 .evict = evict,
						 .replaced = follow_replacement,
						 .access = BDEV_STABLE_READER };
	external->buffers = copy_buffers_create(
		COPY_BUFFERS, bdev->wants_dma || external->store->base->wants_dma, error);
	rc = external->buffers ? bdev_hold(bdev, &external->holder, error) : -ENOMEM;
	if (rc)
		release(external);
	else
		external->bdev = external->held = bdev;
	return rc;
}

/* ---- Offering ---- */

static void wait_for_release(struct bdev_holder *holder)
{
}

int external_offer_begin(struct external_offer *offer, struct lvol_store *store, struct bdev *bdev,
			 struct error *error)
{
	*offer = (struct external_offer){ .bdev = bdev,
					  .holder = { .kind = "clones in the volume store",
						      .name = offer->store_name,
						      .evict = wait_for_release,
						      .access = BDEV_STABLE_READER } };
	memcpy(offer->store_name, store->super.name, LVOL_NAME_BYTES);
	uuid_copy(offer->id.uuid, bdev->uuid);
	offer->id.bytes = bdev->nblocks * bdev->block_size;
	return check_suitable(store, bdev, error) ?: bdev_hold(bdev, &offer->holder, error);
}

void external_offer_end(struct external_offer *offer)
{
	bdev_release_holder(offer->bdev, &offer->holder);
}

int external_offer_identify(struct external_offer *offer, const struct lvol_store *store,
			    struct error *error)
{
	if (offer->id.bytes % store->super.block_size)
		return fail(error, EINVAL,
			    "The size of '%s' is not a multiple of %u, the block size of the store "
			    "'%s'.",
			    offer->bdev->name, store->super.block_size, store->super.name);
	return read_fingerprint(offer->bdev, &offer->id, error);
}

int external_offer_accept(struct external_offer *offer, struct lvol_store *store,
			  struct error *error)
{
	return attach(external_get(store, &offer->id), offer->bdev, error);
}

static struct external *find_waiting(struct lvol_store *store, const struct external_id *id)
{
	struct external *external;

	LIST_FOREACH(external, &store->externals, link)
		if (uuid_compare(external->id.uuid, id->uuid) == 0 && !external->bdev)
			return external;
	return NULL;
}

static int attach_offered(struct lvol_store *store, struct external_offer *offer,
			  struct error *error)
{
	struct external *external;
	int rc = store_enter(store, error);

	if (rc)
		return rc;
	LIST_FOREACH(external, &store->externals, link)
		if (memcmp(&external->id, &offer->id, sizeof(offer->id)) == 0)
			rc = attach(external, offer->bdev, error);
	if (rc == 0 && find_waiting(store, &offer->id))
		rc = fail(error, EINVAL,
			  "'%s' has another size or content than when it was cloned in the store "
			  "'%s'. Restore it, or delete its clones.",
			  offer->bdev->name, store->super.name);
	lvol_store_publish(store);
	store_leave(store);
	return rc;
}

int lvol_store_attach_external(struct lvol_store *store, struct bdev *external, struct error *error)
{
	struct external_offer offer;
	int rc = external_offer_begin(&offer, store, external, error);

	refcount_get(&store->references);
	rc = rc ?: read_fingerprint(external, &offer.id, error) ?: attach_offered(store, &offer, error);
	external_offer_end(&offer);
	store_put(store);
	return rc;
}
