/*
 * Group commit, at home: flush the data of all changes that are ready, write both copies of their
 * map blocks durably, and only then let anybody see the new records.
 */
#include "store.h"

#define MOST_FUA_BLOCKS 2 /* for more, one flush costs less */

static struct lvol_store *store_of(struct commit *commit)
{
	return container_of(commit, struct lvol_store, home.commit);
}

static struct bdev *base_of(struct commit *commit)
{
	return bdev_of_channel(store_shard(store_of(commit))->base);
}

static void submit(struct commit *commit, struct request *request, void (*done)(struct bdev_io *io))
{
	request->context = commit;
	request_submit(request, store_shard(store_of(commit))->base, done);
}

static void flush(struct commit *commit, void (*done)(struct bdev_io *io))
{
	request_prepare(&commit->flush, base_of(commit), BDEV_FLUSH, 0, 0);
	submit(commit, &commit->flush, done);
}

/* ---- Ending ---- */

/* A dropped record's cluster may be the child's by now, so it is the child that must wait. */
static void unsettle_layer(const struct change *change)
{
	struct layer *layer = change->layer;

	if (change->kind == CHANGE_DROP)
		layer = LIST_FIRST(&layer->children);
	if (layer)
		layer->unsettled = true;
}

static void end_change(struct change *change, enum bdev_status status)
{
	struct lvol_store *store = change->layer->store;

	/* Its cluster may be the child's by now, so it must not outlive the child's lock. */
	if (status != BDEV_OK && change->kind == CHANGE_DROP)
		mark_record_stale(store, change->slot);
	if (status != BDEV_OK && store->unsettled)
		unsettle_layer(change);
	if (status == BDEV_OK || change->kind == CHANGE_DROP)
		map_update(change->layer, change->slot,
			   change_apply(change, map_read(&store->map, change->slot)));
	change_end(change, status);
}

/* One good copy will do, as its sequence number is the higher. */
static enum bdev_status review_block(struct commit *commit, unsigned position)
{
	struct lvol_store *store = store_of(commit);
	enum bdev_status status = BDEV_OK;
	unsigned failed = 0;

	for (unsigned copy = 0; copy < COPIES; copy++) {
		enum bdev_status result =
			commit->writes[position][copy].io.status ?: commit->flush.io.status;

		if (result != BDEV_OK) {
			failed |= BIT(copy);
			status = result;
		}
	}
	store->stale[commit->blocks[position]] = failed;
	if (failed == BOTH_COPIES)
		store->unsettled = true;
	if (failed)
		store_settle_soon(store);
	return failed == BOTH_COPIES ? status : BDEV_OK;
}

static void end_batch(struct commit *commit)
{
	enum bdev_status results[COMMIT_BLOCKS];
	struct change *change;

	for (unsigned i = 0; i < commit->block_count; i++)
		results[i] = review_block(commit, i);
	while ((change = change_dequeue(&commit->batch))) {
		enum bdev_status status =
			results[change->position] ?: results[change->partner_position];

		/* One of the two may have been written. */
		if (status != BDEV_OK && change->position != change->partner_position)
			mark_record_stale(store_of(commit), change->slot);
		change->interrupted =
			status == BDEV_CANCELLED && commit->cancelled && !change->cancelled;
		end_change(change, status);
	}
	commit->writing = commit->cancelled = false;
	if (!STAILQ_EMPTY(&commit->ready))
		poller_wake(&commit->starter);
	commit->running = false;
	if (commit->freezes)
		control_wake(commit);
}

/* ---- Writing the blocks ---- */

static void write_next_copies(struct commit *commit);

static void copies_are_durable(struct commit *commit)
{
	if (commit->next_copy < COPIES && commit->flush.io.status == BDEV_OK)
		write_next_copies(commit);
	else
		end_batch(commit);
}

static void blocks_flushed(struct bdev_io *io)
{
	copies_are_durable(request_of(io)->context);
}

static void block_written(struct bdev_io *io)
{
	struct commit *commit = request_of(io)->context;

	if (--commit->unfinished)
		return;
	if (commit->uses_fua || !base_of(commit)->write_cache)
		copies_are_durable(commit);
	else
		flush(commit, blocks_flushed);
}

static void write_copy(struct commit *commit, unsigned position, unsigned copy)
{
	const struct superblock *super = &store_of(commit)->super;
	struct request *request = &commit->writes[position][copy];

	request_prepare(request, base_of(commit), BDEV_WRITE,
			format_block_offset(super, commit->blocks[position], copy), BLOCK_BYTES);
	request->io.flags |= commit->uses_fua ? BDEV_FUA : 0;
	request->io.data = io_buffer_vec(&commit->buffer, &request->segment,
					 (size_t)position * BLOCK_BYTES, BLOCK_BYTES);
	commit->unfinished++;
	submit(commit, request, block_written);
}

static void write_next_copies(struct commit *commit)
{
	unsigned end = writes_copies_in_turn(base_of(commit)) ? commit->next_copy + 1 : COPIES;

	for (; commit->next_copy < end; commit->next_copy++)
		for (unsigned i = 0; i < commit->block_count; i++)
			write_copy(commit, i, commit->next_copy);
}

static struct sector *sectors_at(const struct commit *commit, unsigned position)
{
	return (struct sector *)commit->buffer.data + (size_t)position * SECTORS_PER_BLOCK;
}

static struct stored_record *record_at(const struct commit *commit, unsigned position,
				       uint32_t slot)
{
	unsigned place = (slot - 1) % RECORDS_PER_BLOCK;

	return &sectors_at(commit, position)[place / RECORDS_PER_SECTOR]
			.records[place % RECORDS_PER_SECTOR];
}

/* Several changes may be to one record, so it builds on what the buffer holds. */
static void encode_change(struct commit *commit, const struct change *change)
{
	struct stored_record *stored = record_at(commit, change->position, change->slot);
	struct holding holding = { stored->present, stored->data,
				   map_record(&store_of(commit)->map, change->slot)->cluster };

	map_encode_record(stored, change->layer->number, change->index,
			  change_apply(change, holding));
}

static void encode_partner(struct commit *commit, const struct change *change)
{
	if (change->partner_position != change->position)
		record_at(commit, change->partner_position, change->slot)->partner_layer =
			record_at(commit, change->position, change->slot)->layer;
}

static void write_blocks(struct commit *commit)
{
	struct lvol_store *store = store_of(commit);
	uint64_t sequence = store->sequence++;
	const struct change *change;

	for (unsigned i = 0; i < commit->block_count; i++)
		map_encode_block(&store->map, commit->blocks[i] - store->super.catalog_blocks,
				 sectors_at(commit, i));
	STAILQ_FOREACH(change, &commit->batch, link)
		encode_change(commit, change);
	STAILQ_FOREACH(change, &commit->batch, link)
		encode_partner(commit, change);
	for (unsigned i = 0; i < commit->block_count; i++)
		format_seal_block(&store->super, commit->blocks[i], sequence,
				  sectors_at(commit, i));
	commit->flush.io.status = BDEV_OK;
	commit->uses_fua = commit->block_count <= MOST_FUA_BLOCKS;
	commit->next_copy = 0;
	commit->writing = true;
	write_next_copies(commit);
}

/* ---- Starting ---- */

static void data_flushed(struct bdev_io *io)
{
	struct commit *commit = request_of(io)->context;
	struct change_queue all = STAILQ_HEAD_INITIALIZER(all);
	struct change *change;

	STAILQ_CONCAT(&all, &commit->batch);
	while ((change = change_dequeue(&all))) {
		if (io->status != BDEV_OK && change->wrote_data)
			end_change(change, io->status);
		else
			STAILQ_INSERT_TAIL(&commit->batch, change, link);
	}
	if (!STAILQ_EMPTY(&commit->batch)) {
		write_blocks(commit);
		return;
	}
	commit->block_count = 0;
	end_batch(commit);
}

static unsigned add_block(struct commit *commit, uint32_t block)
{
	unsigned position = 0;

	while (position < commit->block_count && commit->blocks[position] != block)
		position++;
	if (position == commit->block_count)
		commit->blocks[commit->block_count++] = block;
	return position;
}

/* The partner block changes only if the record may come or go. */
static void add_blocks(struct commit *commit, struct change *change)
{
	const struct lvol_store *store = store_of(commit);
	uint32_t block = block_of_slot(store, change->slot);

	change->position = change->partner_position = add_block(commit, block);
	if (change->forgotten || !map_record(&store->map, change->slot)->present)
		change->partner_position =
			add_block(commit, format_partner_block(&store->super, block));
}

static enum poll_result start_batch(struct poller *poller)
{
	struct commit *commit = container_of(poller, struct commit, starter);
	bool wrote_data = false;
	struct change *change;

	if (commit->running || commit->freezes || STAILQ_EMPTY(&commit->ready))
		return POLL_DONE;
	if (store_of(commit)->writes_stopped) {
		store_settle_soon(store_of(commit));
		return POLL_DONE;
	}
	commit->running = true;
	commit->block_count = 0;
	while (commit->block_count + 2 <= COMMIT_BLOCKS &&
	       (change = change_dequeue(&commit->ready))) {
		add_blocks(commit, change);
		STAILQ_INSERT_TAIL(&commit->batch, change, link);
		wrote_data |= change->wrote_data;
	}
	if (wrote_data && base_of(commit)->write_cache)
		flush(commit, data_flushed);
	else
		write_blocks(commit);
	return POLL_DONE;
}

void commit_add(struct change *change)
{
	struct commit *commit = &change->layer->store->home.commit;

	STAILQ_INSERT_TAIL(&commit->ready, change, link);
	poller_wake(&commit->starter);
}

/*
 * A record that is being written may yet land, so its change cannot just leave. If the writes are
 * cancelled, the commit fails like any other, and the store is settled before the layer changes.
 */
void commit_end_cancelled(struct commit *commit)
{
	const struct change *change;

	changes_end_cancelled(&commit->ready);
	if (!commit->writing) {
		changes_end_cancelled(&commit->batch);
		return;
	}
	STAILQ_FOREACH(change, &commit->batch, link)
		commit->cancelled |= change->cancelled;
	if (!commit->cancelled)
		return;
	request_cancel(&commit->flush);
	for (unsigned i = 0; i < commit->block_count; i++)
		for (unsigned copy = 0; copy < COPIES; copy++)
			request_cancel(&commit->writes[i][copy]);
}

/* ---- Control ---- */

void commit_init(struct commit *commit)
{
	STAILQ_INIT(&commit->ready);
	STAILQ_INIT(&commit->batch);
	commit->starter.poll = start_batch;
}

static void freeze(void *arg)
{
	struct commit *commit = arg;

	commit->freezes++;
}

void commits_freeze(struct lvol_store *store)
{
	struct commit *commit = &store->home.commit;

	reactor_call(store->home.reactor, freeze, commit);
	control_wait(commit, !commit->running);
}

static void thaw(void *arg)
{
	struct commit *commit = arg;

	commit->freezes--;
	if (!STAILQ_EMPTY(&commit->ready))
		poller_wake(&commit->starter);
}

void commits_thaw(struct lvol_store *store)
{
	reactor_call(store->home.reactor, thaw, &store->home.commit);
}

struct settling {
	struct lvol_store *store;
	enum bdev_status status;
};

static void note_settling(void *arg)
{
	const struct settling *settling = arg;
	struct lvol_store *store = settling->store;
	struct change *change;
	struct layer *layer;

	if (settling->status == BDEV_OK) {
		TAILQ_FOREACH(layer, &store->used_layers, link)
			layer->unsettled = false;
		store->unsettled = false;
		changes_retry_held(store);
		space_recycle(store);
	} else if (store->unsettled) {
		while (store->writes_stopped &&
		       (change = change_dequeue(&store->home.commit.ready)))
			end_change(change, settling->status);
		changes_fail_held(store, settling->status);
	}
}

void commits_note_settling(struct lvol_store *store, enum bdev_status status)
{
	reactor_call(store->home.reactor, note_settling, &(struct settling){ store, status });
}
