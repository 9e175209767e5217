/*
 * How long requests take: from the start of the reactor's pass that began one to the end of the
 * pass that ended it. A reactor reads the clock there anyway, so timing adds no reads. Requests
 * that begin together and end together took equally long, and are entered once, as a batch.
 */
#pragma once

#include "vscsi/reactor.h"

/*
 * A histogram is a row of ranges, each of 2^granularity equal buckets. Ranges 0 and 1 have a
 * bucket for each nanosecond, and each later one spans twice as much as the one before. What
 * lies outside the ranges counts in the nearest bucket.
 */
struct histogram_shape {
	uint8_t granularity;
	uint8_t min_range;
	/* Wide enough to leave no padding, so that shapes compare as one word. */
	uint16_t max_range;
};

/* One page: up to 34 s, in steps of at most a sixteenth. */
#define HISTOGRAM_USUAL_LENGTH 512
#define HISTOGRAM_USUAL_SHAPE  ((struct histogram_shape){ 4, 0, 31 })

unsigned histogram_range_of(unsigned granularity, uint64_t ns);
size_t histogram_length(struct histogram_shape shape);
uint64_t histogram_bucket_end_ns(struct histogram_shape shape, size_t bucket); /* exclusive */

/* One reactor at a time writes it. A zeroed one is ready for use, and keeps no histogram. */
struct latency {
	/* private: the batch that ended last in this pass, if any did */
	uint64_t batch_start_ns;
	uint64_t *batch_size;

	counter_t requests;
	counter_t total_ns;
	counter_t min_ns; /* 0 until there is one */
	counter_t max_ns;
	counter_t *buckets; /* the owner's; may be NULL */
	struct histogram_shape shape;
	bool counts_for_reactor; /* its requests are also entered in reactor_latency() */
};

const struct latency *reactor_latency(unsigned reactor);

/* ---- On a reactor ---- */

void latency_open_batch(struct latency *latency, uint64_t start_ns); /* of one request */

/* A request has ended. `start_ns` is what reactor_now_ns() was when it began. */
static inline void latency_record(struct latency *latency, uint64_t start_ns)
{
	if (latency->batch_start_ns == start_ns)
		++*latency->batch_size;
	else
		latency_open_batch(latency, start_ns);
}

/*
 * Enters what has been recorded, as having ended at reactor_now_ns(). This follows every pass and
 * every reactor_call(), so after a call a `struct latency` is up to date, and may be freed.
 */
void latency_settle(void);
