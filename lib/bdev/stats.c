/* Reading and resetting the counters and histograms that each channel keeps. */
#include <string.h>

#include "core.h"

/* ---- Counters ---- */

static void add_channel(struct bdev_stats *stats, const struct bdev_chan *chan)
{
	for (unsigned op = 0; op < BDEV_OP_COUNT; op++) {
		const struct op_counters *counters = &chan->counters[op];
		uint64_t min_ns = counter_read(&counters->latency.min_ns);
		uint64_t max_ns = counter_read(&counters->latency.max_ns);
		struct bdev_op_stats *sum = &stats->op[op];

		sum->requests += counter_read(&counters->requests);
		sum->blocks += counter_read(&counters->blocks);
		sum->total_ns += counter_read(&counters->latency.total_ns);
		if (min_ns && (!sum->min_ns || min_ns < sum->min_ns))
			sum->min_ns = min_ns;
		sum->max_ns = MAX(sum->max_ns, max_ns);
	}
	stats->errors += counter_read(&chan->errors);
	stats->bounced_bytes += counter_read(&chan->bounced_bytes);
	stats->throttled_requests += counter_read(&chan->throttled_requests);
	stats->throttled_ns += counter_read(&chan->throttled_ns);
}

void bdev_get_stats(struct bdev *bdev, int reactor, struct bdev_stats *stats)
{
	*stats = (struct bdev_stats){ 0 };
	for (int i = 0; i < (int)reactor_count(); i++)
		if (reactor < 0 || reactor == i)
			add_channel(stats, bdev_channel(bdev, i));
}

struct reset {
	struct bdev *bdev;
	unsigned parts;
};

static void reset_op(struct op_counters *counters, unsigned parts)
{
	struct latency *latency = &counters->latency;

	if (parts & BDEV_STATS_TOTALS) {
		counter_set(&counters->requests, 0);
		counter_set(&counters->blocks, 0);
		counter_set(&latency->total_ns, 0);
		/* Only if it has been used, as the pages of others cost nothing. */
		if (latency->buckets && counter_read(&latency->requests))
			memset(latency->buckets, 0,
			       histogram_length(latency->shape) * sizeof(counter_t));
		counter_set(&latency->requests, 0);
	}
	if (parts & BDEV_STATS_EXTREMES) {
		counter_set(&latency->min_ns, 0);
		counter_set(&latency->max_ns, 0);
	}
}

static void reset_here(void *arg)
{
	struct reset *reset = arg;
	struct bdev_chan *chan = bdev_channel(reset->bdev, reactor_self());

	for (unsigned op = 0; op < BDEV_OP_COUNT; op++)
		reset_op(&chan->counters[op], reset->parts);
	if (reset->parts & BDEV_STATS_TOTALS) {
		counter_set(&chan->bounced_bytes, 0);
		counter_set(&chan->throttled_requests, 0);
		counter_set(&chan->throttled_ns, 0);
	}
	if (reset->parts & BDEV_STATS_ERRORS)
		counter_set(&chan->errors, 0);
}

void bdev_reset_stats(struct bdev *bdev, unsigned parts)
{
	reactors_call(reset_here, &(struct reset){ bdev, parts });
}

/* ---- Histograms ---- */

/* One for each reactor and op, in one reservation, which costs only what is touched. */
static size_t reserved_bytes(struct histogram_shape shape)
{
	return histogram_length(shape) * sizeof(counter_t) * BDEV_OP_COUNT * reactor_count();
}

static void hand_buckets_to(struct bdev_core *core, unsigned reactor)
{
	struct histogram_shape shape = core->histograms.shape;

	for (unsigned op = 0; op < BDEV_OP_COUNT; op++) {
		struct latency *latency = &core->chans[reactor].counters[op].latency;
		size_t first = (reactor * BDEV_OP_COUNT + op) * histogram_length(shape);

		latency->shape = shape;
		latency->buckets = core->histograms.ops & BIT(op) ? core->buckets + first : NULL;
	}
}

static void hand_buckets_over(void *core)
{
	hand_buckets_to(core, reactor_self());
}

int bdev_histograms_open(struct bdev *bdev, struct error *error)
{
	struct bdev_core *core = bdev->core;

	core->histograms = (struct bdev_histograms){ BDEV_ALL_OPS, HISTOGRAM_USUAL_SHAPE };
	core->buckets = mem_reserve(reserved_bytes(HISTOGRAM_USUAL_SHAPE), error);
	if (!core->buckets)
		return -ENOMEM;
	for (unsigned reactor = 0; reactor < reactor_count(); reactor++)
		hand_buckets_to(core, reactor);
	return 0;
}

void bdev_histograms_close(struct bdev *bdev)
{
	if (bdev->core->buckets)
		mem_unreserve(bdev->core->buckets, reserved_bytes(bdev->core->histograms.shape));
}

int bdev_set_histograms(struct bdev *bdev, struct bdev_histograms wanted, struct error *error)
{
	struct bdev_core *core = bdev->core;
	counter_t *old = core->buckets, *fresh = mem_reserve(reserved_bytes(wanted.shape), error);
	size_t old_bytes = reserved_bytes(core->histograms.shape);

	if (!fresh)
		return -ENOMEM;
	core->histograms = wanted;
	core->buckets = fresh;
	reactors_call(hand_buckets_over, core);
	mem_unreserve(old, old_bytes);
	return 0;
}

struct bdev_histograms bdev_get_histograms(const struct bdev *bdev)
{
	return bdev->core->histograms;
}

const struct latency *bdev_latency(struct bdev *bdev, unsigned reactor, enum bdev_op op)
{
	return &bdev_channel(bdev, reactor)->counters[op].latency;
}
