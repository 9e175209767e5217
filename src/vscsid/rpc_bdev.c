/* Listings and statistics of all block devices. */
#include <string.h>

#include "qos.h"

static void add_io_types(const struct bdev *bdev, json_object *types)
{
	rpc_add_bool(types, "read", true);
	rpc_add_bool(types, "write", !bdev->read_only);
	rpc_add_bool(types, "unmap", !bdev->read_only && bdev->can_unmap);
	rpc_add_bool(types, "flush", true);
	rpc_add_bool(types, "reset", true);
	rpc_add_bool(types, "nvme_admin", false);
	rpc_add_bool(types, "nvme_io", false);
	rpc_add_bool(types, "write_zeroes", !bdev->read_only);
	rpc_add_bool(types, "compare", true);
	rpc_add_bool(types, "compare_and_write",
		     !bdev->read_only && bdev->compare != BDEV_COMPARE_NEVER);
	rpc_add_bool(types, "copy", !bdev->read_only);
}

static void describe(struct bdev *bdev, json_object *entry)
{
	rpc_add_string(entry, "name", bdev->name);
	rpc_add_uuid(rpc_add_array(entry, "aliases"), NULL, bdev->uuid);
	rpc_add_string(entry, "product_name", bdev_product_name(bdev));
	rpc_add_number(entry, "block_size", bdev->block_size);
	rpc_add_number(entry, "physical_block_size", bdev->physical_block_size ?: bdev->block_size);
	rpc_add_number(entry, "num_blocks", bdev->nblocks);
	rpc_add_uuid(entry, "uuid", bdev->uuid);
	if (bdev->numa_node >= 0)
		rpc_add_number(entry, "numa_id", bdev->numa_node);
	if (bdev->pi_type) {
		rpc_add_number(entry, "md_size", BDEV_PI_BYTES);
		rpc_add_bool(entry, "md_interleave", false);
		rpc_add_number(entry, "dif_type", bdev->pi_type);
	}
	qos_describe(bdev, entry);
	rpc_add_bool(entry, "claimed", bdev->holder);
	if (bdev->holder)
		rpc_add_format(entry, "claimed_by", "%s '%s'", bdev->holder->kind,
			       bdev->holder->name);
	rpc_add_bool(entry, "zoned", false);
	add_io_types(bdev, rpc_add_object(entry, "supported_io_types"));
	device_describe(bdev, rpc_add_object(entry, "driver_specific"));
}

static int get_bdevs(struct rpc_call *call)
{
	uint64_t deadline_ns = monotonic_ns() + rpc_number(call->params, "timeout") * NS_PER_MS;
	const char *name = rpc_string(call->params, "name");
	struct bdev *bdev = NULL;

	call->result = json_object_new_array();
	if (!name) {
		while ((bdev = bdev_next(bdev)))
			describe(bdev, rpc_add_object(call->result, NULL));
		return 0;
	}
	control_wait_until((bdev = bdev_find(name, &call->error)) ||
			   monotonic_ns() >= deadline_ns || rpc_is_stopping());
	if (!bdev)
		return -ENODEV;
	describe(bdev, rpc_add_object(call->result, NULL));
	return 0;
}

static const struct {
	enum bdev_op op;
	const char *bytes, *requests, *total, *max, *min;
} op_keys[] = {
#define OP_KEYS(op, verb, participle)                                                              \
	{                                                                                          \
		op, "bytes_" participle, "num_" verb "_ops", verb "_latency_ticks",                \
			"max_" verb "_latency_ticks", "min_" verb "_latency_ticks"                 \
	}
	OP_KEYS(BDEV_READ, "read", "read"),
	OP_KEYS(BDEV_WRITE, "write", "written"),
	OP_KEYS(BDEV_UNMAP, "unmap", "unmapped"),
	OP_KEYS(BDEV_COPY, "copy", "copied"),
	OP_KEYS(BDEV_WRITE_ZEROES, "write_zeroes", "zeroed"),
};

static void add_stats(struct bdev *bdev, int reactor, json_object *entry)
{
	struct bdev_stats stats;

	bdev_get_stats(bdev, reactor, &stats);
	for (size_t i = 0; i < ARRAY_SIZE(op_keys); i++) {
		const struct bdev_op_stats *op = &stats.op[op_keys[i].op];

		rpc_add_number(entry, op_keys[i].bytes, op->blocks * bdev->block_size);
		rpc_add_number(entry, op_keys[i].requests, op->requests);
		rpc_add_number(entry, op_keys[i].total, op->total_ns);
		rpc_add_number(entry, op_keys[i].max, op->max_ns);
		rpc_add_number(entry, op_keys[i].min, op->min_ns);
	}
	rpc_add_number(entry, "num_flush_ops", stats.op[BDEV_FLUSH].requests);
	rpc_add_number(entry, "bytes_bounced", stats.bounced_bytes);
	entry = rpc_add_object(entry, "io_error");
	if (stats.errors)
		rpc_add_number(entry, "failed", stats.errors);
}

static void reset_stats(struct bdev *bdev, const char *mode)
{
	if (!strcmp(mode, "all"))
		bdev_reset_stats(bdev, BDEV_STATS_TOTALS | BDEV_STATS_EXTREMES | BDEV_STATS_ERRORS);
	else if (!strcmp(mode, "maxmin"))
		bdev_reset_stats(bdev, BDEV_STATS_EXTREMES);
	else if (!strcmp(mode, "error"))
		bdev_reset_stats(bdev, BDEV_STATS_ERRORS);
}

static void report_stats(struct bdev *bdev, struct rpc_call *call)
{
	json_object *entry = call->result, *channels;

	if (!rpc_bool(call->params, "per_channel")) {
		entry = rpc_add_object(rpc_member(call->result, "bdevs"), NULL);
		rpc_add_string(entry, "name", bdev->name);
		add_stats(bdev, -1, entry);
	} else {
		rpc_add_string(entry, "name", bdev->name);
		channels = rpc_add_array(entry, "channels");
		for (unsigned reactor = 0; reactor < reactor_count(); reactor++) {
			entry = rpc_add_object(channels, NULL);
			rpc_add_number(entry, "thread_id", reactor);
			add_stats(bdev, reactor, entry);
		}
	}
	reset_stats(bdev, rpc_string(call->params, "reset_mode") ?: "none");
}

/* The devices that "names" and "name" choose, each once, as the keys of `chosen`. */
static int choose_devices(struct rpc_call *call, json_object *chosen)
{
	json_object *names =
		rpc_member(call->params, "names") ?: rpc_add_array(call->params, "names");
	struct bdev *bdev = NULL;

	if (rpc_member(call->params, "name"))
		rpc_add_string(names, NULL, rpc_string(call->params, "name"));
	RPC_FOREACH(name, names) {
		bdev = bdev_find(json_object_get_string(name), &call->error);
		if (!bdev)
			return -ENODEV;
		rpc_add(chosen, bdev->name, NULL);
	}
	while (!rpc_length(names) && (bdev = bdev_next(bdev)))
		rpc_add(chosen, bdev->name, NULL);
	return 0;
}

static int get_iostat(struct rpc_call *call)
{
	json_object *chosen = json_object_new_object();
	int rc = choose_devices(call, chosen);

	call->result = json_object_new_object();
	rpc_add_number(call->result, "tick_rate", NS_PER_S);
	rpc_add_number(call->result, "ticks", monotonic_ns());
	if (!rpc_bool(call->params, "per_channel"))
		rpc_add_array(call->result, "bdevs");
	else if (!rc && json_object_object_length(chosen) != 1)
		rc = fail(&call->error, EINVAL, "per_channel is for one device. Give it in names.");
	json_object_object_foreach(chosen, name, unused) {
		(void)unused;
		if (!rc)
			report_stats(bdev_find(name, NULL), call);
	}
	json_object_put(chosen);
	return rc;
}

static int reset_iostat(struct rpc_call *call)
{
	const char *mode = rpc_string(call->params, "mode") ?: "all";
	struct bdev *bdev = NULL;

	if (!rpc_member(call->params, "name")) {
		while ((bdev = bdev_next(bdev)))
			reset_stats(bdev, mode);
		return 0;
	}
	bdev = device_named(call, "name", NULL);
	if (!bdev)
		return -ENODEV;
	reset_stats(bdev, mode);
	return 0;
}

static int wait_for_examine(struct rpc_call *call)
{
	return 0;
}

static const struct rpc_handler handlers[] = {
	{ "bdev_get_bdevs", get_bdevs },
	{ "bdev_get_iostat", get_iostat },
	{ "bdev_reset_iostat", reset_iostat },
	{ "bdev_wait_for_examine", wait_for_examine },
};
RPC_REGISTER(handlers)
