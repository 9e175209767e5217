/* Ports, and adding and removing their LUNs. */
#include <stdio.h>
#include <stdlib.h>

#include "unit.h"
#include "vscsi/bdev/sequence.h"

struct scsi_port *scsi_port_create(const char *name, scsi_event_fn *on_event, void *arg)
{
	struct scsi_port *port = xalloc(sizeof(*port));

	snprintf(port->name, sizeof(port->name), "%s", name);
	port->on_event = on_event;
	port->arg = arg;
	TAILQ_INIT(&port->nexuses);
	refcount_get(&port->refs);
	return port;
}

static void put_port(struct scsi_port *port)
{
	if (refcount_put(&port->refs))
		free(port);
}

void scsi_port_keep_notes(struct scsi_port *port, scsi_note_fn *note_of)
{
	port->note_of = note_of;
}

const struct scsi_lun_config *scsi_port_next(struct scsi_port *port,
					     const struct scsi_lun_config *previous)
{
	const struct scsi_nexus *next =
		previous ? TAILQ_NEXT(container_of(previous, struct scsi_nexus, config), port_link)
			 : TAILQ_FIRST(&port->nexuses);

	return next ? &next->config : NULL;
}

void scsi_announce(const struct scsi_nexus *nexus, enum scsi_event event)
{
	struct scsi_port *port = nexus->port;

	if (port->on_event)
		port->on_event(port->arg, event, nexus->config.target, nexus->config.lun);
}

/* An initiator that has yet to arrive, as after a restart, will have seen no change. */
static void tell_siblings(const struct scsi_nexus *nexus)
{
	struct scsi_target *target = nexus->port->targets[nexus->config.target];

	if (!target || !nexus->port->connected)
		return;
	for (unsigned lun = 0; lun < target->lun_limit; lun++) {
		struct scsi_nexus *sibling = target->luns[lun];

		if (sibling && sibling != nexus) {
			scsi_raise_attention(sibling, REPORTED_LUNS_CHANGED);
			scsi_lu_publish(sibling->lu);
		}
	}
}

/* ---- Adding ---- */

static int check_address(struct scsi_port *port, const struct scsi_lun_config *config,
			 struct error *error)
{
	const struct scsi_nexus *taken;

	if (config->target >= SCSI_MAX_TARGETS)
		return fail(error, EINVAL, "A target number must be 0 to %d, not %u.",
			    SCSI_MAX_TARGETS - 1, config->target);
	if (config->lun >= SCSI_MAX_LUNS)
		return fail(error, EINVAL, "A LUN must be 0 to %d, not %u.", SCSI_MAX_LUNS - 1,
			    config->lun);
	taken = scsi_find_lun(port->targets[config->target], config->lun);
	if (taken)
		return fail(error, EEXIST,
			    "Target %u, LUN %u of '%s' already serves '%s'. Remove that, or choose "
			    "another number.",
			    config->target, config->lun, port->name, taken->lu->bdev->name);
	return 0;
}

/* A guest would take two disks with one identity for two paths to one disk. */
static int check_distinct(struct scsi_port *port, const struct bdev *bdev,
			  const struct scsi_identity *identity, struct error *error)
{
	const struct scsi_nexus *other;

	TAILQ_FOREACH(other, &port->nexuses, port_link) {
		const struct scsi_lu *lu = other->lu;

		if (lu->bdev == bdev)
			return fail(error, EEXIST,
				    "'%s' is already target %u, LUN %u of '%s'. A controller can "
				    "have a disk only once.",
				    bdev->name, other->config.target, other->config.lun,
				    port->name);
		if (scsi_identities_clash(&lu->identity, identity))
			return fail(error, EEXIST,
				    "'%s' on '%s' already has that serial number or WWN. Choose "
				    "another.",
				    lu->bdev->name, port->name);
	}
	return 0;
}

/* The storage would take the two VMs for one. */
static int check_host_id(const struct scsi_lu *lu, const struct scsi_lun_config *config,
			 struct error *error)
{
	const struct scsi_nexus *other;

	LIST_FOREACH(other, &lu->nexuses, lu_link)
		if (!uuid_is_null(config->host_id) &&
		    uuid_compare(config->host_id, other->config.host_id) == 0)
			return fail(
				error, EEXIST,
				"'%s' already uses '%s' with that hostid. Give each VM its own.",
				other->port->name, lu->bdev->name);
	return 0;
}

static void open_chan(void *arg)
{
	struct scsi_nexus *nexus = arg;
	struct scsi_chan *chan = &nexus->chans[reactor_self()];
	struct bdev *bdev = nexus->lu->bdev;

	chan->block_shift = __builtin_ctz(bdev->block_size);
	chan->pi_type = bdev->pi_type;
	chan->nexus = nexus;
	chan->lu_chan = &nexus->lu->chans[reactor_self()];
	range_tracker_open(&chan->tracker, nexus->lu->lock, scsi_wake_unlocked);
	for (unsigned wait = 0; wait < WAIT_COUNT; wait++)
		TAILQ_INIT(&chan->parked[wait]);
	LIST_INSERT_HEAD(&chan->lu_chan->nexus_chans, chan, link);
	scsi_chan_refresh(chan);
}

static struct scsi_nexus *create_nexus(struct scsi_port *port, struct scsi_lu *lu,
				       const struct scsi_lun_config *config,
				       enum scsi_arrival arrival)
{
	static uint64_t last_id;
	struct scsi_nexus *nexus =
		xalloc(sizeof(*nexus) + reactor_count() * sizeof(nexus->chans[0]));

	nexus->config = *config;
	nexus->config.bdev = lu->bdev; /* it may have been replaced during a wait */
	nexus->config.serial = config->serial ? xstrdup(config->serial) : NULL;
	nexus->config.wwn = config->wwn ? xstrdup(config->wwn) : NULL;
	nexus->port = port;
	nexus->lu = lu;
	nexus->id = ++last_id;
	LIST_INSERT_HEAD(&lu->nexuses, nexus, lu_link);
	reactors_call(open_chan, nexus);
	scsi_set_running(nexus, port->running);
	scsi_set_arrival(nexus, arrival);
	scsi_offload_init(nexus);
	return nexus;
}

static void list_in_order(struct scsi_port *port, struct scsi_nexus *nexus)
{
	struct scsi_nexus *earlier;

	TAILQ_FOREACH_REVERSE(earlier, &port->nexuses, scsi_nexus_list, port_link) {
		if (scsi_address(earlier) < scsi_address(nexus)) {
			TAILQ_INSERT_AFTER(&port->nexuses, earlier, nexus, port_link);
			return;
		}
	}
	TAILQ_INSERT_HEAD(&port->nexuses, nexus, port_link);
}

static void publish(struct scsi_port *port, struct scsi_nexus *nexus)
{
	struct scsi_target *target = port->targets[nexus->config.target];

	if (!target)
		target = xalloc(sizeof(*target));
	target->lun_count++;
	target->lun_limit = MAX(target->lun_limit, nexus->config.lun + 1);
	target->luns[nexus->config.lun] = nexus;
	port->targets[nexus->config.target] = target;
	list_in_order(port, nexus);
	tell_siblings(nexus);
	scsi_announce(nexus, SCSI_LUN_ADDED);
}

static int check_room(struct scsi_port *port, const struct scsi_lun_config *config,
		      const struct scsi_identity *identity, struct error *error)
{
	if (port->deleted)
		return fail(error, ENODEV, "'%s' was deleted while a disk was being added.",
			    port->name);
	return check_address(port, config, error)
		       ?: check_distinct(port, config->bdev, identity, error);
}

/* Anything may have changed during the waits, so the checks come after the last. */
static int add_unit(struct scsi_port *port, struct scsi_lu *lu,
		    const struct scsi_lun_config *config, struct error *error)
{
	enum scsi_arrival arrival = ARRIVAL_DONE;
	bool arrives = port->running;
	int rc;

	if (arrives) {
		scsi_lu_count_running(lu, 1);
		arrival = scsi_lu_arrive(lu, port);
	}
	rc = scsi_lu_check_alive(lu, error);
	rc = rc ?: check_room(port, config, &lu->identity, error);
	rc = rc ?: check_host_id(lu, config, error);
	rc = rc ?: bdev_sequences_reserve(SEQUENCES_PER_CHAN, error);
	if (rc == 0)
		publish(port, create_nexus(port, lu, config, arrival));
	if (arrives)
		scsi_lu_count_running(lu, -1);
	if (rc)
		scsi_lu_put(lu);
	return rc;
}

int scsi_port_add(struct scsi_port *port, const struct scsi_lun_config *config, struct error *error)
{
	struct scsi_identity identity;
	struct scsi_lu *lu;
	int rc = scsi_identity_make(&identity, config, config->bdev->uuid, error)
			 ?: check_room(port, config, &identity, error);

	if (rc)
		return rc;
	refcount_get(&port->refs);
	rc = scsi_lu_open(config->bdev, &identity, &lu, error) ?: add_unit(port, lu, config, error);
	put_port(port);
	return rc;
}

/* ---- Removing: first unpublish all the LUNs, then wait for each one's commands ---- */

static void withdraw(struct scsi_nexus *nexus, struct scsi_nexus_list *withdrawn)
{
	struct scsi_port *port = nexus->port;
	struct scsi_target *target = port->targets[nexus->config.target];

	nexus->leaving = true;
	refcount_get(&port->leaving);
	TAILQ_REMOVE(&port->nexuses, nexus, port_link);
	TAILQ_INSERT_TAIL(withdrawn, nexus, port_link);
	if (--target->lun_count == 0)
		port->targets[nexus->config.target] = NULL;
	target->luns[nexus->config.lun] = NULL;

	/* This visits every reactor, so afterwards none is using the target or the nexus. */
	scsi_abort(nexus->lu, &(struct scsi_selection){ .nexus_id = nexus->id }, SCSI_NO_TARGET);
	if (target->lun_count == 0)
		free(target);
	tell_siblings(nexus);
	scsi_announce(nexus, SCSI_LUN_REMOVED);
}

static void close_chan(void *arg)
{
	struct scsi_nexus *nexus = arg;
	struct scsi_chan *chan = &nexus->chans[reactor_self()];

	range_tracker_close(&chan->tracker);
	LIST_REMOVE(chan, link);
}

static void drain_and_free(struct scsi_nexus_list *withdrawn)
{
	for (struct scsi_nexus *nexus = TAILQ_FIRST(withdrawn), *next; nexus; nexus = next) {
		struct scsi_lu *lu = nexus->lu;

		next = TAILQ_NEXT(nexus, port_link);
		scsi_await_aborted(lu, &(struct scsi_selection){ .nexus_id = nexus->id });
		scsi_offload_leave(nexus);
		refcount_drain(&nexus->offload.refreshes);
		reactors_call(close_chan, nexus);
		bdev_sequences_unreserve(SEQUENCES_PER_CHAN);
		LIST_REMOVE(nexus, lu_link);
		scsi_set_running(nexus, false);
		if (nexus->port->connected)
			scsi_lu_leave(lu, nexus->port);
		refcount_put(&nexus->port->leaving);
		free((void *)nexus->config.serial);
		free((void *)nexus->config.wwn);
		free(nexus);
		scsi_lu_put(lu);
	}
}

int scsi_port_remove(struct scsi_port *port, unsigned target, int lun, struct error *error)
{
	struct scsi_nexus_list withdrawn = TAILQ_HEAD_INITIALIZER(withdrawn);

	for (struct scsi_nexus *nexus = TAILQ_FIRST(&port->nexuses), *next; nexus; nexus = next) {
		next = TAILQ_NEXT(nexus, port_link);
		if (nexus->config.target == target &&
		    (lun == SCSI_ALL_LUNS || nexus->config.lun == (unsigned)lun))
			withdraw(nexus, &withdrawn);
	}
	if (!TAILQ_EMPTY(&withdrawn)) {
		drain_and_free(&withdrawn);
		return 0;
	}
	if (scsi_find_target(port, target))
		return fail(error, ENODEV, "Target %u of '%s' has no LUN %d.", target, port->name,
			    lun);
	return fail(error, ENODEV, "'%s' has no target %u.", port->name, target);
}

void scsi_remove_everywhere(struct scsi_lu *lu)
{
	struct scsi_nexus_list withdrawn = TAILQ_HEAD_INITIALIZER(withdrawn);
	struct scsi_nexus *nexus;

	LIST_FOREACH(nexus, &lu->nexuses, lu_link) {
		if (nexus->leaving)
			continue;
		if (nexus->port->connected)
			log_warning("%s: disk %s " BDEV_GONE_UNDER_VM, nexus->port->name,
				    lu->bdev->name);
		withdraw(nexus, &withdrawn);
	}
	drain_and_free(&withdrawn);
}

void scsi_port_free(struct scsi_port *port)
{
	struct scsi_nexus_list withdrawn = TAILQ_HEAD_INITIALIZER(withdrawn);

	port->deleted = true;
	port->on_event = NULL;
	/* A VM that is still connected outlives the daemon, and keeps its settings. */
	port->connected = false;
	while (!TAILQ_EMPTY(&port->nexuses))
		withdraw(TAILQ_FIRST(&port->nexuses), &withdrawn);
	drain_and_free(&withdrawn);
	refcount_drain(&port->leaving); /* others may be removing some too */
	put_port(port);
}
