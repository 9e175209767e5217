/* Latency histograms, in the form that SPDK gives them. */
#include <resolv.h>
#include <stdlib.h>
#include <string.h>

#include "stats.h"

/* The sum of some histograms of one shape, and after it an empty range. */
struct sum {
	struct histogram_shape shape;
	uint64_t requests;
	uint64_t *buckets; /* NULL while there are no requests */
};

static size_t range_length(const struct sum *sum)
{
	return BIT(sum->shape.granularity);
}

static void make_room(struct sum *sum)
{
	if (!sum->buckets)
		sum->buckets = xalloc((histogram_length(sum->shape) + range_length(sum)) *
				      sizeof(*sum->buckets));
}

static void add(struct sum *sum, const struct latency *latency)
{
	/* Reading one that was never used would make the kernel map its pages. */
	if (!latency->buckets || !counter_read(&latency->requests))
		return;
	make_room(sum);
	for (size_t i = 0; i < histogram_length(sum->shape); i++) {
		uint64_t requests = counter_read(&latency->buckets[i]);

		sum->buckets[i] += requests;
		sum->requests += requests;
	}
}

static void add_device(struct sum *sum, struct bdev *bdev, int reactor, enum bdev_op op)
{
	for (int i = 0; i < (int)reactor_count(); i++)
		if (reactor < 0 || reactor == i)
			add(sum, bdev_latency(bdev, i, op));
}

/* Shows one range beyond `last`, as SPDK's histogram.py leaves out the last that it is given. */
static void describe(const struct sum *sum, unsigned first, unsigned last, json_object *entry)
{
	const uint64_t *start = sum->buckets + (first - sum->shape.min_range) * range_length(sum);
	size_t bytes = (last - first + 2) * range_length(sum) * sizeof(*start);
	size_t text_bytes = howmany(bytes, 3) * 4 + 1;
	char *text = xalloc(text_bytes);

	b64_ntop((const uint8_t *)start, bytes, text, text_bytes);
	rpc_add_string(entry, "histogram", text);
	rpc_add_number(entry, "granularity", sum->shape.granularity);
	rpc_add_number(entry, "min_range", first);
	rpc_add_number(entry, "max_range", last + 1);
	rpc_add_number(entry, "tsc_rate", NS_PER_S);
	free(text);
}

/* With an empty range in front, as histogram.py takes the first that it is given for range 0. */
static void describe_used_part(struct sum *sum, json_object *to, const char *key)
{
	size_t first = 0, last = histogram_length(sum->shape) - 1;

	if (sum->requests) {
		while (!sum->buckets[first])
			first++;
		while (!sum->buckets[last])
			last--;
		describe(sum, sum->shape.min_range + MAX(first / range_length(sum), 1) - 1,
			 sum->shape.min_range + last / range_length(sum), rpc_add_object(to, key));
	}
	free(sum->buckets);
}

void stats_describe_latency(const struct latency *latency, bool histogram, json_object *entry)
{
	struct sum sum = { .shape = latency->shape };

	rpc_add_number(entry, "latency_ticks", counter_read(&latency->total_ns));
	rpc_add_number(entry, "max_latency_ticks", counter_read(&latency->max_ns));
	rpc_add_number(entry, "min_latency_ticks", counter_read(&latency->min_ns));
	if (histogram) {
		add(&sum, latency);
		describe_used_part(&sum, entry, "latency_histogram");
	}
}

void stats_describe_histogram(struct bdev *bdev, int reactor, enum bdev_op op, json_object *to,
			      const char *key)
{
	struct sum sum = { .shape = bdev_get_histograms(bdev).shape };

	add_device(&sum, bdev, reactor, op);
	describe_used_part(&sum, to, key);
}

/* A bit for each op that "opc" names: all of them if it is absent. */
static unsigned chosen_ops(json_object *params)
{
	const char *name = rpc_string(params, "opc");

	for (unsigned op = 0; name && op < BDEV_OP_COUNT; op++)
		if (!strcmp(name, bdev_op_name(op)))
			return BIT(op);
	return BDEV_ALL_OPS;
}

static int get_histogram(struct rpc_call *call)
{
	struct bdev *bdev = device_named(call, "name", NULL);
	struct sum sum = { 0 };
	unsigned ops;

	if (!bdev)
		return -ENODEV;
	ops = bdev_get_histograms(bdev).ops & chosen_ops(call->params);
	if (!ops)
		return fail(&call->error, EINVAL,
			    "'%s' keeps no histogram of %s requests. Turn it on with "
			    "bdev_enable_histogram.",
			    bdev->name, rpc_string(call->params, "opc") ?: "its");
	sum.shape = bdev_get_histograms(bdev).shape;
	make_room(&sum);
	for (unsigned op = 0; op < BDEV_OP_COUNT; op++)
		if (ops & BIT(op))
			add_device(&sum, bdev, -1, op);
	call->result = json_object_new_object();
	describe(&sum, sum.shape.min_range, sum.shape.max_range, call->result);
	free(sum.buckets);
	return 0;
}

static int choose_shape(struct rpc_call *call, struct histogram_shape *shape)
{
	uint64_t min_ns = rpc_number(call->params, "min_nsec");
	uint64_t max_ns = rpc_number(call->params, "max_nsec");

	*shape = HISTOGRAM_USUAL_SHAPE;
	max_ns = max_ns ?: histogram_bucket_end_ns(*shape, histogram_length(*shape) - 1);
	if (min_ns >= max_ns)
		return fail(&call->error, EINVAL,
			    "min_nsec must be less than max_nsec, which is %ju.",
			    (uintmax_t)max_ns);
	if (rpc_member(call->params, "granularity"))
		shape->granularity = rpc_number(call->params, "granularity");
	shape->min_range = histogram_range_of(shape->granularity, min_ns);
	shape->max_range = histogram_range_of(shape->granularity, max_ns - 1);
	return 0;
}

static void note_undo(struct bdev *bdev, json_object *undo)
{
	json_object *old = rpc_add_call(undo, "bdev_enable_histogram");

	rpc_add_string(old, "name", bdev->name);
	rpc_add_bool(old, "enable", true);
	if (device_record(bdev)->histogram_params)
		rpc_add_copies(old, device_record(bdev)->histogram_params);
}

/* Default settings need not be saved. */
static void remember(struct bdev *bdev, json_object *params)
{
	struct device_record *record = device_record(bdev);

	json_object_put(record->histogram_params);
	record->histogram_params = NULL;
	if (rpc_bool(params, "enable") && json_object_object_length(params) == 2)
		return;
	record->histogram_params = json_object_new_object();
	rpc_add_copies(record->histogram_params, params);
	rpc_add_string(record->histogram_params, "name", bdev->name);
}

static int enable_histogram(struct rpc_call *call)
{
	struct bdev *bdev = device_named(call, "name", NULL);
	struct bdev_histograms wanted = { 0 };
	int rc;

	if (!bdev)
		return -ENODEV;
	if (rpc_bool(call->params, "enable"))
		wanted.ops = chosen_ops(call->params);
	rc = choose_shape(call, &wanted.shape) ?: bdev_set_histograms(bdev, wanted, &call->error);
	if (rc)
		return rc;
	if (call->undo)
		note_undo(bdev, call->undo);
	remember(bdev, call->params);
	return 0;
}

static void save(struct bdev *bdev, json_object *calls)
{
	json_object *params = device_record(bdev)->histogram_params;

	if (params)
		rpc_add_copies(rpc_add_call(calls, "bdev_enable_histogram"), params);
}

static struct device_setting setting = { .save = save };
DEVICE_SETTING_REGISTER(setting)

static const struct rpc_handler handlers[] = {
	{ "bdev_enable_histogram", enable_histogram },
	{ "bdev_get_histogram", get_histogram },
};
RPC_REGISTER(handlers)
