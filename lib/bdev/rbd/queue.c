/*
 * An rbd disk on one reactor. librbd's calls allocate, take locks and wait on throttles, so the
 * reactor makes none: it hands each pass's requests to the disk's workqueue in one message. They
 * come back by message too, which costs a system call only if the reactor has gone to sleep.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rbd.h"
#include "vscsi/bdev/blocking.h"

#define SUSPENDED_PAUSE_US (10 * 1000)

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
	unsigned resumptions; /* the disk's, when it went to librbd */
	_Atomic uint8_t checks_left;
	_Atomic int16_t check_result;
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
	if (disk->lease.loss)
		return BDEV_NO_DEVICE;
	if (errnum == ENOSPC || errnum == EDQUOT)
		return BDEV_NO_SPACE;
	log_error("%s: a request for block %" PRIu64 " of %s failed: %s", disk->bdev.name,
		  io->device_lba, disk->spec, strerror(errnum));
	return BDEV_IO_ERROR;
}

/* A comparison that Ceph had may have succeeded, and would fail the second time. */
static COLD void retry_or_fail(struct request *request, struct bdev_io *io)
{
	struct ceph_disk *disk = request->disk;
	bool may_retry = request->result == -ESUSPENDED;

	if (request->result == -EBLOCKLISTED) {
		ceph_suspend(disk, request->resumptions, -EBLOCKLISTED);
		may_retry = io->op != BDEV_COMPARE_AND_WRITE;
	}
	if (may_retry && io->op == BDEV_READ) /* it may hold data from behind a fence */
		for (unsigned i = 0; i < io->data.count; i++)
			memset(io->data.iov[i].iov_base, 0, io->data.iov[i].iov_len);
	if (!may_retry || disk->lease.loss)
		bdev_complete(io, report_failure(request, io));
	else if (bdev_io_is_cancelled(io))
		bdev_complete(io, BDEV_CANCELLED);
	else
		ceph_submit(request->queue, io);
}

static void finish(struct blocking_call *call)
{
	struct request *request = request_of(call);
	struct bdev_io *io = bdev_io_of_scratch(request);
	/* A read is cut short at the end of an image that has shrunk. */
	bool whole = io->op == BDEV_READ ? request->result == io->data.bytes : request->result >= 0;

	counter_add(&request->queue->progress.ended, 1);
	if (likely(whole))
		bdev_complete(io, BDEV_OK);
	else
		retry_or_fail(request, io);
}

/* ---- On librbd's threads, and the workqueue ---- */

static void send_back(struct request *request, ssize_t result)
{
	request->result = result;
	blocking_call_return(&request->call);
}

/* ---- A disk whose key cannot watch makes two checks after each read, side by side. ---- */

static void end_check(struct request *request, int rc)
{
	if (rc < 0)
		request->check_result = (int16_t)rc;
	if (--request->checks_left == 0)
		send_back(request, request->check_result ?: request->result);
}

/* -ECANCELED if the comparison failed. */
static int take_result(rados_completion_t completion)
{
	int rc = libceph.rados_aio_get_return_value(completion);

	libceph.rados_aio_release(completion);
	return rc;
}

static void directory_checked(rados_completion_t completion, void *arg)
{
	struct request *request = arg;
	int rc = take_result(completion);

	if (rc == -ECANCELED)
		ceph_lose_image(request->disk, -ENOENT);
	end_check(request, rc);
}

static void stamp_checked(rados_completion_t completion, void *arg)
{
	struct request *request = arg;
	int rc = take_result(completion);

	if (rc == -ECANCELED)
		ceph_suspend(request->disk, request->resumptions, -ESTALE);
	else if (rc == -ENOENT)
		ceph_lose_image(request->disk, rc);
	end_check(request, rc == -ECANCELED ? -ESUSPENDED : rc);
}

static void start_check(struct request *request, rados_read_op_t check, const char *object,
			rados_callback_t checked)
{
	rados_completion_t completion;
	int rc;

	libceph.rados_aio_create_completion2(request, checked, &completion);
	rc = libceph.rados_aio_read_op_operate(check, request->disk->pool, completion, object, 0);
	libceph.rados_release_read_op(check);
	if (rc) {
		libceph.rados_aio_release(completion);
		end_check(request, rc);
	}
}

/*
 * A removed object reads as zeroes, but a removal first takes the image out of the directory. And
 * nobody can tell this disk of a fence, so it looks whether any reservation has changed.
 */
static void confirm_read(struct message *message)
{
	struct request *request = container_of(message, struct request, call.message);
	struct ceph_disk *disk = request->disk;
	char key[sizeof("id_") + sizeof(disk->image_id)];
	bool has_units = disk->member_count;
	rados_read_op_t check;

	if (disk->lease.suspended || request->resumptions != disk->resumptions) {
		send_back(request, -ESUSPENDED);
		return;
	}
	request->checks_left = 1 + has_units;
	request->check_result = 0;
	if (has_units) {
		check = libceph.rados_create_read_op();
		libceph.rados_read_op_cmpxattr(check, CEPH_STAMP, LIBRADOS_CMPXATTR_OP_EQ,
					       disk->stamp, strlen(disk->stamp));
		start_check(request, check, disk->header, stamp_checked);
	}
	check = libceph.rados_create_read_op();
	snprintf(key, sizeof(key), "id_%s", disk->image_id);
	libceph.rados_read_op_omap_cmp(check, key, LIBRADOS_CMPXATTR_OP_GT, "", 0, NULL);
	start_check(request, check, "rbd_directory", directory_checked);
}

/* ---- librbd ---- */

static void completed(rbd_completion_t completion, void *arg)
{
	struct request *request = arg;

	request->result = libceph.rbd_aio_get_return_value(completion);
	libceph.rbd_aio_release(completion);
	/* A read that librbd held while the daemon was frozen may have passed a fence. */
	if (bdev_io_of_scratch(request)->op == BDEV_READ && request->disk->member_count &&
	    !ceph_lease_holds(request->disk))
		request->result = -ESUSPENDED;
	/* Not from here: it may wait on a throttle that only this thread can open. */
	if (request->disk->unheld && request->result >= 0)
		workqueue_post(&request->disk->submitter, &request->call.message, confirm_read);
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
	enum bdev_op op = bdev_io_of_scratch(request)->op;
	rbd_completion_t completion;
	ssize_t rc;

	if (request->disk->has_exclusive_lock && op != BDEV_READ && op != BDEV_FLUSH)
		rc = ceph_lease_await_write(request->disk);
	else
		rc = ceph_lease_await(request->disk);
	if (rc) {
		send_back(request, rc);
		return;
	}
	request->resumptions = request->disk->resumptions;
	libceph.rbd_aio_create_completion(request, completed, &completion);
	rc = call_librbd(request, completion);
	if (rc < 0) {
		libceph.rbd_aio_release(completion);
		send_back(request, rc);
	}
}

static void start_batch(struct blocking_call *first)
{
	if (unlikely(request_of(first)->disk->lease.suspended))
		usleep(SUSPENDED_PAUSE_US);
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

	if (unlikely(io->op == BDEV_COPY))
		return bdev_done(io, BDEV_UNSUPPORTED);
	if (unlikely(io->op == BDEV_QUERY_EXTENT))
		return ceph_query_extent(queue->disk, io);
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

void ceph_tick(struct bdev *bdev)
{
	bool busy = false;

	for (unsigned reactor = 0; reactor < reactor_count(); reactor++) {
		const struct bdev_progress *progress =
			ceph_progress(bdev_queue_of_channel(bdev_channel(bdev, reactor)));

		busy |= counter_read(&progress->started) != counter_read(&progress->ended);
	}
	ceph_disk_of(bdev)->lease.was_busy = busy;
}

void *ceph_open_queue(struct bdev *bdev, unsigned reactor, struct error *error)
{
	struct ceph_queue *queue = xalloc(sizeof(*queue));

	queue->disk = ceph_disk_of(bdev);
	queue->poller.poll = hand_over;
	STAILQ_INIT(&queue->staged);
	return queue;
}
