/* Placement on a made-up host: 56 cores on two sockets. */
#include "support/unit.h"
#include "vhost/placement.h"

#define CORES  56
#define QUEUES 200

static struct placement_reactor reactors[CORES];
static struct placement_queue queues[QUEUES];
static cpu_set_t everywhere;

static void boot(void)
{
	for (unsigned i = 0; i < CORES; i++) {
		reactors[i] = (struct placement_reactor){ .cpu = i, .numa_node = i / (CORES / 2) };
		CPU_SET(i, &everywhere);
	}
}

static void put(unsigned index, unsigned reactor, double load, const cpu_set_t *allowed,
		int drive_node)
{
	queues[index] = (struct placement_queue){ allowed, drive_node, -1, load, reactor, false };
	reactors[reactor].load += load;
	reactors[reactor].queue_count++;
}

static unsigned start(const cpu_set_t *allowed, int drive_node, int memory_node)
{
	struct placement_queue queue = { allowed, drive_node, memory_node, 0, 0, false };
	unsigned reactor = placement_choose(reactors, CORES, &queue);

	reactors[reactor].queue_count++;
	return reactor;
}

static void new_queues_spread_evenly_over_the_drives_node(void)
{
	boot();
	for (unsigned i = 0; i < 3 * CORES / 2; i++)
		start(&everywhere, 1, 1);
	for (unsigned i = 0; i < CORES; i++)
		CU_ASSERT(reactors[i].queue_count == (i < CORES / 2 ? 0 : 3));
}

static void the_drives_node_counts_for_more_than_memorys(void)
{
	boot();
	CU_ASSERT(start(&everywhere, 1, 0) >= CORES / 2);
	CU_ASSERT(start(&everywhere, -1, 1) >= CORES / 2);
	CU_ASSERT(start(&everywhere, 0, 1) < CORES / 2);
}

static void a_full_node_spills_over(void)
{
	boot();
	for (unsigned i = 0; i < CORES / 2; i++)
		reactors[i].load = 0.9;
	CU_ASSERT(start(&everywhere, 0, 0) >= CORES / 2);
}

static void the_mask_binds_whatever_the_load(void)
{
	cpu_set_t two;

	boot();
	CPU_ZERO(&two);
	CPU_SET(7, &two);
	CPU_SET(40, &two);
	reactors[7].load = 1;
	CU_ASSERT(start(&two, 0, 0) == 40);
	for (unsigned i = 0; i < 4; i++)
		put(i, 40, 0.25, &two, -1);
	placement_rebalance(reactors, CORES, queues, 4);
	for (unsigned i = 0; i < 4; i++)
		CU_ASSERT(queues[i].reactor == 40);
}

static void a_lone_or_light_queue_stays(void)
{
	boot();
	put(0, 0, 1, &everywhere, -1);
	put(1, 1, 0.1, &everywhere, -1);
	put(2, 1, 0.1, &everywhere, -1);
	placement_rebalance(reactors, CORES, queues, 3);
	CU_ASSERT(queues[0].reactor == 0 && queues[1].reactor == 1 && queues[2].reactor == 1);
}

static void another_moves_in_place_of_one_that_stays(void)
{
	boot();
	put(0, 0, 0.5, &everywhere, -1);
	put(1, 0, 0.5, &everywhere, -1);
	queues[0].stays = true;
	placement_rebalance(reactors, CORES, queues, 2);
	CU_ASSERT(queues[0].reactor == 0 && queues[1].reactor != 0);
}

static void a_queue_goes_home_when_there_is_room(void)
{
	boot();
	put(0, 3, 0.3, &everywhere, 1);
	placement_rebalance(reactors, CORES, queues, 1);
	CU_ASSERT(queues[0].reactor >= CORES / 2);
}

static void random_loads_settle_with_no_reactor_overloaded(void)
{
	unsigned settled[QUEUES];

	boot();
	for (unsigned i = 0; i < QUEUES; i++)
		put(i, unit_random(8), (double)(1 + unit_random(25)) / 100, &everywhere,
		    (int)unit_random(2));
	for (unsigned round = 0; round < 10; round++)
		placement_rebalance(reactors, CORES, queues, QUEUES);
	for (unsigned i = 0; i < QUEUES; i++)
		settled[i] = queues[i].reactor;
	placement_rebalance(reactors, CORES, queues, QUEUES);
	for (unsigned i = 0; i < QUEUES; i++)
		CU_ASSERT(queues[i].reactor == settled[i]);
	for (unsigned i = 0; i < CORES; i++)
		CU_ASSERT(reactors[i].load < 0.85);
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(new_queues_spread_evenly_over_the_drives_node),
		TEST(the_drives_node_counts_for_more_than_memorys),
		TEST(a_full_node_spills_over),
		TEST(the_mask_binds_whatever_the_load),
		TEST(a_lone_or_light_queue_stays),
		TEST(another_moves_in_place_of_one_that_stays),
		TEST(a_queue_goes_home_when_there_is_room),
		TEST(random_loads_settle_with_no_reactor_overloaded),
		CU_TEST_INFO_NULL,
	};

	return unit_main("placement", tests);
}
