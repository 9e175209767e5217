/* The power-cut disk itself: it must lose all that a real disk may, and nothing else. */
#include <string.h>

#include "support/power_cut_disk.h"
#include "support/unit.h"

#define BLOCK 512
#define SEEDS 400

static struct cut_disk *create(struct cut_disk_options options)
{
	options.nblocks = 256;
	options.max_delay_passes = 3;
	return cut_disk_create("disk", &options);
}

static enum bdev_status run(struct cut_disk *disk, struct bdev_io io, uint8_t fill)
{
	uint8_t data[8 * BLOCK];
	struct iovec segment;

	memset(data, fill, sizeof(data));
	if (io.op <= BDEV_WRITE)
		io.data = io_vec_over(&segment, data, (size_t)io.nblocks * BLOCK);
	WITHOUT_CONTROL_LOCK(bdev_submit_and_wait(&disk->bdev, &io));
	return io.status;
}

static void write_two(struct cut_disk *disk, uint64_t lba, uint8_t fill, uint8_t flags)
{
	struct bdev_io io = { .op = BDEV_WRITE, .flags = flags, .lba = lba, .nblocks = 2 };

	CU_ASSERT(run(disk, io, fill) == BDEV_OK);
}

/* A bit for each outcome that is seen: which of the two blocks at `lba` hold `fill`. */
static unsigned outcomes(struct cut_disk *disk, enum cut_kind kind, uint64_t lba, uint8_t fill)
{
	unsigned seen = 0;

	for (unsigned seed = 0; seed < SEEDS; seed++) {
		struct cut_image *image = cut_disk_image(disk, kind, seed);
		uint8_t data[2 * BLOCK];

		cut_image_read(image, lba * BLOCK, data, sizeof(data));
		seen |= BIT((data[0] == fill) + 2 * (data[BLOCK] == fill));
		cut_image_free(image);
	}
	return seen;
}

#define ANYTHING 0xf
#define WHOLE	 0x8

static void only_flushed_and_fua_writes_are_safe(void)
{
	struct cut_disk *disk = create((struct cut_disk_options){ 0 });

	write_two(disk, 0, 1, 0);
	write_two(disk, 2, 2, 0);
	write_two(disk, 2, 3, BDEV_FUA);
	CU_ASSERT(outcomes(disk, CUT_POWER, 0, 1) == ANYTHING);
	CU_ASSERT(outcomes(disk, CUT_POWER, 2, 3) == WHOLE);
	CU_ASSERT(outcomes(disk, CUT_KILL, 0, 1) == WHOLE);

	cut_disk_load(disk, cut_disk_image(disk, CUT_KILL, 0));
	CU_ASSERT(outcomes(disk, CUT_POWER, 0, 1) == ANYTHING);
	disk->failing_ops = BIT(BDEV_FLUSH);
	CU_ASSERT(bdev_flush(&disk->bdev) == BDEV_IO_ERROR);
	CU_ASSERT(outcomes(disk, CUT_POWER, 0, 1) == ANYTHING);
	disk->failing_ops = 0;
	CU_ASSERT(bdev_flush(&disk->bdev) == BDEV_OK);
	CU_ASSERT(outcomes(disk, CUT_POWER, 0, 1) == WHOLE);
	bdev_delete(&disk->bdev);
}

static void a_flush_misses_a_write_that_completes_after_it_began(void)
{
	struct cut_image *image = cut_image_create(BLOCK, BLOCK, false);
	uint64_t write = cut_image_write(image, 0, NULL, BLOCK, false);
	uint64_t began = cut_image_begin_flush(image);
	unsigned lost = 0;

	cut_image_complete(image, write, false);
	cut_image_end_flush(image, began);
	for (unsigned seed = 0; seed < SEEDS; seed++) {
		struct cut_image *after = cut_image_copy(image, CUT_POWER, seed);
		uint8_t data[BLOCK];

		cut_image_read(after, 0, data, BLOCK);
		lost += cut_is_stale(data, BLOCK);
		cut_image_free(after);
	}
	CU_ASSERT(lost > 0 && lost < SEEDS);
	cut_image_free(image);
}

static void unmapped_blocks_read_as_anything_unless_promised(void)
{
	for (enum cut_unmap unmap = CUT_UNMAP_ANYTHING; unmap <= CUT_UNMAP_ZEROES; unmap++) {
		struct cut_disk *disk = create((struct cut_disk_options){ .unmap = unmap });
		unsigned zeroed = 0;
		uint8_t byte;

		CU_ASSERT(run(disk, (struct bdev_io){ .op = BDEV_UNMAP, .nblocks = 64 }, 0) == 0);
		for (uint64_t lba = 0; lba < 64; lba++) {
			cut_disk_peek(disk, lba * BLOCK, &byte, 1);
			zeroed += byte == 0;
		}
		CU_ASSERT(zeroed > 0 && (zeroed == 64) == disk->bdev.unmap_zeroes);
		bdev_delete(&disk->bdev);
	}
}

static void a_spoiled_block_is_unreadable_until_it_is_written(void)
{
	struct cut_disk *disk = create((struct cut_disk_options){ .completes_inline = true });
	struct bdev_io read = { .op = BDEV_READ, .nblocks = 8 };

	cut_disk_spoil(disk, 7);
	CU_ASSERT(run(disk, read, 0) == BDEV_IO_ERROR);
	write_two(disk, 6, 1, 0);
	CU_ASSERT(run(disk, read, 0) == BDEV_OK);
	bdev_delete(&disk->bdev);
}

int main(void)
{
	return unit_main("power_cut_disk",
			 (CU_TestInfo[]){
				 TEST(only_flushed_and_fua_writes_are_safe),
				 TEST(a_flush_misses_a_write_that_completes_after_it_began),
				 TEST(unmapped_blocks_read_as_anything_unless_promised),
				 TEST(a_spoiled_block_is_unreadable_until_it_is_written),
				 CU_TEST_INFO_NULL,
			 });
}
