/* Which reactor a queue should run on. Arithmetic only, so that any topology can be tried. */
#pragma once

#include "vscsi/reactor.h"

/* Loads are in cores: 1 is a reactor that never idles. */
struct placement_reactor {
	unsigned cpu;
	int numa_node;
	double load;
	unsigned queue_count;
};

struct placement_queue {
	const cpu_set_t *allowed;
	int drive_node; /* each -1 if unknown */
	int memory_node;
	double load;
	unsigned reactor;
	bool stays; /* whatever a move would gain */
};

/* For a queue that is starting. */
unsigned placement_choose(const struct placement_reactor *reactors, unsigned reactor_count,
			  const struct placement_queue *queue);

/* Changes the `reactor` of the queues that are worth moving, and the reactors' loads to match. */
void placement_rebalance(struct placement_reactor *reactors, unsigned reactor_count,
			 struct placement_queue *queues, unsigned queue_count);
