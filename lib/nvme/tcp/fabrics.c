/* The fabrics commands: connecting a queue, authenticating it, and the controller's properties. */
#include <string.h>

#include "association.h"

#define ADMIN_QUEUE_SIZE    31 /* less one; the least that a target may offer */
#define ANY_CONTROLLER	    0xffff
#define MAX_CONTROLLER_ID   0xffef
#define NO_SQ_FLOW_CONTROL  (1 << 2)  /* lets a target leave out the response to a read */
#define WANTS_AUTH	    (1 << 17) /* in Connect's result */
#define WANTS_TLS	    (1 << 18)
#define IN_CONNECT_DATA	    (1 << 16) /* with the offset of a parameter that was refused */
#define AUTH_PROTOCOL	    0xe9010100
#define WIDE_PROPERTY	    1
#define READY_UNIT_NS	    (500 * NS_PER_MS)
#define SHUTDOWN_TIMEOUT_NS NS_PER_S

#define ENABLED                                                                                    \
	(NVME_SET(1, CC_EN) | NVME_SET(NVME_LOG2_SQE_BYTES, CC_IOSQES) |                           \
	 NVME_SET(NVME_LOG2_CQE_BYTES, CC_IOCQES))

/* A fabrics command has its type where others have a namespace. */
#define FABRICS_COMMAND(type, ...)                                                                 \
	((struct nvme_command){ .nsid = nvme_fabrics_type_##type, __VA_ARGS__ })

static int check_answer(const struct tcp_connection *connection, const char *name, int errnum,
			struct error *error)
{
	uint16_t status = nvme_status_of(&connection->answer);

	if (status)
		return fail(error, errnum, "The target rejected the command %s with status %#05x.",
			    name, status);
	return 0;
}

/* ---- Authentication ---- */

struct queue_link {
	struct nvme_auth_link link;
	struct tcp_association *tcp;
	struct tcp_connection *connection;
};

static int carry_message(struct nvme_auth_link *link, bool sends, void *message, uint32_t bytes,
			 struct error *error)
{
	struct queue_link *queue = container_of(link, struct queue_link, link);
	struct nvme_command command = {
		.nsid = sends ? nvme_fabrics_type_auth_send : nvme_fabrics_type_auth_receive,
		.dword10 = AUTH_PROTOCOL,
		.dword11 = bytes,
	};

	return tcp_run(queue->tcp, queue->connection, command, message, bytes, error)
		       ?: check_answer(queue->connection,
				       sends ? "Authentication Send" : "Authentication Receive",
				       EACCES, error);
}

/* A target that must prove itself does so on every queue, whether or not it asks us to. */
static int authenticate(struct tcp_association *tcp, struct tcp_connection *connection,
			struct error *error)
{
	struct queue_link queue = { { carry_message }, tcp, connection };
	uint32_t demands = connection->answer.result;

	if (demands & WANTS_TLS)
		return fail(error, EACCES, "The target demands TLS, which vscsid does not have.");
	if (!(demands & WANTS_AUTH) && !tcp->auth.controller_secret)
		return 0;
	if (!tcp->auth.host_secret)
		return fail(error, EACCES, "The target demands authentication. Give a dhchap_key.");
	return nvme_authenticate(&tcp->auth, &queue.link, error);
}

/* ---- Connect ---- */

static int check_connected(const struct tcp_association *tcp,
			   const struct tcp_connection *connection, struct error *error)
{
	uint16_t status = nvme_status_of(&connection->answer);

	if (status == NVME_STATUS(CMD_SPECIFIC, CONNECT_INVALID_HOST))
		return fail(error, EACCES, "The target does not let the host '%s' use '%s'.",
			    tcp->auth.hostnqn, tcp->auth.subnqn);
	if (status == NVME_STATUS(CMD_SPECIFIC, CONNECT_INVALID_PARAM) &&
	    connection->answer.result ==
		    (IN_CONNECT_DATA | offsetof(struct nvmf_connect_data, subsysnqn)))
		return fail(error, ENOENT, "The target has no subsystem '%s' at this address.",
			    tcp->auth.subnqn);
	return check_answer(connection, "Connect", EIO, error);
}

static int send_connect(struct tcp_association *tcp, struct tcp_connection *connection,
			uint16_t queue_id, struct error *error)
{
	struct nvmf_connect_data data = { .cntlid =
						  queue_id ? tcp->controller_id : ANY_CONTROLLER };
	struct nvme_command command = FABRICS_COMMAND(connect, .dword10 = (uint32_t)queue_id << 16);

	if (queue_id) {
		command.dword11 = NO_SQ_FLOW_CONTROL << 16 | tcp->controller.info.queue_depth;
	} else {
		command.dword11 = ADMIN_QUEUE_SIZE;
		command.dword12 = tcp->keep_alive_ms;
	}
	memcpy(data.hostid, tcp->host_id, sizeof(data.hostid));
	memcpy(data.subsysnqn, tcp->auth.subnqn, sizeof(tcp->auth.subnqn));
	memcpy(data.hostnqn, tcp->auth.hostnqn, sizeof(tcp->auth.hostnqn));
	return tcp_run(tcp, connection, command, &data, sizeof(data), error)
		       ?: check_connected(tcp, connection, error);
}

int tcp_connect_queue(struct tcp_association *tcp, struct tcp_connection *connection,
		      uint16_t queue_id, struct error *error)
{
	int fd = tcp_route_connect(&tcp->route, queue_id, error);
	int rc = fd < 0 ? fd : tcp_connection_start(connection, fd, error);

	if (rc == 0)
		rc = tcp_await(tcp, connection, &connection->established, true,
			       tcp->connect_timeout_ns, error);
	if (rc == 0)
		rc = send_connect(tcp, connection, queue_id, error);
	if (rc)
		return rc;
	if (queue_id == 0)
		tcp->controller_id = (uint16_t)connection->answer.result;
	if (tcp->controller_id > MAX_CONTROLLER_ID)
		return fail(error, EPROTO, "The target gave the controller a reserved ID.");
	return authenticate(tcp, connection, error);
}

/* ---- Properties ---- */

static int get(struct tcp_association *tcp, unsigned offset, uint64_t *value, struct error *error)
{
	bool wide = offset == NVME_REG_CAP;
	struct nvme_command command = FABRICS_COMMAND(
		property_get, .dword10 = wide ? WIDE_PROPERTY : 0, .dword11 = offset);
	const struct nvme_completion *answer = &tcp->admin.answer;
	int rc = tcp_run(tcp, &tcp->admin, command, NULL, 0, error);

	*value = (wide ? (uint64_t)answer->reserved << 32 : 0) | answer->result;
	return rc ?: check_answer(&tcp->admin, "Property Get", EIO, error);
}

static int configure(struct tcp_association *tcp, uint32_t value, struct error *error)
{
	struct nvme_command command =
		FABRICS_COMMAND(property_set, .dword11 = NVME_REG_CC, .dword12 = value);

	return tcp_run(tcp, &tcp->admin, command, NULL, 0, error)
		       ?: check_answer(&tcp->admin, "Property Set", EIO, error);
}

static int await_status(struct tcp_association *tcp, uint32_t mask, uint32_t wanted,
			uint64_t timeout_ns, struct error *error)
{
	uint64_t deadline_ns = monotonic_ns() + timeout_ns;

	for (unsigned round = 0;; control_pause(&round)) {
		bool late = monotonic_ns() > deadline_ns;
		uint64_t status;
		int rc = get(tcp, NVME_REG_CSTS, &status, error);

		if (rc || (status & mask) == wanted)
			return rc;
		if (late || NVME_CSTS_CFS(status))
			return fail(error, EIO,
				    "The controller did not become ready (its status is %#x).",
				    (uint32_t)status);
	}
}

int tcp_enable(struct tcp_association *tcp, struct error *error)
{
	const uint32_t ready = NVME_SET(1, CSTS_RDY);
	uint64_t version = 0;
	int rc = get(tcp, NVME_REG_CAP, &tcp->capabilities, error)
			 ?: get(tcp, NVME_REG_VS, &version, error);

	tcp->controller.info.version = version;
	rc = rc ?: configure(tcp, ENABLED, error);
	return rc
		       ?: await_status(tcp, ready, ready,
				       (NVME_CAP_TO(tcp->capabilities) + 1) * READY_UNIT_NS, error);
}

/* It is only a courtesy, so a slow target is not waited for. */
void tcp_shut_down(struct tcp_association *tcp)
{
	tcp->connect_timeout_ns = MIN(tcp->connect_timeout_ns, SHUTDOWN_TIMEOUT_NS);
	if (configure(tcp, ENABLED | NVME_SET(NVME_CC_SHN_NORMAL, CC_SHN), NULL) == 0)
		await_status(tcp, NVME_SET(NVME_CSTS_SHST_MASK, CSTS_SHST),
			     NVME_SET(NVME_CSTS_SHST_CMPLT, CSTS_SHST), SHUTDOWN_TIMEOUT_NS, NULL);
}
