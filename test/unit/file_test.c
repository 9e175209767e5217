/* What the aio and uring drivers do when the kernel fails them in ways that a test cannot stage. */
#include <fcntl.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "bdev/file/file.h"
#include "support/unit.h"
#include "vscsi/bdev/file.h"

#define BLOCK 4096
#define BATCH 16

static alignas(PAGE_BYTES) uint8_t written[BATCH][BLOCK], read_back[BATCH][BLOCK];

static struct {
	struct bdev *bdev;
	struct bdev_io ios[BATCH];
	struct iovec segments[BATCH][2];
	unsigned count;
	sem_t ended;
} batch;

/* Not in /tmp, which may be in memory and would then bypass the engines. */
static struct bdev *create_disk(enum bdev_file_engine engine)
{
	char path[] = "/var/tmp/vscsi-file-test.XXXXXX";
	int fd = mkstemp(path);
	struct bdev_file_config config = { "disk", path, .engine = engine, .block_size = BLOCK };
	struct error error;
	struct bdev *bdev;

	unit_random_fill(written, sizeof(written));
	CU_ASSERT_FATAL(write(fd, written, sizeof(written)) == sizeof(written) && fsync(fd) == 0);
	close(fd);
	bdev = bdev_file_create(&config, &error);
	unlink(path);
	CU_ASSERT_PTR_NOT_NULL_FATAL(bdev);
	return bdev;
}

static void note_end(struct bdev_io *io)
{
	sem_post(&batch.ended);
}

static void submit_batch(void *unused)
{
	for (unsigned i = 0; i < batch.count; i++)
		if (bdev_submit(bdev_channel(batch.bdev, 0), &batch.ios[i]) == BDEV_DONE)
			note_end(&batch.ios[i]);
}

/* Request i is for block i. */
static void prepare(struct bdev *bdev, enum bdev_op op, unsigned count)
{
	batch.bdev = bdev;
	batch.count = count;
	for (unsigned i = 0; i < count; i++)
		batch.ios[i] = (struct bdev_io){
			.op = op,
			.lba = i,
			.nblocks = 1,
			.data = io_vec_over(batch.segments[i],
					    op == BDEV_READ ? read_back[i] : written[i], BLOCK),
			.done = note_end,
		};
}

/* Returns a bit for each request that failed. */
static unsigned run_batch(void)
{
	unsigned failed = 0;

	reactor_call(0, submit_batch, NULL);
	control_unlock();
	for (unsigned i = 0; i < batch.count; i++)
		while (sem_wait(&batch.ended))
			;
	control_lock();
	for (unsigned i = 0; i < batch.count; i++)
		failed |= (batch.ios[i].status != BDEV_OK) << i;
	return failed;
}

static unsigned flush(struct bdev *bdev, unsigned count)
{
	prepare(bdev, BDEV_FLUSH, count);
	return run_batch();
}

static void a_failed_flush_is_never_forgotten(void)
{
	for (int engine = BDEV_FILE_AIO; engine <= BDEV_FILE_URING; engine++) {
		struct bdev *bdev = create_disk(engine);
		int fd = file_disk_of(bdev)->fd, file = dup(fd);
		int unsyncable = open("/dev/null", O_RDWR);

		CU_ASSERT_EQUAL(flush(bdev, 1), 0);
		dup2(unsyncable, fd);
		CU_ASSERT_EQUAL(flush(bdev, 1), 1);
		dup2(file, fd);
		CU_ASSERT_EQUAL(flush(bdev, 2), 3);
		prepare(bdev, BDEV_READ, BATCH);
		CU_ASSERT_EQUAL(run_batch(), 0);
		CU_ASSERT_FALSE(bdev_delete(bdev));
		close(file);
		close(unsyncable);
	}
}

static void flushes_share_a_sync_only_if_it_begins_after_them(void)
{
	struct bdev *bdev = create_disk(BDEV_FILE_AIO);
	struct file_disk *disk = file_disk_of(bdev);

	prepare(bdev, BDEV_FLUSH, BATCH);
	control_unlock(); /* a failed sync takes the two locks in the other order */
	pthread_mutex_lock(&disk->sync_lock);
	reactor_call(0, submit_batch, NULL);
	pthread_mutex_unlock(&disk->sync_lock);
	control_lock();
	for (unsigned i = 0; i < BATCH; i++)
		sem_wait(&batch.ended);
	CU_ASSERT_EQUAL(disk->syncs_begun, 1);
	CU_ASSERT_EQUAL(flush(bdev, 1), 0);
	CU_ASSERT_EQUAL(disk->syncs_begun, 2);
	CU_ASSERT_TRUE(bdev_delete(bdev));
}

static void a_refused_transfer_does_not_stop_its_batch(void)
{
	for (int engine = BDEV_FILE_AIO; engine <= BDEV_FILE_URING; engine++) {
		struct bdev *bdev = create_disk(engine);

		memset(read_back, 0, sizeof(read_back));
		prepare(bdev, BDEV_READ, BATCH);
		batch.segments[0]->iov_base = batch.segments[5]->iov_base =
			batch.segments[BATCH - 1]->iov_base = (void *)-(uintptr_t)GiB;
		CU_ASSERT_EQUAL(run_batch(), 0x8021);
		CU_ASSERT(memcmp(read_back[1], written[1], 4 * BLOCK) == 0);
		CU_ASSERT(memcmp(read_back[6], written[6], 9 * BLOCK) == 0);
		CU_ASSERT_TRUE(bdev_delete(bdev));
	}
}

/* The kernel moves the first segment, and stops at the second. */
static void a_short_transfer_is_no_success(void)
{
	void *closed = mmap(NULL, BLOCK, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	for (int engine = BDEV_FILE_AIO; engine <= BDEV_FILE_URING; engine++) {
		struct bdev *bdev = create_disk(engine);

		for (enum bdev_op op = BDEV_READ; op <= BDEV_WRITE; op++) {
			prepare(bdev, op, 1);
			batch.segments[0][1] = (struct iovec){ closed, BLOCK };
			batch.ios[0].nblocks = batch.ios[0].data.count = 2;
			batch.ios[0].data.bytes = 2 * BLOCK;
			CU_ASSERT_EQUAL(run_batch(), 1);
		}
		CU_ASSERT_TRUE(bdev_delete(bdev));
	}
	munmap(closed, BLOCK);
}

static bool reactor_sleeps(void)
{
	struct reactor_info info;

	reactor_describe(0, &info);
	return info.asleep;
}

static void the_reactor_sleeps_once_transfers_end(void)
{
	for (int engine = BDEV_FILE_AIO; engine <= BDEV_FILE_URING; engine++) {
		struct bdev *bdev = create_disk(engine);
		uint64_t deadline_ns = monotonic_ns() + 60 * NS_PER_S;

		prepare(bdev, BDEV_WRITE, BATCH);
		CU_ASSERT_EQUAL(run_batch(), 0);
		control_poll_until(reactor_sleeps() || monotonic_ns() > deadline_ns);
		CU_ASSERT(monotonic_ns() < deadline_ns);
		CU_ASSERT_TRUE(bdev_delete(bdev));
	}
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(a_failed_flush_is_never_forgotten),
		TEST(flushes_share_a_sync_only_if_it_begins_after_them),
		TEST(a_refused_transfer_does_not_stop_its_batch),
		TEST(a_short_transfer_is_no_success),
		TEST(the_reactor_sleeps_once_transfers_end),
		CU_TEST_INFO_NULL,
	};

	sem_init(&batch.ended, 0, 0);
	return unit_main("file", tests);
}
