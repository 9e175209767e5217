/* Recognising what a device holds. test/daemon/test_volumes.py has real file systems. */
#include "vscsi/bdev/signature.h"

#include <string.h>

#include "support/unit.h"
#include "vscsi/bdev/memory.h"

#define BLOCK 512

static struct bdev *new_disk(uint64_t bytes)
{
	struct bdev_memory_config config = { "disk", .nblocks = bytes / BLOCK,
					     .block_size = BLOCK };

	return bdev_malloc_create(&config, NULL);
}

static void put(struct bdev *bdev, uint64_t offset, const void *content, size_t bytes)
{
	uint8_t block[BLOCK] = { 0 };
	struct iovec segment;
	struct bdev_io io = { .op = BDEV_WRITE,
			      .lba = offset / BLOCK,
			      .nblocks = 1,
			      .data = io_vec_over(&segment, block, BLOCK) };

	memcpy(block + offset % BLOCK, content, bytes);
	WITHOUT_CONTROL_LOCK(CU_ASSERT_EQUAL(bdev_submit_and_wait(bdev, &io), BDEV_OK));
}

static void expect_and_delete(struct bdev *bdev, const char *text)
{
	struct bdev_signature found;

	CU_ASSERT_EQUAL(bdev_find_signature(bdev, &found, NULL), 0);
	CU_ASSERT_STRING_EQUAL(found.text, text);
	bdev_delete(bdev);
}

static void a_blank_disk_of_any_size_has_none(void)
{
	const uint64_t sizes[] = { BLOCK, 5 * MiB, 5 * MiB + BLOCK, 7 * MiB + BLOCK, 64 * MiB };

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++)
		expect_and_delete(new_disk(sizes[i]), "");
}

static void labels_that_libblkid_lacks_are_known(void)
{
	struct bdev *bdev = new_disk(MiB);

	put(bdev, 0, "SPDKBLOB", 8);
	expect_and_delete(bdev, "an SPDK volume store");
}

static void a_partition_table_is_found(void)
{
	const uint8_t table[66] = { [4] = 0x83, [8] = 1, [12] = 100, [64] = 0x55, 0xaa };
	struct bdev *bdev = new_disk(16 * MiB);

	put(bdev, 446, table, sizeof(table));
	expect_and_delete(bdev, "a partition table (dos)");
}

static void a_label_at_the_end_is_found(void)
{
	const char label[] = "Intel Raid ISM Cfg Sig. 1.0.00";
	const uint64_t bytes = 64 * MiB + BLOCK;
	struct bdev *bdev = new_disk(bytes);

	put(bdev, bytes - UINT64_C(2) * BLOCK, label, sizeof(label));
	expect_and_delete(bdev, "a signature (isw_raid_member)");
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(a_blank_disk_of_any_size_has_none),
		TEST(labels_that_libblkid_lacks_are_known),
		TEST(a_partition_table_is_found),
		TEST(a_label_at_the_end_is_found),
		CU_TEST_INFO_NULL,
	};

	return unit_main("signature", tests);
}
