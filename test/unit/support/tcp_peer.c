#include "tcp_peer.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "nvme/tcp/pdu.h"

#define CAPABILITIES (63 | 1 << 24) /* 64 entries, and ready within a second */

struct tcp_peer peer;

static int listener;
static pthread_t acceptor;
static struct refcount threads;
static int event_id; /* of the request for events; -1 if there is none */
static uint32_t configuration;

/* ---- The wire ---- */

static bool read_all(int fd, void *buffer, size_t bytes)
{
	for (ssize_t got; bytes; bytes -= got, buffer = (uint8_t *)buffer + got) {
		errno = 0;
		got = recv(fd, buffer, bytes, 0);
		if (got <= 0)
			return false;
	}
	return true;
}

static void respond(int fd, uint16_t id, uint16_t status, uint32_t result)
{
	struct pdu_response pdu = {
		{ PDU_CAPSULE_RESP, .header_bytes = sizeof(pdu), .total_bytes = sizeof(pdu) },
		{ .result = result, .id = id, .status_and_phase = status << 1 },
	};

	send(fd, &pdu, sizeof(pdu), MSG_NOSIGNAL);
}

static void respond_with_data(int fd, const struct nvme_command *command, const void *data)
{
	struct pdu_transfer pdu = {
		{ PDU_C2H_DATA, PDU_LAST, sizeof(pdu), sizeof(pdu),
		  sizeof(pdu) + command->sgl.bytes },
		.command_id = command->id,
		.bytes = command->sgl.bytes,
	};

	send(fd, &pdu, sizeof(pdu), MSG_NOSIGNAL);
	send(fd, data, pdu.bytes, MSG_NOSIGNAL);
	respond(fd, command->id, 0, 0);
}

/* ---- Commands ---- */

static void serve_fabrics(int fd, const struct nvme_command *command)
{
	uint32_t status =
		NVME_CC_EN(configuration) |
		(NVME_CC_SHN(configuration) ? NVME_SET(NVME_CSTS_SHST_CMPLT, CSTS_SHST) : 0);

	if (command->nsid == nvme_fabrics_type_property_set) {
		configuration = command->dword12;
		peer.shutdowns += NVME_CC_SHN(configuration) != 0;
		respond(fd, command->id, 0, 0);
	} else if (command->nsid == nvme_fabrics_type_property_get) {
		respond(fd, command->id, 0,
			command->dword11 == NVME_REG_CAP  ? CAPABILITIES
			: command->dword11 == NVME_REG_VS ? 0x10200
							  : status);
	} else {
		respond(fd, command->id, NVME_SC_INVALID_OPCODE, 0);
	}
}

static void serve_identify(int fd, const struct nvme_command *command)
{
	static const struct nvme_ns_list list = { { 1 } };

	if (command->dword10 == NVME_IDENTIFY_CNS_CTRL)
		respond_with_data(fd, command, &peer.identity);
	else if (command->dword10 == NVME_IDENTIFY_CNS_NS)
		respond_with_data(fd, command, &peer.namespace);
	else if (command->dword10 == NVME_IDENTIFY_CNS_NS_ACTIVE_LIST)
		respond_with_data(fd, command, &list);
	else
		respond(fd, command->id, NVME_SC_INVALID_FIELD, 0);
}

static void serve_admin(int fd, const struct nvme_command *command)
{
	switch (command->opcode) {
	case nvme_admin_fabrics:
		serve_fabrics(fd, command);
		break;
	case nvme_admin_identify:
		serve_identify(fd, command);
		break;
	case nvme_admin_get_log_page:
		assert(command->dword12 + command->sgl.bytes <= sizeof(peer.log));
		respond_with_data(fd, command, peer.log + command->dword12);
		if (peer.on_log_read)
			peer.on_log_read(command->dword12);
		break;
	case nvme_admin_async_event:
		event_id = command->id;
		break;
	case nvme_admin_get_features:
		respond(fd, command->id, 0, peer.granted_keep_alive_ms);
		break;
	default:
		peer.keep_alives += command->opcode == nvme_admin_keep_alive;
		respond(fd, command->id, 0, (peer.io_queues - 1) * 0x10001);
	}
}

static void serve_io(int fd, const struct nvme_command *command)
{
	static const uint8_t zeroes[PAGE_BYTES];

	if (command->opcode == nvme_cmd_read && !peer.io_status)
		respond_with_data(fd, command, zeroes);
	else
		respond(fd, command->id, peer.io_status, 0);
}

static struct peer_queue *serve_connect(int fd, const struct nvme_command *command,
					const void *data)
{
	unsigned id = command->dword10 >> 16;
	struct peer_queue *queue = &peer.queues[id];

	assert(id < PEER_QUEUES);
	*queue = (struct peer_queue){ .fd = fd };
	memcpy(&queue->connect, data, sizeof(queue->connect));
	getpeername(fd, &queue->host.any, &(socklen_t){ sizeof(queue->host) });
	if (!peer.silent && !(id && peer.holds_io_connect))
		respond(fd, command->id, peer.connect_status, peer.connect_result);
	return queue;
}

/* ---- Threads ---- */

static void *serve(void *arg)
{
	int fd = (int)(intptr_t)arg, cause;
	struct peer_queue *queue = NULL;
	struct pdu_initialize greeting;
	struct pdu_command pdu;
	uint8_t data[PAGE_BYTES];

	setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
	if (read_all(fd, &greeting, sizeof(greeting))) {
		greeting.header.type = PDU_IC_RESP;
		greeting.digests = 0;
		greeting.limit = PDU_MIN_H2C_DATA;
		send(fd, &greeting, sizeof(greeting), MSG_NOSIGNAL);
	}
	while (read_all(fd, &pdu, sizeof(pdu)) &&
	       read_all(fd, data, MIN(pdu.header.total_bytes - sizeof(pdu), sizeof(data)))) {
		control_lock();
		if (!queue)
			queue = serve_connect(fd, &pdu.command, data);
		else if (queue->commands++, queue == peer.queues && !peer.silent)
			serve_admin(fd, &pdu.command);
		else if (!peer.silent && !peer.holds_io)
			serve_io(fd, &pdu.command);
		queue->last_id = pdu.command.id;
		control_unlock();
	}
	cause = errno;
	control_lock();
	if (queue) {
		queue->fd = -1;
		queue->ended_by = cause;
	}
	close(fd);
	refcount_put(&threads);
	control_unlock();
	return NULL;
}

static void *accept_all(void *unused)
{
	for (intptr_t fd; (fd = accept(listener, NULL, NULL)) >= 0;) {
		pthread_t thread;

		refcount_get(&threads);
		pthread_create(&thread, NULL, serve,
			       (void *)fd); /* NOLINT(performance-no-int-to-ptr) */
		pthread_detach(thread);
	}
	return NULL;
}

/* ---- For the test ---- */

static int listen_anywhere(const char *loopback_address, struct tcp_route *route)
{
	struct nvme_tcp_config config = { .address = loopback_address, .port = "0" };
	int fd, rc = tcp_route_parse(route, &config, NULL);

	fd = socket(route->target.any.sa_family, SOCK_STREAM, 0);
	rc = rc || bind(fd, &route->target.any, route->address_bytes) || listen(fd, SOMAXCONN) ||
	     getsockname(fd, &route->target.any, &route->address_bytes);
	assert(rc == 0);
	return fd;
}

void peer_start(const char *loopback_address)
{
	struct tcp_route route;

	peer = (struct tcp_peer){
		.identity = { .cntlid = PEER_CONTROLLER_ID,
			      .subnqn = PEER_NQN,
			      .kas = 1,
			      .nn = 1,
			      .nanagrpid = 2,
			      .ioccsz = (sizeof(struct nvme_command) + PAGE_BYTES) / 16 },
		.namespace = { .nsze = 1000, .anagrpid = 1, .lbaf = { { .ds = 9 } } },
		.connect_result = PEER_CONTROLLER_ID,
		.granted_keep_alive_ms = 60000,
		.io_queues = 2,
	};
	for (unsigned i = 0; i < PEER_QUEUES; i++)
		peer.queues[i].fd = -1;
	event_id = -1;
	configuration = 0;
	listener = listen_anywhere(loopback_address, &route);
	snprintf(peer.port, sizeof(peer.port), "%u", ntohs(route.target.ipv4.sin_port));
	pthread_create(&acceptor, NULL, accept_all, NULL);
}

void peer_stop(void)
{
	shutdown(listener, SHUT_RDWR);
	WITHOUT_CONTROL_LOCK(pthread_join(acceptor, NULL));
	close(listener);
	refcount_drain(&threads);
}

void peer_send_notice(uint8_t log)
{
	control_poll_until(event_id >= 0);
	respond(peer.queues[0].fd, event_id, 0, log << 16 | NVME_AER_NOTICE);
	event_id = -1;
}

void peer_make_pair(int fds[2])
{
	struct tcp_route route;
	int server = listen_anywhere("127.0.0.1", &route);

	fds[0] = tcp_route_connect(&route, 0, NULL);
	fds[1] = accept(server, NULL, NULL);
	assert(fds[0] >= 0 && fds[1] >= 0);
	setsockopt(fds[1], IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
	poll(&(struct pollfd){ fds[0], POLLOUT, 0 }, 1, -1);
	close(server);
}
