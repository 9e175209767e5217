/*
 * A queue that stops must leave no request taken and unanswered. One that waits at a rate limit or
 * for room can be neither carried out nor failed, so it goes back into the available ring, where
 * whoever starts the queue next finds it: this daemon, its successor or a migration's destination.
 *
 * Requests end out of order, so their heads are written into the slots that were taken last. The
 * guest cannot come round to those slots while it has as many requests outstanding. Virtio reserves
 * that ring to the driver, so this assumes one that writes a slot each time that it posts.
 */
#include "vq.h"

static void cancel_requests(void *arg)
{
	struct vq *vq = arg;

	for (uint8_t *at = vq->requests; at < vq->fresh_requests; at += vq->request_stride)
		vq->config.handler->cancel((struct vq_request *)at);
}

void vq_cancel_waiting(struct vq *vq)
{
	if (vq->config.handler->cancel)
		reactor_call(vq->config.reactor, cancel_requests, vq);
}

void vq_put_back(struct vq_request *request)
{
	struct vq *vq = request->vq;

	if (request->has_long_list)
		vq_return_long_list(request);
	vq->put_back[vq->put_back_count++] = request->head;
	SLIST_INSERT_HEAD(&vq->free_requests, request, link);
	counter_add(&vq->config.counters->finished, 1);
}

void vq_rewind(struct vq *vq)
{
	while (vq->put_back_count) {
		uint16_t head = vq->put_back[--vq->put_back_count];
		uint16_t *slot = &vq->config.avail->ring[--vq->next_avail & (vq->config.size - 1)];

		ring_store(*slot, head);
		if (vq->config.dirty_log)
			vq_mark_dirty(vq, slot, sizeof(*slot));
		/* After a crash, each record that is crossed off moves the start back one slot. */
		atomic_signal_fence(memory_order_seq_cst);
		inflight_end(vq->config.records, head);
	}
}
