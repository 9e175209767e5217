/*
 * A model test of volume stores under kills and power cuts.
 *
 * In each round, both reactors run random requests while one random change is made to the volumes.
 * At every write to the device, the test takes an image of what a kill or a power cut would leave.
 * It then opens each image, and compares every sector of every volume with what the requests so far
 * allow. In some, one metadata block is damaged. In others, both copies of a map sector are, and a
 * volume may be withheld instead. Recovery is cut too. Now and then the test goes on from a
 * recovered image. VSCSI_CUTS sets the number of cuts; VSCSI_SOAK=1 makes a million.
 */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/lvol/format.h"
#include "support/lvol_rig.h"
#include "support/unit.h"

#define CLUSTER_BYTES  (16 * KiB)
#define MOST_BYTES     (8 * CLUSTER_BYTES) /* of a volume */
#define MOST_SECTORS   (MOST_BYTES / CUT_SECTOR)
#define EXTERNAL_BYTES (3 * CLUSTER_BYTES + 4 * KiB)
#define MOST_VOLUMES   7
#define LANES	       5 /* of requests that run one after another */
#define LANE_REQUESTS  3
#define MOST_HISTORY   48
#define MOST_CUTS      1024 /* in one round */
#define ROUNDS	       24   /* on one store */
#define NEVER	       UINT64_MAX

/* A request that changed a volume, or may have. */
struct event {
	uint32_t first, end, stamp; /* sectors */
	uint64_t issued, ended;
	uint64_t certain, durable; /* from when it survives a kill, and a power cut */
};

/* A volume, until it is deleted or reverted. */
struct model {
	bool in_use;
	char name[LVOL_NAME_BYTES];
	struct lvol *volume; /* NULL if it could not be made */
	uuid_t uuid;
	bool snapshot;
	uint64_t bytes, earlier_bytes;	/* the second, before this round */
	bool born, dies;		/* in this round's change */
	const struct model *taken_of;	/* if it was born as a snapshot */
	uint32_t content[MOST_SECTORS]; /* before the events */
	unsigned event_count;
	struct event events[MOST_HISTORY + LANES * LANE_REQUESTS];
};

/* What could be seen by someone who looked between two times. */
struct view {
	uint64_t from, until;
	bool lost_power;
};

struct cut {
	struct cut_image *image;
	struct view view;
};

struct cuts {
	unsigned count;
	struct cut list[MOST_CUTS];
};

static struct {
	struct cut_disk *disk, *spare, *external;
	struct lvol_store *store;
	struct superblock super;
	bool is_tight; /* the store fills up */
	struct model models[MOST_VOLUMES + 3];
	uint64_t change_began, change_ended;
	bool change_failed, is_revert;
	bool had_faults;  /* in this round, so one copy of a block may be damaged already */
	bool lost_sector; /* in the image that is being checked */
	struct cuts cuts, recovery_cuts;
	uint32_t stamps, names;
	uint64_t hook_random;
	_Atomic unsigned fault_odds;
	uint64_t checked_cuts;
} run;

/* NOLINTBEGIN(bugprone-macro-parentheses): the argument is declared */
#define MODEL_FOREACH(model)                                                                       \
	for (struct model *model = run.models; model < run.models + ARRAY_SIZE(run.models);        \
	     model++)                                                                              \
		if (model->in_use)
/* NOLINTEND(bugprone-macro-parentheses) */

/* ---- What a sector may hold ---- */

static bool covers(const struct event *event, uint32_t sector)
{
	return sector >= event->first && sector < event->end;
}

static bool is_overwritten(const struct model *model, uint32_t sector, uint64_t ended,
			   struct view view)
{
	for (const struct event *later = model->events; later < model->events + model->event_count;
	     later++)
		if (covers(later, sector) && later->issued > ended &&
		    (view.lost_power ? later->durable : later->certain) < view.from)
			return true;
	return false;
}

static bool may_hold(const struct model *model, uint32_t sector, uint32_t stamp, struct view view)
{
	if (stamp == model->content[sector] && !is_overwritten(model, sector, 0, view))
		return true;
	for (const struct event *event = model->events; event < model->events + model->event_count;
	     event++)
		if (covers(event, sector) && event->stamp == stamp && event->issued < view.until &&
		    !is_overwritten(model, sector, event->ended, view))
			return true;
	return false;
}

/* Returns the first sector that is wrong, or -1. */
static int find_wrong_sector(const struct model *model, const uint8_t *data, uint64_t offset,
			     uint64_t bytes, struct view view)
{
	for (uint64_t at = 0; at < bytes; at += CUT_SECTOR)
		if (!may_hold(model, (offset + at) / CUT_SECTOR, stamp_of(data + at, offset + at),
			      view))
			return (offset + at) / CUT_SECTOR;
	return -1;
}

static void require_content(const struct model *model, const uint8_t *data, uint64_t offset,
			    uint64_t bytes, struct view view)
{
	int sector = find_wrong_sector(model, data, offset, bytes, view);
	uint64_t at = (uint64_t)sector * CUT_SECTOR;

	if (sector < 0)
		return;
	fprintf(stderr, "%s, a %s%s:\n", model->name, model->snapshot ? "snapshot" : "volume",
		run.lost_sector ? ", with a map sector lost" : "");
	fprintf(stderr,
		"Sector %d has stamp %u, and had %u; seen at %" PRIu64 "-%" PRIu64 "%s; change at "
		"%" PRIu64 "-%" PRIu64 "\n",
		sector, stamp_of(data + at - offset, at), model->content[sector], view.from,
		view.until, view.lost_power ? " after a power cut" : "", run.change_began,
		run.change_ended);
	for (const struct event *event = model->events; event < model->events + model->event_count;
	     event++)
		if (covers(event, sector))
			fprintf(stderr,
				"  stamp %u at %" PRIu64 "-%" PRIu64 ", durable at %" PRIu64 "\n",
				event->stamp, event->issued, event->ended, event->durable);
	abort();
}

static void set_content(struct model *model, const uint8_t *data)
{
	memset(model->content, 0, sizeof(model->content));
	for (uint64_t at = 0; at < model->bytes; at += CUT_SECTOR)
		model->content[at / CUT_SECTOR] = stamp_of(data + at, at);
	model->event_count = 0;
}

static void bind_model(struct model *model, struct lvol *volume)
{
	model->volume = volume;
	if (!volume)
		return;
	uuid_copy(model->uuid, rig_info(volume).uuid);
	snprintf(model->name, sizeof(model->name), "%s", rig_info(volume).name);
}

/* Checks the content against `source`, and then takes it as the only one that is allowed. */
static void pin_content(struct model *model, const struct model *source, uint64_t from)
{
	uint8_t *data = rig_read(rig_bdev(model->volume), 0, model->bytes);

	require_content(source, data, 0, model->bytes, (struct view){ from, rig_clock++, false });
	set_content(model, data);
	free(data);
}

/* ---- Cutting ---- */

static void take_cut(struct cut_disk *disk, const struct bdev_io *io)
{
	struct cuts *cuts = disk->context;
	bool lost_power = cut_random(&run.hook_random, 4) != 0;
	uint64_t now = rig_clock++;

	if (!cuts || cuts->count == MOST_CUTS)
		return;
	cuts->list[cuts->count++] = (struct cut){
		cut_disk_image(disk, lost_power ? CUT_POWER : CUT_KILL,
			       cut_random(&run.hook_random, UINT32_MAX)),
		{ now, now, lost_power },
	};
}

static void collect_cuts(struct cut_disk *disk, struct cuts *cuts)
{
	cut_disks_lock();
	disk->context = cuts;
	cut_disks_unlock();
}

static enum bdev_status inject_fault(struct cut_disk *disk, const struct bdev_io *io)
{
	unsigned odds = run.fault_odds;

	return odds && cut_random(&run.hook_random, odds) == 0 ? BDEV_IO_ERROR : BDEV_OK;
}

static void damage_one_block(struct cut_disk *disk)
{
	uint32_t block = unit_random(run.super.catalog_blocks + 3);
	unsigned copy = unit_random(COPIES);
	uint64_t offset = block < run.super.catalog_blocks + 2
				  ? format_block_offset(&run.super, block, copy)
				  : copy * LVOL_SECOND_SUPERBLOCK_AT;
	uint8_t noise[BLOCK_BYTES] = { 0 };

	if (unit_random(2))
		unit_random_fill(noise, 64);
	if (unit_random(3))
		cut_disk_poke(disk, offset, noise, unit_random(2) ? sizeof(noise) : 64);
	else
		cut_disk_spoil(disk, offset / disk->bdev.block_size);
}

static void lose_map_sector(struct cut_disk *disk)
{
	uint32_t block = run.super.catalog_blocks + (unit_random(8) == 0);
	uint64_t within = (uint64_t)unit_random(3) * SECTOR_BYTES;

	for (unsigned copy = 0; copy < COPIES; copy++)
		cut_disk_poke(disk, format_block_offset(&run.super, block, copy) + within,
			      "lost: ", 6);
}

/* ---- Checking a recovered store ---- */

static bool change_may_be_made(struct view view)
{
	return view.until > run.change_began;
}

static bool change_may_be_missing(struct view view)
{
	return view.from < run.change_ended || run.change_failed;
}

static bool may_exist(const struct model *model, struct view view)
{
	return model->born ? change_may_be_made(view) : !model->dies || change_may_be_missing(view);
}

static bool must_exist(const struct model *model, struct view view)
{
	if (model->born)
		return !change_may_be_missing(view);
	return !model->dies || run.is_revert || !change_may_be_made(view);
}

static bool has_possible_size(const struct model *model, uint64_t bytes, struct view view)
{
	return (bytes == model->bytes && (model->bytes == model->earlier_bytes || model->born ||
					  change_may_be_made(view))) ||
	       (bytes == model->earlier_bytes && change_may_be_missing(view));
}

/* A revert leaves two models with one name, and the volume must be wholly like one of them. */
static struct model *check_volume(struct lvol_info info, const uint8_t *data, struct view view)
{
	struct model *found = NULL;

	MODEL_FOREACH(model)
		if (strcmp(model->name, info.name) == 0 && may_exist(model, view) &&
		    has_possible_size(model, info.bytes, view) &&
		    (!found || find_wrong_sector(model, data, 0, info.bytes, view) < 0))
			found = model;
	MUST(!found || found->snapshot != info.snapshot);
	MUST(found->volume && uuid_compare(found->uuid, info.uuid));
	if (found->taken_of && change_may_be_missing(view))
		require_content(found->taken_of, data, 0, info.bytes,
				(struct view){ run.change_began, view.until, view.lost_power });
	else
		require_content(found, data, 0, info.bytes, view);
	return found;
}

static void check_existence(struct lvol_store *store, struct view view)
{
	unsigned snapshots = 0, found_snapshots = 0;

	MODEL_FOREACH(model) {
		bool found = lvol_find(store, model->name);

		MUST(must_exist(model, view) && !found);
		snapshots += model->taken_of != NULL;
		found_snapshots += model->taken_of && found;
	}
	MUST(found_snapshots != 0 && found_snapshots != snapshots);
}

/* With `adopted`, also fills in a model of each volume as it is. */
static void check_store(struct lvol_store *store, struct view view, struct model *adopted)
{
	struct rig_io reads[ARRAY_SIZE(run.models)];
	unsigned count = 0;

	check_existence(store, view);
	for (struct lvol *volume = NULL; (volume = lvol_next(store, volume));) {
		if (run.lost_sector && rig_info(volume).fault)
			continue;
		MUST(count == ARRAY_SIZE(reads));
		rig_io_prepare(&reads[count], rig_bdev(volume), BDEV_READ, 0,
			       rig_info(volume).bytes, 0);
		rig_io_start(&reads[count++], 0);
	}
	for (unsigned i = 0; i < count; i++) {
		struct lvol *volume = lvol_of_bdev(reads[i].bdev);
		struct lvol_info info = rig_info(volume);

		MUST(rig_io_wait(&reads[i]));
		check_volume(info, reads[i].segment.iov_base, view);
		if (adopted) {
			adopted[i] = (struct model){ .in_use = true,
						     .snapshot = info.snapshot,
						     .bytes = info.bytes };
			bind_model(&adopted[i], volume);
			set_content(&adopted[i], reads[i].segment.iov_base);
		}
		rig_io_finish(&reads[i]);
	}
}

static struct lvol_store *recover(struct cut cut)
{
	struct lvol_store *store;

	cut_disk_load(run.spare, cut.image);
	if (run.lost_sector)
		lose_map_sector(run.spare);
	else if (!run.had_faults && unit_random(4) == 0)
		damage_one_block(run.spare);
	store = rig_open_store(&run.spare->bdev);
	MUST(lvol_store_attach_external(store, &run.external->bdev, &rig_error));
	run.checked_cuts++;
	return store;
}

static void check_cut(struct cut cut)
{
	struct lvol_store *store;

	run.lost_sector = unit_random(6) == 0;
	store = recover(cut);
	check_store(store, cut.view, NULL);
	lvol_store_close(store);
	run.lost_sector = false;
}

static void check_cut_with_its_recovery(struct cut cut)
{
	struct lvol_store *store;

	cut_disk_load(run.spare, cut.image);
	collect_cuts(run.spare, &run.recovery_cuts);
	store = rig_open_store(&run.spare->bdev);
	MUST(lvol_store_attach_external(store, &run.external->bdev, &rig_error));
	lvol_store_await_reclaim(store, NO_DEADLINE);
	check_store(store, cut.view, NULL);
	lvol_store_close(store);
	collect_cuts(run.spare, NULL);
	while (run.recovery_cuts.count) {
		struct cut second = run.recovery_cuts.list[--run.recovery_cuts.count];

		cut.view.lost_power |= second.view.lost_power;
		check_cut((struct cut){ second.image, cut.view });
	}
}

static void go_on_from(struct cut cut)
{
	struct model *adopted = xalloc(sizeof(run.models));

	lvol_store_close(run.store);
	run.store = recover(cut);
	check_store(run.store, cut.view, adopted);
	lvol_store_await_reclaim(run.store, NO_DEADLINE);
	memcpy(run.models, adopted, sizeof(run.models));
	RTE_SWAP(run.disk, run.spare);
	free(adopted);
}

static void check_cuts(void)
{
	bool goes_on_from_one = run.cuts.count && (run.had_faults || unit_random(4) == 0);
	unsigned kept = goes_on_from_one ? unit_random(run.cuts.count) : MOST_CUTS;

	/* The recovered volumes need their UUIDs. */
	for (struct lvol *volume = NULL; (volume = lvol_next(run.store, volume));)
		bdev_delete(rig_bdev(volume));
	for (unsigned i = 0; i < run.cuts.count; i++) {
		if (i != kept && unit_random(24) == 0)
			check_cut_with_its_recovery(run.cuts.list[i]);
		else if (i != kept)
			check_cut(run.cuts.list[i]);
	}
	if (goes_on_from_one)
		go_on_from(run.cuts.list[kept]);
	lvol_store_publish(run.store);
	run.cuts.count = 0;
}

/* ---- Requests ---- */

struct round {
	struct rig_io requests[LANES * LANE_REQUESTS];
	struct model *targets[LANES * LANE_REQUESTS];
	uint32_t stamps[LANES * LANE_REQUESTS];
	unsigned count;
};

static bool is_any(const struct model *model)
{
	return true;
}

static bool is_volume(const struct model *model)
{
	return !model->snapshot;
}

static bool is_snapshot(const struct model *model)
{
	return model->snapshot;
}

/* Of those that this round neither makes nor deletes. NULL if there is none. */
static struct model *choose(bool (*wanted)(const struct model *model))
{
	struct model *chosen = NULL;
	unsigned seen = 0;

	MODEL_FOREACH(model)
		if (!model->born && !model->dies && wanted(model) && unit_random(++seen) == 0)
			chosen = model;
	return chosen;
}

static void plan_request(struct round *round, struct model *model)
{
	static const enum bdev_op ops[] = { BDEV_WRITE, BDEV_WRITE, BDEV_WRITE,	       BDEV_WRITE,
					    BDEV_READ,	BDEV_READ,  BDEV_WRITE_ZEROES, BDEV_UNMAP,
					    BDEV_UNMAP, BDEV_FLUSH };
	enum bdev_op op = model->snapshot ? BDEV_READ : ops[unit_random(ARRAY_SIZE(ops))];
	uint64_t units[] = { run.super.block_size, 4 * KiB, CLUSTER_BYTES };
	uint64_t unit = units[unit_random(ARRAY_SIZE(units))];
	uint64_t offset = unit * unit_random(howmany(model->earlier_bytes, unit));
	uint64_t bytes = unit * (1 + unit_random(unit_random(4) ? 2 : 10));
	struct rig_io *request = &round->requests[round->count];

	round->targets[round->count] = model;
	round->stamps[round->count] = op == BDEV_WRITE ? ++run.stamps : 0;
	rig_io_prepare(request, rig_bdev(model->volume), op, offset,
		       MIN(bytes, model->earlier_bytes - offset), round->stamps[round->count++]);
	if (op == BDEV_WRITE && unit_random(6) == 0)
		request->io.flags |= BDEV_FUA;
	if (op == BDEV_WRITE_ZEROES && unit_random(3))
		request->io.flags |= BDEV_MAY_UNMAP;
}

/* Often all go to one volume, so that they race. */
static void start_requests(struct round *round)
{
	struct model *favourite = unit_random(2) ? choose(is_volume) : NULL;

	if (!choose(is_any))
		return;
	for (unsigned i = 0; i < ARRAY_SIZE(round->requests); i++)
		plan_request(round, favourite && unit_random(4) ? favourite : choose(is_any));
	for (unsigned i = 0; i < round->count; i++)
		if ((i + 1) % LANE_REQUESTS)
			round->requests[i].then = &round->requests[i + 1];
	for (unsigned lane = 0; lane < LANES; lane++)
		rig_io_start(&round->requests[(size_t)lane * LANE_REQUESTS],
			     lane % reactor_count());
}

static uint64_t offset_of(const struct rig_io *request)
{
	return request->io.lba * run.super.block_size;
}

static void add_event(struct model *model, const struct rig_io *request, uint32_t stamp)
{
	const struct bdev_io *io = &request->io;
	/* In a full store, an UNMAP may leave blocks as they are. */
	bool is_certain = io->status == BDEV_OK && !(io->op == BDEV_UNMAP && run.is_tight);
	bool is_durable = is_certain && (io->flags & BDEV_FUA || !run.disk->bdev.write_cache);

	model->events[model->event_count++] = (struct event){
		.first = offset_of(request) / CUT_SECTOR,
		.end = (io->lba + io->nblocks) * run.super.block_size / CUT_SECTOR,
		.stamp = stamp,
		.issued = request->issued,
		.ended = request->ended,
		.certain = is_certain ? request->ended : NEVER,
		.durable = is_durable ? request->ended : NEVER,
	};
}

static void note_flush(struct model *model, const struct rig_io *flush)
{
	for (struct event *event = model->events; event < model->events + model->event_count;
	     event++)
		if (event->certain < flush->issued)
			event->durable = MIN(event->durable, flush->ended);
}

static void finish_requests(struct round *round)
{
	for (unsigned i = 0; i < round->count; i++) {
		const struct rig_io *request = &round->requests[i];
		enum bdev_status status = rig_io_wait(&round->requests[i]);

		MUST(status != BDEV_OK && !(status == BDEV_NO_SPACE && run.is_tight) &&
		     !(status == BDEV_IO_ERROR && run.had_faults));
		if (request->io.op != BDEV_READ && request->io.op != BDEV_FLUSH)
			add_event(round->targets[i], request, round->stamps[i]);
	}
	for (unsigned i = 0; i < round->count; i++) {
		struct rig_io *request = &round->requests[i];

		if (request->io.status == BDEV_OK && request->io.op == BDEV_FLUSH)
			note_flush(round->targets[i], request);
		if (request->io.status == BDEV_OK && request->io.op == BDEV_READ)
			require_content(round->targets[i], request->segment.iov_base,
					offset_of(request), request->io.data.bytes,
					(struct view){ request->issued, request->ended, false });
		rig_io_finish(request);
	}
}

/* ---- Changes. Each is planned before the requests are, and made while they run. ---- */

struct plan {
	int (*make)(struct plan *plan);
	struct model *subjects[2], *results[2];
	unsigned count;
};

static struct model *add_model(uint64_t bytes, const struct model *like)
{
	struct model *model = run.models;

	while (model->in_use)
		model++;
	*model = (struct model){
		.in_use = true, .born = true, .bytes = bytes, .earlier_bytes = bytes
	};
	snprintf(model->name, sizeof(model->name), "v%u", run.names++);
	if (like)
		memcpy(model->content, like->content, sizeof(model->content));
	return model;
}

static uint64_t random_size(uint64_t least)
{
	return least +
	       run.super.block_size * unit_random((MOST_BYTES - least) / run.super.block_size + 1);
}

static int create(struct plan *plan)
{
	struct lvol_config config = { plan->results[0]->name, plan->results[0]->bytes,
				      .thin = unit_random(3), .clear_method = unit_random(4) };

	return !lvol_create(run.store, &config, &rig_error);
}

static int clone_external(struct plan *plan)
{
	return !lvol_clone_external(run.store, &run.external->bdev, plan->results[0]->name,
				    &rig_error);
}

static int clone_snapshot(struct plan *plan)
{
	return !lvol_clone(plan->subjects[0]->volume, plan->results[0]->name, &rig_error);
}

static int snapshot(struct plan *plan)
{
	struct lvol *volumes[2], *snapshots[2];
	const char *names[2];

	for (unsigned i = 0; i < plan->count; i++) {
		volumes[i] = plan->subjects[i]->volume;
		names[i] = plan->results[i]->name;
	}
	return lvol_snapshot(volumes, names, plan->count, snapshots, &rig_error);
}

static int delete_volume(struct plan *plan)
{
	return lvol_delete(plan->subjects[0]->volume, &rig_error);
}

static int revert(struct plan *plan)
{
	return lvol_revert(plan->subjects[0]->volume, plan->subjects[1]->volume, &rig_error);
}

static int resize(struct plan *plan)
{
	return lvol_resize(plan->subjects[0]->volume, plan->subjects[0]->bytes, &rig_error);
}

static int inflate(struct plan *plan)
{
	struct lvol_info info = rig_info(plan->subjects[0]->volume);
	bool has_parent = info.parent || info.external;

	return rig_inflate(plan->subjects[0]->volume,
			   has_parent && unit_random(3) ? LVOL_DECOUPLE : LVOL_INFLATE);
}

static struct plan plan_external_clone(void)
{
	struct model *model = add_model(EXTERNAL_BYTES, NULL);

	for (uint64_t at = 0; at < EXTERNAL_BYTES; at += CUT_SECTOR)
		model->content[at / CUT_SECTOR] = at / CLUSTER_BYTES == 1 ? 0 : 1;
	return (struct plan){ clone_external, .results = { model } };
}

static struct plan plan_snapshot(struct model *first, struct model *second)
{
	struct plan plan = { snapshot, { first, second }, .count = 1 + (first != second) };

	for (unsigned i = 0; i < plan.count; i++) {
		plan.results[i] = add_model(plan.subjects[i]->bytes, NULL);
		plan.results[i]->snapshot = true;
		plan.results[i]->taken_of = plan.subjects[i];
	}
	return plan;
}

static struct plan plan_revert(struct model *volume, struct model *target)
{
	struct model *result = add_model(MAX(volume->bytes, target->bytes), target);

	bind_model(result, volume->volume);
	volume->dies = run.is_revert = true;
	return (struct plan){ revert, { volume, target }, .results = { result } };
}

static struct plan plan_change(void)
{
	struct model *volume = choose(is_volume), *any = choose(is_any),
		     *frozen = choose(is_snapshot);
	unsigned count = 0, choice = unit_random(16);

	MODEL_FOREACH(model)
		count++;
	if (count >= MOST_VOLUMES || (count > 2 && choice < 3)) {
		struct model *victim = frozen && unit_random(3) ? frozen : any;

		victim->dies = true;
		return (struct plan){ delete_volume, .subjects = { victim } };
	}
	if (volume && choice < 8)
		return plan_snapshot(volume, choose(is_volume));
	if (frozen && choice < 10)
		return (struct plan){ clone_snapshot,
				      { frozen },
				      .results = { add_model(frozen->bytes, frozen) } };
	if (volume && frozen && choice == 10)
		return plan_revert(volume, frozen);
	if (volume && choice == 11) {
		volume->bytes = random_size(volume->bytes);
		return (struct plan){ resize, .subjects = { volume } };
	}
	if (any && choice < 14)
		return (struct plan){ inflate, .subjects = { any } };
	if (unit_random(2))
		return plan_external_clone();
	return (struct plan){ create, .results = { add_model(random_size(4 * KiB), NULL) } };
}

/* ---- Rounds ---- */

static void bind_results(const struct plan *plan)
{
	for (unsigned i = 0; i < ARRAY_SIZE(plan->results) && plan->results[i]; i++) {
		struct model *model = plan->results[i];

		bind_model(model, lvol_find(run.store, model->name));
		if (model->taken_of && model->volume)
			pin_content(model, model->taken_of, run.change_began);
	}
}

/* Brings the models to the state after the change, unless they come from a recovered store. */
static void begin_round(void)
{
	MODEL_FOREACH(model) {
		model->in_use = run.change_failed ? !model->born : !model->dies;
		if (!model->in_use)
			continue;
		model->born = model->dies = false;
		model->taken_of = NULL;
		model->bytes = model->earlier_bytes = rig_info(model->volume).bytes;
		if (model->event_count >= MOST_HISTORY) {
			MUST(bdev_flush(rig_bdev(model->volume)));
			pin_content(model, model, rig_clock++);
		}
	}
	run.is_revert = false;
	run.had_faults = unit_random(6) == 0;
}

static void play_round(void)
{
	struct round round = { 0 };
	struct plan plan;

	begin_round();
	plan = plan_change();
	collect_cuts(run.disk, &run.cuts);
	run.fault_odds = run.had_faults ? 2 + unit_random(12) : 0;
	start_requests(&round);
	run.change_began = rig_clock++;
	run.change_failed = plan.make(&plan) != 0;
	run.change_ended = rig_clock++;
	MUST(run.change_failed && !run.had_faults && !(run.is_tight && rig_error.errnum == ENOSPC));
	finish_requests(&round);
	run.fault_odds = 0;
	bind_results(&plan);
	lvol_store_await_reclaim(run.store, NO_DEADLINE);
	cut_disks_lock();
	take_cut(run.disk, NULL);
	collect_cuts(run.disk, NULL);
	cut_disks_unlock();
	check_cuts();
}

static struct cut_disk *create_disk(const char *name, struct cut_disk_options options)
{
	struct cut_disk *disk = cut_disk_create(name, &options);

	disk->on_write = take_cut;
	disk->fault = inject_fault;
	return disk;
}

static void set_up(void)
{
	struct cut_disk_options options = { .block_size = unit_random(3) ? 512 : 4096,
					    .seed = unit_random(UINT32_MAX),
					    .max_delay_passes = unit_random(3) * unit_random(8),
					    .completes_inline = unit_random(8) == 0,
					    .no_write_cache = unit_random(8) == 0,
					    .no_write_zeroes = unit_random(4) == 0,
					    .unmap = unit_random(3) };
	alignas(uint64_t) uint8_t image[EXTERNAL_BYTES];

	run.is_tight = unit_random(3) == 0;
	run.hook_random = unit_random(UINT32_MAX);
	run.stamps = 1;
	options.nblocks = (run.is_tight ? 28 : 200) * CLUSTER_BYTES / options.block_size;
	run.disk = create_disk("first", options);
	run.spare = create_disk("second", options);
	run.disk->bdev.rotational = run.spare->bdev.rotational = unit_random(4) == 0;
	run.external = cut_disk_create(
		"image", &(struct cut_disk_options){ .nblocks = EXTERNAL_BYTES / CUT_SECTOR,
						     .max_delay_passes = 4 });
	stamp_fill(image, 0, sizeof(image), 1);
	memset(image + CLUSTER_BYTES, 0, CLUSTER_BYTES);
	cut_disk_poke(run.external, 0, image, sizeof(image));
	run.store = rig_create_store(&run.disk->bdev, CLUSTER_BYTES);
	cut_disk_peek(run.disk, 0, &run.super, sizeof(run.super));
}

/* No crash may have leaked space. */
static void tear_down(void)
{
	struct lvol_store_info info;
	struct lvol *volume;

	while ((volume = lvol_next(run.store, NULL)))
		MUST(lvol_delete(volume, &rig_error));
	info = rig_store_info(run.store);
	CU_ASSERT_EQUAL(info.free_clusters, info.total_clusters);
	CU_ASSERT_EQUAL(info.volumes, 0);
	bdev_delete_all();
	memset(run.models, 0, sizeof(run.models));
}

static void test_every_promise_holds_at_every_cut(void)
{
	const char *count = getenv("VSCSI_CUTS") ?: getenv("VSCSI_SOAK") ? "1000000" : "3000";
	uint64_t wanted = strtoull(count, NULL, 0);

	log_set_level(LOG_LEVEL_ERROR);
	while (run.checked_cuts < wanted) {
		set_up();
		for (unsigned i = 0; i < ROUNDS && run.checked_cuts < wanted; i++)
			play_round();
		tear_down();
	}
	printf("%" PRIu64 " cuts ... ", run.checked_cuts);
}

int main(void)
{
	CU_TestInfo tests[] = { TEST(test_every_promise_holds_at_every_cut), CU_TEST_INFO_NULL };

	return unit_main("lvol_crash", tests);
}
