/*
 * Receiving PDUs. The target is not trusted: a header is checked whole before it has any effect,
 * and data goes only to the next unfilled bytes of the command that it names.
 *
 * Only a PDU's header says where its data belongs. So the kernel can put that data straight into
 * guest memory only at the price of a system call for each PDU. Large reads pay it. While only
 * small ones are outstanding, one call takes all that has come, and they are copied from there.
 */
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "connection.h"

#define DIRECT_SEGMENTS 64
/* A response and the next header, with their digests. */
#define HEADERS_BYTES (2 * (sizeof(struct pdu_transfer) + PDU_DIGEST_BYTES))

COLD static void reject(struct tcp_connection *connection, enum pdu_error cause, const char *what)
{
	tcp_send_termination(connection, cause);
	tcp_fail(connection, EPROTO, "The target broke the protocol: it sent %s.", what);
}

/* ---- Commands ---- */

/* An honest target says nothing of a command while some of it is still on our side. */
static struct tcp_command *find_command(struct tcp_connection *connection, uint16_t id)
{
	uint32_t slot = id % NVME_MAX_QUEUE_ENTRIES;
	struct tcp_command *command = slot < connection->depth ? &connection->commands[slot] : NULL;

	if (unlikely(!command || !command->active || command->entry.id != id))
		reject(connection, PDU_INVALID_FIELD, "a PDU for a command that it does not have");
	else if (unlikely(command->queued || command->ends_at > connection->sender.sent))
		reject(connection, PDU_OUT_OF_SEQUENCE, "a PDU for a command that is being sent");
	else
		return command;
	return NULL;
}

/* Authentication Receive gives only an upper limit, and is the one fabrics command that reads. */
static bool may_be_short(const struct tcp_command *command)
{
	return command->reads && command->entry.opcode == nvme_admin_fabrics;
}

static void complete(struct tcp_connection *connection, struct tcp_command *command,
		     struct nvme_completion *completion)
{
	if (likely(nvme_status_of(completion) == 0)) {
		if (unlikely(command->moved != command->bytes) && !may_be_short(command)) {
			reject(connection, PDU_OUT_OF_SEQUENCE,
			       "success for a command whose data has not all moved");
			return;
		}
		if (unlikely(command->damaged))
			completion->status_and_phase = NVME_STATUS(GENERIC, TRAN_TPORT_ERROR) << 1;
	}
	command->active = false;
	connection->receiver.large_reads -=
		command->reads && command->bytes >= TCP_DIRECT_READ_BYTES;
	command->done(connection, completion);
}

/* ---- Data ---- */

static void end_data(struct tcp_connection *connection)
{
	struct tcp_command *command = connection->receiver.command;

	connection->receiver.command = NULL;
	if (connection->receiver.succeeds)
		complete(connection, command, &(struct nvme_completion){ .id = command->entry.id });
}

static void count_data(struct tcp_connection *connection, uint32_t bytes)
{
	struct tcp_receiver *receiver = &connection->receiver;

	receiver->command->moved += bytes;
	receiver->data_left -= bytes;
	if (!receiver->data_left && !(connection->digests & PDU_DATA_DIGEST))
		end_data(connection);
}

/* Like the other take_ functions, it returns how many bytes it has used, or 0 to wait for more. */
static size_t take_data(struct tcp_connection *connection, const uint8_t *data, size_t available)
{
	struct tcp_receiver *receiver = &connection->receiver;
	uint32_t bytes = MIN(available, receiver->data_left);

	/* Not of the guest's copy, which it may change, or have named twice. */
	if (connection->digests & PDU_DATA_DIGEST)
		receiver->digest = pdu_digest(receiver->digest, data, bytes);
	io_cursor_write(&receiver->command->cursor, data, bytes);
	count_data(connection, bytes);
	return bytes;
}

static size_t take_digest(struct tcp_connection *connection, const uint8_t *data, size_t available)
{
	struct tcp_receiver *receiver = &connection->receiver;

	if (available < PDU_DIGEST_BYTES)
		return 0;
	receiver->command->damaged |= memcmp(data, &receiver->digest, PDU_DIGEST_BYTES) != 0;
	end_data(connection);
	return PDU_DIGEST_BYTES;
}

/* ---- Headers ---- */

static void on_initialize(struct tcp_connection *connection, const uint8_t *bytes)
{
	struct pdu_initialize pdu;

	memcpy(&pdu, bytes, sizeof(pdu));
	pdu.digests &= PDU_HEADER_DIGEST | PDU_DATA_DIGEST;
	if (pdu.version || pdu.alignment > PDU_MAX_ALIGNMENT || pdu.limit < PDU_MIN_H2C_DATA ||
	    pdu.limit % 4 || pdu.digests & ~connection->digests) {
		reject(connection, PDU_UNSUPPORTED,
		       "an ICResp with parameters that are not allowed");
	} else if (pdu.digests != connection->digests) {
		tcp_fail(connection, ENOTSUP, "The target declines the %s digest.",
			 connection->digests & ~pdu.digests & PDU_HEADER_DIGEST ? "header"
										: "data");
	} else {
		connection->data_alignment = (pdu.alignment + 1) * 4;
		connection->max_h2c_bytes = pdu.limit;
		connection->established = true;
	}
}

static void on_terminate(struct tcp_connection *connection, const uint8_t *bytes)
{
	struct pdu_terminate pdu;

	memcpy(&pdu, bytes, sizeof(pdu));
	tcp_fail(connection, EPROTO, "The target ended the connection, with the fatal error %#x.",
		 pdu.error);
}

static void on_response(struct tcp_connection *connection, const uint8_t *bytes)
{
	struct tcp_command *command;
	struct pdu_response pdu;

	memcpy(&pdu, bytes, sizeof(pdu));
	command = find_command(connection, pdu.completion.id);
	if (command)
		complete(connection, command, &pdu.completion);
}

/* Data moves in order, with no gap and no overlap, so a count of bytes shows that all has moved. */
static struct tcp_command *find_transfer(struct tcp_connection *connection,
					 const struct pdu_transfer *pdu, bool reads)
{
	struct tcp_command *command = find_command(connection, pdu->command_id);

	if (command && unlikely(command->reads != reads || pdu->offset != command->moved ||
				pdu->bytes == 0 || pdu->bytes > command->bytes - command->moved)) {
		reject(connection, PDU_OUT_OF_RANGE,
		       "a PDU for data that is not the next of its command");
		return NULL;
	}
	return command;
}

static void on_r2t(struct tcp_connection *connection, const uint8_t *bytes)
{
	struct tcp_command *command;
	struct pdu_transfer pdu;

	memcpy(&pdu, bytes, sizeof(pdu));
	command = find_transfer(connection, &pdu, false);
	if (!command)
		return;
	command->solicited += pdu.bytes;
	command->tag = pdu.tag;
	tcp_enqueue_data(connection, command);
}

static void on_data(struct tcp_connection *connection, const uint8_t *bytes)
{
	struct tcp_receiver *receiver = &connection->receiver;
	struct pdu_transfer pdu;

	memcpy(&pdu, bytes, sizeof(pdu));
	if (unlikely((pdu.header.flags ^ connection->digests) & PDU_DATA_DIGEST ||
		     (pdu.header.flags & (PDU_SUCCESS | PDU_LAST)) == PDU_SUCCESS ||
		     pdu.header.total_bytes !=
			     (uint64_t)pdu.header.data_offset + pdu.bytes +
				     tcp_digest_bytes(connection, PDU_DATA_DIGEST))) {
		reject(connection, PDU_INVALID_FIELD, "a C2HData with wrong flags or lengths");
		return;
	}
	receiver->command = find_transfer(connection, &pdu, true);
	receiver->data_left = pdu.bytes;
	receiver->digest = 0;
	receiver->succeeds = pdu.header.flags & PDU_SUCCESS;
}

/* How many bytes come before the PDU's data; 0 if we cannot take such a PDU now. */
static size_t measure_header(const struct tcp_connection *connection,
			     const struct pdu_header *header)
{
	size_t bytes =
		sizeof(struct pdu_transfer) + tcp_digest_bytes(connection, PDU_HEADER_DIGEST);

	if (unlikely(header->type == PDU_C2H_TERM_REQ))
		return sizeof(struct pdu_terminate);
	if (unlikely(!connection->established)) {
		bytes = sizeof(struct pdu_initialize);
		return header->type == PDU_IC_RESP && header->header_bytes == bytes &&
				       header->total_bytes == bytes && !tcp_has_unsent(connection)
			       ? bytes
			       : 0;
	}
	if (header->header_bytes != sizeof(struct pdu_transfer) ||
	    (header->flags ^ connection->digests) & PDU_HEADER_DIGEST)
		return 0;
	if (header->type == PDU_C2H_DATA)
		return header->data_offset >= bytes ? header->data_offset : 0;
	if (header->type == PDU_CAPSULE_RESP || header->type == PDU_R2T)
		return header->total_bytes == bytes ? bytes : 0;
	return 0;
}

static bool is_intact(const struct tcp_connection *connection, const uint8_t *header, size_t bytes)
{
	return !(connection->digests & PDU_HEADER_DIGEST) ||
	       !memcmp(header + bytes, &(uint32_t){ pdu_digest(0, header, bytes) },
		       PDU_DIGEST_BYTES);
}

static size_t take_header(struct tcp_connection *connection, const uint8_t *data, size_t available)
{
	struct pdu_header header;
	size_t bytes;

	if (available < sizeof(header))
		return 0;
	memcpy(&header, data, sizeof(header));
	bytes = measure_header(connection, &header);
	if (available < bytes)
		return 0;
	if (unlikely(!bytes))
		reject(connection, PDU_INVALID_FIELD, "a malformed or unexpected PDU");
	else if (unlikely(header.type == PDU_C2H_TERM_REQ))
		on_terminate(connection, data);
	else if (unlikely(header.type == PDU_IC_RESP))
		on_initialize(connection, data);
	else if (unlikely(!is_intact(connection, data, header.header_bytes)))
		reject(connection, PDU_BAD_HEADER_DIGEST, "a header with a wrong digest");
	else if (header.type == PDU_C2H_DATA)
		on_data(connection, data);
	else if (header.type == PDU_CAPSULE_RESP)
		on_response(connection, data);
	else
		on_r2t(connection, data);
	return bytes;
}

/* ---- The stream ---- */

static void parse(struct tcp_connection *connection, size_t available)
{
	struct tcp_receiver *receiver = &connection->receiver;
	const uint8_t *next = receiver->buffer;

	for (size_t used = 1; used && available && !connection->failed;) {
		if (!receiver->command)
			used = take_header(connection, next, available);
		else if (receiver->data_left)
			used = take_data(connection, next, available);
		else
			used = take_digest(connection, next, available);
		next += used;
		available -= used;
	}
	if (available)
		memmove(receiver->buffer, next, available);
	receiver->held = available;
}

/* Lists where the rest of the present PDU's data belongs, as far as there is room for that. */
static uint32_t list_destination(const struct tcp_receiver *receiver, struct msghdr *message)
{
	struct io_cursor cursor = receiver->command->cursor;
	uint32_t bytes = 0;

	while (bytes < receiver->data_left && message->msg_iovlen < DIRECT_SEGMENTS) {
		struct iovec piece = io_cursor_next(&cursor, receiver->data_left - bytes);

		message->msg_iov[message->msg_iovlen++] = piece;
		bytes += piece.iov_len;
	}
	return bytes;
}

/* Makes one system call, and returns how many bytes came. Sets `more` if that was all it asked. */
static size_t receive_once(struct tcp_connection *connection, bool *more)
{
	struct tcp_receiver *receiver = &connection->receiver;
	bool can_be_direct = !(connection->digests & PDU_DATA_DIGEST);
	struct iovec segments[DIRECT_SEGMENTS + 1];
	struct msghdr message = { .msg_iov = segments };
	size_t direct = 0, buffered = 0;
	long bytes;

	if (can_be_direct && receiver->command)
		direct = list_destination(receiver, &message);
	if (!direct || direct == receiver->data_left) {
		buffered = can_be_direct && receiver->large_reads
				   ? HEADERS_BYTES
				   : TCP_BATCH_BYTES - receiver->held;
		segments[message.msg_iovlen++] =
			(struct iovec){ receiver->buffer + receiver->held, buffered };
	}
	bytes = syscall(SYS_recvmsg, connection->fd, &message, 0);
	*more = bytes == (long)(direct + buffered);
	if (bytes <= 0) {
		if (bytes == 0)
			tcp_fail(connection, ECONNRESET, "The target closed the connection.");
		else if (errno != EAGAIN)
			tcp_note_errno(connection, segments, message.msg_iovlen);
		return 0;
	}
	direct = MIN(direct, (size_t)bytes);
	if (direct) {
		io_cursor_skip(&receiver->command->cursor, direct);
		count_data(connection, direct);
	}
	parse(connection, receiver->held + bytes - direct);
	return bytes;
}

bool tcp_receive(struct tcp_connection *connection)
{
	size_t bytes = 0;

	for (bool more = true; more && bytes < TCP_BATCH_BYTES && !connection->failed;)
		bytes += receive_once(connection, &more);
	return bytes;
}
