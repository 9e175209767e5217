/* Commands that take several steps. Each runs as a job: see vscsi/bdev/job.h. */
#pragma once

#include "command.h"
#include "vscsi/bdev/job.h"

#define JOB_DATA_BYTES (7 * KiB)

/* Zeroing, unmapping and offloaded copies move no data through us, so their steps are longer. */
#define JOB_OFFLOAD_BYTES (64 * MiB)

struct scsi_job;
typedef void scsi_step(struct scsi_job *job);

struct scsi_job {
	struct bdev_job base;
	struct scsi_task *task;
	struct block_range rest; /* the blocks still to do */
	scsi_step *cleanup;	 /* if set, runs when the job ends in any way */
	scsi_step *on_no_space;	 /* if set, runs when a write under the lock should wait for room */
	uint8_t io_flags;	 /* for scsi_job_transfer() */

	/* private */
	scsi_step *next, *work;

	alignas(max_align_t) uint8_t data[JOB_DATA_BYTES]; /* as the last job left them */
};

_Static_assert(sizeof(struct scsi_job) <= BDEV_JOB_BYTES, "too big for a job");

static inline struct scsi_job *scsi_job_from(struct bdev_job *base)
{
	return container_of(base, struct scsi_job, base);
}

#define scsi_job_data(job, type)                                                                   \
	({                                                                                         \
		_Static_assert(sizeof(type) <= JOB_DATA_BYTES, "too big for a job");               \
		(type *)(job)->data;                                                               \
	})

/* For a handler to return. `range` is what the job will touch, and becomes `rest`. */
bool scsi_job_start(struct scsi_task *task, struct block_range range, scsi_step *first);

/* ---- Ways to end a step. An abort or a failed request finishes the job instead. ---- */

void scsi_job_finish(struct scsi_job *job);
void scsi_job_end(struct scsi_job *job, enum scsi_verdict verdict);
void scsi_job_fail_io(struct scsi_job *job); /* by the status of `base.io` */
void scsi_job_sleep(struct scsi_job *job, uint64_t delay_ns, scsi_step *next);

/* Submits `base.io` to the disk of `chan`. A COPY that is unsupported does not count as failed. */
void scsi_job_submit(struct scsi_job *job, struct scsi_chan *chan, scsi_step *next);

/* A READ into the buffer, or a WRITE from it. */
void scsi_job_transfer(struct scsi_job *job, struct scsi_chan *chan, enum bdev_op op,
		       struct block_range range, unsigned protect_code, scsi_step *next);
void scsi_job_flush(struct scsi_job *job, struct scsi_chan *chan, scsi_step *next);

/* Finishes a job that has written, flushing first if the guest has the cache off. */
void scsi_job_finish_write(struct scsi_job *job);

/* Runs `work` on the unit's workqueue, under the control lock, and then `next` here. */
void scsi_job_on_workqueue(struct scsi_job *job, scsi_step *work, scsi_step *next);

/* change.c. A change that a command asks for; it is kept in the job's `data`. */
struct scsi_job_change {
	struct scsi_change change;
	struct scsi_job *job;
	enum scsi_verdict verdict;
	scsi_step *next;
};

void scsi_job_change(struct scsi_job *job, enum scsi_verdict (*edit)(struct scsi_change *change),
		     unsigned checks, scsi_step *next);

static inline struct scsi_job *scsi_job_of(struct scsi_change *change)
{
	return container_of(change, struct scsi_job_change, change)->job;
}

/* ---- Helpers ---- */

static inline void scsi_job_track(struct scsi_job *job, struct scsi_chan *chan,
				  struct scsi_task_entry *entry, struct block_range range)
{
	scsi_task_set_add(chan, entry, &job->base.io, range);
	entry->has_job = true;
}

/* Takes up to `most_bytes` off the front of `rest`. */
static inline struct block_range scsi_job_take(struct scsi_job *job, uint64_t most_bytes)
{
	struct block_range piece = {
		job->rest.lba, MIN(job->rest.nblocks, most_bytes >> job->task->chan->block_shift)
	};

	job->rest.lba += piece.nblocks;
	job->rest.nblocks -= piece.nblocks;
	return piece;
}

/* Where the guest's buffer has the blocks of the job's last request. */
static inline uint32_t scsi_job_guest_offset(const struct scsi_job *job)
{
	return (job->base.io.lba - cdb_range(job->task->cdb).lba) << job->task->chan->block_shift;
}

/*
 * verify.c. Compares part of the job's buffer with the guest's bytes from `guest_offset` on. If
 * they differ, sets the command's sense, with the offset of the first such byte of the guest's.
 */
bool scsi_job_matches(struct scsi_job *job, const uint8_t *ours, uint32_t guest_offset,
		      uint32_t bytes);
