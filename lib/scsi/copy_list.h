/* An EXTENDED COPY's parameter list, once checked. */
#pragma once

#include "command.h"

#define COPY_HEADER_BYTES  16
#define COPY_DISK_BYTES	   32
#define COPY_SEGMENT_BYTES 28
#define MAX_COPY_DISKS	   16
#define MAX_COPY_SEGMENTS  64
#define MAX_COPY_DESCRIPTOR_BYTES                                                                  \
	(MAX_COPY_DISKS * COPY_DISK_BYTES + MAX_COPY_SEGMENTS * COPY_SEGMENT_BYTES)

#define COPY_BY_IDENTIFIER  0xe4 /* the only kind of disk descriptor */
#define COPY_BLOCK_TO_BLOCK 0x02 /* and of segment */

enum copy_side {
	SOURCE,
	DESTINATION,
	SIDE_COUNT,
};

/* No pointer, as the disk may be removed between two steps. */
struct copy_place {
	uint64_t nexus_id;
	uint64_t lba;
	uint8_t target;
	uint8_t lun;
};

struct copy_segment {
	struct copy_place places[SIDE_COUNT];
	uint32_t bytes;
};

struct copy_list {
	bool has_id;
	bool holds_result;
	uint8_t id;
	unsigned segment_count;
	struct copy_segment segments[MAX_COPY_SEGMENTS];
};

/* Returns true if the list is at fault, which ends the command. */
bool scsi_take_copy_list(struct scsi_task *task, struct copy_list *list);

/* Why the initiator may not use `chan` for that side now, or GOOD. */
static inline enum scsi_verdict copy_verdict(const struct scsi_chan *chan, enum copy_side side)
{
	return scsi_condition_verdict(chan->conditions &
				      (side == SOURCE ? CHECKS_FOR_READ : CHECKS_FOR_WRITE));
}
