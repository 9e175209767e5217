/* What the daemon keeps about each block device, and what the RPC groups of drivers share. */
#pragma once

#include "entries.h"

/* A setting of a device that is saved with the configuration. Each hook is Control. */
struct device_setting {
	void (*save)(struct bdev *bdev, json_object *calls); /* appends those that set it again */
	void (*forget)(struct bdev *bdev);	    /* optional: as the device is deleted */
	void (*note_deferred)(json_object *params); /* optional: any setting of a waiting disk */
	void (*move)(struct bdev *from, struct bdev *to); /* optional: after bdev_replace() */
	SLIST_ENTRY(device_setting) link;
};

void device_setting_register(struct device_setting *setting);

/* At file scope. */
#define DEVICE_SETTING_REGISTER(setting)                                                           \
	__attribute__((constructor)) static void register_##setting(void)                          \
	{                                                                                          \
		device_setting_register(&(setting));                                               \
	}

/*
 * Puts the device's "name" and "uuid" in the call, if its method has those, so that they are saved.
 */
void device_pin_identity(struct bdev *bdev, struct rpc_call *call);

/* Ends a create method: pins the identity of `bdev` and answers with its name, or fails if NULL. */
int device_created(struct bdev *bdev, struct rpc_call *call);

/* Default names: a stem and a number, which only goes up. */
struct name_series {
	const char *stem;
	unsigned number;
};

void device_choose_name(struct rpc_call *call, struct name_series *series); /* if it has none */

/* Call it after each creation, so that a deleted device's name is not given out again. */
void name_series_skip_taken(struct name_series *series);

/* As bdev_find(), and the message says why a declared device is not there. */
struct bdev *device_find(const char *name, struct error *error);

/* The device that the parameter `key` names, or NULL. `driver` may be NULL for any. */
struct bdev *device_named(struct rpc_call *call, const char *key, const char *driver);

/* Before it is overwritten. Fails if any entry uses it, even one that only reads, or is waiting. */
int device_check_unused(const struct bdev *bdev, struct error *error);

/* Waits. A whole delete method, for the parameter "name". */
int device_delete(struct rpc_call *call, const char *driver);

/* ---- For the daemon itself ---- */

/* A device's `tag`. */
struct device_record {
	json_object *params; /* of the entry that made it */
	struct bdev *bdev;
	struct qos_group *qos_group;
	LIST_ENTRY(device_record) qos_link;
	json_object *histogram_params; /* of the last bdev_enable_histogram, if any */
};

struct device_record *device_record(struct bdev *bdev);

void device_set_params(struct bdev *bdev, json_object *params);
void device_forget(struct bdev *bdev); /* as it is deleted */

void devices_begin_stop(void);
bool devices_stop(void); /* waits; false if data may have been lost */

void device_describe(struct bdev *bdev, json_object *specific);

/* Before rpc_declare(). Defines the types "device" and "devices". */
void devices_define_types(void);

/* A list of the values of a call's parameters of those types. The caller puts it. */
json_object *devices_named_in(const char *method, json_object *params);

/* Whether every block device that a call's parameters name is there. */
bool devices_are_ready_for(const char *method, json_object *params);

void device_refresh_params(struct bdev *bdev, json_object *params);

/* Appends the calls that set on a new device what has been set on this one. */
void device_save_settings(struct bdev *bdev, json_object *calls);

void device_move_settings(struct bdev *from, struct bdev *to);

void device_note_deferred_setting(json_object *params);
