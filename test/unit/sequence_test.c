/* Sequences, and the blocking calls that they and drivers make. */
#include "vscsi/bdev/sequence.h"

#include <string.h>

#include "support/initiator.h"
#include "support/unit.h"

static struct workqueue workqueue;

/* ---- Blocking calls ---- */

struct call {
	struct blocking_call call;
	sem_t may_end;
	bool worked_on_reactor;
	_Atomic int done_on; /* -1 until then */
};

static void work(struct blocking_call *base)
{
	struct call *call = container_of(base, struct call, call);

	call->worked_on_reactor = on_reactor();
	sem_wait(&call->may_end);
}

static void note_done(struct blocking_call *call)
{
	container_of(call, struct call, call)->done_on = on_reactor() ? (int)reactor_self() : 99;
}

static void start_call(void *arg)
{
	struct blocking_call *call = arg;

	blocking_call_start(call, &workqueue, call->ops);
}

static void a_call_blocks_a_worker_and_returns_to_its_reactor(void)
{
	for (int i = 0; i < 4; i++) {
		const struct blocking_ops ops = { work, note_done, .asynchronous = i / 2 };
		struct call call = { .call.ops = &ops, .done_on = -1 };

		sem_init(&call.may_end, 0, 0);
		reactor_call(i % 2, start_call, &call);
		reactors_call(NULL, NULL);
		CU_ASSERT_EQUAL(call.done_on, -1);
		sem_post(&call.may_end);
		workqueue_drain(&workqueue);
		if (ops.asynchronous) {
			reactors_call(NULL, NULL);
			CU_ASSERT_EQUAL(call.done_on, -1);
			blocking_call_return(&call.call);
		}
		control_poll_until(call.done_on != -1);
		CU_ASSERT_EQUAL(call.done_on, i % 2);
		CU_ASSERT_FALSE(call.worked_on_reactor);
	}
}

/* ---- Memory ---- */

#define RESERVED 7

static struct bdev_sequence *taken[2][RESERVED];

static void take_all(void *unused)
{
	for (unsigned i = 0; i < RESERVED; i++) {
		taken[reactor_self()][i] = bdev_sequence_alloc();
		memset(taken[reactor_self()][i]->buffer, reactor_self() * RESERVED + i,
		       BDEV_SEQUENCE_BUFFER_BYTES);
	}
}

static void free_all(void *unused)
{
	for (unsigned i = 0; i < RESERVED; i++)
		bdev_sequence_free(taken[reactor_self()][i]);
}

static void reserved_sequences_can_all_run_at_once(void)
{
	CU_ASSERT_EQUAL_FATAL(bdev_sequences_reserve(2, NULL), 0);
	bdev_sequences_unreserve(2);
	CU_ASSERT_EQUAL_FATAL(bdev_sequences_reserve(RESERVED - 2, NULL), 0);
	CU_ASSERT_EQUAL_FATAL(bdev_sequences_reserve(2, NULL), 0);
	for (unsigned round = 0; round < 2; round++) {
		reactors_call(take_all, NULL);
		for (unsigned i = 0; i < 2 * RESERVED; i++) {
			const uint8_t *buffer = taken[i / RESERVED][i % RESERVED]->buffer;

			CU_ASSERT(buffer[0] == i && buffer[BDEV_SEQUENCE_BUFFER_BYTES - 1] == i);
			CU_ASSERT_EQUAL((uintptr_t)buffer % PAGE_BYTES, 0);
		}
		reactors_call(free_all, NULL);
	}
	bdev_sequences_unreserve(RESERVED);
}

/* ---- Steps: sequences on both reactors add to a counter in one block ---- */

#define SEQUENCES_EACH 3
#define ADDITIONS      20

struct adder {
	struct bdev_sequence seq;
	unsigned left;
};

static struct bdev *disk;
static struct range_lock *lock;
static struct refcount running;
static bdev_sequence_step lock_counter;

static void transfer(struct bdev_sequence *seq, enum bdev_op op, bdev_sequence_step *next)
{
	struct bdev_chan *chan = bdev_channel(disk, reactor_self());

	bdev_sequence_prepare(seq, chan, op, (struct block_range){ 3, 1 });
	bdev_sequence_submit(seq, chan, next);
}

static void unlock_counter(struct bdev_sequence *seq)
{
	bdev_sequence_unlock(seq);
	if (--container_of(seq, struct adder, seq)->left) {
		bdev_sequence_sleep(seq, 1000, lock_counter);
		return;
	}
	bdev_sequence_free(seq);
	refcount_put(&running);
}

static void write_counter(struct bdev_sequence *seq)
{
	transfer(seq, BDEV_WRITE, unlock_counter);
}

static void add_one(struct bdev_sequence *seq)
{
	seq->buffer[0]++;
}

static void add_on_worker(struct bdev_sequence *seq)
{
	bdev_sequence_call(seq, &workqueue, add_one, write_counter);
}

static void read_counter(struct bdev_sequence *seq)
{
	transfer(seq, BDEV_READ, add_on_worker);
}

static void lock_counter(struct bdev_sequence *seq)
{
	bdev_sequence_lock(seq, lock, (struct block_range){ 3, 1 }, read_counter);
}

static void start_adders(void *unused)
{
	for (unsigned i = 0; i < SEQUENCES_EACH; i++) {
		struct adder *adder = container_of(bdev_sequence_alloc(), struct adder, seq);

		adder->left = ADDITIONS;
		refcount_get(&running);
		lock_counter(&adder->seq);
	}
}

static void sequences_under_a_lock_lose_no_update(void)
{
	uint8_t block[512];
	struct iovec segment;
	struct bdev_io read = { .op = BDEV_READ,
				.lba = 3,
				.nblocks = 1,
				.data = io_vec_over(&segment, block, sizeof(block)) };

	disk = make_ram_disk("counter", 8, sizeof(block), 0);
	lock = range_lock_create();
	CU_ASSERT_EQUAL_FATAL(bdev_sequences_reserve(SEQUENCES_EACH, NULL), 0);
	reactors_call(start_adders, NULL);
	refcount_drain(&running);
	workqueue_drain(&workqueue);
	WITHOUT_CONTROL_LOCK(bdev_submit_and_wait(disk, &read));
	CU_ASSERT_EQUAL(read.status, BDEV_OK);
	CU_ASSERT_EQUAL(block[0], 2 * SEQUENCES_EACH * ADDITIONS);
	bdev_sequences_unreserve(SEQUENCES_EACH);
	range_lock_free(lock);
	bdev_delete(disk);
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(a_call_blocks_a_worker_and_returns_to_its_reactor),
		TEST(reserved_sequences_can_all_run_at_once),
		TEST(sequences_under_a_lock_lose_no_update),
		CU_TEST_INFO_NULL,
	};

	return unit_main("sequence", tests);
}
