/* Listings of stores and volumes, and the warning that a store is nearly full. */
#include <inttypes.h>

#include "lvol.h"
#include "vscsi/bdev/identity.h"

#define DEFAULT_WARN_PERCENT 80
#define REARM_POINTS	     2 /* so that use which hovers at the threshold warns once */
#define WATCH_PERIOD_MS	     1000

/* ---- How full a store is ---- */

static struct periodic *watch;

static unsigned warn_percent(const struct config_entry *entry)
{
	return (entry ? rpc_number(entry->params, "warn_percent") : 0) ?: DEFAULT_WARN_PERCENT;
}

static unsigned used_percent(const struct lvol_store_info *info)
{
	return 100 * (info->total_clusters - info->free_clusters) / MAX(info->total_clusters, 1);
}

/* The reason is left alone if it is online. It has no figure that moves, as it becomes a label. */
static const char *state_of(struct lvol_store *store, struct error *reason)
{
	struct lvol_store_info info = store_info(store);
	unsigned threshold = warn_percent(store_entry(store));

	if (used_percent(&info) < threshold)
		return "online";
	error_set(reason, "%s. Delete or trim volumes, delete snapshots, or grow '%s'.",
		  info.free_clusters ? "Its use has reached the threshold"
				     : "It has no free cluster, so thin volumes cannot take more",
		  info.base->name);
	return info.free_clusters ? "nearly_full" : "full";
}

static void review_use(void *unused)
{
	for (struct lvol_store *store = NULL; (store = store_next(store));) {
		struct store_record *record = store_record(store);
		struct lvol_store_info info = store_info(store);
		unsigned used = used_percent(&info), threshold = warn_percent(store_entry(store));

		if (record->adopted && !record->warned && used >= threshold) {
			log_warning("%s: this volume store is %u%% full, with %" PRIu64 " MiB free",
				    record->name, used,
				    info.free_clusters * info.cluster_bytes / MiB);
			record->warned = true;
		} else if (record->warned && (!used || used + REARM_POINTS < threshold)) {
			log_notice("%s: this volume store is down to %u%% full", record->name,
				   used);
			record->warned = false;
		}
	}
}

void stores_watch_use(void)
{
	watch = watch ?: periodic_start("stores", WATCH_PERIOD_MS, review_use, NULL);
}

bool stores_stop_watching(void)
{
	if (watch)
		periodic_stop(watch);
	return true;
}

/* ---- Stores ---- */

static void add_sizes(const struct lvol_store_info *info, json_object *to)
{
	rpc_add_number(to, "total_data_clusters", info->total_clusters);
	rpc_add_number(to, "free_clusters", info->free_clusters);
	rpc_add_number(to, "block_size", info->block_size);
	rpc_add_number(to, "cluster_size", info->cluster_bytes);
	rpc_add_number(to, "max_growable_size", LVOL_MAX_CLUSTERS * info->cluster_bytes);
	rpc_add_number(to, "subcluster_size", info->subcluster_bytes);
	rpc_add_number(to, "volumes", info->volumes);
	rpc_add_number(to, "max_volumes", info->max_volumes);
	rpc_add_number(to, "damaged_blocks", info->damaged_blocks);
	rpc_add_bool(to, "reclaiming", info->reclaiming);
	rpc_add_bool(to, "read_only", info->read_only);
}

static void add_store(struct lvol_store *store, json_object *to)
{
	struct lvol_store_info info = store_info(store);
	struct error reason = { 0 };

	rpc_add_uuid(to, "uuid", info.uuid);
	rpc_add_string(to, "name", store_record(store)->name);
	rpc_add_string(to, "base_bdev", info.base->name);
	rpc_add_string(to, "state", state_of(store, &reason));
	rpc_add_string(to, "reason", reason.text);
	add_sizes(&info, to);
	rpc_add_number(to, "warn_percent", warn_percent(store_entry(store)));
	rpc_add_bool(to, "adopted", store_record(store)->adopted);
}

static void add_waiting_store(const struct config_entry *entry, json_object *to)
{
	uuid_t uuid;

	rpc_uuid(entry->params, "uuid", uuid);
	rpc_add_uuid(to, "uuid", uuid);
	rpc_add_string(to, "name", rpc_string(entry->params, "lvs_name"));
	rpc_add_string(to, "base_bdev", rpc_string(entry->params, "bdev_name"));
	rpc_add_string(to, "state", "waiting");
	rpc_add_string(to, "reason", entry_reason(entry).text);
	add_sizes(&(struct lvol_store_info){ 0 }, to);
	rpc_add_number(to, "warn_percent", warn_percent(entry));
	rpc_add_bool(to, "adopted", true);
}

static bool names_a_store(struct rpc_call *call, const char *uuid_key)
{
	return rpc_member(call->params, uuid_key) || rpc_member(call->params, "lvs_name");
}

static int get_stores(struct rpc_call *call)
{
	bool all = !names_a_store(call, "uuid");
	struct named_store named = { 0 };

	if (!all && store_named(call, "uuid", &named))
		return -EINVAL;
	call->result = json_object_new_array();
	for (struct lvol_store *store = NULL; (store = store_next(store));)
		if (all || store == named.store)
			add_store(store, rpc_add_object(call->result, NULL));
	for (struct config_entry *entry = NULL; (entry = store_entry_next(entry));)
		if ((all || entry == named.entry) && entry->state == ENTRY_WAITING &&
		    !store_by_name(rpc_string(entry->params, "lvs_name")))
			add_waiting_store(entry, rpc_add_object(call->result, NULL));
	return 0;
}

/* ---- Volumes ---- */

/* As in SPDK, only the first of a chain counts as a clone of the device under it. */
static bool is_on_device(const struct lvol_info *info)
{
	return info->external_uuid && !info->parent;
}

static void add_volume(struct lvol *volume, json_object *to)
{
	struct lvol_info info = volume_info(volume);
	json_object *store;
	struct error why;

	rpc_add_string(to, "alias", volume_alias(volume).text);
	rpc_add_uuid(to, "uuid", info.uuid);
	rpc_add_string(to, "name", info.name);
	rpc_add_bool(to, "is_thin_provisioned", info.thin);
	rpc_add_bool(to, "is_snapshot", info.snapshot);
	rpc_add_bool(to, "is_clone", info.parent);
	rpc_add_bool(to, "is_esnap_clone", is_on_device(&info));
	rpc_add_bool(to, "is_degraded", !info.bdev);
	rpc_add_bool(to, "is_read_only", info.read_only);
	rpc_add_number(to, "num_allocated_clusters", info.allocated_clusters);
	store = rpc_add_object(to, "lvs");
	rpc_add_string(store, "name", store_record(info.store)->name);
	rpc_add_uuid(store, "uuid", store_info(info.store).uuid);
	rpc_add_number(to, "size_bytes", info.bytes);
	rpc_add_number(to, "written_bytes", info.written_bytes);
	rpc_add_number(to, "creation_time", info.created);
	if (info.parent)
		rpc_add_string(to, "parent", volume_info(info.parent).name);
	else if (info.external_uuid)
		rpc_add_string(to, "base_bdev",
			       info.external ? info.external->name
					     : uuid_text(info.external_uuid).text);
	if (info.fault)
		rpc_add_string(to, "reason", info.fault);
	if (info.bdev && bdev_is_stale(info.bdev, &why))
		rpc_add_string(to, "stale", why.text);
}

static int get_volumes(struct rpc_call *call)
{
	bool all = !names_a_store(call, "lvs_uuid");
	struct lvol_store *only = all ? NULL : open_store_named(call, "lvs_uuid");

	if (!all && !only)
		return -EINVAL;
	call->result = json_object_new_array();
	for (struct lvol_store *store = NULL; (store = store_next(store));)
		for (struct lvol *volume = NULL;
		     (all || store == only) && (volume = lvol_next(store, volume));)
			add_volume(volume, rpc_add_object(call->result, NULL));
	return 0;
}

static void add_clones(struct lvol *snapshot, json_object *to)
{
	json_object *names = NULL;

	for (struct lvol *each = NULL; (each = lvol_next(volume_info(snapshot).store, each));) {
		if (volume_info(each).parent != snapshot)
			continue;
		names = names ?: rpc_add_array(to, "clones");
		rpc_add_string(names, NULL, volume_info(each).name);
	}
}

void volume_describe(struct bdev *bdev, json_object *params, json_object *driver_specific)
{
	json_object *to = rpc_add_object(driver_specific, "lvol");
	struct lvol *volume = lvol_of_bdev(bdev);
	struct lvol_info info = volume_info(volume);

	rpc_add_uuid(to, "lvol_store_uuid", store_info(info.store).uuid);
	rpc_add_string(to, "base_bdev", store_info(info.store).base->name);
	rpc_add_bool(to, "thin_provision", info.thin);
	rpc_add_number(to, "num_allocated_clusters", info.allocated_clusters);
	rpc_add_bool(to, "snapshot", info.snapshot);
	rpc_add_bool(to, "clone", info.parent);
	if (info.parent)
		rpc_add_string(to, "base_snapshot", volume_info(info.parent).name);
	if (info.snapshot)
		add_clones(volume, to);
	rpc_add_bool(to, "esnap_clone", is_on_device(&info));
	if (is_on_device(&info))
		rpc_add_uuid(to, "external_snapshot_name", info.external_uuid);
}

static const struct rpc_handler handlers[] = {
	{ "bdev_lvol_get_lvstores", get_stores },
	{ "bdev_lvol_get_lvols", get_volumes },
};
RPC_REGISTER(handlers)
