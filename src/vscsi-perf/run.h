/* A run: workers play the guests, and the main thread plays QEMU and keeps the time. */
#pragma once

#include <pthread.h>
#include <stdio.h>

#include "load.h"

/* Other work for the first worker, which does it between its queues. */
struct companion {
	void (*begin)(void);
	bool (*poll)(uint64_t now_ns); /* true if it had work */
	void (*end)(void);
};

struct worker {
	alignas(CACHE_LINE) struct run *run;
	struct stream **streams;
	unsigned stream_count;
	const struct companion *companion;
	int cpu; /* -1: any */
	int epoll_fd;
	pthread_t thread;
	bool started;
	enum phase phase;
	uint64_t busy_ns;	/* in this phase */
	uint64_t busy_since_ns; /* 0 while idle */
	uint64_t phase_start_ns;
	double busy_share; /* while measuring */
	const struct vm *failed_vm;
	struct error error;
	_Atomic bool ended;
};

struct run {
	/* The caller's. */
	const struct options *options;
	const struct companion *companion; /* or NULL */
	FILE *report, *messages;
	bool leaves_signals; /* to the program that it runs in */

	struct vm *vms; /* one for each socket */
	struct worker *workers;
	unsigned worker_count;
	double measured_s;
	int phase_fd; /* an eventfd, written at each change of phase */
	int ended_fd; /* an eventfd, written by each worker as it ends */
	int signal_fd;
	int epoll_fd;
	bool interrupted;
	_Atomic enum phase phase;
};

/* run.c. Connects the VMs, applies the load, and prints the report or why it failed. */
bool run_and_report(struct run *run);

/* worker.c. Shares the streams out among the workers. */
int workers_create(struct run *run, struct error *error);
void workers_free(struct run *run);

/* They begin in `phase`, and end after the prefill, the drain, a failure or PHASE_ABORT. */
int workers_start(struct run *run, enum phase phase, struct error *error);
void workers_set_phase(struct run *run, enum phase phase);
bool workers_have_ended(const struct run *run);
int workers_check(const struct run *run, struct error *error);
void workers_abort_and_join(struct run *run);

/* supervisor.c. From the prefill until the devices have stopped. */
int run_execute(struct run *run, struct error *error);

/* report.c */
void report_print(const struct run *run);
