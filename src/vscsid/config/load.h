/* load_config: check all of it, make its calls, and only then open its sockets and keep it. */
#pragma once

#include "vscsi/rpc.h"

/* Each list holds calls: {"method", "params"}. */
struct load {
	json_object *notes;
	json_object *waiting;	 /* they name a device that is not there yet */
	json_object *afterwards; /* NULL in a replay, as is the next */
	json_object *undo;	 /* oldest first */
	struct error *error;
};

/* Control, waits. Makes the waiting calls whose devices are there now. */
int load_retry_waiting(struct load *load);

/* Control, waits. The first that still waits fails, and says which device is missing. */
int load_stop_waiting(struct load *load);
