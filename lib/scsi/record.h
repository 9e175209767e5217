/*
 * A unit's state as storage keeps it for all hosts. An initiator there is a controller's name and
 * a daemon, "name/0123456789abcdef", so that two VMs never count as one. A daemon's view of the
 * state has plain names for its own initiators.
 */
#pragma once

#include "state.h"
#include "vscsi/bdev/reservations.h"

#define MAX_INITIATORS (2 * MAX_REGISTRANTS)
#define MAX_RECEIPTS   64

/* Stored. */
enum scsi_notice {
	NOTICE_ABORT,
	NOTICE_RESET,
	NOTICE_RESERVATIONS_PREEMPTED,
	NOTICE_REGISTRATIONS_PREEMPTED,
	NOTICE_RESERVATIONS_RELEASED,
	NOTICE_MODE_CHANGED,
	NOTICE_COUNT,
};

/* The next two are stored as they are. */
struct scsi_initiator {
	char name[NAME_BYTES];
	uint64_t notices[NOTICE_COUNT]; /* for each, the serial of the last change that gave it */
};

/* A daemon's last change for a command, by which its next run learns whether that was stored. */
struct scsi_receipt {
	uint64_t daemon, token;
};

struct scsi_record {
	uint64_t serial;   /* counts the changes; 0 if nothing is stored */
	uint64_t importer; /* the daemon whose state file this is a copy of, or 0 */
	uint64_t notices_to_all[NOTICE_COUNT];
	struct scsi_state state;

	/* Both lists have the oldest first. */
	unsigned initiator_count, receipt_count;
	struct scsi_initiator initiators[MAX_INITIATORS];
	struct scsi_receipt receipts[MAX_RECEIPTS];
};

/* ---- record_format.c ---- */

struct bdev_record scsi_record_encode(const struct scsi_record *record);
int scsi_record_decode(struct bdev_record stored, struct scsi_record *record, struct error *error);

/* ---- record.c ---- */

struct scsi_name {
	char text[NAME_BYTES];
};

/* A name that already has its daemon stays as it is. */
struct scsi_name scsi_qualify(const char *name, uint64_t daemon);
bool scsi_split_name(const char *qualified, struct scsi_name *plain, uint64_t *daemon);

void scsi_record_view(const struct scsi_record *record, uint64_t daemon, struct scsi_state *view);
void scsi_record_set_view(struct scsi_record *record, uint64_t daemon,
			  const struct scsi_state *view);

/* These take qualified names. */
const struct scsi_initiator *scsi_record_find(const struct scsi_record *record, const char *name);
struct scsi_initiator *scsi_record_add(struct scsi_record *record, const char *name);

/* The initiator has migrated. */
void scsi_record_move(struct scsi_record *record, const char *plain, uint64_t from, uint64_t to);

uint64_t scsi_record_receipt(const struct scsi_record *record, uint64_t daemon); /* 0 if none */
void scsi_record_set_receipt(struct scsi_record *record, struct scsi_receipt receipt);
