/* Parsing a JSON file as people write it, and pointing at its mistakes. */
#include <ctype.h>
#include <string.h>

#include "private.h"

#define QUOTED_BYTES	24
#define KEY_LIKE_DIGITS 6
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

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
	/* It may be a key that lacks its quotes. */
	for (size_t i = 0, digits = 0; i < count; i++) {
		digits = isxdigit((uint8_t)text[i]) ? digits + 1 : 0;
		if (digits == KEY_LIKE_DIGITS)
			count = i + 1 - digits;
	}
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
	document = rpc_parse(parser, text + start, bytes - start);
	end = start + json_tokener_get_parse_end(parser);
	if (json_tokener_get_error(parser) == json_tokener_continue)
		document = rpc_parse(parser, "\n", 1); /* ends a last comment */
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
	rpc_parser_free(parser);
	return document;
}
