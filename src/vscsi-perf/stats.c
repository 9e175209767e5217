#include <math.h>

#include "stats.h"

uint64_t stats_requests(const struct stats *stats)
{
	uint64_t requests = 0;

	for (unsigned op = 0; op < FRONTEND_OP_COUNT; op++)
		requests += stats->requests[op];
	return requests;
}

void stats_close(struct stats *stats, uint64_t elapsed_ns, uint32_t request_bytes)
{
	double elapsed_s = (double)MAX(elapsed_ns, 1) / NS_PER_S;
	uint64_t transfers = stats_requests(stats) - stats->requests[FRONTEND_FLUSH] -
			     stats->requests[FRONTEND_UNMAP];

	stats->iops = stats_requests(stats) / elapsed_s;
	stats->bytes_per_s = transfers * request_bytes / elapsed_s;
}

void stats_add(struct stats *sum, const struct stats *part)
{
	for (unsigned op = 0; op < FRONTEND_OP_COUNT; op++)
		sum->requests[op] += part->requests[op];
	for (unsigned bucket = 0; bucket < LATENCY_BUCKETS; bucket++)
		sum->latencies[bucket] += part->latencies[bucket];
	sum->total_ns += part->total_ns;
	sum->max_ns = MAX(sum->max_ns, part->max_ns);
	sum->verified += part->verified;
	sum->retries += part->retries;
	sum->interrupts += part->interrupts;
	sum->kicks += part->kicks;
	sum->iops += part->iops;
	sum->bytes_per_s += part->bytes_per_s;
}

static uint64_t middle_of_bucket_ns(unsigned bucket)
{
	unsigned dropped_bits = MAX(bucket >> LATENCY_FINE_BITS, 1) - 1;
	uint64_t kept = bucket - (dropped_bits << LATENCY_FINE_BITS);

	return (kept << dropped_bits) + BIT(dropped_bits) / 2;
}

uint64_t stats_percentile_ns(const struct stats *stats, double percent)
{
	uint64_t rank = ceil(stats_requests(stats) * percent / 100), below = 0;
	unsigned bucket = 0;

	while (bucket < LATENCY_BUCKETS - 1 && (below += stats->latencies[bucket]) < rank)
		bucket++;
	return MIN(middle_of_bucket_ns(bucket), stats->max_ns);
}
