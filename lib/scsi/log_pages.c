/* LOG SENSE: the device's own counters, which all of its VMs add to. */
#include "sequence.h"

#define PAGE_CODE 0x3f

enum log_page {
	SUPPORTED_PAGES = 0x00,
	WRITE_COUNTERS = 0x02,
	READ_COUNTERS = 0x03,
	GENERAL_STATISTICS = 0x19,
};

enum page_control {
	THRESHOLDS,
	CUMULATIVE_VALUES,
};

static const uint8_t page_codes[] = { SUPPORTED_PAGES, WRITE_COUNTERS, READ_COUNTERS,
				      GENERAL_STATISTICS };

static void add_parameter(struct scsi_reply *reply, uint16_t code, const uint64_t *values,
			  unsigned count)
{
	const uint8_t *cdb = reply->task->cdb;
	uint8_t field[8] = { code >> 8, code, 0x20 /* not saved */, count * sizeof(field) };

	if (code < get16(cdb + 5))
		return;
	scsi_reply_add(reply, field, 4);
	for (unsigned i = 0; i < count; i++) {
		/* There are no thresholds, and every default is zero. */
		put64(field, cdb[2] >> 6 == CUMULATIVE_VALUES ? values[i] : 0);
		scsi_reply_add(reply, field, sizeof(field));
	}
}

static void add_counters(struct scsi_reply *reply, const struct bdev_op_stats *stats,
			 uint64_t errors)
{
	uint64_t bytes = stats->blocks << reply->task->chan->block_shift;

	add_parameter(reply, 0x0005, &bytes, 1);
	add_parameter(reply, 0x0006, &errors, 1);
}

static void add_statistics(struct scsi_reply *reply, const struct bdev_op_stats *reads,
			   const struct bdev_op_stats *writes)
{
	const uint64_t totals[8] = { reads->requests, writes->requests, writes->blocks,
				     reads->blocks,   reads->total_ns,	writes->total_ns };
	const uint64_t interval = UINT64_C(9) << 32 | 1; /* 1e-9 s */

	add_parameter(reply, 0x0001, totals, ARRAY_SIZE(totals));
	add_parameter(reply, 0x0003, &interval, 1);
}

static void reply_counters(struct scsi_sequence *seq)
{
	const struct bdev_op_stats *stats = scsi_sequence_data(seq, struct bdev_stats)->op;
	struct scsi_task *task = seq->task;
	struct scsi_lu *lu = task->chan->nexus->lu;
	uint8_t code = task->cdb[2] & PAGE_CODE, header[4] = { 0x80 /* not saved */ | code };
	struct scsi_reply reply = scsi_reply_start(task, cdb_length(task->cdb), sizeof(header));

	if (code == WRITE_COUNTERS)
		add_counters(&reply, &stats[BDEV_WRITE], lu->write_errors);
	else if (code == READ_COUNTERS)
		add_counters(&reply, &stats[BDEV_READ], lu->read_errors);
	else
		add_statistics(&reply, &stats[BDEV_READ], &stats[BDEV_WRITE]);
	put16(header + 2, reply.bytes - sizeof(header));
	if (reply.bytes == sizeof(header))
		scsi_bad_cdb_field(task, 5); /* it asked to start past the last parameter */
	else
		scsi_reply_end(&reply, header, sizeof(header));
	scsi_sequence_finish(seq);
}

static void gather_counters(struct scsi_sequence *seq)
{
	bdev_get_stats(seq->task->chan->nexus->lu->bdev, -1,
		       scsi_sequence_data(seq, struct bdev_stats));
}

static void ask_for_counters(struct scsi_sequence *seq)
{
	scsi_sequence_on_workqueue(seq, gather_counters, reply_counters);
}

bool scsi_log_sense(struct scsi_task *task)
{
	uint8_t code = task->cdb[2] & PAGE_CODE;
	uint8_t list[4 + sizeof(page_codes)] = { [3] = sizeof(page_codes) };

	if (!memchr(page_codes, code, sizeof(page_codes)))
		return scsi_bad_cdb_field(task, 2);
	if (task->cdb[3])
		return scsi_bad_cdb_field(task, 3);
	if (code != SUPPORTED_PAGES)
		return scsi_sequence_start(task, NO_BLOCKS, ask_for_counters);
	memcpy(list + 4, page_codes, sizeof(page_codes));
	return scsi_reply(task, cdb_length(task->cdb), list, sizeof(list));
}
