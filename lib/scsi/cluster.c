/* Joining a unit's cluster, and putting its records in force. */
#include "cluster.h"

#include <stdlib.h>

static const enum scsi_verdict attention_of[NOTICE_COUNT] = {
	[NOTICE_RESET] = DEVICE_RESET_OCCURRED,
	[NOTICE_RESERVATIONS_PREEMPTED] = RESERVATIONS_PREEMPTED,
	[NOTICE_REGISTRATIONS_PREEMPTED] = REGISTRATIONS_PREEMPTED,
	[NOTICE_RESERVATIONS_RELEASED] = RESERVATIONS_RELEASED,
	[NOTICE_MODE_CHANGED] = MODE_PARAMETERS_CHANGED,
};

enum scsi_notice scsi_notice_for(enum scsi_verdict attention)
{
	enum scsi_notice notice = NOTICE_COUNT - 1;

	while (notice && attention_of[notice] != attention)
		notice--;
	return notice;
}

void scsi_raise_notices(struct scsi_nexus *nexus, const uint64_t *notices, uint64_t serial)
{
	for (unsigned notice = 0; notice < NOTICE_COUNT; notice++)
		if (notices[notice] > serial)
			scsi_raise_attention(nexus, attention_of[notice]);
}

/* ---- Putting a record in force ---- */

static const struct scsi_initiator *entry_of(const struct scsi_cluster *cluster,
					     const struct scsi_record *record,
					     const struct scsi_nexus *nexus)
{
	return scsi_record_find(record,
				scsi_qualify(nexus->port->name, cluster->member.daemon).text);
}

static void abort_commands_of(const struct scsi_nexus *nexus)
{
	scsi_abort(nexus->lu,
		   &(struct scsi_selection){ .nexus_id = nexus->id, .skip_workqueue = true },
		   SCSI_ABORTED);
}

static void await_aborted(struct scsi_lu *lu)
{
	scsi_await_aborted(lu, &(struct scsi_selection){ .skip_workqueue = true });
}

static void raise_attentions(const struct scsi_cluster *cluster, const struct scsi_record *new,
			     const char *author)
{
	const struct scsi_record *old = cluster->record;
	struct scsi_nexus *nexus;

	LIST_FOREACH(nexus, &cluster->lu->nexuses, lu_link) {
		const struct scsi_initiator *entry = entry_of(cluster, new, nexus);

		if (entry)
			scsi_raise_notices(nexus, entry->notices, old->serial);
		else if (entry_of(cluster, old, nexus) && !nexus->running)
			nexus->attentions = 0; /* they have migrated with their VM */
		if (nexus->port->connected && strcmp(nexus->port->name, author) != 0)
			scsi_raise_notices(nexus, new->notices_to_all, old->serial);
	}
}

/* Takes the record and its bytes. It does not wait. */
static void adopt(struct scsi_cluster *cluster, struct scsi_record *record,
		  struct bdev_record stored, const char *author)
{
	struct scsi_state *view = xalloc(sizeof(*view));
	struct scsi_lu *lu = cluster->lu;
	struct scsi_nexus *nexus;

	raise_attentions(cluster, record, author);
	LIST_FOREACH(nexus, &lu->nexuses, lu_link)
		if (nexus->arrival == ARRIVAL_UNCHECKED &&
		    scsi_cluster_has_namesake(cluster, record, nexus->port->name))
			nexus->arrival = ARRIVAL_FAILED;
	scsi_record_view(record, cluster->member.daemon, view);
	scsi_lu_set_state(lu, view);
	LIST_FOREACH(nexus, &lu->nexuses, lu_link) {
		const struct scsi_initiator *entry = entry_of(cluster, record, nexus);

		if (entry && entry->notices[NOTICE_ABORT] > cluster->record->serial)
			abort_commands_of(nexus);
	}
	free(cluster->record);
	free(cluster->stored.data);
	cluster->record = record;
	cluster->stored = stored;
}

static bool is_in_force(const struct scsi_cluster *cluster, struct bdev_record stored)
{
	return stored.bytes == cluster->stored.bytes &&
	       (!stored.data || !memcmp(stored.data, cluster->stored.data, stored.bytes));
}

int scsi_cluster_load(struct scsi_cluster *cluster, struct error *error)
{
	struct scsi_record *record = xalloc(sizeof(*record));
	struct bdev_record stored = { 0 };
	int rc;

	WITHOUT_CONTROL_LOCK(rc = cluster->ops->load(&cluster->member, &stored, error));
	rc = rc ?: scsi_record_decode(stored, record, error);
	if (rc == 0 && !is_in_force(cluster, stored)) {
		adopt(cluster, record, stored, "");
		return 0;
	}
	free(record);
	free(stored.data);
	return rc;
}

struct scsi_record *scsi_cluster_draft(const struct scsi_cluster *cluster)
{
	struct scsi_record *draft = xalloc(sizeof(*draft));

	*draft = *cluster->record;
	draft->serial++;
	draft->importer = 0;
	return draft;
}

int scsi_cluster_store(struct scsi_cluster *cluster, struct scsi_record *draft, const char *author,
		       struct error *error)
{
	struct bdev_record old = cluster->stored, new = scsi_record_encode(draft);
	int rc;

	WITHOUT_CONTROL_LOCK(rc = cluster->ops->replace(&cluster->member, old, new, error));
	if (rc) {
		free(draft);
		free(new.data);
		return rc;
	}
	adopt(cluster, draft, new, author);
	return 0;
}

int scsi_cluster_spread(struct scsi_cluster *cluster, struct error *error)
{
	uint64_t serial = cluster->record->serial;
	bool is_reserved = scsi_state_excludes(cluster->lu->state);
	int rc;

	await_aborted(cluster->lu);
	WITHOUT_CONTROL_LOCK(rc = cluster->ops->spread(&cluster->member, is_reserved, error));
	if (rc == 0)
		cluster->spread_serial = serial;
	return rc;
}

/* ---- Following the other daemons ---- */

static void publish_doubt(struct scsi_cluster *cluster)
{
	struct scsi_lu *lu = cluster->lu;
	bool out_of_touch = !cluster->joined || cluster->unreadable;

	if (lu->out_of_touch == out_of_touch)
		return;
	lu->out_of_touch = out_of_touch;
	scsi_lu_publish(lu);
	scsi_lu_keep_retrying(lu);
}

/*
 * A daemon that was cut off has let the others go ahead, so commands that it accepted before their
 * fence must not run after it. Nor may any if the record cannot be read.
 */
static void reload(struct bdev_member *member, bool was_cut_off)
{
	struct scsi_cluster *cluster = container_of(member, struct scsi_cluster, member);
	struct scsi_lu *lu = cluster->lu;
	struct error error;
	int rc;

	object_lock(&lu->file_lock);
	rc = scsi_cluster_load(cluster, &error);
	if (rc && rc != -EAGAIN && !cluster->unreadable)
		log_error("%s: its VMs get BUSY for now. %s", lu->bdev->name, error.text);
	cluster->unreadable = rc;
	/* A device that starts to reconnect holds its requests back, and asks for a reload first.
	 */
	if (rc != -EAGAIN || was_cut_off || !cluster->joined || cluster->ops->is_current(member))
		publish_doubt(cluster);
	if (rc ? rc != -EAGAIN : was_cut_off)
		scsi_abort(
			lu,
			&(struct scsi_selection){ .only_forbidden = true, .skip_workqueue = true },
			SCSI_ABORTED);
	if (rc == 0)
		scsi_cluster_note_namesakes(cluster);
	object_unlock(&lu->file_lock);
	await_aborted(lu);
}

/* An earlier run may have stored a change, and died before it told the others. */
static void finish_earlier_change(struct scsi_cluster *cluster)
{
	struct error error;

	if (!scsi_record_receipt(cluster->record, cluster->member.daemon))
		return;
	cluster->lu->unconfirmed = scsi_cluster_spread(cluster, &error);
	if (cluster->lu->unconfirmed)
		log_error("%s: other daemons may not know of its last change. %s",
			  cluster->lu->bdev->name, error.text);
}

void scsi_cluster_join(struct scsi_cluster *cluster)
{
	struct scsi_lu *lu = cluster->lu;
	struct error error;
	int rc;

	WITHOUT_CONTROL_LOCK(rc = cluster->ops->join(&cluster->member, &error));
	if (rc && !lu->out_of_touch)
		log_error("%s: its VMs get BUSY for now. %s", lu->bdev->name, error.text);
	cluster->joined = rc == 0;
	lu->unconfirmed = rc;
	reload(&cluster->member, false);
	if (rc == 0)
		finish_earlier_change(cluster);
}

/* ---- For the unit ---- */

bool scsi_cluster_attach(struct scsi_lu *lu)
{
	struct bdev *keeper = bdev_reservation_keeper(lu->bdev);
	struct scsi_cluster *cluster;

	lu->cluster = NULL;
	if (!keeper)
		return false;
	cluster = lu->cluster = xalloc(sizeof(*cluster));
	cluster->member = (struct bdev_member){ .keeper = keeper,
						.daemon = get64(bdev_user_local_id(lu->user)),
						.reload = reload,
						.answer = scsi_cluster_answer };
	uuid_copy(cluster->member.unit, lu->shown.uuid);
	cluster->ops = bdev_record_ops(keeper);
	cluster->lu = lu;
	cluster->record = xalloc(sizeof(*cluster->record));
	return true;
}

void scsi_cluster_free(struct scsi_cluster *cluster)
{
	if (!cluster)
		return;
	WITHOUT_CONTROL_LOCK(cluster->ops->leave(&cluster->member));
	free(cluster->record);
	free(cluster->stored.data);
	free(cluster);
}

void scsi_cluster_catch_up(struct scsi_lu *lu)
{
	struct scsi_cluster *cluster;

	object_lock(&lu->change_lock);
	cluster = lu->cluster;
	if (cluster && !cluster->joined)
		scsi_cluster_join(cluster);
	else if (cluster && cluster->unreadable)
		reload(&cluster->member, false);
	if (cluster && cluster->unfenced)
		scsi_cluster_match_fence(cluster);
	object_unlock(&lu->change_lock);
	scsi_cluster_arrive_again(lu);
}
