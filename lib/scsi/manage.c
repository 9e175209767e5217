/* Task management, and what happens when an initiator connects, migrates or disconnects. */
#include "command.h"

#define DEPARTURE_PATIENCE_NS NS_PER_S

/* ---- Visiting every unit of a port, though each visit may wait ---- */

struct visit {
	struct scsi_port *port;
	struct scsi_lu *lu;
	uint64_t nexus_id;
	struct scsi_nexus *nexus; /* it may be freed during the first wait */
};

static void visit_nexus(struct scsi_nexus *nexus, void (*run)(const struct visit *visit))
{
	struct visit visit = { nexus->port, nexus->lu, nexus->id, nexus };

	refcount_get(&visit.lu->refs);
	run(&visit);
	scsi_lu_put(visit.lu);
}

static void visit_target(struct scsi_port *port, unsigned target,
			 void (*run)(const struct visit *visit))
{
	for (unsigned lun = 0; port->targets[target] && lun < port->targets[target]->lun_limit;
	     lun++)
		if (port->targets[target]->luns[lun])
			visit_nexus(port->targets[target]->luns[lun], run);
}

static void visit_port(struct scsi_port *port, void (*run)(const struct visit *visit))
{
	for (unsigned target = 0; target < SCSI_MAX_TARGETS; target++)
		visit_target(port, target, run);
}

/* Most resets and departures change nothing, and then do not need the state folder. */
static void change_if_needed(struct scsi_lu *lu, const struct scsi_port *port,
			     enum scsi_verdict (*edit)(struct scsi_change *))
{
	struct scsi_state trial = *lu->state;
	struct scsi_change change = { .edit = edit, .initiator = port->name, .state = &trial };

	edit(&change);
	if (memcmp(&trial, lu->state, sizeof(trial)) != 0)
		scsi_lu_change(lu, &change);
}

static bool has_settings(const struct scsi_state *state)
{
	return !is_zero(&state->settings, sizeof(state->settings)) || scsi_stopped_count(state);
}

static bool has_state(const struct scsi_state *state)
{
	return state->registrant_count || state->reserver[0] || has_settings(state);
}

/* The cache stays off if it was: a guest that has stopped flushing would not start again. */
static void clear_settings(struct scsi_state *state)
{
	state->settings = (struct scsi_settings){ .cache_mode = state->settings.cache_mode };
	memset(state->stopped_for, 0, sizeof(state->stopped_for));
}

static enum scsi_verdict drop_own(struct scsi_change *change)
{
	scsi_forget_stop(change->state, change->initiator);
	return scsi_release_own(change);
}

/* ---- The initiator comes and goes ---- */

/* After a migration, this keeps the source daemon from clearing the VM's settings. */
static enum scsi_verdict take_over(struct scsi_change *change)
{
	if (has_settings(change->state) || !strcmp(change->state->reserver, change->initiator))
		uuid_copy(change->state->server, scsi_this_server());
	return GOOD;
}

enum scsi_arrival scsi_lu_arrive(struct scsi_lu *lu, const struct scsi_port *port)
{
	if (lu->cluster)
		return scsi_cluster_arrive(lu, port->name);
	if (has_state(lu->state) || !scsi_lu_skips_folder(lu))
		scsi_lu_change(lu, &(struct scsi_change){ .edit = take_over,
							  .initiator = port->name,
							  .arrives = true });
	return ARRIVAL_DONE;
}

static void resume(const struct visit *visit)
{
	scsi_offload_arrive(visit->nexus);
	scsi_lu_arrive(visit->lu, visit->port);
}

static void set_running(struct scsi_port *port, bool running)
{
	struct scsi_nexus *nexus;

	port->running = running;
	TAILQ_FOREACH(nexus, &port->nexuses, port_link)
		scsi_set_running(nexus, running);
}

void scsi_port_resume(struct scsi_port *port)
{
	port->connected = true;
	port->arriving = true;
	set_running(port, true);
	visit_port(port, resume);
	port->arriving = false;
}

static bool has_departed(const struct scsi_port *port)
{
	const struct scsi_nexus *nexus;

	TAILQ_FOREACH(nexus, &port->nexuses, port_link)
		if (nexus->lu->departing)
			return false;
	return true;
}

/* Another daemon may be about to fence, and is refused while we still seem to run. */
void scsi_port_suspend(struct scsi_port *port, bool migrating)
{
	uint64_t deadline_ns = monotonic_ns() + DEPARTURE_PATIENCE_NS;

	port->migrating = migrating;
	set_running(port, false);
	control_wait_deadline(&scsi_departures, has_departed(port), deadline_ns);
}

void scsi_port_migrating(struct scsi_port *port)
{
	const struct scsi_nexus *nexus;

	port->migrating = true;
	TAILQ_FOREACH(nexus, &port->nexuses, port_link) {
		const struct scsi_state *state = nexus->lu->state;

		if (!nexus->lu->cluster && has_state(state))
			log_warning(
				"%s is migrating, and its disk %s has reservations or mode "
				"settings. They follow it only to a controller of the same name "
				"in a daemon with the same state folder",
				port->name, nexus->lu->bdev->name);
	}
}

static bool has_moved_on(const struct scsi_state *state)
{
	return uuid_compare(state->server, scsi_this_server()) != 0;
}

static enum scsi_verdict leave(struct scsi_change *change)
{
	return has_moved_on(change->state) ? GOOD : drop_own(change);
}

/* Like switching the disk off: the next VM must not find it stopped or protected. */
static enum scsi_verdict leave_last(struct scsi_change *change)
{
	if (!has_moved_on(change->state))
		clear_settings(change->state);
	return leave(change);
}

void scsi_lu_leave(struct scsi_lu *lu, const struct scsi_port *port)
{
	const struct scsi_nexus *nexus;
	bool last = true;

	LIST_FOREACH(nexus, &lu->nexuses, lu_link)
		last &= !nexus->port->connected;
	if (last && lu->cluster && has_settings(lu->state))
		last = !scsi_cluster_has_other_vms(lu);
	change_if_needed(lu, port, last ? leave_last : leave);
}

/* Always logs what is lost, since a VM that migrated while paused looks like one that ended. */
static void disconnect(const struct visit *visit)
{
	const char *vm = visit->port->name, *disk = visit->lu->bdev->name;
	struct scsi_settings settings = visit->lu->state->settings;
	bool reserved = !strcmp(visit->lu->state->reserver, vm);
	bool stopped = scsi_is_stopped(visit->lu->state, vm);
	const struct scsi_state *after;

	scsi_offload_leave(visit->nexus);
	scsi_lu_leave(visit->lu, visit->port);
	after = visit->lu->state;
	if ((reserved && !after->reserver[0]) || (stopped && !scsi_is_stopped(after, vm)) ||
	    memcmp(&settings, &after->settings, sizeof(settings)) != 0)
		log_warning(
			"%s: its RESERVE(6) or mode settings on disk %s have ended, as the VM has "
			"gone or been reset. If it migrated while paused, it must set them again",
			vm, disk);
	if (scsi_find_registrant(after, vm))
		log_notice("%s: the VM has gone or been reset, and stays registered on disk %s%s",
			   vm, disk,
			   visit->lu->cluster ? "" : " for daemons with this state folder");
}

void scsi_port_disconnect(struct scsi_port *port)
{
	/* A front end that never started, such as a migration's abandoned end, has lost nothing. */
	if (!port->connected)
		return;
	port->connected = false;
	visit_port(port, disconnect);
}

/* ---- Task management ---- */

static void abort_and_wait(struct scsi_lu *lu, const struct scsi_selection *which,
			   enum scsi_outcome abort_outcome)
{
	refcount_get(&lu->refs);
	scsi_abort(lu, which, abort_outcome);
	scsi_await_aborted(lu, which);
	scsi_lu_put(lu);
}

static enum scsi_verdict reset_state(struct scsi_change *change)
{
	memset(change->state->reserver, 0, NAME_BYTES);
	clear_settings(change->state);
	change->notices.to_others = DEVICE_RESET_OCCURRED; /* for those on other hosts */
	return GOOD;
}

static void reset(const struct visit *visit, uint64_t nexus_id,
		  enum scsi_verdict (*edit)(struct scsi_change *), enum scsi_verdict attention)
{
	struct scsi_nexus *nexus;

	abort_and_wait(visit->lu, &(struct scsi_selection){ .nexus_id = nexus_id }, SCSI_RESET);
	change_if_needed(visit->lu, visit->port, edit);
	LIST_FOREACH(nexus, &visit->lu->nexuses, lu_link) {
		if (!nexus_id || nexus->id == nexus_id) {
			scsi_raise_attention(nexus, attention);
			scsi_forget_copies(nexus);
		}
	}
	scsi_lu_publish(visit->lu);
}

static void reset_unit(const struct visit *visit)
{
	reset(visit, 0, reset_state, DEVICE_RESET_OCCURRED);
}

/* A VM that may only read a shared disk resets no more than its own view of it. */
static void reset_own_view(const struct visit *visit)
{
	reset(visit, visit->nexus_id, drop_own, DEVICE_RESET_OCCURRED);
}

static void reset_nexus(const struct visit *visit)
{
	reset(visit, visit->nexus_id, drop_own, NEXUS_LOSS_OCCURRED);
}

enum scsi_tmf_result scsi_manage(struct scsi_port *port, enum scsi_tmf function, unsigned target,
				 unsigned lun, uint64_t tag)
{
	struct scsi_nexus *nexus = scsi_find_lun(scsi_find_target(port, target), lun);
	struct scsi_selection which = {
		.by_tag = function == SCSI_ABORT_TASK || function == SCSI_QUERY_TASK, .tag = tag
	};

	if (!scsi_find_target(port, target))
		return SCSI_TMF_NO_TARGET;
	if (function == SCSI_I_T_NEXUS_RESET) {
		log_notice("%s: the guest resets target %u", port->name, target);
		visit_target(port, target, reset_nexus);
		return SCSI_TMF_COMPLETE;
	}
	if (!nexus)
		return SCSI_TMF_INCORRECT_LUN;

	which.nexus_id = nexus->id;
	switch (function) {
	case SCSI_ABORT_TASK:
	case SCSI_ABORT_TASK_SET:
	case SCSI_CLEAR_TASK_SET: /* each initiator has its own task set */
		log_warning("%s: disk %s: the guest aborts %s", port->name, nexus->lu->bdev->name,
			    which.by_tag ? "a command" : "all its commands");
		abort_and_wait(nexus->lu, &which, SCSI_ABORTED);
		return SCSI_TMF_COMPLETE;
	case SCSI_LOGICAL_UNIT_RESET:
		log_notice("%s: disk %s: the guest resets it", port->name, nexus->lu->bdev->name);
		visit_nexus(nexus, scsi_is_read_only(nexus) ? reset_own_view : reset_unit);
		return SCSI_TMF_COMPLETE;
	case SCSI_QUERY_TASK:
	case SCSI_QUERY_TASK_SET:
		return scsi_has_commands(nexus->lu, &which) ? SCSI_TMF_SUCCEEDED
							    : SCSI_TMF_COMPLETE;
	default:
		return SCSI_TMF_REJECTED;
	}
}

bool scsi_report_task_management(struct scsi_task *task)
{
	bool extended = task->cdb[2] & 0x80;
	/*
	 * Byte 0: ABORT TASK, ABORT TASK SET, CLEAR TASK SET, LOGICAL UNIT RESET and QUERY TASK.
	 * Byte 1: QUERY TASK SET and I_T NEXUS RESET.
	 */
	const uint8_t data[16] = { 0xdc, 0x03, 0, extended ? sizeof(data) - 4 : 0 };

	if (cdb_length(task->cdb) < 4)
		return scsi_bad_cdb_field(task, 6);
	return scsi_reply(task, cdb_length(task->cdb), data, extended ? sizeof(data) : 4);
}
