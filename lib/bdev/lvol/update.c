#include "update.h"

#include <stdlib.h>
#include <string.h>

static struct lvol_store *store_of(const struct update *update)
{
	return update->change.layer->store;
}

static struct update *update_of(struct bdev_io *io)
{
	return container_of(io, struct update, request.io);
}

static uint32_t subcluster_bytes(const struct update *update)
{
	return BIT(store_of(update)->map.subcluster_shift);
}

static struct holding own_holding(const struct update *update)
{
	return map_read(&store_of(update)->map, update->change.slot);
}

/* ---- Requests ---- */

static void prepare(struct update *update, struct bdev_chan *chan, enum bdev_op op, uint64_t offset,
		    uint32_t bytes)
{
	struct bdev_io *io = &update->request.io;

	request_prepare(&update->request, bdev_of_channel(chan), op, offset, bytes);
	/* As a child, zeroing that the base lacks would make the core write out its whole root. */
	if (update->parent && op != BDEV_WRITE_ZEROES) {
		io->flags = 0;
		bdev_io_set_parent(io, update->parent);
	}
}

/* For a request to a cluster that the update has not locked. */
static void start_counting(struct update *update)
{
	update->counted_in = store_shard(store_of(update))->in_flight;
	++*update->counted_in;
}

static void stop_counting(struct update *update)
{
	if (update->counted_in)
		--*update->counted_in;
	update->counted_in = NULL;
}

static void write_payload(struct update *update, uint32_t cluster, uint8_t flags,
			  void (*done)(struct bdev_io *io))
{
	struct bdev_chan *base = store_shard(store_of(update))->base;

	prepare(update, base, update->data.count ? BDEV_WRITE : BDEV_WRITE_ZEROES,
		cluster_offset(store_of(update), cluster) + update->first_byte, update->data.bytes);
	update->request.io.flags |= flags;
	update->request.io.data = update->data;
	request_submit(&update->request, base, done);
}

/* ---- Ending ---- */

static void end(struct change *change)
{
	struct update *update = container_of(change, struct update, change);

	/* The reclaimer has its own way to go on after a failure. */
	if (change->interrupted && change->kind != CHANGE_MERGE && change->kind != CHANGE_DROP)
		update_start(update);
	else
		update->done(update);
}

static void commit(struct update *update, enum bdev_status status)
{
	struct change *change = &update->change;

	change->status = status;
	if (status != BDEV_OK)
		change->written = change->zeroed = 0;
	change_commit(change, end);
}

/* ---- Buffers ---- */

static void fill_chunk(struct update *update);

static void got_buffer(struct message *message)
{
	fill_chunk(container_of(message, struct update, request.message));
}

/* False if the update must wait. fill_chunk() then runs again. */
static bool get_buffer(struct update *update, struct copy_buffers *buffers)
{
	if (update->buffer)
		return true;
	update->buffers = buffers;
	update->buffer = buffer_pool_get(buffers->pool);
	update->awaits_buffer = !update->buffer;
	if (update->awaits_buffer)
		STAILQ_INSERT_TAIL(&buffers->queues[reactor_self()].waiting, update, link);
	return update->buffer;
}

static void put_buffer(struct update *update)
{
	struct buffer_queue *queue;
	struct update *next;

	if (!update->buffer)
		return;
	queue = &update->buffers->queues[reactor_self()];
	next = STAILQ_FIRST(&queue->waiting);
	if (next) {
		STAILQ_REMOVE_HEAD(&queue->waiting, link);
		next->awaits_buffer = false;
		next->buffer = update->buffer;
		reactor_post(reactor_self(), &next->request.message, got_buffer);
	} else {
		buffer_pool_put(update->buffers->pool, update->buffer);
	}
	update->buffer = NULL;
}

struct copy_buffers *copy_buffers_create(unsigned count, bool dma, struct error *error)
{
	struct buffer_pool *pool = buffer_pool_create(COPY_BUFFER_BYTES, count, dma, error);
	struct copy_buffers *buffers;

	if (!pool)
		return NULL;
	buffers = xalloc(sizeof(*buffers) + reactor_count() * sizeof(struct buffer_queue));
	buffers->pool = pool;
	for (unsigned i = 0; i < reactor_count(); i++)
		STAILQ_INIT(&buffers->queues[i].waiting);
	return buffers;
}

void copy_buffers_free(struct copy_buffers *buffers)
{
	if (buffers)
		buffer_pool_free(buffers->pool);
	free(buffers);
}

/* ---- Filling subclusters, a buffer at a time, with inherited data and the payload ---- */

static uint32_t chunk_bytes(const struct update *update)
{
	return MIN(subcluster_bytes(update), COPY_BUFFER_BYTES);
}

static uint32_t chunk_start(const struct update *update)
{
	return __builtin_ctzll(update->to_fill) * subcluster_bytes(update) + update->filled_bytes;
}

static void end_subcluster(struct update *update, uint64_t *result)
{
	*result |= BIT(__builtin_ctzll(update->to_fill));
	update->to_fill &= update->to_fill - 1;
	update->filled_bytes = 0;
}

static void fail_fill(struct update *update, enum bdev_status status)
{
	put_buffer(update);
	commit(update, status);
}

static void submit_chunk(struct update *update, struct bdev_chan *chan, enum bdev_op op,
			 uint64_t offset, uint32_t bytes, void (*done)(struct bdev_io *io))
{
	struct request *request = &update->request;

	prepare(update, chan, op, offset, bytes);
	request->io.data =
		buffer_pool_vec(update->buffers->pool, &request->segment, update->buffer, bytes);
	request_submit(request, chan, done);
}

static void chunk_written(struct bdev_io *io)
{
	struct update *update = update_of(io);

	if (io->status != BDEV_OK) {
		fail_fill(update, io->status);
		return;
	}
	put_buffer(update);
	update->change.wrote_data = true;
	update->filled_bytes += chunk_bytes(update);
	if (update->filled_bytes == subcluster_bytes(update))
		end_subcluster(update, &update->change.written);
	fill_chunk(update);
}

static void add_payload(struct update *update)
{
	uint32_t start = chunk_start(update), first = MAX(start, update->first_byte);
	uint32_t last = MIN(start + chunk_bytes(update), update->first_byte + update->data.bytes);

	if (first >= last)
		return;
	if (update->data.count)
		io_vec_read(&update->data, first - update->first_byte,
			    update->buffer + (first - start), last - first);
	else
		memset(update->buffer + (first - start), 0, last - first);
}

static void write_chunk(struct update *update)
{
	struct lvol_store *store = store_of(update);

	if (update->change.kind == CHANGE_WRITE)
		add_payload(update);
	submit_chunk(update, store_shard(store)->base, BDEV_WRITE,
		     cluster_offset(store, own_holding(update).cluster) + chunk_start(update),
		     chunk_bytes(update), chunk_written);
}

/* An image's empty parts take no space when its clone is inflated. */
static bool can_stay_unwritten(const struct update *update)
{
	return update->change.kind == CHANGE_COPY && update->reads_external &&
	       chunk_bytes(update) == subcluster_bytes(update) &&
	       is_zero(update->buffer, chunk_bytes(update));
}

static void chunk_read(struct bdev_io *io)
{
	struct update *update = update_of(io);

	stop_counting(update);
	if (io->status != BDEV_OK) {
		fail_fill(update, io->status);
	} else if (can_stay_unwritten(update)) {
		put_buffer(update);
		end_subcluster(update, &update->change.zeroed);
		fill_chunk(update);
	} else {
		write_chunk(update);
	}
}

static void read_external(struct update *update, const struct external *external)
{
	uint64_t offset =
		cluster_offset(store_of(update), update->change.index) + chunk_start(update);
	uint32_t bytes =
		MIN(external->id.bytes - MIN(offset, external->id.bytes), chunk_bytes(update));
	struct bdev *bdev = external->bdev;

	if (!bdev) {
		fail_fill(update, BDEV_NO_DEVICE);
		return;
	}
	if (!get_buffer(update, external->buffers))
		return;
	memset(update->buffer + bytes, 0, chunk_bytes(update) - bytes);
	if (bytes)
		submit_chunk(update, bdev_channel(bdev, reactor_self()), BDEV_READ, offset, bytes,
			     chunk_read);
	else
		write_chunk(update);
}

static uint32_t find_source(const struct update *update)
{
	unsigned subcluster = __builtin_ctzll(update->to_fill);

	if (own_holding(update).present & BIT(subcluster))
		return SOURCE_ZEROES;
	return map_inherited(update->change.layer, update->change.index, subcluster);
}

/* The source is looked up after any wait, as a merge may move it. */
static void fill_chunk(struct update *update)
{
	struct lvol_store *store = store_of(update);
	uint32_t source = SOURCE_ZEROES;

	while (update->to_fill && (source = find_source(update)) == SOURCE_ZEROES &&
	       update->change.kind != CHANGE_WRITE)
		end_subcluster(update, &update->change.zeroed);
	update->reads_external = source == SOURCE_EXTERNAL;
	if (!update->to_fill) {
		commit(update, BDEV_OK);
	} else if (update->reads_external) {
		read_external(update, update->change.layer->external);
	} else if (!get_buffer(update, store->buffers)) {
		return;
	} else if (source == SOURCE_ZEROES) {
		memset(update->buffer, 0, chunk_bytes(update));
		write_chunk(update);
	} else {
		start_counting(update);
		submit_chunk(update, store_shard(store)->base, BDEV_READ,
			     cluster_offset(store, source) + chunk_start(update),
			     chunk_bytes(update), chunk_read);
	}
}

static void fill(struct update *update, uint64_t subclusters)
{
	update->to_fill = subclusters;
	update->filled_bytes = 0;
	fill_chunk(update);
}

/* ---- Each kind, once it is locked ---- */

static void subclusters_written(struct bdev_io *io)
{
	struct update *update = update_of(io);

	update->change.written = update->change.subclusters;
	update->change.wrote_data = true;
	commit(update, io->status);
}

static void write_first(struct update *update)
{
	if (update->data.bytes < subcluster_bytes(update))
		fill(update, update->change.subclusters);
	else
		write_payload(update, own_holding(update).cluster, 0, subclusters_written);
}

static void merge(struct update *update)
{
	struct change *change = &update->change;
	struct holding own = own_holding(update);
	struct holding parent = map_holding(change->layer->parent, change->index);

	if (own.cluster || !(parent.data & ~own.present)) {
		fill(update, parent.present & ~own.present);
		return;
	}
	change->shared_cluster = parent.cluster;
	change->written = parent.data & ~own.present;
	change->zeroed = parent.present & ~parent.data & ~own.present;
	change->stays_locked = true;
	commit(update, BDEV_OK);
}

static void locked(struct change *change)
{
	struct update *update = container_of(change, struct update, change);

	if (change->status != BDEV_OK) {
		update->done(update);
	} else if (!change->locked) {
		update_start(update); /* another has made the first write */
	} else if (change->kind == CHANGE_WRITE) {
		write_first(update);
	} else if (change->kind == CHANGE_COPY || change->kind == CHANGE_COPY_ZEROES) {
		fill(update, change->subclusters & ~own_holding(update).present);
	} else if (change->kind == CHANGE_MERGE) {
		merge(update);
	} else {
		change->zeroed = change->subclusters;
		commit(update, BDEV_OK);
	}
}

/* ---- Starting ---- */

static void overwritten(struct bdev_io *io)
{
	struct update *update = update_of(io);

	stop_counting(update);
	update->change.status = io->status;
	update->done(update);
}

static bool try_overwrite(struct update *update)
{
	const struct change *change = &update->change;
	struct holding own = map_holding(change->layer, change->index);

	if (awaits_settling(store_of(update), change->layer) || change->subclusters & ~own.data)
		return false;
	start_counting(update);
	write_payload(update, own.cluster,
		      update->data.count ? update->parent->flags & BDEV_FUA : 0, overwritten);
	return true;
}

void update_start(struct update *update)
{
	update->counted_in = NULL;
	update->buffer = NULL;
	update->awaits_buffer = false;
	if (update->change.kind != CHANGE_WRITE || !try_overwrite(update))
		change_lock(&update->change, locked);
}

void update_cancel(struct update *update)
{
	if (update->awaits_buffer) {
		update->awaits_buffer = false;
		STAILQ_REMOVE(&update->buffers->queues[reactor_self()].waiting, update, update,
			      link);
		fail_fill(update, BDEV_CANCELLED);
		return;
	}
	/* Its other requests are children of the guest's, and are cancelled with that. */
	if (update->request.io.op == BDEV_WRITE_ZEROES)
		request_cancel(&update->request);
	change_cancel(&update->change);
}
