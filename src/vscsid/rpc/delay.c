/* The methods of delaying devices. */
#include <string.h>

#include "config/devices.h"
#include "vscsi/bdev/fault.h"

static const struct {
	const char *type;
	const char *param;
} latencies[BDEV_LATENCY_COUNT] = {
	[BDEV_LATENCY_AVG_READ] = { "avg_read", "avg_read_latency" },
	[BDEV_LATENCY_P99_READ] = { "p99_read", "p99_read_latency" },
	[BDEV_LATENCY_AVG_WRITE] = { "avg_write", "avg_write_latency" },
	[BDEV_LATENCY_P99_WRITE] = { "p99_write", "p99_write_latency" },
};

static int create(struct rpc_call *call)
{
	struct bdev *bdev, *base = device_named(call, "base_bdev_name", NULL);
	uuid_t uuid;

	if (!base)
		return -ENODEV;
	rpc_uuid(call->params, "uuid", uuid);
	bdev = bdev_delay_create(base, rpc_string(call->params, "name"), uuid, &call->error);
	for (enum bdev_latency which = 0; bdev && which < BDEV_LATENCY_COUNT; which++)
		bdev_delay_set(bdev, which, rpc_number(call->params, latencies[which].param));
	return device_created(bdev, call);
}

static int delete_device(struct rpc_call *call)
{
	return device_delete(call, "delay");
}

static int update_latency(struct rpc_call *call)
{
	struct bdev *bdev = device_named(call, "delay_bdev_name", "delay");

	if (!bdev)
		return -ENODEV;
	for (enum bdev_latency which = 0; which < BDEV_LATENCY_COUNT; which++) {
		if (strcmp(rpc_string(call->params, "latency_type"), latencies[which].type) != 0)
			continue;
		if (call->undo) {
			json_object *old = rpc_add_call(call->undo, call->method);

			rpc_add_copies(old, call->params);
			rpc_add_number(old, "latency_us", bdev_delay_get(bdev, which));
		}
		bdev_delay_set(bdev, which, rpc_number(call->params, "latency_us"));
	}
	return 0;
}

static void add_latencies(struct bdev *bdev, json_object *to)
{
	for (enum bdev_latency which = 0; which < BDEV_LATENCY_COUNT; which++)
		rpc_add_number(to, latencies[which].param, bdev_delay_get(bdev, which));
}

static void describe(struct bdev *bdev, json_object *params, json_object *specific)
{
	json_object *delay = rpc_add_object(specific, "delay");

	rpc_add_copies(delay, params);
	add_latencies(bdev, delay);
}

static const struct entry_kind kinds[] = {
	{
		.method = "bdev_delay_create",
		.role = ENTRY_DEVICES,
		.key = "{name}",
		.driver = "delay",
		.product = "delay",
		.describe = describe,
		.refresh = add_latencies,
	},
};
ENTRY_KINDS_REGISTER(kinds)

static const struct rpc_handler delay_handlers[] = {
	{ "bdev_delay_create", create },
	{ "bdev_delay_delete", delete_device },
	{ "bdev_delay_update_latency", update_latency },
};
RPC_REGISTER(delay_handlers)
