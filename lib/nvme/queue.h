/*
 * What an I/O queue is on any transport: its slots, the requests that wait, retries and deadlines.
 * It belongs to one reactor. A transport embeds it, and supplies `start` and the poller.
 */
#pragma once

#include "command.h"

STAILQ_HEAD(nvme_requests, nvme_request);

/* What an outstanding command holds. */
struct nvme_slot {
	struct nvme_request *request; /* NULL while free */
	struct nvme_slot *next_free;
	uint64_t issued_ns;
	uint64_t overdue_ns; /* equals `issued_ns` once the command has timed out */
	uint16_t command_id;
	uint16_t queue_id; /* by which the controller knows the command's queue */
	void *context;	   /* the transport's */
};

/* In rising order of gravity. */
enum nvme_trouble {
	NVME_TROUBLE_NONE,
	NVME_TROUBLE_OVERDUE,
	NVME_TROUBLE_STILL_OVERDUE,
	NVME_TROUBLE_STRAY_COMPLETION,
};

typedef void nvme_start_fn(struct nvme_channel *channel, struct nvme_request *request);

struct nvme_queue {
	struct nvme_slot *free_slots; /* none unless the queue runs */
	struct nvme_slot *slots;
	unsigned reactor;
	uint32_t depth;
	uint32_t outstanding;
	bool running;
	uint16_t refusal; /* while not 0, every request ends with this status */
	uint64_t next_check_ns;
	struct poller poller;

	struct nvme_requests waiting; /* for a slot */
	struct nvme_requests refused;
	struct nvme_requests resting; /* before another attempt */
	struct timer rest_timer;
	nvme_start_fn *start;
	bool passes_path_errors; /* to the user, who may have another path */
	uint16_t id;
	const char *name;

	/* For the controller's watch, which clears them. */
	_Atomic enum nvme_trouble trouble;
	_Atomic uint32_t overdue; /* a command's ID << 16 | its queue's ID */
	_Atomic bool answered;
};

struct nvme_channel {
	alignas(CACHE_LINE) nvme_start_fn *start;
	struct nvme_queue *queue;
	struct nvme_namespace *ns;
	bool forwards; /* the queue is another reactor's */
	unsigned reactor;
	/* The queue's reactor writes these. */
	counter_t cached_writes;  /* completed without FUA */
	counter_t flushed_writes; /* of all channels' cached writes, by flushes on this one */
};

void nvme_channel_init(struct nvme_channel *channel, struct nvme_namespace *ns, unsigned reactor,
		       struct nvme_queue *queue);

/* A new queue is paused. It has the ID `reactor` + 1. */
void nvme_queue_init(struct nvme_queue *queue, const char *name, unsigned reactor, uint32_t depth);
void nvme_queue_destroy(struct nvme_queue *queue); /* blocks */

/* ---- Control. These return when the reactor has obeyed. ---- */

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

/* Only while the namespace's queues are paused. */
void nvme_note_cache_empty(struct nvme_namespace *ns);
