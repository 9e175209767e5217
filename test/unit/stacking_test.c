/* The core for stacked devices: pausing and replacing, bounce buffers, the graph, and RAID on it.
 */
#include <stdlib.h>
#include <string.h>

#include "bdev/driver.h"
#include "support/unit.h"
#include "vscsi/bdev/fault.h"
#include "vscsi/bdev/raid.h"

#define BLOCK	512
#define BLOCKS	1024
#define WRITERS 40

/* It ends one request a pass on each reactor, and cannot write zeroes. */
struct disk {
	struct bdev bdev;
	struct queue {
		struct disk *disk;
		struct bdev_io_queue accepted;
		struct poller poller;
	} queues[2];
	_Atomic unsigned started, ended, flushes;
	atomic_bool stalled;
	bool fails_flushes;
	uint8_t medium[BLOCKS * BLOCK];
};

static enum poll_result finish_one(struct poller *poller)
{
	struct queue *queue = container_of(poller, struct queue, poller);
	struct disk *disk = queue->disk;
	struct bdev_io *io = disk->stalled ? NULL : bdev_io_dequeue(&queue->accepted);

	if (!io)
		return STAILQ_EMPTY(&queue->accepted) ? POLL_DONE : POLL_WAITING;
	io_vec_read(&io->data, 0, disk->medium + io->device_lba * BLOCK, io->data.bytes);
	disk->ended++;
	bdev_complete(io, BDEV_OK);
	return POLL_PROGRESS;
}

static enum bdev_result submit(void *opaque, struct bdev_io *io)
{
	struct disk *disk = opaque;
	struct queue *queue = &disk->queues[reactor_self()];

	if (io->op == BDEV_FLUSH) {
		disk->flushes++;
		return bdev_done(io, disk->fails_flushes ? BDEV_IO_ERROR : BDEV_OK);
	}
	if (io->op == BDEV_READ) {
		io_vec_write(&io->data, 0, disk->medium + io->device_lba * BLOCK, io->data.bytes);
		return BDEV_DONE;
	}
	if (io->op != BDEV_WRITE)
		return bdev_done(io, BDEV_UNSUPPORTED);
	disk->started++;
	STAILQ_INSERT_TAIL(&queue->accepted, io, link);
	poller_wake(&queue->poller);
	return BDEV_QUEUED;
}

static void close_queue(void *opaque)
{
	poller_cancel(&((struct disk *)opaque)->queues[reactor_self()].poller);
}

static void destroy(struct bdev *bdev)
{
	free(bdev);
}

static struct disk *create(const char *name)
{
	static const struct bdev_driver driver = {
		.name = "test", .submit = submit, .close_queue = close_queue, .destroy = destroy
	};
	struct disk *disk = xalloc(sizeof(*disk));

	disk->bdev = (struct bdev){ .driver = &driver,
				    .block_size = BLOCK,
				    .nblocks = BLOCKS,
				    .write_cache = true,
				    .limits.address_align = 2 };
	bdev_derive_uuid(disk->bdev.uuid, NULL, "%s", name);
	for (unsigned i = 0; i < 2; i++) {
		disk->queues[i] = (struct queue){ .disk = disk, .poller.poll = finish_one };
		STAILQ_INIT(&disk->queues[i].accepted);
	}
	CU_ASSERT_FATAL(bdev_register(&disk->bdev, name, NULL) == 0);
	return disk;
}

/* ---- Writers on both reactors, each of which rewrites its own range until told to stop ---- */

#define WRITER_BLOCKS 16

static struct writer {
	struct bdev_io io;
	struct iovec segment;
	alignas(2) uint8_t data[WRITER_BLOCKS * BLOCK + 1]; /* used from byte 1, so it is bounced */
} writers[WRITERS];
static struct bdev *target;
static struct bdev_chan *channels[2];
static _Atomic unsigned running, failures;
static atomic_bool stopping;

static void write_again(struct bdev_io *io)
{
	struct writer *writer = container_of(io, struct writer, io);

	failures += io->status != BDEV_OK;
	if (stopping) {
		running--;
		return;
	}
	memset(writer->data, writer->data[0] + 1, sizeof(writer->data));
	failures += bdev_submit(channels[reactor_self()], io) != BDEV_QUEUED;
}

static void take_channel(void *unused)
{
	channels[reactor_self()] = bdev_channel(target, reactor_self());
}

static void start_here(void *unused)
{
	take_channel(NULL);
	for (size_t i = reactor_self(); i < WRITERS; i += 2) {
		writers[i].io = (struct bdev_io){
			.op = BDEV_WRITE,
			.lba = i * WRITER_BLOCKS,
			.nblocks = WRITER_BLOCKS,
			.data = io_vec_over(&writers[i].segment, writers[i].data + 1,
					    WRITER_BLOCKS * BLOCK),
			.done = write_again,
		};
		write_again(&writers[i].io);
	}
}

static void start_writers(struct bdev *bdev)
{
	target = bdev;
	running = WRITERS;
	failures = 0;
	stopping = false;
	reactors_call(start_here, NULL);
}

static void stop_writers_and_check(const struct disk *disk)
{
	stopping = true;
	control_poll_until(running == 0);
	CU_ASSERT(failures == 0);
	for (size_t i = 0; i < WRITERS; i++)
		CU_ASSERT(!memcmp(disk->medium + i * WRITER_BLOCKS * BLOCK, writers[i].data + 1,
				  (size_t)WRITER_BLOCKS * BLOCK));
}

/* ---- Tests ---- */

static void swap_back_and_forth(struct disk *from, struct disk *to)
{
	for (unsigned round = 0; round < 10; round++) {
		unsigned ended = from->ended;
		struct disk *left = from;
		struct bdev_pause *pause;

		control_poll_until(from->ended > ended + WRITERS);
		pause = bdev_pause(&from->bdev);
		ended = from->ended;
		CU_ASSERT(from->started == ended);
		memcpy(to->medium, from->medium, sizeof(to->medium));
		CU_ASSERT_FATAL(bdev_replace(&from->bdev, &to->bdev, NULL) == 0);
		bdev_resume(pause);
		reactors_call(NULL, NULL);
		CU_ASSERT(from->started == ended);
		from = to;
		to = left;
	}
	stop_writers_and_check(from);
}

static void follow(struct bdev_holder *holder, struct bdev *successor)
{
	target = successor;
	reactors_call(take_channel, NULL);
}

static void a_user_moves_to_another_device_under_io(void)
{
	struct disk *a = create("a"), *b = create("b");
	struct bdev_holder holder = { "the test", "", .replaced = follow };

	CU_ASSERT(bdev_hold(&a->bdev, &holder, NULL) == 0);
	start_writers(&a->bdev);
	swap_back_and_forth(a, b);
	bdev_release(target);
	bdev_delete_all();
}

static void a_base_is_replaced_under_forwarded_io(void)
{
	struct disk *a = create("a"), *b = create("b");

	start_writers(bdev_error_create(&a->bdev, (uuid_t){ 0 }, NULL));
	swap_back_and_forth(a, b);
	bdev_delete_all();
}

static void requests_wait_when_bounce_buffers_run_out(void)
{
	struct disk *disk = create("a");

	disk->stalled = true;
	start_writers(&disk->bdev);
	control_poll_until(disk->started >= 2 * 16);
	reactors_call(NULL, NULL);
	CU_ASSERT(disk->started == 2 * 16);
	disk->stalled = false;
	stop_writers_and_check(disk);
	bdev_delete_all();
}

static void release_target(struct bdev_holder *holder)
{
	bdev_release_holder(target, holder);
}

static void a_device_has_one_writer_or_many_stable_readers(void)
{
	struct bdev_holder writer = { "the test", "", .evict = release_target };
	struct bdev_holder clones[2] = { writer, writer }, backup = writer;

	target = &create("a")->bdev;
	clones[0].access = clones[1].access = BDEV_STABLE_READER;
	backup.access = BDEV_LIVE_READER;
	CU_ASSERT(bdev_hold(target, &backup, NULL) == 0);
	CU_ASSERT(bdev_hold(target, &writer, NULL) == 0 && target->holder == &writer);
	CU_ASSERT(bdev_hold(target, &clones[0], NULL) == -EBUSY);
	bdev_release(target);
	CU_ASSERT(bdev_hold(target, &clones[0], NULL) == 0);
	CU_ASSERT(bdev_hold(target, &clones[1], NULL) == 0);
	CU_ASSERT(bdev_hold(target, &writer, NULL) == -EBUSY);
	bdev_delete(target);
	CU_ASSERT(backup.evicted && clones[0].evicted && clones[1].evicted);
}

static enum bdev_status run(struct bdev *bdev, struct bdev_io io)
{
	enum bdev_status status;

	WITHOUT_CONTROL_LOCK(status = bdev_submit_and_wait(bdev, &io));
	return status;
}

static void raid_zeroes_exactly_its_range_and_flushes_every_member(void)
{
	static uint8_t got[3 * BLOCKS * BLOCK];
	size_t first = 13 * BLOCK, bytes = 1500 * BLOCK;
	struct iovec segment;

	for (unsigned level = 0; level <= BDEV_RAID_CONCAT; level++) {
		struct disk *disks[] = { create("a"), create("b"), create("c") };
		struct bdev *members[] = { &disks[0]->bdev, &disks[1]->bdev, &disks[2]->bdev };
		struct bdev_raid_config config = { .name = "array",
						   .level = level,
						   .labels = BDEV_RAID_LABELS_UNCHECKED,
						   .strip_kib = 4,
						   .member_count = 3,
						   .members = members };
		struct bdev *array = bdev_raid_create(&config, NULL);
		struct bdev_io all = { .op = BDEV_WRITE,
				       .nblocks = 3 * BLOCKS,
				       .data = io_vec_over(&segment, got, sizeof(got)) };

		CU_ASSERT_FATAL(array != NULL);
		memset(got, 0x5e, sizeof(got));
		CU_ASSERT(run(array, all) == BDEV_OK);
		CU_ASSERT(run(array, (struct bdev_io){ .op = BDEV_WRITE_ZEROES,
						       .lba = 13,
						       .nblocks = 1500 }) == BDEV_OK);
		all.op = BDEV_READ;
		CU_ASSERT(run(array, all) == BDEV_OK);
		CU_ASSERT(!memchr(got, 0, first) && is_zero(got + first, bytes));
		CU_ASSERT(!memchr(got + first + bytes, 0, sizeof(got) - first - bytes));
		disks[0]->fails_flushes = true;
		CU_ASSERT(bdev_flush(array) == BDEV_IO_ERROR);
		CU_ASSERT(disks[1]->flushes == 1 && disks[2]->flushes == 1);
		disks[0]->fails_flushes = false;
		bdev_delete_all();
	}
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(a_user_moves_to_another_device_under_io),
		TEST(a_base_is_replaced_under_forwarded_io),
		TEST(requests_wait_when_bounce_buffers_run_out),
		TEST(a_device_has_one_writer_or_many_stable_readers),
		TEST(raid_zeroes_exactly_its_range_and_flushes_every_member),
		CU_TEST_INFO_NULL,
	};

	return unit_main("stacking", tests);
}
