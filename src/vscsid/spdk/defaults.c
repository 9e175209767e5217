#include "defaults.h"

#include <inttypes.h>
#include <linux/virtio_blk.h>
#include <string.h>

#define NOTE "spdk_defaults"

#define DEFAULT_KEEP_ALIVE_MS 10000

#define SERIAL_CHARACTERS 31
#define NAA_PREFIX	  UINT64_C(0x2000000347000000) /* IEEE Extended, with Intel's company ID */

static bool by_default;

void spdk_use_defaults(json_object *notes, bool use)
{
	if (notes)
		rpc_add_bool(notes, NOTE, use);
	else
		by_default = use;
}

bool spdk_defaults_apply(json_object *notes)
{
	return rpc_member(notes, NOTE) ? rpc_bool(notes, NOTE) : by_default;
}

/* 36 bits of a hash of the name, in the two fields on either side of the company ID. */
static uint64_t wwn_of(const char *name)
{
	uint64_t hash = 0;

	for (; *name; name++)
		hash = hash * 131 + (signed char)*name;
	return NAA_PREFIX | (hash >> 24 & 0xfff) << 48 | (hash & 0xffffff);
}

void spdk_default_lun_identity(struct rpc_call *call, const char *device)
{
	if (!spdk_defaults_apply(call->notes))
		return;
	if (!rpc_member(call->params, "serial"))
		rpc_add_format(call->params, "serial", "%.*s", SERIAL_CHARACTERS, device);
	if (!rpc_member(call->params, "wwn"))
		rpc_add_format(call->params, "wwn", "%016" PRIx64, wwn_of(device));
}

void spdk_default_blk_serial(struct rpc_call *call, const char *device)
{
	if (spdk_defaults_apply(call->notes) && !rpc_member(call->params, "serial"))
		rpc_add_format(call->params, "serial", "%-*.*s", VIRTIO_BLK_ID_BYTES,
			       VIRTIO_BLK_ID_BYTES, device);
}

/*
 * SPDK's arrays have data where a label would go, and that may look blank. Every configuration
 * that vscsid saves names `labels`, so one that does not may well be SPDK's.
 */
void spdk_default_raid_labels(struct rpc_call *call)
{
	bool like_spdk = call->afterwards || spdk_defaults_apply(call->notes);
	const char *labels = like_spdk ? "none" : "auto";

	if (!rpc_member(call->params, "labels"))
		rpc_add_string(call->params, "labels",
			       rpc_bool(call->params, "superblock") ? "create" : labels);
	json_object_object_del(call->params, "superblock");
}

/* SPDK makes as many as fit, and saves the count that it was asked for. */
uint32_t spdk_split_count(const struct rpc_call *call, uint64_t most)
{
	uint32_t asked = rpc_number(call->params, "split_count");

	return spdk_defaults_apply(call->notes) && most ? MIN(asked, most) : asked;
}

/* Every configuration that SPDK saves says "none" and 0, though its user chose neither. */
const char *spdk_timeout_action(json_object *params)
{
	const char *action = rpc_string(params, "action_on_timeout") ?: "";

	return !strcmp(action, "none") && rpc_number(params, "timeout_us") == 0 ? "reset" : action;
}

/* With SPDK's default, an unanswered write would wait longer than a guest does. */
void spdk_drop_default_keep_alive(struct rpc_call *call)
{
	if (spdk_defaults_apply(call->notes) &&
	    rpc_number(call->params, "keep_alive_timeout_ms") == DEFAULT_KEEP_ALIVE_MS)
		json_object_object_del(call->params, "keep_alive_timeout_ms");
}
