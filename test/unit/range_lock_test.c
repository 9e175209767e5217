/* Range locks, between two reactors. The tracked requests are never submitted to any device. */
#include "vscsi/bdev/range_lock.h"

#include "support/unit.h"

enum result {
	PENDING,
	GRANTED,
	REFUSED
};

struct locker {
	struct range_lock_request request;
	_Atomic enum result result;
};

struct request {
	struct tracked_request tracked;
	struct bdev_io io;
};

static struct range_lock *lock;
static struct range_tracker trackers[2];
static struct request *held_back; /* on reactor 1 */

static void track(void *request)
{
	range_track(&trackers[reactor_self()], request);
}

static void untrack(void *request)
{
	range_untrack(&trackers[reactor_self()], request);
}

static void start_held_back(struct range_tracker *tracker)
{
	if (reactor_self() == 1 && held_back &&
	    !range_is_locked(tracker, held_back->tracked.range)) {
		track(held_back);
		held_back = NULL;
	}
}

static void open_tracker(void *unused)
{
	range_tracker_open(&trackers[reactor_self()], lock, start_held_back);
}

static void close_tracker(void *unused)
{
	range_tracker_close(&trackers[reactor_self()]);
}

static void set_up(void)
{
	lock = range_lock_create();
	reactors_call(open_tracker, NULL);
}

static void tear_down(void)
{
	reactors_call(close_tracker, NULL);
	range_lock_free(lock);
}

static void note_result(struct range_lock_request *request, bool granted)
{
	container_of(request, struct locker, request)->result = granted ? GRANTED : REFUSED;
}

static void acquire(void *locker)
{
	range_lock_acquire(lock, locker);
}

static void release(void *unused)
{
	range_lock_release(lock);
}

static void want(struct locker *locker, unsigned reactor, uint64_t lba, uint64_t nblocks)
{
	*locker = (struct locker){ .request = { .range = { lba, nblocks }, .done = note_result } };
	reactor_call(reactor, acquire, locker);
}

/* Each round lets every message take one more hop, and a grant needs four. */
static enum result result_so_far(struct locker *locker)
{
	for (unsigned round = 0; round < 8; round++)
		reactors_call(NULL, NULL);
	return locker->result;
}

static void init_request(struct request *request, uint64_t lba, uint64_t nblocks)
{
	*request = (struct request){ .tracked = { .io = &request->io, .range = { lba, nblocks } } };
}

static void check_block(void *lba)
{
	*(uint64_t *)lba = range_is_locked(&trackers[reactor_self()],
					   (struct block_range){ *(uint64_t *)lba, 1 });
}

static bool is_locked(unsigned reactor, uint64_t lba)
{
	reactor_call(reactor, check_block, &lba);
	return lba;
}

static void waits_only_for_overlapping_requests(void)
{
	struct request first, last, beside;
	struct locker locker;

	set_up();
	init_request(&first, 5, 6);
	init_request(&last, 19, 4);
	init_request(&beside, 20, 4);
	reactor_call(0, track, &first);
	reactor_call(1, track, &last);
	reactor_call(1, track, &beside);
	want(&locker, 0, 10, 10);
	CU_ASSERT_EQUAL(result_so_far(&locker), PENDING);
	for (unsigned reactor = 0; reactor < 2; reactor++)
		for (uint64_t lba = 9; lba <= 20; lba++)
			CU_ASSERT_EQUAL(is_locked(reactor, lba), lba >= 10 && lba < 20);
	reactor_call(0, untrack, &first);
	CU_ASSERT_EQUAL(result_so_far(&locker), PENDING);
	reactor_call(1, untrack, &last);
	CU_ASSERT_EQUAL(result_so_far(&locker), GRANTED);
	reactor_call(1, untrack, &beside);
	reactor_call(0, release, NULL);
	result_so_far(&locker);
	CU_ASSERT(!is_locked(0, 10) && !is_locked(1, 10));
	tear_down();
}

static void hold_back(void *request)
{
	held_back = request;
}

static void held_back_requests_go_before_the_next_holder(void)
{
	struct locker first, second;
	struct request request;

	set_up();
	init_request(&request, 0, 1);
	want(&first, 0, 0, 8);
	CU_ASSERT_EQUAL(result_so_far(&first), GRANTED);
	want(&second, 1, 0, 8);
	CU_ASSERT_EQUAL(result_so_far(&second), PENDING);
	reactor_call(1, hold_back, &request);
	reactor_call(0, release, NULL);
	CU_ASSERT_EQUAL_FATAL(result_so_far(&second), PENDING);
	CU_ASSERT_PTR_NULL_FATAL(held_back);
	reactor_call(1, untrack, &request);
	CU_ASSERT_EQUAL(result_so_far(&second), GRANTED);
	reactor_call(1, release, NULL);
	tear_down();
}

static void wait_for_room(void *request)
{
	((struct request *)request)->io.flags |= BDEV_WAITED_FOR_ROOM;
}

static void is_refused_behind_a_write_that_waits_for_room(void)
{
	struct locker refused, next;
	struct request write;

	set_up();
	init_request(&write, 0, 8);
	reactor_call(1, track, &write);
	want(&refused, 0, 0, 1);
	want(&next, 0, 100, 1);
	CU_ASSERT_EQUAL(result_so_far(&refused), PENDING);
	reactor_call(1, wait_for_room, &write);
	control_poll_until(next.result);
	CU_ASSERT_EQUAL(refused.result, REFUSED);
	CU_ASSERT_EQUAL(next.result, GRANTED);
	CU_ASSERT(!is_locked(0, 0) && !is_locked(1, 0));
	reactor_call(1, untrack, &write);
	reactor_call(0, release, NULL);
	tear_down();
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(waits_only_for_overlapping_requests),
		TEST(held_back_requests_go_before_the_next_holder),
		TEST(is_refused_behind_a_write_that_waits_for_room),
		CU_TEST_INFO_NULL,
	};

	return unit_main("range_lock", tests);
}
