/* SCSI disks over block devices. Knows nothing of the transport. */
#pragma once

#include "vscsi/bdev/range_lock.h"

#define SCSI_MAX_TARGETS	256
#define SCSI_MAX_LUNS		256 /* a target */
#define SCSI_CDB_BYTES		16
#define SCSI_SENSE_BYTES	32
#define SCSI_MAX_TRANSFER_BYTES (32 * MiB)

/* Where reservations are kept. The folder is made when it is first needed. Call it once. */
void scsi_set_state_dir(const char *path);

/* From any thread. Whether a worker that nobody waits for is still stuck in that folder. */
bool scsi_state_dir_hangs(void);

/* ---- Ports: one initiator, and the disks that it sees. All Control. ---- */

struct scsi_port;

enum scsi_event {
	SCSI_LUN_ADDED,
	SCSI_LUN_REMOVED,
	SCSI_LUN_RESIZED,
};

/* Control. Must not wait. */
typedef void scsi_event_fn(void *arg, enum scsi_event event, unsigned target, unsigned lun);

/* `name` is the initiator's lasting identity, which reservations refer to. */
struct scsi_port *scsi_port_create(const char *name, scsi_event_fn *on_event, void *arg);
void scsi_port_free(struct scsi_port *port); /* waits; removes the LUNs that are left */

struct scsi_lun_config {
	unsigned target;
	unsigned lun;
	struct bdev *bdev;
	bool read_only;
	const char *serial; /* NULL: from the device's UUID */
	const char *wwn;    /* an NAA identifier in hex; NULL: from the device's UUID */
	uuid_t host_id;	    /* the VM, to storage that keeps reservations; null if it has none */
};

/*
 * Waits. A device that is on several ports is one logical unit. Deleting it removes its LUNs.
 * -ENODEV if the port or the device is deleted meanwhile; either may be gone after any failure.
 */
int scsi_port_add(struct scsi_port *port, const struct scsi_lun_config *config,
		  struct error *error);

/* Whether it would have the serial number or WWN of a LUN whose device is not there. */
bool scsi_lun_clashes(const struct scsi_lun_config *config, const struct scsi_lun_config *absent,
		      const uuid_t absent_uuid);

#define SCSI_ALL_LUNS (-1)
int scsi_port_remove(struct scsi_port *port, unsigned target, int lun,
		     struct error *error); /* waits */

/* In order of target and LUN; NULL starts and ends. */
const struct scsi_lun_config *scsi_port_next(struct scsi_port *port,
					     const struct scsi_lun_config *previous);

/* How many of its commands have failed, apart from failures that guests expect. */
uint64_t scsi_port_failures(const struct scsi_port *port);

/* Waits. The initiator is about to send commands, perhaps having migrated from another daemon. */
void scsi_port_resume(struct scsi_port *port);

/* Waits, briefly. The initiator has no command left, and sends none until it resumes. */
void scsi_port_suspend(struct scsi_port *port, bool migrating);

/* The initiator may be about to migrate: log any state that will not follow it. */
void scsi_port_migrating(struct scsi_port *port);

/* Waits. The initiator has gone and none of its commands is left: an I_T nexus loss. */
void scsi_port_disconnect(struct scsi_port *port);

/* ---- Commands. On any reactor. ---- */

enum scsi_direction {
	SCSI_NO_DATA,
	SCSI_FROM_DEVICE,
	SCSI_TO_DEVICE,
};

/* What became of a command, as the transport sees it. */
enum scsi_outcome {
	SCSI_COMPLETED, /* see `status` */
	SCSI_NO_TARGET,
	SCSI_OVERRUN, /* the buffer is too short for the command, and nothing was moved */
	SCSI_ABORTED,
	SCSI_RESET,
	SCSI_CANCELLED, /* by scsi_cancel(): not to be answered, but to be run again */
};

/* private: a command in the task set, where aborts, LUN removal and range locks find it. */
struct scsi_task_entry {
	struct tracked_request request;
	uint8_t abort_outcome; /* SCSI_COMPLETED, or the outcome that an abort asks for */
	bool has_sequence;     /* `request.io` is the sequence's, not the task's */
	bool on_workqueue;
	bool cancelled; /* by scsi_cancel() */
	bool parked;
	uint8_t wait; /* an enum scsi_wait, if it is parked */
};

struct scsi_task {
	/* From the transport. The CDB must be a copy. The vectors may be shortened in place. */
	uint8_t cdb[SCSI_CDB_BYTES];
	uint64_t tag;
	struct io_vec data;
	struct io_vec pi; /* count 0 if the initiator sent or asked for none */
	void (*done)(struct scsi_task *task);
	uint8_t direction;

	/* Results. */
	uint8_t outcome;
	uint8_t status;
	uint8_t sense_bytes;
	uint32_t residual_bytes; /* of `data` */

	/* private, and not zeroed between commands */
	struct scsi_chan *chan;
	struct scsi_task_entry entry;
	struct bdev_io io;

	uint8_t sense[SCSI_SENSE_BYTES];
};

/*
 * Control; before the first command. A transport that resubmits unanswered commands after a crash
 * must keep a 16-bit note for each, in memory that outlasts the daemon. The note is 0 for a new
 * command, and UINT16_MAX if it was lost. `note_of` may be called from any thread.
 */
typedef volatile uint16_t *scsi_note_fn(struct scsi_task *task);
void scsi_port_keep_notes(struct scsi_port *port, scsi_note_fn *note_of);

/* True if the results are final. Otherwise `done` runs once, later, on this reactor. */
bool scsi_execute(struct scsi_port *port, unsigned target, unsigned lun, struct scsi_task *task);

/*
 * On the command's reactor, as bdev_cancel(): if it only waits, it ends as SCSI_CANCELLED, perhaps
 * at once. The task may also be one that has ended, or that is all zeroes.
 */
void scsi_cancel(struct scsi_task *task);

/* ---- Task management ---- */

enum scsi_tmf {
	SCSI_ABORT_TASK,
	SCSI_ABORT_TASK_SET,
	SCSI_CLEAR_ACA,
	SCSI_CLEAR_TASK_SET,
	SCSI_I_T_NEXUS_RESET,
	SCSI_LOGICAL_UNIT_RESET,
	SCSI_QUERY_TASK,
	SCSI_QUERY_TASK_SET,
};

enum scsi_tmf_result {
	SCSI_TMF_COMPLETE,
	SCSI_TMF_SUCCEEDED,
	SCSI_TMF_REJECTED,
	SCSI_TMF_NO_TARGET,
	SCSI_TMF_INCORRECT_LUN,
};

/*
 * Control, waits. When it returns, `done` has run for every command that it affects. The transport
 * first hands over what the initiator has already posted, and keeps the port alive meanwhile.
 */
enum scsi_tmf_result scsi_manage(struct scsi_port *port, enum scsi_tmf function, unsigned target,
				 unsigned lun, uint64_t tag);
