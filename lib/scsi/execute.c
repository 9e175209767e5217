/* From a target and LUN to a command's handler. */
#include "journal.h"
#include "sequence.h"

#define OPCODE_REQUEST_SENSE 0x03
#define OPCODE_INQUIRY	     0x12
#define OPCODE_REPORT_LUNS   0xa0

enum scsi_verdict scsi_condition_verdict(unsigned conditions)
{
	if (conditions & COND_ARRIVING)
		return BUSY;
	if (conditions & (COND_RESERVED | COND_NO_READS | COND_NO_WRITES))
		return RESERVATION_CONFLICT;
	if (conditions & COND_STOPPED)
		return NOT_READY_START_NEEDED;
	if (conditions & COND_READ_ONLY)
		return WRITE_PROTECTED;
	if (conditions & COND_WRITE_PROTECT)
		return SOFTWARE_WRITE_PROTECTED;
	return conditions & (COND_UNSURE | COND_OUT_OF_TOUCH) ? BUSY : GOOD;
}

static bool sets_reserved_bits(const struct scsi_command *command, const uint8_t *cdb)
{
	uint64_t words[2];

	memcpy(words, cdb, sizeof(words));
	return (words[0] & command->reserved[0]) | (words[1] & command->reserved[1]);
}

static bool refuse_reserved_bits(const struct scsi_command *command, struct scsi_task *task)
{
	const uint8_t *reserved = (const uint8_t *)command->reserved;
	unsigned byte = 1;

	while (!(task->cdb[byte] & reserved[byte]))
		byte++;
	return scsi_bad_cdb_field(task, byte);
}

static void flush_and_finish(struct scsi_sequence *seq)
{
	scsi_sequence_flush(seq, seq->task->chan, scsi_sequence_finish);
}

/* Skips the conditions, because any that is set now arose after the command first ran. */
static bool answer_again(const struct scsi_command *command, struct scsi_task *task,
			 enum scsi_effect effect)
{
	uint32_t bytes = task->data.bytes;

	if (effect == EFFECT_UNKNOWN) {
		log_error("%s: disk %s: command 0x%02x was under way at a crash, and nothing can "
			  "show whether it took effect",
			  task->chan->nexus->port->name, scsi_disk_name(task), task->cdb[0]);
		return scsi_end(task, INTERNAL_TARGET_FAILURE);
	}
	task->residual_bytes = command->run == scsi_compare_and_write
				       ? 0
				       : bytes - MIN(bytes, cdb_length(task->cdb));
	/*
	 * These two flush after their change. The others must not wait, or they could be cancelled.
	 */
	if (command->run == scsi_mode_select || command->run == scsi_start_stop_unit)
		return scsi_sequence_start(task, NO_BLOCKS, flush_and_finish);
	return true;
}

/* The slow half of scsi_dispatch(). It makes each check in the order that the standard gives. */
static COLD bool examine(const struct scsi_command *command, struct scsi_task *task)
{
	struct scsi_chan *chan = task->chan;
	enum scsi_effect earlier =
		command && command->keeps_note ? scsi_earlier_effect(task) : EFFECT_NONE;
	enum scsi_verdict verdict = GOOD;

	if (earlier != EFFECT_NONE)
		return answer_again(command, task, earlier);
	if (chan->conditions & (command ? command->checks : COND_ATTENTION) & COND_ATTENTION)
		verdict = scsi_take_attention(chan);
	if (verdict)
		return scsi_end(task, verdict);
	if (!command || (command->offered && !command->offered(scsi_bdev(task))))
		return scsi_end(task, INVALID_OPCODE);
	if (command->has_service_action)
		command = scsi_find_action(command, task->cdb[1] & CDB_SERVICE_ACTION);
	if (!command)
		return scsi_bad_cdb_field(task, 1);
	if (sets_reserved_bits(command, task->cdb))
		return refuse_reserved_bits(command, task);
	verdict = scsi_condition_verdict(chan->conditions & command->checks);
	return verdict ? scsi_end(task, verdict) : command->run(task);
}

inline bool scsi_dispatch(struct scsi_task *task)
{
	const struct scsi_command *command = scsi_commands_by_opcode[task->cdb[0]];

	if (unlikely(!command || command->needs_examining ||
		     task->chan->conditions & command->checks ||
		     sets_reserved_bits(command, task->cdb)))
		return examine(command, task);
	return command->run(task);
}

/* A target answers for the LUNs that it lacks, so that a scan finds those that it has. */
static COLD bool execute_without_lun(struct scsi_target *target, struct scsi_task *task)
{
	task->chan = NULL;
	if (!target)
		return scsi_abandon(task, SCSI_NO_TARGET);
	switch (task->cdb[0]) {
	case OPCODE_INQUIRY:
		return scsi_inquire_absent(task);
	case OPCODE_REPORT_LUNS:
		return scsi_list_luns(task, target);
	case OPCODE_REQUEST_SENSE:
		return scsi_reply_sense(task, LOGICAL_UNIT_NOT_SUPPORTED);
	default:
		return scsi_end(task, LOGICAL_UNIT_NOT_SUPPORTED);
	}
}

bool scsi_execute(struct scsi_port *port, unsigned target, unsigned lun, struct scsi_task *task)
{
	struct scsi_target *found = scsi_find_target(port, target);
	struct scsi_nexus *nexus = scsi_find_lun(found, lun);

	task->outcome = SCSI_COMPLETED;
	task->status = GOOD;
	task->sense_bytes = 0;
	task->residual_bytes = task->data.bytes;
	if (unlikely(!nexus)) {
		scsi_report_absent(port, target, lun, task);
		return execute_without_lun(found, task);
	}
	task->chan = &nexus->chans[reactor_self()];
	return scsi_dispatch(task);
}
