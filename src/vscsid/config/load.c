#include "load.h"

#include "devices.h"
#include "plan.h"
#include "private.h"
#include "spdk/defaults.h"
#include "spdk/saved.h"

static int run_step(struct load *load, json_object *step, json_object *afterwards)
{
	struct rpc_call call = config_step_call(step, load->notes);

	call.afterwards = afterwards;
	call.undo = load->undo;
	if (config_apply(&call, rpc_member(step, CONFIG_RECORDS_KEY)))
		return config_step_fail(step, call.error.text, load->error);
	if (load->undo)
		config_add_undo_call(&call, load->undo);
	json_object_put(call.result);
	return 0;
}

static int run_or_postpone(struct load *load, json_object *step)
{
	const char *method = rpc_string(step, "method");
	bool opens_socket = load->afterwards && !strcmp(method, CONFIG_SOCKET_METHOD);

	if (!opens_socket && devices_are_ready_for(method, rpc_member(step, "params")))
		return run_step(load, step, load->afterwards);
	rpc_add(opens_socket ? load->afterwards : load->waiting, NULL, json_object_get(step));
	return 0;
}

/* One round for each layer of devices that is listed above its base. */
int load_retry_waiting(struct load *load)
{
	size_t before;
	int rc = 0;

	while (!rc && (before = rpc_length(load->waiting))) {
		for (size_t i = 0; !rc && i < before; i++)
			rc = run_or_postpone(load, json_object_array_get_idx(load->waiting, i));
		json_object_array_del_idx(load->waiting, 0, before);
		if (rpc_length(load->waiting) == before)
			break;
	}
	return rc;
}

int load_stop_waiting(struct load *load)
{
	int rc = 0;

	RPC_FOREACH(step, load->waiting) {
		rc = rc ?: run_step(load, step, load->afterwards);
	}
	if (rc && spdk_defaults_apply(load->notes))
		error_set(load->error, "%s " SPDK_FINDS_BY_ITSELF, load->error->text);
	return rc;
}

static int run_all(struct load *load, json_object *steps)
{
	int rc = 0;

	RPC_FOREACH(step, steps) {
		rc = rc ?: step ? run_or_postpone(load, step) : load_retry_waiting(load);
	}
	rc = rc ?: load_stop_waiting(load);
	RPC_FOREACH(step, load->afterwards) {
		rc = rc ?: run_step(load, step, NULL);
	}
	return rc;
}

static void undo_all(struct load *load)
{
	for (size_t i = rpc_length(load->undo); i--;) {
		struct rpc_call call =
			config_step_call(json_object_array_get_idx(load->undo, i), load->notes);

		if (config_apply(&call, NULL))
			log_warning("after a failed load, %s: %s", call.method, call.error.text);
		json_object_put(call.result);
	}
}

/* An empty daemon needs no such check, as deleting what the load made reverses every call. */
static int check_reversible(const struct config_plan *plan, struct error *error)
{
	if (!entry_next(ENTRY_DEVICES, NULL) && !entry_next(ENTRY_CONTROLLER, NULL))
		return 0;
	RPC_FOREACH(step, plan->steps) {
		json_object *method = step ? rpc_declaration(rpc_string(step, "method")) : NULL;

		if (method && !rpc_bool(method, "query") && !rpc_member(method, "undo"))
			return config_step_fail(step,
						"It could not be undone if a later entry failed. "
						"Take it out, and make that call by itself.",
						error);
	}
	return 0;
}

static int run_plan(const struct config_plan *plan, struct error *error)
{
	struct load load = {
		.notes = json_object_new_object(),
		.waiting = json_object_new_array(),
		.afterwards = json_object_new_array(),
		.undo = json_object_new_array(),
		.error = error,
	};
	json_object *excluded = examine_exclude(plan->steps);
	int rc;

	if (plan->saved_by_spdk || plan->saved_by_vscsid)
		spdk_use_defaults(load.notes, plan->saved_by_spdk);
	save_hold_changes(&load);
	rc = check_reversible(plan, error) ?: run_all(&load, plan->steps);
	if (rc)
		undo_all(&load);
	save_release_changes();
	examine_end_exclusion(excluded);
	json_object_put(load.notes);
	json_object_put(load.waiting);
	json_object_put(load.afterwards);
	json_object_put(load.undo);
	return rc;
}

int config_load(const char *text, size_t bytes, json_object *passed_over, struct error *error)
{
	struct config_plan plan;
	int rc = config_plan_make(&plan, text, bytes, error) ?: run_plan(&plan, error);

	if (!rc)
		config_plan_report(&plan, passed_over);
	config_plan_free(&plan);
	return rc;
}
