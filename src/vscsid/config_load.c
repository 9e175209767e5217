/* Loading a configuration: check all of it, make its calls, and only then open its sockets. */
#include <malloc.h>
#include <stdio.h>
#include <string.h>

#include "config.h"
#include "config_plan.h"
#include "devices.h"
#include "spdk.h"
#include "vscsi/vhost.h"

#define MAX_FILE_BYTES	   (64 * MiB)
#define MAX_REPLAY_WAITING 1024

/* Each list holds calls: {"method", "params"}. */
struct load {
	json_object *notes;
	json_object *waiting;	 /* they name a device that is not there yet */
	json_object *afterwards; /* NULL in a replay, as is the next */
	json_object *undo;	 /* oldest first */
	struct error *error;
};

/* ---- Running ---- */

static struct rpc_call call_of(const struct load *load, json_object *step)
{
	return (struct rpc_call){ .method = rpc_string(step, "method"),
				  .params = rpc_member(step, "params"),
				  .notes = load->notes };
}

/* The undoing method gets those of its parameters that the call had, and the name it returned. */
static void note_undo(struct load *load, const struct rpc_call *call)
{
	const char *method = rpc_string(rpc_declaration(call->method), "undo");
	json_object *params;

	if (!method || !load->undo)
		return;
	params = rpc_add_call(load->undo, method);
	json_object_object_foreach(call->params, key, value) {
		if (rpc_declared_param(method, key))
			rpc_add(params, key, json_object_get(value));
	}
	if (json_object_is_type(call->result, json_type_string))
		rpc_add(params, "name", json_object_get(call->result));
}

static int run_step(struct load *load, json_object *step, json_object *afterwards)
{
	struct rpc_call call = call_of(load, step);

	call.afterwards = afterwards;
	call.undo = load->undo;
	if (rpc_run(&call))
		return config_step_fail(step, call.error.text, load->error);
	note_undo(load, &call);
	json_object_put(call.result);
	return 0;
}

static int run_or_postpone(struct load *load, json_object *step)
{
	if (devices_are_ready_for(rpc_string(step, "method"), rpc_member(step, "params")))
		return run_step(load, step, load->afterwards);
	rpc_add(load->waiting, NULL, json_object_get(step));
	return 0;
}

/* One round for each layer of devices that is listed above its base. */
static int retry_waiting(struct load *load)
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

/* The first that still waits fails, and says which device is missing. */
static int stop_waiting(struct load *load)
{
	int rc = 0;

	RPC_FOREACH(step, load->waiting) {
		rc = rc ?: run_step(load, step, load->afterwards);
	}
	if (rc && spdk_defaults_apply(load->notes))
		error_set(load->error, "%s " CONFIG_FOUND_BY_SPDK, load->error->text);
	return rc;
}

static int run_all(struct load *load, json_object *steps)
{
	int rc = 0;

	RPC_FOREACH(step, steps) {
		rc = rc ?: step ? run_or_postpone(load, step) : retry_waiting(load);
	}
	rc = rc ?: stop_waiting(load);
	RPC_FOREACH(step, load->afterwards) {
		rc = rc ?: run_step(load, step, NULL);
	}
	return rc;
}

static void undo_all(struct load *load)
{
	for (size_t i = rpc_length(load->undo); i--;) {
		struct rpc_call call = call_of(load, json_object_array_get_idx(load->undo, i));

		if (rpc_run(&call))
			log_warning("after a failed load, %s: %s", call.method, call.error.text);
		json_object_put(call.result);
	}
}

/* An empty daemon is spared this, as deleting what the load made reverses every call. */
static int check_reversible(const struct config_plan *plan, struct error *error)
{
	if (!bdev_next(NULL) && !vhost_next(NULL))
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
	int rc;

	if (plan->saved_by_spdk || plan->saved_by_vscsid)
		spdk_use_defaults(load.notes, plan->saved_by_spdk);
	rc = check_reversible(plan, error) ?: run_all(&load, plan->steps);
	if (rc)
		undo_all(&load);
	json_object_put(load.notes);
	json_object_put(load.waiting);
	json_object_put(load.afterwards);
	json_object_put(load.undo);
	return rc;
}

typedef int plan_fn(const struct config_plan *plan, struct error *error);

static int process(const char *text, size_t bytes, plan_fn *use, json_object *passed_over,
		   struct error *error)
{
	struct config_plan plan;
	int rc = config_plan_make(&plan, text, bytes, error) ?: use(&plan, error);

	json_object_object_foreach(plan.passed_over, method, value) {
		(void)value;
		rpc_add_string(passed_over, NULL, method);
	}
	if (!rc && rpc_length(passed_over))
		log_notice("%spassed over calls that only tune SPDK: %s",
			   plan.saved_by_spdk ? "disks keep SPDK's serial numbers and WWNs; " : "",
			   json_object_get_string(passed_over));
	config_plan_free(&plan);
	return rc;
}

int config_load(const char *text, size_t bytes, json_object *passed_over, struct error *error)
{
	return process(text, bytes, run_plan, passed_over, error);
}

/* ---- Replays: SPDK's client loads a file by making its calls in turn, on one connection ---- */

static void report_abandoned(json_object *waiting, void *unused)
{
	RPC_FOREACH(step, waiting) {
		log_error("a client's %s was put off until its base appeared, and is dropped, as "
			  "none did",
			  rpc_string(step, "method"));
	}
}

static void note_tuning(struct rpc_call *call)
{
	if (!rpc_bool(call->notes, "tuned"))
		log_notice("passed over %s, and this client's further calls that only tune SPDK",
			   call->method);
	rpc_add_bool(call->notes, "tuned", true);
	if (!strcmp(call->method, SPDK_FIRST_DEVICE_CALL) && !rpc_member(call->notes, "waiting")) {
		spdk_use_defaults(call->notes, true);
		json_object_set_userdata(rpc_add_array(call->notes, "waiting"), NULL,
					 report_abandoned);
	}
}

static bool comes_before_its_base(struct rpc_call *call)
{
	return !strncmp(call->method, "bdev_", strlen("bdev_")) && rpc_check(call) == 0 &&
	       rpc_string(rpc_declaration(call->method), "undo") &&
	       !devices_are_ready_for(call->method, call->params);
}

static void postpone(struct load *load, struct rpc_call *call)
{
	json_object *step = rpc_add_object(load->waiting, NULL);

	rpc_add_string(step, "place", "an earlier call");
	rpc_add_string(step, "method", call->method);
	rpc_add_copies(rpc_add_object(step, "params"), call->params);
	call->result = json_object_new_array(); /* of the devices that it has made */
}

int config_run_call(struct rpc_call *call)
{
	struct load load = { .notes = call->notes, .error = &call->error };
	int rc;

	if (rpc_bool(rpc_declaration(call->method), "tuning"))
		note_tuning(call);
	load.waiting = rpc_member(call->notes, "waiting");
	if (!load.waiting)
		return rpc_run(call);
	if (rpc_length(load.waiting) < MAX_REPLAY_WAITING && comes_before_its_base(call)) {
		postpone(&load, call);
		return 0;
	}
	rc = rpc_run(call) ?: retry_waiting(&load);
	if (!strcmp(call->method, SPDK_LAST_DEVICE_CALL)) {
		rc = rc ?: stop_waiting(&load);
		json_object_object_del(call->notes, "waiting");
	}
	return rc;
}

/* ---- Files ---- */

/* It may be a pipe. */
static int read_file(const char *path, struct printbuf *text, struct error *error)
{
	FILE *file = fopen(path, "re");
	char piece[BUFSIZ];
	size_t bytes;
	int rc = 0;

	if (!file)
		return fail(error, EIO, "%m.");
	while (!rc && (bytes = fread(piece, 1, sizeof(piece), file)))
		if (text->bpos + bytes > MAX_FILE_BYTES ||
		    printbuf_memappend(text, piece, bytes) < 0)
			rc = fail(error, EFBIG, "It is over 64 MiB, so it is no configuration.");
	if (ferror(file))
		rc = fail(error, EIO, "%m.");
	fclose(file);
	return rc;
}

static int process_file(const char *path, plan_fn *use, struct error *error)
{
	json_object *passed_over = json_object_new_array();
	struct printbuf *text = printbuf_new();
	int rc = read_file(path, text, error);

	control_lock();
	rc = rc ?: process(text->buf, text->bpos, use, passed_over, error);
	control_unlock();
	printbuf_free(text);
	json_object_put(passed_over);
	malloc_trim(0);
	return rc ? fail(error, EINVAL, "Cannot load %s: %s", path, error->text) : 0;
}

int config_load_file(const char *path, struct error *error)
{
	return process_file(path, run_plan, error);
}

int config_check_file(const char *path, struct error *error)
{
	int rc = process_file(path, config_plan_check_devices, error);

	if (!rc)
		printf("%s: no mistake found. Its files, drives and sockets were not tried.\n",
		       path);
	return rc;
}
