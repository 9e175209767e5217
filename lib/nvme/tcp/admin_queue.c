/* The admin connection and its keep-alives. Whoever waits for the target serves them meanwhile. */
#include <poll.h>
#include <sys/eventfd.h>

#include "association.h"

#define WAIT_SLICE_NS (50 * NS_PER_MS) /* between two looks at what no socket announces */

static struct tcp_association *association_of(struct tcp_connection *admin)
{
	return container_of(admin, struct tcp_association, admin);
}

void tcp_break(struct tcp_association *tcp, const struct error *cause)
{
	if (!tcp->fault.text[0])
		tcp->fault = *cause;
	tcp->controller.admin.broken = true;
	eventfd_write(tcp->wake_fd, 1);
}

static void enqueue(struct tcp_connection *connection, const struct nvme_command *entry,
		    void *buffer, uint32_t bytes, tcp_done_fn *done)
{
	struct tcp_command *command = &connection->commands[entry->id % NVME_MAX_QUEUE_ENTRIES];
	struct io_vec data = io_vec_over(&command->segment, buffer, bytes);

	command->entry = *entry;
	tcp_enqueue(connection, command, &data, done);
}

/* ---- Keep-alives: one at a time, so a late one can prolong a dead path only once ---- */

static void end_keep_alive(struct tcp_connection *admin, const struct nvme_completion *completion)
{
	association_of(admin)->awaits_keep_alive = false;
	/* If this is another thread, the watch would sleep until the time-out. */
	eventfd_write(association_of(admin)->wake_fd, 1);
	if (nvme_status_of(completion))
		tcp_fail(admin, EIO, "The target rejected a keep-alive with status %#05x.",
			 nvme_status_of(completion));
}

/* When the next is to be sent, or the last must have been answered. */
uint64_t tcp_keep_alive_due_ns(const struct tcp_association *tcp)
{
	uint64_t timeout_ns = tcp->keep_alive_ms * NS_PER_MS;

	if (!tcp->keep_alive_sent_ns)
		return NO_DEADLINE;
	return tcp->keep_alive_sent_ns + (tcp->awaits_keep_alive ? timeout_ns : timeout_ns / 2);
}

static void keep_alive(struct tcp_association *tcp, uint64_t now_ns)
{
	struct nvme_command command = { .opcode = nvme_admin_keep_alive,
					.id = NVME_ADMIN_KEEP_ALIVE };

	if (now_ns < tcp_keep_alive_due_ns(tcp))
		return;
	if (tcp->awaits_keep_alive) {
		tcp_fail(&tcp->admin, ETIMEDOUT,
			 "The target has not answered a keep-alive in %u ms.", tcp->keep_alive_ms);
		return;
	}
	tcp->awaits_keep_alive = true;
	tcp->keep_alive_sent_ns = now_ns;
	enqueue(&tcp->admin, &command, NULL, 0, end_keep_alive);
}

/* ---- Waiting ---- */

static void note_failure(struct tcp_association *tcp, const struct tcp_connection *connection)
{
	if (connection->failed)
		tcp_break(tcp, &connection->fault);
}

static void send_unsent(struct tcp_connection *connection)
{
	while (tcp_has_unsent(connection) && tcp_send(connection))
		;
}

void tcp_serve(struct tcp_association *tcp)
{
	/* Read first: if this process is held up, what came meanwhile must count. */
	uint64_t now_ns = monotonic_ns();
	const struct tcp_io_connection *io;

	SLIST_FOREACH(io, &tcp->io_connections, link)
		note_failure(tcp, &io->connection);
	if (tcp->controller.admin.broken)
		return;
	tcp_receive(&tcp->admin);
	keep_alive(tcp, now_ns);
	send_unsent(&tcp->admin);
	note_failure(tcp, &tcp->admin);
}

int tcp_poll_timeout_ms(uint64_t deadline_ns)
{
	uint64_t now_ns = monotonic_ns();

	return deadline_ns > now_ns ? (int)MIN((deadline_ns - now_ns) / NS_PER_MS + 1, INT_MAX) : 0;
}

struct pollfd tcp_interest_in(const struct tcp_connection *connection)
{
	return (struct pollfd){ connection->fd, POLLIN | (tcp_has_unsent(connection) ? POLLOUT : 0),
				0 };
}

static void sleep_on(struct tcp_association *tcp, const struct tcp_connection *connection)
{
	struct pollfd fds[] = { tcp_interest_in(&tcp->admin), tcp_interest_in(connection) };
	int timeout_ms = tcp_poll_timeout_ms(
		MIN(monotonic_ns() + WAIT_SLICE_NS, tcp_keep_alive_due_ns(tcp)));

	WITHOUT_CONTROL_LOCK(poll(fds, ARRAY_SIZE(fds), timeout_ms));
}

int tcp_await(struct tcp_association *tcp, struct tcp_connection *connection, const bool *flag,
	      bool wanted, uint64_t timeout_ns, struct error *error)
{
	uint64_t started_ns = monotonic_ns();

	for (;; sleep_on(tcp, connection)) {
		bool late = monotonic_ns() - started_ns > timeout_ns;

		if (tcp->closing || (tcp->cancelled && *tcp->cancelled))
			tcp_fail(connection, ECANCELED, "The attempt was cancelled.");
		if (connection != &tcp->admin) {
			tcp_receive(connection);
			send_unsent(connection);
		}
		tcp_serve(tcp);
		if (*flag == wanted)
			return 0;
		if (late)
			tcp_fail(connection, ETIMEDOUT, "The target has not answered in %.3g s.",
				 (double)timeout_ns / NS_PER_S);
		note_failure(tcp, &tcp->admin);
		if (tcp->controller.admin.broken)
			return tcp_pass_on(&tcp->fault, error);
		if (connection->failed)
			return tcp_pass_on(&connection->fault, error);
	}
}

/* ---- Admin commands ---- */

static void end_admin_command(struct tcp_connection *admin,
			      const struct nvme_completion *completion)
{
	struct tcp_association *tcp = association_of(admin);

	nvme_admin_take(&tcp->controller.admin, completion);
	if (tcp->controller.admin.has_event)
		eventfd_write(tcp->wake_fd, 1);
}

void tcp_issue(struct nvme_controller *controller, struct nvme_command command, uint32_t bytes)
{
	struct tcp_association *tcp = tcp_association_of(controller);

	if (controller->admin.broken)
		return;
	enqueue(&tcp->admin, &command, controller->admin.buffer, bytes, end_admin_command);
	send_unsent(&tcp->admin);
}

void tcp_await_answer(struct nvme_controller *controller)
{
	struct tcp_association *tcp = tcp_association_of(controller);

	tcp_await(tcp, &tcp->admin, &controller->admin.awaits_answer, false,
		  controller->watch ? nvme_policy.admin_timeout_ns : tcp->connect_timeout_ns, NULL);
}

/* ---- Fabrics commands ---- */

static void end_fabrics_command(struct tcp_connection *connection,
				const struct nvme_completion *completion)
{
	connection->answer = *completion;
	connection->answered = true;
}

int tcp_run(struct tcp_association *tcp, struct tcp_connection *connection,
	    struct nvme_command command, void *data, uint32_t bytes, struct error *error)
{
	if (tcp->controller.admin.broken)
		return tcp_pass_on(&tcp->fault, error);
	command.opcode = nvme_admin_fabrics;
	command.id = NVME_ADMIN_COMMAND;
	connection->answered = false;
	enqueue(connection, &command, data, bytes, end_fabrics_command);
	return tcp_await(tcp, connection, &connection->answered, true, tcp->connect_timeout_ns,
			 error);
}
