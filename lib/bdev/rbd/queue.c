/*
 * An rbd disk on one reactor. librbd's calls allocate, take locks and wait on throttles, so the
 * reactor makes none: it hands each pass's requests to the disk's workqueue in one message. They
 * come back by message too, which costs a system call only if the reactor has gone to sleep.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rbd.h"
#include "vscsi/bdev/blocking.h"

struct ceph_queue {
	struct ceph_disk *disk;
	struct bdev_io_queue staged;
	struct poller poller;
	struct bdev_progress progress;
};

/* In the request's scratch space. */
struct request {
	struct blocking_call call;
	struct ceph_disk *disk;
	struct ceph_queue *queue; /* only for its reactor */
	ssize_t result;
	uint64_t mismatch_offset;
};

static struct request *request_of(struct blocking_call *call)
{
	return container_of(call, struct request, call);
}

/* ---- Back on the reactor ---- */

static COLD enum bdev_status report_failure(const struct request *request, struct bdev_io *io)
{
	struct ceph_disk *disk = request->disk;
	int errnum = request->result < 0 ? (int)-request->result : ENODATA;

	if (errnum == EILSEQ && io->op == BDEV_COMPARE_AND_WRITE) {
		/* Only the low bits mean the same in every librbd. */
		io->mismatch_byte = request->mismatch_offset % CEPH_COMPARE_BYTES;
		return BDEV_MISCOMPARE;
	}
	if (errnum == EBLOCKLISTED)
		ceph_lose_image(disk, -EBLOCKLISTED);
	if (disk->lease.loss)
		return BDEV_NO_DEVICE;
	if (errnum == ENOSPC || errnum == EDQUOT)
		return BDEV_NO_SPACE;
	log_error("%s: a request for block %" PRIu64 " of %s failed: %s", disk->bdev.name,
		  io->device_lba, disk->spec, strerror(errnum));
	return BDEV_IO_ERROR;
}

static void finish(struct blocking_call *call)
{
	struct request *request = request_of(call);
	struct bdev_io *io = bdev_io_of_scratch(request);
	/* A read is cut short at the end of an image that has shrunk. */
	bool whole = io->op == BDEV_READ ? request->result == io->data.bytes : request->result >= 0;

	counter_add(&request->queue->progress.ended, 1);
	bdev_complete(io, likely(whole) ? BDEV_OK : report_failure(request, io));
}

/* ---- On librbd's threads, and the workqueue ---- */

static void send_back(struct request *request, ssize_t result)
{
	request->result = result;
	blocking_call_return(&request->call);
}

static void confirmed(rados_completion_t completion, void *arg)
{
	struct request *request = arg;
	int rc = libceph.rados_aio_get_return_value(completion);

	libceph.rados_aio_release(completion);
	if (rc == -ECANCELED) /* the comparison failed */
		ceph_lose_image(request->disk, -ENOENT);
	send_back(request, rc ?: request->result);
}

/* A removed object reads as zeroes. But a removal first takes the image out of the directory. */
static void confirm_image_exists(struct message *message)
{
	struct request *request = container_of(message, struct request, call.message);
	struct ceph_disk *disk = request->disk;
	rados_read_op_t lookup = libceph.rados_create_read_op();
	char key[sizeof("id_") + sizeof(disk->image_id)];
	rados_completion_t completion;
	int rc;

	snprintf(key, sizeof(key), "id_%s", disk->image_id);
	libceph.rados_read_op_omap_cmp(lookup, key, LIBRADOS_CMPXATTR_OP_GT, "", 0, NULL);
	libceph.rados_aio_create_completion2(request, confirmed, &completion);
	rc = libceph.rados_aio_read_op_operate(lookup, disk->pool, completion, "rbd_directory", 0);
	libceph.rados_release_read_op(lookup);
	if (rc) {
		libceph.rados_aio_release(completion);
		send_back(request, rc);
	}
}

static void completed(rbd_completion_t completion, void *arg)
{
	struct request *request = arg;

	request->result = libceph.rbd_aio_get_return_value(completion);
	libceph.rbd_aio_release(completion);
	/* Not from here: it may wait on a throttle that only this thread can open. */
	if (request->disk->unheld && request->result >= 0)
		workqueue_post(&request->disk->submitter, &request->call.message,
			       confirm_image_exists);
	else
		send_back(request, request->result);
}

/* With no cache, Ceph answers a write only once it is durable, so FUA needs nothing more. */
static ssize_t call_librbd(struct request *request, rbd_completion_t completion)
{
	const struct bdev_io *io = bdev_io_of_scratch(request);
	const struct iovec *iov = io->data.iov;
	rbd_image_t image = request->disk->image;
	size_t block_size = request->disk->bdev.block_size;
	uint64_t offset = io->device_lba * block_size;
	size_t bytes = io->nblocks * block_size;

	switch (io->op) {
	case BDEV_READ:
		return libceph.rbd_aio_readv(image, iov, (int)io->data.count, offset, completion);
	case BDEV_WRITE:
		return libceph.rbd_aio_writev(image, iov, (int)io->data.count, offset, completion);
	case BDEV_FLUSH:
		return libceph.rbd_aio_flush(image, completion);
	case BDEV_WRITE_SAME:
		return libceph.rbd_aio_writesame(image, offset, bytes, iov->iov_base, block_size,
						 completion, 0);
	case BDEV_COMPARE_AND_WRITE:
		return libceph.rbd_aio_compare_and_write(image, offset, bytes, iov->iov_base,
							 (char *)iov->iov_base + bytes, completion,
							 &request->mismatch_offset, 0);
	default:
		/* This is a discard too, but unlike rbd_aio_discard() it skips no ragged end. */
		return libceph.rbd_aio_write_zeroes(image, offset, bytes, completion,
						    io->op == BDEV_UNMAP ||
								    io->flags & BDEV_MAY_UNMAP
							    ? 0
							    : RBD_WRITE_ZEROES_FLAG_THICK_PROVISION,
						    0);
	}
}

static void start_request(struct request *request)
{
	rbd_completion_t completion;
	ssize_t rc = ceph_lease_await(request->disk);

	if (rc) {
		send_back(request, rc);
		return;
	}
	libceph.rbd_aio_create_completion(request, completed, &completion);
	rc = call_librbd(request, completion);
	if (rc < 0) {
		libceph.rbd_aio_release(completion);
		send_back(request, rc);
	}
}

static void start_batch(struct blocking_call *first)
{
	for (struct bdev_io *io = bdev_io_of_scratch(request_of(first)), *next; io; io = next) {
		next = STAILQ_NEXT(io, link);
		start_request(bdev_io_scratch(io, struct request));
	}
}

static const struct blocking_ops request_ops = { .work = start_batch,
						 .done = finish,
						 .asynchronous = true };

/* ---- The driver's calls ---- */

static enum poll_result hand_over(struct poller *poller)
{
	struct ceph_queue *queue = container_of(poller, struct ceph_queue, poller);
	struct request *first = bdev_io_scratch(STAILQ_FIRST(&queue->staged), struct request);

	STAILQ_INIT(&queue->staged);
	blocking_call_start(&first->call, &queue->disk->submitter, &request_ops);
	return POLL_DONE;
}

enum bdev_result ceph_submit(void *opaque, struct bdev_io *io)
{
	struct request *request = bdev_io_scratch(io, struct request);
	struct ceph_queue *queue = opaque;

	if (unlikely(io->op == BDEV_COPY || io->op == BDEV_QUERY_EXTENT))
		return bdev_done(io, BDEV_UNSUPPORTED);
	if (unlikely(io->op == BDEV_FLUSH) && queue->disk->bdev.read_only)
		return BDEV_DONE;
	request->disk = queue->disk;
	request->queue = queue;
	blocking_call_init(&request->call, &request_ops);
	counter_add(&queue->progress.started, 1);
	STAILQ_INSERT_TAIL(&queue->staged, io, link);
	poller_wake(&queue->poller);
	return BDEV_QUEUED;
}

const struct bdev_progress *ceph_progress(void *queue)
{
	return &((struct ceph_queue *)queue)->progress;
}

void *ceph_open_queue(struct bdev *bdev, unsigned reactor, struct error *error)
{
	struct ceph_queue *queue = xalloc(sizeof(*queue));

	queue->disk = ceph_disk_of(bdev);
	queue->poller.poll = hand_over;
	STAILQ_INIT(&queue->staged);
	return queue;
}
