/* Files and kernel block devices, through Linux AIO or io_uring. */
#include <stdlib.h>
#include <string.h>

#include "config/config.h"
#include "config/devices.h"
#include "host/paths.h"
#include "vscsi/bdev/file.h"

static int prepare(struct rpc_call *call)
{
	char *path = path_absolute(rpc_string(call->params, "filename"));

	rpc_add_string(call->params, "filename", path);
	free(path);
	return 0;
}

/* Whether another entry, without `shared`, is opening the file at this moment. */
static bool is_being_claimed(const struct bdev_file_config *config)
{
	for (struct config_entry *entry = NULL; (entry = entry_next(ENTRY_DEVICES, entry));)
		if (entry->attempt && entry->kind->prepare == prepare &&
		    strcmp(entry->key, config->name) != 0 && !rpc_bool(entry->params, "shared") &&
		    strcmp(rpc_string(entry->params, "filename"), config->path) == 0)
			return true;
	return false;
}

static int create(struct rpc_call *call, enum bdev_file_engine engine)
{
	struct bdev_file_config config = {
		.name = rpc_string(call->params, "name"),
		.path = rpc_string(call->params, "filename"),
		.engine = engine,
		.block_size = rpc_number(call->params, "block_size"),
		.read_only = rpc_bool(call->params, "readonly"),
		.shared = rpc_bool(call->params, "shared"),
		.raw = rpc_member(call->params, "format") || config_is_source_of(call),
	};
	struct bdev *bdev;

	rpc_uuid(call->params, "uuid", config.uuid);
	/* Entries start side by side, and one that shares would shut out one that does not. */
	if (config.shared)
		control_wait(&rpc_wait_key, !is_being_claimed(&config) || rpc_is_stopping());
	bdev = bdev_file_create(&config, &call->error);
	/* A guest may write an image header, so the saved call turns the format check off. */
	rpc_add_string(call->params, "format", "raw");
	if (bdev)
		rpc_add_number(call->params, "block_size", bdev->block_size);
	return device_created(bdev, call);
}

static int rescan(struct rpc_call *call, const char *driver)
{
	struct bdev *bdev = device_named(call, "name", driver);

	return bdev ? bdev_file_rescan(bdev, &call->error) : -ENODEV;
}

static int aio_create(struct rpc_call *call)
{
	return create(call, BDEV_FILE_AIO);
}

static int aio_rescan(struct rpc_call *call)
{
	return rescan(call, "aio");
}

static int aio_delete(struct rpc_call *call)
{
	return device_delete(call, "aio");
}

static int uring_create(struct rpc_call *call)
{
	return create(call, BDEV_FILE_URING);
}

static int uring_rescan(struct rpc_call *call)
{
	return rescan(call, "uring");
}

static int uring_delete(struct rpc_call *call)
{
	return device_delete(call, "uring");
}

static void describe(struct bdev *bdev, json_object *params, json_object *specific)
{
	json_object *file = rpc_add_object(specific, bdev_driver_name(bdev));

	rpc_add_string(file, "filename", rpc_string(params, "filename"));
	rpc_add_bool(file, "readonly", bdev->read_only);
	rpc_add_bool(file, "fallocate", bdev->can_unmap);
	rpc_add_bool(file, "shared", rpc_bool(params, "shared"));
}

static const struct entry_kind kinds[] = {
	{
		.method = "bdev_aio_create",
		.role = ENTRY_DEVICES,
		.key = "{name}",
		.driver = "aio",
		.product = "AIO disk",
		.opens_storage = true,
		.prepare = prepare,
		.describe = describe,
	},
	{
		.method = "bdev_uring_create",
		.role = ENTRY_DEVICES,
		.key = "{name}",
		.driver = "uring",
		.product = "URING bdev",
		.opens_storage = true,
		.prepare = prepare,
		.describe = describe,
	},
};
ENTRY_KINDS_REGISTER(kinds)

static const struct rpc_handler handlers[] = {
	{ "bdev_aio_create", aio_create },     { "bdev_aio_rescan", aio_rescan },
	{ "bdev_aio_delete", aio_delete },     { "bdev_uring_create", uring_create },
	{ "bdev_uring_rescan", uring_rescan }, { "bdev_uring_delete", uring_delete },
};
RPC_REGISTER(handlers)
