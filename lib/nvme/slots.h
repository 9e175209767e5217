/* The steps of the I/O path that transports share. All run on the queue's reactor. */
#pragma once

#include "queue.h"

/* ---- The slow ones, in queue.c ---- */

uint64_t nvme_count_cached_writes(const struct nvme_namespace *ns);
void nvme_wait_or_refuse(struct nvme_queue *queue, struct nvme_request *request);
void nvme_start_waiting(struct nvme_queue *queue);
void nvme_finish_elsewhere(struct nvme_request *request, uint16_t status);
COLD void nvme_finish_refused(struct nvme_queue *queue);
COLD void nvme_retry_or_fail(struct nvme_queue *queue, struct nvme_request *request,
			     uint16_t status);
COLD void nvme_report(struct nvme_queue *queue, enum nvme_trouble trouble);

/* Only reports: the command keeps its ID and its buffer until it completes or is cut off. */
COLD void nvme_check_deadlines(struct nvme_queue *queue);

/*
 * Stops the queue for good. Each outstanding command ends with the status that `verdict` gives it,
 * and every other request with `refusal`.
 */
void nvme_cut_off(struct nvme_queue *queue, uint16_t refusal,
		  uint16_t (*verdict)(const struct nvme_slot *));

/* Adds slots, and runs the queue, unless it has been cut off. */
void nvme_queue_deepen(struct nvme_queue *queue, uint32_t more);

/* ---- Submitting ---- */

/* If there is no slot for it, the queue keeps the request, and this returns NULL. */
static inline struct nvme_slot *nvme_take_slot(struct nvme_queue *queue,
					       const struct nvme_namespace *ns,
					       struct nvme_request *request)
{
	struct nvme_slot *slot = queue->free_slots;

	if (unlikely(ns->gone) || unlikely(!slot)) {
		nvme_wait_or_refuse(queue, request);
		return NULL;
	}
	queue->free_slots = slot->next_free;
	queue->outstanding++;
	slot->request = request;
	slot->issued_ns = reactor_now_ns();
	slot->command_id += NVME_MAX_QUEUE_ENTRIES;
	return slot;
}

static inline void nvme_build_range(struct nvme_command *command,
				    const struct nvme_request *request,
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

/* What a command's data pointer must describe. */
enum nvme_payload {
	NVME_PAYLOAD_NONE,
	NVME_PAYLOAD_DATA,  /* the request's */
	NVME_PAYLOAD_RANGE, /* nvme_range_of() the request */
};

static inline struct nvme_dsm_range nvme_range_of(const struct nvme_request *request)
{
	return (struct nvme_dsm_range){ .nlb = request->nblocks, .slba = request->lba };
}

/* Fills in all but the data pointer, which it zeroes. */
static inline enum nvme_payload nvme_build(struct nvme_command *command,
					   struct nvme_request *request,
					   const struct nvme_namespace *ns,
					   const struct nvme_slot *slot)
{
	uint8_t opcode = request->opcode;

	*command =
		(struct nvme_command){ .opcode = opcode, .id = slot->command_id, .nsid = ns->id };
	if (likely(opcode == nvme_cmd_read || opcode == nvme_cmd_write)) {
		nvme_build_range(command, request, ns);
		return NVME_PAYLOAD_DATA;
	}
	switch (opcode) {
	case nvme_cmd_write_zeroes:
		nvme_build_range(command, request, ns);
		return NVME_PAYLOAD_NONE;
	case nvme_cmd_dsm:
		command->dword11 = NVME_DSMGMT_AD;
		return NVME_PAYLOAD_RANGE;
	case nvme_cmd_flush:
		request->covered_writes = nvme_count_cached_writes(ns);
		return NVME_PAYLOAD_NONE;
	default:
		command->dword10 = request->dword10;
		command->dword11 = request->dword11;
		return NVME_PAYLOAD_DATA;
	}
}

/* ---- Completing ---- */

static inline void nvme_note_success(const struct nvme_request *request)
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

static inline void nvme_finish(struct nvme_request *request, uint16_t status)
{
	if (unlikely(request->channel->forwards))
		nvme_finish_elsewhere(request, status);
	else
		request->done(request, status);
}

static inline void nvme_complete(struct nvme_queue *queue, const struct nvme_completion *completion)
{
	struct nvme_slot *slot = &queue->slots[completion->id % NVME_MAX_QUEUE_ENTRIES];
	struct nvme_request *request = slot->request;
	uint16_t status = completion->status_and_phase >> 1;

	if (unlikely(!request || slot->command_id != completion->id)) {
		nvme_report(queue, NVME_TROUBLE_STRAY_COMPLETION);
		return;
	}
	slot->request = NULL;
	slot->next_free = queue->free_slots;
	queue->free_slots = slot;
	queue->outstanding--;
	/* First, or what `done` submits would jump the line. */
	if (unlikely(!STAILQ_EMPTY(&queue->waiting)))
		nvme_start_waiting(queue);

	if (unlikely(status & NVME_STATUS_MASK)) {
		nvme_retry_or_fail(queue, request, status);
	} else {
		nvme_note_success(request);
		nvme_finish(request, 0);
	}
}
