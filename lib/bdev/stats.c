/* Reading and resetting the counters that each channel keeps. */
#include "core.h"

static void add_channel(struct bdev_stats *stats, const struct bdev_chan *chan)
{
	for (unsigned op = 0; op < BDEV_OP_COUNT; op++) {
		const struct op_counters *counters = &chan->counters[op];
		uint64_t min_ns = counter_read(&counters->min_ns);
		uint64_t max_ns = counter_read(&counters->max_ns);
		struct bdev_op_stats *sum = &stats->op[op];

		sum->requests += counter_read(&counters->requests);
		sum->blocks += counter_read(&counters->blocks);
		sum->total_ns += counter_read(&counters->total_ns);
		sum->min_ns = MIN(sum->min_ns, min_ns);
		sum->max_ns = MAX(sum->max_ns, max_ns);
	}
	stats->errors += counter_read(&chan->errors);
	stats->bounced_bytes += counter_read(&chan->bounced_bytes);
}

void bdev_get_stats(struct bdev *bdev, int reactor, struct bdev_stats *stats)
{
	*stats = (struct bdev_stats){ 0 };
	for (unsigned op = 0; op < BDEV_OP_COUNT; op++)
		stats->op[op].min_ns = UINT64_MAX;
	for (int i = 0; i < (int)reactor_count(); i++)
		if (reactor < 0 || reactor == i)
			add_channel(stats, bdev_channel(bdev, i));
	for (unsigned op = 0; op < BDEV_OP_COUNT; op++)
		if (stats->op[op].min_ns == UINT64_MAX)
			stats->op[op].min_ns = 0;
}

void bdev_counters_reset(struct bdev_chan *chan, unsigned parts)
{
	for (unsigned op = 0; op < BDEV_OP_COUNT; op++) {
		struct op_counters *counters = &chan->counters[op];

		if (parts & BDEV_STATS_TOTALS) {
			counter_set(&counters->requests, 0);
			counter_set(&counters->blocks, 0);
			counter_set(&counters->total_ns, 0);
		}
		if (parts & BDEV_STATS_EXTREMES) {
			counter_set(&counters->min_ns, UINT64_MAX);
			counter_set(&counters->max_ns, 0);
		}
	}
	if (parts & BDEV_STATS_TOTALS)
		counter_set(&chan->bounced_bytes, 0);
	if (parts & BDEV_STATS_ERRORS)
		counter_set(&chan->errors, 0);
}

struct reset {
	struct bdev *bdev;
	unsigned parts;
};

static void reset_here(void *arg)
{
	struct reset *reset = arg;

	bdev_counters_reset(bdev_channel(reset->bdev, reactor_self()), reset->parts);
}

void bdev_reset_stats(struct bdev *bdev, unsigned parts)
{
	reactors_call(reset_here, &(struct reset){ bdev, parts });
}
