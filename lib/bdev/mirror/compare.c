/*
 * Comparing members, and mending those that differ or cannot be read: resynchronising, scrubbing
 * and repairing. The first member in sync that can read a block is right.
 */
#include <inttypes.h>
#include <stdlib.h>

#include "mirror.h"
#include "vscsi/io_buffer.h"

#define MOST_QUERY_BYTES (64 * MiB)
#define MOST_LOST_BLOCKS 1024 /* that no member can read, before a job gives up */
#define RESYNC_RETRY_NS	 (60 * NS_PER_S)

enum half {
	SOURCE,
	TARGET
};

struct comparison {
	struct mirror *mirror;
	struct job *job;
	struct error *error;
	unsigned also;	   /* slots to mend besides those in sync */
	unsigned suspects; /* rewritten without being read */
	bool only_counts;  /* differences; what cannot be read is still mended */
	uint64_t may_lose; /* so many more blocks that no member can read */
	struct bdev_scrub_report *report;

	struct io_buffer *buffer; /* a half for the source, and one for a target */
	bool buffer_is_late;
};

/* ---- Requests ---- */

static void free_buffer(void *buffer)
{
	io_buffer_close(buffer);
	free(buffer);
}

static void close_buffer(struct comparison *comparison)
{
	if (comparison->buffer_is_late)
		mirror_release_later(comparison->mirror, free_buffer, comparison->buffer);
	else if (comparison->buffer)
		free_buffer(comparison->buffer);
	comparison->buffer = NULL;
	comparison->buffer_is_late = false;
}

static int open_buffer(struct comparison *comparison)
{
	bool dma = comparison->mirror->bdev.wants_dma;
	int rc;

	if (comparison->buffer && !comparison->buffer_is_late)
		return 0;
	close_buffer(comparison);
	comparison->buffer = xalloc(sizeof(*comparison->buffer));
	WITHOUT_CONTROL_LOCK(rc = io_buffer_open(comparison->buffer, 2 * JOB_MAX_STEP_BYTES, dma,
						 comparison->error));
	return rc;
}

static uint8_t *data_of(const struct comparison *comparison, enum half half)
{
	return comparison->buffer->data + half * JOB_MAX_STEP_BYTES;
}

static size_t bytes_of(const struct comparison *comparison, uint64_t nblocks)
{
	return nblocks * comparison->mirror->bdev.block_size;
}

static bool run(struct comparison *comparison, unsigned slot, struct bdev_io *io)
{
	struct mirror *mirror = comparison->mirror;
	struct job_request request = { .io = *io };
	bool late = false;

	if (comparison->buffer_is_late || !(mirror->attached & BIT(slot)))
		return false;
	request.io.lba += mirror_data_lba(mirror);
	member_submit(mirror->slots[slot], comparison->job, &request, 1, &late);
	comparison->buffer_is_late = late && io->data.count;
	io->extent = request.io.extent;
	return request.io.status == BDEV_OK;
}

static bool transfer(struct comparison *comparison, unsigned slot, enum bdev_op op,
		     struct block_range range, size_t offset)
{
	struct bdev_io io = { .op = op, .lba = range.lba, .nblocks = range.nblocks };
	size_t bytes = bytes_of(comparison, range.nblocks);
	struct iovec segment;

	if (op == BDEV_WRITE && is_zero(comparison->buffer->data + offset, bytes)) {
		io.op = BDEV_WRITE_ZEROES;
		io.flags = BDEV_MAY_UNMAP;
	} else {
		io.data = io_buffer_vec(comparison->buffer, &segment, offset, bytes);
	}
	return run(comparison, slot, &io);
}

static bool read_into(struct comparison *comparison, unsigned slot, struct block_range range,
		      enum half half)
{
	return transfer(comparison, slot, BDEV_READ, range, half * JOB_MAX_STEP_BYTES);
}

/* ---- One locked range ---- */

static unsigned slots_of(const struct comparison *comparison)
{
	return (mirror_in_sync(comparison->mirror) | comparison->also) &
	       comparison->mirror->attached;
}

static void drop(struct comparison *comparison, unsigned slot, const char *reason)
{
	if (!comparison->buffer_is_late && comparison->mirror->attached & BIT(slot))
		member_drop(comparison->mirror->slots[slot], reason);
}

static void note_difference(struct bdev_scrub_report *report, struct block_range range)
{
	struct block_range *next = &report->ranges[report->range_count];

	report->differing_blocks += range.nblocks;
	if (report->range_count && next[-1].lba + next[-1].nblocks == range.lba)
		next[-1].nblocks += range.nblocks;
	else if (report->range_count < BDEV_MIRROR_REPORTED_RANGES)
		report->ranges[report->range_count++] = range;
}

static bool block_differs(const struct comparison *comparison, uint64_t index)
{
	size_t offset = bytes_of(comparison, index);

	return memcmp(data_of(comparison, SOURCE) + offset, data_of(comparison, TARGET) + offset,
		      bytes_of(comparison, 1));
}

/* Writes from the first block that differs to the last, so that a thin member stays thin. */
static void mend_differences(struct comparison *comparison, unsigned slot, struct block_range range)
{
	uint64_t first = range.nblocks, end = 0;

	for (uint64_t i = 0; i < range.nblocks; i++) {
		if (!block_differs(comparison, i))
			continue;
		first = MIN(first, i);
		end = i + 1;
		if (comparison->report)
			note_difference(comparison->report,
					(struct block_range){ range.lba + i, 1 });
	}
	if (end && !comparison->only_counts &&
	    !transfer(comparison, slot, BDEV_WRITE,
		      (struct block_range){ range.lba + first, end - first },
		      bytes_of(comparison, first)))
		drop(comparison, slot, "It failed a write of blocks that it lacked.");
}

static void mend_unreadable(struct comparison *comparison, unsigned slot, struct block_range range)
{
	struct mirror *mirror = comparison->mirror;

	if (!transfer(comparison, slot, BDEV_WRITE, range, 0) ||
	    !read_into(comparison, slot, range, TARGET)) {
		drop(comparison, slot, "It failed a read, and writing the blocks did not mend it.");
		return;
	}
	if (comparison->report)
		comparison->report->unreadable_blocks += range.nblocks;
	if (!(mirror->attached & BIT(slot)))
		return;
	mirror->slots[slot]->repaired_blocks += range.nblocks;
	log_warning("%s: '%s' could not read %" PRIu64 " blocks at %" PRIu64 ", and is repaired",
		    mirror->bdev.name, mirror->slots[slot]->bdev->name, range.nblocks, range.lba);
}

static int give_up_on(struct comparison *comparison, struct block_range range)
{
	if (comparison->report)
		comparison->report->unreadable_blocks += range.nblocks;
	log_error("%s: no member can read block %" PRIu64, comparison->mirror->bdev.name,
		  range.lba);
	if (comparison->may_lose < range.nblocks)
		return fail(comparison->error, EIO,
			    "No member that is in sync can read block %" PRIu64
			    ". Restore or overwrite what the guest keeps there.",
			    range.lba);
	comparison->may_lose -= range.nblocks;
	return 0;
}

/* A drive mends a sector only when all of it is written. */
static uint32_t grain_blocks(const struct mirror *mirror)
{
	return MAX(mirror->bdev.physical_block_size, PAGE_BYTES) / mirror->bdev.block_size;
}

static int compare_locked(struct comparison *comparison, struct block_range range, unsigned done);

/* Finds the very blocks that cannot be read, so that no others are overwritten or given up. */
static int compare_halves(struct comparison *comparison, struct block_range range, unsigned done)
{
	uint64_t first = roundup(range.nblocks / 2, grain_blocks(comparison->mirror));

	return compare_locked(comparison, (struct block_range){ range.lba, first }, done)
		       ?: compare_locked(
				  comparison,
				  (struct block_range){ range.lba + first, range.nblocks - first },
				  done);
}

/* `done` are the slots that need no second look. -EAGAIN if a member has hung with the buffer. */
static int compare_locked(struct comparison *comparison, struct block_range range, unsigned done)
{
	bool can_split = range.nblocks > grain_blocks(comparison->mirror);
	unsigned unreadable = comparison->suspects, source = 0;

	FOR_EACH_SLOT(slot, mirror_in_sync(comparison->mirror) & ~unreadable) {
		if (read_into(comparison, slot, range, SOURCE))
			source = BIT(slot);
		else
			unreadable |= BIT(slot);
		if (source || can_split)
			break;
	}
	if (comparison->buffer_is_late)
		return -EAGAIN;
	if (!source)
		return can_split ? compare_halves(comparison, range, done)
				 : give_up_on(comparison, range);
	FOR_EACH_SLOT(slot, slots_of(comparison) & ~source & ~done) {
		if (!(unreadable & BIT(slot)) && read_into(comparison, slot, range, TARGET))
			mend_differences(comparison, slot, range);
		else if (can_split && !(unreadable & BIT(slot)))
			return compare_halves(comparison, range, done);
		else
			mend_unreadable(comparison, slot, range);
		done |= BIT(slot);
	}
	return comparison->buffer_is_late ? -EAGAIN : 0;
}

/* ---- Any range ---- */

/*
 * How many blocks at the start read as zeroes on all, and in `*known` how far the answer holds. It
 * needs no lock: a write meanwhile goes to all.
 */
static uint64_t count_zeroes(struct comparison *comparison, struct block_range range,
			     uint64_t *known)
{
	*known = MIN(range.nblocks, MOST_QUERY_BYTES / bytes_of(comparison, 1));
	FOR_EACH_SLOT(slot, slots_of(comparison)) {
		struct bdev_io io = { .op = BDEV_QUERY_EXTENT,
				      .lba = range.lba,
				      .nblocks = *known };

		if (!run(comparison, slot, &io))
			return 0;
		*known = io.extent.nblocks;
		if (!io.extent.zeroes)
			return 0;
	}
	return *known;
}

static int compare_window(struct comparison *comparison, struct block_range window)
{
	struct range_lock *lock = comparison->mirror->range_lock;
	int rc;

	do {
		rc = open_buffer(comparison) ?: job_lock_range(comparison->job, lock, window);
		if (rc)
			return rc;
		rc = compare_locked(comparison, window, 0);
		range_lock_release(lock);
	} while (rc == -EAGAIN);
	return rc;
}

static int compare_range(struct comparison *comparison, struct block_range rest)
{
	uint64_t known = comparison->suspects ? rest.nblocks : 0;
	int rc = 0;

	while (rc == 0 && rest.nblocks) {
		uint32_t bytes = MIN(mirror_options.window_bytes, job_step_bytes(comparison->job));
		uint32_t grain = grain_blocks(comparison->mirror);
		uint64_t window =
			MIN(rest.nblocks, roundup(bytes / bytes_of(comparison, 1), grain));
		uint64_t zeroes = known ? 0 : count_zeroes(comparison, rest, &known);
		uint64_t step = zeroes >= window
					? zeroes - (zeroes < rest.nblocks) * (zeroes % grain)
					: window;

		if (zeroes < window)
			rc = compare_window(comparison, (struct block_range){ rest.lba, window });
		rest = (struct block_range){ rest.lba + step, rest.nblocks - step };
		known = zeroes ? 0 : known - MIN(known, step);
		job_advance(comparison->job, bytes_of(comparison, step));
		rc = rc
			     ?: job_pace(comparison->job,
					 zeroes < window ? bytes_of(comparison, step) : 0);
	}
	return rc;
}

int mirror_salvage(struct member *target, struct job *job, struct block_range range,
		   struct error *error)
{
	struct comparison comparison = { target->mirror, job, error, .also = BIT(target->slot) };
	int rc = compare_range(&comparison, range);

	close_buffer(&comparison);
	return rc;
}

/* ---- Jobs ---- */

static int end_job(struct comparison *comparison, int rc)
{
	close_buffer(comparison);
	mirror_show_state(comparison->mirror);
	refcount_put(&comparison->mirror->users);
	return rc;
}

static int resync_region(struct comparison *comparison, unsigned region)
{
	struct mirror *mirror = comparison->mirror;
	int rc = 0;

	do {
		regions_remove(&mirror->doubted, region);
		if (mirror->attached != lowest_bit(mirror->attached))
			rc = compare_range(comparison, mirror_region(mirror, region));
	} while (rc == 0 && regions_have(&mirror->doubted, region));
	if (rc == 0)
		regions_remove(&mirror->unsynced, region);
	return rc;
}

/* A region with a block that no member can read stays as it is, for the next attempt. */
int mirror_resync(struct job *job, void *arg, struct error *error)
{
	struct mirror *mirror = arg;
	struct comparison comparison = { mirror, job, error, .also = BIT(MIRROR_SLOTS) - 1 };
	int rc = 0;

	for (unsigned region = 0; (region = regions_next(&mirror->unsynced, region)) < MAX_REGIONS;
	     region++) {
		rc = resync_region(&comparison, region) ?: rc;
		if (rc && rc != -EIO)
			break;
	}
	mirror->resync_job = 0; /* the next is for regions that it has passed */
	mirror->next_resync_ns = rc ? monotonic_ns() + RESYNC_RETRY_NS : 0;
	object_lock(&mirror->lock);
	mirror_take_reports(mirror); /* so that reads spread again */
	object_unlock(&mirror->lock);
	return end_job(&comparison, rc);
}

int mirror_scrub(struct job *job, void *arg, struct error *error)
{
	struct mirror *mirror = arg;
	struct bdev_scrub_report *report = &mirror->scrub;
	struct comparison comparison = { mirror,
					 job,
					 error,
					 .only_counts = !report->repairs,
					 .may_lose = MOST_LOST_BLOCKS,
					 .report = report };
	unsigned slots = mirror_in_sync(mirror);
	int rc = compare_range(&comparison, (struct block_range){ 0, mirror->bdev.nblocks });

	if (rc == 0 && report->repairs && !mirror_flush_members(mirror, slots))
		rc = fail(error, EIO, "The members failed a flush, so repairs may be lost.");
	if (rc == 0 && slots & ~mirror_in_sync(mirror))
		rc = fail(error, EIO, "A member was dropped meanwhile, so not all was compared.");
	if (report->differing_blocks)
		log_error("%s: its members differed in %" PRIu64 " blocks, from block %" PRIu64
			  " on%s",
			  mirror->bdev.name, report->differing_blocks, report->ranges[0].lba,
			  report->repairs ? ", which now have the first member's data" : "");
	report->finished = rc == 0;
	mirror->is_scrubbing = false;
	return end_job(&comparison, rc);
}

int mirror_repair(struct job *job, void *arg, struct error *error)
{
	struct mirror *mirror = arg;
	struct comparison comparison = { mirror, job, error, .only_counts = true,
					 .may_lose = MOST_LOST_BLOCKS };
	uint64_t grain = grain_blocks(mirror), total_bytes = 0;
	int rc = 0;

	while (rc == 0 && mirror->damage_count) {
		struct damage damage = mirror->damages[--mirror->damage_count];
		uint64_t first = damage.range.lba - damage.range.lba % grain;
		uint64_t end = MIN(roundup(damage.range.lba + damage.range.nblocks, grain),
				   mirror->bdev.nblocks);
		uint64_t bytes = bytes_of(&comparison, end - first);

		job_set_progress(job, total_bytes, total_bytes + bytes);
		total_bytes += bytes;
		comparison.suspects = damage.slots & mirror_in_sync(mirror);
		if (comparison.suspects && comparison.suspects != mirror_in_sync(mirror))
			rc = compare_range(&comparison, (struct block_range){ first, end - first });
	}
	mirror->damage_count = 0;
	mirror->repair_job = 0;
	return end_job(&comparison, rc);
}
