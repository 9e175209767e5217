/*
 * Sharing a unit's storage with other daemons. Those with the same state folder count as one group,
 * because the folder's locks make them obey each other's fences. So do those of a cluster.
 * The storage is marked as fenced for as long as the unit's state excludes anybody.
 */
#include <stdlib.h>

#include "cluster.h"

/*
 * Without a state folder to write to, the unit stays in the group that it was made with, which is
 * this daemon's alone. A fence under that would shut out its own next run, so none is set.
 */
static void take_group(struct scsi_lu *lu)
{
	uuid_t group;

	if (lu->cluster)
		bdev_derive_uuid(group, bdev_user_layout(lu->user), "cluster");
	lu->has_group =
		lu->cluster || scsi_state_group(bdev_user_layout(lu->user), group, NULL) == 0;
	if (lu->has_group)
		bdev_user_set_group(lu->user, group);
}

int scsi_storage_fence(struct scsi_lu *lu, struct error *error)
{
	if (bdev_user_needs_marks(lu->user) && !lu->has_group)
		return fail(
			error, EIO,
			"No link could be made in the state folder when the disk was added. Mend "
			"the folder, and restart the daemon.");
	if (lu->storage_conditions)
		return fail(error, EBUSY, "The daemon has yet to mark its storage as in use.");
	return bdev_fence(lu->user, error);
}

/* The fence and the state differ after an upgrade, a reboot, or a kill between their updates. */
static void match_fence_to_state(struct scsi_lu *lu)
{
	struct scsi_state *state = xalloc(sizeof(*state));
	struct scsi_state_lock lock;
	struct error error;
	int rc = scsi_state_lock(lu->shown.uuid, &lock, &error);

	if (rc == 0) {
		rc = scsi_state_load(lu->shown.uuid, state, &error);
		if (scsi_state_excludes(state))
			rc = bdev_fence(lu->user, &error);
		else if (rc == 0 || rc == -ENOENT)
			bdev_unfence(lu->user);
		scsi_state_unlock(&lock);
	}
	if (rc && scsi_state_excludes(lu->state))
		log_error("%s: its reservation holds only among this disk's own VMs. %s",
			  lu->bdev->name, error.text);
	free(state);
}

/* Returns the new `storage_conditions`. */
static unsigned try_to_join(struct scsi_lu *lu, bool *mismatch, struct error *error)
{
	bool has_fence = false;
	int rc = bdev_join(lu->user, &has_fence, error);

	if (rc)
		return rc == -EBUSY ? COND_RESERVED : COND_UNSURE;
	*mismatch = lu->has_group && has_fence != scsi_state_excludes(lu->state);
	if (*mismatch && !lu->cluster)
		match_fence_to_state(lu);
	return 0;
}

void scsi_storage_join(struct scsi_lu *lu)
{
	struct error error;
	unsigned conditions;
	bool mismatch = false;

	if (!bdev_user_needs_marks(lu->user))
		return;
	scsi_lu_begin_blocking(lu);
	if (!lu->has_group)
		take_group(lu);
	conditions = try_to_join(lu, &mismatch, &error);
	scsi_lu_end_blocking(lu);
	if (mismatch && lu->cluster)
		lu->cluster->unfenced = true;
	if (conditions == lu->storage_conditions)
		return;
	if (conditions)
		log_error("%s: its VMs %s for now. %s", lu->bdev->name,
			  conditions == COND_RESERVED ? "get RESERVATION CONFLICT" : "cannot write",
			  error.text);
	else
		log_notice("%s: its VMs are no longer shut out", lu->bdev->name);
	lu->storage_conditions = conditions;
	scsi_lu_publish(lu);
	scsi_lu_keep_retrying(lu);
}

int scsi_storage_open(struct scsi_lu *lu, const struct scsi_state *state, struct error *error)
{
	int rc;

	scsi_storage_join(lu);
	if (!lu->cluster)
		return 0;
	if (!state)
		scsi_cluster_catch_up(lu);
	object_lock(&lu->change_lock);
	rc = scsi_cluster_import(lu->cluster, state, error);
	object_unlock(&lu->change_lock);
	if (state)
		scsi_cluster_catch_up(lu);
	return rc;
}

/* ---- Moves ---- */

static int save_to_file(struct scsi_lu *lu, struct error *error)
{
	int rc;

	scsi_lu_begin_blocking(lu);
	rc = scsi_state_save(lu->shown.uuid, lu->state, error);
	scsi_lu_end_blocking(lu);
	return rc;
}

int scsi_storage_prepare_move(struct scsi_lu *lu, struct error *error)
{
	return lu->cluster && lu->cluster->record->serial ? save_to_file(lu, error) : 0;
}

static void leave_cluster(struct scsi_lu *lu)
{
	struct scsi_cluster *cluster = lu->cluster;
	struct error error;

	if (scsi_storage_prepare_move(lu, &error))
		log_error("%s: its reservations may not survive a restart. %s", lu->bdev->name,
			  error.text);
	lu->cluster = NULL;
	scsi_cluster_free(cluster);
	lu->out_of_touch = false;
	lu->unconfirmed = false;
}

void scsi_storage_follow(struct scsi_lu *lu)
{
	struct scsi_state *state = xalloc(sizeof(*state));
	struct bdev_user *former;
	struct error error;
	bool had_cluster;

	object_lock(&lu->change_lock);
	had_cluster = lu->cluster;
	leave_cluster(lu);
	object_lock(&lu->file_lock);
	former = bdev_user_renew(lu->user);
	lu->has_group = false;
	lu->shared = bdev_user_shares(lu->user);
	lu->in_cluster = scsi_cluster_attach(lu);
	lu->stale &= !lu->cluster;
	*state = *lu->state;
	lu->out_of_touch =
		lu->cluster && scsi_state_excludes(state); /* it may find an old record */
	scsi_lu_publish(lu);
	WITHOUT_CONTROL_LOCK(bdev_unfence(former); bdev_leave(former));
	object_unlock(&lu->file_lock);
	object_unlock(&lu->change_lock);
	bdev_user_free(former);
	if (!bdev_user_needs_marks(lu->user))
		lu->storage_conditions = 0;
	scsi_lu_publish(lu);
	if (scsi_storage_open(lu, state, &error))
		log_error("%s: its reservations have not moved with it. %s", lu->bdev->name,
			  error.text);
	free(state);
	if (had_cluster && !lu->cluster) /* which makes it present to other daemons */
		scsi_lu_reload(lu);
}

void scsi_storage_leave(struct scsi_lu *lu)
{
	if (!bdev_user_needs_marks(lu->user))
		return;
	scsi_lu_begin_blocking(lu);
	bdev_leave(lu->user);
	scsi_lu_end_blocking(lu);
}
