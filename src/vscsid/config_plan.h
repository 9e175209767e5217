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
void config_plan_free(struct config_plan *plan);

/* Fails if a step names a device that no step could make. It opens none, so it may miss one. */
int config_plan_check_devices(const struct config_plan *plan, struct error *error);

/* Puts the step's place and method before `cause`, and returns -EINVAL. */
int config_step_fail(json_object *step, const char *cause, struct error *error);

/* Ends the message about a device that is missing from a configuration of SPDK's. */
#define CONFIG_FOUND_BY_SPDK                                                                       \
	"SPDK finds logical volumes, GPT partitions and arrays with a superblock by itself, and "  \
	"vscsid cannot serve those. Copy the data to a file or drive first."
