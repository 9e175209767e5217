/* The RPC method for storage that has lost writes. */
#include "config/devices.h"

static int accept_loss(struct rpc_call *call)
{
	struct bdev *bdev = device_named(call, "name", NULL);

	return bdev ? bdev_accept_loss(bdev, &call->error) : -ENODEV;
}

static const struct rpc_handler loss_handlers[] = {
	{ "bdev_accept_loss", accept_loss },
};
RPC_REGISTER(loss_handlers)
