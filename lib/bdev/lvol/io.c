/*
 * A volume's requests. One that lies in one place is forwarded. Any other is done in pieces, each
 * of which is within a cluster.
 */
#include <string.h>

#include "device.h"
#include "update.h"

#define PIECES		128 /* of one volume, on one reactor */
#define PIECE_SEGMENTS	256
#define MOST_ZERO_BYTES (128 * KiB) /* that a read gets in one go */

/* An update is cancelled only once it seems stuck, as that may cost the store a settling. */
#define STUCK_NS    (500 * NS_PER_MS)
#define RECANCEL_NS (10 * NS_PER_MS)

/* ---- Finding blocks ---- */

struct place {
	uint32_t source;
	uint8_t span_shift; /* it holds for the aligned run of 2^this blocks */
	bool own;	    /* so it may be overwritten */
};

static inline uint32_t block_in_cluster(const struct device_queue *queue, uint64_t lba)
{
	return lba & queue->cluster_mask;
}

static inline unsigned subcluster_at(const struct device_queue *queue, uint64_t lba)
{
	return block_in_cluster(queue, lba) >> queue->subcluster_shift;
}

static inline uint64_t base_lba(const struct device_queue *queue, uint32_t cluster, uint64_t lba)
{
	return (uint64_t)cluster << queue->cluster_shift | block_in_cluster(queue, lba);
}

/* 0 if it is not cached, unless it `fills` the cache. */
static inline uint32_t inherited(const struct device_queue *queue, uint64_t lba, bool fills)
{
	uint32_t index = lba >> queue->cluster_shift, source = 0;

	if (likely(queue->below))
		source = cache_source(&queue->below->cache, index, lba >> queue->subcluster_shift);
	if (source || !fills)
		return source;
	return queue->below ? map_fill_source(queue->below, index, subcluster_at(queue, lba))
			    : map_inherited(queue->layer, index, subcluster_at(queue, lba));
}

/* One block's place. Without `fills` it calls nothing, and its source may be 0 for unknown. */
static inline struct place look_up(const struct device_queue *queue, uint64_t lba, bool fills)
{
	uint32_t index = lba >> queue->cluster_shift;
	uint32_t element = queue->own ? queue->own[index] : OWN_NOTHING;

	if (fills && element < OWN_NOTHING)
		element = map_fill_own(queue->layer, index);
	if (element >= OWN_WHOLE)
		return (struct place){ element & OWN_NUMBER, queue->cluster_shift, true };
	if (element >= OWN_PART) {
		struct holding own = map_read(&queue->store->map, element & OWN_NUMBER);
		uint64_t bit = BIT(subcluster_at(queue, lba));

		if (own.data & bit)
			return (struct place){ own.cluster, queue->subcluster_shift, true };
		if (own.present & bit)
			return (struct place){ SOURCE_ZEROES, queue->subcluster_shift, false };
	} else if (unlikely(element < OWN_NOTHING)) {
		return (struct place){ 0 };
	}
	return (struct place){ inherited(queue, lba, fills), queue->subcluster_shift, false };
}

/* The first block's place. Shortens the range to what lies there, within one cluster. */
static struct place locate(const struct device_queue *queue, uint64_t lba, uint32_t *nblocks)
{
	struct place place = look_up(queue, lba, true);
	uint64_t end = MIN(lba + *nblocks, (lba | queue->cluster_mask) + 1);
	uint64_t next = (lba | (BIT(place.span_shift) - 1)) + 1;

	while (next < end && look_up(queue, next, true).source == place.source)
		next += BIT(queue->subcluster_shift);
	*nblocks = MIN(next, end) - lba;
	return place;
}

static void zero_vector(const struct io_vec *vec)
{
	for (uint32_t i = 0; i < vec->count; i++)
		memset(vec->iov[i].iov_base, 0, vec->iov[i].iov_len);
}

/* ---- Pieces ---- */

struct piece {
	struct bdev_child child;
	struct update update;
	LIST_ENTRY(piece) link; /* while the update runs */
	uint64_t cancellable_ns;
	uint32_t *counted_in;
	struct io_cursor parent_data;
	struct iovec block_segment; /* empty unless `block` is in use */
	union {
		struct iovec segments[PIECE_SEGMENTS];
		uint8_t block[BLOCK_BYTES]; /* for one that lies in more segments than that */
	};
};

/* In the parent's scratch space. */
struct pieces {
	struct bdev_parent blocks;
	struct io_cursor data;
};

static struct pieces *pieces_of(const struct piece *piece)
{
	return bdev_io_scratch(piece->child.io.parent, struct pieces);
}

/* Gives the piece the parent's next data: up to `nblocks`, and as much as its segments reach. */
static void take_data(const struct device_queue *queue, struct piece *piece, uint32_t nblocks)
{
	struct bdev_io *io = &piece->child.io;
	struct io_cursor cursor = pieces_of(piece)->data;
	uint32_t wanted = nblocks << queue->block_shift, block_size = BIT(queue->block_shift);

	io->data = (struct io_vec){ .iov = piece->segments, .mem = io->data.mem };
	while (io->data.bytes < wanted && io->data.count < PIECE_SEGMENTS) {
		piece->segments[io->data.count] = io_cursor_next(&cursor, wanted - io->data.bytes);
		io->data.bytes += piece->segments[io->data.count++].iov_len;
	}
	if (io->data.bytes < block_size) {
		io->data = io_vec_over(&piece->block_segment, piece->block, block_size);
		cursor = piece->parent_data = pieces_of(piece)->data;
		if (io->op == BDEV_WRITE)
			io_cursor_read(&cursor, piece->block, block_size);
	}
	io->nblocks = io->data.bytes >> queue->block_shift;
}

/* Settles the piece's length, and moves its parent on. */
static void cut(const struct device_queue *queue, struct piece *piece, uint32_t nblocks)
{
	struct bdev_io *io = &piece->child.io;

	io->nblocks = nblocks;
	pieces_of(piece)->blocks.next += nblocks;
	if (io->op == BDEV_READ || io->op == BDEV_WRITE) {
		io_vec_truncate(&io->data, nblocks << queue->block_shift);
		io_cursor_skip(&pieces_of(piece)->data, io->data.bytes);
	}
}

/* ---- Reading ---- */

/* Its blocks may be smaller than the volume's. */
static enum bdev_result submit_external(const struct device_queue *queue, struct bdev_io *io)
{
	struct bdev *bdev = queue->layer->external->bdev;
	unsigned shift;

	if (!bdev)
		return bdev_done(io, BDEV_NO_DEVICE);
	shift = queue->block_shift - __builtin_ctz(bdev->block_size);
	io->lba <<= shift;
	io->nblocks <<= shift;
	return bdev_submit(bdev_channel(bdev, reactor_self()), io);
}

static enum bdev_result start_read(const struct device_queue *queue, struct piece *piece)
{
	struct bdev_io *io = &piece->child.io;
	uint32_t nblocks = io->nblocks;
	struct place place = locate(queue, io->lba, &nblocks);

	if (place.source == SOURCE_EXTERNAL) {
		uint64_t end = queue->layer->external->id.bytes >> queue->block_shift;

		if (io->lba < end)
			nblocks = MIN(nblocks, end - io->lba);
		else
			place.source = SOURCE_ZEROES;
	}
	if (place.source == SOURCE_ZEROES)
		nblocks = MIN(nblocks, MOST_ZERO_BYTES >> queue->block_shift);
	take_data(queue, piece, nblocks);
	cut(queue, piece, io->nblocks);
	io->flags &= BDEV_CHILD | BDEV_FUA | BDEV_INDIVISIBLE;
	io->pi.tuples.count = 0;
	if (place.source == SOURCE_ZEROES) {
		zero_vector(&io->data);
		return BDEV_DONE;
	}
	if (place.source == SOURCE_EXTERNAL)
		return submit_external(queue, io);
	piece->counted_in = queue->shard->in_flight;
	++*piece->counted_in;
	io->lba = base_lba(queue, place.source, io->lba);
	return bdev_submit(queue->shard->base, io);
}

static enum bdev_result start_external_query(const struct device_queue *queue, struct piece *piece)
{
	cut(queue, piece, piece->child.io.nblocks);
	return submit_external(queue, &piece->child.io);
}

static void end_external_query(struct bdev_io *io)
{
	uint32_t ratio = io->nblocks / bdev_io_scratch(io->parent, struct bdev_parent)->end;

	io->extent.nblocks /= ratio;
	if (io->extent.nblocks == 0)
		io->extent = (struct bdev_extent){ .nblocks = 1, .allocated = true };
}

/* ---- Changing ---- */

static void update_ended(struct update *update)
{
	struct piece *piece = container_of(update, struct piece, update);
	struct bdev_io *io = &piece->child.io;

	LIST_REMOVE(piece, link);
	io->status = update->change.status;
	io->done(io);
}

static uint64_t subclusters_of(const struct device_queue *queue, uint64_t lba, uint32_t nblocks)
{
	uint32_t block = block_in_cluster(queue, lba);
	unsigned first = block >> queue->subcluster_shift;

	return subcluster_run(first,
			      ((block + nblocks - 1) >> queue->subcluster_shift) - first + 1);
}

static enum bdev_result start_update(const struct device_queue *queue, struct piece *piece,
				     enum change_kind kind, uint64_t subclusters)
{
	const struct bdev_io *io = &piece->child.io;
	struct update *update = &piece->update;

	update->change.kind = kind;
	update->change.layer = queue->layer;
	update->change.index = io->lba >> queue->cluster_shift;
	update->change.subclusters = subclusters;
	update->change.shared_cluster = NO_CLUSTER;
	update->done = update_ended;
	update->parent = io->parent;
	update->first_byte = block_in_cluster(queue, io->lba) << queue->block_shift;
	update->data = io->op == BDEV_WRITE
			       ? io->data
			       : (struct io_vec){ .bytes = io->nblocks << queue->block_shift };
	piece->cancellable_ns = reactor_now_ns() + STUCK_NS;
	LIST_INSERT_HEAD(&queue->shard->updating, piece, link);
	bdev_cancel_watch(io->parent->chan);
	update_start(update);
	return BDEV_QUEUED;
}

void device_end_cancelled(void *opaque)
{
	const struct device_queue *queue = opaque;
	struct piece *piece;

	LIST_FOREACH(piece, &queue->shard->updating, link) {
		if (reactor_now_ns() < piece->cancellable_ns ||
		    !bdev_io_is_cancelled(&piece->child.io))
			continue;
		piece->cancellable_ns = reactor_now_ns() + RECANCEL_NS;
		update_cancel(&piece->update);
	}
}

/* Whole subclusters if the range starts with any, or else what it has of the first. */
static uint32_t align_to_subclusters(const struct device_queue *queue, uint64_t lba,
				     uint32_t nblocks)
{
	uint32_t size = BIT(queue->subcluster_shift), offset = lba & (size - 1);

	nblocks = MIN(nblocks, BIT(queue->cluster_shift) - block_in_cluster(queue, lba));
	return offset || nblocks < size ? MIN(nblocks, size - offset) : nblocks & -size;
}

/* Also zeroing that must stay allocated. */
static enum bdev_result start_write(const struct device_queue *queue, struct piece *piece)
{
	struct bdev_io *io = &piece->child.io;

	io->nblocks = align_to_subclusters(queue, io->lba, io->nblocks);
	if (io->op == BDEV_WRITE)
		take_data(queue, piece, io->nblocks);
	cut(queue, piece, align_to_subclusters(queue, io->lba, io->nblocks));
	return start_update(queue, piece, CHANGE_WRITE,
			    subclusters_of(queue, io->lba, io->nblocks));
}

static bool reads_zeroes(const struct device_queue *queue, uint64_t lba, uint64_t subclusters)
{
	uint32_t index = lba >> queue->cluster_shift;
	struct survey survey = map_survey(queue->layer, NULL, index);
	uint64_t external = map_external_subclusters(queue->layer, index) & ~survey.present;

	return !((survey.data | external) & subclusters) &&
	       !awaits_settling(queue->store, queue->layer);
}

static enum bdev_result start_unmap(const struct device_queue *queue, struct piece *piece)
{
	struct bdev_io *io = &piece->child.io;
	uint32_t size = BIT(queue->subcluster_shift);
	uint64_t subclusters;
	bool whole;

	cut(queue, piece, align_to_subclusters(queue, io->lba, io->nblocks));
	subclusters = subclusters_of(queue, io->lba, io->nblocks);
	if (reads_zeroes(queue, io->lba, subclusters))
		return BDEV_DONE;
	/* What lies past the volume's end is zeroes already. */
	whole = io->lba % size == 0 &&
		(io->nblocks >= size || io->lba + io->nblocks == queue->device->bdev.nblocks);
	if (!whole)
		return start_update(queue, piece, CHANGE_WRITE, subclusters);
	return start_update(queue, piece, io->op == BDEV_UNMAP ? CHANGE_UNMAP : CHANGE_ZERO,
			    subclusters);
}

/* ---- Starting and ending pieces ---- */

static enum bdev_result start_piece(void *queue, struct bdev_child *child)
{
	struct piece *piece = container_of(child, struct piece, child);
	const struct bdev_parent *blocks = bdev_child_parent(child);
	struct bdev_io *io = &child->io;

	piece->counted_in = NULL;
	piece->block_segment.iov_len = 0;
	io->lba += blocks->next;
	io->nblocks = blocks->end - blocks->next;
	if (io->op == BDEV_READ)
		return start_read(queue, piece);
	if (io->op == BDEV_QUERY_EXTENT)
		return start_external_query(queue, piece);
	if (io->op == BDEV_UNMAP || (io->op == BDEV_WRITE_ZEROES && io->flags & BDEV_MAY_UNMAP))
		return start_unmap(queue, piece);
	return start_write(queue, piece);
}

static enum bdev_result end_piece(void *queue, struct bdev_child *child)
{
	struct piece *piece = container_of(child, struct piece, child);
	struct bdev_parent *blocks = bdev_child_parent(child);
	struct bdev_io *io = &child->io;

	if (piece->counted_in)
		--*piece->counted_in;
	if (io->status == BDEV_OK && io->op == BDEV_READ && piece->block_segment.iov_len)
		io_cursor_write(&piece->parent_data, piece->block, io->data.bytes);
	if (io->status == BDEV_OK && io->op == BDEV_QUERY_EXTENT)
		end_external_query(io);
	/* In a full store, the rest of the range may free the space that this part needs. */
	if (io->status == BDEV_NO_SPACE && io->op == BDEV_UNMAP)
		io->status = BDEV_OK;
	if (io->status != BDEV_OK && (io->status != BDEV_NO_SPACE || io->op == BDEV_WRITE))
		blocks->next = blocks->end;
	return BDEV_DONE;
}

struct bdev_children *device_create_children(struct error *error)
{
	static const struct bdev_child_ops ops = { .child_bytes = sizeof(struct piece),
						   .start = start_piece,
						   .end = end_piece,
						   .interleaves = true };

	return bdev_children_create(&ops, PIECES, false, error);
}

static enum bdev_result start_pieces(const struct device_queue *queue, struct bdev_io *io,
				     uint32_t nblocks)
{
	bdev_io_scratch(io, struct pieces)->data = (struct io_cursor){ io->data.iov, 0 };
	return bdev_start_children(queue->device->children, io, nblocks);
}

/* ---- Submitting ---- */

static __attribute__((noinline)) enum bdev_result submit_other(const struct device_queue *queue,
							       struct bdev_io *io)
{
	switch (io->op) {
	case BDEV_READ:
		return start_pieces(queue, io, io->nblocks);
	case BDEV_WRITE:
	case BDEV_UNMAP:
	case BDEV_WRITE_ZEROES:
		return queue->writable ? start_pieces(queue, io, io->nblocks)
				       : bdev_done(io, BDEV_READ_ONLY);
	case BDEV_FLUSH:
		return queue->writable ? bdev_forward(queue->shard->base, io, 0) : BDEV_DONE;
	case BDEV_QUERY_EXTENT:
		return extent_query(queue->layer, io) ? BDEV_DONE
						      : start_pieces(queue, io, io->extent.nblocks);
	default:
		return bdev_done(io, BDEV_UNSUPPORTED);
	}
}

static inline enum bdev_result forward(const struct device_queue *queue, struct bdev_io *io,
				       uint32_t cluster)
{
	return bdev_forward_counted(queue->shard->base, io,
				    base_lba(queue, cluster, io->device_lba),
				    queue->shard->in_flight);
}

static inline bool can_forward(const struct bdev_io *io, struct place place)
{
	return place.own || (place.source - 1 < MAX_CLUSTERS && io->op == BDEV_READ);
}

static __attribute__((noinline)) enum bdev_result
locate_and_submit(const struct device_queue *queue, struct bdev_io *io)
{
	uint32_t nblocks = io->nblocks;
	struct place place = locate(queue, io->device_lba, &nblocks);

	if (nblocks != io->nblocks)
		return submit_other(queue, io);
	if (can_forward(io, place))
		return forward(queue, io, place.source);
	if (io->op != BDEV_READ || place.source != SOURCE_ZEROES ||
	    io->data.bytes > MOST_ZERO_BYTES)
		return submit_other(queue, io);
	zero_vector(&io->data);
	return BDEV_DONE;
}

FLAT enum bdev_result device_submit(void *opaque, struct bdev_io *io)
{
	const struct device_queue *queue = opaque;
	uint64_t lba = io->device_lba;
	struct place place;

	if (unlikely(!(queue->forwarded_ops >> io->op & 1) || io->counted_in ||
		     (io->op == BDEV_WRITE && awaits_settling(queue->store, queue->layer))))
		return submit_other(queue, io);
	place = look_up(queue, lba, false);
	if (unlikely(!can_forward(io, place) ||
		     (lba ^ (lba + io->nblocks - 1)) >> place.span_shift))
		return locate_and_submit(queue, io);
	return forward(queue, io, place.source);
}
