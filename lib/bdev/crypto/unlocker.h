/* Running vscsi-unlock. Without the control lock. */
#pragma once

#include "vscsi/bdev/luks_unlock.h"

/*
 * Waits for its turn and for the reply, or fails soon after `*unwanted` is set. It fails only if
 * there is no reply, which is itself unchecked. A program that runs out of time counts as a reply.
 */
int unlocker_run(int header_fd, struct luks_request *request, struct luks_reply *reply,
		 const atomic_bool *unwanted, struct error *error);
