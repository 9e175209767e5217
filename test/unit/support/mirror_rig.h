/* A small mirror on power-cut disks, with a state folder in memory. All of it is Control, waits. */
#pragma once

#include "bdev/mirror/mirror.h"
#include "power_cut_disk.h"

#define RIG_MEMBERS	  3
#define RIG_BLOCK	  512
#define RIG_BLOCKS	  128
#define RIG_REGION_BLOCKS 16
#define RIG_BYTES	  ((size_t)RIG_BLOCKS * RIG_BLOCK)

struct mirror_rig {
	bool labelled;
	unsigned count;
	struct cut_disk *disks[RIG_MEMBERS]; /* named a, b and c */
	struct bdev *bdev;		     /* NULL while it is stopped */
	struct error error;
	char folder[64];
};

extern struct mirror_rig rig;

/* Makes the disks, full of stale data, and a new mirror of them that reads as zeroes. */
void rig_open(unsigned count, bool labelled, struct cut_disk_options options);
void rig_close(void);

/* `present` has a bit for each disk. If it fails, `rig.error` says why. */
bool rig_start(unsigned present, bool force);
void rig_stop(void);
void rig_lose_folder(void);

int rig_add(unsigned disk, enum bdev_mirror_consent consent); /* once its old I/O has ended */
struct bdev_mirror_member rig_member(unsigned disk);
void rig_await_jobs(void);
void rig_clean(void); /* as after two quiet intervals */
void rig_set_timeout(uint32_t timeout_ms);

uint64_t rig_offset(uint64_t lba); /* of that block on a disk */
bool rig_disks_agree(unsigned disks);

/* What a crash leaves: each disk's image, and the files of the state folder. */
struct rig_image {
	struct cut_image *disks[RIG_MEMBERS];
	struct rig_file {
		ssize_t bytes; /* -1 if there is none */
		uint8_t content[RECORD_AREA_BYTES];
	} files[1 + RIG_MEMBERS]; /* the record, and each disk's note */
};

struct rig_image *rig_take_image(enum cut_kind kind, uint64_t seed); /* from any thread or hook */
void rig_load_image(const struct rig_image *image);		     /* while it is stopped */
void rig_free_image(struct rig_image *image);
