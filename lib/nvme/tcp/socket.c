#include "socket.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <string.h>
#include <unistd.h>

_Static_assert(offsetof(struct sockaddr_in, sin_port) == offsetof(struct sockaddr_in6, sin6_port),
	       "either family's port is `ipv4.sin_port`");

/* With no `text`, it is the family's wildcard. Returns the address's size, or 0. */
static socklen_t parse(union tcp_address *address, const char *text, const char *port, int family)
{
	struct addrinfo hints = {
		.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV | AI_PASSIVE,
		.ai_family = family,
		.ai_socktype = SOCK_STREAM,
	};
	struct addrinfo *found;
	socklen_t bytes;

	if (getaddrinfo(text, port, &hints, &found))
		return 0;
	bytes = found->ai_addrlen;
	memcpy(address, found->ai_addr, bytes);
	freeaddrinfo(found);
	return bytes;
}

int tcp_route_parse(struct tcp_route *route, const struct nvme_tcp_config *config,
		    struct error *error)
{
	route->address_bytes = parse(&route->target, config->address, config->port, AF_UNSPEC);
	if (!route->address_bytes)
		return fail(error, EINVAL, "'%.64s' and '%.16s' are not an IP address and a port.",
			    config->address, config->port);
	route->binds = config->host_address || config->host_port;
	if (route->binds && !parse(&route->host, config->host_address, config->host_port ?: "0",
				   route->target.any.sa_family))
		return fail(error, EINVAL,
			    "The host's address and port must be in digits, and of the same IP "
			    "version as the target's.");
	return 0;
}

static int bind_host(int fd, const struct tcp_route *route, uint16_t queue_id, struct error *error)
{
	union tcp_address host = route->host;
	unsigned port = host.ipv4.sin_port ? ntohs(host.ipv4.sin_port) + queue_id : 0;

	if (port > UINT16_MAX)
		return fail(error, EINVAL, "The host's port leaves no room for queue %u.",
			    queue_id);
	host.ipv4.sin_port = htons(port);
	/* Paths to different targets may share a port. */
	if (port)
		setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int));
	if (bind(fd, &host.any, route->address_bytes))
		return fail(error, errno, "Cannot use the host's address and port: %m.");
	return 0;
}

/*
 * With no lingering, a close drops all that the kernel has not sent. So does the death of the
 * process, whose writes must not go out minutes later, when the network comes back.
 */
static int set_options(int fd, struct error *error)
{
	struct linger none = { .l_onoff = 1 };

	if (setsockopt(fd, SOL_SOCKET, SO_LINGER, &none, sizeof(none)) ||
	    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)))
		return fail(error, errno, "Cannot set up a socket: %m.");
	return 0;
}

int tcp_route_connect(const struct tcp_route *route, uint16_t queue_id, struct error *error)
{
	int fd = socket(route->target.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	int rc;

	if (fd < 0)
		return fail(error, errno, "Cannot make a socket: %m.");
	rc = set_options(fd, error);
	if (rc == 0 && route->binds)
		rc = bind_host(fd, route, queue_id, error);
	if (rc == 0 && connect(fd, &route->target.any, route->address_bytes) &&
	    errno != EINPROGRESS)
		rc = fail(error, errno, "The connection failed: %m.");
	if (rc)
		close(fd);
	return rc ?: fd;
}
