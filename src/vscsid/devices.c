#include "devices.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config.h"
#include "full_timeout.h"
#include "qos.h"
#include "stats.h"

static SLIST_HEAD(, device_kind) kinds;

void device_kind_register(struct device_kind *kind)
{
	SLIST_INSERT_HEAD(&kinds, kind, link);
}

static const struct device_kind *kind_of(const struct bdev *bdev)
{
	static const struct device_kind plain;
	const struct device_kind *kind;

	SLIST_FOREACH(kind, &kinds, link) {
		if (!strcmp(kind->driver, bdev_driver_name(bdev)))
			return kind;
	}
	return &plain;
}

struct device_record *device_record(struct bdev *bdev)
{
	if (!bdev->tag)
		bdev->tag = xalloc(sizeof(struct device_record));
	return bdev->tag;
}

static void forget(struct bdev *bdev)
{
	struct device_record *record = bdev->tag;

	if (record) {
		qos_leave_group(bdev);
		json_object_put(record->params);
		json_object_put(record->histogram_params);
		free(record);
		bdev->tag = NULL;
	}
	config_keep_soon(); /* a drive may have gone with no call behind it */
}

void devices_start(void)
{
	bdev_watch(forget);
}

bool devices_stop(void)
{
	bool safe = bdev_delete_all();
	const struct device_kind *kind;

	SLIST_FOREACH(kind, &kinds, link) {
		if (kind->stop)
			safe &= kind->stop();
	}
	return safe;
}

void device_remember(struct bdev *bdev, struct rpc_call *call)
{
	struct device_record *record = device_record(bdev);

	record->method = call->method;
	/* A copy, as the request is freed without the lock. */
	record->params = json_object_new_object();
	rpc_add_copies(record->params, call->params);
	if (rpc_declared_param(call->method, "name"))
		rpc_add_string(record->params, "name", bdev->name);
	if (rpc_declared_param(call->method, "uuid"))
		rpc_add_uuid(record->params, "uuid", bdev->uuid);
}

int device_created(struct bdev *bdev, struct rpc_call *call)
{
	if (!bdev)
		return bdev_find(rpc_string(call->params, "name") ?: "", NULL) ? -EEXIST : -EINVAL;
	device_remember(bdev, call);
	call->result = json_object_new_string(bdev->name);
	return 0;
}

unsigned device_make_name(char name[NAME_BYTES], const char *stem, unsigned number)
{
	do
		snprintf(name, NAME_BYTES, "%s%u", stem, number++);
	while (bdev_find(name, NULL));
	return number;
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

struct bdev *device_named(struct rpc_call *call, const char *key, const char *driver)
{
	struct bdev *bdev = bdev_find(rpc_string(call->params, key), &call->error);

	if (!bdev)
		suggest_look_alike(rpc_string(call->params, key), &call->error);
	if (bdev && driver && strcmp(bdev_driver_name(bdev), driver) != 0) {
		error_set(&call->error,
			  "%s is for %s devices, and the driver of '%s' is %s. Use a bdev_%s_* "
			  "method.",
			  call->method, driver, bdev->name, bdev_driver_name(bdev),
			  bdev_driver_name(bdev));
		return NULL;
	}
	return bdev;
}

int device_delete(struct rpc_call *call, const char *driver)
{
	struct bdev *bdev = device_named(call, "name", driver);

	if (!bdev)
		return -ENODEV;
	if (!bdev_delete(bdev))
		return fail(&call->error, EIO,
			    "'%s' is deleted, but its last flush failed, so recent writes may be "
			    "lost. Check the storage under it.",
			    rpc_string(call->params, "name"));
	return 0;
}

void device_describe(struct bdev *bdev, json_object *specific)
{
	const struct device_kind *kind = kind_of(bdev);

	if (kind->describe)
		kind->describe(bdev, device_record(bdev)->params, specific);
}

/* `accept` may be NULL. */
static bool finds_all_named(const char *method, json_object *params, bool (*accept)(struct bdev *))
{
	json_object *names = rpc_named_devices(method, params);
	bool found = true;

	RPC_FOREACH(name, names) {
		struct bdev *bdev = bdev_find(json_object_get_string(name), NULL);

		found = found && bdev && (!accept || accept(bdev));
	}
	json_object_put(names);
	return found;
}

bool devices_are_ready_for(const char *method, json_object *params)
{
	return finds_all_named(method, params, NULL);
}

bool device_will_last(struct bdev *bdev)
{
	struct device_record *record = bdev->tag;
	bool lasts;

	if (bdev_find(bdev->name, NULL) != bdev)
		return false;
	if (!record || !record->method)
		return true;
	/* The name of a base that is going may already belong to a device stacked on this one. */
	if (record->visiting)
		return false;
	record->visiting = true;
	lasts = finds_all_named(record->method, record->params, device_will_last);
	record->visiting = false;
	return lasts;
}

void devices_save(json_object *calls)
{
	const struct device_record *previous = NULL;
	const struct device_kind *kind;

	SLIST_FOREACH(kind, &kinds, link) {
		if (kind->save)
			kind->save(calls);
	}
	/* The order of creation puts every base before what is stacked on it. */
	for (struct bdev *bdev = NULL; (bdev = bdev_next(bdev));) {
		const struct device_record *record = bdev->tag;

		if (!record || !record->method || !device_will_last(bdev))
			continue;
		if (previous && previous->method == record->method &&
		    json_object_equal(previous->params, record->params))
			continue;
		kind = kind_of(bdev);
		if (kind->refresh)
			kind->refresh(bdev, record->params);
		rpc_add_copies(rpc_add_call(calls, record->method), record->params);
		previous = record;
	}
	for (struct bdev *bdev = NULL; (bdev = bdev_next(bdev));) {
		if (device_will_last(bdev)) {
			qos_save(bdev, calls);
			full_timeout_save(bdev, calls);
			stats_save(bdev, calls);
		}
	}
}
