/* What a session needs done though its front end has not asked. */
#include "ctrlr.h"

/* A queue that takes longer to drain has a slow disk, which must not hold up its other disks. */
#define MOVE_PATIENCE_NS (20 * NS_PER_MS)

static bool is_misplaced(const struct queue *queue)
{
	return queue->vq && (int)queue->vq->config.reactor != queue->reactor;
}

static void keep_up(struct session *session)
{
	struct error error;

	if (session->memory.table.lost || session->shares_lost) {
		session_drop(session,
			     "A shared memory file has shrunk, or the host is out of hugepages.");
		return;
	}
	if (session->ctrlr->daemon_leaving) {
		session_stop_queues(session);
		return;
	}
	if (guest_memory_is_pinned_in_vain(&session->memory)) {
		session_stop_queues(session);
		guest_memory_unpin(&session->memory);
	}
	session_map_for_dma(session);
	for (unsigned i = 0; i < session->queue_count; i++) {
		struct queue *queue = session->queues[i];

		if (is_misplaced(queue) &&
		    !session_try_stop_queue(session, queue, monotonic_ns() + MOVE_PATIENCE_NS))
			queue->reactor = queue->vq->config.reactor;
	}
	if (session_start_queues(session, true, &error))
		session_drop(session, error.text);
}

static void run_upkeep(struct message *message)
{
	struct vhost_ctrlr *ctrlr = container_of(message, struct vhost_ctrlr, upkeep);

	control_lock();
	if (ctrlr->session && connection_is_alive(ctrlr->session->connection))
		keep_up(ctrlr->session);
	ctrlr->upkeep_posted = false;
	control_unlock();
}

void upkeep_tick(struct session *session)
{
	struct vhost_ctrlr *ctrlr = session->ctrlr;
	bool wanted = ctrlr->daemon_leaving || session->memory.table.lost || session->shares_lost ||
		      (session->resumed && session_wants_dma(session));

	if (guest_memory_notice_discards(&session->memory))
		log_warning("%s: the VM has discarded memory that was pinned for NVMe, so its I/O "
			    "is copied from now on. Remove its balloon or virtio-mem device",
			    ctrlr->name);
	wanted |= guest_memory_is_pinned_in_vain(&session->memory);
	for (unsigned i = 0; i < session->queue_count; i++)
		wanted |= is_misplaced(session->queues[i]);
	if (wanted && !ctrlr->upkeep_posted) {
		ctrlr->upkeep_posted = true;
		strand_post(&ctrlr->strand, &ctrlr->upkeep, run_upkeep);
	}
	ctrlr->type->notify(ctrlr, DEVICE_TICK);
}
