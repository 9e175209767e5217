/* The command line. */
#pragma once

#include <sched.h>

#include "vscsi/frontend.h"

#define MAX_TARGETS 256

enum completion {
	COMPLETION_SPIN,  /* interrupts are wanted, but the thread watches the ring */
	COMPLETION_SLEEP, /* the thread sleeps until an interrupt comes */
	COMPLETION_POLL,  /* interrupts are suppressed */
};

extern const char *const completion_names[];

/* What is done to each of some sockets. */
struct job {
	struct frontend_config config;
	unsigned target_count;
	uint8_t targets[MAX_TARGETS];
	unsigned lun;
	unsigned batch;	     /* the most requests that are published at once */
	uint64_t span_bytes; /* 0: all of each disk */
	double rate_iops;    /* 0: no cap */
	unsigned write_percent, flush_percent, unmap_percent;
	unsigned fua_percent; /* of the writes */
	enum frontend_op write_op;
	bool sequential;
	bool prefill;
	bool verify;
	char **sockets;
	unsigned socket_count;
};

struct options {
	double measure_s; /* 0: until a signal comes */
	double warmup_s;
	double timeout_s;
	unsigned threads;
	cpu_set_t cpus; /* empty: threads are not pinned */
	enum completion completion;
	uint64_t seed;
	unsigned batch;
	uint64_t scatter_bytes; /* among all VMs that have a load */
	bool reconnect;
	bool json;
	struct job *jobs;
	unsigned job_count;
	char **sockets; /* of all jobs */
	unsigned socket_count;
};

/* Exits after a mistake or --help. */
void options_parse(struct options *options, int argc, char **argv);
void options_free(struct options *options);
