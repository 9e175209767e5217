/* Volumes, snapshots and clones: their content, their space and their allocation status. */
#include <stdlib.h>
#include <string.h>

#include "support/lvol_rig.h"
#include "support/unit.h"

#define CLUSTER	   (256 * KiB)
#define SUBCLUSTER (4 * KiB)

#define REFUSED(call, errnum_)                                                                     \
	do {                                                                                       \
		rig_error.errnum = 0;                                                              \
		(void)(call);                                                                      \
		CU_ASSERT_EQUAL(rig_error.errnum, errnum_);                                        \
	} while (0)

static struct cut_disk *disk;
static struct lvol_store *store;

static void set_up_with(uint64_t clusters, uint32_t cluster_bytes)
{
	bdev_delete_all();
	disk = cut_disk_create("base", &(struct cut_disk_options){
					       .nblocks = clusters * cluster_bytes / CUT_SECTOR,
					       .max_delay_passes = 2 });
	store = rig_create_store(&disk->bdev, cluster_bytes);
}

static void set_up(void)
{
	set_up_with(64, CLUSTER);
}

static void reopen(void)
{
	lvol_store_close(store);
	store = rig_open_store(&disk->bdev);
}

static uint64_t free_clusters(void)
{
	return rig_store_info(store).free_clusters;
}

static uint64_t used_clusters(void)
{
	return rig_store_info(store).total_clusters - free_clusters();
}

static struct lvol *named(const char *name)
{
	return MUST_GET(lvol_find(store, name));
}

static struct lvol *clone_of(struct lvol *snapshot, const char *name)
{
	return MUST_GET(lvol_clone(snapshot, name, &rig_error));
}

static struct lvol *fill_store(void)
{
	uint64_t bytes = free_clusters() * CLUSTER;
	struct lvol *filler = rig_create(store, "filler", bytes, true);

	for (uint64_t at = 0; at < bytes; at += CLUSTER)
		rig_write(filler, at, SUBCLUSTER, 99);
	CU_ASSERT_EQUAL(free_clusters(), 0);
	return filler;
}

static struct bdev_extent extent_at(struct lvol *volume, struct lvol *since, uint64_t offset)
{
	struct rig_io request;

	rig_io_prepare(&request, rig_bdev(volume), BDEV_QUERY_EXTENT, offset,
		       rig_info(volume).bytes - offset, 0);
	request.io.since = since ? rig_bdev(since) : NULL;
	rig_io_start(&request, 1);
	MUST(rig_io_finish(&request));
	return request.io.extent;
}

static bool is_extent(struct bdev_extent extent, uint64_t bytes, bool allocated, bool zeroes,
		      bool unchanged)
{
	return extent.nblocks == bytes / CUT_SECTOR && extent.allocated == allocated &&
	       extent.zeroes == zeroes && extent.unchanged == unchanged;
}

static void release_holder(struct bdev_holder *holder);

static struct user {
	struct bdev_holder holder;
	struct bdev *bdev;
} user = { .holder = { .kind = "the user", .name = "guest", .evict = release_holder } };

static void release_holder(struct bdev_holder *holder)
{
	bdev_release_holder(user.bdev, holder);
	user.bdev = NULL;
}

static void hold(struct lvol *volume, enum bdev_access access)
{
	user.bdev = rig_bdev(volume);
	user.holder.access = access;
	MUST(bdev_hold(user.bdev, &user.holder, &rig_error));
}

/* ---- Content ---- */

static void test_a_volume_shows_only_what_it_wrote(void)
{
	set_up();
	for (int thin = 0; thin < 2; thin++) {
		struct lvol *volume = rig_create(store, "v", 4 * CLUSTER, thin);

		CU_ASSERT(rig_holds(volume, 0, 4 * CLUSTER, 0));
		rig_write(volume, CLUSTER - 512, 1024, 1);
		CU_ASSERT(rig_holds(volume, 0, CLUSTER - 512, 0));
		CU_ASSERT(rig_holds(volume, CLUSTER - 512, 1024, 1));
		CU_ASSERT(rig_holds(volume, CLUSTER + 512, 3 * CLUSTER - 512, 0));
		rig_write(volume, 0, 4 * CLUSTER, 2);
		MUST(lvol_delete(volume, &rig_error));
		CU_ASSERT_EQUAL(used_clusters(), 0);
	}
}

static void test_every_cluster_size_copies_on_write(void)
{
	for (uint32_t size = 4 * KiB; size <= 16 * MiB; size *= 8) {
		struct lvol *volume;

		set_up_with(MAX(4, 2 * MiB / size), size);
		volume = rig_create(store, "v", 512 * KiB, true);
		rig_write(volume, 0, 512 * KiB, 1);
		rig_snapshot(volume, "s");
		rig_write(volume, 63 * KiB, 2 * KiB, 2);
		reopen();
		CU_ASSERT(rig_holds(named("v"), 0, 63 * KiB, 1));
		CU_ASSERT(rig_holds(named("v"), 63 * KiB, 2 * KiB, 2));
		CU_ASSERT(rig_holds(named("v"), 65 * KiB, 447 * KiB, 1));
		CU_ASSERT(rig_holds(named("s"), 0, 512 * KiB, 1));
	}
}

static void test_a_first_write_after_a_snapshot_writes_80_kib(void)
{
	struct lvol *volume;

	set_up_with(8, LVOL_DEFAULT_CLUSTER_BYTES);
	volume = rig_create(store, "v", 4 * MiB, true);
	rig_write(volume, 0, 256 * KiB, 1);
	rig_snapshot(volume, "s");
	disk->blocks[BDEV_WRITE] = 0;
	rig_write(volume, 68 * KiB, 4 * KiB, 2);
	CU_ASSERT_EQUAL(disk->blocks[BDEV_WRITE] * CUT_SECTOR, 80 * KiB);
	disk->blocks[BDEV_WRITE] = 0;
	rig_write(volume, 132 * KiB, 4 * KiB, 2); /* its cluster has a record by now */
	CU_ASSERT_EQUAL(disk->blocks[BDEV_WRITE] * CUT_SECTOR, 72 * KiB);
	disk->blocks[BDEV_WRITE] = disk->requests[BDEV_FLUSH] = 0;
	rig_write(volume, 72 * KiB, 4 * KiB, 3);
	CU_ASSERT_EQUAL(disk->blocks[BDEV_WRITE] * CUT_SECTOR, 4 * KiB);
	CU_ASSERT_EQUAL(disk->requests[BDEV_FLUSH], 0);
}

static void test_first_writes_share_commits(void)
{
	struct rig_io writes[48];
	struct lvol *volume;

	set_up();
	volume = rig_create(store, "v", 48 * CLUSTER, true);
	disk->requests[BDEV_FLUSH] = disk->requests[BDEV_WRITE] = 0;
	disk->hanging_ops = BIT(BDEV_FLUSH);
	for (unsigned i = 0; i < ARRAY_SIZE(writes); i++) {
		rig_io_prepare(&writes[i], rig_bdev(volume), BDEV_WRITE, i * CLUSTER, 512, 1);
		rig_io_start(&writes[i], i % 2);
	}
	control_poll_until(disk->requests[BDEV_WRITE] == ARRAY_SIZE(writes) &&
			   disk->requests[BDEV_FLUSH] == 1 && disk->in_flight == 1);
	reactors_call(NULL, NULL);
	disk->hanging_ops = 0;
	for (unsigned i = 0; i < ARRAY_SIZE(writes); i++)
		CU_ASSERT_EQUAL(rig_io_finish(&writes[i]), BDEV_OK);
	CU_ASSERT(disk->requests[BDEV_FLUSH] <= 3);
}

static void test_data_in_tiny_segments(void)
{
	enum {
		BYTES = 3 * SUBCLUSTER,
		OFFSET = CLUSTER - SUBCLUSTER - 512
	};
	static struct iovec segments[BYTES];
	struct lvol *volume;

	set_up();
	volume = rig_create(store, "v", 2 * CLUSTER, true);
	for (uint32_t size = 1; size <= 6; size += 5) {
		for (enum bdev_op op = BDEV_WRITE;; op = BDEV_READ) {
			struct rig_io request;
			uint8_t *data;

			rig_io_prepare(&request, rig_bdev(volume), op, OFFSET, BYTES, size);
			data = request.segment.iov_base;
			for (size_t i = 0; i < BYTES / size; i++)
				segments[i] = (struct iovec){ data + i * size, size };
			request.io.data = (struct io_vec){ segments, BYTES / size, .bytes = BYTES };
			rig_io_start(&request, 0);
			CU_ASSERT_EQUAL(rig_io_wait(&request), BDEV_OK);
			for (size_t at = 0; at < BYTES; at += CUT_SECTOR)
				CU_ASSERT_EQUAL(stamp_of(data + at, OFFSET + at), size);
			rig_io_finish(&request);
			if (op == BDEV_READ)
				break;
		}
		CU_ASSERT(rig_holds(volume, OFFSET, BYTES, size));
	}
}

/* ---- Snapshots ---- */

static void test_a_group_snapshot_is_of_one_instant(void)
{
	enum {
		WRITES = 400
	};
	static struct rig_io writes[WRITES];
	struct lvol *volumes[2], *snapshots[2];
	uint32_t seen[2];

	set_up();
	volumes[0] = rig_create(store, "data", CLUSTER, true);
	volumes[1] = rig_create(store, "log", CLUSTER, true);
	for (unsigned i = 0; i < WRITES; i++) {
		rig_io_prepare(&writes[i], rig_bdev(volumes[i % 2]), BDEV_WRITE, 0, 512, i + 1);
		writes[i].then = i + 1 < WRITES ? &writes[i + 1] : NULL;
	}
	rig_io_start(&writes[0], 1);
	rig_io_wait(&writes[1]);
	MUST(lvol_snapshot(volumes, (const char *[]){ "a", "b" }, 2, snapshots, &rig_error));
	for (unsigned i = 0; i < WRITES; i++)
		CU_ASSERT_EQUAL(rig_io_finish(&writes[i]), BDEV_OK);
	for (unsigned i = 0; i < 2; i++) {
		void *sector = rig_read(rig_bdev(snapshots[i]), 0, 512);

		seen[i] = stamp_of(sector, 0);
		free(sector);
	}
	CU_ASSERT_EQUAL(abs((int)seen[0] - (int)seen[1]), 1);
	REFUSED(lvol_snapshot(volumes, (const char *[]){ "c", "c" }, 2, snapshots, &rig_error),
		EEXIST);
	volumes[1] = volumes[0];
	REFUSED(lvol_snapshot(volumes, (const char *[]){ "c", "d" }, 2, snapshots, &rig_error),
		EINVAL);
	CU_ASSERT_EQUAL(rig_store_info(store).volumes, 4);
}

static void test_a_snapshot_pauses_no_other_volume(void)
{
	struct lvol *volume, *other;
	struct rig_io read;

	set_up();
	volume = rig_create(store, "v", CLUSTER, true);
	other = rig_create(store, "other", CLUSTER, true);
	rig_write(other, 0, 512, 1);
	disk->hanging_ops = BIT(BDEV_READ);
	rig_io_prepare(&read, rig_bdev(other), BDEV_READ, 0, 512, 0);
	rig_io_start(&read, 0);
	control_poll_until(disk->in_flight == 1);
	rig_snapshot(volume, "s");
	CU_ASSERT_FALSE(read.ended);
	disk->hanging_ops = 0;
	rig_io_finish(&read);
}

static void test_deleting_a_snapshot_with_several_children(void)
{
	struct lvol *volume, *snapshot, *clone;

	set_up();
	volume = rig_create(store, "v", 2 * CLUSTER, true);
	rig_write(volume, 0, 2 * CLUSTER, 1);
	snapshot = rig_snapshot(volume, "s");
	clone = clone_of(snapshot, "c");
	rig_write(clone, 0, 512, 2);
	MUST(lvol_delete(snapshot, &rig_error));
	CU_ASSERT_PTR_NULL(rig_info(clone).parent);
	CU_ASSERT_EQUAL(used_clusters(), 3);
	reopen();
	CU_ASSERT_PTR_NULL(lvol_find(store, "s"));
	CU_ASSERT(rig_holds(named("v"), 0, 2 * CLUSTER, 1));
	MUST(lvol_delete(named("v"), &rig_error));
	CU_ASSERT_EQUAL(used_clusters(), 2);
	CU_ASSERT_EQUAL(rig_store_info(store).volumes, 1);
	CU_ASSERT(rig_holds(named("c"), 0, 512, 2));
	CU_ASSERT(rig_holds(named("c"), 512, 2 * CLUSTER - 512, 1));
}

static void test_reverting(void)
{
	struct lvol *volume, *first, *second;
	struct bdev *bdev;

	set_up();
	volume = rig_create(store, "v", CLUSTER, true);
	bdev = rig_bdev(volume);
	rig_write(volume, 0, CLUSTER, 1);
	first = rig_snapshot(volume, "first");
	rig_write(volume, 0, CLUSTER, 2);
	second = rig_snapshot(volume, "second");
	MUST(lvol_resize(volume, 2 * CLUSTER, &rig_error));
	rig_write(volume, 0, 2 * CLUSTER, 3);
	hold(volume, BDEV_LIVE_READER);
	REFUSED(lvol_revert(volume, first, &rig_error), EBUSY);
	release_holder(&user.holder);
	REFUSED(lvol_revert(second, first, &rig_error), EPERM);
	MUST(lvol_revert(volume, first, &rig_error));
	CU_ASSERT_PTR_EQUAL(rig_bdev(volume), bdev);
	CU_ASSERT(rig_holds(volume, 0, CLUSTER, 1) && rig_holds(volume, CLUSTER, CLUSTER, 0));
	CU_ASSERT(rig_holds(second, 0, CLUSTER, 2));
	CU_ASSERT_EQUAL(used_clusters(), 2);
}

static void test_new_parents(void)
{
	struct lvol *source, *snapshot, *volume, *upper;

	set_up();
	source = rig_create(store, "source", 2 * CLUSTER, true);
	rig_write(source, 0, 2 * CLUSTER, 1);
	snapshot = rig_snapshot(source, "s");
	volume = rig_create(store, "v", 2 * CLUSTER, true);
	rig_write(volume, 0, SUBCLUSTER, 2);
	upper = rig_snapshot(volume, "upper");
	CU_ASSERT(rig_holds(volume, SUBCLUSTER, CLUSTER, 0));
	hold(upper, BDEV_LIVE_READER);
	REFUSED(lvol_set_parent(upper, snapshot, &rig_error), EBUSY);
	release_holder(&user.holder);
	MUST(lvol_set_parent(upper, snapshot, &rig_error));
	CU_ASSERT(rig_holds(volume, 0, SUBCLUSTER, 2) && rig_holds(volume, SUBCLUSTER, CLUSTER, 1));
	REFUSED(lvol_set_parent(snapshot, upper, &rig_error), EINVAL);
	REFUSED(lvol_set_parent(upper, source, &rig_error), EINVAL);
	REFUSED(lvol_set_parent(rig_create(store, "small", CLUSTER, true), snapshot, &rig_error),
		EINVAL);
	REFUSED(lvol_set_parent(rig_create(store, "thick", 2 * CLUSTER, false), snapshot,
				&rig_error),
		EINVAL);
}

static void test_a_new_parent_takes_no_data_of_a_deleted_snapshot(void)
{
	struct lvol *volume, *deleted, *parent;

	set_up();
	parent = rig_snapshot(rig_create(store, "source", CLUSTER, true), "parent");
	volume = rig_create(store, "v", CLUSTER, true);
	rig_write(volume, 0, CLUSTER, 1);
	deleted = rig_snapshot(volume, "deleted");
	clone_of(deleted, "which keeps it from being merged");
	MUST(lvol_delete(deleted, &rig_error));
	REFUSED(lvol_set_parent(volume, parent, &rig_error), EBUSY);
	CU_ASSERT(rig_holds(volume, 0, CLUSTER, 1));
	MUST(rig_inflate(volume, LVOL_DECOUPLE));
	MUST(lvol_set_parent(volume, parent, &rig_error));
	CU_ASSERT(rig_holds(volume, 0, CLUSTER, 1));
}

/* ---- Changing a volume ---- */

static void test_changes_last_and_keep_the_uuid(void)
{
	struct lvol *volume;
	uuid_t uuid;

	set_up();
	volume = rig_create(store, "old", 1536, true);
	uuid_copy(uuid, rig_bdev(volume)->uuid);
	rig_write(volume, 0, 1536, 1);
	rig_snapshot(volume, "s");
	MUST(lvol_resize(volume, 3 * CLUSTER, &rig_error));
	CU_ASSERT_EQUAL(rig_bdev(volume)->nblocks, 3 * CLUSTER / CUT_SECTOR);
	rig_write(volume, 2 * CLUSTER, CLUSTER, 2);
	MUST(lvol_rename(volume, "new", &rig_error));
	MUST(lvol_store_rename(store, "renamed", &rig_error));
	MUST(lvol_set_read_only(volume, &rig_error));
	CU_ASSERT_EQUAL(rig_request(rig_bdev(volume), BDEV_WRITE, 0, 2 * CLUSTER, 512, 3),
			BDEV_READ_ONLY);
	reopen();
	volume = lvol_next(store, NULL);
	CU_ASSERT_STRING_EQUAL(rig_info(volume).name, "new");
	CU_ASSERT_STRING_EQUAL(rig_store_info(store).name, "renamed");
	CU_ASSERT_EQUAL(uuid_compare(uuid, rig_bdev(volume)->uuid), 0);
	CU_ASSERT(rig_bdev(volume)->read_only);
	CU_ASSERT(rig_holds(volume, 0, 1536, 1) && rig_holds(volume, 1536, CLUSTER, 0));
	CU_ASSERT(rig_holds(clone_of(volume, "c"), 2 * CLUSTER, CLUSTER, 2));
	CU_ASSERT(rig_info(volume).snapshot);
}

static void test_bad_requests_change_nothing(void)
{
	char long_name[LVOL_NAME_BYTES + 1] = "";
	struct lvol *volume, *snapshot;

	set_up();
	memset(long_name, 'x', LVOL_NAME_BYTES);
	volume = rig_create(store, "v", CLUSTER, true);
	snapshot = rig_snapshot(volume, "s");
	disk->requests[BDEV_WRITE] = 0;
	REFUSED(lvol_rename(volume, "s", &rig_error), EEXIST);
	REFUSED(lvol_rename(volume, long_name, &rig_error), EINVAL);
	REFUSED(lvol_rename(volume, "a/b", &rig_error), EINVAL);
	REFUSED(lvol_resize(volume, CLUSTER - 512, &rig_error), EINVAL);
	REFUSED(lvol_resize(volume, CLUSTER + 1, &rig_error), EINVAL);
	REFUSED(lvol_resize(volume, UINT64_MAX - 511, &rig_error), EINVAL);
	REFUSED(lvol_resize(snapshot, 2 * CLUSTER, &rig_error), EPERM);
	REFUSED(lvol_clone(volume, "c", &rig_error), EINVAL);
	REFUSED(lvol_clone(snapshot, "v", &rig_error), EEXIST);
	REFUSED(lvol_create(store, &(struct lvol_config){ .name = "empty" }, &rig_error), EINVAL);
	REFUSED(lvol_create(store, &(struct lvol_config){ "big", .bytes = GiB }, &rig_error),
		ENOSPC);
	REFUSED(lvol_clone_external(store, rig_bdev(snapshot), "c", &rig_error), EINVAL);
	CU_ASSERT_EQUAL(disk->requests[BDEV_WRITE], 0);
	CU_ASSERT_EQUAL(used_clusters(), 0);
	for (unsigned i = 2; i < rig_store_info(store).max_volumes; i++)
		clone_of(snapshot, (char[]){ (char)('0' + i), 0 });
	REFUSED(lvol_clone(snapshot, "one more", &rig_error), ENOSPC);
	hold(volume, BDEV_WRITER);
	MUST(lvol_delete(volume, &rig_error));
	CU_ASSERT_PTR_NULL(user.bdev);
}

/* ---- Space ---- */

static void test_trimming_frees_space_under_a_snapshot(void)
{
	struct lvol *volume, *snapshot;

	set_up();
	volume = rig_create(store, "v", 4 * CLUSTER, true);
	rig_write(volume, 0, 4 * CLUSTER, 1);
	snapshot = rig_snapshot(volume, "s");
	rig_write(volume, 0, 2 * CLUSTER, 2);
	CU_ASSERT_EQUAL(rig_info(volume).written_bytes, 2 * CLUSTER);
	rig_unmap(volume, 0, CLUSTER);
	MUST(rig_request(rig_bdev(volume), BDEV_WRITE_ZEROES, BDEV_MAY_UNMAP, CLUSTER, 2 * CLUSTER,
			 0));
	CU_ASSERT_EQUAL(rig_info(volume).allocated_clusters, 0);
	CU_ASSERT_EQUAL(used_clusters(), 4);
	CU_ASSERT(rig_holds(snapshot, 0, 4 * CLUSTER, 1));
	MUST(lvol_delete(snapshot, &rig_error));
	CU_ASSERT_EQUAL(used_clusters(), 1);
	CU_ASSERT(rig_holds(volume, 0, 3 * CLUSTER, 0) &&
		  rig_holds(volume, 3 * CLUSTER, CLUSTER, 1));
	MUST(rig_request(rig_bdev(volume), BDEV_WRITE_ZEROES, 0, 0, CLUSTER, 0));
	CU_ASSERT_EQUAL(used_clusters(), 2);
}

static void test_a_thick_volume_keeps_its_space(void)
{
	struct lvol *thick, *filler;

	set_up();
	thick = rig_create(store, "thick", 4 * CLUSTER, false);
	CU_ASSERT_EQUAL(used_clusters(), 4);
	filler = fill_store();
	REFUSED(lvol_resize(thick, 5 * CLUSTER, &rig_error), ENOSPC);
	MUST(lvol_resize(filler, 100 * CLUSTER, &rig_error));
	for (uint32_t stamp = 1; stamp < 4; stamp++) {
		rig_write(named("thick"), 0, 4 * CLUSTER, stamp);
		rig_unmap(named("thick"), 0, 4 * CLUSTER);
		if (stamp == 2)
			reopen();
		CU_ASSERT_EQUAL(
			rig_request(rig_bdev(named("filler")), BDEV_WRITE, 0, 99 * CLUSTER, 512, 1),
			BDEV_NO_SPACE);
	}
	rig_snapshot(named("thick"), "s");
	CU_ASSERT(rig_info(named("thick")).thin);
	CU_ASSERT_EQUAL(free_clusters(), 4);
}

static void test_a_full_store_deletes_and_trims_and_then_goes_on(void)
{
	struct lvol *volume, *snapshot;
	struct rig_io write;

	set_up();
	volume = rig_create(store, "v", 8 * CLUSTER, true);
	rig_write(volume, 0, 4 * CLUSTER, 1);
	snapshot = rig_snapshot(volume, "s");
	rig_write(volume, 0, 512, 2);
	fill_store();
	rig_write(volume, SUBCLUSTER, 512, 2);
	rig_unmap(volume, CLUSTER + 512, 2 * CLUSTER - 512);
	CU_ASSERT(rig_holds(volume, CLUSTER, SUBCLUSTER, 1));
	CU_ASSERT(rig_holds(volume, 2 * CLUSTER, CLUSTER, 0));
	CU_ASSERT_EQUAL(rig_request(rig_bdev(volume), BDEV_WRITE_ZEROES, BDEV_MAY_UNMAP,
				    3 * CLUSTER, 512, 0),
			BDEV_NO_SPACE);

	rig_io_prepare(&write, rig_bdev(volume), BDEV_WRITE, 7 * CLUSTER, 512, 3);
	write.io.flags = 0;
	rig_io_start(&write, 1);
	control_poll_until(bdev_condition(rig_bdev(volume)).state == BDEV_FULL);
	rig_snapshot(volume, "while full");
	CU_ASSERT_FALSE(write.ended);
	MUST(lvol_delete(snapshot, &rig_error));
	CU_ASSERT_EQUAL(rig_io_finish(&write), BDEV_OK);
	CU_ASSERT(rig_holds(volume, 7 * CLUSTER, 512, 3));
	CU_ASSERT(rig_holds(named("while full"), 7 * CLUSTER, 512, 0));
	CU_ASSERT(rig_holds(volume, 3 * CLUSTER, CLUSTER, 1));
}

/* Holds the op until the cluster that it is for has been freed, and another volume wants that. */
static void check_reuse_waits_for(enum bdev_op op)
{
	struct rig_io late, write;
	struct lvol *first, *second;

	set_up();
	first = rig_create(store, "first", CLUSTER, true);
	second = rig_create(store, "second", CLUSTER, true);
	rig_write(first, 0, CLUSTER, 1);
	fill_store();
	if (op == BDEV_READ) {
		disk->hanging_ops = BIT(BDEV_READ);
		rig_io_prepare(&late, rig_bdev(first), BDEV_READ, 0, 512, 0);
		rig_io_start(&late, 1);
		control_poll_until(disk->in_flight == 1);
	}
	disk->hanging_ops = BIT(op);
	disk->requests[BDEV_UNMAP] = 0;
	rig_unmap(first, 0, CLUSTER);
	disk->requests[BDEV_WRITE] = 0;
	rig_io_prepare(&write, rig_bdev(second), BDEV_WRITE, 0, 512, 2);
	rig_io_start(&write, 0);
	for (unsigned i = 0; i < 100; i++)
		reactors_call(NULL, NULL);
	CU_ASSERT_EQUAL(disk->requests[BDEV_WRITE], 0);
	CU_ASSERT_EQUAL(disk->requests[BDEV_UNMAP], op == BDEV_UNMAP);
	disk->hanging_ops = 0;
	if (op == BDEV_READ) {
		rig_io_wait(&late);
		CU_ASSERT_EQUAL(stamp_of(late.segment.iov_base, 0), 1);
		rig_io_finish(&late);
	}
	CU_ASSERT_EQUAL(rig_io_finish(&write), BDEV_OK);
	CU_ASSERT(rig_holds(second, 0, 512, 2) && rig_holds(second, 512, CLUSTER - 512, 0));
}

static void test_space_is_reused_only_after_reads_and_discards(void)
{
	check_reuse_waits_for(BDEV_READ);
	check_reuse_waits_for(BDEV_UNMAP);
}

/* ---- Extents ---- */

static void test_allocation_status(void)
{
	struct lvol *volume, *thick;

	set_up();
	volume = rig_create(store, "v", 8 * CLUSTER, true);
	rig_write(volume, CLUSTER, 2 * CLUSTER, 1);
	rig_snapshot(volume, "s");
	rig_write(volume, 3 * CLUSTER, 512, 2);
	rig_unmap(volume, CLUSTER, SUBCLUSTER);
	CU_ASSERT(is_extent(extent_at(volume, NULL, 512), CLUSTER + SUBCLUSTER - 512, false, true,
			    false));
	CU_ASSERT(is_extent(extent_at(volume, NULL, CLUSTER + SUBCLUSTER), 2 * CLUSTER, true, false,
			    false));
	CU_ASSERT(is_extent(extent_at(volume, NULL, 4 * CLUSTER), 4 * CLUSTER, false, true, false));
	CU_ASSERT(is_extent(lvol_own_extent(volume, 0), CLUSTER, false, false, true));
	CU_ASSERT(
		is_extent(lvol_own_extent(volume, CLUSTER / 512), SUBCLUSTER, false, true, false));
	CU_ASSERT(is_extent(lvol_own_extent(volume, 3 * CLUSTER / 512), SUBCLUSTER, true, false,
			    false));
	thick = rig_create(store, "thick", CLUSTER, false);
	CU_ASSERT(is_extent(extent_at(thick, NULL, 0), CLUSTER, true, true, false));
}

static void test_changes_between_snapshots(void)
{
	struct lvol *volume, *first, *middle, *last;

	set_up();
	volume = rig_create(store, "v", 4 * CLUSTER, true);
	rig_write(volume, 0, 4 * CLUSTER, 1);
	first = rig_snapshot(volume, "first");
	rig_write(volume, CLUSTER, 512, 2);
	rig_unmap(volume, 2 * CLUSTER, CLUSTER);
	middle = rig_snapshot(volume, "middle");
	rig_write(volume, CLUSTER + SUBCLUSTER, 512, 3);
	MUST(lvol_resize(volume, 5 * CLUSTER, &rig_error));
	last = rig_snapshot(volume, "last");
	MUST(bdev_check_comparable(rig_bdev(last), rig_bdev(first), &rig_error));
	REFUSED(bdev_check_comparable(rig_bdev(first), rig_bdev(last), &rig_error), EINVAL);
	REFUSED(bdev_check_comparable(rig_bdev(volume), rig_bdev(last), &rig_error), EINVAL);
	REFUSED(bdev_check_comparable(rig_bdev(last), &disk->bdev, &rig_error), EINVAL);
	for (int merged = 0; merged < 2; merged++) {
		CU_ASSERT(is_extent(extent_at(last, first, 0), CLUSTER, false, false, true));
		CU_ASSERT(is_extent(extent_at(last, first, CLUSTER), 2 * SUBCLUSTER, false, false,
				    false));
		CU_ASSERT(is_extent(extent_at(last, first, 2 * CLUSTER), CLUSTER, false, false,
				    false));
		CU_ASSERT(is_extent(extent_at(last, first, 3 * CLUSTER), CLUSTER, false, false,
				    true));
		CU_ASSERT_FALSE(extent_at(last, first, 4 * CLUSTER).unchanged);
		if (!merged)
			MUST(lvol_delete(middle, &rig_error));
		rig_store_info(store);
	}
	MUST(rig_inflate(last, LVOL_INFLATE));
	CU_ASSERT_FALSE(extent_at(last, first, 0).unchanged);
}

/* ---- Inflating ---- */

static void test_decoupling_copies_only_the_parent(void)
{
	struct lvol *volume, *grandparent;

	set_up();
	volume = rig_create(store, "v", 4 * CLUSTER, true);
	rig_write(volume, 0, 3 * CLUSTER, 1);
	grandparent = rig_snapshot(volume, "grandparent");
	rig_write(volume, 0, SUBCLUSTER, 2);
	rig_unmap(volume, CLUSTER, CLUSTER);
	rig_snapshot(volume, "parent");
	MUST(rig_inflate(volume, LVOL_DECOUPLE));
	CU_ASSERT_PTR_EQUAL(rig_info(volume).parent, grandparent);
	CU_ASSERT(rig_info(volume).thin && rig_info(volume).allocated_clusters == 1);
	MUST(rig_inflate(volume, LVOL_INFLATE));
	CU_ASSERT(!rig_info(volume).thin && !rig_info(volume).parent);
	CU_ASSERT(rig_holds(volume, 0, SUBCLUSTER, 2) && rig_holds(volume, CLUSTER, CLUSTER, 0));
	CU_ASSERT(rig_holds(volume, 2 * CLUSTER, CLUSTER, 1));
	CU_ASSERT_EQUAL(rig_inflate(volume, LVOL_DECOUPLE), -EINVAL);
}

static void test_an_inflation_that_is_begun_again_copies_only_the_rest(void)
{
	struct lvol_progress first, second = { 0 };
	struct lvol_inflation *inflation;

	set_up_with(128, CLUSTER);
	rig_write(rig_create(store, "v", 40 * CLUSTER, true), 0, 40 * CLUSTER, 1);
	rig_snapshot(named("v"), "s");
	inflation = MUST_GET(lvol_inflation_begin(named("v"), LVOL_INFLATE, &rig_error));
	CU_ASSERT_EQUAL(lvol_inflation_step(inflation, &first, &rig_error), 1);
	lvol_inflation_end(inflation);
	reopen();
	inflation = MUST_GET(lvol_inflation_begin(named("v"), LVOL_INFLATE, &rig_error));
	while (lvol_inflation_step(inflation, &second, &rig_error) > 0)
		;
	lvol_inflation_end(inflation);
	CU_ASSERT(first.copied_bytes && first.copied_bytes + second.copied_bytes == 40 * CLUSTER);
	CU_ASSERT(!rig_info(named("v")).parent && rig_holds(named("v"), 0, 40 * CLUSTER, 1));
}

static void test_an_inflation_outlives_changes(void)
{
	struct lvol_inflation *inflation;
	struct lvol *volume, *parent, *later;
	struct lvol_progress progress;

	set_up();
	volume = rig_create(store, "v", 2 * CLUSTER, true);
	rig_write(volume, 0, 2 * CLUSTER, 1);
	parent = rig_snapshot(volume, "parent");
	inflation = MUST_GET(lvol_inflation_begin(volume, LVOL_INFLATE, &rig_error));
	CU_ASSERT_EQUAL(rig_inflate(volume, LVOL_INFLATE), -EBUSY);
	later = rig_snapshot(volume, "later");
	MUST(lvol_delete(parent, &rig_error));
	while (lvol_inflation_step(inflation, &progress, &rig_error) > 0)
		;
	CU_ASSERT(progress.done_bytes == 2 * CLUSTER && progress.copied_bytes == 2 * CLUSTER);
	lvol_inflation_end(inflation);
	CU_ASSERT(rig_holds(volume, 0, 2 * CLUSTER, 1) && rig_info(volume).parent == later);
	CU_ASSERT_EQUAL(used_clusters(), 2);

	for (int closes = 0; closes < 2; closes++) {
		struct lvol *clone = clone_of(later, "clone");

		inflation = MUST_GET(lvol_inflation_begin(clone, LVOL_DECOUPLE, &rig_error));
		if (closes)
			lvol_store_close(store);
		else
			MUST(lvol_delete(clone, &rig_error));
		CU_ASSERT_EQUAL(lvol_inflation_step(inflation, &progress, &rig_error), -ENODEV);
		lvol_inflation_end(inflation);
	}
}

/* ---- External devices ---- */

static struct cut_disk *create_image(uint32_t stamp)
{
	struct cut_disk *image = cut_disk_create(
		"image", &(struct cut_disk_options){ .nblocks = (2 * CLUSTER + 512) / CUT_SECTOR,
						     .starts_zeroed = true });

	MUST(rig_request(&image->bdev, BDEV_WRITE, 0, CLUSTER, CLUSTER + 512, stamp));
	return image;
}

static void test_a_missing_or_different_image_withholds_only_its_clones(void)
{
	struct cut_disk *image;

	set_up();
	image = create_image(1);
	rig_create(store, "other", CLUSTER, true);
	rig_snapshot(MUST_GET(lvol_clone_external(store, &image->bdev, "c", &rig_error)), "s");
	user.holder.access = BDEV_WRITER;
	REFUSED(bdev_hold(&image->bdev, &user.holder, &rig_error), EBUSY);
	bdev_delete(&image->bdev);
	for (int reopened = 0; reopened < 2; reopened++, reopen()) {
		CU_ASSERT(!rig_info(named("c")).bdev && rig_info(named("c")).fault);
		CU_ASSERT(!rig_info(named("s")).bdev && rig_info(named("other")).bdev);
	}
	image = create_image(2);
	REFUSED(lvol_store_attach_external(store, &image->bdev, &rig_error), EINVAL);
	CU_ASSERT(!rig_info(named("c")).bdev && !image->bdev.holder);
	bdev_delete(&image->bdev);
	MUST(lvol_store_attach_external(store, &create_image(1)->bdev, &rig_error));
	CU_ASSERT(rig_holds(named("c"), CLUSTER, CLUSTER + 512, 1));
}

static void test_a_clone_of_an_image_grows_and_is_cut_loose(void)
{
	struct cut_disk *image;
	struct lvol *clone, *volume;

	set_up();
	image = create_image(1);
	clone = MUST_GET(lvol_clone_external(store, &image->bdev, "c", &rig_error));
	MUST(lvol_resize(clone, 4 * CLUSTER, &rig_error));
	CU_ASSERT_FALSE(extent_at(clone, NULL, 0).allocated);
	CU_ASSERT(is_extent(extent_at(clone, NULL, CLUSTER), CLUSTER + 512, true, false, false));
	CU_ASSERT(extent_at(clone, NULL, 2 * CLUSTER + 512).zeroes);
	volume = rig_create(store, "v", 4 * CLUSTER, true);
	MUST(lvol_set_external_parent(volume, &image->bdev, &rig_error));
	CU_ASSERT(rig_holds(volume, CLUSTER, CLUSTER + 512, 1));
	CU_ASSERT(rig_holds(volume, 2 * CLUSTER + 512, CLUSTER, 0));
	MUST(lvol_delete(volume, &rig_error));
	MUST(rig_inflate(clone, LVOL_DECOUPLE));
	CU_ASSERT_EQUAL(used_clusters(), 2);
	CU_ASSERT_PTR_NULL(image->bdev.holder);
	bdev_delete(&image->bdev);
	CU_ASSERT(rig_holds(clone, 0, CLUSTER, 0) && rig_holds(clone, CLUSTER, CLUSTER + 512, 1));
	CU_ASSERT(rig_holds(clone, 2 * CLUSTER + 512, CLUSTER, 0));
}

static void test_the_base_of_another_stores_clones_keeps_its_size(void)
{
	struct cut_disk_options options = { .nblocks = 8 * CLUSTER / CUT_SECTOR };
	struct lvol_store *second;
	struct lvol *base;

	set_up();
	base = rig_create(store, "base", CLUSTER, true);
	second = rig_create_store(&cut_disk_create("second", &options)->bdev, CLUSTER);
	MUST_GET(lvol_clone_external(second, rig_bdev(base), "c", &rig_error));
	REFUSED(lvol_resize(base, 2 * CLUSTER, &rig_error), EBUSY);
	reopen();
	MUST(lvol_store_attach_external(second, rig_bdev(named("base")), &rig_error));
	CU_ASSERT(rig_holds(lvol_find(second, "c"), 0, CLUSTER, 0));
}

static void test_trimming_a_huge_clone_takes_no_space_from_others(void)
{
	struct cut_disk_options options = { .nblocks = GiB / CUT_SECTOR };
	struct lvol *clone, *snapshot;

	set_up();
	clone = MUST_GET(lvol_clone_external(store, &cut_disk_create("image", &options)->bdev, "c",
					     &rig_error));
	rig_write(clone, 0, CLUSTER, 1);
	rig_write(clone, GiB - CLUSTER, CLUSTER, 1);
	snapshot = rig_snapshot(clone, "s");
	rig_write(clone, GiB - 2 * CLUSTER, CLUSTER, 2);
	rig_unmap(clone, CLUSTER, GiB - 2 * CLUSTER);
	CU_ASSERT(rig_holds(clone, CLUSTER, CLUSTER, 0) &&
		  rig_holds(clone, GiB - 2 * CLUSTER, CLUSTER, 0));
	CU_ASSERT(used_clusters() <= 3); /* the trim that freed a cluster may keep its record */
	fill_store();
	MUST(lvol_delete(snapshot, &rig_error));
	CU_ASSERT_EQUAL(rig_store_info(store).volumes, 2);
	CU_ASSERT(rig_holds(clone, 0, CLUSTER, 1) && rig_holds(clone, GiB - CLUSTER, CLUSTER, 1));
}

static void test_a_hung_image_holds_up_only_its_clones(void)
{
	struct rig_io writes[100];
	struct cut_disk *image;
	struct lvol *clone, *other;

	set_up();
	image = create_image(1);
	clone = MUST_GET(lvol_clone_external(store, &image->bdev, "c", &rig_error));
	other = rig_create(store, "other", CLUSTER, true);
	image->hanging_ops = CUT_ALL_OPS;
	for (unsigned i = 0; i < ARRAY_SIZE(writes); i++) {
		rig_io_prepare(&writes[i], rig_bdev(clone), BDEV_WRITE, i * SUBCLUSTER, 512, 2);
		rig_io_start(&writes[i], 0);
	}
	control_poll_until(image->in_flight >= 32);
	rig_write(other, 0, 512, 3);
	rig_write(other, SUBCLUSTER, 512, 3);
	MUST(lvol_delete(rig_snapshot(other, "s"), &rig_error));
	rig_store_info(store);
	image->hanging_ops = 0;
	for (unsigned i = 0; i < ARRAY_SIZE(writes); i++)
		CU_ASSERT_EQUAL(rig_io_finish(&writes[i]), BDEV_OK);
	bdev_delete_all();
}

static void test_changing_a_clone_of_a_hung_image_holds_up_no_other_change(void)
{
	struct lvol *clone, *other, *earlier, *snapshot;
	struct cut_disk *image;
	struct rig_io write;

	set_up();
	image = create_image(1);
	clone = MUST_GET(lvol_clone_external(store, &image->bdev, "c", &rig_error));
	rig_write(clone, 0, SUBCLUSTER, 2);
	rig_write(clone, CLUSTER, SUBCLUSTER, 2);
	earlier = rig_snapshot(clone, "earlier");
	other = rig_create(store, "other", CLUSTER, true);
	rig_write(other, 0, CLUSTER, 3);
	image->hanging_ops = CUT_ALL_OPS;
	rig_io_prepare(&write, rig_bdev(clone), BDEV_WRITE, SUBCLUSTER, 512, 4);
	rig_io_start(&write, 0);
	control_poll_until(image->in_flight == 1);

	REFUSED(lvol_snapshot(&clone, &(const char *){ "s" }, 1, &snapshot, &rig_error), EBUSY);
	CU_ASSERT(rig_holds(clone, 0, SUBCLUSTER, 2));
	MUST(lvol_delete(earlier, &rig_error));
	MUST(lvol_delete(rig_snapshot(other, "s"), &rig_error));
	control_poll_until(rig_info(other).allocated_clusters == 1);

	image->hanging_ops = 0;
	CU_ASSERT_EQUAL(rig_io_finish(&write), BDEV_OK);
	CU_ASSERT_EQUAL(rig_store_info(store).volumes, 2);
	CU_ASSERT(rig_holds(clone, 0, SUBCLUSTER, 2) && rig_holds(clone, SUBCLUSTER, 512, 4));
	bdev_delete_all();
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(test_a_volume_shows_only_what_it_wrote),
		TEST(test_every_cluster_size_copies_on_write),
		TEST(test_a_first_write_after_a_snapshot_writes_80_kib),
		TEST(test_first_writes_share_commits),
		TEST(test_data_in_tiny_segments),
		TEST(test_a_group_snapshot_is_of_one_instant),
		TEST(test_a_snapshot_pauses_no_other_volume),
		TEST(test_deleting_a_snapshot_with_several_children),
		TEST(test_reverting),
		TEST(test_new_parents),
		TEST(test_a_new_parent_takes_no_data_of_a_deleted_snapshot),
		TEST(test_changes_last_and_keep_the_uuid),
		TEST(test_bad_requests_change_nothing),
		TEST(test_trimming_frees_space_under_a_snapshot),
		TEST(test_a_thick_volume_keeps_its_space),
		TEST(test_a_full_store_deletes_and_trims_and_then_goes_on),
		TEST(test_space_is_reused_only_after_reads_and_discards),
		TEST(test_allocation_status),
		TEST(test_changes_between_snapshots),
		TEST(test_decoupling_copies_only_the_parent),
		TEST(test_an_inflation_that_is_begun_again_copies_only_the_rest),
		TEST(test_an_inflation_outlives_changes),
		TEST(test_a_missing_or_different_image_withholds_only_its_clones),
		TEST(test_a_clone_of_an_image_grows_and_is_cut_loose),
		TEST(test_the_base_of_another_stores_clones_keeps_its_size),
		TEST(test_trimming_a_huge_clone_takes_no_space_from_others),
		TEST(test_a_hung_image_holds_up_only_its_clones),
		TEST(test_changing_a_clone_of_a_hung_image_holds_up_no_other_change),
		CU_TEST_INFO_NULL,
	};

	return unit_main("lvol", tests);
}
