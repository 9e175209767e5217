/* The control lock, and waiting under it. */
#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "vscsi/reactor.h"

#define FIRST_PAUSE_US	20
#define PAUSE_DOUBLINGS 9 /* to 10 ms */

#define LOG2_BUCKETS 10
/* A waiter also checks this often, so that a forgotten control_wake() cannot hang the daemon. */
#define RECHECK_NS NS_PER_S
/* How long a thread may be held up between making a change and announcing it. */
#define LATE_WAKE_NS (3 * NS_PER_S)

/* ---- The lock ---- */

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local bool held;
static _Thread_local unsigned waits_forbidden;
static _Thread_local uint64_t keep_lock_until_ns;

bool control_is_held(void)
{
	return held;
}

bool control_may_wait(void)
{
	return held && !waits_forbidden;
}

void control_lock(void)
{
	assert(!on_reactor());
	assert(!control_is_held());
	pthread_mutex_lock(&mutex);
	held = true;
}

void control_unlock(void)
{
	assert(control_may_wait());
	held = false;
	pthread_mutex_unlock(&mutex);
}

void control_forbid_waits(void)
{
	assert(control_is_held());
	waits_forbidden++;
}

void control_permit_waits(void)
{
	waits_forbidden--;
}

/* ---- Waiting ---- */

/*
 * Keys are hashed to futexes that are never freed. So a wake-up reaches only the threads that wait
 * for that key, or for the rare other key in its bucket, and does not touch the object.
 */
static struct wait_bucket {
	_Atomic uint32_t wakes; /* the futex */
	_Atomic uint32_t waiters;
} buckets[1 << LOG2_BUCKETS];

static struct wait_bucket *bucket_of(const volatile void *key)
{
	/* Fibonacci hashing */
	return &buckets[(uintptr_t)key * UINT64_C(0x9e3779b97f4a7c15) >> (64 - LOG2_BUCKETS)];
}

void control_wake(const volatile void *key)
{
	struct wait_bucket *bucket = bucket_of(key);

	/* Pairs with control_wait_begin(): we see the waiter, or it sees the caller's change. */
	atomic_thread_fence(memory_order_seq_cst);
	if (!atomic_load(&bucket->waiters))
		return;
	atomic_fetch_add(&bucket->wakes, 1);
	syscall(SYS_futex, &bucket->wakes, FUTEX_WAKE_PRIVATE, INT_MAX);
}

static bool was_woken(const struct control_waiter *waiter)
{
	return atomic_load(&waiter->bucket->wakes) != waiter->wakes_seen;
}

/* Returns whether it was woken. */
static bool sleep_until(const struct control_waiter *waiter, uint64_t end_ns)
{
	struct timespec end = { end_ns / NS_PER_S, end_ns % NS_PER_S };

	while (!was_woken(waiter) && monotonic_ns() < end_ns)
		syscall(SYS_futex, &waiter->bucket->wakes, FUTEX_WAIT_BITSET_PRIVATE,
			waiter->wakes_seen, &end, NULL, FUTEX_BITSET_MATCH_ANY);
	return was_woken(waiter);
}

struct control_waiter control_wait_begin(const volatile void *key, uint64_t deadline_ns)
{
	struct wait_bucket *bucket = bucket_of(key);

	assert(control_may_wait());
	atomic_fetch_add(&bucket->waiters, 1);
	return (struct control_waiter){ .bucket = bucket,
					.deadline_ns = deadline_ns,
					.wakes_seen = atomic_load(&bucket->wakes) };
}

bool control_wait_sleep(struct control_waiter *waiter)
{
	uint64_t now_ns = monotonic_ns(), recheck_ns = now_ns + RECHECK_NS;
	uint32_t wakes;

	if (now_ns >= waiter->deadline_ns)
		return false;
	if (now_ns < keep_lock_until_ns)
		sleep_until(waiter, MIN(waiter->deadline_ns, keep_lock_until_ns));
	else
		WITHOUT_CONTROL_LOCK(sleep_until(waiter, MIN(waiter->deadline_ns, recheck_ns)));
	wakes = atomic_load(&waiter->bucket->wakes);
	waiter->unwoken = wakes == waiter->wakes_seen;
	waiter->wakes_seen = wakes;
	return true;
}

void control_wait_end(struct control_waiter *waiter, bool met)
{
#ifndef NDEBUG
	bool wake_was_forgotten =
		met && waiter->unwoken && !sleep_until(waiter, monotonic_ns() + LATE_WAKE_NS);

	assert(!wake_was_forgotten);
#endif
	atomic_fetch_sub(&waiter->bucket->waiters, 1);
}

void control_pause(unsigned *round)
{
	WITHOUT_CONTROL_LOCK(usleep(FIRST_PAUSE_US << *round));
	*round += *round < PAUSE_DOUBLINGS;
}

void control_sleep_ms(unsigned ms)
{
	control_wait_deadline(NULL, false, monotonic_ns() + ms * NS_PER_MS);
}

void control_keep_lock_until(uint64_t end_ns)
{
	keep_lock_until_ns = end_ns;
}

/* ---- References ---- */

bool refcount_put(struct refcount *refs)
{
	unsigned before = atomic_fetch_sub(&refs->count, 1);

	assert(before > 0);
	if (before == 1)
		control_wake(refs);
	return before == 1;
}

void refcount_drain(struct refcount *refs)
{
	control_wait(refs, refcount_read(refs) == 0);
}

/* ---- Object locks ---- */

/* Each ticket has its own key, so that an unlock does not wake the whole queue. */
static const void *key_of_ticket(const struct object_lock *lock, unsigned ticket)
{
	return (const void *)((uintptr_t)lock + ticket);
}

void object_lock(struct object_lock *lock)
{
	unsigned ticket = lock->next_ticket++;

	control_wait(key_of_ticket(lock, ticket), lock->serving == ticket);
}

void object_unlock(struct object_lock *lock)
{
	assert(control_is_held());
	assert(object_is_locked(lock));
	control_wake(key_of_ticket(lock, ++lock->serving));
}
