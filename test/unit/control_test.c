/* The control lock: waits, references, object locks, periodic tasks, and the assertions. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/unit.h"

#define CROWD 200

struct task {
	struct workqueue workqueue;
	struct message message;
	void (*run)(struct task *task);
	unsigned index;
};

static void run_task(struct message *message)
{
	struct task *task = container_of(message, struct task, message);

	control_lock();
	task->run(task);
	control_unlock();
}

/* Runs `run` on another thread, under the control lock. */
static void start(struct task *task, void (*run)(struct task *))
{
	task->run = run;
	workqueue_post(&task->workqueue, &task->message, run_task);
}

static void finish(struct task *task)
{
	workqueue_drain(&task->workqueue);
}

/* ---- Waits ---- */

static _Atomic bool flag;

static void raise_flag(struct message *message)
{
	flag = true;
	control_wake(&flag);
}

static void raise_flag_in_task(struct task *task)
{
	raise_flag(NULL);
}

static void a_wait_releases_the_lock_only_if_it_must(void)
{
	struct task task = { 0 };

	flag = false;
	start(&task, raise_flag_in_task);
	for (unsigned i = 0; i < 1000; i++)
		control_wait(&flag, true);
	CU_ASSERT(!flag);
	control_wait(&flag, flag);
	CU_ASSERT(flag && control_is_held());
	finish(&task);
}

static void a_wait_can_keep_the_lock_for_a_while(void)
{
	struct task task = { 0 };

	flag = false;
	start(&task, raise_flag_in_task);
	control_keep_lock_until(NO_DEADLINE);
	CU_ASSERT(!control_wait_deadline(&flag, flag, monotonic_ns() + 50 * NS_PER_MS));
	control_keep_lock_until(monotonic_ns() + NS_PER_MS);
	control_wait(&flag, flag);
	finish(&task);
}

/* The reactor's wake-up races with our going to sleep. */
static void a_reactor_wakes_a_waiter(void)
{
	struct message message;
	unsigned woken = 0;

	for (unsigned i = 0; i < 100; i++) {
		struct control_waiter waiter = control_wait_begin(&flag, NO_DEADLINE);

		flag = false;
		reactor_post(0, &message, raise_flag);
		control_wait_sleep(&waiter);
		woken += !waiter.unwoken;
		control_wait_end(&waiter, false);
		control_wait(&flag, flag);
		reactor_call(0, NULL, NULL);
	}
	CU_ASSERT_EQUAL(woken, 100);
}

static void a_deadline_ends_a_wait(void)
{
	uint64_t deadline_ns = monotonic_ns() + 5 * NS_PER_MS;

	CU_ASSERT(!control_wait_deadline(&flag, false, deadline_ns));
	CU_ASSERT(monotonic_ns() >= deadline_ns);
	CU_ASSERT(control_wait_deadline(&flag, true, 0));
}

static void a_wake_does_not_touch_its_key(void)
{
	void *unreadable = mmap(NULL, PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct control_waiter waiter = control_wait_begin(unreadable, NO_DEADLINE);

	control_wake(unreadable);
	CU_ASSERT(control_wait_sleep(&waiter) && !waiter.unwoken);
	control_wait_end(&waiter, false);
	munmap(unreadable, PAGE_BYTES);
}

static void polling_sees_a_change_that_nobody_announces(void)
{
	unsigned checks = 0;

	control_poll_until(++checks == 3);
	CU_ASSERT_EQUAL(checks, 3);
}

static struct {
	struct task tasks[CROWD];
	bool released[CROWD];
	unsigned arrived, checks;
	struct object_lock lock;
	unsigned order[CROWD], served, inside, most_inside;
} crowd;

static void arrive(void)
{
	crowd.arrived++;
	control_wake(&crowd.arrived);
}

/* One after the other, so that their order is known. */
static void start_crowd(void (*run)(struct task *))
{
	crowd.arrived = 0;
	for (unsigned i = 0; i < CROWD; i++) {
		crowd.tasks[i].index = i;
		start(&crowd.tasks[i], run);
		control_wait(&crowd.arrived, crowd.arrived > i);
	}
}

static void await_release(struct task *task)
{
	arrive();
	control_wait(&crowd.released[task->index], (crowd.checks++, crowd.released[task->index]));
}

static void a_wake_leaves_other_waiters_asleep(void)
{
	uint64_t start_ns = monotonic_ns(), rechecks;

	start_crowd(await_release);
	for (unsigned i = 0; i < CROWD; i++) {
		crowd.released[i] = true;
		control_wake(&crowd.released[i]);
		finish(&crowd.tasks[i]);
	}
	/* Two checks each, a few for shared buckets, and one a second. A herd would make 100. */
	rechecks = (monotonic_ns() - start_ns) / NS_PER_S;
	CU_ASSERT(crowd.checks <= CROWD * (5 + rechecks));
}

/* ---- References ---- */

static struct refcount refs;

static void put_reference(struct message *message)
{
	refcount_put(&refs);
}

static void put_reference_in_task(struct task *task)
{
	refcount_put(&refs);
}

static void only_the_last_put_says_so(void)
{
	refcount_get(&refs);
	refcount_get(&refs);
	CU_ASSERT(!refcount_put(&refs));
	CU_ASSERT(refcount_put(&refs));
}

static void draining_waits_for_every_thread(void)
{
	struct task task = { 0 };
	struct message message;

	refcount_get(&refs);
	refcount_get(&refs);
	start(&task, put_reference_in_task);
	reactor_post(1, &message, put_reference);
	refcount_drain(&refs);
	CU_ASSERT_EQUAL(refcount_read(&refs), 0);
	finish(&task);
}

/* ---- Object locks ---- */

static void take_turn(struct task *task)
{
	unsigned round = 0;

	arrive();
	object_lock(&crowd.lock);
	crowd.inside++;
	crowd.most_inside = MAX(crowd.most_inside, crowd.inside);
	control_pause(&round);
	crowd.order[crowd.served++] = task->index;
	crowd.inside--;
	object_unlock(&crowd.lock);
}

static void an_object_lock_serves_one_at_a_time_in_order(void)
{
	/* The tickets wrap around meanwhile. */
	crowd.lock = (struct object_lock){ -10, -10 };
	object_lock(&crowd.lock);
	start_crowd(take_turn);
	CU_ASSERT(crowd.served == 0 && object_is_locked(&crowd.lock));
	object_unlock(&crowd.lock);
	for (unsigned i = 0; i < CROWD; i++) {
		finish(&crowd.tasks[i]);
		CU_ASSERT_EQUAL(crowd.order[i], i);
	}
	CU_ASSERT(crowd.most_inside == 1 && !object_is_locked(&crowd.lock));
}

/* ---- Periodic tasks ---- */

static unsigned runs_begun, runs_ended;

static void run_slowly(void *arg)
{
	runs_begun += control_is_held();
	control_wake(&runs_begun);
	control_sleep_ms(2);
	runs_ended++;
}

static void a_periodic_task_repeats_and_is_not_stopped_halfway(void)
{
	struct periodic *periodic = periodic_start("test", 1, run_slowly, NULL);

	control_wait(&runs_begun, runs_begun >= 3);
	periodic_stop(periodic);
	CU_ASSERT_EQUAL(runs_ended, runs_begun);
}

static void stopping_does_not_wait_for_the_period(void)
{
	struct periodic *periodic = periodic_start("test", UINT32_MAX, run_slowly, NULL);

	runs_begun = 0;
	control_sleep_ms(1);
	periodic_stop(periodic);
	CU_ASSERT_EQUAL(runs_begun, 0);
}

/* ---- Assertions, which the release build does not have ---- */

#ifndef NDEBUG

/* Whether `mistake` fails an assertion that mentions `text`. It runs in a child process. */
static bool is_caught(void (*mistake)(void), const char *text)
{
	char output[1024] = "";
	int log = memfd_create("stderr", 0), status;
	pid_t child = fork();

	if (child == 0) {
		setrlimit(RLIMIT_CORE, &(struct rlimit){ 0 });
		dup2(log, STDERR_FILENO);
		mistake();
		_exit(0);
	}
	waitpid(child, &status, 0);
	CU_ASSERT(pread(log, output, sizeof(output) - 1, 0) > 0);
	close(log);
	return WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT && strstr(output, text);
}

static void unlock_twice(void)
{
	control_unlock();
	control_unlock();
}

static void wait_without_the_lock(void)
{
	WITHOUT_CONTROL_LOCK(control_wait(&flag, true));
}

static void the_lock_must_be_held_exactly_once(void)
{
	CU_ASSERT(is_caught(control_lock, "!control_is_held()"));
	CU_ASSERT(is_caught(unlock_twice, "control_may_wait()"));
	CU_ASSERT(is_caught(wait_without_the_lock, "control_may_wait()"));
}

/* A child process has no reactors, so its thread poses as one. */
static void lock_on_a_reactor(void)
{
	control_unlock();
	reactor_local.is_reactor = true;
	control_lock();
}

static void call_from_a_reactor(void)
{
	reactor_local.is_reactor = true;
	reactor_call(0, NULL, NULL);
}

static void a_reactor_may_not_lock_or_wait(void)
{
	CU_ASSERT(is_caught(lock_on_a_reactor, "!on_reactor()"));
	CU_ASSERT(is_caught(call_from_a_reactor, "!on_reactor()"));
}

static void wait_in_a_hook(void)
{
	WITHOUT_WAITING(control_wait(&flag, true));
}

static void poll_in_a_hook(void)
{
	WITHOUT_WAITING(control_poll_until(true));
}

static void unlock_in_a_hook(void)
{
	WITHOUT_WAITING(WITHOUT_WAITING(); WITHOUT_CONTROL_LOCK());
}

static void a_hook_may_not_wait_even_if_it_would_not_sleep(void)
{
	CU_ASSERT(is_caught(wait_in_a_hook, "control_may_wait()"));
	CU_ASSERT(is_caught(poll_in_a_hook, "control_may_wait()"));
	CU_ASSERT(is_caught(unlock_in_a_hook, "control_may_wait()"));
}

static void put_too_often(void)
{
	refcount_put(&(struct refcount){ 0 });
}

static void unlock_a_free_object(void)
{
	object_unlock(&(struct object_lock){ 0 });
}

static void nothing_is_released_that_was_not_taken(void)
{
	CU_ASSERT(is_caught(put_too_often, "before > 0"));
	CU_ASSERT(is_caught(unlock_a_free_object, "object_is_locked"));
}

static void forget_to_wake(void)
{
	unsigned checks = 0;

	control_wait_deadline(&checks, checks++, monotonic_ns() + 100 * NS_PER_MS);
}

static void a_forgotten_wake_is_reported(void)
{
	CU_ASSERT(is_caught(forget_to_wake, "wake_was_forgotten"));
}

#endif

int main(void)
{
	CU_TestInfo tests[] = {
#ifndef NDEBUG
		TEST(the_lock_must_be_held_exactly_once),
		TEST(a_reactor_may_not_lock_or_wait),
		TEST(a_hook_may_not_wait_even_if_it_would_not_sleep),
		TEST(nothing_is_released_that_was_not_taken),
		TEST(a_forgotten_wake_is_reported),
#endif
		TEST(a_wait_releases_the_lock_only_if_it_must),
		TEST(a_wait_can_keep_the_lock_for_a_while),
		TEST(a_reactor_wakes_a_waiter),
		TEST(a_deadline_ends_a_wait),
		TEST(a_wake_does_not_touch_its_key),
		TEST(polling_sees_a_change_that_nobody_announces),
		TEST(a_wake_leaves_other_waiters_asleep),
		TEST(only_the_last_put_says_so),
		TEST(draining_waits_for_every_thread),
		TEST(an_object_lock_serves_one_at_a_time_in_order),
		TEST(a_periodic_task_repeats_and_is_not_stopped_halfway),
		TEST(stopping_does_not_wait_for_the_period),
		CU_TEST_INFO_NULL,
	};

	return unit_main("control", tests);
}
