/* JSON-RPC's requests, notifications and batches, and their replies. */
#include <malloc.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "private.h"
#include "vscsi/reactor.h"

#define LARGE_REPLY_BYTES (256 * KiB)

static json_object *new_reply(json_object *id)
{
	json_object *reply = json_object_new_object();

	rpc_add_string(reply, "jsonrpc", "2.0");
	rpc_add(reply, "id", json_object_get(id));
	return reply;
}

static json_object *new_error(json_object *id, int code, const char *reason)
{
	json_object *reply = new_reply(id);
	json_object *error = rpc_add_object(reply, "error");

	rpc_add_number(error, "code", code);
	rpc_add(error, "message",
		json_object_new_string_len(reason, rpc_whole_characters(reason, strlen(reason))));
	return reply;
}

/* SPDK's message is the errno's text, and some of its clients look for those words. */
static json_object *new_call_error(json_object *id, int code, const struct error *error)
{
	const char *words = error->errnum ? strerrordesc_np(error->errnum) : NULL;
	char *message;
	json_object *reply;

	if (!words)
		return new_error(id, code, error->text);
	message = xasprintf("%s: %s", words, error->text);
	reply = new_error(id, code, message);
	free(message);
	return reply;
}

static bool send_text(struct rpc_stream *stream, const char *text)
{
	return stream->send(stream, text, strlen(text));
}

/* Takes `reply`. */
static bool send_reply(struct rpc_stream *stream, json_object *reply, const char *ending)
{
	struct printbuf *text = printbuf_new();
	const char *json = rpc_text(reply);
	bool sent;

	/* In one piece, and with the tree freed first, as the client may be slow. */
	printbuf_memappend(text, json, strlen(json));
	printbuf_memappend(text, ending, strlen(ending));
	json_object_put(reply);
	if (text->bpos > (int)LARGE_REPLY_BYTES)
		malloc_trim(0);
	sent = stream->send(stream, text->buf, text->bpos);
	printbuf_free(text);
	return sent;
}

bool rpc_refuse(struct rpc_stream *stream, int code, const char *reason)
{
	return send_reply(stream, new_error(NULL, code, reason), "\n");
}

static bool is_id(json_object *id)
{
	return !id || json_object_is_type(id, json_type_string) ||
	       json_object_is_type(id, json_type_int) ||
	       (json_object_is_type(id, json_type_double) && isfinite(json_object_get_double(id)));
}

/* Like SPDK, this forgives a missing version. */
static bool is_request(json_object *request)
{
	json_object *version = rpc_member(request, "jsonrpc");

	return rpc_is_c_string(rpc_member(request, "method")) &&
	       (!version || !strcmp(rpc_text(version), "\"2.0\"")) &&
	       is_id(rpc_member(request, "id"));
}

static int run_and_commit(struct rpc_stream *stream, struct rpc_call *call)
{
	json_object *declaration = rpc_declaration(call->method);
	struct error error;
	int rc;

	call->notes = stream->notes = stream->notes ?: json_object_new_object();
	control_lock();
	rc = (stream->run ?: rpc_run)(call);
	control_unlock();
	/* Even after a failure: a device is deleted although its last flush fails. */
	if (stream->commit && declaration && !rpc_bool(declaration, "query") &&
	    stream->commit(&error) && rc == 0) {
		call->error = error;
		return RPC_INTERNAL_ERROR;
	}
	return rc;
}

/* Returns the reply, or NULL for a notification. */
static json_object *serve(struct rpc_stream *stream, json_object *request)
{
	json_object *id = rpc_member(request, "id");
	struct rpc_call call = { .method = rpc_string(request, "method"),
				 .params = rpc_member(request, "params") };
	json_object *reply = NULL;
	int rc;

	if (!is_request(request))
		return new_error(is_id(id) ? id : NULL, RPC_INVALID_REQUEST,
				 "A request is an object such as {\"jsonrpc\": \"2.0\", \"id\": 1, "
				 "\"method\": \"bdev_get_bdevs\", \"params\": {}}.");
	if (!call.params ||
	    (json_object_is_type(call.params, json_type_array) && !rpc_length(call.params)))
		call.params = rpc_add_object(request, "params");
	rc = run_and_commit(stream, &call);
	if (json_object_object_get_ex(request, "id", NULL)) {
		reply = rc ? new_call_error(id, rc, &call.error) : new_reply(id);
		if (rc == 0 && call.result)
			rpc_add(reply, "result", json_object_get(call.result));
		else if (rc == 0)
			rpc_add_bool(reply, "result", true);
	}
	json_object_put(call.result);
	return reply;
}

/* Replies leave one by one, so a long batch needs no more memory than its largest. */
static bool serve_batch(struct rpc_stream *stream, json_object *batch)
{
	bool opened = false;

	RPC_FOREACH(request, batch) {
		json_object *reply = serve(stream, request);

		if (!reply)
			continue;
		if (!send_text(stream, opened ? "," : "[")) {
			json_object_put(reply);
			return false;
		}
		opened = true;
		if (!send_reply(stream, reply, ""))
			return false;
	}
	return !opened || send_text(stream, "]\n");
}

bool rpc_answer(struct rpc_stream *stream, json_object *message)
{
	json_object *reply;

	if (rpc_length(message))
		return serve_batch(stream, message);
	reply = serve(stream, message);
	return !reply || send_reply(stream, reply, "\n");
}
