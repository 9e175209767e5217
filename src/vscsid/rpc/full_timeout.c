/* How long writes wait when storage is full. */
#include "config/devices.h"

static void add_call(struct bdev *bdev, json_object *calls)
{
	json_object *params = rpc_add_call(calls, "bdev_set_full_timeout");

	rpc_add_string(params, "name", bdev->name);
	if (bdev_own_full_timeout(bdev) != BDEV_FULL_INHERIT)
		rpc_add(params, "timeout_sec", json_object_new_int(bdev_own_full_timeout(bdev)));
}

static void save(struct bdev *bdev, json_object *calls)
{
	if (bdev_own_full_timeout(bdev) != BDEV_FULL_INHERIT)
		add_call(bdev, calls);
}

static int set_full_timeout(struct rpc_call *call)
{
	struct bdev *bdev = device_named(call, "name", NULL);

	if (!bdev)
		return -ENODEV;
	if (call->undo)
		add_call(bdev, call->undo);
	bdev_set_full_timeout(bdev, rpc_member(call->params, "timeout_sec")
					    ? (int32_t)rpc_number(call->params, "timeout_sec")
					    : BDEV_FULL_INHERIT);
	return 0;
}

static struct device_setting setting = { .save = save };
DEVICE_SETTING_REGISTER(setting)

static const struct rpc_handler handlers[] = {
	{ "bdev_set_full_timeout", set_full_timeout },
};
RPC_REGISTER(handlers)
