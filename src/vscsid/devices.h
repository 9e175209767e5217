/* What the daemon keeps about each block device, and what the RPC groups of drivers share. */
#pragma once

#include "vscsi/bdev.h"
#include "vscsi/rpc.h"

/* What a driver's RPC group adds to listing, saving and stopping. Each hook is Control. */
struct device_kind {
	const char *driver; /* as bdev_driver_name() has it */

	/* Adds to a device's "driver_specific". `params` are the remembered ones, or NULL. */
	void (*describe)(struct bdev *bdev, json_object *params, json_object *specific);

	/* Brings remembered parameters up to date with the device, before they are saved. */
	void (*refresh)(struct bdev *bdev, json_object *params);

	/* Appends calls that go before all remembered ones: options, and controllers to attach. */
	void (*save)(json_object *calls);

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

/*
 * A saved configuration makes `bdev` again by repeating this call, with its "name" and "uuid"
 * pinned if the method has those. Devices that one call makes in a row are saved as one call.
 */
void device_remember(struct bdev *bdev, struct rpc_call *call);

/* Ends a create method: remembers `bdev` and answers with its name, or fails if it is NULL. */
int device_created(struct bdev *bdev, struct rpc_call *call);

/* Writes the first unused name of <stem><number> and up. Returns the number after its own. */
unsigned device_make_name(char name[NAME_BYTES], const char *stem, unsigned number);

/* The device that the parameter `key` names, or NULL. `driver` may be NULL for any. */
struct bdev *device_named(struct rpc_call *call, const char *key, const char *driver);

/* Waits. A whole delete method, for the parameter "name". */
int device_delete(struct rpc_call *call, const char *driver);

/* ---- For the daemon itself ---- */

/* A device's `tag`. */
struct device_record {
	const char *method; /* NULL if no remembered call made it */
	json_object *params;
	struct qos_group *qos_group;
	json_object *histogram_params; /* of the last bdev_enable_histogram, if any */
	bool visiting;
};

struct device_record *device_record(struct bdev *bdev);

void devices_start(void);
bool devices_stop(void); /* waits; false if data may have been lost */

void device_describe(struct bdev *bdev, json_object *specific);

/* Whether every block device that a call's parameters name is there. */
bool devices_are_ready_for(const char *method, json_object *params);

/* False while it, or a device under it, is being deleted. Nothing that uses it is saved then. */
bool device_will_last(struct bdev *bdev);

void devices_save(json_object *calls);
