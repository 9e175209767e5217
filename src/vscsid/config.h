/* The configuration: the calls that would make the daemon as it is, grouped by subsystem. */
#pragma once

#include "vscsi/rpc.h"

/* Of a saved file, under CONFIG_FORMAT_KEY. A file without it has format 1. */
#define CONFIG_FORMAT	  1
#define CONFIG_FORMAT_KEY "vscsid_format"

/* ---- Saving. Control. ---- */

json_object *config_snapshot(void);

/* ---- Loading ---- */

/*
 * Control, waits. On failure it undoes what it has done. Appends to `passed_over` the name of
 * each method that only tunes SPDK.
 */
int config_load(const char *text, size_t bytes, json_object *passed_over, struct error *error);

/* Control, waits. As rpc_run(), for a client that may be replaying what SPDK saved. */
int config_run_call(struct rpc_call *call);

/* Whether the call comes from a configuration that the daemon loads, or that a client replays. */
static inline bool config_is_source_of(const struct rpc_call *call)
{
	return call->afterwards || rpc_member(call->notes, "tuned");
}

/* Without the control lock. */
int config_load_file(const char *path, struct error *error);
int config_check_file(const char *path, struct error *error);

/* ---- Keeping it saved. Without a claim the rest do nothing. Not under the control lock. ---- */

int config_keep_claim(const char *file, struct error *error);
void config_keep_release(void);

/* Nothing is written before the start or after the stop, when only part of it is there. */
int config_keep_start(struct error *error);
void config_keep_stop(void);

int config_keep(struct error *error); /* returns once the present state is durable */
void config_keep_soon(void);	      /* Control, unlike the others */
