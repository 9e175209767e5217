#include "transfer.h"

#define MOST_UNPINNED_BLOCKS 128 /* pinning costs more than a small copy */

int transfer_open(struct transfer *transfer, struct lvol_store *store, size_t blocks,
		  struct error *error)
{
	*transfer = (struct transfer){ .store = store };
	return io_buffer_open(&transfer->buffer, blocks * BLOCK_BYTES,
			      store->base->wants_dma && blocks > MOST_UNPINNED_BLOCKS, error);
}

void transfer_reset(struct transfer *transfer)
{
	transfer->count = transfer->used_bytes = 0;
}

void *transfer_add(struct transfer *transfer, enum bdev_op op, uint64_t offset, uint32_t bytes)
{
	struct request *request = &transfer->requests[transfer->count++];

	request_prepare(request, transfer->store->base, op, offset, bytes);
	request->io.data =
		io_buffer_vec(&transfer->buffer, &request->segment, transfer->used_bytes, bytes);
	request->context = transfer;
	transfer->used_bytes += bytes;
	return request->segment.iov_base;
}

static void request_ended(struct bdev_io *io)
{
	struct transfer *transfer = request_of(io)->context;

	if (--transfer->unfinished)
		return;
	transfer->ended = true; /* it may now be gone */
	control_wake(transfer);
}

static void submit_all(struct message *message)
{
	struct transfer *transfer = container_of(message, struct transfer, message);

	transfer->unfinished = transfer->count;
	for (unsigned i = 0; i < transfer->count; i++)
		request_submit(&transfer->requests[i], store_shard(transfer->store)->base,
			       request_ended);
}

enum bdev_status transfer_run(struct transfer *transfer)
{
	enum bdev_status status = BDEV_OK;

	if (transfer->count == 0)
		return BDEV_OK;
	transfer->ended = false;
	reactor_post(transfer->store->home.reactor, &transfer->message, submit_all);
	control_wait(transfer, transfer->ended);
	for (unsigned i = 0; i < transfer->count; i++)
		status = status ?: transfer->requests[i].io.status;
	return status;
}

int transfer_check(const struct lvol_store *store, enum bdev_status status, const char *action,
		   struct error *error)
{
	if (status == BDEV_OK)
		return 0;
	return fail(error, status == BDEV_NO_SPACE ? ENOSPC : EIO,
		    "Cannot %s the volume store on '%s': %s.", action, store->base->name,
		    bdev_status_text(status));
}

int store_flush(struct lvol_store *store, struct error *error)
{
	struct transfer transfer = { .store = store, .count = store->base->write_cache };

	request_prepare(&transfer.requests[0], store->base, BDEV_FLUSH, 0, 0);
	transfer.requests[0].context = &transfer;
	return transfer_check(store, transfer_run(&transfer), "flush", error);
}
