#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#include "wire.h"

#define PROTOCOL_VERSION 1

struct wire_header {
	uint32_t message;
	uint32_t flags;
	uint32_t bytes;
};

union fd_space {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(sizeof(int))];
};

int frontend_wire_open(struct wire *wire, const char *path, unsigned timeout_ms,
		       struct error *error)
{
	struct timeval timeout = { timeout_ms / 1000, timeout_ms % 1000 * 1000 };
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int errnum;

	*wire = (struct wire){ .socket = -1 };
	if (strlen(path) >= sizeof(address.sun_path))
		return fail(error, ENAMETOOLONG, "a socket's path can have at most %zu bytes",
			    sizeof(address.sun_path) - 1);
	memcpy(address.sun_path, path, strlen(path));

	wire->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	if (wire->socket >= 0 &&
	    !setsockopt(wire->socket, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout)) &&
	    !setsockopt(wire->socket, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout)) &&
	    !connect(wire->socket, (struct sockaddr *)&address, sizeof(address)))
		return 0;
	errnum = errno;
	frontend_wire_close(wire);
	return fail(error, errnum, "cannot connect (%s); is this a running controller's socket?",
		    strerror(errnum));
}

void frontend_wire_close(struct wire *wire)
{
	close_if_open(wire->socket);
	wire->socket = -1;
}

int frontend_wire_check(const struct wire *wire, struct error *error)
{
	switch (wire->failure) {
	case 0:
		return 0;
	case EAGAIN:
		return fail(error, ETIMEDOUT, "the back end does not answer vhost-user message %d",
			    wire->last);
	case EPIPE:
	case ECONNRESET:
		return fail(error, ECONNRESET,
			    "the back end closed the connection; is another VM using the socket?");
	default:
		return fail(error, wire->failure, "vhost-user message %d failed: %s", wire->last,
			    strerror(wire->failure));
	}
}

static void note_transfer(struct wire *wire, ssize_t moved, size_t wanted)
{
	if (moved != (ssize_t)wanted)
		wire->failure = moved < 0 ? errno : ECONNRESET;
}

void frontend_wire_send(struct wire *wire, enum wire_message message, const void *payload,
			size_t bytes, int fd)
{
	struct wire_header header = { message, PROTOCOL_VERSION, bytes };
	struct iovec parts[] = { { &header, sizeof(header) }, { (void *)payload, bytes } };
	struct msghdr packet = { .msg_iov = parts, .msg_iovlen = ARRAY_SIZE(parts) };
	union fd_space space = { .bytes = { 0 } };

	if (wire->failure)
		return;
	if (fd >= 0) {
		space.header.cmsg_len = CMSG_LEN(sizeof(fd));
		space.header.cmsg_level = SOL_SOCKET;
		space.header.cmsg_type = SCM_RIGHTS;
		memcpy(space.bytes + CMSG_LEN(0), &fd, sizeof(fd));
		packet.msg_control = &space;
		packet.msg_controllen = sizeof(space);
	}
	wire->last = message;
	note_transfer(wire, TEMP_FAILURE_RETRY(sendmsg(wire->socket, &packet, MSG_NOSIGNAL)),
		      sizeof(header) + bytes);
}

void frontend_wire_send_u64(struct wire *wire, enum wire_message message, uint64_t value, int fd)
{
	frontend_wire_send(wire, message, &value, sizeof(value), fd);
}

static void receive_exactly(struct wire *wire, void *to, size_t bytes, int *fd)
{
	union fd_space space = { .bytes = { 0 } };
	struct msghdr packet = { .msg_iov = &(struct iovec){ to, bytes },
				 .msg_iovlen = 1,
				 .msg_control = &space,
				 .msg_controllen = sizeof(space) };
	int flags = MSG_WAITALL | MSG_CMSG_CLOEXEC;

	if (wire->failure || !bytes)
		return;
	note_transfer(wire, TEMP_FAILURE_RETRY(recvmsg(wire->socket, &packet, flags)), bytes);
	if (space.header.cmsg_type == SCM_RIGHTS)
		memcpy(fd, space.bytes + CMSG_LEN(0), sizeof(*fd));
}

int frontend_wire_receive(struct wire *wire, void *payload, size_t bytes)
{
	struct wire_header header = { 0 };
	int fd = -1;

	memset(payload, 0, bytes);
	receive_exactly(wire, &header, sizeof(header), &fd);
	if (!wire->failure && (header.message != wire->last || header.bytes > bytes))
		wire->failure = EPROTO;
	receive_exactly(wire, payload, header.bytes, &fd);
	return fd;
}

uint64_t frontend_wire_ask_u64(struct wire *wire, enum wire_message message)
{
	uint64_t value;

	frontend_wire_send(wire, message, NULL, 0, -1);
	frontend_wire_receive(wire, &value, sizeof(value));
	return value;
}
