/*
 * Direct reads of a file through a bound worker's own io_uring. The worker cannot use the reactor's
 * ring, whose lock it would hold while it blocked. The kernel ends a request only on the thread
 * that started it, so the reactor watches the ring's flags, and calls the worker to collect.
 */
#pragma once

#include "file.h"

struct worker_ring *worker_ring_new(unsigned reactor);
void worker_ring_free(struct worker_ring *ring); /* Control, waits */

/* On the reactor. As bound_worker_offer(), for the reads linked from `first`. */
bool worker_ring_offer(struct worker_ring *ring, struct file_request *first);
void worker_ring_stop(struct worker_ring *ring);
