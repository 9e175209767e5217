/*
 * A VM's standing with storage that keeps reservations itself: the host that it goes as, and its
 * unit attentions. A VM goes as the daemon, which never registers, until it registers.
 */
#include <stdlib.h>

#include "reservations.h"

/* A host that connects later is told so, and then looks again. */
#define REFRESH_PATIENCE_NS NS_PER_S

_Static_assert(BDEV_MAX_REGISTRANTS <= MAX_REGISTRANTS && UUID_STR_LEN <= NAME_BYTES,
	       "a report fits a state");

static const struct bdev_host_ops *ops_of(const struct scsi_nexus *nexus)
{
	return bdev_host_ops(nexus->lu->bdev);
}

/* Such storage could not make other hosts obey them. */
bool scsi_has_local_fences(const struct bdev *bdev)
{
	return !bdev_host_ops(bdev);
}

/* Registrations that a disk had when it was moved to such storage stay with the daemon. */
bool scsi_is_offloaded(const struct scsi_lu *lu, const struct scsi_state *state)
{
	return bdev_host_ops(lu->bdev) && !state->registrant_count;
}

bool scsi_offload_begin(struct scsi_nexus *nexus)
{
	object_lock(&nexus->offload.lock);
	scsi_lu_forbid_moves(nexus->lu, 1);
	return ops_of(nexus);
}

void scsi_offload_end(struct scsi_nexus *nexus)
{
	scsi_lu_forbid_moves(nexus->lu, -1);
	object_unlock(&nexus->offload.lock);
}

/* ---- The state ---- */

static void convert(const struct bdev_reservation_report *report, struct scsi_state *state)
{
	memset(state, 0, sizeof(*state));
	state->generation = report->generation;
	state->type = report->type;
	state->survives_reboot = report->persists;
	state->registrant_count = report->count;
	for (unsigned i = 0; i < report->count; i++) {
		const struct bdev_registrant *registrant = &report->registrants[i];

		state->registrants[i].key = registrant->key;
		uuid_unparse_lower(registrant->host_id, state->registrants[i].initiator);
		if (registrant->holds && report->type && !all_are_holders(report->type))
			uuid_unparse_lower(registrant->host_id, state->holder);
	}
}

int scsi_offload_read(struct scsi_nexus *nexus, uint64_t patience_ns, struct scsi_state *state,
		      struct error *error)
{
	struct scsi_offload *offload = &nexus->offload;
	struct bdev_reservation_report report;
	const struct scsi_registrant *own;
	bool knew_key = offload->knows_key;
	int rc;

	offload->notices |= offload->new_notices;
	offload->new_notices = 0;
	offload->knows_key = true; /* unless the VM starts anew during the wait */
	rc = ops_of(nexus)->report(nexus->lu->bdev, offload->host, patience_ns, &report, error);
	if (rc) {
		offload->knows_key &= knew_key;
		return rc;
	}
	convert(&report, state);
	own = scsi_find_registrant(state, offload->name);
	if (!own || !knew_key)
		offload->key = own ? own->key : 0;
	return 0;
}

/* ---- Unit attentions ---- */

void scsi_offload_remember(struct scsi_nexus *nexus, const struct scsi_state *state)
{
	struct scsi_offload *offload = &nexus->offload;

	offload->registered = scsi_find_registrant(state, offload->name);
	offload->type = state->type;
	offload->generation = state->generation;
}

/* Without a notice, the state must do: a VM that preempts others mostly stays registered. */
static bool was_cleared(const struct scsi_offload *offload, const struct scsi_state *state)
{
	return offload->notices & BDEV_NOTICE_CLEARED ||
	       (!(offload->notices & BDEV_NOTICE_PREEMPTED) && !state->registrant_count);
}

/*
 * Notices are lost while a path is down, and some targets send more than SCSI does. So the states
 * decide, and a notice adds only what they cannot show: a release with a new reservation after it.
 */
static enum scsi_verdict find_attention(struct scsi_offload *offload,
					const struct scsi_state *state)
{
	bool was_told = offload->notices & BDEV_NOTICE_RELEASED,
	     is_old_news = offload->awaits_notice;

	offload->awaits_notice &= !was_told;
	if (!offload->registered)
		return GOOD;
	if (!scsi_find_registrant(state, offload->name))
		return was_cleared(offload, state) ? RESERVATIONS_PREEMPTED
						   : REGISTRATIONS_PREEMPTED;
	if (admits_registrants(offload->type) && state->type != offload->type) {
		offload->awaits_notice = !was_told;
		return RESERVATIONS_RELEASED;
	}
	return was_told && !is_old_news &&
			       (state->type != offload->type || !state->type ||
				state->generation == offload->generation)
		       ? RESERVATIONS_RELEASED
		       : GOOD;
}

bool scsi_offload_announce(struct scsi_nexus *nexus, const struct scsi_state *state)
{
	enum scsi_verdict attention = find_attention(&nexus->offload, state);

	nexus->offload.notices = 0;
	scsi_offload_remember(nexus, state);
	if (attention == GOOD)
		return false;
	scsi_raise_attention(nexus, attention);
	scsi_lu_publish(nexus->lu);
	/*
	 * It may have been a PREEMPT AND ABORT, and the target cannot abort what still waits here.
	 */
	if (attention == REGISTRATIONS_PREEMPTED)
		scsi_abort(
			nexus->lu,
			&(struct scsi_selection){ .nexus_id = nexus->id, .skip_workqueue = true },
			SCSI_ABORTED);
	return true;
}

/* ---- Hosts ---- */

static void refresh(struct message *message);

static void on_change(void *arg, unsigned notices)
{
	struct scsi_nexus *nexus = arg;
	struct scsi_offload *offload = &nexus->offload;

	offload->new_notices |= notices;
	if (offload->refresh_posted)
		return;
	offload->refresh_posted = true;
	refcount_get(&offload->refreshes);
	workqueue_post(&nexus->lu->workqueue, &offload->refresh, refresh);
}

static int open_host(struct scsi_nexus *nexus, struct error *error)
{
	struct bdev_host_config config = { .name = nexus->port->name,
					   .changed = on_change,
					   .arg = nexus };
	int host;

	uuid_copy(config.id, nexus->config.host_id);
	host = ops_of(nexus)->open(nexus->lu->bdev, &config, error);
	if (host < 0)
		return host;
	nexus->offload.host = host;
	scsi_lu_forbid_moves(nexus->lu, 1);
	scsi_lu_publish(nexus->lu);
	return 0;
}

/* A preemption would not abort the requests of its former host, nor its next flush cover them. */
static void leave_host(struct scsi_nexus *nexus, unsigned host)
{
	struct scsi_selection which = {
		.nexus_id = nexus->id, .skip_workqueue = true, .by_host = true, .host = host
	};

	control_poll_until(!scsi_has_commands(nexus->lu, &which));
	if (bdev_flush(nexus->lu->bdev) != BDEV_OK)
		log_error(
			"%s: disk %s: a flush has failed, so its latest writes may not be durable",
			nexus->port->name, nexus->lu->bdev->name);
}

int scsi_offload_use_own_host(struct scsi_nexus *nexus, struct error *error)
{
	int rc;

	nexus->offload.is_guess = false;
	if (nexus->offload.host)
		return 0;
	rc = open_host(nexus, error);
	if (rc == 0)
		leave_host(nexus, 0);
	return rc;
}

static void close_host(struct scsi_nexus *nexus)
{
	struct scsi_offload *offload = &nexus->offload;
	unsigned host = offload->host;

	if (!host)
		return;
	offload->host = 0;
	scsi_lu_publish(nexus->lu);
	leave_host(nexus, host);
	ops_of(nexus)->close(nexus->lu->bdev, host);
	scsi_lu_forbid_moves(nexus->lu, -1);
	offload->registered = offload->awaits_notice = offload->is_guess = false;
	offload->notices = offload->new_notices = 0;
}

static bool may_be_registered(const struct scsi_nexus *nexus)
{
	return nexus->offload.name[0] && !nexus->offload.host &&
	       scsi_is_offloaded(nexus->lu, nexus->lu->state);
}

/* Its own host is right in any case, and is closed again if it turns out not to be registered. */
static enum scsi_arrival assume_registered(struct scsi_nexus *nexus)
{
	struct error error;
	int rc = open_host(nexus, &error);

	if (rc && nexus->arrival != ARRIVAL_FAILED)
		log_error("%s: disk %s: the VM gets BUSY until its reservations can follow it. %s",
			  nexus->port->name, nexus->lu->bdev->name, error.text);
	nexus->offload.is_guess = rc == 0 && !nexus->offload.registered;
	return rc ? ARRIVAL_FAILED : ARRIVAL_DONE;
}

/* Between scsi_offload_begin() and scsi_offload_end(). */
static enum scsi_arrival arrive(struct scsi_nexus *nexus)
{
	struct scsi_state state;
	int rc;

	if (!may_be_registered(nexus))
		return ARRIVAL_DONE;
	rc = scsi_offload_read(nexus, 0, &state, NULL);
	if (rc == 0)
		scsi_offload_remember(nexus, &state);
	return rc || nexus->offload.registered ? assume_registered(nexus) : ARRIVAL_DONE;
}

static void refresh(struct message *message)
{
	struct scsi_nexus *nexus = container_of(message, struct scsi_nexus, offload.refresh);
	struct scsi_offload *offload = &nexus->offload;
	struct scsi_state state;

	control_lock();
	scsi_offload_begin(nexus);
	offload->refresh_posted = false;
	if (nexus->arrival != ARRIVAL_DONE)
		scsi_set_arrival(nexus, arrive(nexus));
	if (offload->host && scsi_offload_read(nexus, REFRESH_PATIENCE_NS, &state, NULL) == 0) {
		scsi_offload_announce(nexus, &state);
		if (offload->is_guess && !offload->registered)
			close_host(nexus);
		offload->is_guess = false;
	}
	scsi_offload_end(nexus);
	refcount_put(&offload->refreshes);
	control_unlock();
}

/* ---- The VM comes and goes ---- */

void scsi_offload_init(struct scsi_nexus *nexus)
{
	if (!uuid_is_null(nexus->config.host_id))
		uuid_unparse_lower(nexus->config.host_id, nexus->offload.name);
	if (nexus->running && may_be_registered(nexus))
		scsi_set_arrival(nexus, assume_registered(nexus));
}

void scsi_offload_arrive(struct scsi_nexus *nexus)
{
	nexus->offload.knows_key = false; /* it may have run on another host */
	if (!may_be_registered(nexus))
		return;
	scsi_offload_begin(nexus);
	scsi_set_arrival(nexus, arrive(nexus));
	scsi_offload_end(nexus);
}

void scsi_offload_retry(struct scsi_lu *lu)
{
	struct scsi_nexus *nexus;

	LIST_FOREACH(nexus, &lu->nexuses, lu_link)
		if (nexus->arrival != ARRIVAL_DONE && !nexus->leaving)
			on_change(nexus, 0);
}

void scsi_offload_leave(struct scsi_nexus *nexus)
{
	if (!nexus->offload.name[0])
		return;
	scsi_offload_begin(nexus);
	close_host(nexus);
	scsi_set_arrival(nexus, ARRIVAL_DONE);
	scsi_offload_end(nexus);
}
