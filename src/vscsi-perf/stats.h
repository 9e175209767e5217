/* Counts and latencies. */
#pragma once

#include "vscsi/frontend.h"

/* Each doubling of the latency has 64 buckets, so a percentile is right to within 1%. */
#define LATENCY_FINE_BITS 6
#define LATENCY_BUCKETS	  ((64 - LATENCY_FINE_BITS + 1) << LATENCY_FINE_BITS)

struct stats {
	uint64_t requests[FRONTEND_OP_COUNT];
	uint64_t total_ns, max_ns;
	uint64_t verified, retries;
	uint64_t interrupts, kicks;
	double iops, bytes_per_s;
	uint64_t latencies[LATENCY_BUCKETS];
};

static inline void stats_record(struct stats *stats, enum frontend_op op, uint64_t latency_ns)
{
	unsigned dropped_bits =
		63 - LATENCY_FINE_BITS - __builtin_clzl(latency_ns | BIT(LATENCY_FINE_BITS));

	stats->requests[op]++;
	stats->total_ns += latency_ns;
	stats->max_ns = MAX(stats->max_ns, latency_ns);
	stats->latencies[(dropped_bits << LATENCY_FINE_BITS) + (latency_ns >> dropped_bits)]++;
}

/* Works out the rates. */
void stats_close(struct stats *stats, uint64_t elapsed_ns, uint32_t request_bytes);
void stats_add(struct stats *sum, const struct stats *part);
uint64_t stats_requests(const struct stats *stats);
uint64_t stats_percentile_ns(const struct stats *stats, double percent);
