/* The rules of reservations: whom they shut out, and how commands change them. */
#include "reservations.h"

#define PARAMETER_BYTES 24
#define SPEC_I_PT	0x08 /* in byte 20 of the parameters */

/* ---- Access ---- */

static bool excludes_readers(enum scsi_reservation_type type)
{
	return type == EXCLUSIVE_ACCESS || type == EXCLUSIVE_ACCESS_REGISTRANTS_ONLY ||
	       type == EXCLUSIVE_ACCESS_ALL_REGISTRANTS;
}

const struct scsi_registrant *scsi_find_registrant(const struct scsi_state *state,
						   const char *initiator)
{
	for (unsigned i = 0; i < state->registrant_count; i++)
		if (!strcmp(state->registrants[i].initiator, initiator))
			return &state->registrants[i];
	return NULL;
}

bool scsi_holds_reservation(const struct scsi_state *state, const char *initiator)
{
	if (all_are_holders(state->type))
		return scsi_find_registrant(state, initiator);
	return state->type && !strcmp(state->holder, initiator);
}

static bool is_admitted(const struct scsi_state *state, const char *initiator)
{
	return scsi_holds_reservation(state, initiator) ||
	       (admits_registrants(state->type) && scsi_find_registrant(state, initiator));
}

unsigned scsi_reservation_conditions(const struct scsi_state *state, const char *initiator)
{
	if (state->reserver[0] && strcmp(state->reserver, initiator) != 0)
		return COND_RESERVED;
	if (state->type == NOT_RESERVED || is_admitted(state, initiator))
		return 0;
	return COND_NO_WRITES | (excludes_readers(state->type) ? COND_NO_READS : 0);
}

/* ---- RESERVE and RELEASE, which give way to registrations ---- */

static enum scsi_verdict beside_registrations(const struct scsi_change *change)
{
	return is_admitted(change->state, change->initiator) ? GOOD : RESERVATION_CONFLICT;
}

static enum scsi_verdict reserve_unit(struct scsi_change *change)
{
	if (change->state->registrant_count)
		return beside_registrations(change);
	memcpy(change->state->reserver, change->initiator, NAME_BYTES);
	return GOOD;
}

enum scsi_verdict scsi_release_own(struct scsi_change *change)
{
	if (!strcmp(change->state->reserver, change->initiator))
		memset(change->state->reserver, 0, NAME_BYTES);
	return GOOD;
}

static enum scsi_verdict release_unit(struct scsi_change *change)
{
	return change->state->registrant_count ? beside_registrations(change)
					       : scsi_release_own(change);
}

static void start_reserve(struct scsi_sequence *seq)
{
	scsi_sequence_change(seq, reserve_unit, CHECKS_FOR_RESERVE, scsi_sequence_finish);
}

static void start_release(struct scsi_sequence *seq)
{
	scsi_sequence_change(seq, release_unit, 0, scsi_sequence_finish);
}

bool scsi_reserve(struct scsi_task *task)
{
	return scsi_sequence_start(task, NO_BLOCKS, start_reserve);
}

bool scsi_release(struct scsi_task *task)
{
	return scsi_sequence_start(task, NO_BLOCKS, start_release);
}

/* ---- PERSISTENT RESERVE OUT ---- */

struct request scsi_reservation_request(const struct scsi_sequence *seq)
{
	const uint8_t *cdb = seq->task->cdb;

	return (struct request){ cdb[1] & CDB_SERVICE_ACTION, cdb[2] & 0x0f,
				 get64(seq->base.buffer), get64(seq->base.buffer + 8),
				 seq->base.buffer[20] };
}

static void set_reservation(struct scsi_state *state, enum scsi_reservation_type type,
			    const char *holder)
{
	state->type = type;
	memset(state->holder, 0, NAME_BYTES);
	if (type && !all_are_holders(type))
		memcpy(state->holder, holder, NAME_BYTES);
}

static void release_reservation(struct scsi_change *change)
{
	if (admits_registrants(change->state->type))
		change->notices.to_registered = RESERVATIONS_RELEASED;
	set_reservation(change->state, NOT_RESERVED, NULL);
}

static void remove_registrant(struct scsi_state *state, unsigned index)
{
	struct scsi_registrant *list = state->registrants;
	unsigned last = --state->registrant_count;

	memmove(&list[index], &list[index + 1], (last - index) * sizeof(*list));
	memset(&list[last], 0, sizeof(*list));
}

static enum scsi_verdict register_key(struct scsi_change *change, const struct request *request)
{
	struct scsi_state *state = change->state;
	const struct scsi_registrant *own = scsi_find_registrant(state, change->initiator);
	unsigned index = own ? own - state->registrants : state->registrant_count;

	if (request->action == REGISTER && request->key != (own ? own->key : 0))
		return RESERVATION_CONFLICT;
	if (!own && !request->action_key)
		return GOOD;
	if (index == MAX_REGISTRANTS)
		return INSUFFICIENT_REGISTRATION_RESOURCES;

	if (request->action_key) {
		state->registrant_count += !own;
		state->registrants[index].key = request->action_key;
		memcpy(state->registrants[index].initiator, change->initiator, NAME_BYTES);
	} else {
		if (all_are_holders(state->type) ? state->registrant_count == 1
						 : scsi_holds_reservation(state, change->initiator))
			release_reservation(change);
		remove_registrant(state, index);
	}
	state->survives_reboot = request->flags & APTPL;
	state->generation++;
	return GOOD;
}

static enum scsi_verdict reserve(struct scsi_change *change, const struct request *request)
{
	struct scsi_state *state = change->state;

	if (state->type == NOT_RESERVED)
		set_reservation(state, request->type, change->initiator);
	return state->type == request->type && scsi_holds_reservation(state, change->initiator)
		       ? GOOD
		       : RESERVATION_CONFLICT;
}

static enum scsi_verdict release(struct scsi_change *change, const struct request *request)
{
	if (!scsi_holds_reservation(change->state, change->initiator))
		return GOOD;
	if (change->state->type != request->type)
		return INVALID_RELEASE;
	release_reservation(change);
	return GOOD;
}

static enum scsi_verdict clear(struct scsi_change *change)
{
	struct scsi_state *state = change->state;

	set_reservation(state, NOT_RESERVED, NULL);
	memset(state->registrants, 0, sizeof(state->registrants));
	state->registrant_count = 0;
	state->generation++;
	change->notices.to_unregistered = RESERVATIONS_PREEMPTED;
	return GOOD;
}

/* Removes those with `key`, or all if that is 0, but not `spared`. Returns whether any had it. */
static bool remove_by_key(struct scsi_state *state, uint64_t key, const char *spared)
{
	bool found = false;

	for (unsigned i = state->registrant_count; i-- > 0;) {
		if (key && state->registrants[i].key != key)
			continue;
		found = true;
		if (!spared || strcmp(state->registrants[i].initiator, spared) != 0)
			remove_registrant(state, i);
	}
	return found;
}

static enum scsi_verdict preempt(struct scsi_change *change, const struct request *request)
{
	struct scsi_state *state = change->state;
	const struct scsi_registrant *holder = scsi_find_registrant(state, state->holder);
	bool takes_reservation = all_are_holders(state->type)
					 ? request->action_key == 0
					 : holder && holder->key == request->action_key;

	if (!takes_reservation && request->action_key == 0)
		return INVALID_FIELD_IN_PARAMETER_LIST;
	if (takes_reservation && !scsi_is_reservation_type(request->type))
		return INVALID_FIELD_IN_CDB;
	if (!remove_by_key(state, request->action_key,
			   takes_reservation ? change->initiator : NULL))
		return RESERVATION_CONFLICT;

	if (takes_reservation) {
		if (state->type != request->type)
			change->notices.to_registered = RESERVATIONS_RELEASED;
		set_reservation(state, request->type, change->initiator);
	} else if (state->registrant_count == 0) {
		set_reservation(state, NOT_RESERVED, NULL);
	}
	state->generation++;
	change->notices.to_unregistered = REGISTRATIONS_PREEMPTED;
	change->notices.abort_unregistered = request->action == PREEMPT_AND_ABORT;
	return GOOD;
}

enum scsi_verdict scsi_apply_request(struct scsi_change *change, const struct request *request)
{
	const struct scsi_registrant *own = scsi_find_registrant(change->state, change->initiator);

	if (change->state->reserver[0])
		return RESERVATION_CONFLICT;
	if (request->action == REGISTER || request->action == REGISTER_AND_IGNORE_KEY)
		return register_key(change, request);
	if (!own || own->key != request->key)
		return RESERVATION_CONFLICT;
	switch (request->action) {
	case RESERVE:
		return reserve(change, request);
	case RELEASE:
		return release(change, request);
	case CLEAR:
		return clear(change);
	default:
		return preempt(change, request);
	}
}

static enum scsi_verdict apply_request(struct scsi_change *change)
{
	struct request request = scsi_reservation_request(scsi_sequence_of(change));

	return scsi_apply_request(change, &request);
}

static void start_request(struct scsi_sequence *seq)
{
	struct scsi_task *task = seq->task;

	io_vec_read(&task->data, 0, seq->base.buffer, PARAMETER_BYTES);
	if (scsi_reservation_request(seq).flags & SPEC_I_PT) {
		scsi_bad_parameter(task, 20);
		scsi_sequence_finish(seq);
	} else if (get32(task->cdb + 5) != PARAMETER_BYTES) {
		scsi_sequence_end(seq, PARAMETER_LIST_LENGTH_ERROR);
	} else if (scsi_is_offloaded(task->chan->nexus->lu, scsi_state(task))) {
		scsi_offload_out(seq);
	} else {
		scsi_sequence_change(seq, apply_request, CHECKS_FOR_RESERVE, scsi_sequence_finish);
	}
}

bool scsi_persistent_reserve_out(struct scsi_task *task)
{
	uint32_t bytes = get32(task->cdb + 5);

	if ((task->cdb[1] & CDB_SERVICE_ACTION) == RESERVE &&
	    !scsi_is_reservation_type(task->cdb[2]))
		return scsi_bad_cdb_field(task, 2);
	if (bytes < PARAMETER_BYTES)
		return scsi_end(task, PARAMETER_LIST_LENGTH_ERROR);
	return !scsi_use_buffer(task, SCSI_TO_DEVICE, bytes) ||
	       scsi_sequence_start(task, NO_BLOCKS, start_request);
}
