/* A device that holds requests for a while before its base sees them. For tests. */
#include <stdlib.h>
#include <string.h>

#include "bdev/filter.h"
#include "vscsi/bdev/fault.h"

#define SLOW_ONE_IN 100

struct delay_disk {
	struct filter filter;
	uint64_t latency_us[BDEV_LATENCY_COUNT];
};

struct held {
	struct timer timer;
	TAILQ_ENTRY(held) link;
	struct delay_queue *queue;
	uint64_t arrived_ns;
	float luck; /* from -0.5 to 0.5 */
	bool slow;
};

struct delay_queue {
	struct filter_queue filter;
	uint64_t latency_us[BDEV_LATENCY_COUNT];
	TAILQ_HEAD(, held) held;
	unsigned arrivals;
	unsigned short random_state[3];
};

static struct delay_disk *delay_of(struct bdev *bdev)
{
	return container_of(bdev, struct delay_disk, filter.bdev);
}

/* Unless p99 is the average, latencies scatter around the average, which reorders requests. */
static uint64_t latency_ns(struct held *held)
{
	const uint64_t *latency_us = held->queue->latency_us;
	bool read = bdev_io_of_scratch(held)->op == BDEV_READ;
	uint64_t average = latency_us[read ? BDEV_LATENCY_AVG_READ : BDEV_LATENCY_AVG_WRITE];
	uint64_t p99 =
		MAX(average, latency_us[read ? BDEV_LATENCY_P99_READ : BDEV_LATENCY_P99_WRITE]);
	int64_t scatter = held->luck * (double)MIN(average, p99 - average);

	return (held->slow ? p99 : average + scatter) * NS_PER_US;
}

static void let_go(struct timer *timer)
{
	struct held *held = container_of(timer, struct held, timer);

	TAILQ_REMOVE(&held->queue->held, held, link);
	filter_resume(held->queue->filter.base, bdev_io_of_scratch(held));
}

static enum bdev_result delay_submit(void *opaque, struct bdev_io *io)
{
	struct held *held = bdev_io_scratch(io, struct held);
	struct delay_queue *queue = opaque;
	uint64_t wait_ns;

	if (io->op > BDEV_WRITE_ZEROES)
		return filter_pass(queue->filter.base, io);
	*held = (struct held){
		.timer.expire = let_go,
		.queue = queue,
		.arrived_ns = reactor_now_ns(),
		.luck = erand48(queue->random_state) - 0.5,
		.slow = ++queue->arrivals % SLOW_ONE_IN == 0,
	};
	wait_ns = latency_ns(held);
	if (wait_ns == 0)
		return filter_pass(queue->filter.base, io);
	TAILQ_INSERT_TAIL(&queue->held, held, link);
	timer_start(&held->timer, held->arrived_ns + wait_ns);
	return BDEV_QUEUED;
}

static void take_latencies(void *opaque)
{
	struct delay_disk *disk = opaque;
	struct delay_queue *queue = disk->filter.queues[reactor_self()];
	struct held *held;

	memcpy(queue->latency_us, disk->latency_us, sizeof(queue->latency_us));
	TAILQ_FOREACH(held, &queue->held, link)
		timer_start(&held->timer, held->arrived_ns + latency_ns(held));
}

void bdev_delay_set(struct bdev *bdev, enum bdev_latency which, uint64_t latency_us)
{
	delay_of(bdev)->latency_us[which] = MIN(latency_us, BDEV_LATENCY_MAX_US);
	reactors_call(take_latencies, delay_of(bdev));
}

uint64_t bdev_delay_get(struct bdev *bdev, enum bdev_latency which)
{
	return delay_of(bdev)->latency_us[which];
}

static void stop_delaying(struct bdev *bdev)
{
	for (enum bdev_latency which = 0; which < BDEV_LATENCY_COUNT; which++)
		bdev_delay_set(bdev, which, 0);
}

static void *delay_open_queue(struct bdev *bdev, unsigned reactor, struct error *error)
{
	struct delay_queue *queue = xalloc(sizeof(*queue));

	queue->filter.base = bdev_channel(filter_of(bdev)->base, reactor);
	queue->random_state[2] = reactor + 1;
	TAILQ_INIT(&queue->held);
	return filter_of(bdev)->queues[reactor] = queue;
}

static const struct bdev_driver delay_driver = {
	.name = "delay",
	.product = "delay",
	.submit = delay_submit,
	.open_queue = delay_open_queue,
	.close_queue = free,
	.base = filter_base,
	.check_comparable = filter_check_comparable,
	.passes_through = true,
	.stop_holding = stop_delaying,
	.destroy = filter_destroy,
};

struct bdev *bdev_delay_create(struct bdev *base, const char *name, const uuid_t uuid,
			       struct error *error)
{
	struct delay_disk *disk = xalloc(sizeof(*disk));

	disk->filter.bdev.driver = &delay_driver;
	disk->filter.base = base;
	disk->filter.holder.kind = "the delay device";
	return filter_register(&disk->filter, name, uuid, error);
}
