/* Measures the load of reactors and queues, for placement.c to decide on. */
#include <linux/mempolicy.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ctrlr.h"
#include "vhost/placement.h"

#define PERIOD_NS	(500 * NS_PER_MS)
#define PERIODS_TO_STAY 20

static struct placement_reactor reactors[MAX_REACTORS];
static uint64_t measured_busy_ns[MAX_REACTORS];
static uint64_t measured_at_ns;

/* Steps through the request queues of all VMs that have a reactor. Starts from a zeroed cursor. */
struct cursor {
	struct vhost_ctrlr *ctrlr;
	unsigned index;
};

static struct queue *next_queue(struct cursor *at)
{
	if (!at->ctrlr)
		at->ctrlr = vhost_next(NULL);
	for (; at->ctrlr; at->ctrlr = vhost_next(at->ctrlr), at->index = 0) {
		const struct session *session = at->ctrlr->session;

		at->index = MAX(at->index, at->ctrlr->type->first_request_queue);
		while (session && at->index < session->queue_count) {
			struct queue *queue = session->queues[at->index++];

			if (queue->reactor != NO_REACTOR)
				return queue;
		}
	}
	return NULL;
}

static unsigned count_queues(void)
{
	unsigned total = 0;
	struct queue *queue;

	for (unsigned i = 0; i < reactor_count(); i++) {
		struct reactor_info info;

		reactor_describe(i, &info);
		reactors[i].cpu = info.cpu;
		reactors[i].numa_node = info.numa_node;
		reactors[i].queue_count = 0;
	}
	for (struct cursor at = { 0 }; (queue = next_queue(&at)); total++)
		reactors[queue->reactor].queue_count++;
	return total;
}

static int drive_node(struct vhost_ctrlr *ctrlr)
{
	struct bdev *bdev;

	for (const void *cursor = NULL; (bdev = ctrlr->type->next_disk(ctrlr, &cursor));)
		if (bdev->numa_node >= 0)
			return bdev->numa_node;
	return -1;
}

static int node_of(const void *address)
{
	int node;

	return syscall(SYS_get_mempolicy, &node, NULL, 0, address, MPOL_F_NODE | MPOL_F_ADDR)
		       ? -1
		       : node;
}

static struct placement_queue describe(struct vhost_ctrlr *ctrlr, const struct queue *queue)
{
	return (struct placement_queue){
		.allowed = &ctrlr->cpus,
		.drive_node = drive_node(ctrlr),
		.memory_node = queue->memory_node,
		.reactor = queue->reactor,
	};
}

void balance_place(struct vhost_ctrlr *ctrlr, struct queue *queue, const void *ring)
{
	struct placement_queue newcomer;

	if (reactor_count() == 1) {
		queue->reactor = 0;
		return;
	}
	queue->memory_node = node_of(ring);
	newcomer = describe(ctrlr, queue);
	count_queues();
	queue->reactor = placement_choose(reactors, reactor_count(), &newcomer);
}

/* The queue then stays for a while. Otherwise it would be chosen again, ahead of ones that can
 * move. */
void balance_cancel_move(struct queue *queue)
{
	queue->reactor = queue->vq->config.reactor;
	queue->periods_to_stay = PERIODS_TO_STAY;
}

static void measure_reactors(uint64_t period_ns)
{
	for (unsigned i = 0; i < reactor_count(); i++) {
		struct reactor_info info;

		reactor_describe(i, &info);
		reactors[i].load = (double)(info.busy_ns - measured_busy_ns[i]) / (double)period_ns;
		measured_busy_ns[i] = info.busy_ns;
	}
}

/* Timing each queue would slow it, so a reactor's load is shared out by the work that each gave. */
static void measure_queues(struct placement_queue *queues, unsigned count)
{
	double reactor_work[MAX_REACTORS] = { 0 };
	struct cursor at = { 0 };

	for (unsigned i = 0; i < count; i++) {
		struct queue *queue = next_queue(&at);
		uint64_t work = counter_read(&queue->counters.work);

		queues[i] = describe(at.ctrlr, queue);
		queues[i].load = (double)(work - queue->measured_work);
		queues[i].stays = queue->periods_to_stay;
		if (queues[i].stays && work != queue->measured_work)
			queue->periods_to_stay--;
		queue->measured_work = work;
		reactor_work[queue->reactor] += queues[i].load;
	}
	for (struct placement_queue *queue = queues; queue < queues + count; queue++)
		if (queue->load > 0)
			queue->load *= reactors[queue->reactor].load / reactor_work[queue->reactor];
}

void balance_tick(void)
{
	uint64_t now_ns = monotonic_ns();
	struct placement_queue *queues;
	struct cursor at = { 0 };
	unsigned count;

	if (reactor_count() == 1 || now_ns - measured_at_ns < PERIOD_NS)
		return;
	measure_reactors(now_ns - measured_at_ns);
	measured_at_ns = now_ns;
	count = count_queues();
	queues = xalloc(count * sizeof(*queues));
	measure_queues(queues, count);

	placement_rebalance(reactors, reactor_count(), queues, count);
	/* maintenance_tick() sees the difference, and has each queue moved. */
	for (unsigned i = 0; i < count; i++)
		next_queue(&at)->reactor = queues[i].reactor;
	free(queues);
}
