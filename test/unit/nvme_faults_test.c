/* The NVMe driver against a drive that fails. */
#include <string.h>

#include "support/nvme_rig.h"
#include "vscsi/bdev/nvme.h"

#define REQUESTS	 12
#define SHORT_TIMEOUT_NS (200 * NS_PER_MS)

static struct rig_io requests[REQUESTS];
static struct model_faults *faults;
static struct model_counts *counts;

static void release_when_idle(struct bdev_holder *holder)
{
	for (unsigned i = 0; i < REQUESTS; i++)
		if (requests[i].bdev)
			rig_wait(&requests[i]);
	bdev_release(rig.disk);
}

/* One small queue, so that some requests are outstanding, some wait and some are forwarded. */
static void start(void)
{
	static struct bdev_holder holder = { "the test", "", .evict = release_when_idle };

	rig_start(
		&(struct model_config){ RIG_DISK, .queues = 1, .queue_entries = 5, .ready_ms = 5 });
	CU_ASSERT_FATAL(rig.disk && bdev_hold(rig.disk, &holder, &rig.error) == 0);
	CU_ASSERT_EQUAL(rig_run(rig.disk, BDEV_WRITE, 0, 0, 8 * REQUESTS, rig.memory), BDEV_OK);
	memset(requests, 0, sizeof(requests));
	faults = &rig.model->faults;
	counts = &rig.model->counts;
	counts->fetched = 0;
}

static uint8_t *buffer(unsigned index)
{
	return rig.memory + MiB + 4096 * index;
}

static void submit_reads(unsigned count)
{
	for (unsigned i = 0; i < count; i++) {
		memset(buffer(i), 0, 4096);
		rig_prepare(&requests[i], rig.disk, BDEV_READ, 8 * i, 8, buffer(i));
		rig_submit(&requests[i], i % 2);
	}
}

static void expect_reads(unsigned count, enum bdev_status status)
{
	for (unsigned i = 0; i < count; i++) {
		CU_ASSERT_EQUAL(rig_wait(&requests[i]), status);
		CU_ASSERT(status != BDEV_OK || !memcmp(buffer(i), rig.memory + 4096 * i, 4096));
	}
}

static enum bdev_status read_once(void)
{
	submit_reads(1);
	return rig_wait(&requests[0]);
}

/* The drive has four of them, and the rest wait. */
static void submit_lost_reads(void)
{
	faults->losses = 4;
	submit_reads(REQUESTS);
	rig_wait_until(counts->fetched >= 4);
}

static enum nvme_state state(void)
{
	return nvme_info(rig.drive->controller)->state;
}

static bool is_in_state(enum bdev_state wanted, const char *words)
{
	struct bdev_condition condition = bdev_condition(rig.disk);

	return condition.state == wanted && strstr(condition.reason, words);
}

/* ---- Error statuses ---- */

static void expect_attempts(uint16_t status, unsigned failures, enum bdev_status result,
			    unsigned attempts)
{
	counts->fetched = 0;
	faults->failure_status = status;
	faults->failures = failures;
	CU_ASSERT_EQUAL(read_once(), result);
	CU_ASSERT_EQUAL(counts->fetched, attempts);
}

static void errors_are_retried_only_as_far_as_allowed(void)
{
	start();
	expect_attempts(0x0006, 3, BDEV_OK, 4);
	expect_attempts(0x0006, 9, BDEV_IO_ERROR, 4);
	expect_attempts(0x4006, 9, BDEV_IO_ERROR, 1);  /* Do Not Retry */
	expect_attempts(0x0082, 6, BDEV_OK, 7);	       /* Namespace Not Ready */
	expect_attempts(0x0282, 9, BDEV_BAD_GUARD, 1); /* the same code, of another type */
	expect_attempts(0x4182, 9, BDEV_READ_ONLY, 1); /* and of a third */
	expect_attempts(0x4081, 9, BDEV_NO_SPACE, 1);
	expect_attempts(0x4281, 9, BDEV_IO_ERROR, 1);
	CU_ASSERT_EQUAL(counts->enables, 1);
	rig_stop();
}

/* ---- Time-outs ---- */

static void lost_commands_are_retried_after_a_reset(void)
{
	start();
	submit_lost_reads();
	nvme_policy.io_timeout_ns = SHORT_TIMEOUT_NS;
	expect_reads(REQUESTS, BDEV_OK);
	CU_ASSERT(counts->enables >= 2 && counts->aborts == 0);
	rig_stop();
}

static void an_abort_comes_first_if_wanted(void)
{
	start();
	nvme_policy.on_timeout = NVME_TIMEOUT_ABORT;
	nvme_policy.io_timeout_ns = NS_PER_S;
	faults->honours_aborts = true;
	faults->losses = 1;
	CU_ASSERT_EQUAL(read_once(), BDEV_OK);
	CU_ASSERT(counts->aborts == 1 && counts->enables == 1);

	faults->honours_aborts = false;
	faults->losses = 1;
	CU_ASSERT_EQUAL(read_once(), BDEV_OK);
	CU_ASSERT(counts->aborts == 2 && counts->enables == 2);
	rig_stop();
}

static void a_command_that_is_always_lost_fails_alone(void)
{
	start();
	nvme_policy.io_timeout_ns = SHORT_TIMEOUT_NS;
	nvme_policy.retries = 1;
	faults->losses = 2;
	CU_ASSERT_EQUAL(read_once(), BDEV_IO_ERROR);
	CU_ASSERT_EQUAL(counts->enables, 3);
	nvme_policy.io_timeout_ns = NVME_DEFAULT_IO_TIMEOUT_NS;
	CU_ASSERT_EQUAL(read_once(), BDEV_OK);
	rig_stop();
}

static void a_drive_that_completes_nothing_is_given_up(void)
{
	start();
	nvme_policy.io_timeout_ns = NS_PER_MS;
	nvme_policy.retries = UINT32_MAX;
	faults->stalls = true;
	submit_reads(REQUESTS);
	expect_reads(REQUESTS, BDEV_IO_ERROR);
	CU_ASSERT(state() == NVME_FAILED && counts->enables == 9);
	CU_ASSERT_EQUAL(read_once(), BDEV_IO_ERROR);

	nvme_policy.io_timeout_ns = NVME_DEFAULT_IO_TIMEOUT_NS;
	faults->stalls = false;
	CU_ASSERT(bdev_nvme_reset(rig.drive, &rig.error) == 0);
	CU_ASSERT_EQUAL(read_once(), BDEV_OK);
	rig_stop();
}

static void a_lost_admin_command_brings_a_reset(void)
{
	struct nvme_smart_log log;

	start();
	CU_ASSERT(bdev_nvme_read_health(rig.drive, &log, &rig.error) == 0);
	nvme_policy.admin_timeout_ns = SHORT_TIMEOUT_NS;
	faults->admin_losses = 1;
	CU_ASSERT_EQUAL(bdev_nvme_read_health(rig.drive, &log, &rig.error), -EIO);
	nvme_policy.admin_timeout_ns = NVME_DEFAULT_ADMIN_TIMEOUT_NS;
	rig_wait_until(counts->enables == 2);
	CU_ASSERT(bdev_nvme_read_health(rig.drive, &log, &rig.error) == 0);
	rig_stop();
}

/* ---- Worse ---- */

static void a_second_completion_does_not_end_the_slots_next_command(void)
{
	start();
	faults->completes_twice = true;
	submit_reads(REQUESTS);
	expect_reads(REQUESTS, BDEV_OK);
	CU_ASSERT_EQUAL(counts->enables, 2);
	rig_stop();
}

static void a_fatal_status_brings_a_reset(void)
{
	start();
	submit_lost_reads();
	faults->fatal = true;
	expect_reads(REQUESTS, BDEV_OK);
	CU_ASSERT(counts->enables == 2 && counts->function_resets == 0);
	rig_stop();
}

static void only_a_persistent_internal_error_brings_a_reset(void)
{
	const uint8_t persistent = 3, transient = 4;
	unsigned logs;

	start();
	logs = counts->logs_read;
	nvme_model_report_error(rig.model, transient);
	rig_wait_until(counts->logs_read > logs);
	CU_ASSERT_EQUAL(counts->enables, 1);
	nvme_model_report_error(rig.model, persistent);
	rig_wait_until(counts->enables == 2);
	CU_ASSERT_EQUAL(read_once(), BDEV_OK);
	rig_stop();
}

static void a_reset_of_the_link_is_not_taken_for_a_removal(void)
{
	start();
	submit_lost_reads();
	faults->absent_reads = 8;
	nvme_model_reset_link(rig.model, false);
	expect_reads(REQUESTS, BDEV_OK);
	CU_ASSERT(counts->enables == 2 && counts->function_resets == 0);
	rig_stop();
}

static void buffers_are_kept_until_the_drive_is_stopped(void)
{
	start();
	submit_lost_reads();
	faults->ignores_disable = faults->ignores_function_reset = true;
	faults->ignores_bus_master = true;
	faults->fatal = true;
	rig_wait_until(counts->function_resets == 1);
	for (unsigned i = 0; i < REQUESTS; i++)
		CU_ASSERT_FALSE(requests[i].done);
	CU_ASSERT(is_in_state(BDEV_STALLED, "fatal error"));

	faults->ignores_function_reset = faults->ignores_bus_master = false;
	expect_reads(REQUESTS, BDEV_OK);
	CU_ASSERT(is_in_state(BDEV_ONLINE, ""));
	faults->ignores_disable = false;
	rig_stop();
}

static void a_drive_that_can_only_be_cut_off_stays_cut_off(void)
{
	start();
	submit_lost_reads();
	faults->ignores_disable = faults->ignores_function_reset = true;
	CU_ASSERT_EQUAL(bdev_nvme_reset(rig.drive, &rig.error), -EIO);
	CU_ASSERT_PTR_NOT_NULL(strstr(rig.error.text, "does not obey a reset"));
	expect_reads(REQUESTS, BDEV_IO_ERROR);
	CU_ASSERT(state() == NVME_FAILED && !rig.model->bus_master);
	rig_stop();
}

static void a_drive_that_never_becomes_ready_fails_its_requests(void)
{
	start();
	submit_lost_reads();
	faults->ignores_enable = faults->fatal = true;
	expect_reads(REQUESTS, BDEV_IO_ERROR);
	CU_ASSERT_EQUAL(state(), NVME_FAILED);
	CU_ASSERT(is_in_state(BDEV_FAILED, "bdev_nvme_reset_controller"));

	faults->ignores_enable = false;
	CU_ASSERT(bdev_nvme_reset(rig.drive, &rig.error) == 0);
	CU_ASSERT(is_in_state(BDEV_ONLINE, ""));
	rig_stop();
}

static void ring_a_doorbell_of_the_removed_drive(void *unused)
{
	nvme_model_remove(rig.model);
	rig_submit_here(&requests[1]);
}

static void a_removed_drive_fails_its_requests_and_leaves(void)
{
	start();
	faults->losses = 1;
	submit_reads(1);
	rig_wait_until(counts->fetched);
	rig_prepare(&requests[1], rig.disk, BDEV_READ, 0, 8, buffer(1));
	reactor_call(0, ring_a_doorbell_of_the_removed_drive, NULL);
	reactor_call(0, NULL, NULL);
	reactor_call(0, NULL, NULL);
	CU_ASSERT(rig.model->bar->lost);

	expect_reads(2, BDEV_NO_DEVICE);
	rig_wait_until(!counts->open);
	CU_ASSERT(!bdev_nvme_find("D", NULL) && !bdev_find("Dn1", NULL));

	rig_attach();
	CU_ASSERT_PTR_NULL(rig.drive);
	nvme_model_insert(rig.model);
	rig_wait_until((rig_attach(), rig.drive));
	CU_ASSERT_EQUAL(read_once(), BDEV_OK);
	rig_stop();
}

static void the_kernel_gets_a_drive_back_though_commands_hang(void)
{
	start();
	submit_lost_reads();
	faults->wanted_back = true;
	rig_wait_until(!bdev_find("Dn1", NULL));
	nvme_policy.io_timeout_ns = SHORT_TIMEOUT_NS;
	expect_reads(REQUESTS, BDEV_OK);
	rig_wait_until(!counts->open);
	CU_ASSERT_EQUAL(counts->orderly_shutdowns, 1);
	rig_stop();
}

static void a_drive_that_drains_holds_up_no_other(void)
{
	struct nvme_model *other;

	start();
	other = nvme_model_create(&(struct model_config){ RIG_DISK });
	CU_ASSERT_FATAL(bdev_nvme_attach(&(struct bdev_nvme_config){ "E", other->address,
								     .open = nvme_model_open },
					 &rig.error) != NULL);
	faults->stalls = true;
	submit_reads(1);
	nvme_policy.io_timeout_ns = 3600 * NS_PER_S;
	faults->wanted_back = true;
	rig_wait_until(!bdev_find("Dn1", NULL));

	other->faults.wanted_back = true;
	rig_wait_until(!other->counts.open);
	CU_ASSERT_FALSE(requests[0].done);
	faults->stalls = false;
	rig_stop();
	nvme_model_free(other);
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(errors_are_retried_only_as_far_as_allowed),
		TEST(lost_commands_are_retried_after_a_reset),
		TEST(an_abort_comes_first_if_wanted),
		TEST(a_command_that_is_always_lost_fails_alone),
		TEST(a_drive_that_completes_nothing_is_given_up),
		TEST(a_lost_admin_command_brings_a_reset),
		TEST(a_second_completion_does_not_end_the_slots_next_command),
		TEST(a_fatal_status_brings_a_reset),
		TEST(only_a_persistent_internal_error_brings_a_reset),
		TEST(a_reset_of_the_link_is_not_taken_for_a_removal),
		TEST(buffers_are_kept_until_the_drive_is_stopped),
		TEST(a_drive_that_can_only_be_cut_off_stays_cut_off),
		TEST(a_drive_that_never_becomes_ready_fails_its_requests),
		TEST(a_removed_drive_fails_its_requests_and_leaves),
		TEST(the_kernel_gets_a_drive_back_though_commands_hang),
		TEST(a_drive_that_drains_holds_up_no_other),
		CU_TEST_INFO_NULL,
	};

	return unit_main("nvme_faults", tests);
}
