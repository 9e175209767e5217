/* The methods of RAID arrays. */
#include <string.h>
#include <strings.h>

#include "devices.h"
#include "spdk.h"
#include "vscsi/stacked.h"

#define DEFAULT_STRIP_KIB 64

static int read_level(struct rpc_call *call, enum bdev_raid_level *level)
{
	const char *name = rpc_string(call->params, "raid_level");

	if (!strcasecmp(name, "concat"))
		*level = BDEV_RAID_CONCAT;
	else if (!strcasecmp(name, "raid0") || !strcmp(name, "0"))
		*level = BDEV_RAID_STRIPED;
	else
		return fail(
			&call->error, EINVAL,
			"RAID level '%.32s' is not supported: there are raid0 and concat, with "
			"no redundancy. For that, serve a kernel md array with bdev_aio_create.",
			name);
	return 0;
}

static enum bdev_raid_labels read_labels(json_object *params)
{
	const char *labels = rpc_string(params, "labels");

	if (!strcmp(labels, "overwrite"))
		return BDEV_RAID_LABELS_OVERWRITE;
	if (!strcmp(labels, "unchecked"))
		return BDEV_RAID_LABELS_UNCHECKED;
	return strcmp(labels, "none") ? BDEV_RAID_LABELS_AUTO : BDEV_RAID_LABELS_NONE;
}

/*
 * SPDK's arrays have data where a label would go, and that may look blank. Every configuration
 * that vscsid saves names `labels`, so one that does not may well be SPDK's.
 */
static void default_labels(struct rpc_call *call)
{
	bool like_spdk = call->afterwards || spdk_defaults_apply(call->notes);

	if (!rpc_member(call->params, "labels"))
		rpc_add_string(call->params, "labels",
			       like_spdk && !rpc_bool(call->params, "superblock") ? "none"
										  : "auto");
	json_object_object_del(call->params, "superblock");
}

static int create(struct rpc_call *call)
{
	json_object *names = rpc_member(call->params, "base_bdevs");
	struct bdev *members[BDEV_RAID_MAX_MEMBERS];
	struct bdev_raid_config config = {
		.name = rpc_string(call->params, "name"),
		.strip_kib = rpc_number(call->params, "strip_size_kb") ?: DEFAULT_STRIP_KIB,
		.member_count = rpc_length(names),
		.members = members,
	};
	struct bdev *bdev;

	default_labels(call);
	config.labels = read_labels(call->params);
	if (read_level(call, &config.level))
		return -EINVAL;
	for (size_t i = 0; i < MIN(config.member_count, ARRAY_SIZE(members)); i++) {
		members[i] = bdev_find(json_object_get_string(json_object_array_get_idx(names, i)),
				       &call->error);
		if (!members[i])
			return -ENODEV;
	}
	rpc_uuid(call->params, "uuid", config.uuid);
	bdev = bdev_raid_create(&config, &call->error);
	if (!bdev)
		return -EINVAL;

	rpc_add_number(call->params, "strip_size_kb", config.strip_kib);
	rpc_add_string(call->params, "raid_level",
		       config.level == BDEV_RAID_CONCAT ? "concat" : "raid0");
	/* A saved configuration must assemble this array, and never start another over it. */
	if (config.labels == BDEV_RAID_LABELS_OVERWRITE)
		rpc_add_string(call->params, "labels", "auto");
	/* Nor may what a guest writes where a label would be keep it from loading. */
	if (config.labels == BDEV_RAID_LABELS_NONE)
		rpc_add_string(call->params, "labels", "unchecked");
	device_remember(bdev, call);
	/* For the call that undoes this one if a load fails. */
	rpc_add_bool(call->params, "clear_sb", bdev_raid_is_new(bdev));
	return 0;
}

static int delete_device(struct rpc_call *call)
{
	struct bdev *bdev;

	if (!rpc_bool(call->params, "clear_sb"))
		return device_delete(call, "raid");
	bdev = device_named(call, "name", "raid");
	return bdev ? bdev_raid_dissolve(bdev, &call->error) : -ENODEV;
}

static void add_details(struct bdev *bdev, json_object *params, json_object *to)
{
	struct bdev_raid_extent extent;
	json_object *list;
	unsigned count;

	rpc_add_uuid(to, "uuid", bdev->uuid);
	rpc_add_number(to, "strip_size_kb", rpc_number(params, "strip_size_kb"));
	rpc_add_string(to, "state", "online");
	rpc_add_string(to, "raid_level", rpc_string(params, "raid_level"));
	rpc_add_bool(to, "superblock", bdev_raid_is_labelled(read_labels(params)));
	list = rpc_add_array(to, "base_bdevs_list");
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

static int list_arrays(struct rpc_call *call)
{
	const char *category = rpc_string(call->params, "category");

	call->result = json_object_new_array();
	/* An array exists only while it has all its members. */
	if (strcmp(category, "all") != 0 && strcmp(category, "online") != 0)
		return 0;
	for (struct bdev *bdev = NULL; (bdev = bdev_next(bdev));) {
		if (!strcmp(bdev_driver_name(bdev), "raid")) {
			json_object *entry = rpc_add_object(call->result, NULL);

			rpc_add_string(entry, "name", bdev->name);
			add_details(bdev, device_record(bdev)->params, entry);
		}
	}
	return 0;
}

static void describe(struct bdev *bdev, json_object *params, json_object *specific)
{
	add_details(bdev, params, rpc_add_object(specific, "raid"));
}

static struct device_kind raid_kind = { .driver = "raid", .describe = describe };
DEVICE_KIND_REGISTER(raid_kind)

static const struct rpc_handler raid_handlers[] = {
	{ "bdev_raid_create", create },
	{ "bdev_raid_delete", delete_device },
	{ "bdev_raid_get_bdevs", list_arrays },
};
RPC_REGISTER(raid_handlers)
