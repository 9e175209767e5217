/* Logs and counts a command that has not ended well. The line has the VM, disk and cause. */
#include <inttypes.h>
#include <stdio.h>

#include "command.h"

#define ANY_CODE	       0xffff
#define OPCODE_TEST_UNIT_READY 0x00

struct cause {
	uint32_t verdict; /* with ANY_CODE, all that are left of its sense key */
	enum log_level level;
	const char *words;
};

/* Probes, lock attempts and unit attentions fail in normal use, so those are only information. */
static const struct cause causes[] = {
	{ UNRECOVERED_READ_ERROR, LOG_LEVEL_ERROR, "the storage cannot be read" },
	{ WRITE_ERROR, LOG_LEVEL_ERROR, "the storage cannot be written" },
	{ LOGICAL_UNIT_FAILURE, LOG_LEVEL_ERROR, "the storage has gone" },
	{ SPACE_ALLOCATION_FAILED, LOG_LEVEL_ERROR, "the storage is full" },
	{ GUARD_CHECK_FAILED, LOG_LEVEL_ERROR, "a block does not match its checksum" },
	{ APP_TAG_CHECK_FAILED, LOG_LEVEL_ERROR, "a block has the wrong application tag" },
	{ REF_TAG_CHECK_FAILED, LOG_LEVEL_ERROR, "a block has the wrong reference tag" },
	{ INTERNAL_TARGET_FAILURE, LOG_LEVEL_ERROR, "the daemon could not carry it out" },
	{ LBA_OUT_OF_RANGE, LOG_LEVEL_WARNING, "it is beyond the end of the disk" },
	{ WRITE_PROTECTED, LOG_LEVEL_WARNING, "the disk is read-only" },
	{ SOFTWARE_WRITE_PROTECTED, LOG_LEVEL_WARNING, "a guest has write-protected the disk" },
	{ NOT_READY_START_NEEDED, LOG_LEVEL_WARNING, "a guest has stopped the disk" },
	{ INSUFFICIENT_REGISTRATION_RESOURCES, LOG_LEVEL_WARNING, "too many are registered" },
	{ COPY_ABORTED | ANY_CODE, LOG_LEVEL_WARNING, "the copy cannot be made" },
	{ RESERVATION_CONFLICT, LOG_LEVEL_NOTICE, "a reservation or a wrong key forbids it" },
	{ BUSY, LOG_LEVEL_NOTICE, "the disk is busy, and the guest is to try again" },
	{ MISCOMPARE_DURING_VERIFY, LOG_LEVEL_INFO, "the data differ" },
	{ DEVICE_RESET_OCCURRED | ANY_CODE, LOG_LEVEL_INFO, "the guest is told of a change" },
	{ INVALID_OPCODE, LOG_LEVEL_INFO, "the disk does not offer it" },
	{ INVALID_OPCODE | ANY_CODE, LOG_LEVEL_INFO, "it has a field that the disk does not take" },
};

static const struct cause *cause_of(enum scsi_verdict verdict)
{
	static const struct cause other = { 0, LOG_LEVEL_WARNING, "see its sense code" };

	for (const struct cause *cause = causes; cause < causes + ARRAY_SIZE(causes); cause++)
		if (cause->verdict == verdict || cause->verdict == (verdict | ANY_CODE))
			return cause;
	return &other;
}

/* NULL for a command that is not a plain READ or WRITE. */
static const char *transfer_name(uint8_t opcode)
{
	switch (opcode & 0x5f) {
	case 0x08:
		return "READ";
	case 0x0a:
		return "WRITE";
	default:
		return NULL;
	}
}

struct command_text {
	char text[64];
};

static struct command_text describe(const uint8_t *cdb)
{
	const char *transfer = transfer_name(cdb[0]);
	struct block_range range = cdb_range(cdb);
	struct command_text command;

	if (transfer)
		snprintf(command.text, sizeof(command.text),
			 "%s of %" PRIu64 " block%s at %" PRIu64, transfer, (uint64_t)range.nblocks,
			 range.nblocks == 1 ? "" : "s", range.lba);
	else
		snprintf(command.text, sizeof(command.text), "command 0x%02x", cdb[0]);
	return command;
}

uint64_t scsi_port_failures(const struct scsi_port *port)
{
	return port->failures;
}

/* Guests poll with TEST UNIT READY, and a cluster's nodes contend for reservations. */
static bool is_failure(const uint8_t *cdb, enum scsi_verdict verdict, enum log_level level)
{
	if (verdict == RESERVATION_CONFLICT)
		return transfer_name(cdb[0]);
	return level <= LOG_LEVEL_WARNING && cdb[0] != OPCODE_TEST_UNIT_READY;
}

void scsi_report_verdict(const struct scsi_task *task, enum scsi_verdict verdict)
{
	/* One for each level, so that a guest's probing cannot crowd out its errors. */
	static struct log_site sites[LOG_LEVEL_DEBUG + 1];
	const struct cause *cause = cause_of(verdict);
	enum log_level level = cause->level;

	/* No guest probes with these. */
	if (transfer_name(task->cdb[0]) && (verdict | ANY_CODE) == (INVALID_OPCODE | ANY_CODE))
		level = LOG_LEVEL_WARNING;
	if (is_failure(task->cdb, verdict, level))
		task->chan->nexus->port->failures++;
	if (log_get_level() < level) {
		if (!log_flag_is_set(LOG_SCSI))
			return;
		level = LOG_LEVEL_DEBUG;
	}
	log_line(&sites[level], level,
		 "%s: disk %s: %s failed: %s (status 0x%02x, sense %x/%02x/%02x)",
		 task->chan->nexus->port->name, scsi_disk_name(task), describe(task->cdb).text,
		 cause->words, verdict >> 24, verdict >> 16 & 0x0f, verdict >> 8 & 0xff,
		 verdict & 0xff);
}

void scsi_report_abandoned(const struct scsi_task *task)
{
	struct scsi_port *port = task->chan->nexus->port;

	if (task->outcome == SCSI_OVERRUN || task->outcome == SCSI_NO_TARGET)
		port->failures++;
	if (task->outcome == SCSI_OVERRUN)
		log_warning("%s: disk %s: %s failed: the guest's buffer is too short", port->name,
			    scsi_disk_name(task), describe(task->cdb).text);
}

void scsi_report_absent(struct scsi_port *port, unsigned target, unsigned lun,
			const struct scsi_task *task)
{
	if (transfer_name(task->cdb[0])) {
		port->failures++;
		log_warning("%s: target %u, LUN %u: %s failed: there is no such disk", port->name,
			    target, lun, describe(task->cdb).text);
	} else {
		log_debug(LOG_SCSI, "%s: target %u, LUN %u: %s finds no disk", port->name, target,
			  lun, describe(task->cdb).text);
	}
}
