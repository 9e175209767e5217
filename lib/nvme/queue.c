/* Requests that cannot simply start and complete: waiting, forwarding, retries and time-outs. */
#include <stdlib.h>

#include "slots.h"

#define CHECK_EVERY_NS (50 * NS_PER_MS)
#define REST_NS	       (50 * NS_PER_MS)

struct nvme_policy nvme_policy = {
	.io_timeout_ns = NVME_DEFAULT_IO_TIMEOUT_NS,
	.admin_timeout_ns = NVME_DEFAULT_ADMIN_TIMEOUT_NS,
	.on_timeout = NVME_TIMEOUT_RESET,
	.retries = NVME_DEFAULT_RETRIES,
};

/* ---- The drive's cache ---- */

uint64_t nvme_count_cached_writes(const struct nvme_namespace *ns)
{
	uint64_t sum = 0;

	for (unsigned i = 0; i < reactor_count(); i++)
		sum += counter_read(&ns->channels[i].cached_writes);
	return sum;
}

bool nvme_has_unflushed_writes(const struct nvme_namespace *ns)
{
	uint64_t cached = nvme_count_cached_writes(ns), flushed = 0;

	for (unsigned i = 0; i < reactor_count(); i++)
		flushed = MAX(flushed, counter_read(&ns->channels[i].flushed_writes));
	return flushed < cached;
}

void nvme_note_cache_empty(struct nvme_namespace *ns)
{
	counter_set(&ns->channels[0].flushed_writes, nvme_count_cached_writes(ns));
}

void nvme_inherit_cached_writes(struct nvme_namespace *ns)
{
	counter_add(&ns->channels[0].cached_writes, 1);
}

/* ---- Submitting ---- */

COLD static void refuse(struct nvme_queue *queue, struct nvme_request *request, uint16_t status)
{
	request->status = status;
	STAILQ_INSERT_TAIL(&queue->refused, request, link);
	poller_wake(&queue->poller);
}

void nvme_wait_or_refuse(struct nvme_queue *queue, struct nvme_request *request)
{
	if (request->channel->ns->gone)
		refuse(queue, request, NVME_STATUS_NO_DEVICE);
	else if (queue->refusal)
		refuse(queue, request, queue->refusal);
	else
		STAILQ_INSERT_TAIL(&queue->waiting, request, link);
}

static struct nvme_request *take_first(struct nvme_requests *requests)
{
	struct nvme_request *request = STAILQ_FIRST(requests);

	if (request)
		STAILQ_REMOVE_HEAD(requests, link);
	return request;
}

static void start_here(struct nvme_request *request)
{
	request->channel->queue->start(request->channel, request);
}

void nvme_start_waiting(struct nvme_queue *queue)
{
	while (!STAILQ_EMPTY(&queue->waiting) && (queue->free_slots || queue->refusal))
		start_here(take_first(&queue->waiting));
}

static void start_forwarded(struct message *message)
{
	start_here(container_of(message, struct nvme_request, message));
}

static void forward(struct nvme_channel *channel, struct nvme_request *request)
{
	reactor_post(channel->queue->reactor, &request->message, start_forwarded);
}

void nvme_submit(struct nvme_channel *channel, struct nvme_request *request)
{
	request->channel = channel;
	request->attempts = 0;
	channel->start(channel, request);
}

void nvme_channel_init(struct nvme_channel *channel, struct nvme_namespace *ns, unsigned reactor,
		       struct nvme_queue *queue)
{
	bool forwards = queue->reactor != reactor;

	*channel = (struct nvme_channel){
		.start = forwards ? forward : queue->start,
		.queue = queue,
		.ns = ns,
		.reactor = reactor,
		.forwards = forwards,
	};
}

/* ---- Completing ---- */

static void finish_forwarded(struct message *message)
{
	struct nvme_request *request = container_of(message, struct nvme_request, message);

	request->done(request, request->status);
}

void nvme_finish_elsewhere(struct nvme_request *request, uint16_t status)
{
	request->status = status;
	reactor_post(request->channel->reactor, &request->message, finish_forwarded);
}

static void end_rest(struct timer *timer)
{
	struct nvme_queue *queue = container_of(timer, struct nvme_queue, rest_timer);

	STAILQ_CONCAT(&queue->waiting, &queue->resting);
	nvme_start_waiting(queue);
}

/* Uses up an attempt, and says whether another is allowed. */
static bool may_retry(struct nvme_request *request, uint64_t retries)
{
	return request->attempts++ < MIN(retries, UINT16_MAX - 1);
}

static uint64_t retries_for(const struct nvme_request *request, uint16_t status)
{
	/* The drive may have dropped what it could not write, and a second flush would succeed. */
	if (request->opcode == nvme_cmd_flush && nvme_status_type(status) == NVME_SCT_MEDIA)
		return 0;
	/* It may have had some effect, and a second one would then do or report something else. */
	if (request->opcode == nvme_cmd_resv_register || request->opcode == nvme_cmd_resv_acquire ||
	    request->opcode == nvme_cmd_resv_release)
		return 0;
	switch (status & (NVME_STATUS_MASK | NVME_SC_DNR)) {
	case NVME_STATUS(GENERIC, NS_NOT_READY):
		return MAX(nvme_policy.retries, nvme_policy.io_timeout_ns / REST_NS);
	case NVME_STATUS(GENERIC, RESERVATION_CONFLICT):
	case NVME_STATUS(MEDIA, GUARD_CHECK):
	case NVME_STATUS(MEDIA, APPTAG_CHECK):
	case NVME_STATUS(MEDIA, REFTAG_CHECK):
		return 0;
	default:
		return status & NVME_SC_DNR ? 0 : nvme_policy.retries;
	}
}

void nvme_retry_or_fail(struct nvme_queue *queue, struct nvme_request *request, uint16_t status)
{
	const struct nvme_namespace *ns = request->channel->ns;

	if (queue->passes_path_errors && nvme_status_type(status) == NVME_SCT_PATH) {
		nvme_finish(request, status & (NVME_STATUS_MASK | NVME_SC_DNR));
		return;
	}
	if (may_retry(request, retries_for(request, status))) {
		log_debug(LOG_NVME,
			  "%s: command %#04x on namespace %u is retried after status %#05x",
			  queue->name, request->opcode, ns->id, status & NVME_STATUS_MASK);
		STAILQ_INSERT_TAIL(&queue->resting, request, link);
		if (!queue->rest_timer.running)
			timer_start(&queue->rest_timer, reactor_now_ns() + REST_NS);
		return;
	}
	if ((status & NVME_STATUS_MASK) != NVME_STATUS(GENERIC, RESERVATION_CONFLICT))
		log_warning("%s: command %#04x on namespace %u failed with status %#05x",
			    queue->name, request->opcode, ns->id, status & NVME_STATUS_MASK);
	nvme_finish(request, status & NVME_STATUS_MASK);
}

void nvme_report(struct nvme_queue *queue, enum nvme_trouble trouble)
{
	if (trouble > queue->trouble)
		queue->trouble = trouble;
}

static bool has_timed_out(const struct nvme_slot *slot)
{
	return slot->overdue_ns == slot->issued_ns;
}

void nvme_check_deadlines(struct nvme_queue *queue)
{
	uint64_t now_ns = reactor_now_ns(), timeout_ns = nvme_policy.io_timeout_ns;

	queue->next_check_ns = now_ns + CHECK_EVERY_NS;
	for (uint32_t i = 0; i < queue->depth; i++) {
		struct nvme_slot *slot = &queue->slots[i];

		if (!slot->request || now_ns - slot->issued_ns < timeout_ns)
			continue;
		queue->overdue = (uint32_t)slot->command_id << 16 | slot->queue_id;
		nvme_report(queue, has_timed_out(slot) ? NVME_TROUBLE_STILL_OVERDUE
						       : NVME_TROUBLE_OVERDUE);
		slot->overdue_ns = slot->issued_ns = now_ns;
	}
}

void nvme_finish_refused(struct nvme_queue *queue)
{
	struct nvme_requests batch = STAILQ_HEAD_INITIALIZER(batch);
	struct nvme_request *request;

	STAILQ_CONCAT(&batch, &queue->refused);
	while ((request = take_first(&batch)))
		nvme_finish(request, request->status);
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
	return blame == NVME_BLAME_ALL || (blame == NVME_BLAME_OVERDUE && has_timed_out(slot));
}

/* The commands that were cut off go to the front of the line. */
static void take_back_commands(struct nvme_queue *queue, enum nvme_blame blame)
{
	for (uint32_t i = 0; i < queue->depth; i++) {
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

static void free_slots_from(struct nvme_queue *queue, uint32_t first)
{
	queue->running = !queue->refusal;
	for (uint32_t i = queue->depth; queue->running && i-- > first;) {
		queue->slots[i].next_free = queue->free_slots;
		queue->free_slots = &queue->slots[i];
	}
	nvme_start_waiting(queue);
}

static void restart_here(void *arg)
{
	const struct order *order = arg;
	struct nvme_queue *queue = order->queue;

	take_back_commands(queue, order->blame);
	queue->trouble = NVME_TROUBLE_NONE;
	queue->refusal = order->refusal;
	free_slots_from(queue, 0);
}

void nvme_queue_deepen(struct nvme_queue *queue, uint32_t more)
{
	queue->depth += more;
	free_slots_from(queue, queue->depth - more);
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

void nvme_cut_off(struct nvme_queue *queue, uint16_t refusal,
		  uint16_t (*verdict)(const struct nvme_slot *))
{
	pause_here(queue);
	for (struct nvme_slot *slot = queue->slots; slot < queue->slots + queue->depth; slot++) {
		if (slot->request)
			refuse(queue, slot->request, verdict(slot));
		slot->request = NULL;
	}
	STAILQ_CONCAT(&queue->waiting, &queue->resting);
	restart_here(&(struct order){ queue, .refusal = refusal });
}

void nvme_queue_init(struct nvme_queue *queue, const char *name, unsigned reactor, uint32_t depth)
{
	queue->name = name;
	queue->reactor = reactor;
	queue->id = reactor + 1;
	queue->depth = depth;
	/* As many as an ID can name, so that a wild one needs no check of its own. */
	queue->slots = xalloc(NVME_MAX_QUEUE_ENTRIES * sizeof(*queue->slots));
	for (uint32_t i = 0; i < NVME_MAX_QUEUE_ENTRIES; i++)
		queue->slots[i] = (struct nvme_slot){ .command_id = i, .queue_id = queue->id };
	queue->rest_timer.expire = end_rest;
	STAILQ_INIT(&queue->waiting);
	STAILQ_INIT(&queue->resting);
	STAILQ_INIT(&queue->refused);
}

static void leave_reactor(void *arg)
{
	struct nvme_queue *queue = arg;

	poller_cancel(&queue->poller);
	timer_stop(&queue->rest_timer);
}

void nvme_queue_destroy(struct nvme_queue *queue)
{
	reactor_call(queue->reactor, leave_reactor, queue);
	free(queue->slots);
}
