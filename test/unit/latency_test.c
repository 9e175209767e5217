/* Histograms' buckets, and batches. The tests set the reactor's clock themselves. */
#include <string.h>

#include "support/unit.h"
#include "vscsi/latency.h"

#define LATER_NS (1000 * NS_PER_S)

static counter_t buckets[8192];
static struct latency latency;

static void start_with(struct histogram_shape shape)
{
	memset(buckets, 0, sizeof(buckets));
	latency = (struct latency){ .buckets = buckets, .shape = shape };
}

static void record_one(void *took_ns)
{
	latency_record(&latency, LATER_NS);
	reactor_local.now_ns = LATER_NS + *(uint64_t *)took_ns;
	latency_settle();
}

static size_t bucket_for(struct histogram_shape shape, uint64_t took_ns)
{
	size_t bucket = 0;

	start_with(shape);
	reactor_call(0, record_one, &took_ns);
	while (bucket < ARRAY_SIZE(buckets) && !counter_read(&buckets[bucket]))
		bucket++;
	return bucket;
}

static void the_usual_buckets_are_where_clients_expect_them(void)
{
	static const struct {
		uint64_t ns, bucket;
	} cases[] = { { 0, 0 },
		      { 15, 15 },
		      { 31, 31 },
		      { 32, 32 },
		      { 33, 32 },
		      { 34, 33 },
		      { 1023, 111 },
		      { 1024, 112 },
		      { 1088, 113 },
		      { 34359738367, 511 },
		      { 3600 * NS_PER_S, 511 } };

	CU_ASSERT(histogram_length(HISTOGRAM_USUAL_SHAPE) == HISTOGRAM_USUAL_LENGTH);
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		CU_ASSERT(bucket_for(HISTOGRAM_USUAL_SHAPE, cases[i].ns) == cases[i].bucket);
}

static uint64_t random_ns(void)
{
	return unit_random(BIT(unit_random(40)) + 1);
}

static void a_time_is_within_its_bucket_or_in_the_nearest(void)
{
	for (unsigned round = 0; round < 100; round++) {
		unsigned granularity = unit_random(8);
		uint64_t least_ns = random_ns(), ns = random_ns();
		struct histogram_shape shape = {
			granularity, histogram_range_of(granularity, least_ns),
			histogram_range_of(granularity, least_ns + random_ns())
		};
		size_t bucket = bucket_for(shape, ns), last = histogram_length(shape) - 1;

		CU_ASSERT_FATAL(bucket <= last);
		CU_ASSERT(bucket == last || ns < histogram_bucket_end_ns(shape, bucket));
		CU_ASSERT(bucket == 0 || ns >= histogram_bucket_end_ns(shape, bucket - 1));
		CU_ASSERT(least_ns < histogram_bucket_end_ns(shape, BIT(granularity) - 1));
	}
}

static void record_mixed_batches(void *unused)
{
	static const uint64_t took_ns[] = { 20, 20, 20, 7, 20, 1024, 1024 };

	reactor_local.now_ns = LATER_NS;
	for (size_t i = 0; i < ARRAY_SIZE(took_ns); i++)
		latency_record(&latency, LATER_NS - took_ns[i]);
	latency_settle();
	/* It began with the last ones, and ends in a later pass. */
	latency_record(&latency, LATER_NS - 1024);
	reactor_local.now_ns += 64;
	latency_settle();
}

static void each_request_gets_its_own_batchs_time(void)
{
	start_with(HISTOGRAM_USUAL_SHAPE);
	latency.counts_for_reactor = true;
	reactor_call(1, record_mixed_batches, NULL);
	CU_ASSERT(buckets[7] == 1 && buckets[20] == 4 && buckets[112] == 2 && buckets[113] == 1);
	CU_ASSERT(latency.requests == 8 && latency.total_ns == 3223);
	CU_ASSERT(latency.min_ns == 7 && latency.max_ns == 1088);
	CU_ASSERT(reactor_latency(1)->total_ns == 3223 && reactor_latency(0)->requests == 0);
}

static void record_many_batches(void *unused)
{
	uint64_t now_ns = reactor_now_ns();

	for (unsigned i = 1; i <= 1000; i++)
		latency_record(&latency, now_ns - i);
}

static void none_is_lost_however_many_end_in_a_pass(void)
{
	start_with(HISTOGRAM_USUAL_SHAPE);
	reactor_call(0, record_many_batches, NULL);
	CU_ASSERT(latency.requests == 1000 && latency.total_ns >= 500500);
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(the_usual_buckets_are_where_clients_expect_them),
		TEST(a_time_is_within_its_bucket_or_in_the_nearest),
		TEST(each_request_gets_its_own_batchs_time),
		TEST(none_is_lost_however_many_end_in_a_pass),
		CU_TEST_INFO_NULL,
	};

	return unit_main("latency", tests);
}
