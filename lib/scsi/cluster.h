/*
 * A unit whose storage keeps its state for all hosts, in place of the state file. The daemons that
 * serve it are its cluster.
 *
 * A change holds `change_lock` throughout, and `file_lock` only while it loads and stores. It waits
 * for the other daemons without that, as they may be waiting for this one to reload.
 */
#pragma once

#include "record.h"
#include "unit.h"

struct scsi_cluster {
	/* Constant. */
	struct bdev_member member;
	const struct bdev_record_ops *ops;
	struct scsi_lu *lu;

	/* Control, and replaced only under `file_lock`. */
	struct scsi_record *record; /* the one in force */
	struct bdev_record stored;  /* its bytes */

	/* Control. */
	bool joined;
	bool unreadable;
	bool unfenced;		/* the storage lacks the mark that the state calls for */
	uint64_t spread_serial; /* every daemon is known to enforce this record */
};

/* ---- cluster.c. All Control, and all wait. ---- */

/* Under `change_lock`. Sets `joined` if it succeeds, and reloads in any case. */
void scsi_cluster_join(struct scsi_cluster *cluster);

/* Under `file_lock`. Loads the record, and puts it in force. */
int scsi_cluster_load(struct scsi_cluster *cluster, struct error *error);

/* A copy of the record in force, with the next serial. It does not wait. */
struct scsi_record *scsi_cluster_draft(const struct scsi_cluster *cluster);

/*
 * Under `file_lock`. Takes the draft, and puts it in force. `author` gets no notice that is for
 * all. -ESTALE if another daemon was quicker.
 */
int scsi_cluster_store(struct scsi_cluster *cluster, struct scsi_record *draft, const char *author,
		       struct error *error);

/* Without `file_lock`. Returns 0 once the record in force here is so in every daemon. */
int scsi_cluster_spread(struct scsi_cluster *cluster, struct error *error);

/* Raises the attentions among the notices after that serial. It does not wait. */
void scsi_raise_notices(struct scsi_nexus *nexus, const uint64_t *notices, uint64_t serial);
enum scsi_notice scsi_notice_for(enum scsi_verdict attention);

/* ---- cluster_change.c ---- */

/* Control, waits; under `change_lock`. As scsi_lu_change(). */
enum scsi_verdict scsi_cluster_change(struct scsi_cluster *cluster, struct scsi_change *change);

/* The same. Makes `state` the unit's, or else its state file if the storage has nothing newer. */
int scsi_cluster_import(struct scsi_cluster *cluster, const struct scsi_state *state,
			struct error *error);

/* The same. Marks the storage as fenced, or not, as the state calls for. */
void scsi_cluster_match_fence(struct scsi_cluster *cluster);

/* ---- cluster_initiators.c ---- */

/* Whether the record has that name for another daemon. */
bool scsi_cluster_has_namesake(const struct scsi_cluster *cluster, const struct scsi_record *record,
			       const char *name);

/* Control, waits. As scsi_cluster_arrive(), for every running VM whose arrival is not done. */
void scsi_cluster_arrive_again(struct scsi_lu *lu);

/* Control, waits; under `file_lock`. Records VMs here whose name is also in use elsewhere. */
void scsi_cluster_note_namesakes(struct scsi_cluster *cluster);

uint32_t scsi_cluster_answer(struct bdev_member *member, const char *name);
