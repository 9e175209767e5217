#include "vscsi/buffer_pool.h"

#include <assert.h>
#include <stdlib.h>

#include "vscsi/reactor.h"

#define WORD_BITS 64

struct share {
	alignas(CACHE_LINE) uint64_t in_use[BUFFER_POOL_MAX_COUNT / WORD_BITS];
};

struct buffer_pool {
	size_t buffer_bytes;
	size_t share_bytes;
	unsigned count;
	struct mem_region region;
	struct mem_table table;
	struct share shares[]; /* one for each reactor */
};

struct buffer_pool *buffer_pool_create(size_t buffer_bytes, unsigned count, bool dma,
				       struct error *error)
{
	struct buffer_pool *pool = xalloc(sizeof(*pool) + reactor_count() * sizeof(struct share));
	struct mem_region *region = &pool->region;

	assert(count <= BUFFER_POOL_MAX_COUNT);
	pool->buffer_bytes = buffer_bytes;
	pool->share_bytes = roundup(buffer_bytes * count, PAGE_BYTES);
	pool->count = count;
	pool->table = (struct mem_table){ .count = 1, .regions = region };
	region->bytes = pool->share_bytes * reactor_count();
	region->host = mem_reserve(region->bytes, error);
	if (!region->host || (dma && dma_map(region->host, region->bytes, &region->iova, error))) {
		buffer_pool_free(pool);
		return NULL;
	}
	pool->table.dma_ready = dma;
	return pool;
}

void buffer_pool_free(struct buffer_pool *pool)
{
	if (!pool)
		return;
	if (pool->table.dma_ready)
		dma_unmap(pool->region.iova, pool->region.bytes);
	if (pool->region.host)
		mem_unreserve(pool->region.host, pool->region.bytes);
	free(pool);
}

static uint8_t *first_buffer(const struct buffer_pool *pool)
{
	return pool->region.host + reactor_self() * pool->share_bytes;
}

/* Takes the lowest, so that a lightly used pool touches few pages. */
void *buffer_pool_get(struct buffer_pool *pool)
{
	uint64_t *word = pool->shares[reactor_self()].in_use;
	unsigned index = 0;

	for (; index < pool->count && *word == UINT64_MAX; word++)
		index += WORD_BITS;
	if (index < pool->count)
		index += __builtin_ctzll(~*word);
	if (index >= pool->count)
		return NULL;
	*word |= BIT(index % WORD_BITS);
	return first_buffer(pool) + index * pool->buffer_bytes;
}

void buffer_pool_put(struct buffer_pool *pool, void *buffer)
{
	size_t index = ((uint8_t *)buffer - first_buffer(pool)) / pool->buffer_bytes;

	pool->shares[reactor_self()].in_use[index / WORD_BITS] &= ~BIT(index % WORD_BITS);
}

struct io_vec buffer_pool_vec(const struct buffer_pool *pool, struct iovec *segment, void *buffer,
			      uint32_t bytes)
{
	struct io_vec vec = io_vec_over(segment, buffer, bytes);

	vec.mem = &pool->table;
	return vec;
}
