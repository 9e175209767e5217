/* The main thread's part: phases, signals, lost connections, and queues that are stuck. */
#include <signal.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "run.h"

#define LOOK_EVERY_MS	   100
#define RECONNECT_PAUSE_US 1000
#define UNTIL_WORKERS_END  UINT64_MAX
#define UNTIL_SIGNAL	   (UINT64_MAX - 1)

enum source_kind {
	SOURCE_SIGNAL,
	SOURCE_WORKER,
	SOURCE_SOCKET,
	SOURCE_QUEUE_ERROR,
};

static int watch(struct run *run, int fd, enum source_kind kind, const struct vm *vm,
		 struct error *error)
{
	struct epoll_event event = { .events = EPOLLIN | EPOLLET,
				     .data.u64 = (uint64_t)(vm - run->vms) << 8 | kind };

	if (epoll_ctl(run->epoll_fd, EPOLL_CTL_ADD, fd, &event))
		return fail(error, EIO, "cannot wait for events: %m");
	return 0;
}

static uint64_t after(double seconds)
{
	return monotonic_ns() + (uint64_t)(seconds * NS_PER_S);
}

static bool take_signal(struct run *run)
{
	struct signalfd_siginfo signal;

	if (read(run->signal_fd, &signal, sizeof(signal)) > 0)
		run->interrupted = true;
	return run->interrupted;
}

static int reconnect(struct run *run, struct vm *vm, struct error *error)
{
	uint64_t deadline_ns = after(run->options->timeout_s);
	struct error cause;

	if (!run->options->reconnect) {
		error_set(&cause, "the back end closed the connection");
		return vm_blame(vm, &cause, error);
	}
	while (frontend_reconnect(vm->frontend, &cause)) {
		if (monotonic_ns() > deadline_ns || take_signal(run))
			return vm_blame(vm, &cause, error);
		usleep(RECONNECT_PAUSE_US);
	}
	vm->reconnects++;
	return watch(run, frontend_socket(vm->frontend), SOURCE_SOCKET, vm, error);
}

static int handle(struct run *run, uint64_t source, struct error *error)
{
	struct vm *vm = &run->vms[source >> 8];
	struct error cause;

	switch ((enum source_kind)(uint8_t)source) {
	case SOURCE_SIGNAL:
		take_signal(run);
		break;
	case SOURCE_WORKER:
		break;
	case SOURCE_SOCKET:
		return reconnect(run, vm, error);
	case SOURCE_QUEUE_ERROR:
		error_set(&cause, "the back end has stopped a queue; its log should say why");
		return vm_blame(vm, &cause, error);
	}
	return 0;
}

static int check_progress(struct run *run, struct vm *vm, uint64_t now_ns, struct error *error)
{
	for (unsigned i = 0; i < vm->stream_count; i++) {
		struct stream *stream = &vm->streams[i];
		uint64_t completed = counter_read(&stream->completed);
		uint64_t waiting = counter_read(&stream->submitted) - completed;
		struct error cause;

		if (!waiting || completed != stream->seen_completed || !stream->seen_moving_ns) {
			stream->seen_completed = completed;
			stream->seen_moving_ns = now_ns;
		} else if (now_ns - stream->seen_moving_ns > run->options->timeout_s * NS_PER_S) {
			error_set(&cause, "queue %u has waited over %g s for %lu requests", i,
				  run->options->timeout_s, waiting);
			return vm_blame(vm, &cause, error);
		}
	}
	return 0;
}

static bool is_over(const struct run *run, uint64_t end_ns)
{
	if (end_ns != UNTIL_WORKERS_END)
		return run->interrupted || monotonic_ns() >= end_ns;
	return workers_have_ended(run) || (run->interrupted && run->phase == PHASE_PREFILL);
}

static int supervise(struct run *run, uint64_t end_ns, struct error *error)
{
	int result = 0;

	while (!result && !is_over(run, end_ns)) {
		uint64_t now_ns = monotonic_ns();
		uint64_t left_ms = (MAX(end_ns, now_ns) - now_ns) / NS_PER_MS + 1;
		struct epoll_event event;

		if (epoll_wait(run->epoll_fd, &event, 1, MIN(left_ms, LOOK_EVERY_MS)) == 1)
			result = handle(run, event.data.u64, error);
		else
			for (unsigned i = 0; !result && i < run->options->socket_count; i++)
				result = check_progress(run, &run->vms[i], monotonic_ns(), error);
		result = result ?: workers_check(run, error);
	}
	return result ?: workers_check(run, error);
}

static int prefill(struct run *run, struct error *error)
{
	int result = workers_start(run, PHASE_PREFILL, error);

	result = result ?: supervise(run, UNTIL_WORKERS_END, error);
	workers_abort_and_join(run);
	if (!result && run->interrupted)
		return fail(error, EINTR, "interrupted before the measurement began");
	return result;
}

static int measure(struct run *run, struct error *error)
{
	double seconds = run->options->measure_s;
	uint64_t start_ns = monotonic_ns();
	int result;

	workers_set_phase(run, PHASE_MEASURE);
	if (seconds)
		fprintf(run->messages, "vscsi-perf: measuring for %g s\n", seconds);
	else
		fprintf(run->messages, "vscsi-perf: measuring until interrupted\n");
	result = supervise(run, seconds ? after(seconds) : UNTIL_SIGNAL, error);
	run->measured_s = (double)(monotonic_ns() - start_ns) / NS_PER_S;
	workers_set_phase(run, PHASE_DRAIN);
	return result;
}

static int apply_load(struct run *run, struct error *error)
{
	int result = workers_start(run, PHASE_WARMUP, error);

	result = result ?: supervise(run, after(run->options->warmup_s), error);
	result = result ?: measure(run, error);
	result = result ?: supervise(run, UNTIL_WORKERS_END, error);
	workers_abort_and_join(run);
	return result;
}

static int stop(struct run *run, struct vm *vm, struct error *error)
{
	struct error cause;
	int result;

	while ((result = frontend_stop(vm->frontend, &cause)) == -ECONNRESET)
		if (reconnect(run, vm, error))
			return result;
	return result ? vm_blame(vm, &cause, error) : 0;
}

static int watch_everything(struct run *run, struct error *error)
{
	int result = watch(run, run->signal_fd, SOURCE_SIGNAL, run->vms, error);

	result = result ?: watch(run, run->ended_fd, SOURCE_WORKER, run->vms, error);
	for (const struct vm *vm = run->vms; vm < run->vms + run->options->socket_count; vm++) {
		result = result
				 ?: watch(run, frontend_socket(vm->frontend), SOURCE_SOCKET, vm,
					  error);
		for (unsigned i = 0; !result && i < vm->stream_count; i++)
			result = watch(run, vm->streams[i].queue->error_fd, SOURCE_QUEUE_ERROR, vm,
				       error);
	}
	return result;
}

int run_execute(struct run *run, struct error *error)
{
	sigset_t signals;
	int result;

	sigemptyset(&signals);
	if (!run->leaves_signals) {
		sigaddset(&signals, SIGINT);
		sigaddset(&signals, SIGTERM);
	}
	pthread_sigmask(SIG_BLOCK, &signals, NULL);
	run->signal_fd = signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC);
	run->phase_fd = eventfd(0, EFD_CLOEXEC);
	run->ended_fd = eventfd(0, EFD_CLOEXEC);
	run->epoll_fd = epoll_create1(EPOLL_CLOEXEC);

	result = watch_everything(run, error);
	result = result ?: workers_create(run, error);
	result = result ?: prefill(run, error);
	result = result ?: apply_load(run, error);
	for (unsigned i = 0; !result && i < run->options->socket_count; i++)
		result = stop(run, &run->vms[i], error);
	close_if_open(run->signal_fd);
	close_if_open(run->phase_fd);
	close_if_open(run->ended_fd);
	close_if_open(run->epoll_fd);
	return result;
}
