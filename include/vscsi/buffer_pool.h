/* Buffers of one size for the I/O path. Each reactor has its own share, so there is no lock. */
#pragma once

#include "vscsi/mem.h"

#define BUFFER_POOL_MAX_COUNT 256

/*
 * Control. Makes `count` buffers for each reactor, back to back from the start of a page. With
 * `dma` they are pinned now. Otherwise a buffer costs memory only once it has been used.
 */
struct buffer_pool *buffer_pool_create(size_t buffer_bytes, unsigned count, bool dma,
				       struct error *error);
void buffer_pool_free(struct buffer_pool *pool); /* may be NULL */

/*
 * On a reactor. NULL if its share is all in use: try again after buffer_pool_put(). That cannot
 * deadlock, provided that nobody waits for a buffer while holding another of the same pool.
 */
void *buffer_pool_get(struct buffer_pool *pool);
void buffer_pool_put(struct buffer_pool *pool, void *buffer); /* on the same reactor */

/* A vector of one segment over part of a buffer, which a drive can reach if the pool is `dma`. */
struct io_vec buffer_pool_vec(const struct buffer_pool *pool, struct iovec *segment, void *buffer,
			      uint32_t bytes);
