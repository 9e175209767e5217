#include "pool.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#define WORD_BITS 64

static size_t bitmap_bytes(uint32_t size)
{
	return howmany(size, WORD_BITS) * sizeof(uint64_t);
}

int pool_open(struct pool *pool, uint32_t size, struct error *error)
{
	*pool = (struct pool){ .size = size,
			       .used = malloc(bitmap_bytes(size)),
			       .retired = malloc(size * sizeof(uint32_t)) };
	if (!pool->used || !pool->retired)
		return fail(error, ENOMEM, "There is not enough memory for the store's tables.");
	memset(pool->used, 0xff, bitmap_bytes(size));
	return 0;
}

void pool_close(struct pool *pool)
{
	free(pool->used);
	free(pool->retired);
}

void pool_grow(struct pool *pool, struct pool *larger)
{
	memcpy(larger->used, pool->used, bitmap_bytes(pool->size));
	for (uint32_t i = 0; i < pool->retired_count; i++)
		larger->retired[i] = pool_peek_retired(pool, i);
	pool->first_retired = 0;
	RTE_SWAP(pool->used, larger->used);
	RTE_SWAP(pool->retired, larger->retired);
	RTE_SWAP(pool->size, larger->size);
}

static void clear_bit(struct pool *pool, uint32_t number)
{
	pool->used[number / WORD_BITS] &= ~BIT(number % WORD_BITS);
	pool->lowest_free = MIN(pool->lowest_free, number);
}

void pool_add(struct pool *pool, uint32_t first, uint32_t end)
{
	counter_add(&pool->available, end - first);
	for (; first < end && first % WORD_BITS; first++)
		clear_bit(pool, first);
	for (; end - first >= WORD_BITS; first += WORD_BITS) {
		clear_bit(pool, first);
		pool->used[first / WORD_BITS] = 0;
	}
	for (; first < end; first++)
		clear_bit(pool, first);
}

bool pool_take_this(struct pool *pool, uint32_t number)
{
	if (number >= pool->size || pool->used[number / WORD_BITS] & BIT(number % WORD_BITS))
		return false;
	pool->used[number / WORD_BITS] |= BIT(number % WORD_BITS);
	counter_add(&pool->available, -1);
	return true;
}

uint32_t pool_lowest(struct pool *pool)
{
	uint32_t word = pool->lowest_free / WORD_BITS;

	assert(pool_has_free(pool));
	while (pool->used[word] == UINT64_MAX)
		word++;
	pool->lowest_free = word * WORD_BITS + __builtin_ctzll(~pool->used[word]);
	return pool->lowest_free;
}

uint32_t pool_take(struct pool *pool)
{
	pool_take_this(pool, pool_lowest(pool));
	return pool->lowest_free;
}

void pool_retire(struct pool *pool, uint32_t element)
{
	pool->retired[(pool->first_retired + pool->retired_count++) % pool->size] = element;
	counter_add(&pool->available, 1);
}

uint32_t pool_peek_retired(const struct pool *pool, uint32_t position)
{
	return pool->retired[(pool->first_retired + position) % pool->size];
}

void pool_free_retired(struct pool *pool, uint32_t count)
{
	for (uint32_t i = 0; i < count; i++)
		clear_bit(pool, pool_number(pool_peek_retired(pool, i)));
	pool->retired_count -= count;
	/* Starting over keeps most of the ring untouched, and so out of memory. */
	pool->first_retired = pool->retired_count ? (pool->first_retired + count) % pool->size : 0;
}
