/*
 * Commands that must not take effect twice, though the transport sends them again after a crash.
 *
 * Each leaves a note with the transport: not done, done, or "see the journal". The unit's journal,
 * in shared memory, has checksums of the data before and after the change. The next daemon compares
 * the data with them before any VM can write, and so learns whether the change was made. If neither
 * matches, the command fails.
 */
#pragma once

#include "unit.h"

/* A unit has at most one of each under way. */
enum scsi_intent_kind {
	INTENT_WRITE,  /* under the range lock */
	INTENT_CHANGE, /* of the state file */
	INTENT_KINDS,
};

/* Stored in notes. */
enum scsi_effect {
	EFFECT_NONE,
	EFFECT_LANDED,
	EFFECT_UNKNOWN,
};

/* The contents are given by their scsi_checksum(). In a cluster, `after` is a receipt's token. */
struct scsi_intent {
	struct block_range range;
	uint64_t before, after;
};

uint64_t scsi_checksum(const void *data, size_t bytes);

/* Opening blocks. It comes once the state is loaded, and before any command. */
void scsi_journal_open(struct scsi_lu *lu);
void scsi_journal_close(struct scsi_lu *lu);

/* Around the step that takes effect, on any thread. */
void scsi_journal_begin(struct scsi_task *task, enum scsi_intent_kind kind,
			struct scsi_intent intent);
void scsi_journal_end(struct scsi_task *task, enum scsi_intent_kind kind, enum scsi_effect effect);

/* The same for a step on storage that other hosts write, where checksums prove nothing. */
void scsi_note_effect(struct scsi_task *task, enum scsi_effect effect);

/* What the command did before a crash, if it is being sent again. */
enum scsi_effect scsi_earlier_effect(struct scsi_task *task);
