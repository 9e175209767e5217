/* A connection's life: its socket, its buffers and its two workers. */
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "export.h"

#define MOST_PARTS 3

/* ---- The socket ---- */

bool nbd_receive(struct nbd_connection *connection, void *to, size_t bytes)
{
	for (size_t done = 0; done < bytes;) {
		ssize_t got = TEMP_FAILURE_RETRY(
			recv(connection->fd, (char *)to + done, bytes - done, MSG_WAITALL));

		if (got <= 0)
			return false;
		done += got;
	}
	return true;
}

/* Drops the first `bytes` of a message, and any parts that are then empty. */
static void advance(struct msghdr *message, size_t bytes)
{
	for (; message->msg_iovlen && bytes >= message->msg_iov->iov_len; message->msg_iovlen--)
		bytes -= message->msg_iov++->iov_len;
	if (message->msg_iovlen) {
		message->msg_iov->iov_base = (char *)message->msg_iov->iov_base + bytes;
		message->msg_iov->iov_len -= bytes;
	}
}

bool nbd_send(struct nbd_connection *connection, const struct iovec *parts, unsigned count)
{
	struct iovec left[MOST_PARTS];
	struct msghdr message = { .msg_iov = left, .msg_iovlen = count };

	assert(count <= MOST_PARTS);
	memcpy(left, parts, count * sizeof(*parts));
	while (message.msg_iovlen && !connection->broken) {
		ssize_t sent = TEMP_FAILURE_RETRY(sendmsg(connection->fd, &message, MSG_NOSIGNAL));

		if (sent < 0)
			connection->broken = true;
		else
			advance(&message, sent);
	}
	return !connection->broken;
}

/* ---- Buffers. They are new for each client, which so never sees another's data. ---- */

static bool open_requests(struct nbd_connection *connection)
{
	const size_t bytes = NBD_REQUESTS * NBD_BUFFER_BYTES;
	struct io_buffer *buffers = &connection->buffers;
	struct error error;

	/* If they cannot be pinned, the block layer copies through its own. */
	if (io_buffer_open(buffers, bytes, connection->export->wants_dma, &error) &&
	    io_buffer_open(buffers, bytes, false, &error)) {
		log_error("%s: a client is dropped: %s", connection->export->path, error.text);
		return false;
	}
	/* Or the reactor would take the page faults, of which a huge one can last milliseconds. */
	mem_bulk_commit(buffers->data, bytes);
	for (unsigned i = 0; i < NBD_REQUESTS; i++) {
		connection->requests[i].connection = connection;
		connection->requests[i].buffer = buffers->data + i * NBD_BUFFER_BYTES;
		sem_init(&connection->requests[i].done, 0, 0);
	}
	connection->next_request = 0;
	sem_init(&connection->free_requests, 0, NBD_REQUESTS);
	return true;
}

/* ---- The workers ---- */

static void run_sender(struct message *message)
{
	nbd_send_replies(container_of(message, struct nbd_connection, start_sending));
}

static void run_receiver(struct message *message)
{
	struct nbd_connection *connection =
		container_of(message, struct nbd_connection, start_receiving);

	if ((connection->is_kernel || nbd_handshake(connection)) && open_requests(connection)) {
		workqueue_post(&connection->sender, &connection->start_sending, run_sender);
		nbd_receive_commands(connection);
	}
	control_lock();
	workqueue_drain(&connection->sender);
	WITHOUT_CONTROL_LOCK(io_buffer_close(&connection->buffers));
	close(connection->fd);
	connection->fd = -1;
	control_wake(connection->export->connections);
	control_unlock();
}

void nbd_connection_start(struct nbd_connection *connection, int fd, bool is_kernel)
{
	/* Room for whole replies saves wake-ups. The kernel may grant less. */
	setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){ 2 * NBD_BUFFER_BYTES }, sizeof(int));
	connection->fd = fd;
	connection->is_kernel = is_kernel;
	connection->structured = false;
	connection->contexts = 0;
	connection->broken = false;
	workqueue_post(&connection->receiver, &connection->start_receiving, run_receiver);
}
