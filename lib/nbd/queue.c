/* An export's requests on its reactor: when each may start, and the steps that it takes. */
#include <inttypes.h>
#include <string.h>

#include "export.h"

/* However many clients there are, a VM's request finds no more than this ahead of it on a drive. */
#define MOST_RUNNING_BYTES (2 * MiB)

/*
 * The reactor's core may have to copy a request's data, so after a large one the export sits out
 * some passes. Those take next to no time, unless VMs have work.
 */
#define STEPS_PER_PASS 16
#define BYTES_PER_PASS (16 * KiB)

static struct nbd_export *export_of(const struct nbd_io_request *request)
{
	return request->connection->export;
}

static bool changes_data(const struct nbd_io_request *request)
{
	return request->type == NBD_COMMAND_WRITE || request->type == NBD_COMMAND_WRITE_ZEROES ||
	       request->type == NBD_COMMAND_TRIM;
}

static bool is_partial(const struct nbd_io_request *request)
{
	return changes_data(request) && request->bytes < export_of(request)->block_size;
}

static uint32_t data_bytes(const struct nbd_io_request *request)
{
	return request->type == NBD_COMMAND_READ || request->type == NBD_COMMAND_WRITE
		       ? request->bytes
		       : 0;
}

/* ---- Steps. Each sets up `io`. ---- */

/* For every block that the request touches. */
static void prepare(struct nbd_io_request *request, enum bdev_op op, uint8_t flags)
{
	uint32_t block_size = export_of(request)->block_size;
	uint64_t lba = request->offset / block_size;

	request->io = (struct bdev_io){
		.op = op,
		.flags = flags,
		.lba = lba,
		.nblocks = howmany(request->offset + request->bytes, block_size) - lba,
	};
}

static void prepare_transfer(struct nbd_io_request *request, enum bdev_op op, uint8_t *buffer)
{
	const struct nbd_export *export = export_of(request);
	const struct io_buffer *buffers = &request->connection->buffers;
	uint8_t write_flags = request->flags & NBD_FUA ? BDEV_FUA : 0;
	struct bdev_io *io = &request->io;

	prepare(request, op, op == BDEV_READ ? export->read_checks : write_flags);
	io->pi.ref_tag = io->lba;
	io->data = io_buffer_vec(buffers, &request->segment, buffer - buffers->data,
				 io->nblocks * export->block_size);
}

/* For a partial change. The client's data is in the buffer's first page. */
static uint8_t *old_block(const struct nbd_io_request *request)
{
	return request->buffer + PAGE_BYTES;
}

static void prepare_first_step(struct nbd_io_request *request)
{
	if (is_partial(request))
		prepare_transfer(request, BDEV_READ, old_block(request));
	else if (request->type == NBD_COMMAND_READ)
		prepare_transfer(request, BDEV_READ, request->buffer);
	else if (request->type == NBD_COMMAND_WRITE)
		prepare_transfer(request, BDEV_WRITE, request->buffer);
	else if (request->type == NBD_COMMAND_WRITE_ZEROES)
		prepare(request, BDEV_WRITE_ZEROES,
			request->flags & NBD_NO_HOLE ? 0 : BDEV_MAY_UNMAP);
	else if (request->type == NBD_COMMAND_TRIM)
		prepare(request, BDEV_UNMAP, 0);
	else if (request->type == NBD_COMMAND_FLUSH)
		prepare(request, BDEV_FLUSH, 0);
	else
		nbd_prepare_query(request);
}

static void prepare_write_back(struct nbd_io_request *request)
{
	uint32_t into_block = request->offset % export_of(request)->block_size;

	if (request->type == NBD_COMMAND_WRITE)
		memcpy(old_block(request) + into_block, request->buffer + into_block,
		       request->bytes);
	else
		memset(old_block(request) + into_block, 0, request->bytes);
	prepare_transfer(request, BDEV_WRITE, old_block(request));
}

/* False if the request is over. */
static bool prepare_next_step(struct nbd_io_request *request)
{
	enum bdev_op op = request->io.op;

	if (op == BDEV_QUERY_EXTENT)
		return nbd_add_extent(request);
	if (op == BDEV_READ && is_partial(request))
		prepare_write_back(request);
	else if ((op == BDEV_UNMAP || op == BDEV_WRITE_ZEROES) && request->flags & NBD_FUA)
		prepare(request, BDEV_FLUSH, 0);
	else
		return false;
	return true;
}

/* ---- Results ---- */

static enum nbd_error error_of(enum bdev_status status)
{
	switch (status) {
	case BDEV_OK:
		return NBD_OK;
	case BDEV_NO_SPACE:
		return NBD_ENOSPC;
	case BDEV_READ_ONLY:
		return NBD_EPERM;
	case BDEV_CANCELLED:
		return NBD_ESHUTDOWN;
	default:
		return NBD_EIO;
	}
}

static void finish(struct nbd_io_request *request, enum bdev_status status)
{
	struct nbd_export *export = export_of(request);
	const struct bdev_io *io = &request->io;

	request->error = error_of(status);
	request->cause = bdev_status_text(status);
	if (status != BDEV_OK && status != BDEV_CANCELLED)
		log_error("%s: %s of %u blocks at %" PRIu64 " failed: %s", export->path,
			  bdev_op_name(io->op), io->nblocks, io->lba, request->cause);
	export->queue.running_bytes -= data_bytes(request);
	TAILQ_REMOVE(&export->queue.requests, request, link);
	sem_post(&request->done);
}

static void end_step(struct bdev_io *io)
{
	struct nbd_io_request *request = container_of(io, struct nbd_io_request, io);

	poller_wake(&export_of(request)->queue.poller);
	/* A device lacks these only where there is nothing for them to do. */
	if (io->status == BDEV_UNSUPPORTED && (io->op == BDEV_FLUSH || io->op == BDEV_UNMAP))
		io->status = BDEV_OK;
	if (io->status != BDEV_OK)
		finish(request, io->status);
	else if (prepare_next_step(request))
		request->state = NBD_READY;
	else
		finish(request, BDEV_OK);
}

/* ---- Starting ---- */

/* A partial change rewrites its whole block, so no other change to that may run beside it. */
static bool conflict(const struct nbd_io_request *a, const struct nbd_io_request *b)
{
	uint32_t block_size = export_of(a)->block_size;

	return (is_partial(a) || is_partial(b)) && changes_data(a) && changes_data(b) &&
	       a->offset / block_size <= (b->offset + b->bytes - 1) / block_size &&
	       b->offset / block_size <= (a->offset + a->bytes - 1) / block_size;
}

static bool follows_conflict(const struct nbd_queue *queue, const struct nbd_io_request *request)
{
	const struct nbd_io_request *earlier = TAILQ_FIRST(&queue->requests);

	while (earlier != request && !conflict(earlier, request))
		earlier = TAILQ_NEXT(earlier, link);
	return earlier != request;
}

static void admit_if_possible(struct nbd_queue *queue, struct nbd_io_request *request)
{
	if ((data_bytes(request) && queue->running_bytes >= MOST_RUNNING_BYTES) ||
	    follows_conflict(queue, request))
		return;
	queue->running_bytes += data_bytes(request);
	prepare_first_step(request);
	request->state = NBD_READY;
}

static void take_step(struct nbd_export *export, struct nbd_io_request *request)
{
	request->state = NBD_SUBMITTED;
	request->io.done = end_step;
	if (export->stopping)
		request->io.status = BDEV_CANCELLED;
	else if (bdev_submit(export->queue.chan, &request->io) == BDEV_QUEUED)
		return;
	end_step(&request->io);
}

static enum poll_result start_requests(struct poller *poller)
{
	struct nbd_export *export = container_of(poller, struct nbd_export, queue.poller);
	struct nbd_queue *queue = &export->queue;
	struct nbd_io_request *request = TAILQ_FIRST(&queue->requests);
	unsigned steps = 0;

	queue->recent_bytes -= MIN(queue->recent_bytes, BYTES_PER_PASS);
	while (request && steps < STEPS_PER_PASS && queue->recent_bytes < BYTES_PER_PASS) {
		struct nbd_io_request *next = TAILQ_NEXT(request, link);

		if (request->state == NBD_WAITING)
			admit_if_possible(queue, request);
		if (request->state == NBD_READY) {
			steps++;
			queue->recent_bytes += data_bytes(request);
			take_step(export, request);
		}
		request = next;
	}
	return request || queue->recent_bytes ? POLL_PROGRESS : POLL_DONE;
}

static void arrive(struct message *message)
{
	struct nbd_io_request *request = container_of(message, struct nbd_io_request, message);
	struct nbd_queue *queue = &export_of(request)->queue;

	request->state = NBD_WAITING;
	TAILQ_INSERT_TAIL(&queue->requests, request, link);
	poller_wake(&queue->poller);
}

void nbd_queue_submit(struct nbd_io_request *request)
{
	reactor_post(export_of(request)->reactor, &request->message, arrive);
}

/* ---- For the export ---- */

void nbd_queue_init(struct nbd_export *export)
{
	TAILQ_INIT(&export->queue.requests);
	export->queue.poller.poll = start_requests;
	export->queue.chan = bdev_channel(export->bdev, export->reactor);
}

void nbd_queue_follow_device(void *arg)
{
	struct nbd_export *export = arg;

	export->queue.chan = bdev_channel(export->bdev, export->reactor);
}

void nbd_queue_cancel_waiting(void *arg)
{
	struct nbd_export *export = arg;
	struct nbd_io_request *request;

	TAILQ_FOREACH(request, &export->queue.requests, link)
		if (request->state == NBD_SUBMITTED)
			bdev_cancel(&request->io);
}

void nbd_queue_close(void *arg)
{
	struct nbd_export *export = arg;

	poller_cancel(&export->queue.poller);
}
