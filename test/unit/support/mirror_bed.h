/* A small mirror on power-cut disks, with a state folder in memory. All of it is Control, waits. */
#pragma once

#include "bdev/mirror/mirror.h"
#include "power_cut_disk.h"

#define BED_MEMBERS	  3
#define BED_BLOCK	  512
#define BED_BLOCKS	  128
#define BED_REGION_BLOCKS 16
#define BED_BYTES	  ((size_t)BED_BLOCKS * BED_BLOCK)

struct mirror_bed {
	bool labelled;
	unsigned count;
	struct cut_disk *disks[BED_MEMBERS]; /* named a, b and c */
	struct bdev *bdev;		     /* NULL while it is stopped */
	struct error error;
	char folder[64];
};

extern struct mirror_bed bed;

/* Makes the disks, full of stale data, and a new mirror of them that reads as zeroes. */
void bed_open(unsigned count, bool labelled, struct cut_disk_options options);
void bed_close(void);

/* `present` has a bit for each disk. If it fails, `bed.error` says why. */
bool bed_start(unsigned present, bool force);
void bed_stop(void);
void bed_lose_folder(void);

int bed_add(unsigned disk, enum bdev_mirror_consent consent); /* once its old I/O has ended */
struct bdev_mirror_member bed_member(unsigned disk);
void bed_await_jobs(void);
void bed_clean(void); /* as after two quiet intervals */
void bed_set_timeout(uint32_t timeout_ms);

uint64_t bed_offset(uint64_t lba); /* of that block on a disk */
bool bed_disks_agree(unsigned disks);

/* What a crash leaves: each disk's image, and the files of the state folder. */
struct bed_image {
	struct cut_image *disks[BED_MEMBERS];
	struct bed_file {
		ssize_t bytes; /* -1 if there is none */
		uint8_t content[RECORD_AREA_BYTES];
	} files[1 + BED_MEMBERS]; /* the record, and each disk's note */
};

struct bed_image *bed_take_image(enum cut_kind kind, uint64_t seed); /* from any thread or hook */
void bed_load_image(const struct bed_image *image);		     /* while it is stopped */
void bed_free_image(struct bed_image *image);
