/* Giving a blk controller another disk. */
#include <linux/virtio_blk.h>

#include "support/unit.h"
#include "vhost/user/ctrlr.h"
#include "vscsi/bdev/memory.h"

#define BLOCKS 256

static struct vhost_ctrlr *ctrlr;
static struct error error;

static struct bdev *make_disk(const char *name, uint64_t nblocks, uint32_t block_size)
{
	struct bdev_memory_config config = { name, .nblocks = nblocks, .block_size = block_size };

	return bdev_malloc_create(&config, NULL);
}

static struct virtio_blk_config read_config(void)
{
	uint8_t bytes[VHOST_CONFIG_BYTES];
	struct virtio_blk_config config;

	ctrlr->type->read_config(ctrlr, bytes);
	memcpy(&config, bytes, sizeof(config));
	return config;
}

static void start_library(void)
{
	CU_ASSERT_FATAL(!vhost_init(&(struct vhost_options){ .socket_dir = "/dev/null" }, NULL));
}

static void lose_the_disk(void)
{
	struct bdev *first = make_disk("first", BLOCKS, 4096);

	ctrlr = vhost_blk_create("vm", NULL, first, false, NULL);
	CU_ASSERT_EQUAL(vhost_blk_attach(ctrlr, make_disk("spare", BLOCKS, 4096), NULL, &error),
			-EBUSY);
	bdev_delete(first);
}

static void finish(void)
{
	if (ctrlr->session)
		session_close(ctrlr->session);
	vhost_delete(ctrlr, NULL);
	bdev_delete_all();
}

static void check_refused(struct bdev *bdev, const char *why)
{
	CU_ASSERT_EQUAL(vhost_blk_attach(ctrlr, bdev, NULL, &error), -EINVAL);
	CU_ASSERT_PTR_NOT_NULL(strstr(error.text, why));
	CU_ASSERT_PTR_NULL(bdev->holder);
	CU_ASSERT_PTR_NULL(vhost_blk_device(ctrlr, NULL));
}

static void a_connected_vm_gets_only_a_disk_that_keeps_the_old_promises(void)
{
	struct bdev *read_only, *thick, *larger;

	lose_the_disk();
	session_open(ctrlr, NULL);
	CU_ASSERT_EQUAL(read_config().blk_size, 4096);
	read_only = make_disk("read-only", BLOCKS, 4096);
	read_only->read_only = true;
	thick = make_disk("thick", BLOCKS, 4096);
	thick->can_unmap = false;
	larger = make_disk("larger", BLOCKS + 1, 4096);

	check_refused(make_disk("512", 8 * BLOCKS, 512), "block size");
	check_refused(make_disk("smaller", BLOCKS - 1, 4096), "smaller");
	check_refused(read_only, "is read-only");
	check_refused(thick, "discard");
	CU_ASSERT_EQUAL(vhost_blk_attach(ctrlr, larger, NULL, &error), 0);
	CU_ASSERT_PTR_EQUAL(vhost_blk_device(ctrlr, NULL), larger);
	CU_ASSERT_EQUAL(read_config().capacity, 8 * (BLOCKS + 1));
	finish();
}

static void with_no_vm_any_disk_will_do(void)
{
	struct bdev *other;

	lose_the_disk();
	other = make_disk("other", 1, 512);
	other->read_only = true;
	CU_ASSERT_EQUAL(vhost_blk_attach(ctrlr, other, NULL, &error), 0);
	CU_ASSERT_EQUAL(read_config().blk_size, 512);
	CU_ASSERT(ctrlr->type->features(ctrlr) & BIT(VIRTIO_BLK_F_RO));
	finish();
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(start_library),
		TEST(a_connected_vm_gets_only_a_disk_that_keeps_the_old_promises),
		TEST(with_no_vm_any_disk_will_do),
		TEST(vhost_shutdown),
		CU_TEST_INFO_NULL,
	};

	return unit_main("attaching a disk to a blk controller", tests);
}
