/* START STOP UNIT. A VM stops the unit for itself alone, as others may still be using the disk. */
#include <isa-l/crc64.h>

#include "sequence.h"

#define START		0x01
#define LOAD_OR_EJECT	0x02
#define NO_FLUSH	0x04
#define POWER_CONDITION 0xf0

/* Stored. Never 0, which ends the list. */
uint64_t scsi_stop_entry(const char *initiator)
{
	return crc64_ecma_refl(0, (const uint8_t *)initiator, strlen(initiator)) ?: 1;
}

/* The index of `entry`, or else of the list's end. */
static unsigned find(const struct scsi_state *state, uint64_t entry)
{
	unsigned index = 0;

	while (index < MAX_STOPPED && state->stopped_for[index] &&
	       state->stopped_for[index] != entry)
		index++;
	return index;
}

unsigned scsi_stopped_count(const struct scsi_state *state)
{
	return find(state, 0);
}

bool scsi_is_stopped(const struct scsi_state *state, const char *initiator)
{
	return state->settings.stopped ||
	       find(state, scsi_stop_entry(initiator)) < scsi_stopped_count(state);
}

void scsi_forget_stop(struct scsi_state *state, const char *initiator)
{
	unsigned index = find(state, scsi_stop_entry(initiator)), count = scsi_stopped_count(state);

	if (index < count) {
		state->stopped_for[index] = state->stopped_for[count - 1];
		state->stopped_for[count - 1] = 0;
	}
}

static enum scsi_verdict start(struct scsi_change *change)
{
	change->state->settings.stopped = false;
	scsi_forget_stop(change->state, change->initiator);
	return GOOD;
}

static enum scsi_verdict stop(struct scsi_change *change)
{
	uint64_t entry = scsi_stop_entry(change->initiator);
	unsigned index = find(change->state, entry);

	if (index == MAX_STOPPED)
		return INSUFFICIENT_RESOURCES;
	change->state->stopped_for[index] = entry;
	return GOOD;
}

static void flush_stopped(struct scsi_sequence *seq)
{
	if (seq->task->cdb[4] & NO_FLUSH)
		scsi_sequence_finish(seq);
	else
		scsi_sequence_flush(seq, seq->task->chan, scsi_sequence_finish);
}

static void start_or_stop(struct scsi_sequence *seq)
{
	if (seq->task->cdb[4] & START)
		scsi_sequence_change(seq, start, CHECKS_FOR_RESERVE, scsi_sequence_finish);
	else
		scsi_sequence_change(seq, stop, CHECKS_FOR_CHANGE, flush_stopped);
}

bool scsi_start_stop_unit(struct scsi_task *task)
{
	if (task->cdb[4] & (POWER_CONDITION | LOAD_OR_EJECT))
		return scsi_bad_cdb_field(task, 4);
	return scsi_sequence_start(task, NO_BLOCKS, start_or_stop);
}
