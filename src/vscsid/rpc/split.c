/* Splits. */
#include <stdio.h>

#include "config/devices.h"
#include "spdk/defaults.h"
#include "vscsi/bdev/split.h"

/* Equal shares of a base that has grown would lie elsewhere, and show guests each other's data. */
static void pin_size(const struct bdev *part, json_object *params)
{
	uint64_t bytes = part->nblocks * part->block_size;

	json_object_object_del(params, "split_size_mb");
	json_object_object_del(params, "split_size_blocks");
	if (bytes % MiB == 0)
		rpc_add_number(params, "split_size_mb", bytes / MiB);
	else
		rpc_add_number(params, "split_size_blocks", part->nblocks);
}

static int prepare(struct rpc_call *call)
{
	if (rpc_number(call->params, "split_size_mb") &&
	    rpc_number(call->params, "split_size_blocks"))
		return fail(&call->error, EINVAL,
			    "Give split_size_mb or split_size_blocks, not both.");
	return 0;
}

static int split_create(struct rpc_call *call)
{
	struct bdev *base = device_named(call, "base_bdev", NULL);
	uint64_t bytes_each = rpc_number(call->params, "split_size_mb") * MiB;
	uint64_t blocks_each = rpc_number(call->params, "split_size_blocks");
	uint32_t count;
	int rc;

	if (!base)
		return -ENODEV;
	blocks_each = blocks_each ?: bytes_each / base->block_size;
	count = spdk_split_count(call, blocks_each ? base->nblocks / blocks_each : 0);
	rpc_add_number(call->params, "split_count", count);
	rc = bdev_split_create(base, count, blocks_each, &call->error);
	if (rc)
		return rc;
	call->result = json_object_new_array();
	for (uint32_t i = 0; i < count; i++) {
		char name[2 * NAME_BYTES];
		struct bdev *part;

		snprintf(name, sizeof(name), "%sp%u", base->name, i);
		part = bdev_find(name, NULL);
		pin_size(part, call->params);
		rpc_add_string(call->result, NULL, name);
	}
	return 0;
}

static int split_delete(struct rpc_call *call)
{
	struct config_entry *entry = entry_find("bdev_split_create", call->params);
	struct bdev *base = device_named(call, "base_bdev", NULL);
	bool has_parts = entry && entry->state == ENTRY_RUNNING;

	entry_remove(entry);
	if (entry && !has_parts)
		return 0;
	return base ? bdev_split_delete(base, &call->error) : -ENODEV;
}

static void describe(struct bdev *bdev, json_object *params, json_object *specific)
{
	json_object *split = rpc_add_object(specific, "split");
	uint64_t offset_blocks = 0;

	rpc_add_string(split, "base_bdev", bdev_partition_base(bdev, &offset_blocks)->name);
	rpc_add_number(split, "offset_blocks", offset_blocks);
}

static const struct entry_kind kinds[] = {
	{
		.method = "bdev_split_create",
		.role = ENTRY_DEVICES,
		.key = "{base_bdev}p#",
		.driver = "split",
		.product = "Split Disk",
		.prepare = prepare,
		.describe = describe,
	},
};
ENTRY_KINDS_REGISTER(kinds)

static const struct rpc_handler handlers[] = {
	{ "bdev_split_create", split_create },
	{ "bdev_split_delete", split_delete },
};
RPC_REGISTER(handlers)
