/* A reactor's pass over its messages, timers, sources and pollers, and its sleep. */
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "loop.h"

#define IDLE_CHECKS_PER_PASS 4
#define FEW_IDLE_SOURCES     32
#define KICK_CHECK_NS	     4000
#define WAKE_EVENTS	     32

/* With more in a pass, the first requests would wait for the doorbell, and leave the cache. */
#define BATCHES_PER_PASS 2
#define SOURCE_LOOKAHEAD 4

_Thread_local struct reactor_local reactor_local;
static _Thread_local struct reactor *self;

bool reactor_signal(int eventfd)
{
	bool interrupted;

	counter_add(&self->signalling, 1);
	/* The C library's write() is a cancellation point, which costs two atomic operations. */
	interrupted = syscall(SYS_write, eventfd, &(eventfd_t){ 1 }, sizeof(eventfd_t)) < 0 &&
		      errno == EINTR;
	counter_add(&self->signalling, 1);
	return !interrupted;
}

/* ---- Sources ---- */

static void leave_idle_list(struct source *source)
{
	if (self->next_idle == source)
		self->next_idle = TAILQ_NEXT(source, link);
	TAILQ_REMOVE(&self->idle_sources, source, link);
	self->idle_count--;
}

static void leave_active_list(struct source *source)
{
	if (self->next_active == source)
		self->next_active = TAILQ_NEXT(source, link);
	TAILQ_REMOVE(&self->active_sources, source, link);
}

static void join_active_list(struct source *source)
{
	source->active = true;
	source->ops->set_armed(source, false);
	TAILQ_INSERT_TAIL(&self->active_sources, source, link);
}

void source_add(struct source *source)
{
	/* Edge-triggered, so that nobody has to read the eventfd. */
	struct epoll_event event = { .events = EPOLLIN | EPOLLET, .data.ptr = source };

	if (source->eventfd >= 0 &&
	    epoll_ctl(self->epoll_fd, EPOLL_CTL_ADD, source->eventfd, &event)) {
		log_warning(
			"reactor on core %u cannot wait for kicks (%m), so it will keep polling",
			self->cpu);
		source->eventfd = -1;
	}
	source->last_work_ns = reactor_now_ns();
	join_active_list(source);
}

void source_remove(struct source *source)
{
	if (source->eventfd >= 0)
		epoll_ctl(self->epoll_fd, EPOLL_CTL_DEL, source->eventfd, NULL);
	if (source->active)
		leave_active_list(source);
	else
		leave_idle_list(source);
}

void source_activate(struct source *source)
{
	source->last_work_ns = reactor_now_ns();
	if (!source->active) {
		leave_idle_list(source);
		join_active_list(source);
	}
}

static inline bool has_idled(const struct source *source)
{
	return reactor_now_ns() - source->last_work_ns > self->idle_after_ns &&
	       source->eventfd >= 0;
}

static void deactivate(struct source *source)
{
	leave_active_list(source);
	TAILQ_INSERT_TAIL(&self->idle_sources, source, link);
	self->idle_count++;
	source->active = false;
	if (self->always_poll)
		return;
	source->ops->set_armed(source, true);
	/* Work that came just before the arming was not announced. */
	if (source->ops->has_work(source))
		source_activate(source);
}

static inline void run_stages(struct source *const *sources, unsigned count)
{
	for (unsigned stage = 0; stage < SOURCE_STAGES; stage++)
		for (unsigned i = 0; i < count; i++)
			sources[i]->ops->stages[stage](sources[i]);
}

void source_serve(struct source *source)
{
	if (source->ops->poll(source))
		run_stages(&source, 1);
}

/* Returns the next one. */
static inline const struct source *prefetch_source(const struct source *source)
{
	for (unsigned i = 0; i < ARRAY_SIZE(source->polled); i++)
		prefetch_to_read(source->polled[i]);
	return TAILQ_NEXT(source, link);
}

/* Polls from `next_active` on, until there is a batch of work. Returns how many sources have it. */
static inline unsigned gather_batch(struct source **batch)
{
	struct source *source = self->next_active;
	const struct source *ahead = TAILQ_NEXT(source, link);
	unsigned count = 0;

	for (unsigned i = 1; ahead && i < SOURCE_LOOKAHEAD; i++)
		ahead = prefetch_source(ahead);
	for (unsigned pieces = 0; source && pieces < SOURCE_BATCH;) {
		struct source *next = TAILQ_NEXT(source, link);
		unsigned found;

		if (ahead)
			ahead = prefetch_source(ahead);
		found = source->ops->poll(source);
		if (found) {
			source->last_work_ns = reactor_now_ns();
			batch[count++] = source;
			pieces += found;
		} else if (unlikely(has_idled(source))) {
			deactivate(source);
		}
		source = next;
	}
	self->next_active = source;
	return count;
}

/* A round of all the active sources may take several passes. */
static bool poll_active_sources(void)
{
	unsigned batches = 0;

	if (!self->next_active)
		self->next_active = TAILQ_FIRST(&self->active_sources);
	while (self->next_active && batches < BATCHES_PER_PASS) {
		struct source *batch[SOURCE_BATCH];
		unsigned count = gather_batch(batch);

		if (!count)
			break;
		run_stages(batch, count);
		batches++;
	}
	counter_add(&self->source_batches, batches);
	return batches;
}

static void activate_kicked(const struct epoll_event *events, int count)
{
	for (int i = 0; i < count; i++) {
		struct source *source = events[i].data.ptr;

		if (source && source->ops->has_work(source))
			source_activate(source);
	}
}

static COLD void check_kicks(void)
{
	struct epoll_event events[WAKE_EVENTS];

	self->next_kick_check_ns = reactor_now_ns() + KICK_CHECK_NS;
	activate_kicked(events, (int)syscall(SYS_epoll_pwait, self->epoll_fd, events, WAKE_EVENTS,
					     0, NULL, 0));
}

/* A few rings cost less to read than a system call. Going round thousands would take too long. */
static void check_idle_sources(void)
{
	if (self->idle_count > FEW_IDLE_SOURCES && !self->always_poll) {
		if (reactor_now_ns() >= self->next_kick_check_ns)
			check_kicks();
		return;
	}
	if (!self->next_idle)
		self->next_idle = TAILQ_FIRST(&self->idle_sources);
	for (unsigned i = 0; i < IDLE_CHECKS_PER_PASS && self->next_idle; i++) {
		struct source *source = self->next_idle;

		self->next_idle = TAILQ_NEXT(source, link);
		if (source->ops->has_work(source))
			source_activate(source);
	}
}

/* ---- Pollers ---- */

void poller_schedule(struct poller *poller)
{
	poller->awake = true;
	if (!poller->listed)
		TAILQ_INSERT_TAIL(&self->pollers, poller, link);
	poller->listed = true;
}

void poller_cancel(struct poller *poller)
{
	if (poller->listed)
		TAILQ_REMOVE(&self->pollers, poller, link);
	poller->awake = poller->listed = false;
}

static bool run_pollers(void)
{
	uint64_t pass = ++self->pass;
	bool worked = false;

	for (struct poller *poller = TAILQ_FIRST(&self->pollers), *next; poller; poller = next) {
		if (likely(poller->last_pass != pass)) {
			enum poll_result result;

			poller->last_pass = pass;
			poller->awake = false;
			result = poller->poll(poller);
			poller->awake |= result != POLL_DONE;
			worked |= result != POLL_WAITING;
		}
		next = TAILQ_NEXT(poller, link); /* only now, as it may wake or cancel others */
		if (!poller->awake)
			poller_cancel(poller);
	}
	return worked;
}

/* ---- Timers ---- */

void timer_start(struct timer *timer, uint64_t due_ns)
{
	struct timer *earlier;

	timer_stop(timer);
	timer->running = true;
	/* Never due in this pass, so a timer that restarts itself cannot hold the reactor. */
	timer->due_ns = MAX(due_ns, reactor_now_ns() + 1);
	/* Search from the back, as a new timer is usually the last to expire. */
	TAILQ_FOREACH_REVERSE(earlier, &self->timers, timer_list, link) {
		if (earlier->due_ns <= timer->due_ns) {
			TAILQ_INSERT_AFTER(&self->timers, earlier, timer, link);
			return;
		}
	}
	TAILQ_INSERT_HEAD(&self->timers, timer, link);
}

void timer_stop(struct timer *timer)
{
	if (timer->running)
		TAILQ_REMOVE(&self->timers, timer, link);
	timer->running = false;
}

static bool run_timers(void)
{
	uint64_t now_ns = reactor_now_ns();
	struct timer *timer;
	bool worked = false;

	while ((timer = TAILQ_FIRST(&self->timers)) && timer->due_ns <= now_ns) {
		timer_stop(timer);
		timer->expire(timer);
		worked = true;
	}
	return worked;
}

/* ---- The loop ---- */

/* How long the reactor may sleep: -1 for ever, 0 not at all. */
static int allowed_sleep_ms(void)
{
	struct timer *timer = TAILQ_FIRST(&self->timers);
	uint64_t wait_ns;

	if (self->always_poll || !TAILQ_EMPTY(&self->active_sources) ||
	    !TAILQ_EMPTY(&self->pollers))
		return 0;
	if (!timer)
		return -1;
	wait_ns = MAX(timer->due_ns, reactor_now_ns()) - reactor_now_ns();
	/*
	 * epoll counts in ms. Rather than spin longer than for an idle source, let a timer be late.
	 */
	return MAX(MIN(wait_ns / NS_PER_MS, INT32_MAX), wait_ns > self->idle_after_ns);
}

static void sleep_until_woken(int timeout_ms)
{
	struct epoll_event events[WAKE_EVENTS];
	int count = 0;

	/* Pairs with reactor_post(): it sees the flag, or we see its message. */
	atomic_store(&self->asleep, true);
	if (mailbox_is_empty(&self->mailbox))
		count = epoll_wait(self->epoll_fd, events, WAKE_EVENTS, timeout_ms);
	atomic_store(&self->asleep, false);

	reactor_refresh_clock();
	activate_kicked(events, count);
}

static bool run_pass(void)
{
	bool worked = !mailbox_is_empty(&self->mailbox) && mailbox_run_all(&self->mailbox);

	worked |= run_timers();
	check_idle_sources();
	worked |= poll_active_sources();
	worked |= run_pollers();
	return worked;
}

void *reactor_loop(void *reactor)
{
	self = reactor;
	self->tid = gettid();
	reactor_local.index = self->index;
	reactor_local.is_reactor = true;
	reactor_refresh_clock();

	while (!self->stopping) {
		uint64_t start_ns = reactor_now_ns();
		bool worked = run_pass();
		int sleep_ms;

		reactor_refresh_clock();
		latency_settle();
		if (worked)
			counter_add(&self->busy_ns, reactor_now_ns() - start_ns);
		else if ((sleep_ms = allowed_sleep_ms()))
			sleep_until_woken(sleep_ms);
	}
	return NULL;
}
