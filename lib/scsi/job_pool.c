/*
 * Jobs' memory. Control reserves address space for all the jobs that the paths could have at once,
 * so a reactor never maps any, and no path waits for another's. A reactor uses the job that it
 * freed last, so only as many are ever touched as have overlapped. None is given back.
 */
#include "job.h"

/* JOBS_PER_PATH for each reactor. */
struct chunk {
	struct scsi_job *jobs;
	struct chunk *_Atomic next;
};

static struct chunk *_Atomic first_chunk;

/* Control. */
static struct chunk *_Atomic *chunks_end = &first_chunk;
static unsigned spare_chunks;

static _Thread_local struct {
	STAILQ_HEAD(, scsi_job) free;
	struct chunk *chunk;
	unsigned untouched; /* of this reactor's jobs in it */
} pool;

int scsi_jobs_reserve(struct error *error)
{
	struct scsi_job *jobs;
	struct chunk *chunk;

	if (spare_chunks) {
		spare_chunks--;
		return 0;
	}
	jobs = mem_reserve(sizeof(*jobs) * JOBS_PER_PATH * reactor_count(), error);
	if (!jobs)
		return -ENOMEM;
	chunk = xalloc(sizeof(*chunk));
	chunk->jobs = jobs;
	*chunks_end = chunk;
	chunks_end = &chunk->next;
	return 0;
}

void scsi_jobs_unreserve(void)
{
	spare_chunks++;
}

struct scsi_job *scsi_job_get(void)
{
	struct scsi_job *job = STAILQ_FIRST(&pool.free);

	if (job) {
		STAILQ_REMOVE_HEAD(&pool.free, link);
		return job;
	}
	if (!pool.untouched) {
		pool.chunk = pool.chunk ? pool.chunk->next : first_chunk;
		pool.untouched = JOBS_PER_PATH;
	}
	return &pool.chunk->jobs[reactor_self() * JOBS_PER_PATH + --pool.untouched];
}

void scsi_job_put(struct scsi_job *job)
{
	STAILQ_INSERT_HEAD(&pool.free, job, link);
}
