/* The block core's splitting and bouncing, against a driver that checks each of its limits. */
#include <stdlib.h>
#include <string.h>

#include "bdev/driver.h"
#include "support/unit.h"

#define BLOCK	     512
#define BLOCKS	     4096
#define MAX_SEGMENTS 700
#define ARENA_BYTES  (8 * MiB)

static struct {
	struct bdev bdev;
	uint8_t medium[BLOCKS * BLOCK];
	struct bdev_io_queue accepted;
	unsigned outstanding, depth;
	struct poller poller;
	unsigned requests, violations;
	uint64_t bad_lba;
} disk;

static uint8_t *arena; /* where buffers are placed */
static uint8_t expected[BLOCKS * BLOCK];

static bool breaks_a_limit(const struct bdev_io *io)
{
	const struct bdev_limits *limits = &disk.bdev.limits;
	uint32_t most = io->op == BDEV_UNMAP ? limits->max_unmap_blocks : limits->max_blocks;
	uint32_t boundary = limits->boundary_blocks;
	size_t total = 0;

	if ((most && io->nblocks > most) ||
	    (boundary && io->device_lba % boundary + io->nblocks > boundary))
		return true;
	if (io->op == BDEV_UNMAP)
		return false;
	for (uint32_t i = 0; i < io->data.count; i++) {
		uintptr_t start = (uintptr_t)io->data.iov[i].iov_base,
			  bytes = io->data.iov[i].iov_len;

		if (!bytes || start % (limits->address_align ?: 1) ||
		    bytes % (limits->length_align ?: 1))
			return true;
		if (limits->whole_pages &&
		    ((i && start % 4096) || (i + 1 < io->data.count && (start + bytes) % 4096)))
			return true;
		total += bytes;
	}
	return total != (size_t)io->nblocks * BLOCK ||
	       (limits->max_segments && io->data.count > limits->max_segments);
}

static enum poll_result finish_one(struct poller *poller)
{
	struct bdev_io *io = STAILQ_FIRST(&disk.accepted);
	uint8_t *place = disk.medium + io->device_lba * BLOCK;

	STAILQ_REMOVE_HEAD(&disk.accepted, link);
	if (io->op == BDEV_READ)
		io_vec_write(&io->data, 0, place, io->data.bytes);
	else if (io->op == BDEV_WRITE)
		io_vec_read(&io->data, 0, place, io->data.bytes);
	else
		memset(place, 0, (size_t)io->nblocks * BLOCK);
	disk.outstanding--;
	bdev_complete(io, disk.bad_lba - io->device_lba < io->nblocks ? BDEV_IO_ERROR : BDEV_OK);
	return disk.outstanding ? POLL_PROGRESS : POLL_DONE;
}

/* It completes the newest request first, and cannot write zeroes. */
static enum bdev_result strict_submit(void *queue, struct bdev_io *io)
{
	if (io->op > BDEV_UNMAP)
		return bdev_done(io, BDEV_UNSUPPORTED);
	if (disk.outstanding == disk.depth)
		return BDEV_BUSY;
	disk.requests++;
	disk.violations += breaks_a_limit(io);
	disk.outstanding++;
	STAILQ_INSERT_HEAD(&disk.accepted, io, link);
	poller_wake(&disk.poller);
	return BDEV_QUEUED;
}

static void strict_destroy(struct bdev *bdev)
{
}

static void create(struct bdev_limits limits, unsigned depth)
{
	static const struct bdev_driver driver = { .name = "strict",
						   .submit = strict_submit,
						   .destroy = strict_destroy };

	memset(&disk, 0, sizeof(disk));
	memset(expected, 0, sizeof(expected));
	disk.bdev = (struct bdev){
		.driver = &driver, .block_size = BLOCK, .nblocks = BLOCKS, .limits = limits
	};
	disk.poller.poll = finish_one;
	disk.depth = depth;
	disk.bad_lba = UINT64_MAX;
	STAILQ_INIT(&disk.accepted);
	CU_ASSERT_FATAL(bdev_register(&disk.bdev, "strict", NULL) == 0);
}

static enum bdev_status run(enum bdev_op op, uint64_t lba, uint32_t nblocks, struct io_vec data)
{
	struct bdev_io io = { .op = op, .lba = lba, .nblocks = nblocks, .data = data };

	return bdev_submit_and_wait(&disk.bdev, &io);
}

static uint64_t bounced_bytes(void)
{
	struct bdev_stats stats;

	bdev_get_stats(&disk.bdev, -1, &stats);
	return stats.bounced_bytes;
}

static struct io_vec random_shape(struct iovec *segments, uint32_t bytes)
{
	static const uint32_t units[] = { 1, 4, 512, 4096 };
	uint32_t unit = units[unit_random(ARRAY_SIZE(units))], most_units = 1 + unit_random(40);
	struct io_vec vec = { .iov = segments, .bytes = bytes };
	size_t offset = 0;

	while (bytes) {
		uint32_t wanted = unit * (1 + unit_random(most_units));
		uint32_t length = vec.count + 1 == MAX_SEGMENTS ? bytes : MIN(bytes, wanted);

		offset += unit * unit_random(2) + (unit_random(50) == 0);
		segments[vec.count++] = (struct iovec){ arena + offset, length };
		offset = roundup(offset + length, unit);
		bytes -= length;
	}
	return vec;
}

static void try_random_request(void)
{
	static struct iovec segments[MAX_SEGMENTS];
	static uint8_t got[sizeof(expected)];
	uint32_t nblocks = 1 + unit_random(unit_random(4) ? 24 : 1200), bytes = nblocks * BLOCK;
	uint64_t lba = unit_random(BLOCKS - nblocks + 1);
	enum bdev_op op = unit_random(5) ? unit_random(2) : BDEV_UNMAP + unit_random(2);
	struct io_vec data =
		op <= BDEV_WRITE ? random_shape(segments, bytes) : (struct io_vec){ 0 };
	uint8_t *place = expected + lba * BLOCK;

	if (op == BDEV_WRITE) {
		unit_random_fill(place, bytes);
		io_vec_write(&data, 0, place, bytes);
	} else if (op != BDEV_READ) {
		memset(place, 0, bytes);
	}
	CU_ASSERT(run(op, lba, nblocks, data) == BDEV_OK);
	if (op == BDEV_READ)
		CU_ASSERT(io_vec_read(&data, 0, got, bytes) == bytes && !memcmp(got, place, bytes));
}

static void any_shape_works_within_any_limits(void)
{
	for (unsigned round = 0; round < 40; round++) {
		create(
			(struct bdev_limits){
				.max_blocks = unit_random(2) * (1 + unit_random(300)),
				.max_unmap_blocks = unit_random(2) * (1 + unit_random(300)),
				.boundary_blocks = unit_random(2) * (1 + unit_random(300)),
				.max_segments = unit_random(2) * (1 + unit_random(300)),
				.address_align = 1 << unit_random(13),
				.length_align = 1 << unit_random(10),
				.whole_pages = unit_random(2),
			},
			1 + unit_random(400));
		for (unsigned i = 0; i < 40; i++)
			try_random_request();
		CU_ASSERT(disk.violations == 0);
		CU_ASSERT(!memcmp(disk.medium, expected, sizeof(expected)));
		bdev_delete(&disk.bdev);
	}
}

static void aligned_buffers_are_split_but_never_copied(void)
{
	struct iovec segment;

	create((struct bdev_limits){ .max_blocks = 256, .address_align = 4, .whole_pages = true },
	       64);
	CU_ASSERT(run(BDEV_WRITE, 3, 2048, io_vec_over(&segment, arena, MiB)) == BDEV_OK);
	CU_ASSERT(disk.requests == 8 && bounced_bytes() == 0);
	bdev_delete(&disk.bdev);
}

static void a_segment_that_ends_inside_a_sector_is_one_bounced_request(void)
{
	struct iovec segments[] = { { arena, 968 }, { arena + 8192, 3128 } };

	create((struct bdev_limits){ .address_align = 512, .length_align = 512 }, 64);
	CU_ASSERT(run(BDEV_READ, 0, 8, (struct io_vec){ segments, 2, 4096, NULL }) == BDEV_OK);
	CU_ASSERT(disk.requests == 1 && bounced_bytes() == 4096);
	bdev_delete(&disk.bdev);
}

static void a_failed_read_shows_nothing_of_the_bounce_buffer(void)
{
	struct iovec segment;

	create((struct bdev_limits){ .address_align = 512, .max_blocks = 1 }, 64);
	memset(disk.medium, 0x5e, sizeof(disk.medium));
	memset(arena, 0, 4096);
	disk.bad_lba = 11;
	CU_ASSERT(run(BDEV_READ, 10, 3, io_vec_over(&segment, arena + 1, 3 * BLOCK)) ==
		  BDEV_IO_ERROR);
	CU_ASSERT(!memchr(arena + 1 + BLOCK, 0x5e, BLOCK));
	CU_ASSERT(disk.outstanding == 0);
	bdev_delete(&disk.bdev);
}

static void a_range_past_the_end_reaches_no_driver(void)
{
	create((struct bdev_limits){ 0 }, 64);
	CU_ASSERT(run(BDEV_UNMAP, BLOCKS - 1, 2, (struct io_vec){ 0 }) == BDEV_OUT_OF_RANGE);
	CU_ASSERT(run(BDEV_UNMAP, UINT64_MAX, 2, (struct io_vec){ 0 }) == BDEV_OUT_OF_RANGE);
	CU_ASSERT(run(BDEV_UNMAP, 0, 0, (struct io_vec){ 0 }) == BDEV_OUT_OF_RANGE);
	CU_ASSERT(disk.requests == 0);
	CU_ASSERT(run(BDEV_UNMAP, BLOCKS - 1, 1, (struct io_vec){ 0 }) == BDEV_OK);
	bdev_delete(&disk.bdev);
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(any_shape_works_within_any_limits),
		TEST(aligned_buffers_are_split_but_never_copied),
		TEST(a_segment_that_ends_inside_a_sector_is_one_bounced_request),
		TEST(a_failed_read_shows_nothing_of_the_bounce_buffer),
		TEST(a_range_past_the_end_reaches_no_driver),
		CU_TEST_INFO_NULL,
	};

	arena = mem_reserve(ARENA_BYTES, NULL);
	return unit_main("splitter", tests);
}
