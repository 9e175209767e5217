/*
 * Finding stores on new devices. A guest may have forged one, so it gives way to any user of its
 * device, and to any store in the configuration that has its name or one of its UUIDs.
 */
#include <inttypes.h>
#include <string.h>

#include "lvol.h"
#include "spdk/saved.h"
#include "vscsi/bdev/signature.h"

/* So that a forged store cannot take all memory. It is 32 TiB in clusters of the default size. */
#define MOST_FOUND_CLUSTERS BIT(23)

static json_object *reserved_names; /* as keys: of stores that are being made or renamed */
static json_object *passed_over; /* by device: the "name" and "uuid" of a store that is kept out */
static bool has_used_ram;	 /* until then no device on a RAM disk can hold a store */

/* ---- Names ---- */

static bool name_is_taken(const char *name, const struct bdev *old_base)
{
	struct lvol_store *store = store_by_name(name);

	return (store && store_info(store).base != old_base) || store_entry_by_name(name) ||
	       rpc_bool(reserved_names, name);
}

int store_reserve_name(const char *name, const struct bdev *old_base, struct error *error)
{
	if (name_is_taken(name, old_base))
		return fail(error, EEXIST,
			    "A volume store named '%s' exists already. Choose another name.", name);
	reserved_names = reserved_names ?: json_object_new_object();
	rpc_add_bool(reserved_names, name, true);
	return 0;
}

void store_release_name(const char *name)
{
	json_object_object_del(reserved_names, name);
}

static bool would_take_a_name(struct lvol_store *store)
{
	struct lvol_store_info info = store_info(store);

	if (name_is_taken(info.name, NULL) || store_by_uuid(info.uuid) ||
	    store_entry_by_uuid(info.uuid))
		return true;
	for (struct lvol *volume = NULL; (volume = lvol_next(store, volume));) {
		struct uuid_text uuid = uuid_text(volume_info(volume).uuid);

		if (bdev_find(uuid.text, NULL) || disk_find_waiting(uuid.text))
			return true;
	}
	return false;
}

static void pass_over(struct lvol_store *store)
{
	struct lvol_store_info info = store_info(store);
	json_object *label;

	passed_over = passed_over ?: json_object_new_object();
	label = rpc_add_object(passed_over, info.base->name);
	rpc_add_string(label, "name", info.name);
	rpc_add_uuid(label, "uuid", info.uuid);
}

/* Of two that have only been found, the first may be the forgery, or the stale copy. */
static int check_unambiguous(struct lvol_store *store, bool by_name, struct error *error)
{
	struct lvol_store_info info = store_info(store);

	if (!passed_over || store_record(store)->adopted)
		return 0;
	json_object_object_foreach(passed_over, device, label) {
		const struct bdev *other = bdev_find(device, NULL);

		if (other && !device_has_user(other) &&
		    (!strcmp(rpc_string(label, "uuid"), uuid_text(info.uuid).text) ||
		     (by_name && !strcmp(rpc_string(label, "name"), info.name))))
			return fail(error, ENOTUNIQ,
				    "Both '%s' and '%s' hold a volume store '%s'. Choose one "
				    "with " STORE_METHOD ".",
				    info.base->name, device, info.name);
	}
	return 0;
}

struct lvol_store *store_to_change(struct rpc_call *call)
{
	struct lvol_store *store = open_store_named(call, "uuid");

	if (!store || check_unambiguous(store, !rpc_member(call->params, "uuid"), &call->error))
		return NULL;
	return store_adopt(store, &call->error);
}

/* ---- Giving way ---- */

bool device_has_user(const struct bdev *bdev)
{
	for (const struct bdev_holder *holder = bdev->holder; holder; holder = holder->next)
		if (holder->access != BDEV_LIVE_READER)
			return true;
	return false;
}

static bool is_only_found(struct lvol_store *store)
{
	return store && !store_record(store)->adopted;
}

static struct lvol_store *find_rival(struct lvol_store *store)
{
	struct lvol_store *rival = store_by_name(store_info(store).name);

	if (!is_only_found(rival))
		rival = store_by_uuid(store_info(store).uuid);
	for (struct lvol *volume = NULL;
	     !is_only_found(rival) && (volume = lvol_next(store, volume));) {
		struct bdev *bdev = bdev_find(uuid_text(volume_info(volume).uuid).text, NULL);
		struct lvol *twin = bdev ? volume_find(bdev->name) : NULL;

		rival = twin ? volume_info(twin).store : NULL;
	}
	return is_only_found(rival) ? rival : NULL;
}

bool store_make_way(struct lvol_store *store)
{
	struct lvol_store *rival;

	while (store_is_open(store) && (rival = find_rival(store))) {
		uuid_t uuid;

		uuid_copy(uuid, store_info(rival).uuid);
		rival = store_at_rest(uuid);
		if (is_only_found(rival))
			store_close(rival);
	}
	return store_is_open(store);
}

static struct lvol_store *find_overtaken(void)
{
	for (struct lvol_store *store = NULL; (store = store_next(store));)
		if (is_only_found(store) && !store_record(store)->busy &&
		    device_has_user(store_info(store).base))
			return store;
	return NULL;
}

static void examine_passed_over(void)
{
	json_object *names = passed_over;

	passed_over = NULL;
	json_object_object_foreach(names, name, unused) {
		struct bdev *bdev = bdev_find(name, NULL);

		(void)unused;
		if (bdev)
			examine_now(bdev);
	}
	json_object_put(names);
}

static void close_overtaken(void)
{
	struct lvol_store *store;
	bool closed = false;

	for (; (store = find_overtaken()); closed = true) {
		const struct bdev *base = store_info(store).base;

		log_warning("%s: %s '%s' now uses it, so the volume store '%s' on it is closed",
			    base->name, base->holder->kind, base->holder->name,
			    store_record(store)->name);
		store_close(store);
	}
	if (closed && passed_over)
		examine_passed_over();
}

/* ---- Looking ---- */

void stores_note_device(const struct bdev *base)
{
	has_used_ram |= base->ephemeral;
}

static void look_for_spdks(struct bdev *bdev)
{
	alignas(PAGE_BYTES) char block[PAGE_BYTES] = "";
	struct iovec segment;
	struct bdev_io io = { .op = BDEV_READ,
			      .nblocks = 1,
			      .data = io_vec_over(&segment, block, bdev->block_size) };

	WITHOUT_CONTROL_LOCK(bdev_submit_and_wait(bdev, &io));
	if (io.status == BDEV_OK && !memcmp(block, SPDK_STORE_MAGIC, strlen(SPDK_STORE_MAGIC)))
		log_warning("%s: it holds an SPDK volume store, which is left alone. Copy its "
			    "volumes out with SPDK",
			    bdev->name);
}

static int check_label(struct bdev *bdev, const struct lvol_label *label, struct error *error)
{
	struct bdev_signature found = { 0 };

	if (label->clusters > MOST_FOUND_CLUSTERS)
		return fail(error, EFBIG, "It has over %" PRIu64 " clusters.", MOST_FOUND_CLUSTERS);
	if (label->first_is_damaged && bdev_find_signature(bdev, &found, error))
		return -EIO;
	if (found.text[0] && strcmp(found.text, LVOL_SIGNATURE) != 0)
		return fail(error, EINVAL, "The device has since been given %s.", found.text);
	return 0;
}

static bool is_wanted(struct lvol_store *store)
{
	for (struct lvol *volume = NULL; (volume = lvol_next(store, volume));)
		if (disk_first_user(uuid_text(volume_info(volume).uuid).text) ||
		    disk_first_user(volume_alias(volume).text))
			return true;
	return false;
}

static int open_found(struct bdev *bdev, struct error *error)
{
	struct lvol_store *store = lvol_store_open(bdev, false, error);

	if (!store)
		return -EIO;
	if (device_has_user(bdev) || store_on(bdev)) {
		lvol_store_close(store);
		return 0;
	}
	if (would_take_a_name(store)) {
		pass_over(store);
		lvol_store_close(store);
		return fail(error, EEXIST, "Another has its name, or one of its UUIDs.");
	}
	store_serve(store);
	store_publish(store);
	log_notice("%s: it holds the volume store '%s'", bdev->name, store_record(store)->name);
	return is_wanted(store) && !store_adopt(store, error) ? -EIO : 0;
}

static void look_on(struct bdev *bdev)
{
	struct lvol_label label;
	struct error error;
	int rc = lvol_probe(bdev, &label, &error);

	if (rc == 0)
		examine_note_find();
	if (rc == -ENOENT)
		look_for_spdks(bdev);
	else if (rc)
		log_warning("%s: no volume store is opened on it: %s", bdev->name, error.text);
	else if (!device_has_user(bdev) &&
		 (check_label(bdev, &label, &error) || open_found(bdev, &error)))
		log_warning("%s: the volume store '%s' on it is not used: %s", bdev->name,
			    label.name, error.text);
}

/* A flush does not count: a drive may get one as it is opened. */
static bool has_been_used(struct bdev *bdev)
{
	struct bdev_stats stats;
	bool used;

	bdev_get_stats(bdev, -1, &stats);
	used = stats.errors;
	for (unsigned op = 0; op < BDEV_OP_COUNT; op++)
		used |= stats.op[op].blocks != 0;
	return used;
}

/* How many are unused, from the device down through the splits that it is a part of. */
static unsigned count_unused(struct bdev *bdev)
{
	unsigned count = 0;

	for (; bdev && !has_been_used(bdev); bdev = bdev_partition_base(bdev, NULL))
		count++;
	return count;
}

static void examine(const char *name)
{
	struct bdev *bdev = bdev_find(name, NULL);
	struct bdev_holder guard;
	unsigned unused;

	if (!bdev || (bdev->ephemeral && !has_used_ram) || device_has_user(bdev) ||
	    store_on(bdev) || device_guard(bdev, &guard, NULL))
		return;
	if (passed_over)
		json_object_object_del(passed_over, name);
	unused = count_unused(bdev);
	look_on(bdev);
	bdev_release_holder(bdev, &guard);
	if (bdev->holder)
		return;
	/* A new device's statistics start from zero. */
	for (; bdev && unused--; bdev = bdev_partition_base(bdev, NULL))
		bdev_reset_stats(bdev, BDEV_STATS_TOTALS | BDEV_STATS_EXTREMES | BDEV_STATS_ERRORS);
}

/* ---- The base devices of clones ---- */

static bool needs_base(struct lvol_store *store, const struct bdev *bdev)
{
	if (!store_record(store)->adopted || disk_maker(bdev->name) == store_entry(store))
		return false;
	for (struct lvol *volume = NULL; (volume = lvol_next(store, volume));) {
		struct lvol_info info = volume_info(volume);

		if (info.external_uuid && !info.external &&
		    uuid_compare(info.external_uuid, bdev->uuid) == 0)
			return true;
	}
	return false;
}

static bool is_needed(const struct bdev *bdev)
{
	struct lvol_store *store = NULL;

	while ((store = store_next(store)) && !needs_base(store, bdev))
		;
	return store;
}

static void supply(void)
{
	json_object *stores = json_object_new_array();
	uuid_t uuid;

	for (struct lvol_store *store = NULL; (store = store_next(store));)
		rpc_add_uuid(stores, NULL, store_info(store).uuid);
	RPC_FOREACH(item, stores) {
		uuid_parse(json_object_get_string(item), uuid);
		store_attach_bases(uuid);
	}
	json_object_put(stores);
}

/* ---- Calls ---- */

static int adopt(const char *name, struct error *error)
{
	struct lvol *volume = volume_find(name);

	if (!volume)
		return 0;
	if (check_unambiguous(volume_info(volume).store, strchr(name, '/'), error))
		return -ENOTUNIQ;
	return store_adopt(volume_info(volume).store, error) ? 0 : -EINVAL;
}

static void follow_call(void)
{
	close_overtaken();
	stores_list_bases();
}

__attribute__((constructor)) static void register_examiner(void)
{
	static const struct examiner examiner = { examine, is_needed, supply, adopt, follow_call };

	examiner_register(&examiner);
}

static int examine_again(struct rpc_call *call)
{
	const char *name = rpc_string(call->params, "name");
	struct bdev *bdev = bdev_find(name, NULL);

	if (!examines_by_itself())
		examine_when_made(name);
	if (bdev) {
		stores_note_device(bdev); /* a store may have been copied there */
		examine_now(bdev);
	}
	return 0;
}

/* Its entry is all the state that there is. */
static int set_options(struct rpc_call *call)
{
	if (call->undo)
		rpc_add_bool(rpc_add_call(call->undo, call->method), "auto_examine",
			     examines_by_itself());
	return 0;
}

static bool turns_it_off(json_object *params)
{
	return !rpc_bool(params, "auto_examine");
}

static const struct entry_kind kinds[] = {
	{ .method = EXAMINE_OPTIONS_METHOD,
	  .role = ENTRY_OPTIONS,
	  .key = EXAMINE_OPTIONS_KEY,
	  .tidy = turns_it_off },
};
ENTRY_KINDS_REGISTER(kinds)

static const struct rpc_handler handlers[] = {
	{ "bdev_examine", examine_again },
	{ EXAMINE_OPTIONS_METHOD, set_options },
};
RPC_REGISTER(handlers)
