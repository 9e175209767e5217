/* I/O through the NVMe driver to the strict model. */
#include <string.h>

#include "support/nvme_rig.h"
#include "vscsi/bdev/split.h"

#define DEPTH	     32
#define LANE_BLOCKS  256 /* the part of the disk, and of memory, that one request may use */
#define LANE_BYTES   (RIG_MEMORY_BYTES / DEPTH)
#define OPCODE_FLUSH 0x00
#define OPCODE_WRITE 0x01
#define OPCODE_READ  0x02
#define OPCODE_ZERO  0x08
#define OPCODE_DSM   0x09

static struct rig_io requests[DEPTH];
static uint8_t expected[MODEL_DATA_BYTES], scratch[MODEL_DATA_BYTES];
static const uint8_t zeroes[MiB];

/* ---- Random requests of random shapes, from both reactors ---- */

static void scatter(struct rig_io *request, uint8_t *at)
{
	static const unsigned units[] = { 1, 4, 512, 4096 };
	unsigned unit = units[unit_random(ARRAY_SIZE(units))];
	struct io_vec *data = &request->io.data;
	unsigned most = 1 + unit_random(unit < 512 ? 200 : 12);

	data->count = 0;
	for (size_t left = data->bytes; left; data->count++) {
		size_t bytes = unit * (1 + unit_random(2 * data->bytes / most / unit + 1));

		bytes = data->count == most - 1 ? left : MIN(bytes, left);
		at += unit * unit_random(3);
		data->iov[data->count] = (struct iovec){ at, bytes };
		at += bytes;
		left -= bytes;
	}
}

static void start_random(unsigned lane)
{
	struct rig_io *request = &requests[lane];
	uint32_t nblocks = 1 + unit_random(unit_random(2) ? 16 : LANE_BLOCKS);
	uint64_t lba = lane * LANE_BLOCKS + unit_random(LANE_BLOCKS - nblocks + 1);
	uint8_t *buffer = rig.memory + lane * LANE_BYTES;

	rig_prepare(request, rig.disk, unit_random(2) ? BDEV_READ : BDEV_WRITE, lba, nblocks,
		    buffer);
	scatter(request, buffer);
	if (request->io.op == BDEV_WRITE) {
		unit_random_fill(request->segments[0].iov_base,
				 MIN(request->segments[0].iov_len, 64));
		io_vec_read(&request->io.data, 0, expected + lba * 512, SIZE_MAX);
	}
	rig_submit(request, lane % 2);
}

static void check_random(unsigned lane)
{
	const struct bdev_io *io = &requests[lane].io;

	CU_ASSERT_EQUAL(rig_wait(&requests[lane]), BDEV_OK);
	io_vec_read(&io->data, 0, scratch, SIZE_MAX);
	CU_ASSERT(memcmp(scratch, expected + io->lba * 512, io->data.bytes) == 0);
}

static void run_random(const struct model_config *config)
{
	rig_start(config);
	CU_ASSERT_PTR_NOT_NULL_FATAL(rig.disk);
	memset(expected, 0, sizeof(expected));
	for (unsigned round = 0; round < 6; round++) {
		for (unsigned lane = 0; lane < DEPTH; lane++)
			start_random(lane);
		if (round == 3)
			CU_ASSERT(bdev_nvme_reset(rig.drive, &rig.error) == 0);
		for (unsigned lane = 0; lane < DEPTH; lane++)
			check_random(lane);
	}
	CU_ASSERT_EQUAL(rig_flush(rig.disk), BDEV_OK);
	CU_ASSERT(nvme_model_medium_has(rig.model, 0, 0, expected, sizeof(expected)));
	CU_ASSERT_EQUAL(rig.model->counts.with_sgl > 0, config->sgl != 0);
	rig_stop();
}

static void any_shape_works_on_a_slow_drive_with_tiny_queues(void)
{
	run_random(&(struct model_config){ RIG_DISK, .version_1_0 = true, .ready_ms = 30,
					   .left_starting = true, .doorbell_shift = 6,
					   .queue_entries = 2, .transfer_shift = 2 });
}

static void any_shape_works_with_fewer_queues_than_reactors(void)
{
	run_random(&(struct model_config){ RIG_DISK, .queues = 1, .queue_entries = 7,
					   .reorders = true, .write_cache = true, .sgl = 2 });
}

static void any_shape_works_with_sgls(void)
{
	run_random(&(struct model_config){ RIG_DISK, .queue_entries = 4096, .reorders = true,
					   .write_cache = true, .sgl = 1 });
}

/* ---- Batches ---- */

static void submit_batch(void *unused)
{
	for (unsigned i = 0; i < DEPTH; i++)
		rig_submit_here(&requests[i]);
	/* The model has every chance to see an early doorbell. */
	for (uint64_t began_ns = monotonic_ns(); monotonic_ns() - began_ns < 20 * NS_PER_MS;)
		sched_yield();
	CU_ASSERT_EQUAL(rig.model->counts.sq_doorbells, 0);
}

static void let_the_batch_finish_unseen(void *unused)
{
	rig.model->faults.stalls = false;
	while (rig.model->counts.executed < DEPTH)
		sched_yield();
}

static void (*note_done)(struct bdev_io *io);

static void linger_in_completion(struct bdev_io *io)
{
	for (uint64_t began_ns = monotonic_ns(); monotonic_ns() - began_ns < NS_PER_MS;)
		sched_yield();
	note_done(io);
}

static void a_batch_costs_one_doorbell_and_no_copy(void)
{
	struct bdev_stats stats;

	rig_start(&(struct model_config){ RIG_DISK });
	for (unsigned i = 0; i < DEPTH; i++) {
		rig_prepare(&requests[i], rig.disk, BDEV_READ, 8 * i, 8, rig.memory + 4096 * i);
		note_done = requests[i].io.done;
		requests[i].io.done = linger_in_completion;
	}
	rig.model->faults.stalls = true;
	reactor_call(0, submit_batch, NULL);
	rig_wait_until(rig.model->counts.fetched == DEPTH);
	reactor_call(0, let_the_batch_finish_unseen, NULL);
	for (unsigned i = 0; i < DEPTH; i++)
		CU_ASSERT_EQUAL(rig_wait(&requests[i]), BDEV_OK);
	CU_ASSERT(rig.model->counts.sq_doorbells == 1 && rig.model->counts.cq_doorbells == 0);
	bdev_get_stats(rig.disk, -1, &stats);
	CU_ASSERT_EQUAL(stats.bounced_bytes, 0);
	rig_stop();
}

static bool reactors_sleep(void)
{
	struct reactor_info first, second;

	reactor_describe(0, &first);
	reactor_describe(1, &second);
	return first.asleep && second.asleep;
}

static void an_idle_drive_lets_reactors_sleep(void)
{
	rig_start(&(struct model_config){ RIG_DISK });
	CU_ASSERT_EQUAL(rig_run(rig.disk, BDEV_READ, 0, 0, 8, rig.memory), BDEV_OK);
	rig_wait_until(reactors_sleep());
	rig_stop();
}

/* ---- Limits ---- */

static void transfers_are_cut_at_the_limit_and_the_boundary(void)
{
	struct model_config config = { RIG_DISK, .optional_commands = true };

	rig_start(&config);
	CU_ASSERT_EQUAL(rig_run(rig.disk, BDEV_WRITE, 0, 0, 8192, rig.memory + 4), BDEV_OK);
	CU_ASSERT_EQUAL(rig.model->counts.by_opcode[OPCODE_WRITE], 8);
	CU_ASSERT(nvme_model_medium_has(rig.model, 0, 0, rig.memory + 4, 4 * MiB));
	rig_stop();

	config.namespaces[0].boundary_blocks = 100;
	rig_start(&config);
	CU_ASSERT_EQUAL(rig_run(rig.disk, BDEV_READ, 0, 99, 102, rig.memory), BDEV_OK);
	CU_ASSERT_EQUAL(rig_run(rig.disk, BDEV_UNMAP, 0, 0, 8192, NULL), BDEV_OK);
	CU_ASSERT_EQUAL(rig.model->counts.by_opcode[OPCODE_READ], 3);
	CU_ASSERT_EQUAL(rig.model->counts.by_opcode[OPCODE_DSM], 1);
	rig_stop();
}

static void zeroing_and_deallocation_keep_their_limits(void)
{
	rig_start(&(struct model_config){ RIG_DISK, .optional_commands = true, .zeroes_shift = 4,
					  .deallocate_blocks = 1000 });
	CU_ASSERT(rig.disk->can_unmap && !rig.disk->unmap_zeroes);
	CU_ASSERT_EQUAL(rig_run(rig.disk, BDEV_WRITE, 0, 0, 8192, rig.memory), BDEV_OK);
	CU_ASSERT_EQUAL(rig_run(rig.disk, BDEV_WRITE_ZEROES, 0, 1, 256, NULL), BDEV_OK);
	CU_ASSERT_EQUAL(rig.model->counts.deallocating_zeroes, 0);
	CU_ASSERT_EQUAL(rig_run(rig.disk, BDEV_WRITE_ZEROES, BDEV_MAY_UNMAP, 257, 1, NULL),
			BDEV_OK);
	CU_ASSERT_EQUAL(rig_run(rig.disk, BDEV_UNMAP, 0, 4096, 2048, NULL), BDEV_OK);
	CU_ASSERT_EQUAL(rig.model->counts.deallocating_zeroes, 1);
	CU_ASSERT_EQUAL(rig.model->counts.by_opcode[OPCODE_ZERO], 3);
	CU_ASSERT_EQUAL(rig.model->counts.by_opcode[OPCODE_DSM], 3);

	memset(rig.memory + 512, 0, 257 * 512);
	memset(rig.memory + 2 * MiB, 0, MiB);
	CU_ASSERT(nvme_model_medium_has(rig.model, 0, 0, rig.memory, 4 * MiB));
	rig_stop();
}

static void a_drive_gets_no_command_that_it_lacks(void)
{
	rig_start(&(struct model_config){ RIG_DISK });
	CU_ASSERT(!rig.disk->can_unmap && !rig.disk->write_cache);
	CU_ASSERT_EQUAL(rig_run(rig.disk, BDEV_WRITE, 0, 0, 2048, rig.memory), BDEV_OK);
	CU_ASSERT_EQUAL(rig_run(rig.disk, BDEV_WRITE_ZEROES, 0, 0, 2048, NULL), BDEV_OK);
	CU_ASSERT_EQUAL(rig_run(rig.disk, BDEV_UNMAP, 0, 0, 8, NULL), BDEV_UNSUPPORTED);
	CU_ASSERT_EQUAL(rig_flush(rig.disk), BDEV_OK);
	CU_ASSERT_EQUAL(rig.model->counts.by_opcode[OPCODE_FLUSH], 0);
	CU_ASSERT(nvme_model_medium_has(rig.model, 0, 0, zeroes, MiB));
	rig_stop();
}

/* ---- Protection ---- */

static void protect_a_split(uint8_t type)
{
	struct model_config config = { RIG_DISK, .optional_commands = true, .transfer_shift = 1 };
	static const uint8_t second_block[] = { 0, 0, 0, 0, 0x00, 0x00, 0x10, 0x01 };
	struct bdev *part;

	config.namespaces[0].metadata_bytes = 8;
	config.namespaces[0].pi_type = type;
	rig_start(&config);
	CU_ASSERT_FATAL(rig.disk && rig.disk->pi_type == type);
	CU_ASSERT_FATAL(bdev_split_create(rig.disk, 2, 0, &rig.error) == 0);
	part = bdev_find("Dn1p1", NULL);

	memset(rig.memory + 512, 0, 512);
	CU_ASSERT_EQUAL(rig_run(part, BDEV_WRITE, 0, 0, 64, rig.memory), BDEV_OK);
	CU_ASSERT_EQUAL(rig.model->counts.with_checks, 4);
	CU_ASSERT(nvme_model_medium_has(rig.model, 0, MODEL_DATA_BYTES + 4097 * 8, second_block,
					type == 1 ? 8 : 4));
	CU_ASSERT_EQUAL(rig_run(part, BDEV_WRITE_ZEROES, 0, 64, 8, NULL), BDEV_OK);
	CU_ASSERT_EQUAL(rig_run(part, BDEV_UNMAP, 0, 72, 8, NULL), BDEV_OK);
	CU_ASSERT_EQUAL(rig_run(part, BDEV_READ, 0, 0, 96, rig.memory + MiB), BDEV_OK);
	CU_ASSERT(memcmp(rig.memory, rig.memory + MiB, 64 * 512) == 0);
	CU_ASSERT(memcmp(zeroes, rig.memory + MiB + 64 * 512, 32 * 512) == 0);

	rig.model->stores[0].cached[(4096 + 37) * 512] ^= 1;
	rig_prepare(&requests[0], part, BDEV_READ, 0, 64, rig.memory + MiB);
	rig_submit(&requests[0], 1);
	CU_ASSERT_EQUAL(rig_wait(&requests[0]), BDEV_BAD_GUARD);
	CU_ASSERT_EQUAL(requests[0].io.pi.failed_block, 37);
	rig_stop();
}

static void protection_reaches_the_medium(void)
{
	protect_a_split(1);
	protect_a_split(3);
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(any_shape_works_on_a_slow_drive_with_tiny_queues),
		TEST(any_shape_works_with_fewer_queues_than_reactors),
		TEST(any_shape_works_with_sgls),
		TEST(a_batch_costs_one_doorbell_and_no_copy),
		TEST(an_idle_drive_lets_reactors_sleep),
		TEST(transfers_are_cut_at_the_limit_and_the_boundary),
		TEST(zeroing_and_deallocation_keep_their_limits),
		TEST(a_drive_gets_no_command_that_it_lacks),
		TEST(protection_reaches_the_medium),
		CU_TEST_INFO_NULL,
	};

	return unit_main("nvme_io", tests);
}
