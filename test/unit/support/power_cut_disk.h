/*
 * An in-memory disk with a volatile cache, for testing what survives a kill or a power cut.
 *
 * A write takes effect at some moment between its submission and its completion, and its buffer is
 * read at that moment. It is durable once it has completed with FUA, or once a flush that was
 * submitted after its completion has completed. Until then a power cut may drop it.
 *
 * All choices come from the disk's seed, so a test that uses one reactor repeats exactly.
 */
#pragma once

#include "bdev/driver.h"
#include "power_cut_image.h"

/* What the blocks of an UNMAP read as afterwards. Like a write, it is not durable at once. */
enum cut_unmap {
	CUT_UNMAP_ANYTHING, /* each block keeps its data, or reads as zeroes, ones or stale data */
	CUT_UNMAP_ZEROES,   /* and the disk has `unmap_zeroes` */
	CUT_UNMAP_NONE,	    /* the disk lacks `can_unmap` */
};

struct cut_disk_options {
	uint64_t nblocks;
	uint32_t block_size; /* 0 for 512 */
	uint64_t seed;
	/* A request takes effect up to so many passes late, and completes as many later again. */
	unsigned max_delay_passes;
	bool completes_inline; /* instead, within submit(), unless it hangs */
	bool starts_zeroed;    /* otherwise full of stale data: see cut_is_stale() */
	bool no_write_cache;
	bool no_write_zeroes;
	enum cut_unmap unmap;
	struct bdev_limits limits;
};

struct cut_disk {
	struct bdev bdev;

	/* These may be changed at any time, from any thread. Each has a bit for an op. */
	_Atomic unsigned failing_ops; /* a write that fails may have been done, wholly or in part */
	_Atomic unsigned hanging_ops; /* these neither take effect nor complete meanwhile */

	/*
	 * Optional hooks, to be set while the disk is idle. They run on the request's reactor, and
	 * no disk changes meanwhile, so images of several disks are of one moment.
	 *
	 * `fault` runs as a request is about to take effect, and gives its status. `on_write` runs
	 * when a write, UNMAP or WRITE_ZEROES has taken effect, and before a flush does.
	 */
	enum bdev_status (*fault)(struct cut_disk *disk, const struct bdev_io *io);
	void (*on_write)(struct cut_disk *disk, const struct bdev_io *io);
	void *context;

	_Atomic uint64_t requests[BDEV_OP_COUNT], blocks[BDEV_OP_COUNT]; /* that were submitted */
	_Atomic unsigned in_flight;
};

#define CUT_ALL_OPS BDEV_ALL_OPS

/* Control. Aborts if it fails. The UUID comes from the name. bdev_delete() frees the disk. */
struct cut_disk *cut_disk_create(const char *name, const struct cut_disk_options *options);

/* From any thread or hook. What would be left if that happened now. The disk goes on unchanged. */
struct cut_image *cut_disk_image(struct cut_disk *disk, enum cut_kind kind, uint64_t seed);

/* From any thread. The disk takes over the image as its content. Far cheaper than a new disk. */
void cut_disk_load(struct cut_disk *public, struct cut_image *image);

/* From any thread or hook. These bypass the queue and the hooks. What is poked is durable. */
void cut_disk_peek(struct cut_disk *disk, uint64_t offset, void *buffer, size_t bytes);
void cut_disk_poke(struct cut_disk *disk, uint64_t offset, const void *data, size_t bytes);

/* From any thread or hook. Reads of the block fail until it is written. One block at a time. */
void cut_disk_spoil(struct cut_disk *disk, uint64_t lba);

/* Keeps every disk and hook still, as while a test takes several images from another thread. */
void cut_disks_lock(void);
void cut_disks_unlock(void);
