/*
 * Looking on new devices for others that no call makes, such as the volumes of a store. A guest can
 * forge those in its own disk, so they join the configuration only when something uses them.
 * All Control.
 */
#pragma once

#include "entries.h"

/* Each hook may wait, except needs(). */
struct examiner {
	void (*examine)(const char *name); /* a device that nothing uses; it may have gone again */

	/* Whether something that it has found waits for this device, and handing over all such. */
	bool (*needs)(const struct bdev *bdev);
	void (*supply)(void);

	/*
	 * Before a call that changes something, for each device that it names and no entry makes.
	 */
	int (*adopt)(const char *name, struct error *error);
	void (*after_call)(void);
};

void examiner_register(const struct examiner *added); /* there is only one */

/* Waits. Examines the device now, unless it must not be examined. */
void examine_now(struct bdev *bdev);

/*
 * The entry of ENTRY_OPTIONS with this key can turn examining off, but for devices that are named.
 */
#define EXAMINE_OPTIONS_KEY "examine"
bool examines_by_itself(void);
void examine_when_made(const char *name);

/* ---- For the examiner. Its kind of entry has `finds_disks`. ---- */

void examine_note_find(void); /* from examine(): the rest of this one is worth waiting for */

/* Adds a running entry for what has been found. Its key must be free. */
struct config_entry *entry_adopt(const char *method, json_object *params);

/* Changes a running entry's parameters, and with them perhaps its key. */
void entry_amend(struct config_entry *entry, json_object *params);

/* Makes a disk the entry's, whether or not it is running. Call it again when either changes. */
void disk_adopt(struct config_entry *entry, const char *name, const char *alias);

/* As entry_remove(), for one disk of such an entry. There need be none of that name. */
void disk_disown(const char *name);
