/*
 * The only user of DPDK. librte_vhost listens, accepts and reads messages, on one thread for all
 * VMs. So that no VM can hold that thread, every message is taken from it at once and handled, and
 * answered, on its own controller's strand.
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
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define DEFAULT_HEAP_MIB   64
#define MAX_VIDS	   1024
#define MAX_LISTENERS	   508 /* the library watches 1,024 descriptors, and each has a connection */
#define MAX_CONNECTIONS	   8   /* to one listener: one VM, and some that are being turned away */
#define MAX_BACKLOG	   8192 /* of one connection, counting each message 1 and each descriptor 8 */
#define FD_WEIGHT	   8
#define REST_OF_MESSAGE_US 10000 /* how long a half-sent message may hold the library's thread */

/* The library's private `struct vhu_msg_context`, the same in DPDK 22.11 and 24.11. */
struct library_message {
	struct vhost_header header;
	uint8_t payload[632];
	int fds[VHOST_MAX_FDS];
	int fd_count;
};

struct listener {
	char *path;
	int claim;
	const struct listener_ops *ops;
	void *owner;
	struct strand *strand;
	unsigned connection_count;
	bool stopped;
	LIST_ENTRY(listener) link;
};

struct connection {
	struct listener *listener;
	int socket; /* our own duplicate */
	_Atomic bool hung_up;
	_Atomic unsigned backlog;
	struct message connected;
	struct message closed;
};

struct delivery {
	struct message envelope;
	struct connection *connection;
	unsigned weight;
	struct vhost_message message;
};

/* Guards these and what changes in a listener. The library's thread never takes the control lock.
 */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, listener) listeners;
static unsigned listener_count;
static struct connection *connections[MAX_VIDS];

/* ---- On a strand ---- */

static void close_fds(const int *fds, unsigned count)
{
	for (unsigned i = 0; i < count; i++)
		if (fds[i] >= 0)
			close(fds[i]);
}

static void report_connected(struct message *message)
{
	struct connection *connection = container_of(message, struct connection, connected);

	control_lock();
	connection->listener->ops->connected(connection->listener->owner, connection);
	control_unlock();
}

static void report_message(struct message *envelope)
{
	struct delivery *delivery = container_of(envelope, struct delivery, envelope);
	struct connection *connection = delivery->connection;
	struct listener *listener = connection->listener;

	control_lock();
	if (!connection->hung_up)
		listener->ops->received(listener->owner, connection, &delivery->message);
	control_unlock();
	close_fds(delivery->message.fds, delivery->message.fd_count);
	connection->backlog -= delivery->weight;
	free(delivery);
}

static void report_closed(struct message *message)
{
	struct connection *connection = container_of(message, struct connection, closed);
	struct listener *listener = connection->listener;

	control_lock();
	listener->ops->closed(listener->owner, connection);
	control_unlock();
	close(connection->socket);
	free(connection);
	pthread_mutex_lock(&lock);
	listener->connection_count--;
	pthread_mutex_unlock(&lock);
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

/* ---- On the library's thread ---- */

static enum rte_vhost_msg_result take_message(int vid, void *context)
{
	struct library_message *taken = context;
	unsigned weight = 1 + FD_WEIGHT * taken->fd_count;
	struct connection *connection;
	struct delivery *delivery;

	pthread_mutex_lock(&lock);
	connection = connections[vid];
	pthread_mutex_unlock(&lock);

	if (connection->backlog + weight > MAX_BACKLOG) {
		log_error("%s: hanging up, as the front end sends messages faster than they can be "
			  "handled",
			  connection->listener->path);
		connection_hang_up(connection);
		close_fds(taken->fds, taken->fd_count);
		taken->header.flags = 0;
		return RTE_VHOST_MSG_RESULT_ERR;
	}
	connection->backlog += weight;
	delivery = xalloc(sizeof(*delivery));
	delivery->connection = connection;
	delivery->weight = weight;
	delivery->message.header = taken->header;
	memcpy(&delivery->message.payload, taken->payload,
	       MIN(taken->header.size, sizeof(delivery->message.payload)));
	memcpy(delivery->message.fds, taken->fds, sizeof(taken->fds));
	delivery->message.fd_count = taken->fd_count;
	strand_post(connection->listener->strand, &delivery->envelope, report_message);

	taken->header.flags = 0; /* or the library would acknowledge it */
	return RTE_VHOST_MSG_RESULT_OK;
}

/* Sockets that we know have a receive time-out, so the one without is the new one. */
static bool is_new_socket(int fd, const char *path)
{
	struct sockaddr_un address = { 0 };
	struct timeval timeout;
	int listening;

	return getsockname(fd, (struct sockaddr *)&address, &(socklen_t){ sizeof(address) }) == 0 &&
	       address.sun_family == AF_UNIX &&
	       !strncmp(address.sun_path, path, sizeof(address.sun_path)) &&
	       getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listening,
			  &(socklen_t){ sizeof(listening) }) == 0 &&
	       !listening &&
	       getsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, &(socklen_t){ sizeof(timeout) }) ==
		       0 &&
	       timeout.tv_usec == 0;
}

/* The library does not say which descriptor it has just accepted. Returns a duplicate, or -1. */
static int adopt_socket(const char *path)
{
	struct timeval timeout = { .tv_usec = REST_OF_MESSAGE_US };

	for (int fd = 0, limit = getdtablesize(); fd < limit; fd++) {
		if (is_new_socket(fd, path)) {
			setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
			return fcntl(fd, F_DUPFD_CLOEXEC, 0);
		}
	}
	return -1;
}

static int accept_connection(int vid)
{
	static const struct rte_vhost_user_extern_ops hooks = { .pre_msg_handle = take_message };
	struct listener *listener;
	char path[PATH_MAX];
	int socket = -1;

	if (vid >= MAX_VIDS || rte_vhost_get_ifname(vid, path, sizeof(path)) ||
	    rte_vhost_extern_callback_register(vid, &hooks, NULL))
		return -1;
	pthread_mutex_lock(&lock);
	LIST_FOREACH(listener, &listeners, link)
		if (!strcmp(listener->path, path))
			break;
	if (listener && !listener->stopped && listener->connection_count < MAX_CONNECTIONS)
		socket = adopt_socket(path);
	if (socket >= 0) {
		connections[vid] = xalloc(sizeof(struct connection));
		connections[vid]->listener = listener;
		connections[vid]->socket = socket;
		listener->connection_count++;
		strand_post(listener->strand, &connections[vid]->connected, report_connected);
	}
	pthread_mutex_unlock(&lock);
	return socket >= 0 ? 0 : -1;
}

static void end_connection(int vid)
{
	struct connection *connection;

	pthread_mutex_lock(&lock);
	connection = connections[vid];
	connections[vid] = NULL;
	pthread_mutex_unlock(&lock);
	shutdown(connection->socket, SHUT_RD); /* so that it is seen to be dead */
	strand_post(connection->listener->strand, &connection->closed, report_closed);
}

/* ---- Control ---- */

/* Has the library connect to us, through a socket that is briefly beside `path`. Returns our end.
 */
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
	static const struct rte_vhost_device_ops callbacks = { .new_connection = accept_connection,
							       .destroy_connection =
								       end_connection };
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

	/* Setting features, even none, turns the library's own network device off. */
	if (rte_vhost_driver_register(path, 0) || rte_vhost_driver_set_features(path, 0) ||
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
	pthread_mutex_lock(&lock);
	if (!listener->stopped) {
		listener->stopped = true;
		/* Or a QEMU that reconnects would get through, only to be turned away. */
		unlink(listener->path);
	}
	for (int vid = 0; vid < MAX_VIDS; vid++)
		if (connections[vid] && connections[vid]->listener == listener)
			connection_hang_up(connections[vid]);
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
	/* The library must see each connection end: unregistering would drop them without a word.
	 */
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
