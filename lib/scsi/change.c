/* Every change to a unit's state: read the file, edit it, save it, then tell the reactors. */
#include <stdlib.h>

#include "cluster.h"
#include "journal.h"
#include "sequence.h"

/* A change that is not yet in force. Nothing here needs the control lock. */
struct draft {
	struct scsi_lu *lu;
	struct scsi_change *change;
	struct scsi_state before; /* the file's, as another daemon may have written it */
	bool has_file;
	bool unreadable;
	struct error error;
};

static bool has_changed(const struct draft *draft)
{
	return memcmp(&draft->before, draft->change->state, sizeof(draft->before)) != 0;
}

enum scsi_verdict scsi_edit(const struct scsi_lu *lu, struct scsi_change *change,
			    const struct scsi_state *before)
{
	/* Another change may have been made since the command's conditions were checked. */
	enum scsi_verdict verdict = scsi_condition_verdict(
		(scsi_reservation_conditions(before, change->initiator) | lu->storage_conditions) &
		change->checks);

	*change->state = *before;
	change->notices = (struct scsi_notices){ 0 };
	if (verdict == GOOD)
		verdict = change->edit(change);
	if (verdict == GOOD && change->read_only &&
	    memcmp(before, change->state, sizeof(*before)) != 0)
		return WRITE_PROTECTED;
	return verdict;
}

static enum scsi_verdict load_and_edit(struct draft *draft)
{
	int rc = scsi_state_load(draft->lu->shown.uuid, &draft->before, &draft->error);

	draft->has_file = rc == 0;
	draft->unreadable = rc && rc != -ENOENT;
	return draft->unreadable ? INTERNAL_TARGET_FAILURE
				 : scsi_edit(draft->lu, draft->change, &draft->before);
}

static bool loses_access(const struct scsi_change *change, const struct scsi_state *before,
			 const char *initiator)
{
	return strcmp(initiator, change->initiator) != 0 &&
	       (scsi_reservation_conditions(change->state, initiator) &
		~scsi_reservation_conditions(before, initiator));
}

bool scsi_is_fence(const struct scsi_change *change, const struct scsi_state *before)
{
	const char *any_stranger = "";
	bool fences = change->notices.abort_unregistered ||
		      change->state->settings.write_protect > before->settings.write_protect ||
		      loses_access(change, before, any_stranger);

	for (unsigned i = 0; i < before->registrant_count; i++)
		fences |= loses_access(change, before, before->registrants[i].initiator);
	return fences;
}

/* Fails if another daemon or host could ignore the fence. */
static int prepare_fence(struct draft *draft)
{
	const unsigned char *disk = draft->lu->shown.uuid;
	int rc = draft->has_file ? 0 : scsi_state_save(disk, &draft->before, &draft->error);

	rc = rc ?: scsi_state_check_alone(disk, &draft->error);
	return rc ?: scsi_storage_fence(draft->lu, &draft->error);
}

static int replace_file(struct draft *draft)
{
	const struct scsi_state *after = draft->change->state;
	struct scsi_task *task = draft->change->task;
	int rc;

	if (task)
		scsi_journal_begin(task, INTENT_CHANGE,
				   (struct scsi_intent){
					   .before = scsi_checksum(&draft->before, sizeof(*after)),
					   .after = scsi_checksum(after, sizeof(*after)) });
	rc = scsi_state_save(draft->lu->shown.uuid, after, &draft->error);
	if (task)
		scsi_journal_end(task, INTENT_CHANGE, rc ? EFFECT_UNKNOWN : EFFECT_LANDED);
	return rc;
}

static int save(struct draft *draft)
{
	struct scsi_state *after = draft->change->state;
	bool fences = scsi_is_fence(draft->change, &draft->before);
	int rc = fences ? prepare_fence(draft) : 0;

	uuid_copy(after->server, scsi_this_server());
	rc = rc ?: replace_file(draft);
	if ((fences || scsi_state_excludes(&draft->before)) &&
	    !scsi_state_excludes(rc ? &draft->before : after))
		bdev_unfence(draft->lu->user);
	return rc;
}

static enum scsi_verdict edit_and_save(struct draft *draft)
{
	enum scsi_verdict verdict = load_and_edit(draft);
	struct scsi_state_lock lock;

	/* Most reconnections change nothing, and then need no lock. */
	if (verdict || !has_changed(draft))
		return verdict;
	if (scsi_state_lock(draft->lu->shown.uuid, &lock, &draft->error))
		return INTERNAL_TARGET_FAILURE;
	verdict = load_and_edit(draft);
	if (verdict == GOOD && save(draft))
		verdict = INTERNAL_TARGET_FAILURE;
	scsi_state_unlock(&lock);
	return verdict;
}

/* Only the lock of presence shows a unit to the other daemons of its group. */
static bool could_be_overlooked(const struct scsi_lu *lu)
{
	return lu->shared && lu->has_group && !lu->present;
}

static void become_present(struct scsi_lu *lu, const char *initiator)
{
	struct error error;

	if (lu->present)
		return;
	lu->present = scsi_state_set_present(lu->shown.uuid, true, &error) == 0;
	if (lu->present)
		scsi_state_await_saves(lu->shown.uuid);
	else if (!could_be_overlooked(lu))
		log_warning("%s: disk %s: other daemons cannot tell that it is in use. %s",
			    initiator, lu->shown.name, error.text);
	else if (!lu->stale)
		log_error(
			"%s: disk %s: its VMs cannot write for now, as another daemon could fence "
			"it without seeing them. %s",
			initiator, lu->shown.name, error.text);
}

static void raise_attentions(struct scsi_lu *lu, const struct draft *draft)
{
	const struct scsi_change *change = draft->change;
	struct scsi_nexus *nexus;

	LIST_FOREACH(nexus, &lu->nexuses, lu_link) {
		const char *name = nexus->port->name;

		if (!strcmp(name, change->initiator))
			continue;
		scsi_raise_attention(nexus, change->notices.to_others);
		if (scsi_find_registrant(change->state, name))
			scsi_raise_attention(nexus, change->notices.to_registered);
		else if (scsi_find_registrant(&draft->before, name))
			scsi_raise_attention(nexus, change->notices.to_unregistered);
	}
}

static void abort_preempted(struct scsi_lu *lu, const struct draft *draft)
{
	const struct scsi_change *change = draft->change;
	struct scsi_selection which = { .skip_workqueue = true };
	struct scsi_nexus *nexus;

	LIST_FOREACH(nexus, &lu->nexuses, lu_link) {
		const char *name = nexus->port->name;

		which.nexus_id = nexus->id;
		if (scsi_find_registrant(&draft->before, name) &&
		    !scsi_find_registrant(change->state, name) &&
		    strcmp(name, change->initiator) != 0)
			scsi_abort(lu, &which, SCSI_ABORTED);
	}
}

/* Another daemon may have fenced while no VM ran here, so refuse writes until the file is read. */
static void set_stale(struct scsi_lu *lu, bool stale)
{
	if (lu->stale == stale)
		return;
	lu->stale = stale;
	scsi_lu_publish(lu);
	scsi_lu_keep_retrying(lu);
}

static enum scsi_verdict change_file(struct scsi_lu *lu, struct scsi_change *change)
{
	struct draft draft = { .lu = lu, .change = change };
	enum scsi_verdict verdict;
	bool stale;

	change->state = xalloc(sizeof(*change->state));
	scsi_lu_begin_blocking(lu);
	draft.before = *lu->state;
	if (change->arrives)
		become_present(lu, change->initiator);
	verdict = edit_and_save(&draft);
	scsi_lu_end_blocking(lu);

	if (verdict == INTERNAL_TARGET_FAILURE && (change->task || !lu->stale))
		log_error("%s: disk %s: its reservations and settings stay as they were. %s",
			  change->initiator, lu->bdev->name, draft.error.text);
	if (verdict)
		*change->state = draft.before;
	stale = (draft.unreadable || could_be_overlooked(lu)) && (lu->stale || change->arrives);
	if (memcmp(change->state, lu->state, sizeof(*lu->state)) == 0) {
		free(change->state);
		set_stale(lu, stale);
		return verdict;
	}
	if (verdict == GOOD)
		raise_attentions(lu, &draft);
	scsi_lu_set_state(lu, change->state);
	set_stale(lu, stale);
	if (verdict == GOOD && change->notices.abort_unregistered) {
		abort_preempted(lu, &draft);
		scsi_await_aborted(lu, &(struct scsi_selection){ .skip_workqueue = true });
	}
	return verdict;
}

enum scsi_verdict scsi_lu_change(struct scsi_lu *lu, struct scsi_change *change)
{
	enum scsi_verdict verdict;

	if (!lu->cluster)
		return change_file(lu, change);
	object_lock(&lu->change_lock);
	verdict = lu->cluster ? scsi_cluster_change(lu->cluster, change) : change_file(lu, change);
	object_unlock(&lu->change_lock);
	return verdict;
}

static enum scsi_verdict leave_as_it_is(struct scsi_change *change)
{
	return GOOD;
}

void scsi_lu_reload(struct scsi_lu *lu)
{
	/* If the last VM stops meanwhile, its departure queues for `file_lock` behind this. */
	scsi_lu_change(lu, &(struct scsi_change){ .edit = leave_as_it_is,
						  .initiator = "",
						  .arrives = lu->running_count });
}

/* ---- Changes that commands ask for ---- */

static void make_change(struct scsi_sequence *seq)
{
	struct scsi_sequence_change *request = scsi_sequence_data(seq, struct scsi_sequence_change);

	request->verdict = scsi_lu_change(seq->task->chan->nexus->lu, &request->change);
}

static void change_made(struct scsi_sequence *seq)
{
	struct scsi_sequence_change *request = scsi_sequence_data(seq, struct scsi_sequence_change);

	if (request->verdict)
		scsi_sequence_end(seq, request->verdict);
	else
		request->next(seq);
}

void scsi_sequence_change(struct scsi_sequence *seq,
			  enum scsi_verdict (*edit)(struct scsi_change *change), unsigned checks,
			  scsi_step *next)
{
	struct scsi_sequence_change *request = scsi_sequence_data(seq, struct scsi_sequence_change);
	const struct scsi_nexus *nexus = seq->task->chan->nexus;

	/* A VM that may only read a disk must not be able to keep others from it. */
	*request = (struct scsi_sequence_change){
		.change = { .edit = edit,
			    .initiator = nexus->port->name,
			    .read_only = scsi_is_read_only(nexus),
			    .task = seq->task,
			    .checks = checks },
		.seq = seq,
		.next = next,
	};
	scsi_sequence_on_workqueue(seq, make_change, change_made);
}

void scsi_sequence_reload(struct scsi_sequence *seq, scsi_step *next)
{
	scsi_sequence_change(seq, leave_as_it_is, 0, next);
}
