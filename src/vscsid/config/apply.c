/* Runs an operator's call and, if it succeeds, updates the entries. */
#include <stdlib.h>

#include "devices.h"
#include "plan.h"
#include "private.h"

#define PATIENCE_WITH_RETRY_NS	   NS_PER_S
#define PATIENCE_WITH_EXAMINING_NS (5 * NS_PER_S)

/* ---- What a call means ---- */

static json_object *own_name(json_object *name)
{
	struct bdev *bdev = bdev_find(json_object_get_string(name), NULL);
	struct declared_disk *disk = bdev ? NULL : disk_find_waiting(json_object_get_string(name));

	return bdev || disk ? json_object_new_string(bdev ? bdev->name : disk->name)
			    : json_object_get(name);
}

void config_use_own_names(struct rpc_call *call)
{
	json_object_object_foreach(call->params, key, value) {
		const char *type = rpc_string(rpc_declared_param(call->method, key), "type");

		if (!strcmp(type, "device"))
			rpc_add(call->params, key, own_name(value));
		for (size_t i = 0; !strcmp(type, "devices") && i < rpc_length(value); i++)
			json_object_array_put_idx(value, i,
						  own_name(json_object_array_get_idx(value, i)));
	}
}

int config_prepare(const struct entry_kind *kind, struct rpc_call *call)
{
	config_use_own_names(call);
	return kind && kind->prepare ? rpc_fail(call, kind->prepare(call)) : 0;
}

const char *config_set_disk(const struct rpc_call *call)
{
	json_object *undo = rpc_member(rpc_declaration(call->method), "undo");

	if (entry_kind_of(call->method) || !json_object_is_type(undo, json_type_boolean))
		return NULL;
	json_object_object_foreach(call->params, key, value) {
		if (!strcmp(rpc_string(rpc_declared_param(call->method, key), "type"), "device"))
			return json_object_get_string(value);
	}
	return NULL;
}

void config_add_socket_call(const struct rpc_call *call, json_object *calls)
{
	const struct entry_kind *kind = entry_kind_of(call->method);

	if (kind && kind->role == ENTRY_CONTROLLER && !rpc_bool(call->params, "delay"))
		rpc_add_string(rpc_add_call(calls, CONFIG_SOCKET_METHOD), "ctrlr",
			       rpc_string(call->params, "ctrlr"));
}

/* The undoing method gets those of its parameters that the call had, and the name it returned. */
void config_add_undo_call(const struct rpc_call *call, json_object *calls)
{
	const char *method = rpc_string(rpc_declaration(call->method), "undo");
	json_object *params;

	if (!method)
		return;
	params = rpc_add_call(calls, method);
	json_object_object_foreach(call->params, key, value) {
		if (rpc_declared_param(method, key))
			rpc_add(params, key, json_object_get(value));
	}
	if (json_object_is_type(call->result, json_type_string) &&
	    rpc_declared_param(method, "name"))
		rpc_add(params, "name", json_object_get(call->result));
}

void config_undo(const struct rpc_call *call)
{
	json_object *calls = json_object_new_array();

	config_add_undo_call(call, calls);
	RPC_FOREACH(step, calls) {
		struct rpc_call undoing = config_step_call(step, NULL);

		rpc_run(&undoing);
		json_object_put(undoing.result);
	}
	json_object_put(calls);
}

/* ---- Calls that declare something ---- */

static int run_new(const struct entry_kind *kind, struct rpc_call *call, json_object *records)
{
	struct attempt attempt = { .by_operator = true };
	int rc = disks_check_claims(kind, call->params, NULL, &call->error);

	if (rc)
		return rpc_fail(call, rc);
	attempt.entry = entry_add(kind, call->params);
	if (entry_is_setting(kind) && entry_is_blocked(attempt.entry)) {
		entry_set_state(attempt.entry, ENTRY_WAITING);
		return 0;
	}
	if (!entry_is_blocked(attempt.entry))
		rc = entry_check_depth(attempt.entry, &call->error);
	rc = rc ?: records_load(attempt.entry, records, &call->error);
	rc = rpc_fail(call, rc) ?: attempt_run(&attempt, call);
	if (rc)
		entry_remove(attempt.entry);
	return rc;
}

int entry_run_instead(struct config_entry *entry, struct rpc_call *call, const char *accepted)
{
	struct attempt attempt = { .entry = entry, .by_operator = true, .accepted = accepted };
	const char *uuid = rpc_string(entry->params, "uuid");
	int rc = disks_check_claims(entry_kind_of(call->method), call->params, entry, &call->error);

	if (uuid && !rpc_member(call->params, "uuid") && rpc_declared_param(call->method, "uuid"))
		rpc_add_string(call->params, "uuid", uuid);
	return rpc_fail(call, rc) ?: attempt_run(&attempt, call);
}

static bool can_replace(const struct config_entry *entry, const struct entry_kind *kind,
			const struct rpc_call *call)
{
	/* A failed load could not bring the old one back. */
	return entry->state == ENTRY_WAITING && !call->undo && kind->role != ENTRY_LUN &&
	       (kind == entry->kind || !strcmp(kind->key, entry->kind->key)) &&
	       (kind == entry->kind || kind->role == ENTRY_DEVICES);
}

static int run_again(struct config_entry *entry, const struct entry_kind *kind,
		     struct rpc_call *call)
{
	int adds = entry_check_addition(entry, call);

	if (adds)
		return adds < 0 ? rpc_fail(call, adds) : entry_run_addition(entry, call);
	if (entry_is_setting(kind) && entry->state == ENTRY_WAITING && entry_is_blocked(entry)) {
		entry_set_call(entry, kind, call->params);
		return 0;
	}
	if (entry_is_setting(kind) ? entry->state != ENTRY_NEW : can_replace(entry, kind, call))
		return entry_run_instead(entry, call, NULL);
	/* The call will fail, and its handler gives the best message. */
	if (entry->state == ENTRY_RUNNING)
		return rpc_run(call);
	return rpc_fail(call, fail(&call->error, EEXIST,
				   "'%.*s' has such an entry already, which is not running yet. "
				   "Remove that first.",
				   entry_name_length(entry), entry->key));
}

struct config_entry *entry_find_at_rest(enum entry_role role, const char *key)
{
	uint64_t deadline_ns = monotonic_ns() + PATIENCE_WITH_RETRY_NS;
	struct config_entry *entry;

	control_wait_deadline(&rpc_wait_key, !(entry = entry_lookup(role, key)) || !entry->attempt,
			      deadline_ns);
	return entry;
}

static int refuse_while_loading(struct rpc_call *call, const struct config_entry *entry)
{
	if (!entry_is_held_by_other(entry))
		return 0;
	return rpc_fail(call, fail(&call->error, EBUSY,
				   "A load_config is making or changing '%.*s', and may yet undo "
				   "that. Try again when it has ended.",
				   entry_name_length(entry), entry->key));
}

static int declare(const struct entry_kind *kind, struct rpc_call *call, json_object *records)
{
	char *key = entry_key(kind, call->params);
	struct config_entry *entry = entry_find_at_rest(kind->role, key), *parent;

	free(key);
	/* Then the handler says what is missing. */
	if (!entry_find_parent(kind, call->params, &parent))
		return rpc_run(call);
	return refuse_while_loading(call, entry)
		       ?: refuse_while_loading(call, parent)
		       ?: entry ? run_again(entry, kind, call) : run_new(kind, call, records);
}

/* Its settings and its socket. A controller that cannot have them is deleted again. */
static int declare_parts(const struct entry_kind *kind, struct rpc_call *call)
{
	json_object *calls = json_object_new_array();
	int rc = 0;

	if (kind->save_settings)
		kind->save_settings(call->params, calls);
	config_add_socket_call(call, call->afterwards ?: calls);
	for (size_t i = 0; !rc && i < rpc_length(calls); i++) {
		struct rpc_call next = config_step_call(json_object_array_get_idx(calls, i), NULL);

		rc = config_apply(&next, NULL);
		call->error = next.error;
	}
	if (rc)
		config_undo(call);
	json_object_put(calls);
	return rc;
}

/* ---- Any call ---- */

static int check_not_loading(struct rpc_call *call, json_object *names)
{
	int rc = 0;

	RPC_FOREACH(item, names) {
		const char *name = json_object_get_string(item);

		rc = rc ?: refuse_while_loading(call, disk_maker(name))
			?: refuse_while_loading(call, entry_lookup(ENTRY_SETTINGS, name));
	}
	return rc;
}

static int run_and_refresh(struct rpc_call *call, json_object *names)
{
	const char *set = config_set_disk(call);
	int rc;

	if (set && disk_find_waiting(set) && !call->undo) {
		rc = rpc_fail(call, disk_defer_setting(set, call));
		if (!rc)
			device_note_deferred_setting(call->params);
		return rc;
	}
	rc = rpc_run(call);
	RPC_FOREACH(name, names) {
		struct declared_disk *disk = disk_lookup(json_object_get_string(name));

		if (disk)
			disk_refresh(disk);
	}
	return rc;
}

int config_apply(struct rpc_call *call, json_object *records)
{
	const struct entry_kind *kind = entry_kind_of(call->method);
	json_object *names;
	uint64_t begun;
	int rc;

	if (!rpc_declaration(call->method) || rpc_bool(rpc_declaration(call->method), "query"))
		return rpc_run(call);
	rc = rpc_check(call) ?: examiner_before_call(call) ?: config_prepare(kind, call);
	if (rc)
		return rc;
	begun = examinations_begun();
	names = devices_named_in(call->method, call->params);
	rc = check_not_loading(call, names);
	if (!rc)
		rc = kind ? declare(kind, call, records) ?: declare_parts(kind, call)
			  : run_and_refresh(call, names);
	json_object_put(names);
	examiner_after_call();
	examinations_await_finds(begun, PATIENCE_WITH_EXAMINING_NS);
	return rc;
}
