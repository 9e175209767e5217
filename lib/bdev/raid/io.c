/* An array's requests. One within a strip is only remapped; others become one for each member. */
#include <stdlib.h>

#include "raid.h"

#define SPREADS 4 /* under way on a reactor; flushes have as many again */

/* A request that has gone to several members. */
struct spread {
	struct lane *lane;
	struct bdev_io *parent; /* NULL if this is free */
	unsigned unfinished;
	struct share *shares;
};

struct share {
	struct bdev_io io;
	struct spread *spread;
};

/* Not BDEV_BUSY, which would keep reads and writes waiting too. */
struct lane {
	struct raid_queue *queue;
	struct bdev_io_queue waiting;
	struct poller poller;
	struct spread spreads[SPREADS];
};

struct raid_queue {
	const struct raid *raid;
	struct lane ranges, flushes;
	struct bdev_chan *members[];
};

/* ---- The layout ---- */

static inline unsigned locate(const struct raid *raid, uint64_t lba, uint64_t *member_lba)
{
	uint64_t strip = lba >> raid->strip_shift;
	unsigned index = 0;

	if (raid->level == BDEV_RAID_STRIPED) {
		*member_lba = (strip / raid->member_count << raid->strip_shift) +
			      lba % BIT(raid->strip_shift);
		return strip % raid->member_count;
	}
	while ((*member_lba = lba - raid->members[index].array_lba) >=
	       raid->members[index].data_blocks)
		index++;
	return index;
}

/* How many of the array's blocks before `lba` are on that member. */
static uint64_t blocks_before(const struct raid *raid, unsigned index, uint64_t lba)
{
	const struct raid_member *member = &raid->members[index];
	uint64_t strip = BIT(raid->strip_shift), stripe = strip * raid->member_count;

	if (raid->level == BDEV_RAID_CONCAT)
		return MIN(lba - MIN(lba, member->array_lba), member->data_blocks);
	return lba / stripe * strip + MIN(lba % stripe - MIN(lba % stripe, index * strip), strip);
}

/* ---- Requests for several members ---- */

static void put_spread(struct spread *spread)
{
	struct bdev_io *parent = spread->parent;

	if (--spread->unfinished)
		return;
	spread->parent = NULL;
	if (!STAILQ_EMPTY(&spread->lane->waiting))
		poller_wake(&spread->lane->poller);
	bdev_complete(parent, parent->status);
}

static void share_done(struct bdev_io *io)
{
	struct spread *spread = container_of(io, struct share, io)->spread;

	if (io->status != BDEV_OK && spread->parent->status == BDEV_OK)
		spread->parent->status = io->status;
	put_spread(spread);
}

static void start_spread(struct spread *spread, struct bdev_io *parent)
{
	const struct raid_queue *queue = spread->lane->queue;
	const struct raid *raid = queue->raid;

	spread->parent = parent;
	spread->unfinished = 1;
	for (unsigned i = 0; i < raid->member_count; i++) {
		uint64_t first = blocks_before(raid, i, parent->device_lba);
		struct share *share = &spread->shares[i];

		share->spread = spread;
		share->io = (struct bdev_io){
			.op = parent->op,
			.flags = parent->flags,
			.lba = raid->data_lba + first,
			.nblocks = blocks_before(raid, i, parent->device_lba + parent->nblocks) -
				   first,
			.done = share_done,
		};
		if (share->io.nblocks == 0 && parent->op != BDEV_FLUSH)
			continue;
		spread->unfinished++;
		bdev_io_set_parent(&share->io, parent);
		if (bdev_submit(queue->members[i], &share->io) == BDEV_DONE)
			share_done(&share->io);
	}
	put_spread(spread);
}

static enum poll_result start_waiting(struct poller *poller)
{
	struct lane *lane = container_of(poller, struct lane, poller);

	for (unsigned i = 0; i < SPREADS && !STAILQ_EMPTY(&lane->waiting); i++) {
		struct bdev_io *io = STAILQ_FIRST(&lane->waiting);

		if (!lane->spreads[i].parent) {
			STAILQ_REMOVE_HEAD(&lane->waiting, link);
			start_spread(&lane->spreads[i], io);
		}
	}
	return POLL_DONE; /* until put_spread() */
}

static enum bdev_result join_lane(struct lane *lane, struct bdev_io *io)
{
	STAILQ_INSERT_TAIL(&lane->waiting, io, link);
	poller_wake(&lane->poller);
	return BDEV_QUEUED;
}

/* ---- The driver's calls ---- */

enum bdev_result raid_submit(void *opaque, struct bdev_io *io)
{
	struct raid_queue *queue = opaque;
	uint64_t member_lba;
	unsigned index;

	if (unlikely(io->op > BDEV_WRITE) && io->op != BDEV_QUERY_EXTENT &&
	    io->op != BDEV_COMPARE_AND_WRITE) {
		if (io->op == BDEV_COPY)
			return bdev_done(io, BDEV_UNSUPPORTED);
		return join_lane(io->op == BDEV_FLUSH ? &queue->flushes : &queue->ranges, io);
	}
	index = locate(queue->raid, io->device_lba, &member_lba);
	return bdev_forward(queue->members[index], io, queue->raid->data_lba + member_lba);
}

static void open_lane(struct lane *lane, struct raid_queue *queue)
{
	lane->queue = queue;
	lane->poller.poll = start_waiting;
	STAILQ_INIT(&lane->waiting);
	for (unsigned i = 0; i < SPREADS; i++) {
		lane->spreads[i].lane = lane;
		lane->spreads[i].shares = xalloc(queue->raid->member_count * sizeof(struct share));
	}
}

static void close_lane(struct lane *lane)
{
	poller_cancel(&lane->poller);
	for (unsigned i = 0; i < SPREADS; i++)
		free(lane->spreads[i].shares);
}

void *raid_open_queue(struct bdev *bdev, unsigned reactor, struct error *error)
{
	const struct raid *raid = raid_of(bdev);
	struct raid_queue *queue =
		xalloc(sizeof(*queue) + raid->member_count * sizeof(queue->members[0]));

	queue->raid = raid;
	open_lane(&queue->ranges, queue);
	open_lane(&queue->flushes, queue);
	for (unsigned i = 0; i < raid->member_count; i++)
		queue->members[i] = bdev_channel(raid->members[i].bdev, reactor);
	return queue;
}

void raid_close_queue(void *opaque)
{
	struct raid_queue *queue = opaque;

	close_lane(&queue->ranges);
	close_lane(&queue->flushes);
	free(queue);
}
