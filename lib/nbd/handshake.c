/* The fixed newstyle handshake. A socket has one export, whose name is empty. */
#include <string.h>

#include "export.h"

#define MAX_OPTION_BYTES	  (64 * KiB)
#define EXPORT_NAME_PADDING_BYTES 124

enum next_step {
	NEXT_OPTION,
	TRANSMIT,
	DISCONNECT,
};

struct option {
	struct nbd_connection *connection;
	uint32_t type;
	const uint8_t *data; /* what has not been parsed yet */
	uint32_t bytes;
	bool too_short;
};

struct string {
	const uint8_t *text;
	uint32_t bytes;
};

static const char *const context_names[NBD_CONTEXT_COUNT] = {
	[NBD_CONTEXT_ALLOCATION] = "base:allocation",
	/* In QEMU's namespace, which is the one that backup programs know. */
	[NBD_CONTEXT_CHANGES] = "qemu:dirty-bitmap:changes",
};

/* ---- Parsing. Past the end, everything reads as empty or 0. ---- */

static struct string take(struct option *option, uint32_t bytes)
{
	struct string taken = { option->data, bytes <= option->bytes ? bytes : 0 };

	option->too_short |= taken.bytes != bytes;
	option->data += taken.bytes;
	option->bytes -= taken.bytes;
	return taken;
}

static uint32_t take_number(struct option *option, uint32_t bytes)
{
	struct string field = take(option, bytes);
	uint32_t number = 0;

	for (unsigned i = 0; i < field.bytes; i++)
		number = number << 8 | field.text[i];
	return number;
}

static struct string take_string(struct option *option)
{
	return take(option, take_number(option, sizeof(uint32_t)));
}

/* ---- Replies. If one cannot be sent, the next option is not read. ---- */

static void reply(const struct option *option, uint32_t type, struct iovec head, struct iovec tail)
{
	struct nbd_option_reply header = { htobe64(NBD_OPTION_REPLY_MAGIC), htobe32(option->type),
					   htobe32(type), htobe32(head.iov_len + tail.iov_len) };

	nbd_send(option->connection, (struct iovec[]){ { &header, sizeof(header) }, head, tail },
		 3);
}

static struct iovec part_of_text(const char *text)
{
	return (struct iovec){ (void *)text, strlen(text) };
}

static enum next_step conclude(const struct option *option, uint32_t type, const char *message)
{
	reply(option, type, part_of_text(message), part_of_text(""));
	return NEXT_OPTION;
}

static enum next_step acknowledge(const struct option *option)
{
	return conclude(option, NBD_REP_ACK, "");
}

/* Call it once all is parsed. If it returns true, it has replied. */
static bool is_refused(const struct option *option, uint32_t export_name_bytes)
{
	if (option->too_short || option->bytes)
		conclude(option, NBD_REP_ERR_INVALID,
			 "The option's length does not fit its content.");
	else if (export_name_bytes)
		conclude(option, NBD_REP_ERR_UNKNOWN,
			 "The export on this socket has no name. Leave the name out.");
	else
		return false;
	return true;
}

/* ---- Options ---- */

static struct nbd_size_and_flags size_and_flags(const struct nbd_export *export)
{
	return (struct nbd_size_and_flags){ htobe64(export->bytes), htobe16(export->flags) };
}

/* The old way to end the handshake, which has no error reply. */
static enum next_step choose_by_name(const struct option *option, uint32_t client_flags)
{
	struct nbd_size_and_flags answer = size_and_flags(option->connection->export);
	uint8_t padding[EXPORT_NAME_PADDING_BYTES] = { 0 };
	struct iovec parts[] = { { &answer, sizeof(answer) },
				 { padding, client_flags & NBD_NO_ZEROES ? 0 : sizeof(padding) } };

	return !option->bytes && nbd_send(option->connection, parts, 2) ? TRANSMIT : DISCONNECT;
}

static enum next_step list_exports(const struct option *option)
{
	uint32_t name_bytes = 0;

	if (is_refused(option, 0))
		return NEXT_OPTION;
	reply(option, NBD_REP_SERVER, (struct iovec){ &name_bytes, sizeof(name_bytes) },
	      part_of_text(""));
	return acknowledge(option);
}

static void send_info(const struct option *option, enum nbd_info_type type, void *info,
		      size_t bytes)
{
	uint16_t head = htobe16(type);

	reply(option, NBD_REP_INFO, (struct iovec){ &head, sizeof(head) },
	      (struct iovec){ info, bytes });
}

static enum next_step describe_export(struct option *option)
{
	const struct nbd_export *export = option->connection->export;
	struct nbd_size_and_flags basics = size_and_flags(export);
	struct nbd_block_sizes sizes = { htobe32(1), htobe32(export->preferred_bytes),
					 htobe32(NBD_MAX_PAYLOAD_BYTES) };
	struct string name = take_string(option);

	/* What the client asks for does not matter: it is told all that there is. */
	take(option, take_number(option, sizeof(uint16_t)) * sizeof(uint16_t));
	if (is_refused(option, name.bytes))
		return NEXT_OPTION;
	send_info(option, NBD_INFO_EXPORT, &basics, sizeof(basics));
	send_info(option, NBD_INFO_BLOCK_SIZE, &sizes, sizeof(sizes));
	acknowledge(option);
	return option->type == NBD_OPT_GO ? TRANSMIT : NEXT_OPTION;
}

static enum next_step agree_on_structured_replies(const struct option *option)
{
	if (is_refused(option, 0))
		return NEXT_OPTION;
	option->connection->structured = true;
	return acknowledge(option);
}

/* When listing, a query that ends with a colon matches every name that begins with it. */
static unsigned match_contexts(struct string query, bool listing)
{
	bool is_prefix = listing && query.bytes && query.text[query.bytes - 1] == ':';
	unsigned matched = 0;

	for (enum nbd_context context = 0; context < NBD_CONTEXT_COUNT; context++) {
		size_t length = strlen(context_names[context]);

		if ((is_prefix ? query.bytes <= length : query.bytes == length) &&
		    !memcmp(query.text, context_names[context], query.bytes))
			matched |= BIT(context);
	}
	return matched;
}

static void send_contexts(const struct option *option, unsigned contexts, bool listing)
{
	for (enum nbd_context context = 0; context < NBD_CONTEXT_COUNT; context++) {
		uint32_t id = htobe32(listing ? 0 : context);

		if (contexts & BIT(context))
			reply(option, NBD_REP_META_CONTEXT, (struct iovec){ &id, sizeof(id) },
			      part_of_text(context_names[context]));
	}
}

static enum next_step find_contexts(struct option *option)
{
	struct nbd_connection *connection = option->connection;
	bool listing = option->type == NBD_OPT_LIST_META_CONTEXT;
	unsigned offered = BIT(NBD_CONTEXT_ALLOCATION) |
			   (connection->export->since ? BIT(NBD_CONTEXT_CHANGES) : 0);
	struct string name = take_string(option);
	uint32_t queries = take_number(option, sizeof(uint32_t));
	unsigned found = listing && !queries ? offered : 0;

	for (; queries && !option->too_short; queries--)
		found |= match_contexts(take_string(option), listing) & offered;
	if (!listing)
		connection->contexts = 0; /* even if this fails */
	if (is_refused(option, name.bytes))
		return NEXT_OPTION;
	if (!listing && !connection->structured)
		return conclude(option, NBD_REP_ERR_INVALID, "Ask for structured replies first.");
	if (!listing)
		connection->contexts = found;
	send_contexts(option, found, listing);
	return acknowledge(option);
}

static enum next_step answer(struct option *option, uint32_t client_flags)
{
	switch (option->type) {
	case NBD_OPT_EXPORT_NAME:
		return choose_by_name(option, client_flags);
	case NBD_OPT_ABORT:
		acknowledge(option);
		return DISCONNECT;
	case NBD_OPT_LIST:
		return list_exports(option);
	case NBD_OPT_INFO:
	case NBD_OPT_GO:
		return describe_export(option);
	case NBD_OPT_STRUCTURED_REPLY:
		return agree_on_structured_replies(option);
	case NBD_OPT_LIST_META_CONTEXT:
	case NBD_OPT_SET_META_CONTEXT:
		return find_contexts(option);
	default:
		return conclude(option, NBD_REP_ERR_UNSUP, "vscsid does not have this option.");
	}
}

static enum next_step serve_option(struct nbd_connection *connection, uint32_t client_flags)
{
	uint8_t data[MAX_OPTION_BYTES];
	struct nbd_option_header header;
	struct option option;

	if (!nbd_receive(connection, &header, sizeof(header)) ||
	    be64toh(header.magic) != NBD_OPTION_MAGIC)
		return DISCONNECT;
	option = (struct option){ connection, be32toh(header.option), data,
				  .bytes = be32toh(header.bytes) };
	if (option.bytes > sizeof(data)) {
		if (option.type != NBD_OPT_EXPORT_NAME)
			conclude(&option, NBD_REP_ERR_TOO_BIG,
				 "An option may have at most 64 KiB.");
		return DISCONNECT;
	}
	return nbd_receive(connection, data, option.bytes) ? answer(&option, client_flags)
							   : DISCONNECT;
}

bool nbd_handshake(struct nbd_connection *connection)
{
	const uint32_t offered = NBD_FIXED_NEWSTYLE | NBD_NO_ZEROES;
	struct nbd_greeting greeting = { htobe64(NBD_GREETING_MAGIC), htobe64(NBD_OPTION_MAGIC),
					 htobe16(offered) };
	enum next_step step = NEXT_OPTION;
	uint32_t client_flags;

	if (!nbd_send(connection, &(struct iovec){ &greeting, sizeof(greeting) }, 1) ||
	    !nbd_receive(connection, &client_flags, sizeof(client_flags)) ||
	    be32toh(client_flags) & ~offered)
		return false;
	while (step == NEXT_OPTION && !connection->broken)
		step = serve_option(connection, be32toh(client_flags));
	return step == TRANSMIT;
}
