/* Entering the batches that ended in a pass, and the layout of histograms. */
#include <string.h>

#include "loop.h"

#define BATCHES_PER_PASS 256 /* more cost one more reading of the clock */

struct batch {
	struct latency *latency;
	uint64_t start_ns;
	uint64_t size;
};

static _Thread_local struct batch batches[BATCHES_PER_PASS];
static _Thread_local unsigned batch_count;

/* ---- Histograms ---- */

unsigned histogram_range_of(unsigned granularity, uint64_t ns)
{
	return 63 - __builtin_clzll((ns >> granularity) * 2 + 1);
}

size_t histogram_length(struct histogram_shape shape)
{
	return (size_t)(shape.max_range - shape.min_range + 1) << shape.granularity;
}

static inline size_t bucket_of(struct histogram_shape shape, uint64_t ns)
{
	unsigned shift = 63 - __builtin_clzll(ns >> shape.granularity | 1);
	size_t bucket = ((size_t)shift << shape.granularity) + (ns >> shift);
	size_t first = (size_t)shape.min_range << shape.granularity;

	return MIN(MAX(bucket, first) - first, histogram_length(shape) - 1);
}

uint64_t histogram_bucket_end_ns(struct histogram_shape shape, size_t bucket)
{
	unsigned range = shape.min_range + (bucket >> shape.granularity);
	uint64_t steps = bucket % BIT(shape.granularity) + 1;

	return range ? (BIT(shape.granularity) + steps) << (range - 1) : steps;
}

/* ---- Batches ---- */

static COLD void settle_early(void)
{
	reactor_refresh_clock();
	latency_settle();
}

__attribute__((noinline)) void latency_open_batch(struct latency *latency, uint64_t start_ns)
{
	struct batch *batch = &batches[batch_count++];

	*batch = (struct batch){ latency, start_ns, 1 };
	latency->batch_start_ns = start_ns;
	latency->batch_size = &batch->size;
	if (unlikely(batch_count == BATCHES_PER_PASS))
		settle_early();
}

/* Finding a bucket is most of the work, and nearly all histograms have the usual shape. */
struct duration {
	uint64_t ns;
	size_t usual_bucket;
};

static inline size_t find_bucket(struct histogram_shape shape, struct duration took)
{
	return likely(memcmp(&shape, &HISTOGRAM_USUAL_SHAPE, sizeof(shape)) == 0)
		       ? took.usual_bucket
		       : bucket_of(shape, took.ns);
}

static inline void enter(struct latency *latency, struct duration took, uint64_t requests)
{
	counter_add(&latency->requests, requests);
	counter_add(&latency->total_ns, took.ns * requests);
	if (unlikely(took.ns <= counter_read(&latency->min_ns) - 1))
		counter_set(&latency->min_ns, took.ns);
	if (unlikely(took.ns > counter_read(&latency->max_ns)))
		counter_set(&latency->max_ns, took.ns);
	if (latency->buckets)
		counter_add(&latency->buckets[find_bucket(latency->shape, took)], requests);
}

/* Batches that began together lie side by side, and count for the reactor as one. */
FLAT void latency_settle(void)
{
	const struct batch *batch = batches, *end = batches + batch_count;

	while (batch < end) {
		uint64_t start_ns = batch->start_ns, took_ns = reactor_now_ns() - start_ns;
		struct duration took = { took_ns, bucket_of(HISTOGRAM_USUAL_SHAPE, took_ns) };
		uint64_t for_reactor = 0;

		for (; batch < end && batch->start_ns == start_ns; batch++) {
			batch->latency->batch_start_ns = 0;
			enter(batch->latency, took, batch->size);
			for_reactor += batch->latency->counts_for_reactor ? batch->size : 0;
		}
		if (for_reactor)
			enter(&reactor_at(reactor_self())->latency, took, for_reactor);
	}
	batch_count = 0;
}

const struct latency *reactor_latency(unsigned reactor)
{
	return &reactor_at(reactor)->latency;
}
