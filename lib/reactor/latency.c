/* Entering the cohorts that ended in a pass, and the layout of histograms. */
#include "loop.h"

#define COHORTS_PER_PASS 256 /* more cost one more reading of the clock */

struct cohort {
	struct latency *latency;
	uint64_t start_ns;
	uint64_t size;
};

static _Thread_local struct cohort cohorts[COHORTS_PER_PASS];
static _Thread_local unsigned cohort_count;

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

/* ---- Cohorts ---- */

void latency_open_cohort(struct latency *latency, uint64_t start_ns)
{
	struct cohort *cohort;

	if (unlikely(cohort_count == COHORTS_PER_PASS)) {
		reactor_refresh_clock();
		latency_settle();
	}
	cohort = &cohorts[cohort_count++];
	*cohort = (struct cohort){ latency, start_ns, 0 };
	latency->cohort_start_ns = start_ns;
	latency->cohort_size = &cohort->size;
}

static inline void enter(struct latency *latency, uint64_t took_ns, uint64_t requests)
{
	counter_add(&latency->requests, requests);
	counter_add(&latency->total_ns, took_ns * requests);
	if (unlikely(took_ns <= counter_read(&latency->min_ns) - 1))
		counter_set(&latency->min_ns, took_ns);
	if (unlikely(took_ns > counter_read(&latency->max_ns)))
		counter_set(&latency->max_ns, took_ns);
	if (latency->buckets)
		counter_add(&latency->buckets[bucket_of(latency->shape, took_ns)], requests);
}

void latency_settle(void)
{
	for (const struct cohort *cohort = cohorts; cohort < cohorts + cohort_count; cohort++) {
		uint64_t took_ns = reactor_now_ns() - cohort->start_ns;

		cohort->latency->cohort_start_ns = 0;
		enter(cohort->latency, took_ns, cohort->size);
		if (cohort->latency->counts_for_reactor)
			enter(&reactor_at(reactor_self())->latency, took_ns, cohort->size);
	}
	cohort_count = 0;
}

const struct latency *reactor_latency(unsigned reactor)
{
	return &reactor_at(reactor)->latency;
}
