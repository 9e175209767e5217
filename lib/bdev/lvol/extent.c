/* Runs of blocks that are alike: in what is allocated, what has changed, or what a layer holds. */
#include "device.h"

#define MOST_LOOKUPS   2048 /* for one answer, as it is found on a reactor */
#define MOST_RUN_BYTES (64 * GiB)

/* Two properties, each with a bit for every subcluster. */
struct traits {
	uint64_t first, second;
};

struct scan {
	const struct layer *top, *floor;
	struct traits (*examine)(const struct scan *scan, struct survey survey, uint32_t index);
	uint64_t lba, most_blocks;
	/* Results. */
	uint32_t nblocks;
	bool first, second;
};

/* On a reactor. */
static void find_run(void *arg)
{
	struct scan *scan = arg;
	const struct lvol_store *store = scan->top->store;
	const struct map *map = &store->map;
	unsigned shift = map->subcluster_shift - __builtin_ctz(store->super.block_size);
	uint64_t end = scan->lba + MIN(scan->most_blocks, MOST_RUN_BYTES / store->super.block_size);
	uint64_t at = scan->lba >> shift, differing = 0;

	for (unsigned lookups = 0; !differing && at << shift < end && lookups < MOST_LOOKUPS;) {
		uint32_t index = at >> map->subclusters_shift;
		unsigned start = at - ((uint64_t)index << map->subclusters_shift);
		struct survey survey = map_survey(scan->top, scan->floor, index);
		struct traits traits = scan->examine(scan, survey, index);

		if (lookups == 0) {
			scan->first = traits.first & BIT(start);
			scan->second = traits.second & BIT(start);
		}
		differing = (traits.first ^ -(uint64_t)scan->first) |
			    (traits.second ^ -(uint64_t)scan->second);
		differing = (differing & map->all_subclusters) >> start;
		at += differing ? (unsigned)__builtin_ctzll(differing)
				: BIT(map->subclusters_shift) - start;
		lookups += survey.layers + 1;
	}
	scan->nblocks = MIN(at << shift, end) - scan->lba;
}

/* ---- QUERY_EXTENT ---- */

/* An inflation or a new parent may have parted the two since they were found comparable. */
static struct traits examine_changes(const struct scan *scan, struct survey survey, uint32_t index)
{
	return (struct traits){ .first = survey.found_floor ? survey.present : UINT64_MAX };
}

static void query_changes(const struct layer *layer, struct bdev_io *io)
{
	struct scan scan = { layer, device_of(io->since)->queues[reactor_self()].layer,
			     examine_changes, .lba = io->device_lba };
	uint64_t since_blocks = io->since->nblocks;

	if (io->device_lba >= since_blocks) {
		io->extent = (struct bdev_extent){ .nblocks = io->nblocks };
		return;
	}
	scan.most_blocks = MIN(io->nblocks, since_blocks - io->device_lba);
	find_run(&scan);
	io->extent = (struct bdev_extent){ .nblocks = scan.nblocks, .unchanged = !scan.first };
}

static struct traits examine_allocation(const struct scan *scan, struct survey survey,
					uint32_t index)
{
	return (struct traits){ survey.data,
				map_external_subclusters(scan->top, index) & ~survey.present };
}

bool extent_query(const struct layer *layer, struct bdev_io *io)
{
	struct scan scan = { layer, NULL, examine_allocation, .lba = io->device_lba,
			     .most_blocks = io->nblocks };
	uint64_t external_end;

	if (io->since) {
		query_changes(layer, io);
		return true;
	}
	find_run(&scan);
	io->extent = (struct bdev_extent){
		.nblocks = scan.nblocks,
		.allocated = scan.first || counter_read(&layer->reserved_clusters),
		.zeroes = !scan.first,
	};
	if (!scan.second)
		return true;
	external_end = layer->external->id.bytes / layer->store->super.block_size;
	if (io->device_lba >= external_end)
		return true;
	io->extent = (struct bdev_extent){ .nblocks = MIN(scan.nblocks, external_end - scan.lba) };
	return false;
}

/* ---- What a volume holds itself ---- */

static struct traits examine_own(const struct scan *scan, struct survey survey, uint32_t index)
{
	return (struct traits){ survey.present, survey.data };
}

struct bdev_extent lvol_own_extent(struct lvol *volume, uint64_t lba)
{
	const struct layer *layer = volume->layer;
	uint64_t nblocks = layer->entry.bytes / volume->store->super.block_size;
	struct scan scan = { layer, layer_visible_parent(layer), examine_own, .lba = lba,
			     .most_blocks = nblocks - lba };

	if (lba >= nblocks)
		return (struct bdev_extent){ 0 };
	reactor_call(volume->store->home.reactor, find_run, &scan);
	return (struct bdev_extent){ .nblocks = scan.nblocks,
				     .allocated = scan.second,
				     .zeroes = scan.first && !scan.second,
				     .unchanged = !scan.first };
}
