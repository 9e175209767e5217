/*
 * EXTENDED COPY (LID1) and RECEIVE COPY RESULTS. A copy goes piece by piece. For each piece it
 * looks both disks up again, checks their conditions, and joins both task sets.
 */
#include "copy_list.h"
#include "sequence.h"

#define RETRY_LOCKED_NS (2 * NS_PER_MS)

/* A nexus keeps one word for each list identifier: bytes copied, segments begun, and these. */
enum copy_status {
	NO_COPY,
	COPY_RUNNING,
	COPY_SUCCEEDED,
	COPY_FAILED,
};

#define RESULT_STATUS(word)   ((word)&0xff)
#define RESULT_SEGMENTS(word) ((word) >> 8 & 0xffff)
#define RESULT_BYTES(word)    ((word) >> 24)

struct copy {
	struct copy_list list;
	unsigned segment;
	uint32_t segment_bytes_done;
	uint64_t bytes_done;
	bool offload_failed;

	/* The current piece. */
	bool in_task_sets;
	uint32_t piece_bytes;
	struct scsi_chan *chans[SIDE_COUNT];
	struct scsi_task_entry entries[SIDE_COUNT];
};

static struct copy *copy_of(struct scsi_sequence *seq)
{
	return scsi_sequence_data(seq, struct copy);
}

static void report(struct scsi_sequence *seq, enum copy_status status)
{
	const struct copy *copy = copy_of(seq);
	uint64_t segments = MIN(copy->segment + 1, copy->list.segment_count);

	if (copy->list.has_id)
		seq->task->chan->nexus->copy_results[copy->list.id] =
			status == NO_COPY ? 0 : copy->bytes_done << 24 | segments << 8 | status;
}

static void leave_task_sets(struct copy *copy)
{
	for (enum copy_side side = SOURCE; copy->in_task_sets && side < SIDE_COUNT; side++)
		scsi_task_set_remove(copy->chans[side], &copy->entries[side]);
	copy->in_task_sets = false;
}

static void clean_up(struct scsi_sequence *seq)
{
	struct copy *copy = copy_of(seq);
	bool complete = copy->segment == copy->list.segment_count;

	leave_task_sets(copy);
	report(seq, !copy->list.holds_result ? NO_COPY : complete ? COPY_SUCCEEDED : COPY_FAILED);
}

static scsi_step start_piece;

/* A reset or a removal on either disk ends the whole copy. */
static bool end_if_disturbed(struct scsi_sequence *seq)
{
	const struct copy *copy = copy_of(seq);

	if (seq->task->entry.abort_outcome != SCSI_COMPLETED ||
	    (copy->entries[SOURCE].abort_outcome == SCSI_COMPLETED &&
	     copy->entries[DESTINATION].abort_outcome == SCSI_COMPLETED))
		return false;
	scsi_sequence_end(seq, COPY_ABORTED);
	return true;
}

static void piece_done(struct scsi_sequence *seq)
{
	struct copy *copy = copy_of(seq);

	copy->segment_bytes_done += copy->piece_bytes;
	copy->bytes_done += copy->piece_bytes;
	if (end_if_disturbed(seq))
		return;
	leave_task_sets(copy);
	start_piece(seq);
}

static void write_piece(struct scsi_sequence *seq)
{
	struct copy *copy = copy_of(seq);

	if (end_if_disturbed(seq))
		return;
	seq->io_flags = copy->chans[DESTINATION]->write_flags;
	scsi_sequence_transfer(seq, copy->chans[DESTINATION], BDEV_WRITE,
			       copy->entries[DESTINATION].request.range, 0, piece_done);
}

static void offload_ended(struct scsi_sequence *seq)
{
	struct copy *copy = copy_of(seq);

	if (seq->base.io.status == BDEV_UNSUPPORTED) {
		copy->offload_failed = true;
		copy->piece_bytes = 0;
		piece_done(seq);
	} else if (copy->chans[DESTINATION]->write_flags & BDEV_FUA) {
		scsi_sequence_flush(seq, copy->chans[DESTINATION], piece_done);
	} else {
		piece_done(seq);
	}
}

static void move_piece(struct scsi_sequence *seq, bool offload)
{
	struct copy *copy = copy_of(seq);
	struct block_range from = copy->entries[SOURCE].request.range,
			   to = copy->entries[DESTINATION].request.range;

	if (offload) {
		seq->base.io = (struct bdev_io){
			.op = BDEV_COPY,
			.lba = to.lba,
			.nblocks = to.nblocks,
			.source = { .bdev = copy->chans[SOURCE]->nexus->lu->bdev, .lba = from.lba },
		};
		scsi_sequence_submit(seq, copy->chans[DESTINATION], offload_ended);
	} else {
		seq->io_flags = 0;
		scsi_sequence_transfer(seq, copy->chans[SOURCE], BDEV_READ, from, 0, write_piece);
	}
}

static enum scsi_verdict find_chans(struct scsi_sequence *seq, const struct copy_segment *segment)
{
	struct scsi_port *port = seq->task->chan->nexus->port;
	struct copy *copy = copy_of(seq);
	enum scsi_verdict verdict = GOOD;

	for (enum copy_side side = SOURCE; side < SIDE_COUNT && verdict == GOOD; side++) {
		const struct copy_place *place = &segment->places[side];
		struct scsi_nexus *nexus =
			scsi_find_lun(scsi_find_target(port, place->target), place->lun);

		if (!nexus || nexus->id != place->nexus_id)
			return UNREACHABLE_COPY_TARGET;
		copy->chans[side] = &nexus->chans[reactor_self()];
		verdict = copy_verdict(copy->chans[side], side);
	}
	return verdict;
}

static struct block_range next_piece(const struct copy *copy, enum copy_side side, uint32_t bytes)
{
	unsigned shift = copy->chans[side]->block_shift;

	return (struct block_range){ copy->list.segments[copy->segment].places[side].lba +
					     (copy->segment_bytes_done >> shift),
				     bytes >> shift };
}

static void join_and_move(struct scsi_sequence *seq, const struct copy_segment *segment)
{
	struct copy *copy = copy_of(seq);
	const struct scsi_chan *from = copy->chans[SOURCE], *to = copy->chans[DESTINATION];
	bool offload = !copy->offload_failed && from->block_shift == to->block_shift &&
		       !from->pi_type && !to->pi_type;
	uint32_t left = segment->bytes - copy->segment_bytes_done;
	uint32_t bytes = MIN(left, offload ? SEQUENCE_OFFLOAD_BYTES : BDEV_SEQUENCE_BUFFER_BYTES);

	/* Join both task sets or neither, as the lock could be waiting for the first entry. */
	if (range_is_locked(&from->tracker, next_piece(copy, SOURCE, bytes)) ||
	    range_is_locked(&to->tracker, next_piece(copy, DESTINATION, bytes))) {
		scsi_sequence_sleep(seq, RETRY_LOCKED_NS, start_piece);
		return;
	}
	for (enum copy_side side = SOURCE; side < SIDE_COUNT; side++)
		scsi_sequence_track(seq, copy->chans[side], &copy->entries[side],
				    next_piece(copy, side, bytes));
	copy->in_task_sets = true;
	copy->piece_bytes = bytes;
	move_piece(seq, offload);
}

static void start_piece(struct scsi_sequence *seq)
{
	struct copy *copy = copy_of(seq);
	const struct copy_list *list = &copy->list;
	enum scsi_verdict verdict;

	while (copy->segment < list->segment_count &&
	       copy->segment_bytes_done == list->segments[copy->segment].bytes) {
		copy->segment++;
		copy->segment_bytes_done = 0;
		copy->offload_failed = false;
	}
	if (copy->segment == list->segment_count) {
		scsi_sequence_finish(seq);
		return;
	}
	report(seq, COPY_RUNNING);
	verdict = find_chans(seq, &list->segments[copy->segment]);
	if (verdict)
		scsi_sequence_end(seq, verdict);
	else
		join_and_move(seq, &list->segments[copy->segment]);
}

/* Forgets the result of the last copy with this identifier, unless that is still running. */
static bool reuse_id(struct scsi_nexus *nexus, uint8_t id, enum copy_status status)
{
	uint64_t word = nexus->copy_results[id];

	while (RESULT_STATUS(word) != COPY_RUNNING)
		if (atomic_compare_exchange_weak(&nexus->copy_results[id], &word, status))
			return true;
	return false;
}

static void start_copy(struct scsi_sequence *seq)
{
	struct scsi_nexus *nexus = seq->task->chan->nexus;
	struct copy *copy = copy_of(seq);
	bool refused;

	*copy = (struct copy){ 0 };
	refused = scsi_take_copy_list(seq->task, &copy->list);
	if (copy->list.has_id && !reuse_id(nexus, copy->list.id, refused ? NO_COPY : COPY_RUNNING))
		refused = scsi_end(seq->task, OPERATION_IN_PROGRESS);
	if (refused) {
		scsi_sequence_finish(seq);
		return;
	}
	seq->cleanup = clean_up;
	start_piece(seq);
}

bool scsi_extended_copy(struct scsi_task *task)
{
	uint32_t bytes = cdb_length(task->cdb);

	return !scsi_use_buffer(task, SCSI_TO_DEVICE, bytes) || bytes == 0 ||
	       scsi_sequence_start(task, NO_BLOCKS, start_copy);
}

/* ---- RECEIVE COPY RESULTS ---- */

void scsi_forget_copies(struct scsi_nexus *nexus)
{
	for (unsigned id = 0; id < ARRAY_SIZE(nexus->copy_results); id++)
		reuse_id(nexus, id, NO_COPY);
}

bool scsi_receive_copy_status(struct scsi_task *task)
{
	_Atomic uint64_t *result = &task->chan->nexus->copy_results[task->cdb[2]];
	uint64_t word = *result, bytes = RESULT_BYTES(word);
	bool in_kib = bytes > UINT32_MAX;
	uint8_t data[12] = { [3] = sizeof(data) - 4, [4] = RESULT_STATUS(word) - 1, [7] = in_kib };

	if (RESULT_STATUS(word) == NO_COPY)
		return scsi_bad_cdb_field(task, 2);
	put16(data + 5, RESULT_SEGMENTS(word));
	put32(data + 8, in_kib ? bytes / KiB : bytes);
	scsi_reply(task, cdb_length(task->cdb), data, sizeof(data));
	/* A final result is kept until it has been read whole. */
	if (RESULT_STATUS(word) != COPY_RUNNING &&
	    task->data.bytes - task->residual_bytes == sizeof(data))
		atomic_compare_exchange_strong(result, &word, NO_COPY);
	return true;
}

bool scsi_receive_copy_parameters(struct scsi_task *task)
{
	uint8_t data[46] = {
		[3] = sizeof(data) - 4,
		[4] = 0x01, /* lists need no identifier */
		[36] = GENERAL_SEQUENCES_PER_CHAN,
		[37] = task->chan->block_shift,
		[43] = 2,
		[44] = COPY_BLOCK_TO_BLOCK,
		[45] = COPY_BY_IDENTIFIER,
	};

	put16(data + 8, MAX_COPY_DISKS);
	put16(data + 10, MAX_COPY_SEGMENTS);
	put32(data + 12, MAX_COPY_DESCRIPTOR_BYTES);
	put32(data + 16, UINT16_MAX << task->chan->block_shift);
	put16(data + 34, GENERAL_SEQUENCES_PER_CHAN);
	return scsi_reply(task, cdb_length(task->cdb), data, sizeof(data));
}
