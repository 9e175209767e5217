/* Sockets and whole messages. */
#pragma once

#include "vhost/protocol.h"
#include "vscsi/reactor.h"
#include "vscsi/vhost.h"

struct connection;

/* These run on the listener's workqueue, in order, under the control lock, and may wait. */
struct listener_ops {
	void (*connected)(void *owner, struct connection *connection);
	void (*received)(void *owner, struct connection *connection, struct vhost_message *message);
	void (*closed)(void *owner, struct connection *connection);
};

int transport_init(unsigned heap_mib, struct error *error);

/* Control. */
struct listener *listener_open(const char *path, const struct socket_access *access,
			       const struct listener_ops *ops, void *owner,
			       struct workqueue *workqueue, struct error *error);

/* Control. Hangs up on everyone, and takes nobody new. */
void listener_stop(struct listener *listener);

/* Control, waits. Stops it, and frees it once the workqueue is idle. */
void listener_close(struct listener *listener);

/* These never block. A message that cannot be sent at once is a failure. */
bool vhost_send(int socket, const struct vhost_message *message);
bool connection_send(struct connection *connection, const struct vhost_message *message);
bool connection_is_alive(const struct connection *connection);

/* Drops the messages that are still to come. closed() follows. */
void connection_hang_up(struct connection *connection);
