/* Bytes from an RPC client, in pieces, and as a configuration file. Every reply must be JSON. */
#include <stdlib.h>
#include <string.h>

#include "rpc/private.h"

static const char declarations[] =
	"{'methods': [{'name': 'echo', 'params': ["
	"{'name': 'b', 'type': 'boolean', 'only': false},"
	"{'name': 'c', 'type': 'string', 'choices': ['x', 'y']},"
	"{'name': 'd', 'type': 'devices'},"
	"{'name': 'i', 'type': 'int32', 'min': -1, 'max': 255},"
	"{'name': 'n', 'type': 'uint64', 'ignored': true},"
	"{'name': 'o', 'type': 'object', 'ignored': true},"
	"{'name': 's', 'type': 'string', 'required': true, 'help': 'Text.'},"
	"{'name': 'u', 'type': 'uuid'}]}]}";

static struct printbuf *replies;

static int echo(struct rpc_call *call)
{
	int64_t number = rpc_number(call->params, "i");

	if (!rpc_string(call->params, "s") || number < -1 || number > 255 ||
	    rpc_bool(call->params, "b") || rpc_member(call->params, "n"))
		abort(); /* the declaration forbids these */
	call->result = json_object_new_object();
	rpc_add_copies(call->result, call->params);
	return number < 0 ? fail(&call->error, ENODEV, "%s", rpc_string(call->params, "s")) : 0;
}

static const struct rpc_handler handlers[] = { { "echo", echo } };
RPC_REGISTER(handlers)

static bool collect(struct rpc_stream *stream, const char *text, size_t bytes)
{
	printbuf_memappend(replies, text, bytes);
	if (text[bytes - 1] == '\n') {
		json_object *reply = json_tokener_parse(replies->buf);

		if (!reply || strchr(replies->buf, '\n') != replies->buf + replies->bpos - 1)
			abort();
		json_object_put(reply);
		printbuf_reset(replies);
	}
	return true;
}

static void converse(const char *text, size_t bytes, size_t piece_bytes)
{
	struct rpc_stream stream = { .send = collect };

	for (size_t done = 0, whole; done < bytes; done += whole) {
		whole = rpc_whole_characters(text + done, MIN(piece_bytes, bytes - done));
		if (whole == 0 || !rpc_stream_feed(&stream, text + done, whole))
			break;
	}
	rpc_stream_end(&stream);
	if (replies->bpos)
		abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	const char *text = (const char *)data;
	struct error error;
	char *request;

	if (!replies) {
		replies = printbuf_new();
		if (rpc_declare(declarations, &error))
			abort();
	}
	if (size == 0)
		return 0;
	converse(text, size, 4 + size % 61);
	json_object_put(rpc_parse_document(text, size, &error));

	/* json-c gives the fuzzer no coverage to steer by, so help it past the envelope. */
	request = xasprintf("[{\"id\":1,\"method\":\"echo\",\"params\":{\"s\":\"\",\"%c\":%.*s}}]",
			    text[0], (int)size - 1, size > 1 ? text + 1 : "");
	converse(request, strlen(request), 4096);
	free(request);
	return 0;
}
