/* One reactor, shared between its loop and the code that starts and addresses it. */
#pragma once

#include <pthread.h>

#include "mailbox.h"
#include "vscsi/latency.h"

TAILQ_HEAD(source_list, source);
TAILQ_HEAD(poller_list, poller);
TAILQ_HEAD(timer_list, timer);

struct reactor {
	/* Constant while it runs. */
	unsigned index;
	unsigned cpu;
	int numa_node;
	int tid;
	int epoll_fd;
	int wake_fd;
	bool always_poll;
	uint64_t idle_after_ns;
	pthread_t thread;
	uint64_t started_ns;

	/* Shared with senders. */
	alignas(CACHE_LINE) struct mailbox mailbox;
	_Atomic bool asleep;

	/* Its own. */
	alignas(CACHE_LINE) struct source_list active_sources;
	struct source_list idle_sources;
	struct source *next_active; /* the next to poll; NULL between two rounds */
	struct source *next_idle;   /* the next to check */
	unsigned idle_count;
	uint64_t next_kick_check_ns;
	struct poller_list pollers;
	struct timer_list timers; /* soonest first */
	uint64_t pass;
	bool stopping;
	counter_t busy_ns;
	counter_t source_batches;
	counter_t signalling; /* odd while it is in reactor_signal() */
	struct latency latency;
	counter_t buckets[HISTOGRAM_USUAL_LENGTH];

	uint64_t watched_signalling; /* the watchdog's */
};

struct reactor *reactor_at(unsigned index);
void *reactor_loop(void *reactor);

/* Makes sure that a worker thread is waiting for workqueues. */
int workers_start(struct error *error);
