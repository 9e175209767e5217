/*
 * librte_vhost listens, on one thread for all VMs. So that no VM can hold that thread, each
 * connection has a thread of its own. It reads one message at a time, which is handled, and
 * answered, on its controller's workqueue.
 */
#include "transport.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "dpdk.h"

#define RETRY_US	10000
#define MAX_LISTENERS	1000 /* the library watches 1,024 descriptors */
#define MAX_CONNECTIONS 8    /* to one listener: one VM, and some that are being turned away */
#define USUAL_VM_FDS	16

struct listener {
	char *path;
	int claim;
	const struct listener_ops *ops;
	void *owner;
	struct workqueue *workqueue;
	LIST_HEAD(, connection) connections;
	struct refcount refs; /* one for each connection */
	bool stopped;
	bool accept_failing;
	LIST_ENTRY(listener) link;
};

struct connection {
	struct listener *listener;
	int socket;
	_Atomic bool hung_up;
	struct vhost_message message;
	sem_t handled;
	struct message connected, received, closed;
	LIST_ENTRY(connection) link;
};

/* Guards these and what changes in a listener. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, listener) listeners;
static unsigned listener_count;

/* ---- On a workqueue ---- */

static void report_connected(struct message *message)
{
	struct connection *connection = container_of(message, struct connection, connected);

	control_lock();
	connection->listener->ops->connected(connection->listener->owner, connection);
	control_unlock();
}

static void report_message(struct message *envelope)
{
	struct connection *connection = container_of(envelope, struct connection, received);
	struct listener *listener = connection->listener;

	control_lock();
	if (!connection->hung_up)
		listener->ops->received(listener->owner, connection, &connection->message);
	control_unlock();
	sem_post(&connection->handled);
}

static void report_closed(struct message *message)
{
	struct connection *connection = container_of(message, struct connection, closed);
	struct listener *listener = connection->listener;

	control_lock();
	listener->ops->closed(listener->owner, connection);
	control_unlock();
	pthread_mutex_lock(&lock);
	LIST_REMOVE(connection, link);
	pthread_mutex_unlock(&lock);
	refcount_put(&listener->refs);
	close(connection->socket);
	sem_destroy(&connection->handled);
	free(connection);
}

bool vhost_send(int socket, const struct vhost_message *message)
{
	alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = { 0 };
	struct iovec parts[] = { { (void *)&message->header, sizeof(message->header) },
				 { (void *)&message->payload, message->header.size } };
	struct msghdr packet = { .msg_iov = parts, .msg_iovlen = ARRAY_SIZE(parts) };

	if (message->sends_fd) {
		packet.msg_control = control;
		packet.msg_controllen = sizeof(control);
		*(struct cmsghdr *)control =
			(struct cmsghdr){ CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS };
		memcpy(CMSG_DATA((struct cmsghdr *)control), message->fds, sizeof(int));
	}
	return sendmsg(socket, &packet, MSG_DONTWAIT | MSG_NOSIGNAL) ==
	       (ssize_t)(parts[0].iov_len + parts[1].iov_len);
}

bool connection_send(struct connection *connection, const struct vhost_message *message)
{
	return vhost_send(connection->socket, message);
}

bool connection_is_alive(const struct connection *connection)
{
	return poll(&(struct pollfd){ .fd = connection->socket, .events = POLLRDHUP }, 1, 0) == 0;
}

void connection_hang_up(struct connection *connection)
{
	connection->hung_up = true;
	shutdown(connection->socket, SHUT_RDWR);
}

/* ---- On a connection's thread ---- */

/* Adds the descriptors that come with the bytes to `message`. False if the connection has ended. */
static bool receive(int socket, void *to, size_t bytes, struct vhost_message *message)
{
	for (ssize_t got; bytes; to = (uint8_t *)to + got, bytes -= got) {
		alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(message->fds))];
		struct msghdr packet = {
			.msg_iov = &(struct iovec){ to, bytes },
			.msg_iovlen = 1,
			.msg_control = control,
			.msg_controllen =
				CMSG_LEN((VHOST_MAX_FDS - message->fd_count) * sizeof(int)),
		};
		struct cmsghdr *rights;

		got = TEMP_FAILURE_RETRY(recvmsg(socket, &packet, MSG_CMSG_CLOEXEC));
		if (got <= 0)
			return false;
		message->lost_fds |= packet.msg_flags & MSG_CTRUNC;
		if ((rights = CMSG_FIRSTHDR(&packet))) {
			size_t fd_bytes = rights->cmsg_len - CMSG_LEN(0);

			memcpy(message->fds + message->fd_count, CMSG_DATA(rights), fd_bytes);
			message->fd_count += fd_bytes / sizeof(int);
		}
	}
	return true;
}

/* If the message is too long, reads only its header, which is enough to refuse it. */
static bool receive_message(int socket, struct vhost_message *message)
{
	memset(message, 0, sizeof(*message));
	return receive(socket, &message->header, sizeof(message->header), message) &&
	       (message->header.size > sizeof(message->payload) ||
		receive(socket, &message->payload, message->header.size, message));
}

static void *read_messages(void *arg)
{
	struct connection *connection = arg;
	struct vhost_message *message = &connection->message;
	struct workqueue *workqueue = connection->listener->workqueue;

	pthread_detach(pthread_self());
	pthread_setname_np(pthread_self(), "vhost-reader");
	for (bool whole = true; whole && !connection->hung_up;) {
		whole = receive_message(connection->socket, message);
		if (whole) {
			workqueue_post(workqueue, &connection->received, report_message);
			TEMP_FAILURE_RETRY(sem_wait(&connection->handled));
		}
		for (unsigned i = 0; i < message->fd_count; i++)
			if (message->fds[i] >= 0)
				close(message->fds[i]);
	}
	workqueue_post(workqueue, &connection->closed, report_closed);
	return NULL;
}

/* ---- On the library's thread ---- */

static void open_connection(struct listener *listener, int socket)
{
	struct connection *connection = xalloc(sizeof(*connection));
	pthread_t reader;

	connection->listener = listener;
	connection->socket = socket;
	sem_init(&connection->handled, 0, 0);
	LIST_INSERT_HEAD(&listener->connections, connection, link);
	refcount_get(&listener->refs);
	workqueue_post(listener->workqueue, &connection->connected, report_connected);
	if (pthread_create(&reader, NULL, read_messages, connection)) {
		log_error("%s: cannot start a thread for a connection. Raise this user's process "
			  "limit",
			  listener->path);
		workqueue_post(listener->workqueue, &connection->closed, report_closed);
	}
}

static struct listener *find_listener(const char *path)
{
	struct listener *listener;

	LIST_FOREACH(listener, &listeners, link)
		if (!strcmp(listener->path, path))
			break;
	return listener;
}

static void take_connection(const char *path, int listening)
{
	int socket = accept4(listening, NULL, NULL, SOCK_CLOEXEC), cause = socket < 0 ? errno : 0;
	struct listener *listener;

	pthread_mutex_lock(&lock);
	listener = find_listener(path);
	if (listener)
		socket_note_accept(path, cause, &listener->accept_failing);
	if (!cause && listener && !listener->stopped &&
	    refcount_read(&listener->refs) < MAX_CONNECTIONS)
		open_connection(listener, socket);
	else
		close_if_open(socket);
	pthread_mutex_unlock(&lock);
	/* The VM waits in the backlog, so the library calls again at once. */
	if (cause && listener)
		usleep(RETRY_US);
}

/* ---- Control ---- */

/* It must not be in the list. */
static void free_listener(struct listener *listener)
{
	dpdk_close_socket(listener->path);
	socket_path_release(listener->path, listener->claim);
	free(listener->path);
	free(listener);
}

/* Sets the group first, so that the mode never applies to the wrong group. */
static int grant_access(const char *path, const struct socket_access *access)
{
	return lchown(path, -1, access->group) ?: lchmod(path, access->mode);
}

struct listener *listener_open(const char *path, const struct socket_access *access,
			       const struct listener_ops *ops, void *owner,
			       struct workqueue *workqueue, struct error *error)
{
	struct listener *listener;
	bool listening;
	int claim;

	if (listener_count == MAX_LISTENERS) {
		fail(error, ENOSPC,
		     "A daemon serves at most %d controllers. Start a second daemon.",
		     MAX_LISTENERS);
		return NULL;
	}
	claim = socket_path_claim(path, error);
	if (claim < 0)
		return NULL;
	listener = xalloc(sizeof(*listener));
	*listener = (struct listener){ .path = xstrdup(path),
				       .claim = claim,
				       .ops = ops,
				       .owner = owner,
				       .workqueue = workqueue };
	/* The lock holds back early connections until we know that the listener stays. */
	pthread_mutex_lock(&lock);
	listening = dpdk_open_socket(path) && !grant_access(path, access);
	if (listening) {
		LIST_INSERT_HEAD(&listeners, listener, link);
		listener_count++;
	} else {
		fail(error, errno ?: EIO, "Cannot listen on %s: %m.", path);
	}
	pthread_mutex_unlock(&lock);
	if (listening)
		return listener;
	free_listener(listener);
	return NULL;
}

void listener_stop(struct listener *listener)
{
	struct connection *connection;

	pthread_mutex_lock(&lock);
	if (!listener->stopped) {
		listener->stopped = true;
		/* Otherwise a QEMU that reconnects would succeed, and then be dropped. */
		unlink(listener->path);
	}
	LIST_FOREACH(connection, &listener->connections, link)
		connection_hang_up(connection);
	pthread_mutex_unlock(&lock);
}

void listener_close(struct listener *listener)
{
	listener_stop(listener);
	refcount_drain(&listener->refs);
	workqueue_drain(listener->workqueue);
	pthread_mutex_lock(&lock);
	LIST_REMOVE(listener, link);
	listener_count--;
	pthread_mutex_unlock(&lock);
	free_listener(listener);
}

/*
 * Each time that it doubles the table, Linux waits some 10 ms for RCU. So have it grow just once.
 */
static void grow_descriptor_table(void)
{
	int last = MIN(getdtablesize(), MAX_LISTENERS * USUAL_VM_FDS) - 1;

	close_if_open(fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, last));
}

int transport_init(unsigned heap_mib, struct error *error)
{
	grow_descriptor_table();
	return dpdk_start(heap_mib, take_connection, error);
}
