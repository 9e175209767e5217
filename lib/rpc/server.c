/* The socket, and a thread for each client. */
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "private.h"
#include "vscsi/control.h"

#define MAX_CLIENTS	    128
#define PATIENCE_NS	    (5 * NS_PER_S) /* for the next byte of a request, or of a reply */
#define REQUEST_PATIENCE_NS (60 * NS_PER_S)
#define EVICTABLE_AFTER_NS  NS_PER_S
#define RETRY_US	    10000
#define READ_BYTES	    4096
#define NO_DEADLINE	    UINT64_MAX

struct client {
	struct rpc_stream stream;
	int fd;
	/* Under `lock`. */
	uint64_t waiting_since_ns; /* for the peer; 0 if the next move is ours */
	bool evicted;
	LIST_ENTRY(client) link;
};

static struct sockaddr_un address = { .sun_family = AF_UNIX };
static int claim, listener, stop_fd;
static pthread_t acceptor;
static rpc_run_fn *run_call;
static rpc_commit_fn *commit_changes;
static _Atomic bool stopping;
const char rpc_wait_key;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t client_left = PTHREAD_COND_INITIALIZER;
static LIST_HEAD(, client) clients;
static unsigned client_count;

/* False if the time ran out, or the server is stopping. */
static bool wait_until_ready(int fd, short event, uint64_t deadline_ns)
{
	struct pollfd watched[] = { { fd, event, 0 }, { stop_fd, POLLIN, 0 } };
	int ready;

	do {
		uint64_t left_ns = deadline_ns - MIN(deadline_ns, monotonic_ns());

		ready = poll(watched, 2,
			     deadline_ns == NO_DEADLINE ? -1 : (int)(left_ns / NS_PER_MS));
	} while (ready < 0 && errno == EINTR);
	return ready > 0 && !stopping;
}

static bool wait_for_peer(struct client *client, short event, uint64_t deadline_ns)
{
	bool ready;

	pthread_mutex_lock(&lock);
	client->waiting_since_ns = monotonic_ns();
	pthread_mutex_unlock(&lock);

	ready = wait_until_ready(client->fd, event, deadline_ns);

	pthread_mutex_lock(&lock);
	client->waiting_since_ns = 0;
	ready &= !client->evicted;
	pthread_mutex_unlock(&lock);
	return ready;
}

static bool send_to_peer(struct rpc_stream *stream, const char *text, size_t bytes)
{
	struct client *client = container_of(stream, struct client, stream);

	while (bytes) {
		ssize_t sent = send(client->fd, text, bytes, MSG_NOSIGNAL);

		if (sent >= 0) {
			text += sent;
			bytes -= sent;
		} else if (errno != EAGAIN ||
			   !wait_for_peer(client, POLLOUT, monotonic_ns() + PATIENCE_NS)) {
			return false;
		}
	}
	return true;
}

static uint64_t read_deadline_ns(const struct rpc_stream *stream)
{
	uint64_t next_byte_ns = monotonic_ns() + PATIENCE_NS;

	return stream->parser ? MIN(next_byte_ns, stream->started_ns + REQUEST_PATIENCE_NS)
			      : NO_DEADLINE;
}

static void converse(struct client *client)
{
	struct rpc_stream *stream = &client->stream;
	char buffer[READ_BYTES];
	size_t held = 0;

	while (wait_for_peer(client, POLLIN, read_deadline_ns(stream))) {
		ssize_t got = read(client->fd, buffer + held, sizeof(buffer) - held);
		size_t whole;

		if (got <= 0)
			break;
		held += got;
		whole = rpc_whole_characters(buffer, held);
		if (!rpc_stream_feed(stream, buffer, whole))
			break;
		held -= whole;
		memmove(buffer, buffer + whole, held);
		explicit_bzero(buffer + held, whole); /* it may have held a key */
	}
	explicit_bzero(buffer, sizeof(buffer));
	rpc_stream_end(stream);
}

static void drop(struct client *client)
{
	pthread_mutex_lock(&lock);
	LIST_REMOVE(client, link);
	close(client->fd);
	free(client);
	client_count--;
	pthread_cond_signal(&client_left);
	pthread_mutex_unlock(&lock);
}

static void *serve_client(void *client)
{
	converse(client);
	drop(client);
	return NULL;
}

static void admit(int fd)
{
	struct client *client = xalloc(sizeof(*client));
	pthread_t thread;

	client->stream = (struct rpc_stream){ .send = send_to_peer,
					      .run = run_call,
					      .commit = commit_changes };
	client->fd = fd;
	pthread_mutex_lock(&lock);
	LIST_INSERT_HEAD(&clients, client, link);
	client_count++;
	pthread_mutex_unlock(&lock);
	if (pthread_create(&thread, NULL, serve_client, client) == 0) {
		pthread_detach(thread);
		return;
	}
	rpc_refuse(&client->stream, RPC_INTERNAL_ERROR,
		   "The daemon cannot start another thread. Raise its limit on tasks.");
	drop(client);
}

/* With `lock` held. */
static void evict_longest_silent(void)
{
	uint64_t earliest_ns = monotonic_ns() - EVICTABLE_AFTER_NS;
	struct client *client, *chosen = NULL;

	LIST_FOREACH(client, &clients, link) {
		if (client->waiting_since_ns && client->waiting_since_ns < earliest_ns) {
			earliest_ns = client->waiting_since_ns;
			chosen = client;
		}
	}
	if (chosen) {
		chosen->evicted = true;
		shutdown(chosen->fd, SHUT_RDWR);
	}
}

/* If there is none, there may be soon. */
static bool make_room(void)
{
	bool room;

	pthread_mutex_lock(&lock);
	room = client_count < MAX_CLIENTS;
	if (!room)
		evict_longest_silent();
	pthread_mutex_unlock(&lock);
	return room;
}

static void *accept_clients(void *unused)
{
	bool failing = false;

	pthread_setname_np(pthread_self(), "rpc");
	while (!stopping) {
		int fd = -1;

		if (wait_until_ready(listener, POLLIN, NO_DEADLINE) && make_room()) {
			fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
			socket_note_accept(address.sun_path, fd < 0 ? errno : 0, &failing);
		}
		if (fd >= 0)
			admit(fd);
		else if (!stopping)
			usleep(RETRY_US);
	}
	return NULL;
}

int rpc_listen(const char *path, struct error *error)
{
	claim = socket_path_claim(path, error);
	if (claim < 0)
		return claim;
	memcpy(address.sun_path, path, strlen(path) + 1);
	stop_fd = eventfd(0, EFD_CLOEXEC);
	listener = stop_fd < 0 ? fail(error, EIO, "Cannot listen on %s: %m.", path)
			       : socket_listen_privately(path, error);
	if (listener >= 0)
		return 0;
	rpc_close();
	return -EIO;
}

int rpc_serve(rpc_run_fn *run, rpc_commit_fn *commit, struct error *error)
{
	int rc;

	run_call = run;
	commit_changes = commit;
	rc = pthread_create(&acceptor, NULL, accept_clients, NULL);
	return rc ? fail(error, rc, "Cannot start the RPC thread: %s.", strerror(rc)) : 0;
}

void rpc_stop(void)
{
	stopping = true;
	control_wake(&rpc_wait_key);
	eventfd_write(stop_fd, 1);
	pthread_join(acceptor, NULL);
	pthread_mutex_lock(&lock);
	while (client_count)
		pthread_cond_wait(&client_left, &lock);
	pthread_mutex_unlock(&lock);
}

bool rpc_is_stopping(void)
{
	return stopping;
}

void rpc_close(void)
{
	close(listener);
	close(stop_fd);
	socket_path_release(address.sun_path, claim);
}
