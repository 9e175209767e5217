/* Rate limits of single devices, and of named groups. A group lasts while it has a member. */
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "qos.h"

struct qos_group {
	char name[NAME_BYTES]; /* first, so that a name serves as a key */
	struct bdev_budget *budget;
	LIST_HEAD(, device_record) members;
};

static void *groups; /* a tsearch() tree */

static const struct {
	const char *param;
	uint64_t unit;
} rates[BDEV_RATE_COUNT] = {
	[BDEV_RATE_IOS] = { "rw_ios_per_sec", 1 },
	[BDEV_RATE_BYTES] = { "rw_mbytes_per_sec", MiB },
	[BDEV_RATE_READ_BYTES] = { "r_mbytes_per_sec", MiB },
	[BDEV_RATE_WRITE_BYTES] = { "w_mbytes_per_sec", MiB },
};

static int compare_names(const void *a, const void *b)
{
	return strcmp(a, b);
}

static struct qos_group *find_or_create_group(const char *name)
{
	struct qos_group **found = tfind(name, &groups, compare_names), *group;

	if (found)
		return *found;
	group = xalloc(sizeof(*group));
	memcpy(group->name, name, strlen(name));
	group->budget = bdev_budget_create();
	tsearch(group, &groups, compare_names);
	return group;
}

/* `group` may be NULL. */
static void move_to_group(struct bdev *bdev, struct qos_group *group)
{
	struct device_record *record = device_record(bdev);
	struct qos_group *old = record->qos_group;

	if (group == old)
		return;
	record->qos_group = group;
	bdev_set_group_budget(bdev, group ? group->budget : NULL);
	if (old)
		LIST_REMOVE(record, qos_link);
	if (group)
		LIST_INSERT_HEAD(&group->members, record, qos_link);
	if (old && LIST_EMPTY(&old->members)) {
		tdelete(old, &groups, compare_names);
		bdev_budget_free(old->budget);
		free(old);
	}
}

static void leave_group(struct bdev *bdev)
{
	move_to_group(bdev, NULL);
}

static void hand_over_group(struct bdev *from, struct bdev *to)
{
	move_to_group(to, device_record(from)->qos_group);
	leave_group(from);
}

static void add_rates(json_object *to, const struct bdev_budget *budget)
{
	for (unsigned rate = 0; rate < BDEV_RATE_COUNT; rate++)
		rpc_add_number(to, rates[rate].param,
			       bdev_budget_get(budget, rate) / rates[rate].unit);
}

void qos_describe(struct bdev *bdev, json_object *listing)
{
	const struct qos_group *group = device_record(bdev)->qos_group;

	add_rates(rpc_add_object(listing, "assigned_rate_limits"), bdev_own_budget(bdev));
	if (group) {
		json_object *entry = rpc_add_object(listing, "qos_group");

		rpc_add_string(entry, "name", group->name);
		add_rates(entry, group->budget);
	}
}

static json_object *save_budget(struct bdev *bdev, const struct bdev_budget *budget,
				json_object *calls)
{
	json_object *params = rpc_add_call(calls, "bdev_set_qos_limit");

	rpc_add_string(params, "name", bdev->name);
	add_rates(params, budget);
	return params;
}

static void save(struct bdev *bdev, json_object *calls)
{
	const struct qos_group *group = device_record(bdev)->qos_group;
	const struct bdev_budget *own = bdev_own_budget(bdev);
	bool limited = false;

	for (unsigned rate = 0; rate < BDEV_RATE_COUNT; rate++)
		limited |= bdev_budget_get(own, rate) != 0;
	if (limited)
		save_budget(bdev, own, calls);
	if (group)
		rpc_add_string(save_budget(bdev, group->budget, calls), "group", group->name);
}

/* Undo runs in reverse: it restores the joined group's rates first, then the old group. */
static void note_undo(struct bdev *bdev, const char *joined_name, json_object *undo)
{
	const struct qos_group *left = device_record(bdev)->qos_group;
	struct qos_group **joined = joined_name ? tfind(joined_name, &groups, compare_names) : NULL;

	rpc_add_string(save_budget(bdev, bdev_own_budget(bdev), undo), "group", left ? NULL : "");
	if (left)
		rpc_add_string(save_budget(bdev, left->budget, undo), "group", left->name);
	if (joined)
		rpc_add_string(save_budget(bdev, (*joined)->budget, undo), "group", joined_name);
}

/* Returns whether any has changed. */
static bool set_rates(struct bdev_budget *budget, json_object *params)
{
	bool changed = false;

	for (unsigned rate = 0; rate < BDEV_RATE_COUNT; rate++) {
		uint64_t per_second = rpc_number(params, rates[rate].param) * rates[rate].unit;

		if (!rpc_member(params, rates[rate].param))
			continue;
		changed |= per_second != bdev_budget_get(budget, rate);
		bdev_budget_set(budget, rate, per_second);
	}
	return changed;
}

/* Every member's saved call has the group's rates, also while that member waits for its storage. */
static void save_group_rates(const struct qos_group *group)
{
	json_object *changes = json_object_new_object();
	const struct device_record *member;

	add_rates(changes, group->budget);
	disks_change_waiting_settings("group", group->name, changes);
	json_object_put(changes);
	LIST_FOREACH(member, &group->members, qos_link)
		disk_refresh_settings(member->bdev->name);
}

/* What it sets on a group takes effect at once, so that all members' saved calls agree. */
static void note_deferred(json_object *params)
{
	const char *name = rpc_string(params, "group");
	struct qos_group **group;
	json_object *changes;

	if (!name || !*name)
		return;
	changes = json_object_new_object();
	rpc_add_copies(changes, params);
	json_object_object_del(changes, "name");
	disks_change_waiting_settings("group", name, changes);
	json_object_put(changes);
	group = tfind(name, &groups, compare_names);
	if (group && set_rates((*group)->budget, params))
		save_group_rates(*group);
}

/* A group whose members all wait has its rates only in their saved calls. */
static void join_group(struct bdev *bdev, const char *name)
{
	struct qos_group *group = find_or_create_group(name);

	if (LIST_EMPTY(&group->members))
		set_rates(group->budget, disks_find_waiting_setting("group", name));
	move_to_group(bdev, group);
}

static int set_qos_limit(struct rpc_call *call)
{
	struct bdev *bdev = device_named(call, "name", NULL);
	const char *group = rpc_string(call->params, "group");
	struct bdev_budget *budget;

	if (!bdev)
		return -ENODEV;
	if (json_object_object_length(call->params) == 1)
		return fail(&call->error, EINVAL,
			    "No limit is given. Give one such as rw_ios_per_sec, or a group.");
	if (group && *group && name_check("group", group, &call->error))
		return -EINVAL;
	if (call->undo)
		note_undo(bdev, group, call->undo);
	if (group && *group)
		join_group(bdev, group);
	else if (group)
		leave_group(bdev);
	budget = group && *group ? bdev_group_budget(bdev) : bdev_own_budget(bdev);
	if (set_rates(budget, call->params) && group && *group)
		save_group_rates(device_record(bdev)->qos_group);
	return 0;
}

static struct device_setting setting = {
	.save = save, .forget = leave_group, .move = hand_over_group, .note_deferred = note_deferred
};
DEVICE_SETTING_REGISTER(setting)

static const struct rpc_handler handlers[] = {
	{ "bdev_set_qos_limit", set_qos_limit },
};
RPC_REGISTER(handlers)
