/*
 * The only user of DPDK. librte_vhost listens and accepts, on one thread for all VMs. So that no VM
 * can hold that thread, each connection is taken from it at once. The connection's own thread reads
 * one message at a time, which is handled, and answered, on its controller's strand.
 */
#include "transport.h"

#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <poll.h>
#include <pthread.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_log.h>
#include <rte_vhost.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define DEFAULT_HEAP_MIB 64
#define MAX_LISTENERS	 1000 /* the library watches 1,024 descriptors */
#define MAX_CONNECTIONS	 8    /* to one listener: one VM, and some that are being turned away */

struct listener {
	char *path;
	int claim;
	const struct listener_ops *ops;
	void *owner;
	struct strand *strand;
	LIST_HEAD(, connection) connections;
	unsigned connection_count;
	bool stopped;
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

/* ---- On a strand ---- */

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
	listener->connection_count--;
	pthread_mutex_unlock(&lock);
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

/* Of one that is too long, only the header: that is enough to have it refused. */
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
	struct strand *strand = connection->listener->strand;

	pthread_detach(pthread_self());
	pthread_setname_np(pthread_self(), "vhost-reader");
	for (bool whole = true; whole && !connection->hung_up;) {
		whole = receive_message(connection->socket, message);
		if (whole) {
			strand_post(strand, &connection->received, report_message);
			TEMP_FAILURE_RETRY(sem_wait(&connection->handled));
		}
		for (unsigned i = 0; i < message->fd_count; i++)
			if (message->fds[i] >= 0)
				close(message->fds[i]);
	}
	strand_post(strand, &connection->closed, report_closed);
	return NULL;
}

/* ---- On the library's thread ---- */

/* The sockets that we have adopted close on exec, so the one that does not is the new one. */
static bool is_new_socket(int fd, const char *path)
{
	struct sockaddr_un address = { 0 };
	int listening;

	return fcntl(fd, F_GETFD) == 0 &&
	       getsockname(fd, (struct sockaddr *)&address, &(socklen_t){ sizeof(address) }) == 0 &&
	       address.sun_family == AF_UNIX &&
	       !strncmp(address.sun_path, path, sizeof(address.sun_path)) &&
	       getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listening,
			  &(socklen_t){ sizeof(listening) }) == 0 &&
	       !listening;
}

/* The library does not say which descriptor it has just accepted. Returns a duplicate, or -1. */
static int adopt_socket(const char *path)
{
	for (int fd = 0, limit = getdtablesize(); fd < limit; fd++)
		if (is_new_socket(fd, path))
			return fcntl(fd, F_DUPFD_CLOEXEC, 0);
	return -1;
}

static void open_connection(struct listener *listener)
{
	int socket = adopt_socket(listener->path);
	struct connection *connection;
	pthread_t reader;

	if (socket < 0) {
		log_error("%s: cannot take a connection: %m", listener->path);
		return;
	}
	connection = xalloc(sizeof(*connection));
	connection->listener = listener;
	connection->socket = socket;
	sem_init(&connection->handled, 0, 0);
	LIST_INSERT_HEAD(&listener->connections, connection, link);
	listener->connection_count++;
	strand_post(listener->strand, &connection->connected, report_connected);
	if (pthread_create(&reader, NULL, read_messages, connection)) {
		log_error("%s: cannot start a thread for a connection. Raise this user's process "
			  "limit",
			  listener->path);
		strand_post(listener->strand, &connection->closed, report_closed);
	}
}

/* Always declines, so that the library closes its own descriptor and reads nothing. */
static int take_connection(int vid)
{
	struct listener *listener;
	char path[PATH_MAX];

	if (rte_vhost_get_ifname(vid, path, sizeof(path)))
		return -1;
	pthread_mutex_lock(&lock);
	LIST_FOREACH(listener, &listeners, link)
		if (!strcmp(listener->path, path))
			break;
	if (listener && !listener->stopped && listener->connection_count < MAX_CONNECTIONS)
		open_connection(listener);
	pthread_mutex_unlock(&lock);
	return -1;
}

/* ---- Control ---- */

/* Has the library connect to us, by a socket that is briefly beside `path`. Returns our end. */
static int open_doorbell(const char *path)
{
	static const struct rte_vhost_device_ops no_ops;
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	char *copy = xstrdup(path), *alias = address.sun_path;
	int folder = open(dirname(copy), O_PATH | O_CLOEXEC), doorbell = -1;
	int server = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	snprintf(alias, sizeof(address.sun_path), "/proc/self/fd/%d/.wake-%" PRIx64, folder,
		 monotonic_ns());
	if (!fchmod(server, 0600) && !bind(server, (struct sockaddr *)&address, sizeof(address))) {
		if (!listen(server, 1) &&
		    !rte_vhost_driver_register(alias, RTE_VHOST_USER_CLIENT |
							      RTE_VHOST_USER_NO_RECONNECT) &&
		    !rte_vhost_driver_callback_register(alias, &no_ops) &&
		    !rte_vhost_driver_start(alias))
			doorbell = accept4(server, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
		unlink(alias);
	}
	close(server);
	close(folder);
	free(copy);
	return doorbell;
}

/*
 * DPDK 22.11 notices a new listener only at its next one-second time-out, or when a message comes.
 * So send it one that does nothing. The connection is never closed: the library corrupts its lists
 * if one that it made itself ends too soon.
 */
static void wake_library(const char *path)
{
	static const struct vhost_header nothing = { .request = REQUEST_SET_OWNER,
						     .flags = VHOST_FLAG_VERSION };
	static int doorbell = -1;

	if (doorbell < 0)
		doorbell = open_doorbell(path);
	send(doorbell, &nothing, sizeof(nothing), MSG_NOSIGNAL);
}

static void free_listener(struct listener *listener)
{
	rte_vhost_driver_unregister(listener->path);
	pthread_mutex_lock(&lock);
	LIST_REMOVE(listener, link);
	listener_count--;
	pthread_mutex_unlock(&lock);
	socket_path_release(listener->path, listener->claim);
	free(listener->path);
	free(listener);
}

/* The group first, so that the mode never applies to another. */
static int grant_access(const char *path, const struct socket_access *access)
{
	return lchown(path, -1, access->group) ?: lchmod(path, access->mode);
}

struct listener *listener_open(const char *path, const struct socket_access *access,
			       const struct listener_ops *ops, void *owner, struct strand *strand,
			       struct error *error)
{
	static const struct rte_vhost_device_ops callbacks = { .new_connection = take_connection };
	struct listener *listener;
	int claim;

	if (listener_count == MAX_LISTENERS) {
		error_set(error, "A daemon serves at most %d controllers. Start a second daemon.",
			  MAX_LISTENERS);
		return NULL;
	}
	claim = socket_path_claim(path, error);
	if (claim < 0)
		return NULL;
	listener = xalloc(sizeof(*listener));
	*listener = (struct listener){
		.path = xstrdup(path), .claim = claim, .ops = ops, .owner = owner, .strand = strand
	};
	pthread_mutex_lock(&lock);
	LIST_INSERT_HEAD(&listeners, listener, link);
	listener_count++;
	pthread_mutex_unlock(&lock);

	if (rte_vhost_driver_register(path, 0) ||
	    rte_vhost_driver_callback_register(path, &callbacks) || rte_vhost_driver_start(path) ||
	    grant_access(path, access)) {
		error_set(error, "Cannot listen on %s: %m.", path);
		free_listener(listener);
		return NULL;
	}
	wake_library(path);
	return listener;
}

void listener_stop(struct listener *listener)
{
	struct connection *connection;

	pthread_mutex_lock(&lock);
	if (!listener->stopped) {
		listener->stopped = true;
		/* Or a QEMU that reconnects would get through, only to be turned away. */
		unlink(listener->path);
	}
	LIST_FOREACH(connection, &listener->connections, link)
		connection_hang_up(connection);
	pthread_mutex_unlock(&lock);
}

static bool is_deserted(const struct listener *listener)
{
	bool deserted;

	pthread_mutex_lock(&lock);
	deserted = listener->connection_count == 0;
	pthread_mutex_unlock(&lock);
	return deserted && strand_is_idle(listener->strand);
}

void listener_close(struct listener *listener)
{
	listener_stop(listener);
	control_wait_until(is_deserted(listener));
	free_listener(listener);
}

static ssize_t log_library_line(void *unused, const char *text, size_t bytes)
{
	log_debug(LOG_VHOST, "DPDK: %.*s", (int)bytes - (bytes && text[bytes - 1] == '\n'), text);
	return bytes;
}

/* EAL's one logical core, which does nothing here, may run wherever the caller may. */
static char *describe_affinity(void)
{
	char *list = NULL;
	cpu_set_t cpus;
	size_t bytes;
	FILE *out = open_memstream(&list, &bytes);

	sched_getaffinity(0, sizeof(cpus), &cpus);
	fputs("--lcores=0@", out);
	for (int cpu = 0, count = 0; cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, &cpus))
			fprintf(out, "%c%d", count++ ? ',' : '(', cpu);
	fputs(")", out);
	fclose(out);
	return list;
}

int transport_init(unsigned heap_mib, struct error *error)
{
	char *heap = xasprintf("-m%u", heap_mib ?: DEFAULT_HEAP_MIB), *cores = describe_affinity();
	char *arguments[] = { "vscsid",
			      "--no-huge",
			      "--no-pci",
			      "--no-shconf",
			      "--no-telemetry",
			      "--log-level=*:warning",
			      heap,
			      cores };
	int rc;

	rte_openlog_stream(
		fopencookie(NULL, "w", (cookie_io_functions_t){ .write = log_library_line }));
	optind = 1;
	rc = rte_eal_init(ARRAY_SIZE(arguments), arguments);
	free(heap);
	free(cores);
	if (rc < 0)
		return fail(error, EIO, "DPDK did not start: %s. Run with -L vhost to see why.",
			    rte_strerror(rte_errno));
	return 0;
}

#ifdef __SANITIZE_THREAD__
const char *__tsan_default_suppressions(void);

/* DPDK is not instrumented, so ThreadSanitizer would see its copies but not its spinlocks. */
const char *__tsan_default_suppressions(void)
{
	return "called_from_lib:librte_vhost.so\ncalled_from_lib:librte_eal.so\n";
}
#endif
