/*
 * Volumes under constant, verified I/O from both reactors, while their snapshots are taken, merged
 * and copied from. The lowest free cluster is taken first, so a freed one is soon another's.
 */
#include <stdlib.h>
#include <string.h>

#include "support/lvol_rig.h"
#include "support/unit.h"

#define CLUSTER	       (32 * KiB)
#define VOLUME_BYTES   (8 * CLUSTER)
#define VOLUMES	       2
#define LANES	       4 /* of each volume */
#define MOST_SNAPSHOTS 4

/* Makes one request at a time, to the stripes that are its own. */
struct lane {
	struct bdev_io io;
	struct iovec segment;
	struct message message;
	struct bdev *bdev;
	unsigned number;
	uint32_t stripe_bytes, stamp;
	uint64_t random;
	atomic_bool stopped;
	uint32_t expected[VOLUME_BYTES / CUT_SECTOR];
	alignas(CACHE_LINE) uint8_t buffer[CLUSTER];
};

static struct lane lanes[VOLUMES * LANES];
static atomic_bool stopping;
static _Atomic uint32_t stamps;
static _Atomic uint64_t ended_requests;

static void submit_next(struct message *message);

static void check_result(struct bdev_io *io)
{
	struct lane *lane = container_of(io, struct lane, io);

	MUST(io->status);
	for (size_t i = 0; i < io->nblocks; i++) {
		if (io->op == BDEV_READ)
			MUST(stamp_of(lane->buffer + i * CUT_SECTOR, (io->lba + i) * CUT_SECTOR) !=
			     lane->expected[io->lba + i]);
		else
			lane->expected[io->lba + i] = lane->stamp;
	}
	ended_requests++;
	reactor_post(cut_random(&lane->random, reactor_count()), &lane->message, submit_next);
}

static void submit_next(struct message *message)
{
	static const enum bdev_op ops[] = { BDEV_READ, BDEV_READ, BDEV_READ, BDEV_WRITE,
					    BDEV_UNMAP };
	struct lane *lane = container_of(message, struct lane, message);
	enum bdev_op op = ops[cut_random(&lane->random, ARRAY_SIZE(ops))];
	uint32_t bytes = lane->stripe_bytes;
	uint64_t stripe = cut_random(&lane->random, VOLUME_BYTES / bytes / LANES);
	uint64_t offset = (stripe * LANES + lane->number) * bytes;

	if (stopping) {
		lane->stopped = true;
		control_wake(lane);
		return;
	}
	if (op == BDEV_WRITE) {
		uint32_t skipped = cut_random(&lane->random, bytes / CUT_SECTOR) * CUT_SECTOR;
		uint32_t most = (1 + cut_random(&lane->random, 24)) * CUT_SECTOR;

		offset += skipped;
		bytes = MIN(bytes - skipped, most);
	}
	lane->stamp = op == BDEV_WRITE ? ++stamps : 0;
	stamp_fill(lane->buffer, offset, bytes, op == BDEV_WRITE ? lane->stamp : BAD_STAMP);
	lane->io = (struct bdev_io){ .op = op,
				     .lba = offset / CUT_SECTOR,
				     .nblocks = bytes / CUT_SECTOR,
				     .data = io_vec_over(&lane->segment, lane->buffer, bytes),
				     .done = check_result };
	if (bdev_submit(bdev_channel(lane->bdev, reactor_self()), &lane->io) == BDEV_DONE)
		check_result(&lane->io);
}

static void start_lanes(struct lvol *const *volumes, uint32_t stripe_bytes)
{
	stopping = false;
	for (unsigned i = 0; i < ARRAY_SIZE(lanes); i++) {
		lanes[i] = (struct lane){ .bdev = rig_bdev(volumes[i / LANES]),
					  .number = i % LANES,
					  .stripe_bytes = stripe_bytes,
					  .random = unit_random(UINT32_MAX) };
		reactor_post(0, &lanes[i].message, submit_next);
	}
}

static void stop_lanes(void)
{
	stopping = true;
	for (unsigned i = 0; i < ARRAY_SIZE(lanes); i++)
		control_wait(&lanes[i], lanes[i].stopped);
}

struct frozen {
	struct lvol *snapshot;
	void *content;
};

static void check_unchanged(const struct frozen *frozen)
{
	void *content = rig_read(rig_bdev(frozen->snapshot), 0, VOLUME_BYTES);

	MUST(memcmp(content, frozen->content, VOLUME_BYTES));
	free(content);
}

static void change_something(struct lvol *volume, struct frozen *frozen, unsigned turn)
{
	char name[16];

	if (frozen->snapshot) {
		MUST(lvol_delete(frozen->snapshot, &rig_error));
		free(frozen->content);
		frozen->snapshot = NULL;
	} else if (rig_info(volume).parent && unit_random(5) == 0) {
		MUST(rig_inflate(volume, LVOL_DECOUPLE));
	} else {
		snprintf(name, sizeof(name), "s%u", turn);
		frozen->snapshot = rig_snapshot(volume, name);
		frozen->content = rig_read(rig_bdev(frozen->snapshot), 0, VOLUME_BYTES);
	}
}

static void run_with(uint32_t stripe_bytes)
{
	struct cut_disk_options options = { .nblocks = 8 * MiB / CUT_SECTOR,
					    .max_delay_passes = 3 };
	struct lvol_store *store =
		rig_create_store(&cut_disk_create("base", &options)->bdev, CLUSTER);
	struct lvol *volumes[VOLUMES] = { rig_create(store, "a", VOLUME_BYTES, true),
					  rig_create(store, "b", VOLUME_BYTES, true) };
	struct frozen frozen[MOST_SNAPSHOTS] = { 0 };
	unsigned turns = getenv("VSCSI_SOAK") ? 20000 : 150;

	start_lanes(volumes, stripe_bytes);
	for (unsigned turn = 0; turn < turns; turn++) {
		uint64_t enough = ended_requests + 20;

		change_something(volumes[unit_random(4) == 0], &frozen[unit_random(MOST_SNAPSHOTS)],
				 turn);
		for (unsigned i = 0; i < MOST_SNAPSHOTS; i++)
			if (frozen[i].snapshot)
				check_unchanged(&frozen[i]);
		if (turn % 4 == 0)
			rig_store_info(store);
		control_poll_until(ended_requests >= enough);
	}
	stop_lanes();
	for (unsigned i = 0; i < MOST_SNAPSHOTS; i++)
		if (frozen[i].snapshot)
			change_something(NULL, &frozen[i], 0);
	CU_ASSERT_EQUAL(rig_store_info(store).volumes, VOLUMES);
	CU_ASSERT(bdev_delete_all());
}

static void test_lanes_that_share_subclusters(void)
{
	run_with(KiB);
}

static void test_lanes_that_share_clusters(void)
{
	run_with(CLUSTER / LANES);
}

static void test_lanes_that_free_whole_clusters(void)
{
	run_with(CLUSTER);
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(test_lanes_that_share_subclusters),
		TEST(test_lanes_that_share_clusters),
		TEST(test_lanes_that_free_whole_clusters),
		CU_TEST_INFO_NULL,
	};

	return unit_main("lvol_race", tests);
}
