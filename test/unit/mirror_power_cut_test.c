/*
 * A mirror against a model, with kills and power cuts among its members' writes. In each episode
 * guests write on both reactors, while members fail, hang, return and are replaced. Each cut is
 * then started with some of the members, and perhaps no state folder. It must either refuse, or
 * have every write that it promised. The next episode goes on from one of those cuts.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "support/mirror_bed.h"
#include "support/unit.h"

#define GUESTS		    4
#define GUEST_BLOCKS	    (BED_BLOCKS / GUESTS)
#define MOST_BLOCKS	    20 /* of a request, so some span regions */
#define CUTS_PER_EPISODE    12
#define QUIET_MOMENT_WEIGHT 15 /* there are few of those, beside all the writes */
#define STEPS		    8
#define REQUESTS_PER_STEP   4

/* Each write has a version, and they only go up. 0 is the zeroes that the mirror began with. */
struct model {
	uint64_t completed[BED_BLOCKS], durable[BED_BLOCKS];
	uint64_t zeroed[BED_BLOCKS]; /* the last that was started and wrote zeroes */
};

struct cut {
	struct bed_image *image;
	struct model model;
};

struct guest {
	struct bdev_io io;
	struct message message;
	struct iovec segment;
	unsigned requests_left;
	uint64_t version;
	uint64_t before[BED_BLOCKS]; /* what had completed when its request began */
	uint64_t data[MOST_BLOCKS][BED_BLOCK / sizeof(uint64_t)];
};

enum weather {
	ONE_IS_SOUND, /* so no guest may see an error */
	ANY_FAILS,
	ANY_HANGS, /* no error either */
	WEATHER_COUNT,
};

/* Under cut_disks_lock(). */
static struct model model;
static uint64_t dice, last_version;
static struct cut cuts[CUTS_PER_EPISODE];
static unsigned cuts_offered, wrong_reads, guest_errors, unsound_disks;
static enum weather weather;
static bool guests_flush, all_fail_writes;

static struct guest guests[GUESTS];
static struct refcount busy_guests;
static unsigned cuts_checked, cuts_refused, degraded_starts;

static uint64_t roll(uint64_t bound)
{
	uint64_t value;

	cut_disks_lock();
	value = cut_random(&dice, bound);
	cut_disks_unlock();
	return value;
}

static bool is_allowed(const uint64_t *block, uint64_t lba, uint64_t least_version)
{
	const size_t words = BED_BLOCK / sizeof(uint64_t);
	bool allowed = is_zero(block, BED_BLOCK) ? model.zeroed[lba] >= least_version
						 : block[0] == lba && block[1] >= least_version &&
							   block[words - 1] == block[1];

	if (!allowed)
		fprintf(stderr, "block %" PRIu64 " has version %" PRIu64 ", not %" PRIu64 "\n", lba,
			block[1], least_version);
	return allowed;
}

/* ---- Cuts ---- */

/* Every moment of an episode is as likely as any other to be among those that are kept. */
static void offer_cut(void)
{
	uint64_t index = cuts_offered < CUTS_PER_EPISODE ? cuts_offered : roll(cuts_offered + 1);
	enum cut_kind kind = roll(3) ? CUT_POWER : CUT_KILL;
	struct cut *cut = &cuts[MIN(index, CUTS_PER_EPISODE - 1)];

	cuts_offered++;
	if (index >= CUTS_PER_EPISODE)
		return;
	if (cut->image)
		bed_free_image(cut->image);
	*cut = (struct cut){ bed_take_image(kind, roll(UINT64_MAX)), model };
	if (kind == CUT_POWER)
		memcpy(cut->model.completed, model.durable, sizeof(model.durable));
}

static void cut_at_write(struct cut_disk *disk, const struct bdev_io *io)
{
	offer_cut();
}

/* ---- Guests ---- */

static void learn(struct guest *guest)
{
	const struct bdev_io *io = &guest->io;

	for (uint64_t lba = 0; io->op == BDEV_FLUSH && lba < BED_BLOCKS; lba++)
		model.durable[lba] = MAX(model.durable[lba], guest->before[lba]);
	for (uint64_t lba = io->lba; lba < io->lba + io->nblocks; lba++) {
		if (io->op == BDEV_READ) {
			wrong_reads +=
				!is_allowed(guest->data[lba - io->lba], lba, guest->before[lba]);
			continue;
		}
		model.completed[lba] = guest->version;
		if (io->flags & BDEV_FUA)
			model.durable[lba] = guest->version;
	}
}

static void send_next(struct message *message);

static void end_request(struct bdev_io *io)
{
	struct guest *guest = container_of(io, struct guest, io);

	cut_disks_lock();
	if (io->status == BDEV_OK)
		learn(guest);
	guest_errors += io->status != BDEV_OK && weather != ANY_FAILS;
	offer_cut();
	cut_disks_unlock();
	if (--guest->requests_left)
		reactor_post(reactor_self(), &guest->message, send_next);
	else
		refcount_put(&busy_guests);
}

static void choose_request(struct guest *guest)
{
	static const uint8_t ops[] = { BDEV_WRITE, BDEV_WRITE, BDEV_WRITE,
				       BDEV_WRITE, BDEV_READ,  BDEV_READ,
				       BDEV_FLUSH, BDEV_UNMAP, BDEV_WRITE_ZEROES };
	struct bdev_io *io = &guest->io;

	*io = (struct bdev_io){ .op = ops[roll(ARRAY_SIZE(ops))], .done = end_request };
	io->op = io->op == BDEV_UNMAP && !bed.bdev->can_unmap ? BDEV_WRITE : io->op;
	io->op = io->op == BDEV_FLUSH && !guests_flush ? BDEV_WRITE : io->op;
	io->flags = io->op == BDEV_WRITE && roll(3) == 0 ? BDEV_FUA : 0;
	io->nblocks = 1 + roll(roll(4) ? 3 : MOST_BLOCKS);
	io->lba = (guest - guests) * GUEST_BLOCKS + roll(GUEST_BLOCKS - io->nblocks + 1);
	if (io->op <= BDEV_WRITE)
		io->data = io_vec_over(&guest->segment, guest->data, io->nblocks * BED_BLOCK);
}

static void send_next(struct message *message)
{
	struct guest *guest = container_of(message, struct guest, message);
	struct bdev_io *io = &guest->io;

	cut_disks_lock();
	choose_request(guest);
	guest->version = ++last_version;
	memcpy(guest->before, model.completed, sizeof(guest->before));
	for (uint32_t i = 0; i < io->nblocks; i++) {
		guest->data[i][0] = io->lba + i;
		guest->data[i][1] = guest->data[i][ARRAY_SIZE(guest->data[i]) - 1] = guest->version;
		if (io->op == BDEV_UNMAP || io->op == BDEV_WRITE_ZEROES)
			model.zeroed[io->lba + i] = guest->version;
	}
	cut_disks_unlock();
	if (bdev_submit(bdev_channel(bed.bdev, reactor_self()), io) == BDEV_DONE)
		end_request(io);
}

static void start_guests(void)
{
	for (unsigned i = 0; i < GUESTS; i++) {
		guests[i].requests_left = REQUESTS_PER_STEP;
		refcount_get(&busy_guests);
		reactor_post(i % 2, &guests[i].message, send_next);
	}
}

/* ---- Trouble, which may strike at any request ---- */

static enum bdev_status strike(struct cut_disk *disk, const struct bdev_io *io)
{
	static const unsigned lasting[] = { 0, 0, CUT_ALL_OPS, BIT(BDEV_FLUSH), BIT(BDEV_READ) };
	static const unsigned hanging[] = { 0, 0, CUT_ALL_OPS,
					    BIT(BDEV_UNMAP) | BIT(BDEV_WRITE_ZEROES) };

	if (all_fail_writes && io->op == BDEV_WRITE && io->device_lba >= bed_offset(0) / BED_BLOCK)
		return BDEV_IO_ERROR;
	if (!(unsound_disks & BIT(disk->bdev.name[0] - 'a')) || roll(30))
		return BDEV_OK;
	if (weather == ANY_HANGS) {
		disk->hanging_ops |= hanging[roll(ARRAY_SIZE(hanging))];
		return BDEV_OK;
	}
	disk->failing_ops = lasting[roll(ARRAY_SIZE(lasting))];
	return BDEV_IO_ERROR;
}

static void end_hangs(void *unused)
{
	for (unsigned i = 0; i < bed.count; i++)
		bed.disks[i]->hanging_ops = 0;
}

static void set_weather(enum weather chosen, unsigned unsound)
{
	cut_disks_lock();
	weather = chosen;
	unsound_disks = unsound;
	for (unsigned i = 0; i < bed.count; i++)
		bed.disks[i]->failing_ops = bed.disks[i]->hanging_ops = 0;
	cut_disks_unlock();
	bed_set_timeout(chosen == ANY_HANGS ? 2 : 10 * BDEV_MIRROR_TIMEOUT_MS);
}

/* What an operator, or the mirror's own upkeep, might do next. Any of it may fail. */
static void meddle(void)
{
	unsigned index = roll(bed.count);
	struct cut_disk *disk = bed.disks[index];
	uint64_t choice = roll(12);

	if (choice < 3) {
		bed_clean();
	} else if (choice == 3) {
		bed_await_jobs();
	} else if (choice == 4 && unsound_disks & BIT(index)) {
		bdev_mirror_remove(bed.bdev, disk->bdev.name, NULL);
	} else if (choice == 5) {
		bdev_mirror_scrub(bed.bdev, roll(2), &(uint64_t){ 0 }, NULL);
	} else {
		disk->failing_ops = 0;
		bdev_mirror_add(bed.bdev, &disk->bdev, BDEV_MIRROR_IF_FORMER, &bed.error);
	}
}

/* ---- Starting from a cut ---- */

static bool has_record(const struct bed_image *image)
{
	static struct mirror_record record;

	return image->files[0].bytes > 0 && mirror_record_decode(image->files[0].content, &record,
								 &(unsigned){ 0 }) == RECORD_FOUND;
}

static bool start_from(const struct cut *cut)
{
	unsigned all = BIT(bed.count) - 1, present = roll(2) ? all : 1 + roll(all);
	bool loses_folder = roll(bed.labelled ? 4 : 30) == 0;

	bed_load_image(cut->image);
	if (loses_folder)
		bed_lose_folder();
	cut_disks_lock();
	model = cut->model;
	cut_disks_unlock();
	if (bed_start(present, false)) {
		degraded_starts += present != all;
		return true;
	}
	if (present == all && !loses_folder && has_record(cut->image)) {
		fprintf(stderr, "%s\n", bed.error.text);
		CU_FAIL("it refused to start with all of its members and its state folder");
	}
	return false;
}

static void read_all(uint64_t data[BED_BLOCKS][BED_BLOCK / sizeof(uint64_t)])
{
	struct iovec segment;
	struct bdev_io io = { .op = BDEV_READ,
			      .nblocks = BED_BLOCKS,
			      .data = io_vec_over(&segment, data, BED_BYTES) };

	WITHOUT_CONTROL_LOCK(bdev_submit_and_wait(bed.bdev, &io));
	CU_ASSERT(io.status == BDEV_OK);
}

/* A cut may have torn the first label that a new member was given. */
static void take_all_back(void)
{
	for (unsigned i = 0; i < bed.count; i++)
		if (bed_add(i, BDEV_MIRROR_IF_FORMER) == -EINVAL)
			CU_ASSERT(bed_add(i, BDEV_MIRROR_OVERWRITE) == 0);
	bed_await_jobs();
	for (unsigned i = 0; i < bed.count; i++)
		CU_ASSERT(bed_member(i).state == BDEV_MEMBER_IN_SYNC);
}

static bool check_cut(const struct cut *cut)
{
	static uint64_t first[BED_BLOCKS][BED_BLOCK / sizeof(uint64_t)];
	static uint8_t later[BED_BYTES];

	cuts_checked++;
	if (!start_from(cut)) {
		cuts_refused++;
		return false;
	}
	read_all(first);
	for (uint64_t lba = 0; lba < BED_BLOCKS; lba++)
		wrong_reads += !is_allowed(first[lba], lba, model.completed[lba]);
	take_all_back();
	cut_disk_peek(bed.disks[0], bed_offset(0), later, BED_BYTES);
	CU_ASSERT(bed_disks_agree(BIT(bed.count) - 1) && !memcmp(first, later, BED_BYTES));
	bed_stop();
	return true;
}

/* ---- Episodes ---- */

static void set_hooks(bool on)
{
	for (unsigned i = 0; i < bed.count; i++) {
		bed.disks[i]->on_write = on ? cut_at_write : NULL;
		bed.disks[i]->fault = on ? strike : NULL;
	}
}

static void choose_weather(void)
{
	enum weather chosen = roll(WEATHER_COUNT);
	unsigned sound = roll(bed.count);

	while (bed_member(sound).state != BDEV_MEMBER_IN_SYNC)
		sound = roll(bed.count);
	set_weather(chosen, (BIT(bed.count) - 1) & ~(chosen == ONE_IS_SOUND ? BIT(sound) : 0));
}

/* Guests are quiet in some steps, since much happens only to regions that are idle. */
static void take_step(void)
{
	cut_disks_lock();
	guests_flush = roll(3) == 0;
	all_fail_writes = weather == ANY_FAILS && roll(6) == 0;
	cut_disks_unlock();
	if (roll(3))
		start_guests();
	meddle();
	refcount_drain(&busy_guests);

	cut_disks_lock();
	all_fail_writes = false;
	cut_disks_unlock();
	meddle();
	cut_disks_lock();
	for (unsigned i = 0; i < QUIET_MOMENT_WEIGHT; i++)
		offer_cut();
	cut_disks_unlock();
}

static void run_episode(const struct cut *origin)
{
	struct periodic *healer = periodic_start("healer", 15, end_hangs, NULL);

	set_hooks(true);
	while (!start_from(origin))
		;
	choose_weather();
	/* In some episodes regions are marked in groups, as in a burst. */
	mirror_of(bed.bdev)->burst_end_ns = NO_DEADLINE;
	mirror_of(bed.bdev)->burst_regions = roll(4) ? 0 : MAX_REGIONS;
	for (unsigned step = 0; step < STEPS; step++)
		take_step();
	bed_stop();
	periodic_stop(healer);
	set_weather(ONE_IS_SOUND, 0);
	set_hooks(false);
}

/* Takes the next origin from among the cuts that have started. */
static void check_cuts(struct cut *origin)
{
	for (unsigned i = 0; i < MIN(cuts_offered, CUTS_PER_EPISODE); i++) {
		if (check_cut(&cuts[i]) && (i == 0 || roll(3) == 0)) {
			bed_free_image(origin->image);
			*origin = cuts[i];
		} else {
			bed_free_image(cuts[i].image);
		}
		cuts[i].image = NULL;
	}
	cuts_offered = 0;
}

static void run_model(unsigned members, bool labelled, struct cut_disk_options options)
{
	unsigned wanted = getenv("VSCSI_SOAK") ? 25000 : 500;
	struct cut origin = { 0 };

	options.seed = dice = unit_random(UINT64_MAX);
	cuts_checked = cuts_refused = degraded_starts = wrong_reads = guest_errors = 0;
	bed_open(members, labelled, options);
	bed_stop();
	origin.image = bed_take_image(CUT_POWER, 0);
	while (cuts_checked < wanted && !wrong_reads && !CU_get_number_of_failures()) {
		run_episode(&origin);
		check_cuts(&origin);
	}
	printf("%u cuts: %u refused, %u degraded starts\n", cuts_checked, cuts_refused,
	       degraded_starts);
	CU_ASSERT(wrong_reads == 0 && guest_errors == 0);
	CU_ASSERT(cuts_refused > 0 && cuts_refused < cuts_checked / 2 && degraded_starts > 0);
	bed_free_image(origin.image);
	bed_close();
}

static void two_members(void)
{
	run_model(2, true,
		  (struct cut_disk_options){ .max_delay_passes = 3, .unmap = CUT_UNMAP_ZEROES });
}

static void three_members(void)
{
	run_model(3, true,
		  (struct cut_disk_options){ .max_delay_passes = 6, .unmap = CUT_UNMAP_ZEROES });
}

static void members_that_answer_at_once_and_cannot_zero(void)
{
	run_model(2, true,
		  (struct cut_disk_options){ .completes_inline = true, .no_write_zeroes = true });
}

static void members_without_labels(void)
{
	run_model(2, false,
		  (struct cut_disk_options){ .max_delay_passes = 3, .unmap = CUT_UNMAP_ZEROES });
}

int main(void)
{
	log_set_level(LOG_LEVEL_ERROR);
	return unit_main("mirror_power_cut",
			 (CU_TestInfo[]){
				 TEST(two_members),
				 TEST(three_members),
				 TEST(members_that_answer_at_once_and_cannot_zero),
				 TEST(members_without_labels),
				 CU_TEST_INFO_NULL,
			 });
}
