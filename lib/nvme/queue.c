/* The I/O path: from a request to a command, and from a completion back. */
#include "queue.h"

#include <stdlib.h>

#define CHECK_EVERY_NS (50 * NS_PER_MS)
#define REST_NS	       (50 * NS_PER_MS)

struct nvme_policy nvme_policy = {
	.io_timeout_ns = NVME_DEFAULT_IO_TIMEOUT_NS,
	.admin_timeout_ns = NVME_DEFAULT_ADMIN_TIMEOUT_NS,
	.on_timeout = NVME_TIMEOUT_RESET,
	.retries = NVME_DEFAULT_RETRIES,
};

/* ---- The drive's cache ---- */

static uint64_t count_cached_writes(const struct nvme_namespace *ns)
{
	uint64_t sum = 0;

	for (unsigned i = 0; i < reactor_count(); i++)
		sum += counter_read(&ns->channels[i].cached_writes);
	return sum;
}

bool nvme_has_unflushed_writes(const struct nvme_namespace *ns)
{
	uint64_t cached = count_cached_writes(ns), flushed = 0;

	for (unsigned i = 0; i < reactor_count(); i++)
		flushed = MAX(flushed, counter_read(&ns->channels[i].flushed_writes));
	return flushed < cached;
}

void nvme_note_cache_empty(struct nvme_namespace *ns)
{
	counter_set(&ns->channels[0].flushed_writes, count_cached_writes(ns));
}

void nvme_inherit_cached_writes(struct nvme_namespace *ns)
{
	counter_add(&ns->channels[0].cached_writes, 1);
}

static void note_success(const struct nvme_request *request)
{
	struct nvme_channel *channel = request->channel;

	if (request->opcode == nvme_cmd_read)
		return;
	if (request->opcode == nvme_cmd_flush)
		counter_set(&channel->flushed_writes,
			    MAX(counter_read(&channel->flushed_writes), request->covered_writes));
	else if (request->opcode != nvme_cmd_dsm && !(request->control & NVME_IO_FUA))
		counter_add(&channel->cached_writes, 1);
}

/* ---- Submitting ---- */

COLD static void refuse(struct nvme_queue *queue, struct nvme_request *request, uint16_t status)
{
	request->status = status;
	STAILQ_INSERT_TAIL(&queue->refused, request, link);
	poller_wake(&queue->poller);
}

static void build_range(struct nvme_command *command, const struct nvme_request *request,
			const struct nvme_namespace *ns)
{
	command->lba = request->lba;
	command->last_block = request->nblocks - 1;
	command->control = request->control;
	if (ns->format.pi_type) {
		command->metadata = request->tuples_iova;
		command->ref_tag = request->ref_tag;
		command->app_tag = request->app_tag;
		command->app_mask = request->app_mask;
	}
}

static void build(struct nvme_command *command, struct nvme_request *request,
		  const struct nvme_namespace *ns, const struct nvme_slot *slot)
{
	*command = (struct nvme_command){
		.opcode = request->opcode,
		.id = slot->command_id,
		.nsid = ns->id,
	};
	if (likely(request->opcode == nvme_cmd_read || request->opcode == nvme_cmd_write)) {
		build_range(command, request, ns);
		nvme_describe(command, request->data, &slot->list);
	} else if (request->opcode == nvme_cmd_write_zeroes) {
		build_range(command, request, ns);
	} else if (request->opcode == nvme_cmd_dsm) {
		*(struct nvme_dsm_range *)slot->list.start =
			(struct nvme_dsm_range){ .nlb = request->nblocks, .slba = request->lba };
		command->prp[0] = slot->list.iova;
		command->dword11 = NVME_DSMGMT_AD;
	} else {
		request->covered_writes = count_cached_writes(ns);
	}
}

/*
 * The drive has the ring's cache lines, and a store that waits for one holds up all later stores.
 * So commands are built aside, and copied in a burst whose waits overlap.
 */
static __attribute__((noinline)) void push_staged(struct nvme_queue *queue)
{
	for (unsigned i = 0, count = queue->staged_count; i < count; i++)
		*nvme_rings_push(&queue->rings) = queue->staged[i];
	queue->staged_count = 0;
}

static inline void start(struct nvme_queue *queue, struct nvme_request *request)
{
	const struct nvme_namespace *ns = request->channel->ns;
	struct nvme_slot *slot = queue->free_slots;

	if (unlikely(ns->gone)) {
		refuse(queue, request, NVME_STATUS_NO_DEVICE);
	} else if (likely(slot)) {
		queue->free_slots = slot->next_free;
		queue->outstanding++;
		slot->request = request;
		slot->issued_ns = reactor_now_ns();
		slot->timeouts = 0;
		slot->command_id += NVME_MAX_QUEUE_ENTRIES;
		build(&queue->staged[queue->staged_count++], request, ns, slot);
		if (unlikely(queue->staged_count == ARRAY_SIZE(queue->staged)))
			push_staged(queue);
		poller_wake(&queue->poller);
	} else if (queue->refusal) {
		refuse(queue, request, queue->refusal);
	} else {
		STAILQ_INSERT_TAIL(&queue->waiting, request, link);
	}
}

static struct nvme_request *take_first(struct nvme_requests *requests)
{
	struct nvme_request *request = STAILQ_FIRST(requests);

	if (request)
		STAILQ_REMOVE_HEAD(requests, link);
	return request;
}

static void start_waiting(struct nvme_queue *queue)
{
	while (!STAILQ_EMPTY(&queue->waiting) && (queue->free_slots || queue->refusal))
		start(queue, take_first(&queue->waiting));
}

static void start_forwarded(struct message *message)
{
	struct nvme_request *request = container_of(message, struct nvme_request, message);

	start(request->channel->queue, request);
}

void nvme_submit(struct nvme_channel *channel, struct nvme_request *request)
{
	request->channel = channel;
	request->attempts = 0;
	if (unlikely(channel->forwards))
		reactor_post(channel->queue->reactor, &request->message, start_forwarded);
	else
		start(channel->queue, request);
}

/* ---- Completing ---- */

static void finish_forwarded(struct message *message)
{
	struct nvme_request *request = container_of(message, struct nvme_request, message);

	request->done(request, request->status);
}

static void finish(struct nvme_request *request, uint16_t status)
{
	if (unlikely(request->channel->forwards)) {
		request->status = status;
		reactor_post(request->channel->reactor, &request->message, finish_forwarded);
	} else {
		request->done(request, status);
	}
}

static void end_rest(struct timer *timer)
{
	struct nvme_queue *queue = container_of(timer, struct nvme_queue, rest_timer);

	STAILQ_CONCAT(&queue->waiting, &queue->resting);
	start_waiting(queue);
}

/* Uses up an attempt, and says whether another is allowed. */
static bool may_retry(struct nvme_request *request, uint64_t retries)
{
	return request->attempts++ < MIN(retries, UINT16_MAX - 1);
}

static uint64_t retries_for(const struct nvme_request *request, uint16_t status)
{
	/* The drive may have dropped what it could not write, and a second flush would succeed. */
	if (request->opcode == nvme_cmd_flush &&
	    (status & NVME_STATUS_MASK) >> NVME_SCT_SHIFT == NVME_SCT_MEDIA)
		return 0;
	switch (status & (NVME_STATUS_MASK | NVME_SC_DNR)) {
	case NVME_STATUS(GENERIC, NS_NOT_READY):
		return MAX(nvme_policy.retries, nvme_policy.io_timeout_ns / REST_NS);
	case NVME_STATUS(MEDIA, GUARD_CHECK):
	case NVME_STATUS(MEDIA, APPTAG_CHECK):
	case NVME_STATUS(MEDIA, REFTAG_CHECK):
		return 0;
	default:
		return status & NVME_SC_DNR ? 0 : nvme_policy.retries;
	}
}

COLD static void retry_or_fail(struct nvme_queue *queue, struct nvme_request *request,
			       uint16_t status)
{
	const struct nvme_namespace *ns = request->channel->ns;

	if (may_retry(request, retries_for(request, status))) {
		log_debug(LOG_NVME,
			  "%s: command %#04x on namespace %u is retried after status %#05x",
			  queue->name, request->opcode, ns->id, status & NVME_STATUS_MASK);
		STAILQ_INSERT_TAIL(&queue->resting, request, link);
		if (!queue->rest_timer.running)
			timer_start(&queue->rest_timer, reactor_now_ns() + REST_NS);
		return;
	}
	log_warning("%s: command %#04x on namespace %u failed with status %#05x", queue->name,
		    request->opcode, ns->id, status & NVME_STATUS_MASK);
	finish(request, status & NVME_STATUS_MASK);
}

static void report(struct nvme_queue *queue, enum nvme_trouble trouble)
{
	if (trouble > queue->trouble)
		queue->trouble = trouble;
}

static void complete(struct nvme_queue *queue, const struct nvme_completion *completion)
{
	struct nvme_slot *slot = &queue->slots[completion->id % NVME_MAX_QUEUE_ENTRIES];
	struct nvme_request *request = slot->request;
	uint16_t status = completion->status_and_phase >> 1;

	if (unlikely(!request || slot->command_id != completion->id)) {
		report(queue, NVME_TROUBLE_STRAY_COMPLETION);
		return;
	}
	slot->request = NULL;
	slot->next_free = queue->free_slots;
	queue->free_slots = slot;
	queue->outstanding--;
	/* First, or what `done` submits would jump the line. */
	if (unlikely(!STAILQ_EMPTY(&queue->waiting)))
		start_waiting(queue);

	if (unlikely(status & NVME_STATUS_MASK)) {
		retry_or_fail(queue, request, status);
	} else {
		note_success(request);
		finish(request, 0);
	}
}

/* Ends, because the drive gets nothing new meanwhile and cannot pass the head that it was told. */
static bool reap(struct nvme_queue *queue)
{
	const struct nvme_completion *completion;
	uint32_t count = 0;

	while ((completion = nvme_rings_pop(&queue->rings))) {
		complete(queue, completion);
		count++;
	}
	if (count == 0)
		return false;
	queue->unreleased += count;
	atomic_store_explicit(&queue->answered, true, memory_order_relaxed);
	return true;
}

/* Only reports: the command keeps its ID and its buffer until it completes or a reset ends it. */
COLD static void check_deadlines(struct nvme_queue *queue)
{
	uint64_t now_ns = reactor_now_ns(), timeout_ns = nvme_policy.io_timeout_ns;

	queue->next_check_ns = now_ns + CHECK_EVERY_NS;
	for (uint32_t i = 0; i < queue->rings.entries - 1; i++) {
		struct nvme_slot *slot = &queue->slots[i];

		if (!slot->request || now_ns - slot->issued_ns < timeout_ns)
			continue;
		queue->overdue_id = slot->command_id;
		report(queue, slot->timeouts ? NVME_TROUBLE_STILL_OVERDUE : NVME_TROUBLE_OVERDUE);
		slot->timeouts = 1;
		slot->issued_ns = now_ns;
	}
}

COLD static void finish_refused(struct nvme_queue *queue)
{
	struct nvme_requests batch = STAILQ_HEAD_INITIALIZER(batch);
	struct nvme_request *request;

	STAILQ_CONCAT(&batch, &queue->refused);
	while ((request = take_first(&batch)))
		finish(request, request->status);
}

/* The completion doorbell is put off for as long as the drive has ample room for every answer. */
static void ring_doorbells(struct nvme_queue *queue)
{
	if (queue->unreleased + queue->outstanding >= queue->rings.entries / 2 &&
	    queue->unreleased) {
		queue->unreleased = 0;
		nvme_rings_ring_cq(&queue->rings);
	}
	push_staged(queue);
	queue->rung_tail = queue->rings.sq_tail;
	nvme_rings_ring_sq(&queue->rings);
}

static enum poll_result poll_queue(struct poller *poller)
{
	struct nvme_queue *queue = container_of(poller, struct nvme_queue, poller);
	bool progress;

	if (unlikely(!STAILQ_EMPTY(&queue->refused)))
		finish_refused(queue);
	if (unlikely(!queue->running))
		return POLL_DONE;

	progress = queue->staged_count || queue->rung_tail != queue->rings.sq_tail;
	if (progress)
		ring_doorbells(queue);
	progress |= reap(queue);
	if (!queue->outstanding)
		return POLL_DONE;
	if (unlikely(reactor_now_ns() >= queue->next_check_ns))
		check_deadlines(queue);
	return progress ? POLL_PROGRESS : POLL_WAITING;
}

/* ---- Control ---- */

struct order {
	struct nvme_queue *queue;
	enum nvme_blame blame;
	uint16_t refusal;
};

static void pause_here(void *arg)
{
	struct nvme_queue *queue = arg;

	queue->running = false;
	queue->refusal = 0;
	queue->free_slots = NULL;
}

static bool is_to_blame(const struct nvme_slot *slot, enum nvme_blame blame)
{
	return blame == NVME_BLAME_ALL || (blame == NVME_BLAME_OVERDUE && slot->timeouts);
}

/* The commands that were cut off go to the front of the line. */
static void take_back_commands(struct nvme_queue *queue, enum nvme_blame blame)
{
	for (uint32_t i = 0; i < queue->rings.entries - 1; i++) {
		struct nvme_slot *slot = &queue->slots[i];

		if (!slot->request)
			continue;
		if (is_to_blame(slot, blame) && !may_retry(slot->request, nvme_policy.retries))
			refuse(queue, slot->request, NVME_STATUS_GAVE_UP);
		else
			STAILQ_INSERT_HEAD(&queue->waiting, slot->request, link);
		slot->request = NULL;
	}
	queue->outstanding = 0;
}

static void restart_here(void *arg)
{
	const struct order *order = arg;
	struct nvme_queue *queue = order->queue;

	take_back_commands(queue, order->blame);
	queue->trouble = NVME_TROUBLE_NONE;
	queue->refusal = order->refusal;
	queue->running = !order->refusal;
	queue->staged_count = queue->rung_tail = queue->unreleased = 0;
	for (uint32_t i = queue->rings.entries - 1; queue->running && i-- > 0;) {
		queue->slots[i].next_free = queue->free_slots;
		queue->free_slots = &queue->slots[i];
	}
	start_waiting(queue);
}

void nvme_queue_pause(struct nvme_queue *queue)
{
	reactor_call(queue->reactor, pause_here, queue);
}

void nvme_queue_resume(struct nvme_queue *queue, enum nvme_blame blame)
{
	reactor_call(queue->reactor, restart_here, &(struct order){ queue, .blame = blame });
}

void nvme_queue_refuse(struct nvme_queue *queue, uint16_t status)
{
	reactor_call(queue->reactor, restart_here, &(struct order){ queue, .refusal = status });
}

int nvme_queue_init(struct nvme_queue *queue, struct error *error)
{
	uint32_t depth = queue->rings.entries - 1;
	int rc = nvme_memory_alloc(&queue->lists, depth * NVME_LIST_BYTES, error);

	if (rc)
		return rc;
	/* As many as an ID can name, so that a wild one needs no check of its own. */
	queue->slots = xalloc(NVME_MAX_QUEUE_ENTRIES * sizeof(*queue->slots));
	for (uint32_t i = 0; i < depth; i++)
		queue->slots[i] = (struct nvme_slot){
			.command_id = i,
			.list = { queue->lists.start + i * NVME_LIST_BYTES,
				  queue->lists.iova + i * NVME_LIST_BYTES },
		};
	queue->poller.poll = poll_queue;
	queue->rest_timer.expire = end_rest;
	STAILQ_INIT(&queue->waiting);
	STAILQ_INIT(&queue->resting);
	STAILQ_INIT(&queue->refused);
	return 0;
}

static void leave_reactor(void *arg)
{
	struct nvme_queue *queue = arg;

	poller_cancel(&queue->poller);
	timer_stop(&queue->rest_timer);
}

void nvme_queue_free(struct nvme_queue *queue)
{
	reactor_call(queue->reactor, leave_reactor, queue);
	nvme_memory_free(&queue->rings.memory);
	nvme_memory_free(&queue->lists);
	free(queue->slots);
}
