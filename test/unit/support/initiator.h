/* Plays a SCSI transport. Hold the control lock, as unit_main() does. */
#pragma once

#include "vscsi/scsi.h"

/* A status, a sense key and an additional sense code, such as 0x02052400; or one of these. */
#define SAW_GOOD	0
#define SAW_CONFLICT	0x18000000
#define SAW_OUTCOME(of) (0x7f000000 | (of))

struct initiator {
	struct scsi_port *port;
	unsigned target;
	unsigned lun;
	struct io_vec pi;      /* for the next command only */
	struct scsi_task task; /* the last command */
};

/* Spaces are ignored. Returns the number of bytes. */
size_t from_hex(const char *hex, uint8_t *bytes);

/* Makes a state folder that is removed at exit, and returns its path. */
const char *use_temporary_state_dir(void);

struct bdev *make_ram_disk(const char *name, uint64_t nblocks, uint32_t block_size,
			   uint8_t pi_type);

/* A connected port with `disk` as target 0, LUN 0. */
void initiator_open(struct initiator *initiator, const char *name, struct bdev *disk);

/* Runs a command on each reactor in turn, from a buffer in two uneven segments. */
uint32_t initiator_run(struct initiator *initiator, const uint8_t cdb[SCSI_CDB_BYTES],
		       enum scsi_direction direction, void *buffer, uint32_t bytes);

/* CDBs, parameter lists and replies are in hex. */
uint32_t send_cdb(struct initiator *initiator, const char *cdb);
uint32_t send_data(struct initiator *initiator, const char *cdb, const void *data, uint32_t bytes);
uint32_t send_list(struct initiator *initiator, const char *cdb, const char *list);
uint32_t fetch_data(struct initiator *initiator, const char *cdb, void *data, uint32_t bytes);

/* Is it GOOD, with just this reply and nothing written after it? Prints what came if not. */
bool replies(struct initiator *initiator, const char *cdb, const char *reply);
bool sense_is(const struct initiator *initiator, const char *sense);
