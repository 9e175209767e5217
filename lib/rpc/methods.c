/* The table of methods, each a declaration and a handler. It is constant once declared. */
#include <string.h>

#include "private.h"

#define MAX_HANDLERS 256

static const struct rpc_handler *registered[MAX_HANDLERS];
static size_t handler_count;
static json_object *declarations; /* the user data of each is its handler */

void rpc_register(const struct rpc_handler *handlers, size_t count)
{
	/* One that does not fit is reported by rpc_declare(). */
	for (size_t i = 0; i < count && handler_count < MAX_HANDLERS; i++)
		registered[handler_count++] = &handlers[i];
}

static void declare_group(json_object *group)
{
	RPC_FOREACH(method, rpc_member(group, "methods")) {
		if (rpc_bool(method, "client"))
			continue;
		if (rpc_member(group, "error_code"))
			rpc_add_number(method, "error_code", rpc_number(group, "error_code"));
		rpc_add(declarations, rpc_string(method, "name"), json_object_get(method));
	}
	RPC_FOREACH(name, rpc_member(group, "ignored")) {
		json_object *method = rpc_add_object(declarations, json_object_get_string(name));

		rpc_add_bool(method, "ignored", true);
		rpc_add_bool(method, "query", true);
	}
}

static int pair_with_handlers(struct error *error)
{
	for (size_t i = 0; i < handler_count; i++) {
		json_object *declaration = rpc_declaration(registered[i]->method);

		if (!declaration)
			return fail(error, EINVAL, "The method %s has no declaration.",
				    registered[i]->method);
		json_object_set_userdata(declaration, (void *)registered[i], NULL);
	}
	json_object_object_foreach(declarations, method, declaration) {
		if (!json_object_get_userdata(declaration) && !rpc_bool(declaration, "ignored"))
			return fail(error, EINVAL, "The method %s has no handler.", method);
	}
	return 0;
}

int rpc_declare(const char *text, struct error *error)
{
	json_tokener *parser = json_tokener_new();
	json_object *group;

	declarations = json_object_new_object();
	while (*text && (group = json_tokener_parse_ex(parser, text, -1))) {
		text += json_tokener_get_parse_end(parser);
		declare_group(group);
		json_object_put(group);
	}
	json_tokener_free(parser);
	if (*text)
		return fail(error, EINVAL, "These declarations are not JSON: %.60s", text);
	return pair_with_handlers(error);
}

json_object *rpc_declarations(void)
{
	return declarations;
}

json_object *rpc_declaration(const char *method)
{
	return rpc_member(declarations, method);
}

json_object *rpc_declared_param(const char *method, const char *name)
{
	json_object *params = rpc_member(rpc_declaration(method), "params");

	RPC_FOREACH(param, params) {
		if (!strcmp(rpc_string(param, "name"), name))
			return param;
	}
	return NULL;
}

int rpc_check(struct rpc_call *call)
{
	json_object *declaration = rpc_declaration(call->method);

	if (!declaration) {
		error_set(
			&call->error,
			"Method not found: vscsid has no '%s'. rpc_get_methods lists what it has.",
			call->method);
		return RPC_NO_SUCH_METHOD;
	}
	if (rpc_bool(declaration, "ignored"))
		return 0;
	if (rpc_check_params(declaration, call) == 0)
		return 0;
	call->error.errnum = EINVAL;
	return RPC_INVALID_PARAMS;
}

int rpc_run(struct rpc_call *call)
{
	json_object *declaration = rpc_declaration(call->method);
	const struct rpc_handler *handler;
	int rc = rpc_check(call);

	if (rc || rpc_bool(declaration, "ignored"))
		return rc;
	handler = json_object_get_userdata(declaration);
	call->method = handler->method; /* which outlasts the request */
	rc = handler->run(call);
	log_debug(LOG_RPC, "%s: %s", call->method, rc ? call->error.text : "done");
	return rpc_fail(call, rc);
}

int rpc_fail(struct rpc_call *call, int rc)
{
	json_object *declaration = rpc_declaration(call->method);

	if (rc == 0)
		return 0;
	json_object_put(call->result);
	call->result = NULL;
	if (rc == -EINVAL && call->error.errnum)
		rc = -call->error.errnum;
	call->error.errnum = -rc;
	if (rpc_member(declaration, "error_code"))
		return rpc_number(declaration, "error_code");
	return rc == -EINVAL ? RPC_INVALID_PARAMS : rc;
}
