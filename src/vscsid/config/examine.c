/* Which devices are examined, and when. A worker does it, as the storage may hang. */
#include "examine.h"

#include "devices.h"
#include "private.h"
#include "vscsi/bdev/identity.h"

/* For a device to show that it holds something. One that hangs must not hold up others for long. */
#define FIRST_LOOK_NS NS_PER_S

/* The devices that one entry has just made. */
struct batch {
	struct workqueue workqueue;
	struct message message;
	uint64_t number;		  /* 0 while it is free */
	const struct config_entry *maker; /* only compared; NULL once it has started */
	json_object *to_examine;
	bool supplies; /* one of them is needed by something that has been found */
	bool has_found;
	SLIST_ENTRY(batch) link;
};

static const struct examiner *examiner;
static SLIST_HEAD(, batch) batches;
static _Thread_local struct batch *own_batch;
static uint64_t last_number, last_begun_ns;
static unsigned pending;
static json_object *expected;	/* names as keys: to be examined even if others are not */
static json_object *exclusions; /* for each file that is loading, an object with names as keys */

void examiner_register(const struct examiner *added)
{
	examiner = added;
}

/* ---- Which devices ---- */

json_object *examine_exclude(json_object *steps)
{
	json_object *excluded = json_object_new_object();

	RPC_FOREACH(step, steps) {
		const char *method = rpc_string(step, "method");
		json_object *names;

		if (!method || !entry_kind_of(method))
			continue;
		names = devices_named_in(method, rpc_member(step, "params"));
		RPC_FOREACH(name, names) {
			rpc_add_bool(excluded, json_object_get_string(name), true);
		}
		json_object_put(names);
	}
	exclusions = exclusions ?: json_object_new_array();
	return rpc_add(exclusions, NULL, excluded);
}

void examine_end_exclusion(json_object *excluded)
{
	for (size_t i = rpc_length(exclusions); i--;)
		if (json_object_array_get_idx(exclusions, i) == excluded)
			json_object_array_del_idx(exclusions, i, 1);
}

static bool is_claimed_as(const char *name)
{
	bool claimed = disk_first_user(name);

	RPC_FOREACH(excluded, exclusions) {
		claimed |= rpc_bool(excluded, name);
	}
	return claimed;
}

static bool is_claimed(const struct bdev *bdev)
{
	char lower[UUID_STR_LEN], upper[UUID_STR_LEN];

	uuid_unparse_lower(bdev->uuid, lower);
	uuid_unparse_upper(bdev->uuid, upper);
	return is_claimed_as(bdev->name) || is_claimed_as(lower) || is_claimed_as(upper);
}

static bool is_on_found_disk(struct bdev *bdev)
{
	const struct config_entry *maker = disk_maker(bdev->name);
	bool found = !maker || maker->kind->finds_disks;
	struct bdev *base;

	for (unsigned i = 0; !found && (base = bdev_base(bdev, i)); i++)
		found = is_on_found_disk(base);
	return found;
}

static bool may_examine(struct bdev *bdev)
{
	return attempts_are_on() && !is_claimed(bdev) && !bdev_is_stale(bdev, NULL) &&
	       !is_on_found_disk(bdev);
}

void examine_now(struct bdev *bdev)
{
	char name[NAME_BYTES];

	memcpy(name, bdev->name, sizeof(name));
	if (may_examine(bdev))
		examiner->examine(name);
}

void examine_when_made(const char *name)
{
	expected = expected ?: json_object_new_object();
	rpc_add_bool(expected, name, true);
}

bool examines_by_itself(void)
{
	const struct config_entry *entry = entry_named(ENTRY_OPTIONS, EXAMINE_OPTIONS_KEY);

	return !entry || rpc_bool(entry->params, "auto_examine");
}

/* ---- When ---- */

void examine_note_find(void)
{
	if (own_batch)
		own_batch->has_found = true;
}

static void run_batch(struct message *message)
{
	struct batch *batch = container_of(message, struct batch, message);

	control_lock();
	batch->maker = NULL;
	own_batch = batch;
	if (batch->supplies && attempts_are_on())
		examiner->supply();
	RPC_FOREACH(name, batch->to_examine) {
		struct bdev *bdev = bdev_find(json_object_get_string(name), NULL);

		if (bdev)
			examine_now(bdev);
	}
	json_object_put(batch->to_examine);
	own_batch = NULL;
	batch->number = 0;
	pending--;
	control_wake(&rpc_wait_key);
	control_unlock();
}

static struct batch *batch_of(const struct config_entry *maker)
{
	struct batch *batch, *spare = NULL;

	SLIST_FOREACH(batch, &batches, link) {
		if (batch->maker == maker)
			return batch;
		spare = batch->number ? spare : batch;
	}
	batch = spare ?: xalloc(sizeof(*batch));
	if (!spare)
		SLIST_INSERT_HEAD(&batches, batch, link);
	batch->number = ++last_number;
	batch->maker = maker;
	batch->to_examine = json_object_new_array();
	batch->supplies = batch->has_found = false;
	last_begun_ns = monotonic_ns();
	pending++;
	workqueue_post(&batch->workqueue, &batch->message, run_batch);
	return batch;
}

void examine_soon(struct declared_disk *disk)
{
	struct bdev *bdev = disk->bdev;
	bool is_blank = bdev->ephemeral && !bdev_base(bdev, 0);

	if (examiner->needs(bdev))
		batch_of(disk->maker)->supplies = true;
	else if (!is_blank && (examines_by_itself() || rpc_bool(expected, disk->name)) &&
		 may_examine(bdev))
		rpc_add_string(batch_of(disk->maker)->to_examine, NULL, disk->name);
}

unsigned examinations_pending(void)
{
	return pending;
}

uint64_t examinations_begun(void)
{
	return last_number;
}

static bool have_ended(uint64_t begun, bool only_fruitful)
{
	const struct batch *batch;

	SLIST_FOREACH(batch, &batches, link)
		if (batch->number > begun &&
		    (!only_fruitful || batch->has_found || batch->supplies))
			return false;
	return true;
}

static void await_end(uint64_t begun, bool only_fruitful, uint64_t deadline_ns)
{
	control_wait_deadline(&rpc_wait_key, have_ended(begun, only_fruitful) || rpc_is_stopping(),
			      deadline_ns);
}

void examinations_await_all(uint64_t patience_ns)
{
	await_end(0, false, monotonic_ns() + patience_ns);
}

void examinations_await_finds(uint64_t begun, uint64_t patience_ns)
{
	uint64_t start_ns = monotonic_ns();

	await_end(begun, false, start_ns + FIRST_LOOK_NS);
	await_end(begun, true, start_ns + patience_ns);
}

static bool could_be_found(const struct declared_disk *disk)
{
	return !disk->ready && (!disk->maker || disk->maker->kind->finds_disks);
}

static bool entry_awaits_a_find(void)
{
	for (enum entry_role role = 0; role < ENTRY_ROLE_COUNT; role++)
		for (struct config_entry *entry = NULL; (entry = entry_next(role, entry));)
			for (unsigned i = 0; i < entry->use_count; i++)
				if (could_be_found(entry->uses[i].disk))
					return true;
	return false;
}

bool examinations_matter(void)
{
	return pending && (monotonic_ns() < last_begun_ns + FIRST_LOOK_NS || !have_ended(0, true) ||
			   entry_awaits_a_find());
}

/* ---- Around a call ---- */

int examiner_before_call(struct rpc_call *call)
{
	json_object *names = devices_named_in(call->method, call->params);
	int rc = 0;

	RPC_FOREACH(item, names) {
		const char *name = json_object_get_string(item);
		const struct bdev *bdev = bdev_find(name, NULL);

		if (!rc && (!bdev || !disk_maker(bdev->name)))
			rc = examiner->adopt(name, &call->error);
	}
	json_object_put(names);
	return rpc_fail(call, rc);
}

void examiner_after_call(void)
{
	examiner->after_call();
}

/* ---- What has been found ---- */

struct config_entry *entry_adopt(const char *method, json_object *params)
{
	struct config_entry *entry = entry_add(entry_kind_of(method), params);

	entry_set_state(entry, ENTRY_RUNNING);
	config_keep_soon();
	return entry;
}

void entry_amend(struct config_entry *entry, json_object *params)
{
	entry_set_call(entry, entry->kind, params);
}

void disk_adopt(struct config_entry *entry, const char *name, const char *alias)
{
	struct declared_disk *disk = disk_declare(name, entry);

	if (disk->maker != entry)
		return;
	disk_set_alias(disk, alias);
	if (disk->bdev && entry->state == ENTRY_RUNNING)
		disk_make_ready(disk);
	config_keep_soon();
}

void disk_disown(const char *name)
{
	struct declared_disk *disk = disk_lookup(name);

	if (disk)
		disk_remove(disk);
}
