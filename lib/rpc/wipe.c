/* Any request or configuration may hold a key, so its text is wiped before its memory is freed. */
#include <json-c/json_visit.h>
#include <stdlib.h>
#include <string.h>

#include "private.h"
#include "vscsi/secret.h"

/* ---- Buffers ---- */

/* json-c would grow it by realloc(), which leaves the old text behind. */
static void make_room(struct printbuf *text, size_t bytes)
{
	size_t needed = text->bpos + bytes + sizeof(uint64_t), size;
	char *larger;

	if (needed <= (size_t)text->size)
		return;
	size = MAX(needed, 2 * (size_t)text->size);
	larger = malloc(size);
	if (!larger)
		abort();
	memcpy(larger, text->buf, text->bpos + 1);
	explicit_bzero(text->buf, text->size);
	free(text->buf);
	text->buf = larger;
	text->size = (int)size;
}

void rpc_text_append(struct printbuf *text, const char *more, size_t bytes)
{
	make_room(text, bytes);
	printbuf_memappend(text, more, (int)bytes);
}

void rpc_text_free(struct printbuf *text)
{
	explicit_bzero(text->buf, text->size);
	secret_wipe_registers();
	printbuf_free(text);
}

/* ---- Values ---- */

static void wipe_string(json_object *string, void *unused)
{
	explicit_bzero((char *)json_object_get_string(string), json_object_get_string_len(string));
}

static bool mark(json_object *value)
{
	bool is_string = json_object_is_type(value, json_type_string);

	if (is_string)
		json_object_set_userdata(value, NULL, wipe_string);
	return is_string;
}

static int visit(json_object *value, int flags, json_object *parent, const char *key, size_t *index,
		 void *unused)
{
	mark(value);
	return JSON_C_VISIT_RETURN_CONTINUE;
}

static int copy_and_mark(json_object *from, json_object *parent, const char *key, size_t index,
			 json_object **to)
{
	int rc = json_c_shallow_copy_default(from, parent, key, index, to);

	return rc > 0 && mark(*to) ? 2 /* its user data is dealt with */ : rc;
}

json_object *rpc_copy(json_object *value)
{
	json_object *copy = NULL;

	if (value)
		json_object_deep_copy(value, &copy, copy_and_mark);
	return copy;
}

/* ---- Parsing ---- */

json_object *rpc_parse(json_tokener *parser, const char *text, size_t bytes)
{
	json_object *value;

	make_room(parser->pb, bytes);
	value = json_tokener_parse_ex(parser, text, (int)bytes);
	json_c_visit(value, 0, visit, NULL);
	secret_wipe_registers();
	return value;
}

void rpc_parser_free(json_tokener *parser)
{
	for (int depth = 0; depth <= parser->depth; depth++)
		json_c_visit(parser->stack[depth].current, 0, visit, NULL);
	explicit_bzero(parser->pb->buf, parser->pb->size);
	json_tokener_free(parser);
}
