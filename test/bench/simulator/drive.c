/* The drive's registers and queues. An I/O command takes a fixed time, and seldom moves data. */
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include "simulator.h"

#define DOORBELLS 0x1000
/* Each doorbell has a pair of cache lines, so that watching one does not slow writes to another. */
#define DOORBELL_SHIFT 5

/* So that a daemon with many queues does not slow the guests, whose thread watches them all. */
#define LOOK_NS_PER_QUEUE 10

#define CC_ENABLE	   0x0001
#define CC_SHUT_DOWN	   0xc000
#define CSTS_READY	   0x1
#define CSTS_HAS_SHUT_DOWN 0x8

#define OPCODE_WRITE 1
#define OPCODE_READ  2

/* The drive's own thread shares the load's core, so it seldom wakes while that is measured. */
#define REST_US		   100
#define REST_UNDER_LOAD_US 20000

static volatile struct registers {
	uint64_t capabilities;
	uint32_t version, interrupt_masks[2], configuration, unused, status, subsystem_reset;
	uint32_t admin_sizes;
	uint64_t admin_sq, admin_cq;
} * registers;

/* Whoever plays the queues holds the lock, and lends it when it is wanted. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic bool lock_is_wanted, taken_over;
static struct queue queues[DRIVE_QUEUES];
static unsigned last_queue;
static struct batch { /* the commands of one doorbell write */
	uint64_t due_ns;
	uint32_t queue, count;
} batches[2048];
static unsigned oldest_batch, next_batch;
static uint64_t latency_ns, kept_blocks;
static counter_t completed;

/* ---- Queues ---- */

void drive_create_cq(unsigned id, void *memory, uint32_t entries)
{
	struct queue *queue = &queues[id];

	queue->cq = memory;
	queue->cq_entries = entries;
	queue->cq_head = queue->cq_tail = *queue->cq_doorbell = 0;
	queue->phase = 1;
}

void drive_create_sq(unsigned id, const void *memory, uint32_t entries)
{
	struct queue *queue = &queues[id];

	queue->sq = memory;
	queue->sq_entries = entries;
	queue->sq_head = queue->sq_tail = *queue->sq_doorbell = 0;
	last_queue = memory ? MAX(last_queue, id) : last_queue;
}

static uint32_t after(uint32_t index, uint32_t entries)
{
	return index + 1 == entries ? 0 : index + 1;
}

static uint32_t read_doorbell(const uint32_t *doorbell, uint32_t entries)
{
	uint32_t index = __atomic_load_n(doorbell, __ATOMIC_ACQUIRE);

	if (index >= entries)
		give_up("a doorbell was rung past the end of its queue");
	return index;
}

static bool has_room(struct queue *queue)
{
	uint32_t next = after(queue->cq_tail, queue->cq_entries);

	if (next == queue->cq_head)
		queue->cq_head = read_doorbell(queue->cq_doorbell, queue->cq_entries);
	return next != queue->cq_head;
}

static const struct command *pop(struct queue *queue)
{
	const struct command *command = &queue->sq[queue->sq_head];

	queue->sq_head = after(queue->sq_head, queue->sq_entries);
	return command;
}

static void post(struct queue *queue, uint16_t id, uint32_t status, uint32_t result)
{
	struct completion_entry *completion = &queue->cq[queue->cq_tail];

	completion->result = result;
	completion->sq_head_and_id = queue->id << 16 | queue->sq_head;
	__atomic_store_n(&completion->id_and_status, status << 17 | queue->phase << 16 | id,
			 __ATOMIC_RELEASE);
	queue->cq_tail = after(queue->cq_tail, queue->cq_entries);
	queue->phase ^= !queue->cq_tail;
}

/* ---- I/O ---- */

static bool accept_commands(struct queue *queue, uint64_t now_ns)
{
	uint32_t tail = read_doorbell(queue->sq_doorbell, queue->sq_entries), count = 0;

	if (tail == queue->sq_tail || next_batch - oldest_batch == ARRAY_SIZE(batches))
		return false;
	for (; queue->sq_tail != tail; queue->sq_tail = after(queue->sq_tail, queue->sq_entries)) {
		__builtin_prefetch(&queue->sq[queue->sq_tail]);
		count++;
	}
	batches[next_batch++ % ARRAY_SIZE(batches)] =
		(struct batch){ now_ns + latency_ns, queue->id, count };
	return true;
}

static bool watch_doorbells(uint64_t now_ns)
{
	static uint64_t next_look_ns;
	bool any = false;

	if (now_ns < next_look_ns)
		return false;
	next_look_ns = now_ns + last_queue * LOOK_NS_PER_QUEUE;
	for (struct queue *queue = queues + 1; queue <= queues + last_queue; queue++)
		any |= queue->sq && accept_commands(queue, now_ns);
	return any;
}

static uint32_t execute(const struct command *command)
{
	uint64_t lba = (uint64_t)command->dword11 << 32 | command->dword10;

	if (command->opcode != OPCODE_READ && command->opcode != OPCODE_WRITE)
		return command->opcode ? STATUS_INVALID_OPCODE : 0;
	if (command->namespace != 1 || !command->prp[0])
		return STATUS_INVALID_FIELD;
	if (lba >= DRIVE_BLOCKS - (uint16_t)command->dword12)
		return STATUS_OUT_OF_RANGE;
	if (unlikely(lba + (uint16_t)command->dword12 < kept_blocks))
		medium_transfer(command, lba, command->opcode == OPCODE_WRITE);
	counter_add(&completed, 1);
	return 0;
}

/* False while its completion queue is full. A queue that was deleted has lost its commands. */
static bool complete_batch(struct batch *batch)
{
	struct queue *queue = &queues[batch->queue];

	for (; batch->count && queue->sq && queue->sq_head != queue->sq_tail; batch->count--) {
		const struct command *command;

		if (!has_room(queue))
			return false;
		command = pop(queue);
		post(queue, command->id, execute(command), 0);
	}
	return true;
}

static bool serve_io(uint64_t now_ns)
{
	bool worked = watch_doorbells(now_ns);

	for (; oldest_batch != next_batch; oldest_batch++) {
		struct batch *batch = &batches[oldest_batch % ARRAY_SIZE(batches)];

		if (batch->due_ns > now_ns || !complete_batch(batch))
			break;
		worked = true;
	}
	return worked;
}

uint64_t drive_completed(void)
{
	return counter_read(&completed);
}

void drive_take_over(void)
{
	pthread_mutex_lock(&lock);
	taken_over = true;
}

void drive_hand_back(void)
{
	taken_over = false;
	pthread_mutex_unlock(&lock);
}

bool drive_poll(uint64_t now_ns)
{
	if (likely(!lock_is_wanted))
		return serve_io(now_ns);
	pthread_mutex_unlock(&lock);
	while (lock_is_wanted)
		sched_yield();
	pthread_mutex_lock(&lock);
	return false;
}

/* ---- The drive's own thread ---- */

static void enable(void)
{
	uint32_t sq_entries = (registers->admin_sizes & 0xfff) + 1;
	uint32_t cq_entries = (registers->admin_sizes >> 16 & 0xfff) + 1;
	void *sq = iommu_translate(registers->admin_sq, sq_entries * sizeof(struct command));
	void *cq =
		iommu_translate(registers->admin_cq, cq_entries * sizeof(struct completion_entry));

	if (!sq || !cq)
		give_up("the admin queue is not mapped for DMA");
	drive_create_cq(0, cq, cq_entries);
	drive_create_sq(0, sq, sq_entries);
}

static void follow_configuration(void)
{
	uint32_t configuration = registers->configuration;

	if (!(configuration & CC_ENABLE))
		for (unsigned id = 0; id < DRIVE_QUEUES; id++)
			queues[id].sq = NULL;
	else if (!queues[0].sq)
		enable();
	registers->status = (configuration & CC_ENABLE ? CSTS_READY : 0) |
			    (configuration & CC_SHUT_DOWN ? CSTS_HAS_SHUT_DOWN : 0);
}

static void serve_admin(struct queue *queue)
{
	while (queue->sq_head != read_doorbell(queue->sq_doorbell, queue->sq_entries) &&
	       has_room(queue)) {
		const struct command *command = pop(queue);
		uint32_t result = 0;
		int status = admin_execute(command, &result);

		if (status >= 0)
			post(queue, command->id, status, result);
	}
}

static void *serve(void *unused)
{
	for (;;) {
		lock_is_wanted = true;
		pthread_mutex_lock(&lock);
		lock_is_wanted = false;
		follow_configuration();
		if (queues[0].sq)
			serve_admin(&queues[0]);
		serve_io(monotonic_ns());
		pthread_mutex_unlock(&lock);
		usleep(taken_over ? REST_UNDER_LOAD_US : REST_US);
	}
	return NULL;
}

void drive_start(uint8_t *bar)
{
	const uint64_t contiguous_queues = BIT(16), ready_in_10_s = 20 << 24,
		       nvm_commands = BIT(37);

	latency_ns = setting("SIMULATOR_LATENCY_US") * NS_PER_US;
	kept_blocks = medium_start();
	registers = (struct registers *)bar;
	registers->capabilities = (DRIVE_QUEUE_ENTRIES - 1) | contiguous_queues | ready_in_10_s |
				  (uint64_t)DOORBELL_SHIFT << 32 | nvm_commands;
	registers->version = 0x10300;
	for (unsigned id = 0; id < DRIVE_QUEUES; id++) {
		queues[id].id = id;
		queues[id].sq_doorbell = (uint32_t *)(bar + DOORBELLS) + (2 * id << DOORBELL_SHIFT);
		queues[id].cq_doorbell = queues[id].sq_doorbell + BIT(DOORBELL_SHIFT);
	}
	start_thread(serve);
}
