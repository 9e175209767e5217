/* The methods of error-injecting devices. */
#include <nvme/types.h>
#include <string.h>

#include "config/devices.h"
#include "vscsi/bdev/fault.h"

static int create(struct rpc_call *call)
{
	struct bdev *bdev, *base = device_named(call, "base_name", NULL);
	uuid_t uuid;

	if (!base)
		return -ENODEV;
	rpc_uuid(call->params, "uuid", uuid);
	bdev = bdev_error_create(base, uuid, &call->error);
	if (!bdev)
		return -EINVAL;
	device_pin_identity(bdev, call);
	rpc_add_string(call->params, "name", bdev->name); /* for a failed load to undo this */
	return 0;
}

static int delete_device(struct rpc_call *call)
{
	return device_delete(call, "error");
}

static enum bdev_status status_for_nvme(int64_t type, int64_t code)
{
	if (type == NVME_SCT_GENERIC && code == NVME_SC_CAP_EXCEEDED)
		return BDEV_NO_SPACE;
	if (type == NVME_SCT_GENERIC && code == NVME_SC_NS_WRITE_PROTECTED)
		return BDEV_READ_ONLY;
	if (type == NVME_SCT_MEDIA && code == NVME_SC_GUARD_CHECK)
		return BDEV_BAD_GUARD;
	if (type == NVME_SCT_MEDIA && code == NVME_SC_APPTAG_CHECK)
		return BDEV_BAD_APP_TAG;
	if (type == NVME_SCT_MEDIA && code == NVME_SC_REFTAG_CHECK)
		return BDEV_BAD_REF_TAG;
	return BDEV_IO_ERROR;
}

static struct bdev_fault read_fault(json_object *params)
{
	const char *type = rpc_string(params, "error_type");
	struct bdev_fault fault = {
		.kind = BDEV_FAULT_FAIL,
		.status = BDEV_IO_ERROR,
		.count = rpc_member(params, "num") ? rpc_number(params, "num") : 1,
		.queue_depth = rpc_number(params, "queue_depth"),
		.corrupt_offset = rpc_number(params, "corrupt_offset"),
		.corrupt_mask = rpc_number(params, "corrupt_value"),
	};

	if (!strcmp(type, "pending"))
		fault.kind = BDEV_FAULT_HOLD;
	else if (!strcmp(type, "corrupt_data"))
		fault.kind = BDEV_FAULT_CORRUPT;
	else if (!strcmp(type, "nomem"))
		fault.kind = BDEV_FAULT_BUSY;
	else if (!strcmp(type, "nvme_failure"))
		fault.status = status_for_nvme(rpc_number(params, "nvme_sct"),
					       rpc_number(params, "nvme_sc"));
	return fault;
}

static int inject(struct rpc_call *call)
{
	static const char *const op_names[] = {
		[BDEV_READ] = "read",
		[BDEV_WRITE] = "write",
		[BDEV_UNMAP] = "unmap",
		[BDEV_FLUSH] = "flush",
	};
	struct bdev *bdev = device_named(call, "name", "error");
	const char *io_type = rpc_string(call->params, "io_type");
	struct bdev_fault fault = read_fault(call->params);

	if (!bdev)
		return -ENODEV;
	if (!strcmp(io_type, "clear")) {
		bdev_error_clear(bdev);
		return 0;
	}
	if (fault.kind == BDEV_FAULT_CORRUPT && !fault.corrupt_mask)
		return fail(&call->error, EINVAL,
			    "corrupt_data needs a corrupt_value other than 0, to XOR a byte with.");
	for (enum bdev_op op = 0; op < ARRAY_SIZE(op_names); op++)
		if (op_names[op] && (!strcmp(io_type, "all") || !strcmp(io_type, op_names[op])))
			bdev_error_inject(bdev, op, &fault);
	return 0;
}

static void describe(struct bdev *bdev, json_object *params, json_object *specific)
{
	rpc_add_string(rpc_add_object(specific, "error_disk"), "base_bdev",
		       rpc_string(params, "base_name"));
}

static const struct entry_kind kinds[] = {
	{
		.method = "bdev_error_create",
		.role = ENTRY_DEVICES,
		.key = "EE_{base_name}",
		.driver = "error",
		.product = "Error Injection Disk",
		.describe = describe,
		.begin_stop = bdev_error_clear_all,
	},
};
ENTRY_KINDS_REGISTER(kinds)

static const struct rpc_handler error_handlers[] = {
	{ "bdev_error_create", create },
	{ "bdev_error_delete", delete_device },
	{ "bdev_error_inject_error", inject },
};
RPC_REGISTER(error_handlers)
