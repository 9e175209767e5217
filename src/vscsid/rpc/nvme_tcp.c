/* Attaching and detaching subsystems over TCP. Each path is one call of the subsystem's entry. */
#include <string.h>

#include "nvme.h"

static bool is_same(const char *one, const char *other)
{
	return !strcmp(one ?: "", other ?: "");
}

struct bdev_nvme_path *nvme_find_path(struct bdev_nvme_subsystem *subsystem, json_object *params)
{
	for (struct bdev_nvme_path **path = subsystem->paths; *path; path++) {
		const struct nvme_tcp_config *tcp = &(*path)->config.tcp;

		if (is_same(tcp->address, rpc_string(params, "traddr")) &&
		    is_same(tcp->port, rpc_string(params, "trsvcid")) &&
		    is_same(tcp->host_address, rpc_string(params, "hostaddr")))
			return *path;
	}
	return NULL;
}

struct bdev_nvme_path *nvme_find_controller(struct bdev_nvme_subsystem *subsystem, int64_t id,
					    struct error *error)
{
	for (struct bdev_nvme_path **path = subsystem->paths; *path; path++)
		if ((*path)->controller && (*path)->controller_id == id)
			return *path;
	error_set(error,
		  "No connected path of '%s' has that controller ID. bdev_nvme_get_io_paths lists "
		  "them.",
		  subsystem->config.name);
	return NULL;
}

/* ---- Attaching ---- */

static int refuse_twin(struct rpc_call *call)
{
	return fail(&call->error, EEXIST, "'%s' has a path to %s port %s already.",
		    rpc_string(call->params, "name"), rpc_string(call->params, "traddr"),
		    rpc_string(call->params, "trsvcid"));
}

static bool is_twin(json_object *one, json_object *other)
{
	return is_same(rpc_string(one, "traddr"), rpc_string(other, "traddr")) &&
	       is_same(rpc_string(one, "trsvcid"), rpc_string(other, "trsvcid")) &&
	       is_same(rpc_string(one, "hostaddr"), rpc_string(other, "hostaddr"));
}

static bool forbids_paths(json_object *params)
{
	return is_same(rpc_string(params, "multipath"), "disable");
}

/* Each call gets them all, as any may become the first when others are detached. */
static int inherit_shared_params(json_object *first, struct rpc_call *call)
{
	static const char *const keys[] = { "subnqn",	      "hostnqn",    "max_bdevs",
					    "multipath_opts", "write_back", "identify_by_serial",
					    "exclusive" };

	for (unsigned i = 0; i < ARRAY_SIZE(keys); i++) {
		json_object *value = rpc_member(first, keys[i]);
		json_object *given = rpc_member(call->params, keys[i]);
		bool is_unset = !value && !json_object_get_boolean(given) &&
				json_object_is_type(given, json_type_boolean);

		if (given && !is_unset && !json_object_equal(given, value))
			return fail(&call->error, EINVAL,
				    "Every path of '%s' must have the same %s as its first.",
				    rpc_string(first, "name"), keys[i]);
		if (value)
			rpc_add(call->params, keys[i], json_object_get(value));
	}
	return 0;
}

int nvme_tcp_check_addition(const struct config_entry *entry, struct rpc_call *call)
{
	if (!nvme_is_tcp(entry->params))
		return 0;
	if (!nvme_is_tcp(call->params) || forbids_paths(call->params))
		return fail(&call->error, EEXIST,
			    "A drive named '%s' is attached already. Choose another name.",
			    rpc_string(call->params, "name"));
	if (entry_call_count(entry) == BDEV_NVME_MAX_PATHS)
		return fail(&call->error, ENOSPC, "'%s' has %d paths, which is the most.",
			    rpc_string(call->params, "name"), BDEV_NVME_MAX_PATHS);
	for (size_t i = 0; i < entry_call_count(entry); i++)
		if (is_twin(entry_call(entry, i), call->params))
			return refuse_twin(call);
	return inherit_shared_params(entry->params, call) ?: 1;
}

static struct bdev_nvme_path *add_path(struct bdev_nvme_subsystem *subsystem, json_object *params,
				       struct error *error)
{
	struct bdev_nvme_path_config config = nvme_path_config(params);

	return bdev_nvme_add_path(subsystem, &config, error);
}

static void list_disks(struct rpc_call *call, struct bdev_nvme_subsystem *subsystem)
{
	call->result = json_object_new_array();
	for (struct bdev *disk = NULL; (disk = bdev_nvme_next_disk(subsystem, disk));)
		rpc_add_string(call->result, NULL, disk->name);
}

/* The operator's call fails, and changes nothing, unless the path works. */
static int attach_now(struct rpc_call *call, struct bdev_nvme_subsystem *subsystem)
{
	bool is_first = !subsystem->paths[0], is_attached;
	struct bdev_nvme_path *path = add_path(subsystem, call->params, &call->error);
	int rc;

	refcount_get(&subsystem->refs);
	rc = path ? bdev_nvme_await_path(path, &call->error) : -ENOSPC;
	is_attached = bdev_nvme_find_subsystem(subsystem->config.name) == subsystem;
	refcount_put(&subsystem->refs);
	if (rc == -EACCES)
		error_set(&call->error, "%s This host's NQN is %s.", call->error.text,
			  rpc_string(call->params, "hostnqn") ?: nvme_host_nqn());
	if (!is_attached)
		return fail(&call->error, ECANCELED, "It was detached meanwhile.");
	if (rc == 0)
		list_disks(call, subsystem);
	else if (is_first)
		bdev_nvme_detach_subsystem(subsystem);
	else if (path)
		bdev_nvme_remove_path(path);
	return rc;
}

/* At a start all paths are tried at once, and those that are down keep trying. */
static int attach_declared(struct rpc_call *call, struct bdev_nvme_subsystem *subsystem)
{
	const struct config_entry *entry = nvme_entry_of(subsystem->config.name);

	add_path(subsystem, call->params, NULL);
	for (size_t i = 1; entry && i < entry_call_count(entry); i++)
		add_path(subsystem, entry_call(entry, i), NULL);
	refcount_get(&subsystem->refs);
	bdev_nvme_await_disks(subsystem);
	refcount_put(&subsystem->refs);
	return 0;
}

static int check_unattached(struct rpc_call *call)
{
	const char *nqn = rpc_string(call->params, "subnqn");

	for (struct bdev_nvme_subsystem *other = NULL; (other = bdev_nvme_next_subsystem(other));)
		if (is_same(other->config.nqn, nqn) && nvme_find_path(other, call->params) &&
		    is_same(other->paths[0]->config.tcp.hostnqn,
			    rpc_string(call->params, "hostnqn") ?: nvme_host_nqn()))
			return fail(&call->error, EEXIST,
				    "That subsystem is attached there already, as '%s'.",
				    other->config.name);
	return 0;
}

int nvme_tcp_attach(struct rpc_call *call)
{
	struct bdev_nvme_subsystem_config config = nvme_subsystem_config(call->params);
	struct bdev_nvme_subsystem *subsystem = bdev_nvme_find_subsystem(config.name);

	if (subsystem && nvme_find_path(subsystem, call->params))
		return refuse_twin(call);
	if (subsystem && nvme_is_starting(call))
		return add_path(subsystem, call->params, &call->error) ? 0 : -ENOSPC;
	if (subsystem)
		return attach_now(call, subsystem);
	if (check_unattached(call))
		return -EEXIST;
	subsystem = bdev_nvme_create_subsystem(&config, &call->error);
	if (!subsystem)
		return -EINVAL;
	return nvme_is_starting(call) ? attach_declared(call, subsystem)
				      : attach_now(call, subsystem);
}

const char *nvme_tcp_why_missing(const char *disk)
{
	const struct config_entry *entry = disk_maker(disk);
	struct bdev_nvme_subsystem *subsystem =
		entry ? bdev_nvme_find_subsystem(rpc_string(entry->params, "name")) : NULL;
	static struct error why;

	why = subsystem ? bdev_nvme_explain_absence(subsystem) : (struct error){ 0 };
	return why.text[0] ? why.text : NULL;
}

/* ---- Detaching and resetting ---- */

static size_t count_matches(const struct config_entry *entry, json_object *wanted)
{
	size_t count = 0;

	for (size_t i = 0; i < entry_call_count(entry); i++)
		count += nvme_path_matches(entry_call(entry, i), wanted);
	return count;
}

static void detach_first_match(struct config_entry *entry, struct bdev_nvme_subsystem *subsystem,
			       json_object *wanted)
{
	struct bdev_nvme_path *path;
	size_t index = 0;

	while (!nvme_path_matches(entry_call(entry, index), wanted))
		index++;
	path = nvme_find_path(subsystem, entry_call(entry, index));
	entry_drop_call(entry, index);
	bdev_nvme_remove_path(path);
}

static int detach_all(struct rpc_call *call, struct config_entry *entry,
		      struct bdev_nvme_subsystem *subsystem)
{
	entry_remove(entry);
	if (subsystem && !bdev_nvme_detach_subsystem(subsystem))
		return fail(&call->error, EIO,
			    "'%s' is detached, but its last flush failed, so recent writes may be "
			    "lost. Check the target, and the file systems on it.",
			    rpc_string(call->params, "name"));
	return 0;
}

int nvme_tcp_detach(struct rpc_call *call, struct config_entry *entry)
{
	const char *name = rpc_string(call->params, "name");

	if (nvme_prepare_address(call))
		return -EINVAL;
	if (!count_matches(entry, call->params))
		return fail(&call->error, ENODEV,
			    "'%s' has no such path. bdev_nvme_get_controllers lists its paths.",
			    name);
	/* Removing a path waits, so anything may have changed after it. */
	for (; entry && count_matches(entry, call->params); entry = nvme_entry_of(name)) {
		struct bdev_nvme_subsystem *subsystem = bdev_nvme_find_subsystem(name);

		if (count_matches(entry, call->params) == entry_call_count(entry))
			return detach_all(call, entry, subsystem);
		if (entry->state != ENTRY_RUNNING)
			return fail(&call->error, EBUSY, "'%s' is still starting. Try again.",
				    name);
		detach_first_match(entry, subsystem, call->params);
	}
	return 0;
}

/* One path at a time, so that I/O goes on over the others. */
int nvme_tcp_reset(struct rpc_call *call, struct bdev_nvme_subsystem *subsystem)
{
	struct bdev_nvme_path *path;
	int rc = 0;

	if (rpc_member(call->params, "cntlid")) {
		path = nvme_find_controller(subsystem, rpc_number(call->params, "cntlid"),
					    &call->error);
		return path ? bdev_nvme_reconnect_path(path, &call->error) : -ENODEV;
	}
	refcount_get(&subsystem->refs);
	for (unsigned i = 0; subsystem->paths[i]; i++)
		rc = bdev_nvme_reconnect_path(subsystem->paths[i], &call->error) ?: rc;
	refcount_put(&subsystem->refs);
	return rc;
}
