/* The sockets of one path. */
#pragma once

#include <netinet/in.h>

#include "vscsi/nvme.h"

union tcp_address {
	struct sockaddr any;
	struct sockaddr_in ipv4;
	struct sockaddr_in6 ipv6;
};

struct tcp_route {
	union tcp_address target, host;
	socklen_t address_bytes;
	bool binds;
};

/* Asks no name server, and so never blocks. */
int tcp_route_parse(struct tcp_route *route, const struct nvme_tcp_config *config,
		    struct error *error);

/* Returns a non-blocking socket that has begun to connect, or -errno. */
int tcp_route_connect(const struct tcp_route *route, uint16_t queue_id, struct error *error);
