/* What the NVMe driver makes of drives and their namespaces. */
#include <string.h>

#include "support/iommu_model.h"
#include "support/nvme_rig.h"
#include "vscsi/bdev/nvme.h"

static bool has_uuid(const char *name, const char *expected)
{
	struct bdev *bdev = bdev_find(name, NULL);
	char text[UUID_STR_LEN] = "";

	if (bdev)
		uuid_unparse(bdev->uuid, text);
	return strcmp(text, expected) == 0;
}

static void sparse_namespaces_keep_their_identities(void)
{
	rig_start(&(struct model_config){
		.namespaces = {
			{ .id = 1,
			  .nblocks = 64,
			  .block_shift = 9,
			  .uuid = { 1, [15] = 2 },
			  .nguid = { 3 },
			  .eui64 = { 4 } },
			{ .id = 7,
			  .nblocks = 64,
			  .block_shift = 12,
			  .nguid = { 5, [15] = 6 },
			  .eui64 = { 7 } },
			{ .id = 4000, .nblocks = 64, .block_shift = 9, .eui64 = { 8, [7] = 9 } },
			{ .id = 99999, .nblocks = 64, .block_shift = 9 },
		} });
	CU_ASSERT(has_uuid("Dn1", "01000000-0000-0000-0000-000000000002"));
	CU_ASSERT(has_uuid("Dn7", "05000000-0000-0000-0000-000000000006"));
	CU_ASSERT(has_uuid("Dn4000", "568043a5-2312-5460-83a7-51862bc58d1f"));
	CU_ASSERT(has_uuid("Dn99999", "53f51235-920c-5a03-bd10-47bacf301a75"));

	CU_ASSERT_EQUAL(rig_run(bdev_find("Dn7", NULL), BDEV_WRITE, 0, 3, 2, rig.memory), BDEV_OK);
	CU_ASSERT(nvme_model_medium_has(rig.model, 1, 3 * 4096, rig.memory, 8192));
	rig_stop();
}

static void twins_can_be_told_apart_by_serial_number(void)
{
	const struct model_config twin = {
		.namespaces = { { .id = 99999, .nblocks = 64, .block_shift = 9, .nguid = { 3 } } }
	};
	struct bdev_nvme_config config = { "E", .open = nvme_model_open };
	struct nvme_model *other;

	rig_start(&twin);
	bdev_nvme_detach(rig.drive);
	other = nvme_model_create(&twin);
	config.address = other->address;
	CU_ASSERT_PTR_NOT_NULL(bdev_nvme_attach(&config, &rig.error));
	rig_attach();
	CU_ASSERT(!rig.drive && strstr(rig.error.text, "identify_by_serial"));

	config.name = "D";
	config.address = rig.model->address;
	config.identify_by_serial = true;
	CU_ASSERT_PTR_NOT_NULL(bdev_nvme_attach(&config, &rig.error));
	CU_ASSERT(has_uuid("En99999", "03000000-0000-0000-0000-000000000000"));
	CU_ASSERT(has_uuid("Dn99999", "53f51235-920c-5a03-bd10-47bacf301a75"));
	rig_stop();
	nvme_model_free(other);
}

static void expect_geometry(struct model_namespace ns, uint32_t physical, uint32_t atomic)
{
	ns.id = 1;
	ns.nblocks = 8192;
	ns.block_shift = 9;
	rig_start(&(struct model_config){ .namespaces = { ns }, .transfer_shift = 2 });
	CU_ASSERT_EQUAL(rig.disk->physical_block_size, physical);
	CU_ASSERT_EQUAL(rig.disk->atomic_blocks, atomic);
	rig_stop();
}

static void no_more_is_promised_than_the_drive_does(void)
{
	expect_geometry((struct model_namespace){ 0 }, 512, 1);
	expect_geometry((struct model_namespace){ .write_granularity_blocks = 8 }, 512, 1);
	expect_geometry(
		(struct model_namespace){ .write_granularity_blocks = 8, .atomic_blocks = 24 },
		4096, 16);
	expect_geometry((struct model_namespace){ .atomic_blocks = 1024 }, 512, 32);
	expect_geometry((struct model_namespace){ .atomic_blocks = 16, .boundary_blocks = 100 },
			512, 4);
}

static void expect_refusal(const struct model_config *config, const char *words)
{
	rig_start(config);
	CU_ASSERT_PTR_NULL(rig.drive);
	CU_ASSERT_PTR_NOT_NULL(strstr(rig.error.text, words));
	CU_ASSERT_FALSE(rig.model->counts.open);
	rig_stop();
}

static void expect_bad_format(struct model_namespace ns, const char *words)
{
	expect_refusal(&(struct model_config){ .namespaces = { ns } }, words);
}

static void unusable_drives_are_refused_in_words(void)
{
	expect_bad_format((struct model_namespace){ .id = 1, .nblocks = 64, .block_shift = 13 },
			  "512 to 4096 bytes");
	expect_bad_format((struct model_namespace){ .id = 1,
						    .nblocks = 64,
						    .block_shift = 9,
						    .metadata_bytes = 8,
						    .pi_type = 1,
						    .interleaved = true },
			  "interleaved");
	expect_bad_format((struct model_namespace){ .id = 1,
						    .nblocks = 64,
						    .block_shift = 9,
						    .metadata_bytes = 8,
						    .pi_type = 2 },
			  "protection type 2");
	expect_bad_format((struct model_namespace){ .id = 1,
						    .nblocks = 64,
						    .block_shift = 9,
						    .metadata_bytes = 64,
						    .pi_type = 1 },
			  "64 bytes of metadata");
	expect_bad_format(
		(struct model_namespace){
			.id = 1, .nblocks = 64, .block_shift = 9, .command_set = 2 },
		"zoned");
	expect_refusal(&(struct model_config){ RIG_DISK, .min_page_shift = 4 }, "pages of 64 KiB");
	expect_refusal(
		&(struct model_config){
			.namespaces = { { .id = 1, .nblocks = 64, .block_shift = 9, .uuid = { 1 } },
					{ .id = 2,
					  .nblocks = 64,
					  .block_shift = 9,
					  .uuid = { 1 } } } },
		"the same UUID");
}

static void an_attach_that_runs_out_of_pinned_memory_leaves_nothing(void)
{
	for (size_t spare = 0; spare < 700 * KiB; spare = 2 * spare + 4 * KiB) {
		iommu_model.limit_bytes = RIG_MEMORY_BYTES + spare;
		expect_refusal(&(struct model_config){ RIG_DISK }, "Cannot pin");
	}
	iommu_model.limit_bytes = SIZE_MAX;
}

static void one_unusable_namespace_does_not_cost_the_others(void)
{
	rig_start(&(struct model_config){
		.namespaces = { { .id = 1, .nblocks = 64, .block_shift = 9, .metadata_bytes = 16 },
				{ .id = 2, .nblocks = 64, .block_shift = 9 } } });
	CU_ASSERT(!bdev_find("Dn1", NULL) && bdev_find("Dn2", NULL));
	rig_stop();
}

static void namespaces_grow_arrive_and_leave(void)
{
	rig_start(&(struct model_config){
		.namespaces = { { .id = 1, .nblocks = 64, .block_shift = 9 } } });
	nvme_model_change_namespace(
		rig.model, 0,
		&(struct model_namespace){ .id = 1, .nblocks = 128, .block_shift = 9 }, true);
	rig_wait_until(rig.disk->nblocks == 128);
	CU_ASSERT_EQUAL(rig_run(rig.disk, BDEV_WRITE, 0, 127, 1, rig.memory), BDEV_OK);

	nvme_model_change_namespace(
		rig.model, 1,
		&(struct model_namespace){ .id = 5, .nblocks = 64, .block_shift = 12 }, true);
	rig_wait_until(bdev_find("Dn5", NULL));
	nvme_model_change_namespace(rig.model, 0, &(struct model_namespace){ 0 }, true);
	rig_wait_until(!bdev_find("Dn1", NULL));
	CU_ASSERT_EQUAL(rig_run(bdev_find("Dn5", NULL), BDEV_READ, 0, 0, 1, rig.memory), BDEV_OK);
	CU_ASSERT_EQUAL(rig.model->counts.enables, 1);
	rig_stop();
}

/* The drive reports its second event only once the first has been dealt with. */
static void rescan_with_failures(unsigned cns, unsigned failures, uint16_t status)
{
	struct model_namespace ns = rig.model->config.namespaces[0];
	unsigned logs = rig.model->counts.logs_read;

	rig.model->faults.failure_status = status;
	rig.model->faults.identify_failures[cns] = failures;
	ns.nblocks++;
	nvme_model_change_namespace(rig.model, 0, &ns, true);
	rig_wait_until(rig.model->counts.logs_read == logs + 1);
	nvme_model_warn_of_health(rig.model);
	rig_wait_until(rig.model->counts.logs_read == logs + 2);
	rig.model->faults.identify_failures[cns] = 0;
}

static void a_failed_identify_costs_no_disk(void)
{
	const uint16_t internal_error = 0x0006, invalid_namespace = 0x000b;
	const unsigned commands[] = { 0, 2, 3 };

	rig_start(&(struct model_config){
		.namespaces = { { .id = 5000, .nblocks = 64, .block_shift = 9, .uuid = { 1 } } } });
	for (unsigned i = 0; i < ARRAY_SIZE(commands); i++) {
		const struct nvme_namespace *ns;

		rescan_with_failures(commands[i], UINT32_MAX, internal_error);
		ns = nvme_next_namespace(rig.drive->controller, NULL);
		CU_ASSERT(ns && !ns->gone && ns->nblocks == 64 + 2 * i);
		rescan_with_failures(commands[i], 2, internal_error);
		ns = nvme_next_namespace(rig.drive->controller, NULL);
		CU_ASSERT(ns && !ns->gone && ns->nblocks == 66 + 2 * i);
	}
	CU_ASSERT(has_uuid("Dn5000", "01000000-0000-0000-0000-000000000000"));
	rescan_with_failures(0, 1, invalid_namespace);
	rig_wait_until(!bdev_find("Dn5000", NULL));
	rig_stop();
}

static struct rig_io request;

static void release_when_idle(struct bdev_holder *holder)
{
	rig_wait(&request);
	bdev_release(request.bdev);
}

static void a_request_never_reaches_a_namespace_that_a_reset_finds_replaced(void)
{
	struct bdev_holder holder = { "the test", "", .evict = release_when_idle };

	rig_start(&(struct model_config){
		.namespaces = { { .id = 1, .nblocks = 64, .block_shift = 9, .uuid = { 1 } } } });
	CU_ASSERT(bdev_hold(rig.disk, &holder, &rig.error) == 0);
	rig.model->faults.losses = 1;
	rig_prepare(&request, rig.disk, BDEV_WRITE, 0, 1, rig.memory);
	rig_submit(&request, 0);
	rig_wait_until(rig.model->counts.fetched);

	nvme_model_change_namespace(
		rig.model, 0,
		&(struct model_namespace){
			.id = 1, .nblocks = 64, .block_shift = 9, .uuid = { 2 } },
		false);
	CU_ASSERT(bdev_nvme_reset(rig.drive, &rig.error) == 0);
	CU_ASSERT_EQUAL(rig_wait(&request), BDEV_NO_DEVICE);
	rig_wait_until(has_uuid("Dn1", "02000000-0000-0000-0000-000000000000"));
	CU_ASSERT_EQUAL(rig.model->counts.fetched, 1);
	rig_stop();
}

static void health_is_read_on_request_and_after_each_warning(void)
{
	struct nvme_smart_log log;

	rig_start(&(struct model_config){ RIG_DISK });
	rig.model->counts.logs_read = 0;
	CU_ASSERT(bdev_nvme_read_health(rig.drive, &log, &rig.error) == 0);
	CU_ASSERT(log.temperature[0] == 0x36 && log.temperature[1] == 0x01);
	for (unsigned logs = 2; logs <= 3; logs++) {
		nvme_model_warn_of_health(rig.model);
		rig_wait_until(rig.model->counts.logs_read == logs);
	}
	rig_stop();
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(sparse_namespaces_keep_their_identities),
		TEST(twins_can_be_told_apart_by_serial_number),
		TEST(no_more_is_promised_than_the_drive_does),
		TEST(unusable_drives_are_refused_in_words),
		TEST(an_attach_that_runs_out_of_pinned_memory_leaves_nothing),
		TEST(one_unusable_namespace_does_not_cost_the_others),
		TEST(namespaces_grow_arrive_and_leave),
		TEST(a_failed_identify_costs_no_disk),
		TEST(a_request_never_reaches_a_namespace_that_a_reset_finds_replaced),
		TEST(health_is_read_on_request_and_after_each_warning),
		CU_TEST_INFO_NULL,
	};

	return unit_main("nvme_namespaces", tests);
}
