/* Virtqueues, with the test as both the guest and the device. */
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/trap.h"
#include "support/unit.h"
#include "vhost/ring/vq.h"
#include "vscsi/pinned_map.h"

#define SIZE	     16
#define REGION_BYTES (256 * KiB)
#define HIGH	     REGION_BYTES /* the second region follows the first in the guest, but not for us */
#define TABLE	     0x4000
#define DATA	     0x30000
#define NEXT	     VRING_DESC_F_NEXT
#define WRITE	     VRING_DESC_F_WRITE
#define INDIRECT     VRING_DESC_F_INDIRECT

static struct {
	uint8_t *low, *high;
	struct mem_region regions[2];
	struct mem_table mem;
	struct vring ring;
	uint8_t *records;
	uint8_t log_bits[16];
	struct shared_map log;
	struct vq_counters counters;
	struct vq_config config;
	struct vq *vq;
	struct vq_request *held[SIZE]; /* by head */
	uint16_t order[SIZE];
	unsigned started;
	bool uses_dma;
} bed;

static void hold(struct vq *vq, struct vq_request *const *requests, unsigned count)
{
	for (unsigned i = 0; i < count; i++) {
		bed.held[requests[i]->head] = requests[i];
		bed.order[bed.started++ % SIZE] = requests[i]->head;
		if (bed.uses_dma)
			pinned_bytes_checked += requests[i]->writable_bytes;
	}
}

static const struct vq_handler holder = { .request_bytes = sizeof(struct vq_request),
					  .start = hold };

static void prepare(uint64_t features)
{
	memset(&bed, 0, sizeof(bed));
	bed.low = xalloc(REGION_BYTES);
	bed.high = xalloc(REGION_BYTES);
	bed.records = xalloc(inflight_queue_bytes(SIZE));
	bed.regions[0] = (struct mem_region){ .bytes = REGION_BYTES, .host = bed.low };
	bed.regions[1] = (struct mem_region){ .guest_address = HIGH,
					      .bytes = REGION_BYTES,
					      .host = bed.high };
	bed.mem = (struct mem_table){ .count = 2, .regions = bed.regions };
	bed.log = (struct shared_map){ .start = bed.log_bits, .bytes = sizeof(bed.log_bits) };
	bed.ring = (struct vring){ SIZE, (void *)bed.low, (void *)(bed.low + 0x1000),
				   (void *)(bed.low + 0x2000) };
	bed.config = (struct vq_config){
		.handler = &holder,
		.features = features,
		.mem = &bed.mem,
		.descriptors = bed.ring.desc,
		.avail = bed.ring.avail,
		.used = bed.ring.used,
		.records = (inflight_t *)bed.records,
		.counters = &bed.counters,
		.size = SIZE,
		.call_fd = eventfd(0, EFD_NONBLOCK),
		.kick_fd = eventfd(0, EFD_NONBLOCK),
		.error_fd = eventfd(0, EFD_NONBLOCK),
		.name = "test",
	};
}

static void start(void)
{
	bed.vq = vq_start(&bed.config, NULL);
	CU_ASSERT_PTR_NOT_NULL_FATAL(bed.vq);
	vq_catch_up(bed.vq);
}

static void complete_here(void *heads)
{
	for (unsigned head = 0; head < SIZE; head++) {
		if (bed.held[head] && (*(unsigned *)heads & BIT(head))) {
			vq_complete(bed.held[head], 100 + head);
			bed.held[head] = NULL;
		}
	}
	vq_publish(bed.vq);
}

static void complete(unsigned heads)
{
	reactor_call(0, complete_here, &heads);
}

static void finish(void)
{
	do
		complete(~0U);
	while (!vq_drain(bed.vq));
	vq_free(bed.vq);
	close(bed.config.call_fd);
	close(bed.config.kick_fd);
	close(bed.config.error_fd);
	free(bed.low);
	free(bed.high);
	free(bed.records);
}

static void post(uint16_t head)
{
	bed.ring.avail->ring[bed.ring.avail->idx % SIZE] = head;
	ring_store(bed.ring.avail->idx, bed.ring.avail->idx + 1);
	if (bed.vq)
		vq_catch_up(bed.vq);
}

static void post_simple(uint16_t head)
{
	bed.ring.desc[head] = (struct vring_desc){ DATA, 512, WRITE, 0 };
	post(head);
}

static uint64_t signals(int fd)
{
	eventfd_t count = 0;

	eventfd_read(fd, &count);
	return count;
}

static struct vring_desc *table(void)
{
	return (struct vring_desc *)(bed.low + TABLE);
}

static void a_buffer_across_regions_becomes_two_segments(void)
{
	struct vq_request *request;

	prepare(0);
	start();
	bed.ring.desc[3] = (struct vring_desc){ DATA, 10, NEXT, 5 };
	bed.ring.desc[5] = (struct vring_desc){ DATA, 0, NEXT, 1 };
	bed.ring.desc[1] = (struct vring_desc){ HIGH - 100, 300, WRITE, 0 };
	post(3);
	request = bed.held[3];
	CU_ASSERT_FATAL(bed.started == 1);
	CU_ASSERT(request->readable_bytes == 10 && request->writable_bytes == 300);
	CU_ASSERT(request->end - request->segments == 3);
	CU_ASSERT(request->writable[0].iov_base == bed.low + REGION_BYTES - 100 &&
		  request->writable[0].iov_len == 100);
	CU_ASSERT(request->writable[1].iov_base == bed.high && request->writable[1].iov_len == 200);
	finish();
}

static void parts_are_taken_by_offset_and_not_by_descriptor(void)
{
	struct io_vec header, data, status;

	prepare(0);
	start();
	bed.ring.desc[0] = (struct vring_desc){ DATA, 51 + 512, NEXT, 1 };
	bed.ring.desc[1] = (struct vring_desc){ HIGH, 108, WRITE, 0 };
	post(0);
	header = vq_take(bed.held[0], 51);
	data = vq_take(bed.held[0], 512);
	status = vq_take(bed.held[0], 108);
	CU_ASSERT(header.count == 1 && header.iov->iov_len == 51);
	CU_ASSERT(data.count == 1 && data.iov->iov_base == bed.low + DATA + 51 &&
		  data.iov->iov_len == 512);
	CU_ASSERT(status.iov == bed.held[0]->writable && status.iov->iov_base == bed.high);
	finish();
}

static void long_chains_wait_their_turn(void)
{
	prepare(0);
	start();
	for (unsigned i = 0; i < 4096; i++)
		table()[i] =
			(struct vring_desc){ DATA + i, 1, WRITE | (i < 4095 ? NEXT : 0), i + 1 };
	for (unsigned head = 0; head < 10; head++) {
		bed.ring.desc[head] = (struct vring_desc){ TABLE, 4096 * 16, INDIRECT, 0 };
		post(head);
	}
	CU_ASSERT(bed.started == 8 && !bed.vq->broken);
	complete(0xff);
	control_poll_until(!vq_has_work(bed.vq));
	CU_ASSERT_FATAL(bed.started == 10);
	CU_ASSERT(bed.held[9]->writable_bytes == 4096 &&
		  bed.held[9]->end[-1].iov_base == bed.low + DATA + 4095);
	finish();
}

static void malformed_chains_break_the_queue(void)
{
	static const struct vring_desc cases[][2] = {
		{ { DATA, 1, NEXT, 0 } },			/* a loop */
		{ { DATA, 0, NEXT, 1 }, { DATA, 0, NEXT, 0 } }, /* one of empty buffers */
		{ { DATA, 1, NEXT, SIZE } },
		{ { 2 * REGION_BYTES - 1, 2, 0, 0 } },
		{ { UINT64_MAX, 2, 0, 0 } },
		{ { DATA, 1, WRITE | NEXT, 1 }, { DATA, 1, 0, 0 } },
		{ { TABLE, 0, INDIRECT, 0 } },
		{ { TABLE, 17, INDIRECT, 0 } },
		{ { 2 * REGION_BYTES - 16, 32, INDIRECT, 0 } },
		{ { 0, 16, INDIRECT, 0 } }, /* a table that holds its own pointer */
	};

	for (unsigned i = 0; i < ARRAY_SIZE(cases); i++) {
		prepare(0);
		start();
		memcpy(bed.ring.desc, cases[i], sizeof(cases[i]));
		post(0);
		post_simple(7);
		CU_ASSERT(bed.vq->broken && bed.started == 0 && signals(bed.config.error_fd) == 1);
		finish();
	}
}

static void a_head_in_use_or_an_index_far_ahead_breaks_the_queue(void)
{
	prepare(0);
	start();
	post_simple(2);
	post(2);
	CU_ASSERT(bed.vq->broken && bed.started == 1);
	finish();

	prepare(0);
	bed.ring.avail->idx = SIZE + 1;
	start();
	CU_ASSERT(bed.vq->broken && bed.started == 0);
	finish();
}

static void a_batch_gets_one_interrupt_and_a_polling_guest_none(void)
{
	prepare(0);
	start();
	for (unsigned head = 0; head < 4; head++)
		post_simple(head);
	complete(0x7);
	CU_ASSERT(bed.ring.used->idx == 3 && signals(bed.config.call_fd) == 1);
	CU_ASSERT(bed.ring.used->ring[2].id == 2 && bed.ring.used->ring[2].len == 102);
	bed.ring.avail->flags = VRING_AVAIL_F_NO_INTERRUPT;
	complete(0x8);
	CU_ASSERT(bed.ring.used->idx == 4 && signals(bed.config.call_fd) == 0);
	finish();
}

static void the_event_index_decides_across_the_wrap(void)
{
	prepare(BIT(VIRTIO_RING_F_EVENT_IDX));
	bed.ring.avail->idx = bed.ring.used->idx = 0xfffe;
	vring_used_event(&bed.ring) = 0;
	start();
	signals(bed.config.call_fd);
	for (unsigned head = 0; head < 5; head++)
		post_simple(head);
	complete(0x3);
	CU_ASSERT(signals(bed.config.call_fd) == 0);
	complete(0xc);
	CU_ASSERT(signals(bed.config.call_fd) == 1);
	complete(0x10);
	CU_ASSERT(bed.ring.used->idx == 3 && signals(bed.config.call_fd) == 0);
	finish();
}

static void an_idle_queue_asks_for_kicks_and_wakes_on_one(void)
{
	prepare(0);
	start();
	control_poll_until(ring_load(bed.ring.used->flags) == 0);
	bed.ring.desc[0] = (struct vring_desc){ DATA, 512, WRITE, 0 };
	ring_store(bed.ring.avail->idx, 1);
	eventfd_write(bed.config.kick_fd, 1);
	control_poll_until(counter_read(&bed.counters.started) == 1);
	vq_catch_up(bed.vq);
	CU_ASSERT_PTR_NOT_NULL(bed.held[0]);
	finish();
}

static void an_eventfd_that_blocks_breaks_its_queue_and_frees_the_reactor(void)
{
	prepare(0);
	start();
	post_simple(0);
	fcntl(bed.config.call_fd, F_SETFL, 0);
	eventfd_write(bed.config.call_fd, UINT64_MAX - 1);
	complete(1);
	CU_ASSERT(bed.vq->broken && signals(bed.config.error_fd) == 1);
	finish();
}

static void nothing_is_answered_once_memory_is_lost(void)
{
	prepare(0);
	start();
	post_simple(0);
	bed.mem.lost = true;
	complete(1);
	CU_ASSERT(bed.vq->broken && bed.ring.used->idx == 0 && vq_drain(bed.vq));
	finish();
}

/* A later daemon must read these bytes: 16 of header, then 16 for each head. */
static void records_keep_the_protocols_layout(void)
{
	prepare(0);
	start();
	post_simple(1);
	post_simple(2);
	post_simple(3);
	complete(0xa);
	CU_ASSERT(!memcmp(bed.records, "\0\0\0\0\0\0\0\0\2\0\x10\0\3\0\2\0", 16));
	CU_ASSERT(!memcmp(bed.records + 48, "\1\0\0\0\0\0\0\0\1\0\0\0\0\0\0\0", 16));
	CU_ASSERT(!memcmp(bed.records + 64, "\0\0\0\0\0\0\1\0\2\0\0\0\0\0\0\0", 16));
	finish();
}

static void a_crash_within_a_batch_replays_only_the_unfinished(void)
{
	prepare(0);
	for (unsigned head = 0; head < 5; head++)
		post_simple(4 - head);
	/* Heads 4 to 1 were taken. 4 and 2 reached the used ring, and were not crossed off. */
	memcpy(bed.records, "\0\0\0\0\0\0\0\0\1\0\x10\0\2\0\0\0", 16);
	memcpy(bed.records + 32, "\1\0\0\0\0\0\0\0\x53\0\0\0\0\0\0\0", 16);
	memcpy(bed.records + 48, "\1\0\0\0\0\0\4\0\x52\0\0\0\0\0\0\0", 16);
	memcpy(bed.records + 64, "\1\0\0\0\0\0\0\0\x51\0\0\0\0\0\0\0", 16);
	memcpy(bed.records + 80, "\1\0\0\0\0\0\0\0\x50\0\0\0\0\0\0\0", 16);
	bed.ring.used->idx = 2;
	start();
	CU_ASSERT(bed.started == 3 && bed.order[0] == 3 && bed.order[1] == 1 && bed.order[2] == 0);
	CU_ASSERT(signals(bed.config.call_fd) == 1);
	finish();
}

/* The available ring and the in-flight records, which outlive a process. */
#define SHARED_BYTES (2 * (size_t)PAGE_BYTES)
static uint8_t *shared;
static unsigned stores_until_kill;

static void allow_store(void *address)
{
	mprotect(shared, SHARED_BYTES, PROT_READ | PROT_WRITE);
}

static void trap_next_store_or_die(void)
{
	if (stores_until_kill-- == 0)
		kill(getpid(), SIGKILL);
	mprotect(shared, SHARED_BYTES, PROT_READ);
}

/* A copy of this process rewinds the queue. False if it ended before it had made so many stores. */
static bool kill_during_rewind(unsigned stores)
{
	pid_t child = fork();
	int status = 0;

	if (child == 0) {
		stores_until_kill = stores;
		trap_accesses(allow_store, trap_next_store_or_die);
		trap_next_store_or_die();
		vq_rewind(bed.vq);
		_exit(0);
	}
	CU_ASSERT_FATAL(child > 0 && waitpid(child, &status, 0) == child);
	CU_ASSERT(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
	bed.vq->put_back_count = 0;
	vq_free(bed.vq);
	return status == SIGKILL;
}

static void put_back_newest_first(void *unused)
{
	for (unsigned head = SIZE; head--;) {
		if (bed.held[head])
			vq_put_back(bed.held[head]);
		bed.held[head] = NULL;
	}
}

/* Of nine requests across the ring's end, two are answered, five put back and two never taken. */
static void stop_with_requests_put_back(void)
{
	prepare(0);
	memset(shared, 0, SHARED_BYTES);
	bed.config.avail = bed.ring.avail = (void *)shared;
	bed.config.records = (inflight_t *)(shared + PAGE_BYTES);
	bed.ring.avail->idx = bed.ring.used->idx = UINT16_MAX - 3;
	start();
	for (unsigned head = 0; head < 7; head++)
		post_simple(head);
	complete(BIT(1) | BIT(4));
	vq_drain(bed.vq);
	post_simple(7);
	post_simple(8);
	reactor_call(0, put_back_newest_first, NULL);
	CU_ASSERT(vq_drain(bed.vq));
}

static void a_kill_while_putting_back_loses_and_repeats_nothing(void)
{
	unsigned stores = 0;
	bool killed;

	shared =
		mmap(NULL, SHARED_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	CU_ASSERT_FATAL(shared != MAP_FAILED);
	do {
		stop_with_requests_put_back();
		killed = kill_during_rewind(stores++);
		bed.started = 0;
		start();
		CU_ASSERT(bed.started == 7 && !bed.vq->broken);
		for (unsigned head = 0; head < 9; head++)
			CU_ASSERT(!bed.held[head] == (head == 1 || head == 4));
		finish();
	} while (killed);
	CU_ASSERT(stores > 2 * 5); /* a slot and a record for each */
	munmap(shared, SHARED_BYTES);
}

static void written_pages_are_logged_and_read_ones_are_not(void)
{
	prepare(0);
	bed.config.dirty_log = &bed.log;
	start();
	bed.ring.desc[0] = (struct vring_desc){ DATA, 8192, NEXT, 1 };
	bed.ring.desc[1] = (struct vring_desc){ HIGH - 4097, 8194, WRITE, 0 };
	post(0);
	complete(1);
	vq_drain(bed.vq);
	CU_ASSERT(!memcmp(bed.log_bits, "\x04\0\0\0\0\0\0\xc0\x03\0\0\0\0\0\0\0", 16));
	finish();
}

static void serve_one_turn_of_a_full_ring(void *taken)
{
	unsigned before = bed.started;

	for (uint16_t head = 0; head < SIZE; head++) {
		bed.ring.desc[head] = (struct vring_desc){ DATA, 64 * KiB, WRITE, 0 };
		bed.ring.avail->ring[bed.ring.avail->idx++ % SIZE] = head;
	}
	source_serve(&bed.vq->source);
	*(unsigned *)taken = bed.started - before;
}

static unsigned large_requests_in_a_turn(void)
{
	unsigned taken;

	reactor_call(0, serve_one_turn_of_a_full_ring, &taken);
	while (vq_has_work(bed.vq))
		vq_catch_up(bed.vq);
	complete(~0U);
	return taken;
}

static void bytes_end_a_turn_unless_they_go_by_dma(void)
{
	prepare(0);
	start();
	for (unsigned round = 0; round < 20; round++)
		CU_ASSERT_EQUAL(large_requests_in_a_turn(), 2);
	bed.uses_dma = true;
	for (unsigned round = 0; round < 2; round++)
		CU_ASSERT_EQUAL(large_requests_in_a_turn(), 2);
	CU_ASSERT_EQUAL(large_requests_in_a_turn(), SIZE);
	bed.uses_dma = false;
	large_requests_in_a_turn();
	CU_ASSERT_EQUAL(large_requests_in_a_turn(), 2);
	finish();
}

static unsigned started_before_pass, most_in_a_pass;

static enum poll_result count_pass(struct poller *poller)
{
	most_in_a_pass = MAX(most_in_a_pass, bed.started - started_before_pass);
	started_before_pass = bed.started;
	return POLL_DONE;
}

static void hold_and_count(struct vq *vq, struct vq_request *const *requests, unsigned count)
{
	static struct poller counter = { .poll = count_pass };

	hold(vq, requests, count);
	poller_wake(&counter);
}

static bool reactor_sleeps(void)
{
	struct reactor_info info;

	reactor_describe(0, &info);
	return info.asleep;
}

/* Each task management function catches up, and a guest can send as many as it likes. */
static void catching_up_gives_a_queue_only_one_more_turn(void)
{
	static const struct vq_handler handler = { .request_bytes = sizeof(struct vq_request),
						   .start = hold_and_count };

	prepare(0);
	bed.config.handler = &handler;
	start();
	control_poll_until(reactor_sleeps());
	for (uint16_t head = 0; head < SIZE; head++) {
		bed.ring.desc[head] = (struct vring_desc){ DATA, 64 * KiB, WRITE, 0 };
		bed.ring.avail->ring[head] = head;
	}
	ring_store(bed.ring.avail->idx, SIZE);
	CU_ASSERT_EQUAL(vq_catch_up(bed.vq), SIZE);
	control_poll_until(!vq_has_work(bed.vq));
	finish();
	CU_ASSERT(bed.started == SIZE && most_in_a_pass <= 2 * 2);
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(bytes_end_a_turn_unless_they_go_by_dma),
		TEST(catching_up_gives_a_queue_only_one_more_turn),
		TEST(a_buffer_across_regions_becomes_two_segments),
		TEST(parts_are_taken_by_offset_and_not_by_descriptor),
		TEST(long_chains_wait_their_turn),
		TEST(malformed_chains_break_the_queue),
		TEST(a_head_in_use_or_an_index_far_ahead_breaks_the_queue),
		TEST(a_batch_gets_one_interrupt_and_a_polling_guest_none),
		TEST(the_event_index_decides_across_the_wrap),
		TEST(an_idle_queue_asks_for_kicks_and_wakes_on_one),
		TEST(an_eventfd_that_blocks_breaks_its_queue_and_frees_the_reactor),
		TEST(nothing_is_answered_once_memory_is_lost),
		TEST(records_keep_the_protocols_layout),
		TEST(a_crash_within_a_batch_replays_only_the_unfinished),
		TEST(a_kill_while_putting_back_loses_and_repeats_nothing),
		TEST(written_pages_are_logged_and_read_ones_are_not),
		CU_TEST_INFO_NULL,
	};

	return unit_main("rings", tests);
}
