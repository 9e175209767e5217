/* What the daemon keeps about each block device, and what the RPC groups of drivers share. */
#pragma once

#include "entries.h"

/* What a driver's RPC group adds to listing, saving and stopping. Each hook is Control. */
struct device_kind {
	const char *driver; /* as bdev_driver_name() has it */

	/* Adds to a device's "driver_specific". `params` are those of its entry, or NULL. */
	void (*describe)(struct bdev *bdev, json_object *params, json_object *specific);

	/* Brings its entry's parameters up to date with the device. */
	void (*refresh)(struct bdev *bdev, json_object *params);

	/* At exit, when no device is left; may wait. False if data may have been lost. */
	bool (*stop)(void);

	SLIST_ENTRY(device_kind) link;
};

void device_kind_register(struct device_kind *kind);

/* At file scope. Needed only for a kind that has hooks; each is optional. */
#define DEVICE_KIND_REGISTER(kind)                                                                 \
	__attribute__((constructor)) static void register_##kind(void)                             \
	{                                                                                          \
		device_kind_register(&(kind));                                                     \
	}

/* Puts the device's "name" and "uuid" in the call, if its method has those, so that they last. */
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

/* Waits. A whole delete method, for the parameter "name". */
int device_delete(struct rpc_call *call, const char *driver);

/* ---- For the daemon itself ---- */

/* A device's `tag`. */
struct device_record {
	json_object *params; /* of the entry that made it */
	struct qos_group *qos_group;
	json_object *histogram_params; /* of the last bdev_enable_histogram, if any */
};

struct device_record *device_record(struct bdev *bdev);

void device_set_params(struct bdev *bdev, json_object *params);
void device_forget(struct bdev *bdev); /* as it is deleted */

bool devices_stop(void); /* waits; false if data may have been lost */

void device_describe(struct bdev *bdev, json_object *specific);

/* Whether every block device that a call's parameters name is there. */
bool devices_are_ready_for(const char *method, json_object *params);

void device_refresh_params(struct bdev *bdev, json_object *params);

/* Appends the calls that set on a new device what has been set on this one. */
void device_save_settings(struct bdev *bdev, json_object *calls);
