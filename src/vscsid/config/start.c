/* Starting from a file: every entry is declared first, and each runs as soon as it can. */
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>

#include "devices.h"
#include "keys.h"
#include "plan.h"
#include "private.h"
#include "spdk/defaults.h"
#include "spdk/saved.h"

/* How long the start waits without progress before it serves RPC, and before it is ready. */
#define PATIENCE_BEFORE_RPC_NS	 (2 * NS_PER_S)
#define PATIENCE_BEFORE_READY_NS (30 * NS_PER_S)

struct start {
	const struct config_plan *plan;
	bool only_checks, skipped_change;
	json_object *notes;
	json_object *sockets; /* calls, declared last so that no VM finds a disk missing */
	json_object *others;  /* calls that declare nothing, and whose device was not there */
	struct error *error;
};

/* While the start can still be stopped. */
static struct error *mistake;
static bool found_mistake, is_own_file;

bool start_note_mistake(json_object *origin, const struct error *error)
{
	if (!mistake || !origin)
		return false;
	/* A call that was accepted while its disk was away may only now turn out not to fit. */
	if (is_own_file && error->errnum != EADDRINUSE)
		return false;
	if (!found_mistake)
		config_step_fail(origin, error->text, mistake);
	found_mistake = true;
	control_wake(&rpc_wait_key);
	return true;
}

static bool has_settled(uint64_t patience_ns)
{
	uint64_t last_end_ns;

	return !attempts_untried(&last_end_ns) || monotonic_ns() - last_end_ns > patience_ns;
}

bool config_has_settled(void)
{
	uint64_t last_end_ns;

	return mistake || has_settled(PATIENCE_BEFORE_READY_NS) ||
	       (attempts_untried(&last_end_ns) == examinations_pending() && !examinations_matter());
}

static bool is_cut_short(void)
{
	return found_mistake || rpc_is_stopping();
}

static void await_settling(uint64_t patience_ns)
{
	uint64_t last_end_ns;

	/* Each attempt that ends moves the deadline. */
	while (!is_cut_short() && !has_settled(patience_ns)) {
		attempts_untried(&last_end_ns);
		control_wait_deadline(&rpc_wait_key,
				      is_cut_short() || !attempts_untried(&last_end_ns),
				      last_end_ns + patience_ns);
	}
}

void config_await_settling(void)
{
	if (!config_has_settled())
		await_settling(PATIENCE_BEFORE_READY_NS);
	examinations_await_all(PATIENCE_BEFORE_READY_NS);
}

static int run_what_can_run(void)
{
	attempts_start();
	await_settling(PATIENCE_BEFORE_RPC_NS);
	return found_mistake ? -EINVAL : 0;
}

/* ---- Declaring ---- */

static void set_origin(struct config_entry *entry, json_object *step, const struct start *start)
{
	json_object_put(entry->origin);
	entry->origin = json_object_new_object();
	rpc_add(entry->origin, "place", json_object_get(rpc_member(step, "place")));
	rpc_add(entry->origin, "method", json_object_get(rpc_member(step, "method")));
	rpc_add(entry->origin, "notes", json_object_get(start->notes));
}

static int check_new(const struct entry_kind *kind, struct rpc_call *call,
		     const struct start *start)
{
	const struct config_entry *twin = entry_find(call->method, call->params);
	struct config_entry *parent;

	if (twin && !entry_is_setting(kind))
		return fail(&call->error, EEXIST, "'%.*s' exists already: %s makes that too.",
			    entry_name_length(twin), twin->key,
			    rpc_string(twin->origin, "place") ?: "an earlier entry");
	if (!entry_find_parent(kind, call->params, &parent))
		return fail(&call->error, ENODEV,
			    "No earlier entry makes the %s '%.127s'. Add one, or mend the name.",
			    kind->role == ENTRY_DEVICES ? "cluster" : "controller",
			    rpc_string(call->params,
				       kind->role == ENTRY_DEVICES ? "cluster_name" : "ctrlr"));
	if (kind->hide_secrets && !start->only_checks &&
	    kind->hide_secrets(call->params, &call->error))
		return -EIO;
	return disks_check_claims(kind, call->params, NULL, &call->error);
}

static int declare(const struct entry_kind *kind, struct rpc_call *call, json_object *step,
		   struct start *start)
{
	int rc = check_new(kind, call, start);
	struct config_entry *entry = entry_find(call->method, call->params);

	/*
	 * A check cannot know what a running daemon has, or what a call that it skipped would
	 * delete.
	 */
	if (start->only_checks &&
	    (rc == -ENODEV ? !start->plan->whole : rc && start->skipped_change))
		return 0;
	if (rc)
		return rc;
	if (entry) {
		entry_will_change(entry);
		rpc_add_copies(entry->params, call->params);
	} else {
		entry = entry_add(kind, call->params);
	}
	set_origin(entry, step, start);
	entry_set_state(entry, ENTRY_WAITING);
	entry_wake(entry);
	config_add_socket_call(call, start->sockets);
	return records_load(entry, rpc_member(step, CONFIG_RECORDS_KEY), &call->error);
}

/* A deletion, a resize or the like. The entries before it run first, if they can. */
static int run_other(struct rpc_call *call, json_object *step, struct start *start)
{
	bool is_query = rpc_bool(rpc_declaration(call->method), "query");
	int rc;

	start->skipped_change |= !is_query;
	if (!start->only_checks && !is_query && run_what_can_run())
		return 0;
	if (start->only_checks || !devices_are_ready_for(call->method, call->params)) {
		rpc_add(start->others, NULL, json_object_get(step));
		return 0;
	}
	rc = config_apply(call, NULL);
	json_object_put(call->result);
	return rc;
}

/* It may add to an entry that has run already, if a call between them has waited for that. */
static int declare_or_add(const struct entry_kind *kind, struct rpc_call *call, json_object *step,
			  struct start *start)
{
	struct config_entry *entry = entry_find(call->method, call->params);
	int adds = entry_check_addition(entry, call), rc = 0;

	if (adds <= 0)
		return adds ?: declare(kind, call, step, start);
	if (entry->state == ENTRY_RUNNING || entry->attempt)
		rc = rpc_run(call);
	if (rc == 0)
		entry_add_call(entry, call->params);
	return rc;
}

static int take_step(json_object *step, struct start *start)
{
	struct rpc_call call = config_step_call(step, start->notes);
	const struct entry_kind *kind = entry_kind_of(call.method);
	const char *set;
	int rc;

	call.afterwards = start->sockets;
	/* If an earlier call has run the entries before it, a store may have been found by now. */
	rc = kind && !start->only_checks ? examiner_before_call(&call) : 0;
	rc = rc ?: config_prepare(kind, &call);
	set = config_set_disk(&call);
	if (!rc && kind) {
		rc = declare_or_add(kind, &call, step, start);
	} else if (!rc && set && !bdev_find(set, NULL)) {
		rc = disk_defer_setting(set, &call);
		set_origin(entry_lookup(ENTRY_SETTINGS, set), step, start);
	} else if (!rc) {
		rc = run_other(&call, step, start);
	}
	if (found_mistake)
		return -EINVAL;
	return rc ? config_step_fail(step, call.error.text, start->error) : 0;
}

static int declare_all(struct start *start)
{
	int rc = 0;

	RPC_FOREACH(step, start->plan->steps) {
		if (step && !strcmp(rpc_string(step, "method"), CONFIG_SOCKET_METHOD))
			rpc_add(start->sockets, NULL, json_object_get(step));
		else if (step)
			rc = rc ?: take_step(step, start);
	}
	RPC_FOREACH(step, start->sockets) {
		rc = rc ?: take_step(step, start);
	}
	return rc;
}

/* ---- Checking the whole ---- */

static bool is_uuid(const char *name)
{
	uuid_t uuid;

	return uuid_parse(name, uuid) == 0;
}

static int report_unknown(json_object *step, const char *name, const struct start *start)
{
	error_set(start->error, "No entry makes a block device named '%.127s'. %s", name,
		  start->plan->saved_by_spdk ? SPDK_FINDS_BY_ITSELF : "Add one, or mend the name.");
	return config_step_fail(step, start->error->text, start->error);
}

/*
 * A UUID may be that of any device, and so may a name that comes from one. But SPDK saves names, so
 * in its files a UUID is the name of one of its own volumes. An alias may be in any volume store.
 */
static bool may_yet_come(struct declared_disk *disk, const struct start *start)
{
	const struct config_entry *maker = disk_find_maker(disk);

	if (strchr(disk->name, '/') || (is_own_file && (maker || is_uuid(disk->name))))
		return true;
	if (maker)
		return disk->bdev || disk->record || maker->state != ENTRY_RUNNING ||
		       maker->kind->opens_storage;
	for (struct config_entry *entry = NULL; (entry = entry_next(ENTRY_DISCOVERY, entry));)
		if (entry->kind->may_lead_to(entry->params, disk->name))
			return true;
	if (start->plan->saved_by_spdk)
		return false;
	if (is_uuid(disk->name) && examinations_pending())
		return true;
	for (struct config_entry *entry = NULL; (entry = entry_next(ENTRY_DEVICES, entry));)
		if (entry->state == ENTRY_WAITING &&
		    (is_uuid(disk->name) || (entry->use_count && is_uuid(entry->uses->disk->name))))
			return true;
	return false;
}

static int check_entry(struct config_entry *entry, const struct start *start)
{
	for (unsigned i = 0; start->plan->whole && i < entry->use_count; i++)
		if (!may_yet_come(entry->uses[i].disk, start))
			return report_unknown(entry->origin, entry->uses[i].disk->name, start);
	/* At a start, the disk waits for the key instead. */
	if (entry_check_depth(entry, start->error) ||
	    (start->only_checks && start->plan->whole && keys_check_declared(entry, start->error)))
		return config_step_fail(entry->origin, start->error->text, start->error);
	return 0;
}

static int check_entries(const struct start *start)
{
	int rc = 0;

	for (enum entry_role role = 0; role < ENTRY_ROLE_COUNT; role++)
		for (struct config_entry *entry = NULL; !rc && (entry = entry_next(role, entry));)
			rc = entry->origin ? check_entry(entry, start) : 0;
	return rc;
}

static int finish_other(json_object *step, const struct start *start)
{
	struct rpc_call call = config_step_call(step, start->notes);
	json_object *names = devices_named_in(call.method, call.params);
	bool has_its_devices = devices_are_ready_for(call.method, call.params);
	int rc = 0;

	RPC_FOREACH(name, names) {
		struct declared_disk *disk = disk_declare(json_object_get_string(name), NULL);

		if (!rc && start->plan->whole && !has_its_devices && !may_yet_come(disk, start))
			rc = report_unknown(step, disk->name, start);
		disk_free_if_unused(disk);
	}
	json_object_put(names);
	if (rc || start->only_checks)
		return rc;
	if (config_apply(&call, NULL) && has_its_devices)
		rc = config_step_fail(step, call.error.text, start->error);
	else if (call.error.text[0])
		log_error("%s (%s) is left out: %s", rpc_string(step, "place"), call.method,
			  call.error.text);
	json_object_put(call.result);
	return rc;
}

/* ---- The file ---- */

static int run_plan(struct start *start)
{
	json_object *excluded = examine_exclude(start->plan->steps);
	int rc;

	if (start->plan->saved_by_spdk || start->plan->saved_by_vscsid)
		spdk_use_defaults(start->notes, start->plan->saved_by_spdk);
	is_own_file = start->plan->saved_by_vscsid;
	rc = declare_all(start) ?: check_entries(start);
	/* Only now is it known which parts a split has, and which UUIDs there are. */
	if (!rc && !start->only_checks)
		rc = run_what_can_run() ?: check_entries(start);
	RPC_FOREACH(step, start->others) {
		rc = rc ?: finish_other(step, start);
	}
	examine_end_exclusion(excluded);
	return rc;
}

static int process_file(const char *path, bool only_checks, struct error *error)
{
	struct config_plan plan;
	struct start start = { .plan = &plan, .only_checks = only_checks, .error = error };
	int rc;

	control_lock();
	start.notes = json_object_new_object();
	start.sockets = json_object_new_array();
	start.others = json_object_new_array();
	mistake = error;
	rc = config_plan_read(&plan, path, error);
	plan.whole |= !only_checks;
	rc = rc ?: run_plan(&start);
	mistake = NULL;
	if (!rc)
		config_plan_report(&plan, NULL);
	config_plan_free(&plan);
	json_object_put(start.notes);
	json_object_put(start.sockets);
	json_object_put(start.others);
	control_unlock();
	malloc_trim(0);
	return rc ? fail(error, EINVAL, "Cannot load %s: %s", path, error->text) : 0;
}

int config_start(const char *path, struct error *error)
{
	control_lock();
	disks_watch();
	if (!path)
		attempts_start();
	control_unlock();
	return path ? process_file(path, false, error) : 0;
}

int config_check_file(const char *path, struct error *error)
{
	int rc = process_file(path, true, error);

	if (!rc)
		printf("%s: no mistake found. Its files, drives and sockets were not tried.\n",
		       path);
	return rc;
}
