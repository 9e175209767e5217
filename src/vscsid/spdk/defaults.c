#include "defaults.h"

#include <inttypes.h>
#include <linux/virtio_blk.h>

#define NOTE "spdk_defaults"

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
