/* RAM and null disks. */

#include "vscsi/bdev/memory.h"
#include "config/config.h"
#include "config/devices.h"

static struct name_series default_names = { "Malloc", 0 };

static struct bdev_memory_config read_config(json_object *params)
{
	struct bdev_memory_config config = {
		.name = rpc_string(params, "name"),
		.nblocks = rpc_number(params, "num_blocks"),
		.block_size = rpc_number(params, "block_size"),
		.physical_block_size = rpc_number(params, "physical_block_size"),
		.pi_type = rpc_number(params, "dif_type"),
	};

	rpc_uuid(params, "uuid", config.uuid);
	return config;
}

static int prepare_malloc(struct rpc_call *call)
{
	device_choose_name(call, &default_names);
	return 0;
}

static int malloc_create(struct rpc_call *call)
{
	struct bdev_memory_config config = read_config(call->params);
	struct bdev *bdev;

	if (!config.pi_type != !rpc_number(call->params, "md_size"))
		return fail(&call->error, EINVAL,
			    "Protection information needs both md_size 8 and dif_type 1 or 3. Give "
			    "both, or neither.");
	if (config.pi_type && rpc_bool(call->params, "md_interleave"))
		return fail(&call->error, EINVAL,
			    "Protection information is kept apart from the data. Leave "
			    "md_interleave out.");
	/* A saved call has a UUID. Its disk was accepted once, and must start again. */
	config.overcommit = rpc_bool(call->params, "overcommit") ||
			    (config_is_source_of(call) && !uuid_is_null(config.uuid));
	bdev = bdev_malloc_create(&config, &call->error);
	if (bdev)
		name_series_skip_taken(&default_names);
	return device_created(bdev, call);
}

static int malloc_delete(struct rpc_call *call)
{
	return device_delete(call, "malloc");
}

static int null_create(struct rpc_call *call)
{
	struct bdev_memory_config config = read_config(call->params);

	return device_created(bdev_null_create(&config, &call->error), call);
}

static int null_resize(struct rpc_call *call)
{
	struct bdev *bdev = device_named(call, "name", "null");
	uint64_t bytes = rpc_number(call->params, "new_size") * MiB;

	return bdev ? bdev_null_resize(bdev, bytes / bdev->block_size, &call->error) : -ENODEV;
}

static int null_delete(struct rpc_call *call)
{
	return device_delete(call, "null");
}

static void refresh_size(struct bdev *bdev, json_object *params)
{
	rpc_add_number(params, "num_blocks", bdev->nblocks);
}

static const struct entry_kind kinds[] = {
	{
		.method = "bdev_malloc_create",
		.role = ENTRY_DEVICES,
		.key = "{name}",
		.driver = "malloc",
		.product = "Malloc disk",
		.prepare = prepare_malloc,
	},
	{
		.method = "bdev_null_create",
		.role = ENTRY_DEVICES,
		.key = "{name}",
		.driver = "null",
		.product = "Null disk",
		.refresh = refresh_size,
	},
};
ENTRY_KINDS_REGISTER(kinds)

static const struct rpc_handler handlers[] = {
	{ "bdev_malloc_create", malloc_create }, { "bdev_malloc_delete", malloc_delete },
	{ "bdev_null_create", null_create },	 { "bdev_null_resize", null_resize },
	{ "bdev_null_delete", null_delete },
};
RPC_REGISTER(handlers)
