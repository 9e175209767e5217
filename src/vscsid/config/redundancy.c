#include "redundancy.h"

#include "devices.h"
#include "private.h"

#define PATIENCE_NS (10 * NS_PER_S)

bool entry_is_redundant(const struct config_entry *entry)
{
	return entry->kind->redundancy && entry->kind->redundancy->applies(entry->params);
}

static struct bdev *device_of(const struct config_entry *entry)
{
	const struct declared_disk *disk = TAILQ_FIRST(&entry->disks);

	return entry->state == ENTRY_RUNNING && disk ? disk->bdev : NULL;
}

/* ---- Starting ---- */

static bool is_on_its_way(struct declared_disk *disk)
{
	struct config_entry *maker = disk && !disk->ready ? disk_find_maker(disk) : NULL;
	struct blocker blocker;

	if (!maker || maker->state == ENTRY_RUNNING || entry_check_depth(maker, NULL))
		return false;
	blocker = entry_blocker(maker);
	if (blocker.disk)
		return is_on_its_way(disk_lookup(blocker.disk->name));
	return !(blocker.entry ?: maker)->failure;
}

static bool any_is_on_its_way(json_object *names)
{
	bool found = false;

	RPC_FOREACH(name, names) {
		found = found || is_on_its_way(disk_lookup(json_object_get_string(name)));
	}
	return found;
}

bool redundancy_await_disks(json_object *names)
{
	const struct attempt *attempt = current_attempt;
	bool declared = true;

	if (!attempt || !attempt->entry || attempt->entry->state != ENTRY_WAITING)
		return false;
	if (!attempt->by_operator) {
		control_wait_deadline(&rpc_wait_key, !attempt->entry || !any_is_on_its_way(names),
				      monotonic_ns() + PATIENCE_NS);
		return true;
	}
	RPC_FOREACH(name, names) {
		declared &= disk_name_is_taken(json_object_get_string(name));
	}
	return declared;
}

void redundancy_offer_disks(const struct config_entry *entry)
{
	struct bdev *bdev = entry_is_redundant(entry) ? device_of(entry) : NULL;

	for (unsigned i = 0; bdev && i < entry->use_count; i++)
		if (entry->uses[i].disk->ready)
			entry->kind->redundancy->offer(bdev, entry->uses[i].disk->bdev);
}

/* ---- Changing the list ---- */

static bool depends_on(const struct config_entry *upper, const struct config_entry *lower)
{
	for (unsigned i = 0; upper && upper != lower && i < upper->use_count; i++)
		if (depends_on(upper->uses[i].disk->maker, lower))
			return true;
	return upper == lower;
}

int redundancy_check_disk(const struct config_entry *entry, const char *name, struct error *error)
{
	json_object *params = json_object_new_object();
	int rc;

	rpc_add_string(params, "name", entry->key);
	rpc_add_string(rpc_add_array(params, entry->kind->redundancy->param), NULL, name);
	rc = disks_check_claims(entry->kind, params, entry, error);
	json_object_put(params);
	if (rc == 0 && depends_on(disk_maker(name), entry))
		return fail(error, EINVAL, "'%s' cannot be a member of '%s', which it depends on.",
			    name, entry->key);
	return rc ?: disk_check_stackable(name, error);
}

/* A saved file lists each device after those that it is on. */
static void keep_in_order(struct config_entry *entry)
{
	struct declared_disk *disk;
	struct disk_use *use;

	entry_follow_its_bases(entry);
	TAILQ_FOREACH(disk, &entry->disks, link)
		TAILQ_FOREACH(use, &disk->uses, link)
			keep_in_order(use->user);
}

/* By its uses, which have each disk's own name whatever the list calls it. */
static void set_disks(struct config_entry *entry, const char *without, const char *with)
{
	json_object *params = json_object_new_object(), *names;
	struct bdev *bdev = device_of(entry);

	rpc_add_copies(params, entry->params);
	names = rpc_add_array(params, entry->kind->redundancy->param);
	for (unsigned i = 0; i < entry->use_count; i++)
		if (!without || strcmp(entry->uses[i].disk->name, without) != 0)
			rpc_add_string(names, NULL, entry->uses[i].disk->name);
	if (with)
		rpc_add_string(names, NULL, with);
	entry_set_call(entry, entry->kind, params);
	json_object_put(params);
	if (bdev)
		device_set_params(bdev, entry->params);
	keep_in_order(entry);
	entry_wake(entry);
}

static unsigned count_uses(const struct config_entry *entry, const char *name)
{
	unsigned count = 0;

	for (unsigned i = 0; i < entry->use_count; i++)
		count += !strcmp(entry->uses[i].disk->name, name);
	return count;
}

void redundancy_add_disk(struct config_entry *entry, const char *name)
{
	if (!count_uses(entry, name))
		set_disks(entry, NULL, name);
}

bool redundancy_remove_disk(struct config_entry *entry, const char *name)
{
	unsigned count = count_uses(entry, name);

	if (count == entry->use_count)
		return false;
	if (count)
		set_disks(entry, name, NULL);
	return true;
}

bool redundancy_outlives(struct config_entry *entry, const char *name)
{
	struct bdev *bdev = device_of(entry);

	if (!entry_is_redundant(entry) || entry->state == ENTRY_NEW ||
	    (bdev && entry->kind->redundancy->needs(bdev, name)))
		return false;
	return redundancy_remove_disk(entry, name);
}
