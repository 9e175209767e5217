#include "replay.h"

#include <string.h>

#include "config/config.h"
#include "config/devices.h"
#include "config/load.h"
#include "config/plan.h"
#include "defaults.h"
#include "saved.h"

#define MAX_REPLAY_WAITING 1024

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

static int apply_what_matters(struct rpc_call *tuning)
{
	json_object *step = spdk_translate_tuning_call(tuning->method, tuning->params);
	struct rpc_call call;
	int rc;

	if (!step)
		return 0;
	call = config_step_call(step, NULL);
	rc = config_apply(&call, NULL);
	tuning->error = call.error;
	json_object_put(step);
	return rc;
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

int spdk_run_call(struct rpc_call *call)
{
	struct load load = { .notes = call->notes, .error = &call->error };
	int rc;

	if (rpc_bool(rpc_declaration(call->method), "ignored")) {
		note_tuning(call);
		if ((rc = apply_what_matters(call)))
			return rc;
	}
	load.waiting = rpc_member(call->notes, "waiting");
	if (!load.waiting)
		return config_apply(call, NULL);
	if (rpc_length(load.waiting) < MAX_REPLAY_WAITING && comes_before_its_base(call)) {
		postpone(&load, call);
		return 0;
	}
	rc = config_apply(call, NULL) ?: load_retry_waiting(&load);
	if (!strcmp(call->method, SPDK_LAST_DEVICE_CALL)) {
		rc = rc ?: load_stop_waiting(&load);
		json_object_object_del(call->notes, "waiting");
	}
	return rc;
}
