/*
 * The entries that use a moved disk name its destination from then on. Some devices are named after
 * their base, as the parts of a split are. Those get new names, and their users follow in turn.
 */
#include "moves.h"

#include <stdlib.h>

#include "devices.h"
#include "identities.h"
#include "private.h"

/* A UUID may have gone to the new name already. */
static bool names(json_object *value, const struct declared_disk *disk, const char *new_name)
{
	const struct bdev *named = bdev_find(json_object_get_string(value), NULL);

	return named && (named == disk->bdev || !strcmp(named->name, new_name));
}

static json_object *params_with(const struct config_entry *user, const struct declared_disk *disk,
				const char *new_name)
{
	json_object *params = json_object_new_object();

	rpc_add_copies(params, user->params);
	json_object_object_foreach(params, key, value) {
		const char *type =
			rpc_string(rpc_declared_param(user->kind->method, key), "type") ?: "";

		if (!strcmp(type, "device") && names(value, disk, new_name))
			rpc_add_string(params, key, new_name);
		for (size_t i = 0; !strcmp(type, "devices") && i < rpc_length(value); i++)
			if (names(json_object_array_get_idx(value, i), disk, new_name))
				json_object_array_put_idx(value, i,
							  json_object_new_string(new_name));
	}
	return params;
}

/* What `disk` would be called if its maker had these parameters. NULL if that is no change. */
static char *name_under(const struct declared_disk *disk, json_object *params)
{
	const struct config_entry *maker = disk->maker;
	char *key = entry_key(maker->kind, params), *name = NULL;

	if (strcmp(key, maker->key) != 0)
		name = xasprintf("%.*s%s", (int)strcspn(key, "/"), key,
				 disk->name + strcspn(maker->key, "/"));
	free(key);
	return name;
}

/* ---- Checking ---- */

static int check_users(const struct declared_disk *disk, const char *new_name, struct error *error);

static int check_rename(const struct declared_disk *disk, const char *name, struct error *error)
{
	if (!disk->ready)
		return fail(error, EBUSY, "'%s' is not running, and would have to be renamed.",
			    disk->name);
	if (strlen(name) >= NAME_BYTES || disk_lookup(name))
		return fail(error, EEXIST,
			    "'%s' would become '%.160s', which is taken or too long.", disk->name,
			    name);
	return check_users(disk, name, error);
}

static int check_user(const struct config_entry *user, json_object *params, struct error *error)
{
	const struct declared_disk *made;
	int rc = 0;

	if (user->state == ENTRY_NEW || user->attempt || user->load)
		return fail(error, EBUSY, "The entry %s for '%.*s' is being made or changed.",
			    user->kind->method, entry_name_length(user), user->key);
	TAILQ_FOREACH(made, &user->disks, link) {
		char *name = name_under(made, params);

		rc = rc ?: name ? check_rename(made, name, error) : 0;
		free(name);
	}
	return rc;
}

static int check_users(const struct declared_disk *disk, const char *new_name, struct error *error)
{
	const struct disk_use *use;
	int rc = 0;

	TAILQ_FOREACH(use, &disk->uses, link) {
		json_object *params;

		if (rc || use->user->kind->role == ENTRY_SETTINGS)
			continue;
		params = params_with(use->user, disk, new_name);
		rc = check_user(use->user, params, error);
		json_object_put(params);
	}
	return rc;
}

static int check_declared(const struct bdev *bdev, struct error *error)
{
	const struct config_entry *maker = disk_maker(bdev->name);

	if (maker && !maker->load && disk_lookup(bdev->name)->ready)
		return 0;
	return fail(error, EBUSY, "'%s' is being made or deleted.", bdev->name);
}

static int check(struct bdev *from, struct bdev *to, struct error *error)
{
	return check_declared(from, error) ?: check_declared(to, error)
		       ?: device_check_unused(to, error)
		       ?: check_users(disk_lookup(from->name), to->name, error);
}

/* ---- Following ---- */

static void redirect_users(struct declared_disk *disk, const char *new_name);

/* The users wait under the new name, which has no device until this one takes it. */
static void rename_disk(struct declared_disk *disk, const char *name)
{
	entry_remove(
		entry_lookup(ENTRY_SETTINGS, disk->name)); /* they are saved again afterwards */
	identity_forget(disk->name);
	redirect_users(disk, name);
	disk_rename(disk, name);
	bdev_rename(disk->bdev, name);
	identity_declare(disk->bdev);
}

static void redirect(struct config_entry *user, json_object *params)
{
	struct declared_disk *made;

	TAILQ_FOREACH(made, &user->disks, link) {
		char *name = name_under(made, params);

		if (name)
			rename_disk(made, name);
		free(name);
	}
	entry_set_call(user, user->kind, params);
	TAILQ_FOREACH(made, &user->disks, link)
		if (made->ready)
			device_set_params(made->bdev, user->params);
}

static void redirect_users(struct declared_disk *disk, const char *new_name)
{
	struct config_entry *user;

	while ((user = disk_first_user(disk->name))) {
		json_object *params = params_with(user, disk, new_name);

		redirect(user, params);
		json_object_put(params);
	}
}

/* Their records and settings may have changed, and a file lists each after its bases. */
static void refresh_stack(struct declared_disk *disk)
{
	struct declared_disk *made;
	struct disk_use *use;

	disk_refresh(disk);
	TAILQ_FOREACH(use, &disk->uses, link) {
		entry_follow_its_bases(use->user);
		TAILQ_FOREACH(made, &use->user->disks, link)
			refresh_stack(made);
	}
}

static void follow(struct bdev *from, struct bdev *to)
{
	identity_declare(from);
	identity_declare(to);
	device_move_settings(from, to);
	redirect_users(disk_lookup(from->name), to->name);
	disk_refresh(disk_lookup(from->name));
	refresh_stack(disk_lookup(to->name));
}

struct bdev_move_hooks config_move_hooks(void)
{
	return (struct bdev_move_hooks){ check, follow,
					 config_is_kept() ? config_keep_again : NULL };
}
