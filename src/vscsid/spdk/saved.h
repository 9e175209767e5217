/* What is particular to the configurations that SPDK saves. */
#pragma once

#include "vscsi/rpc.h"

/* Every configuration that SPDK saves has this call before its devices, and that one after. */
#define SPDK_FIRST_DEVICE_CALL "bdev_set_options"
#define SPDK_LAST_DEVICE_CALL  "bdev_wait_for_examine"

/* Ends the message about a device that is missing from a configuration of SPDK's. */
#define SPDK_FINDS_BY_ITSELF                                                                       \
	"SPDK finds logical volumes, GPT partitions and arrays with a superblock by itself, and "  \
	"vscsid cannot serve SPDK's. Copy the data to a file or drive first."

#define SPDK_STORE_MAGIC "SPDKBLOB" /* at the start of one of its volume stores */

/* Whether the method only tunes SPDK, so that vscsid passes over it. */
bool spdk_is_tuning_call(const char *method);

/* A new step with the call that does what matters of such a call, or NULL if nothing does. */
#define EXAMINE_OPTIONS_METHOD "bdev_examine_set_options"
json_object *spdk_translate_tuning_call(const char *method, json_object *params);

/* With a number, it stands for an empty place among the members of an array. */
#define SPDK_REMOVED_MEMBER "removed_base_bdev_"
