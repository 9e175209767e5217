/* The I/O path over PCIe: from a request to the submission ring, and from a completion back. */
#include "queue_pair.h"

#include <stdlib.h>

#include "nvme/slots.h"

/*
 * The drive has the ring's cache lines, and a store that waits for one holds up all later stores.
 * So commands are built aside, and copied in a burst whose waits overlap.
 */
static __attribute__((noinline)) void push_staged(struct nvme_queue_pair *pair)
{
	for (unsigned i = 0, count = pair->staged_count; i < count; i++)
		*nvme_rings_push(&pair->rings) = pair->staged[i];
	pair->staged_count = 0;
}

static nvme_start_fn start;

static __attribute__((noinline)) void push_and_start(struct nvme_channel *channel,
						     struct nvme_request *request)
{
	push_staged(nvme_pair_of(channel->queue));
	start(channel, request);
}

/* Its rare calls come last, so that it need not save registers for them. */
static void start(struct nvme_channel *channel, struct nvme_request *request)
{
	struct nvme_queue_pair *pair = nvme_pair_of(channel->queue);
	const struct nvme_namespace *ns = channel->ns;
	uint32_t staged_count = pair->staged_count;
	struct nvme_command *command = &pair->staged[staged_count];
	enum nvme_payload payload;
	struct nvme_slot *slot;

	if (unlikely(staged_count == ARRAY_SIZE(pair->staged))) {
		push_and_start(channel, request);
		return;
	}
	slot = nvme_take_slot(&pair->queue, ns, request);
	if (unlikely(!slot))
		return;
	pair->staged_count = staged_count + 1;
	poller_wake(&pair->queue.poller);
	payload = nvme_build(command, request, ns, slot);
	if (likely(payload == NVME_PAYLOAD_DATA)) {
		nvme_describe(command, request->data, slot->context);
	} else if (payload == NVME_PAYLOAD_RANGE) {
		const struct nvme_list *list = slot->context;

		*(struct nvme_dsm_range *)list->start = nvme_range_of(request);
		command->prp[0] = list->iova;
	}
}

/* Ends, because the drive gets nothing new meanwhile and cannot pass the head that it was told. */
static bool reap(struct nvme_queue_pair *pair)
{
	const struct nvme_completion *completion;
	uint32_t count = 0;

	while ((completion = nvme_rings_pop(&pair->rings))) {
		nvme_complete(&pair->queue, completion);
		count++;
	}
	if (count == 0)
		return false;
	pair->unreleased += count;
	atomic_store_explicit(&pair->queue.answered, true, memory_order_relaxed);
	return true;
}

/* The completion doorbell is put off for as long as the drive has ample room for every answer. */
static void ring_doorbells(struct nvme_queue_pair *pair)
{
	if (pair->unreleased + pair->queue.outstanding >= pair->rings.entries / 2 &&
	    pair->unreleased) {
		pair->unreleased = 0;
		nvme_rings_ring_cq(&pair->rings);
	}
	push_staged(pair);
	nvme_rings_ring_sq(&pair->rings);
}

static enum poll_result poll_pair(struct poller *poller)
{
	struct nvme_queue *queue = container_of(poller, struct nvme_queue, poller);
	struct nvme_queue_pair *pair = nvme_pair_of(queue);
	bool progress;

	if (unlikely(!STAILQ_EMPTY(&queue->refused)))
		nvme_finish_refused(queue);
	if (unlikely(!queue->running))
		return POLL_DONE;

	progress = pair->staged_count;
	if (progress)
		ring_doorbells(pair);
	progress |= reap(pair);
	if (!queue->outstanding)
		return POLL_DONE;
	if (unlikely(reactor_now_ns() >= queue->next_check_ns))
		nvme_check_deadlines(queue);
	return progress ? POLL_PROGRESS : POLL_WAITING;
}

void nvme_pair_clear(struct nvme_queue_pair *pair)
{
	nvme_rings_clear(&pair->rings);
	pair->staged_count = pair->unreleased = 0;
}

int nvme_pair_init(struct nvme_queue_pair *pair, struct error *error)
{
	struct nvme_queue *queue = &pair->queue;
	struct nvme_memory *memory = &pair->list_memory;
	int rc = nvme_memory_alloc(memory, queue->depth * NVME_LIST_BYTES, error);

	if (rc)
		return rc;
	pair->lists = xalloc(queue->depth * sizeof(*pair->lists));
	for (uint32_t i = 0; i < queue->depth; i++) {
		pair->lists[i] = (struct nvme_list){ memory->start + i * NVME_LIST_BYTES,
						     memory->iova + i * NVME_LIST_BYTES };
		queue->slots[i].context = &pair->lists[i];
	}
	queue->start = start;
	queue->poller.poll = poll_pair;
	return 0;
}

void nvme_pair_free(struct nvme_queue_pair *pair)
{
	nvme_queue_destroy(&pair->queue);
	nvme_memory_free(&pair->rings.memory);
	nvme_memory_free(&pair->list_memory);
	free(pair->lists);
	free(pair);
}
