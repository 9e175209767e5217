/* Finding stores, their entries and their volumes by the names that calls give. */
#include <stdio.h>
#include <string.h>

#include "config/devices.h"
#include "lvol.h"
#include "vscsi/bdev/identity.h"

/* ---- Stores ---- */

struct lvol_store *store_next(struct lvol_store *previous)
{
	do
		previous = lvol_store_next(previous);
	while (previous && !store_record(previous));
	return previous;
}

struct lvol_store *store_by_name(const char *name)
{
	struct lvol_store *store = NULL;

	while ((store = store_next(store)) && strcmp(store_record(store)->name, name) != 0)
		;
	return store;
}

struct lvol_store *store_by_uuid(const uuid_t uuid)
{
	struct lvol_store *store = NULL;

	while ((store = store_next(store)) && uuid_compare(store_info(store).uuid, uuid))
		;
	return store;
}

struct lvol_store *store_on(const struct bdev *base)
{
	struct lvol_store *store = NULL;

	while ((store = store_next(store)) && store_info(store).base != base)
		;
	return store;
}

/* ---- Their entries ---- */

struct config_entry *store_entry_next(struct config_entry *previous)
{
	do
		previous = entry_next(ENTRY_DEVICES, previous);
	while (previous && strcmp(previous->kind->method, STORE_METHOD) != 0);
	return previous;
}

struct config_entry *store_entry_by_name(const char *name)
{
	char key[LVOL_NAME_BYTES + 1];

	if (strlen(name) >= LVOL_NAME_BYTES)
		return NULL;
	snprintf(key, sizeof(key), "%s/", name);
	return entry_lookup(ENTRY_DEVICES, key);
}

struct config_entry *store_entry_by_uuid(const uuid_t uuid)
{
	for (struct config_entry *entry = NULL; (entry = store_entry_next(entry));) {
		uuid_t declared;

		rpc_uuid(entry->params, "uuid", declared);
		if (uuid_compare(declared, uuid) == 0)
			return entry;
	}
	return NULL;
}

struct config_entry *store_entry(struct lvol_store *store)
{
	const struct store_record *record = store_record(store);

	return record && record->adopted ? store_entry_by_name(record->name) : NULL;
}

/* ---- In calls ---- */

int store_named(struct rpc_call *call, const char *uuid_key, struct named_store *named)
{
	const char *name = rpc_string(call->params, "lvs_name");
	const char *given_uuid = rpc_string(call->params, uuid_key);
	uuid_t uuid;

	if (!name && !given_uuid)
		return fail(&call->error, EINVAL, "Name the store, by lvs_name or by %s.",
			    uuid_key);
	rpc_uuid(call->params, uuid_key, uuid);
	named->store = name ? store_by_name(name) : store_by_uuid(uuid);
	named->entry = name ? store_entry_by_name(name) : store_entry_by_uuid(uuid);
	if (named->entry && named->entry->state == ENTRY_NEW)
		named->entry = NULL;
	if (!named->store && !named->entry)
		return fail(&call->error, ENODEV,
			    "There is no volume store '%.127s'. bdev_lvol_get_lvstores lists them.",
			    name ?: given_uuid);
	if (name && given_uuid &&
	    (named->store ? named->store != store_by_uuid(uuid)
			  : named->entry != store_entry_by_uuid(uuid)))
		return fail(&call->error, EINVAL, "The store '%s' does not have the UUID %s.", name,
			    given_uuid);
	return 0;
}

struct lvol_store *open_store_named(struct rpc_call *call, const char *uuid_key)
{
	struct named_store named;

	if (store_named(call, uuid_key, &named))
		return NULL;
	if (!named.store)
		fail(&call->error, ENODEV, "The volume store '%s' is waiting. %s",
		     rpc_string(named.entry->params, "lvs_name"), entry_reason(named.entry).text);
	return named.store;
}

/* ---- Volumes ---- */

struct volume_alias volume_alias(struct lvol *volume)
{
	struct lvol_info info = volume_info(volume);
	const struct store_record *record = store_record(info.store);
	struct volume_alias alias;

	snprintf(alias.text, sizeof(alias.text), "%s/%s",
		 record ? record->name : store_info(info.store).name, info.name);
	return alias;
}

static struct lvol *find_in(struct lvol_store *store, const char *name)
{
	const char *prefix = store_record(store)->name;
	size_t length = strlen(prefix);
	struct lvol *volume = NULL;
	uuid_t uuid;

	if (!strncmp(name, prefix, length) && name[length] == '/')
		return lvol_find(store, name + length + 1);
	if (uuid_parse(name, uuid))
		return NULL;
	while ((volume = lvol_next(store, volume)) && uuid_compare(volume_info(volume).uuid, uuid))
		;
	return volume;
}

struct lvol *volume_find(const char *name)
{
	struct bdev *bdev = bdev_find(name, NULL);
	struct lvol *volume = bdev ? lvol_of_bdev(bdev) : NULL;

	for (struct lvol_store *store = NULL; !bdev && !volume && (store = store_next(store));)
		volume = find_in(store, name);
	return volume && store_record(volume_info(volume).store) ? volume : NULL;
}

struct lvol *volume_named(struct rpc_call *call, const char *name)
{
	struct lvol *volume = volume_find(name);
	const struct bdev *other = volume ? NULL : device_find(name, &call->error);

	if (other)
		error_set(&call->error, "'%s' is not a volume: its driver is %s.", name,
			  bdev_driver_name(other));
	if (!volume)
		call->error.errnum = ENODEV;
	return volume;
}

int volume_check_unused(const char *name, const struct bdev *bdev, struct error *error)
{
	const struct config_entry *user = disk_first_user(name);
	const struct bdev_holder *holder = bdev ? bdev->holder : NULL;
	const char *shown = bdev ? bdev_shown_name(bdev) : name;

	if (user)
		return fail(error, EBUSY,
			    "'%s' is in use by the entry %s for '%s'. Remove that first, or give "
			    "`force`.",
			    shown, user->kind->method, user->key);
	if (holder)
		return fail(error, EBUSY,
			    "'%s' is in use by %s '%s'. Remove that first, or give `force`.", shown,
			    holder->kind, holder->name);
	return 0;
}
