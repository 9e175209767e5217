/* The NVMe driver against drives that stray from the specification, or use its corners. */
#include <string.h>

#include "support/nvme_rig.h"
#include "vscsi/bdev/nvme.h"

#define DRIVE(vendor, device)                                                                      \
	RIG_DISK, .vendor_id = (vendor), .device_id = (device), .optional_commands = true

static void faulty_sgls_are_avoided_and_a_vendors_stripe_is_kept(void)
{
	rig_start(
		&(struct model_config){ RIG_DISK, .vendor_id = 0x19e5, .device_id = 1, .sgl = 1 });
	CU_ASSERT_EQUAL(rig_run(rig.disk, BDEV_WRITE, 0, 0, 1, rig.memory + 1), BDEV_OK);
	CU_ASSERT_EQUAL(rig.model->counts.with_sgl, 0);
	rig_stop();
	rig_start(&(struct model_config){ RIG_DISK, .vendor_id = 0x8086, .device_id = 0x0b60 });
	CU_ASSERT_EQUAL(rig.disk->limits.boundary_blocks, 256);
	rig_stop();
}

static bool zeroes_read_back(struct bdev *disk)
{
	return rig_run(disk, BDEV_WRITE, 0, 0, 8, rig.memory + MiB) == BDEV_OK &&
	       rig_run(disk, BDEV_WRITE_ZEROES, BDEV_MAY_UNMAP, 0, 8, NULL) == BDEV_OK &&
	       rig_run(disk, BDEV_READ, 0, 0, 8, rig.memory) == BDEV_OK &&
	       is_zero(rig.memory, 4096);
}

/* The model counts it as a violation if the driver does what such a drive cannot take. */
static void expect_served(const struct model_config *config)
{
	rig_start(config);
	CU_ASSERT(rig.disk && zeroes_read_back(rig.disk));
	rig_stop();
}

static void broken_commands_are_never_sent(void)
{
	const struct model_config drives[] = {
		{ DRIVE(0x8086, 0xf1a5), .broken_write_zeroes = true,
		  .wants_medium_priority = true },
		{ DRIVE(0x1c5c, 0x1504), .broken_write_zeroes = true },
		{ DRIVE(0x15b7, 0x2001), .broken_write_zeroes = true },
		{ DRIVE(0x126f, 0x2263), .no_descriptor_list = true },
		{ DRIVE(0x1b4b, 0x1092), .no_descriptor_list = true },
	};

	for (unsigned i = 0; i < ARRAY_SIZE(drives); i++)
		expect_served(&drives[i]);
}

struct slow_drive {
	struct nvme_model *model;
	struct workqueue workqueue;
	struct message message;
};

static void use_slow_drive(struct message *message)
{
	struct nvme_model *model = container_of(message, struct slow_drive, message)->model;
	struct bdev_nvme_config config = { model->address, model->address,
					   .open = nvme_model_open };
	struct bdev_nvme_drive *drive;

	control_lock();
	drive = bdev_nvme_attach(&config, NULL);
	CU_ASSERT_PTR_NOT_NULL(drive);
	if (drive) {
		struct bdev *disk = nvme_next_namespace(drive->controller, NULL)->user;

		CU_ASSERT_EQUAL(rig_run(disk, BDEV_WRITE_ZEROES, 0, 0, 8, NULL), BDEV_OK);
		bdev_nvme_detach(drive);
	}
	control_unlock();
}

/* Side by side, as each takes five seconds. */
static void some_drives_are_left_alone_after_a_disable(void)
{
	const struct model_config configs[] = {
		{ DRIVE(0x1c58, 0x0003), .deaf_ms = 2300 },
		{ DRIVE(0x1c58, 0x0023), .deaf_ms = 2300 },
		{ DRIVE(0x1bb1, 0x0100), .deaf_ms = 2300, .no_descriptor_list = true },
		{ DRIVE(0x144d, 0xa822), .deaf_ms = 2300, .broken_write_zeroes = true },
	};
	static struct slow_drive drives[ARRAY_SIZE(configs)];

	rig_start(&(struct model_config){ RIG_DISK });
	for (unsigned i = 0; i < ARRAY_SIZE(drives); i++) {
		drives[i].model = nvme_model_create(&configs[i]);
		workqueue_post(&drives[i].workqueue, &drives[i].message, use_slow_drive);
	}
	for (unsigned i = 0; i < ARRAY_SIZE(drives); i++) {
		rig_wait_until(workqueue_is_idle(&drives[i].workqueue));
		CU_ASSERT_EQUAL(drives[i].model->counts.violations, 0);
		nvme_model_free(drives[i].model);
	}
	rig_stop();
}

static void zeroing_deallocates_only_where_that_gives_zeroes(void)
{
	struct model_config config = { RIG_DISK, .optional_commands = true };

	config.namespaces[0].deallocates_to_ones = true;
	expect_served(&config);
}

static void only_a_namespaces_own_atomic_unit_counts(void)
{
	rig_start(&(struct model_config){ RIG_DISK, .atomic_blocks = 16 });
	CU_ASSERT_EQUAL(rig.disk->atomic_blocks, 1);
	rig_stop();
}

/* CAP.TO alone would give it one second. */
static void the_longer_ready_timeout_counts(void)
{
	expect_served(&(struct model_config){ RIG_DISK, .ready_ms = 1300, .ready_units = 120 });
}

static void a_drive_may_name_no_command_set(void)
{
	const uint8_t nvm = 0x01, admin_only = 0x80;

	expect_served(&(struct model_config){ RIG_DISK, .command_sets = nvm });
	rig_start(&(struct model_config){ RIG_DISK, .command_sets = nvm | admin_only });
	CU_ASSERT(!rig.drive && strstr(rig.error.text, "lacks the NVM command set"));
	rig_stop();
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(faulty_sgls_are_avoided_and_a_vendors_stripe_is_kept),
		TEST(broken_commands_are_never_sent),
		TEST(some_drives_are_left_alone_after_a_disable),
		TEST(zeroing_deallocates_only_where_that_gives_zeroes),
		TEST(only_a_namespaces_own_atomic_unit_counts),
		TEST(the_longer_ready_timeout_counts),
		TEST(a_drive_may_name_no_command_set),
		CU_TEST_INFO_NULL,
	};

	return unit_main("nvme_quirks", tests);
}
