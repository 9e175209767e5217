/* What guests and disks that come from SPDK depend on. */
#pragma once

#include "vscsi/rpc.h"

/* Every configuration that SPDK saves has this call before its devices, and that one after. */
#define SPDK_FIRST_DEVICE_CALL "bdev_set_options"
#define SPDK_LAST_DEVICE_CALL  "bdev_wait_for_examine"

/* For the calls that have these notes, or with NULL for all whose notes do not say. */
void spdk_use_defaults(json_object *notes, bool use);
bool spdk_defaults_apply(json_object *notes);

/* Where SPDK's defaults apply, these add to the parameters what it would have told the guest. */
void spdk_default_lun_identity(struct rpc_call *call, const char *device);
void spdk_default_blk_serial(struct rpc_call *call, const char *device);
