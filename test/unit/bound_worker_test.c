/* A worker that shares a reactor's core must give it back. */
#include <stdlib.h>
#include <unistd.h>

#include "bdev/file/bound_worker.h"
#include "support/unit.h"

#define PATIENCE_NS (60 * NS_PER_S)

static struct bound_worker *worker;
static struct blocking_call call, second_call;
static bool accepted;
static atomic_bool returned;
static _Atomic pid_t ran_on;
static sem_t released;

static void note_thread(struct blocking_call *unused)
{
	ran_on = gettid();
}

static void block(struct blocking_call *unused)
{
	ran_on = gettid();
	while (sem_wait(&released))
		;
}

static void compute(struct blocking_call *unused)
{
	for (uint64_t end_ns = monotonic_ns() + 3 * NS_PER_MS; monotonic_ns() < end_ns;)
		;
}

static void note_return(struct blocking_call *unused)
{
	returned = true;
}

static struct blocking_ops quick = { .work = note_thread, .done = note_return };
static struct blocking_ops blocking = { .work = block, .done = note_return };
static struct blocking_ops computing = { .work = compute, .done = note_return };

/* Twice if need be, as only steady work brings a worker. */
static void offer(void *ops)
{
	returned = false;
	accepted = bound_worker_offer(worker, &call, ops);
	if (!accepted)
		accepted = bound_worker_offer(worker, &call, ops);
}

static void offer_second(void *unused)
{
	accepted = bound_worker_offer(worker, &second_call, &quick);
}

static bool is_accepted(struct blocking_ops *ops)
{
	reactor_call(0, offer, ops);
	return accepted;
}

#define ASSERT_EVENTUALLY(condition)                                                               \
	do {                                                                                       \
		uint64_t deadline_ns = monotonic_ns() + PATIENCE_NS;                               \
                                                                                                   \
		while (!(condition)) {                                                             \
			CU_ASSERT_FATAL(monotonic_ns() < deadline_ns);                             \
			usleep(100);                                                               \
		}                                                                                  \
	} while (0)

static bool has_cpus(pid_t thread, const cpu_set_t *expected)
{
	cpu_set_t cpus;

	return sched_getaffinity(thread, sizeof(cpus), &cpus) == 0 && CPU_EQUAL(&cpus, expected);
}

static bool has_cpus_of(pid_t thread, pid_t other)
{
	cpu_set_t cpus;

	return sched_getaffinity(other, sizeof(cpus), &cpus) == 0 && has_cpus(thread, &cpus);
}

static bool runs_beside_reactor(void)
{
	struct reactor_info reactor;

	if (!is_accepted(&quick))
		return false;
	ASSERT_EVENTUALLY(returned);
	reactor_describe(0, &reactor);
	return ran_on != reactor.tid && has_cpus_of(ran_on, reactor.tid);
}

static void begin(void)
{
	worker = xalloc(sizeof(*worker));
	bound_worker_init(worker, 0, NULL);
}

static void stop(void *unused)
{
	bound_worker_stop(worker);
}

static void end(void)
{
	reactor_call(0, stop, NULL);
	bound_worker_destroy(worker);
	free(worker);
}

static void it_shares_the_core_only_while_work_is_steady(void)
{
	begin();
	ASSERT_EVENTUALLY(runs_beside_reactor());
	ASSERT_EVENTUALLY(worker->state == BOUND_ABSENT);
	ASSERT_EVENTUALLY(runs_beside_reactor());
	end();
}

static void a_call_that_blocks_is_moved_off_the_core(void)
{
	begin();
	ran_on = 0;
	ASSERT_EVENTUALLY(is_accepted(&blocking));
	reactor_call(0, offer_second, NULL);
	CU_ASSERT_FALSE(accepted);
	ASSERT_EVENTUALLY(ran_on && has_cpus_of(ran_on, gettid()));
	CU_ASSERT_FALSE(returned);

	sem_post(&released);
	ASSERT_EVENTUALLY(returned);
	ASSERT_EVENTUALLY(runs_beside_reactor());
	end();
}

static bool is_refused_while_idle(void)
{
	bool was_idle = worker->state == BOUND_IDLE;

	if (!is_accepted(&computing))
		return was_idle && worker->state == BOUND_IDLE;
	ASSERT_EVENTUALLY(returned);
	return false;
}

static void calls_that_keep_the_core_are_soon_refused(void)
{
	begin();
	ASSERT_EVENTUALLY(is_refused_while_idle());
	end();
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(it_shares_the_core_only_while_work_is_steady),
		TEST(a_call_that_blocks_is_moved_off_the_core),
		TEST(calls_that_keep_the_core_are_soon_refused),
		CU_TEST_INFO_NULL,
	};

	sem_init(&released, 0, 0);
	return unit_main("bound_worker", tests);
}
