/*
 * The list of jobs, and each one's life. Whoever waits on a job's behalf uses the job as the key.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "job_private.h"
#include "vscsi/bdev/identity.h"

static TAILQ_HEAD(job_list, job) jobs = TAILQ_HEAD_INITIALIZER(jobs);
static uint64_t last_id;
static unsigned ended_count;

const char *job_state_name(enum job_state state)
{
	static const char *const names[] = {
		[JOB_RUNNING] = "running",
		[JOB_DONE] = "done",
		[JOB_FAILED] = "failed",
		[JOB_CANCELLED] = "cancelled",
	};

	return names[state];
}

/* ---- Finding ---- */

static struct job *find(uint64_t id, struct error *error)
{
	struct job *job;

	TAILQ_FOREACH(job, &jobs, link)
		if (job->info.id == id)
			return job;
	fail(error, ENOENT, "There is no job %" PRIu64 ". job_get_jobs lists them.", id);
	return NULL;
}

static int find_running(uint64_t id, struct job **job, struct error *error)
{
	*job = find(id, error);
	if (!*job)
		return -ENOENT;
	if ((*job)->info.state != JOB_RUNNING)
		return fail(error, EINVAL, "Job %" PRIu64 " has ended already. Its state is %s.",
			    id, job_state_name((*job)->info.state));
	return 0;
}

const struct job_info *job_find(uint64_t id, struct error *error)
{
	const struct job *job = find(id, error);

	return job ? &job->info : NULL;
}

const struct job_info *job_next(const struct job_info *previous)
{
	const struct job *job = previous
					? TAILQ_NEXT(container_of(previous, struct job, info), link)
					: TAILQ_FIRST(&jobs);

	return job ? &job->info : NULL;
}

/* ---- Starting and ending ---- */

/* By when they ended, so that a long job's result is not the first to go. */
static void forget_oldest(void)
{
	struct job *job, *oldest = NULL;

	TAILQ_FOREACH(job, &jobs, link)
		if (job->info.state != JOB_RUNNING && workqueue_is_idle(&job->worker) &&
		    (!oldest || job->info.ended_ns < oldest->info.ended_ns))
			oldest = job;
	if (!oldest)
		return;
	TAILQ_REMOVE(&jobs, oldest, link);
	free(oldest);
	ended_count--;
}

static void record_end(struct job *job, int rc, const struct error *error)
{
	struct job_info *info = &job->info;

	info->state = rc == 0 ? JOB_DONE : rc == -ECANCELED ? JOB_CANCELLED : JOB_FAILED;
	info->ended_ns = monotonic_ns();
	if (info->state == JOB_DONE)
		info->done_bytes = info->total_bytes;
	if (info->state == JOB_FAILED) {
		info->error = *error;
		log_error("%s: job %" PRIu64 " (%s) failed: %s", job->shown_name, info->id,
			  info->kind, error->text);
	} else {
		log_notice("%s: job %" PRIu64 " (%s) is %s", job->shown_name, info->id, info->kind,
			   job_state_name(info->state));
	}
}

static void run(struct message *message)
{
	struct job *job = container_of(message, struct job, message);
	struct error error = { 0 };

	control_lock();
	job_pace_begin(job);
	record_end(job, job->run(job, job->arg, &error), &error);
	if (++ended_count > JOB_HISTORY)
		forget_oldest();
	control_wake(&jobs);
	control_unlock();
}

uint64_t job_start(const struct job_spec *spec)
{
	struct job *job = xalloc(sizeof(*job));
	const struct bdev *bdev = bdev_find(spec->device, NULL);
	struct job_info *info = &job->info;

	*info = (struct job_info){ .id = ++last_id,
				   .kind = spec->kind,
				   .total_bytes = spec->total_bytes,
				   .bytes_per_s = spec->bytes_per_s,
				   .started_ns = monotonic_ns() };
	snprintf(info->device, sizeof(info->device), "%s", spec->device);
	snprintf(info->destination, sizeof(info->destination), "%s", spec->destination ?: "");
	snprintf(job->shown_name, sizeof(job->shown_name), "%s",
		 bdev ? bdev_shown_name(bdev) : spec->device);
	job->run = spec->run;
	job->arg = spec->arg;
	TAILQ_INSERT_TAIL(&jobs, job, link);
	log_notice("%s: job %" PRIu64 " (%s) starts", job->shown_name, info->id, info->kind);
	workqueue_post(&job->worker, &job->message, run);
	return info->id;
}

/* ---- From outside ---- */

int job_cancel(uint64_t id, struct error *error)
{
	struct job *job;
	int rc = find_running(id, &job, error);

	if (rc)
		return rc;
	job->cancelled = true;
	control_wake(job);
	return 0;
}

int job_set_rate(uint64_t id, uint64_t bytes_per_s, struct error *error)
{
	struct job *job;
	int rc = find_running(id, &job, error);

	if (rc)
		return rc;
	job->info.bytes_per_s = bytes_per_s;
	job->pace.rate_due_ns = 0;
	control_wake(job);
	return 0;
}

void job_wait(uint64_t id)
{
	struct job *job;

	control_wait(&jobs, find_running(id, &job, NULL) != 0);
}

void job_stop(uint64_t id)
{
	job_cancel(id, NULL);
	job_wait(id);
}

/* All are cancelled before any is waited for, since one may be waiting for another. */
void jobs_stop_all(void)
{
	uint64_t running;

	do {
		running = 0;
		for (const struct job_info *info = NULL; (info = job_next(info));)
			if (job_cancel(info->id, NULL) == 0)
				running = info->id;
		job_wait(running);
	} while (running);
}

/* ---- Inside run() ---- */

bool job_is_cancelled(const struct job *job)
{
	return job->cancelled;
}

void job_set_progress(struct job *job, uint64_t done_bytes, uint64_t total_bytes)
{
	job->info.done_bytes = MIN(done_bytes, total_bytes);
	job->info.total_bytes = total_bytes;
}

void job_advance(struct job *job, uint64_t bytes)
{
	job_set_progress(job, job->info.done_bytes + bytes, job->info.total_bytes);
}
