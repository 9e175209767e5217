/* Commands that take several steps. Each runs as a sequence: see vscsi/bdev/sequence.h. */
#pragma once

#include "command.h"
#include "vscsi/bdev/sequence.h"

#define SEQUENCE_DATA_BYTES (7 * KiB)

/* Zeroing, unmapping and offloaded copies move no data through us, so their steps are longer. */
#define SEQUENCE_OFFLOAD_BYTES (64 * MiB)

struct scsi_sequence;
typedef void scsi_step(struct scsi_sequence *seq);

struct scsi_sequence {
	struct bdev_sequence base;
	struct scsi_task *task;
	struct block_range rest; /* the blocks still to do */
	scsi_step *cleanup;	 /* if set, runs when the sequence ends in any way */
	scsi_step *on_no_space;	 /* if set, runs when a write under the lock should wait for room */
	uint16_t io_flags;	 /* for scsi_sequence_transfer() */

	/* private */
	scsi_step *next, *work;

	alignas(max_align_t) uint8_t data[SEQUENCE_DATA_BYTES]; /* as the last sequence left them */
};

_Static_assert(sizeof(struct scsi_sequence) <= BDEV_SEQUENCE_BYTES, "too big for a sequence");

static inline struct scsi_sequence *scsi_sequence_from(struct bdev_sequence *base)
{
	return container_of(base, struct scsi_sequence, base);
}

#define scsi_sequence_data(seq, type)                                                              \
	({                                                                                         \
		_Static_assert(sizeof(type) <= SEQUENCE_DATA_BYTES, "too big for a sequence");     \
		(type *)(seq)->data;                                                               \
	})

/* For a handler to return. `range` is what the sequence will touch, and becomes `rest`. */
bool scsi_sequence_start(struct scsi_task *task, struct block_range range, scsi_step *first);

/* ---- Ways to end a step. An abort or a failed request finishes the sequence instead. ---- */

void scsi_sequence_finish(struct scsi_sequence *seq);
void scsi_sequence_end(struct scsi_sequence *seq, enum scsi_verdict verdict);
void scsi_sequence_fail_io(struct scsi_sequence *seq); /* by the status of `base.io` */
void scsi_sequence_sleep(struct scsi_sequence *seq, uint64_t delay_ns, scsi_step *next);

/* Submits `base.io` to the disk of `chan`. A COPY that is unsupported does not count as failed. */
void scsi_sequence_submit(struct scsi_sequence *seq, struct scsi_chan *chan, scsi_step *next);

/* A READ into the buffer, or a WRITE from it. */
void scsi_sequence_transfer(struct scsi_sequence *seq, struct scsi_chan *chan, enum bdev_op op,
			    struct block_range range, unsigned protect_code, scsi_step *next);
void scsi_sequence_flush(struct scsi_sequence *seq, struct scsi_chan *chan, scsi_step *next);

/* Finishes a sequence that has written, flushing first if the guest has the cache off. */
void scsi_sequence_finish_write(struct scsi_sequence *seq);

/* Runs `work` on the unit's workqueue, under the control lock, and then `next` here. */
void scsi_sequence_on_workqueue(struct scsi_sequence *seq, scsi_step *work, scsi_step *next);

/* change.c. A change that a command asks for; it is kept in the sequence's `data`. */
struct scsi_sequence_change {
	struct scsi_change change;
	struct scsi_sequence *seq;
	enum scsi_verdict verdict;
	scsi_step *next;
};

void scsi_sequence_change(struct scsi_sequence *seq,
			  enum scsi_verdict (*edit)(struct scsi_change *change), unsigned checks,
			  scsi_step *next);

/* In a cluster, the state is then the newest, and every daemon enforces it. */
void scsi_sequence_reload(struct scsi_sequence *seq, scsi_step *next);

static inline struct scsi_sequence *scsi_sequence_of(struct scsi_change *change)
{
	return container_of(change, struct scsi_sequence_change, change)->seq;
}

/* ---- Helpers ---- */

static inline void scsi_sequence_track(struct scsi_sequence *seq, struct scsi_chan *chan,
				       struct scsi_task_entry *entry, struct block_range range)
{
	scsi_task_set_add(chan, entry, &seq->base.io, range);
	entry->has_sequence = true;
}

/* Takes up to `most_bytes` off the front of `rest`. */
static inline struct block_range scsi_sequence_take(struct scsi_sequence *seq, uint64_t most_bytes)
{
	struct block_range piece = {
		seq->rest.lba, MIN(seq->rest.nblocks, most_bytes >> seq->task->chan->block_shift)
	};

	seq->rest.lba += piece.nblocks;
	seq->rest.nblocks -= piece.nblocks;
	return piece;
}

/* Where the guest's buffer has the blocks of the sequence's last request. */
static inline uint32_t scsi_sequence_guest_offset(const struct scsi_sequence *seq)
{
	return (seq->base.io.lba - cdb_range(seq->task->cdb).lba) << seq->task->chan->block_shift;
}

/*
 * verify.c. Compares part of the sequence's buffer with the guest's bytes from `guest_offset` on.
 * If they differ, sets the command's sense, with the offset of the first such byte of the guest's.
 */
bool scsi_sequence_matches(struct scsi_sequence *seq, const uint8_t *ours, uint32_t guest_offset,
			   uint32_t bytes);
