/* The methods of mirrors. */
#include "mirror.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "config/devices.h"
#include "crypto.h"
#include "job.h"
#include "spdk/saved.h"
#include "vscsi/bdev/job.h"

#define DEFAULT_WINDOW_KIB 1024

/* ---- Creating ---- */

bool is_mirror_call(json_object *params)
{
	const char *level = rpc_string(params, "raid_level") ?: "";

	return !strcasecmp(level, "raid1") || !strcmp(level, "1");
}

const struct redundancy mirror_redundancy = {
	.param = "base_bdevs",
	.applies = is_mirror_call,
	.offer = bdev_mirror_offer,
	.needs = bdev_mirror_needs,
};

int mirror_prepare(struct rpc_call *call)
{
	json_object *names = rpc_member(call->params, "base_bdevs");

	for (size_t i = rpc_length(names); i--;) {
		const char *name = json_object_get_string(json_object_array_get_idx(names, i));

		if (!strncmp(name, SPDK_REMOVED_MEMBER, strlen(SPDK_REMOVED_MEMBER)) &&
		    !disk_name_is_taken(name))
			json_object_array_del_idx(names, i, 1);
	}
	if (rpc_length(names) == 0 || rpc_length(names) > BDEV_MIRROR_MAX_MEMBERS)
		return fail(&call->error, EINVAL, "A mirror has 1 to %d members, not %zu.",
			    BDEV_MIRROR_MAX_MEMBERS, rpc_length(names));
	if (rpc_member(call->params, "base_bdev_blocks"))
		return fail(&call->error, EINVAL, "base_bdev_blocks is for raid0 and concat.");
	/* It would discard the newer member's writes at every start that needed it. */
	if (rpc_bool(call->params, "force") && call->afterwards && call->notes)
		return fail(&call->error, EINVAL,
			    "`force` is for one call, and not for a configuration. Take it out.");
	return 0;
}

struct bdev *mirror_create(struct rpc_call *call, enum bdev_raid_labels labels)
{
	json_object *names = rpc_member(call->params, "base_bdevs");
	bool may_lack_members = redundancy_await_disks(names);
	struct bdev *members[BDEV_MIRROR_MAX_MEMBERS], *bdev;
	struct bdev_mirror_config config = {
		.name = rpc_string(call->params, "name"),
		.labels = labels,
		.members = members,
		.force = rpc_bool(call->params, "force"),
		.assume_clean = rpc_bool(call->params, "assume_clean"),
	};

	RPC_FOREACH(name, names) {
		bdev = device_find(json_object_get_string(name), &call->error);
		if (bdev)
			members[config.member_count++] = bdev;
		else
			config.missing = json_object_get_string(name);
		if (!bdev && !may_lack_members)
			break;
	}
	if (config.missing && (!may_lack_members || !config.member_count)) {
		call->error.errnum = ENODEV;
		return NULL;
	}
	rpc_uuid(call->params, "uuid", config.uuid);
	bdev = bdev_mirror_create(&config, &call->error);
	json_object_object_del(call->params, "force");
	json_object_object_del(call->params, "assume_clean");
	json_object_object_del(call->params, "strip_size_kb");
	return bdev;
}

/* ---- Describing ---- */

static void add_process(struct bdev *bdev, uint64_t id, json_object *to)
{
	const struct job_info *job = id ? job_find(id, NULL) : NULL;
	json_object *process, *progress;

	if (!job || job->state != JOB_RUNNING || rpc_member(to, "process"))
		return;
	process = rpc_add_object(to, "process");
	rpc_add_string(process, "type", job->kind);
	rpc_add_string(process, "target", *job->destination ? job->destination : bdev->name);
	rpc_add_number(process, "job", id);
	progress = rpc_add_object(process, "progress");
	rpc_add_number(progress, "blocks", job->done_bytes / bdev->block_size);
	rpc_add_number(
		progress, "percent",
		(int64_t)(100.0 * (double)job->done_bytes / (double)MAX(job->total_bytes, 1)));
}

static void add_member(const struct bdev_mirror_member *member, json_object *to)
{
	static const char *const states[] = {
		[BDEV_MEMBER_IN_SYNC] = "in_sync", [BDEV_MEMBER_REBUILDING] = "rebuilding",
		[BDEV_MEMBER_DROPPED] = "dropped", [BDEV_MEMBER_MISSING] = "missing",
		[BDEV_MEMBER_REMOVED] = "removed",
	};

	rpc_add(to, "name", member->name ? json_object_new_string(member->name) : NULL);
	rpc_add_uuid(to, "uuid", member->bdev ? member->bdev->uuid : (uuid_t){ 0 });
	rpc_add_bool(to, "is_configured", member->state <= BDEV_MEMBER_REBUILDING);
	rpc_add_string(to, "state", states[member->state]);
	if (*member->reason)
		rpc_add_string(to, "reason", member->reason);
	if (member->job)
		rpc_add_number(to, "job", member->job);
	rpc_add_number(to, "behind_bytes", member->behind_bytes);
	rpc_add_number(to, "repaired_blocks", member->repaired_blocks);
}

static void add_scrub(const struct bdev_scrub_report *report, json_object *to)
{
	json_object *ranges;

	rpc_add_number(to, "job", report->job);
	rpc_add_bool(to, "repair", report->repairs);
	rpc_add_bool(to, "finished", report->finished);
	rpc_add_number(to, "differing_blocks", report->differing_blocks);
	rpc_add_number(to, "unreadable_blocks", report->unreadable_blocks);
	ranges = rpc_add_array(to, "differences");
	for (unsigned i = 0; i < report->range_count; i++) {
		json_object *range = rpc_add_object(ranges, NULL);

		rpc_add_number(range, "lba", report->ranges[i].lba);
		rpc_add_number(range, "num_blocks", report->ranges[i].nblocks);
	}
}

void mirror_add_details(struct bdev *bdev, json_object *to)
{
	json_object *list = rpc_add_array(to, "base_bdevs_list");
	unsigned attached = 0, in_sync = 0;
	struct bdev_mirror_member member;
	struct bdev_mirror_info info;

	bdev_mirror_describe(bdev, &info);
	for (unsigned i = 0; bdev_mirror_member(bdev, i, &member); i++) {
		json_object *listed = rpc_add_object(list, NULL);

		add_member(&member, listed);
		rpc_add_number(listed, "data_offset", info.data_lba);
		rpc_add_number(listed, "data_size", bdev->nblocks);
		add_process(bdev, member.job, to);
		attached += member.state <= BDEV_MEMBER_REBUILDING;
		in_sync += member.state == BDEV_MEMBER_IN_SYNC;
	}
	add_process(bdev, info.resync_job, to);
	add_process(bdev, info.scrub.job, to);
	rpc_add_number(to, "num_base_bdevs", rpc_length(list));
	rpc_add_number(to, "num_base_bdevs_discovered", attached);
	rpc_add_number(to, "num_base_bdevs_operational", attached);
	rpc_add_number(to, "num_base_bdevs_in_sync", in_sync);
	rpc_add_bool(to, "degraded", info.degraded);
	rpc_add_number(to, "generation", info.generation);
	rpc_add_number(to, "region_bytes", info.region_bytes);
	rpc_add_number(to, "dirty_bytes", info.dirty_bytes);
	if (info.scrub.job)
		add_scrub(&info.scrub, rpc_add_object(to, "scrub"));
}

/* ---- Members ---- */

static struct bdev *mirror_named(struct rpc_call *call, const char *key)
{
	struct bdev *bdev = device_named(call, key, "raid");

	if (!bdev || bdev_is_mirror(bdev))
		return bdev;
	error_set(&call->error, "%s is for raid1, and '%s' has no redundancy.", call->method,
		  bdev->name);
	return NULL;
}

/* It may have been deleted during a wait. */
static struct config_entry *entry_of_mirror(const char *name)
{
	struct config_entry *entry = disk_maker(name);

	return entry && entry_is_redundant(entry) ? entry : NULL;
}

static int add_base(struct rpc_call *call)
{
	const char *name = rpc_string(call->params, "raid_bdev");
	const char *base_name = rpc_string(call->params, "base_bdev");
	struct bdev *bdev = mirror_named(call, "raid_bdev");
	struct bdev *base = bdev ? device_named(call, "base_bdev", NULL) : NULL;
	enum bdev_mirror_consent consent =
		rpc_bool(call->params, "overwrite") ? BDEV_MIRROR_OVERWRITE : BDEV_MIRROR_IF_FORMER;
	struct config_entry *entry = entry_of_mirror(name);
	int rc;

	if (!base)
		return -ENODEV;
	if (!entry)
		return fail(&call->error, EBUSY, "'%s' is still being made.", name);
	rc = redundancy_check_disk(entry, base_name, &call->error)
		     ?: crypto_check_copy(call, bdev, base)
		     ?: bdev_mirror_add(bdev, base, consent, &call->error);
	entry = entry_of_mirror(name);
	if (rc == 0 && entry && disk_maker(base_name))
		redundancy_add_disk(entry, base_name);
	return rc;
}

static bool has_member(const struct config_entry *entry, const char *name)
{
	struct bdev *bdev = bdev_find(entry->key, NULL);
	struct bdev_mirror_member member;

	for (unsigned i = 0; i < entry->use_count; i++)
		if (!strcmp(entry->uses[i].disk->name, name))
			return true;
	for (unsigned i = 0; bdev && bdev_mirror_member(bdev, i, &member); i++)
		if (member.name && !strcmp(member.name, name))
			return true;
	return false;
}

/* The mirror that holds the device, or else the first that misses one of that name. */
static struct config_entry *mirror_of_member(const char *name)
{
	struct bdev *base = bdev_find(name, NULL);
	struct config_entry *entry =
		base && base->holder ? entry_of_mirror(base->holder->name) : NULL;

	if (entry && has_member(entry, name))
		return entry;
	for (entry = NULL; (entry = entry_next(ENTRY_DEVICES, entry));)
		if (entry->state != ENTRY_NEW && entry_is_redundant(entry) &&
		    has_member(entry, name))
			break;
	return entry;
}

static int remove_base(struct rpc_call *call)
{
	const char *name = rpc_string(call->params, "name");
	struct config_entry *entry = mirror_of_member(name);
	struct bdev *bdev = entry ? bdev_find(entry->key, NULL) : NULL;
	char *mirror_name;
	int rc;

	if (!entry)
		return fail(&call->error, ENODEV,
			    "'%.127s' is not a member of a mirror. bdev_raid_get_bdevs lists them.",
			    name);
	mirror_name = xstrdup(entry->key);
	rc = bdev ? bdev_mirror_remove(bdev, name, &call->error) : 0;
	entry = entry_of_mirror(mirror_name);
	if (rc != -EBUSY && entry && !redundancy_remove_disk(entry, name))
		rc = fail(&call->error, EBUSY,
			  "'%s' is the last member of '%s'. Delete the mirror.", name, mirror_name);
	free(mirror_name);
	return rc;
}

static int scrub(struct rpc_call *call)
{
	struct bdev *bdev = mirror_named(call, "name");
	uint64_t job;
	int rc =
		bdev ? bdev_mirror_scrub(bdev, rpc_bool(call->params, "repair"), &job, &call->error)
		     : -ENODEV;

	if (rc)
		return rc;
	if (rpc_member(call->params, "mbytes_per_sec"))
		job_set_rate(job, job_rate_of(call), NULL);
	call->result = json_object_new_int64((int64_t)job);
	return 0;
}

/* ---- Options ---- */

static void add_options(json_object *params)
{
	struct bdev_mirror_options options = bdev_mirror_get_options();

	rpc_add_number(params, "process_window_size_kb", options.window_bytes / KiB);
	rpc_add_number(params, "process_max_bandwidth_mb_sec", options.bytes_per_s / MiB);
	rpc_add_number(params, "member_timeout_ms", options.timeout_ms);
}

static int set_options(struct rpc_call *call)
{
	struct bdev_mirror_options options = bdev_mirror_get_options();
	json_object *params = call->params;

	if (call->undo)
		add_options(rpc_add_call(call->undo, call->method));
	if (rpc_member(params, "process_window_size_kb"))
		options.window_bytes =
			MIN((uint64_t)rpc_number(params, "process_window_size_kb") * KiB,
			    JOB_MAX_STEP_BYTES);
	if (rpc_member(params, "process_max_bandwidth_mb_sec"))
		options.bytes_per_s = rpc_number(params, "process_max_bandwidth_mb_sec") * MiB;
	options.timeout_ms = rpc_number(params, "member_timeout_ms") ?: options.timeout_ms;
	bdev_mirror_set_options(&options);
	add_options(params); /* as earlier calls may have set the others */
	return 0;
}

static bool differ_from_defaults(json_object *params)
{
	return (rpc_number(params, "process_window_size_kb") ?: DEFAULT_WINDOW_KIB) !=
		       DEFAULT_WINDOW_KIB ||
	       rpc_number(params, "process_max_bandwidth_mb_sec") ||
	       (rpc_number(params, "member_timeout_ms") ?: BDEV_MIRROR_TIMEOUT_MS) !=
		       BDEV_MIRROR_TIMEOUT_MS;
}

static const struct entry_kind mirror_kinds[] = {
	{
		.method = "bdev_raid_set_options",
		.role = ENTRY_OPTIONS,
		.key = "raid",
		.tidy = differ_from_defaults,
	},
};
ENTRY_KINDS_REGISTER(mirror_kinds)

static const struct rpc_handler mirror_handlers[] = {
	{ "bdev_raid_add_base_bdev", add_base },
	{ "bdev_raid_remove_base_bdev", remove_base },
	{ "bdev_raid_scrub", scrub },
	{ "bdev_raid_set_options", set_options },
};
RPC_REGISTER(mirror_handlers)
