/*
 * One VM's connection. Whatever the front end changes, the queues that it touches are drained and
 * stopped first and started again afterwards. So a running queue's set-up never changes.
 */
#include <linux/virtio_config.h>
#include <stdlib.h>

#include "ctrlr.h"

#define HISTOGRAM_BYTES (HISTOGRAM_USUAL_LENGTH * sizeof(counter_t))

static struct refcount running_queues; /* of all sessions */

static void notify(struct session *session, enum device_event event)
{
	session->ctrlr->type->notify(session->ctrlr, event);
}

static bool is_request_queue(const struct session *session, unsigned index)
{
	return index >= session->ctrlr->type->first_request_queue;
}

struct queue *session_queue(struct session *session, unsigned index)
{
	while (session->queue_count <= index) {
		struct queue *queue = xalloc(sizeof(*queue));

		queue->kick_fd = queue->call_fd = queue->error_fd = -1;
		queue->reactor = NO_REACTOR;
		queue->counters.latency = (struct latency){
			.buckets = mem_reserve(HISTOGRAM_BYTES, NULL),
			.shape = HISTOGRAM_USUAL_SHAPE,
			.counts_for_reactor = is_request_queue(session, session->queue_count),
		};
		session->queues[session->queue_count++] = queue;
	}
	return session->queues[index];
}

bool session_is_running(const struct session *session)
{
	for (unsigned i = 0; i < session->queue_count; i++)
		if (session->queues[i]->vq)
			return true;
	return false;
}

bool session_is_migrating(const struct session *session)
{
	return session->features & BIT(VHOST_F_LOG_ALL);
}

/* ---- Stopping queues ---- */

/* Polls, so that a reactor need not check after each request whether anyone is waiting. */
static bool stop_by(struct session *session, struct queue *queue, uint64_t deadline_ns)
{
	for (unsigned round = 0; queue->vq && !vq_drain(queue->vq); control_pause(&round)) {
		if (monotonic_ns() > deadline_ns) {
			vq_cancel_drain(queue->vq);
			return false;
		}
		if (deadline_ns == NO_DEADLINE)
			vq_cancel_waiting(queue->vq);
	}
	if (queue->vq) {
		queue->base = vq_free(queue->vq);
		queue->vq = NULL;
		refcount_put(&running_queues);
	}
	return true;
}

/*
 * Task management must see every request that the guest has posted. So its queue, the first, stops
 * before any request queue does, and starts after them all.
 */
static bool stop_management(struct session *session, uint64_t deadline_ns)
{
	return is_request_queue(session, 0) || !session->queue_count ||
	       stop_by(session, session->queues[0], deadline_ns);
}

bool session_try_stop_queue(struct session *session, struct queue *queue, uint64_t deadline_ns)
{
	return !queue->vq || ((!is_request_queue(session, queue->vq->config.index) ||
			       stop_management(session, deadline_ns)) &&
			      stop_by(session, queue, deadline_ns));
}

void session_stop_queue(struct session *session, struct queue *queue)
{
	session_try_stop_queue(session, queue, NO_DEADLINE);
}

void session_stop_queues(struct session *session)
{
	stop_management(session, NO_DEADLINE);
	for (unsigned i = 0; i < session->queue_count; i++)
		if (session->queues[i]->vq)
			vq_drain(session->queues[i]->vq);
	for (unsigned i = 0; i < session->queue_count; i++)
		session_stop_queue(session, session->queues[i]);
}

void sessions_await_stop(void)
{
	refcount_drain(&running_queues);
}

/* After a migration the guest's flushes go to the new host, and would miss what is cached here. */
static void flush_disks(struct vhost_ctrlr *ctrlr)
{
	unsigned count = 0;
	char(*names)[NAME_BYTES];
	struct bdev *bdev;

	/* By name, as any of them may be deleted while another is being flushed. */
	for (const void *cursor = NULL; ctrlr->type->next_disk(ctrlr, &cursor);)
		count++;
	names = xalloc(count * sizeof(*names));
	count = 0;
	for (const void *cursor = NULL; (bdev = ctrlr->type->next_disk(ctrlr, &cursor));)
		memcpy(names[count++], bdev->name, NAME_BYTES);
	while (count--)
		if ((bdev = bdev_find(names[count], NULL)) && bdev_flush(bdev) != BDEV_OK)
			log_error("%s: disk %s: the flush as the VM stops has failed, so writes "
				  "may be lost",
				  ctrlr->name, names[count]);
	free(names);
}

void session_suspend_if_stopped(struct session *session)
{
	if (!session->resumed || session_is_running(session))
		return;
	session->resumed = false;
	/* Always, as QEMU tells us nothing when it migrates a VM that is paused. */
	flush_disks(session->ctrlr);
	notify(session, DEVICE_SUSPENDED);
}

/* ---- Starting queues ---- */

bool session_wants_dma(struct session *session)
{
	struct vhost_ctrlr *ctrlr = session->ctrlr;
	struct bdev *bdev;

	if (session->memory.table.dma_ready)
		return false;
	for (const void *cursor = NULL; (bdev = ctrlr->type->next_disk(ctrlr, &cursor));)
		if (bdev->wants_dma)
			return true;
	return false;
}

void session_map_for_dma(struct session *session)
{
	struct error error;

	if (session_wants_dma(session) && guest_memory_enable_dma(&session->memory, &error))
		log_warning("%s: its NVMe I/O will be copied, which is slower. %s",
			    session->ctrlr->name, error.text);
}

static bool should_run(const struct session *session, const struct queue *queue)
{
	return !session->ctrlr->daemon_leaving && queue->started && queue->size &&
	       queue->has_address &&
	       (queue->enabled || !(session->features & BIT(VHOST_F_PROTOCOL_FEATURES)));
}

static void *find_ring(struct session *session, uint64_t user_address, size_t bytes, size_t align)
{
	void *ring = guest_memory_at(&session->memory, user_address, bytes);

	return (uintptr_t)ring % align ? NULL : ring;
}

static bool find_rings(struct session *session, const struct queue *queue, struct vq_config *config)
{
	size_t size = queue->size, event_bytes = sizeof(uint16_t);

	config->descriptors = find_ring(session, queue->address.desc_user_addr,
					size * sizeof(struct vring_desc), VRING_DESC_ALIGN_SIZE);
	config->avail =
		find_ring(session, queue->address.avail_user_addr,
			  sizeof(struct vring_avail) + size * sizeof(uint16_t) + event_bytes,
			  VRING_AVAIL_ALIGN_SIZE);
	config->used = find_ring(session, queue->address.used_user_addr,
				 sizeof(struct vring_used) + size * sizeof(struct vring_used_elem) +
					 event_bytes,
				 VRING_USED_ALIGN_SIZE);
	return config->descriptors && config->avail && config->used;
}

static int find_records(const struct session *session, struct vq_config *config,
			struct error *error)
{
	const struct vhost_inflight_area *area = &session->inflight_area;

	if (!session->inflight)
		return 0;
	if (config->index >= area->queue_count || config->size > area->queue_size)
		return fail(error, EINVAL,
			    "Queue %u, of size %u, does not fit the in-flight records.",
			    config->index, config->size);
	config->records = (inflight_t *)(session->inflight->start +
					 config->index * inflight_queue_bytes(area->queue_size));
	return 0;
}

static int start_queue(struct session *session, unsigned index, bool may_defer, struct error *error)
{
	struct vhost_ctrlr *ctrlr = session->ctrlr;
	struct queue *queue = session->queues[index];
	struct vq_config config = {
		.handler = ctrlr->type->handler(index),
		.device = ctrlr,
		.features = session->features,
		.mem = &session->memory.table,
		.dirty_log = session_is_migrating(session) ? session->dirty_log : NULL,
		.counters = &queue->counters,
		.size = queue->size,
		.call_fd = queue->call_fd,
		.kick_fd = queue->kick_fd,
		.error_fd = queue->error_fd,
		.name = ctrlr->name,
		.index = index,
	};

	if (!find_rings(session, queue, &config))
		return may_defer
			       ? 0
			       : fail(error, EFAULT,
				      "Queue %u is misaligned or not in shared guest memory. Give "
				      "QEMU its RAM as -object memory-backend-memfd,share=on.",
				      index);
	if (find_records(session, &config, error))
		return -EINVAL;
	/* Without a log, it would write pages that the migration does not send again. */
	if (session_is_migrating(session) && !session->dirty_log)
		return 0;

	session_map_for_dma(session);
	if (!session->resumed) {
		session->resumed = true;
		notify(session, DEVICE_RESUMING);
	}
	/* Both of those wait, and the daemon may have hung up meanwhile. */
	if (ctrlr->daemon_leaving)
		return 0;
	if (queue->reactor == NO_REACTOR)
		balance_place(ctrlr, queue, config.used);
	config.reactor = queue->reactor;
	config.coalescing = ctrlr->coalescing;
	log_debug(LOG_REACTOR, "%s: queue %u starts on reactor %u", ctrlr->name, index,
		  config.reactor);
	queue->vq = vq_start(&config, error);
	queue->has_run = true;
	if (!queue->vq)
		return -EINVAL;
	refcount_get(&running_queues);
	return 0;
}

int session_start_queues(struct session *session, bool may_defer, struct error *error)
{
	bool more_to_come = false;
	int rc = 0;

	for (unsigned i = session->queue_count; i-- && rc == 0;) {
		struct queue *queue = session->queues[i];
		bool is_management = i == 0 && !is_request_queue(session, i);

		if (!queue->vq && should_run(session, queue) && !(is_management && more_to_come))
			rc = start_queue(session, i, may_defer, error);
		more_to_come |= !queue->vq && (should_run(session, queue) || queue->awaits_enable);
	}
	return rc;
}

/* ---- Coming and going ---- */

struct session *session_open(struct vhost_ctrlr *ctrlr, struct connection *connection)
{
	struct session *session = xalloc(sizeof(*session));

	session->ctrlr = ctrlr;
	session->connection = connection;
	session->id = ctrlr->sessions_so_far++;
	session->backend_fd = session->state_fd = -1;
	log_notice("%s: a VM has connected", ctrlr->name);
	return ctrlr->session = session;
}

void session_close(struct session *session)
{
	struct vhost_ctrlr *ctrlr = session->ctrlr;
	bool has_migrated = session_is_migrating(session) && !session->resumed;

	session_stop_queues(session);
	session_suspend_if_stopped(session);
	/* A VM lives on if it has migrated, or if it is the daemon that is leaving. */
	if (!has_migrated && !ctrlr->daemon_leaving)
		notify(session, DEVICE_RESET);
	guest_memory_clear(&session->memory);

	ctrlr->session = NULL;
	for (unsigned i = 0; i < session->queue_count; i++) {
		close_if_open(session->queues[i]->kick_fd);
		close_if_open(session->queues[i]->call_fd);
		close_if_open(session->queues[i]->error_fd);
		if (session->queues[i]->counters.latency.buckets)
			mem_unreserve(session->queues[i]->counters.latency.buckets,
				      HISTOGRAM_BYTES);
		free(session->queues[i]);
	}
	if (session->dirty_log)
		shared_map_close(session->dirty_log);
	if (session->inflight)
		shared_map_close(session->inflight);
	/* Closing these can block, if the front end has sent descriptors through them. */
	WITHOUT_CONTROL_LOCK(close_if_open(session->backend_fd));
	WITHOUT_CONTROL_LOCK(close_if_open(session->state_fd));
	free(session);
	log_notice("%s: the VM has disconnected", ctrlr->name);
}

/* Drains first: once QEMU sees the hang-up, it stops reading the dirty log. */
void session_drop(struct session *session, const char *why)
{
	session_stop_queues(session);
	log_error("%s: hanging up on the VM. %s", session->ctrlr->name, why);
	connection_hang_up(session->connection);
}

/* If the previous VM has died, waits for its I/O, which must not land after the new VM's. */
static bool make_room(struct vhost_ctrlr *ctrlr, struct connection *newcomer)
{
	if (!ctrlr->session)
		return true;
	if (connection_is_alive(ctrlr->session->connection)) {
		if (connection_is_alive(newcomer))
			log_warning(
				"%s: turning a second VM away. Each VM needs its own controller.",
				ctrlr->name);
		connection_hang_up(newcomer);
		return false;
	}
	connection_hang_up(ctrlr->session->connection);
	session_close(ctrlr->session);
	return true;
}

static void on_connected(void *ctrlr, struct connection *connection)
{
	make_room(ctrlr, connection);
}

/* A session begins with the first message, so a client that only probes the socket gets none. */
static void on_received(void *owner, struct connection *connection, struct vhost_message *message)
{
	struct vhost_ctrlr *ctrlr = owner;
	struct error error;
	int rc;

	if (!ctrlr->session || ctrlr->session->connection != connection) {
		if (!make_room(ctrlr, connection))
			return;
		session_open(ctrlr, connection);
	}
	rc = session_handle(ctrlr->session, message, &error);
	if (rc < 0)
		session_drop(ctrlr->session, error.text);
	else if (rc > 0 && !connection_send(connection, message) && connection_is_alive(connection))
		session_drop(ctrlr->session, "The front end does not read its replies.");
}

static void on_closed(void *owner, struct connection *connection)
{
	struct vhost_ctrlr *ctrlr = owner;

	if (ctrlr->session && ctrlr->session->connection == connection)
		session_close(ctrlr->session);
}

const struct listener_ops session_listener_ops = {
	.connected = on_connected,
	.received = on_received,
	.closed = on_closed,
};
