/*
 * PERSISTENT RESERVE IN and OUT on storage that keeps reservations itself. Targets differ from SCSI
 * and from each other in what they refuse or ignore. So a command is first tried on the storage's
 * state by SCSI's rules, is sent only if it changes that, and its result is then checked.
 */
#include <stdlib.h>

#include "journal.h"
#include "reservations.h"

#define PATIENCE_NS (5 * NS_PER_S) /* for a path. A VM cannot stop meanwhile. */

/* In the sequence's `data`. */
struct outcome {
	enum scsi_verdict verdict;
	bool has_attention; /* it came to light before the command ran, and so goes first */
	struct bdev_reservation_abilities abilities;
};

struct attempt {
	struct scsi_task *task;
	struct scsi_nexus *nexus;
	const char *name;
	struct request request;
	struct scsi_state before, wanted, after;
	struct error error;
};

static struct outcome *outcome_of(struct scsi_sequence *seq)
{
	return scsi_sequence_data(seq, struct outcome);
}

static enum scsi_verdict give_up(const struct scsi_nexus *nexus, const char *what,
				 const struct error *error)
{
	log_error("%s: disk %s: %s. %s", nexus->port->name, nexus->lu->bdev->name, what,
		  error->text);
	return INTERNAL_TARGET_FAILURE;
}

static enum scsi_verdict read_state(struct scsi_sequence *seq, struct scsi_state *state)
{
	struct scsi_nexus *nexus = seq->task->chan->nexus;
	struct outcome *outcome = outcome_of(seq);
	struct error error;
	int rc = scsi_offload_read(nexus, PATIENCE_NS, state, &error);

	if (rc)
		return rc == -EAGAIN ? BUSY
				     : give_up(nexus, "cannot read its reservations", &error);
	outcome->abilities = bdev_host_ops(nexus->lu->bdev)->abilities(nexus->lu->bdev);
	outcome->has_attention = scsi_offload_announce(nexus, state);
	return outcome->has_attention ? BUSY : GOOD;
}

static void finish(struct scsi_sequence *seq)
{
	const struct outcome *outcome = outcome_of(seq);
	enum scsi_verdict attention =
		outcome->has_attention ? scsi_take_attention(seq->task->chan) : GOOD;

	scsi_sequence_end(seq, attention ?: outcome->verdict);
}

/* ---- PERSISTENT RESERVE IN. The state is read into the sequence's buffer. ---- */

static void fetch_state(struct scsi_sequence *seq)
{
	struct scsi_nexus *nexus = seq->task->chan->nexus;

	*outcome_of(seq) = (struct outcome){ .verdict = BUSY };
	if (scsi_offload_begin(nexus))
		outcome_of(seq)->verdict = read_state(seq, (struct scsi_state *)seq->base.buffer);
	if (!nexus->offload.name[0])
		outcome_of(seq)->abilities = (struct bdev_reservation_abilities){ 0 };
	scsi_offload_end(nexus);
}

static void reply(struct scsi_sequence *seq)
{
	if (outcome_of(seq)->verdict == GOOD)
		scsi_report_reservations(seq->task, (struct scsi_state *)seq->base.buffer,
					 &outcome_of(seq)->abilities);
	finish(seq);
}

void scsi_offload_in(struct scsi_sequence *seq)
{
	scsi_sequence_on_workqueue(seq, fetch_state, reply);
}

/* ---- Comparing states ---- */

static bool registers(const struct request *request)
{
	return request->action == REGISTER || request->action == REGISTER_AND_IGNORE_KEY;
}

static bool preempts(const struct request *request)
{
	return request->action == PREEMPT || request->action == PREEMPT_AND_ABORT;
}

static uint64_t key_in(const struct scsi_state *state, const char *name)
{
	const struct scsi_registrant *registrant = scsi_find_registrant(state, name);

	return registrant ? registrant->key : 0;
}

/* But for their order and generation. */
static bool are_alike(const struct scsi_state *one, const struct scsi_state *other)
{
	for (unsigned i = 0; i < one->registrant_count; i++)
		if (key_in(other, one->registrants[i].initiator) != one->registrants[i].key)
			return false;
	return one->registrant_count == other->registrant_count && one->type == other->type &&
	       !strcmp(one->holder, other->holder) &&
	       one->survives_reboot == other->survives_reboot;
}

/* It may also have registered again at once. Either way it is not fenced. */
static bool has_spared_victim(const struct attempt *attempt)
{
	for (unsigned i = 0; i < attempt->before.registrant_count; i++) {
		const char *name = attempt->before.registrants[i].initiator;

		if (!scsi_find_registrant(&attempt->wanted, name) &&
		    key_in(&attempt->after, name) == attempt->before.registrants[i].key)
			return true;
	}
	return false;
}

/* After a command whose answer does not say. */
static enum scsi_effect find_effect(const struct attempt *attempt)
{
	const struct scsi_state *before = &attempt->before, *wanted = &attempt->wanted,
				*after = &attempt->after;
	uint64_t new_key = key_in(wanted, attempt->name);
	/* Another holder may have undone a RESERVE or RELEASE, and those leave no trace. */
	bool may_be_undone = before->registrant_count > 1 &&
			     wanted->generation == before->generation &&
			     all_are_holders(before->type ?: wanted->type);

	if (new_key && new_key != key_in(before, attempt->name) &&
	    new_key == key_in(after, attempt->name))
		return EFFECT_LANDED; /* no other host can set it */
	if (are_alike(after, before) && after->generation == before->generation && !may_be_undone)
		return EFFECT_NONE;
	/* Only its answer shows that the aborted commands have ended. */
	return are_alike(after, wanted) && attempt->request.action != PREEMPT_AND_ABORT
		       ? EFFECT_LANDED
		       : EFFECT_UNKNOWN;
}

/* Only this host can set its key, but another may have removed it since. */
static bool shows_registration(const struct attempt *attempt)
{
	const struct scsi_state *before = &attempt->before, *wanted = &attempt->wanted,
				*after = &attempt->after;
	uint64_t key = key_in(after, attempt->name);
	bool is_last_change = after->generation - before->generation <= 1;

	if (!key)
		return key_in(before, attempt->name);
	return key == key_in(wanted, attempt->name) &&
	       !(is_last_change && wanted->survives_reboot && !after->survives_reboot);
}

/* After a command that the target says it has done. Other hosts may have made changes since. */
static bool was_ignored(const struct attempt *attempt)
{
	const struct scsi_state *before = &attempt->before, *after = &attempt->after;
	bool is_registered = scsi_find_registrant(after, attempt->name);
	bool holds = scsi_holds_reservation(after, attempt->name);

	if (registers(&attempt->request))
		return !shows_registration(attempt);
	if (attempt->request.action == CLEAR)
		return is_registered;
	if (attempt->request.action == RESERVE)
		return is_registered && !(holds && after->type == attempt->wanted.type);
	if (attempt->request.action == RELEASE)
		return holds && after->type == before->type;
	return has_spared_victim(attempt) ||
	       (holds && attempt->wanted.type != before->type && after->type == before->type);
}

/* ---- PERSISTENT RESERVE OUT ---- */

/* SCSI ignores the type unless the reservation is preempted. A target may check it, or apply it. */
static uint8_t type_for_preempting(const struct attempt *attempt)
{
	if (scsi_holds_reservation(&attempt->wanted, attempt->name))
		return attempt->wanted.type;
	return scsi_is_reservation_type(attempt->request.type) ? attempt->request.type
							      : attempt->before.type ?: WRITE_EXCLUSIVE;
}

static struct bdev_reservation_command command_for(const struct attempt *attempt)
{
	static const enum bdev_reservation_action actions[] = {
		[RESERVE] = BDEV_RESERVE,
		[RELEASE] = BDEV_RELEASE,
		[CLEAR] = BDEV_CLEAR,
		[PREEMPT] = BDEV_PREEMPT,
		[PREEMPT_AND_ABORT] = BDEV_PREEMPT_AND_ABORT,
	};
	const struct request *request = &attempt->request;
	struct bdev_reservation_command command = { .key = key_in(&attempt->before,
								  attempt->name) };

	if (registers(request)) {
		command.action = !scsi_find_registrant(&attempt->before, attempt->name)
					 ? BDEV_REGISTER
				 : request->action_key ? BDEV_REPLACE_KEY
						       : BDEV_UNREGISTER;
		command.persist = request->flags & APTPL;
	} else {
		command.action = actions[request->action];
	}
	if (registers(request) || preempts(request))
		command.action_key = request->action_key;
	if (preempts(request))
		command.type = type_for_preempting(attempt);
	else if (request->action == RESERVE || request->action == RELEASE)
		command.type = request->type;
	return command;
}

static enum scsi_verdict confirm(struct attempt *attempt)
{
	struct scsi_nexus *nexus = attempt->nexus;

	scsi_offload_remember(nexus, &attempt->wanted);
	if (scsi_offload_read(nexus, PATIENCE_NS, &attempt->after, &attempt->error))
		return give_up(nexus, "cannot confirm a reservation command", &attempt->error);
	if (was_ignored(attempt)) {
		scsi_offload_remember(nexus, &attempt->after);
		error_set(&attempt->error,
			  "The target reported success, and did not do all of it.");
		return give_up(nexus, "a reservation command has failed", &attempt->error);
	}
	scsi_note_effect(attempt->task, EFFECT_LANDED);
	scsi_offload_announce(nexus, &attempt->after);
	return GOOD;
}

static enum scsi_verdict settle(struct attempt *attempt, bool was_answered)
{
	enum scsi_effect effect = EFFECT_UNKNOWN;

	if (scsi_offload_read(attempt->nexus, PATIENCE_NS, &attempt->after, NULL) == 0) {
		effect = find_effect(attempt);
		scsi_offload_remember(attempt->nexus, &attempt->wanted);
		if (effect == EFFECT_NONE)
			scsi_offload_remember(attempt->nexus, &attempt->before);
		scsi_offload_announce(attempt->nexus, &attempt->after);
	}
	scsi_note_effect(attempt->task, effect);
	if (effect == EFFECT_LANDED)
		return GOOD;
	if (effect == EFFECT_NONE && !was_answered)
		return BUSY;
	return give_up(attempt->nexus,
		       effect == EFFECT_NONE
			       ? "a reservation command has failed"
			       : "nothing can show whether a reservation command took effect",
		       &attempt->error);
}

static enum scsi_verdict send_request(struct attempt *attempt)
{
	struct bdev_reservation_command command = command_for(attempt);
	struct scsi_nexus *nexus = attempt->nexus;
	struct bdev *bdev = nexus->lu->bdev;
	enum bdev_reservation_result result;

	scsi_note_effect(attempt->task, EFFECT_UNKNOWN);
	nexus->offload.knows_key = false;
	result = bdev_host_ops(bdev)->send(bdev, nexus->offload.host, PATIENCE_NS, &command,
					   &attempt->error);
	if (result == BDEV_RESERVATION_DONE)
		return confirm(attempt);
	if (result == BDEV_RESERVATION_FAILED || result == BDEV_RESERVATION_UNANSWERED)
		return settle(attempt, result == BDEV_RESERVATION_FAILED);
	scsi_note_effect(attempt->task, EFFECT_NONE);
	/*
	 * One that ignores the key conflicts only because it was made for a state that has passed.
	 */
	return result == BDEV_RESERVATION_CONFLICT &&
			       attempt->request.action != REGISTER_AND_IGNORE_KEY
		       ? RESERVATION_CONFLICT
		       : BUSY;
}

static enum scsi_verdict predict(struct attempt *attempt,
				 struct bdev_reservation_abilities abilities)
{
	struct scsi_change change = { .initiator = attempt->name, .state = &attempt->wanted };
	enum scsi_verdict verdict;

	if (registers(&attempt->request) && attempt->request.flags & APTPL &&
	    !abilities.can_persist)
		return INVALID_FIELD_IN_PARAMETER_LIST;
	attempt->wanted = attempt->before;
	verdict = scsi_apply_request(&change, &attempt->request);
	if (verdict == GOOD && attempt->wanted.type &&
	    !(abilities.types & BIT(attempt->wanted.type)))
		return INVALID_FIELD_IN_CDB;
	return verdict;
}

static enum scsi_verdict try_request(struct scsi_sequence *seq, struct attempt *attempt)
{
	struct scsi_nexus *nexus = attempt->nexus;
	enum scsi_verdict verdict = read_state(seq, &attempt->before);

	if (verdict == GOOD && key_in(&attempt->before, attempt->name) != nexus->offload.key) {
		error_set(&attempt->error,
			  "Another VM has registered with its hostid, %s, so no fence "
			  "could tell them apart. Give each VM its own.",
			  attempt->name);
		return give_up(nexus, "a reservation command is refused", &attempt->error);
	}
	verdict = verdict ?: predict(attempt, outcome_of(seq)->abilities);
	if (verdict || !memcmp(&attempt->wanted, &attempt->before, sizeof(attempt->before)))
		return verdict;
	if (scsi_is_read_only(nexus))
		return WRITE_PROTECTED;
	if (!attempt->name[0])
		error_set(&attempt->error,
			  "The target knows VMs by host identifier. Add the disk with "
			  "a hostid that is this VM's alone, and the same wherever it migrates.");
	if (!attempt->name[0] || scsi_offload_use_own_host(nexus, &attempt->error))
		return give_up(nexus, "the VM cannot register", &attempt->error);
	/* What a preemption has aborted must not land under a new registration. */
	scsi_await_aborted(nexus->lu, &(struct scsi_selection){ .nexus_id = nexus->id,
								.skip_workqueue = true });
	return send_request(attempt);
}

static void make_request(struct scsi_sequence *seq)
{
	struct attempt *attempt = xalloc(sizeof(*attempt));

	attempt->task = seq->task;
	attempt->nexus = seq->task->chan->nexus;
	attempt->name = attempt->nexus->offload.name;
	attempt->request = scsi_reservation_request(seq);
	*outcome_of(seq) = (struct outcome){ .verdict = BUSY };
	if (scsi_offload_begin(attempt->nexus))
		outcome_of(seq)->verdict = try_request(seq, attempt);
	scsi_offload_end(attempt->nexus);
	free(attempt);
}

void scsi_offload_out(struct scsi_sequence *seq)
{
	scsi_sequence_on_workqueue(seq, make_request, finish);
}
