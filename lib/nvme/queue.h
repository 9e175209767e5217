/* An I/O queue pair. It belongs to one reactor. */
#pragma once

#include "data_pointer.h"

#define NVME_SLOT_BITS	       10 /* of a command ID; the rest tells a slot's uses apart */
#define NVME_MAX_QUEUE_ENTRIES (1 << NVME_SLOT_BITS)
#define NVME_STAGED_COMMANDS   32

STAILQ_HEAD(nvme_requests, nvme_request);

/* What an outstanding command holds. */
struct nvme_slot {
	struct nvme_request *request; /* NULL while free */
	struct nvme_slot *next_free;
	uint64_t issued_ns;
	uint16_t command_id;
	uint8_t timeouts;
	struct nvme_list list;
};

/* In rising order of gravity. */
enum nvme_trouble {
	NVME_TROUBLE_NONE,
	NVME_TROUBLE_OVERDUE,
	NVME_TROUBLE_STILL_OVERDUE,
	NVME_TROUBLE_STRAY_COMPLETION,
};

struct nvme_queue {
	struct nvme_slot *free_slots; /* none unless the queue runs */
	struct nvme_slot *slots;
	unsigned reactor;
	uint32_t outstanding;
	uint32_t staged_count;
	uint32_t rung_tail;
	uint32_t unreleased; /* completions that we have read, and the drive may not yet reuse */
	bool running;
	uint16_t refusal; /* while not 0, every request ends with this status */
	uint64_t next_check_ns;
	struct poller poller;
	struct nvme_rings rings;
	struct nvme_command staged[NVME_STAGED_COMMANDS]; /* not yet in the ring */

	struct nvme_requests waiting; /* for a slot */
	struct nvme_requests resting; /* before another attempt */
	struct nvme_requests refused;
	struct timer rest_timer;
	struct nvme_memory lists;
	uint16_t id;
	const char *name;

	/* For the controller's watch, which clears them. */
	_Atomic enum nvme_trouble trouble;
	_Atomic uint16_t overdue_id;
	_Atomic bool answered;
};

struct nvme_channel {
	alignas(CACHE_LINE) struct nvme_queue *queue;
	struct nvme_namespace *ns;
	bool forwards; /* the queue is another reactor's */
	unsigned reactor;
	/* The queue's reactor writes these. */
	counter_t cached_writes;  /* completed without FUA */
	counter_t flushed_writes; /* of all channels' cached writes, by flushes on this one */
};

/* Both block. A new queue is paused, and its rings are the caller's to allocate. */
int nvme_queue_init(struct nvme_queue *queue, struct error *error);
void nvme_queue_free(struct nvme_queue *queue);

/* The rest are Control, and return when the reactor has obeyed. */

/* Leaves the drive alone from now on. Requests wait, and outstanding ones keep their buffers. */
void nvme_queue_pause(struct nvme_queue *queue);

/* Which of the commands that a reset cut off have used up an attempt. */
enum nvme_blame {
	NVME_BLAME_NONE,
	NVME_BLAME_OVERDUE,
	NVME_BLAME_ALL,
};

/* These two only once the drive has forgotten the outstanding commands. */
void nvme_queue_resume(struct nvme_queue *queue, enum nvme_blame blame);
void nvme_queue_refuse(struct nvme_queue *queue, uint16_t status);

/* These two only while the namespace's queues are paused. */
bool nvme_has_unflushed_writes(const struct nvme_namespace *ns);
void nvme_note_cache_empty(struct nvme_namespace *ns);
