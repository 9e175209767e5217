/* The receiver: reads commands, checks them, and splits them into requests. */
#include "export.h"

struct refusal {
	enum nbd_error error;
	const char *cause;
};

/* ---- Checking ---- */

static const struct command_rule {
	bool known, changes_data;
	uint16_t needed_export_flag;
	uint16_t flags; /* besides FUA, which any command may have */
} rules[] = {
	[NBD_COMMAND_READ] = { .known = true },
	[NBD_COMMAND_WRITE] = { .known = true, .changes_data = true },
	[NBD_COMMAND_FLUSH] = { .known = true, .needed_export_flag = NBD_SEND_FLUSH },
	[NBD_COMMAND_TRIM] = { .known = true,
			       .changes_data = true,
			       .needed_export_flag = NBD_SEND_TRIM },
	[NBD_COMMAND_WRITE_ZEROES] = { .known = true,
				       .changes_data = true,
				       .flags = NBD_NO_HOLE | NBD_FAST_ZERO },
	[NBD_COMMAND_BLOCK_STATUS] = { .known = true, .flags = NBD_REQ_ONE },
};

static struct refusal check_range(const struct nbd_export *export,
				  const struct nbd_command *command)
{
	bool writes =
		command->type == NBD_COMMAND_WRITE || command->type == NBD_COMMAND_WRITE_ZEROES;
	uint64_t export_bytes = export->bytes;

	if (!command->bytes)
		return (struct refusal){ NBD_EINVAL, "its length is 0" };
	if (command->offset > export_bytes || command->bytes > export_bytes - command->offset)
		return (struct refusal){ writes ? NBD_ENOSPC : NBD_EINVAL,
					 "it goes past the end of the export" };
	if (command->type == NBD_COMMAND_READ && command->bytes > NBD_MAX_PAYLOAD_BYTES)
		return (struct refusal){ NBD_EINVAL, "it is longer than 32 MiB" };
	if (command->flags & NBD_FAST_ZERO &&
	    (command->flags & NBD_NO_HOLE || !export->unmap_zeroes))
		return (struct refusal){ NBD_ENOTSUP, "the zeroes might have to be written out" };
	return (struct refusal){ NBD_OK, NULL };
}

static struct refusal check(const struct nbd_connection *connection,
			    const struct nbd_command *command)
{
	const struct nbd_export *export = connection->export;
	struct command_rule rule = { .known = false };

	if (command->type < ARRAY_SIZE(rules))
		rule = rules[command->type];
	if (rule.changes_data && export->flags & NBD_READ_ONLY)
		return (struct refusal){ NBD_EPERM, "the export is read-only" };
	if (!rule.known || rule.needed_export_flag & ~export->flags)
		return (struct refusal){ NBD_EINVAL, "the export does not offer that command" };
	if (command->flags & ~(rule.flags | NBD_FUA))
		return (struct refusal){ NBD_EINVAL, "it has a flag that does not apply to it" };
	if (command->type == NBD_COMMAND_BLOCK_STATUS && !connection->contexts)
		return (struct refusal){ NBD_EINVAL, "no metadata context has been chosen" };
	return command->type == NBD_COMMAND_FLUSH ? (struct refusal){ NBD_OK, NULL }
						  : check_range(export, command);
}

/* ---- Requests ---- */

/* Waits for the next in the ring, and makes it stand for the whole command. */
static struct nbd_io_request *take_request(struct nbd_connection *connection,
					   const struct nbd_command *command)
{
	struct nbd_io_request *request =
		&connection->requests[connection->next_request++ % NBD_REQUESTS];

	TEMP_FAILURE_RETRY(sem_wait(&connection->free_requests));
	request->type = command->type;
	request->flags = command->flags;
	request->cookie = command->cookie;
	request->offset = command->offset;
	request->bytes = command->bytes;
	request->last = true;
	request->error = NBD_OK;
	return request;
}

/* Passes a request straight to the sender. */
static void skip_device(struct nbd_io_request *request, struct refusal refusal)
{
	request->error = refusal.error;
	request->cause = refusal.cause;
	sem_post(&request->done);
}

/* A change to part of a block gets a request of its own, as that block must be read first. */
static uint32_t first_request_bytes(const struct nbd_command *command, uint32_t block_size)
{
	uint32_t into_block = command->offset % block_size;
	uint32_t whole_bytes = command->bytes - command->bytes % block_size;

	if (command->type == NBD_COMMAND_READ)
		return MIN(command->bytes, NBD_BUFFER_BYTES - into_block);
	if (into_block || !whole_bytes)
		return MIN(command->bytes, block_size - into_block);
	return command->type == NBD_COMMAND_WRITE ? MIN(whole_bytes, NBD_BUFFER_BYTES)
						  : whole_bytes;
}

/* False if the client has gone. A command that is refused must still have its payload read. */
static bool start_request(struct nbd_io_request *request, struct refusal refusal)
{
	struct nbd_connection *connection = request->connection;
	uint32_t block_size = connection->export->block_size;

	if (request->type == NBD_COMMAND_WRITE &&
	    !nbd_receive(connection, request->buffer + request->offset % block_size,
			 request->bytes)) {
		request->last = true;
		skip_device(request, (struct refusal){ NBD_EINVAL, "its data is incomplete" });
		return false;
	}
	/* A trim is a hint, so it can leave parts of blocks alone. */
	if (refusal.error || (request->type == NBD_COMMAND_TRIM && request->bytes < block_size) ||
	    (request->type == NBD_COMMAND_READ && connection->broken))
		skip_device(request, refusal);
	else
		nbd_queue_submit(request);
	return true;
}

static bool start_range(struct nbd_connection *connection, struct nbd_command rest,
			struct refusal refusal)
{
	bool connected = true;

	do {
		struct nbd_io_request *request = take_request(connection, &rest);

		request->bytes = first_request_bytes(&rest, connection->export->block_size);
		rest.offset += request->bytes;
		rest.bytes -= request->bytes;
		request->last = !rest.bytes;
		connected = start_request(request, refusal);
	} while (connected && rest.bytes);
	return connected;
}

static void start_block_status(struct nbd_connection *connection, const struct nbd_command *command)
{
	for (unsigned left = connection->contexts; left;) {
		struct nbd_io_request *request = take_request(connection, command);

		request->context = __builtin_ctz(left);
		left &= left - 1;
		request->last = !left;
		nbd_queue_submit(request);
	}
}

static bool start_command(struct nbd_connection *connection, const struct nbd_command *command)
{
	struct refusal refusal = check(connection, command);

	if (refusal.error && command->type != NBD_COMMAND_WRITE)
		skip_device(take_request(connection, command), refusal);
	else if (command->type == NBD_COMMAND_FLUSH)
		nbd_queue_submit(take_request(connection, command));
	else if (command->type == NBD_COMMAND_BLOCK_STATUS)
		start_block_status(connection, command);
	else
		return start_range(connection, *command, refusal);
	return true;
}

/* ---- Reading ---- */

/* Gives it in the host's byte order. False if the connection is to end. */
static bool receive_command(struct nbd_connection *connection, struct nbd_command *command)
{
	const char *path = connection->export->path;

	if (connection->export->stopping || !nbd_receive(connection, command, sizeof(*command)))
		return false;
	command->flags = be16toh(command->flags);
	command->type = be16toh(command->type);
	command->offset = be64toh(command->offset);
	command->bytes = be32toh(command->bytes);
	if (be32toh(command->magic) != NBD_COMMAND_MAGIC)
		log_warning("%s: a client is dropped, as it sent what is not an NBD command", path);
	else if (command->type == NBD_COMMAND_WRITE && command->bytes > NBD_MAX_PAYLOAD_BYTES)
		log_warning("%s: a client is dropped, as it sent a write of over 32 MiB", path);
	else
		return command->type != NBD_COMMAND_DISC;
	return false;
}

void nbd_receive_commands(struct nbd_connection *connection)
{
	struct nbd_command command;

	while (receive_command(connection, &command) && start_command(connection, &command))
		;
	/* The sender ends when it comes to this. */
	sem_post(
		&take_request(connection, &(struct nbd_command){ .type = NBD_COMMAND_DISC })->done);
}
