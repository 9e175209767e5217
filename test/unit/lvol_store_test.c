/* Volume stores: their stored bytes, damage to those, claiming, growth, and what they lie on. */
#include <stdlib.h>
#include <string.h>

#include "bdev/lvol/store.h"
#include "support/initiator.h"
#include "support/lvol_rig.h"
#include "support/unit.h"
#include "vscsi/bdev/crypto.h"
#include "vscsi/bdev/mirror.h"

#define CLUSTER (16 * KiB)

static struct cut_disk *disk;
static struct lvol_store *store;
static struct superblock super;

static void create_disk(uint64_t bytes)
{
	bdev_delete_all();
	disk = cut_disk_create("base", &(struct cut_disk_options){ .nblocks = bytes / CUT_SECTOR,
								   .seed = unit_random(UINT32_MAX),
								   .max_delay_passes = 3 });
}

/* A snapshot "s" of "v", and an unrelated "other". */
static void set_up(void)
{
	struct lvol *volume;

	create_disk(MiB);
	store = rig_create_store(&disk->bdev, CLUSTER);
	volume = rig_create(store, "v", 2 * CLUSTER, true);
	rig_write(volume, 0, 2 * CLUSTER, 1);
	rig_snapshot(volume, "s");
	rig_write(volume, 0, CLUSTER, 2);
	rig_write(rig_create(store, "other", CLUSTER, true), 0, CLUSTER, 3);
	cut_disk_peek(disk, 0, &super, sizeof(super));
}

static struct lvol *named(const char *name)
{
	return MUST_GET(lvol_find(store, name));
}

static bool is_intact(void)
{
	return rig_holds(named("v"), 0, CLUSTER, 2) && rig_holds(named("v"), CLUSTER, CLUSTER, 1) &&
	       rig_holds(named("s"), 0, 2 * CLUSTER, 1) && rig_holds(named("other"), 0, CLUSTER, 3);
}

static uint64_t count_changes(void)
{
	return disk->requests[BDEV_WRITE] + disk->requests[BDEV_UNMAP] +
	       disk->requests[BDEV_WRITE_ZEROES] + disk->requests[BDEV_FLUSH];
}

struct question {
	const struct home *home;
	bool *answer;
};

static void note_discarding(void *arg)
{
	const struct question *question = arg;

	*question->answer = question->home->grace.running;
}

/* Between two passes, as one grace period may follow another. */
static bool is_discarding(const struct lvol_store *open)
{
	const struct home *home = &open->home;
	bool discarding;

	reactor_call(home->reactor, note_discarding, &(struct question){ home, &discarding });
	return discarding;
}

static bool check_finds(uint64_t errors, uint64_t warnings)
{
	const struct lvol_store *open = lvol_store_next(NULL);
	struct lvol_check check = { 0 };
	uint64_t changes;

	control_poll_until(!open || !is_discarding(open));
	changes = count_changes();
	MUST(lvol_check(&disk->bdev, &check, &rig_error));
	return check.errors == errors && check.warnings == warnings && count_changes() == changes;
}

static void damage(uint64_t offset)
{
	cut_disk_poke(disk, offset + 100, "damage", 6);
}

static int open_errno(void)
{
	struct lvol_store *opened = lvol_store_open(&disk->bdev, false, &rig_error);

	if (opened)
		lvol_store_close(opened);
	return opened ? 0 : rig_error.errnum;
}

/* ---- Version 1, byte for byte. Every later version must open this. ---- */

#define STORE_UUID "\x10\x11\x12\x13\x14\x15\x16\x17\x18\x19\x1a\x1b\x1c\x1d\x1e\x1f"

struct literal {
	size_t offset, bytes;
	const char *text;
};

#define AT(offset, text)                                                                           \
	{                                                                                          \
		offset, sizeof(text) - 1, text                                                     \
	}

/* clang-format off */
static const struct literal superblock_v1[] = {
	AT(0, "VSCSLVOL\1\0\0\0" "\x0f\x57\x97\x42" STORE_UUID),
	AT(48, "\7\0\0\0\0\0\0\0" "\3\0\0\0\0\0\0\0"), /* sequence, transaction */
	AT(64, "\0\2\0\0" "\0\x40\0\0" "\x10\0\0\0" "\x10\0\0\0"), /* 16 clusters of 16 KiB */
	AT(80, "\1\0\0\0" "\2\0\0\0" "\2\0\0\0"), /* blocks of each table; UNMAP */
	AT(96, "old"),
};

/* A snapshot of 32 KiB. Transaction 4 was to rename it, but was not committed. */
static const struct literal snapshot_v1[] = {
	AT(0, "\x01\x30\xcc\x2b" "VCAT" STORE_UUID "\5"),
	AT(36, "\3\0\0\0\0\0\0\0" "\0\x80\0\0\0\0\0\0" "\x44\x33\x22\x11\0\0\0\0" "\3"),
	AT(36 + 36, "\2\0\0\0" "ssssssssssssssss" "snap"),
	AT(274, "\4\0\0\0\0\0\0\0" "\0\x80"),
	AT(274 + 36, "\2\0\0\0" "ssssssssssssssss" "renamed"),
};

/* Its child, of 48 KiB. The second version is the current one. */
static const struct literal volume_v1[] = {
	AT(0, "\x7a\xb3\x81\x1c" "VCAT" STORE_UUID "\5\0\0\0\0\0\0\0" "\1"),
	AT(274, "\3\0\0\0\0\0\0\0" "\0\xc0\0\0\0\0\0\0" "\0\0\0\0\0\0\0\0" "\1"),
	AT(274 + 32, "\1\0\0\0" "\1\0\0\0" "vvvvvvvvvvvvvvvv" "vol"),
};

/* At index 1, the snapshot has all of cluster 10. The volume has a part of 11, and zeroes one. */
static const struct literal records_v1[] = {
	AT(0, "\x65\x64\x4f\xcc" "VMAP" STORE_UUID "\6"),
	AT(36, "\x0f\0\0\0\0\0\0\0" "\x0f\0\0\0\0\0\0\0" "\1\0\0\0" "\1\0\0\0" "\x0a\0\0\0"),
	AT(64, "\x06\0\0\0\0\0\0\0" "\x02\0\0\0\0\0\0\0" "\2\0\0\0" "\1\0\0\0" "\x0b\0\0\0"),
};

/* The partner block has no record of its own, and names the layers of those two. */
static const struct literal partners_v1[] = {
	AT(0, "\xac\xd9\xc8\x86" "VMAP" STORE_UUID "\6\0\0\0\0\0\0\0" "\x08"),
	AT(36 + 18, "\1\0"),
	AT(64 + 18, "\2\0"),
};

/* clang-format on */

static void poke_sector(uint64_t first, uint64_t second, const struct literal *parts, size_t count)
{
	uint8_t sector[SECTOR_BYTES] = { 0 };

	for (size_t i = 0; i < count; i++)
		memcpy(sector + parts[i].offset, parts[i].text, parts[i].bytes);
	cut_disk_poke(disk, first, sector, sizeof(sector));
	cut_disk_poke(disk, second, sector, sizeof(sector));
}

static void poke_empty_table(uint64_t offset, const char *magic, unsigned blocks)
{
	for (unsigned i = 0; i < blocks * SECTORS_PER_BLOCK; i++) {
		uint8_t sector[SECTOR_BYTES] = { [32] = i };
		uint32_t checksum;

		memcpy(sector + 4, magic, 4);
		memcpy(sector + 8, STORE_UUID, 16);
		checksum = format_crc(sector + 4, sizeof(sector) - 4);
		memcpy(sector, &checksum, sizeof(checksum));
		cut_disk_poke(disk, offset + i * sizeof(sector), sector, sizeof(sector));
		cut_disk_poke(disk, offset + 12 * KiB + i * sizeof(sector), sector, sizeof(sector));
	}
}

static void poke_cluster(uint32_t cluster, uint32_t stamp)
{
	alignas(uint64_t) uint8_t data[CLUSTER];

	stamp_fill(data, CLUSTER, CLUSTER, stamp);
	cut_disk_poke(disk, cluster * CLUSTER, data, CLUSTER);
}

static void test_version_1_opens(void)
{
	struct lvol_store_info info;

	create_disk(16 * CLUSTER);
	poke_empty_table(128 * KiB, "VCAT", 1);
	poke_empty_table(132 * KiB, "VMAP", 2);
	poke_sector(0, 64 * KiB, superblock_v1, ARRAY_SIZE(superblock_v1));
	poke_sector(128 * KiB, 140 * KiB, snapshot_v1, ARRAY_SIZE(snapshot_v1));
	poke_sector(128 * KiB + 512, 140 * KiB + 512, volume_v1, ARRAY_SIZE(volume_v1));
	poke_sector(132 * KiB, 144 * KiB, records_v1, ARRAY_SIZE(records_v1));
	poke_sector(136 * KiB, 148 * KiB, partners_v1, ARRAY_SIZE(partners_v1));
	poke_cluster(10, 1);
	poke_cluster(11, 2);
	CU_ASSERT(check_finds(0, 0));
	store = MUST_GET(lvol_store_open(&disk->bdev, false, &rig_error));
	CU_ASSERT_EQUAL(rig_store_info(store).damaged_blocks, 1); /* the uncommitted renaming */
	lvol_store_close(store);
	store = rig_open_store(&disk->bdev);
	info = rig_store_info(store);
	CU_ASSERT(strcmp(info.name, "old") == 0 && memcmp(info.uuid, STORE_UUID, 16) == 0);
	CU_ASSERT(info.total_clusters == 6 && info.free_clusters == 4 && info.volumes == 2);
	CU_ASSERT_STRING_EQUAL(rig_bdev(named("vol"))->name,
			       "76767676-7676-7676-7676-767676767676");
	CU_ASSERT_PTR_EQUAL(rig_info(named("vol")).parent, named("snap"));
	CU_ASSERT_EQUAL(rig_info(named("snap")).created, 0x11223344);
	CU_ASSERT(rig_holds(named("snap"), CLUSTER, CLUSTER, 1));
	CU_ASSERT(rig_holds(named("vol"), 0, 16 * KiB, 0) &&
		  rig_holds(named("vol"), 16 * KiB, 4 * KiB, 1));
	CU_ASSERT(rig_holds(named("vol"), 20 * KiB, 4 * KiB, 2) &&
		  rig_holds(named("vol"), 24 * KiB, 4 * KiB, 0));
	CU_ASSERT(rig_holds(named("vol"), 28 * KiB, 4 * KiB, 1) &&
		  rig_holds(named("vol"), 32 * KiB, 16 * KiB, 0));

	/* The next transaction must not commit the renaming with it. */
	MUST(lvol_store_rename(store, "new", &rig_error));
	rig_create(store, "third", CLUSTER, true);
	lvol_store_close(store);
	store = rig_open_store(&disk->bdev);
	CU_ASSERT_PTR_NOT_NULL(lvol_find(store, "snap"));
}

static void test_later_groups_keep_their_places(void)
{
	struct superblock grown = { .cluster_bytes = 4 * MiB,
				    .clusters = 20000,
				    .first_clusters = 100,
				    .catalog_blocks = 256,
				    .first_map_blocks = 8 };

	CU_ASSERT_EQUAL(format_block_offset(&grown, 264, 0), 400 * MiB);
	CU_ASSERT_EQUAL(format_block_offset(&grown, 264 + 77, 1), 8292 * (4 * MiB) + 308 * KiB);
	CU_ASSERT_EQUAL(format_data_clusters(&grown), 20000 - 4);
}

/* ---- Damage ---- */

static void check_block_is_expendable(uint64_t offset)
{
	for (int unreadable = 0; unreadable < 2; unreadable++) {
		if (unreadable)
			cut_disk_spoil(disk, offset / CUT_SECTOR);
		else
			damage(offset);
		CU_ASSERT(check_finds(0, 1));
		lvol_store_close(store);
		CU_ASSERT(check_finds(0, 1));
		store = rig_open_store(&disk->bdev);
		CU_ASSERT(is_intact());
		CU_ASSERT(check_finds(0, 0));
	}
}

static void test_any_one_block_can_be_lost_and_is_repaired(void)
{
	set_up();
	for (unsigned copy = 0; copy < COPIES; copy++) {
		check_block_is_expendable(copy * LVOL_SECOND_SUPERBLOCK_AT);
		for (uint32_t block = 0; block < format_table_blocks(&super); block++)
			check_block_is_expendable(format_block_offset(&super, block, copy));
	}
}

static void test_a_copy_that_missed_a_write_rolls_nothing_back(void)
{
	for (unsigned copy = 0; copy < COPIES; copy++) {
		uint8_t old[BLOCK_BYTES];
		uint64_t offset;

		set_up();
		offset = format_block_offset(&super, super.catalog_blocks, copy);
		cut_disk_peek(disk, offset, old, sizeof(old));
		rig_write(named("v"), CLUSTER, CLUSTER, 4);
		lvol_store_close(store);
		cut_disk_poke(disk, offset, old, sizeof(old));
		store = rig_open_store(&disk->bdev);
		CU_ASSERT(rig_holds(named("v"), CLUSTER, CLUSTER, 4));
	}
}

static void test_a_lost_entry_withholds_only_its_descendants(void)
{
	struct lvol_store_info info;

	set_up();
	for (unsigned copy = 0; copy < COPIES; copy++)
		damage(format_block_offset(&super, 0, copy));
	for (int i = 0; i < 2; i++) {
		lvol_store_close(store);
		store = rig_open_store(&disk->bdev);
		CU_ASSERT(rig_holds(named("other"), 0, CLUSTER, 3));
		CU_ASSERT(!rig_info(named("v")).bdev && rig_info(named("v")).fault);
		CU_ASSERT(check_finds(2, 0));
	}
	CU_ASSERT_EQUAL(lvol_delete(named("lost-1"), &rig_error), -EBUSY);
	MUST(lvol_delete(named("v"), &rig_error));
	rig_store_info(store);
	MUST(lvol_delete(named("lost-1"), &rig_error));
	info = rig_store_info(store);
	CU_ASSERT_EQUAL(info.free_clusters, info.total_clusters - 1);
	CU_ASSERT(check_finds(0, 0));
}

static void lose_map_sector(uint32_t block, unsigned sector)
{
	for (unsigned copy = 0; copy < COPIES; copy++)
		damage(format_block_offset(&super, super.catalog_blocks + block, copy) +
		       (size_t)sector * SECTOR_BYTES);
}

static bool is_withheld(const char *name)
{
	return !rig_info(named(name)).bdev && rig_info(named(name)).fault;
}

/* The second sector gets the records of "lossy" alone. The first has those of its snapshot. */
static void set_up_lossy(void)
{
	const uint64_t bytes = (RECORDS_PER_SECTOR - 4) * CLUSTER;

	set_up();
	rig_write(rig_create(store, "lossy", bytes, true), 0, bytes, 4);
	rig_snapshot(named("lossy"), "whole");
	rig_write(named("lossy"), 0, 2 * CLUSTER, 5);
}

static void test_a_lost_map_sector_withholds_only_the_volumes_in_it(void)
{
	uint64_t free_clusters;

	set_up_lossy();
	free_clusters = rig_store_info(store).free_clusters;
	lvol_store_close(store);
	lose_map_sector(0, 1);
	CU_ASSERT(check_finds(2, 0));
	for (uint32_t stamp = 6; stamp < 8; stamp++) {
		store = rig_open_store(&disk->bdev);
		CU_ASSERT(is_intact() && is_withheld("lossy") && check_finds(1, 0));
		rig_write(rig_create(store, "new", 2 * CLUSTER, true), 0, 2 * CLUSTER, stamp);
		MUST(lvol_delete(named("new"), &rig_error));
		rig_store_info(store);
		lvol_store_close(store);
	}
	store = MUST_GET(lvol_store_open(&disk->bdev, true, &rig_error));
	lvol_store_publish(store);
	CU_ASSERT(rig_holds(named("lossy"), 0, 3 * CLUSTER, 4));
	lvol_store_close(store);

	store = rig_open_store(&disk->bdev);
	MUST(lvol_revert(named("lossy"), named("whole"), &rig_error));
	CU_ASSERT(rig_holds(named("lossy"), 0, 3 * CLUSTER, 4));
	CU_ASSERT_EQUAL(rig_store_info(store).free_clusters, free_clusters + 2);
	lvol_store_close(store);
	CU_ASSERT(check_finds(0, 0));
}

static void test_a_snapshot_with_lost_records_is_never_merged(void)
{
	struct lvol_store_info info;

	set_up_lossy();
	rig_snapshot(named("lossy"), "holed");
	lvol_store_close(store);
	lose_map_sector(0, 1);
	store = rig_open_store(&disk->bdev);
	CU_ASSERT(is_withheld("holed") && is_withheld("lossy") && !is_withheld("whole"));
	MUST(lvol_delete(named("holed"), &rig_error));
	MUST(lvol_delete(named("whole"), &rig_error));
	rig_store_info(store);
	lvol_store_close(store);
	store = rig_open_store(&disk->bdev);
	CU_ASSERT(is_withheld("lossy"));
	MUST(lvol_delete(named("lossy"), &rig_error));
	info = rig_store_info(store);
	CU_ASSERT(info.free_clusters == info.total_clusters - 4 && info.volumes == 3);
	CU_ASSERT(is_intact() && check_finds(0, 0));
}

/* Also when a volume has the number of one that had records there. */
static void test_a_lost_map_sector_that_has_been_emptied_withholds_nothing(void)
{
	set_up_lossy();
	MUST(lvol_delete(named("lossy"), &rig_error));
	rig_store_info(store);
	rig_create(store, "successor", CLUSTER, true);
	lvol_store_close(store);
	lose_map_sector(0, 1);
	lose_map_sector(1, 0);
	store = rig_open_store(&disk->bdev);
	CU_ASSERT(is_intact() && !is_withheld("successor") && check_finds(0, 0));
}

static void test_a_map_sector_lost_with_its_partner_allows_only_salvage(void)
{
	uint64_t changes;

	set_up();
	lvol_store_close(store);
	lose_map_sector(0, 1);
	lose_map_sector(1, 1);
	CU_ASSERT(check_finds(2, 0));
	CU_ASSERT_EQUAL(open_errno(), EUCLEAN);
	changes = count_changes();
	store = MUST_GET(lvol_store_open(&disk->bdev, true, &rig_error));
	MUST(lvol_store_claim(store, &rig_error));
	lvol_store_publish(store);
	CU_ASSERT(is_intact() && rig_bdev(named("v"))->read_only);
	CU_ASSERT_EQUAL(lvol_delete(named("v"), &rig_error), -EPERM);
	CU_ASSERT_EQUAL(count_changes(), changes);
}

static enum bdev_status fail_catalog_reads(struct cut_disk *unused, const struct bdev_io *io)
{
	uint64_t offset = io->device_lba * CUT_SECTOR;
	bool is_bad = offset == format_block_offset(&super, 0, 0) ||
		      offset == format_block_offset(&super, 0, 1);

	return io->op == BDEV_READ && is_bad ? BDEV_IO_ERROR : BDEV_OK;
}

static void test_an_open_store_is_repaired_from_memory(void)
{
	set_up();
	lose_map_sector(0, 0);
	for (unsigned copy = 0; copy < COPIES; copy++)
		damage(format_block_offset(&super, 0, copy));
	damage(0);
	disk->fault = fail_catalog_reads;
	CU_ASSERT(check_finds(2, 1));
	MUST(lvol_store_repair(store, &rig_error));
	lvol_store_close(store);
	CU_ASSERT_EQUAL(open_errno(), EIO);
	disk->fault = NULL;
	CU_ASSERT(check_finds(0, 0));
	store = rig_open_store(&disk->bdev);
	CU_ASSERT(is_intact());
}

static void test_an_earlier_stores_metadata_is_damage(void)
{
	uint8_t earlier[BLOCK_BYTES];
	uint64_t offset;

	set_up();
	offset = format_block_offset(&super, 0, 0);
	cut_disk_peek(disk, offset, earlier, sizeof(earlier));
	lvol_store_close(store);
	lvol_store_close(rig_create_store(&disk->bdev, CLUSTER));
	cut_disk_poke(disk, offset, earlier, sizeof(earlier));
	CU_ASSERT(check_finds(0, 1));
	CU_ASSERT_PTR_NULL(lvol_next(rig_open_store(&disk->bdev), NULL));
}

static void test_what_cannot_be_opened(void)
{
	struct lvol_label label;

	set_up();
	lvol_store_close(store);
	disk->bdev.nblocks /= 2;
	CU_ASSERT_EQUAL(open_errno(), EINVAL);
	disk->bdev.nblocks *= 2;
	damage(0);
	MUST(lvol_probe(&disk->bdev, &label, &rig_error));
	CU_ASSERT(label.first_is_damaged && label.clusters == 64 && !strcmp(label.name, "store"));
	damage(LVOL_SECOND_SUPERBLOCK_AT);
	CU_ASSERT_EQUAL(open_errno(), EIO);
	super.version = 2;
	super.checksum = 0;
	super.checksum = format_crc(&super, sizeof(super));
	cut_disk_poke(disk, 0, &super, sizeof(super));
	CU_ASSERT_EQUAL(open_errno(), EPROTONOSUPPORT);
	MUST(lvol_store_destroy(rig_create_store(&disk->bdev, CLUSTER), &rig_error));
	CU_ASSERT_EQUAL(open_errno(), ENOENT);
	CU_ASSERT_PTR_NULL(disk->bdev.holder);
}

/* A million forged records in one hash chain would keep the loader busy for hours. */
static void test_records_cannot_be_aimed_at_one_bucket(void)
{
	static struct map maps[2];
	size_t moved = 0;

	set_up();
	MUST(map_open(&maps[0], &super, &rig_error) ?: map_open(&maps[1], &super, &rig_error));
	for (uint32_t index = 0; index < MAX_CLUSTERS; index += maps[0].bucket_mask + 1)
		moved += map_bucket(&maps[0], 1, index) - map_bucket(&maps[0], 1, 0) !=
			 map_bucket(&maps[1], 1, index) - map_bucket(&maps[1], 1, 0);
	CU_ASSERT(moved > 0);
	map_close(&maps[0]);
	map_close(&maps[1]);
}

/* ---- Failing writes ---- */

static uint64_t bad_lbas[COPIES];

static enum bdev_status fail_bad_writes(struct cut_disk *unused, const struct bdev_io *io)
{
	bool is_bad = io->device_lba == bad_lbas[0] || io->device_lba == bad_lbas[1];

	return io->op == BDEV_WRITE && is_bad ? BDEV_IO_ERROR : BDEV_OK;
}

static void make_unwritable(uint32_t block, unsigned copies)
{
	object_lock(&store->tables_lock); /* not between a repair's two copies */
	cut_disks_lock();
	for (unsigned copy = 0; copy < COPIES; copy++)
		bad_lbas[copy] = copy < copies
					 ? format_block_offset(&super, block, copy) / CUT_SECTOR
					 : UINT64_MAX;
	disk->fault = fail_bad_writes;
	cut_disks_unlock();
	object_unlock(&store->tables_lock);
}

static void make_map_unwritable(unsigned copies)
{
	make_unwritable(super.catalog_blocks, copies);
}

static void test_unwritable_metadata(void)
{
	set_up();
	make_map_unwritable(1);
	rig_write(named("v"), CLUSTER, 4 * KiB, 4);
	control_poll_until(rig_store_info(store).damaged_blocks == 1);
	make_map_unwritable(2);
	CU_ASSERT_EQUAL(rig_request(rig_bdev(named("v")), BDEV_UNMAP, 0, 0, CLUSTER, 0),
			BDEV_IO_ERROR);
	/* The device may have that UNMAP, so an overwrite could be lost. */
	CU_ASSERT_EQUAL(rig_request(rig_bdev(named("v")), BDEV_WRITE, 0, 0, 512, 5), BDEV_IO_ERROR);
	CU_ASSERT(rig_holds(named("other"), 0, CLUSTER, 3));
	make_map_unwritable(0);
	rig_write(named("v"), 0, 512, 6);
	CU_ASSERT_EQUAL(rig_store_info(store).damaged_blocks, 0);
	lvol_store_close(store);
	store = rig_open_store(&disk->bdev);
	CU_ASSERT(rig_holds(named("v"), 0, 512, 6) && rig_holds(named("v"), CLUSTER, 4 * KiB, 4));
}

/* With no further write or change to prompt it. */
static void test_a_repair_that_fails_is_tried_again(void)
{
	set_up();
	make_unwritable(0, 1);
	MUST(lvol_rename(named("other"), "renamed", &rig_error));
	CU_ASSERT_EQUAL(rig_store_info(store).damaged_blocks, 1);
	control_poll_until(store->retry_ns);
	make_unwritable(0, 0);
	control_poll_until(rig_store_info(store).damaged_blocks == 0);
	CU_ASSERT(check_finds(0, 0));
}

static void test_an_unwritable_block_stops_no_other_volume(void)
{
	for (int in_map = 0; in_map < 2; in_map++) {
		struct lvol *other;

		set_up();
		other = named("other");
		MUST(lvol_resize(other, 2 * CLUSTER, &rig_error));
		make_unwritable(in_map ? super.catalog_blocks : 0, COPIES);
		CU_ASSERT_EQUAL(
			rig_request(rig_bdev(named("v")), BDEV_WRITE, 0, CLUSTER, CLUSTER, 1),
			in_map ? BDEV_IO_ERROR : BDEV_OK);
		CU_ASSERT_EQUAL(lvol_rename(named("v"), "w", &rig_error), -EIO);
		rig_write(other, 0, CLUSTER, 3);
		rig_write(other, CLUSTER, CLUSTER, 4); /* needs a new record */
		MUST(bdev_flush(rig_bdev(other)));
		lvol_store_close(store);
		disk->fault = NULL;
		store = rig_open_store(&disk->bdev);
		CU_ASSERT(is_intact() && rig_holds(named("other"), CLUSTER, CLUSTER, 4));
	}
}

/* ---- Claiming ---- */

static void test_nothing_is_written_before_the_claim(void)
{
	struct lvol_store *rival;
	uint64_t changes;

	set_up();
	lvol_store_close(store);
	damage(0);
	changes = count_changes();
	store = MUST_GET(lvol_store_open(&disk->bdev, false, &rig_error));
	lvol_store_publish(store);
	CU_ASSERT(is_intact());
	CU_ASSERT_EQUAL(rig_request(rig_bdev(named("v")), BDEV_WRITE, 0, 0, 512, 5),
			BDEV_READ_ONLY);
	CU_ASSERT_EQUAL(lvol_delete(named("v"), &rig_error), -EPERM);
	CU_ASSERT_EQUAL(count_changes(), changes);

	rival = rig_open_store(&disk->bdev);
	CU_ASSERT_PTR_NOT_NULL(rig_info(lvol_find(rival, "v")).fault);
	CU_ASSERT_EQUAL(lvol_store_claim(store, &rig_error), -EBUSY);
	lvol_store_close(rival);
	CU_ASSERT_EQUAL(lvol_store_claim(store, &rig_error), -ESTALE);
}

static void test_shared_storage_has_one_owner(void)
{
	set_up();
	lvol_store_close(store);
	bdev_set_instance("another daemon");
	lvol_store_close(rig_open_store(&disk->bdev));
	disk->bdev.compare = BDEV_COMPARE_NEVER;
	bdev_set_instance("");
	store = MUST_GET(lvol_store_open(&disk->bdev, false, &rig_error));
	CU_ASSERT_EQUAL(lvol_store_claim(store, &rig_error), -EACCES);
	lvol_store_close(store);
	MUST(lvol_store_take_over(&disk->bdev, &rig_error));
	store = rig_open_store(&disk->bdev);
	CU_ASSERT(is_intact());
}

/* The owner gives freed clusters to other volumes, which a reader's map would not follow. */
static void test_another_daemons_store_is_not_read_unasked(void)
{
	set_up();
	lvol_store_close(store);
	disk->bdev.compare = BDEV_COMPARE_NEVER;
	disk->bdev.read_only = true;
	bdev_set_instance("another daemon");
	for (int salvage = 0; salvage < 2; salvage++) {
		store = MUST_GET(lvol_store_open(&disk->bdev, salvage, &rig_error));
		CU_ASSERT_EQUAL(lvol_store_claim(store, &rig_error), salvage ? 0 : -EPERM);
		lvol_store_close(store);
	}
	bdev_set_instance("");
	store = rig_open_store(&disk->bdev);
	CU_ASSERT(is_intact());
}

/* ---- Crashes that lvol_crash_test.c hits only now and then ---- */

static struct cut_image *images[256];
static unsigned image_count;
static enum cut_kind image_kind;

static void take_image(struct cut_disk *unused, const struct bdev_io *io)
{
	MUST(image_count == ARRAY_SIZE(images));
	images[image_count] = cut_disk_image(disk, image_kind, image_count);
	image_count++;
}

static void take_images(enum cut_kind kind)
{
	cut_disks_lock();
	image_kind = kind;
	disk->on_write = take_image;
	cut_disks_unlock();
}

static void restart_from(struct cut_image *image)
{
	lvol_store_close(store);
	cut_disk_load(disk, image);
	store = rig_open_store(&disk->bdev);
}

static bool restart_from_next_image(void)
{
	cut_disks_lock();
	disk->on_write = NULL;
	cut_disks_unlock();
	if (image_count == 0)
		return false;
	restart_from(images[--image_count]);
	return true;
}

static void test_a_mapping_that_a_kill_left_in_the_cache_is_made_durable(void)
{
	for (int i = 0; i < 24; i++) {
		set_up();
		take_images(CUT_KILL);
		rig_write(named("v"), CLUSTER, 512, 4);
		while (restart_from_next_image()) {
			MUST(rig_request(rig_bdev(named("v")), BDEV_WRITE, BDEV_FUA, CLUSTER, 512,
					 5));
			restart_from(cut_disk_image(disk, CUT_POWER, unit_random(UINT32_MAX)));
			CU_ASSERT(rig_holds(named("v"), CLUSTER, 512, 5));
		}
	}
}

static void test_a_merge_goes_on_from_any_point(void)
{
	struct lvol *snapshot;

	set_up();
	snapshot = rig_snapshot(named("other"), "all of which is taken over");
	take_images(CUT_KILL);
	MUST(lvol_delete(snapshot, &rig_error));
	rig_store_info(store);
	while (restart_from_next_image()) {
		rig_store_info(store);
		restart_from(cut_disk_image(disk, CUT_KILL, 0));
		CU_ASSERT(check_finds(0, 0) && is_intact());
	}
}

static uint64_t second_partner_sector(unsigned copy)
{
	return format_block_offset(&super, super.catalog_blocks + 1, copy) + SECTOR_BYTES;
}

static void roll_back_partner(const struct sector *old)
{
	MUST(bdev_flush(&disk->bdev)); /* or cached writes would land on top */
	for (unsigned copy = 0; copy < COPIES; copy++)
		cut_disk_poke(disk, second_partner_sector(copy), old, sizeof(*old));
}

/* The child's new record reaches the second sector, but its partner misses two cuts in a row. */
static void test_a_merge_that_is_cut_twice_leaves_no_record_unnamed(void)
{
	const uint64_t filler_bytes = (RECORDS_PER_SECTOR - 4) * CLUSTER;
	struct sector old_partner, first;

	set_up();
	rig_write(rig_create(store, "filler", filler_bytes, true), 0, filler_bytes, 4);
	rig_snapshot(named("other"), "merged");
	cut_disk_peek(disk, second_partner_sector(0), &old_partner, sizeof(old_partner));
	take_images(CUT_KILL);
	MUST(lvol_delete(named("merged"), &rig_error));
	rig_store_info(store);
	make_unwritable(super.catalog_blocks + 1, COPIES); /* so no later merge gets further */
	lvol_store_close(store);
	disk->on_write = NULL;
	while (image_count) {
		cut_disk_load(disk, images[--image_count]);
		roll_back_partner(&old_partner);
		cut_disk_peek(disk, format_block_offset(&super, super.catalog_blocks, 0), &first,
			      sizeof(first));
		if (!first.records[3].present) /* the parent's, which goes only after the partner */
			continue;
		store = MUST_GET(lvol_store_open(&disk->bdev, false, &rig_error));
		lvol_store_claim(store, &rig_error);
		lvol_store_close(store);
		roll_back_partner(&old_partner);
		lose_map_sector(0, 1);
		store = MUST_GET(lvol_store_open(&disk->bdev, false, &rig_error));
		lvol_store_publish(store);
		CU_ASSERT(rig_holds(named("other"), 0, CLUSTER, 3));
		lvol_store_close(store);
	}
}

static struct rig_io late_write;

static void write_as_the_catalog_is_flushed(struct cut_disk *unused, const struct bdev_io *io)
{
	static unsigned flushes;

	if (io->op == BDEV_FLUSH && ++flushes == COPIES)
		rig_io_start(&late_write, reactor_self());
}

static void test_a_power_cut_never_changes_a_snapshot(void)
{
	set_up();
	rig_io_prepare(&late_write, rig_bdev(named("v")), BDEV_WRITE, 0, CLUSTER, 4);
	disk->on_write = write_as_the_catalog_is_flushed;
	CU_ASSERT(rig_holds(rig_snapshot(named("v"), "late"), 0, CLUSTER, 4));
	rig_io_finish(&late_write);
	image_kind = CUT_POWER;
	while (image_count < 8)
		take_image(disk, NULL);
	while (restart_from_next_image())
		CU_ASSERT(rig_holds(named("late"), 0, CLUSTER, 4));
}

/* ---- Growing ---- */

static void test_a_full_store_grows_with_its_device(void)
{
	const uint64_t bytes = 300 * MiB; /* three more groups */
	uint64_t before, after, filled;

	create_disk(bytes);
	disk->bdev.nblocks = MiB / CUT_SECTOR;
	store = rig_create_store(&disk->bdev, CLUSTER);
	before = rig_store_info(store).total_clusters;
	filled = before * CLUSTER;
	rig_write(rig_create(store, "v", bytes, true), 0, filled, 1);
	MUST(bdev_flush(rig_bdev(named("v"))));
	take_images(CUT_POWER);
	MUST(bdev_resize(&disk->bdev, bytes / CUT_SECTOR, &rig_error));
	control_poll_until(rig_store_info(store).growth_clusters == 0);
	disk->on_write = NULL;
	after = rig_store_info(store).total_clusters;
	CU_ASSERT_EQUAL(after - before, (bytes - MiB) / CLUSTER - 3 * 38);
	rig_write(named("v"), filled, 12 * MiB, 2); /* more records than the first group has */
	lvol_store_close(store);
	store = rig_open_store(&disk->bdev);
	CU_ASSERT(rig_holds(named("v"), 0, filled, 1) &&
		  rig_holds(named("v"), filled, 12 * MiB, 2));

	while (restart_from_next_image()) {
		MUST(lvol_store_grow(store, &rig_error));
		CU_ASSERT_EQUAL(rig_store_info(store).free_clusters, after - before);
		CU_ASSERT(rig_holds(named("v"), 0, filled, 1));
	}
}

/* ---- Bases ---- */

static void exercise(struct bdev *base)
{
	struct lvol *volume;

	store = rig_create_store(base, CLUSTER);
	volume = rig_create(store, "inner", 4 * CLUSTER, true);
	rig_write(volume, 0, 2 * CLUSTER, 1);
	rig_snapshot(volume, "s");
	rig_write(volume, 4 * KiB, 4 * KiB, 2);
	rig_write(volume, 4 * KiB, 4 * KiB, 3);
	rig_unmap(volume, CLUSTER, CLUSTER);
	MUST(lvol_delete(named("s"), &rig_error));
	rig_store_info(store);
	lvol_store_close(store);
	store = rig_open_store(base);
	CU_ASSERT(rig_holds(named("inner"), 0, 4 * KiB, 1));
	CU_ASSERT(rig_holds(named("inner"), 4 * KiB, 4 * KiB, 3));
	CU_ASSERT(rig_holds(named("inner"), CLUSTER, 3 * CLUSTER, 0));
}

static void test_a_store_in_a_volume(void)
{
	struct lvol *outer;

	create_disk(4 * MiB);
	outer = rig_create(rig_create_store(&disk->bdev, CLUSTER), "outer", MiB, true);
	exercise(rig_bdev(outer));
	rig_snapshot(outer, "of the inner store");
	rig_write(named("inner"), 0, 4 * KiB, 4);
	CU_ASSERT(rig_holds(named("inner"), 0, 4 * KiB, 4));
	bdev_delete(&disk->bdev);
	CU_ASSERT(!lvol_store_next(NULL) && !bdev_next(NULL));
}

/* The merge queues behind an UNMAP, and meanwhile a write takes another lock in that cluster. */
static void test_a_merge_does_not_wait_for_a_hung_image(void)
{
	struct lvol_inflation *hindrance;
	struct rig_io unmap, write;
	struct cut_disk *image;
	struct lvol *clone;

	set_up();
	image = cut_disk_create("image",
				&(struct cut_disk_options){ .nblocks = CLUSTER / CUT_SECTOR });
	clone = MUST_GET(lvol_clone_external(store, &image->bdev, "c", &rig_error));
	rig_write(clone, 0, 4 * KiB, 4);
	rig_snapshot(clone, "merged");
	hindrance = MUST_GET(lvol_inflation_begin(clone, LVOL_DECOUPLE, &rig_error));
	MUST(lvol_delete(named("merged"), &rig_error));
	disk->hanging_ops = image->hanging_ops = CUT_ALL_OPS;
	rig_io_prepare(&unmap, rig_bdev(clone), BDEV_UNMAP, 4 * KiB, 4 * KiB, 0);
	rig_io_start(&unmap, 0);
	control_poll_until(disk->in_flight);
	lvol_inflation_end(hindrance);
	control_poll_until(clone->layer->merging);
	rig_io_prepare(&write, rig_bdev(clone), BDEV_WRITE, 8 * KiB, 512, 5);
	rig_io_start(&write, 0);
	control_poll_until(image->in_flight);
	disk->hanging_ops = 0;

	MUST(lvol_delete(named("s"), &rig_error));
	control_poll_until(rig_info(named("v")).allocated_clusters == 2);
	image->hanging_ops = 0;
	MUST(rig_io_finish(&unmap) ?: rig_io_finish(&write));
	CU_ASSERT_EQUAL(rig_store_info(store).volumes, 3);
	CU_ASSERT(rig_holds(clone, 0, 4 * KiB, 4) && rig_holds(clone, 8 * KiB, 512, 5));
}

static void test_a_store_on_an_encrypted_mirror_of_volumes(void)
{
	struct secret *key = MUST_GET(secret_create(64, &rig_error));
	struct bdev *members[2], *mirror;
	struct bdev_mirror_config config = {
		.name = "mirror", .member_count = 2, .members = members, .assume_clean = true
	};

	create_disk(8 * MiB);
	store = rig_create_store(&disk->bdev, CLUSTER);
	members[0] = rig_bdev(rig_create(store, "a", 8 * MiB, true));
	members[1] = rig_bdev(rig_create(store, "b", 8 * MiB, true));
	mirror = MUST_GET(bdev_mirror_create(&config, &rig_error));
	unit_random_fill(key->data, key->bytes);
	exercise(MUST_GET(bdev_crypto_create(
		mirror, &(struct bdev_crypto_config){ .name = "crypto", .key = key }, &rig_error)));
	secret_free(key);
}

static void test_a_base_with_protection(void)
{
	bdev_delete_all();
	exercise(make_ram_disk("guarded", 256, 4096, 1));
	CU_ASSERT_EQUAL(rig_bdev(named("inner"))->pi_type, 0);
}

static void test_a_base_that_is_replaced(void)
{
	struct bdev_pause *pause;
	struct cut_disk *successor;

	set_up();
	successor = cut_disk_create("successor", &(struct cut_disk_options){ .nblocks = 4096 });
	pause = bdev_pause(&disk->bdev);
	for (uint64_t at = 0; at < MiB; at += CLUSTER) {
		uint8_t data[CLUSTER];

		cut_disk_peek(disk, at, data, sizeof(data));
		cut_disk_poke(successor, at, data, sizeof(data));
	}
	MUST(bdev_replace(&disk->bdev, &successor->bdev, &rig_error));
	bdev_resume(pause);
	bdev_delete(&disk->bdev);
	CU_ASSERT(is_intact());
	rig_write(named("v"), CLUSTER, 512, 4);
	control_poll_until(rig_store_info(store).growth_clusters == 0);
	bdev_delete_all();
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(test_version_1_opens),
		TEST(test_later_groups_keep_their_places),
		TEST(test_any_one_block_can_be_lost_and_is_repaired),
		TEST(test_a_copy_that_missed_a_write_rolls_nothing_back),
		TEST(test_a_lost_entry_withholds_only_its_descendants),
		TEST(test_a_lost_map_sector_withholds_only_the_volumes_in_it),
		TEST(test_a_snapshot_with_lost_records_is_never_merged),
		TEST(test_a_lost_map_sector_that_has_been_emptied_withholds_nothing),
		TEST(test_a_map_sector_lost_with_its_partner_allows_only_salvage),
		TEST(test_an_open_store_is_repaired_from_memory),
		TEST(test_an_earlier_stores_metadata_is_damage),
		TEST(test_what_cannot_be_opened),
		TEST(test_records_cannot_be_aimed_at_one_bucket),
		TEST(test_unwritable_metadata),
		TEST(test_a_repair_that_fails_is_tried_again),
		TEST(test_an_unwritable_block_stops_no_other_volume),
		TEST(test_nothing_is_written_before_the_claim),
		TEST(test_shared_storage_has_one_owner),
		TEST(test_another_daemons_store_is_not_read_unasked),
		TEST(test_a_mapping_that_a_kill_left_in_the_cache_is_made_durable),
		TEST(test_a_merge_goes_on_from_any_point),
		TEST(test_a_merge_that_is_cut_twice_leaves_no_record_unnamed),
		TEST(test_a_power_cut_never_changes_a_snapshot),
		TEST(test_a_full_store_grows_with_its_device),
		TEST(test_a_store_in_a_volume),
		TEST(test_a_merge_does_not_wait_for_a_hung_image),
		TEST(test_a_store_on_an_encrypted_mirror_of_volumes),
		TEST(test_a_base_with_protection),
		TEST(test_a_base_that_is_replaced),
		CU_TEST_INFO_NULL,
	};

	return unit_main("lvol_store", tests);
}
