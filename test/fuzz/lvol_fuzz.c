/*
 * Feeds the loader of volume stores a real store with edits. An input is a run of struct edit. Most
 * keep the checksums right, as a forger would. Whatever opens is then read, written and deleted.
 */
#include <stdlib.h>
#include <string.h>

#include "bdev/lvol/format.h"
#include "support/lvol_rig.h"

#define CLUSTER	   (16 * KiB)
#define DISK_BYTES MiB

struct edit {
	uint8_t sector : 5; /* see offset_of() */
	uint8_t copies : 2; /* a bit for each that it spares */
	uint8_t breaks_checksum : 1;
	uint8_t offset; /* in pairs of bytes */
	uint8_t bytes[2];
};

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes);

static struct cut_disk *disk, *image;
static struct cut_image *pristine;
static struct superblock super;

static void make_store(void)
{
	struct lvol_store *store = rig_create_store(&disk->bdev, CLUSTER);
	struct lvol *volume = rig_create(store, "v", 4 * CLUSTER, true), *shared;

	rig_write(volume, 0, 3 * CLUSTER, 1);
	shared = rig_snapshot(volume, "shared");
	rig_write(MUST_GET(lvol_clone(shared, "c", &rig_error)), 0, 512, 2);
	rig_write(volume, CLUSTER, 512, 3);
	rig_snapshot(volume, "s");
	rig_unmap(volume, 2 * CLUSTER, CLUSTER);
	MUST(lvol_delete(shared, &rig_error));
	rig_write(rig_create(store, "thick", CLUSTER, false), 0, 512, 4);
	rig_write(MUST_GET(lvol_clone_external(store, &image->bdev, "e", &rig_error)), 0, 512, 5);
	lvol_store_close(store);
}

static void start(void)
{
	struct cut_disk_options options = { .nblocks = DISK_BYTES / CUT_SECTOR,
					    .completes_inline = true };
	unsigned cpu = sched_getcpu();

	MUST(reactors_start(&(struct reactor_options){ .count = 1, .cpus = &cpu, .poll_us = 1 },
			    &rig_error));
	log_set_level(LOG_LEVEL_ERROR);
	control_lock();
	disk = cut_disk_create("base", &options);
	options.nblocks = 2 * CLUSTER / CUT_SECTOR;
	image = cut_disk_create("image", &options);
	make_store();
	cut_disk_peek(disk, 0, &super, sizeof(super));
	pristine = cut_disk_image(disk, CUT_KILL, 0);
	control_unlock();
}

/* The superblock, the catalog's first sectors, or more often the map's first. */
static uint64_t offset_of(unsigned sector, unsigned copy)
{
	if (sector == 0)
		return copy * LVOL_SECOND_SUPERBLOCK_AT;
	if (sector <= 16)
		return format_block_offset(&super, 0, copy) + (sector - 1) % 8 * SECTOR_BYTES;
	return format_block_offset(&super, super.catalog_blocks, copy) +
	       (sector == 31) * SECTOR_BYTES;
}

static void apply(struct edit edit, unsigned copy)
{
	uint8_t sector[SECTOR_BYTES];
	size_t checksum_at = edit.sector ? 0 : offsetof(struct superblock, checksum);
	size_t first = edit.sector ? sizeof(uint32_t) : 0;
	uint32_t checksum = 0;

	cut_disk_peek(disk, offset_of(edit.sector, copy), sector, sizeof(sector));
	memcpy(sector + edit.offset * sizeof(edit.bytes), edit.bytes, sizeof(edit.bytes));
	if (!edit.breaks_checksum) {
		memcpy(sector + checksum_at, &checksum, sizeof(checksum));
		checksum = format_crc(sector + first, sizeof(sector) - first);
		memcpy(sector + checksum_at, &checksum, sizeof(checksum));
	}
	cut_disk_poke(disk, offset_of(edit.sector, copy), sector, sizeof(sector));
}

static void use_volume(struct lvol *volume)
{
	struct lvol_info info = rig_info(volume);

	lvol_own_extent(volume, 0);
	if (!info.bdev)
		return;
	MUST(rig_request(info.bdev, BDEV_READ, 0, 0, MIN(info.bytes, 4 * CLUSTER), 0));
	MUST(rig_request(info.bdev, BDEV_READ, 0, info.bytes - 512, 512, 0));
	if (rig_request(info.bdev, BDEV_WRITE, 0, info.bytes - 512, 512, 6) == BDEV_OK)
		MUST(!rig_holds(volume, info.bytes - 512, 512, 6));
}

static void use_store(struct lvol_store *store)
{
	struct lvol_check check = { 0 };

	MUST(lvol_store_claim(store, &rig_error));
	lvol_store_attach_external(store, &image->bdev, NULL);
	lvol_store_publish(store);
	for (struct lvol *volume = NULL; (volume = lvol_next(store, volume));)
		use_volume(volume);
	if (lvol_next(store, NULL))
		lvol_delete(lvol_next(store, NULL), NULL);
	/* A forged store may be too full to finish. */
	lvol_store_await_reclaim(store, monotonic_ns() + NS_PER_S);
	lvol_store_close(store);
	MUST(lvol_check(&disk->bdev, &check, &rig_error));
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes)
{
	struct lvol_store *store;
	struct edit edit;

	if (!disk)
		start();
	control_lock();
	cut_disk_load(disk, cut_image_copy(pristine, CUT_KILL, 0));
	for (size_t at = 0; at + sizeof(edit) <= MIN(bytes, 16 * sizeof(edit));
	     at += sizeof(edit)) {
		memcpy(&edit, input + at, sizeof(edit));
		for (unsigned copy = 0; copy < COPIES; copy++)
			if (!(edit.copies & BIT(copy)))
				apply(edit, copy);
	}
	store = lvol_store_open(&disk->bdev, false, NULL)
			?: lvol_store_open(&disk->bdev, true, NULL);
	if (store)
		use_store(store);
	control_unlock();
	return 0;
}
