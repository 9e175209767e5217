/* The control lock, and routines that run under it. */
#include <pthread.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "vscsi/reactor.h"

#define FIRST_PAUSE_US	20
#define PAUSE_DOUBLINGS 9 /* to 10 ms */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void control_lock(void)
{
	pthread_mutex_lock(&lock);
}

void control_unlock(void)
{
	pthread_mutex_unlock(&lock);
}

void control_pause(unsigned *round)
{
	control_unlock();
	usleep(FIRST_PAUSE_US << *round);
	control_lock();
	*round += *round < PAUSE_DOUBLINGS;
}

struct routine {
	pthread_t thread;
	pthread_cond_t stop_requested;
	bool stopping;
	unsigned period_ms;
	void (*run)(void *);
	void *arg;
};

static void *repeat(void *arg)
{
	struct routine *routine = arg;

	control_lock();
	while (!routine->stopping) {
		uint64_t due_ns = monotonic_ns() + routine->period_ms * NS_PER_MS;
		struct timespec due = { due_ns / NS_PER_S, due_ns % NS_PER_S };

		if (pthread_cond_timedwait(&routine->stop_requested, &lock, &due) &&
		    !routine->stopping)
			routine->run(routine->arg);
	}
	control_unlock();
	return NULL;
}

struct routine *routine_start(const char *name, unsigned period_ms, void (*run)(void *), void *arg)
{
	struct routine *routine = xalloc(sizeof(*routine));
	pthread_condattr_t attributes;

	*routine = (struct routine){ .period_ms = period_ms, .run = run, .arg = arg };
	pthread_condattr_init(&attributes);
	pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
	pthread_cond_init(&routine->stop_requested, &attributes);
	if (pthread_create(&routine->thread, NULL, repeat, routine)) {
		free(routine);
		return NULL;
	}
	pthread_setname_np(routine->thread, name);
	return routine;
}

void routine_stop(struct routine *routine)
{
	routine->stopping = true;
	pthread_cond_signal(&routine->stop_requested);
	control_unlock();
	pthread_join(routine->thread, NULL);
	control_lock();
	pthread_cond_destroy(&routine->stop_requested);
	free(routine);
}
