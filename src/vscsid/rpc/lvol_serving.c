/* A store that is served, its entry in the configuration, and the disks of that entry. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/devices.h"
#include "lvol.h"
#include "vscsi/bdev/identity.h"

static const char rest_key; /* for control_wait(): a store is no longer busy */

/* ---- Volumes as disks ---- */

void volume_publish(struct lvol *volume)
{
	struct lvol_info info = volume_info(volume);
	struct config_entry *entry = store_entry(info.store);

	if (info.bdev)
		bdev_set_alias(info.bdev, volume_alias(volume).text);
	if (entry)
		disk_adopt(entry, uuid_text(info.uuid).text, volume_alias(volume).text);
}

/* The configuration may be older than the store. */
static void forget_deleted_volumes(struct config_entry *entry)
{
	for (struct declared_disk *disk = TAILQ_FIRST(&entry->disks), *next; disk; disk = next) {
		next = TAILQ_NEXT(disk, link);
		if (!disk->bdev && !disk_first_user(disk->name) && !volume_find(disk->name))
			disk_disown(disk->name);
	}
}

void store_publish(struct lvol_store *store)
{
	struct config_entry *entry = store_entry(store);

	lvol_store_publish(store);
	for (struct lvol *volume = NULL; (volume = lvol_next(store, volume));)
		volume_publish(volume);
	if (entry)
		forget_deleted_volumes(entry);
}

/* Only a device in the configuration will do, as a forged volume can have any UUID. */
static struct bdev *next_base(struct lvol_store *store, json_object *tried)
{
	for (struct lvol *volume = NULL; (volume = lvol_next(store, volume));) {
		struct lvol_info info = volume_info(volume);
		struct bdev *base = info.external_uuid && !info.external
					    ? bdev_find_by_uuid(info.external_uuid)
					    : NULL;

		if (base && disk_maker(base->name) && !rpc_bool(tried, base->name)) {
			rpc_add_bool(tried, base->name, true);
			return base;
		}
	}
	return NULL;
}

void store_attach_bases(const uuid_t uuid)
{
	json_object *tried = json_object_new_object();
	struct lvol_store *store;
	struct error error;
	struct bdev *base;

	while ((store = store_by_uuid(uuid)) && store_entry(store) &&
	       (base = next_base(store, tried)))
		if (lvol_store_attach_external(store, base, &error))
			log_error("%s: its clones are withheld: %s", uuid_text(uuid).text,
				  error.text);
	json_object_put(tried);
}

/* ---- Serving and closing ---- */

static void drop_record(struct lvol_store *store)
{
	free(store_record(store));
	*lvol_store_tag(store) = NULL;
	control_wake(&rest_key);
}

void store_serve(struct lvol_store *store)
{
	static const struct lvol_watcher watcher = { volume_publish, drop_record };
	struct store_record *record = xalloc(sizeof(*record));

	snprintf(record->name, sizeof(record->name), "%s", store_info(store).name);
	*lvol_store_tag(store) = record;
	lvol_watch(&watcher);
	stores_watch_use();
}

bool store_is_open(const struct lvol_store *wanted)
{
	struct lvol_store *store = NULL;

	while ((store = lvol_store_next(store)) && store != wanted)
		;
	return store;
}

void store_close(struct lvol_store *store)
{
	drop_record(store);
	lvol_store_close(store);
}

int store_destroy(struct lvol_store *store, struct error *error)
{
	drop_record(store);
	return lvol_store_destroy(store, error);
}

struct lvol_store *store_at_rest(const uuid_t uuid)
{
	struct lvol_store *store;

	control_wait(&rest_key, !(store = store_by_uuid(uuid)) || !store_record(store)->busy);
	return store;
}

static void let_guard_end(struct bdev_holder *guard)
{
}

int device_guard(struct bdev *bdev, struct bdev_holder *guard, struct error *error)
{
	*guard = (struct bdev_holder){ .kind = "the search for a volume store on",
				       .name = bdev->name,
				       .evict = let_guard_end,
				       .access = BDEV_LIVE_READER };
	return bdev_hold(bdev, guard, error);
}

/* ---- Adopting a store that has been found ---- */

void store_declare(struct lvol_store *store)
{
	struct lvol_store_info info = store_info(store);
	json_object *params = json_object_new_object();

	rpc_add_string(params, "bdev_name", info.base->name);
	rpc_add_string(params, "lvs_name", info.name);
	rpc_add_uuid(params, "uuid", info.uuid);
	entry_adopt(STORE_METHOD, params);
	json_object_put(params);
	store_record(store)->adopted = true;
	store_publish(store);
}

/* Waits. NULL on failure, after which the store may have gone. */
static struct lvol_store *claim(struct lvol_store *store, struct error *error)
{
	uuid_t uuid;
	int rc;

	uuid_copy(uuid, store_info(store).uuid);
	store_record(store)->busy = true;
	rc = lvol_store_claim(store, error);
	store = store_by_uuid(uuid);
	if (store)
		store_record(store)->busy = false;
	else if (!rc)
		rc = fail(error, ENODEV, "The store's device has been deleted.");
	control_wake(&rest_key);
	if (rc == -EACCES)
		fail(error, EACCES,
		     "%s If that one has stopped, call " STORE_METHOD " with take_over.",
		     error->text);
	return rc ? NULL : store;
}

/* Something has written to its device since it was found. */
static void find_again(const uuid_t uuid)
{
	struct lvol_store *store = store_by_uuid(uuid);
	char name[NAME_BYTES];
	struct bdev *base;

	if (!store || store_record(store)->adopted)
		return;
	memcpy(name, store_info(store).base->name, sizeof(name));
	store_close(store);
	base = bdev_find(name, NULL);
	if (base)
		examine_now(base);
}

static int adopt(const uuid_t uuid, struct error *error)
{
	struct lvol_store *store = store_at_rest(uuid);

	if (!store)
		return fail(error, ENODEV, "The volume store is no longer there.");
	if (store_record(store)->adopted)
		return 0;
	if (disk_check_stackable(store_info(store).base->name, error) ||
	    !(store = claim(store, error)))
		return -error->errnum;
	if (store_entry_by_name(store_record(store)->name) ||
	    !disk_maker(store_info(store).base->name)) {
		store_close(store);
		return fail(error, EBUSY, "Another call has taken the store's name or its device.");
	}
	log_notice("%s: this volume store is now in use, and in the configuration",
		   store_record(store)->name);
	store_declare(store);
	store_attach_bases(uuid);
	return 0;
}

struct lvol_store *store_adopt(struct lvol_store *store, struct error *error)
{
	uuid_t uuid;
	int rc;

	uuid_copy(uuid, store_info(store).uuid);
	rc = adopt(uuid, error);
	if (rc == -ESTALE) {
		find_again(uuid);
		rc = adopt(uuid, error);
	}
	store = rc ? NULL : store_by_uuid(uuid);
	if (!rc && !store)
		fail(error, ENODEV, "The volume store is no longer there.");
	return store;
}

/* ---- Opening the store that an entry names ---- */

static int check_label(struct rpc_call *call, const struct lvol_label *label)
{
	const char *device = rpc_string(call->params, "bdev_name");
	const char *name = rpc_string(call->params, "lvs_name");
	uuid_t wanted;

	rpc_uuid(call->params, "uuid", wanted);
	if (uuid_is_null(wanted) ? strcmp(name, label->name) != 0
				 : uuid_compare(wanted, label->uuid))
		return fail(&call->error, EMEDIUMTYPE,
			    "'%s' holds another volume store: '%s', with the UUID %s.", device,
			    label->name, uuid_text(label->uuid).text);
	return 0;
}

static int check_no_twin(struct rpc_call *call, const struct lvol_label *label)
{
	const struct config_entry *own = store_entry_by_name(rpc_string(call->params, "lvs_name"));
	const struct config_entry *entries[] = { store_entry_by_name(label->name),
						 store_entry_by_uuid(label->uuid) };
	struct lvol_store *stores[] = { store_by_name(label->name), store_by_uuid(label->uuid) };

	if (own && own->state == ENTRY_RUNNING)
		return fail(&call->error, EEXIST, "A volume store named '%s' is open already.",
			    rpc_string(own->params, "lvs_name"));
	for (size_t i = 0; i < ARRAY_SIZE(entries); i++)
		if ((entries[i] && entries[i] != own) ||
		    (stores[i] && store_record(stores[i])->adopted))
			return fail(&call->error, EEXIST,
				    "A volume store with the %s of '%s' exists already.",
				    i ? "UUID" : "name", label->name);
	return 0;
}

static int serve_for_entry(struct rpc_call *call, struct lvol_store *store)
{
	struct config_entry *entry = store_entry_by_name(rpc_string(call->params, "lvs_name"));
	struct lvol_store_info info = store_info(store);
	uuid_t uuid;

	uuid_copy(uuid, info.uuid);
	rpc_add_string(call->params, "lvs_name", info.name);
	rpc_add_uuid(call->params, "uuid", uuid);
	json_object_object_del(call->params, "take_over");
	if (entry)
		entry_amend(entry, call->params);
	store_serve(store);
	store_record(store)->adopted = true;
	store_publish(store);
	store_attach_bases(uuid);
	return 0;
}

static int open_on(struct rpc_call *call, struct bdev *base)
{
	struct error *error = &call->error;
	struct lvol_store *store;
	struct lvol_label label;
	int rc = lvol_probe(base, &label, error);

	rc = rc ?: check_label(call, &label) ?: check_no_twin(call, &label);
	if (!rc && rpc_bool(call->params, "take_over"))
		rc = lvol_store_take_over(base, error);
	if (rc)
		return rc;
	store = lvol_store_open(base, rpc_bool(call->params, "salvage"), error);
	if (!store)
		return -EINVAL;
	rc = lvol_store_claim(store, error);
	if (!store_is_open(store) || (!rc && !store_make_way(store)))
		return rc ?: fail(error, ENODEV, "'%s' has been deleted.", base->name);
	rc = rc ?: check_no_twin(call, &label);
	if (!rc)
		return serve_for_entry(call, store);
	lvol_store_close(store);
	return rc;
}

static int open_store(struct rpc_call *call)
{
	struct bdev *base = device_named(call, "bdev_name", NULL);
	struct bdev_holder guard;
	int rc;

	if (!base)
		return -ENODEV;
	rc = device_guard(base, &guard, &call->error);
	rc = rc ?: open_on(call, base);
	bdev_release_holder(base, &guard);
	return rc;
}

/* ---- The kind of entry ---- */

static int prepare(struct rpc_call *call)
{
	const char *name = rpc_string(call->params, "lvs_name");

	if (strlen(name) >= LVOL_NAME_BYTES)
		return fail(&call->error, EINVAL, "The name of a store has at most %d bytes.",
			    LVOL_NAME_BYTES - 1);
	store_note_bases(call->params);
	return name_check("volume store", name, &call->error);
}

/* A store on a RAM disk ends with the daemon, so no later one should wait for it. */
static bool outlasts_daemon(json_object *params)
{
	const struct bdev *base = bdev_find(rpc_string(params, "bdev_name"), NULL);

	return !base || !base->ephemeral;
}

static void rescan(json_object *params)
{
	struct lvol_store *store = store_by_name(rpc_string(params, "lvs_name"));

	if (store)
		lvol_store_publish(store);
}

static const char *why_missing(const char *disk)
{
	struct lvol *volume = volume_find(disk);

	return volume ? volume_info(volume).fault : NULL;
}

static const struct entry_kind kinds[] = {
	{
		.method = STORE_METHOD,
		.role = ENTRY_DEVICES,
		.key = "{lvs_name}/",
		.driver = "lvol",
		.product = "Logical Volume",
		.opens_storage = true,
		.finds_disks = true,
		.prepare = prepare,
		.tidy = outlasts_daemon,
		.rescan = rescan,
		.why_missing = why_missing,
		.describe = volume_describe,
		.stop = stores_stop_watching,
	},
};
ENTRY_KINDS_REGISTER(kinds)

static const struct rpc_handler handlers[] = {
	{ STORE_METHOD, open_store },
};
RPC_REGISTER(handlers)
