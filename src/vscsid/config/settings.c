/*
 * What is set on a disk, such as its rate limits. It is kept as calls, for when the disk returns.
 */
#include "devices.h"
#include "private.h"

#define MAX_DEFERRED_CALLS 256

static struct entry_list waiting = TAILQ_HEAD_INITIALIZER(waiting); /* for their disks */
static bool applying;

static struct config_entry *settings_of(const char *disk)
{
	struct config_entry *entry = entry_lookup(ENTRY_SETTINGS, disk) ?: entry_add_settings(disk);

	entry_will_change(entry);
	return entry;
}

int disk_defer_setting(const char *name, struct rpc_call *call)
{
	json_object *calls = settings_of(name)->params;

	if (rpc_length(calls) == MAX_DEFERRED_CALLS)
		return fail(&call->error, ENOSPC,
			    "%d settings wait for '%.127s' already. Make more once it is there.",
			    MAX_DEFERRED_CALLS, name);
	rpc_add_copies(rpc_add_call(calls, call->method), call->params);
	disk_suspend_settings(name);
	return 0;
}

void disk_suspend_settings(const char *name)
{
	struct config_entry *entry = entry_lookup(ENTRY_SETTINGS, name);

	if (entry)
		entry_move_to(entry, &waiting);
}

static void apply_calls(const struct config_entry *entry)
{
	RPC_FOREACH(setting, entry->params) {
		struct rpc_call call = { .method = rpc_string(setting, "method"),
					 .params = rpc_member(setting, "params") };

		if (rpc_run(&call) && !start_note_mistake(entry->origin, &call.error))
			log_error("%s: its setting %s is dropped: %s", entry->key, call.method,
				  call.error.text);
		json_object_put(call.result);
	}
}

/* A file may name the disk either way. */
void disk_apply_settings(struct declared_disk *disk)
{
	struct disk_use *use, *next;

	applying = true;
	for (use = TAILQ_FIRST(&disk->uses); use; use = next) {
		next = TAILQ_NEXT(use, link);
		if (use->user->kind->role != ENTRY_SETTINGS)
			continue;
		entry_move_to(use->user, NULL);
		apply_calls(use->user);
		if (strcmp(use->user->key, disk->name) != 0)
			entry_remove(use->user);
	}
	applying = false;
}

static void refresh_settings(struct declared_disk *disk)
{
	struct config_entry *entry = entry_lookup(ENTRY_SETTINGS, disk->name);
	json_object *calls = json_object_new_array();

	device_save_settings(disk->bdev, calls);
	if (entry ? !json_object_equal(entry->params, calls) : rpc_length(calls)) {
		entry = settings_of(disk->name);
		json_object_put(entry->params);
		entry->params = json_object_get(calls);
	}
	json_object_put(calls);
}

void disk_refresh_settings(const char *name)
{
	struct declared_disk *disk = disk_lookup(name);

	if (disk->ready && disk->maker)
		refresh_settings(disk);
}

void disk_refresh(struct declared_disk *disk)
{
	if (!disk->ready || !disk->maker)
		return;
	entry_will_change(disk->maker);
	device_refresh_params(disk->bdev, disk->maker->params);
	record_update(disk);
	refresh_settings(disk);
}

void disks_change_waiting_settings(const char *key, const char *value, json_object *changes)
{
	struct config_entry *entry;

	/* Replaying one disk's saved calls must not overwrite the others', which may be newer. */
	if (applying)
		return;
	TAILQ_FOREACH(entry, &waiting, queue_link) {
		RPC_FOREACH(setting, entry->params) {
			json_object *params = rpc_member(setting, "params");

			if (strcmp(rpc_string(params, key) ?: "", value) == 0) {
				entry_will_change(entry);
				rpc_add_copies(params, changes);
			}
		}
	}
}

json_object *disks_find_waiting_setting(const char *key, const char *value)
{
	struct config_entry *entry;

	/* The saved call that is being replayed is complete already. */
	if (applying)
		return NULL;
	TAILQ_FOREACH(entry, &waiting, queue_link) {
		RPC_FOREACH(setting, entry->params) {
			json_object *params = rpc_member(setting, "params");

			if (strcmp(rpc_string(params, key) ?: "", value) == 0)
				return params;
		}
	}
	return NULL;
}
