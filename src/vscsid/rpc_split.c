/* Splits. */
#include <stdio.h>

#include "devices.h"

static int split_create(struct rpc_call *call)
{
	struct bdev *base = device_named(call, "base_bdev", NULL);
	uint64_t bytes_each = rpc_number(call->params, "split_size_mb") * MiB;
	uint32_t count = rpc_number(call->params, "split_count");
	int rc;

	if (!base)
		return -ENODEV;
	rc = bdev_split_create(base, count, bytes_each / base->block_size, &call->error);
	if (rc)
		return rc;
	call->result = json_object_new_array();
	for (uint32_t i = 0; i < count; i++) {
		char name[2 * NAME_BYTES];

		snprintf(name, sizeof(name), "%sp%u", base->name, i);
		device_remember(bdev_find(name, NULL), call);
		rpc_add_string(call->result, NULL, name);
	}
	return 0;
}

static int split_delete(struct rpc_call *call)
{
	struct bdev *base = device_named(call, "base_bdev", NULL);

	return base ? bdev_split_delete(base, &call->error) : -ENODEV;
}

static void describe(struct bdev *bdev, json_object *params, json_object *specific)
{
	json_object *split = rpc_add_object(specific, "split");
	uint64_t offset_blocks = 0;

	rpc_add_string(split, "base_bdev", bdev_split_base(bdev, &offset_blocks)->name);
	rpc_add_number(split, "offset_blocks", offset_blocks);
}

static struct device_kind split_kind = { .driver = "split", .describe = describe };
DEVICE_KIND_REGISTER(split_kind)

static const struct rpc_handler handlers[] = {
	{ "bdev_split_create", split_create },
	{ "bdev_split_delete", split_delete },
};
RPC_REGISTER(handlers)
