/*
 * JSON-RPC 2.0 on a UNIX socket. Methods are declared in JSON (see doc/rpc.md), and a call's
 * parameters are checked against its declaration before its handler sees them.
 */
#pragma once

#include <json-c/json.h>
#include <uuid/uuid.h>

#include "vscsi/util.h"

/* ---- Methods ---- */

/* Any other error code is a negative errno. */
enum rpc_error_code {
	RPC_PARSE_ERROR = -32700,
	RPC_INVALID_REQUEST = -32600,
	RPC_NO_SUCH_METHOD = -32601,
	RPC_INVALID_PARAMS = -32602,
	RPC_INTERNAL_ERROR = -32603,
};

struct rpc_call {
	const char *method;
	json_object *params; /* an object, which the handler may change */
	/* Left NULL, it means `true`. It is sent without the lock, so it must share nothing. */
	json_object *result;
	/* While a configuration loads: a list of calls to make once all its others are made. */
	json_object *afterwards;
	/*
	 * During a load, a handler appends calls that restore what it changes. They run in reverse.
	 */
	json_object *undo;
	/* An object that lasts as long as the caller's connection, or the load. */
	json_object *notes;
	struct error error;
};

struct rpc_handler {
	const char *method;
	/*
	 * Control; may wait. 0, or -errno with `error` set. For -EINVAL, `error.errnum` counts
	 * instead if it is set.
	 */
	int (*run)(struct rpc_call *call);
};

/* `handlers` must stay valid for good. */
void rpc_register(const struct rpc_handler *handlers, size_t count);

/* At file scope: registers an array of handlers before main() runs. */
#define RPC_REGISTER(handlers)                                                                     \
	__attribute__((constructor)) static void register_##handlers(void)                         \
	{                                                                                          \
		rpc_register(handlers, ARRAY_SIZE(handlers));                                      \
	}

/*
 * Before rpc_declare(). Adds a type of parameter that is checked as `like` is. The texts must last.
 */
void rpc_define_type(const char *name, const char *like, const char *in_words);

/* Takes the declaration files, concatenated. Fails unless methods and handlers pair up. */
int rpc_declare(const char *text, struct error *error);

json_object *rpc_declarations(void);		  /* by method */
json_object *rpc_declaration(const char *method); /* NULL if there is no such method */
json_object *rpc_declared_param(const char *method, const char *name);

/*
 * Control. Both return 0 or an error code, and leave in `error.errnum` the errno, if the failure
 * has one. rpc_run() checks first, and may wait.
 */
int rpc_check(struct rpc_call *call);
int rpc_run(struct rpc_call *call);

/* The error code for a call that ends as if its handler had returned `rc`. */
int rpc_fail(struct rpc_call *call, int rc);

/* ---- Values ---- */

/* An absent member reads as NULL, 0, false or the null UUID. */
json_object *rpc_member(json_object *object, const char *key);
const char *rpc_string(json_object *object, const char *key);
int64_t rpc_number(json_object *object, const char *key);
bool rpc_bool(json_object *object, const char *key);
void rpc_uuid(json_object *object, const char *key, uuid_t uuid);

/* These set a member of an object or, with a NULL key, append to an array. */
json_object *rpc_add(json_object *to, const char *key, json_object *value); /* takes `value` */
json_object *rpc_add_object(json_object *to, const char *key);
json_object *rpc_add_array(json_object *to, const char *key);
void rpc_add_string(json_object *to, const char *key, const char *text); /* NULL adds null */
void rpc_add_format(json_object *to, const char *key, const char *format, ...) PRINTF_LIKE(3, 4);
void rpc_add_number(json_object *to, const char *key, int64_t number);
void rpc_add_bool(json_object *to, const char *key, bool value);
void rpc_add_uuid(json_object *to, const char *key, const uuid_t uuid);

/* Appends {"method": ..., "params": {}} to a list of calls, and returns the parameters. */
json_object *rpc_add_call(json_object *calls, const char *method);

/* Sets in `to` a copy of each member of `from`. */
void rpc_add_copies(json_object *to, json_object *from);

size_t rpc_length(json_object *array); /* 0 for anything but an array */

/* `break` acts as `continue`. */
#define RPC_FOREACH(item, array)                                                                   \
	for (size_t item##_index = 0; item##_index < rpc_length(array); item##_index++)            \
		for (json_object * (item) = json_object_array_get_idx(array, item##_index),        \
				   **item##_once = &(item);                                        \
		     item##_once; item##_once = NULL)

/* For text that may hold a key. Both wipe the memory that they give up. */
void rpc_text_append(struct printbuf *text, const char *more, size_t bytes);
void rpc_text_free(struct printbuf *text);

/* A JSON object as people save it: with a byte-order mark, comments or trailing commas. */
json_object *rpc_parse_document(const char *text, size_t bytes, struct error *error);

/* ---- The server ---- */

/* Claims the path and listens, with mode 0600. Clients wait until rpc_serve(). */
int rpc_listen(const char *path, struct error *error);

/* Runs without the control lock, between a call that is not a query and its reply. */
typedef int rpc_commit_fn(struct error *error);

/* The server calls this in place of rpc_run(). */
typedef int rpc_run_fn(struct rpc_call *call);

int rpc_serve(rpc_run_fn *run, rpc_commit_fn *commit, struct error *error);

/* Without the control lock. Lets running calls finish, and drops every client. */
void rpc_stop(void);
bool rpc_is_stopping(void);

/* For control_wait() in calls that wait for a change of configuration. rpc_stop() wakes it too. */
extern const char rpc_wait_key;

void rpc_close(void); /* removes the socket, and gives up the claim */
