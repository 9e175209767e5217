/*
 * Memory for sequences. Control code maps address space for every sequence that is reserved, so a
 * reactor never maps any, and no user waits for another's. A reactor reuses the sequence that it
 * freed last, so only as many use RAM as have run at once. Nothing is unmapped.
 */
#include "vscsi/bdev/sequence.h"

struct slot {
	union {
		struct bdev_sequence seq;
		uint8_t bytes[BDEV_SEQUENCE_BYTES];
	};
	uint8_t buffer[BDEV_SEQUENCE_BUFFER_BYTES];
};

struct chunk {
	struct slot *slots;
	unsigned count; /* for each reactor */
	struct chunk *_Atomic next;
};

static struct chunk *_Atomic first_chunk;

/* Control. */
static struct chunk *_Atomic *chunks_end = &first_chunk;
static unsigned spare_count;

static _Thread_local struct {
	SLIST_HEAD(, bdev_sequence) free;
	struct chunk *chunk;
	unsigned untouched; /* of this reactor's slots in that chunk */
} pool;

int bdev_sequences_reserve(unsigned count, struct error *error)
{
	struct slot *slots;
	struct chunk *chunk;

	if (spare_count >= count) {
		spare_count -= count;
		return 0;
	}
	slots = mem_reserve(sizeof(*slots) * count * reactor_count(), error);
	if (!slots)
		return -ENOMEM;
	chunk = xalloc(sizeof(*chunk));
	chunk->slots = slots;
	chunk->count = count;
	*chunks_end = chunk;
	chunks_end = &chunk->next;
	return 0;
}

void bdev_sequences_unreserve(unsigned count)
{
	spare_count += count;
}

static struct bdev_sequence *take_untouched(void)
{
	if (!pool.untouched) {
		pool.chunk = pool.chunk ? pool.chunk->next : first_chunk;
		pool.untouched = pool.chunk->count;
	}
	return &pool.chunk->slots[reactor_self() * pool.chunk->count + --pool.untouched].seq;
}

struct bdev_sequence *bdev_sequence_alloc(void)
{
	struct bdev_sequence *seq = SLIST_FIRST(&pool.free);

	if (seq)
		SLIST_REMOVE_HEAD(&pool.free, link);
	else
		seq = take_untouched();
	*seq = (struct bdev_sequence){ .buffer = container_of(seq, struct slot, seq)->buffer };
	return seq;
}

void bdev_sequence_free(struct bdev_sequence *seq)
{
	SLIST_INSERT_HEAD(&pool.free, seq, link);
}
