/* The set of reactors: starting, stopping and addressing them. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "loop.h"

/* Far above the gaps in a busy guest's I/O, so such a guest never has to kick. */
#define DEFAULT_POLL_US 2000

#define WATCH_PERIOD_US 20000
#define INTERRUPTION	SIGURG

static struct reactor *reactors;
static unsigned count;
static pthread_t watchdog;
static _Atomic bool watching;

unsigned reactor_count(void)
{
	return count;
}

struct reactor *reactor_at(unsigned index)
{
	return &reactors[index];
}

void reactor_post(unsigned reactor, struct message *message, void (*run)(struct message *))
{
	struct reactor *to = &reactors[reactor];

	message->run = run;
	mailbox_put(&to->mailbox, message);
	if (atomic_load(&to->asleep))
		eventfd_write(to->wake_fd, 1);
}

void reactor_post_and_wait(unsigned reactor, struct waiter *waiter, void (*run)(struct message *))
{
	assert(!on_reactor());
	sem_init(&waiter->woken, 0, 0);
	reactor_post(reactor, &waiter->message, run);
	while (sem_wait(&waiter->woken))
		;
	sem_destroy(&waiter->woken);
}

void waiter_wake(struct waiter *waiter)
{
	sem_post(&waiter->woken);
}

struct call {
	struct waiter waiter;
	void (*run)(void *);
	void *arg;
};

static void run_call(struct message *message)
{
	struct call *call = container_of(message, struct call, waiter.message);

	if (call->run)
		call->run(call->arg);
	reactor_refresh_clock();
	latency_settle();
	waiter_wake(&call->waiter);
}

void reactor_call(unsigned reactor, void (*run)(void *), void *arg)
{
	struct call call = { .run = run, .arg = arg };

	reactor_post_and_wait(reactor, &call.waiter, run_call);
}

void reactors_call(void (*run)(void *), void *arg)
{
	for (unsigned i = 0; i < count; i++)
		reactor_call(i, run, arg);
}

void reactor_describe(unsigned reactor, struct reactor_info *info)
{
	struct reactor *of = &reactors[reactor];
	uint64_t busy_ns = counter_read(&of->busy_ns);

	*info = (struct reactor_info){
		.cpu = of->cpu,
		.numa_node = of->numa_node,
		.tid = of->tid,
		.asleep = atomic_load(&of->asleep),
		.busy_ns = busy_ns,
		.idle_ns = monotonic_ns() - of->started_ns - busy_ns,
	};
}

uint64_t reactor_source_batches(unsigned reactor)
{
	return counter_read(&reactors[reactor].source_batches);
}

static void do_nothing(int signal)
{
}

/*
 * Interrupts a reactor that is stuck in reactor_signal(). This cannot be a periodic task, because
 * the thread that holds the control lock may be waiting for that reactor.
 */
static void *watch(void *unused)
{
	pthread_setname_np(pthread_self(), "watchdog");
	sigaction(INTERRUPTION, &(struct sigaction){ .sa_handler = do_nothing }, NULL);
	while (watching) {
		usleep(WATCH_PERIOD_US);
		for (struct reactor *reactor = reactors; reactor < reactors + count; reactor++) {
			uint64_t signalling = counter_read(&reactor->signalling);

			if (signalling % 2 && signalling == reactor->watched_signalling)
				pthread_kill(reactor->thread, INTERRUPTION);
			reactor->watched_signalling = signalling;
		}
	}
	return NULL;
}

static void init_thread(void *reactor)
{
	sigset_t interruption;
	unsigned node;

	sigemptyset(&interruption);
	sigaddset(&interruption, INTERRUPTION);
	pthread_sigmask(SIG_UNBLOCK, &interruption, NULL);
	((struct reactor *)reactor)->numa_node = getcpu(NULL, &node) ? -1 : (int)node;
}

static int spawn_pinned(struct reactor *reactor)
{
	pthread_attr_t attributes;
	cpu_set_t cpus;
	char name[16];
	int rc;

	CPU_ZERO(&cpus);
	CPU_SET(reactor->cpu, &cpus);
	pthread_attr_init(&attributes);
	pthread_attr_setaffinity_np(&attributes, sizeof(cpus), &cpus);
	rc = pthread_create(&reactor->thread, &attributes, reactor_loop, reactor);
	pthread_attr_destroy(&attributes);
	if (rc == 0) {
		snprintf(name, sizeof(name), "reactor_%u", reactor->cpu % CPU_SETSIZE);
		pthread_setname_np(reactor->thread, name);
	}
	return rc;
}

static int start(struct reactor *reactor, struct error *error)
{
	struct epoll_event wake = { .events = EPOLLIN | EPOLLET };
	int rc;

	TAILQ_INIT(&reactor->active_sources);
	TAILQ_INIT(&reactor->idle_sources);
	TAILQ_INIT(&reactor->pollers);
	TAILQ_INIT(&reactor->timers);
	reactor->pass = 1;
	reactor->latency.shape = HISTOGRAM_USUAL_SHAPE;
	reactor->latency.buckets = reactor->buckets;
	reactor->started_ns = monotonic_ns();
	reactor->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	reactor->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	rc = epoll_ctl(reactor->epoll_fd, EPOLL_CTL_ADD, reactor->wake_fd, &wake)
		     ? errno
		     : spawn_pinned(reactor);
	if (rc) {
		close(reactor->epoll_fd);
		close(reactor->wake_fd);
		return fail(error, rc, "Cannot start a reactor on core %u: %s.", reactor->cpu,
			    strerror(rc));
	}
	reactor_call(reactor->index, init_thread, reactor);
	return 0;
}

int reactors_start(const struct reactor_options *options, struct error *error)
{
	int rc;

	if (options->count == 0 || options->count > MAX_REACTORS)
		return fail(error, EINVAL, "There must be 1 to %d reactors, not %u.", MAX_REACTORS,
			    options->count);
	rc = workers_start(error);
	if (rc)
		return rc;

	reactors = xalloc(options->count * sizeof(*reactors));
	for (count = 0; count < options->count; count++) {
		reactors[count].index = count;
		reactors[count].cpu = options->cpus[count];
		reactors[count].always_poll = options->always_poll;
		reactors[count].idle_after_ns = (options->poll_us ?: DEFAULT_POLL_US) * NS_PER_US;
		rc = start(&reactors[count], error);
		if (rc) {
			reactors_stop();
			return rc;
		}
	}
	watching = true;
	rc = pthread_create(&watchdog, NULL, watch, NULL);
	if (rc) {
		watching = false;
		reactors_stop();
		return fail(error, rc, "Cannot start a thread: %s.", strerror(rc));
	}
	return 0;
}

static void leave_loop(void *reactor)
{
	((struct reactor *)reactor)->stopping = true;
}

void reactors_stop(void)
{
	if (atomic_exchange(&watching, false))
		pthread_join(watchdog, NULL);
	for (unsigned i = 0; i < count; i++) {
		reactor_call(i, leave_loop, &reactors[i]);
		pthread_join(reactors[i].thread, NULL);
		close(reactors[i].epoll_fd);
		close(reactors[i].wake_fd);
	}
	free(reactors);
	reactors = NULL;
	count = 0;
}
