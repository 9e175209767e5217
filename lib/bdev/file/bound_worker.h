/*
 * A worker thread that is bound to a reactor's core for as long as it has steady work. The reactor
 * yields to it, so a short call that may block costs two context switches and needs no other core.
 * If the call does block, the kernel gives the core straight back to the reactor.
 */
#pragma once

#include <pthread.h>

#include "vscsi/bdev/blocking.h"

enum bound_state {
	BOUND_ABSENT,
	BOUND_IDLE,
	BOUND_BUSY,    /* with a call, or with moving to the core */
	BOUND_EVICTED, /* still busy, but on the other workers' cores */
};

/* All private. */
struct bound_worker {
	_Atomic enum bound_state state;
	struct blocking_call *_Atomic call;
	sem_t woken;

	/* The reactor's. */
	struct poller poller;
	uint64_t offered_ns, started_ns, yielded_ns;
	uint64_t barred_until_ns;

	unsigned reactor;
	struct workqueue host, evictor;
	struct message stay, eviction;
	pthread_mutex_t lock;
	pid_t tid; /* under the lock; 0 unless it is bound */
};

void bound_worker_init(struct bound_worker *worker, unsigned reactor);

/*
 * On the reactor. Starts the call, which should need no more of the core than a
 * neighbour can wait for. False if it cannot now, and the caller must use a workqueue.
 */
bool bound_worker_offer(struct bound_worker *worker, struct blocking_call *call,
			const struct blocking_ops *ops);

void bound_worker_stop(struct bound_worker *worker);	/* on the reactor, after the last offer */
void bound_worker_destroy(struct bound_worker *worker); /* Control, waits */
