/* Updates that a control thread runs together, on the home reactor. */
#include "update.h"

#define BATCH_COPY_BYTES (8 * MiB)
#define COPY_PARTS	 8 /* of a cluster, which are copied at once */

struct update_batch *batch_alloc(struct lvol_store *store)
{
	struct update_batch *batch = xalloc(sizeof(*batch));

	batch->store = store;
	return batch;
}

void batch_reset(struct update_batch *batch)
{
	batch->count = 0;
	batch->copied_bytes = 0;
	batch->ended = false;
}

bool batch_has_room(const struct update_batch *batch)
{
	return batch->count + COPY_PARTS <= BATCH_UPDATES && batch->copied_bytes < BATCH_COPY_BYTES;
}

static void count_down(struct update_batch *batch)
{
	if (--batch->unfinished)
		return;
	batch->ended = true; /* it may now be gone */
	control_wake(batch);
}

static void update_ended(struct update *update)
{
	count_down(update->batch);
}

struct update *batch_add(struct update_batch *batch, enum change_kind kind, struct layer *layer,
			 uint32_t index, uint64_t subclusters)
{
	struct update *update = &batch->updates[batch->count++];

	*update = (struct update){ .change = { kind, layer, index, .subclusters = subclusters },
				   .done = update_ended,
				   .batch = batch };
	return update;
}

void batch_add_copies(struct update_batch *batch, struct layer *layer, uint32_t index,
		      uint64_t present, uint64_t data)
{
	const unsigned width = 64 / COPY_PARTS;

	for (unsigned first = 0; first < 64; first += width) {
		uint64_t part = present & subcluster_run(first, width);

		if (part)
			batch_add(batch, data & part ? CHANGE_COPY : CHANGE_COPY_ZEROES, layer,
				  index, part);
	}
	batch->copied_bytes += (uint64_t)__builtin_popcountll(data)
			       << batch->store->map.subcluster_shift;
}

static void start_all(struct message *message)
{
	struct update_batch *batch = container_of(message, struct update_batch, message);

	batch->unfinished = batch->count;
	for (unsigned i = 0; i < batch->count; i++)
		update_start(&batch->updates[i]);
}

static void unlocked(struct change *change)
{
	update_ended(container_of(change, struct update, change));
}

static void unlock_all(struct message *message)
{
	struct update_batch *batch = container_of(message, struct update_batch, message);

	batch->unfinished = 1;
	for (unsigned i = 0; i < batch->count; i++) {
		struct change *change = &batch->updates[i].change;

		if (!change->locked)
			continue;
		change->written = change->zeroed = 0;
		change->stays_locked = false;
		batch->unfinished++;
		change_commit(change, unlocked);
	}
	count_down(batch);
}

void batch_run(struct update_batch *batch)
{
	if (batch->count == 0)
		return;
	reactor_post(batch->store->home.reactor, &batch->message,
		     atomic_exchange(&batch->ended, false) ? unlock_all : start_all);
	control_wait(batch, batch->ended);
}

int batch_check(const struct update_batch *batch, struct error *error)
{
	for (unsigned i = 0; i < batch->count; i++) {
		enum bdev_status status = batch->updates[i].change.status;

		if (status == BDEV_NO_SPACE)
			return fail(error, ENOSPC, "The store '%s' is full. Free some space.",
				    batch->store->super.name);
		if (status != BDEV_OK)
			return fail(error, status == BDEV_CANCELLED ? EAGAIN : EIO,
				    "I/O in the store '%s' failed: %s.", batch->store->super.name,
				    bdev_status_text(status));
	}
	return 0;
}
