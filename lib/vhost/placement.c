#include "placement.h"

/* What being on another NUMA node is taken to cost, as extra load. */
#define FAR_FROM_DRIVE	0.25
#define FAR_FROM_MEMORY 0.2
/* A queue that is idle now may not stay so. */
#define LOAD_OF_BEING_THERE 0.05
/* A move drains the queue and wakes another core, so it must be worth that. */
#define LEAST_GAIN 0.1
#define BUSY	   0.5
#define LEAST_LOAD 0.002 /* of a queue that is worth moving */

static double distance(const struct placement_reactor *reactor, const struct placement_queue *queue)
{
	return (queue->drive_node >= 0 && queue->drive_node != reactor->numa_node ? FAR_FROM_DRIVE
										  : 0) +
	       (queue->memory_node >= 0 && queue->memory_node != reactor->numa_node
			? FAR_FROM_MEMORY
			: 0);
}

static unsigned cheapest(const struct placement_reactor *reactors, unsigned reactor_count,
			 const struct placement_queue *queue, double load_per_queue)
{
	double least = __builtin_inf();
	unsigned best = 0;

	for (unsigned i = 0; i < reactor_count; i++) {
		/* A crowd of idle queues tips the scale, but never outweighs the wrong node. */
		double crowd =
			load_per_queue * reactors[i].queue_count / (reactors[i].queue_count + 1.0);
		double cost = reactors[i].load + crowd + distance(&reactors[i], queue);

		if (CPU_ISSET(reactors[i].cpu, queue->allowed) && cost < least) {
			least = cost;
			best = i;
		}
	}
	return best;
}

unsigned placement_choose(const struct placement_reactor *reactors, unsigned reactor_count,
			  const struct placement_queue *queue)
{
	return cheapest(reactors, reactor_count, queue, LOAD_OF_BEING_THERE);
}

void placement_rebalance(struct placement_reactor *reactors, unsigned reactor_count,
			 struct placement_queue *queues, unsigned queue_count)
{
	for (struct placement_queue *queue = queues; queue < queues + queue_count; queue++) {
		struct placement_reactor *from = &reactors[queue->reactor];
		struct placement_reactor *to =
			&reactors[cheapest(reactors, reactor_count, queue, 0)];
		double gain = from->load + distance(from, queue) -
			      (to->load + queue->load + distance(to, queue));
		bool comes_nearer = distance(to, queue) < distance(from, queue);

		if (queue->stays || queue->load < LEAST_LOAD || gain < LEAST_GAIN ||
		    (from->load < BUSY && !comes_nearer))
			continue;
		from->load -= queue->load;
		from->queue_count--;
		to->load += queue->load;
		to->queue_count++;
		queue->reactor = to - reactors;
	}
}
