/* A controller over TCP. Every function here is Control, and most wait. */
#pragma once

#include <poll.h>

#include "auth.h"
#include "io_queue.h"
#include "nvme/controller.h"
#include "socket.h"

struct tcp_association {
	struct nvme_controller controller;
	struct tcp_route route;
	struct nvme_auth auth; /* also has the two NQNs */
	uint8_t host_id[16];
	uint64_t connect_timeout_ns;
	const _Atomic bool *cancelled; /* only while it is being opened */
	uint64_t capabilities;
	uint16_t controller_id; /* as Connect gave it */
	uint32_t in_capsule_bytes;
	SLIST_HEAD(, tcp_io_connection) io_connections; /* of all its queues */
	uint16_t last_queue_id; /* each queue's first connection has that queue's ID */

	uint32_t keep_alive_ms; /* what we asked for, or what was granted if that is less */
	uint32_t assumed_quiesce_ms;
	uint64_t keep_alive_sent_ns; /* 0 until keep-alives begin */
	bool awaits_keep_alive;

	int wake_fd; /* of the watch */
	bool closing;
	struct error fault; /* why the admin queue is `broken`; all is over then */
	struct tcp_connection admin;
};

static inline struct tcp_association *tcp_association_of(struct nvme_controller *controller)
{
	return container_of(controller, struct tcp_association, controller);
}

static inline struct tcp_queue *tcp_queue_at(const struct tcp_association *tcp, unsigned index)
{
	return tcp_queue_of(tcp->controller.queues[index]);
}

static inline int tcp_pass_on(const struct error *fault, struct error *error)
{
	return fail(error, fault->errnum, "%s", fault->text);
}

/* ---- admin_queue.c. All need the controller's lock, or the controller to themselves. ---- */

/* Keeps the first cause. The watch then disconnects. */
void tcp_break(struct tcp_association *tcp, const struct error *cause);

/* Serves the admin connection and its keep-alives, and notes the failure of any connection. */
void tcp_serve(struct tcp_association *tcp);
uint64_t tcp_keep_alive_due_ns(const struct tcp_association *tcp);

/* For poll(). */
int tcp_poll_timeout_ms(uint64_t deadline_ns);
struct pollfd tcp_interest_in(const struct tcp_connection *connection);

/* Serves `connection` too, until `*flag` is `wanted`, or it or the association has failed. */
int tcp_await(struct tcp_association *tcp, struct tcp_connection *connection, const bool *flag,
	      bool wanted, uint64_t timeout_ns, struct error *error);

void tcp_issue(struct nvme_controller *controller, struct nvme_command command, uint32_t bytes);
void tcp_await_answer(struct nvme_controller *controller);

/* A fabrics command, on a connection that no reactor has. Its completion is that connection's
 * `answer`. */
int tcp_run(struct tcp_association *tcp, struct tcp_connection *connection,
	    struct nvme_command command, void *data, uint32_t bytes, struct error *error);

/* ---- fabrics.c ---- */

/* From no socket to an authenticated queue. */
int tcp_connect_queue(struct tcp_association *tcp, struct tcp_connection *connection,
		      uint16_t queue_id, struct error *error);
int tcp_enable(struct tcp_association *tcp, struct error *error);
void tcp_shut_down(struct tcp_association *tcp);

/* ---- bring_up.c ---- */

int tcp_learn_limits(struct nvme_controller *controller, struct error *error);
int tcp_bring_up(struct tcp_association *tcp, struct error *error);
