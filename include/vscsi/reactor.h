/*
 * The threads and the messages between them. Reactors are pinned, do all I/O, and never wait for
 * anything. All other threads may block: see control.h.
 */
#pragma once

#include <sched.h>
#include <semaphore.h>

#include "vscsi/control.h"

/* ---- Messages ---- */

/* Embedded in the operation that it carries, so that sending cannot fail. */
struct message {
	struct message *next;
	void (*run)(struct message *message);
};

struct mailbox {
	struct message *_Atomic newest;
};

/*
 * A workqueue runs its messages one at a time, in order, on a worker thread, without the control
 * lock. They may block for as long as they like: workers are added as needed, so one workqueue
 * never holds up another. A zeroed workqueue is ready for use.
 */
struct workqueue {
	struct mailbox mailbox;
	_Atomic unsigned pending;
	struct message ready;
};

/* From any thread. Never blocks. */
void workqueue_post(struct workqueue *workqueue, struct message *message,
		    void (*run)(struct message *));

static inline bool workqueue_is_idle(struct workqueue *workqueue)
{
	return atomic_load(&workqueue->pending) == 0;
}

/* Control, waits until it is idle. It may then be freed, if nobody will post to it again. */
void workqueue_drain(struct workqueue *workqueue);

/* ---- Reactors ---- */

#define MAX_REACTORS 256

struct reactor_options {
	unsigned count;
	const unsigned *cpus; /* one for each reactor */
	bool always_poll;
	unsigned poll_us; /* how long an idle source is polled; 0 for the default */
};

struct reactor_info {
	unsigned cpu;
	int numa_node; /* -1 if unknown */
	int tid;
	bool asleep;
	uint64_t busy_ns;
	uint64_t idle_ns; /* asleep, or polling and finding no work */
};

/* Also starts the workers. Reactors are known by their index, from 0. */
int reactors_start(const struct reactor_options *options, struct error *error);
void reactors_stop(void);
unsigned reactor_count(void);
void reactor_describe(unsigned reactor, struct reactor_info *info);
uint64_t reactor_source_batches(unsigned reactor); /* counts up while guests bring it work */

/* From any thread. Never blocks. Messages from one sender arrive in order. */
void reactor_post(unsigned reactor, struct message *message, void (*run)(struct message *));

struct waiter {
	struct message message;
	sem_t woken;
};

/* From any thread but a reactor. Returns once `run`, or work that it starts, wakes the waiter. */
void reactor_post_and_wait(unsigned reactor, struct waiter *waiter, void (*run)(struct message *));
void waiter_wake(struct waiter *waiter); /* it may be gone when this returns */

/*
 * From any thread but a reactor. Runs `run` between two passes and returns after it. This keeps
 * the control lock, as a reactor always answers at once. When reactors_call() returns, no reactor
 * is still inside code that it entered before the call.
 */
void reactor_call(unsigned reactor, void (*run)(void *), void *arg);
void reactors_call(void (*run)(void *), void *arg); /* on each in turn; `run` may be NULL */

/* ---- On a reactor ---- */

struct reactor_local {
	unsigned index;
	bool is_reactor;
	uint64_t now_ns;
};
extern _Thread_local struct reactor_local reactor_local;

/* From any thread. */
static inline bool on_reactor(void)
{
	return reactor_local.is_reactor;
}

static inline unsigned reactor_self(void)
{
	return reactor_local.index;
}

/* monotonic_ns() as of the start of this pass, or of the last refresh. */
static inline uint64_t reactor_now_ns(void)
{
	return reactor_local.now_ns;
}

static inline void reactor_refresh_clock(void)
{
	reactor_local.now_ns = monotonic_ns();
}

/*
 * Writes to an eventfd that another process shares, and so could fill and make blocking. Then this
 * returns false, within about 40 ms.
 */
bool reactor_signal(int eventfd);

/*
 * A pass runs messages, due timers, sources, and then pollers.
 *
 * A source brings new work from outside. It is polled in turn while it has had work lately.
 * After that it is armed, and looked at only now and then. The reactor sleeps when all its sources
 * are armed and no poller is awake.
 */
struct source;

#define SOURCE_STAGES 3
#define SOURCE_BATCH  16 /* pieces of work whose cache misses are worth overlapping */

struct source_ops {
	unsigned (*poll)(struct source *source); /* how many pieces of work it found */
	/*
	 * The stages process that work. Each prefetches what the next needs. Sources with little
	 * work go through the stages together, so that their cache misses overlap.
	 */
	void (*stages[SOURCE_STAGES])(struct source *source);
	bool (*has_work)(struct source *source); /* cheap, and changes nothing */
	/* While armed, new work must be announced by a write to the source's eventfd. */
	void (*set_armed)(struct source *source, bool armed);
};

struct source {
	const struct source_ops *ops;
	int eventfd; /* never read; -1 if there is none, and the source must be polled for ever */
	const void *polled[2]; /* what `poll` will read, to be prefetched; any address will do */
	/* private */
	bool active;
	uint64_t last_work_ns;
	TAILQ_ENTRY(source) link;
};

void source_add(struct source *source);
void source_remove(struct source *source);   /* not from a source's own callbacks */
void source_serve(struct source *source);    /* polls it once, now; from a message */
void source_activate(struct source *source); /* counts as work; not from a source's own callbacks */

/*
 * A poller finishes work that was staged: it rings a doorbell, reaps completions, or publishes
 * them. Once woken it runs in this pass (in the next, if it has already run in this one), and then
 * in every pass until it returns POLL_DONE without having been woken again.
 */
enum poll_result {
	POLL_DONE,     /* nothing is outstanding */
	POLL_WAITING,  /* nothing happened, but something is outstanding */
	POLL_PROGRESS, /* something happened, and more is outstanding */
};

struct poller {
	enum poll_result (*poll)(struct poller *poller);
	/* private; zero at first */
	bool awake;
	bool listed; /* while it is awake or running */
	uint64_t last_pass;
	TAILQ_ENTRY(poller) link;
};

void poller_schedule(struct poller *poller);

static inline void poller_wake(struct poller *poller)
{
	if (!poller->awake)
		poller_schedule(poller);
}

void poller_cancel(struct poller *poller); /* before it is freed; not from its own poll */

struct timer {
	void (*expire)(struct timer *timer);
	/* private; zero at first */
	bool running;
	uint64_t due_ns;
	TAILQ_ENTRY(timer) link;
};

void timer_start(struct timer *timer, uint64_t due_ns); /* restarts a running timer */
void timer_stop(struct timer *timer);
