/* Short ways to read and build json-c's values. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "private.h"

json_object *rpc_member(json_object *object, const char *key)
{
	return json_object_object_get(object, key);
}

const char *rpc_string(json_object *object, const char *key)
{
	json_object *value = rpc_member(object, key);

	return json_object_is_type(value, json_type_string) ? json_object_get_string(value) : NULL;
}

int64_t rpc_number(json_object *object, const char *key)
{
	return json_object_get_int64(rpc_member(object, key));
}

bool rpc_bool(json_object *object, const char *key)
{
	return json_object_get_boolean(rpc_member(object, key));
}

void rpc_uuid(json_object *object, const char *key, uuid_t uuid)
{
	const char *text = rpc_string(object, key);

	if (!text || uuid_parse(text, uuid))
		uuid_clear(uuid);
}

size_t rpc_length(json_object *array)
{
	return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}

bool rpc_is_c_string(json_object *value)
{
	return json_object_is_type(value, json_type_string) &&
	       strlen(json_object_get_string(value)) == (size_t)json_object_get_string_len(value);
}

const char *rpc_text(json_object *value)
{
	return json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE);
}

json_object *rpc_add(json_object *to, const char *key, json_object *value)
{
	if (key)
		json_object_object_add(to, key, value);
	else
		json_object_array_add(to, value);
	return value;
}

json_object *rpc_add_object(json_object *to, const char *key)
{
	return rpc_add(to, key, json_object_new_object());
}

json_object *rpc_add_array(json_object *to, const char *key)
{
	return rpc_add(to, key, json_object_new_array_ext(1));
}

void rpc_add_string(json_object *to, const char *key, const char *text)
{
	rpc_add(to, key, text ? json_object_new_string(text) : NULL);
}

void rpc_add_format(json_object *to, const char *key, const char *format, ...)
{
	char text[1024];
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	rpc_add_string(to, key, text);
}

void rpc_add_number(json_object *to, const char *key, int64_t number)
{
	rpc_add(to, key, json_object_new_int64(number));
}

void rpc_add_bool(json_object *to, const char *key, bool value)
{
	rpc_add(to, key, json_object_new_boolean(value));
}

void rpc_add_uuid(json_object *to, const char *key, const uuid_t uuid)
{
	char text[UUID_STR_LEN];

	uuid_unparse_lower(uuid, text);
	rpc_add_string(to, key, text);
}

json_object *rpc_add_call(json_object *calls, const char *method)
{
	json_object *call = rpc_add_object(calls, NULL);

	rpc_add_string(call, "method", method);
	return rpc_add_object(call, "params");
}

void rpc_add_copies(json_object *to, json_object *from)
{
	json_object_object_foreach(from, key, value) {
		rpc_add(to, key, rpc_copy(value));
	}
}

size_t rpc_whole_characters(const char *text, size_t bytes)
{
	for (size_t back = 1; back <= MIN(bytes, 3); back++) {
		uint8_t byte = text[bytes - back];

		if (byte >= 0xc0)
			return back < 2u + (byte >= 0xe0) + (byte >= 0xf0) ? bytes - back : bytes;
		if (byte < 0x80)
			break;
	}
	return bytes;
}
