/*
 * Block devices on top of others, besides splits. Every call is Control. Each create call holds
 * its bases and returns NULL on failure. Deleting a base deletes the device on it.
 */
#pragma once

#include "vscsi/bdev.h"

/* ---- Injected errors ---- */

enum bdev_fault_kind {
	BDEV_FAULT_FAIL,
	BDEV_FAULT_HOLD, /* until the faults are cleared */
	BDEV_FAULT_CORRUPT,
	BDEV_FAULT_BUSY,
};

#define BDEV_FAULT_MAX_DEPTH 255

struct bdev_fault {
	enum bdev_fault_kind kind;
	enum bdev_status status; /* of BDEV_FAULT_FAIL */
	uint32_t count;		 /* of requests to strike */
	uint32_t queue_depth;	 /* strike only while a reactor has this many on the base */
	uint64_t corrupt_offset; /* of the byte, within a request */
	uint8_t corrupt_mask;
};

/* Makes EE_<base>. */
struct bdev *bdev_error_create(struct bdev *base, const uuid_t uuid, struct error *error);

/* `op` is READ, WRITE (which covers WRITE_ZEROES), UNMAP or FLUSH. Replaces that op's fault. */
void bdev_error_inject(struct bdev *bdev, enum bdev_op op, const struct bdev_fault *fault);

/* Ends every fault, and lets held requests go on to the base. */
void bdev_error_clear(struct bdev *bdev);
void bdev_error_clear_all(void);

/* ---- Added latency ---- */

enum bdev_latency {
	BDEV_LATENCY_AVG_READ,
	BDEV_LATENCY_P99_READ,
	BDEV_LATENCY_AVG_WRITE,
	BDEV_LATENCY_P99_WRITE,
	BDEV_LATENCY_COUNT,
};

#define BDEV_LATENCY_MAX_US UINT64_C(86400000000)

/* It starts with no latency. */
struct bdev *bdev_delay_create(struct bdev *base, const char *name, const uuid_t uuid,
			       struct error *error);

/* Also moves the deadlines of the requests that are held now. */
void bdev_delay_set(struct bdev *bdev, enum bdev_latency which, uint64_t latency_us);
uint64_t bdev_delay_get(struct bdev *bdev, enum bdev_latency which);

/* ---- RAID ---- */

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
