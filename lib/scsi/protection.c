/* T10 protection information: which checks a command asks the block layer for. */
#include "command.h"

#define CHECK_TAGS  (BDEV_CHECK_REF_TAG | BDEV_CHECK_APP_TAG)
#define CHECK_ALL   (BDEV_CHECK_GUARD | CHECK_TAGS)
#define ANY_APP_TAG 0xffff

/* By the value of RDPROTECT, WRPROTECT or VRPROTECT. */
static const uint8_t checks[] = {
	CHECK_ALL, CHECK_ALL, CHECK_TAGS, 0, BDEV_CHECK_GUARD, CHECK_ALL
};

void scsi_protect(struct bdev_io *io, const struct scsi_chan *chan, unsigned code)
{
	const struct scsi_settings *settings = &chan->lu_chan->state->settings;
	bool has_app_tag = settings->check_app_tag && settings->app_tag != ANY_APP_TAG;

	/* A tag can be checked only against a known value. */
	io->flags |= checks[code] & ~(has_app_tag ? 0 : BDEV_CHECK_APP_TAG) &
		     ~(chan->pi_type == 1 ? 0 : BDEV_CHECK_REF_TAG);
	io->pi.tuples = (struct io_vec){ 0 };
	io->pi.ref_tag = io->lba;
	io->pi.app_tag = has_app_tag ? settings->app_tag : 0;
	io->pi.app_mask = 0xffff;
}

bool scsi_check_protect_code(struct scsi_task *task, unsigned code)
{
	if (code >= (task->chan->pi_type ? ARRAY_SIZE(checks) : 1))
		return !scsi_bad_cdb_field(task, 1);
	return true;
}

bool scsi_protect_transfer(struct scsi_task *task, unsigned code)
{
	struct bdev_io *io = &task->io;
	uint32_t tuple_bytes = io->nblocks * BDEV_PI_BYTES;

	if (!scsi_check_protect_code(task, code))
		return false;
	if (!task->chan->pi_type)
		return !scsi_bad_cdb_field(task, 1);
	scsi_protect(io, task->chan, code);

	if (task->pi.count == 0) {
		/* Spare room suggests tuples between the blocks, which we would take for data. */
		if (code && task->residual_bytes)
			return !scsi_bad_cdb_field(task, 1);
		return true;
	}
	if (task->pi.bytes < tuple_bytes)
		return !scsi_abandon(task, SCSI_OVERRUN);
	io->pi.tuples = task->pi;
	io_vec_truncate(&io->pi.tuples, tuple_bytes);
	return true;
}
