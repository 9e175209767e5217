/* What moves have done to each piece of storage. It outlasts the device, and any configuration. */
#pragma once

#include "vscsi/bdev/identity.h"

/* These letters are stored. */
enum staleness {
	NOT_STALE = '-',
	STALE_MOVED_AWAY = 'M',
	STALE_INCOMPLETE = 'I',
	STALE_DAMAGED_RECORD = 'D',
};

struct move_record {
	uuid_t storage;
	enum staleness staleness;
	char other[NAME_BYTES]; /* the device that its disk went to, or was coming from */
	uuid_t own_uuid;	/* the identity is only for a device that comes with this one */
	struct bdev_identity identity;
	LIST_ENTRY(move_record) link;
};

/* From the line of a file, without its line break. It leaves `storage` as it is. */
bool move_record_parse(const char *line, struct move_record *record);

/* Blocks. Before any device is made. `folder` must last, and need not exist. */
void move_records_load(const char *folder);

/*
 * Control. Before a device that is not ephemeral is made. Fails while the folder cannot say whether
 * that has a record. A listing that has failed is tried again in the background.
 */
int move_record_look_up(const uuid_t storage, struct error *error);

const struct move_record *move_record_find(const uuid_t storage); /* Control; NULL if none */

/*
 * Control, waits. Records the device's identity too, durably. Does nothing for an ephemeral one.
 * The caller keeps the device alive.
 */
int move_record_save(struct bdev *bdev, enum staleness staleness, const char *other,
		     struct error *error);

/* The same, for one that has a record. It ends the staleness, and keeps the recorded identity. */
int move_record_release(struct bdev *bdev, struct error *error);
