/* Which devices exist, and under what names. */
#include <inttypes.h>
#include <search.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core.h"
#include "loss.h"
#include "move_record.h"

static TAILQ_HEAD(core_list, bdev_core) devices = TAILQ_HEAD_INITIALIZER(devices);
static void *by_name, *by_alias, *by_uuid; /* trees of struct bdev */
static struct refcount deletions;
static const struct bdev_watcher *watcher;
static char *instance_name;

/* ---- Identity ---- */

void bdev_set_instance(const char *instance)
{
	free(instance_name);
	instance_name = xstrdup(instance);
}

const char *bdev_instance(void)
{
	return instance_name ?: "";
}

void bdev_derive_uuid(uuid_t uuid, const uuid_t parent, const char *format, ...)
{
	static const uuid_t vscsid_namespace = { 0x6b, 0x1f, 0x53, 0xc2, 0x0d, 0x7e, 0x4a, 0x91,
						 0x9c, 0x35, 0xe8, 0x42, 0x77, 0xa0, 0xb6, 0x1d };
	char text[2 * PATH_MAX];
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	uuid_generate_sha1(uuid, parent ? parent : vscsid_namespace, text, strlen(text));
}

/* ---- Finding ---- */

static int compare_names(const void *a, const void *b)
{
	return strcmp(((const struct bdev *)a)->name, ((const struct bdev *)b)->name);
}

static int compare_aliases(const void *a, const void *b)
{
	return strcmp(((const struct bdev *)a)->alias, ((const struct bdev *)b)->alias);
}

static int compare_uuids(const void *a, const void *b)
{
	return uuid_compare(((const struct bdev *)a)->uuid, ((const struct bdev *)b)->uuid);
}

struct bdev *bdev_find(const char *name, struct error *error)
{
	struct bdev key, **found;

	key.alias = (char *)name;
	found = tfind(&key, &by_alias, compare_aliases);
	if (!found && snprintf(key.name, sizeof(key.name), "%s", name) < (int)sizeof(key.name))
		found = tfind(&key, &by_name, compare_names);
	if (!found && uuid_parse(name, key.uuid) == 0)
		found = tfind(&key, &by_uuid, compare_uuids);
	if (!found) {
		fail(error, ENODEV,
		     "There is no block device named '%s'. bdev_get_bdevs lists them.", name);
		return NULL;
	}
	return *found;
}

void bdev_set_alias(struct bdev *bdev, const char *alias)
{
	if (bdev->alias)
		tdelete(bdev, &by_alias, compare_aliases);
	free(bdev->alias);
	bdev->alias =
		alias && !bdev->core->deleting && !bdev_find(alias, NULL) ? xstrdup(alias) : NULL;
	if (bdev->alias)
		tsearch(bdev, &by_alias, compare_aliases);
}

struct bdev *bdev_next(struct bdev *previous)
{
	struct bdev_core *next =
		previous ? TAILQ_NEXT(previous->core, link) : TAILQ_FIRST(&devices);

	return next ? next->bdev : NULL;
}

const char *bdev_driver_name(const struct bdev *bdev)
{
	return bdev->driver->name;
}

const char *bdev_product_name(const struct bdev *bdev)
{
	return bdev->driver->product;
}

struct bdev *bdev_find_by_uuid(const uuid_t uuid)
{
	struct bdev key, **found;

	uuid_copy(key.uuid, uuid);
	found = tfind(&key, &by_uuid, compare_uuids);
	return found ? *found : NULL;
}

void bdev_list_uuid(struct bdev *bdev)
{
	tsearch(bdev, &by_uuid, compare_uuids);
}

void bdev_unlist_uuid(struct bdev *bdev)
{
	tdelete(bdev, &by_uuid, compare_uuids);
}

void bdev_rename(struct bdev *bdev, const char *name)
{
	tdelete(bdev, &by_name, compare_names);
	snprintf(bdev->name, sizeof(bdev->name), "%s", name);
	tsearch(bdev, &by_name, compare_names);
}

/* ---- Arriving ---- */

void bdev_watch(const struct bdev_watcher *chosen)
{
	watcher = chosen;
}

void bdev_inherit(struct bdev *bdev, const struct bdev *base)
{
	bdev->block_size = base->block_size;
	bdev->physical_block_size = base->physical_block_size;
	bdev->aligned_lba = base->aligned_lba;
	bdev->unmap_granularity = base->unmap_granularity;
	bdev->atomic_blocks = base->atomic_blocks;
	bdev->atomic_unaligned = base->atomic_unaligned;
	bdev->pi_type = base->pi_type;
	bdev->numa_node = base->numa_node;
	bdev->read_only = base->read_only;
	bdev->ephemeral = base->ephemeral;
	bdev->write_cache = base->write_cache;
	bdev->rotational = base->rotational;
	bdev->can_unmap = base->can_unmap;
	bdev->unmap_zeroes = base->unmap_zeroes;
	bdev->wants_dma = base->wants_dma;
	bdev->compare = base->compare;
}

static int check_size(const struct bdev *bdev, uint64_t nblocks, struct error *error)
{
	if (nblocks == 0 || nblocks > INT64_MAX / bdev->block_size)
		return fail(error, EINVAL,
			    "A disk must have at least one block and be under 8 EiB, but this has "
			    "%" PRIu64 " blocks.",
			    nblocks);
	return 0;
}

int bdev_check_block_size(uint32_t block_size, struct error *error)
{
	if (block_size < 512 || block_size > 4096 || !powerof2(block_size))
		return fail(error, EINVAL,
			    "The block size must be 512, 1024, 2048 or 4096, not %u.", block_size);
	return 0;
}

int bdev_check_geometry(const struct bdev *bdev, struct error *error)
{
	uint32_t physical = bdev->physical_block_size ?: bdev->block_size;
	int rc = bdev_check_block_size(bdev->block_size, error);

	if (rc)
		return rc;
	if (physical < bdev->block_size || physical > MiB || !powerof2(physical))
		return fail(error, EINVAL,
			    "The physical block size must be a power of two from the block size "
			    "(%u) to 1 MiB, not %u.",
			    bdev->block_size, physical);
	if (bdev->pi_type != 0 && bdev->pi_type != 1 && bdev->pi_type != 3)
		return fail(error, EINVAL, "Protection type %u is not supported. Use type 1 or 3.",
			    bdev->pi_type);
	return check_size(bdev, bdev->nblocks, error);
}

static int refuse_twin(const char *name, const struct bdev *twin, struct error *error)
{
	if (!twin)
		return 0;
	return fail(
		error, EEXIST,
		"'%s' would have the same UUID as '%s', and guests would take them for one disk. "
		"Give it another UUID.",
		name, twin->name);
}

int bdev_check_unused(const char *name, const uuid_t uuid, struct error *error)
{
	const struct bdev *twin = bdev_find_by_uuid(uuid);
	int rc = name_check("block device", name, error);
	struct bdev key;

	if (rc)
		return rc;
	memcpy(key.name, name, strlen(name) + 1);
	if (tfind(&key, &by_name, compare_names))
		return fail(error, EEXIST,
			    "A block device named '%s' exists already. Choose another name.", name);
	/* This may be the device that the twin's disk has left, which is about to get another. */
	return twin && bdev_has_given_identity(twin) ? 0 : refuse_twin(name, twin, error);
}

static int identify_and_admit(struct bdev *bdev, struct error *error)
{
	struct bdev_identity given;
	int rc;

	if (uuid_is_null(bdev->storage))
		uuid_copy(bdev->storage, bdev->uuid);
	rc = bdev->ephemeral ? 0 : move_record_look_up(bdev->storage, error);
	if (rc)
		return rc;
	if (watcher && watcher->identify && watcher->identify(bdev->name, &given))
		bdev_take_identity(bdev, &given);
	else
		bdev_recall_identity(bdev);
	rc = refuse_twin(bdev->name, bdev_find_by_uuid(bdev->uuid), error);
	if (rc == 0 && watcher)
		WITHOUT_WAITING(rc = watcher->admit(bdev, bdev->name, error));
	return rc;
}

int bdev_register(struct bdev *bdev, const char *name, struct error *error)
{
	int rc = bdev_check_unused(name, bdev->uuid, error);

	rc = rc ?: bdev_check_geometry(bdev, error) ?: bdev_upkeep_start(bdev, error);
	if (rc)
		return rc;
	memmove(bdev->name, name, strlen(name) + 1);
	bdev->physical_block_size = bdev->physical_block_size ?: bdev->block_size;
	bdev->unmap_granularity = bdev->unmap_granularity ?: 1;

	bdev->core = xalloc(sizeof(*bdev->core) + reactor_count() * sizeof(struct bdev_chan));
	bdev->core->bdev = bdev;
	rc = identify_and_admit(bdev, error) ?: bdev_channels_open(bdev, error);
	if (rc) {
		free(bdev->core);
		bdev->core = NULL;
		return rc;
	}
	tsearch(bdev, &by_name, compare_names);
	bdev_list_uuid(bdev);
	TAILQ_INSERT_TAIL(&devices, bdev->core, link);
	bdev_graph_add(bdev);
	bdev_loss_show(bdev);
	log_debug(LOG_BDEV, "%s: created, %" PRIu64 " blocks of %u bytes", bdev->name,
		  (uint64_t)bdev->nblocks, bdev->block_size);
	if (watcher)
		WITHOUT_WAITING(watcher->added(bdev));
	return 0;
}

/* ---- Growing ---- */

struct growth {
	struct bdev *bdev;
	uint64_t nblocks;
};

static void grow_channel(void *arg)
{
	struct growth *growth = arg;

	bdev_channel(growth->bdev, reactor_self())->nblocks = growth->nblocks;
}

int bdev_resize(struct bdev *bdev, uint64_t nblocks, struct error *error)
{
	uint64_t old_nblocks = bdev->nblocks;
	int rc;

	if (nblocks < old_nblocks)
		return fail(error, EINVAL,
			    "'%s' cannot shrink from %" PRIu64 " to %" PRIu64
			    " blocks, as a guest may have data there.",
			    bdev->name, old_nblocks, nblocks);
	rc = check_size(bdev, nblocks, error);
	if (rc || nblocks == old_nblocks)
		return rc;
	/* The channels first, so that no guest learns of blocks that it cannot use yet. */
	reactors_call(grow_channel, &(struct growth){ bdev, nblocks });
	bdev->nblocks = nblocks;
	if (watcher)
		WITHOUT_WAITING(watcher->resized(bdev));
	for (struct bdev_holder *holder = bdev->holder; holder; holder = holder->next)
		if (holder->resized)
			holder->resized(holder);
	return 0;
}

/* ---- Leaving ---- */

static void unpublish(struct bdev *bdev)
{
	bdev->core->deleting = true;
	bdev_set_alias(bdev, NULL);
	tdelete(bdev, &by_name, compare_names);
	bdev_unlist_uuid(bdev);
	TAILQ_REMOVE(&devices, bdev->core, link);
	if (watcher)
		WITHOUT_WAITING(watcher->deleted(bdev));
}

enum bdev_status bdev_flush(struct bdev *bdev)
{
	enum bdev_status status;

	if (!bdev->write_cache || bdev->read_only)
		return BDEV_OK;
	refcount_get(&bdev->core->references);
	WITHOUT_CONTROL_LOCK(
		status = bdev_submit_and_wait(bdev, &(struct bdev_io){ .op = BDEV_FLUSH }));
	refcount_put(&bdev->core->references);
	return status;
}

static bool flush_for_good(struct bdev *bdev)
{
	/* Its bases outlive it, and get a last flush of their own. */
	if (bdev->driver->passes_through || bdev_flush(bdev) == BDEV_OK)
		return true;
	log_error("%s: the last flush failed, so writes that no guest flushed may be lost",
		  bdev->name);
	return false;
}

bool bdev_delete(struct bdev *bdev)
{
	struct bdev_core *core = bdev->core;
	bool flushed;

	if (core->deleting)
		return true;
	refcount_get(&deletions);
	unpublish(bdev);
	if (bdev->driver->stop_holding)
		bdev->driver->stop_holding(bdev);
	bdev_evict_holders(bdev);
	refcount_drain(&core->references);
	flushed = flush_for_good(bdev);
	refcount_drain(&core->references); /* a device under it may have been paused meanwhile */
	bdev_graph_remove(bdev);
	bdev_loss_close(bdev);

	log_debug(LOG_BDEV, "%s: deleted", bdev->name);
	bdev_channels_close(bdev);
	bdev->driver->destroy(bdev);
	bdev_states_free(core);
	free(core);
	refcount_put(&deletions);
	return flushed;
}

/* A base can be newer than the devices on it, once it has replaced another. */
static void sort_bases_first(void)
{
	struct core_list sorted = TAILQ_HEAD_INITIALIZER(sorted);

	for (unsigned height = 0; !TAILQ_EMPTY(&devices); height++) {
		for (struct bdev_core *core = TAILQ_FIRST(&devices), *next; core; core = next) {
			next = TAILQ_NEXT(core, link);
			if (bdev_height(core->bdev) == height) {
				TAILQ_REMOVE(&devices, core, link);
				TAILQ_INSERT_TAIL(&sorted, core, link);
			}
		}
	}
	TAILQ_CONCAT(&devices, &sorted, link);
}

bool bdev_delete_all(void)
{
	bool flushed = true;

	sort_bases_first();
	while (!TAILQ_EMPTY(&devices))
		flushed &= bdev_delete(TAILQ_LAST(&devices, core_list)->bdev);
	refcount_drain(&deletions);
	bdev_upkeep_stop();
	return flushed;
}
