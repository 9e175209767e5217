/*
 * A change in a cluster: load the record, edit it, store it if it is still the same, and spread it.
 */
#include <stdlib.h>

#include "cluster.h"
#include "journal.h"

struct attempt {
	struct scsi_cluster *cluster;
	struct scsi_change *change;
	bool has_called_roll;
	bool fences;
	bool has_marked;
	bool may_be_stored;
	enum scsi_verdict verdict;
	struct error error;
};

/* ---- The mark, which keeps off those who would not obey the record ---- */

static int set_fence(struct scsi_lu *lu, struct error *error)
{
	int rc;

	WITHOUT_CONTROL_LOCK(rc = scsi_storage_fence(lu, error));
	return rc;
}

/* Another daemon may fence just before this clears the mark, so it then looks again. */
void scsi_cluster_match_fence(struct scsi_cluster *cluster)
{
	struct scsi_lu *lu = cluster->lu;
	struct error error;
	int rc = 0;

	if (lu->shown.read_only)
		return;
	object_lock(&lu->file_lock);
	if (!scsi_state_excludes(lu->state)) {
		WITHOUT_CONTROL_LOCK(bdev_unfence(lu->user));
		rc = scsi_cluster_load(cluster, &error);
	}
	if (scsi_state_excludes(lu->state))
		rc = set_fence(lu, &error);
	object_unlock(&lu->file_lock);
	if (rc && !cluster->unfenced && scsi_state_excludes(lu->state))
		log_error("%s: not all users of its storage obey its reservation. %s",
			  lu->bdev->name, error.text);
	cluster->unfenced = rc;
	if (rc)
		scsi_lu_keep_retrying(lu);
}

/* ---- Commands ---- */

static void give_notice(struct scsi_record *draft, uint64_t *notices, enum scsi_verdict attention)
{
	if (attention)
		notices[scsi_notice_for(attention)] = draft->serial;
}

static void give_notices(struct scsi_record *draft, const struct scsi_state *before,
			 const struct scsi_notices *notices, const char *author)
{
	give_notice(draft, draft->notices_to_all, notices->to_others);
	for (unsigned i = 0; i < before->registrant_count; i++) {
		const char *name = before->registrants[i].initiator;
		bool stays = scsi_find_registrant(&draft->state, name);
		enum scsi_verdict attention =
			stays ? notices->to_registered : notices->to_unregistered;
		struct scsi_initiator *entry;

		if (!attention || !strcmp(name, author))
			continue;
		entry = scsi_record_add(draft, name);
		give_notice(draft, entry->notices, attention);
		if (!stays && notices->abort_unregistered)
			entry->notices[NOTICE_ABORT] = draft->serial;
	}
}

static int store(struct attempt *attempt)
{
	struct scsi_cluster *cluster = attempt->cluster;
	const struct scsi_change *change = attempt->change;
	struct scsi_receipt receipt = { .daemon = cluster->member.daemon };
	struct scsi_name author = scsi_qualify(change->initiator, receipt.daemon);
	struct scsi_record *draft = scsi_cluster_draft(cluster);
	int rc;

	scsi_record_set_view(draft, receipt.daemon, change->state);
	give_notices(draft, &cluster->record->state, &change->notices, author.text);
	if (change->task) {
		arc4random_buf(&receipt.token, sizeof(receipt.token));
		receipt.token |= 1;
		scsi_record_add(draft, author.text);
		scsi_record_set_receipt(draft, receipt);
		scsi_journal_begin(change->task, INTENT_CHANGE,
				   (struct scsi_intent){ .after = receipt.token });
	}
	rc = scsi_cluster_store(cluster, draft, change->initiator, &attempt->error);
	attempt->may_be_stored = rc != -ESTALE;
	if (change->task && rc == -ESTALE)
		scsi_journal_end(change->task, INTENT_CHANGE, EFFECT_NONE);
	return rc;
}

/* Under `file_lock`. -ESTALE asks for another try. */
static int load_edit_and_store(struct attempt *attempt)
{
	struct scsi_lu *lu = attempt->cluster->lu;
	struct scsi_change *change = attempt->change;
	int rc = scsi_cluster_load(attempt->cluster, &attempt->error);

	if (rc)
		return rc;
	attempt->verdict = scsi_edit(lu, change, lu->state);
	if (attempt->verdict || !memcmp(change->state, lu->state, sizeof(*lu->state)))
		return 0;
	attempt->fences = scsi_is_fence(change, lu->state);
	if (attempt->fences && !attempt->has_called_roll)
		return -ESTALE;
	attempt->has_marked |= attempt->fences || scsi_state_excludes(lu->state);
	return (attempt->fences ? set_fence(lu, &attempt->error) : 0) ?: store(attempt);
}

/* A daemon that can be neither reached nor cut off is found before a fence changes anything. */
static int make_change(struct attempt *attempt)
{
	struct scsi_lu *lu = attempt->cluster->lu;
	int rc = -ESTALE;

	while (rc == -ESTALE) {
		object_lock(&lu->file_lock);
		rc = load_edit_and_store(attempt);
		object_unlock(&lu->file_lock);
		if (attempt->fences && !attempt->has_called_roll) {
			attempt->has_called_roll = true;
			rc = scsi_cluster_spread(attempt->cluster, &attempt->error) ?: -ESTALE;
		}
	}
	return rc;
}

/*
 * Even a command that changes nothing may report a fence that its author has yet to spread. If no
 * fence is at stake, a daemon that cannot be cut off catches up by itself.
 */
static int spread(struct attempt *attempt)
{
	struct scsi_cluster *cluster = attempt->cluster;
	bool found_fence = !attempt->may_be_stored && scsi_state_excludes(cluster->lu->state);
	int rc;

	if (cluster->spread_serial == cluster->record->serial ||
	    (cluster->lu->shown.read_only && !attempt->may_be_stored))
		return 0;
	rc = scsi_cluster_spread(cluster, &attempt->error);
	if (rc == 0 || attempt->fences || found_fence)
		return rc;
	log_warning("%s: %s", cluster->lu->bdev->name, attempt->error.text);
	return 0;
}

enum scsi_verdict scsi_cluster_change(struct scsi_cluster *cluster, struct scsi_change *change)
{
	struct attempt attempt = { .cluster = cluster, .change = change };
	int rc;

	if (!cluster->joined)
		return BUSY;
	change->state = xalloc(sizeof(*change->state));
	rc = make_change(&attempt);
	free(change->state);
	if (rc == 0 && attempt.verdict == GOOD)
		rc = spread(&attempt);
	if (attempt.has_marked)
		scsi_cluster_match_fence(cluster);
	if (change->task && attempt.may_be_stored)
		scsi_journal_end(change->task, INTENT_CHANGE, rc ? EFFECT_UNKNOWN : EFFECT_LANDED);
	if (rc == 0)
		return attempt.verdict;
	if (rc == -EAGAIN && !attempt.may_be_stored)
		return BUSY;
	log_error("%s: disk %s: %s. %s", change->initiator, cluster->lu->bdev->name,
		  attempt.may_be_stored ? "a change may not be in force on every host"
					: "its reservations and settings stay as they were",
		  attempt.error.text);
	return INTERNAL_TARGET_FAILURE;
}

/* ---- State from elsewhere ---- */

static bool follows_file(const struct scsi_cluster *cluster)
{
	return !cluster->record->serial || cluster->record->importer == cluster->member.daemon;
}

/* Returns 1 if it has stored the state. */
static int store_state(struct scsi_cluster *cluster, const struct scsi_state *state, bool is_file,
		       struct error *error)
{
	struct scsi_record *draft;
	int rc;

	do {
		rc = scsi_cluster_load(cluster, error);
		if (rc || (is_file && !follows_file(cluster)))
			return rc;
		draft = scsi_cluster_draft(cluster);
		draft->importer = is_file ? cluster->member.daemon : 0;
		scsi_record_set_view(draft, cluster->member.daemon, state);
		if (cluster->record->serial &&
		    !memcmp(&draft->state, &cluster->record->state, sizeof(*state))) {
			free(draft);
			return 0;
		}
		rc = scsi_cluster_store(cluster, draft, "", error);
	} while (rc == -ESTALE);
	return rc ?: 1;
}

/* An older daemon may go on changing the file until its VM has migrated here. */
static int import_file(struct scsi_cluster *cluster, struct error *error)
{
	struct scsi_state *state = xalloc(sizeof(*state));
	int rc = 0;

	if (follows_file(cluster) && !cluster->lu->shown.read_only) {
		WITHOUT_CONTROL_LOCK(rc = scsi_state_load(cluster->member.unit, state, error));
		rc = rc == -ENOENT ? 0 : rc ?: store_state(cluster, state, true, error);
	}
	free(state);
	return rc;
}

int scsi_cluster_import(struct scsi_cluster *cluster, const struct scsi_state *state,
			struct error *error)
{
	struct scsi_lu *lu = cluster->lu;
	struct error trouble;
	int rc;

	object_lock(&lu->file_lock);
	rc = state ? store_state(cluster, state, false, error) : import_file(cluster, error);
	object_unlock(&lu->file_lock);
	if (rc <= 0)
		return rc;
	if (!cluster->joined) /* as after a move. Only a member can spread. */
		scsi_cluster_join(cluster);
	if (scsi_cluster_spread(cluster, &trouble))
		log_error("%s: other daemons may not know of its reservations. %s", lu->bdev->name,
			  trouble.text);
	scsi_cluster_match_fence(cluster);
	return 0;
}
