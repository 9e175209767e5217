/*
 * The devices that a store's clones are based on. Its entry lists them, so that nothing changes
 * them while the store is waiting, or before it has attached them.
 */
#include <string.h>

#include "lvol.h"
#include "vscsi/bdev/identity.h"

#define BASES "clone_bases"

static json_object *ever_listed; /* as keys, so that other devices need no search of all entries */

void store_note_bases(json_object *params)
{
	ever_listed = ever_listed ?: json_object_new_object();
	RPC_FOREACH(item, rpc_member(params, BASES)) {
		rpc_add_bool(ever_listed, json_object_get_string(item), true);
	}
}

static bool includes(json_object *uuids, const uuid_t uuid)
{
	RPC_FOREACH(item, uuids) {
		if (!strcmp(json_object_get_string(item), uuid_text(uuid).text))
			return true;
	}
	return false;
}

static void list_bases(struct lvol_store *store, struct config_entry *entry)
{
	json_object *listed = rpc_member(entry->params, BASES), *bases = json_object_new_array();

	for (struct lvol *volume = NULL; (volume = lvol_next(store, volume));) {
		const unsigned char *uuid = volume_info(volume).external_uuid;

		if (uuid && !includes(bases, uuid))
			rpc_add_uuid(bases, NULL, uuid);
	}
	if (listed ? !json_object_equal(listed, bases) : rpc_length(bases) > 0)
		store_amend_entry(entry, BASES, bases);
	store_note_bases(entry->params);
	json_object_put(bases);
}

void stores_list_bases(void)
{
	for (struct lvol_store *store = NULL; (store = store_next(store));)
		if (store_entry(store) && store_entry(store)->state == ENTRY_RUNNING)
			list_bases(store, store_entry(store));
}

static struct config_entry *find_store_based_on(const struct bdev *bdev)
{
	struct config_entry *entry = NULL;

	while ((entry = store_entry_next(entry)) &&
	       !includes(rpc_member(entry->params, BASES), bdev->uuid))
		;
	return entry;
}

static int check_writer(const struct bdev *bdev, struct error *error)
{
	const struct config_entry *entry;

	if (!rpc_bool(ever_listed, uuid_text(bdev->uuid).text))
		return 0;
	stores_list_bases(); /* an inflation may have ended since the last call */
	entry = find_store_based_on(bdev);
	if (!entry)
		return 0;
	return fail(error, EBUSY,
		    "'%s' is the base of clones in the volume store '%s', which a write would "
		    "change. Delete them, or close the store.",
		    bdev_shown_name(bdev), rpc_string(entry->params, "lvs_name"));
}

__attribute__((constructor)) static void register_check(void)
{
	bdev_check_writers_with(check_writer);
}
