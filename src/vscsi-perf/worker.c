/* The threads that drive the streams. */
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "run.h"

#define WAKE_EVENTS 64

/* So that a companion never waits long for its turn. */
#define MOST_REAPED_BESIDE_COMPANION 16

/* ---- On a worker ---- */

static void end_busy_spell(struct worker *worker)
{
	if (worker->busy_since_ns)
		worker->busy_ns += monotonic_ns() - worker->busy_since_ns;
	worker->busy_since_ns = 0;
}

static void enter(struct worker *worker, enum phase phase)
{
	end_busy_spell(worker);
	if (phase == PHASE_DRAIN)
		worker->busy_share =
			(double)worker->busy_ns / MAX(monotonic_ns() - worker->phase_start_ns, 1);
	for (unsigned i = 0; i < worker->stream_count; i++)
		stream_enter(worker->streams[i], phase);
	worker->phase = phase;
	worker->phase_start_ns = monotonic_ns();
	worker->busy_ns = 0;
}

static void begin_busy_spell(struct worker *worker, uint64_t now_ns)
{
	worker->busy_since_ns = worker->busy_since_ns ?: now_ns;
}

static void poll_companion(struct worker *worker)
{
	uint64_t now_ns = monotonic_ns();

	if (worker->companion->poll(now_ns)) {
		begin_busy_spell(worker, now_ns);
	} else if (worker->busy_since_ns) {
		worker->busy_ns += now_ns - worker->busy_since_ns;
		worker->busy_since_ns = 0;
	}
}

static enum stream_result poll_streams(struct worker *worker)
{
	enum stream_result pass = STREAM_IDLE;

	for (unsigned i = 0; i < worker->stream_count; i++) {
		uint64_t now_ns;
		enum stream_result result =
			stream_poll(worker->streams[i], &now_ns, &worker->error);

		if (unlikely(result == STREAM_FAILED)) {
			worker->failed_vm = worker->streams[i]->vm;
			return result;
		}
		if (result == STREAM_IDLE)
			continue;
		pass = result;
		begin_busy_spell(worker, now_ns);
		if (worker->companion)
			poll_companion(worker);
	}
	if (worker->companion && pass == STREAM_IDLE) {
		end_busy_spell(worker);
		poll_companion(worker);
	}
	return pass;
}

static bool is_finished(const struct worker *worker)
{
	for (unsigned i = 0; i < worker->stream_count; i++)
		if (!stream_is_finished(worker->streams[i]))
			return false;
	return true;
}

static void sleep_until_interrupt(struct worker *worker)
{
	struct epoll_event events[WAKE_EVENTS];
	uint64_t due_ns = UINT64_MAX, now_ns = monotonic_ns(), wait_ns;

	/* The back end completes and then reads our event index; we do the reverse. */
	atomic_thread_fence(memory_order_seq_cst);
	for (unsigned i = 0; i < worker->stream_count; i++) {
		if (frontend_poll(worker->streams[i]->queue))
			return;
		due_ns = MIN(due_ns, stream_due_ns(worker->streams[i]));
	}
	wait_ns = MAX(due_ns, now_ns) - now_ns;
	epoll_pwait2(worker->epoll_fd, events, WAKE_EVENTS,
		     due_ns == UINT64_MAX
			     ? NULL
			     : &(struct timespec){ wait_ns / NS_PER_S, wait_ns % NS_PER_S },
		     NULL);
}

static void drive(struct worker *worker)
{
	bool sleeps = worker->run->options->completion == COMPLETION_SLEEP;
	enum phase phase;

	enter(worker, worker->phase);
	while ((phase = atomic_load(&worker->run->phase)) != PHASE_ABORT) {
		enum stream_result result;

		/* A worker that was kept from running still goes through every phase. */
		while (unlikely(worker->phase < phase))
			enter(worker, worker->phase + 1);
		result = poll_streams(worker);
		if (result == STREAM_WORKED)
			continue;
		if (result == STREAM_FAILED || is_finished(worker))
			return;
		end_busy_spell(worker);
		if (sleeps)
			sleep_until_interrupt(worker);
	}
}

static void *worker_main(void *arg)
{
	struct worker *worker = arg;

	/* By default a timer may be 50 us late, which is a whole interval at 20,000 IOPS. */
	prctl(PR_SET_TIMERSLACK, 1);
	if (worker->companion)
		worker->companion->begin();
	drive(worker);
	if (worker->companion)
		worker->companion->end();
	atomic_store(&worker->ended, true);
	eventfd_write(worker->run->ended_fd, 1);
	return NULL;
}

/* ---- On the main thread ---- */

static int watch(const struct worker *worker, int fd)
{
	return epoll_ctl(worker->epoll_fd, EPOLL_CTL_ADD, fd,
			 &(struct epoll_event){ .events = EPOLLIN | EPOLLET });
}

/* Only a worker that sleeps: a watched eventfd costs the back end more to signal. */
static int watch_interrupts(struct worker *worker, struct error *error)
{
	int result;

	worker->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	result = watch(worker, worker->run->phase_fd);
	for (unsigned i = 0; !result && i < worker->stream_count; i++)
		result = watch(worker, worker->streams[i]->queue->call_fd);
	return result ? fail(error, EIO, "cannot wait for interrupts: %m") : 0;
}

static int next_cpu(const cpu_set_t *cpus, int cpu)
{
	if (!CPU_COUNT(cpus))
		return -1;
	do
		cpu = (cpu + 1) % CPU_SETSIZE;
	while (!CPU_ISSET(cpu, cpus));
	return cpu;
}

int workers_create(struct run *run, struct error *error)
{
	const struct options *options = run->options;
	const struct vm *vms_end = run->vms + options->socket_count;
	unsigned stream_count = 0, turn = 0;
	int cpu = -1, result = 0;

	for (const struct vm *vm = run->vms; vm < vms_end; vm++)
		stream_count += vm->stream_count;
	run->worker_count = MIN(options->threads, stream_count);
	if (!run->worker_count)
		return 0;
	run->workers = xalloc(run->worker_count * sizeof(*run->workers));
	for (unsigned i = 0; i < run->worker_count; i++) {
		run->workers[i].run = run;
		run->workers[i].streams = xalloc(stream_count * sizeof(struct stream *));
		run->workers[i].cpu = cpu = next_cpu(&options->cpus, cpu);
		run->workers[i].epoll_fd = -1;
	}
	run->workers[0].companion = run->companion;
	for (const struct vm *vm = run->vms; vm < vms_end; vm++) {
		for (unsigned i = 0; i < vm->stream_count; i++) {
			struct worker *worker = &run->workers[turn++ % run->worker_count];

			worker->streams[worker->stream_count++] = &vm->streams[i];
			if (worker->companion)
				vm->streams[i].most_reaped = MOST_REAPED_BESIDE_COMPANION;
		}
	}
	for (unsigned i = 0; options->completion == COMPLETION_SLEEP && i < run->worker_count; i++)
		result = result ?: watch_interrupts(&run->workers[i], error);
	return result;
}

void workers_free(struct run *run)
{
	for (unsigned i = 0; i < run->worker_count; i++) {
		if (run->workers[i].epoll_fd >= 0)
			close(run->workers[i].epoll_fd);
		free(run->workers[i].streams);
	}
	free(run->workers);
}

static int start(struct worker *worker, struct error *error)
{
	pthread_attr_t attributes;
	cpu_set_t cpus;
	int errnum;

	pthread_attr_init(&attributes);
	if (worker->cpu >= 0) {
		CPU_ZERO(&cpus);
		CPU_SET(worker->cpu, &cpus);
		pthread_attr_setaffinity_np(&attributes, sizeof(cpus), &cpus);
	}
	errnum = pthread_create(&worker->thread, &attributes, worker_main, worker);
	pthread_attr_destroy(&attributes);
	worker->started = !errnum;
	if (errnum == EINVAL)
		return fail(error, errnum, "core %d is not ours to use; change --cpus",
			    worker->cpu);
	return errnum ? fail(error, errnum, "cannot start a thread: %s", strerror(errnum)) : 0;
}

int workers_start(struct run *run, enum phase phase, struct error *error)
{
	int result = 0;

	atomic_store(&run->phase, phase);
	for (unsigned i = 0; !result && i < run->worker_count; i++) {
		run->workers[i].phase = phase;
		atomic_store(&run->workers[i].ended, false);
		result = start(&run->workers[i], error);
	}
	return result;
}

void workers_set_phase(struct run *run, enum phase phase)
{
	atomic_store(&run->phase, phase);
	eventfd_write(run->phase_fd, 1);
}

bool workers_have_ended(const struct run *run)
{
	for (unsigned i = 0; i < run->worker_count; i++)
		if (!atomic_load(&run->workers[i].ended))
			return false;
	return true;
}

int workers_check(const struct run *run, struct error *error)
{
	for (unsigned i = 0; i < run->worker_count; i++) {
		const struct worker *worker = &run->workers[i];

		if (atomic_load(&worker->ended) && worker->failed_vm)
			return vm_blame(worker->failed_vm, &worker->error, error);
	}
	return 0;
}

void workers_abort_and_join(struct run *run)
{
	workers_set_phase(run, PHASE_ABORT);
	for (unsigned i = 0; i < run->worker_count; i++) {
		if (run->workers[i].started)
			pthread_join(run->workers[i].thread, NULL);
		run->workers[i].started = false;
	}
}
