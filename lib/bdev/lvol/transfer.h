/* Requests for metadata that a control thread makes, several at a time. All calls are Control. */
#pragma once

#include "store.h"

#define MOST_REQUESTS 16

struct transfer {
	struct lvol_store *store;
	struct io_buffer buffer;
	size_t used_bytes;
	unsigned count, unfinished;
	atomic_bool ended;
	struct message message;
	struct request requests[MOST_REQUESTS];
};

/* With a buffer of so many blocks, for io_buffer_close() to free. */
int transfer_open(struct transfer *transfer, struct lvol_store *store, size_t blocks,
		  struct error *error);
void transfer_reset(struct transfer *transfer);

/* Returns the request's part of the buffer. */
void *transfer_add(struct transfer *transfer, enum bdev_op op, uint64_t offset, uint32_t bytes);
enum bdev_status transfer_run(struct transfer *transfer); /* waits; returns the first failure */

/* Makes an error of a failure. `action` is such as "write to". */
int transfer_check(const struct lvol_store *store, enum bdev_status status, const char *action,
		   struct error *error);
