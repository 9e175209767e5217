/* The sender: answers commands in the order in which they came. */
#include <string.h>
#include <sys/socket.h>

#include "export.h"

struct sender {
	struct nbd_connection *connection;
	unsigned next;	  /* the oldest request that is in use */
	unsigned ended;	  /* how many from there on are known to have their results */
	bool header_sent; /* of this command's simple reply */
	/* This command's first failure. */
	enum nbd_error error;
	const char *cause;
};

static struct nbd_io_request *await_result(struct sender *sender, unsigned ahead)
{
	struct nbd_io_request *request =
		&sender->connection->requests[(sender->next + ahead) % NBD_REQUESTS];

	if (ahead == sender->ended) {
		TEMP_FAILURE_RETRY(sem_wait(&request->done));
		sender->ended++;
	}
	if (request->error && !sender->error) {
		sender->error = request->error;
		sender->cause = request->cause;
	}
	return request;
}

static struct iovec data_of(const struct nbd_io_request *request)
{
	uint32_t into_block = request->offset % request->connection->export->block_size;

	return (struct iovec){ request->buffer + into_block, request->bytes };
}

/* ---- Simple replies ---- */

static void send_simple(struct sender *sender, const struct nbd_io_request *request,
			struct iovec data)
{
	struct nbd_simple_reply header = { htobe32(NBD_SIMPLE_REPLY_MAGIC), htobe32(sender->error),
					   request->cookie };

	nbd_send(sender->connection,
		 (struct iovec[]){ { &header, sender->header_sent ? 0 : sizeof(header) }, data },
		 2);
	sender->header_sent = true;
}

/*
 * The header comes first and has the error, so it waits for as much of the read as the buffers
 * hold. After that, the protocol's only way to report a failure is to disconnect.
 */
static void answer_simple_read(struct sender *sender, const struct nbd_io_request *request)
{
	struct nbd_connection *connection = sender->connection;

	for (unsigned i = 0; !sender->header_sent && i < NBD_REQUESTS; i++)
		if (await_result(sender, i)->last)
			break;
	if (!sender->error) {
		send_simple(sender, request, data_of(request));
	} else if (sender->header_sent) {
		connection->broken = true;
		shutdown(connection->fd, SHUT_RDWR);
	} else if (request->last) {
		send_simple(sender, request, (struct iovec){ 0 });
	}
}

/* ---- Structured replies ---- */

static void send_chunk(const struct nbd_io_request *request, enum nbd_chunk_type type,
		       struct iovec head, struct iovec tail)
{
	struct nbd_chunk header = { htobe32(NBD_CHUNK_MAGIC),
				    htobe16(request->last ? NBD_CHUNK_DONE : 0), htobe16(type),
				    request->cookie, htobe32(head.iov_len + tail.iov_len) };

	nbd_send(request->connection, (struct iovec[]){ { &header, sizeof(header) }, head, tail },
		 3);
}

static void send_error(const struct sender *sender, const struct nbd_io_request *request)
{
	size_t length = strlen(sender->cause);
	struct NBD_PACKED {
		uint32_t error;
		uint16_t message_bytes;
	} head = { htobe32(sender->error), htobe16(length) };

	send_chunk(request, NBD_CHUNK_ERROR, (struct iovec){ &head, sizeof(head) },
		   (struct iovec){ (void *)sender->cause, length });
}

static void send_data(const struct nbd_io_request *request)
{
	uint64_t offset = htobe64(request->offset);
	uint32_t hole_bytes = htobe32(request->bytes);
	struct iovec head = { &offset, sizeof(offset) }, data = data_of(request);

	if (is_zero(data.iov_base, data.iov_len))
		send_chunk(request, NBD_CHUNK_HOLE, head,
			   (struct iovec){ &hole_bytes, sizeof(hole_bytes) });
	else
		send_chunk(request, NBD_CHUNK_DATA, head, data);
}

static void send_block_status(const struct nbd_io_request *request)
{
	uint32_t id = htobe32(request->context);

	send_chunk(request, NBD_CHUNK_BLOCK_STATUS, (struct iovec){ &id, sizeof(id) },
		   (struct iovec){ request->buffer,
				   request->descriptor_count * sizeof(struct nbd_descriptor) });
}

/* ---- The loop ---- */

static void answer(struct sender *sender, const struct nbd_io_request *request)
{
	bool structured = sender->connection->structured;

	if (request->type == NBD_COMMAND_READ && !structured) {
		answer_simple_read(sender, request);
	} else if (sender->error && structured) {
		if (request->last)
			send_error(sender, request);
	} else if (request->type == NBD_COMMAND_READ) {
		send_data(request);
	} else if (request->type == NBD_COMMAND_BLOCK_STATUS && structured) {
		send_block_status(request);
	} else if (request->last) {
		send_simple(sender, request, (struct iovec){ 0 });
	}
}

void nbd_send_replies(struct nbd_connection *connection)
{
	struct sender sender = { .connection = connection };
	const struct nbd_io_request *request;

	while ((request = await_result(&sender, 0))->type != NBD_COMMAND_DISC) {
		answer(&sender, request);
		if (request->last) {
			sender.header_sent = false;
			sender.error = NBD_OK;
		}
		sender.next++;
		sender.ended--;
		sem_post(&connection->free_requests);
	}
}
