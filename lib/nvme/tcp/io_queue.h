/*
 * A reactor's I/O queue over TCP. A target takes only so many commands on a connection, so the
 * queue asks for one at its first request, and for another whenever it keeps filling. To the
 * target, each is a queue of its own.
 */
#pragma once

#include "connection.h"
#include "nvme/queue.h"

#define TCP_QUEUE_CONNECTIONS 4
#define TCP_CONNECTION_DEPTH  255 /* at most: a target sets buffers aside for each command */

struct tcp_io_connection {
	struct tcp_queue *queue;
	uint16_t queue_id;
	uint32_t outstanding;		     /* not answered yet */
	SLIST_ENTRY(tcp_io_connection) link; /* Control */
	struct tcp_connection connection;    /* its commands go by the queue's slots */
};

struct tcp_queue {
	struct nvme_queue queue; /* paused, and without slots, until it has a connection */
	struct tcp_io_connection *connections[TCP_QUEUE_CONNECTIONS];
	unsigned connection_count; /* it changes only while the watch waits for that */
	uint32_t connection_depth;
	uint32_t held;		/* commands that have started since the last send */
	uint64_t held_since_ns; /* the first of them */
	uint64_t started_ns;	/* the last */
	uint64_t progress_ns;	/* when it last started a command, sent or received */
	uint64_t next_try_ns;
	struct timer silence_timer;
	uint32_t crowded; /* requests that found no slot, since it was last idle or grew */
	int wake_fd;	  /* the watch's; written when a flag below is set, or a connection fails */
	_Atomic bool wants_connection;
	_Atomic bool saw_ana_status;

	/* Commands that are answered. They keep their slots until they are completed together. */
	uint64_t answered_since_ns;
	uint64_t answered_bytes;
	uint32_t answer_count;
	struct tcp_answer {
		uint16_t id, status_and_phase;
	} answers[NVME_MAX_QUEUE_ENTRIES];
};

static inline struct tcp_queue *tcp_queue_of(struct nvme_queue *queue)
{
	return container_of(queue, struct tcp_queue, queue);
}

/* ---- All are Control ---- */

struct tcp_queue *tcp_queue_create(const char *name, unsigned reactor, uint32_t connection_depth,
				   int wake_fd);

/* Takes one that is connected. */
void tcp_queue_add(struct tcp_queue *queue, struct tcp_io_connection *io);

/* Closes the connections, and ends every request, now and from now on. */
void tcp_queue_stop(struct tcp_queue *queue);
void tcp_queue_free(struct tcp_queue *queue); /* after that */

void tcp_io_connection_free(struct tcp_io_connection *io); /* one that no queue has */
