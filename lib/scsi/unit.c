/* A logical unit's life, and how reactors learn of its state. */
#include "unit.h"

#include <stdlib.h>

/* Most units never have another. Not const, so that it takes no room in the program's file. */
static struct scsi_state blank_state;

static unsigned gate_for(const struct scsi_nexus *nexus, const struct scsi_state *state)
{
	return scsi_reservation_gate(state, nexus->port->name) |
	       (nexus->attentions ? GATE_ATTENTION : 0) |
	       (state->settings.stopped ? GATE_STOPPED : 0) |
	       (state->settings.write_protect ? GATE_WRITE_PROTECT : 0) |
	       (scsi_is_read_only(nexus) ? GATE_READ_ONLY : 0);
}

void scsi_path_refresh(struct scsi_path *path)
{
	const struct scsi_state *state = path->local->state;

	path->gate = gate_for(path->nexus, state) | (path->local->locked.nblocks ? GATE_LOCKED : 0);
	path->write_flags = state->settings.cache_mode == CACHE_WRITE_THROUGH ? BDEV_FUA : 0;
}

static void refresh_paths(void *arg)
{
	struct scsi_lu *lu = arg;
	struct scsi_local *local = &lu->locals[reactor_self()];
	struct scsi_path *path;

	local->state = lu->state;
	LIST_FOREACH(path, &local->paths, link)
		scsi_path_refresh(path);
}

void scsi_lu_publish(struct scsi_lu *lu)
{
	reactors_call(refresh_paths, lu);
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

void scsi_set_running(struct scsi_nexus *nexus, bool running)
{
	struct scsi_lu *lu = nexus->lu;
	struct error error;

	if (nexus->running == running)
		return;
	nexus->running = running;
	lu->running_count += running ? 1 : -1;
	if (lu->running_count != (running ? 1 : 0))
		return; /* neither the first nor the last */
	if (scsi_state_set_present(lu->bdev->uuid, running, &error) && running)
		log_warning("%s: disk %s: other daemons cannot tell that it is in use. %s",
			    nexus->port->name, lu->bdev->name, error.text);
}

void scsi_lu_reload(struct scsi_lu *lu)
{
	struct scsi_state *state = xalloc(sizeof(*state));

	scsi_state_await_saves();
	if (scsi_state_load(lu->bdev->uuid, state, NULL))
		free(state);
	else
		scsi_lu_set_state(lu, state);
}

static void resized(struct bdev_holder *holder)
{
	struct scsi_lu *lu = container_of(holder, struct scsi_lu, holder);
	struct scsi_nexus *nexus;

	LIST_FOREACH(nexus, &lu->nexuses, lu_link)
		scsi_raise_attention(nexus, CAPACITY_CHANGED);
	scsi_lu_publish(lu);
	LIST_FOREACH(nexus, &lu->nexuses, lu_link)
		if (!nexus->leaving)
			scsi_announce(nexus, SCSI_LUN_RESIZED);
}

static void evict(struct bdev_holder *holder)
{
	struct scsi_lu *lu = container_of(holder, struct scsi_lu, holder);

	lu->references++;
	scsi_remove_everywhere(lu);
	scsi_lu_put(lu);
}

static const struct scsi_state *load_state(const struct bdev *bdev, struct error *error)
{
	struct scsi_state *state = xalloc(sizeof(*state));
	int rc = scsi_state_load(bdev->uuid, state, error);

	if (rc == 0)
		return state;
	free(state);
	return rc == -ENOENT ? &blank_state : NULL;
}

static struct scsi_lu *create(struct bdev *bdev, const struct scsi_identity *identity,
			      struct error *error)
{
	static unsigned created;
	struct scsi_lu *lu = xalloc(sizeof(*lu) + reactor_count() * sizeof(lu->locals[0]));

	lu->bdev = bdev;
	lu->identity = *identity;
	lu->home = created++ % reactor_count();
	lu->holder = (struct bdev_holder){ "the SCSI disk", bdev->name, resized, evict };
	lu->state = load_state(bdev, error);
	if (!lu->state || bdev_hold(bdev, &lu->holder, error)) {
		free_state(lu->state);
		free(lu);
		return NULL;
	}
	STAILQ_INIT(&lu->lock.waiters);
	for (unsigned i = 0; i < reactor_count(); i++)
		lu->locals[i] = (struct scsi_local){ .state = lu->state, .lu = lu };
	return lu;
}

/* NULL if it has none. */
static struct scsi_lu *unit_of(const struct bdev *bdev)
{
	if (!bdev->holder || bdev->holder->evict != evict)
		return NULL;
	return container_of(bdev->holder, struct scsi_lu, holder);
}

struct scsi_lu *scsi_lu_open(struct bdev *bdev, const struct scsi_identity *identity,
			     struct error *error)
{
	struct scsi_lu *lu = unit_of(bdev);

	if (lu && memcmp(&lu->identity, identity, sizeof(*identity)) != 0) {
		error_set(error,
			  "'%s' is already served with another serial number or WWN, and every VM "
			  "must see the same. Give the same ones here.",
			  bdev->name);
		return NULL;
	}
	if (!lu)
		lu = create(bdev, identity, error);
	if (lu)
		lu->references++;
	return lu;
}

void scsi_lu_put(struct scsi_lu *lu)
{
	if (--lu->references)
		return;
	bdev_release(lu->bdev);
	/* The last command may have ended just ahead of the messages that it caused. */
	control_wait_until(strand_is_idle(&lu->strand) && scsi_lock_is_idle(lu));
	free_state(lu->state);
	free(lu);
}
