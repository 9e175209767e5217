/* Ending a command with a status and sense data, in either format. */
#include "command.h"

#define FIXED_BYTES	  18
#define DESCRIPTOR_HEADER 8
#define POINTER_VALID	  0x80
#define POINTER_IN_CDB	  0x40

static unsigned format_sense(uint8_t sense[SCSI_SENSE_BYTES], enum scsi_verdict verdict,
			     bool descriptors)
{
	uint8_t key = (verdict >> 16) & 0x0f;

	memset(sense, 0, SCSI_SENSE_BYTES);
	if (descriptors) {
		sense[0] = 0x72;
		sense[1] = key;
		put16(sense + 2, verdict);
		return DESCRIPTOR_HEADER;
	}
	sense[0] = 0x70;
	sense[2] = key;
	sense[7] = FIXED_BYTES - 8;
	put16(sense + 12, verdict);
	return FIXED_BYTES;
}

static bool wants_descriptors(const struct scsi_task *task)
{
	return task->chan && scsi_state(task)->settings.descriptor_sense;
}

static uint8_t *add_descriptor(struct scsi_task *task, uint8_t type, uint8_t bytes)
{
	uint8_t *descriptor = task->sense + task->sense_bytes;

	descriptor[0] = type;
	descriptor[1] = bytes - 2;
	task->sense[7] += bytes;
	task->sense_bytes += bytes;
	return descriptor;
}

bool scsi_end(struct scsi_task *task, enum scsi_verdict verdict)
{
	if (verdict == GOOD)
		return true;
	task->status = verdict >> 24;
	task->residual_bytes = task->data.bytes;
	if (verdict != BUSY && verdict != RESERVATION_CONFLICT)
		task->sense_bytes = format_sense(task->sense, verdict, wants_descriptors(task));
	if (task->chan)
		scsi_report_verdict(task, verdict);
	return true;
}

bool scsi_fail_at(struct scsi_task *task, enum scsi_verdict verdict, uint64_t information)
{
	scsi_end(task, verdict);
	if (wants_descriptors(task)) {
		uint8_t *descriptor = add_descriptor(task, 0x00, 12);

		descriptor[2] = 0x80;
		put64(descriptor + 4, information);
	} else if (information <= UINT32_MAX) {
		task->sense[0] |= 0x80;
		put32(task->sense + 3, information);
	}
	return true;
}

static bool fail_in_field(struct scsi_task *task, enum scsi_verdict verdict, uint8_t flags,
			  unsigned byte)
{
	uint8_t *pointer;

	scsi_end(task, verdict);
	pointer = wants_descriptors(task) ? add_descriptor(task, 0x02, 8) + 4 : task->sense + 15;
	pointer[0] = POINTER_VALID | flags;
	put16(pointer + 1, byte);
	return true;
}

bool scsi_bad_cdb_field(struct scsi_task *task, unsigned byte)
{
	return fail_in_field(task, INVALID_FIELD_IN_CDB, POINTER_IN_CDB, byte);
}

bool scsi_bad_parameter(struct scsi_task *task, unsigned byte)
{
	return fail_in_field(task, INVALID_FIELD_IN_PARAMETER_LIST, 0, byte);
}

static bool end_cancelled(struct scsi_task *task)
{
	if (task->entry.abort_outcome != SCSI_COMPLETED)
		return scsi_abandon(task, task->entry.abort_outcome);
	if (task->entry.cancelled)
		return scsi_abandon(task, SCSI_CANCELLED);
	/* A copy was aborted through its source or destination disk. */
	return scsi_end(task, COPY_ABORTED);
}

COLD bool scsi_fail_io(struct scsi_task *task, const struct bdev_io *io)
{
	struct scsi_lu *lu = task->chan->nexus->lu;
	bool reading = io->op == BDEV_READ || io->op == BDEV_QUERY_EXTENT;

	switch (io->status) {
	case BDEV_OUT_OF_RANGE:
		return scsi_end(task, LBA_OUT_OF_RANGE);
	case BDEV_NO_SPACE:
		return scsi_end(task, SPACE_ALLOCATION_FAILED);
	case BDEV_READ_ONLY:
		return scsi_end(task, WRITE_PROTECTED);
	case BDEV_NO_DEVICE:
		return scsi_end(task, LOGICAL_UNIT_FAILURE);
	case BDEV_UNSUPPORTED:
		return scsi_end(task, INVALID_OPCODE);
	case BDEV_CONFLICT:
		return scsi_end(task, RESERVATION_CONFLICT);
	case BDEV_CANCELLED:
		return end_cancelled(task);
	case BDEV_MISCOMPARE:
		return scsi_fail_at(task, MISCOMPARE_DURING_VERIFY, io->mismatch_byte);
	default:
		break;
	}
	atomic_fetch_add(reading ? &lu->read_errors : &lu->write_errors, 1);
	switch (io->status) {
	case BDEV_BAD_GUARD:
		return scsi_fail_at(task, GUARD_CHECK_FAILED, io->lba + io->pi.failed_block);
	case BDEV_BAD_APP_TAG:
		return scsi_fail_at(task, APP_TAG_CHECK_FAILED, io->lba + io->pi.failed_block);
	case BDEV_BAD_REF_TAG:
		return scsi_fail_at(task, REF_TAG_CHECK_FAILED, io->lba + io->pi.failed_block);
	default:
		return scsi_end(task, reading ? UNRECOVERED_READ_ERROR : WRITE_ERROR);
	}
}

bool scsi_abandon(struct scsi_task *task, enum scsi_outcome outcome)
{
	task->outcome = outcome;
	if (task->chan)
		scsi_report_abandoned(task);
	task->residual_bytes = task->data.bytes;
	return true;
}

bool scsi_reply_sense(struct scsi_task *task, enum scsi_verdict verdict)
{
	uint8_t sense[SCSI_SENSE_BYTES];

	return scsi_reply(task, cdb_length(task->cdb), sense,
			  format_sense(sense, verdict, task->cdb[1] & 0x01));
}
