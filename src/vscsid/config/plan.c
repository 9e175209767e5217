#include "plan.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config.h"
#include "spdk/saved.h"

#define MAX_FILE_BYTES (64 * MiB)

int config_step_fail(json_object *step, const char *cause, struct error *error)
{
	return fail(error, EINVAL, "%s (%s): %s", rpc_string(step, "place") ?: "at the end",
		    rpc_string(step, "method"), cause);
}

struct rpc_call config_step_call(json_object *step, json_object *notes)
{
	return (struct rpc_call){ .method = rpc_string(step, "method"),
				  .params = rpc_member(step, "params"),
				  .notes = notes };
}

/* ---- Entries ---- */

static int plan_entry(struct config_plan *plan, json_object *entry, const char *place,
		      struct error *error)
{
	struct rpc_call call = { .method = rpc_string(entry, "method") };

	if (!call.method)
		return fail(error, EINVAL, "%s: It must be an object with a \"method\".", place);
	json_object_object_foreach(entry, key, value) {
		(void)value;
		if (strcmp(key, "method") != 0 && strcmp(key, "params") != 0 &&
		    !rpc_member(entry, "params"))
			return fail(error, EINVAL, "%s (%s): It has \"%s\" but no \"params\".",
				    place, call.method, key);
	}
	if (spdk_is_tuning_call(call.method)) {
		json_object *step =
			spdk_translate_tuning_call(call.method, rpc_member(entry, "params"));

		rpc_add_bool(plan->passed_over, call.method, true);
		if (step)
			rpc_add_string(rpc_add(plan->steps, NULL, step), "place", place);
		return 0;
	}
	if (!strcmp(call.method, "framework_load_config"))
		return fail(error, EINVAL, "%s: A configuration cannot load another.", place);
	call.params = rpc_member(entry, "params") ?: rpc_add_object(entry, "params");
	rpc_add_string(entry, "place", place);
	rpc_add(plan->steps, NULL, json_object_get(entry));
	return rpc_check(&call) ? config_step_fail(entry, call.error.text, error) : 0;
}

static int plan_subsystem(struct config_plan *plan, json_object *subsystem, struct error *error)
{
	const char *name = rpc_string(subsystem, "subsystem") ?: "";
	json_object *entries;
	unsigned number = 0;
	char place[128];

	if (!json_object_object_get_ex(subsystem, "config", &entries) ||
	    (entries && !json_object_is_type(entries, json_type_array)))
		return fail(error, EINVAL,
			    "subsystem '%.64s': It must have a \"config\", a list of calls.", name);
	RPC_FOREACH(entry, entries) {
		snprintf(place, sizeof(place), "subsystem '%.64s', entry %u", name, ++number);
		if (!json_object_is_type(entry, json_type_array) &&
		    plan_entry(plan, entry, place, error))
			return -EINVAL;
		RPC_FOREACH(batched, entry) {
			if (plan_entry(plan, batched, place, error))
				return -EINVAL;
		}
	}
	rpc_add(plan->steps, NULL, NULL);
	return 0;
}

static int plan_document(struct config_plan *plan, json_object *document, struct error *error)
{
	json_object *subsystems = rpc_member(document, "subsystems");

	if (rpc_number(document, CONFIG_FORMAT_KEY) > CONFIG_FORMAT)
		return fail(error, EINVAL, "A later vscsid saved it. Load it with that one.");
	if (!subsystems && rpc_member(document, "subsystem"))
		return plan_subsystem(plan, document, error);
	if (!json_object_is_type(subsystems, json_type_array))
		return fail(error, EINVAL,
			    "It has no \"subsystems\" list. save_config shows the form.");
	plan->whole = true;
	RPC_FOREACH(subsystem, subsystems) {
		if (plan_subsystem(plan, subsystem, error))
			return -EINVAL;
	}
	return 0;
}

int config_plan_make(struct config_plan *plan, const char *text, size_t bytes, struct error *error)
{
	json_object *document = rpc_parse_document(text, bytes, error);
	int rc;

	*plan = (struct config_plan){ .steps = json_object_new_array(),
				      .passed_over = json_object_new_object() };
	rc = document ? plan_document(plan, document, error) : -EINVAL;
	plan->saved_by_vscsid = rpc_member(document, CONFIG_FORMAT_KEY);
	plan->saved_by_spdk =
		!plan->saved_by_vscsid && rpc_member(plan->passed_over, SPDK_FIRST_DEVICE_CALL);
	json_object_put(document);
	return rc;
}

void config_plan_free(struct config_plan *plan)
{
	json_object_put(plan->steps);
	json_object_put(plan->passed_over);
}

void config_plan_report(const struct config_plan *plan, json_object *passed_over)
{
	json_object *methods = passed_over ? json_object_get(passed_over) : json_object_new_array();

	json_object_object_foreach(plan->passed_over, method, value) {
		(void)value;
		rpc_add_string(methods, NULL, method);
	}
	if (rpc_length(methods))
		log_notice("%spassed over calls that only tune SPDK: %s",
			   plan->saved_by_spdk ? "disks keep SPDK's serial numbers and WWNs; " : "",
			   json_object_get_string(methods));
	json_object_put(methods);
}

/* ---- Files ---- */

int config_read_file(const char *path, struct printbuf *text, struct error *error)
{
	FILE *file = fopen(path, "re");
	char piece[BUFSIZ];
	size_t bytes;
	int rc = 0;

	if (!file)
		return fail(error, EIO, "%m.");
	setbuf(file, NULL); /* it may hold keys */
	while (!rc && (bytes = fread(piece, 1, sizeof(piece), file)))
		if (text->bpos + bytes > MAX_FILE_BYTES)
			rc = fail(error, EFBIG, "It is over 64 MiB, so it is no configuration.");
		else
			rpc_text_append(text, piece, bytes);
	explicit_bzero(piece, sizeof(piece));
	if (ferror(file))
		rc = fail(error, EIO, "%m.");
	fclose(file);
	return rc;
}

int config_plan_read(struct config_plan *plan, const char *path, struct error *error)
{
	struct printbuf *text = printbuf_new();
	int rc = config_read_file(path, text, error);

	*plan = (struct config_plan){ 0 };
	rc = rc ?: config_plan_make(plan, text->buf, text->bpos, error);
	rpc_text_free(text);
	return rc;
}
