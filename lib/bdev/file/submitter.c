#include "submitter.h"

#include <limits.h>

#include "worker_ring.h"

/* The most that a bound worker gets at once, as the reactor's other disks wait meanwhile. */
#define MOST_BOUND_BYTES (256 * KiB)
/* Filling the map after a miss takes as long as many copies. The next miss can do the rest. */
#define MOST_BOUND_FILLS 4

static void copy_and_fill(struct blocking_call *call, unsigned most_fills)
{
	unsigned fills = 0;

	for (struct file_request *request = file_request_of(call); request;
	     request = STAILQ_NEXT(request, link)) {
		struct bdev_io *io = bdev_io_of_scratch(request);
		struct file_disk *disk = file_request_disk(request);

		io->status = file_transfer(disk, io);
		if (request->missed_map && fills++ < most_fills)
			resident_map_fill(disk->map, request->offset, io->data.bytes);
	}
}

static void copy_bound(struct blocking_call *call)
{
	copy_and_fill(call, MOST_BOUND_FILLS);
}

static void copy_unbound(struct blocking_call *call)
{
	copy_and_fill(call, UINT_MAX);
}

static void return_copies(struct blocking_call *call)
{
	for (struct file_request *request = file_request_of(call), *next; request; request = next) {
		next = STAILQ_NEXT(request, link);
		file_request_complete(request, bdev_io_of_scratch(request)->status);
	}
}

static void start_transfers(struct blocking_call *call)
{
	struct file_request *first = file_request_of(call);

	first->ring->engine->start(first);
}

static void give_to_kernel_workers(struct file_request *request)
{
	for (; request; request = STAILQ_NEXT(request, link))
		request->ring->engine->stage(request->ring, request);
}

static const struct blocking_ops start = { .work = start_transfers, .asynchronous = true };

static bool offer_on_this_core(struct submitter *submitter, struct file_request *first)
{
	static const struct blocking_ops copy = { .work = copy_bound, .done = return_copies };

	if (submitter->own_ring)
		return worker_ring_offer(submitter->own_ring, first);
	return bound_worker_offer(&submitter->bound, &first->call,
				  submitter->disk->access == FILE_IN_MEMORY ? &copy : &start);
}

static void send_to_other_cores(struct submitter *submitter, struct file_request *first)
{
	static const struct blocking_ops copy = { .work = copy_unbound, .done = return_copies };

	if (submitter->own_ring)
		give_to_kernel_workers(first);
	else
		blocking_call_start(&first->call, &submitter->unbound,
				    submitter->disk->access == FILE_IN_MEMORY ? &copy : &start);
}

static enum poll_result hand_over_batch(struct poller *poller)
{
	struct submitter *submitter = container_of(poller, struct submitter, poller);
	struct file_request *first = STAILQ_FIRST(&submitter->batch);

	if (submitter->batch_cost > MOST_BOUND_BYTES || !offer_on_this_core(submitter, first))
		send_to_other_cores(submitter, first);
	STAILQ_INIT(&submitter->batch);
	submitter->batch_cost = 0;
	return POLL_DONE;
}

void submitter_add(struct submitter *submitter, struct file_request *request)
{
	STAILQ_INSERT_TAIL(&submitter->batch, request, link);
	submitter->batch_cost += MAX(bdev_io_of_scratch(request)->data.bytes, PAGE_BYTES);
	poller_wake(&submitter->poller);
}

void submitter_stop(struct submitter *submitter)
{
	bound_worker_stop(&submitter->bound);
	if (submitter->own_ring)
		worker_ring_stop(submitter->own_ring);
}

void submitter_init(struct submitter *submitter, struct file_disk *disk, unsigned reactor,
		    enum bdev_op op)
{
	submitter->disk = disk;
	submitter->poller.poll = hand_over_batch;
	STAILQ_INIT(&submitter->batch);
	bound_worker_init(&submitter->bound, reactor, NULL);
	/* Not writes: they would need RWF_NOWAIT, and the file may be on md. */
	if (disk->engine == &file_uring_engine && op == BDEV_READ && disk->access == FILE_DIRECT &&
	    !file_is_device(disk))
		submitter->own_ring = worker_ring_new(reactor);
}

void submitter_destroy(struct submitter *submitter)
{
	workqueue_drain(&submitter->unbound);
	bound_worker_destroy(&submitter->bound);
	if (submitter->own_ring)
		worker_ring_free(submitter->own_ring);
}
