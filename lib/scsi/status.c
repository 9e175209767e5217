/* Small commands that report the unit's status and size. */
#include "command.h"

/* For commands such as TEST UNIT READY, which only check the conditions. */
bool scsi_do_nothing(struct scsi_task *task)
{
	return true;
}

bool scsi_request_sense(struct scsi_task *task)
{
	enum scsi_verdict verdict;

	/* First, so that an attention is not taken and then lost. */
	if (!scsi_use_buffer(task, SCSI_FROM_DEVICE, cdb_length(task->cdb)))
		return true;
	verdict = scsi_take_attention(task->chan);
	return scsi_reply_sense(
		task,
		verdict ? verdict : scsi_condition_verdict(task->chan->conditions & COND_STOPPED));
}

bool scsi_list_luns(struct scsi_task *task, struct scsi_target *target)
{
	uint8_t header[8] = { 0 };
	bool only_well_known = task->cdb[2] == 0x01;
	struct scsi_reply reply;

	if (task->cdb[2] > 0x02)
		return scsi_bad_cdb_field(task, 2);
	reply = scsi_reply_start(task, cdb_length(task->cdb), sizeof(header));
	for (unsigned lun = 0; target && !only_well_known && lun < target->lun_limit; lun++) {
		const uint8_t entry[8] = { 0, lun };
		struct scsi_nexus *nexus = target->luns[lun];

		if (nexus) {
			scsi_drop_attention(nexus, REPORTED_LUNS_CHANGED);
			scsi_reply_add(&reply, entry, sizeof(entry));
		}
	}
	put32(header, reply.bytes - sizeof(header));
	return scsi_reply_end(&reply, header, sizeof(header));
}

bool scsi_report_luns(struct scsi_task *task)
{
	struct scsi_nexus *nexus = task->chan->nexus;

	return scsi_list_luns(task, scsi_find_target(nexus->port, nexus->config.target));
}

bool scsi_read_capacity_10(struct scsi_task *task)
{
	const struct bdev *bdev = scsi_bdev(task);
	uint64_t last_lba = bdev->nblocks - 1;
	uint8_t data[8];

	put32(data, MIN(last_lba, UINT32_MAX));
	put32(data + 4, bdev->block_size);
	return scsi_reply(task, sizeof(data), data, sizeof(data));
}

bool scsi_read_capacity_16(struct scsi_task *task)
{
	const struct bdev *bdev = scsi_bdev(task);
	uint8_t data[32] = { 0 };

	put64(data, bdev->nblocks - 1);
	put32(data + 8, bdev->block_size);
	if (bdev->pi_type)
		data[12] = (bdev->pi_type - 1) << 1 | 0x01;
	data[13] = __builtin_ctz(scsi_blocks_per_physical(bdev));
	put16(data + 14, bdev->aligned_lba & 0x3fff);
	if (bdev->can_unmap)
		data[14] |= 0x80 /* LBPME */ | bdev->unmap_zeroes << 6;
	return scsi_reply(task, cdb_length(task->cdb), data, sizeof(data));
}

/* The lists are empty, in whichever format. */
bool scsi_read_defect_data(struct scsi_task *task)
{
	bool is_short = cdb_bytes(task->cdb) == 10;
	unsigned request = is_short ? 2 : 1;
	const uint8_t data[8] = { [1] = task->cdb[request] };

	if ((data[1] & 0x07) == 0x07)
		return scsi_bad_cdb_field(task, request);
	return scsi_reply(task, cdb_length(task->cdb), data, is_short ? 4 : 8);
}
