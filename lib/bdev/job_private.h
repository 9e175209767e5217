/* What job.c, job_io.c and job_pace.c share. */
#pragma once

#include "vscsi/bdev/job.h"

#define JOB_MAX_DEVICES 8

struct pace {
	uint64_t step_began_ns, step_began_cpu_ns;
	uint64_t rate_due_ns; /* until when the bytes so far use up the rate */
	uint64_t idle_ns;     /* of this step, spent waiting for a thread and not for a device */
	uint64_t rest_due_ns;
	uint64_t batches[MAX_REACTORS];
	uint64_t guests_idle_ns; /* from when they count as idle, unless they send more */
	uint64_t excused_bytes;
	unsigned hurries;    /* each halves its rests */
	double reactor_load; /* from 0 to 1, during its last rest */
	bool guests_active;
	bool shares_storage;
	bool lacks_dma; /* some device that it uses does, so a reactor copies the data */
	/* Those that it has used. They may be gone, so it finds them again by name. */
	char devices[JOB_MAX_DEVICES][NAME_BYTES];
	unsigned device_count;
};

struct job {
	struct job_info info;
	char shown_name[NAME_BYTES]; /* of its device, for the log */
	bool cancelled;
	unsigned reactor; /* which submits its requests */
	struct pace pace;
	int (*run)(struct job *job, void *arg, struct error *error);
	void *arg;
	struct workqueue worker;
	struct message message;
	TAILQ_ENTRY(job) link;
};

/* job_pace.c */
void job_pace_begin(struct job *job);
void job_pace_note(struct job *job, const struct bdev *bdev); /* that it uses */
