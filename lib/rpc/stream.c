/* Cuts a client's bytes into requests, under a cap on the memory that they may take. */
#include <ctype.h>
#include <malloc.h>

#include "private.h"

#define MAX_REQUEST_BYTES (16 * MiB)
#define OWN_MEMORY_BYTES  (64 * KiB) /* for each client, so that no other can starve it */
#define POOL_BYTES	  (96 * MiB) /* for larger requests, of all clients together */

static _Atomic size_t pool_used_bytes;

/*
 * Rather more than json-c allocates for this text. Strings are not told apart, so one that holds a
 * configuration also pays for being parsed in its turn.
 */
static size_t memory_to_parse(const char *text, size_t bytes)
{
	size_t memory = 3 * bytes;

	for (size_t i = 0; i < bytes; i++)
		memory += text[i] == '{' ? 900 : text[i] == '[' ? 400 : text[i] == ',' ? 192 : 0;
	return memory;
}

static size_t share_of_pool(const struct rpc_stream *stream)
{
	return stream->memory_bytes - MIN(stream->memory_bytes, OWN_MEMORY_BYTES);
}

static bool charge(struct rpc_stream *stream, const char *text, size_t bytes)
{
	size_t before = share_of_pool(stream), more;

	stream->request_bytes += bytes;
	stream->memory_bytes += memory_to_parse(text, bytes);
	more = share_of_pool(stream) - before;
	return (more == 0 || atomic_fetch_add(&pool_used_bytes, more) + more <= POOL_BYTES) &&
	       stream->request_bytes <= MAX_REQUEST_BYTES;
}

static void begin_request(struct rpc_stream *stream)
{
	stream->parser = json_tokener_new_ex(RPC_MAX_DEPTH);
	stream->started_ns = monotonic_ns();
}

static void end_request(struct rpc_stream *stream)
{
	rpc_parser_free(stream->parser);
	if (stream->memory_bytes > MiB)
		malloc_trim(0);
	atomic_fetch_sub(&pool_used_bytes, share_of_pool(stream));
	stream->parser = NULL;
	stream->request_bytes = stream->memory_bytes = 0;
}

/*
 * When strict, json-c 0.18 takes bytes above 127 for control characters. So it gets them in runs of
 * their own, in which there is nothing else to be strict about. Returns the next run's length.
 */
static size_t begin_run(struct rpc_stream *stream, const char *text, size_t bytes)
{
	int flags = JSON_TOKENER_VALIDATE_UTF8 | JSON_TOKENER_ALLOW_TRAILING_CHARS;
	bool ascii = isascii(*text);
	size_t length = 1;

	while (length < bytes && isascii(text[length]) == ascii)
		length++;
	json_tokener_set_flags(stream->parser, ascii ? flags | JSON_TOKENER_STRICT : flags);
	return length;
}

/* Returns how many bytes belong to the current request, or 0 if the conversation is over. */
static size_t continue_request(struct rpc_stream *stream, const char *text, size_t bytes)
{
	json_object *message = rpc_parse(stream->parser, text, bytes);
	enum json_tokener_error status = json_tokener_get_error(stream->parser);
	size_t used = json_tokener_get_parse_end(stream->parser);
	struct error error;
	bool alive = false;

	if (!charge(stream, text, used)) {
		rpc_refuse(stream, RPC_INVALID_REQUEST,
			   "The request is too large: the limits are 16 MiB of text, and 96 MiB of "
			   "memory for all requests at once. Send it in parts.");
	} else if (status == json_tokener_continue) {
		return bytes;
	} else if (status == json_tokener_success) {
		alive = rpc_answer(stream, message);
	} else {
		error_set(&error, "The request is not valid JSON at byte %zu: %s.",
			  stream->request_bytes, json_tokener_error_desc(status));
		rpc_refuse(stream, RPC_PARSE_ERROR, error.text);
	}
	json_object_put(message);
	end_request(stream);
	return alive ? used : 0;
}

bool rpc_stream_feed(struct rpc_stream *stream, const char *text, size_t bytes)
{
	for (size_t done = 0, used; done < bytes; done += used) {
		used = 1;
		if (!stream->parser && isspace((unsigned char)text[done]))
			continue;
		if (!stream->parser)
			begin_request(stream);
		used = continue_request(stream, text + done,
					begin_run(stream, text + done, bytes - done));
		if (used == 0)
			return false;
	}
	return true;
}

void rpc_stream_end(struct rpc_stream *stream)
{
	json_object_put(stream->notes);
	if (!stream->parser)
		return;
	end_request(stream);
	rpc_refuse(stream, RPC_PARSE_ERROR,
		   "Only part of the request arrived. Send the whole of it without a pause.");
}
