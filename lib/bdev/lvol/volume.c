/* What users do with volumes. Each change is one transaction. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "device.h"
#include "vscsi/bdev/identity.h"

struct lvol *volume_alloc(struct lvol_store *store)
{
	struct lvol *volume = xalloc(sizeof(*volume));

	volume->store = store;
	return volume;
}

void volume_free(struct lvol *volume)
{
	free(volume->refusal);
	free(volume);
}

/* ---- Listing ---- */

struct lvol *lvol_next(struct lvol_store *store, struct lvol *previous)
{
	return previous ? TAILQ_NEXT(previous, link) : TAILQ_FIRST(&store->volumes);
}

struct lvol *lvol_find(struct lvol_store *store, const char *name)
{
	struct lvol *volume;

	TAILQ_FOREACH(volume, &store->volumes, link)
		if (strcmp(volume->layer->entry.name, name) == 0)
			return volume;
	return NULL;
}

const char *volume_withholding(const struct lvol *volume)
{
	const struct layer *layer = volume->layer;
	const struct external *external = layer->external;

	if (layer->lost)
		return "Its entry in the store's catalog is lost. Delete it to free its space.";
	if (layer->over_lost && layer->incomplete)
		return "Part of its map is lost. Open the store for salvage to copy the rest out.";
	if (layer->over_lost)
		return "It depends on a snapshot whose metadata is lost, in whole or in part.";
	if (external && (!external->bdev || external->evicting))
		return "The device that it was cloned from is missing, or has changed.";
	return NULL;
}

void lvol_describe(struct lvol *volume, struct lvol_info *info)
{
	const struct layer *layer = volume->layer, *parent = layer_visible_parent(layer);
	const struct external *external = layer->external;
	uint64_t reserved = entry_reserved_clusters(volume->store, &layer->entry);
	bool published = volume->device && !volume->device->leaving;

	*info = (struct lvol_info){
		.uuid = layer->entry.uuid,
		.name = layer->entry.name,
		.store = volume->store,
		.bdev = published ? &volume->device->bdev : NULL,
		.fault = volume_withholding(volume) ?: volume->refusal,
		.bytes = layer->entry.bytes,
		.created = layer->entry.created,
		.thin = reserved == 0,
		.snapshot = !layer->is_volume,
		.read_only = !layer->is_volume || layer->entry.read_only,
		.parent = parent ? parent->volume : NULL,
		.external_uuid = external ? external->id.uuid : NULL,
		.external = external ? external->bdev : NULL,
		.allocated_clusters = MAX(counter_read(&layer->clusters), reserved),
		.written_bytes = counter_read(&layer->subclusters)
				 << volume->store->map.subcluster_shift,
	};
}

/* ---- Checks ---- */

static const char *name_of(const struct lvol *volume)
{
	return volume->layer->entry.name;
}

static int check_exists(const struct lvol *volume, struct error *error)
{
	if (!volume->layer || volume->deleting)
		return fail(error, ENODEV, "The volume has been deleted meanwhile.");
	return 0;
}

int volume_enter(struct lvol *volume, struct error *error)
{
	struct lvol_store *store = volume->store;
	int rc = store_enter_to_change(store, error);

	if (rc == 0 && (rc = check_exists(volume, error)))
		store_leave(store);
	return rc;
}

int volume_check_available(const struct lvol *volume, struct error *error)
{
	int rc = check_exists(volume, error);

	if (rc == 0 && volume_withholding(volume))
		return fail(error, EIO, "'%s' is withheld. %s", name_of(volume),
			    volume_withholding(volume));
	return rc;
}

static int check_same_store(const struct lvol *a, const struct lvol *b, struct error *error)
{
	if (a->store != b->store)
		return fail(error, EINVAL, "'%s' and '%s' are in different stores.", name_of(a),
			    name_of(b));
	return 0;
}

static int check_writable(const struct lvol *volume, struct error *error)
{
	if (!volume->layer->is_volume || volume->layer->entry.read_only)
		return fail(error, EPERM, "'%s' is %s.", name_of(volume),
			    volume->layer->is_volume ? "read-only"
						     : "a snapshot, and so read-only");
	return 0;
}

static int check_snapshot(const struct lvol *volume, struct error *error)
{
	int rc = volume_check_available(volume, error);

	if (rc == 0 && volume->layer->is_volume)
		return fail(error, EINVAL, "'%s' is not a snapshot. Take one of it first.",
			    name_of(volume));
	return rc;
}

static int check_new_name(struct lvol_store *store, const char *name, struct error *error)
{
	int rc = format_check_name("volume", name, error);
	bool taken = rc == 0 && lvol_find(store, name);
	const struct layer *layer;

	STAILQ_FOREACH(layer, &store->staged, staged.link)
		taken |= strcmp(layer->staged.entry.name, name) == 0;
	if (rc == 0 && taken)
		return fail(error, EEXIST,
			    "The store '%s' has a volume named '%s' already. Choose another name.",
			    store->super.name, name);
	return rc;
}

static int check_size(const struct lvol_store *store, uint64_t bytes, struct error *error)
{
	uint64_t most = cluster_offset(store, MAX_CLUSTERS);

	if (bytes == 0 || bytes > most || bytes % store->super.block_size)
		return fail(error, EINVAL,
			    "A volume's size must be a multiple of %u bytes, from that to %" PRIu64
			    " GiB, and not %" PRIu64 " bytes.",
			    store->super.block_size, most / GiB, bytes);
	return 0;
}

/* ---- Staging ---- */

static void set_name(struct catalog_entry *entry, const char *name)
{
	memset(entry->name, 0, sizeof(entry->name));
	memcpy(entry->name, name, strlen(name));
}

static int give_new_identity(struct layer *layer, const char *name, struct error *error)
{
	struct catalog_entry *entry = &layer->staged.entry;
	int rc = check_new_name(layer->store, name, error);

	if (rc)
		return rc;
	set_name(entry, name);
	uuid_generate_random(entry->uuid);
	entry->created = time(NULL);
	entry->birth = entry->transaction;
	layer->staged.volume = volume_alloc(layer->store);
	return 0;
}

static struct staged_layer *stage_new_volume(struct lvol_store *store, const char *name,
					     uint64_t bytes, struct error *error)
{
	struct layer *layer =
		check_size(store, bytes, error) ? NULL : transaction_add(store, error);

	if (!layer || give_new_identity(layer, name, error))
		return NULL;
	layer->staged.entry.state = LAYER_VOLUME;
	layer->staged.entry.bytes = bytes;
	return &layer->staged;
}

/* The volume moves to a new, empty layer. The caller says what becomes of its old one. */
static struct staged_layer *stage_move(struct lvol *volume, const struct layer *parent,
				       struct error *error)
{
	struct layer *layer = transaction_add(volume->store, error);
	struct staged_layer *old = transaction_edit(volume->layer);

	if (!layer)
		return NULL;
	layer->staged.volume = volume;
	layer->staged.entry = old->entry;
	layer->staged.entry.parent = parent->number;
	layer->staged.entry.bytes = MAX(old->entry.bytes, parent->entry.bytes);
	layer->staged.entry.thick = false;
	layer->staged.entry.external = (struct external_id){ 0 };
	old->volume = NULL;
	old->pauses = true;
	return old;
}

/* Commits what is staged, or with an `rc` drops it. */
static int conclude(struct lvol_store *store, int rc, struct error *error)
{
	if (rc == 0)
		return transaction_commit(store, error);
	transaction_abort(store);
	return rc;
}

/* Also leaves the store. `staged` is NULL after a failure. */
static struct lvol *conclude_creation(struct lvol_store *store, struct staged_layer *staged,
				      struct error *error)
{
	struct lvol *volume = staged ? staged->volume : NULL;

	if (conclude(store, staged ? 0 : -EINVAL, error))
		volume = NULL;
	else
		device_publish(volume);
	store_leave(store);
	return volume;
}

static void follow_size(const struct lvol *volume)
{
	struct device *device = volume->device;

	if (device && !device->leaving)
		bdev_resize(&device->bdev, volume->layer->entry.bytes / device->bdev.block_size,
			    NULL);
}

/* ---- Creating ---- */

struct lvol *lvol_create(struct lvol_store *store, const struct lvol_config *config,
			 struct error *error)
{
	struct staged_layer *staged;

	if (store_enter_to_change(store, error))
		return NULL;
	staged = stage_new_volume(store, config->name, config->bytes, error);
	if (staged) {
		staged->entry.thick = !config->thin;
		staged->entry.clear_method = config->clear_method;
	}
	return conclude_creation(store, staged, error);
}

static struct staged_layer *stage_clone(struct lvol *source, const char *name, struct error *error)
{
	struct layer *parent = source->layer;
	struct staged_layer *staged;

	if (parent->entry.read_only ? volume_check_available(source, error)
				    : check_snapshot(source, error))
		return NULL;
	staged = stage_new_volume(source->store, name, parent->entry.bytes, error);
	if (!staged)
		return NULL;
	staged->entry.parent = parent->number;
	staged->entry.clear_method = parent->entry.clear_method;
	if (parent->is_volume)
		transaction_edit(parent)->entry.state = LAYER_SNAPSHOT;
	return staged;
}

struct lvol *lvol_clone(struct lvol *source, const char *name, struct error *error)
{
	if (volume_enter(source, error))
		return NULL;
	return conclude_creation(source->store, stage_clone(source, name, error), error);
}

struct lvol *lvol_clone_external(struct lvol_store *store, struct bdev *external, const char *name,
				 struct error *error)
{
	struct external_offer offer;
	struct staged_layer *staged = NULL;
	int rc = external_offer_begin(&offer, store, external, error);

	refcount_get(&store->references);
	rc = rc ?: external_offer_identify(&offer, store, error);
	rc = rc ?: store_enter_to_change(store, error);
	store_put(store);
	if (rc == 0 && external_offer_accept(&offer, store, error) == 0)
		staged = stage_new_volume(store, name, offer.id.bytes, error);
	external_offer_end(&offer);
	if (staged)
		staged->entry.external = offer.id;
	return rc ? NULL : conclude_creation(store, staged, error);
}

/* ---- Snapshots ---- */

static int stage_snapshot(struct lvol *volume, const char *name, struct lvol **snapshot,
			  struct error *error)
{
	struct layer *layer = volume->layer;
	int rc = volume_check_available(volume, error);

	if (rc)
		return rc;
	if (!layer->is_volume)
		return fail(error, EINVAL, "'%s' is a snapshot already. Clone it instead.",
			    name_of(volume));
	if (layer->staged.listed)
		return fail(error, EINVAL, "'%s' is named twice.", name_of(volume));
	if (!stage_move(volume, layer, error))
		return -ENOSPC;
	layer->staged.entry.state = LAYER_SNAPSHOT;
	rc = give_new_identity(layer, name, error);
	*snapshot = layer->staged.volume;
	return rc;
}

/* Writes that ended just before the pause, so that no power cut changes what is now constant. */
static int flush_frozen_content(struct lvol_store *store, struct error *error)
{
	int rc = store_flush(store, error);

	if (rc && error)
		fail(error, -rc,
		     "%s The change is made, but a power cut could still take recent writes.",
		     error->text);
	return rc;
}

/* Nothing reads through them any more, unless they have clones or users of their own. */
static void shrink_caches(const struct lvol *snapshot)
{
	struct layer *layer = snapshot->layer, *parent = layer->parent;

	cache_empty(&layer->cache, &layer->store->map);
	if (parent && !LIST_NEXT(LIST_FIRST(&parent->children), sibling_link))
		cache_empty(&parent->cache, &layer->store->map);
}

int lvol_snapshot(struct lvol *const *volumes, const char *const *names, unsigned count,
		  struct lvol **snapshots, struct error *error)
{
	struct lvol_store *store;
	int rc = count ? 0 : fail(error, EINVAL, "Name at least one volume.");

	for (unsigned i = 1; i < count && rc == 0; i++)
		rc = check_same_store(volumes[0], volumes[i], error);
	rc = rc ?: volume_enter(volumes[0], error);
	if (rc)
		return rc;
	store = volumes[0]->store;
	for (unsigned i = 0; i < count && rc == 0; i++)
		rc = stage_snapshot(volumes[i], names[i], &snapshots[i], error);
	if ((rc = conclude(store, rc, error)) == 0) {
		rc = flush_frozen_content(store, error);
		for (unsigned i = 0; i < count; i++) {
			shrink_caches(snapshots[i]);
			device_publish(snapshots[i]);
		}
	}
	store_leave(store);
	return rc;
}

static int check_unused(const struct lvol *volume, bool may_have_writer, struct error *error)
{
	const struct bdev_holder *holder = volume->device ? volume->device->bdev.holder : NULL;

	for (; holder; holder = holder->next)
		if (holder->access != BDEV_WRITER || !may_have_writer)
			return fail(error, EBUSY,
				    "'%s' is in use by %s '%s', under which its content would "
				    "change. Remove that one first.",
				    name_of(volume), holder->kind, holder->name);
	return 0;
}

static int stage_revert(struct lvol *volume, const struct lvol *snapshot, struct error *error)
{
	struct staged_layer *old;
	int rc = check_writable(volume, error) ?: check_snapshot(snapshot, error);

	rc = rc ?: check_unused(volume, false, error);
	if (rc)
		return rc;
	old = stage_move(volume, snapshot->layer, error);
	if (!old)
		return -ENOSPC;
	old->entry.state = LAYER_DELETED;
	return 0;
}

int lvol_revert(struct lvol *volume, struct lvol *snapshot, struct error *error)
{
	struct lvol_store *store = volume->store;
	int rc = check_same_store(volume, snapshot, error) ?: volume_enter(volume, error);

	if (rc)
		return rc;
	rc = conclude(store, stage_revert(volume, snapshot, error), error);
	if (rc == 0) {
		follow_size(volume);
		device_publish(volume);
		reclaim_start(store);
	}
	store_leave(store);
	return rc;
}

/* ---- Changing ---- */

int lvol_rename(struct lvol *volume, const char *name, struct error *error)
{
	struct lvol_store *store = volume->store;
	int rc = volume_enter(volume, error);

	if (rc)
		return rc;
	if (volume->layer->lost)
		rc = volume_check_available(volume, error);
	if (rc == 0 && strcmp(name_of(volume), name) != 0 &&
	    (rc = check_new_name(store, name, error)) == 0) {
		set_name(&transaction_edit(volume->layer)->entry, name);
		rc = transaction_commit(store, error);
	}
	store_leave(store);
	return rc;
}

/* Clones in another store would not know their base again, and it could never shrink back. */
static int check_may_grow(const struct lvol *volume, struct error *error)
{
	const struct bdev_holder *holder = volume->device ? volume->device->bdev.holder : NULL;

	for (; holder; holder = holder->next)
		if (holder->access == BDEV_STABLE_READER)
			return fail(error, EBUSY,
				    "'%s' must keep its size for %s '%s'. Remove that one first.",
				    name_of(volume), holder->kind, holder->name);
	return 0;
}

static int resize(struct lvol *volume, uint64_t bytes, struct error *error)
{
	struct layer *layer = volume->layer;
	int rc = check_writable(volume, error) ?: check_size(volume->store, bytes, error);

	if (rc || bytes == layer->entry.bytes)
		return rc;
	if (bytes < layer->entry.bytes)
		return fail(error, EINVAL,
			    "'%s' cannot shrink from %" PRIu64 " to %" PRIu64
			    " bytes, as a guest may have data there.",
			    name_of(volume), layer->entry.bytes, bytes);
	rc = check_may_grow(volume, error);
	if (rc)
		return rc;
	transaction_edit(layer)->entry.bytes = bytes;
	layer->staged.pauses = true;
	rc = transaction_commit(volume->store, error);
	if (rc == 0)
		follow_size(volume);
	return rc;
}

int lvol_resize(struct lvol *volume, uint64_t bytes, struct error *error)
{
	int rc = volume_enter(volume, error);

	if (rc)
		return rc;
	rc = resize(volume, bytes, error);
	store_leave(volume->store);
	return rc;
}

int lvol_set_read_only(struct lvol *volume, struct error *error)
{
	struct lvol_store *store = volume->store;
	int rc = volume_enter(volume, error);

	if (rc)
		return rc;
	if (check_writable(volume, NULL) == 0) {
		transaction_edit(volume->layer)->entry.read_only = true;
		volume->layer->staged.pauses = true;
		rc = transaction_commit(store, error) ?: flush_frozen_content(store, error);
	}
	store_leave(store);
	return rc;
}

/* ---- New parents ---- */

static int check_reparenting(const struct lvol *volume, uint64_t parent_bytes, struct error *error)
{
	struct layer *layer = volume->layer;
	int rc = layer->over_lost ? volume_check_available(volume, error) : 0;

	if (rc)
		return rc;
	if (entry_reserved_clusters(volume->store, &layer->entry))
		return fail(error, EINVAL, "'%s' is thick, so it can have no parent.",
			    name_of(volume));
	if (parent_bytes > layer->entry.bytes)
		return fail(error, EINVAL,
			    "'%s' is smaller than its parent would be. Resize it first.",
			    name_of(volume));
	if (layer->pins)
		return fail(error, EBUSY, "'%s' or a clone of it is being inflated. Wait for that.",
			    name_of(volume));
	/* To its users that data is its own, whether or not it has been merged yet. */
	if (layer->parent != layer_visible_parent(layer))
		return fail(error, EBUSY,
			    "'%s' would lose the data that it has from a deleted snapshot. Wait "
			    "until that has been merged, or decouple it.",
			    name_of(volume));
	LAYER_FOREACH_IN_TREE(each, layer)
		if (rc == 0 && each->volume)
			rc = check_unused(each->volume, true, error);
	return rc;
}

int layer_reparent(struct layer *layer, const struct layer *parent, struct external_id external,
		   struct error *error)
{
	struct staged_layer *staged = transaction_edit(layer);
	int rc;

	staged->entry.parent = parent ? parent->number : 0;
	staged->entry.external = external;
	staged->pauses = staged->has_new_ancestors = true;
	rc = transaction_commit(layer->store, error);
	if (rc)
		return rc;

	reclaim_start(layer->store);
	LAYER_FOREACH_IN_TREE(each, layer)
		if (each->volume)
			device_publish(each->volume);
	return 0;
}

static int set_parent(struct lvol *volume, const struct lvol *snapshot, struct error *error)
{
	int rc = check_snapshot(snapshot, error);

	if (rc || layer_visible_parent(volume->layer) == snapshot->layer)
		return rc;
	if (layer_descends_from(snapshot->layer, volume->layer))
		return fail(error, EINVAL,
			    "'%s' cannot be the parent of '%s', as it comes from it.",
			    name_of(snapshot), name_of(volume));
	return check_reparenting(volume, snapshot->layer->entry.bytes, error)
		       ?: layer_reparent(volume->layer, snapshot->layer, (struct external_id){ 0 },
					 error);
}

int lvol_set_parent(struct lvol *volume, struct lvol *snapshot, struct error *error)
{
	int rc = check_same_store(volume, snapshot, error) ?: volume_enter(volume, error);

	if (rc)
		return rc;
	rc = set_parent(volume, snapshot, error);
	store_leave(volume->store);
	return rc;
}

int lvol_set_external_parent(struct lvol *volume, struct bdev *external, struct error *error)
{
	struct lvol_store *store = volume->store;
	struct external_offer offer;
	int rc = external_offer_begin(&offer, store, external, error);

	refcount_get(&store->references);
	rc = rc ?: external_offer_identify(&offer, store, error) ?: volume_enter(volume, error);
	if (rc == 0) {
		rc = check_reparenting(volume, offer.id.bytes, error);
		rc = rc ?: external_offer_accept(&offer, store, error);
		rc = rc ?: layer_reparent(volume->layer, NULL, offer.id, error);
		store_leave(store);
	}
	external_offer_end(&offer);
	store_put(store);
	return rc;
}

/* ---- Deleting ---- */

static int check_deletable(const struct lvol *volume, struct error *error)
{
	if (volume->layer->lost && !LIST_EMPTY(&volume->layer->children))
		return fail(error, EBUSY, "Delete the volumes that depend on '%s' first.",
			    name_of(volume));
	return 0;
}

static int delete_unpublished(struct lvol *volume, struct error *error)
{
	struct lvol_store *store = volume->store;
	struct staged_layer *staged;
	int rc = store_enter(store, error);
	uuid_t storage;

	if (rc)
		return rc;
	uuid_copy(storage, volume->layer->entry.uuid);
	staged = transaction_edit(volume->layer);
	staged->entry.state = LAYER_DELETED;
	staged->volume = NULL;
	rc = transaction_commit(store, error);
	if (rc) {
		volume->deleting = false;
		device_publish(volume);
	} else {
		reclaim_start(store);
	}
	store_leave(store);
	if (rc == 0)
		bdev_forget_storage(storage);
	return rc;
}

int lvol_delete(struct lvol *volume, struct error *error)
{
	struct lvol_store *store = volume->store;
	int rc = volume_enter(volume, error);

	if (rc)
		return rc;
	rc = check_deletable(volume, error);
	volume->deleting = rc == 0;
	refcount_get(&store->references);
	/* Its users may take long to go, and may need the store meanwhile. */
	store_leave(store);
	if (rc == 0) {
		device_unpublish(volume);
		rc = delete_unpublished(volume, error);
	}
	store_put(store);
	return rc;
}
