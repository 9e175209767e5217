/* Thin provisioning: UNMAP, WRITE SAME and GET LBA STATUS. */
#include "sequence.h"

#define LIST_HEADER_BYTES 8
#define DESCRIPTOR_BYTES  16

/* Submits the next piece of `rest`. */
static void clear_piece(struct scsi_sequence *seq, enum bdev_op op, unsigned flags, scsi_step *next)
{
	struct block_range piece = scsi_sequence_take(seq, SEQUENCE_OFFLOAD_BYTES);

	seq->base.io = (struct bdev_io){
		.op = op, .flags = flags, .lba = piece.lba, .nblocks = piece.nblocks
	};
	scsi_sequence_submit(seq, seq->task->chan, next);
}

/* ---- UNMAP ---- */

struct unmap_list {
	unsigned count;
	unsigned next;
	struct block_range ranges[MAX_UNMAP_DESCRIPTORS];
};

static void unmap_more(struct scsi_sequence *seq)
{
	struct unmap_list *list = scsi_sequence_data(seq, struct unmap_list);

	while (seq->rest.nblocks == 0 && list->next < list->count)
		seq->rest = list->ranges[list->next++];
	if (seq->rest.nblocks)
		clear_piece(seq, BDEV_UNMAP, 0, unmap_more);
	else
		scsi_sequence_finish_write(seq);
}

/* Returns true if that ends the command. A descriptor that is cut short does not count. */
static bool take_unmap_list(struct scsi_task *task, struct unmap_list *list)
{
	struct io_cursor cursor = { task->data.iov, 0 };
	uint8_t field[DESCRIPTOR_BYTES];
	uint64_t total_blocks = 0;

	io_cursor_read(&cursor, field, LIST_HEADER_BYTES);
	list->next = 0;
	list->count =
		MIN(get16(field + 2), cdb_length(task->cdb) - LIST_HEADER_BYTES) / DESCRIPTOR_BYTES;
	if (list->count > MAX_UNMAP_DESCRIPTORS)
		return scsi_bad_parameter(task, 2);
	for (unsigned i = 0; i < list->count; i++) {
		io_cursor_read(&cursor, field, DESCRIPTOR_BYTES);
		list->ranges[i] = (struct block_range){ get64(field), get32(field + 8) };
		if (!scsi_in_range(scsi_bdev(task), list->ranges[i]))
			return scsi_end(task, LBA_OUT_OF_RANGE);
		total_blocks += list->ranges[i].nblocks;
		if (total_blocks > MAX_UNMAP_BLOCKS)
			return scsi_bad_parameter(task,
						  LIST_HEADER_BYTES + i * DESCRIPTOR_BYTES + 8);
	}
	return false;
}

static void start_unmap(struct scsi_sequence *seq)
{
	seq->rest = NO_BLOCKS;
	if (take_unmap_list(seq->task, scsi_sequence_data(seq, struct unmap_list)))
		scsi_sequence_finish(seq);
	else
		unmap_more(seq);
}

bool scsi_unmap(struct scsi_task *task)
{
	uint32_t bytes = cdb_length(task->cdb);

	if (!scsi_use_buffer(task, SCSI_TO_DEVICE, bytes) || bytes == 0)
		return true;
	if (bytes < LIST_HEADER_BYTES)
		return scsi_end(task, PARAMETER_LIST_LENGTH_ERROR);
	/* Which blocks it touches is in a list that we have yet to copy. */
	return scsi_sequence_start(task, (struct block_range){ 0, UINT64_MAX }, start_unmap);
}

/* ---- WRITE SAME ---- */

#define MAY_UNMAP 0x08
#define NO_BUFFER 0x01

static void zero_more(struct scsi_sequence *seq)
{
	if (seq->rest.nblocks)
		clear_piece(seq, BDEV_WRITE_ZEROES,
			    seq->task->cdb[1] & MAY_UNMAP ? BDEV_MAY_UNMAP : 0, zero_more);
	else
		scsi_sequence_finish_write(seq);
}

static void repeat_more(struct scsi_sequence *seq)
{
	if (seq->rest.nblocks)
		scsi_sequence_transfer(seq, seq->task->chan, BDEV_WRITE,
				       scsi_sequence_take(seq, BDEV_SEQUENCE_BUFFER_BYTES), 0,
				       repeat_more);
	else
		scsi_sequence_finish_write(seq);
}

static void repeat_on_device(struct scsi_sequence *seq)
{
	struct scsi_task *task = seq->task;
	struct block_range piece = scsi_sequence_take(seq, SEQUENCE_OFFLOAD_BYTES);

	seq->base.io = (struct bdev_io){
		.op = BDEV_WRITE_SAME,
		.lba = piece.lba,
		.nblocks = piece.nblocks,
		.data = io_vec_over(&seq->base.segment, seq->base.buffer,
				    1U << task->chan->block_shift),
	};
	scsi_sequence_submit(seq, task->chan,
			     seq->rest.nblocks ? repeat_on_device : scsi_sequence_finish_write);
}

static void start_write_same(struct scsi_sequence *seq)
{
	struct scsi_task *task = seq->task;
	uint32_t block_bytes = 1U << task->chan->block_shift;
	uint64_t fill_bytes = MIN(seq->rest.nblocks * block_bytes, BDEV_SEQUENCE_BUFFER_BYTES);

	if (!(task->cdb[1] & NO_BUFFER))
		io_vec_read(&task->data, 0, seq->base.buffer, block_bytes);
	if (task->cdb[1] & NO_BUFFER || is_zero(seq->base.buffer, block_bytes)) {
		zero_more(seq);
		return;
	}
	if (scsi_bdev(task)->can_write_same) {
		repeat_on_device(seq);
		return;
	}
	for (uint32_t offset = block_bytes; offset < fill_bytes; offset += block_bytes)
		memcpy(seq->base.buffer + offset, seq->base.buffer, block_bytes);
	repeat_more(seq);
}

bool scsi_write_same(struct scsi_task *task)
{
	const struct bdev *bdev = scsi_bdev(task);
	struct block_range range = cdb_range(task->cdb);
	uint32_t bytes = task->cdb[1] & NO_BUFFER ? 0 : bdev->block_size;

	if (task->cdb[1] & MAY_UNMAP && !bdev->can_unmap)
		return scsi_bad_cdb_field(task, 1);
	if (range.nblocks == 0) /* which would mean the rest of the disk */
		return scsi_bad_cdb_field(task, cdb_length_field(task->cdb));
	if (!scsi_check_range(task, range, MAX_WRITE_SAME_BLOCKS))
		return true;
	if (bytes && bytes != scsi_buffer_bytes(task, SCSI_TO_DEVICE))
		return scsi_end(task, INVALID_FIELD_IN_CDB); /* it has our block size wrong */
	task->residual_bytes -= bytes;
	return scsi_sequence_start(task, range, start_write_same);
}

/* ---- GET LBA STATUS ---- */

#define MOST_EXTENTS 64

static scsi_step query_extent;

/* The reply grows in the sequence's buffer, and starts with its own length. */
static void add_extent(struct scsi_sequence *seq)
{
	struct scsi_task *task = seq->task;
	uint32_t bytes = 4 + get32(seq->base.buffer), nblocks = seq->base.io.extent.nblocks;
	uint8_t *descriptor = memset(seq->base.buffer + bytes, 0, DESCRIPTOR_BYTES);

	put64(descriptor, seq->rest.lba);
	put32(descriptor + 8, nblocks);
	descriptor[12] = !seq->base.io.extent.allocated && scsi_bdev(task)->can_unmap;
	bytes += DESCRIPTOR_BYTES;
	put32(seq->base.buffer, bytes - 4);
	seq->rest = (struct block_range){ seq->rest.lba + nblocks, seq->rest.nblocks - nblocks };

	if (seq->rest.nblocks &&
	    bytes < MIN(cdb_length(task->cdb), MOST_EXTENTS * DESCRIPTOR_BYTES)) {
		query_extent(seq);
	} else {
		scsi_reply(task, cdb_length(task->cdb), seq->base.buffer, bytes);
		scsi_sequence_finish(seq);
	}
}

static void query_extent(struct scsi_sequence *seq)
{
	seq->base.io = (struct bdev_io){ .op = BDEV_QUERY_EXTENT,
					 .lba = seq->rest.lba,
					 .nblocks = MIN(seq->rest.nblocks, BIT(31)) };
	scsi_sequence_submit(seq, seq->task->chan, add_extent);
}

static void start_lba_status(struct scsi_sequence *seq)
{
	uint64_t lba = get64(seq->task->cdb + 2);

	seq->rest = (struct block_range){ lba, scsi_bdev(seq->task)->nblocks - lba };
	put32(seq->base.buffer, LIST_HEADER_BYTES - 4);
	put32(seq->base.buffer + 4, 0);
	query_extent(seq);
}

bool scsi_get_lba_status(struct scsi_task *task)
{
	return !scsi_check_range(task, (struct block_range){ get64(task->cdb + 2), 1 }, 1) ||
	       scsi_sequence_start(task, NO_BLOCKS, start_lba_status);
}
