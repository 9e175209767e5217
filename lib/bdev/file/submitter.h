/* Takes a pass's reads, or its writes, of one disk to another thread for one wake-up. */
#pragma once

#include "bound_worker.h"
#include "file.h"

struct submitter {
	struct file_disk *disk;
	STAILQ_HEAD(, file_request) batch;
	size_t batch_cost; /* in bytes */
	struct poller poller;

	struct bound_worker bound;
	struct workqueue unbound;
	struct worker_ring *own_ring; /* in place of those two, for direct reads on uring */
};

void submitter_init(struct submitter *submitter, struct file_disk *disk, unsigned reactor,
		    enum bdev_op op);
void submitter_destroy(struct submitter *submitter); /* Control, waits */

/* On the reactor. A request of a file in memory is copied, and any other is started. */
void submitter_add(struct submitter *submitter, struct file_request *request);
void submitter_stop(struct submitter *submitter); /* once its requests have ended */
