/* What guests and disks that come from SPDK depend on. */
#pragma once

#include "vscsi/rpc.h"

/* Sets whether calls with these notes get SPDK's defaults. NULL sets it for all other calls. */
void spdk_use_defaults(json_object *notes, bool use);
bool spdk_defaults_apply(json_object *notes);

/* Where SPDK's defaults apply, these add the serial number and WWN that SPDK would give. */
void spdk_default_lun_identity(struct rpc_call *call, const char *device);
void spdk_default_blk_serial(struct rpc_call *call, const char *device);

/* Adds "labels" to a bdev_raid_create that lacks it, and takes SPDK's "superblock" out. */
void spdk_default_raid_labels(struct rpc_call *call);

/* How many parts a bdev_split_create makes, if `most` would fit. */
uint32_t spdk_split_count(const struct rpc_call *call, uint64_t most);

void spdk_drop_default_keep_alive(struct rpc_call *call); /* from a bdev_nvme_set_options */

/* What a bdev_nvme_set_options asks for on a time-out; empty if it does not say. */
const char *spdk_timeout_action(json_object *params);
