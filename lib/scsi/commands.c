/* The table of commands, and REPORT SUPPORTED OPERATION CODES, which reads it out. */
#include "command.h"

#define LEGACY_LUN_BITS 0xe0 /* old initiators put the LUN in byte 1 of a six-byte CDB */
#define VENDOR_BITS	0xc0 /* of the control byte */

#define ANY16 0xff, 0xff
#define ANY32 ANY16, ANY16
#define ANY64 ANY32, ANY32
#define GROUP 0x3f

/* The usual block commands, from byte 2 on. */
#define BLOCKS_10 ANY32, GROUP, ANY16
#define BLOCKS_12 ANY32, ANY32, GROUP
#define BLOCKS_16 ANY64, ANY32, GROUP

#define COMMAND(handler, gates, ...)                                                               \
	{                                                                                          \
		.run = (handler), .checks = (gates), .usage = { __VA_ARGS__ }                      \
	}
#define ACTION(handler, gates, ...)                                                                \
	{                                                                                          \
		.run = (handler), .checks = (gates), .has_service_action = true, .usage = {        \
			__VA_ARGS__                                                                \
		}                                                                                  \
	}
#define OPTION(condition, handler, gates, ...)                                                     \
	{                                                                                          \
		.run = (handler), .checks = (gates), .offered = (condition), .usage = {            \
			__VA_ARGS__                                                                \
		}                                                                                  \
	}

static scsi_handler report_opcodes;

static bool can_unmap(const struct bdev *bdev)
{
	return bdev->can_unmap;
}

static bool can_compare(const struct bdev *bdev)
{
	return scsi_max_compare_blocks(bdev) != 0;
}

static bool can_write_atomically(const struct bdev *bdev)
{
	return scsi_max_atomic_blocks(bdev) != 0;
}

/* In order of opcode and service action. */
static struct scsi_command commands[] = {
	/* TEST UNIT READY */
	COMMAND(scsi_do_nothing, CHECKS_FOR_RESERVE | COND_STOPPED, 0x00),
	COMMAND(scsi_request_sense, 0, 0x03, 0x01, 0, 0, 0xff),
	COMMAND(scsi_read, CHECKS_FOR_READ, 0x08, 0x1f, ANY16, 0xff),
	COMMAND(scsi_write, CHECKS_FOR_WRITE, 0x0a, 0x1f, ANY16, 0xff),
	COMMAND(scsi_inquiry, 0, 0x12, 0x01, 0xff, ANY16),
	COMMAND(scsi_mode_select, CHECKS_FOR_CHANGE, 0x15, 0x10, 0, 0, 0xff),
	OPTION(scsi_has_local_fences, scsi_reserve, CHECKS_FOR_RESERVE_6, 0x16),
	OPTION(scsi_has_local_fences, scsi_release, CHECKS_FOR_RESERVE_6, 0x17),
	COMMAND(scsi_mode_sense, CHECKS_FOR_QUERY, 0x1a, 0x08, 0xff, 0xff, 0xff),
	COMMAND(scsi_start_stop_unit, CHECKS_FOR_RESERVE, 0x1b, 0x01, 0, 0x0f, 0xf7),
	/* SEND DIAGNOSTIC, for the default self-test; PREVENT ALLOW MEDIUM REMOVAL */
	COMMAND(scsi_do_nothing, CHECKS_FOR_CHANGE, 0x1d, 0x17),
	COMMAND(scsi_do_nothing, CHECKS_FOR_RESERVE, 0x1e, 0, 0, 0, 0x01),

	COMMAND(scsi_read_capacity_10, CHECKS_FOR_RESERVE, 0x25, 0, ANY32, 0, 0, 0x01),
	COMMAND(scsi_read, CHECKS_FOR_READ, 0x28, 0xfe, BLOCKS_10),
	COMMAND(scsi_write, CHECKS_FOR_WRITE, 0x2a, 0xfa, BLOCKS_10),
	COMMAND(scsi_write_and_verify, CHECKS_FOR_WRITE, 0x2e, 0xf2, BLOCKS_10),
	COMMAND(scsi_verify, CHECKS_FOR_READ, 0x2f, 0xf6, BLOCKS_10),
	COMMAND(scsi_prefetch, CHECKS_FOR_READ, 0x34, 0x02, BLOCKS_10),
	COMMAND(scsi_synchronize_cache, CHECKS_FOR_CHANGE, 0x35, 0x06, BLOCKS_10),
	COMMAND(scsi_read_defect_data, CHECKS_FOR_READ, 0x37, 0, 0x1f, 0, 0, 0, 0, ANY16),
	COMMAND(scsi_write_same, CHECKS_FOR_WRITE, 0x41, 0x08, BLOCKS_10),
	OPTION(can_unmap, scsi_unmap, CHECKS_FOR_WRITE, 0x42, 0, 0, 0, 0, 0, GROUP, ANY16),
	COMMAND(scsi_log_sense, COND_ATTENTION, 0x4d, 0, 0xff, 0xff, 0, ANY16, ANY16),
	COMMAND(scsi_mode_select, CHECKS_FOR_CHANGE, 0x55, 0x10, 0, 0, 0, 0, 0, ANY16),
	OPTION(scsi_has_local_fences, scsi_reserve, CHECKS_FOR_RESERVE_6, 0x56),
	OPTION(scsi_has_local_fences, scsi_release, CHECKS_FOR_RESERVE_6, 0x57),
	COMMAND(scsi_mode_sense, CHECKS_FOR_QUERY, 0x5a, 0x18, 0xff, 0xff, 0, 0, 0, ANY16),
	ACTION(scsi_persistent_reserve_in, CHECKS_FOR_RESERVE, 0x5e, 0, 0, 0, 0, 0, 0, ANY16),
	ACTION(scsi_persistent_reserve_in, CHECKS_FOR_RESERVE, 0x5e, 1, 0, 0, 0, 0, 0, ANY16),
	ACTION(scsi_persistent_reserve_in, CHECKS_FOR_RESERVE, 0x5e, 2, 0, 0, 0, 0, 0, ANY16),
	ACTION(scsi_persistent_reserve_in, CHECKS_FOR_RESERVE, 0x5e, 3, 0, 0, 0, 0, 0, ANY16),
	ACTION(scsi_persistent_reserve_out, CHECKS_FOR_RESERVE, 0x5f, 0, 0xff, 0, 0, ANY32),
	ACTION(scsi_persistent_reserve_out, CHECKS_FOR_RESERVE, 0x5f, 1, 0x0f, 0, 0, ANY32),
	ACTION(scsi_persistent_reserve_out, CHECKS_FOR_RESERVE, 0x5f, 2, 0x0f, 0, 0, ANY32),
	ACTION(scsi_persistent_reserve_out, CHECKS_FOR_RESERVE, 0x5f, 3, 0xff, 0, 0, ANY32),
	ACTION(scsi_persistent_reserve_out, CHECKS_FOR_RESERVE, 0x5f, 4, 0x0f, 0, 0, ANY32),
	ACTION(scsi_persistent_reserve_out, CHECKS_FOR_RESERVE, 0x5f, 5, 0x0f, 0, 0, ANY32),
	ACTION(scsi_persistent_reserve_out, CHECKS_FOR_RESERVE, 0x5f, 6, 0xff, 0, 0, ANY32),

	ACTION(scsi_extended_copy, CHECKS_FOR_CHANGE, 0x83, 0, 0, 0, 0, 0, 0, 0, 0, 0, ANY32),
	ACTION(scsi_receive_copy_status, CHECKS_FOR_CHANGE, 0x84, 0, 0xff, 0, 0, 0, 0, 0, 0, 0,
	       ANY32),
	ACTION(scsi_receive_copy_parameters, CHECKS_FOR_QUERY, 0x84, 3, 0xff, 0, 0, 0, 0, 0, 0, 0,
	       ANY32),
	COMMAND(scsi_read, CHECKS_FOR_READ, 0x88, 0xfe, BLOCKS_16),
	OPTION(can_compare, scsi_compare_and_write, CHECKS_FOR_WRITE, 0x89, 0x1a, ANY64, 0, 0, 0,
	       0xff, GROUP),
	COMMAND(scsi_write, CHECKS_FOR_WRITE, 0x8a, 0xfa, BLOCKS_16),
	COMMAND(scsi_orwrite, CHECKS_FOR_WRITE, 0x8b, 0x1a, BLOCKS_16),
	COMMAND(scsi_write_and_verify, CHECKS_FOR_WRITE, 0x8e, 0xf2, BLOCKS_16),
	COMMAND(scsi_verify, CHECKS_FOR_READ, 0x8f, 0xf6, BLOCKS_16),
	COMMAND(scsi_prefetch, CHECKS_FOR_READ, 0x90, 0x02, BLOCKS_16),
	COMMAND(scsi_synchronize_cache, CHECKS_FOR_CHANGE, 0x91, 0x06, BLOCKS_16),
	COMMAND(scsi_write_same, CHECKS_FOR_WRITE, 0x93, 0x09, BLOCKS_16),
	OPTION(can_write_atomically, scsi_write_atomic, CHECKS_FOR_WRITE, 0x9c, 0x18, ANY64, 0, 0,
	       ANY16, GROUP),
	ACTION(scsi_read_capacity_16, CHECKS_FOR_RESERVE, 0x9e, 0x10, ANY64, ANY32, 0x01),
	ACTION(scsi_get_lba_status, CHECKS_FOR_READ, 0x9e, 0x12, ANY64, ANY32),

	COMMAND(scsi_report_luns, 0, 0xa0, 0, 0xff, 0, 0, 0, ANY32),
	ACTION(report_opcodes, CHECKS_FOR_QUERY, 0xa3, 0x0c, 0x87, 0xff, ANY16, ANY32),
	ACTION(scsi_report_task_management, CHECKS_FOR_QUERY, 0xa3, 0x0d, 0x80, 0, 0, 0, ANY32),
	COMMAND(scsi_read, CHECKS_FOR_READ, 0xa8, 0xfe, BLOCKS_12),
	COMMAND(scsi_write, CHECKS_FOR_WRITE, 0xaa, 0xfa, BLOCKS_12),
	COMMAND(scsi_write_and_verify, CHECKS_FOR_WRITE, 0xae, 0xf2, BLOCKS_12),
	COMMAND(scsi_verify, CHECKS_FOR_READ, 0xaf, 0xf6, BLOCKS_12),
	COMMAND(scsi_read_defect_data, CHECKS_FOR_READ, 0xb7, 0x1f, ANY32, ANY32),
};

#define COMMANDS_END (commands + ARRAY_SIZE(commands))

const struct scsi_command *scsi_commands_by_opcode[256];

/* All other commands are idempotent. */
static bool keeps_note(scsi_handler *run)
{
	return run == scsi_compare_and_write || run == scsi_persistent_reserve_out ||
	       run == scsi_reserve || run == scsi_release || run == scsi_mode_select ||
	       run == scsi_start_stop_unit;
}

static __attribute__((constructor)) void index_commands(void)
{
	for (struct scsi_command *command = commands; command < COMMANDS_END; command++) {
		uint8_t *reserved = (uint8_t *)command->reserved;
		unsigned length = cdb_bytes(command->usage);

		for (unsigned byte = 1; byte < length; byte++)
			reserved[byte] = ~command->usage[byte];
		reserved[length - 1] &= ~VENDOR_BITS;
		if (length == 6)
			reserved[1] &= ~LEGACY_LUN_BITS;
		command->keeps_note = keeps_note(command->run);
		command->needs_examining =
			command->has_service_action || command->keeps_note || command->offered;
		if (!scsi_commands_by_opcode[command->usage[0]])
			scsi_commands_by_opcode[command->usage[0]] = command;
	}
}

const struct scsi_command *scsi_find_action(const struct scsi_command *first, unsigned action)
{
	for (const struct scsi_command *command = first;
	     command < COMMANDS_END && command->usage[0] == first->usage[0]; command++)
		if (command->usage[1] == action)
			return command;
	return NULL;
}

/* ---- REPORT SUPPORTED OPERATION CODES ---- */

#define WANTS_TIMEOUTS 0x80

enum reporting_option {
	REPORT_ALL,
	REPORT_OPCODE,
	REPORT_ACTION,
	REPORT_EITHER,
};

static bool is_offered(const struct scsi_command *command, const struct scsi_task *task)
{
	return command && (!command->offered || command->offered(scsi_bdev(task)));
}

/* Zero means that we name no time-out: it depends on the device. */
static void add_timeouts(struct scsi_reply *reply)
{
	static const uint8_t descriptor[12] = { 0, sizeof(descriptor) - 2 };

	scsi_reply_add(reply, descriptor, sizeof(descriptor));
}

static bool report_all(struct scsi_task *task, bool timeouts)
{
	uint8_t header[4];
	struct scsi_reply reply = scsi_reply_start(task, cdb_length(task->cdb), sizeof(header));

	for (const struct scsi_command *command = commands; command < COMMANDS_END; command++) {
		uint8_t entry[8] = { [0] = command->usage[0],
				     [3] = command->has_service_action ? command->usage[1] : 0,
				     [5] = (timeouts ? 0x02 : 0) | command->has_service_action,
				     [7] = cdb_bytes(command->usage) };

		if (!is_offered(command, task))
			continue;
		scsi_reply_add(&reply, entry, sizeof(entry));
		if (timeouts)
			add_timeouts(&reply);
	}
	put32(header, reply.bytes - sizeof(header));
	return scsi_reply_end(&reply, header, sizeof(header));
}

static bool report_one(struct scsi_task *task, const struct scsi_command *command, bool timeouts)
{
	uint8_t header[4] = { [1] = 0x01 /* not supported */ };
	struct scsi_reply reply = scsi_reply_start(task, cdb_length(task->cdb), sizeof(header));

	if (is_offered(command, task)) {
		header[1] = (timeouts ? 0x80 : 0) | 0x03 /* supported, as the standard says */;
		header[3] = cdb_bytes(command->usage);
		scsi_reply_add(&reply, command->usage, header[3]);
		if (timeouts)
			add_timeouts(&reply);
	}
	return scsi_reply_end(&reply, header, sizeof(header));
}

static bool report_opcodes(struct scsi_task *task)
{
	const struct scsi_command *command = scsi_commands_by_opcode[task->cdb[3]];
	unsigned option = task->cdb[2] & ~WANTS_TIMEOUTS, action = get16(task->cdb + 4);
	bool timeouts = task->cdb[2] & WANTS_TIMEOUTS;

	if (option == REPORT_ALL)
		return report_all(task, timeouts);
	if (option > REPORT_EITHER ||
	    (command && option == (command->has_service_action ? REPORT_OPCODE : REPORT_ACTION)))
		return scsi_bad_cdb_field(task, 2);
	if (command && command->has_service_action)
		command = scsi_find_action(command, action);
	else if (option == REPORT_EITHER && action)
		command = NULL;
	return report_one(task, command, timeouts);
}
