/* The list of jobs, their pace, and the copy loop. */
#include <string.h>

#include "bdev/core.h"
#include "bdev/job_private.h"
#include "support/initiator.h"
#include "support/power_cut_disk.h"
#include "support/unit.h"
#include "vscsi/bdev/copy.h"
#include "vscsi/bdev/wipe.h"

#define BLOCK	   512
#define DISK_BYTES (12 * MiB)
#define NBLOCKS	   (DISK_BYTES / BLOCK)

static uint8_t expected[DISK_BYTES], found[DISK_BYTES];

static uint64_t start(int (*run)(struct job *, void *, struct error *), void *arg, uint64_t rate)
{
	return job_start(&(struct job_spec){ .kind = "test",
					     .device = "disk",
					     .total_bytes = DISK_BYTES,
					     .bytes_per_s = rate,
					     .run = run,
					     .arg = arg });
}

static const struct job_info *finish(uint64_t id)
{
	job_wait(id);
	return job_find(id, NULL);
}

static void transfer(struct bdev *bdev, enum bdev_op op, uint64_t offset, uint8_t *disk,
		     uint32_t bytes)
{
	struct iovec segment;
	struct bdev_io io = { .op = op,
			      .lba = offset / BLOCK,
			      .nblocks = bytes / BLOCK,
			      .data = io_vec_over(&segment, disk + offset, bytes) };

	WITHOUT_CONTROL_LOCK(bdev_submit_and_wait(bdev, &io));
	CU_ASSERT(io.status == BDEV_OK);
}

static int copy_all(struct job *job, void *arg, struct error *error)
{
	struct copy *copy = arg;
	int rc = copy_open(copy, job, error);

	rc = rc ?: copy_range(copy, (struct block_range){ 0, copy->from->nblocks }, error);
	copy_close(copy);
	return rc;
}

static struct cut_disk *stale_disk(const char *name, enum cut_unmap unmap)
{
	return cut_disk_create(name, &(struct cut_disk_options){ .nblocks = NBLOCKS,
								 .max_delay_passes = 2,
								 .unmap = unmap });
}

static struct bdev *sparse_disk(void)
{
	struct bdev *disk = make_ram_disk("source", NBLOCKS, BLOCK, 0);

	memset(expected, 0, sizeof(expected));
	for (unsigned i = 0; i < 100; i++) {
		uint64_t offset = unit_random(3 * MiB / BLOCK) * BLOCK + i % 2 * 8 * MiB;
		uint32_t bytes = (1 + unit_random(16)) * BLOCK;

		unit_random_fill(expected + offset, bytes);
		transfer(disk, BDEV_WRITE, offset, expected, bytes);
	}
	return disk;
}

static void a_copy_leaves_no_old_data_and_writes_no_zeroes(void)
{
	for (enum cut_unmap unmap = 0; unmap <= CUT_UNMAP_NONE; unmap++) {
		struct cut_disk *to = stale_disk("to", unmap);
		struct copy copy = { .from = sparse_disk(),
				     .to = &to->bdev,
				     .lock = range_lock_create() };

		CU_ASSERT(finish(start(copy_all, &copy, 0))->state == JOB_DONE);
		cut_disk_peek(to, 0, found, DISK_BYTES);
		CU_ASSERT(memcmp(found, expected, DISK_BYTES) == 0);
		CU_ASSERT(unmap == CUT_UNMAP_NONE || to->blocks[BDEV_WRITE] <= 100 * 24);
		range_lock_free(copy.lock);
		bdev_delete_all();
	}
}

static void a_failure_names_the_device(void)
{
	struct cut_disk *to = stale_disk("to", CUT_UNMAP_ZEROES);
	struct copy copy = { .from = sparse_disk(), .to = &to->bdev };
	const struct job_info *info;

	to->failing_ops = BIT(BDEV_WRITE);
	info = finish(start(copy_all, &copy, 0));
	CU_ASSERT(info->state == JOB_FAILED && strstr(info->error.text, "of 'to' failed"));
	CU_ASSERT(copy.failed == copy.to && info->done_bytes < DISK_BYTES);
	bdev_delete_all();
}

static void a_slow_job_is_hurried_or_cancelled(void)
{
	struct copy copy = { .from = &stale_disk("from", 0)->bdev,
			     .to = &stale_disk("to", 0)->bdev };
	uint64_t id = start(copy_all, &copy, 1);

	control_poll_until(job_find(id, NULL)->done_bytes > 0);
	control_sleep_ms(20);
	CU_ASSERT(job_find(id, NULL)->done_bytes == 64 * KiB);
	CU_ASSERT(job_set_rate(id, 0, NULL) == 0 && finish(id)->state == JOB_DONE);
	CU_ASSERT(job_cancel(id, NULL) == -EINVAL && job_cancel(id + 1, NULL) == -ENOENT);

	id = start(copy_all, &copy, 1);
	control_poll_until(job_find(id, NULL)->done_bytes > 0);
	jobs_stop_all();
	CU_ASSERT(job_find(id, NULL)->state == JOB_CANCELLED);
	bdev_delete_all();
}

static void a_job_is_cancelled_during_a_pause(void)
{
	struct copy copy = { .from = sparse_disk(), .to = &stale_disk("to", 0)->bdev };
	struct bdev_pause *pause = bdev_pause(copy.to);
	uint64_t id = start(copy_all, &copy, 0);

	job_stop(id);
	CU_ASSERT(job_find(id, NULL)->state == JOB_CANCELLED);
	bdev_resume(pause);
	bdev_delete_all();
}

static enum bdev_result (*honest_submit)(void *queue, struct bdev_io *io);

static enum bdev_result ignore_zeroing(void *queue, struct bdev_io *io)
{
	return io->op == BDEV_WRITE_ZEROES ? bdev_done(io, BDEV_OK) : honest_submit(queue, io);
}

static void check_wipe(struct cut_disk *disk)
{
	uint64_t id = 0;

	CU_ASSERT_FATAL(bdev_wipe_start(&disk->bdev, 0, &id, NULL) == 0);
	CU_ASSERT(finish(id)->state == JOB_DONE);
	cut_disk_load(disk, cut_disk_image(disk, CUT_POWER, id));
	cut_disk_peek(disk, 0, found, DISK_BYTES);
	CU_ASSERT(is_zero(found, DISK_BYTES));
	bdev_delete_all();
}

static void a_wipe_outlasts_a_power_cut_whatever_the_drive_does(void)
{
	struct cut_disk *liar;

	for (enum cut_unmap unmap = 0; unmap <= CUT_UNMAP_NONE; unmap++)
		check_wipe(stale_disk("disk", unmap));
	liar = stale_disk("liar", CUT_UNMAP_ZEROES);
	honest_submit = liar->bdev.driver->submit;
	for (unsigned reactor = 0; reactor < reactor_count(); reactor++)
		bdev_channel(&liar->bdev, reactor)->submit = ignore_zeroing;
	check_wipe(liar);
}

static int do_nothing(struct job *job, void *arg, struct error *error)
{
	return 0;
}

static int wait_for_cancel(struct job *job, void *arg, struct error *error)
{
	return job_pace(job, DISK_BYTES);
}

static void the_history_is_bounded_and_keeps_running_jobs(void)
{
	uint64_t running = start(wait_for_cancel, NULL, 1), first = start(do_nothing, NULL, 0);
	unsigned count = 0;

	/* Jobs are forgotten in the order of their ends, and only once their threads have left. */
	workqueue_drain(&container_of(job_find(first, NULL), struct job, info)->worker);
	for (unsigned i = 0; i < 3 * JOB_HISTORY; i++)
		job_wait(start(do_nothing, NULL, 0));
	job_stop(running);
	for (const struct job_info *info = NULL; (info = job_next(info));)
		count++;
	CU_ASSERT(count == JOB_HISTORY && job_find(running, NULL) && !job_find(first, NULL));
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(a_copy_leaves_no_old_data_and_writes_no_zeroes),
		TEST(a_failure_names_the_device),
		TEST(a_slow_job_is_hurried_or_cancelled),
		TEST(a_job_is_cancelled_during_a_pause),
		TEST(a_wipe_outlasts_a_power_cut_whatever_the_drive_does),
		TEST(the_history_is_bounded_and_keeps_running_jobs),
		CU_TEST_INFO_NULL,
	};

	return unit_main("job", tests);
}
