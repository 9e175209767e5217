/* The configuration: the calls that the operator has declared, whether or not they have run. */
#pragma once

#include "vscsi/rpc.h"

/* Of a saved file, under CONFIG_FORMAT_KEY. A file without it has format 1. */
#define CONFIG_FORMAT	  2
#define CONFIG_FORMAT_KEY "vscsid_format"

/* Since format 2. Beside an entry's "params": what its disks were when they were last served. */
#define CONFIG_RECORDS_KEY "vscsid_disks"

/* Whether the call comes from a configuration that the daemon loads, or that a client replays. */
static inline bool config_is_source_of(const struct rpc_call *call)
{
	return call->afterwards || rpc_member(call->notes, "tuned");
}

/* ---- Changing it. Control, waits. ---- */

/* As rpc_run(), and then the configuration follows. `records` is from a file, or NULL. */
int config_apply(struct rpc_call *call, json_object *records);

/* All or nothing. Appends to `passed_over` the name of each method that only tunes SPDK. */
int config_load(const char *text, size_t bytes, json_object *passed_over, struct error *error);

/* Serves a withheld disk as it is now. `changes` to the parameters that make it may be NULL. */
int config_accept_change(const char *name, json_object *changes, struct error *error);

/* ---- Starting and stopping. Without the control lock. ---- */

/* Fails only for a mistake in the file. What cannot run yet waits. `path` may be NULL. */
int config_start(const char *path, struct error *error);
int config_check_file(const char *path, struct error *error);

/* Nothing more is tried. False if an attempt still hangs on its storage. */
bool config_stop(void);

/* Control. Whether everything in the file has been tried once, or has had long enough. */
bool config_has_settled(void);
void config_await_settling(void); /* Control, waits until then, or until the server stops */

/* ---- Saving. Control. ---- */

struct config_subsystem {
	const char *name;
	const char *depends_on; /* may be NULL */
};

extern const struct config_subsystem config_subsystems[]; /* the last has no name */

char *config_text(void);

/* ---- Keeping it saved. Without a claim the rest do nothing. Not under the control lock. ---- */

int config_keep_claim(const char *file, struct error *error);
void config_keep_release(void);

/* Nothing is written before the start or after the stop. */
int config_keep_start(struct error *error);
void config_keep_stop(void);

int config_keep(struct error *error); /* returns once the configuration is durable */
void config_keep_soon(void);	      /* Control, unlike the others */

bool config_is_kept(void);

/* Control, waits. Writes the file even if nothing has changed. Fails after the stop. */
int config_keep_again(struct error *error);
