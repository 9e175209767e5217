/*
 * Feeds the SCSI layer CDBs and parameter lists from two initiators, on disks of two kinds. An
 * input is a run of commands, each a struct fuzz_command and then the start of its buffer.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "scsi/command.h"
#include "support/initiator.h"

#define MOST_COMMANDS 16

struct fuzz_command {
	uint8_t second_initiator : 1;
	uint8_t lun : 2; /* the last two are absent */
	uint8_t to_device : 1;
	uint8_t with_tuples : 1;
	uint8_t reset_first : 1;
	uint8_t tidy_cdb : 1;
	uint8_t given_words; /* of four bytes; the rest of the buffer is zero */
	uint16_t buffer_bytes;
	uint8_t cdb[SCSI_CDB_BYTES];
};

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes);

static struct initiator initiators[2];
static const char *state_dir;
static bool needs_replugging = true;

static void start(void)
{
	unsigned cpu = sched_getcpu();
	struct error error;

	if (reactors_start(&(struct reactor_options){ .count = 1, .cpus = &cpu }, &error))
		abort();
	state_dir = use_temporary_state_dir();
}

static void plug_in(void)
{
	struct bdev *plain = make_ram_disk("plain", 1024, 512, 0);
	struct scsi_lun_config guarded = { .lun = 1,
					   .bdev = make_ram_disk("guarded", 64, 4096, 1),
					   .wwn = "5000000000000000" };

	for (unsigned i = 0; i < ARRAY_SIZE(initiators); i++) {
		initiator_open(&initiators[i], i ? "b" : "a", plain);
		if (scsi_port_add(initiators[i].port, &guarded, NULL))
			abort();
	}
	for (unsigned i = 0; i < ARRAY_SIZE(initiators); i++)
		send_cdb(&initiators[i], "a0"); /* clears the attention about LUN 1 */
	needs_replugging = false;
}

static void unplug(void)
{
	for (unsigned i = 0; i < ARRAY_SIZE(initiators) && initiators[i].port; i++)
		scsi_port_free(initiators[i].port);
	for (struct bdev *disk = bdev_next(NULL); disk; disk = bdev_next(disk)) {
		char uuid[UUID_STR_LEN], *path;

		uuid_unparse_lower(disk->uuid, uuid);
		path = xasprintf("%s/%s.lu", state_dir, uuid);
		remove(path);
		free(path);
	}
	bdev_delete_all();
}

static void require(bool promise, const char *what)
{
	if (!promise) {
		fprintf(stderr, "broken promise: %s\n", what);
		abort();
	}
}

/* Or hardly any random CDB would get past the check of reserved bits. */
static void tidy(uint8_t *cdb)
{
	const struct scsi_command *command = scsi_commands_by_opcode[cdb[0]];

	if (command && command->has_service_action)
		command = scsi_find_action(command, cdb[1] & CDB_SERVICE_ACTION);
	for (unsigned i = 1; command && i < SCSI_CDB_BYTES; i++)
		cdb[i] &= command->usage[i];
}

/* Reservations, settings and attentions must not carry over to the next input. Data may. */
static bool may_leave_state(const struct fuzz_command *command, const struct scsi_task *task)
{
	static const uint8_t opcodes[] = { 0x15, 0x16, 0x1b, 0x55, 0x56, 0x5f, 0x83 };

	return command->reset_first || (task->status == 0 && task->outcome == SCSI_COMPLETED &&
					memchr(opcodes, command->cdb[0], sizeof(opcodes)));
}

/* Buffers are of their exact size, so that the sanitizer sees any access past one. */
static void run(const struct fuzz_command *command, const uint8_t *given, size_t given_bytes)
{
	struct initiator *initiator = &initiators[command->second_initiator];
	const struct scsi_task *task = &initiator->task;
	uint32_t bytes = command->buffer_bytes;
	uint8_t *buffer = calloc(1, MAX(bytes, 1)), tuples[2 * BDEV_PI_BYTES] = { 0 };
	struct iovec segment;

	given_bytes = MIN(given_bytes, bytes);
	memcpy(buffer, given, given_bytes);
	initiator->lun = command->lun;
	if (command->reset_first)
		scsi_manage(initiator->port, SCSI_LOGICAL_UNIT_RESET, 0, command->lun, 0);
	if (command->with_tuples)
		initiator->pi = io_vec_over(&segment, tuples, sizeof(tuples));
	initiator_run(initiator, command->cdb,
		      command->to_device ? SCSI_TO_DEVICE : SCSI_FROM_DEVICE, buffer, bytes);

	require(task->residual_bytes <= bytes, "the residual is within the buffer");
	require(task->sense_bytes <= SCSI_SENSE_BYTES &&
			(task->sense_bytes != 0) == (task->status == 0x02),
		"sense data comes with CHECK CONDITION, and only then");
	require(!command->to_device || memcmp(buffer, given, given_bytes) == 0,
		"a buffer for the device is not written");
	needs_replugging |= may_leave_state(command, task);
	free(buffer);
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes)
{
	struct fuzz_command command;

	if (!state_dir)
		start();
	control_lock();
	if (needs_replugging) {
		unplug();
		plug_in();
	}
	for (unsigned i = 0; i < MOST_COMMANDS && bytes >= sizeof(command); i++) {
		size_t given_bytes;

		memcpy(&command, input, sizeof(command));
		if (command.tidy_cdb)
			tidy(command.cdb);
		given_bytes = MIN(command.given_words * 4U, bytes - sizeof(command));
		run(&command, input + sizeof(command), given_bytes);
		input += sizeof(command) + given_bytes;
		bytes -= sizeof(command) + given_bytes;
	}
	control_unlock();
	return 0;
}
