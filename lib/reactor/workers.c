/* The threads that run workqueues. One always waits, so a reactor never has to start one. */
#include <semaphore.h>
#include <string.h>
#include <time.h>

#include "loop.h"

#define RETIRE_AFTER_S 2
#define STACK_BYTES    (8 * MiB) /* loading Ceph takes more than 512 KiB of it */

static struct mailbox ready; /* of workqueues that have work and no worker */
static sem_t ready_count;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* among workers only */
static struct message *taken;				 /* from `ready`, oldest first */
static unsigned waiting;

void workqueue_post(struct workqueue *workqueue, struct message *message,
		    void (*run)(struct message *))
{
	/* Counted first: once the message is in, it may run and its workqueue be freed. */
	bool was_idle = atomic_fetch_add(&workqueue->pending, 1) == 0;

	message->run = run;
	mailbox_put(&workqueue->mailbox, message);
	if (was_idle) {
		mailbox_put(&ready, &workqueue->ready);
		sem_post(&ready_count);
	}
}

static void run_until_idle(struct workqueue *workqueue)
{
	unsigned ran;

	do {
		ran = mailbox_run_all(&workqueue->mailbox);
		if (!ran)
			sched_yield(); /* a sender is between counting and putting */
	} while (atomic_fetch_sub(&workqueue->pending, ran) != ran);
	control_wake(workqueue);
}

void workqueue_drain(struct workqueue *workqueue)
{
	control_wait(workqueue, workqueue_is_idle(workqueue));
}

static void *work(void *unused);

/* With `lock` held. */
static int spawn(void)
{
	pthread_attr_t attributes;
	pthread_t thread;
	int rc;

	pthread_attr_init(&attributes);
	pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
	pthread_attr_setstacksize(&attributes, STACK_BYTES);
	rc = pthread_create(&thread, &attributes, work, NULL);
	pthread_attr_destroy(&attributes);
	waiting += rc == 0;
	return rc;
}

static struct workqueue *take_ready(void)
{
	struct message *first;

	pthread_mutex_lock(&lock);
	first = taken ? taken : mailbox_take_all(&ready);
	taken = first->next;
	if (--waiting == 0 && spawn())
		log_warning("cannot start another worker thread, so slow calls may wait for each "
			    "other");
	pthread_mutex_unlock(&lock);
	return container_of(first, struct workqueue, ready);
}

static bool retire_if_spare(void)
{
	bool spare;

	pthread_mutex_lock(&lock);
	spare = waiting > 1;
	waiting -= spare;
	pthread_mutex_unlock(&lock);
	return spare;
}

static void *work(void *unused)
{
	pthread_setname_np(pthread_self(), "worker");
	for (;;) {
		struct timespec deadline = { .tv_sec = time(NULL) + RETIRE_AFTER_S };

		if (sem_timedwait(&ready_count, &deadline) == 0) {
			run_until_idle(take_ready());
			assert(!control_is_held());
			pthread_mutex_lock(&lock);
			waiting++;
			pthread_mutex_unlock(&lock);
		} else if (retire_if_spare()) {
			return NULL;
		}
	}
}

int workers_start(struct error *error)
{
	static bool started;
	int rc;

	if (started)
		return 0;
	sem_init(&ready_count, 0, 0);
	pthread_mutex_lock(&lock);
	rc = spawn();
	pthread_mutex_unlock(&lock);
	started = rc == 0;
	return rc ? fail(error, rc, "Cannot start a worker thread: %s.", strerror(rc)) : 0;
}
