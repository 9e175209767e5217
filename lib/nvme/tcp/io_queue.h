/* An I/O queue on a connection. It stays paused until its first request has had it connected. */
#pragma once

#include "connection.h"
#include "nvme/queue.h"

struct tcp_queue {
	struct nvme_queue queue;
	uint32_t held;		/* commands that have started since the last send */
	uint64_t held_since_ns; /* the first of them */
	uint64_t started_ns;	/* the last */
	uint64_t progress_ns;	/* when it last started a command, sent or received */
	uint64_t next_try_ns;
	struct timer silence_timer;
	int wake_fd; /* the watch's; written when a flag below is set, or the connection fails */
	_Atomic bool wanted;
	_Atomic bool saw_ana_status;
	bool connected; /* Control */
	struct tcp_connection connection;
};

static inline struct tcp_queue *tcp_queue_of(struct nvme_queue *queue)
{
	return container_of(queue, struct tcp_queue, queue);
}

/* The caller sets up `queue` and `connection` first. */
void tcp_queue_init(struct tcp_queue *queue, int wake_fd);

/* Control. Closes the connection, and ends every request, now and from now on. */
void tcp_queue_stop(struct tcp_queue *queue);
void tcp_queue_free(struct tcp_queue *queue); /* Control, after that */
