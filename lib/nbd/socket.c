/* An export on a UNIX socket. */
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "export.h"

#define PATIENCE_NS NS_PER_S /* for a client that has just left to be tidied away */
#define RETRY_MS    10

struct listener {
	struct nbd_export *export;
	int fd, claim;
	bool stopping;
	struct workqueue acceptor;
	struct message start;
};

static void admit(struct listener *listener, int fd)
{
	struct nbd_export *export = listener->export;

	control_wait_deadline(export->connections,
			      listener->stopping || nbd_free_connection(export),
			      monotonic_ns() + PATIENCE_NS);
	if (!listener->stopping && nbd_free_connection(export)) {
		nbd_connection_start(nbd_free_connection(export), fd, false);
		return;
	}
	if (!listener->stopping)
		log_warning("%s: a client is refused, as the export has %d already", export->path,
			    NBD_MAX_CONNECTIONS);
	close(fd);
}

/* Returns a descriptor, or -errno. */
static int await_client(int listening_fd)
{
	int fd;

	poll(&(struct pollfd){ listening_fd, POLLIN, 0 }, 1, -1);
	fd = accept4(listening_fd, NULL, NULL, SOCK_CLOEXEC);
	return fd < 0 ? -errno : fd;
}

static void accept_clients(struct message *message)
{
	struct listener *listener = container_of(message, struct listener, start);
	bool failing = false;
	int fd;

	control_lock();
	while (!listener->stopping) {
		WITHOUT_CONTROL_LOCK(fd = await_client(listener->fd));
		socket_note_accept(listener->export->path, MAX(-fd, 0), &failing);
		if (fd >= 0)
			admit(listener, fd);
		else if (!listener->stopping)
			control_sleep_ms(RETRY_MS);
	}
	control_unlock();
}

static void close_socket(const struct listener *listener)
{
	close_if_open(listener->fd);
	socket_path_release(listener->export->path, listener->claim);
}

static int open_socket(struct listener *listener, struct error *error)
{
	listener->claim = socket_path_claim(listener->export->path, error);
	if (listener->claim < 0)
		return listener->claim;
	listener->fd = socket_listen_privately(listener->export->path, error);
	if (listener->fd >= 0)
		return 0;
	close_socket(listener);
	return listener->fd;
}

/* The path may be on any file system, and so may hang. */
static int open_listener(struct nbd_export *export, struct error *error)
{
	struct listener *listener = xalloc(sizeof(*listener));
	int rc;

	listener->export = export;
	WITHOUT_CONTROL_LOCK(rc = open_socket(listener, error));
	if (rc) {
		free(listener);
		return rc;
	}
	export->endpoint = listener;
	workqueue_post(&listener->acceptor, &listener->start, accept_clients);
	return 0;
}

static void stop_listener(struct nbd_export *export)
{
	struct listener *listener = export->endpoint;

	listener->stopping = true;
	shutdown(listener->fd, SHUT_RDWR);
	control_wake(export->connections);
	workqueue_drain(&listener->acceptor);
	WITHOUT_CONTROL_LOCK(close_socket(listener));
}

static void free_listener(struct nbd_export *export)
{
	free(export->endpoint);
}

int nbd_export_on_socket(const struct nbd_config *config, struct error *error)
{
	static const struct nbd_transport transport = { .holder_kind = "the NBD export",
							.open = open_listener,
							.stop = stop_listener,
							.close = free_listener };

	return nbd_export_create(config, &transport, error);
}
