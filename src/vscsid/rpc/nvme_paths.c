/* Listing the paths of subsystems over TCP, and choosing among them. */
#include <string.h>

#include "nvme.h"

#define SET_POLICY "bdev_nvme_set_multipath_policy"

/* ---- Listing ---- */

static void add_transport(json_object *to, const struct nvme_tcp_config *tcp)
{
	rpc_add_string(to, "trtype", "TCP");
	rpc_add_string(to, "adrfam", strchr(tcp->address, ':') ? "IPv6" : "IPv4");
	rpc_add_string(to, "traddr", tcp->address);
	rpc_add_string(to, "trsvcid", tcp->port);
}

void nvme_add_trid(json_object *to, const struct nvme_tcp_config *tcp)
{
	json_object *trid = rpc_add_object(to, "trid");

	add_transport(trid, tcp);
	rpc_add_string(trid, "subnqn", tcp->subnqn);
}

static const char *ana_state_name(const struct nvme_namespace *ns)
{
	switch (atomic_load(&ns->ana_state)) {
	case NVME_ANA_STATE_OPTIMIZED:
		return "optimized";
	case NVME_ANA_STATE_NONOPTIMIZED:
		return "non_optimized";
	case NVME_ANA_STATE_PERSISTENT_LOSS:
		return "persistent_loss";
	case NVME_ANA_STATE_CHANGE:
		return "change";
	default:
		return "inaccessible";
	}
}

static void add_controller(json_object *list, const struct bdev_nvme_path *path)
{
	const struct nvme_controller_info *info =
		path->controller ? nvme_info(path->controller) : NULL;
	const struct nvme_tcp_config *tcp = &path->config.tcp;
	json_object *listed = rpc_add_object(list, NULL), *host;

	rpc_add_string(listed, "state",
		       info			      ? "enabled"
		       : bdev_nvme_path_is_lost(path) ? "failed"
						      : "reconnect_is_delayed");
	rpc_add_string(listed, "reason", info ? "" : path->trouble.text);
	nvme_add_trid(listed, tcp);
	rpc_add_number(listed, "cntlid", path->controller_id);
	host = rpc_add_object(listed, "host");
	rpc_add_string(host, "nqn", tcp->hostnqn);
	rpc_add_string(host, "addr", tcp->host_address ?: "");
	rpc_add_string(host, "svcid", tcp->host_port ?: "");
	rpc_add_number(listed, "num_io_queues", info ? info->queue_limit : 0);
	rpc_add_number(listed, "queue_depth", info ? info->queue_depth : 0);
	rpc_add_number(listed, "resets", (int64_t)path->disconnections);
}

void nvme_list_subsystem(json_object *list, struct bdev_nvme_subsystem *subsystem)
{
	json_object *listed = rpc_add_object(list, NULL), *members;
	unsigned count = 0, connected = 0;

	for (; subsystem->paths[count]; count++)
		connected += subsystem->paths[count]->controller != NULL;
	rpc_add_string(listed, "name", subsystem->config.name);
	rpc_add_string(listed, "state",
		       !connected	   ? "stalled"
		       : connected < count ? "degraded"
					   : "online");
	rpc_add_string(listed, "reason",
		       connected < count ? bdev_nvme_explain_absence(subsystem).text : "");
	members = rpc_add_array(listed, "ctrlrs");
	for (struct bdev_nvme_path **path = subsystem->paths; *path; path++)
		add_controller(members, *path);
	members = rpc_add_array(listed, "namespaces");
	for (struct bdev *disk = NULL; (disk = bdev_nvme_next_disk(subsystem, disk));) {
		json_object *namespace = rpc_add_object(members, NULL);

		rpc_add_number(namespace, "id", bdev_nvme_nsid_of(disk));
		rpc_add_string(namespace, "bdev_name", disk->name);
		rpc_add_bool(namespace, "lost_writes", false);
	}
}

static void add_use(json_object *to, const struct bdev_nvme_path *path,
		    struct bdev_nvme_io_path use)
{
	rpc_add_bool(to, "current", use.current);
	rpc_add_bool(to, "connected", path->controller);
	rpc_add_bool(to, "accessible", use.accessible);
	if (use.refusal)
		rpc_add_format(to, "refusal", "Its namespace %s.", use.refusal);
}

static void describe_path(json_object *list, struct bdev *bdev, struct bdev_nvme_path *path)
{
	const struct nvme_controller_info *info =
		path->controller ? nvme_info(path->controller) : NULL;
	struct bdev_nvme_io_path use = bdev_nvme_io_path(bdev, path);
	json_object *listed = rpc_add_object(list, NULL), *part;

	nvme_add_trid(listed, &path->config.tcp);
	add_use(listed, path, use);
	if (info) {
		nvme_add_identity(listed, info);
		part = rpc_member(listed, "ctrlr_data");
		rpc_add_string(part, "subnqn", path->config.tcp.subnqn);
		rpc_add_bool(part, "multi_ctrlr", info->multi_controller);
		rpc_add_bool(part, "ana_reporting", info->reports_ana);
	}
	part = rpc_add_object(listed, "ns_data");
	rpc_add_number(part, "id", bdev_nvme_nsid_of(bdev));
	if (use.ns && info && info->reports_ana)
		rpc_add_string(part, "ana_state", ana_state_name(use.ns));
	if (use.ns)
		rpc_add_bool(part, "can_share", use.ns->shared);
}

void nvme_describe_paths(struct bdev *bdev, json_object *specific)
{
	json_object *list = rpc_add_array(specific, "nvme");

	for (struct bdev_nvme_path **path = bdev_nvme_subsystem_of(bdev)->paths; *path; path++)
		describe_path(list, bdev, *path);
	nvme_add_policy(specific, "mp_policy", "rr_min_io", bdev_nvme_policy_of(bdev));
	rpc_add_number(specific, "unanswered_writes", bdev_nvme_unanswered_writes(bdev));
}

static void add_io_paths(json_object *list, struct bdev *bdev)
{
	struct bdev_nvme_subsystem *subsystem = bdev_nvme_subsystem_of(bdev);

	for (unsigned i = 0; subsystem && subsystem->paths[i]; i++) {
		struct bdev_nvme_path *path = subsystem->paths[i];
		json_object *listed = rpc_add_object(list, NULL);

		rpc_add_string(listed, "bdev_name", bdev->name);
		rpc_add_number(listed, "cntlid", path->controller_id);
		add_use(listed, path, bdev_nvme_io_path(bdev, path));
		add_transport(rpc_add_object(listed, "transport"), &path->config.tcp);
	}
}

static int get_io_paths(struct rpc_call *call)
{
	struct bdev *wanted = NULL;
	json_object *groups;

	if (rpc_member(call->params, "name") && !(wanted = device_named(call, "name", "nvme")))
		return -ENODEV;
	call->result = json_object_new_object();
	groups = rpc_add_array(call->result, "poll_groups");
	for (unsigned reactor = 0; reactor < reactor_count(); reactor++) {
		json_object *group = rpc_add_object(groups, NULL), *paths;
		struct reactor_info info;

		reactor_describe(reactor, &info);
		rpc_add_format(group, "thread", "reactor_%u", info.cpu);
		paths = rpc_add_array(group, "io_paths");
		for (struct bdev *bdev = NULL; (bdev = bdev_next(bdev));)
			if (!wanted || bdev == wanted)
				add_io_paths(paths, bdev);
	}
	return 0;
}

static int get_host_nqn(struct rpc_call *call)
{
	call->result = json_object_new_string(nvme_host_nqn());
	return 0;
}

/* ---- Choosing ---- */

static void add_policy_call(struct bdev *bdev, json_object *calls)
{
	json_object *params = rpc_add_call(calls, SET_POLICY);

	rpc_add_string(params, "name", bdev->name);
	nvme_add_policy(params, "policy", "rr_min_io", bdev_nvme_policy_of(bdev));
}

static void save_policy(struct bdev *bdev, json_object *calls)
{
	const struct bdev_nvme_subsystem *subsystem = bdev_nvme_subsystem_of(bdev);

	if (subsystem && (bdev_nvme_policy_of(bdev).selector != subsystem->config.policy.selector ||
			  bdev_nvme_policy_of(bdev).min_io != subsystem->config.policy.min_io))
		add_policy_call(bdev, calls);
}

static int set_policy(struct rpc_call *call)
{
	struct bdev *bdev = device_named(call, "name", "nvme");
	struct bdev_nvme_policy policy;

	if (!bdev)
		return -ENODEV;
	if (nvme_parse_policy(call->params, "rr_min_io", &policy, &call->error))
		return -EINVAL;
	if (!bdev_nvme_subsystem_of(bdev))
		return 0; /* a PCIe drive has one path, whatever the policy */
	if (call->undo)
		add_policy_call(bdev, call->undo);
	bdev_nvme_set_policy(bdev, policy);
	return 0;
}

static int set_preferred_path(struct rpc_call *call)
{
	struct bdev *bdev = device_named(call, "name", "nvme");
	struct bdev_nvme_path *path;

	if (!bdev)
		return -ENODEV;
	if (!bdev_nvme_subsystem_of(bdev))
		return fail(&call->error, EINVAL, "'%s' is on PCIe, and has one path.", bdev->name);
	path = nvme_find_controller(bdev_nvme_subsystem_of(bdev),
				    rpc_number(call->params, "cntlid"), &call->error);
	if (!path)
		return -ENODEV;
	bdev_nvme_prefer_path(bdev, path);
	return 0;
}

static struct device_setting setting = { .save = save_policy };
DEVICE_SETTING_REGISTER(setting)

static const struct rpc_handler handlers[] = {
	{ "bdev_nvme_get_io_paths", get_io_paths },
	{ "bdev_nvme_get_host_nqn", get_host_nqn },
	{ SET_POLICY, set_policy },
	{ "bdev_nvme_set_preferred_path", set_preferred_path },
};
RPC_REGISTER(handlers)
