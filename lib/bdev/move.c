/*
 * A move copies in passes, until few chunks are dirty. Then it pauses the source, copies those,
 * flushes, puts the destination in the source's place, stores that, and resumes.
 *
 * Nothing is written between the flush and the end of storing, so both devices are whole meanwhile,
 * and a crash may leave either one named. Before that the source is named, and after it the
 * destination.
 */
#include "vscsi/bdev/move.h"

#include <stdlib.h>

#include "core.h"
#include "move_record.h"
#include "vscsi/bdev/copy.h"
#include "vscsi/bdev/signature.h"
#include "vscsi/sharing.h"
#include "write_tracker.h"

/* How much is left for the pause. It doubles whenever a pass gains little. */
#define FIRST_LEFTOVER_BYTES (4 * MiB)
#define MAX_LEFTOVER_BYTES   (256 * MiB)

/* How long guests wait for the destination in the pause. It doubles whenever that is too short. */
#define FIRST_PATIENCE_NS (500 * NS_PER_MS)
#define MAX_PATIENCE_NS	  (8 * NS_PER_S)

#define RETRY_MS	     100
#define MAX_REFUSED_SWITCHES 100

struct move {
	struct bdev *from, *to;
	uint64_t from_blocks, to_blocks;
	struct bdev_move_hooks hooks;
	struct bdev_holder reader, writer;
	uint64_t id;
	struct job *job;
	struct copy copy;
	struct write_tracker *tracker;
	uint64_t leftover_bytes, patience_ns;
	uint64_t bytes_behind; /* as of the last step */
	unsigned refusals;
	bool switched;

	struct bdev_pause *pause; /* of the source; the watchdog may end it */
	bool watched;
	struct workqueue watchdog;
	struct message watch;
};

static bool stopping;
static struct refcount switches; /* that are made, and not yet stored */

/* ---- Checks ---- */

static int check_health(struct bdev *bdev, struct error *error)
{
	struct bdev_condition condition = bdev_condition(bdev);

	if (condition.state != BDEV_LOST_WRITES && condition.state != BDEV_FAILED)
		return 0;
	return fail(error, EIO, "'%s' is in the state %s. %s", condition.source->name,
		    bdev_state_name(condition.state), condition.reason);
}

static int check_switch(const struct bdev_move_hooks *hooks, struct bdev *from, struct bdev *to,
			struct error *error)
{
	return bdev_check_successor(from, to, error) ?: hooks->check(from, to, error);
}

static int check_still_sound(struct move *move, struct error *error)
{
	enum bdev_status failure = write_tracker_failure(move->tracker);

	if (job_is_cancelled(move->job) || stopping)
		return -ECANCELED;
	if (failure != BDEV_OK)
		return fail(error, EIO, "A write to '%s' failed: %s.", move->to->name,
			    bdev_status_text(failure));
	if (move->from->nblocks != move->from_blocks || move->to->nblocks != move->to_blocks)
		return fail(error, EIO, "One of the devices has grown. Start the move again.");
	return check_health(move->from, error) ?: check_health(move->to, error);
}

/* ---- Copying ---- */

static void begin_step(struct copy *copy, struct block_range range)
{
	struct move *move = container_of(copy, struct move, copy);

	write_tracker_end_copy(move->tracker);
	if (range.lba < move->from_blocks)
		write_tracker_begin_copy(move->tracker, range);
}

static void end_step(struct copy *copy, struct block_range range)
{
	struct move *move = container_of(copy, struct move, copy);
	uint64_t bytes_behind = write_tracker_bytes_behind(move->tracker);

	write_tracker_end_copy(move->tracker);
	job_excuse(move->job, bytes_behind - move->bytes_behind);
	move->bytes_behind = bytes_behind;
}

static int copy_pass(struct move *move, struct error *error)
{
	struct block_range run = NO_BLOCKS;
	int rc = 0;

	while (rc == 0 &&
	       (run = write_tracker_next_dirty(move->tracker, run.lba + run.nblocks)).nblocks)
		rc = copy_range(&move->copy, run, error) ?: check_still_sound(move, error);
	return rc;
}

static int catch_up(struct move *move, struct error *error)
{
	uint64_t total_bytes = move->to_blocks * move->to->block_size, dirty_bytes;
	int rc = 0;

	while (rc == 0 &&
	       (dirty_bytes = write_tracker_dirty_bytes(move->tracker)) > move->leftover_bytes) {
		job_set_progress(move->job, total_bytes - MIN(dirty_bytes, total_bytes),
				 total_bytes);
		rc = copy_pass(move, error);
		if (rc == 0 && write_tracker_dirty_bytes(move->tracker) > dirty_bytes / 2) {
			/* Even write-behind has not been enough. */
			if (move->leftover_bytes > FIRST_LEFTOVER_BYTES)
				job_hurry(move->job);
			move->leftover_bytes = MIN(2 * move->leftover_bytes, MAX_LEFTOVER_BYTES);
			rc = write_tracker_start_write_behind(move->tracker, error);
		}
	}
	return rc;
}

static int flush_destination(struct move *move, struct error *error)
{
	return job_submit_op(move->job, move->to, BDEV_FLUSH, 0, NO_BLOCKS, error);
}

/* ---- The pause ---- */

static void end_pause(struct move *move)
{
	if (move->pause)
		bdev_resume(move->pause);
	move->pause = NULL;
	move->copy.from_is_paused = false;
}

static void watch_pause(struct message *message)
{
	struct move *move = container_of(message, struct move, watch);

	control_lock();
	if (!control_wait_deadline(&move->watched, !move->watched,
				   monotonic_ns() + move->patience_ns)) {
		log_warning("%s: its move lets the VMs go on, as '%s' is slow to answer",
			    bdev_shown_name(move->from), bdev_shown_name(move->to));
		end_pause(move);
		move->patience_ns = MIN(2 * move->patience_ns, MAX_PATIENCE_NS);
	}
	control_unlock();
}

/* Both devices are durably the same if this returns 0 with the pause still on. */
static int pause_and_copy_rest(struct move *move, struct error *error)
{
	int rc;

	move->pause = bdev_pause(move->from);
	move->copy.from_is_paused = true;
	move->watched = true;
	workqueue_post(&move->watchdog, &move->watch, watch_pause);
	control_poll_until(write_tracker_is_idle(move->tracker) || !move->pause);
	rc = copy_pass(move, error) ?: flush_destination(move, error);
	move->watched = false;
	control_wake(&move->watched);
	workqueue_drain(&move->watchdog);
	return rc;
}

/* ---- Switching ---- */

static int mark_incomplete(struct move *move, struct error *error)
{
	return move_record_save(move->to, STALE_INCOMPLETE, move->from->name, error);
}

static int save_configuration(struct move *move, struct error *error)
{
	return move->hooks.save ? move->hooks.save(error) : 0;
}

static int store(struct move *move, struct error *error)
{
	struct bdev *from = move->from, *to = move->to;

	return save_configuration(move, error)
		       ?: move_record_save(from, STALE_MOVED_AWAY, to->name, error)
		       ?: move_record_save(to, NOT_STALE, "", error);
}

/* There is no way back, as a write that has failed may yet have reached the file. */
static void store_until_done(struct move *move)
{
	struct error error;

	if (store(move, &error) == 0)
		return;
	log_error("%s: its VMs wait until its move can be recorded: %s",
		  bdev_shown_name(move->from), error.text);
	do
		control_sleep_ms(RETRY_MS);
	while (store(move, &error));
}

static void release_both(struct move *move)
{
	bdev_release_holder(move->from, &move->reader);
	bdev_release_holder(move->to, &move->writer);
}

/* -EAGAIN if something is in the way for now. */
static int check_ready(struct move *move, struct error *error)
{
	int rc = check_still_sound(move, error);

	if (rc == 0 && move->writer.next)
		rc = fail(error, EBUSY, "'%s' has been taken by %s '%s'.", move->to->name,
			  move->writer.next->kind, move->writer.next->name);
	if (rc == 0 && (check_switch(&move->hooks, move->from, move->to, error) ||
			bdev_check_holders_prepared(move->from, error)))
		rc = -EAGAIN;
	return rc;
}

/* Just after check_ready(). The pauses keep both devices alive. */
static void replace_source(struct move *move)
{
	refcount_get(&switches);
	release_both(move);
	move->switched = true;
	bdev_replace(move->from, move->to, NULL);
	WITHOUT_WAITING(move->hooks.follow(move->from, move->to));
	store_until_done(move);
	refcount_put(&switches);
	bdev_settle_holders(move->to);
	write_tracker_stop(move->tracker);
	move->tracker = NULL;
}

/*
 * A kept configuration decides where the disk is, and any call may save it, so the destination must
 * be usable before that names it. Without one the source's record decides, and the two are never
 * usable together.
 */
static int switch_over(struct move *move, struct error *error)
{
	struct bdev_pause *waiting_room = bdev_pause(move->to);
	int rc = move->hooks.save ? move_record_release(move->to, error) : 0;

	rc = rc ?: check_ready(move, error);
	if (rc == 0)
		replace_source(move);
	else
		rc = mark_incomplete(move, error) ?: rc;
	bdev_resume(waiting_room);
	return rc;
}

/* Whatever can fail or take long is tried here first, while guests run. */
static int prepare_switch(struct move *move, struct error *error)
{
	while (check_switch(&move->hooks, move->from, move->to, error) ||
	       bdev_prepare_holders(move->from, move->to, error)) {
		if (job_is_cancelled(move->job))
			return -ECANCELED;
		if (++move->refusals > MAX_REFUSED_SWITCHES)
			return -EIO;
		control_sleep_ms(RETRY_MS);
	}
	return mark_incomplete(move, error) ?: save_configuration(move, error)
		       ?: flush_destination(move, error);
}

static int try_to_finish(struct move *move, struct error *error)
{
	int rc = catch_up(move, error) ?: prepare_switch(move, error) ?: catch_up(move, error);

	rc = rc ?: pause_and_copy_rest(move, error);
	if (rc == 0)
		rc = move->pause ? switch_over(move, error) : -EAGAIN;
	end_pause(move);
	return rc;
}

void bdev_moves_stop_switching(void)
{
	stopping = true;
	if (refcount_read(&switches))
		log_notice("the exit waits until a move is recorded");
	refcount_drain(&switches);
}

/* ---- The job ---- */

static int begin(struct move *move, struct error *error)
{
	struct bdev *from = move->from, *to = move->to;
	int rc = mark_incomplete(move, error);

	/* A long command that counts on one of these must have ended by the switch. */
	if (rc == 0 && (from->can_write_same || from->compare == BDEV_COMPARE_BY_DEVICE))
		rc = bdev_prepare_holders(from, to, error);
	rc = rc ?: copy_open(&move->copy, move->job, error);
	if (rc == 0)
		move->tracker = write_tracker_start(from, to, error);
	return rc ?: move->tracker ? 0 : -ENOMEM;
}

static int run(struct job *job, void *arg, struct error *error)
{
	struct move *move = arg;
	struct block_range beyond = { move->from_blocks, move->to_blocks - move->from_blocks };
	int rc;

	move->job = job;
	rc = begin(move, error) ?: copy_zeroes(&move->copy, beyond, error);
	if (rc == 0) {
		do
			rc = try_to_finish(move, error);
		while (rc == -EAGAIN);
	}
	copy_close(&move->copy);
	if (move->tracker)
		write_tracker_stop(move->tracker);
	if (!move->switched)
		release_both(move);
	free(move);
	return rc;
}

static void evict_reader(struct bdev_holder *holder)
{
	job_stop(container_of(holder, struct move, reader)->id);
}

static void evict_writer(struct bdev_holder *holder)
{
	job_stop(container_of(holder, struct move, writer)->id);
}

bool bdev_is_moving(const struct bdev *bdev)
{
	for (const struct bdev_holder *holder = bdev->holder; holder; holder = holder->next)
		if (holder->evict == evict_reader || holder->evict == evict_writer)
			return true;
	return false;
}

static int check_request(const struct bdev_move_config *config, struct error *error)
{
	struct bdev *from = config->from, *to = config->to;

	if (bdev_is_moving(from) || bdev_is_moving(to))
		return fail(error, EBUSY, "'%s' is part of a move already. job_get_jobs shows it.",
			    (bdev_is_moving(from) ? from : to)->name);
	if (bdev_is_shared(from) && !config->unshared)
		return fail(
			error, EBUSY,
			"Other hosts can reach '%s', and would go on using the old copy. If none "
			"does or will, give `force`.",
			from->name);
	if (to->read_only)
		return fail(error, EROFS, "'%s' is read-only.", to->name);
	return check_switch(&config->hooks, from, to, error) ?: check_health(from, error)
								?: check_health(to, error);
}

/* It leaves no mark on the destination's storage, as the disk's own users will. */
static int hold_both(struct move *move, struct error *error)
{
	struct bdev_user *user;
	int rc = bdev_hold(move->from, &move->reader, error);

	if (rc)
		return rc;
	user = bdev_hold_alone(move->to, &move->writer, error);
	if (user)
		bdev_release_unfenced(user);
	rc = user ? bdev_hold_to_overwrite(move->to, &move->writer, error) : -EBUSY;
	if (rc)
		bdev_release_holder(move->from, &move->reader);
	return rc;
}

/* A damaged record proves nothing: the device may hold the only copy. */
static bool is_left_by_move(const struct bdev *bdev)
{
	const struct move_record *record = bdev->ephemeral ? NULL : move_record_find(bdev->storage);

	return record &&
	       (record->staleness == STALE_MOVED_AWAY || record->staleness == STALE_INCOMPLETE);
}

static int check_expendable(struct bdev *to, struct error *error)
{
	struct bdev_signature found = { 0 };
	int rc = is_left_by_move(to) ? 0 : bdev_find_signature(to, &found, error);

	if (rc == 0 && found.text[0])
		return fail(error, EEXIST, "'%s' holds %s. To destroy that, give `overwrite`.",
			    bdev_shown_name(to), found.text);
	return rc;
}

static int check_not_deleting(const struct bdev *bdev, struct error *error)
{
	return bdev->core->deleting ? fail(error, ENODEV, "'%s' is being deleted.", bdev->name) : 0;
}

/* These steps wait, and a deletion that begins meanwhile finds no job to stop. */
static int take_devices(struct move *move, bool overwrite, struct error *error)
{
	int rc = hold_both(move, error);

	if (rc)
		return rc;
	rc = overwrite ? 0 : check_expendable(move->to, error);
	rc = rc ?: check_not_deleting(move->from, error) ?: check_not_deleting(move->to, error);
	if (rc)
		release_both(move);
	return rc;
}

/* It is released before the source is replaced. */
static void never_replaced(struct bdev_holder *holder, struct bdev *successor)
{
	abort();
}

int bdev_move_start(const struct bdev_move_config *config, uint64_t *id, struct error *error)
{
	struct bdev *from = config->from, *to = config->to;
	int rc = check_request(config, error);
	struct move *move;

	if (rc)
		return rc;
	move = xalloc(sizeof(*move));
	*move = (struct move){
		.from = from,
		.to = to,
		.from_blocks = from->nblocks,
		.to_blocks = to->nblocks,
		.hooks = config->hooks,
		.reader = { "the move to", to->name, .evict = evict_reader,
			    .replaced = never_replaced, .access = BDEV_LIVE_READER },
		.writer = { "the move of", from->name, .evict = evict_writer },
		.copy = { .from = from,
			  .to = to,
			  .copying = begin_step,
			  .copied = end_step,
			  .ignores_limits = true },
		.leftover_bytes = FIRST_LEFTOVER_BYTES,
		.patience_ns = FIRST_PATIENCE_NS,
	};
	rc = take_devices(move, config->overwrite, error);
	if (rc) {
		free(move);
		return rc;
	}
	*id = move->id = job_start(&(struct job_spec){ .kind = "move",
						       .device = from->name,
						       .destination = to->name,
						       .total_bytes = to->nblocks * to->block_size,
						       .bytes_per_s = config->bytes_per_s,
						       .run = run,
						       .arg = move });
	return 0;
}
