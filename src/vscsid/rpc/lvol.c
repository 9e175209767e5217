/* Making, changing and deleting volumes and snapshots. */
#include "lvol.h"

#include <stdlib.h>

#include "config/devices.h"
#include "vscsi/bdev/identity.h"

/* A deletion answers within this time, even if its space is not yet free. */
#define PATIENCE_WITH_RECLAIM_NS (10 * NS_PER_S)

static struct lvol *volume_in(struct rpc_call *call, const char *key)
{
	return volume_named(call, rpc_string(call->params, key));
}

static int check_size_given(struct rpc_call *call)
{
	if (!rpc_member(call->params, "size_in_mib") == !rpc_member(call->params, "size"))
		return fail(&call->error, EINVAL, "Give either size_in_mib or size.");
	return 0;
}

static uint64_t size_in(struct rpc_call *call, struct lvol_store *store)
{
	uint64_t bytes =
		rpc_number(call->params, "size_in_mib") * MiB + rpc_number(call->params, "size");

	return roundup(bytes, store_info(store).cluster_bytes);
}

static int answer_with(struct rpc_call *call, struct lvol *volume)
{
	if (!volume)
		return -EINVAL;
	call->result = json_object_new_string(uuid_text(volume_info(volume).uuid).text);
	return 0;
}

/* So that the next listing shows the space as free. */
static void await_reclaim(const uuid_t store_uuid)
{
	struct lvol_store *store = store_by_uuid(store_uuid);

	if (store)
		lvol_store_await_reclaim(store, monotonic_ns() + PATIENCE_WITH_RECLAIM_NS);
}

/* ---- Making them ---- */

static int create(struct rpc_call *call)
{
	struct lvol_store *store = check_size_given(call) ? NULL : store_to_change(call);
	struct lvol_config config = { .name = rpc_string(call->params, "lvol_name"),
				      .thin = rpc_bool(call->params, "thin_provision"),
				      .clear_method = clear_method_of(call->params) };

	if (!store)
		return -EINVAL;
	config.bytes = size_in(call, store);
	return answer_with(call, lvol_create(store, &config, &call->error));
}

/* Or else a backup script that still names a moved volume would save its old data every night. */
static int check_not_stale(struct lvol *volume, struct error *error)
{
	const struct bdev *bdev = volume_info(volume).bdev;

	return bdev && bdev_is_stale(bdev, error) ? error_set_errnum(error, ESTALE) : 0;
}

static int snapshot(struct rpc_call *call)
{
	struct lvol *volume = volume_in(call, "lvol_name"), *made;
	const char *name = rpc_string(call->params, "snapshot_name");

	if (!volume)
		return -ENODEV;
	return check_not_stale(volume, &call->error)
		       ?: lvol_snapshot(&volume, &name, 1, &made, &call->error)
		       ?: answer_with(call, made);
}

static int snapshot_all(struct rpc_call *call, struct lvol **volumes, const char **names,
			struct lvol **made, unsigned count)
{
	json_object *volume_names = rpc_member(call->params, "lvol_names");
	json_object *snapshot_names = rpc_member(call->params, "snapshot_names");
	int rc;

	for (unsigned i = 0; i < count; i++) {
		names[i] = json_object_get_string(json_object_array_get_idx(snapshot_names, i));
		volumes[i] = volume_named(
			call, json_object_get_string(json_object_array_get_idx(volume_names, i)));
		if (!volumes[i])
			return -ENODEV;
		rc = check_not_stale(volumes[i], &call->error);
		if (rc)
			return rc;
	}
	rc = lvol_snapshot(volumes, names, count, made, &call->error);
	call->result = json_object_new_array();
	for (unsigned i = 0; !rc && i < count; i++)
		rpc_add_uuid(call->result, NULL, volume_info(made[i]).uuid);
	return rc;
}

static int snapshot_group(struct rpc_call *call)
{
	size_t count = rpc_length(rpc_member(call->params, "lvol_names"));
	struct lvol **volumes;
	const char **names;
	int rc;

	if (!count || count != rpc_length(rpc_member(call->params, "snapshot_names")))
		return fail(&call->error, EINVAL,
			    "Give at least one volume, and one snapshot name for each.");
	volumes = xalloc(2 * count * sizeof(struct lvol *));
	names = xalloc(count * sizeof(*names));
	rc = snapshot_all(call, volumes, names, volumes + count, count);
	free(volumes);
	free(names);
	return rc;
}

static int clone_snapshot(struct rpc_call *call)
{
	struct lvol *source = volume_in(call, "snapshot_name");

	if (!source)
		return -ENODEV;
	return answer_with(
		call, lvol_clone(source, rpc_string(call->params, "clone_name"), &call->error));
}

/* An entry that is waiting would write to it later. */
static struct bdev *base_device_in(struct rpc_call *call, const char *key)
{
	struct bdev *base = device_named(call, key, NULL);
	const struct config_entry *user = base ? disk_first_user(base->name) : NULL;

	if (user && user->state == ENTRY_WAITING && device_check_unused(base, &call->error))
		return NULL;
	return base;
}

static int clone_device(struct rpc_call *call)
{
	struct lvol_store *store = store_to_change(call);
	struct bdev *base = store ? base_device_in(call, "bdev") : NULL;

	if (!base)
		return -EINVAL;
	return answer_with(call,
			   lvol_clone_external(store, base, rpc_string(call->params, "clone_name"),
					       &call->error));
}

/* ---- Changing them ---- */

static int resize(struct rpc_call *call)
{
	struct lvol *volume = volume_in(call, "name");

	if (!volume)
		return -ENODEV;
	return check_size_given(call)
		       ?: lvol_resize(volume, size_in(call, volume_info(volume).store),
				      &call->error);
}

static int rename_volume(struct rpc_call *call)
{
	struct lvol *volume = volume_in(call, "old_name");
	struct uuid_text uuid;
	int rc;

	if (!volume)
		return -ENODEV;
	uuid = uuid_text(volume_info(volume).uuid);
	rc = lvol_rename(volume, rpc_string(call->params, "new_name"), &call->error);
	volume = volume_find(uuid.text);
	if (volume)
		volume_publish(volume);
	return rc;
}

static int set_read_only(struct rpc_call *call)
{
	struct lvol *volume = volume_in(call, "name");

	return volume ? lvol_set_read_only(volume, &call->error) : -ENODEV;
}

static int revert(struct rpc_call *call)
{
	struct lvol *volume = volume_in(call, "lvol_name");
	struct lvol *source = volume ? volume_in(call, "snapshot_name") : NULL;
	const struct bdev *bdev = source ? volume_info(volume).bdev : NULL;
	uuid_t store;
	int rc;

	if (!source)
		return -ENODEV;
	/* The store would refuse too, but cannot say which controller has a SCSI disk. */
	if (bdev && bdev->holder && device_check_unused(bdev, &call->error))
		return -EBUSY;
	uuid_copy(store, store_info(volume_info(volume).store).uuid);
	rc = lvol_revert(volume, source, &call->error);
	if (!rc)
		await_reclaim(store);
	return rc;
}

static int set_parent(struct rpc_call *call)
{
	struct lvol *volume = volume_in(call, "lvol_name");
	struct lvol *parent = volume ? volume_in(call, "parent_name") : NULL;

	return parent ? lvol_set_parent(volume, parent, &call->error) : -ENODEV;
}

static int set_parent_device(struct rpc_call *call)
{
	struct lvol *volume = volume_in(call, "lvol_name");
	struct bdev *base = volume ? base_device_in(call, "parent_name") : NULL;

	return base ? lvol_set_external_parent(volume, base, &call->error) : -EINVAL;
}

/* ---- Deleting them ---- */

static int remove_entries(struct rpc_call *call, const char *name, const struct bdev *bdev)
{
	bool has_users = disk_first_user(name);

	if (!rpc_bool(call->params, "force") && volume_check_unused(name, bdev, &call->error))
		return -EBUSY;
	disk_disown(name);
	if (has_users)
		keep_removals();
	return 0;
}

/* One that the configuration still has, though its store is open and does not. */
static int delete_missing(struct rpc_call *call)
{
	const char *name = rpc_string(call->params, "name");
	const struct declared_disk *disk = disk_find_waiting(name);

	if (!disk || !disk->maker->kind->finds_disks || disk->maker->state != ENTRY_RUNNING)
		return -ENODEV;
	return remove_entries(call, name, NULL);
}

static int delete_volume(struct rpc_call *call)
{
	struct lvol *volume = volume_in(call, "name");
	struct lvol_store_info store;
	struct uuid_text name;
	uuid_t store_uuid;
	int rc;

	if (!volume)
		return delete_missing(call);
	store = store_info(volume_info(volume).store);
	if (store.read_only)
		return fail(&call->error, EROFS, "The store '%s' is read-only.", store.name);
	uuid_copy(store_uuid, store.uuid);
	name = uuid_text(volume_info(volume).uuid);
	rc = remove_entries(call, name.text, volume_info(volume).bdev);
	if (rc)
		return rc;
	volume = volume_named(call, name.text);
	rc = volume ? lvol_delete(volume, &call->error) : -ENODEV;
	if (!rc)
		await_reclaim(store_uuid);
	else if ((volume = volume_find(name.text)))
		volume_publish(volume);
	return rc;
}

static const struct rpc_handler handlers[] = {
	{ "bdev_lvol_create", create },
	{ "bdev_lvol_snapshot", snapshot },
	{ "bdev_lvol_snapshot_group", snapshot_group },
	{ "bdev_lvol_clone", clone_snapshot },
	{ "bdev_lvol_clone_bdev", clone_device },
	{ "bdev_lvol_resize", resize },
	{ "bdev_lvol_rename", rename_volume },
	{ "bdev_lvol_set_read_only", set_read_only },
	{ "bdev_lvol_revert", revert },
	{ "bdev_lvol_set_parent", set_parent },
	{ "bdev_lvol_set_parent_bdev", set_parent_device },
	{ "bdev_lvol_delete", delete_volume },
};
RPC_REGISTER(handlers)
