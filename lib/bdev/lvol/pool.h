/* Numbers of clusters or of records. A freed one is retired until it is safe to reuse. */
#pragma once

#include "vscsi/util.h"

struct pool {
	uint64_t *used; /* a bit each; it stays set while the number is retired */
	uint32_t size;
	uint32_t lowest_free; /* or lower */
	counter_t available;  /* free or retired; any thread may read it */

	/* A ring, oldest first. The caller may keep flags in an element's high bits. */
	uint32_t *retired;
	uint32_t first_retired, retired_count;
};

/* Control. Numbers are below `size`, and all are used at first. */
int pool_open(struct pool *pool, uint32_t size, struct error *error);
void pool_close(struct pool *pool); /* also if it is zeroed */

/* Exchanges the two, keeping the state of `pool`'s numbers. */
void pool_grow(struct pool *pool, struct pool *larger);

void pool_add(struct pool *pool, uint32_t first, uint32_t end); /* makes them free */
bool pool_take_this(struct pool *pool, uint32_t number);	/* false unless it is free */
uint32_t pool_lowest(struct pool *pool); /* that is free; there must be one */
uint32_t pool_take(struct pool *pool);	 /* that one */

void pool_retire(struct pool *pool, uint32_t element);
uint32_t pool_peek_retired(const struct pool *pool, uint32_t position); /* 0 is the oldest */
void pool_free_retired(struct pool *pool, uint32_t count);		/* the oldest */

#define POOL_NUMBER_BITS 30

static inline uint32_t pool_number(uint32_t element)
{
	return element & (BIT(POOL_NUMBER_BITS) - 1);
}

static inline bool pool_has_free(const struct pool *pool)
{
	return counter_read(&pool->available) > pool->retired_count;
}
