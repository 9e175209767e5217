/* The command table, and what handlers use to take data, give data and fail. */
#pragma once

#include "unit.h"

#define MAX_UNMAP_BLOCKS      (1U << 20)
#define MAX_UNMAP_DESCRIPTORS 256
#define MAX_WRITE_SAME_BLOCKS (1U << 20)
#define RELATIVE_TARGET_PORT  1
#define NAA_DESIGNATOR	      0x0103 /* binary; names the logical unit */

/* Returns true if the command is over; false if it has joined the task set. */
typedef bool scsi_handler(struct scsi_task *task);

struct scsi_command {
	scsi_handler *run;
	uint16_t checks;
	bool has_service_action;
	bool keeps_note;	       /* see journal.h */
	bool needs_examining;	       /* either of those is set, or `offered` is */
	uint64_t reserved[2];	       /* bits of the CDB that must be zero; made from `usage` */
	uint8_t usage[SCSI_CDB_BYTES]; /* opcode, service action, and the bits that may be set */
	bool (*offered)(const struct bdev *bdev); /* NULL for always */
};

/* ---- commands.c ---- */

/* The first entry for each opcode, or NULL. */
extern const struct scsi_command *scsi_commands_by_opcode[256];

const struct scsi_command *scsi_find_action(const struct scsi_command *first, unsigned action);

/* ---- execute.c ---- */

bool scsi_dispatch(struct scsi_task *task);

/* How a command fails under these conditions, or GOOD. Ignores unit attentions. */
enum scsi_verdict scsi_condition_verdict(unsigned conditions);

/* The disk as the guest knows it. */
static inline const struct bdev *scsi_bdev(const struct scsi_task *task)
{
	return &task->chan->nexus->lu->shown;
}

static inline const char *scsi_disk_name(const struct scsi_task *task)
{
	return task->chan->nexus->lu->bdev->name;
}

static inline const struct scsi_state *scsi_state(const struct scsi_task *task)
{
	return task->chan->lu_chan->state;
}

static inline bool scsi_in_range(const struct bdev *bdev, struct block_range range)
{
	uint64_t capacity = bdev->nblocks;

	return range.lba <= capacity && range.nblocks <= capacity - range.lba;
}

static inline uint32_t scsi_max_transfer_blocks(const struct scsi_task *task)
{
	return SCSI_MAX_TRANSFER_BYTES >> task->chan->block_shift;
}

static inline uint32_t scsi_blocks_per_physical(const struct bdev *bdev)
{
	return MAX(bdev->physical_block_size / bdev->block_size, 1);
}

static inline uint32_t scsi_buffer_bytes(const struct scsi_task *task, enum scsi_direction way)
{
	return task->direction == way ? task->data.bytes : 0;
}

/* ---- sense.c. Those that end a command return true, for its handler to return. ---- */

bool scsi_end(struct scsi_task *task, enum scsi_verdict verdict);
bool scsi_fail_at(struct scsi_task *task, enum scsi_verdict verdict, uint64_t information);
bool scsi_bad_cdb_field(struct scsi_task *task, unsigned byte);
bool scsi_bad_parameter(struct scsi_task *task, unsigned byte);
bool scsi_fail_io(struct scsi_task *task, const struct bdev_io *io);
bool scsi_abandon(struct scsi_task *task, enum scsi_outcome outcome);

/* Answers REQUEST SENSE. */
bool scsi_reply_sense(struct scsi_task *task, enum scsi_verdict verdict);

/* ---- report.c: lines for the log ---- */

void scsi_report_verdict(const struct scsi_task *task, enum scsi_verdict verdict) COLD;
void scsi_report_abandoned(const struct scsi_task *task) COLD;
void scsi_report_absent(struct scsi_port *port, unsigned target, unsigned lun,
			const struct scsi_task *task) COLD;

/* ---- data.c ---- */

/* Counts `bytes` as moved. If the buffer is shorter, ends the command and returns false. */
bool scsi_use_buffer(struct scsi_task *task, enum scsi_direction way, uint32_t bytes);

/* A reply in pieces. What lies past the allocation length is counted and dropped. */
struct scsi_reply {
	struct scsi_task *task;
	uint32_t room;
	uint32_t bytes;
};

/* Leaves a gap for the header, which usually holds the length and so is written last. */
struct scsi_reply scsi_reply_start(struct scsi_task *task, uint32_t allocation_bytes,
				   uint32_t header_bytes);
void scsi_reply_add(struct scsi_reply *reply, const void *piece, uint32_t bytes);
bool scsi_reply_end(struct scsi_reply *reply, const void *header, uint32_t header_bytes);

/* A reply in one piece. */
bool scsi_reply(struct scsi_task *task, uint32_t allocation_bytes, const void *data,
		uint32_t bytes);

/* ---- read_write.c ---- */

/* Checks the CDB's range against the disk and `max_blocks`. If it fails, ends the command. */
bool scsi_check_range(struct scsi_task *task, struct block_range range, uint32_t max_blocks);

/* Sets `task->io` up to write the guest's buffer. False if that is the end of the command. */
bool scsi_prepare_write(struct scsi_task *task);

/* ---- protection.c ---- */

/* Has `io` make and check tuples for its blocks, as a CDB's PROTECT field of `code` asks. */
void scsi_protect(struct bdev_io *io, const struct scsi_chan *chan, unsigned code);

/* Is `code` valid for this disk? If not, ends the command. */
bool scsi_check_protect_code(struct scsi_task *task, unsigned code);

/* The same for a READ or WRITE, with the guest's tuples. False if the command is over. */
bool scsi_protect_transfer(struct scsi_task *task, unsigned code) __attribute__((noinline));

/* ---- Handlers, by file ---- */

/* inquiry.c */
scsi_handler scsi_inquiry;
bool scsi_inquire_absent(struct scsi_task *task);

/* status.c */
scsi_handler scsi_do_nothing, scsi_request_sense, scsi_report_luns, scsi_read_capacity_10,
	scsi_read_capacity_16, scsi_read_defect_data;
bool scsi_list_luns(struct scsi_task *task, struct scsi_target *target);

/* stop.c */
scsi_handler scsi_start_stop_unit;

/* read_write.c */
scsi_handler scsi_read, scsi_write, scsi_synchronize_cache, scsi_prefetch;

/* mode.c and log_pages.c */
scsi_handler scsi_mode_sense, scsi_mode_select, scsi_log_sense;

/* provisioning.c */
scsi_handler scsi_unmap, scsi_write_same, scsi_get_lba_status;

/* verify.c */
scsi_handler scsi_verify, scsi_write_and_verify;

/* atomic.c */
scsi_handler scsi_compare_and_write, scsi_orwrite, scsi_write_atomic;
uint32_t scsi_max_compare_blocks(const struct bdev *bdev);
uint32_t scsi_max_atomic_blocks(const struct bdev *bdev);

/* copy.c */
scsi_handler scsi_extended_copy, scsi_receive_copy_status, scsi_receive_copy_parameters;
void scsi_forget_copies(struct scsi_nexus *nexus);

/* reservations.c and reservation_reports.c */
scsi_handler scsi_reserve, scsi_release, scsi_persistent_reserve_out, scsi_persistent_reserve_in;

enum scsi_verdict scsi_release_own(struct scsi_change *change);

/* manage.c */
scsi_handler scsi_report_task_management;
