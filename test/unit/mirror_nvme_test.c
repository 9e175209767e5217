/*
 * A mirror with the NVMe driver's model as a member. Its reads go straight to the guest's memory.
 */
#include <string.h>

#include "support/nvme_rig.h"
#include "support/power_cut_disk.h"
#include "vscsi/bdev/mirror.h"

#define BLOCKS 8
#define BYTES  ((size_t)BLOCKS * 512)

static struct bdev *mirror;

static void start(void)
{
	struct cut_disk *other =
		cut_disk_create("other", &(struct cut_disk_options){ .nblocks = 8192 });

	rig_start(&(struct model_config){ RIG_DISK });
	other->bdev.never_hangs = true;
	mirror = bdev_mirror_create(
		&(struct bdev_mirror_config){ .name = "mirror",
					      .labels = BDEV_RAID_LABELS_OVERWRITE,
					      .member_count = 2,
					      .members =
						      (struct bdev *[]){ rig.disk, &other->bdev },
					      .assume_clean = true },
		&rig.error);
	CU_ASSERT_FATAL(mirror != NULL);
}

static void stop(void)
{
	bdev_delete(bdev_find("other", NULL));
	if (bdev_find("mirror", NULL))
		bdev_delete(mirror);
	rig_stop();
}

static void put(size_t offset)
{
	CU_ASSERT(rig_run(mirror, BDEV_WRITE, BDEV_FUA, 0, BLOCKS, rig.memory + offset) == BDEV_OK);
}

/* Twice, so that each member gets one. */
static void expect(size_t offset)
{
	for (unsigned i = 0; i < 2; i++) {
		uint8_t *found = memset(rig.memory + MiB, 0, BYTES);

		CU_ASSERT(rig_run(mirror, BDEV_READ, 0, 0, BLOCKS, found) == BDEV_OK);
		CU_ASSERT(memcmp(found, rig.memory + offset, BYTES) == 0);
	}
}

static enum bdev_mirror_member_state state_of_drive(void)
{
	struct bdev_mirror_member member;

	bdev_mirror_member(mirror, 0, &member);
	return member.state;
}

static void the_drive_needs_no_bounce_buffer_of_its_own(void)
{
	struct bdev_stats stats;

	start();
	put(0);
	bdev_reset_stats(rig.disk, BDEV_STATS_TOTALS);
	put(BYTES);
	expect(BYTES);
	bdev_get_stats(rig.disk, -1, &stats);
	CU_ASSERT(stats.op[BDEV_READ].requests == 1 && stats.bounced_bytes == 0);
	CU_ASSERT(nvme_model_medium_has(rig.model, 0, MiB, rig.memory + BYTES, BYTES));
	stop();
}

static void a_drive_that_is_pulled_during_a_read_costs_no_error(void)
{
	static struct rig_io read;
	unsigned fetched;

	start();
	put(0);
	expect(0);
	fetched = rig.model->counts.fetched;
	rig.model->faults.stalls = true;
	CU_ASSERT(rig_run(mirror, BDEV_READ, 0, 0, BLOCKS, rig.memory + MiB) == BDEV_OK);
	rig_prepare(&read, mirror, BDEV_READ, 0, BLOCKS, rig.memory + 2 * MiB);
	rig_submit(&read, 0);
	rig_wait_until(rig.model->counts.fetched > fetched);
	nvme_model_remove(rig.model);
	CU_ASSERT(rig_wait(&read) == BDEV_OK &&
		  memcmp(rig.memory + 2 * MiB, rig.memory, BYTES) == 0);
	put(BYTES);
	expect(BYTES);
	rig_wait_until(state_of_drive() == BDEV_MEMBER_MISSING);
	stop();
}

/* The drive has the guest's buffer, so the read waits until the driver gives up on it. */
static void a_drive_that_hangs_during_a_read_costs_no_error(void)
{
	unsigned enables;

	start();
	put(0);
	enables = rig.model->counts.enables;
	nvme_policy.io_timeout_ns = NS_PER_MS;
	rig.model->faults.stalls = true;
	expect(0);
	CU_ASSERT(rig.model->counts.enables > enables);
	nvme_policy.io_timeout_ns = NVME_DEFAULT_IO_TIMEOUT_NS;
	rig.model->faults.stalls = false;
	stop();
}

int main(void)
{
	return unit_main("mirror_nvme",
			 (CU_TestInfo[]){
				 TEST(the_drive_needs_no_bounce_buffer_of_its_own),
				 TEST(a_drive_that_is_pulled_during_a_read_costs_no_error),
				 TEST(a_drive_that_hangs_during_a_read_costs_no_error),
				 CU_TEST_INFO_NULL,
			 });
}
