#include "config_plan.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config.h"
#include "spdk.h"

#define DIGITS "0123456789"

int config_step_fail(json_object *step, const char *cause, struct error *error)
{
	return fail(error, EINVAL, "%s (%s): %s", rpc_string(step, "place") ?: "at the end",
		    rpc_string(step, "method"), cause);
}

/* ---- Entries ---- */

static bool only_tunes_spdk(const char *method)
{
	json_object *declaration = rpc_declaration(method);

	/* The pattern is for the modules that a later SPDK adds. */
	return declaration ? rpc_bool(declaration, "tuning")
			   : fnmatch("*_set_options", method, 0) == 0;
}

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
	if (only_tunes_spdk(call.method)) {
		rpc_add_bool(plan->passed_over, call.method, true);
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

/* ---- Foreseeing devices ---- */

/* Each is a set of keys. A stem and any number after it may be a name. */
struct foreseen {
	json_object *names, *stems;
};

/* A declaration's "makes" is a name in which {param} stands for a parameter and # for a number. */
static void foresee_by_pattern(struct foreseen *foreseen, const char *pattern, json_object *params)
{
	const char *open = strchrnul(pattern, '{'), *close = strchrnul(open, '}');
	char *key = xasprintf("%.*s", *open ? (int)(close - open - 1) : 0, open + !!*open);
	char *name = xasprintf("%.*s%s%s", (int)(open - pattern), pattern,
			       rpc_string(params, key) ?: "", close + !!*close);
	bool numbered = pattern[strlen(pattern) - 1] == '#';

	name[strlen(name) - numbered] = '\0';
	rpc_add_bool(numbered ? foreseen->stems : foreseen->names, name, true);
	free(name);
	free(key);
}

static void foresee(struct foreseen *foreseen, json_object *step)
{
	json_object *declaration = rpc_declaration(rpc_string(step, "method"));
	json_object *params = rpc_member(step, "params");

	if (rpc_string(declaration, "makes"))
		foresee_by_pattern(foreseen, rpc_string(declaration, "makes"), params);
	if (rpc_string(declaration, "undo") && rpc_string(params, "name"))
		rpc_add_bool(foreseen->names, rpc_string(params, "name"), true);
}

static bool is_foreseen(const struct foreseen *foreseen, const char *name)
{
	char *stem = xstrdup(name);
	size_t length = strlen(stem);
	bool found = rpc_member(foreseen->names, name);

	while (!found && length && strchr(DIGITS, stem[--length])) {
		stem[length] = '\0';
		found = rpc_member(foreseen->stems, stem);
	}
	free(stem);
	return found;
}

static int check_named_devices(const struct config_plan *plan, const struct foreseen *foreseen,
			       json_object *step, struct error *error)
{
	json_object *names =
		rpc_named_devices(rpc_string(step, "method"), rpc_member(step, "params"));
	int rc = 0;

	RPC_FOREACH(item, names) {
		const char *name = json_object_get_string(item);
		uuid_t uuid;

		/*
		 * A UUID may be that of any device. But SPDK saves names, so in its files a UUID
		 * is the name of a logical volume.
		 */
		if (rc || is_foreseen(foreseen, name) ||
		    (!plan->saved_by_spdk && uuid_parse(name, uuid) == 0))
			continue;
		error_set(error, "No entry makes a block device named '%.127s'. %s", name,
			  plan->saved_by_spdk ? CONFIG_FOUND_BY_SPDK
					      : "Add one, or mend the name.");
		rc = config_step_fail(step, error->text, error);
	}
	json_object_put(names);
	return rc;
}

int config_plan_check_devices(const struct config_plan *plan, struct error *error)
{
	struct foreseen foreseen = { json_object_new_object(), json_object_new_object() };
	int rc = 0;

	RPC_FOREACH(step, plan->steps) {
		if (step)
			foresee(&foreseen, step);
	}
	RPC_FOREACH(step, plan->steps) {
		if (step && plan->whole && !rc)
			rc = check_named_devices(plan, &foreseen, step, error);
	}
	json_object_put(foreseen.names);
	json_object_put(foreseen.stems);
	return rc;
}
