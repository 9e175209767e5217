/* Serving a withheld disk as it is now, because the operator says so. */
#include <stdlib.h>

#include "private.h"
#include "vscsi/bdev/identity.h"

/*
 * The records of stacked disks describe the old storage. Their parameters keep their layouts. One
 * that is running, as a mirror may be, has not changed.
 */
static void forget_records_above(struct declared_disk *base)
{
	struct declared_disk *disk, *next;
	struct disk_use *use;

	TAILQ_FOREACH(use, &base->uses, link) {
		for (disk = TAILQ_FIRST(&use->user->disks); disk; disk = next) {
			next = TAILQ_NEXT(disk, link);
			if (disk->bdev)
				continue;
			forget_records_above(disk);
			record_forget(disk);
			disk_free_if_unused(disk);
		}
	}
}

static int accept_by_making(struct config_entry *maker, const char *name, json_object *changes,
			    struct error *error)
{
	struct rpc_call call = { .method = maker->kind->method,
				 .params = json_object_new_object(),
				 .afterwards = json_object_new_array() };
	int rc;

	rpc_add_copies(call.params, maker->params);
	if (changes)
		rpc_add_copies(call.params, changes);
	rc = rpc_check(&call) ?: config_prepare(maker->kind, &call);
	if (!rc && entry_find(call.method, call.params) != maker)
		rc = fail(&call.error, EINVAL, "The changes must leave the name of '%s' alone.",
			  name);
	rc = rc ?: entry_run_instead(maker, &call, name);
	*error = call.error;
	json_object_put(call.params);
	json_object_put(call.afterwards);
	json_object_put(call.result);
	return rc ? -EINVAL : 0;
}

/*
 * One disk of a drive whose others are served. If it has gone and nothing needs it, it is dropped.
 */
static int accept_by_rescanning(struct config_entry *maker, const char *name, struct error *error)
{
	struct attempt attempt = { .entry = maker, .by_operator = true, .accepted = name };
	struct declared_disk *disk;

	if (maker->kind->rescan) {
		attempt_begin(&attempt);
		maker->kind->rescan(maker->params);
		attempt_end(&attempt);
	}
	disk = disk_find_waiting(name);
	if (!disk)
		return 0;
	if (!TAILQ_EMPTY(&disk->uses))
		return fail(error, ENODEV,
			    "'%s' is not there, and other entries need it. Remove them first.",
			    name);
	record_forget(disk);
	disk_free_if_unused(disk);
	return 0;
}

static int accept_waiting(const char *name, json_object *changes, struct error *error)
{
	struct declared_disk *disk = disk_find_waiting(name);
	struct bdev *bdev = disk ? NULL : bdev_find(name, error);
	int rc;

	if (bdev && bdev_is_stale(bdev, NULL))
		return bdev_accept_stale(bdev, error);
	if (bdev)
		return fail(error, EINVAL, "'%s' is served, so there is nothing to accept.", name);
	if (!disk)
		return -ENODEV;
	if (disk->maker->state == ENTRY_RUNNING && changes)
		return fail(
			error, EBUSY,
			"The entry that makes '%s' is running, so its parameters cannot change.",
			name);
	rc = disk->maker->state == ENTRY_RUNNING
		     ? accept_by_rescanning(disk->maker, name, error)
		     : accept_by_making(disk->maker, name, changes, error);
	disk = rc ? NULL : disk_lookup(name);
	if (disk && disk->bdev) {
		log_warning("%s: the operator has accepted it as it is now", name);
		forget_records_above(disk);
	}
	return rc;
}

int config_accept_change(const char *name, json_object *changes, struct error *error)
{
	struct declared_disk *disk = disk_find_waiting(name);
	char *own_name = xstrdup(disk ? disk->name : name);
	char *key = xstrdup(disk ? disk->maker->key : name);
	int rc;

	entry_find_at_rest(ENTRY_DEVICES, key);
	rc = accept_waiting(own_name, changes, error);
	free(key);
	free(own_name);
	return rc;
}
