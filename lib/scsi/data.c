/* The guest's buffer: how much of it a command uses, and replies written into it. */
#include "command.h"

bool scsi_use_buffer(struct scsi_task *task, enum scsi_direction way, uint32_t bytes)
{
	if (bytes > scsi_buffer_bytes(task, way))
		return !scsi_abandon(task, SCSI_OVERRUN);
	task->residual_bytes = task->data.bytes - bytes;
	return true;
}

struct scsi_reply scsi_reply_start(struct scsi_task *task, uint32_t allocation_bytes,
				   uint32_t header_bytes)
{
	bool fits = scsi_use_buffer(task, SCSI_FROM_DEVICE, allocation_bytes);

	return (struct scsi_reply){ task, fits ? allocation_bytes : 0, header_bytes };
}

static void write_at(const struct scsi_reply *reply, uint32_t offset, const void *piece,
		     uint32_t bytes)
{
	if (offset < reply->room)
		io_vec_write(&reply->task->data, offset, piece, MIN(bytes, reply->room - offset));
}

void scsi_reply_add(struct scsi_reply *reply, const void *piece, uint32_t bytes)
{
	write_at(reply, reply->bytes, piece, bytes);
	reply->bytes += bytes;
}

bool scsi_reply_end(struct scsi_reply *reply, const void *header, uint32_t header_bytes)
{
	write_at(reply, 0, header, header_bytes);
	reply->task->residual_bytes = reply->task->data.bytes - MIN(reply->bytes, reply->room);
	return true;
}

bool scsi_reply(struct scsi_task *task, uint32_t allocation_bytes, const void *data, uint32_t bytes)
{
	struct scsi_reply reply = scsi_reply_start(task, allocation_bytes, bytes);

	return scsi_reply_end(&reply, data, bytes);
}
