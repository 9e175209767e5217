#include "identities.h"

#include "private.h"

bool identity_parse(json_object *params, struct bdev_identity *identity)
{
	*identity = (struct bdev_identity){ .can_unmap = rpc_bool(params, "unmap"),
					    .unmap_zeroes = rpc_bool(params, "unmap_zeroes"),
					    .read_only = rpc_bool(params, "readonly") };
	rpc_uuid(params, "uuid", identity->uuid);
	return !uuid_is_null(identity->uuid);
}

void identity_print(const struct bdev_identity *identity, json_object *params)
{
	rpc_add_uuid(params, "uuid", identity->uuid);
	rpc_add_bool(params, "unmap", identity->can_unmap);
	rpc_add_bool(params, "unmap_zeroes", identity->unmap_zeroes);
	rpc_add_bool(params, "readonly", identity->read_only);
}

static struct config_entry *entry_of(const char *name)
{
	json_object *params = json_object_new_object();
	struct config_entry *entry;

	rpc_add_string(params, "name", name);
	entry = entry_find(IDENTITY_METHOD, params);
	json_object_put(params);
	return entry;
}

bool identity_find(const char *name, struct bdev_identity *identity)
{
	const struct config_entry *entry = entry_of(name);

	return entry && identity_parse(entry->params, identity);
}

void identity_declare(const struct bdev *bdev)
{
	struct bdev_identity identity = bdev_get_identity(bdev);
	json_object *params;

	if (!bdev_has_given_identity(bdev))
		return;
	identity_forget(bdev->name);
	params = json_object_new_object();
	rpc_add_string(params, "name", bdev->name);
	identity_print(&identity, params);
	entry_set_state(entry_add(entry_kind_of(IDENTITY_METHOD), params), ENTRY_RUNNING);
	json_object_put(params);
}

void identity_forget(const char *name)
{
	entry_remove(entry_of(name));
}

void identity_note_change(const struct bdev *bdev)
{
	disk_refresh(disk_lookup(bdev->name));
}
