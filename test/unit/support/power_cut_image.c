#include "power_cut_image.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "vscsi/util.h"

#define CHUNK_SECTORS 32
#define CHUNK_BYTES   ((size_t)CHUNK_SECTORS * CUT_SECTOR)
#define CACHE_WRITES  256 /* beyond this, the oldest is written back */
#define STALE_MARK    "STALE!!"
#define NOT_COMPLETED UINT64_MAX

/* Shared between images, and copied before it is changed. */
struct chunk {
	_Atomic unsigned users;
	uint32_t holes; /* a bit for each sector */
	uint8_t data[CHUNK_BYTES];
};

/* Shared between images, and never changed. */
struct write {
	_Atomic unsigned users;
	uint64_t offset;
	size_t bytes;
	bool hole, zeroes;
	uint8_t data[];
};

struct cached_write {
	struct write *write;
	uint64_t number, completed; /* both by the image's clock */
	bool durable;		    /* but an older write is not, so it keeps its place */
};

struct cut_image {
	uint64_t bytes, clock;
	uint32_t block_size;
	bool zeroed;
	size_t nchunks;
	struct chunk **durable, **current; /* NULL where it is as the disk began */
	unsigned ncached;
	struct cached_write cache[CACHE_WRITES]; /* the oldest first */
};

/* SplitMix64. */
uint64_t cut_random(uint64_t *state, uint64_t bound)
{
	uint64_t value = *state += 0x9e3779b97f4a7c15;

	value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
	value = (value ^ value >> 27) * 0x94d049bb133111eb;
	return (value ^ value >> 31) % bound;
}

/* ---- Stale data ---- */

void cut_fill_stale(void *buffer, uint64_t offset, size_t bytes)
{
	memset(buffer, 0xdb, bytes);
	for (size_t at = 0; at < bytes; at += CUT_SECTOR) {
		uint64_t sector = (offset + at) / CUT_SECTOR;

		memcpy(buffer + at, STALE_MARK, sizeof(STALE_MARK));
		memcpy(buffer + at + sizeof(STALE_MARK), &sector, sizeof(sector));
	}
}

bool cut_is_stale(const void *buffer, size_t bytes)
{
	for (size_t at = 0; at < bytes; at += CUT_SECTOR)
		if (memcmp(buffer + at, STALE_MARK, sizeof(STALE_MARK)) == 0)
			return true;
	return false;
}

/* ---- Chunks ---- */

static struct chunk *get_chunk(struct chunk *chunk)
{
	if (chunk)
		chunk->users++;
	return chunk;
}

static void put_chunk(struct chunk *chunk)
{
	if (chunk && --chunk->users == 0)
		free(chunk);
}

static void fill_unwritten(const struct cut_image *image, uint8_t *data, size_t index)
{
	if (image->zeroed)
		memset(data, 0, CHUNK_BYTES);
	else
		cut_fill_stale(data, index * CHUNK_BYTES, CHUNK_BYTES);
}

static struct chunk *own_chunk(const struct cut_image *image, struct chunk **chunks, size_t index)
{
	struct chunk *shared = chunks[index], *own;

	if (shared && shared->users == 1)
		return shared;
	own = malloc(sizeof(*own));
	assert(own);
	own->users = 1;
	own->holes = shared ? shared->holes : image->zeroed ? UINT32_MAX : 0;
	if (shared)
		memcpy(own->data, shared->data, CHUNK_BYTES);
	else
		fill_unwritten(image, own->data, index);
	put_chunk(shared);
	return chunks[index] = own;
}

/* Applies the bytes of `write` from `start` to `end`. */
static void apply(struct cut_image *image, struct chunk **chunks, const struct write *write,
		  size_t start, size_t end)
{
	for (size_t at = start; at < end; at += CUT_SECTOR) {
		struct chunk *chunk = own_chunk(image, chunks, (write->offset + at) / CHUNK_BYTES);
		size_t within = (write->offset + at) % CHUNK_BYTES;
		uint32_t bit = 1U << within / CUT_SECTOR;

		if (write->zeroes)
			memset(chunk->data + within, 0, CUT_SECTOR);
		else
			memcpy(chunk->data + within, write->data + at, CUT_SECTOR);
		chunk->holes = write->hole ? chunk->holes | bit : chunk->holes & ~bit;
	}
}

void cut_image_read(const struct cut_image *image, uint64_t offset, void *buffer, size_t bytes)
{
	uint8_t unwritten[CHUNK_BYTES];

	assert(offset + bytes <= image->bytes);
	for (size_t done = 0, part; done < bytes; done += part) {
		size_t index = (offset + done) / CHUNK_BYTES,
		       within = (offset + done) % CHUNK_BYTES;
		const struct chunk *chunk = image->current[index];

		part = MIN(bytes - done, CHUNK_BYTES - within);
		if (!chunk)
			fill_unwritten(image, unwritten, index);
		memcpy(buffer + done, (chunk ? chunk->data : unwritten) + within, part);
	}
}

bool cut_image_is_hole(const struct cut_image *image, uint64_t offset)
{
	const struct chunk *chunk = image->current[offset / CHUNK_BYTES];

	return chunk ? chunk->holes >> offset % CHUNK_BYTES / CUT_SECTOR & 1 : image->zeroed;
}

/* ---- The cache ---- */

static void put_write(struct write *write)
{
	if (--write->users == 0)
		free(write);
}

static void write_back_durable(struct cut_image *image)
{
	unsigned count = 0;

	for (; count < image->ncached && image->cache[count].durable; count++) {
		struct write *write = image->cache[count].write;

		apply(image, image->durable, write, 0, write->bytes);
		put_write(write);
	}
	image->ncached -= count;
	memmove(image->cache, image->cache + count, image->ncached * sizeof(image->cache[0]));
}

uint64_t cut_image_write(struct cut_image *image, uint64_t offset, const void *data, size_t bytes,
			 bool hole)
{
	struct write *write = malloc(sizeof(*write) + (data ? bytes : 0));

	assert(write && (offset | bytes) % CUT_SECTOR == 0 && offset + bytes <= image->bytes);
	*write = (struct write){
		.users = 1, .offset = offset, .bytes = bytes, .hole = hole, .zeroes = !data
	};
	if (data)
		memcpy(write->data, data, bytes);
	if (image->ncached == CACHE_WRITES) {
		image->cache[0].durable = true;
		write_back_durable(image);
	}
	apply(image, image->current, write, 0, bytes);
	image->cache[image->ncached++] = (struct cached_write){ .write = write,
								.number = ++image->clock,
								.completed = NOT_COMPLETED };
	return image->clock;
}

void cut_image_complete(struct cut_image *image, uint64_t write, bool durable)
{
	for (unsigned i = image->ncached; i-- > 0;) {
		if (image->cache[i].number == write) {
			image->cache[i].completed = ++image->clock;
			image->cache[i].durable = durable;
			break;
		}
	}
	write_back_durable(image);
}

uint64_t cut_image_begin_flush(struct cut_image *image)
{
	return image->clock;
}

void cut_image_end_flush(struct cut_image *image, uint64_t began)
{
	for (unsigned i = 0; i < image->ncached; i++)
		image->cache[i].durable |= image->cache[i].completed <= began;
	write_back_durable(image);
}

/* ---- Images ---- */

struct cut_image *cut_image_create(uint64_t bytes, uint32_t block_size, bool zeroed)
{
	struct cut_image *image = xalloc(sizeof(*image));

	image->bytes = bytes;
	image->block_size = block_size;
	image->zeroed = zeroed;
	image->nchunks = howmany(bytes, CHUNK_BYTES);
	image->durable = xalloc(2 * image->nchunks * sizeof(struct chunk *));
	image->current = image->durable + image->nchunks;
	return image;
}

static void share_chunks(struct chunk **to, struct chunk *const *from, size_t count)
{
	for (size_t i = 0; i < count; i++)
		to[i] = get_chunk(from[i]);
}

static void keep_cache(struct cut_image *copy, const struct cut_image *image)
{
	for (; copy->ncached < image->ncached; copy->ncached++) {
		struct cached_write *cached = &copy->cache[copy->ncached];

		*cached = image->cache[copy->ncached];
		cached->write->users++;
		cached->completed = 0; /* the next flush covers it */
	}
}

static void apply_torn(struct cut_image *image, const struct write *write, uint64_t *seed)
{
	for (size_t at = 0; at < write->bytes; at += image->block_size)
		if (cut_random(seed, 2))
			apply(image, image->durable, write, at,
			      MIN(at + image->block_size, write->bytes));
}

static void lose_cache(struct cut_image *copy, const struct cut_image *image, uint64_t seed)
{
	static const unsigned kept_in_16[] = { 0, 2, 8, 8, 14, 16 };
	unsigned chance = kept_in_16[cut_random(&seed, ARRAY_SIZE(kept_in_16))];
	/* The newest write is torn most often: it is the one that each cut adds. */
	uint64_t torn = cut_random(&seed, 4) ? cut_random(&seed, 2 * image->ncached + 1)
					     : image->ncached - 1;

	for (unsigned i = 0; i < image->ncached; i++) {
		const struct cached_write *cached = &image->cache[i];

		if (i == torn && !cached->durable)
			apply_torn(copy, cached->write, &seed);
		else if (cached->durable || cut_random(&seed, 16) < chance)
			apply(copy, copy->durable, cached->write, 0, cached->write->bytes);
	}
}

struct cut_image *cut_image_copy(const struct cut_image *image, enum cut_kind kind, uint64_t seed)
{
	struct cut_image *copy = cut_image_create(image->bytes, image->block_size, image->zeroed);

	copy->clock = image->clock;
	share_chunks(copy->durable, image->durable, image->nchunks);
	if (kind == CUT_KILL)
		keep_cache(copy, image);
	else
		lose_cache(copy, image, seed);
	share_chunks(copy->current, kind == CUT_KILL ? image->current : copy->durable,
		     image->nchunks);
	return copy;
}

void cut_image_free(struct cut_image *image)
{
	if (!image)
		return;
	for (size_t i = 0; i < 2 * image->nchunks; i++)
		put_chunk(image->durable[i]);
	for (unsigned i = 0; i < image->ncached; i++)
		put_write(image->cache[i].write);
	free(image->durable);
	free(image);
}
