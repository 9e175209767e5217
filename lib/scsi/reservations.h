/* What PERSISTENT RESERVE IN and OUT share with storage that keeps the reservations itself. */
#pragma once

#include "sequence.h"
#include "vscsi/bdev/hosts.h"

#define APTPL 0x01 /* in a request's flags */

enum service_action {
	REGISTER,
	RESERVE,
	RELEASE,
	CLEAR,
	PREEMPT,
	PREEMPT_AND_ABORT,
	REGISTER_AND_IGNORE_KEY,
};

/* A PERSISTENT RESERVE OUT. */
struct request {
	enum service_action action;
	enum scsi_reservation_type type;
	uint64_t key;
	uint64_t action_key;
	uint8_t flags;
};

static inline bool all_are_holders(enum scsi_reservation_type type)
{
	return type >= WRITE_EXCLUSIVE_ALL_REGISTRANTS;
}

static inline bool admits_registrants(enum scsi_reservation_type type)
{
	return type >= WRITE_EXCLUSIVE_REGISTRANTS_ONLY;
}

/* ---- reservations.c ---- */

struct request scsi_reservation_request(const struct scsi_sequence *seq);
enum scsi_verdict scsi_apply_request(struct scsi_change *change, const struct request *request);

/* ---- reservation_reports.c ---- */

/* `abilities` is NULL unless the storage keeps the reservations. */
bool scsi_report_reservations(struct scsi_task *task, const struct scsi_state *state,
			      const struct bdev_reservation_abilities *abilities);

/* ---- offload_commands.c: the first steps of the two commands ---- */

scsi_step scsi_offload_in, scsi_offload_out;

/* ---- offload.c. Control, and all wait. ---- */

/* The others need these around them. False if the storage no longer keeps the reservations. */
bool scsi_offload_begin(struct scsi_nexus *nexus);
void scsi_offload_end(struct scsi_nexus *nexus);

/* From now on, and also once this returns, all of the VM's requests go as its own host. */
int scsi_offload_use_own_host(struct scsi_nexus *nexus, struct error *error);

/* Registrants are named by their host identifiers. */
int scsi_offload_read(struct scsi_nexus *nexus, uint64_t patience_ns, struct scsi_state *state,
		      struct error *error);

/* The VM knows this state, so no unit attention is due for it. This one does not wait. */
void scsi_offload_remember(struct scsi_nexus *nexus, const struct scsi_state *state);

/* The same, after raising any unit attention for what others have done. True if there is one. */
bool scsi_offload_announce(struct scsi_nexus *nexus, const struct scsi_state *state);
