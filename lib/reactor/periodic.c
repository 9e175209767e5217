/* Tasks that run at intervals under the control lock. */
#include <pthread.h>
#include <stdlib.h>

#include "vscsi/control.h"

struct periodic {
	pthread_t thread;
	bool stopping;
	uint64_t period_ns;
	void (*run)(void *);
	void *arg;
};

static void *repeat(void *arg)
{
	struct periodic *periodic = arg;

	control_lock();
	while (!control_wait_deadline(periodic, periodic->stopping,
				      monotonic_ns() + periodic->period_ns))
		periodic->run(periodic->arg);
	control_unlock();
	return NULL;
}

struct periodic *periodic_start(const char *name, unsigned period_ms, void (*run)(void *),
				void *arg)
{
	struct periodic *periodic = xalloc(sizeof(*periodic));

	assert(control_is_held());
	*periodic = (struct periodic){ .period_ns = period_ms * NS_PER_MS, .run = run, .arg = arg };
	if (pthread_create(&periodic->thread, NULL, repeat, periodic)) {
		free(periodic);
		return NULL;
	}
	pthread_setname_np(periodic->thread, name);
	return periodic;
}

void periodic_stop(struct periodic *periodic)
{
	assert(!pthread_equal(periodic->thread, pthread_self()));
	periodic->stopping = true;
	control_wake(periodic);
	WITHOUT_CONTROL_LOCK(pthread_join(periodic->thread, NULL));
	free(periodic);
}
