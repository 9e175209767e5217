/* The entries as text. Each caches its own text, so that a change costs little with many disks. */
#include <stdlib.h>

#include "private.h"

#define INDENT "      "

const struct config_subsystem config_subsystems[] = {
	{ "bdev", NULL },	 { "scsi", "bdev" }, { "vhost_scsi", "scsi" },
	{ "vhost_blk", "bdev" }, { "nbd", "bdev" },  { 0 },
};

uint64_t config_changes;

static _Thread_local const void *own_load;

/* ---- One entry: a line for each of its calls, with the comma that goes before it ---- */

static void print_call(struct printbuf *text, json_object *call)
{
	int style = JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE;
	const char *line = json_object_to_json_string_ext(call, style);

	printbuf_strappend(text, ",\n" INDENT);
	printbuf_memappend(text, line, strlen(line));
}

/* A blk controller has no "delay", and always opens its socket. */
static bool is_implied(const struct config_entry *entry)
{
	return entry->kind->role == ENTRY_SOCKET &&
	       !rpc_declared_param(entry->parent->kind->method, "delay");
}

static json_object *calls_of(const struct config_entry *entry)
{
	json_object *calls, *params, *records;

	if (entry->kind->role == ENTRY_SETTINGS)
		return json_object_get(entry->params);
	calls = json_object_new_array();
	if (entry->state == ENTRY_NEW || is_implied(entry))
		return calls;
	params = rpc_add_call(calls, entry->kind->method);
	rpc_add_copies(params, entry->params);
	records = records_save(entry);
	if (records)
		rpc_add(json_object_array_get_idx(calls, 0), CONFIG_RECORDS_KEY, records);
	if (entry->kind->tidy && !entry->kind->tidy(params))
		json_object_array_del_idx(calls, 0, 1);
	RPC_FOREACH(addition, entry->additions) {
		rpc_add_copies(rpc_add_call(calls, entry->kind->method), addition);
	}
	return calls;
}

static const char *text_of(struct config_entry *entry)
{
	struct printbuf *text;
	json_object *calls;

	if (entry->text)
		return entry->text;
	text = printbuf_new();
	calls = calls_of(entry);
	RPC_FOREACH(call, calls) {
		print_call(text, call);
	}
	entry->text = xstrdup(text->buf);
	json_object_put(calls);
	printbuf_free(text);
	return entry->text;
}

/* ---- Changes ---- */

static void drop_text(struct config_entry *entry)
{
	free(entry->text);
	entry->text = NULL;
	config_changes++;
}

void entry_will_change(struct config_entry *entry)
{
	if (entry->load)
		return;
	if (!own_load) {
		drop_text(entry);
		return;
	}
	text_of(entry);
	entry->load = own_load;
}

void save_hold_changes(const void *load)
{
	own_load = load;
}

void save_release_changes(void)
{
	for (enum entry_role role = 0; role < ENTRY_ROLE_COUNT; role++) {
		for (struct config_entry *entry = NULL; (entry = entry_next(role, entry));) {
			if (entry->load == own_load) {
				entry->load = NULL;
				drop_text(entry);
			}
		}
	}
	own_load = NULL;
}

bool entry_is_held_by_other(const struct config_entry *entry)
{
	return entry && entry->load && entry->load != own_load;
}

/* ---- The file ---- */

static void print_entry(struct printbuf *file, struct config_entry *entry)
{
	const char *text = text_of(entry);

	if (*text && file->buf[file->bpos - 1] == '[')
		text++;
	printbuf_memappend(file, text, strlen(text));
}

/* Its socket comes last, for a client that makes these calls one by one. */
static void print_controller(struct printbuf *file, struct config_entry *controller)
{
	struct config_entry *part;

	print_entry(file, controller);
	for (enum entry_role role = ENTRY_CONTROLLER + 1; role < ENTRY_ROLE_COUNT; role++) {
		TAILQ_FOREACH(part, &controller->children, sibling_link)
			if (part->kind->role == role)
				print_entry(file, part);
	}
}

static void print_subsystem(struct printbuf *file, const char *name)
{
	struct config_entry *entry = NULL;

	sprintbuf(file, "    { \"subsystem\": \"%s\", \"config\": [", name);
	for (enum entry_role role = 0; !strcmp(name, "bdev") && role < ENTRY_EXPORT; role++)
		while ((entry = entry_next(role, entry)))
			print_entry(file, entry);
	while ((entry = entry_next(ENTRY_EXPORT, entry)))
		if (!strcmp(entry->kind->subsystem, name))
			print_entry(file, entry);
	while ((entry = entry_next(ENTRY_CONTROLLER, entry)))
		if (!strcmp(entry->kind->subsystem, name))
			print_controller(file, entry);
	printbuf_strappend(file, " ] }");
}

char *config_text(void)
{
	struct printbuf *file = printbuf_new();
	char *text;

	printbuf_strappend(file, "{\n  \"subsystems\": [\n");
	for (const struct config_subsystem *each = config_subsystems; each->name; each++) {
		print_subsystem(file, each->name);
		sprintbuf(file, "%s\n", each[1].name ? "," : "");
	}
	sprintbuf(file, "  ],\n  \"" CONFIG_FORMAT_KEY "\": %d\n}\n", CONFIG_FORMAT);
	text = xstrdup(file->buf);
	printbuf_free(file);
	return text;
}
