/* Short ways to read and build json-c's values. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "private.h"

#define QUOTED_BYTES	24
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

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
		json_object *copy = NULL;

		if (value)
			json_object_deep_copy(value, &copy, NULL);
		rpc_add(to, key, copy);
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

static unsigned line_at(const char *text, size_t offset)
{
	unsigned line = 1;

	while (offset--)
		line += text[offset] == '\n';
	return line;
}

static const char *describe_mistake(enum json_tokener_error status, json_object *document)
{
	if (status == json_tokener_continue || status == json_tokener_error_parse_eof)
		return "the text ends before the JSON does";
	if (status == json_tokener_error_parse_utf8_string)
		return "the text is not UTF-8";
	if (status != json_tokener_success)
		return json_tokener_error_desc(status);
	return json_object_is_type(document, json_type_object) ? "more text follows the JSON"
							       : "the JSON is not an object";
}

/* json-c blames the encoding when it stops at a sound character, such as a curly quote. */
static enum json_tokener_error true_status(json_tokener *parser, const char *text, size_t bytes)
{
	enum json_tokener_error status = json_tokener_get_error(parser);
	bool at_character = bytes >= 2 && (uint8_t)text[0] >= 0xc2 && (text[1] & 0xc0) == 0x80;

	return status == json_tokener_error_parse_utf8_string && at_character
		       ? json_tokener_error_parse_unexpected
		       : status;
}

/* What is left of the line at a character that has no place in JSON, as that may be hard to see. */
static int bytes_to_quote(enum json_tokener_error status, const char *text, size_t bytes)
{
	size_t count = 0;

	if (status != json_tokener_error_parse_unexpected &&
	    status != json_tokener_error_parse_object_key_name)
		return 0;
	while (count < MIN(bytes, QUOTED_BYTES) && (uint8_t)text[count] >= ' ')
		count++;
	return (int)rpc_whole_characters(text, count);
}

json_object *rpc_parse_document(const char *text, size_t bytes, struct error *error)
{
	size_t mark = strlen(BYTE_ORDER_MARK);
	size_t start = bytes >= mark && !memcmp(text, BYTE_ORDER_MARK, mark) ? mark : 0;
	json_tokener *parser = json_tokener_new_ex(RPC_MAX_DEPTH);
	json_object *document;
	size_t end;

	json_tokener_set_flags(parser, JSON_TOKENER_VALIDATE_UTF8);
	document = json_tokener_parse_ex(parser, text + start, bytes - start);
	end = start + json_tokener_get_parse_end(parser);
	if (json_tokener_get_error(parser) == json_tokener_continue)
		document = json_tokener_parse_ex(parser, "\n", 1); /* ends a last comment */
	if (end < bytes || !json_object_is_type(document, json_type_object)) {
		size_t at = MIN(end, bytes);
		enum json_tokener_error status = true_status(parser, text + at, bytes - at);
		int quoted = bytes_to_quote(status, text + at, bytes - at);

		error_set(error, "line %u: %s%s%.*s%s. It must be one JSON object, in UTF-8.",
			  line_at(text, at), describe_mistake(status, document),
			  quoted ? " at '" : "", quoted, text + at, quoted ? "'" : "");
		json_object_put(document);
		document = NULL;
	}
	json_tokener_free(parser);
	return document;
}
