/* Opening and closing a logical unit, and publishing its state to the reactors. */
#include "unit.h"

#include <stdlib.h>

#include "cluster.h"
#include "journal.h"

#define RETRY_MS 1000

/* Most units keep this state. Not const, so that it takes no room in the program's file. */
static struct scsi_state blank_state;

static unsigned conditions_for(const struct scsi_nexus *nexus, const struct scsi_state *state)
{
	return scsi_reservation_conditions(state, nexus->port->name) |
	       nexus->lu->storage_conditions | (nexus->lu->stale ? COND_UNSURE : 0) |
	       (nexus->lu->out_of_touch ? COND_OUT_OF_TOUCH : 0) |
	       (nexus->arrival == ARRIVAL_FAILED ? COND_ARRIVING : 0) |
	       (nexus->attentions ? COND_ATTENTION : 0) |
	       (scsi_is_stopped(state, nexus->port->name) ? COND_STOPPED : 0) |
	       (state->settings.write_protect ? COND_WRITE_PROTECT : 0) |
	       (scsi_is_read_only(nexus) ? COND_READ_ONLY : 0);
}

void scsi_chan_refresh(struct scsi_chan *chan)
{
	const struct scsi_state *state = chan->lu_chan->state;

	chan->bdev_chan = bdev_channel(chan->nexus->lu->bdev, reactor_self());
	chan->conditions = conditions_for(chan->nexus, state);
	chan->io_flags = chan->nexus->offload.host << BDEV_HOST_SHIFT;
	chan->write_flags =
		chan->io_flags | (state->settings.cache_mode == CACHE_WRITE_THROUGH ? BDEV_FUA : 0);
}

static void refresh_chans(void *arg)
{
	struct scsi_lu *lu = arg;
	struct scsi_lu_chan *lu_chan = &lu->chans[reactor_self()];
	struct scsi_chan *chan;

	lu_chan->state = lu->state;
	LIST_FOREACH(chan, &lu_chan->nexus_chans, link)
		scsi_chan_refresh(chan);
}

void scsi_lu_publish(struct scsi_lu *lu)
{
	reactors_call(refresh_chans, lu);
}

static void free_state(const struct scsi_state *state)
{
	if (state != &blank_state)
		free((void *)state);
}

void scsi_lu_set_state(struct scsi_lu *lu, struct scsi_state *state)
{
	const struct scsi_state *old = lu->state;

	lu->state = state;
	scsi_lu_publish(lu);
	free_state(old);
}

void scsi_lu_begin_blocking(struct scsi_lu *lu)
{
	object_lock(&lu->file_lock);
	control_unlock();
}

void scsi_lu_end_blocking(struct scsi_lu *lu)
{
	control_lock();
	object_unlock(&lu->file_lock);
}

bool scsi_lu_skips_folder(struct scsi_lu *lu)
{
	if (lu->shared || scsi_state_folder_answers())
		return false;
	if (!lu->skipped_folder)
		log_warning("%s: the state folder does not answer, so the disk goes on without it",
			    lu->bdev->name);
	lu->skipped_folder = true;
	scsi_lu_keep_retrying(lu);
	return true;
}

static void catch_up_with_folder(struct scsi_lu *lu)
{
	lu->skipped_folder = false;
	if (lu->running_count)
		scsi_lu_reload(lu);
	scsi_lu_count_running(lu, 0);
}

static void retry(void *arg)
{
	struct scsi_lu *lu = arg;

	if (lu->storage_conditions)
		scsi_storage_join(lu);
	if (lu->stale)
		scsi_lu_reload(lu);
	if (lu->skipped_folder && scsi_state_folder_answers())
		catch_up_with_folder(lu);
	if (lu->cluster)
		scsi_cluster_catch_up(lu);
	else
		scsi_offload_retry(lu);
}

void scsi_lu_keep_retrying(struct scsi_lu *lu)
{
	if (!lu->retrier && !lu->closing)
		lu->retrier = periodic_start("scsi-retry", RETRY_MS, retry, lu);
}

/* ---- Presence ---- */

const char scsi_departures;

/* On the workqueue, so that a VM can stop while the state folder hangs. */
static void depart(struct message *message)
{
	struct scsi_lu *lu = container_of(message, struct scsi_lu, departure);

	control_lock();
	object_lock(&lu->file_lock);
	if (!lu->running_count && lu->present && !scsi_lu_skips_folder(lu)) {
		WITHOUT_CONTROL_LOCK(scsi_state_set_present(lu->shown.uuid, false, NULL));
		lu->present = false;
	}
	object_unlock(&lu->file_lock);
	/* A VM may have come and gone meanwhile, and be queued to make the unit present again. */
	if (!lu->running_count && object_is_locked(&lu->file_lock)) {
		workqueue_post(&lu->workqueue, &lu->departure, depart);
	} else {
		lu->departing = false;
		control_wake(&scsi_departures);
	}
	control_unlock();
}

void scsi_lu_count_running(struct scsi_lu *lu, int step)
{
	lu->running_count += step;
	if (lu->running_count || lu->departing)
		return;
	lu->departing = true;
	workqueue_post(&lu->workqueue, &lu->departure, depart);
}

void scsi_set_running(struct scsi_nexus *nexus, bool running)
{
	if (nexus->running != running)
		scsi_lu_count_running(nexus->lu, running ? 1 : -1);
	nexus->running = running;
}

void scsi_set_arrival(struct scsi_nexus *nexus, enum scsi_arrival arrival)
{
	if (nexus->arrival == arrival)
		return;
	if (nexus->arrival == ARRIVAL_FAILED)
		log_notice("%s: disk %s: the VM no longer gets BUSY", nexus->port->name,
			   nexus->lu->bdev->name);
	nexus->arrival = arrival;
	scsi_lu_publish(nexus->lu);
	scsi_lu_keep_retrying(nexus->lu);
}

/* ---- Opening and closing ---- */

static void resized(struct bdev_holder *holder)
{
	struct scsi_lu *lu = container_of(holder, struct scsi_lu, holder);
	struct scsi_nexus *nexus;

	lu->shown.nblocks = lu->bdev->nblocks;
	LIST_FOREACH(nexus, &lu->nexuses, lu_link)
		scsi_raise_attention(nexus, CAPACITY_CHANGED);
	scsi_lu_publish(lu);
	LIST_FOREACH(nexus, &lu->nexuses, lu_link)
		if (!nexus->leaving)
			scsi_announce(nexus, SCSI_LUN_RESIZED);
}

static void change_device(struct bdev_holder *holder, struct bdev *successor)
{
	struct scsi_lu *lu = container_of(holder, struct scsi_lu, holder);
	struct scsi_nexus *nexus;

	lu->bdev = successor;
	holder->name = successor->name;
	bdev_user_move(lu->user, successor);
	LIST_FOREACH(nexus, &lu->nexuses, lu_link)
		nexus->config.bdev = successor;
	scsi_lu_publish(lu);
}

void scsi_lu_forbid_moves(struct scsi_lu *lu, int step)
{
	lu->unmovable += step;
	lu->holder.replaced = lu->unmovable ? NULL : change_device;
}

static enum scsi_verdict turn_cache_off(struct scsi_change *change)
{
	struct scsi_settings *settings = &change->state->settings;

	if (settings->cache_mode == CACHE_AS_DEVICE)
		settings->cache_mode = CACHE_WRITE_THROUGH;
	return GOOD;
}

/* A guest that was told of no cache sends no flushes. */
static int prepare_to_move(struct bdev_holder *holder, const struct bdev *old,
			   const struct bdev *successor, struct error *error)
{
	struct scsi_lu *lu = container_of(holder, struct scsi_lu, holder);
	struct scsi_change change = { .edit = turn_cache_off,
				      .initiator = (char[NAME_BYTES]){ "" } };
	int rc = 0;

	if (!lu->usable)
		return fail(error, EAGAIN, "'%s' is being added to a VM, or removed.",
			    holder->name);
	refcount_get(&lu->refs);
	if (successor->write_cache > lu->shown.write_cache && scsi_lu_change(lu, &change) != GOOD)
		rc = fail(error, EIO, "Cannot save the settings of '%s'. Check the state folder.",
			  holder->name);
	else if ((rc = scsi_storage_prepare_move(lu, error)) == 0)
		bdev_promise_less(&lu->shown, old, successor);
	scsi_lu_put(lu);
	return rc;
}

static void moved(struct bdev_holder *holder)
{
	struct scsi_lu *lu = container_of(holder, struct scsi_lu, holder);

	if (!lu->usable)
		return;
	refcount_get(&lu->refs);
	if (lu->shown.compare != lu->bdev->compare)
		lu->shown.compare = lu->bdev->compare;
	scsi_storage_follow(lu);
	scsi_lu_put(lu);
}

static void evict(struct bdev_holder *holder)
{
	struct scsi_lu *lu = container_of(holder, struct scsi_lu, holder);

	control_wake(lu->bdev); /* for scsi_lu_open() */
	if (!lu->usable)
		return; /* the thread that is opening or closing it releases the device */
	refcount_get(&lu->refs);
	scsi_remove_everywhere(lu);
	scsi_lu_put(lu);
}

static struct scsi_lu *create(struct bdev *bdev, const struct scsi_identity *identity,
			      struct error *error)
{
	struct scsi_lu *lu = xalloc(sizeof(*lu) + reactor_count() * sizeof(lu->chans[0]));

	lu->bdev = bdev;
	lu->shown = *bdev;
	lu->identity = *identity;
	lu->holder = (struct bdev_holder){ "the SCSI disk",
					   bdev->name,
					   .resized = resized,
					   .evict = evict,
					   .will_move = prepare_to_move,
					   .moved = moved };
	if (bdev_hold(bdev, &lu->holder, error)) {
		free(lu);
		return NULL;
	}
	lu->state = &blank_state;
	lu->user = bdev_user_create(bdev);
	lu->shared = bdev_user_shares(lu->user);
	lu->lock = range_lock_create();
	for (unsigned i = 0; i < reactor_count(); i++)
		lu->chans[i].state = lu->state;
	return lu;
}

static void destroy(struct scsi_lu *lu)
{
	range_lock_free(lu->lock);
	bdev_release(lu->bdev);
	bdev_user_free(lu->user);
	free_state(lu->state);
	control_wake(lu->bdev);
	free(lu);
}

static void close_unit(struct scsi_lu *lu)
{
	lu->closing = true;
	if (lu->retrier)
		periodic_stop(lu->retrier);
	workqueue_drain(&lu->workqueue);
	scsi_cluster_free(lu->cluster);
	scsi_storage_leave(lu);
	scsi_journal_close(lu);
	destroy(lu);
}

static int load_file(struct scsi_lu *lu, struct error *error)
{
	struct scsi_state *state = xalloc(sizeof(*state));
	int rc;

	scsi_lu_begin_blocking(lu);
	rc = scsi_state_load(lu->shown.uuid, state, error);
	scsi_lu_end_blocking(lu);
	if (rc == 0)
		scsi_lu_set_state(lu, state);
	else
		free(state);
	return rc == -ENOENT ? 0 : rc;
}

/* Nobody else can reach the unit yet, so this needs none of its locks. */
static int load_state(struct scsi_lu *lu, struct error *error)
{
	lu->in_cluster = scsi_cluster_attach(lu);
	return lu->cluster ? scsi_cluster_load(lu->cluster, error) : load_file(lu, error);
}

static int open_anew(struct bdev *bdev, const struct scsi_identity *identity,
		     struct scsi_lu **opened, struct error *error)
{
	struct scsi_lu *lu = create(bdev, identity, error);
	int rc;

	if (!lu)
		return -EBUSY;
	rc = load_state(lu, error);
	if (rc == 0) {
		scsi_lu_begin_blocking(lu);
		scsi_journal_open(lu);
		scsi_lu_end_blocking(lu);
		rc = scsi_storage_open(lu, NULL, error);
	}
	if (rc) {
		close_unit(lu);
		return rc;
	}
	lu->usable = true;
	lu->holder.replaced = change_device;
	refcount_get(&lu->refs);
	control_wake(bdev);
	*opened = lu;
	return 0;
}

/* NULL if it has none. */
static struct scsi_lu *unit_of(const struct bdev *bdev)
{
	if (!bdev->holder || bdev->holder->evict != evict)
		return NULL;
	return container_of(bdev->holder, struct scsi_lu, holder);
}

/* `bdev` may have been freed. */
static int check_listed(const struct bdev *bdev, const char *name, struct error *error)
{
	if (bdev_find(name, NULL) == bdev)
		return 0;
	return fail(error, ENODEV, "'%s' was deleted while it was being added.", name);
}

int scsi_lu_check_alive(const struct scsi_lu *lu, struct error *error)
{
	return check_listed(lu->bdev, lu->bdev->name, error);
}

int scsi_lu_open(struct bdev *bdev, const struct scsi_identity *identity, struct scsi_lu **lu,
		 struct error *error)
{
	char name[NAME_BYTES];

	memcpy(name, bdev->name, NAME_BYTES);
	/* Another thread may be opening or closing its unit. */
	control_wait(bdev,
		     bdev_find(name, NULL) != bdev || !unit_of(bdev) || unit_of(bdev)->usable);
	if (check_listed(bdev, name, error))
		return -ENODEV;
	*lu = unit_of(bdev);
	if (!*lu)
		return open_anew(bdev, identity, lu, error);
	if (memcmp(&(*lu)->identity, identity, sizeof(*identity)) != 0)
		return fail(
			error, EBUSY,
			"'%s' is already served with another serial number or WWN, and every VM "
			"must see the same. Give the same ones here.",
			name);
	refcount_get(&(*lu)->refs);
	return 0;
}

void scsi_lu_put(struct scsi_lu *lu)
{
	if (!refcount_put(&lu->refs))
		return;
	lu->usable = false;
	lu->holder.replaced = NULL;
	close_unit(lu);
}
