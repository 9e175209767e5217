/* The entries follow the block devices as they come, grow and go. */
#include <stdlib.h>

#include "devices.h"
#include "identities.h"
#include "private.h"
#include "redundancy.h"

/* ---- Coming ---- */

static int refuse_changed(struct declared_disk *disk, struct error *error)
{
	const struct attempt *attempt = current_attempt;
	const char *cure = "Put the old storage back, or serve this with bdev_accept_change.";

	if (disk->maker->state == ENTRY_NEW)
		cure = "To serve it as it is, take \"" CONFIG_RECORDS_KEY "\" out of the entry.";
	else if (attempt && attempt->by_operator)
		cure = "To serve it all the same, give these parameters to bdev_accept_change.";
	error_set(error, "'%s' is not the disk that it was: %s %s", disk->name, error->text, cure);
	if (!attempt || !attempt->by_operator || disk->maker->state == ENTRY_NEW) {
		if (!disk->mismatch || strcmp(disk->mismatch, error->text) != 0)
			log_error("%s: withheld: %s", disk->name, error->text);
		free(disk->mismatch);
		disk->mismatch = xstrdup(error->text);
	}
	return error_set_errnum(error, EMEDIUMTYPE);
}

/* One of the recorded disks of a drive that is being attached again, if none of them has come. */
static struct declared_disk *find_missed_disk(const struct config_entry *drive)
{
	struct declared_disk *disk, *missed = NULL;

	if (drive->state == ENTRY_RUNNING || !drive->kind->opens_storage ||
	    !entry_numbers_its_disks(drive->kind))
		return NULL;
	TAILQ_FOREACH(disk, &drive->disks, link) {
		if (disk->bdev)
			return NULL;
		if (disk->record && !missed)
			missed = disk;
	}
	return missed;
}

/*
 * Only its recorded disks show that a drive is the same. So the others wait for one of those, and
 * the drive offers them again once it is attached.
 */
static int admit_unrecorded(const struct bdev *bdev, struct error *error)
{
	const struct attempt *attempt = current_attempt;
	struct declared_disk *missed =
		attempt && !attempt->accepted ? find_missed_disk(attempt->entry) : NULL;

	if (!missed)
		return disk_check_uuid(bdev->name, bdev->uuid, error);
	if (missed->mismatch && !attempt->by_operator)
		return fail(error, EMEDIUMTYPE, "%s", missed->mismatch);
	error_set(error, "the drive in its place has none of the namespaces that it had.");
	return refuse_changed(missed, error);
}

static int admit(const struct bdev *bdev, const char *name, struct error *error)
{
	const struct attempt *attempt = current_attempt;
	struct declared_disk *disk = disk_lookup(name);

	if (attempt && !attempt->entry)
		return fail(error, ECANCELED, "'%s' was deleted while it was being made.", name);
	if (!disk || !disk->maker)
		return admit_unrecorded(bdev, error);
	/* Only namespaces and volumes can appear without a call that makes them. */
	if (attempt ? disk->maker != attempt->entry : entry_names_its_disk(disk->maker->kind))
		return fail(error, EEXIST,
			    "A block device named '%s' exists already. Choose another name.", name);
	if (attempt && attempt->accepted && !strcmp(attempt->accepted, name))
		return 0;
	/* Its storage says what it is, and no VM can be surprised. */
	if (disk->maker->kind->finds_disks && !disk_first_user(name))
		return 0;
	if (!disk->record)
		return admit_unrecorded(bdev, error);
	return record_check(disk, bdev, error) ? refuse_changed(disk, error) : 0;
}

bool disk_take_over_uses(struct declared_disk *disk, const char *alias)
{
	struct declared_disk *other = disk_lookup(alias);
	struct disk_use *use;

	if (!other || other->maker || other == disk)
		return false;
	TAILQ_FOREACH(use, &other->uses, link)
		use->disk = disk;
	TAILQ_CONCAT(&disk->uses, &other->uses, link);
	disk_free_if_unused(other);
	return true;
}

void disk_make_ready(struct declared_disk *disk)
{
	char uuid[UUID_STR_LEN];
	bool renamed = false;
	struct disk_use *use;

	uuid_unparse_lower(disk->bdev->uuid, uuid);
	disk_take_over_uses(disk, uuid);
	uuid_unparse_upper(disk->bdev->uuid, uuid);
	disk_take_over_uses(disk, uuid);
	if (disk->bdev->alias)
		renamed = disk_take_over_uses(disk, disk->bdev->alias);
	free(disk->mismatch);
	disk->mismatch = NULL;
	device_set_params(disk->bdev, disk->maker->params);
	if (!disk->ready || renamed)
		disk_apply_settings(disk);
	if (!disk->ready)
		examine_soon(disk);
	disk->ready = true;
	disk_refresh(disk);
	redundancy_offer_disks(disk->maker);
	TAILQ_FOREACH(use, &disk->uses, link) {
		redundancy_offer_disks(use->user);
		entry_wake(use->user);
	}
}

static void added(struct bdev *bdev)
{
	struct attempt *attempt = current_attempt;
	struct declared_disk *disk = disk_declare(bdev->name, attempt ? attempt->entry : NULL);

	disk->bdev = bdev;
	identity_declare(bdev);
	control_wake(&rpc_wait_key);
	if (!disk_find_maker(disk))
		return;
	TAILQ_REMOVE(&disk->maker->disks, disk, link);
	TAILQ_INSERT_TAIL(&disk->maker->disks, disk, link);
	/* An attempt makes its disks ready once all of them are there. */
	if (disk->maker->state == ENTRY_RUNNING) {
		disk_make_ready(disk);
		config_keep_soon();
	}
}

/* ---- Growing and going ---- */

static void resized(struct bdev *bdev)
{
	struct declared_disk *disk = disk_lookup(bdev->name);

	if (disk && disk->bdev == bdev) {
		disk_refresh(disk);
		config_keep_soon();
	}
}

/* If the operator asked for this, the disk's entries have gone already. Any that are left wait. */
static void deleted(struct bdev *bdev)
{
	struct declared_disk *disk = disk_lookup(bdev->name);
	struct disk_use *use;

	device_forget(bdev);
	if (disk->ready && disk->maker && attempts_are_on())
		log_error("%s: its storage has gone, so it waits for that to return", disk->name);
	disk->bdev = NULL;
	disk->ready = false;
	disk_suspend_settings(disk->name);
	TAILQ_FOREACH(use, &disk->uses, link)
		if (use->user->kind->role != ENTRY_SETTINGS && use->user->state == ENTRY_RUNNING &&
		    !entry_is_redundant(use->user))
			entry_set_state(use->user, ENTRY_WAITING);
	if (disk->maker && entry_is_redundant(disk->maker))
		entry_lost(disk->maker, "Its last member that was in sync has gone.");
	disk_free_if_unused(disk);
}

void disks_watch(void)
{
	static const struct bdev_watcher watcher = { admit, added, resized, deleted,
						     identity_find };

	bdev_watch(&watcher);
}
