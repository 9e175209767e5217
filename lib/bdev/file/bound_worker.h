/*
 * A worker thread that is bound to a reactor's core for as long as it has steady work. The reactor
 * yields to it, so a short call that may block costs two context switches and needs no other core.
 * If the call does block, the kernel gives the core straight back to the reactor.
 */
#pragma once

#include <pthread.h>

#include "vscsi/bdev/blocking.h"

struct bound_worker;

/* Each stay has a new thread, which runs these away from the reactor's core. */
struct bound_hooks {
	bool (*arrive)(struct bound_worker *worker); /* false if it cannot stay */
	void (*depart)(struct bound_worker *worker);
};

enum bound_state {
	BOUND_ABSENT,
	BOUND_ARRIVING,
	BOUND_IDLE,
	BOUND_BUSY,
	BOUND_LEAVING, /* it may still be in its last call */
};

/* All private. */
struct bound_worker {
	_Atomic enum bound_state state;
	struct blocking_call *_Atomic call;
	sem_t woken;

	/* The reactor's. */
	struct poller poller;
	uint64_t offered_ns, started_ns, yielded_ns;

	unsigned reactor;
	const struct bound_hooks *hooks;
	_Atomic uint64_t barred_until_ns;
	struct workqueue manager; /* starts and evicts it */
	struct message start, eviction;
	pthread_mutex_t lock;
	pid_t tid; /* under the lock; 0 unless it may be bound */
};

/* `hooks` may be NULL. */
void bound_worker_init(struct bound_worker *worker, unsigned reactor,
		       const struct bound_hooks *hooks);
void bound_worker_destroy(struct bound_worker *worker); /* Control, waits */

/* ---- On the reactor ---- */

/*
 * Starts the call, which should need no more of the core than a neighbour can wait for. False if
 * the worker cannot take it now.
 */
bool bound_worker_offer(struct bound_worker *worker, struct blocking_call *call,
			const struct blocking_ops *ops);

/* For a call that only this thread can make. False unless the worker is there, and idle. */
bool bound_worker_start(struct bound_worker *worker, struct blocking_call *call,
			const struct blocking_ops *ops);

static inline bool bound_worker_is_busy(struct bound_worker *worker)
{
	return worker->state == BOUND_BUSY;
}

void bound_worker_stop(struct bound_worker *worker); /* after the last call has been started */
