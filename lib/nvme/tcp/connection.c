/* The life of a connection, and its failure. */
#include "connection.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void tcp_connection_init(struct tcp_connection *connection, uint32_t depth, uint8_t digests)
{
	connection->fd = -1;
	connection->depth = depth;
	connection->digests = digests;
	connection->in_capsule_bytes = PDU_ADMIN_IN_CAPSULE;
	connection->commands = xalloc(depth * sizeof(*connection->commands));
	STAILQ_INIT(&connection->sender.unsent);
}

int tcp_connection_start(struct tcp_connection *connection, int fd, struct error *error)
{
	connection->fd = fd;
	connection->sender.buffer = mem_reserve(TCP_BATCH_BYTES, error);
	connection->receiver.buffer = mem_reserve(TCP_BATCH_BYTES, error);
	if (!connection->sender.buffer || !connection->receiver.buffer)
		return error_set_errnum(error, ENOMEM);
	tcp_enqueue_initialize(connection);
	return 0;
}

void tcp_connection_close(struct tcp_connection *connection)
{
	close_if_open(connection->fd);
	connection->fd = -1;
}

void tcp_connection_destroy(struct tcp_connection *connection)
{
	tcp_connection_close(connection);
	if (connection->sender.buffer)
		mem_unreserve(connection->sender.buffer, TCP_BATCH_BYTES);
	if (connection->receiver.buffer)
		mem_unreserve(connection->receiver.buffer, TCP_BATCH_BYTES);
	free(connection->commands);
}

void tcp_fail(struct tcp_connection *connection, int errnum, const char *format, ...)
{
	va_list arguments;

	if (connection->failed)
		return;
	va_start(arguments, format);
	vsnprintf(connection->fault.text, sizeof(connection->fault.text), format, arguments);
	va_end(arguments);
	connection->fault.errnum = errnum;
	connection->failed = true;
}

/*
 * Where a guest's memory has vanished, the kernel only reports EFAULT. An access of our own makes
 * the SIGBUS handler put zeroes there and stop that guest, and the stream stays whole for others.
 */
static void touch_pages(const struct iovec *segment)
{
	const volatile uint8_t *start = segment->iov_base;

	for (size_t at = 0; at < segment->iov_len;
	     at += PAGE_BYTES - (uintptr_t)(start + at) % PAGE_BYTES)
		(void)start[at];
}

void tcp_note_errno(struct tcp_connection *connection, const struct iovec *segments, unsigned count)
{
	if (errno == EFAULT) {
		for (unsigned i = 0; i < count; i++)
			touch_pages(&segments[i]);
	} else if (errno != EINTR && errno != EAGAIN) {
		tcp_fail(connection, errno, "The connection failed: %m.");
	}
}
