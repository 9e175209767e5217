/* The methods of RAID arrays. */
#include <string.h>
#include <strings.h>

#include "config/config.h"
#include "config/devices.h"
#include "mirror.h"
#include "spdk/defaults.h"
#include "vscsi/bdev/identity.h"

#define DEFAULT_STRIP_KIB 64

static int read_level(struct rpc_call *call, enum bdev_raid_level *level)
{
	const char *name = rpc_string(call->params, "raid_level");

	if (!strcasecmp(name, "concat"))
		*level = BDEV_RAID_CONCAT;
	else if (!strcasecmp(name, "raid0") || !strcmp(name, "0"))
		*level = BDEV_RAID_STRIPED;
	else
		return fail(&call->error, EINVAL,
			    "RAID level '%.32s' is not supported: there are raid0, raid1 and "
			    "concat. For others, serve a kernel md array with bdev_aio_create.",
			    name);
	return 0;
}

static enum bdev_raid_labels read_labels(json_object *params)
{
	const char *labels = rpc_string(params, "labels");

	if (!strcmp(labels, "overwrite"))
		return BDEV_RAID_LABELS_OVERWRITE;
	if (!strcmp(labels, "create"))
		return BDEV_RAID_LABELS_CREATE;
	if (!strcmp(labels, "unchecked"))
		return BDEV_RAID_LABELS_UNCHECKED;
	return strcmp(labels, "none") ? BDEV_RAID_LABELS_AUTO : BDEV_RAID_LABELS_NONE;
}

static int prepare(struct rpc_call *call)
{
	json_object *sizes = rpc_member(call->params, "base_bdev_blocks");
	enum bdev_raid_level level;

	spdk_default_raid_labels(call);
	if (is_mirror_call(call->params))
		return mirror_prepare(call);
	if (rpc_bool(call->params, "force") || rpc_bool(call->params, "assume_clean"))
		return fail(&call->error, EINVAL, "`force` and `assume_clean` are for raid1.");
	if (sizes && rpc_length(sizes) != rpc_length(rpc_member(call->params, "base_bdevs")))
		return fail(&call->error, EINVAL,
			    "base_bdev_blocks must have one number for each of base_bdevs.");
	return read_level(call, &level);
}

/* Members that have grown would otherwise move the data of those after them. */
static void pin_layout(struct bdev *bdev, json_object *params)
{
	json_object *sizes = rpc_add_array(params, "base_bdev_blocks");
	struct bdev_raid_extent extent;

	for (unsigned i = 0; bdev_raid_member(bdev, i, &extent); i++)
		rpc_add_number(sizes, NULL, extent.nblocks);
}

static struct bdev *create_array(struct rpc_call *call, enum bdev_raid_labels labels)
{
	json_object *names = rpc_member(call->params, "base_bdevs");
	json_object *sizes = rpc_member(call->params, "base_bdev_blocks");
	struct bdev *members[BDEV_RAID_MAX_MEMBERS];
	uint64_t member_blocks[BDEV_RAID_MAX_MEMBERS];
	struct bdev_raid_config config = {
		.name = rpc_string(call->params, "name"),
		.strip_kib = rpc_number(call->params, "strip_size_kb") ?: DEFAULT_STRIP_KIB,
		.member_count = rpc_length(names),
		.members = members,
		.member_blocks = sizes ? member_blocks : NULL,
		.labels = labels,
		/* An array that was accepted once must start again. */
		.may_mix = config_is_source_of(call),
	};
	struct bdev *bdev;

	read_level(call, &config.level);
	for (size_t i = 0; i < MIN(config.member_count, ARRAY_SIZE(members)); i++) {
		members[i] = device_find(
			json_object_get_string(json_object_array_get_idx(names, i)), &call->error);
		if (!members[i]) {
			call->error.errnum = ENODEV;
			return NULL;
		}
		if (sizes)
			member_blocks[i] =
				json_object_get_int64(json_object_array_get_idx(sizes, i));
	}
	rpc_uuid(call->params, "uuid", config.uuid);
	bdev = bdev_raid_create(&config, &call->error);
	if (!bdev)
		return NULL;

	rpc_add_number(call->params, "strip_size_kb", config.strip_kib);
	rpc_add_string(call->params, "raid_level",
		       config.level == BDEV_RAID_CONCAT ? "concat" : "raid0");
	if (!bdev_raid_is_labelled(labels))
		pin_layout(bdev, call->params);
	return bdev;
}

static int create(struct rpc_call *call)
{
	enum bdev_raid_labels labels = read_labels(call->params);
	bool is_mirror = is_mirror_call(call->params);
	struct bdev *bdev = is_mirror ? mirror_create(call, labels) : create_array(call, labels);

	if (!bdev)
		return call->error.errnum == ENODEV ? -ENODEV : -EINVAL;
	if (is_mirror)
		rpc_add_string(call->params, "raid_level", "raid1");
	/* A saved configuration must assemble this array, and never start another over it. */
	if (bdev_raid_is_labelled(labels))
		rpc_add_string(call->params, "labels", "auto");
	/*
	 * A guest may write something that looks like a label, so the saved call skips that check.
	 */
	if (labels == BDEV_RAID_LABELS_NONE)
		rpc_add_string(call->params, "labels", "unchecked");
	device_pin_identity(bdev, call);
	/* For the call that undoes this one if a load fails. */
	rpc_add_bool(call->params, "clear_sb",
		     is_mirror ? bdev_mirror_is_new(bdev) : bdev_raid_is_new(bdev));
	return 0;
}

static int delete_device(struct rpc_call *call)
{
	struct bdev *bdev;
	uuid_t label_id = { 0 };
	int rc;

	if (!rpc_bool(call->params, "clear_sb"))
		return device_delete(call, "raid");
	bdev = device_named(call, "name", "raid");
	if (!bdev)
		return -ENODEV;
	/* An array without labels is the same storage when it is made again. */
	if (bdev_raid_is_labelled(read_labels(device_record(bdev)->params)))
		uuid_copy(label_id, bdev->storage);
	entry_remove(disk_maker(bdev->name));
	rc = bdev_is_mirror(bdev) ? bdev_mirror_dissolve(bdev, &call->error)
				  : bdev_raid_dissolve(bdev, &call->error);
	if (rc == 0)
		bdev_forget_storage(label_id);
	return rc;
}

static void add_members(struct bdev *bdev, json_object *to)
{
	json_object *list = rpc_add_array(to, "base_bdevs_list");
	struct bdev_raid_extent extent;
	unsigned count;

	for (count = 0; bdev_raid_member(bdev, count, &extent); count++) {
		json_object *member = rpc_add_object(list, NULL);

		rpc_add_string(member, "name", extent.bdev->name);
		rpc_add_uuid(member, "uuid", extent.bdev->uuid);
		rpc_add_bool(member, "is_configured", true);
		rpc_add_number(member, "data_offset", extent.first_block);
		rpc_add_number(member, "data_size", extent.nblocks);
	}
	rpc_add_number(to, "num_base_bdevs", count);
	rpc_add_number(to, "num_base_bdevs_discovered", count);
	rpc_add_number(to, "num_base_bdevs_operational", count);
}

static void add_details(struct bdev *bdev, json_object *params, json_object *to)
{
	rpc_add_uuid(to, "uuid", bdev->uuid);
	rpc_add_number(to, "strip_size_kb", rpc_number(params, "strip_size_kb"));
	rpc_add_string(to, "state", "online");
	rpc_add_string(to, "raid_level", rpc_string(params, "raid_level"));
	rpc_add_bool(to, "superblock", bdev_raid_is_labelled(read_labels(params)));
	if (bdev_is_mirror(bdev))
		mirror_add_details(bdev, to);
	else
		add_members(bdev, to);
}

static void add_waiting(const struct declared_disk *disk, json_object *to)
{
	json_object *params = disk->maker->params, *list;
	unsigned found = 0;

	rpc_add_string(to, "name", disk->name);
	rpc_add_number(to, "strip_size_kb", rpc_number(params, "strip_size_kb"));
	rpc_add_string(to, "state", "configuring");
	rpc_add_string(to, "reason", disk_waiting_reason(disk).text);
	rpc_add_string(to, "raid_level", rpc_string(params, "raid_level"));
	rpc_add_bool(to, "superblock", bdev_raid_is_labelled(read_labels(params)));
	list = rpc_add_array(to, "base_bdevs_list");
	RPC_FOREACH(name, rpc_member(params, "base_bdevs")) {
		json_object *member = rpc_add_object(list, NULL);
		bool is_there = bdev_find(json_object_get_string(name), NULL);

		rpc_add_string(member, "name", json_object_get_string(name));
		rpc_add_bool(member, "is_configured", is_there);
		found += is_there;
	}
	rpc_add_number(to, "num_base_bdevs", rpc_length(list));
	rpc_add_number(to, "num_base_bdevs_discovered", found);
}

static int list_arrays(struct rpc_call *call)
{
	const char *category = rpc_string(call->params, "category");
	bool online = !strcmp(category, "all") || !strcmp(category, "online");
	bool waiting = !strcmp(category, "all") || !strcmp(category, "configuring");

	call->result = json_object_new_array();
	for (struct bdev *bdev = NULL; online && (bdev = bdev_next(bdev));) {
		if (!strcmp(bdev_driver_name(bdev), "raid")) {
			json_object *entry = rpc_add_object(call->result, NULL);

			rpc_add_string(entry, "name", bdev->name);
			add_details(bdev, device_record(bdev)->params, entry);
		}
	}
	for (struct declared_disk *disk = NULL; waiting && (disk = disk_next_waiting(disk));)
		if (!strcmp(disk->maker->kind->driver, "raid"))
			add_waiting(disk, rpc_add_object(call->result, NULL));
	return 0;
}

static void describe(struct bdev *bdev, json_object *params, json_object *specific)
{
	add_details(bdev, params, rpc_add_object(specific, "raid"));
}

static const struct entry_kind kinds[] = {
	{
		.method = "bdev_raid_create",
		.role = ENTRY_DEVICES,
		.key = "{name}",
		.driver = "raid",
		.product = "Raid Volume",
		.prepare = prepare,
		.redundancy = &mirror_redundancy,
		.describe = describe,
	},
};
ENTRY_KINDS_REGISTER(kinds)

static const struct rpc_handler raid_handlers[] = {
	{ "bdev_raid_create", create },
	{ "bdev_raid_delete", delete_device },
	{ "bdev_raid_get_bdevs", list_arrays },
};
RPC_REGISTER(raid_handlers)
