/* Opening a controller over TCP, watching it, and ending it. */
#include "association.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

/* The watch sleeps in poll(). This pause between its rounds only slows a flood of events. */
#define WATCH_PAUSE_MS 5

/* ---- Failing ---- */

/* Nothing leaves this host afterwards. */
static void disconnect_io(struct tcp_association *tcp)
{
	for (unsigned i = 0; i < tcp->controller.info.queue_count; i++)
		tcp_queue_stop(tcp_queue_at(tcp, i));
}

static void give_up(struct tcp_association *tcp)
{
	struct nvme_controller *controller = &tcp->controller;

	disconnect_io(tcp);
	tcp_connection_close(&tcp->admin);
	controller->info.trouble = tcp->fault;
	nvme_enter_state(controller, NVME_FAILED);
}

static void recover(struct nvme_controller *controller, enum nvme_blame blame, const char *cause)
{
	struct error fault;

	(void)fail(&fault, EIO, "The path was given up, because %s.", cause);
	tcp_break(tcp_association_of(controller), &fault);
}

/* ---- The watch ---- */

static int connect_io(struct tcp_association *tcp, struct tcp_queue *queue, uint16_t queue_id,
		      struct error *error)
{
	struct tcp_io_connection *io = xalloc(sizeof(*io));
	int rc;

	tcp_connection_init(&io->connection, TCP_QUEUE_CONNECTIONS * queue->connection_depth,
			    tcp->admin.digests);
	rc = tcp_connect_queue(tcp, &io->connection, queue_id, error);
	if (rc) {
		tcp_io_connection_free(io);
		return rc;
	}
	io->queue_id = queue_id;
	io->connection.in_capsule_bytes = tcp->in_capsule_bytes;
	SLIST_INSERT_HEAD(&tcp->io_connections, io, link);
	tcp_queue_add(queue, io);
	return 0;
}

/* The path needs only the first. A request that cannot be met stays set, so it is not repeated. */
static void add_connection(struct tcp_association *tcp, struct tcp_queue *queue)
{
	struct nvme_controller *controller = &tcp->controller;
	struct error error;

	if (!queue->connection_count) {
		if (connect_io(tcp, queue, queue->queue.id, &error))
			tcp_break(tcp, &error);
	} else if (queue->connection_count < TCP_QUEUE_CONNECTIONS &&
		   tcp->last_queue_id < controller->info.queue_limit &&
		   connect_io(tcp, queue, ++tcp->last_queue_id, &error)) {
		controller->info.queue_limit = --tcp->last_queue_id;
		if (!tcp->closing && !controller->admin.broken)
			log_warning("%s: cannot add an I/O queue. %s", controller->config.name,
				    error.text);
	}
}

static void check(struct tcp_association *tcp)
{
	struct nvme_controller *controller = &tcp->controller;
	bool saw_ana_status = false;

	tcp_serve(tcp);
	for (unsigned i = 0; i < controller->info.queue_count && !controller->admin.broken; i++) {
		struct tcp_queue *queue = tcp_queue_at(tcp, i);

		if (queue->wants_connection)
			add_connection(tcp, queue);
		saw_ana_status |= atomic_exchange(&queue->saw_ana_status, false);
	}
	if (!controller->admin.broken)
		nvme_check_events(controller);
	/* No request goes to a path in transition, so a lost notice would leave it unused. */
	if (saw_ana_status || nvme_is_in_ana_transition(controller))
		nvme_follow_ana_change(controller);
	nvme_check_queues(controller);
}

/* A reactor does not look at an idle connection, so this does. True if the target closed one. */
static bool sleep_until_needed(struct tcp_association *tcp)
{
	bool runs = tcp->controller.info.state == NVME_RUNNING, closed = false;
	int timeout_ms = runs ? tcp_poll_timeout_ms(tcp_keep_alive_due_ns(tcp)) : -1;
	struct pollfd fds[2 + MAX_REACTORS * TCP_QUEUE_CONNECTIONS] = {
		{ .fd = tcp->wake_fd, .events = POLLIN },
		tcp_interest_in(&tcp->admin),
	};
	const struct tcp_io_connection *io;
	unsigned count = 2;

	SLIST_FOREACH(io, &tcp->io_connections, link)
		fds[count++] = (struct pollfd){ io->connection.fd, POLLRDHUP, 0 };
	WITHOUT_CONTROL_LOCK(poll(fds, count, timeout_ms));
	if (fds[0].revents)
		eventfd_read(tcp->wake_fd, &(eventfd_t){ 0 });
	while (count > 2)
		closed |= fds[--count].revents;
	return closed;
}

static void watch(void *arg)
{
	struct nvme_controller *controller = arg;
	struct tcp_association *tcp = tcp_association_of(controller);
	bool closed = !tcp->closing && sleep_until_needed(tcp);

	object_lock(&controller->lock);
	if (!tcp->closing && controller->info.state == NVME_RUNNING) {
		check(tcp);
		if (closed)
			recover(controller, NVME_BLAME_ALL, "the target closed a connection");
		if (controller->admin.broken && !tcp->closing)
			give_up(tcp);
	}
	object_unlock(&controller->lock);
}

/* ---- Life cycle ---- */

static void destroy(struct tcp_association *tcp)
{
	struct nvme_controller *controller = &tcp->controller;

	for (unsigned i = 0; i < controller->info.queue_count; i++)
		tcp_queue_free(tcp_queue_at(tcp, i));
	tcp_connection_destroy(&tcp->admin);
	close_if_open(tcp->wake_fd);
	if (controller->admin.buffer)
		mem_unreserve(controller->admin.buffer, NVME_FABRIC_ADMIN_BYTES);
	nvme_free_namespaces(controller);
	free(controller->queues);
	nvme_auth_destroy(&tcp->auth);
	free(tcp);
}

static void close_association(struct nvme_controller *controller)
{
	struct tcp_association *tcp = tcp_association_of(controller);

	tcp->closing = true;
	eventfd_write(tcp->wake_fd, 1);
	periodic_stop(controller->watch);
	tcp->closing = false;
	disconnect_io(tcp);
	tcp_shut_down(tcp);
	destroy(tcp);
}

static const struct nvme_transport transport = {
	.noun = "target",
	.is_fabric = true,
	.issue = tcp_issue,
	.await_answer = tcp_await_answer,
	.learn_limits = tcp_learn_limits,
	.recover = recover,
	.close = close_association,
};

static int prepare(struct tcp_association *tcp, const struct nvme_tcp_config *config,
		   struct error *error)
{
	tcp_connection_init(&tcp->admin, NVME_ADMIN_SLOTS,
			    (config->header_digest ? PDU_HEADER_DIGEST : 0) |
				    (config->data_digest ? PDU_DATA_DIGEST : 0));
	memcpy(tcp->host_id, config->host_id, sizeof(tcp->host_id));
	tcp->connect_timeout_ns = config->connect_timeout_ns;
	tcp->keep_alive_ms = config->keep_alive_ms;
	tcp->assumed_quiesce_ms = config->quiesce_ms;
	tcp->controller.info.numa_node = -1;
	tcp->wake_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
	if (tcp->wake_fd < 0)
		return fail(error, errno, "Cannot make an eventfd: %m.");
	if (!config->keep_alive_ms)
		return fail(error, EINVAL, "A path over TCP must have a keep-alive time-out.");
	tcp->controller.admin.buffer = mem_reserve(NVME_FABRIC_ADMIN_BYTES, error);
	if (!tcp->controller.admin.buffer)
		return error_set_errnum(error, ENOMEM);
	return tcp_route_parse(&tcp->route, config, error)
		       ?: nvme_auth_init(&tcp->auth, config, error);
}

struct nvme_controller *nvme_tcp_open(const struct nvme_tcp_config *path,
				      const struct nvme_controller_config *config,
				      struct error *error)
{
	struct tcp_association *tcp = xalloc(sizeof(*tcp));
	struct nvme_controller *controller = &tcp->controller;
	int rc;

	nvme_controller_init(controller, &transport, config);
	tcp->cancelled = path->cancelled;
	rc = prepare(tcp, path, error) ?: tcp_bring_up(tcp, error);
	tcp->cancelled = NULL;
	/* A lost command says less than the fault that lost it. */
	if (controller->admin.broken && (rc == 0 || rc == -EIO))
		rc = tcp_pass_on(&tcp->fault, error);
	if (rc == 0 && nvme_start_watch(controller, WATCH_PAUSE_MS, watch, error) == 0)
		return controller;
	destroy(tcp);
	return NULL;
}
