/* What the parts of the RAID driver share. */
#pragma once

#include "bdev/driver.h"
#include "vscsi/bdev/raid.h"

struct raid_member {
	struct bdev *bdev;
	struct bdev_holder holder;
	struct raid *raid;
	uint64_t data_blocks; /* whole strips */
	uint64_t array_lba;   /* where it begins, in a concatenation */
};

struct raid {
	struct bdev bdev;
	enum bdev_raid_level level;
	unsigned strip_shift; /* of its size in blocks */
	unsigned member_count;
	uint64_t data_lba; /* on each member; 0 if there are no labels */
	/* Two sets of children, so that a flush does not wait behind slow UNMAPs and zeroing. */
	struct bdev_children *clears, *flushes;

	uuid_t label_id; /* tells this array's members from those of any other */
	uuid_t label_uuid;
	bool needs_drafts, needs_labels;

	/* Control. */
	bool registered;
	bool lost_member;
	struct raid_dissolution *dissolution;

	struct raid_member members[];
};

static inline struct raid *raid_of(struct bdev *bdev)
{
	return container_of(bdev, struct raid, bdev);
}

/* An array promises only what every member does. No atomic write crosses `aligned_blocks`. */
void raid_share_promises(struct bdev *bdev, const struct bdev *member, uint32_t aligned_blocks);

/* ---- Labels. These wait for I/O, so they run without the control lock. ---- */

#define RAID_LABEL_AREA_BYTES MiB
#define RAID_MIRROR_MAGIC     "VSCSMIRR"

/*
 * Decides whether the members may make this array. If they made it before, it takes `label_uuid`
 * and each member's `data_blocks` from their labels. It writes nothing.
 */
int raid_check_labels(struct raid *raid, enum bdev_raid_labels labels, struct error *error);
int raid_write_labels(struct raid *raid, struct error *error);
int raid_free_members(struct raid *raid, struct error *error);

/*
 * For one device. -EINVAL unless it is free, or is blank at both ends. With `zeroes` one that is
 * not free must be blank throughout, and `*zeroes` then says so.
 */
int raid_check_blank(struct bdev *member, bool *zeroes, struct error *error);
int raid_check_unlabelled(struct bdev *member, struct error *error);
int raid_free_member(struct bdev *member, struct error *error);

/* ---- Requests ---- */

int raid_create_children(struct raid *raid, struct error *error);
void *raid_open_queue(struct bdev *bdev, unsigned reactor, struct error *error);
enum bdev_result raid_submit(void *opaque, struct bdev_io *io);
