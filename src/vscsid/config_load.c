/* Loading a configuration: check all of it, make its calls, and only then open its sockets. */
#include <fnmatch.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config.h"
#include "devices.h"

#define MAX_FILE_BYTES (64 * MiB)

/* These size SPDK's pools and choose among its insides. No disk depends on one. */
static const char *const tuning_methods[] = {
	"*_set_options",	   "sock_set_default_impl", "bdev_nvme_set_hotplug",
	"framework_set_scheduler", "framework_start_init",
};

/* A step is an entry of the file, {"method", "params"}, with its "place" in words added. */
struct load {
	json_object *steps;
	json_object *passed_over;
	json_object *waiting;	 /* steps that name a device that is not there yet */
	json_object *afterwards; /* calls */
	json_object *undo;	 /* calls, oldest first */
	struct error *error;
};

static struct rpc_call call_of(json_object *step)
{
	return (struct rpc_call){ .method = rpc_string(step, "method"),
				  .params = rpc_member(step, "params") };
}

static int fail_at(struct load *load, json_object *step, const struct rpc_call *call)
{
	return fail(load->error, EINVAL, "%s (%s): %s", rpc_string(step, "place") ?: "at the end",
		    call->method, call->error.text);
}

/* ---- Checking ---- */

static bool pass_over(struct load *load, const char *method)
{
	bool tuning = false;

	for (size_t i = 0; i < ARRAY_SIZE(tuning_methods); i++)
		tuning |= fnmatch(tuning_methods[i], method, 0) == 0;
	if (!tuning || rpc_declaration(method))
		return false;
	rpc_add_bool(load->passed_over, method, true);
	return true;
}

static int plan_entry(struct load *load, json_object *entry, const char *place)
{
	const char *method = rpc_string(entry, "method");
	struct rpc_call call;

	if (!method)
		return fail(load->error, EINVAL, "%s: It must be an object with a \"method\".",
			    place);
	json_object_object_foreach(entry, key, value) {
		(void)value;
		if (strcmp(key, "method") != 0 && strcmp(key, "params") != 0 &&
		    !rpc_member(entry, "params"))
			return fail(load->error, EINVAL,
				    "%s (%s): It has \"%s\" but no \"params\".", place, method,
				    key);
	}
	if (pass_over(load, method))
		return 0;
	if (!strcmp(method, "framework_load_config"))
		return fail(load->error, EINVAL, "%s: A configuration cannot load another.", place);
	if (!rpc_member(entry, "params"))
		rpc_add_object(entry, "params");
	rpc_add_string(entry, "place", place);
	rpc_add(load->steps, NULL, json_object_get(entry));
	call = call_of(entry);
	return rpc_check(&call) ? fail_at(load, entry, &call) : 0;
}

static int plan_subsystem(struct load *load, json_object *subsystem)
{
	const char *name = rpc_string(subsystem, "subsystem") ?: "";
	json_object *entries;
	unsigned number = 0;
	char place[128];

	if (!json_object_object_get_ex(subsystem, "config", &entries) ||
	    (entries && !json_object_is_type(entries, json_type_array)))
		return fail(load->error, EINVAL,
			    "subsystem '%.64s': It must have a \"config\", a list of calls.", name);
	RPC_FOREACH(entry, entries) {
		snprintf(place, sizeof(place), "subsystem '%.64s', entry %u", name, ++number);
		if (!json_object_is_type(entry, json_type_array) && plan_entry(load, entry, place))
			return -EINVAL;
		RPC_FOREACH(batched, entry) {
			if (plan_entry(load, batched, place))
				return -EINVAL;
		}
	}
	rpc_add(load->steps, NULL, NULL); /* marks the subsystem's end */
	return 0;
}

static int plan_document(struct load *load, json_object *document)
{
	json_object *subsystems = rpc_member(document, "subsystems");

	if (rpc_number(document, CONFIG_FORMAT_KEY) > CONFIG_FORMAT)
		return fail(load->error, EINVAL, "A later vscsid saved it. Load it with that one.");
	if (!subsystems && rpc_member(document, "subsystem"))
		return plan_subsystem(load, document);
	if (!json_object_is_type(subsystems, json_type_array))
		return fail(load->error, EINVAL,
			    "It has no \"subsystems\" list. save_config shows the form.");
	RPC_FOREACH(subsystem, subsystems) {
		if (plan_subsystem(load, subsystem))
			return -EINVAL;
	}
	return 0;
}

/* ---- Running ---- */

/* The undoing method gets those of its parameters that the call had, and the name it returned. */
static void note_undo(struct load *load, const struct rpc_call *call)
{
	const char *method = rpc_string(rpc_declaration(call->method), "undo");
	json_object *params;

	if (!method)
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
	struct rpc_call call = call_of(step);

	call.afterwards = afterwards;
	if (rpc_run(&call))
		return fail_at(load, step, &call);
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

	do {
		json_object *steps = load->waiting;

		before = rpc_length(steps);
		load->waiting = json_object_new_array();
		RPC_FOREACH(step, steps) {
			rc = rc ?: run_or_postpone(load, step);
		}
		json_object_put(steps);
	} while (!rc && rpc_length(load->waiting) < before);
	return rc;
}

static int run_all(struct load *load)
{
	int rc = 0;

	RPC_FOREACH(step, load->steps) {
		rc = rc ?: step ? run_or_postpone(load, step) : retry_waiting(load);
	}
	/* The first of these fails, and says which device is missing. */
	RPC_FOREACH(step, load->waiting) {
		rc = rc ?: run_step(load, step, load->afterwards);
	}
	RPC_FOREACH(step, load->afterwards) {
		rc = rc ?: run_step(load, step, NULL);
	}
	return rc;
}

static void undo_all(struct load *load)
{
	for (size_t i = rpc_length(load->undo); i--;) {
		struct rpc_call call = call_of(json_object_array_get_idx(load->undo, i));

		if (rpc_run(&call))
			log_warning("after a failed load, %s: %s", call.method, call.error.text);
		json_object_put(call.result);
	}
}

static int process(const char *text, size_t bytes, bool run, json_object *passed_over,
		   struct error *error)
{
	json_object *document = rpc_parse_document(text, bytes, error);
	struct load load = {
		.steps = json_object_new_array(),
		.passed_over = json_object_new_object(),
		.waiting = json_object_new_array(),
		.afterwards = json_object_new_array(),
		.undo = json_object_new_array(),
		.error = error,
	};
	int rc = document ? plan_document(&load, document) : -EINVAL;

	if (!rc && run)
		rc = run_all(&load);
	if (rc)
		undo_all(&load);
	json_object_object_foreach(load.passed_over, method, value) {
		(void)value;
		rpc_add_string(passed_over, NULL, method);
	}
	if (!rc && rpc_length(passed_over))
		log_notice("passed over calls that only tune SPDK: %s",
			   json_object_get_string(passed_over));
	json_object_put(load.steps);
	json_object_put(load.passed_over);
	json_object_put(load.waiting);
	json_object_put(load.afterwards);
	json_object_put(load.undo);
	json_object_put(document);
	return rc;
}

int config_load(const char *text, size_t bytes, json_object *passed_over, struct error *error)
{
	return process(text, bytes, true, passed_over, error);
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

static int process_file(const char *path, bool run, struct error *error)
{
	json_object *passed_over = json_object_new_array();
	struct printbuf *text = printbuf_new();
	int rc = read_file(path, text, error);

	control_lock();
	rc = rc ?: process(text->buf, text->bpos, run, passed_over, error);
	control_unlock();
	printbuf_free(text);
	json_object_put(passed_over);
	malloc_trim(0);
	return rc ? fail(error, EINVAL, "Cannot load %s: %s", path, error->text) : 0;
}

int config_load_file(const char *path, struct error *error)
{
	return process_file(path, true, error);
}

int config_check_file(const char *path, struct error *error)
{
	return process_file(path, false, error);
}
