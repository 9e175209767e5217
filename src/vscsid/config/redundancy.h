/* Entries that can run without some of their disks, as a mirror can. All Control. */
#pragma once

#include "entries.h"

struct redundancy {
	const char *param; /* the list of those disks */
	bool (*applies)(json_object *params);

	/* These are for the device of a running entry, and must not wait. */
	void (*offer)(struct bdev *bdev, struct bdev *base); /* which it may have already */
	bool (*needs)(struct bdev *bdev, const char *base);
};

bool entry_is_redundant(const struct config_entry *entry);

/*
 * Waits. For its create method: whether it may run without some of its disks. If so, those that are
 * still being opened get a few seconds first.
 */
bool redundancy_await_disks(json_object *names);

/* Fails if the entry could not be started with that disk among its own. */
int redundancy_check_disk(const struct config_entry *entry, const char *name, struct error *error);

/* Both do nothing if it is so already. The last disk is never taken out. */
void redundancy_add_disk(struct config_entry *entry, const char *name);
bool redundancy_remove_disk(struct config_entry *entry, const char *name);

/* ---- For this folder ---- */

void redundancy_offer_disks(const struct config_entry *entry); /* if it is redundant and running */

/* As the operator deletes one of its disks. False if the entry must go with that. */
bool redundancy_outlives(struct config_entry *entry, const char *name);
