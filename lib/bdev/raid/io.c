/* An array's requests. One within a strip is forwarded. Others become a child for each member. */
#include <stdlib.h>

#include "bdev/child.h"
#include "raid.h"
#include "vscsi/buffer_pool.h"

#define CHILDREN_PER_MEMBER 4

struct raid_queue {
	const struct raid *raid;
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

/* A range of the array is one range on each member, however many strips it has. */
static enum bdev_result start_on_member(void *opaque, struct bdev_child *child)
{
	const struct raid_queue *queue = opaque;
	struct bdev_io *io = &child->io;
	unsigned index = bdev_child_parent(child)->next++;
	uint64_t first = blocks_before(queue->raid, index, io->lba);

	io->nblocks = blocks_before(queue->raid, index, io->lba + io->nblocks) - first;
	io->lba = queue->raid->data_lba + first;
	if (io->nblocks == 0 && io->op != BDEV_FLUSH)
		return BDEV_DONE;
	return bdev_submit(queue->members[index], io);
}

int raid_create_children(struct raid *raid, struct error *error)
{
	static const struct bdev_child_ops ops = { .child_bytes = sizeof(struct bdev_child),
						   .start = start_on_member };
	unsigned count = MIN(raid->member_count * CHILDREN_PER_MEMBER, BUFFER_POOL_MAX_COUNT);

	raid->clears = bdev_children_create(&ops, count, false, error);
	raid->flushes = bdev_children_create(&ops, count, false, error);
	return raid->clears && raid->flushes ? 0 : -ENOMEM;
}

/* ---- The driver's calls ---- */

enum bdev_result raid_submit(void *opaque, struct bdev_io *io)
{
	struct raid_queue *queue = opaque;
	const struct raid *raid = queue->raid;
	uint64_t member_lba;
	unsigned index;

	if (unlikely(io->op > BDEV_WRITE) && io->op != BDEV_QUERY_EXTENT &&
	    io->op != BDEV_COMPARE_AND_WRITE) {
		if (io->op == BDEV_COPY)
			return bdev_done(io, BDEV_UNSUPPORTED);
		return bdev_start_children(io->op == BDEV_FLUSH ? raid->flushes : raid->clears, io,
					   raid->member_count);
	}
	index = locate(raid, io->device_lba, &member_lba);
	return bdev_forward(queue->members[index], io, raid->data_lba + member_lba);
}

void *raid_open_queue(struct bdev *bdev, unsigned reactor, struct error *error)
{
	const struct raid *raid = raid_of(bdev);
	struct raid_queue *queue =
		xalloc(sizeof(*queue) + raid->member_count * sizeof(queue->members[0]));

	queue->raid = raid;
	for (unsigned i = 0; i < raid->member_count; i++)
		queue->members[i] = bdev_channel(raid->members[i].bdev, reactor);
	return queue;
}
