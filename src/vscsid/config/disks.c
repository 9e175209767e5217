/* The names of block devices: which entry makes each, and which entries need it. */
#include <ctype.h>
#include <search.h>
#include <stdlib.h>

#include "devices.h"
#include "identities.h"
#include "private.h"
#include "redundancy.h"

static void *by_name;

/* ---- Finding ---- */

static int compare_names(const void *a, const void *b)
{
	return strcmp(*(char *const *)a, *(char *const *)b);
}

struct declared_disk *disk_lookup(const char *name)
{
	struct declared_disk **found = tfind(&name, &by_name, compare_names);

	return found ? *found : NULL;
}

static struct config_entry *find_numbering_entry(const char *name)
{
	size_t length = strlen(name);
	struct config_entry *entry;
	char *key;

	while (length && isdigit((unsigned char)name[length - 1]))
		length--;
	if (!name[length])
		return NULL;
	key = xasprintf("%.*s/#", (int)length, name);
	entry = entry_lookup(ENTRY_DEVICES, key);
	free(key);
	return entry;
}

struct config_entry *disk_find_maker(struct declared_disk *disk)
{
	return disk->maker ?: disk_declare(disk->name, find_numbering_entry(disk->name))->maker;
}

struct config_entry *disk_maker(const char *name)
{
	struct declared_disk *disk = disk_lookup(name);

	return disk && disk->maker && disk->maker->state != ENTRY_NEW ? disk->maker : NULL;
}

struct config_entry *disk_first_user(const char *name)
{
	const struct declared_disk *disk = disk_lookup(name);
	const struct disk_use *use;

	for (use = disk ? TAILQ_FIRST(&disk->uses) : NULL; use; use = TAILQ_NEXT(use, link))
		if (use->user->kind->role != ENTRY_SETTINGS)
			return use->user;
	return NULL;
}

bool disk_name_is_taken(const char *name)
{
	struct declared_disk *disk = disk_lookup(name);

	return bdev_find(name, NULL) || (disk && disk->maker);
}

/* ---- Declaring and removing ---- */

struct declared_disk *disk_declare(const char *name, struct config_entry *maker)
{
	struct declared_disk *disk = disk_lookup(name);

	if (!disk) {
		disk = xalloc(sizeof(*disk));
		disk->name = xstrdup(name);
		TAILQ_INIT(&disk->uses);
		tsearch(disk, &by_name, compare_names);
	}
	if (maker && !disk->maker) {
		disk->maker = maker;
		TAILQ_INSERT_TAIL(&maker->disks, disk, link);
	}
	return disk;
}

void disk_set_alias(struct declared_disk *disk, const char *alias)
{
	entry_will_change(disk->maker);
	free(disk->alias);
	disk->alias = xstrdup(alias);
}

static void leave_maker(struct declared_disk *disk)
{
	if (disk->maker)
		TAILQ_REMOVE(&disk->maker->disks, disk, link);
	disk->maker = NULL;
}

void disk_free_if_unused(struct declared_disk *disk)
{
	if (disk->bdev || disk->record || !TAILQ_EMPTY(&disk->uses) ||
	    (disk->maker && entry_names_its_disk(disk->maker->kind)))
		return;
	leave_maker(disk);
	tdelete(disk, &by_name, compare_names);
	free(disk->alias);
	free(disk->mismatch);
	free(disk->name);
	free(disk);
}

void disk_rename(struct declared_disk *disk, const char *name)
{
	disk_take_over_uses(disk, name);
	tdelete(disk, &by_name, compare_names);
	free(disk->name);
	disk->name = xstrdup(name);
	tsearch(disk, &by_name, compare_names);
}

void disk_remove(struct declared_disk *disk)
{
	char *name = xstrdup(disk->name);

	identity_forget(name);
	record_forget(disk);
	leave_maker(disk);
	disk_free_if_unused(disk);
	/* It is freed with its last user. */
	while ((disk = disk_lookup(name)) && !TAILQ_EMPTY(&disk->uses))
		if (!redundancy_outlives(TAILQ_FIRST(&disk->uses)->user, name))
			entry_remove(TAILQ_FIRST(&disk->uses)->user);
	free(name);
}

/* ---- Claims ---- */

static bool only_reads(const struct entry_kind *kind, json_object *params)
{
	return kind->only_reads && kind->only_reads(params);
}

static bool can_share(const struct entry_kind *kind, json_object *params,
		      const struct config_entry *other)
{
	return other->kind->role == ENTRY_SETTINGS || only_reads(kind, params) ||
	       only_reads(other->kind, other->params) ||
	       (kind->role == ENTRY_LUN && other->kind->role == ENTRY_LUN);
}

/* A running user holds the device itself, and the handler reports that. */
static int check_users(const struct declared_disk *disk, const struct entry_kind *kind,
		       json_object *params, const struct config_entry *self, struct error *error)
{
	const struct disk_use *use;

	/* Otherwise the saved configuration would use a disk that none of its entries makes. */
	if (disk->bdev && !disk_maker(disk->name))
		return fail(error, ENODEV, "'%.127s' is being deleted, or is not yet made.",
			    disk->name);
	TAILQ_FOREACH(use, &disk->uses, link) {
		const struct config_entry *user = use->user;

		if (user != self && user->state == ENTRY_WAITING && !can_share(kind, params, user))
			return fail(
				error, EBUSY,
				"'%.127s' is in use by the entry %s for '%.*s', and a second user "
				"could overwrite its data. Remove that one first.",
				disk->name, user->kind->method, entry_name_length(user), user->key);
	}
	return 0;
}

int disks_check_claims(const struct entry_kind *kind, json_object *params,
		       const struct config_entry *self, struct error *error)
{
	json_object *names = devices_named_in(kind->method, params);
	char *key = entry_key(kind, params);
	struct declared_disk *disk = kind->role == ENTRY_DEVICES ? disk_lookup(key) : NULL;
	int rc = 0;

	if (disk && disk_find_maker(disk) && disk->maker != self)
		rc = fail(error, EEXIST,
			  "A block device named '%s' exists already. Choose another name.", key);
	RPC_FOREACH(name, names) {
		disk = disk_lookup(json_object_get_string(name));
		rc = rc ?: disk ? check_users(disk, kind, params, self, error) : 0;
	}
	json_object_put(names);
	free(key);
	return rc;
}

/* ---- Those that are not running ---- */

static bool is_waiting(const struct declared_disk *disk)
{
	return !disk->bdev && disk->maker && disk->maker->state != ENTRY_NEW;
}

struct declared_disk *disk_find_waiting(const char *name)
{
	struct declared_disk *disk = disk_lookup(name);
	bool is_alias = strchr(name, '/');
	uuid_t uuid;

	if (disk && is_waiting(disk))
		return disk;
	if (bdev_find(name, NULL) || (!is_alias && uuid_parse(name, uuid)))
		return NULL;
	for (disk = NULL; (disk = disk_next_waiting(disk));)
		if (is_alias ? !strcmp(disk->alias ?: "", name)
			     : disk->record && uuid_compare(disk->record->uuid, uuid) == 0)
			break;
	return disk;
}

struct declared_disk *disk_next(struct declared_disk *previous)
{
	struct config_entry *maker = previous ? previous->maker : NULL;
	struct declared_disk *disk = previous ? TAILQ_NEXT(previous, link) : NULL;

	while (!disk && (maker = entry_next(ENTRY_DEVICES, maker)))
		disk = maker->state == ENTRY_NEW ? NULL : TAILQ_FIRST(&maker->disks);
	return disk;
}

struct declared_disk *disk_next_waiting(struct declared_disk *previous)
{
	do
		previous = disk_next(previous);
	while (previous && previous->bdev);
	return previous;
}

bool disk_expected_uuid(const struct declared_disk *disk, uuid_t uuid)
{
	struct bdev_identity given;

	uuid_clear(uuid);
	if (disk->record)
		uuid_copy(uuid, disk->record->uuid);
	else if (identity_find(disk->name, &given))
		uuid_copy(uuid, given.uuid);
	else if (disk->maker && entry_names_its_disk(disk->maker->kind))
		rpc_uuid(disk->maker->params, "uuid", uuid);
	return !uuid_is_null(uuid);
}

int disk_check_uuid(const char *name, const uuid_t uuid, struct error *error)
{
	const struct declared_disk *disk = disk_lookup(name);
	const struct config_entry *maker =
		(disk ? disk->maker : NULL) ?: find_numbering_entry(name);
	/* Between two entries of a file that have never run, the first to run has it. */
	bool is_new = current_attempt && current_attempt->by_operator;
	uuid_t reserved;

	if (disk && disk->record && uuid_compare(disk->record->uuid, uuid) == 0)
		return 0;
	for (struct declared_disk *other = NULL; (other = disk_next_waiting(other));)
		if (other->maker != maker && (other->record || is_new) &&
		    disk_expected_uuid(other, reserved) && uuid_compare(reserved, uuid) == 0)
			return fail(
				error, EEXIST,
				"'%s' would have the same UUID as '%s', which is waiting. If it is "
				"that disk, give it that name. Otherwise give it another UUID.",
				name, other->name);
	return 0;
}

static bool is_withheld(const struct declared_disk *disk)
{
	const struct config_entry *maker = disk->maker;

	return disk->mismatch && maker &&
	       (maker->state == ENTRY_RUNNING || (!entry_is_blocked(maker) && maker->failure &&
						  maker->failure->errnum == EMEDIUMTYPE));
}

const char *disk_waiting_state(const struct declared_disk *disk)
{
	return is_withheld(disk) ? "withheld" : "waiting";
}

struct error disk_waiting_reason(const struct declared_disk *disk)
{
	const struct config_entry *maker = disk->maker;
	const char *fault =
		maker && maker->kind->why_missing ? maker->kind->why_missing(disk->name) : NULL;
	struct error reason;

	if (is_withheld(disk))
		error_set(&reason, "%s", disk->mismatch);
	else if (!maker && strchr(disk->name, '/'))
		error_set(&reason, "No volume store that is open has that volume.");
	else if (!maker)
		error_set(&reason, "No device that is running has that name or UUID.");
	else if (fault)
		error_set(&reason, "%s", fault);
	else if (maker->state == ENTRY_RUNNING)
		error_set(&reason, "'%.*s' is there, but has no such disk now.",
			  entry_name_length(maker), maker->key);
	else
		reason = entry_reason(maker);
	return reason;
}
