/* Making, changing, checking and deleting volume stores. */
#include <stdio.h>
#include <string.h>

#include "config/config.h"
#include "config/devices.h"
#include "lvol.h"
#include "vscsi/bdev/signature.h"

enum lvol_clear_method clear_method_of(json_object *params)
{
	const char *method = rpc_string(params, "clear_method");

	if (!method)
		return LVOL_CLEAR_DEFAULT;
	if (!strcmp(method, "none"))
		return LVOL_CLEAR_NONE;
	return strcmp(method, "unmap") ? LVOL_CLEAR_WRITE_ZEROES : LVOL_CLEAR_UNMAP;
}

void keep_removals(void)
{
	struct error error; /* the end of the call tries again, and reports it */

	WITHOUT_CONTROL_LOCK(config_keep(&error));
}

/* ---- Making one ---- */

static int check_blank(struct bdev *base, struct error *error)
{
	struct bdev_signature found;
	struct lvol_label label;
	int rc = bdev_find_signature(base, &found, error);

	if (!rc && (!found.text[0] || !strcmp(found.text, LVOL_SIGNATURE)) &&
	    lvol_probe(base, &label, error) == 0)
		return fail(error, EEXIST,
			    "'%s' holds the volume store '%s'. To destroy that, give `force`.",
			    base->name, label.name);
	if (!rc && found.text[0])
		return fail(error, EEXIST, "'%s' holds %s. To destroy that, give `force`.",
			    base->name, found.text);
	return rc;
}

static int create_on(struct rpc_call *call, struct bdev *base)
{
	struct lvol_store_config config = { .name = rpc_string(call->params, "lvs_name"),
					    .cluster_bytes = rpc_number(call->params, "cluster_sz"),
					    .max_volumes = rpc_number(call->params, "max_volumes"),
					    .clear_method = clear_method_of(call->params) };
	int rc = rpc_bool(call->params, "force") ? 0 : check_blank(base, &call->error);
	struct lvol_store *store = rc ? NULL : lvol_store_create(base, &config, &call->error);

	if (!store)
		return rc ?: -EINVAL;
	stores_note_device(base);
	if (!store_make_way(store))
		return fail(&call->error, ENODEV, "'%s' has been deleted.", base->name);
	if (store_entry_by_name(config.name) || !disk_maker(base->name)) {
		lvol_store_close(store);
		return fail(&call->error, EBUSY,
			    "Another call has taken the store's name or its device.");
	}
	store_serve(store);
	store_declare(store);
	call->result = json_object_new_string(uuid_text(store_info(store).uuid).text);
	return 0;
}

static int create(struct rpc_call *call)
{
	const char *name = rpc_string(call->params, "lvs_name");
	struct bdev *base = device_named(call, "bdev_name", NULL);
	struct bdev_holder guard;
	int rc;

	if (!base)
		return -ENODEV;
	if (device_has_user(base))
		return fail(&call->error, EBUSY, "'%s' is in use by %s '%s'. Remove that first.",
			    base->name, base->holder->kind, base->holder->name);
	rc = device_check_unused(base, &call->error)
		     ?: disk_check_stackable(base->name, &call->error);
	rc = rc ?: store_reserve_name(name, base, &call->error);
	if (rc)
		return rc;
	rc = device_guard(base, &guard, &call->error) ?: create_on(call, base);
	bdev_release_holder(base, &guard);
	store_release_name(name);
	return rc;
}

/* ---- Changing one ---- */

void store_amend_entry(struct config_entry *entry, const char *key, json_object *value)
{
	json_object *params = json_object_new_object();

	rpc_add_copies(params, entry->params);
	rpc_add(params, key, json_object_get(value));
	entry_amend(entry, params);
	json_object_put(params);
}

/* If another call has taken the new name, the store is served under its old one for now. */
static void follow_name(const uuid_t uuid, json_object *new_name)
{
	struct lvol_store *store = store_by_uuid(uuid);
	struct config_entry *entry = store ? store_entry(store) : NULL;
	const char *name = json_object_get_string(new_name);

	if (!entry || store_entry_by_name(name))
		return;
	store_amend_entry(entry, "lvs_name", new_name);
	snprintf(store_record(store)->name, LVOL_NAME_BYTES, "%s", name);
	store_publish(store);
}

static int rename_store(struct rpc_call *call)
{
	const char *name = rpc_string(call->params, "new_name");
	struct lvol_store *store;
	uuid_t uuid;
	int rc;

	rpc_add_string(call->params, "lvs_name", rpc_string(call->params, "old_name"));
	store = store_to_change(call);
	json_object_object_del(call->params, "lvs_name");
	if (!store || !strcmp(store_record(store)->name, name))
		return store ? 0 : -EINVAL;
	uuid_copy(uuid, store_info(store).uuid);
	if (store_reserve_name(name, NULL, &call->error))
		return -EEXIST;
	rc = lvol_store_rename(store, name, &call->error);
	if (!rc)
		follow_name(uuid, rpc_member(call->params, "new_name"));
	store_release_name(name);
	return rc;
}

static int grow(struct rpc_call *call)
{
	struct lvol_store *store = store_to_change(call);

	return store ? lvol_store_grow(store, &call->error) : -EINVAL;
}

static int set_threshold(struct rpc_call *call)
{
	struct named_store named;

	if (store_named(call, "uuid", &named) || (named.store && !store_to_change(call)) ||
	    store_named(call, "uuid", &named))
		return -EINVAL;
	if (!named.entry)
		return fail(&call->error, ENODEV, "The volume store is being closed.");
	store_amend_entry(named.entry, "warn_percent", rpc_member(call->params, "warn_percent"));
	return 0;
}

/* ---- Closing and deleting ---- */

static int remove_entry(struct rpc_call *call, struct config_entry *entry)
{
	const struct declared_disk *disk;

	if (!entry)
		return 0;
	TAILQ_FOREACH(disk, &entry->disks, link)
		if (!rpc_bool(call->params, "force") &&
		    volume_check_unused(disk->name, disk->bdev, &call->error))
			return -EBUSY;
	entry_remove(entry);
	return 0;
}

static int close_store(struct rpc_call *call)
{
	struct named_store named;
	int rc = store_named(call, "uuid", &named);

	if (!rc && named.store && store_record(named.store)->busy)
		return fail(&call->error, EBUSY, "Another call is opening or deleting the store.");
	rc = rc ?: remove_entry(call, named.entry);
	if (!rc && named.store)
		store_close(named.store);
	return rc;
}

static int delete_store(struct rpc_call *call)
{
	struct named_store named;
	struct lvol_store *store;
	uuid_t uuid;

	if (store_named(call, "uuid", &named))
		return -EINVAL;
	if (!named.store)
		return remove_entry(call, named.entry);
	store = store_to_change(call);
	if (store && store_info(store).read_only)
		return fail(&call->error, EROFS, "The store is read-only. Close it instead.");
	if (!store || remove_entry(call, store_entry(store)))
		return -EINVAL;
	uuid_copy(uuid, store_info(store).uuid);
	store_record(store)->busy = true;
	keep_removals();
	store = store_by_uuid(uuid);
	if (!store)
		return fail(&call->error, ENODEV, "The store's device has been deleted.");
	return store_destroy(store, &call->error);
}

/* ---- Checking ---- */

struct report {
	struct lvol_check check;
	json_object *findings;
};

static void add_finding(struct lvol_check *check, bool is_error, const char *text)
{
	json_object *finding =
		rpc_add_object(container_of(check, struct report, check)->findings, NULL);

	rpc_add_string(finding, "severity", is_error ? "error" : "warning");
	rpc_add_string(finding, "text", text);
}

static struct bdev *device_to_check(struct rpc_call *call)
{
	const char *name = rpc_string(call->params, "bdev_name");
	struct named_store named;

	if (name && (rpc_member(call->params, "uuid") || rpc_member(call->params, "lvs_name"))) {
		fail(&call->error, EINVAL, "Name the store or its device, not both.");
		return NULL;
	}
	if (!name && store_named(call, "uuid", &named))
		return NULL;
	if (!name && named.store)
		return store_info(named.store).base;
	return device_find(name ?: rpc_string(named.entry->params, "bdev_name"), &call->error);
}

static int check(struct rpc_call *call)
{
	struct report report = { .check.found = add_finding };
	struct bdev *base = device_to_check(call);
	int rc;

	if (!base)
		return -EINVAL;
	call->result = json_object_new_object();
	rpc_add_string(call->result, "base_bdev", base->name);
	report.findings = rpc_add_array(call->result, "findings");
	rc = lvol_check(base, &report.check, &call->error);
	rpc_add_uuid(call->result, "uuid", report.check.label.uuid);
	rpc_add_string(call->result, "name", report.check.label.name);
	rpc_add_number(call->result, "errors", report.check.errors);
	rpc_add_number(call->result, "warnings", report.check.warnings);
	rpc_add_number(call->result, "volumes", report.check.volumes);
	rpc_add_number(call->result, "total_data_clusters", report.check.total_clusters);
	rpc_add_number(call->result, "used_clusters", report.check.used_clusters);
	return rc;
}

static int repair(struct rpc_call *call)
{
	struct lvol_store *store = store_to_change(call);

	return store ? lvol_store_repair(store, &call->error) : -EINVAL;
}

static const struct rpc_handler handlers[] = {
	{ "bdev_lvol_create_lvstore", create },	    { "bdev_lvol_rename_lvstore", rename_store },
	{ "bdev_lvol_grow_lvstore", grow },	    { "bdev_lvol_set_threshold", set_threshold },
	{ "bdev_lvol_close_lvstore", close_store }, { "bdev_lvol_delete_lvstore", delete_store },
	{ "bdev_lvol_check_lvstore", check },	    { "bdev_lvol_repair_lvstore", repair },
};
RPC_REGISTER(handlers)
