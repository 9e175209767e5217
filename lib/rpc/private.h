/* From bytes to requests to replies, with no socket in sight. */
#pragma once

#include "vscsi/rpc.h"

#define RPC_MAX_DEPTH 32

/* The length of `text` without a last UTF-8 character that is cut short. */
size_t rpc_whole_characters(const char *text, size_t bytes);

bool rpc_is_c_string(json_object *value); /* a string with no NUL in it */

/* A value as JSON on one line. It lasts as long as the value. */
const char *rpc_text(json_object *value);

/* As json-c's own, but the parser and every string are wiped as they are freed. */
json_object *rpc_parse(json_tokener *parser, const char *text, size_t bytes);
void rpc_parser_free(json_tokener *parser);
json_object *rpc_copy(json_object *value); /* may be NULL */

int rpc_check_params(json_object *declaration, struct rpc_call *call);

/* One client's conversation. Zero it, then set `send`, and if wanted `run` and `commit`. */
struct rpc_stream {
	/* False if the client is gone. */
	bool (*send)(struct rpc_stream *stream, const char *text, size_t bytes);
	rpc_run_fn *run;
	rpc_commit_fn *commit;

	json_object *notes;
	json_tokener *parser; /* of the request that is arriving; NULL between requests */
	uint64_t started_ns;
	size_t request_bytes;
	size_t memory_bytes;
};

/*
 * Answers every request that these bytes complete. They must end on a whole character. False if
 * the conversation is over.
 */
bool rpc_stream_feed(struct rpc_stream *stream, const char *text, size_t bytes);

/* Refuses a request that has only half arrived, if there is one, and frees all it holds. */
void rpc_stream_end(struct rpc_stream *stream);

/* Both return what `send` did. */
bool rpc_answer(struct rpc_stream *stream, json_object *message);
bool rpc_refuse(struct rpc_stream *stream, int code, const char *reason);
