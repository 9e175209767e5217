/*
 * The control lock, and how to wait and keep objects alive under it.
 *
 * Every thread but the reactors runs plain blocking code under this one lock, which guards all
 * registries and object lifetimes. A function marked "Control" needs the lock held. One marked
 * "Control, waits" also releases it for a while. When such a function returns, anything may have
 * changed, and an object may have been freed unless the caller holds a reference to it.
 *
 * All builds but the release build assert these rules.
 */
#pragma once

#include <assert.h>

#include "vscsi/util.h"

/* ---- The lock ---- */

void control_lock(void); /* never on a reactor */
void control_unlock(void);

bool control_is_held(void);  /* by this thread */
bool control_may_wait(void); /* it is held, and this is not inside WITHOUT_WAITING() */

/* Control, waits. Runs a blocking statement with the lock released. */
#define WITHOUT_CONTROL_LOCK(...)                                                                  \
	do {                                                                                       \
		control_unlock();                                                                  \
		__VA_ARGS__;                                                                       \
		control_lock();                                                                    \
	} while (0)

/* Control. Runs a statement that must not release the lock, such as a hook called from a loop. */
#define WITHOUT_WAITING(...)                                                                       \
	do {                                                                                       \
		control_forbid_waits();                                                            \
		__VA_ARGS__;                                                                       \
		control_permit_waits();                                                            \
	} while (0)

void control_forbid_waits(void);
void control_permit_waits(void);

/* ---- Waiting ---- */

#define NO_DEADLINE UINT64_MAX

/*
 * Control, waits. Sleeps until `condition` holds. Whoever makes it true must then call
 * control_wake() with the same `key`, which is by custom the address of what changed. There is no
 * time-out, because nothing may be freed while a device can still use it.
 */
#define control_wait(key, condition) ((void)control_wait_deadline(key, condition, NO_DEADLINE))

/*
 * The same, but gives up when monotonic_ns() reaches `deadline_ns`. Returns the condition, which
 * must not itself depend on the time.
 */
#define control_wait_deadline(key, condition, deadline_ns)                                         \
	({                                                                                         \
		struct control_waiter waiter_ = control_wait_begin(key, deadline_ns);              \
		bool met_;                                                                         \
                                                                                                   \
		while (!(met_ = (condition)) && control_wait_sleep(&waiter_))                      \
			;                                                                          \
		control_wait_end(&waiter_, met_);                                                  \
		met_;                                                                              \
	})

/*
 * From any thread, a reactor too. Takes no lock, and makes a system call only if somebody waits.
 * `key` is never read, so it may point to an object that has been freed.
 */
void control_wake(const volatile void *key);

/*
 * Control, waits. Only for changes that nobody can announce: those made by a device or another
 * process, or by a reactor for each request. The interval grows from 20 us to 10 ms.
 */
#define control_poll_until(condition)                                                              \
	for (unsigned round_ = (assert(control_may_wait()), 0); !(condition);)                     \
	control_pause(&round_)

/* Control, waits. One step of such polling. `*round` starts at 0. */
void control_pause(unsigned *round);

void control_sleep_ms(unsigned ms); /* Control, waits */

/*
 * Control. Until monotonic_ns() reaches `end_ns`, this thread keeps the lock in control_wait(). It
 * is for short waits that a VM feels, which another thread's slow work must not lengthen. 0 ends
 * it.
 */
void control_keep_lock_until(uint64_t end_ns);

/* For the macros above. */
struct control_waiter {
	struct wait_bucket *bucket;
	uint64_t deadline_ns;
	uint32_t wakes_seen;
	bool unwoken; /* its last sleep ended without a control_wake() */
};

struct control_waiter control_wait_begin(const volatile void *key, uint64_t deadline_ns);
bool control_wait_sleep(struct control_waiter *waiter); /* false if the deadline has passed */
void control_wait_end(struct control_waiter *waiter, bool met);

/* ---- References ---- */

/*
 * Keeps an object alive while its user waits, or while a message about it is on its way. To free
 * the object, first make it impossible to find, and then call refcount_drain(). Starts zeroed.
 */
struct refcount {
	_Atomic unsigned count;
};

/* From any thread that knows the object to be alive, such as one that found it under the lock. */
static inline void refcount_get(struct refcount *refs)
{
	atomic_fetch_add(&refs->count, 1);
}

/*
 * From any thread. Returns whether that was the last reference. Unless the caller holds the
 * control lock, the object may be gone by then.
 */
bool refcount_put(struct refcount *refs);

static inline unsigned refcount_read(const struct refcount *refs)
{
	return atomic_load(&refs->count);
}

void refcount_drain(struct refcount *refs); /* Control, waits until there are none */

/* ---- Object locks ---- */

/*
 * Lets one thread at a time work on an object, even while that thread waits. Threads get the lock
 * in the order in which they asked, and only the next is woken. It does not keep the object alive.
 * Starts zeroed.
 */
struct object_lock {
	unsigned next_ticket;
	unsigned serving;
};

void object_lock(struct object_lock *lock);   /* Control, waits */
void object_unlock(struct object_lock *lock); /* Control */

/* Control */
static inline bool object_is_locked(const struct object_lock *lock)
{
	return lock->serving != lock->next_ticket;
}

/* ---- Periodic tasks ---- */

/*
 * Control. Calls `run` every `period_ms` under the control lock, on a thread of its own. Returns
 * NULL if the thread cannot be started.
 */
struct periodic *periodic_start(const char *name, unsigned period_ms, void (*run)(void *),
				void *arg);
void periodic_stop(struct periodic *periodic); /* Control, waits. Not from `run` itself. */
