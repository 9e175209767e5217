/* The table of entries, and who needs whom. */
#include <search.h>
#include <stdio.h>
#include <stdlib.h>

#include "devices.h"
#include "private.h"
#include "redundancy.h"

#define MAX_KINDS	64
#define MAX_STACK_DEPTH 64

static const struct entry_kind *kinds[MAX_KINDS];
static size_t kind_count;

static struct table {
	struct entry_list in_order;
	void *by_key;
} tables[ENTRY_ROLE_COUNT];

static const struct entry_kind disk_settings_kind = { .role = ENTRY_SETTINGS };

/* ---- Kinds and keys ---- */

void entry_kinds_register(const struct entry_kind *added, size_t count)
{
	if (kind_count + count > MAX_KINDS)
		abort();
	for (size_t i = 0; i < count; i++)
		kinds[kind_count++] = &added[i];
}

const struct entry_kind *entry_kind_of(const char *method)
{
	for (size_t i = 0; i < kind_count; i++)
		if (!strcmp(kinds[i]->method, method))
			return kinds[i];
	return NULL;
}

const struct entry_kind *entry_kind_at(size_t index)
{
	return index < kind_count ? kinds[index] : NULL;
}

/* A number that is left out is 0. */
static const char *text_of(json_object *value)
{
	return value ? json_object_get_string(value) : "0";
}

char *entry_key(const struct entry_kind *kind, json_object *params)
{
	const char *pattern = kind->key;
	struct printbuf *text = printbuf_new();
	char *key;

	while (*pattern) {
		size_t plain = strcspn(pattern, "{#"), length = strcspn(pattern + plain, "}");
		char param[32];

		printbuf_memappend(text, pattern, plain);
		pattern += plain;
		if (*pattern == '#') {
			printbuf_strappend(text, "/#"); /* no device's own name has a slash */
			pattern++;
		} else if (*pattern) {
			snprintf(param, sizeof(param), "%.*s", (int)length - 1, pattern + 1);
			sprintbuf(text, "%s", text_of(rpc_member(params, param)));
			pattern += length + 1;
		}
	}
	key = xstrdup(text->buf);
	printbuf_free(text);
	return key;
}

/* ---- Finding ---- */

static int compare_keys(const void *a, const void *b)
{
	return strcmp(*(char *const *)a, *(char *const *)b);
}

struct config_entry *entry_lookup(enum entry_role role, const char *key)
{
	struct config_entry **found = tfind(&key, &tables[role].by_key, compare_keys);

	return found ? *found : NULL;
}

struct config_entry *entry_named(enum entry_role role, const char *key)
{
	struct config_entry *entry = entry_lookup(role, key);

	return entry && entry->state != ENTRY_NEW ? entry : NULL;
}

struct config_entry *entry_find(const char *method, json_object *params)
{
	const struct entry_kind *kind = entry_kind_of(method);
	char *key = entry_key(kind, params);
	struct config_entry *entry = entry_named(kind->role, key);

	free(key);
	return entry;
}

struct config_entry *entry_next(enum entry_role role, struct config_entry *previous)
{
	return previous ? TAILQ_NEXT(previous, link) : TAILQ_FIRST(&tables[role].in_order);
}

bool entry_find_parent(const struct entry_kind *kind, json_object *params,
		       struct config_entry **parent)
{
	bool is_part = kind->role > ENTRY_CONTROLLER;
	const char *name = rpc_string(params, is_part ? "ctrlr" : "cluster_name");

	*parent = name ? entry_named(is_part ? ENTRY_CONTROLLER : ENTRY_CLUSTER, name) : NULL;
	return *parent || !name;
}

/* ---- Adding and changing ---- */

static void set_parent(struct config_entry *entry, struct config_entry *parent)
{
	if (parent == entry->parent)
		return;
	if (entry->parent)
		TAILQ_REMOVE(&entry->parent->children, entry, sibling_link);
	entry->parent = parent;
	if (parent)
		TAILQ_INSERT_TAIL(&parent->children, entry, sibling_link);
}

static void connect_to_others(struct config_entry *entry, json_object *disk_names)
{
	entry->uses = xalloc(rpc_length(disk_names) * sizeof(*entry->uses));
	RPC_FOREACH(name, disk_names) {
		struct disk_use *use = &entry->uses[entry->use_count++];

		use->disk = disk_declare(json_object_get_string(name), NULL);
		use->user = entry;
		TAILQ_INSERT_TAIL(&use->disk->uses, use, link);
	}
	json_object_put(disk_names);
	tsearch(entry, &tables[entry->kind->role].by_key, compare_keys);
}

static void drop_uses(struct config_entry *entry)
{
	while (entry->use_count) {
		struct disk_use *use = &entry->uses[--entry->use_count];

		TAILQ_REMOVE(&use->disk->uses, use, link);
		disk_free_if_unused(use->disk);
	}
}

static void disconnect_from_others(struct config_entry *entry)
{
	tdelete(entry, &tables[entry->kind->role].by_key, compare_keys);
	drop_uses(entry);
	free(entry->uses);
	free(entry->key);
	json_object_put(entry->params);
}

/* A handler may leave more there, for the call that undoes it. */
static json_object *copy_declared_params(const char *method, json_object *params)
{
	json_object *copy = json_object_new_object();

	rpc_add_copies(copy, params);
	json_object_object_foreach(params, key, value) {
		(void)value;
		if (!rpc_declared_param(method, key))
			json_object_object_del(copy, key);
	}
	return copy;
}

static void take_call(struct config_entry *entry, const struct entry_kind *kind,
		      json_object *params)
{
	struct config_entry *parent;

	entry_find_parent(kind, params, &parent);
	set_parent(entry, parent);
	entry->kind = kind;
	entry->key = entry_key(kind, params);
	entry->params = copy_declared_params(kind->method, params);
	connect_to_others(entry, devices_named_in(kind->method, params));
	if (entry_names_its_disk(kind))
		disk_declare(entry->key, entry);
}

static void append(struct entry_list *list, struct config_entry *entry)
{
	static uint64_t position;

	if (TAILQ_EMPTY(list))
		TAILQ_INIT(list);
	TAILQ_INSERT_TAIL(list, entry, link);
	entry->position = ++position;
}

void entry_follow_its_bases(struct config_entry *entry)
{
	struct entry_list *list = &tables[ENTRY_DEVICES].in_order;

	for (unsigned i = 0; entry->kind->role == ENTRY_DEVICES && i < entry->use_count; i++) {
		const struct config_entry *base = entry->uses[i].disk->maker;

		if (base && base->position > entry->position) {
			TAILQ_REMOVE(list, entry, link);
			append(list, entry);
		}
	}
}

static struct config_entry *create(enum entry_role role)
{
	struct config_entry *entry = xalloc(sizeof(*entry));

	append(&tables[role].in_order, entry);
	TAILQ_INIT(&entry->children);
	TAILQ_INIT(&entry->disks);
	return entry;
}

struct config_entry *entry_add(const struct entry_kind *kind, json_object *params)
{
	struct config_entry *entry = create(kind->role);

	take_call(entry, kind, params);
	return entry;
}

struct config_entry *entry_add_settings(const char *disk)
{
	struct config_entry *entry = create(ENTRY_SETTINGS);
	json_object *names = json_object_new_array();

	entry->kind = &disk_settings_kind;
	entry->key = xstrdup(disk);
	entry->params = json_object_new_array();
	rpc_add_string(names, NULL, disk);
	connect_to_others(entry, names);
	entry_set_state(entry, ENTRY_RUNNING);
	return entry;
}

void entry_set_call(struct config_entry *entry, const struct entry_kind *kind, json_object *params)
{
	entry_will_change(entry);
	disconnect_from_others(entry);
	take_call(entry, kind, params);
}

void entry_set_state(struct config_entry *entry, enum entry_state state)
{
	struct config_entry *controller = entry->kind->role == ENTRY_LUN ? entry->parent : NULL;

	if (entry->state == ENTRY_NEW)
		entry_will_change(entry);
	if (controller)
		controller->waiting_luns +=
			(state == ENTRY_WAITING) - (entry->state == ENTRY_WAITING);
	entry->state = state;
	if (controller && !controller->waiting_luns)
		entry_wake(entry_lookup(ENTRY_SOCKET, controller->key));
}

/* More than MAX_STACK_DEPTH if the stack is too deep, or is a circle. */
static unsigned depth_of(struct config_entry *entry, unsigned above)
{
	unsigned below = 0;

	if (!entry || above > MAX_STACK_DEPTH)
		return entry ? above : 0;
	for (unsigned i = 0; !entry->depth && i < entry->use_count && below <= MAX_STACK_DEPTH; i++)
		below = MAX(below, depth_of(disk_find_maker(entry->uses[i].disk), above + 1));
	entry->depth = entry->depth ?: below + 1;
	return entry->depth;
}

int entry_check_depth(struct config_entry *entry, struct error *error)
{
	if (entry->kind->role == ENTRY_DEVICES && depth_of(entry, 0) > MAX_STACK_DEPTH)
		return fail(error, EINVAL, "It is stacked on itself, or on more than %d layers.",
			    MAX_STACK_DEPTH);
	return 0;
}

int disk_check_stackable(const char *name, struct error *error)
{
	if (depth_of(disk_maker(name), 0) >= MAX_STACK_DEPTH)
		return fail(error, EINVAL, "It would be stacked on more than %d layers.",
			    MAX_STACK_DEPTH);
	return 0;
}

/* ---- Removing ---- */

void entry_remove(struct config_entry *entry)
{
	struct declared_disk *disk;

	/* An abandoned attempt is deleting what it made, and the key may be another's by now. */
	if (!entry || (current_attempt && !current_attempt->entry))
		return;
	entry_cancel_attempts(entry);
	drop_uses(entry); /* first, as a mistaken entry may use a disk that it makes */
	for (struct config_entry *child = TAILQ_FIRST(&entry->children), *next; child;
	     child = next) {
		next = TAILQ_NEXT(child, sibling_link);
		entry_remove(child);
	}
	while ((disk = TAILQ_FIRST(&entry->disks)))
		disk_remove(disk);
	entry_set_state(entry, ENTRY_NEW);
	config_changes++;
	set_parent(entry, NULL);
	TAILQ_REMOVE(&tables[entry->kind->role].in_order, entry, link);
	disconnect_from_others(entry);
	json_object_put(entry->additions);
	json_object_put(entry->origin);
	free(entry->failure);
	free(entry->text);
	free(entry);
}

/* ---- Waiting ---- */

/* A redundant entry is tried as soon as it has one. */
static const struct declared_disk *awaited_disk(const struct config_entry *entry)
{
	const struct declared_disk *missing = NULL;
	bool has_one = false;

	for (unsigned i = 0; i < entry->use_count; i++) {
		has_one |= entry->uses[i].disk->ready;
		if (!missing && !entry->uses[i].disk->ready)
			missing = entry->uses[i].disk;
	}
	return missing && has_one && entry_is_redundant(entry) ? NULL : missing;
}

struct blocker entry_blocker(const struct config_entry *entry)
{
	const struct config_entry *parent = entry->parent, *sibling;
	const struct declared_disk *missing = awaited_disk(entry);

	if (parent && parent->state != ENTRY_RUNNING)
		return (struct blocker){ .entry = parent };
	if (missing)
		return (struct blocker){ .disk = missing };
	if (parent && entry->kind->role == ENTRY_SOCKET && parent->waiting_luns) {
		TAILQ_FOREACH(sibling, &parent->children, sibling_link)
			if (sibling->kind->role == ENTRY_LUN && sibling->state == ENTRY_WAITING)
				return (struct blocker){ .entry = sibling };
	}
	return (struct blocker){ 0 };
}

struct error entry_reason(const struct config_entry *entry)
{
	struct blocker blocker = entry_blocker(entry);
	struct error reason;

	if (blocker.disk)
		error_set(&reason, "It needs '%.127s'. %s",
			  blocker.disk->alias ?: blocker.disk->name,
			  disk_waiting_reason(blocker.disk).text);
	else if (blocker.entry && blocker.entry->kind->role == ENTRY_CLUSTER)
		error_set(&reason, "It needs the cluster '%s'. %s", blocker.entry->key,
			  entry_reason(blocker.entry).text);
	else if (blocker.entry)
		reason = entry_reason(blocker.entry);
	else if (entry->failure)
		reason = *entry->failure;
	else
		error_set(&reason, entry->attempt ? "Its storage has not answered yet."
						  : "It has not been tried yet.");
	return reason;
}
