/* Moving a disk, and the entry that keeps its identity on its new device. */
#include <string.h>

#include "config/config.h"
#include "config/devices.h"
#include "config/identities.h"
#include "config/moves.h"
#include "crypto.h"
#include "job.h"

static int start_move(struct rpc_call *call)
{
	struct bdev_move_config config = { .from = device_named(call, "name", NULL),
					   .bytes_per_s = job_rate_of(call),
					   .unshared = rpc_bool(call->params, "force"),
					   .overwrite = rpc_bool(call->params, "overwrite"),
					   .hooks = config_move_hooks() };
	uint64_t id = 0;
	int rc;

	if (call->afterwards)
		return fail(&call->error, EINVAL,
			    "A configuration cannot start a move, as it would repeat that.");
	config.to = config.from ? device_named(call, "destination", NULL) : NULL;
	if (!config.to)
		return -ENODEV;
	rc = crypto_check_copy(call, config.from, config.to)
		     ?: bdev_move_start(&config, &id, &call->error);
	if (rc == 0)
		call->result = json_object_new_uint64(id);
	return rc;
}

static void note_undo(struct rpc_call *call, const char *name)
{
	json_object *params = rpc_add_call(call->undo, IDENTITY_METHOD);
	struct bdev_identity before;

	rpc_add_string(params, "name", name);
	if (identity_find(name, &before))
		identity_print(&before, params);
}

/* A device that is made later finds the entry by itself. */
static int set_identity(struct rpc_call *call)
{
	const char *name = rpc_string(call->params, "name");
	struct bdev *bdev = bdev_find(name, NULL);
	struct bdev_identity wanted, current;
	bool is_given = identity_parse(call->params, &wanted);
	int rc = name_check("block device", name, &call->error);

	if (rc == 0 && bdev && (!is_given || call->undo || strcmp(bdev->name, name) != 0))
		rc = fail(&call->error, EBUSY,
			  "'%s' is running, so this call needs its own name and a UUID, and cannot "
			  "be part of a load.",
			  bdev->name);
	if (rc == 0 && call->undo)
		note_undo(call, name);
	if (rc || !bdev)
		return rc;
	current = bdev_get_identity(bdev);
	if (memcmp(&current, &wanted, sizeof(wanted)) != 0)
		rc = disk_check_uuid(name, wanted.uuid, &call->error)
			     ?: bdev_set_identity(bdev, &wanted, &call->error);
	identity_note_change(bdev);
	return rc;
}

static bool has_uuid(json_object *params)
{
	return rpc_member(params, "uuid");
}

static const struct entry_kind kinds[] = {
	{ .method = IDENTITY_METHOD,
	  .role = ENTRY_OPTIONS,
	  .key = "{name}/identity",
	  .tidy = has_uuid },
};
ENTRY_KINDS_REGISTER(kinds)

static const struct rpc_handler handlers[] = {
	{ "bdev_move_start", start_move },
	{ IDENTITY_METHOD, set_identity },
};
RPC_REGISTER(handlers)
