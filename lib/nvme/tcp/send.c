/* Turning commands into PDUs, and sending them in batches. */
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "connection.h"

#define CONTROLLER_TO_HOST 2 /* in an opcode, or in the type of a fabrics command */

/* ---- Queueing ---- */

static bool is_read(const struct nvme_command *entry)
{
	return (entry->opcode == nvme_admin_fabrics ? entry->nsid : entry->opcode) &
	       CONTROLLER_TO_HOST;
}

void tcp_enqueue_data(struct tcp_connection *connection, struct tcp_command *command)
{
	command->queued = true;
	STAILQ_INSERT_TAIL(&connection->sender.unsent, command, link);
}

void tcp_enqueue(struct tcp_connection *connection, struct tcp_command *command,
		 const struct io_vec *data, tcp_done_fn *done)
{
	uint32_t bytes = data ? data->bytes : 0;
	bool reads = is_read(&command->entry);
	bool in_capsule = !reads && bytes && bytes <= connection->in_capsule_bytes;

	command->entry.flags = NVME_PSDT_SGL;
	command->entry.sgl = (struct nvme_sgl_descriptor){
		.bytes = bytes,
		.type = in_capsule ? PDU_SGL_IN_CAPSULE : PDU_SGL_TRANSPORT,
	};
	command->done = done;
	command->cursor = (struct io_cursor){ data ? data->iov : NULL, 0 };
	command->bytes = bytes;
	command->moved = 0;
	command->solicited = in_capsule ? bytes : 0;
	command->active = true;
	command->reads = reads;
	command->damaged = false;
	command->starts_at = UINT64_MAX;
	connection->receiver.large_reads += reads && bytes >= TCP_DIRECT_READ_BYTES;
	tcp_enqueue_data(connection, command);
}

/* ---- Building a batch ---- */

static void add_segment(struct tcp_sender *sender, void *start, size_t bytes)
{
	struct iovec *next = &sender->segments[sender->count];

	if (sender->count && (uint8_t *)next[-1].iov_base + next[-1].iov_len == start) {
		next[-1].iov_len += bytes;
	} else {
		*next = (struct iovec){ start, bytes };
		sender->count++;
	}
	sender->batched += bytes;
}

/* Adds some of our own buffer to the batch, for the caller to fill. */
static uint8_t *add_room(struct tcp_sender *sender, uint32_t bytes)
{
	uint8_t *room = sender->buffer + sender->buffer_used;

	sender->buffer_used += bytes;
	add_segment(sender, room, bytes);
	return room;
}

/* `body` is the header after its common part. The PDU's data is to follow. */
static inline void add_header(struct tcp_connection *connection, enum pdu_type type, uint8_t flags,
			      const void *body, size_t body_bytes, uint32_t data_bytes)
{
	struct pdu_header header = {
		.type = type,
		.flags = flags | (connection->digests & PDU_HEADER_DIGEST),
		.header_bytes = sizeof(header) + body_bytes,
	};
	uint32_t bytes = header.header_bytes + tcp_digest_bytes(connection, PDU_HEADER_DIGEST);
	uint32_t padded = data_bytes ? roundup(bytes, connection->data_alignment) : bytes;
	uint8_t *room = add_room(&connection->sender, padded);

	header.total_bytes = padded;
	if (data_bytes) {
		header.flags |= connection->digests & PDU_DATA_DIGEST;
		header.data_offset = padded;
		header.total_bytes += data_bytes + tcp_digest_bytes(connection, PDU_DATA_DIGEST);
	}
	memcpy(room, &header, sizeof(header));
	memcpy(room + sizeof(header), body, body_bytes);
	if (connection->digests & PDU_HEADER_DIGEST)
		memcpy(room + header.header_bytes,
		       &(uint32_t){ pdu_digest(0, room, header.header_bytes) }, PDU_DIGEST_BYTES);
	if (padded > bytes)
		memset(room + bytes, 0, padded - bytes);
	connection->sender.data_left = data_bytes;
	connection->sender.digest = 0;
}

static void add_capsule(struct tcp_connection *connection, struct tcp_command *command)
{
	command->starts_at = connection->sender.batched;
	add_header(connection, PDU_CAPSULE_CMD, 0, &command->entry, sizeof(command->entry),
		   command->solicited);
}

static void add_h2c_header(struct tcp_connection *connection, const struct tcp_command *command)
{
	uint32_t left = command->solicited - command->moved;
	struct pdu_transfer pdu = {
		.command_id = command->entry.id,
		.tag = command->tag,
		.offset = command->moved,
		.bytes = MIN(left, connection->max_h2c_bytes),
	};

	add_header(connection, PDU_H2C_DATA, pdu.bytes == left ? PDU_LAST : 0, &pdu.header + 1,
		   sizeof(pdu) - sizeof(pdu.header), pdu.bytes);
}

/* A guest may change its buffer at any time, so a digest is right only if it is of a copy. */
static uint32_t add_copy(struct tcp_sender *sender, struct io_cursor *cursor)
{
	uint32_t bytes =
		MIN(sender->data_left, TCP_BATCH_BYTES - PDU_DIGEST_BYTES - sender->buffer_used);
	uint8_t *copy = add_room(sender, bytes);

	io_cursor_read(cursor, copy, bytes);
	sender->digest = pdu_digest(sender->digest, copy, bytes);
	if (bytes == sender->data_left)
		memcpy(add_room(sender, PDU_DIGEST_BYTES), &sender->digest, PDU_DIGEST_BYTES);
	return bytes;
}

static void add_data(struct tcp_connection *connection, struct tcp_command *command)
{
	struct tcp_sender *sender = &connection->sender;
	uint32_t bytes;

	if (connection->digests & PDU_DATA_DIGEST) {
		bytes = add_copy(sender, &command->cursor);
	} else {
		struct iovec piece = io_cursor_next(&command->cursor, sender->data_left);

		add_segment(sender, piece.iov_base, piece.iov_len);
		bytes = piece.iov_len;
	}
	sender->data_left -= bytes;
	command->moved += bytes;
}

/* For one more step, which adds a header or a piece of data. */
static bool has_room(const struct tcp_sender *sender)
{
	return sender->count < ARRAY_SIZE(sender->segments) &&
	       sender->batched - sender->sent < TCP_BATCH_BYTES - PDU_MAX_HEADER_BYTES;
}

static void build_batch(struct tcp_connection *connection)
{
	struct tcp_sender *sender = &connection->sender;
	struct tcp_command *command;

	sender->first = sender->buffer_used = 0;
	while ((command = STAILQ_FIRST(&sender->unsent)) && has_room(sender)) {
		if (sender->data_left)
			add_data(connection, command);
		else if (command->starts_at == UINT64_MAX)
			add_capsule(connection, command);
		else
			add_h2c_header(connection, command);
		if (command->moved == command->solicited) {
			STAILQ_REMOVE_HEAD(&sender->unsent, link);
			command->queued = false;
			command->ends_at = sender->batched;
		}
	}
}

/* ---- Sending ---- */

static void drop_sent(struct tcp_sender *sender, size_t bytes)
{
	struct iovec *segment = &sender->segments[sender->first];

	sender->sent += bytes;
	if (likely(sender->sent == sender->batched)) {
		sender->count = 0;
		return;
	}
	for (; bytes >= segment->iov_len; segment++, sender->first++, sender->count--)
		bytes -= segment->iov_len;
	segment->iov_base = (uint8_t *)segment->iov_base + bytes;
	segment->iov_len -= bytes;
}

bool tcp_send(struct tcp_connection *connection)
{
	struct tcp_sender *sender = &connection->sender;
	struct msghdr message = { 0 };
	long bytes;

	if (unlikely(connection->failed))
		return false;
	if (!sender->count)
		build_batch(connection);
	message.msg_iov = &sender->segments[sender->first];
	message.msg_iovlen = sender->count;
	/* The C library's sendmsg() is a cancellation point, which costs two atomic operations. */
	bytes = syscall(SYS_sendmsg, connection->fd, &message, MSG_NOSIGNAL);
	if (bytes > 0)
		drop_sent(sender, bytes);
	else if (bytes < 0 && errno != EAGAIN)
		tcp_note_errno(connection, message.msg_iov, sender->count);
	return bytes > 0;
}

/* ---- The first PDU and the last, which never have digests ---- */

void tcp_enqueue_initialize(struct tcp_connection *connection)
{
	struct pdu_initialize pdu = {
		.header = { PDU_IC_REQ, .header_bytes = sizeof(pdu), .total_bytes = sizeof(pdu) },
		.digests = connection->digests,
	};

	memcpy(add_room(&connection->sender, sizeof(pdu)), &pdu, sizeof(pdu));
}

void tcp_send_termination(struct tcp_connection *connection, enum pdu_error cause)
{
	struct pdu_terminate pdu = {
		.header = { PDU_H2C_TERM_REQ, .header_bytes = sizeof(pdu),
			    .total_bytes = sizeof(pdu) },
		.error = cause,
	};

	/* Inside another PDU, it would be taken for data. */
	if (!connection->sender.count && !connection->sender.data_left)
		send(connection->fd, &pdu, sizeof(pdu), MSG_NOSIGNAL);
}
