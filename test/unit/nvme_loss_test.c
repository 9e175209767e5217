/* When a drive's disk is marked for lost writes, and how the mark is stored. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "support/nvme_rig.h"
#include "vscsi/bdev/nvme.h"

#define STORAGE	     "037f1327-a01d-5edf-b86e-1f1d60a679aa" /* of the first model's namespace 1 */
#define EARLIER_BOOT "0c9e1f6a-3b52-4d78-8a10-5e7f2c4d6b93"

static char state_dir[] = "/tmp/vscsi-loss-test.XXXXXX";
static char *record_path;
static char this_boot[UUID_STR_LEN];

static void start(void)
{
	rig_start(&(struct model_config){ RIG_DISK, .write_cache = true });
}

static void stop(void)
{
	rig_stop();
	unlink(record_path);
}

static void write_unflushed(void)
{
	CU_ASSERT_EQUAL(rig_run(rig.disk, BDEV_WRITE, 0, 0, 8, rig.memory), BDEV_OK);
}

static bool record_is(char cause, unsigned power_cycles)
{
	char text[80] = "", expected[80];

	snprintf(expected, sizeof(expected), "1 %c %s 0000000000000000000%u", cause, this_boot,
		 power_cycles);
	file_read_line(record_path, text, sizeof(text));
	return strcmp(text, expected) == 0;
}

static bool is_marked(const char *words)
{
	struct bdev_condition condition = bdev_condition(rig.disk);

	return condition.state == BDEV_LOST_WRITES && strstr(condition.reason, words) &&
	       strstr(condition.reason, "bdev_accept_loss") && rig_flush(rig.disk) == BDEV_IO_ERROR;
}

static bool is_sound(void)
{
	return rig_flush(rig.disk) == BDEV_OK && bdev_condition(rig.disk).state == BDEV_ONLINE;
}

static void put_record(const char *text)
{
	CU_ASSERT(file_replace(record_path, text, strlen(text), NULL) == 0);
}

/* Detaches the drive, and leaves the record as a daemon that was killed in that boot would. */
static void pretend_kill(const char *boot_id)
{
	char *text = xasprintf("1 - %s 00000000000000000001\n", boot_id);

	bdev_nvme_detach(rig.drive);
	put_record(text);
	free(text);
}

static void a_failed_flush_marks_the_storage_until_the_loss_is_accepted(void)
{
	struct bdev_nvme_config renamed = { "E", .open = nvme_model_open,
					    .identify_by_serial = true };

	start();
	CU_ASSERT(record_is('-', 1));
	rig.model->faults.failure_status = 0x0280; /* Write Fault, which a retry would hide */
	rig.model->faults.failures = 1;
	CU_ASSERT_EQUAL(rig_flush(rig.disk), BDEV_IO_ERROR);
	CU_ASSERT(record_is('F', 1) && is_marked("flush of its storage failed"));
	CU_ASSERT_FALSE(bdev_nvme_detach(rig.drive));

	renamed.address = rig.model->address;
	rig.drive = bdev_nvme_attach(&renamed, &rig.error);
	rig.disk = bdev_find("En1", NULL);
	write_unflushed();
	CU_ASSERT(is_marked("'En1'"));
	CU_ASSERT(nvme_model_medium_has(rig.model, 0, 0, rig.memory, 4096));

	CU_ASSERT(bdev_accept_loss(rig.disk, &rig.error) == 0);
	CU_ASSERT(record_is('-', 1) && is_sound());
	CU_ASSERT(bdev_nvme_detach(rig.drive) && access(record_path, F_OK) != 0);
	stop();
}

static void a_kill_alone_marks_nothing_and_the_start_flushes(void)
{
	start();
	pretend_kill(this_boot);
	memcpy(rig.model->stores[0].cached, rig.memory, 4096);
	rig.model->stores[0].differ = true;
	rig_attach();
	CU_ASSERT(nvme_model_medium_has(rig.model, 0, 0, rig.memory, 4096));
	CU_ASSERT(is_sound());
	stop();
}

static void a_crash_before_that_flush_loses_the_killed_daemons_writes(void)
{
	start();
	pretend_kill(this_boot);
	rig.model->faults.completes_twice = rig.model->faults.ignores_shutdown = true;
	nvme_policy.admin_timeout_ns = NS_PER_S;
	rig.model->last_completed_id = 0x7fff;
	rig_attach();
	rig.model->faults.ignores_shutdown = false;
	CU_ASSERT(is_marked("without saving its cache"));
	stop();
}

static void a_power_cycle_counts_only_while_guests_may_be_running(void)
{
	start();
	pretend_kill(this_boot);
	nvme_model_insert(rig.model);
	rig_attach();
	CU_ASSERT(record_is('P', 2) && is_marked("lost power"));
	CU_ASSERT(bdev_accept_loss(rig.disk, &rig.error) == 0);

	CU_ASSERT(bdev_nvme_detach(rig.drive));
	nvme_model_insert(rig.model);
	rig_attach();
	CU_ASSERT(is_sound());

	pretend_kill(EARLIER_BOOT);
	rig_attach();
	CU_ASSERT(is_sound());
	stop();
}

static void a_power_cycle_under_the_daemon_counts_if_the_cache_held_writes(void)
{
	start();
	write_unflushed();
	CU_ASSERT(is_sound());
	nvme_model_reset_link(rig.model, true);
	rig_wait_until(record_is('-', 2));
	CU_ASSERT(is_sound());

	write_unflushed();
	nvme_model_reset_link(rig.model, true);
	rig_wait_until(record_is('S', 3)); /* though nobody has flushed */
	CU_ASSERT(is_marked("without saving its cache"));
	stop();
}

static void pull_and_return(void)
{
	nvme_model_remove(rig.model);
	rig_wait_until(!rig.model->counts.open);
	nvme_model_insert(rig.model);
	rig_wait_until((rig_attach(), rig.drive));
}

static void a_pulled_drive_returns_marked_if_its_cache_held_writes(void)
{
	start();
	pull_and_return();
	CU_ASSERT(is_sound());
	write_unflushed();
	pull_and_return();
	CU_ASSERT(is_marked("without saving its cache"));
	stop();
}

static void stored_marks_outlive_a_reboot_and_a_damaged_record_counts_as_one(void)
{
	const char *const records[][2] = {
		{ "1 F " EARLIER_BOOT " 00000000000000000000\n", "flush of its storage failed" },
		{ "1 W " EARLIER_BOOT " 00000000000000000000\n", "failed to write data back" },
		{ "1 S " EARLIER_BOOT " 00000000000000000007\n", "without saving its cache" },
		{ "1 P " EARLIER_BOOT " 18446744073709551615\n", "lost power" },
		{ "1 D " EARLIER_BOOT " 00000000000000000001\n", "damaged" },
		{ "2 - " EARLIER_BOOT " 00000000000000000001\n", "later version" },
		{ "1 - " EARLIER_BOOT " 00000000000000000001\nmore", "damaged" },
		{ "1 -", "damaged" },
	};

	start();
	for (unsigned i = 0; i < ARRAY_SIZE(records); i++) {
		bdev_nvme_detach(rig.drive);
		put_record(records[i][0]);
		rig_attach();
		CU_ASSERT(is_marked(records[i][1]));
	}
	bdev_nvme_detach(rig.drive);
	put_record(""); /* as a crash of the host may leave one that had no mark */
	rig_attach();
	CU_ASSERT(is_sound());
	stop();
}

/* The daemon locks the record to write it, and so waits for our lock. */
static int hang_state_folder(void)
{
	int fd;

	put_record("");
	fd = open(record_path, O_RDWR | O_CLOEXEC);
	CU_ASSERT(flock(fd, LOCK_EX) == 0);
	return fd;
}

static void a_hung_state_folder_holds_only_the_flush_that_would_fail(void)
{
	struct rig_io flush;
	int lock;

	start();
	write_unflushed();
	lock = hang_state_folder();
	rig.model->faults.fatal = true;
	rig_prepare(&flush, rig.disk, BDEV_FLUSH, 0, 0, NULL);
	rig_submit(&flush, 1);
	rig_wait_until(rig.model->counts.by_opcode[0x00] == 2);
	CU_ASSERT(bdev_nvme_reset(rig.drive, &rig.error) == 0);
	write_unflushed();
	CU_ASSERT_FALSE(flush.done);

	close(lock);
	CU_ASSERT_EQUAL(rig_wait(&flush), BDEV_IO_ERROR);
	CU_ASSERT(record_is('S', 1));
	stop();
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(a_failed_flush_marks_the_storage_until_the_loss_is_accepted),
		TEST(a_kill_alone_marks_nothing_and_the_start_flushes),
		TEST(a_crash_before_that_flush_loses_the_killed_daemons_writes),
		TEST(a_power_cycle_counts_only_while_guests_may_be_running),
		TEST(a_power_cycle_under_the_daemon_counts_if_the_cache_held_writes),
		TEST(a_pulled_drive_returns_marked_if_its_cache_held_writes),
		TEST(stored_marks_outlive_a_reboot_and_a_damaged_record_counts_as_one),
		TEST(a_hung_state_folder_holds_only_the_flush_that_would_fail),
		CU_TEST_INFO_NULL,
	};
	int status;

	if (!mkdtemp(state_dir) ||
	    !file_read_line("/proc/sys/kernel/random/boot_id", this_boot, sizeof(this_boot)))
		return 1;
	record_path = xasprintf("%s/writes/" STORAGE, state_dir);
	bdev_set_state_dir(state_dir);
	status = unit_main("nvme_loss", tests);
	*strrchr(record_path, '/') = '\0';
	return rmdir(record_path) || rmdir(state_dir) || status;
}
