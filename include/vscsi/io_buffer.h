/* One buffer for the I/O of a thread that may block. Reactors use buffer_pool.h. */
#pragma once

#include "vscsi/mem.h"

struct io_buffer {
	uint8_t *data; /* page-aligned, and zeroed at first */
	/* private */
	struct mem_region region;
	struct mem_table table;
};

/*
 * With `dma` it is pinned, so that a drive reaches it without a bounce buffer: pass the device's
 * `wants_dma`. The structure must not move while it is open.
 */
int io_buffer_open(struct io_buffer *buffer, size_t bytes, bool dma, struct error *error);
void io_buffer_close(struct io_buffer *buffer); /* also if it is zeroed, or opening failed */

/* A vector of one segment over part of it. */
struct io_vec io_buffer_vec(const struct io_buffer *buffer, struct iovec *segment, size_t offset,
			    uint32_t bytes);
