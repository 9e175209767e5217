/* Background work on a session: moving queues, pinning memory again, and reporting stalls. */
#include "ctrlr.h"

/* A queue that takes longer to drain has a slow disk, which must not hold up its other disks. */
#define MOVE_TIMEOUT_NS (20 * NS_PER_MS)
#define STALL_S		5

/* A driver sends its first request as soon as its queues run. */
#define SILENCE_NS (2 * NS_PER_S)

static bool has_had_a_request(const struct session *session)
{
	for (unsigned i = 0; i < session->queue_count; i++)
		if (session->queues[i]->base || counter_read(&session->queues[i]->counters.started))
			return true;
	return false;
}

static bool is_silent_too_long(const struct session *session)
{
	return !session->sharing_checked && session->silent_since_ns &&
	       monotonic_ns() - session->silent_since_ns >= SILENCE_NS;
}

/*
 * With share=off QEMU still sends the file, but the guest writes to a private copy. So no request
 * ever shows, and nor does what the firmware has put in the first page.
 */
static void check_sharing(struct session *session)
{
	const struct mem_region *first = mem_find_guest(&session->memory.table, 0);

	session->sharing_checked = true;
	if (first && is_zero(first->host, MIN(first->bytes, PAGE_BYTES)))
		log_warning("%s: the VM has sent no request and its memory reads as blank, so that "
			    "is probably not shared. Add share=on to QEMU's memory backend, or "
			    "<access mode='shared'/> to libvirt's <memoryBacking>.",
			    session->ctrlr->name);
}

static bool is_misplaced(const struct queue *queue)
{
	return queue->vq && (int)queue->vq->config.reactor != queue->reactor;
}

static bool has_marked_requests(const struct session *session)
{
	for (unsigned i = 0; i < session->queue_count; i++)
		if (session->queues[i]->vq && vq_has_marked_requests(session->queues[i]->vq))
			return true;
	return false;
}

/* No queue stops for this. If a request hangs, I/O to the retired steps is just bounced longer. */
static void handle_discards(struct session *session)
{
	struct guest_memory *memory = &session->memory;
	struct error error;

	if (!memory->has_retired_steps) {
		guest_memory_retire_stale(memory);
		for (unsigned i = 0; i < session->queue_count && memory->has_retired_steps; i++)
			if (session->queues[i]->vq)
				vq_mark_requests(session->queues[i]->vq);
	}
	if (memory->has_retired_steps && !has_marked_requests(session))
		guest_memory_unpin_retired(memory);
	if (guest_memory_pin_wanted(memory, &error))
		log_warning("%s: some of its NVMe I/O is copied, which is slower. %s",
			    session->ctrlr->name, error.text);
}

static void maintain(struct session *session)
{
	struct error error;

	if (session->memory.table.lost || session->shares_lost) {
		session_drop(session,
			     session->memory.table.has_unmapped
				     ? "A request's header or answer is in memory that is not on "
				       "tmpfs or hugetlbfs, or a shared memory file has shrunk."
				     : "A shared memory file has shrunk, or the host is out of "
				       "hugepages.");
		return;
	}
	if (session->ctrlr->daemon_leaving)
		return;
	if (is_silent_too_long(session))
		check_sharing(session);
	handle_discards(session);
	session_map_for_dma(session);
	for (unsigned i = 0; i < session->queue_count; i++) {
		struct queue *queue = session->queues[i];

		if (is_misplaced(queue) &&
		    !session_try_stop_queue(session, queue, monotonic_ns() + MOVE_TIMEOUT_NS))
			balance_cancel_move(queue);
	}
	if (session_start_queues(session, true, &error))
		session_drop(session, error.text);
}

static void run_maintenance(struct message *message)
{
	struct vhost_ctrlr *ctrlr = container_of(message, struct vhost_ctrlr, maintenance);

	control_lock();
	if (ctrlr->session && connection_is_alive(ctrlr->session->connection)) {
		maintain(ctrlr->session);
		/* Checked last, as the daemon may have begun to leave while that waited. */
		if (ctrlr->daemon_leaving)
			session_stop_queues(ctrlr->session);
	}
	ctrlr->maintenance_posted = false;
	control_unlock();
}

/* Linux never times a virtio request out, so nothing else would tell of a disk that hangs. */
static void watch_for_stall(const struct vhost_ctrlr *ctrlr, struct queue *queue, unsigned index,
			    uint64_t now_ns)
{
	uint64_t finished = counter_read(&queue->counters.finished);
	uint64_t waiting = counter_read(&queue->counters.started) - finished;
	uint64_t stalled_s = (now_ns - queue->watch.since_ns) / NS_PER_S;

	if (!waiting || finished != queue->watch.finished || !queue->watch.since_ns) {
		if (queue->watch.reported)
			log_notice("%s: queue %u goes on after %ju s", ctrlr->name, index,
				   (uintmax_t)stalled_s);
		queue->watch = (struct stall_watch){ finished, now_ns, false };
	} else if (stalled_s >= STALL_S && !queue->watch.reported) {
		log_warning("%s: queue %u has had no answer from its disks for %d s, with %ju in "
			    "flight",
			    ctrlr->name, index, STALL_S, (uintmax_t)waiting);
		queue->watch.reported = true;
	}
}

void maintenance_tick(struct session *session)
{
	struct vhost_ctrlr *ctrlr = session->ctrlr;
	bool wanted = ctrlr->daemon_leaving || session->memory.table.lost || session->shares_lost ||
		      (session->resumed && session_wants_dma(session));
	uint64_t now_ns = monotonic_ns();

	session->sharing_checked = session->sharing_checked || has_had_a_request(session);
	session->silent_since_ns =
		session_is_running(session) ? session->silent_since_ns ?: now_ns : 0;
	wanted |= is_silent_too_long(session);
	wanted |= guest_memory_needs_maintenance(&session->memory);
	for (unsigned i = 0; i < session->queue_count; i++) {
		wanted |= is_misplaced(session->queues[i]);
		watch_for_stall(ctrlr, session->queues[i], i, now_ns);
	}
	if (wanted && !ctrlr->maintenance_posted) {
		ctrlr->maintenance_posted = true;
		workqueue_post(&ctrlr->workqueue, &ctrlr->maintenance, run_maintenance);
	}
	ctrlr->type->notify(ctrlr, DEVICE_TICK);
}
