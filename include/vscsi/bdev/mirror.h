/*
 * Mirrors, or RAID1. Every call is Control. A mirror holds its members, and outlives all but one.
 */
#pragma once

#include "vscsi/bdev/raid.h"
#include "vscsi/bdev/range_lock.h"

#define BDEV_MIRROR_MAX_MEMBERS	    8
#define BDEV_MIRROR_TIMEOUT_MS	    15000
#define BDEV_MIRROR_REPORTED_RANGES 16

/* For all mirrors. A change takes effect at once. */
struct bdev_mirror_options {
	uint32_t window_bytes; /* the most that a scrub or resynchronisation locks at a time */
	uint64_t bytes_per_s;  /* of each job; 0 for the default pace */
	uint32_t timeout_ms;   /* a member that takes longer is dropped, if another answers */
};

struct bdev_mirror_options bdev_mirror_get_options(void);
void bdev_mirror_set_options(const struct bdev_mirror_options *wanted);

struct bdev_mirror_config {
	const char *name;
	uuid_t uuid;
	enum bdev_raid_labels labels;
	unsigned member_count;
	struct bdev *const *members; /* those that are there */
	const char *missing;	     /* the name of one that is not, or NULL */
	bool force;		     /* serve them even if they may be stale, or another daemon's */
	bool assume_clean;	     /* the members of a new mirror are the same already */
	uint32_t region_bytes;	     /* of a new mirror's bitmaps, a power of two; 0 to choose */
};

struct bdev *bdev_mirror_create(const struct bdev_mirror_config *config,
				struct error *error); /* waits */

bool bdev_is_mirror(const struct bdev *bdev);
bool bdev_mirror_is_new(struct bdev *bdev); /* it was not assembled from an earlier one */

/* Waits. Deletes the mirror, and frees the members that it can reach for another. */
int bdev_mirror_dissolve(struct bdev *bdev, struct error *error);

/* ---- Members ---- */

enum bdev_mirror_consent {
	BDEV_MIRROR_IF_KNOWN,  /* take a blank device, or a member that has only fallen behind */
	BDEV_MIRROR_IF_FORMER, /* or any that has been a member, whatever it has that is newer */
	BDEV_MIRROR_OVERWRITE,
};

/* Waits until the device is a member. A job then rebuilds it. */
int bdev_mirror_add(struct bdev *bdev, struct bdev *added, enum bdev_mirror_consent consent,
		    struct error *error);

/* For a member that has appeared. It is added in the background, as soon as it can be. */
void bdev_mirror_offer(struct bdev *bdev, struct bdev *offered);

/* Waits. Also for one that is missing. The mirror holds it until its old I/O has ended. */
int bdev_mirror_remove(struct bdev *bdev, const char *name, struct error *error);

/* Whether it is the only member that is in sync. */
bool bdev_mirror_needs(struct bdev *bdev, const char *member);

enum bdev_mirror_member_state {
	BDEV_MEMBER_IN_SYNC,
	BDEV_MEMBER_REBUILDING, /* it gets writes, and serves no reads */
	BDEV_MEMBER_DROPPED,	/* it is there, and gets no I/O */
	BDEV_MEMBER_MISSING,
	BDEV_MEMBER_REMOVED, /* a vacant place, without a name */
};

/* Its pointers last until the control lock is given up. */
struct bdev_mirror_member {
	const char *name;
	struct bdev *bdev; /* may be NULL */
	enum bdev_mirror_member_state state;
	const char *reason; /* may be empty */
	uint64_t behind_bytes;
	uint64_t repaired_blocks; /* that it could not read, and that were written again */
	uint64_t job;		  /* that rebuilds it, or 0 */
};

/* False after the last. */
bool bdev_mirror_member(struct bdev *bdev, unsigned index, struct bdev_mirror_member *member);

/* ---- Scrubbing, and the rest of its state ---- */

struct bdev_scrub_report {
	uint64_t job; /* 0 if there has been no scrub */
	bool repairs, finished;
	uint64_t differing_blocks, unreadable_blocks;
	unsigned range_count;
	struct block_range ranges[BDEV_MIRROR_REPORTED_RANGES]; /* the first that differ */
};

struct bdev_mirror_info {
	uint64_t data_lba; /* on each member; 0 without labels */
	bool degraded;
	uint64_t generation, region_bytes, dirty_bytes;
	uint64_t resync_job;
	struct bdev_scrub_report scrub;
};

void bdev_mirror_describe(struct bdev *bdev, struct bdev_mirror_info *info);

/* Starts a job that compares the members. With `repair`, the first one's data wins. */
int bdev_mirror_scrub(struct bdev *bdev, bool repair, uint64_t *job, struct error *error);
