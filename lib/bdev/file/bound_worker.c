#include "bound_worker.h"

#include <time.h>
#include <unistd.h>

/* A stay starts a thread and moves it twice, so only work that comes this often is worth it. */
#define STEADY_NS (2 * NS_PER_MS)
/* More than a scheduler tick, so that the kernel need not set the hardware's timer for it. */
#define LINGER_NS (20 * NS_PER_MS)

/* A call that blocked needs the core again when it wakes, and nothing says when that is. */
#define YIELD_PERIOD_NS (20 * NS_PER_US)
#define EVICT_AFTER_NS	(10 * NS_PER_MS)
#define BARRED_NS	(100 * NS_PER_MS)

/*
 * A yield is long if a call computes for long, or if it lets another program have the core. Beyond
 * a first allowance, such yields get one part in LONG_YIELD_SHARE of a reactor's time.
 */
#define LONG_YIELD_NS		(400 * NS_PER_US)
#define LONG_YIELD_ALLOWANCE_NS (4 * NS_PER_MS)
#define LONG_YIELD_SHARE	200

static _Thread_local uint64_t long_yields_paid_ns; /* when the reactor will have made up for them */

static bool change_state(struct bound_worker *worker, enum bound_state from, enum bound_state to)
{
	return atomic_compare_exchange_strong(&worker->state, &from, to);
}

static void bar(struct bound_worker *worker)
{
	worker->barred_until_ns = monotonic_ns() + BARRED_NS;
}

/* ---- On the worker ---- */

static bool wait_for_call(struct bound_worker *worker)
{
	uint64_t until_ns = monotonic_ns() + LINGER_NS;
	struct timespec deadline = { until_ns / NS_PER_S, until_ns % NS_PER_S };

	if (sem_clockwait(&worker->woken, CLOCK_MONOTONIC, &deadline) == 0)
		return true;
	if (change_state(worker, BOUND_IDLE, BOUND_LEAVING))
		return false;
	while (sem_wait(&worker->woken))
		;
	return true;
}

static void run_calls(struct bound_worker *worker)
{
	worker->state = BOUND_IDLE;
	while (wait_for_call(worker)) {
		blocking_call_run(worker->call);
		if (!change_state(worker, BOUND_BUSY, BOUND_IDLE))
			return;
	}
}

static void set_tid(struct bound_worker *worker, pid_t tid)
{
	pthread_mutex_lock(&worker->lock);
	worker->tid = tid;
	pthread_mutex_unlock(&worker->lock);
}

static void run_calls_on_reactor_core(struct bound_worker *worker)
{
	struct reactor_info reactor;
	cpu_set_t usual, bound;

	reactor_describe(worker->reactor, &reactor);
	CPU_ZERO(&bound);
	CPU_SET(reactor.cpu, &bound);
	set_tid(worker, gettid());
	if (sched_getaffinity(0, sizeof(usual), &usual) == 0 &&
	    sched_setaffinity(0, sizeof(bound), &bound) == 0) {
		run_calls(worker);
		sched_setaffinity(0, sizeof(usual), &usual);
	} else {
		bar(worker);
	}
	set_tid(worker, 0);
}

static void *stay(void *opaque)
{
	struct bound_worker *worker = opaque;

	pthread_setname_np(pthread_self(), "bound_worker");
	if (worker->hooks && !worker->hooks->arrive(worker)) {
		bar(worker);
	} else {
		run_calls_on_reactor_core(worker);
		if (worker->hooks)
			worker->hooks->depart(worker);
	}
	worker->state = BOUND_ABSENT; /* it may be freed now */
	return NULL;
}

/* ---- On other threads, which have the usual cores ---- */

/* Not a workqueue's thread: closing an io_uring interrupts its user's next system call. */
static void start_thread(struct message *message)
{
	struct bound_worker *worker = container_of(message, struct bound_worker, start);
	pthread_t thread;

	if (pthread_create(&thread, NULL, stay, worker) == 0) {
		pthread_detach(thread);
		return;
	}
	bar(worker);
	worker->state = BOUND_ABSENT;
}

static void unbind(struct bound_worker *worker)
{
	cpu_set_t usual;

	pthread_mutex_lock(&worker->lock);
	if (worker->tid && sched_getaffinity(0, sizeof(usual), &usual) == 0)
		sched_setaffinity(worker->tid, sizeof(usual), &usual);
	pthread_mutex_unlock(&worker->lock);
}

static void evict(struct message *message)
{
	unbind(container_of(message, struct bound_worker, eviction));
}

/* ---- On the reactor ---- */

static bool may_yield(void)
{
	return long_yields_paid_ns <= reactor_now_ns() + LONG_YIELD_ALLOWANCE_NS * LONG_YIELD_SHARE;
}

/* The worker may have had the core since `since_ns`, as waking it can preempt the reactor. */
static void yield_to(struct bound_worker *worker, uint64_t since_ns)
{
	uint64_t away_ns;

	if (bound_worker_is_busy(worker) && may_yield())
		sched_yield();
	worker->yielded_ns = monotonic_ns();
	away_ns = worker->yielded_ns - since_ns;
	if (unlikely(away_ns > LONG_YIELD_NS))
		long_yields_paid_ns = MAX(long_yields_paid_ns, since_ns) +
				      MIN(away_ns, LONG_YIELD_ALLOWANCE_NS) * LONG_YIELD_SHARE;
}

static enum poll_result watch_call(struct poller *poller)
{
	struct bound_worker *worker = container_of(poller, struct bound_worker, poller);
	uint64_t now_ns = reactor_now_ns();

	if (!bound_worker_is_busy(worker))
		return POLL_DONE;
	if (now_ns < worker->yielded_ns + YIELD_PERIOD_NS)
		return POLL_WAITING;
	if (now_ns < worker->started_ns + EVICT_AFTER_NS && may_yield()) {
		yield_to(worker, monotonic_ns());
		return POLL_WAITING;
	}
	if (change_state(worker, BOUND_BUSY, BOUND_LEAVING)) {
		bar(worker);
		workqueue_post(&worker->manager, &worker->eviction, evict);
	}
	return POLL_DONE;
}

static void invite(struct bound_worker *worker)
{
	if (reactor_now_ns() >= worker->barred_until_ns && workqueue_is_idle(&worker->manager) &&
	    change_state(worker, BOUND_ABSENT, BOUND_ARRIVING))
		workqueue_post(&worker->manager, &worker->start, start_thread);
}

bool bound_worker_start(struct bound_worker *worker, struct blocking_call *call,
			const struct blocking_ops *ops)
{
	if (!change_state(worker, BOUND_IDLE, BOUND_BUSY))
		return false;
	blocking_call_init(call, ops);
	worker->call = call;
	worker->started_ns = monotonic_ns();
	sem_post(&worker->woken);
	yield_to(worker, worker->started_ns);
	if (bound_worker_is_busy(worker))
		poller_wake(&worker->poller);
	return true;
}

bool bound_worker_offer(struct bound_worker *worker, struct blocking_call *call,
			const struct blocking_ops *ops)
{
	bool steady = reactor_now_ns() - worker->offered_ns < STEADY_NS;

	worker->offered_ns = reactor_now_ns();
	if (!may_yield())
		return false;
	if (bound_worker_start(worker, call, ops))
		return true;
	if (steady)
		invite(worker);
	return false;
}

void bound_worker_stop(struct bound_worker *worker)
{
	poller_cancel(&worker->poller);
}

/* ---- Control ---- */

void bound_worker_init(struct bound_worker *worker, unsigned reactor,
		       const struct bound_hooks *hooks)
{
	worker->hooks = hooks;
	worker->reactor = reactor;
	worker->poller.poll = watch_call;
	sem_init(&worker->woken, 0, 0);
	pthread_mutex_init(&worker->lock, NULL);
}

void bound_worker_destroy(struct bound_worker *worker)
{
	workqueue_drain(&worker->manager);
	/* Beside a real-time reactor it might never run again. */
	for (unsigned round = 0; worker->state != BOUND_ABSENT; control_pause(&round))
		unbind(worker);
	sem_destroy(&worker->woken);
	pthread_mutex_destroy(&worker->lock);
}
