/* An encrypted device on the model of an NVMe drive, and while its base is replaced. */
#include <string.h>

#include "support/nvme_rig.h"
#include "vscsi/bdev/crypto.h"
#include "vscsi/bdev/memory.h"

#define BLOCK	    512
#define LANES	    24
#define LANE_BLOCKS 320 /* more than one bounce buffer */
#define LANE_BYTES  ((size_t)LANE_BLOCKS * BLOCK)
#define ALL_BLOCKS  (LANES * LANE_BLOCKS)
#define ALL_BYTES   (LANES * LANE_BYTES)

static struct rig_io requests[LANES];

static struct bdev *encrypt_base(struct bdev *base)
{
	struct secret *key = secret_create(64, NULL);
	struct bdev *bdev;

	unit_random_fill(key->data, key->bytes);
	bdev = bdev_crypto_create(base, &(struct bdev_crypto_config){ .name = "C", .key = key },
				  NULL);
	secret_free(key);
	CU_ASSERT_FATAL(bdev != NULL);
	return bdev;
}

/* From an odd address, which no drive can use. */
static uint8_t *plaintext(void)
{
	return rig.memory + 1;
}

static void start_writes(struct bdev *bdev, unsigned first, unsigned end)
{
	for (size_t lane = first; lane < end; lane++) {
		rig_prepare(&requests[lane], bdev, BDEV_WRITE, lane * LANE_BLOCKS, LANE_BLOCKS,
			    plaintext() + lane * LANE_BYTES);
		rig_submit(&requests[lane], lane % 2);
	}
}

static uint8_t *read_all(struct bdev *bdev)
{
	uint8_t *buffer = rig.memory + RIG_MEMORY_BYTES / 2;

	CU_ASSERT(rig_run(bdev, BDEV_READ, 0, 0, ALL_BLOCKS, buffer) == BDEV_OK);
	return buffer;
}

static void finish_and_check(struct bdev *bdev)
{
	const uint8_t *stored;

	for (unsigned lane = 0; lane < LANES; lane++)
		CU_ASSERT(rig_wait(&requests[lane]) == BDEV_OK);
	CU_ASSERT(!memcmp(read_all(bdev), plaintext(), ALL_BYTES));
	stored = read_all(bdev_base(bdev, 0));
	for (size_t at = 0; at < ALL_BYTES; at += BLOCK)
		CU_ASSERT_FATAL(memcmp(stored + at, plaintext() + at, BLOCK) != 0);
}

static void a_drive_takes_its_buffers_without_another_copy(void)
{
	struct bdev_stats stats;
	struct bdev *bdev;

	rig_start(&(struct model_config){ RIG_DISK });
	bdev = encrypt_base(rig.disk);
	bdev_reset_stats(rig.disk, BDEV_STATS_TOTALS);
	start_writes(bdev, 0, LANES);
	finish_and_check(bdev);
	bdev_get_stats(rig.disk, -1, &stats);
	CU_ASSERT(stats.bounced_bytes == 0 && !bdev->wants_dma);
	rig_stop();
}

static struct bdev *create_ram(const char *name)
{
	return bdev_malloc_create(&(struct bdev_memory_config){ .name = name,
								.nblocks = ALL_BLOCKS,
								.block_size = BLOCK },
				  NULL);
}

static void writes_go_on_while_the_base_is_replaced(void)
{
	struct bdev *old = create_ram("old"), *successor = create_ram("new");
	struct bdev *bdev = encrypt_base(old);
	struct bdev_pause *pause;

	rig_start(&(struct model_config){ RIG_DISK });
	start_writes(bdev, 0, LANES / 2);
	bdev_resume(bdev_pause(old));
	for (unsigned lane = 0; lane < LANES / 2; lane++)
		rig_wait(&requests[lane]);
	CU_ASSERT(rig_run(successor, BDEV_WRITE, 0, 0, ALL_BLOCKS, read_all(old)) == BDEV_OK);

	pause = bdev_pause(old);
	start_writes(bdev, LANES / 2, LANES);
	CU_ASSERT_FATAL(bdev_replace(old, successor, NULL) == 0);
	bdev_resume(pause);
	bdev_delete(old);
	finish_and_check(bdev);
	bdev_delete(successor);
	rig_stop();
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(a_drive_takes_its_buffers_without_another_copy),
		TEST(writes_go_on_while_the_base_is_replaced),
		CU_TEST_INFO_NULL,
	};

	return unit_main("crypto", tests);
}
