/* A good flush or FUA write is on the medium, whatever lies between and whatever went before. */
#include <string.h>

#include "support/nvme_rig.h"
#include "vscsi/bdev/fault.h"
#include "vscsi/bdev/nvme.h"
#include "vscsi/bdev/raid.h"
#include "vscsi/bdev/split.h"

#define BLOCKS 512 /* of each test write: several strips */
#define BYTES  (BLOCKS * 512)

static const struct model_config cached_drive = {
	.write_cache = true,
	.optional_commands = true,
	.reorders = true,
	.transfer_shift = 3,
	.namespaces = { { .id = 1, .nblocks = 8192, .block_shift = 9 },
			{ .id = 2, .nblocks = 8192, .block_shift = 9 } },
};

/* ---- Stacks ---- */

static void write_on(unsigned reactor, struct bdev *bdev, unsigned flags, uint8_t *data)
{
	struct rig_io request;

	rig_prepare(&request, bdev, BDEV_WRITE, 0, BLOCKS, data);
	request.io.flags = flags;
	rig_submit(&request, reactor);
	CU_ASSERT_EQUAL(rig_wait(&request), BDEV_OK);
}

/* Wherever a stack has put them. */
static unsigned blocks_on_medium(const uint8_t *data)
{
	unsigned found = 0;

	pthread_mutex_lock(&rig.model->lock);
	for (unsigned store = 0; store < 2; store++) {
		for (size_t at = 0; at < MODEL_DATA_BYTES; at += 512) {
			const uint8_t *block = rig.model->stores[store].medium + at;
			uint32_t index;

			memcpy(&index, block, sizeof(index));
			found += index < BLOCKS && !memcmp(block, data + index * 512, 512);
		}
	}
	pthread_mutex_unlock(&rig.model->lock);
	return found;
}

static uint8_t *numbered_blocks(uint8_t *data)
{
	for (uint32_t index = 0; index < BLOCKS; index++)
		memcpy(data + index * 512, &index, sizeof(index));
	return data;
}

/* The last write is at an odd address, so it is also bounced. */
static void expect_durable(struct bdev *top)
{
	uint8_t *flushed = numbered_blocks(rig.memory);
	uint8_t *forced = numbered_blocks(rig.memory + MiB);
	uint8_t *bounced = numbered_blocks(rig.memory + 2 * MiB + 1);

	CU_ASSERT_FATAL(top && top->write_cache);
	write_on(1, top, 0, flushed);
	CU_ASSERT_EQUAL(blocks_on_medium(flushed), 0);
	CU_ASSERT_EQUAL(rig_flush(top), BDEV_OK);
	CU_ASSERT_EQUAL(blocks_on_medium(flushed), BLOCKS);

	write_on(0, top, BDEV_FUA, forced);
	CU_ASSERT_EQUAL(blocks_on_medium(forced), BLOCKS);
	write_on(1, top, BDEV_FUA, bounced);
	CU_ASSERT_EQUAL(blocks_on_medium(bounced), BLOCKS);
}

static struct bdev *split(struct bdev *base)
{
	char name[NAME_BYTES + 2];

	CU_ASSERT(bdev_split_create(base, 2, 0, &rig.error) == 0);
	stpcpy(stpcpy(name, base->name), "p1");
	return bdev_find(name, NULL);
}

static struct bdev *filters(struct bdev *base)
{
	static const uuid_t derived;
	struct bdev *delay = bdev_delay_create(base, "delay", derived, &rig.error);

	bdev_delay_set(delay, BDEV_LATENCY_P99_WRITE, 100);
	bdev_delay_set(delay, BDEV_LATENCY_AVG_WRITE, 100);
	return bdev_error_create(delay, derived, &rig.error);
}

static struct bdev *stripe(struct bdev *first)
{
	struct bdev *members[] = { first, bdev_find("Dn2", NULL) };
	struct bdev_raid_config config = {
		.name = "raid", .strip_kib = 64, .member_count = 2, .members = members
	};

	return bdev_raid_create(&config, &rig.error);
}

static struct bdev *bare(struct bdev *base)
{
	return base;
}

static struct bdev *everything(struct bdev *base)
{
	return split(stripe(filters(base)));
}

static void flush_and_fua_reach_the_medium_through_every_stack(void)
{
	struct bdev *(*const stacks[])(struct bdev *) = { bare, split, filters, stripe,
							  everything };

	for (unsigned i = 0; i < ARRAY_SIZE(stacks); i++) {
		rig_start(&cached_drive);
		expect_durable(stacks[i](rig.disk));
		rig_stop();
	}
}

static void detaching_flushes_and_shuts_down_in_order(void)
{
	rig_start(&cached_drive);
	write_on(1, rig.disk, 0, rig.memory);
	rig.model->counts.by_opcode[0x00] = 0;
	CU_ASSERT(bdev_nvme_detach(rig.drive));
	CU_ASSERT(rig.model->counts.by_opcode[0x00] > 0 &&
		  rig.model->counts.orderly_shutdowns == 1);
	CU_ASSERT(nvme_model_medium_has(rig.model, 0, 0, rig.memory, BYTES));
	rig_stop();
}

/* ---- Resets ---- */

static void crash_the_drive(void)
{
	unsigned enables = rig.model->counts.enables;

	rig.model->faults.fatal = true;
	rig_wait_until(rig.model->counts.enables > enables);
}

static void a_reset_saves_the_cache_first(void)
{
	rig_start(&cached_drive);
	write_on(1, rig.disk, 0, rig.memory);
	CU_ASSERT(bdev_nvme_reset(rig.drive, &rig.error) == 0);
	CU_ASSERT_EQUAL(rig_flush(rig.disk), BDEV_OK);
	CU_ASSERT(nvme_model_medium_has(rig.model, 0, 0, rig.memory, BYTES));

	/* What was saved then is not counted as lost later. */
	write_on(1, rig.disk, 0, rig.memory);
	CU_ASSERT(bdev_nvme_reset(rig.drive, &rig.error) == 0);
	crash_the_drive();
	CU_ASSERT_EQUAL(rig_flush(rig.disk), BDEV_OK);
	rig_stop();
}

static void a_crash_with_a_clean_cache_costs_nothing(void)
{
	rig_start(&cached_drive);
	write_on(1, rig.disk, 0, rig.memory);
	CU_ASSERT_EQUAL(rig_flush(rig.disk), BDEV_OK);
	write_on(0, rig.disk, BDEV_FUA, rig.memory + MiB);
	crash_the_drive();
	CU_ASSERT_EQUAL(rig_flush(rig.disk), BDEV_OK);
	CU_ASSERT(nvme_model_medium_has(rig.model, 0, 0, rig.memory + MiB, BYTES));
	rig_stop();
}

static void a_lost_cache_fails_every_flush_until_the_loss_is_accepted(void)
{
	struct rig_io flush;

	rig_start(&cached_drive);
	write_on(1, rig.disk, 0, rig.memory);
	rig.model->faults.losses = 1;
	rig_prepare(&flush, rig.disk, BDEV_FLUSH, 0, 0, NULL);
	rig_submit(&flush, 0);
	rig_wait_until(rig.model->faults.losses == 0);
	crash_the_drive();

	CU_ASSERT_EQUAL(rig_wait(&flush), BDEV_IO_ERROR);
	CU_ASSERT_FALSE(nvme_model_medium_has(rig.model, 0, 0, rig.memory, BYTES));
	CU_ASSERT(bdev_nvme_reset(rig.drive, &rig.error) == 0);
	CU_ASSERT_EQUAL(rig_flush(rig.disk), BDEV_IO_ERROR);
	CU_ASSERT_EQUAL(rig_flush(bdev_find("Dn2", NULL)), BDEV_OK);

	CU_ASSERT(bdev_accept_loss(rig.disk, &rig.error) == 0);
	CU_ASSERT_EQUAL(rig_flush(rig.disk), BDEV_OK);
	rig_stop();
}

static void a_cache_that_is_not_confirmed_saved_counts_as_lost(void)
{
	rig_start(&cached_drive);
	CU_ASSERT_EQUAL(rig_run(rig.disk, BDEV_WRITE_ZEROES, 0, 0, 8, NULL), BDEV_OK);
	rig.model->faults.ignores_shutdown = true;
	nvme_policy.admin_timeout_ns = NS_PER_S;
	CU_ASSERT(bdev_nvme_reset(rig.drive, &rig.error) == 0);
	rig.model->faults.ignores_shutdown = false;
	CU_ASSERT_EQUAL(rig_flush(rig.disk), BDEV_IO_ERROR);
	rig_stop();
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(flush_and_fua_reach_the_medium_through_every_stack),
		TEST(detaching_flushes_and_shuts_down_in_order),
		TEST(a_reset_saves_the_cache_first),
		TEST(a_crash_with_a_clean_cache_costs_nothing),
		TEST(a_lost_cache_fails_every_flush_until_the_loss_is_accepted),
		TEST(a_cache_that_is_not_confirmed_saved_counts_as_lost),
		CU_TEST_INFO_NULL,
	};

	return unit_main("nvme_durability", tests);
}
