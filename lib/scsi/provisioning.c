/* Thin provisioning: UNMAP, WRITE SAME and GET LBA STATUS. */
#include "job.h"

#define LIST_HEADER_BYTES 8
#define DESCRIPTOR_BYTES  16

/* Submits the next piece of `rest`. */
static void clear_piece(struct scsi_job *job, enum bdev_op op, unsigned flags, scsi_step *next)
{
	struct block_range piece = scsi_job_take(job, JOB_OFFLOAD_BYTES);

	job->base.io = (struct bdev_io){
		.op = op, .flags = flags, .lba = piece.lba, .nblocks = piece.nblocks
	};
	scsi_job_submit(job, job->task->chan, next);
}

/* ---- UNMAP ---- */

struct unmap_list {
	unsigned count;
	unsigned next;
	struct block_range ranges[MAX_UNMAP_DESCRIPTORS];
};

static void unmap_more(struct scsi_job *job)
{
	struct unmap_list *list = scsi_job_data(job, struct unmap_list);

	while (job->rest.nblocks == 0 && list->next < list->count)
		job->rest = list->ranges[list->next++];
	if (job->rest.nblocks)
		clear_piece(job, BDEV_UNMAP, 0, unmap_more);
	else
		scsi_job_finish_write(job);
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

static void start_unmap(struct scsi_job *job)
{
	job->rest = NO_BLOCKS;
	if (take_unmap_list(job->task, scsi_job_data(job, struct unmap_list)))
		scsi_job_finish(job);
	else
		unmap_more(job);
}

bool scsi_unmap(struct scsi_task *task)
{
	uint32_t bytes = cdb_length(task->cdb);

	if (!scsi_use_buffer(task, SCSI_TO_DEVICE, bytes) || bytes == 0)
		return true;
	if (bytes < LIST_HEADER_BYTES)
		return scsi_end(task, PARAMETER_LIST_LENGTH_ERROR);
	/* Which blocks it touches is in a list that we have yet to copy. */
	return scsi_job_start(task, (struct block_range){ 0, UINT64_MAX }, start_unmap);
}

/* ---- WRITE SAME ---- */

#define MAY_UNMAP 0x08
#define NO_BUFFER 0x01

static void zero_more(struct scsi_job *job)
{
	if (job->rest.nblocks)
		clear_piece(job, BDEV_WRITE_ZEROES,
			    job->task->cdb[1] & MAY_UNMAP ? BDEV_MAY_UNMAP : 0, zero_more);
	else
		scsi_job_finish_write(job);
}

static void repeat_more(struct scsi_job *job)
{
	if (job->rest.nblocks)
		scsi_job_transfer(job, job->task->chan, BDEV_WRITE,
				  scsi_job_take(job, BDEV_JOB_BUFFER_BYTES), 0, repeat_more);
	else
		scsi_job_finish_write(job);
}

static void repeat_on_device(struct scsi_job *job)
{
	struct scsi_task *task = job->task;
	struct block_range piece = scsi_job_take(job, JOB_OFFLOAD_BYTES);

	job->base.io = (struct bdev_io){
		.op = BDEV_WRITE_SAME,
		.lba = piece.lba,
		.nblocks = piece.nblocks,
		.data = io_vec_over(&job->base.segment, job->base.buffer,
				    1U << task->chan->block_shift),
	};
	scsi_job_submit(job, task->chan,
			job->rest.nblocks ? repeat_on_device : scsi_job_finish_write);
}

static void start_write_same(struct scsi_job *job)
{
	struct scsi_task *task = job->task;
	uint32_t block_bytes = 1U << task->chan->block_shift;
	uint64_t fill_bytes = MIN(job->rest.nblocks * block_bytes, BDEV_JOB_BUFFER_BYTES);

	if (!(task->cdb[1] & NO_BUFFER))
		io_vec_read(&task->data, 0, job->base.buffer, block_bytes);
	if (task->cdb[1] & NO_BUFFER || is_zero(job->base.buffer, block_bytes)) {
		zero_more(job);
		return;
	}
	if (scsi_bdev(task)->can_write_same) {
		repeat_on_device(job);
		return;
	}
	for (uint32_t offset = block_bytes; offset < fill_bytes; offset += block_bytes)
		memcpy(job->base.buffer + offset, job->base.buffer, block_bytes);
	repeat_more(job);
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
	return scsi_job_start(task, range, start_write_same);
}

/* ---- GET LBA STATUS ---- */

#define MOST_EXTENTS 64

static scsi_step query_extent;

/* The reply grows in the job's buffer, and starts with its own length. */
static void add_extent(struct scsi_job *job)
{
	struct scsi_task *task = job->task;
	uint32_t bytes = 4 + get32(job->base.buffer), nblocks = job->base.io.extent.nblocks;
	uint8_t *descriptor = memset(job->base.buffer + bytes, 0, DESCRIPTOR_BYTES);

	put64(descriptor, job->rest.lba);
	put32(descriptor + 8, nblocks);
	descriptor[12] = !job->base.io.extent.allocated && scsi_bdev(task)->can_unmap;
	bytes += DESCRIPTOR_BYTES;
	put32(job->base.buffer, bytes - 4);
	job->rest = (struct block_range){ job->rest.lba + nblocks, job->rest.nblocks - nblocks };

	if (job->rest.nblocks &&
	    bytes < MIN(cdb_length(task->cdb), MOST_EXTENTS * DESCRIPTOR_BYTES)) {
		query_extent(job);
	} else {
		scsi_reply(task, cdb_length(task->cdb), job->base.buffer, bytes);
		scsi_job_finish(job);
	}
}

static void query_extent(struct scsi_job *job)
{
	job->base.io = (struct bdev_io){ .op = BDEV_QUERY_EXTENT,
					 .lba = job->rest.lba,
					 .nblocks = MIN(job->rest.nblocks, BIT(31)) };
	scsi_job_submit(job, job->task->chan, add_extent);
}

static void start_lba_status(struct scsi_job *job)
{
	uint64_t lba = get64(job->task->cdb + 2);

	job->rest = (struct block_range){ lba, scsi_bdev(job->task)->nblocks - lba };
	put32(job->base.buffer, LIST_HEADER_BYTES - 4);
	put32(job->base.buffer + 4, 0);
	query_extent(job);
}

bool scsi_get_lba_status(struct scsi_task *task)
{
	return !scsi_check_range(task, (struct block_range){ get64(task->cdb + 2), 1 }, 1) ||
	       scsi_job_start(task, NO_BLOCKS, start_lba_status);
}
