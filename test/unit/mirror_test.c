/* A mirror's rules, one at a time. mirror_power_cut_test.c mixes them at random. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "bdev/core.h"
#include "support/mirror_bed.h"
#include "support/unit.h"

enum {
	A,
	B,
	C
};

#define ONLY(disk)   BIT(disk)
#define BOTH	     (BIT(A) | BIT(B))
#define REGION_BYTES ((uint64_t)BED_REGION_BLOCKS * BED_BLOCK)

static void open_pair(bool labelled)
{
	bed_open(2, labelled, (struct cut_disk_options){ .max_delay_passes = 2 });
}

static enum bdev_status run(enum bdev_op op, uint64_t lba, uint8_t *block)
{
	struct bdev_io io = { .op = op, .lba = lba, .nblocks = 1 };
	struct iovec segment;

	if (block)
		io.data = io_vec_over(&segment, block, BED_BLOCK);
	WITHOUT_CONTROL_LOCK(bdev_submit_and_wait(bed.bdev, &io));
	return io.status;
}

static enum bdev_status put(uint64_t lba, uint8_t fill)
{
	uint8_t block[BED_BLOCK];

	return run(BDEV_WRITE, lba, memset(block, fill, sizeof(block)));
}

static int get(uint64_t lba)
{
	uint8_t block[BED_BLOCK];

	return run(BDEV_READ, lba, block) == BDEV_OK ? block[0] : -1;
}

static uint8_t byte_on(unsigned disk, uint64_t lba)
{
	uint8_t byte;

	cut_disk_peek(bed.disks[disk], bed_offset(lba), &byte, 1);
	return byte;
}

/* It misses this write, and then works again. */
static void put_without(unsigned disk, uint64_t lba, uint8_t fill)
{
	bed.disks[disk]->failing_ops = CUT_ALL_OPS;
	CU_ASSERT(put(lba, fill) == BDEV_OK);
	CU_ASSERT(bed_member(disk).state == BDEV_MEMBER_DROPPED);
	bed.disks[disk]->failing_ops = 0;
}

static void crash(enum cut_kind kind)
{
	struct bed_image *image = bed_take_image(kind, 1);

	bed_stop();
	bed_load_image(image);
	bed_free_image(image);
}

static bool is_refused(unsigned present, const char *words)
{
	return !bed_start(present, false) && strstr(bed.error.text, words);
}

static void expect_whole(void)
{
	bed_await_jobs();
	CU_ASSERT(bdev_condition(bed.bdev).state == BDEV_ONLINE);
	CU_ASSERT(bed_disks_agree(BIT(bed.count) - 1));
}

static const struct job_info *last_job(void)
{
	const struct job_info *last = NULL;

	for (const struct job_info *job = NULL; (job = job_next(job));)
		last = job;
	return last;
}

/* ---- Stale members ---- */

static void a_stale_member_alone_is_not_served(void)
{
	for (unsigned labelled = 0; labelled < 2; labelled++) {
		open_pair(labelled);
		put_without(A, 0, 7);
		crash(CUT_KILL);
		CU_ASSERT(is_refused(ONLY(A), "It needs 'b'"));
		CU_ASSERT_FATAL(bed_start(ONLY(B), false));
		CU_ASSERT(get(0) == 7 && bdev_condition(bed.bdev).state == BDEV_DEGRADED);
		bed_stop();
		bed_lose_folder();
		CU_ASSERT(is_refused(ONLY(A), labelled ? "state folder" : "It needs 'another'"));
		CU_ASSERT(labelled ? bed_start(BOTH, false) && get(0) == 7
				   : is_refused(BOTH, "no record"));
		bed_close();
	}
}

static void a_restored_copy_of_a_member_is_not_believed(void)
{
	struct cut_image *backup;

	open_pair(true);
	backup = cut_disk_image(bed.disks[A], CUT_KILL, 0);
	CU_ASSERT(put(40, 7) == BDEV_OK);
	bed_stop();
	cut_disk_load(bed.disks[A], backup);
	CU_ASSERT(is_refused(ONLY(A), "stale"));
	CU_ASSERT_FATAL(bed_start(BOTH, false));
	CU_ASSERT(bed_member(A).behind_bytes == BED_BYTES && get(40) == 7);
	expect_whole();
	bed_close();
}

static void a_forced_start_leaves_the_newer_member_alone(void)
{
	open_pair(true);
	put_without(A, 0, 7);
	bed_stop();
	CU_ASSERT_FATAL(bed_start(ONLY(A), true));
	CU_ASSERT(get(0) == 0 && put(1, 8) == BDEV_OK);
	bed_stop();
	CU_ASSERT(is_refused(ONLY(B), "It needs 'a'"));
	CU_ASSERT_FATAL(bed_start(BOTH, false));
	CU_ASSERT(bed_add(B, BDEV_MIRROR_IF_FORMER) == -EINVAL && byte_on(B, 0) == 7);
	CU_ASSERT(bed_add(B, BDEV_MIRROR_OVERWRITE) == 0);
	expect_whole();
	CU_ASSERT(byte_on(B, 0) == 0 && byte_on(B, 1) == 8);
	bed_close();
}

static void a_forced_start_without_labels_forgets_the_others(void)
{
	open_pair(false);
	put_without(A, 0, 7);
	bed_stop();
	CU_ASSERT_FATAL(bed_start(ONLY(A), true));
	bed_stop();
	CU_ASSERT(!bed_start(ONLY(B), false));
	CU_ASSERT_FATAL(bed_start(BOTH, false));
	CU_ASSERT(get(0) == 0 && bed_add(B, BDEV_MIRROR_IF_KNOWN) == -EINVAL && byte_on(B, 0) == 7);
	bed_close();
}

/* As if a host were cloned with its state folder, and each half had one drive. */
static void a_split_brain_is_refused(void)
{
	struct bed_image *clone;
	struct cut_image *of_a;

	open_pair(true);
	bed_stop();
	clone = bed_take_image(CUT_KILL, 0);
	CU_ASSERT_FATAL(bed_start(ONLY(A), false) && put(0, 1) == BDEV_OK);
	bed_stop();
	of_a = cut_disk_image(bed.disks[A], CUT_KILL, 0);
	bed_load_image(clone);
	CU_ASSERT_FATAL(bed_start(ONLY(B), false) && put(0, 2) == BDEV_OK);
	bed_stop();
	cut_disk_load(bed.disks[A], of_a);
	CU_ASSERT(is_refused(BOTH, "served apart"));
	CU_ASSERT(bed_start(BOTH, true) && get(0) == 1 && byte_on(B, 0) == 2);
	bed_free_image(clone);
	bed_close();
}

static void a_member_that_is_partly_rebuilt_cannot_even_be_forced(void)
{
	open_pair(true);
	put_without(A, 0, 7);
	bed.disks[B]->failing_ops = BIT(BDEV_READ);
	CU_ASSERT(bed_add(A, BDEV_MIRROR_IF_KNOWN) == 0);
	bed_await_jobs();
	CU_ASSERT(strstr(bed_member(A).reason, "can read block 0") != NULL);
	bed_stop();
	CU_ASSERT(!bed_start(ONLY(A), true) && strstr(bed.error.text, "completely rebuilt"));
	bed_close();
}

/* A folder in place of the file can be neither written nor unlinked, even by root. */
static void no_write_is_acknowledged_until_the_drop_is_in_the_folder(void)
{
	char name[UUID_STR_LEN], *path;

	open_pair(true);
	CU_ASSERT(put(0, 1) == BDEV_OK);
	uuid_unparse_lower(bed.bdev->storage, name);
	path = xasprintf("%s/mirrors/%s", bed.folder, name);
	CU_ASSERT(unlink(path) == 0 && mkdir(path, 0700) == 0);
	bed.disks[A]->failing_ops = CUT_ALL_OPS;
	CU_ASSERT(put(0, 2) == BDEV_NO_SPACE && put(0, 2) == BDEV_NO_SPACE && get(1) == 0);
	CU_ASSERT(rmdir(path) == 0);
	mirror_upkeep_soon(mirror_of(bed.bdev));
	control_poll_until(put(0, 3) == BDEV_OK);
	free(path);
	bed_close();
}

static void another_daemon_is_kept_off_shared_members(void)
{
	open_pair(true);
	bed_stop();
	bed.disks[B]->bdev.compare = BDEV_COMPARE_NEVER;
	bdev_set_instance("another");
	CU_ASSERT(is_refused(BOTH, "Another daemon"));
	CU_ASSERT_FATAL(bed_start(BOTH, true));
	expect_whole();
	bed_close();
}

/* ---- Failures ---- */

static void the_last_member_is_never_dropped(void)
{
	open_pair(true);
	put_without(A, 0, 7);
	bed.disks[B]->failing_ops = CUT_ALL_OPS;
	CU_ASSERT(put(0, 8) == BDEV_IO_ERROR && put(100, 8) == BDEV_IO_ERROR && get(0) == -1);
	CU_ASSERT(bdev_flush(bed.bdev) == BDEV_IO_ERROR);
	CU_ASSERT(bdev_mirror_remove(bed.bdev, "b", NULL) == -EBUSY);
	bed.disks[B]->failing_ops = 0;
	CU_ASSERT(put(100, 9) == BDEV_OK && get(100) == 9);
	bed_close();
}

static void a_member_that_fails_a_flush_is_dropped(void)
{
	open_pair(true);
	CU_ASSERT(put(0, 7) == BDEV_OK);
	bed.disks[A]->failing_ops = BIT(BDEV_FLUSH);
	CU_ASSERT(bdev_flush(bed.bdev) == BDEV_OK);
	CU_ASSERT(bed_member(A).state == BDEV_MEMBER_DROPPED);
	CU_ASSERT(bed_member(A).behind_bytes == REGION_BYTES);
	CU_ASSERT(bed_add(A, BDEV_MIRROR_IF_KNOWN) == -EIO);
	bed_close();
}

static void a_member_that_hangs_rejoins_only_when_its_old_write_has_ended(void)
{
	open_pair(true);
	CU_ASSERT(put(0, 1) == BDEV_OK);
	bed_set_timeout(20);
	bed.disks[A]->hanging_ops = BIT(BDEV_WRITE);
	CU_ASSERT(put(0, 2) == BDEV_OK && put(0, 3) == BDEV_OK && get(0) == 3);
	bed_set_timeout(BDEV_MIRROR_TIMEOUT_MS);
	CU_ASSERT(bdev_mirror_add(bed.bdev, &bed.disks[A]->bdev, BDEV_MIRROR_IF_KNOWN, NULL) ==
		  -EBUSY);
	bed.disks[A]->hanging_ops = 0;
	control_poll_until(bed.disks[A]->in_flight == 0);
	CU_ASSERT(byte_on(A, 0) == 2);
	CU_ASSERT(bed_add(A, BDEV_MIRROR_IF_KNOWN) == 0);
	expect_whole();
	CU_ASSERT(byte_on(A, 0) == 3);
	bed_close();
}

static void write_once(struct message *message)
{
	control_lock();
	CU_ASSERT(put(0, 2) == BDEV_OK);
	control_unlock();
}

static void pause_first_member(struct message *message)
{
	control_lock();
	bdev_resume(bdev_pause(&bed.disks[A]->bdev));
	control_unlock();
}

/* As when the operator begins to move a disk off a drive that is dying. */
static void a_pause_of_a_member_that_hangs_lets_the_mirror_go_on(void)
{
	struct workqueue guest = { 0 }, mover = { 0 };
	struct message writing, pausing;

	open_pair(true);
	CU_ASSERT(put(0, 1) == BDEV_OK);
	bed.disks[A]->hanging_ops = BIT(BDEV_WRITE);
	workqueue_post(&guest, &writing, write_once);
	control_poll_until(bed.disks[A]->in_flight);
	workqueue_post(&mover, &pausing, pause_first_member);
	control_poll_until(bed.bdev->core->pauses);
	bed_set_timeout(20);
	workqueue_drain(&guest);
	CU_ASSERT(put(0, 3) == BDEV_OK && get(0) == 3);
	bed_set_timeout(BDEV_MIRROR_TIMEOUT_MS);
	bed.disks[A]->hanging_ops = 0;
	workqueue_drain(&mover);
	bed_close();
}

static void a_read_that_hangs_never_has_the_callers_buffer(void)
{
	uint8_t blocks[2][BED_BLOCK];

	open_pair(true);
	CU_ASSERT(put(0, 7) == BDEV_OK);
	bed_set_timeout(20);
	bed.disks[A]->hanging_ops = BIT(BDEV_READ);
	for (unsigned i = 0; i < 2; i++)
		CU_ASSERT(run(BDEV_READ, 0, blocks[i]) == BDEV_OK && blocks[i][0] == 7);
	CU_ASSERT(bed.disks[A]->in_flight > 0);
	memset(blocks, 0, sizeof(blocks));
	bed.disks[A]->hanging_ops = 0;
	control_poll_until(bed.disks[A]->in_flight == 0);
	CU_ASSERT(is_zero(blocks, sizeof(blocks)));
	bed_close();
}

static void let_go_once_dropped(void *unused)
{
	if (bed_member(A).state == BDEV_MEMBER_DROPPED)
		bed.disks[A]->hanging_ops = 0;
}

static void a_direct_read_is_answered_only_when_the_member_has_let_go(void)
{
	struct periodic *watcher;

	open_pair(true);
	bed.disks[A]->bdev.never_hangs = bed.disks[B]->bdev.never_hangs = true;
	CU_ASSERT(put(0, 7) == BDEV_OK);
	bed_set_timeout(20);
	bed.disks[A]->hanging_ops = BIT(BDEV_READ);
	watcher = periodic_start("watcher", 50, let_go_once_dropped, NULL);
	CU_ASSERT(get(0) == 7 && get(0) == 7 && bed.disks[A]->in_flight == 0);
	CU_ASSERT(bed_member(A).state == BDEV_MEMBER_DROPPED);
	periodic_stop(watcher);
	bed_close();
}

static void a_failed_read_is_served_by_another_and_repaired(void)
{
	open_pair(true);
	CU_ASSERT(put(9, 7) == BDEV_OK);
	cut_disk_spoil(bed.disks[A], bed_offset(9) / BED_BLOCK);
	CU_ASSERT(get(9) == 7 && get(9) == 7);
	expect_whole();
	CU_ASSERT(bed_member(A).repaired_blocks == PAGE_BYTES / BED_BLOCK);
	bed.disks[B]->failing_ops = BIT(BDEV_READ);
	CU_ASSERT(get(9) == 7 && get(9) == 7);
	bed_await_jobs();
	CU_ASSERT(bed_member(B).state == BDEV_MEMBER_DROPPED);
	bed_close();
}

static void a_member_may_be_deleted_but_the_last_takes_the_mirror_along(void)
{
	open_pair(true);
	bdev_delete(&bed.disks[A]->bdev);
	CU_ASSERT(put(0, 7) == BDEV_OK && bed_member(A).state == BDEV_MEMBER_MISSING);
	bdev_delete(&bed.disks[B]->bdev);
	bed.bdev = bdev_find("mirror", NULL);
	CU_ASSERT(!bed.bdev);
	bed_close();
}

/* ---- Differences ---- */

static uint8_t changing[BED_BLOCK];

static void change_buffer(struct cut_disk *disk, const struct bdev_io *io)
{
	changing[0]++;
}

static void a_buffer_that_changes_in_flight_is_stored_the_same_on_all(void)
{
	open_pair(true);
	bed.disks[A]->on_write = bed.disks[B]->on_write = change_buffer;
	CU_ASSERT(run(BDEV_WRITE, 0, changing) == BDEV_OK && changing[0] >= 2);
	expect_whole();
	bed_close();
}

static struct bdev_scrub_report scrub(bool repair)
{
	struct bdev_mirror_info info;
	uint64_t job = 0;

	CU_ASSERT(bdev_mirror_scrub(bed.bdev, repair, &job, NULL) == 0);
	job_wait(job);
	bdev_mirror_describe(bed.bdev, &info);
	CU_ASSERT(info.scrub.finished);
	return info.scrub;
}

static void a_scrub_reports_differences_and_mends_them_if_asked(void)
{
	struct bdev_scrub_report report;

	open_pair(true);
	for (uint64_t lba = 31; lba <= 33; lba++)
		cut_disk_poke(bed.disks[B], bed_offset(lba) + 5, "x", 1);
	cut_disk_poke(bed.disks[B], bed_offset(BED_BLOCKS) - 1, "x", 1);
	cut_disk_spoil(bed.disks[A], bed_offset(64) / BED_BLOCK);
	report = scrub(false);
	CU_ASSERT(report.differing_blocks == 4 && report.range_count == 2);
	CU_ASSERT(report.ranges[0].lba == 31 && report.ranges[0].nblocks == 3);
	CU_ASSERT(report.unreadable_blocks == PAGE_BYTES / BED_BLOCK);
	CU_ASSERT(!bed_disks_agree(BOTH) && bdev_condition(bed.bdev).state == BDEV_DEGRADED);
	report = scrub(true);
	CU_ASSERT(report.differing_blocks == 4 && report.unreadable_blocks == 0);
	expect_whole();
	bed_close();
}

/* ---- What catching up costs ---- */

static void only_regions_that_were_being_written_are_resynchronised(void)
{
	for (unsigned labelled = 0; labelled < 2; labelled++) {
		uint64_t job;

		open_pair(labelled);
		CU_ASSERT(put(0, 1) == BDEV_OK);
		bed_clean();
		CU_ASSERT(put(100, 2) == BDEV_OK);
		crash(CUT_POWER);
		CU_ASSERT_FATAL(bed_start(BOTH, false));
		expect_whole();
		CU_ASSERT(get(0) == 1 && last_job()->total_bytes == REGION_BYTES);
		job = last_job()->id;
		bed_stop();
		CU_ASSERT(bed_start(BOTH, false) && last_job()->id == job);
		bed_close();
	}
}

static void a_burst_marks_regions_ahead_until_they_prove_idle(void)
{
	struct bdev_mirror_info info;

	open_pair(true);
	mirror_of(bed.bdev)->burst_end_ns = NO_DEADLINE; /* however slow this machine is */
	/* Upkeep would clean the bitmap too, at any moment. */
	workqueue_drain(&mirror_of(bed.bdev)->upkeep_work);
	mirror_of(bed.bdev)->next_cleaning_ns = NO_DEADLINE;
	for (unsigned i = 0; i < 32; i++) {
		CU_ASSERT(put(40, 1) == BDEV_OK);
		bdev_mirror_describe(bed.bdev, &info);
		CU_ASSERT(info.dirty_bytes == REGION_BYTES);
		bed_clean();
	}
	CU_ASSERT(put(40, 1) == BDEV_OK);
	bdev_mirror_describe(bed.bdev, &info);
	CU_ASSERT(info.dirty_bytes == BED_BYTES);
	mirror_clean(mirror_of(bed.bdev));
	bdev_mirror_describe(bed.bdev, &info);
	CU_ASSERT(info.dirty_bytes == REGION_BYTES);
	bed_close();
}

static void a_region_that_cannot_be_resynchronised_stays_dirty(void)
{
	struct bdev_mirror_info info;

	open_pair(true);
	bed.disks[A]->failing_ops = bed.disks[B]->failing_ops = CUT_ALL_OPS & ~BIT(BDEV_WRITE);
	CU_ASSERT(put(0, 1) == BDEV_OK && bdev_flush(bed.bdev) == BDEV_IO_ERROR);
	bed_await_jobs();
	bed.disks[A]->failing_ops = bed.disks[B]->failing_ops = 0;
	bed_clean();
	bdev_mirror_describe(bed.bdev, &info);
	CU_ASSERT(last_job()->state == JOB_FAILED && info.dirty_bytes == REGION_BYTES);
	bed_close();
}

static void a_returning_member_gets_only_what_it_missed(void)
{
	open_pair(true);
	put_without(A, 0, 7);
	CU_ASSERT(put(100, 8) == BDEV_OK);
	bed_clean();
	bed_stop();
	CU_ASSERT_FATAL(bed_start(BOTH, false));
	expect_whole();
	CU_ASSERT(last_job()->done_bytes == 2 * REGION_BYTES);
	bed_close();
}

static void a_rebuild_takes_each_block_from_a_member_that_can_read_it(void)
{
	bed_open(3, true, (struct cut_disk_options){ .max_delay_passes = 2 });
	put_without(C, 0, 7);
	CU_ASSERT(put(9, 8) == BDEV_OK);
	cut_disk_spoil(bed.disks[A], bed_offset(0) / BED_BLOCK);
	cut_disk_spoil(bed.disks[B], bed_offset(9) / BED_BLOCK);
	CU_ASSERT(bed_add(C, BDEV_MIRROR_IF_KNOWN) == 0);
	expect_whole();
	CU_ASSERT(byte_on(C, 0) == 7 && byte_on(C, 9) == 8);
	bed_close();
}

static void holes_read_the_same_on_a_new_member_that_cannot_promise_zeroes(void)
{
	struct bdev_io unmap = { .op = BDEV_UNMAP, .nblocks = BED_BLOCKS / 2 };

	bed_open(2, true, (struct cut_disk_options){ .unmap = CUT_UNMAP_ZEROES });
	WITHOUT_CONTROL_LOCK(bdev_submit_and_wait(bed.bdev, &unmap));
	bed.disks[C] = cut_disk_create(
		"c", &(struct cut_disk_options){ .nblocks = bed.disks[A]->bdev.nblocks });
	CU_ASSERT(bed_add(C, BDEV_MIRROR_IF_FORMER) == -EINVAL);
	CU_ASSERT(bed_add(C, BDEV_MIRROR_OVERWRITE) == 0);
	bed_await_jobs();
	unmap.lba = BED_BLOCKS / 2;
	WITHOUT_CONTROL_LOCK(bdev_submit_and_wait(bed.bdev, &unmap));
	CU_ASSERT(unmap.status == BDEV_OK && bed_disks_agree(BOTH | ONLY(C)));
	bed_close();
}

static void a_member_that_zeroes_cheaply_may_still_decline_an_unmap(void)
{
	struct bdev_io unmap = { .op = BDEV_UNMAP, .nblocks = BED_BLOCKS };

	bed_open(2, true, (struct cut_disk_options){ .unmap = CUT_UNMAP_ZEROES });
	bed.disks[C] = cut_disk_create(
		"c", &(struct cut_disk_options){ .nblocks = bed.disks[A]->bdev.nblocks });
	bed.disks[C]->bdev.unmap_zeroes = true; /* as a volume in a full store */
	CU_ASSERT(bed_add(C, BDEV_MIRROR_OVERWRITE) == 0);
	bed_await_jobs();
	WITHOUT_CONTROL_LOCK(bdev_submit_and_wait(bed.bdev, &unmap));
	CU_ASSERT(unmap.status == BDEV_OK && bed_disks_agree(BOTH | ONLY(C)));
	bed_close();
}

static void reads_spread_over_the_members(void)
{
	open_pair(true);
	bed.disks[A]->requests[BDEV_READ] = bed.disks[B]->requests[BDEV_READ] = 0;
	for (unsigned i = 0; i < 20; i++)
		CU_ASSERT(get(i) == 0);
	CU_ASSERT(bed.disks[A]->requests[BDEV_READ] == 10 &&
		  bed.disks[B]->requests[BDEV_READ] == 10);
	bed_close();
}

int main(void)
{
	log_set_level(LOG_LEVEL_ERROR);
	return unit_main(
		"mirror",
		(CU_TestInfo[]){
			TEST(a_stale_member_alone_is_not_served),
			TEST(a_restored_copy_of_a_member_is_not_believed),
			TEST(a_forced_start_leaves_the_newer_member_alone),
			TEST(a_forced_start_without_labels_forgets_the_others),
			TEST(a_split_brain_is_refused),
			TEST(a_member_that_is_partly_rebuilt_cannot_even_be_forced),
			TEST(no_write_is_acknowledged_until_the_drop_is_in_the_folder),
			TEST(another_daemon_is_kept_off_shared_members),
			TEST(the_last_member_is_never_dropped),
			TEST(a_member_that_fails_a_flush_is_dropped),
			TEST(a_member_that_hangs_rejoins_only_when_its_old_write_has_ended),
			TEST(a_pause_of_a_member_that_hangs_lets_the_mirror_go_on),
			TEST(a_read_that_hangs_never_has_the_callers_buffer),
			TEST(a_direct_read_is_answered_only_when_the_member_has_let_go),
			TEST(a_failed_read_is_served_by_another_and_repaired),
			TEST(a_member_may_be_deleted_but_the_last_takes_the_mirror_along),
			TEST(a_buffer_that_changes_in_flight_is_stored_the_same_on_all),
			TEST(a_scrub_reports_differences_and_mends_them_if_asked),
			TEST(only_regions_that_were_being_written_are_resynchronised),
			TEST(a_burst_marks_regions_ahead_until_they_prove_idle),
			TEST(a_region_that_cannot_be_resynchronised_stays_dirty),
			TEST(a_returning_member_gets_only_what_it_missed),
			TEST(a_rebuild_takes_each_block_from_a_member_that_can_read_it),
			TEST(holes_read_the_same_on_a_new_member_that_cannot_promise_zeroes),
			TEST(a_member_that_zeroes_cheaply_may_still_decline_an_unmap),
			TEST(reads_spread_over_the_members),
			CU_TEST_INFO_NULL,
		});
}
