/* Rate limits. Each scenario runs within one message to a reactor, on a clock that it moves. */
#include <string.h>

#include "bdev/core.h"
#include "support/unit.h"

#define BLOCK	 512
#define RATE	 (10 * MiB)
#define SLACK_NS (11 * NS_PER_MS) /* a limit lets its user make up for 10 ms */

struct request {
	struct bdev_io io;
	struct iovec segment;
	uint64_t ended_ns; /* since the start */
	bool ended;
};

static struct disk {
	struct bdev bdev;
	bool cannot_zero;
	uint64_t served_bytes;
} disks[2];

static uint64_t start_ns;

static enum bdev_result serve(void *queue, struct bdev_io *io)
{
	struct disk *disk = container_of(queue, struct disk, bdev);

	if (io->op == BDEV_WRITE_ZEROES && disk->cannot_zero && io->flags & BDEV_MAY_UNMAP)
		return bdev_done(io, BDEV_UNSUPPORTED);
	disk->served_bytes += (uint64_t)io->nblocks * BLOCK;
	return BDEV_DONE;
}

static void destroy(struct bdev *bdev)
{
}

static uint64_t elapsed_ns(void)
{
	return reactor_now_ns() - start_ns;
}

static uint64_t time_for(uint64_t bytes)
{
	return bytes * NS_PER_S / RATE;
}

static bool is_about(uint64_t ns, uint64_t expected_ns)
{
	return ns + SLACK_NS >= expected_ns && ns <= expected_ns + SLACK_NS;
}

static void note_end(struct bdev_io *io)
{
	struct request *request = container_of(io, struct request, io);

	request->ended = true;
	request->ended_ns = elapsed_ns();
}

static struct bdev_chan *chan_of(unsigned disk)
{
	return bdev_channel(&disks[disk].bdev, 0);
}

static void submit(struct request *request, unsigned disk, enum bdev_op op, unsigned flags,
		   uint32_t bytes)
{
	*request = (struct request){
		.io = { .op = op, .flags = flags, .nblocks = bytes / BLOCK, .done = note_end }
	};
	request->io.data = io_vec_over(&request->segment, NULL, bytes);
	if (bdev_submit(chan_of(disk), &request->io) == BDEV_DONE)
		note_end(&request->io);
}

static struct timer *next_timer(void)
{
	struct timer *next = NULL;

	for (unsigned disk = 0; disk < ARRAY_SIZE(disks); disk++) {
		for (unsigned i = 0; i < 2; i++) {
			struct timer *timer = &chan_of(disk)->throttle.queues[i].timer;

			if (timer->running && (!next || timer->due_ns < next->due_ns))
				next = timer;
		}
	}
	return next;
}

static void run_until(uint64_t ns)
{
	struct timer *timer;

	while ((timer = next_timer()) && timer->due_ns - start_ns <= ns) {
		reactor_local.now_ns = timer->due_ns;
		timer_stop(timer);
		timer->expire(timer);
	}
	if (ns != UINT64_MAX)
		reactor_local.now_ns = start_ns + ns;
}

static void run_to_the_end(void)
{
	run_until(UINT64_MAX);
}

static bool is_cancelled(struct bdev_io *io)
{
	return io->cancelled;
}

/* As the reactor's poller would, which cannot run within a scenario. */
static void cancel(struct request *request)
{
	struct bdev_io_queue cancelled = STAILQ_HEAD_INITIALIZER(cancelled);
	struct bdev_io *io;

	bdev_cancel(&request->io);
	bdev_throttle_take(request->io.origin, is_cancelled, &cancelled);
	while ((io = bdev_io_dequeue(&cancelled)))
		bdev_complete(io, BDEV_CANCELLED);
}

static void run_scenario(void *scenario)
{
	start_ns = reactor_now_ns();
	(*(void (**)(void))scenario)();
	CU_ASSERT(!next_timer());
	reactor_refresh_clock();
}

/* On two disks that share one limit. */
static void simulate(enum bdev_rate rate, uint64_t per_second, void (*scenario)(void))
{
	static const struct bdev_driver driver = { .name = "counting",
						   .submit = serve,
						   .destroy = destroy };
	struct bdev_budget *budget = bdev_budget_create();

	for (unsigned i = 0; i < ARRAY_SIZE(disks); i++) {
		disks[i] = (struct disk){ .bdev = { .driver = &driver,
						    .uuid = { i + 1 },
						    .block_size = BLOCK,
						    .nblocks = BIT(32),
						    .unmap_zeroes = true } };
		CU_ASSERT_FATAL(bdev_register(&disks[i].bdev, i ? "second" : "first", NULL) == 0);
		bdev_set_group_budget(&disks[i].bdev, budget);
	}
	bdev_budget_set(budget, rate, per_second);
	reactor_call(0, run_scenario, &scenario);
	for (unsigned i = 0; i < ARRAY_SIZE(disks); i++)
		bdev_delete(&disks[i].bdev);
	bdev_budget_free(budget);
}

#define SCENARIO(name, rate, per_second)                                                           \
	static void name##_scenario(void);                                                         \
	static void name(void)                                                                     \
	{                                                                                          \
		simulate(rate, per_second, name##_scenario);                                       \
	}                                                                                          \
	static void name##_scenario(void)

SCENARIO(requests_go_at_the_rate_and_their_waits_are_counted, BDEV_RATE_IOS, 10)
{
	struct request reads[20];
	uint64_t waited_ns = 0;

	for (unsigned i = 0; i < ARRAY_SIZE(reads); i++)
		submit(&reads[i], 0, BDEV_READ, 0, 4 * MiB);
	run_to_the_end();
	for (unsigned i = 0; i < ARRAY_SIZE(reads); i++) {
		CU_ASSERT(is_about(reads[i].ended_ns, i * 100 * NS_PER_MS));
		waited_ns += reads[i].ended_ns;
	}
	CU_ASSERT(counter_read(&chan_of(0)->throttled_requests) == ARRAY_SIZE(reads) - 1);
	CU_ASSERT(counter_read(&chan_of(0)->throttled_ns) == waited_ns);
}

SCENARIO(idle_time_is_not_saved_up, BDEV_RATE_BYTES, RATE)
{
	struct request writes[11];

	run_until(100 * NS_PER_S);
	for (unsigned i = 0; i < ARRAY_SIZE(writes); i++)
		submit(&writes[i], 0, BDEV_WRITE, 0, MiB);
	run_to_the_end();
	CU_ASSERT(is_about(writes[10].ended_ns, 101 * NS_PER_S));
}

SCENARIO(a_write_limit_lets_reads_pass, BDEV_RATE_WRITE_BYTES, RATE)
{
	struct request write, read;

	submit(&write, 0, BDEV_WRITE, 0, 32 * MiB);
	submit(&read, 0, BDEV_READ, 0, 32 * MiB);
	CU_ASSERT(read.ended && !write.ended);
	run_to_the_end();
	CU_ASSERT(is_about(write.ended_ns, time_for(31 * MiB)));
}

SCENARIO(cancelling_gains_nothing_and_leaves_no_debt, BDEV_RATE_BYTES, RATE)
{
	struct request write, neighbour;

	for (unsigned i = 0; i < 5000; i++) {
		submit(&write, 0, BDEV_WRITE, 0, BLOCK << unit_random(15));
		cancel(&write);
		CU_ASSERT(write.ended);
		run_until(elapsed_ns() + unit_random(NS_PER_MS));
		CU_ASSERT(time_for(disks[0].served_bytes) <=
			  elapsed_ns() + time_for(MiB) + SLACK_NS);
	}
	start_ns = reactor_now_ns();
	submit(&neighbour, 1, BDEV_WRITE, 0, BLOCK);
	run_to_the_end();
	CU_ASSERT(neighbour.ended && neighbour.ended_ns <= time_for(MiB) + SLACK_NS);
}

SCENARIO(those_behind_a_cancelled_request_move_up, BDEV_RATE_BYTES, RATE)
{
	struct request writes[4];

	for (unsigned i = 0; i < ARRAY_SIZE(writes); i++)
		submit(&writes[i], 0, BDEV_WRITE, 0, MiB);
	cancel(&writes[1]);
	cancel(&writes[2]);
	run_to_the_end();
	CU_ASSERT(writes[1].io.status == BDEV_CANCELLED && writes[2].io.status == BDEV_CANCELLED);
	CU_ASSERT(writes[3].io.status == BDEV_OK && is_about(writes[3].ended_ns, time_for(MiB)));
	CU_ASSERT(disks[0].served_bytes == 2 * MiB);
}

SCENARIO(a_huge_zeroing_pays_first_and_lets_others_by, BDEV_RATE_BYTES, RATE)
{
	struct request zeroing, writes[2];

	submit(&zeroing, 0, BDEV_WRITE_ZEROES, 0, 1024 * MiB);
	for (unsigned disk = 0; disk < 2; disk++)
		submit(&writes[disk], disk, BDEV_WRITE, 0, BLOCK);
	run_to_the_end();
	CU_ASSERT(is_about(zeroing.ended_ns, time_for(1023 * MiB)));
	for (unsigned disk = 0; disk < 2; disk++)
		CU_ASSERT(writes[disk].ended_ns <= time_for(2 * MiB) + SLACK_NS);
}

SCENARIO(only_what_frees_blocks_is_free, BDEV_RATE_WRITE_BYTES, RATE)
{
	struct request request;

	submit(&request, 0, BDEV_UNMAP, 0, 1024 * MiB);
	CU_ASSERT(request.ended);
	submit(&request, 0, BDEV_WRITE_ZEROES, BDEV_MAY_UNMAP, 1024 * MiB);
	CU_ASSERT(request.ended);

	submit(&request, 0, BDEV_WRITE_SAME, 0, 11 * MiB);
	run_to_the_end();
	CU_ASSERT(is_about(request.ended_ns, time_for(10 * MiB)));

	disks[0].cannot_zero = true;
	submit(&request, 0, BDEV_WRITE_ZEROES, BDEV_MAY_UNMAP, 10 * MiB);
	run_to_the_end();
	CU_ASSERT(request.io.status == BDEV_OK && is_about(request.ended_ns, time_for(20 * MiB)));

	disks[1].bdev.unmap_zeroes = false;
	submit(&request, 1, BDEV_WRITE_ZEROES, BDEV_MAY_UNMAP, 10 * MiB);
	run_to_the_end();
	CU_ASSERT(is_about(request.ended_ns, time_for(30 * MiB)));
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(requests_go_at_the_rate_and_their_waits_are_counted),
		TEST(idle_time_is_not_saved_up),
		TEST(a_write_limit_lets_reads_pass),
		TEST(cancelling_gains_nothing_and_leaves_no_debt),
		TEST(those_behind_a_cancelled_request_move_up),
		TEST(a_huge_zeroing_pays_first_and_lets_others_by),
		TEST(only_what_frees_blocks_is_free),
		CU_TEST_INFO_NULL,
	};

	return unit_main("rate limits", tests);
}
