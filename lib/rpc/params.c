/* Checks a call's parameters against its method's declaration. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "private.h"

#define MAX_EXACT_DOUBLE 0x1p53
#define MAX_TYPES	 16
#define SHOWN_BYTES	 60

static struct type {
	const char *name;
	const char *in_words;
	json_type json;
	int64_t min, max;
} types[MAX_TYPES] = {
	{ "boolean", "true or false", json_type_boolean, 0, 0 },
	{ "string", "a string", json_type_string, 0, 0 },
	{ "uuid", "a UUID such as 6350dc8a-1945-49c4-b7c7-6e0525929e43", json_type_string, 0, 0 },
	{ "strings", "a list of strings", json_type_array, 0, 0 },
	{ "counts", "a list of whole numbers above 0", json_type_array, 0, 0 },
	{ "object", "an object", json_type_object, 0, 0 },
	{ "uint8", "a whole number", json_type_int, 0, UINT8_MAX },
	{ "uint16", "a whole number", json_type_int, 0, UINT16_MAX },
	{ "uint32", "a whole number", json_type_int, 0, UINT32_MAX },
	{ "int32", "a whole number", json_type_int, INT32_MIN, INT32_MAX },
	/* json-c reads anything larger as INT64_MAX. */
	{ "uint64", "a whole number", json_type_int, 0, INT64_MAX - 1 },
};

static const struct type *find_type(const char *name)
{
	for (size_t i = 0; name && i < MAX_TYPES && types[i].name; i++)
		if (!strcmp(types[i].name, name))
			return &types[i];
	return NULL;
}

void rpc_define_type(const char *name, const char *like, const char *in_words)
{
	struct type *added = types;

	while (added->name)
		if (++added == types + MAX_TYPES)
			abort();
	*added = *find_type(like);
	added->name = name;
	added->in_words = in_words;
}

static bool is_count(json_object *value)
{
	return json_object_is_type(value, json_type_int) && json_object_get_int64(value) > 0;
}

static bool has_type(json_object *value, const struct type *type)
{
	uuid_t uuid;

	if (!json_object_is_type(value, type->json))
		return false;
	RPC_FOREACH(item, value) {
		if (strcmp(type->name, "counts") ? !rpc_is_c_string(item) : !is_count(item))
			return false;
	}
	if (!strcmp(type->name, "uuid") && uuid_parse(json_object_get_string(value), uuid))
		return false;
	return type->json != json_type_string || rpc_is_c_string(value);
}

/* Scripts that divide send 131072.0. */
static json_object *as_integer_if_whole(json_object *params, const char *name)
{
	json_object *value = rpc_member(params, name);
	double number;

	if (!json_object_is_type(value, json_type_double))
		return value;
	number = json_object_get_double(value);
	if (fabs(number) < MAX_EXACT_DOUBLE && number == trunc(number))
		return rpc_add(params, name, json_object_new_int64(number));
	return value;
}

static bool is_among(json_object *value, json_object *choices)
{
	RPC_FOREACH(choice, choices) {
		if (json_object_equal(value, choice))
			return true;
	}
	return false;
}

static int refuse(struct rpc_call *call, const char *name, const char *wanted)
{
	const char *given;
	size_t bytes;

	if (rpc_bool(rpc_declared_param(call->method, name), "secret"))
		return fail(&call->error, EINVAL, "The parameter '%s' of %s must be %s.", name,
			    call->method, wanted);
	given = rpc_text(rpc_member(call->params, name));
	bytes = strlen(given);
	return fail(&call->error, EINVAL, "The parameter '%s' of %s must be %s, not %.*s%s.", name,
		    call->method, wanted, (int)rpc_whole_characters(given, MIN(bytes, SHOWN_BYTES)),
		    given, bytes > SHOWN_BYTES ? "..." : "");
}

static int check_range(json_object *param, const struct type *type, struct rpc_call *call)
{
	const char *name = rpc_string(param, "name");
	int64_t min = rpc_member(param, "min") ? rpc_number(param, "min") : type->min;
	int64_t max = rpc_member(param, "max") ? rpc_number(param, "max") : type->max;
	int64_t number = rpc_number(call->params, name);
	char wanted[64];

	if (number >= min && number <= max)
		return 0;
	snprintf(wanted, sizeof(wanted), "from %" PRId64 " to %" PRId64, min, max);
	return refuse(call, name, wanted);
}

static int check_value(json_object *param, struct rpc_call *call)
{
	const char *name = rpc_string(param, "name");
	const struct type *type = find_type(rpc_string(param, "type"));
	json_object *value = as_integer_if_whole(call->params, name);
	json_object *choices = rpc_member(param, "choices");
	json_object *only = rpc_member(param, "only");
	char wanted[256];

	if (!type)
		return fail(&call->error, EINVAL, "The parameter '%s' is declared with no type.",
			    name);
	if (!has_type(value, type))
		return refuse(call, name, type->in_words);
	if (only && !json_object_equal(value, only))
		return fail(&call->error, EINVAL,
			    "vscsid does not support '%s' in %s. Leave it out, or set it to %s.",
			    name, call->method, rpc_text(only));
	if (choices && !is_among(value, choices)) {
		snprintf(wanted, sizeof(wanted), "one of %s", rpc_text(choices));
		return refuse(call, name, wanted);
	}
	return type->json == json_type_int ? check_range(param, type, call) : 0;
}

static int refuse_unknown(json_object *declared, const char *name, struct rpc_call *call)
{
	char known[256] = "";
	size_t used = 0;

	RPC_FOREACH(param, declared) {
		if (used < sizeof(known) && !rpc_member(param, "only") &&
		    !rpc_bool(param, "ignored"))
			used += snprintf(known + used, sizeof(known) - used, "%s%s",
					 used ? ", " : "", rpc_string(param, "name"));
	}
	return fail(&call->error, EINVAL, "%s has no parameter '%.*s'. It takes %s.", call->method,
		    (int)rpc_whole_characters(name, strnlen(name, SHOWN_BYTES)), name,
		    used ? known : "none");
}

int rpc_check_params(json_object *declaration, struct rpc_call *call)
{
	json_object *declared = rpc_member(declaration, "params");

	if (!json_object_is_type(call->params, json_type_object))
		return fail(&call->error, EINVAL,
			    "The parameters of %s must be given by name, in an object.",
			    call->method);
	json_object_object_foreach(call->params, given, value) {
		(void)value;
		if (!rpc_declared_param(call->method, given))
			return refuse_unknown(declared, given, call);
	}
	RPC_FOREACH(param, declared) {
		const char *name = rpc_string(param, "name");

		if (rpc_member(call->params, name)) {
			if (check_value(param, call))
				return -EINVAL;
		} else if (rpc_bool(param, "required")) {
			return fail(&call->error, EINVAL, "%s needs the parameter '%s'. %s",
				    call->method, name, rpc_string(param, "help"));
		}
		if (!rpc_member(call->params, name) || rpc_bool(param, "ignored"))
			json_object_object_del(call->params, name);
	}
	return 0;
}
