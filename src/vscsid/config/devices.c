#include "devices.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "private.h"
#include "vscsi/bdev/identity.h"
#include "vscsi/bdev/job.h"

static SLIST_HEAD(, device_setting) settings;

void device_setting_register(struct device_setting *setting)
{
	SLIST_INSERT_HEAD(&settings, setting, link);
}

static const struct entry_kind *kind_of(const struct bdev *bdev)
{
	const struct entry_kind *kind;

	for (size_t i = 0; (kind = entry_kind_at(i)); i++)
		if (kind->driver && !strcmp(kind->driver, bdev_driver_name(bdev)))
			break;
	return kind;
}

struct device_record *device_record(struct bdev *bdev)
{
	struct device_record *record = bdev->tag ?: xalloc(sizeof(*record));

	record->bdev = bdev;
	bdev->tag = record;
	return record;
}

void device_set_params(struct bdev *bdev, json_object *params)
{
	struct device_record *record = device_record(bdev);

	json_object_put(record->params);
	record->params = json_object_get(params);
}

void device_forget(struct bdev *bdev)
{
	struct device_record *record = device_record(bdev);
	const struct device_setting *setting;

	SLIST_FOREACH(setting, &settings, link)
		if (setting->forget)
			setting->forget(bdev);
	json_object_put(record->params);
	json_object_put(record->histogram_params);
	free(record);
	bdev->tag = NULL;
}

void devices_begin_stop(void)
{
	const struct entry_kind *kind;

	for (size_t i = 0; (kind = entry_kind_at(i)); i++)
		if (kind->begin_stop)
			kind->begin_stop();
}

bool devices_stop(void)
{
	const struct entry_kind *kind;
	bool safe;

	jobs_stop_all();
	safe = bdev_delete_all();
	for (size_t i = 0; (kind = entry_kind_at(i)); i++)
		if (kind->stop)
			safe &= kind->stop();
	return safe;
}

void device_pin_identity(struct bdev *bdev, struct rpc_call *call)
{
	if (rpc_declared_param(call->method, "name"))
		rpc_add_string(call->params, "name", bdev->name);
	if (rpc_declared_param(call->method, "uuid"))
		rpc_add_uuid(call->params, "uuid", bdev_own_uuid(bdev));
}

int device_created(struct bdev *bdev, struct rpc_call *call)
{
	if (!bdev)
		return bdev_find(rpc_string(call->params, "name") ?: "", NULL) ? -EEXIST : -EINVAL;
	device_pin_identity(bdev, call);
	call->result = json_object_new_string(bdev->name);
	return 0;
}

void name_series_skip_taken(struct name_series *series)
{
	char name[NAME_BYTES];

	for (;; series->number++) {
		snprintf(name, sizeof(name), "%s%u", series->stem, series->number);
		if (!disk_name_is_taken(name))
			return;
	}
}

void device_choose_name(struct rpc_call *call, struct name_series *series)
{
	name_series_skip_taken(series);
	if (!rpc_member(call->params, "name"))
		rpc_add_format(call->params, "name", "%s%u", series->stem, series->number);
}

/* Its letters and digits, in lower case. Anything beyond ASCII is left out. */
static void skeleton_of(const char *name, char skeleton[NAME_BYTES])
{
	for (size_t left = NAME_BYTES - 1; *name && left; name++, left--) {
		/* An accent may follow its letter, as a combining mark. */
		bool accented = (uint8_t)name[1] == 0xcc;

		if (isalnum((unsigned char)*name) && !accented)
			*skeleton++ = (char)tolower((unsigned char)*name);
	}
	*skeleton = '\0';
}

static bool suggest_volume(const char *name, struct error *error)
{
	for (struct bdev *bdev = NULL; (bdev = bdev_next(bdev));)
		if (bdev->alias && !strcmp(strchr(bdev->alias, '/') + 1, name)) {
			error_set(error,
				  "There is no block device named '%s'. Name a volume with its "
				  "store, as in '%s'.",
				  name, bdev->alias);
			return true;
		}
	return false;
}

/* Names are compared byte by byte, so two that look the same may differ. */
static void suggest_look_alike(const char *name, struct error *error)
{
	char wanted[NAME_BYTES], candidate[NAME_BYTES];

	skeleton_of(name, wanted);
	for (struct bdev *bdev = NULL; *wanted && (bdev = bdev_next(bdev));) {
		skeleton_of(bdev->name, candidate);
		if (!strcmp(wanted, candidate) && strcmp(name, bdev->name) != 0) {
			error_set(error,
				  "There is no block device named '%.127s'. '%s' differs only in "
				  "case, spaces, signs or accents: copy that name.",
				  name, bdev->name);
			return;
		}
	}
}

static bool check_driver(struct rpc_call *call, const char *name, const char *actual,
			 const char *wanted)
{
	if (!wanted || !strcmp(actual, wanted))
		return true;
	error_set(&call->error,
		  "%s is for %s devices, and the driver of '%s' is %s. Use a bdev_%s_* method.",
		  call->method, wanted, name, actual, actual);
	return false;
}

struct bdev *device_find(const char *name, struct error *error)
{
	struct bdev *bdev = bdev_find(name, error);
	const struct declared_disk *waiting = bdev ? NULL : disk_find_waiting(name);

	if (waiting)
		error_set(error, "'%s' is %s. %s", waiting->alias ?: waiting->name,
			  disk_waiting_state(waiting), disk_waiting_reason(waiting).text);
	else if (!bdev && !suggest_volume(name, error))
		suggest_look_alike(name, error);
	return bdev;
}

struct bdev *device_named(struct rpc_call *call, const char *key, const char *driver)
{
	struct bdev *bdev = device_find(rpc_string(call->params, key), &call->error);

	return bdev && check_driver(call, bdev->name, bdev_driver_name(bdev), driver) ? bdev : NULL;
}

int device_check_unused(const struct bdev *bdev, struct error *error)
{
	const struct config_entry *user = disk_first_user(bdev->name);

	if (!user)
		return 0;
	return fail(error, EBUSY, "'%s' is in use by the entry %s for '%.*s'. Remove that first.",
		    bdev_shown_name(bdev), user->kind->method, entry_name_length(user), user->key);
}

int device_delete(struct rpc_call *call, const char *driver)
{
	struct declared_disk *waiting = disk_find_waiting(rpc_string(call->params, "name"));
	struct bdev *bdev = waiting ? NULL : device_named(call, "name", driver);

	if (waiting ? !check_driver(call, waiting->name, waiting->maker->kind->driver, driver)
		    : !bdev)
		return -ENODEV;
	entry_remove(waiting ? waiting->maker : disk_maker(bdev->name));
	if (bdev && !bdev_delete(bdev))
		return fail(&call->error, EIO,
			    "'%s' is deleted, but its last flush failed, so recent writes may be "
			    "lost. Check the storage under it.",
			    rpc_string(call->params, "name"));
	return 0;
}

void device_describe(struct bdev *bdev, json_object *specific)
{
	const struct entry_kind *kind = kind_of(bdev);

	if (kind->describe)
		kind->describe(bdev, device_record(bdev)->params, specific);
}

void devices_define_types(void)
{
	rpc_define_type("device", "string", "the name of a block device");
	rpc_define_type("devices", "strings", "a list of names of block devices");
}

json_object *devices_named_in(const char *method, json_object *params)
{
	json_object *names = json_object_new_array();

	json_object_object_foreach(params, key, value) {
		const char *type = rpc_string(rpc_declared_param(method, key), "type") ?: "";

		if (!strcmp(type, "device"))
			rpc_add(names, NULL, json_object_get(value));
		if (strcmp(type, "devices") != 0)
			continue;
		RPC_FOREACH(name, value) {
			rpc_add(names, NULL, json_object_get(name));
		}
	}
	return names;
}

bool devices_are_ready_for(const char *method, json_object *params)
{
	json_object *names = devices_named_in(method, params);
	bool found = true;

	RPC_FOREACH(name, names) {
		found = found && bdev_find(json_object_get_string(name), NULL);
	}
	json_object_put(names);
	return found;
}

void device_refresh_params(struct bdev *bdev, json_object *params)
{
	const struct entry_kind *kind = kind_of(bdev);

	if (kind->refresh)
		kind->refresh(bdev, params);
}

void device_save_settings(struct bdev *bdev, json_object *calls)
{
	const struct device_setting *setting;

	SLIST_FOREACH(setting, &settings, link)
		setting->save(bdev, calls);
}

void device_move_settings(struct bdev *from, struct bdev *to)
{
	const struct device_setting *setting;

	SLIST_FOREACH(setting, &settings, link)
		if (setting->move)
			setting->move(from, to);
}

void device_note_deferred_setting(json_object *params)
{
	const struct device_setting *setting;

	SLIST_FOREACH(setting, &settings, link)
		if (setting->note_deferred)
			setting->note_deferred(params);
}
