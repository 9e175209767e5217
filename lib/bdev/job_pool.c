/*
 * Memory for jobs. Control code maps address space for every job that is reserved, so a reactor
 * never maps any, and no user waits for another's. A reactor reuses the job that it freed last, so
 * only as many use RAM as have run at once. Nothing is unmapped.
 */
#include "vscsi/bdev/job.h"

struct slot {
	union {
		struct bdev_job job;
		uint8_t bytes[BDEV_JOB_BYTES];
	};
	uint8_t buffer[BDEV_JOB_BUFFER_BYTES];
};

struct chunk {
	struct slot *slots;
	unsigned count; /* for each reactor */
	struct chunk *_Atomic next;
};

static struct chunk *_Atomic first_chunk;

/* Control. */
static struct chunk *_Atomic *chunks_end = &first_chunk;
static unsigned spare_count;

static _Thread_local struct {
	SLIST_HEAD(, bdev_job) free;
	struct chunk *chunk;
	unsigned untouched; /* of this reactor's slots in that chunk */
} pool;

int bdev_jobs_reserve(unsigned count, struct error *error)
{
	struct slot *slots;
	struct chunk *chunk;

	if (spare_count >= count) {
		spare_count -= count;
		return 0;
	}
	slots = mem_reserve(sizeof(*slots) * count * reactor_count(), error);
	if (!slots)
		return -ENOMEM;
	chunk = xalloc(sizeof(*chunk));
	chunk->slots = slots;
	chunk->count = count;
	*chunks_end = chunk;
	chunks_end = &chunk->next;
	return 0;
}

void bdev_jobs_unreserve(unsigned count)
{
	spare_count += count;
}

static struct bdev_job *take_untouched(void)
{
	if (!pool.untouched) {
		pool.chunk = pool.chunk ? pool.chunk->next : first_chunk;
		pool.untouched = pool.chunk->count;
	}
	return &pool.chunk->slots[reactor_self() * pool.chunk->count + --pool.untouched].job;
}

struct bdev_job *bdev_job_alloc(void)
{
	struct bdev_job *job = SLIST_FIRST(&pool.free);

	if (job)
		SLIST_REMOVE_HEAD(&pool.free, link);
	else
		job = take_untouched();
	*job = (struct bdev_job){ .buffer = container_of(job, struct slot, job)->buffer };
	return job;
}

void bdev_job_free(struct bdev_job *job)
{
	SLIST_INSERT_HEAD(&pool.free, job, link);
}
