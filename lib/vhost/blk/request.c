/* A virtio-blk request in, a block-device request out, and its status back. */
#include <inttypes.h>

#include "device.h"

struct blk_request {
	struct vq_request request;
	uint8_t *status;
	bool then_flush;
	struct bdev_io io;
	struct virtio_blk_outhdr spare_header;
};

static void respond(struct blk_request *blk_request, uint8_t status, uint32_t data_bytes)
{
	*blk_request->status = status;
	vq_complete(&blk_request->request, data_bytes + sizeof(status));
}

static COLD void fail_io(struct blk_request *blk_request)
{
	const struct bdev_io *io = &blk_request->io;
	const char *vm = blk_request->request.vq->config.name;
	const char *disk = bdev_of_channel(io->origin)->name, *cause = bdev_status_text(io->status);
	bool guests_fault = io->status == BDEV_OUT_OF_RANGE || io->status == BDEV_READ_ONLY;

	if (io->op == BDEV_FLUSH)
		log_error("%s: disk %s: flush failed: %s", vm, disk, cause);
	else
		LOG_IF(false, guests_fault ? LOG_LEVEL_WARNING : LOG_LEVEL_ERROR,
		       "%s: disk %s: %s of %u block%s at %" PRIu64 " failed: %s", vm, disk,
		       bdev_op_name(io->op), io->nblocks, io->nblocks == 1 ? "" : "s", io->lba,
		       cause);
	ctrlr_count_failure(blk_request->request.vq);
	respond(blk_request,
		io->status == BDEV_UNSUPPORTED ? VIRTIO_BLK_S_UNSUPP : VIRTIO_BLK_S_IOERR, 0);
}

static const char *refusal_cause(const struct blk_request *blk_request, const struct blk_ctrlr *blk,
				 uint32_t type)
{
	if (blk->read_only && type != VIRTIO_BLK_T_IN)
		return "the disk is read-only";
	if (virtio_blk_hides_block_size(blk, blk_request->request.vq->config.features))
		return "it is not of whole blocks, whose size the VM has not negotiated";
	return "it is malformed, or not of whole blocks";
}

/* For a request that does not reach the disk. */
static COLD void refuse(struct blk_request *blk_request, const struct blk_ctrlr *blk,
			const struct bdev *bdev, uint32_t type, uint8_t status)
{
	const char *vm = blk->ctrlr.name;

	if (!bdev)
		log_warning("%s: a request failed: its disk has been deleted", vm);
	else if (status == VIRTIO_BLK_S_UNSUPP)
		log_info("%s: disk %s: a request of type %u failed: the disk does not offer it", vm,
			 bdev->name, type);
	else
		log_warning("%s: disk %s: a request of type %u failed: %s", vm, bdev->name, type,
			    refusal_cause(blk_request, blk, type));
	if (status != VIRTIO_BLK_S_UNSUPP)
		ctrlr_count_failure(blk_request->request.vq);
	respond(blk_request, status, 0);
}

static void finish(struct bdev_io *io)
{
	struct blk_request *blk_request = container_of(io, struct blk_request, io);

	if (unlikely(blk_request->then_flush) && io->status == BDEV_OK) {
		blk_request->then_flush = false;
		io->op = BDEV_FLUSH;
		if (bdev_submit(io->origin, io) == BDEV_QUEUED)
			return;
	}
	if (likely(io->status == BDEV_OK))
		respond(blk_request, VIRTIO_BLK_S_OK, io->op == BDEV_READ ? io->data.bytes : 0);
	else if (io->status == BDEV_CANCELLED &&
		 blk_ctrlr_of(blk_request->request.vq->config.device)->serving)
		vq_put_back(&blk_request->request); /* the queue stops, but the disk stays */
	else
		fail_io(blk_request);
}

static inline uint8_t set_range(struct bdev_io *io, const struct bdev *bdev, uint64_t sector,
				uint64_t bytes)
{
	unsigned block_shift = __builtin_ctz(bdev->block_size);
	unsigned sector_shift = block_shift - __builtin_ctz(BLK_SECTOR_BYTES);

	io->lba = sector >> sector_shift;
	io->nblocks = bytes >> block_shift;
	return io->lba << sector_shift == sector && (uint64_t)io->nblocks << block_shift == bytes
		       ? VIRTIO_BLK_S_OK
		       : VIRTIO_BLK_S_IOERR;
}

static uint8_t decode_range(struct bdev_io *io, const struct bdev *bdev, uint32_t known_flags)
{
	struct virtio_blk_discard_write_zeroes range;

	if (io->data.bytes != sizeof(range))
		return io->data.bytes > sizeof(range) ? VIRTIO_BLK_S_UNSUPP : VIRTIO_BLK_S_IOERR;
	io_vec_read(&io->data, 0, &range, sizeof(range));
	if (range.flags & ~known_flags)
		return VIRTIO_BLK_S_UNSUPP;
	if (range.num_sectors > BLK_MAX_RANGE_SECTORS)
		return VIRTIO_BLK_S_IOERR;
	io->flags = range.flags ? BDEV_MAY_UNMAP : 0;
	return set_range(io, bdev, range.sector, (uint64_t)range.num_sectors * BLK_SECTOR_BYTES);
}

/* Returns OK if `io` is ready to submit. Its data is what the guest sent, or else has room for. */
static inline uint8_t decode(struct blk_request *blk_request,
			     const struct virtio_blk_outhdr *header, const struct blk_ctrlr *blk,
			     const struct bdev *bdev, bool data_is_sent)
{
	/* A guest that cannot flush takes every write to be durable. */
	bool write_through = !vq_has_feature(blk_request->request.vq, VIRTIO_BLK_F_FLUSH);
	bool may_write = data_is_sent && !blk->read_only;
	struct bdev_io *io = &blk_request->io;

	io->flags = 0;
	io->pi.tuples.count = 0;
	blk_request->then_flush = false;
	switch (header->type) {
	case VIRTIO_BLK_T_IN:
		io->op = BDEV_READ;
		return data_is_sent ? VIRTIO_BLK_S_IOERR
				    : set_range(io, bdev, header->sector, io->data.bytes);
	case VIRTIO_BLK_T_OUT:
		io->op = BDEV_WRITE;
		io->flags = write_through ? BDEV_FUA : 0;
		return may_write ? set_range(io, bdev, header->sector, io->data.bytes)
				 : VIRTIO_BLK_S_IOERR;
	case VIRTIO_BLK_T_FLUSH:
		io->op = BDEV_FLUSH;
		return VIRTIO_BLK_S_OK;
	case VIRTIO_BLK_T_DISCARD:
		io->op = BDEV_UNMAP;
		return may_write ? decode_range(io, bdev, 0) : VIRTIO_BLK_S_IOERR;
	case VIRTIO_BLK_T_WRITE_ZEROES:
		io->op = BDEV_WRITE_ZEROES;
		blk_request->then_flush = write_through;
		return may_write ? decode_range(io, bdev, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP)
				 : VIRTIO_BLK_S_IOERR;
	default:
		return VIRTIO_BLK_S_UNSUPP;
	}
}

/* Readable: header, data. Writable: data, status. */
static inline void start_request(struct blk_request *blk_request, const struct blk_ctrlr *blk,
				 struct bdev *bdev)
{
	struct vq_request *request = &blk_request->request;
	struct bdev_io *io = &blk_request->io;
	struct virtio_blk_outhdr header;
	uint32_t out_bytes = request->readable_bytes - sizeof(header);
	uint32_t in_bytes = request->writable_bytes - 1;
	uint8_t status;

	if (unlikely(request->readable_bytes < sizeof(header) || request->writable_bytes < 1)) {
		vq_reject(request, "a request is too short for its header or its status");
		return;
	}
	memcpy(&header, vq_take_header(request, &blk_request->spare_header, sizeof(header)),
	       sizeof(header));
	vq_header_copied();
	io->data = vq_take(request, out_bytes + in_bytes);
	blk_request->status = request->next->iov_base;

	if (unlikely(!bdev || (out_bytes && in_bytes))) {
		refuse(blk_request, blk, bdev, header.type, VIRTIO_BLK_S_IOERR);
	} else if (unlikely(header.type == VIRTIO_BLK_T_GET_ID && !out_bytes)) {
		respond(blk_request, VIRTIO_BLK_S_OK,
			io_vec_write(&io->data, 0, blk->serial, VIRTIO_BLK_ID_BYTES));
	} else if (unlikely((status = decode(blk_request, &header, blk, bdev, out_bytes)) !=
			    VIRTIO_BLK_S_OK)) {
		refuse(blk_request, blk, bdev, header.type, status);
	} else {
		io->done = finish;
		if (bdev_submit(bdev_channel(bdev, reactor_self()), io) == BDEV_DONE)
			finish(io);
	}
}

static void start_requests(struct vq *vq, struct vq_request *const *requests, unsigned count)
{
	const struct blk_ctrlr *blk = blk_ctrlr_of(vq->config.device);
	struct bdev *bdev = blk->serving;

	for (unsigned i = 0; i < count; i++)
		start_request(container_of(requests[i], struct blk_request, request), blk, bdev);
}

static void cancel_request(struct vq_request *request)
{
	bdev_cancel(&container_of(request, struct blk_request, request)->io);
}

static void fail_request(struct vq_request *request)
{
	struct blk_request *blk_request = container_of(request, struct blk_request, request);
	const struct iovec *last = request->end - 1;

	if (request->writable_bytes < 1) {
		vq_reject(request, "a request is too short for its status");
		return;
	}
	ctrlr_count_failure(request->vq);
	blk_request->status = (uint8_t *)last->iov_base + last->iov_len - 1;
	respond(blk_request, VIRTIO_BLK_S_IOERR, 0);
}

const struct vq_handler virtio_blk_handler = {
	.request_bytes = sizeof(struct blk_request),
	.start = start_requests,
	.cancel = cancel_request,
	.fail_request = fail_request,
};
