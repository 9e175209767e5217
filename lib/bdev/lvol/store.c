/* A store's life: creating, opening, claiming and closing it. */
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "device.h"
#include "update.h"
#include "vscsi/bdev/identity.h"
#include "vscsi/sharing.h"

#define COPY_BUFFERS 64 /* on each reactor */

static TAILQ_HEAD(, lvol_store) stores = TAILQ_HEAD_INITIALIZER(stores);
static const struct lvol_watcher *watcher;
static unsigned next_home;

void lvol_watch(const struct lvol_watcher *chosen)
{
	watcher = chosen;
}

/* ---- Taking turns ---- */

static void free_volumes(struct lvol_list *list)
{
	for (struct lvol *volume = TAILQ_FIRST(list), *next; volume; volume = next) {
		next = TAILQ_NEXT(volume, link);
		volume_free(volume);
	}
	TAILQ_INIT(list);
}

/* A deleted volume lasts while anybody may still be waiting to use it. */
void store_put(struct lvol_store *store)
{
	if (refcount_put(&store->references))
		free_volumes(&store->deleted_volumes);
}

void store_leave(struct lvol_store *store)
{
	externals_collect(store);
	object_unlock(&store->lock);
	store_put(store);
}

int store_enter(struct lvol_store *store, struct error *error)
{
	refcount_get(&store->references);
	object_lock(&store->lock);
	if (!store->closing)
		return 0;
	fail(error, ENODEV, "The store '%s' has been closed.", store->super.name);
	store_leave(store);
	return -ENODEV;
}

int store_enter_to_change(struct lvol_store *store, struct error *error)
{
	int rc = store_enter(store, error);

	if (rc || (store->claimed && !store->read_only))
		return rc;
	rc = fail(error, EPERM, "The store '%s' is %s.", store->super.name,
		  store->read_only ? "read-only" : "not claimed");
	store_leave(store);
	return rc;
}

/* ---- Following the base ---- */

static void refresh_reactor(void *arg)
{
	struct lvol_store *store = arg;
	struct lvol *volume;

	store_shard(store)->base = bdev_channel(store->base, reactor_self());
	TAILQ_FOREACH(volume, &store->volumes, link)
		if (volume->device)
			device_refresh(volume->device);
}

static void follow_replacement(struct bdev_holder *holder, struct bdev *successor)
{
	struct lvol_store *store = container_of(holder, struct lvol_store, holder);

	store->base = successor;
	if (store->user)
		bdev_user_move(store->user, successor);
	reactors_call(refresh_reactor, store);
}

/* Whoever is still opening the store sees this, and releases the base. */
static void evict(struct bdev_holder *holder)
{
	struct lvol_store *store = container_of(holder, struct lvol_store, holder);

	if (store->listed)
		lvol_store_close(store);
	else
		store->closing = true;
}

/* ---- Beginning and ending ---- */

struct lvol_store *store_begin(struct bdev *base, struct error *error)
{
	struct lvol_store *store = xalloc(sizeof(*store));

	store->holder = (struct bdev_holder){ .kind = "the volume store",
					      .name = store->super.name,
					      .resized = store_follow_size,
					      .evict = evict,
					      .replaced = follow_replacement,
					      .access = BDEV_LIVE_READER };
	if (bdev_hold(base, &store->holder, error)) {
		free(store);
		return NULL;
	}
	store->base = base;
	store->read_only = base->read_only;
	store->shards = xalloc(reactor_count() * sizeof(struct shard));
	for (unsigned i = 0; i < reactor_count(); i++) {
		store->shards[i].base = bdev_channel(base, i);
		store->shards[i].in_flight = store->shards[i].counts;
	}
	store->home.reactor = next_home % reactor_count();
	STAILQ_INIT(&store->home.held);
	commit_init(&store->home.commit);
	TAILQ_INIT(&store->used_layers);
	STAILQ_INIT(&store->staged);
	TAILQ_INIT(&store->volumes);
	TAILQ_INIT(&store->deleted_volumes);
	return store;
}

static void leave_base(struct lvol_store *store)
{
	struct bdev_user *user = store->user;

	if (user)
		bdev_user_end(user);
	store->user = NULL;
}

void store_discard(struct lvol_store *store)
{
	struct layer *layer;

	leave_base(store);
	bdev_release_holder(store->base, &store->holder);
	free_volumes(&store->volumes);
	free_volumes(&store->deleted_volumes);
	TAILQ_FOREACH(layer, &store->used_layers, link)
		layer_close_cache(store, &layer->cache);
	TAILQ_INIT(&store->used_layers);
	externals_collect(store);
	if (store->layers)
		mem_unreserve(store->layers,
			      (1 + format_layers(&store->super)) * sizeof(struct layer));
	io_buffer_close(&store->home.commit.buffer);
	copy_buffers_free(store->buffers);
	pool_close(&store->home.clusters);
	pool_close(&store->home.slots);
	map_close(&store->map);
	free(store->stale);
	free(store->shards);
	free(store);
}

static struct lvol_store *list_or_discard(struct lvol_store *store, int rc, struct error *error)
{
	if (rc == 0 && store->closing)
		rc = fail(error, ENODEV, "'%s' is being deleted.", store->base->name);
	if (rc) {
		store_discard(store);
		error_set_errnum(error, -rc);
		return NULL;
	}
	TAILQ_INSERT_TAIL(&stores, store, link);
	store->listed = true;
	next_home++;
	return store;
}

/* Leaves nothing running that could touch the store. */
static void stop(struct lvol_store *store)
{
	struct lvol *volume;

	store->closing = true;
	TAILQ_REMOVE(&stores, store, link);
	control_wake(&store->reclaiming);
	control_wake(&store->settler);
	object_lock(&store->lock);
	object_unlock(&store->lock);
	refcount_get(&store->references);
	TAILQ_FOREACH(volume, &store->volumes, link)
		device_unpublish(volume);
	store_put(store);
	workqueue_drain(&store->reclaimer);
	workqueue_drain(&store->grower);
	refcount_drain(&store->references);
	inflations_abandon(store);
	workqueue_drain(&store->settler);
	if (store->claimed)
		space_stop(store);
	if (watcher)
		WITHOUT_WAITING(watcher->closed(store));
}

void lvol_store_close(struct lvol_store *store)
{
	if (store->closing)
		return;
	stop(store);
	store_discard(store);
}

int lvol_store_destroy(struct lvol_store *store, struct error *error)
{
	int rc = store_enter_to_change(store, error);
	const struct lvol *volume;

	if (rc)
		return rc;
	store_leave(store);
	stop(store);
	rc = superblocks_erase(store, error);
	TAILQ_FOREACH(volume, &store->volumes, link)
		if (rc == 0)
			bdev_forget_storage(volume->layer->entry.uuid);
	store_discard(store);
	return rc;
}

/* ---- Finding and opening ---- */

void store_describe_label(const struct lvol_store *store, struct lvol_label *label)
{
	uuid_copy(label->uuid, store->super.uuid);
	memcpy(label->name, store->super.name, LVOL_NAME_BYTES);
	label->clusters = store->super.clusters;
	label->first_is_damaged = store->first_superblock_is_damaged;
}

int lvol_probe(struct bdev *base, struct lvol_label *label, struct error *error)
{
	struct lvol_store *store = store_begin(base, error);
	int rc;

	if (!store)
		return -ENODEV;
	rc = superblock_read(store, &store->super, &store->stale_superblocks, error);
	if (rc == 0)
		store_describe_label(store, label);
	store_discard(store);
	return rc;
}

struct lvol_store *lvol_store_open(struct bdev *base, bool salvage, struct error *error)
{
	struct lvol_store *store = store_begin(base, error);
	struct findings findings = { 0 };
	int rc;

	if (!store)
		return NULL;
	store->read_only |= salvage;
	store->salvaging = salvage;
	rc = store_load(store, &findings, error);
	if (rc == 0 && findings.needs_salvage && !salvage)
		rc = fail(
			error, EUCLEAN,
			"Part of the map of the store '%s' on '%s' is lost, so any volume may lack "
			"data. Check the store, and open it for salvage to copy the rest out.",
			store->super.name, store->base->name);
	for (unsigned i = 0; rc == 0 && i < MOST_FINDINGS && findings.list[i].text; i++)
		if (findings.list[i].is_error)
			log_error("%s: %s", store->super.name, findings.list[i].text);
		else
			log_notice("%s: %s", store->super.name, findings.list[i].text);
	findings_free(&findings);
	return list_or_discard(store, rc, error);
}

/* ---- Claiming ---- */

static void find_own_id(uuid_t id)
{
	char host[HOST_NAME_MAX + 1] = "";

	gethostname(host, sizeof(host));
	bdev_derive_uuid(id, NULL, "volume stores of %s on %s", bdev_instance(), host);
}

static int change_access(struct lvol_store *store, enum bdev_access access, struct error *error)
{
	enum bdev_access old = store->holder.access;
	struct bdev *base = store->base;
	int rc;

	/* A base that is being deleted could not be held again. */
	if (bdev_find(base->name, NULL) != base)
		return fail(error, ENODEV, "'%s' is being deleted.", base->name);
	bdev_release_holder(base, &store->holder);
	store->holder.access = access;
	rc = bdev_hold(base, &store->holder, error);
	if (rc) {
		store->holder.access = old;
		bdev_hold(base, &store->holder, NULL);
	}
	return rc;
}

/* Keeps this daemon's other users off the base, and respects other daemons' fences. */
static int take_base(struct lvol_store *store, struct error *error)
{
	int rc = change_access(store, store->read_only ? BDEV_STABLE_READER : BDEV_WRITER, error);

	if (rc || store->read_only)
		return rc;
	store->user = bdev_user_create(store->base);
	if (bdev_user_needs_marks(store->user))
		WITHOUT_CONTROL_LOCK(rc = bdev_join(store->user, NULL, error));
	bdev_user_follow_moves(store->user, &store->holder);
	return rc;
}

/* A reader's map would go stale, and then show other volumes' data. */
static int refuse_foreign(const struct lvol_store *store, struct error *error)
{
	if (store->read_only)
		return fail(
			error, EPERM,
			"The store '%s' belongs to another daemon, which may be changing it. If "
			"nothing writes to '%s', open the store for salvage.",
			store->super.name, store->base->name);
	return fail(error, EACCES,
		    "The store '%s' belongs to another daemon, which may be using it. Once that "
		    "one has let go of '%s', take the store over.",
		    store->super.name, store->base->name);
}

static int check_ownership(struct lvol_store *store, struct error *error)
{
	struct superblock current;
	unsigned stale;
	uuid_t own_id;
	int rc = superblock_read(store, &current, &stale, error);

	if (rc)
		return rc;
	find_own_id(own_id);
	if (uuid_compare(current.owner, own_id) != 0 && bdev_is_shared(store->base))
		return refuse_foreign(store, error);
	if (memcmp(&current, &store->super, sizeof(current)) != 0)
		return fail(error, ESTALE, "The store '%s' has changed since it was opened.",
			    store->super.name);
	return 0;
}

static int prepare_to_write(struct lvol_store *store, struct error *error)
{
	struct io_buffer *buffer = &store->home.commit.buffer;
	bool dma = store->base->wants_dma;

	store->buffers = store->buffers ?: copy_buffers_create(COPY_BUFFERS, dma, error);
	if (!store->buffers ||
	    (!buffer->data && io_buffer_open(buffer, COMMIT_BLOCKS * BLOCK_BYTES, dma, error)))
		return -ENOMEM;
	find_own_id(store->super.owner);
	return 0;
}

/* If the base takes no writes just now, the volumes can still be read. */
static void start_writing(struct lvol_store *store)
{
	struct error error;

	store->unsettled = store->writes_stopped = true;
	object_lock(&store->tables_lock);
	if (store_settle(store, &error))
		log_error("%s: %s", store->super.name, error.text);
	object_unlock(&store->tables_lock);
	store_repair_soon(store);
}

static int claim(struct lvol_store *store, struct error *error)
{
	int rc = take_base(store, error);

	if (rc == 0 && !store->salvaging)
		rc = check_ownership(store, error);
	if (rc == 0 && !store->read_only)
		rc = prepare_to_write(store, error);
	if (rc) {
		leave_base(store);
		change_access(store, BDEV_LIVE_READER, NULL);
		return rc;
	}
	if (!store->read_only)
		start_writing(store);
	store->claimed = true;
	reactors_call(refresh_reactor, store);
	reclaim_start(store);
	store_follow_size(&store->holder);
	return 0;
}

int lvol_store_claim(struct lvol_store *store, struct error *error)
{
	int rc = store_enter(store, error);

	if (rc)
		return rc;
	rc = store->claimed ? 0 : claim(store, error);
	store_leave(store);
	return rc;
}

static int check_writable(const struct bdev *base, struct error *error)
{
	return base->read_only ? fail(error, EPERM, "'%s' is read-only.", base->name) : 0;
}

int lvol_store_take_over(struct bdev *base, struct error *error)
{
	struct lvol_store *store = store_begin(base, error);
	int rc;

	if (!store)
		return -ENODEV;
	rc = check_writable(base, error) ?: take_base(store, error);
	rc = rc ?: superblock_read(store, &store->super, &store->stale_superblocks, error);
	if (rc == 0) {
		store->sequence = store->super.sequence + 1;
		find_own_id(store->super.owner);
		rc = store_flush(store, error) ?: superblock_write(store, store->super, error);
	}
	store_discard(store);
	return rc;
}

/* ---- Creating ---- */

static int design(struct superblock *super, const struct bdev *base,
		  const struct lvol_store_config *config, struct error *error)
{
	uint32_t cluster_bytes = config->cluster_bytes ?: LVOL_DEFAULT_CLUSTER_BYTES;
	int rc = format_check_name("volume store", config->name, error)
			 ?: check_writable(base, error);

	if (rc)
		return rc;
	if (cluster_bytes < MIN_CLUSTER_BYTES || cluster_bytes > MAX_CLUSTER_BYTES ||
	    !powerof2(cluster_bytes))
		return fail(error, EINVAL,
			    "The cluster size must be a power of two from 4 KiB to 1 GiB, not %u.",
			    cluster_bytes);
	if (config->max_volumes > MAX_LAYERS)
		return fail(error, EINVAL, "A store can have at most %d volumes.", MAX_LAYERS);
	super->block_size = base->block_size;
	super->cluster_bytes = cluster_bytes;
	super->clear_method = config->clear_method;
	snprintf(super->name, sizeof(super->name), "%s", config->name);
	uuid_generate_random(super->uuid);
	if (!format_lay_out(super, base->nblocks * base->block_size, config->max_volumes))
		return fail(error, ENOSPC,
			    "'%s' is too small for a store's metadata and one cluster of %" PRIu64
			    " KiB. Use a larger device, or smaller clusters.",
			    base->name, cluster_bytes / KiB);
	return 0;
}

struct lvol_store *lvol_store_create(struct bdev *base, const struct lvol_store_config *config,
				     struct error *error)
{
	struct lvol_store *store = store_begin(base, error);
	int rc;

	if (!store)
		return NULL;
	rc = design(&store->super, base, config, error) ?: take_base(store, error);
	rc = rc ?: store_allocate_tables(store, error) ?: prepare_to_write(store, error);
	rc = rc ?: superblocks_erase(store, error) ?: tables_format(store, &store->super, 0, error);
	rc = rc ?: superblock_write(store, store->super, error);
	store->claimed = rc == 0;
	store = list_or_discard(store, rc, error);
	if (store)
		store_repair_soon(store);
	return store;
}

/* ---- Changing ---- */

int lvol_store_rename(struct lvol_store *store, const char *name, struct error *error)
{
	struct superblock super;
	int rc = format_check_name("volume store", name, error);

	rc = rc ?: store_enter_to_change(store, error);
	if (rc)
		return rc;
	object_lock(&store->tables_lock);
	super = store->super;
	memset(super.name, 0, sizeof(super.name));
	memcpy(super.name, name, strlen(name));
	rc = superblock_write(store, super, error);
	if (rc == 0)
		memcpy(store->super.name, super.name, sizeof(super.name));
	object_unlock(&store->tables_lock);
	store_repair_soon(store);
	store_leave(store);
	return rc;
}

/* ---- Publishing and listing ---- */

void store_note_published(struct lvol *volume)
{
	if (watcher)
		WITHOUT_WAITING(watcher->published(volume));
}

void lvol_store_publish(struct lvol_store *store)
{
	struct lvol *volume;

	store->publish_later = store->committing;
	if (store->committing)
		return;
	TAILQ_FOREACH(volume, &store->volumes, link)
		device_publish(volume);
}

struct lvol_store *lvol_store_next(struct lvol_store *previous)
{
	return previous ? TAILQ_NEXT(previous, link) : TAILQ_FIRST(&stores);
}

void **lvol_store_tag(struct lvol_store *store)
{
	return &store->tag;
}

void lvol_store_describe(struct lvol_store *store, struct lvol_store_info *info)
{
	const struct superblock *super = &store->super, larger = store_grown(store);

	*info = (struct lvol_store_info){
		.uuid = super->uuid,
		.name = super->name,
		.base = store->base,
		.block_size = super->block_size,
		.cluster_bytes = super->cluster_bytes,
		.subcluster_bytes = BIT(store->map.subcluster_shift),
		.total_clusters = format_data_clusters(super),
		.free_clusters = space_free_clusters(store),
		.growth_clusters = format_data_clusters(&larger) - format_data_clusters(super),
		.volumes = store->layer_count,
		.max_volumes = format_layers(super),
		.damaged_blocks = store->damaged_blocks,
		.read_only = store->read_only,
		.reclaiming = store->reclaiming,
	};
}
