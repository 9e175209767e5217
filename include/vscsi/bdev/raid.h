/* RAID arrays. Every call is Control. An array holds its members. */
#pragma once

#include "vscsi/bdev.h"

#define BDEV_RAID_MAX_MEMBERS 255

/* Stored in labels. */
enum bdev_raid_level {
	BDEV_RAID_STRIPED = 0,
	BDEV_RAID_CONCAT = 1,
};

enum bdev_raid_labels {
	BDEV_RAID_LABELS_AUTO,	 /* assemble the array that they describe, or label blank members */
	BDEV_RAID_LABELS_CREATE, /* the same, and members need be blank only at their ends */
	BDEV_RAID_LABELS_OVERWRITE, /* make a new array, whatever the members hold */
	BDEV_RAID_LABELS_NONE, /* data starts at block 0; members that have a label are refused */
	BDEV_RAID_LABELS_UNCHECKED, /* the same once a guest may have written anything there */
};

static inline bool bdev_raid_is_labelled(enum bdev_raid_labels labels)
{
	return labels != BDEV_RAID_LABELS_NONE && labels != BDEV_RAID_LABELS_UNCHECKED;
}

struct bdev_raid_config {
	const char *name;
	uuid_t uuid;
	enum bdev_raid_level level;
	enum bdev_raid_labels labels;
	uint32_t strip_kib;
	unsigned member_count;
	struct bdev *const *members;
	const uint64_t
		*member_blocks; /* that each gives to an array without labels; NULL for all */
	bool may_mix;		/* members that last with those that end with the process */
};

struct bdev_raid_extent {
	struct bdev *bdev;
	uint64_t first_block;
	uint64_t nblocks;
};

struct bdev *bdev_raid_create(const struct bdev_raid_config *config,
			      struct error *error); /* waits */

/* True if creating it labelled its members, and false if it found them so. */
bool bdev_raid_is_new(struct bdev *bdev);

/* Waits. Deletes the array, and marks its members as free for another. */
int bdev_raid_dissolve(struct bdev *bdev, struct error *error);

/* Where the `index`th member keeps the array's data. False after the last. */
bool bdev_raid_member(struct bdev *bdev, unsigned index, struct bdev_raid_extent *extent);
