/* Whether a controller serves all that is declared for it. Control. */
#pragma once

#include "entries.h"

/*
 * "online"; "waiting" while its socket stays closed for want of a disk; "degraded" if it serves
 * without one. The reason is empty while it is online.
 */
const char *controller_state(const char *name, struct error *reason);
