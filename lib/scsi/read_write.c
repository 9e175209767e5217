/* READ and WRITE, which must be fast, and SYNCHRONIZE CACHE and PRE-FETCH. */
#include "command.h"

bool scsi_check_range(struct scsi_task *task, struct block_range range, uint32_t max_blocks)
{
	if (!scsi_in_range(scsi_bdev(task), range))
		return !scsi_end(task, LBA_OUT_OF_RANGE);
	if (range.nblocks > max_blocks)
		return !scsi_bad_cdb_field(task, cdb_length_field(task->cdb));
	return true;
}

/* For a transfer that is empty, too long, or not exactly the size of its buffer. */
static COLD bool fit_buffer(struct scsi_task *task, enum scsi_direction way)
{
	struct block_range range = cdb_range(task->cdb);
	uint32_t bytes = range.nblocks << task->chan->block_shift;

	if (!scsi_check_range(task, range, scsi_max_transfer_blocks(task)) ||
	    !scsi_use_buffer(task, way, bytes) || bytes == 0)
		return false;
	task->io.data = task->data;
	io_vec_truncate(&task->io.data, bytes);
	return true;
}

/* The block layer checks the range. Returns false if the command is over. */
static inline __attribute__((always_inline)) bool prepare(struct scsi_task *task, enum bdev_op op)
{
	const struct scsi_chan *chan = task->chan;
	enum scsi_direction way = op == BDEV_READ ? SCSI_FROM_DEVICE : SCSI_TO_DEVICE;
	struct block_range range = cdb_range(task->cdb);
	uint64_t bytes = range.nblocks << chan->block_shift;
	uint8_t options = likely(task->cdb[0] >= 0x20) ? task->cdb[1] : 0;
	struct bdev_io *io = &task->io;

	io->op = op;
	io->flags = (options & CDB_FUA ? BDEV_FUA : 0) |
		    (op == BDEV_WRITE ? chan->write_flags : chan->io_flags);
	io->lba = range.lba;
	io->nblocks = range.nblocks;
	/* Field by field, as they were just stored: a wider load would wait for those stores. */
	io->data = (struct io_vec){ task->data.iov, task->data.count, bytes, task->data.mem };
	task->residual_bytes = 0;
	if (unlikely(bytes != task->data.bytes || task->direction != way ||
		     bytes - 1 >= SCSI_MAX_TRANSFER_BYTES) &&
	    !fit_buffer(task, way))
		return false;
	if (unlikely(chan->pi_type | (options & CDB_PROTECT) | task->pi.count))
		return scsi_protect_transfer(task, options >> 5);
	return true;
}

bool scsi_prepare_write(struct scsi_task *task)
{
	return prepare(task, BDEV_WRITE);
}

static bool take_result(struct scsi_task *task)
{
	return likely(task->io.status == BDEV_OK) || scsi_fail_io(task, &task->io);
}

static void request_ended(struct bdev_io *io)
{
	struct scsi_task *task = container_of(io, struct scsi_task, io);

	scsi_task_set_remove(task->chan, &task->entry);
	take_result(task);
	task->done(task);
}

static inline bool submit(struct scsi_task *task, struct block_range range)
{
	struct scsi_chan *chan = task->chan;

	if (range_is_locked(&chan->tracker, range))
		return scsi_park(task, WAIT_FOR_LOCK);
	task->io.done = request_ended;
	if (bdev_submit(chan->bdev_chan, &task->io) == BDEV_DONE)
		return take_result(task);
	scsi_task_set_add(chan, &task->entry, &task->io, range);
	return false;
}

static inline __attribute__((always_inline)) bool transfer(struct scsi_task *task, enum bdev_op op)
{
	return !prepare(task, op) ||
	       submit(task, (struct block_range){ task->io.lba, task->io.nblocks });
}

FLAT bool scsi_read(struct scsi_task *task)
{
	return transfer(task, BDEV_READ);
}

FLAT bool scsi_write(struct scsi_task *task)
{
	return transfer(task, BDEV_WRITE);
}

/* Always the whole disk, and never before it is durable, even with IMMED. */
bool scsi_synchronize_cache(struct scsi_task *task)
{
	if (!scsi_check_range(task, cdb_range(task->cdb), UINT32_MAX))
		return true;
	task->io = (struct bdev_io){ .op = BDEV_FLUSH, .flags = task->chan->io_flags };
	return submit(task, NO_BLOCKS);
}

/* There is no cache to fill, for which the standard's answer is GOOD, not CONDITION MET. */
bool scsi_prefetch(struct scsi_task *task)
{
	scsi_check_range(task, cdb_range(task->cdb), UINT32_MAX);
	return true;
}
