/* NBD exports of devices that only a model can be, with libnbd as the client. */
#include <libnbd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "support/power_cut_disk.h"
#include "support/unit.h"
#include "vscsi/nbd.h"

#define BLOCK	    512
#define DISK_BLOCKS 16384
#define CUTS	    32
#define CHANGES	    "qemu:dirty-bitmap:changes"

static char path[64];
static uint8_t data[5 * MiB], seen[5 * MiB];

/* The daemon's side needs the control lock to let a client in. */
#define CLIENT(call)                                                                               \
	({                                                                                         \
		int rc_;                                                                           \
                                                                                                   \
		WITHOUT_CONTROL_LOCK(rc_ = (call));                                                \
		rc_;                                                                               \
	})

static void export(struct nbd_config config)
{
	config.path = path;
	CU_ASSERT_EQUAL_FATAL(nbd_export_on_socket(&config, NULL), 0);
}

static struct nbd_handle *connect_client(bool structured)
{
	struct nbd_handle *client = nbd_create();

	nbd_set_request_structured_replies(client, structured);
	nbd_add_meta_context(client, LIBNBD_CONTEXT_BASE_ALLOCATION);
	nbd_add_meta_context(client, CHANGES);
	CU_ASSERT_EQUAL_FATAL(CLIENT(nbd_connect_unix(client, path)), 0);
	return client;
}

static struct cut_disk *make_disk(const char *name, uint64_t nblocks)
{
	return cut_disk_create(name, &(struct cut_disk_options){ .nblocks = nblocks,
								 .max_delay_passes = 3,
								 .unmap = CUT_UNMAP_ZEROES });
}

/* ---- Durability ---- */

static bool survives_power_cuts(struct cut_disk *disk, uint64_t offset, size_t bytes)
{
	bool survived = true;

	for (unsigned seed = 0; seed < CUTS; seed++) {
		struct cut_image *image = cut_disk_image(disk, CUT_POWER, seed);

		cut_image_read(image, offset, seen, bytes);
		survived &= !memcmp(seen, data, bytes);
		cut_image_free(image);
	}
	return survived;
}

static void flush_and_fua_are_durable_on_any_connection(void)
{
	struct cut_disk *disk = make_disk("disk", DISK_BLOCKS);
	const size_t bytes = 600 * KiB + 7;
	struct nbd_handle *one, *other;

	export((struct nbd_config){ .bdev = &disk->bdev, .writable = true });
	one = connect_client(true);
	other = connect_client(false);
	unit_random_fill(data, bytes);
	CU_ASSERT_EQUAL(nbd_pwrite(one, data, bytes, 3, 0), 0);
	CU_ASSERT_FALSE(survives_power_cuts(disk, 3, bytes));
	CU_ASSERT_EQUAL(nbd_flush(other, 0), 0);
	CU_ASSERT(survives_power_cuts(disk, 3, bytes));

	CU_ASSERT_EQUAL(nbd_pwrite(one, data, bytes, MiB + 3, LIBNBD_CMD_FLAG_FUA), 0);
	CU_ASSERT(survives_power_cuts(disk, MiB + 3, bytes));
	memset(data, 0, bytes);
	CU_ASSERT_EQUAL(nbd_zero(one, bytes, 3, LIBNBD_CMD_FLAG_FUA), 0);
	CU_ASSERT(survives_power_cuts(disk, 3, bytes));
	CU_ASSERT_EQUAL(nbd_trim(one, 64 * KiB, MiB, LIBNBD_CMD_FLAG_FUA), 0);
	CU_ASSERT(survives_power_cuts(disk, MiB, 64 * KiB));

	CU_ASSERT_EQUAL(nbd_pwrite(one, data, bytes, 4 * MiB, 0), 0);
	CU_ASSERT_EQUAL(nbd_export_delete(nbd_find(path), NULL), 0);
	CU_ASSERT(survives_power_cuts(disk, 4 * MiB, bytes));
	nbd_close(one);
	nbd_close(other);
	bdev_delete(&disk->bdev);
}

static void a_late_failure_of_a_long_read_is_never_taken_for_data(void)
{
	struct cut_disk *disk = make_disk("disk", DISK_BLOCKS);

	export((struct nbd_config){ .bdev = &disk->bdev });
	cut_disk_spoil(disk, sizeof(seen) / BLOCK - 1);
	for (unsigned structured = 0; structured < 2; structured++) {
		struct nbd_handle *client = connect_client(structured);

		CU_ASSERT_EQUAL(nbd_pread(client, seen, 4 * MiB, MiB, 0), -1);
		CU_ASSERT(nbd_aio_is_ready(client));
		CU_ASSERT_EQUAL(CLIENT(nbd_pread(client, seen, sizeof(seen), 0, 0)), -1);
		CU_ASSERT_EQUAL(nbd_aio_is_ready(client), structured);
		nbd_close(client);
	}
	bdev_delete(&disk->bdev);
}

/* ---- Pausing and moving ---- */

static void clients_follow_a_move_to_a_larger_device(void)
{
	struct cut_disk *old = make_disk("old", DISK_BLOCKS),
			*new = make_disk("new", 2 * DISK_BLOCKS);
	struct nbd_handle *client;
	struct bdev_pause *pause;
	int64_t cookie;

	export((struct nbd_config){ .bdev = &old->bdev, .writable = true });
	client = connect_client(true);
	unit_random_fill(data, 64 * KiB);
	pause = bdev_pause(&old->bdev);
	cookie = nbd_aio_pwrite(client, data, 4 * KiB, 1, NBD_NULL_COMPLETION, 0);
	CU_ASSERT_EQUAL(nbd_poll(client, 20), 0);
	CU_ASSERT_EQUAL(bdev_replace(&old->bdev, &new->bdev, NULL), 0);
	bdev_resume(pause);
	CU_ASSERT_EQUAL(old->requests[BDEV_WRITE], 0);
	bdev_delete(&old->bdev);

	while (nbd_aio_in_flight(client) > 0 && nbd_poll(client, -1) >= 0)
		;
	CU_ASSERT_EQUAL(nbd_aio_command_completed(client, cookie), 1);
	cut_disk_peek(new, 1, seen, 4 * KiB);
	CU_ASSERT_EQUAL(memcmp(seen, data, 4 * KiB), 0);
	nbd_close(client);
	client = connect_client(true);
	CU_ASSERT_EQUAL(nbd_get_size(client), 2 * DISK_BLOCKS * BLOCK);
	nbd_close(client);
	bdev_delete(&new->bdev);
	CU_ASSERT_PTR_NULL(nbd_find(path));
}

/* ---- Block status ---- */

/* Its blocks go through the four kinds of extent in runs of 2, and change in runs of 3. */
static enum bdev_result describe_block(void *queue, struct bdev_io *io)
{
	if (io->op != BDEV_QUERY_EXTENT)
		return bdev_done(io, BDEV_UNSUPPORTED);
	io->extent.nblocks = 1;
	io->extent.allocated = !(io->device_lba / 2 & 1);
	io->extent.zeroes = io->device_lba / 2 & 2;
	io->extent.unchanged = io->since && io->device_lba / 3 % 2 == 0;
	return BDEV_DONE;
}

static int compare_with_any(struct bdev *bdev, struct bdev *since, struct error *error)
{
	return 0;
}

static void keep(struct bdev *bdev)
{
}

/* Counts the descriptors, of the allocation and of the changes. */
static int check_descriptors(void *counts, const char *context, uint64_t offset, uint32_t *pairs,
			     size_t length, int *error)
{
	bool changes = !strcmp(context, CHANGES);
	uint64_t run_bytes = (changes ? 3 : 2) * BLOCK;

	((size_t *)counts)[changes] = length / 2;
	for (size_t i = 0; i < length; offset += pairs[i], i += 2) {
		CU_ASSERT_EQUAL(pairs[i + 1], offset / run_bytes % (changes ? 2 : 4));
		CU_ASSERT(pairs[i] > 0 && pairs[i] <= run_bytes - offset % run_bytes);
	}
	return 0;
}

static void check_status(struct nbd_handle *client, uint64_t offset, uint32_t bytes, uint32_t flags,
			 size_t allocations, size_t changes)
{
	size_t counts[2] = { 0 };
	nbd_extent_callback callback = { .callback = check_descriptors, .user_data = counts };

	CU_ASSERT_EQUAL(nbd_block_status(client, bytes, offset, callback, flags), 0);
	CU_ASSERT_EQUAL(counts[0], allocations);
	CU_ASSERT_EQUAL(counts[1], changes);
}

static void holes_zeroes_and_changes_are_told_apart(void)
{
	static const struct bdev_driver driver = { .name = "striped",
						   .submit = describe_block,
						   .check_comparable = compare_with_any,
						   .destroy = keep };
	struct bdev snapshot = {
		.driver = &driver, .block_size = BLOCK, .nblocks = DISK_BLOCKS, .read_only = true
	};
	struct cut_disk *since = make_disk("since", DISK_BLOCKS);
	struct nbd_handle *client;

	CU_ASSERT_EQUAL_FATAL(bdev_register(&snapshot, "snapshot", NULL), 0);
	export((struct nbd_config){ .bdev = &snapshot, .since = &since->bdev });
	client = connect_client(true);
	check_status(client, 0, 12 * BLOCK, 0, 6, 4);
	check_status(client, 100, 12 * BLOCK, 0, 7, 5);
	check_status(client, 3 * BLOCK + 1, MiB, LIBNBD_CMD_FLAG_REQ_ONE, 1, 1);
	check_status(client, 0, DISK_BLOCKS * BLOCK, 0, 512,
		     342); /* it stops after 1,024 queries */

	bdev_delete(&since->bdev);
	CU_ASSERT_PTR_NULL(nbd_find(path));
	CU_ASSERT_PTR_NULL(snapshot.holder);
	nbd_close(client);
	bdev_delete(&snapshot);
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(flush_and_fua_are_durable_on_any_connection),
		TEST(a_late_failure_of_a_long_read_is_never_taken_for_data),
		TEST(clients_follow_a_move_to_a_larger_device),
		TEST(holes_zeroes_and_changes_are_told_apart),
		CU_TEST_INFO_NULL,
	};
	char folder[] = "/tmp/vscsi-nbd.XXXXXX";
	int status;

	if (!mkdtemp(folder))
		return EXIT_FAILURE;
	snprintf(path, sizeof(path), "%s/socket", folder);
	status = unit_main("nbd", tests);
	rmdir(folder);
	return status;
}
