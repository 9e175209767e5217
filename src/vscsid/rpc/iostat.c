/* The counters of block devices. */
#include <string.h>

#include "stats.h"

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
	OP_KEYS(BDEV_WRITE_SAME, "write_same", "written_same"),
	OP_KEYS(BDEV_COMPARE_AND_WRITE, "compare_and_write", "compared"),
	OP_KEYS(BDEV_FLUSH, "flush", ""),
};

static void add_histograms(struct bdev *bdev, int reactor, json_object *by_op)
{
	for (size_t i = 0; i < ARRAY_SIZE(op_keys); i++)
		stats_describe_histogram(bdev, reactor, op_keys[i].op, by_op,
					 bdev_op_name(op_keys[i].op));
}

static void add_stats(struct bdev *bdev, int reactor, bool histograms, json_object *entry)
{
	struct bdev_stats stats;

	bdev_get_stats(bdev, reactor, &stats);
	for (size_t i = 0; i < ARRAY_SIZE(op_keys); i++) {
		const struct bdev_op_stats *op = &stats.op[op_keys[i].op];

		if (op_keys[i].op != BDEV_FLUSH)
			rpc_add_number(entry, op_keys[i].bytes, op->blocks * bdev->block_size);
		rpc_add_number(entry, op_keys[i].requests, op->requests);
		rpc_add_number(entry, op_keys[i].total, op->total_ns);
		rpc_add_number(entry, op_keys[i].max, op->max_ns);
		rpc_add_number(entry, op_keys[i].min, op->min_ns);
	}
	rpc_add_number(entry, "bytes_bounced", stats.bounced_bytes);
	rpc_add_number(entry, "throttled_ops", stats.throttled_requests);
	rpc_add_number(entry, "throttled_ns", stats.throttled_ns);
	if (histograms)
		add_histograms(bdev, reactor, rpc_add_object(entry, "latency_histograms"));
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
	bool histograms = rpc_bool(call->params, "histograms");
	json_object *entry = call->result, *channels;

	if (!rpc_bool(call->params, "per_channel")) {
		entry = rpc_add_object(rpc_member(call->result, "bdevs"), NULL);
		rpc_add_string(entry, "name", bdev->name);
		add_stats(bdev, -1, histograms, entry);
	} else {
		rpc_add_string(entry, "name", bdev->name);
		channels = rpc_add_array(entry, "channels");
		for (unsigned reactor = 0; reactor < reactor_count(); reactor++) {
			entry = rpc_add_object(channels, NULL);
			rpc_add_number(entry, "thread_id", stats_thread_id(reactor));
			add_stats(bdev, reactor, histograms, entry);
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

static const struct rpc_handler handlers[] = {
	{ "bdev_get_iostat", get_iostat },
	{ "bdev_reset_iostat", reset_iostat },
};
RPC_REGISTER(handlers)
