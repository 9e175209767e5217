/* A configuration's text, parsed and checked, before anything is made. */
#pragma once

#include "vscsi/rpc.h"

struct config_plan {
	/* Entries of the file, each with its "place" in words added. NULL ends a subsystem. */
	json_object *steps;
	json_object *passed_over; /* its keys are the methods that only tune SPDK */
	bool whole;		  /* not just one subsystem */
	bool saved_by_spdk;
	bool saved_by_vscsid;
};

/* Control. Free the plan even after a failure. */
int config_plan_make(struct config_plan *plan, const char *text, size_t bytes, struct error *error);
int config_plan_read(struct config_plan *plan, const char *path, struct error *error);
void config_plan_free(struct config_plan *plan);

/* Logs the methods that only tune SPDK, and appends them to `passed_over` unless that is NULL. */
void config_plan_report(const struct config_plan *plan, json_object *passed_over);

/* It may be a pipe. */
int config_read_file(const char *path, struct printbuf *text, struct error *error);

struct rpc_call config_step_call(json_object *step, json_object *notes);

/* Puts the step's place and method before `cause`, and returns -EINVAL. */
int config_step_fail(json_object *step, const char *cause, struct error *error);
