/*
 * Following a discovery service. Each path that it lists is attached by an ordinary call, which
 * joins the configuration. So disks keep their names, and start while the service is down.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/config.h"
#include "nvme.h"

#define START	       "bdev_nvme_start_discovery"
#define MAX_SUBSYSTEMS 256 /* that one discovery names, whatever its service lists over time */

struct discovery {
	json_object *params;
	const char *name;
	struct nvme_tcp_config tcp;
	struct nvme_controller *controller;
	json_object *listed; /* parameters of the paths in the last log; NULL until one is read */
	json_object *names;  /* of subsystems, by NQN */
	uint64_t changes_read, rounds;
	struct error trouble; /* of the last round; empty if all went well */
	bool changed;
	_Atomic bool stopping;
	struct refcount refs;
	struct workqueue worker;
	struct message work;
	TAILQ_ENTRY(discovery) link;
};

static TAILQ_HEAD(, discovery) discoveries = TAILQ_HEAD_INITIALIZER(discoveries);

static struct discovery *find_discovery(const char *name)
{
	struct discovery *discovery;

	TAILQ_FOREACH(discovery, &discoveries, link)
		if (!strcmp(discovery->name, name))
			break;
	return discovery;
}

static bool is_discovered_by(json_object *path, const char *name)
{
	return !strcmp(rpc_string(path, "discovered_by") ?: "", name);
}

/* Waits. Takes `params`. */
static int apply(const char *method, json_object *params, struct error *error)
{
	struct rpc_call call = { .method = method, .params = params };
	int rc = config_apply(&call, NULL);

	if (rc)
		*error = call.error;
	config_keep_soon();
	json_object_put(call.result);
	json_object_put(params);
	return rc;
}

/* ---- Reading the log ---- */

static void on_change(void *arg)
{
	struct discovery *discovery = arg;

	discovery->changed = true;
	control_wake(discovery);
}

static void add_listed(struct discovery *discovery, const struct nvme_discovery_entry *entry)
{
	static const char *const inherited[] = { "hostnqn", "ctrlr_loss_timeout_sec",
						 "reconnect_delay_sec",
						 "fast_io_fail_timeout_sec" };
	json_object *path = rpc_add_object(discovery->listed, NULL);

	rpc_add_string(path, "trtype", "TCP");
	rpc_add_string(path, "traddr", entry->address);
	rpc_add_format(path, "trsvcid", "%u", entry->port);
	rpc_add_string(path, "subnqn", entry->subsystem_nqn);
	nvme_prepare_address(&(struct rpc_call){ .params = path }); /* attaching reports mistakes */
	rpc_add_string(path, "discovered_by", discovery->name);
	for (unsigned i = 0; i < ARRAY_SIZE(inherited); i++)
		if (rpc_member(discovery->params, inherited[i]))
			rpc_add(path, inherited[i],
				json_object_get(rpc_member(discovery->params, inherited[i])));
}

/* Those that were attached keep their names in the configuration. */
static void forget_unlisted_names(struct discovery *discovery)
{
	json_object *names = json_object_new_object();

	RPC_FOREACH(path, discovery->listed) {
		const char *nqn = rpc_string(path, "subnqn");

		if (rpc_member(discovery->names, nqn))
			rpc_add_string(names, nqn, rpc_string(discovery->names, nqn));
	}
	json_object_put(discovery->names);
	discovery->names = names;
}

static int read_log(struct discovery *discovery, struct error *error)
{
	struct nvme_discovery_entry *entries;
	int count;

	discovery->changes_read = nvme_info(discovery->controller)->discovery_changes;
	count = nvme_read_discovery_log(discovery->controller, &entries, error);
	if (count < 0)
		return count;
	json_object_put(discovery->listed);
	discovery->listed = json_object_new_array();
	for (int i = 0; i < count; i++) {
		if (entries[i].subtype == NVME_NQN_NVME && entries[i].needs_tls)
			log_warning("%s: left out %s at %s, which requires TLS", discovery->name,
				    entries[i].subsystem_nqn, entries[i].address);
		else if (entries[i].subtype == NVME_NQN_NVME)
			add_listed(discovery, &entries[i]);
	}
	free(entries);
	forget_unlisted_names(discovery);
	return 0;
}

static void disconnect(struct discovery *discovery)
{
	struct nvme_controller *controller = discovery->controller;

	discovery->controller = NULL;
	if (controller)
		nvme_close(controller);
}

static void refresh_log(struct discovery *discovery, struct error *error)
{
	struct nvme_controller_config config = { .name = discovery->name,
						 .changed = on_change,
						 .arg = discovery };

	if (discovery->controller && nvme_info(discovery->controller)->state != NVME_RUNNING)
		disconnect(discovery);
	if (!discovery->controller)
		discovery->controller = nvme_tcp_open(&discovery->tcp, &config, error);
	else if (nvme_info(discovery->controller)->discovery_changes == discovery->changes_read)
		return;
	if (discovery->controller && read_log(discovery, error))
		disconnect(discovery);
}

/* ---- Following it ---- */

static struct config_entry *next_subsystem(struct config_entry *entry)
{
	do
		entry = entry_next(ENTRY_DEVICES, entry);
	while (entry && (strcmp(entry->kind->method, NVME_ATTACH) != 0 ||
			 !nvme_is_tcp(entry->params) || entry->state == ENTRY_NEW));
	return entry;
}

static struct config_entry *find_subsystem(const char *nqn)
{
	struct config_entry *entry = NULL;

	while ((entry = next_subsystem(entry)) &&
	       strcmp(rpc_string(entry->params, "subnqn"), nqn) != 0)
		;
	return entry;
}

static bool is_name_taken(const struct discovery *discovery, const char *name)
{
	json_object_object_foreach(discovery->names, nqn, given) {
		(void)nqn;
		if (!strcmp(json_object_get_string(given), name))
			return true;
	}
	return nvme_entry_of(name);
}

static const char *known_name(const struct discovery *discovery, const char *nqn)
{
	const struct config_entry *entry = find_subsystem(nqn);

	return entry ? rpc_string(entry->params, "name") : rpc_string(discovery->names, nqn);
}

/*
 * Numbers follow the log's order, even if an earlier subsystem cannot be attached yet. Those below
 * `*number` are taken. NULL if all are.
 */
static const char *name_subsystem(struct discovery *discovery, const char *nqn, unsigned *number)
{
	for (; !known_name(discovery, nqn) && *number < MAX_SUBSYSTEMS; ++*number) {
		char *name = xasprintf("%s%u", discovery->name, *number);

		if (!is_name_taken(discovery, name))
			rpc_add_string(discovery->names, nqn, name);
		free(name);
	}
	return known_name(discovery, nqn);
}

static bool is_attached(json_object *path)
{
	for (struct config_entry *entry = NULL; (entry = next_subsystem(entry));)
		for (size_t i = 0; i < entry_call_count(entry); i++)
			if (nvme_path_matches(entry_call(entry, i), path))
				return true;
	return false;
}

/* Anybody may pose as the service, so its paths must prove as much as the operator's. */
static void inherit_protection(json_object *path)
{
	static const char *const keys[] = { "dhchap_key", "dhchap_ctrlr_key", "hdgst", "ddgst" };
	const struct config_entry *entry = find_subsystem(rpc_string(path, "subnqn"));
	json_object *model = entry ? entry->params : NULL;

	for (size_t i = 1; entry && i < entry_call_count(entry); i++)
		if (!rpc_member(model, "dhchap_ctrlr_key") &&
		    rpc_member(entry_call(entry, i), "dhchap_key"))
			model = entry_call(entry, i);
	for (unsigned i = 0; model && i < ARRAY_SIZE(keys); i++)
		if (rpc_member(model, keys[i]))
			rpc_add(path, keys[i], json_object_get(rpc_member(model, keys[i])));
}

static void attach_listed(struct discovery *discovery, struct error *error)
{
	unsigned number = 0;

	RPC_FOREACH(path, discovery->listed) {
		json_object *params;
		const char *name;

		if (discovery->stopping || is_attached(path))
			continue;
		name = name_subsystem(discovery, rpc_string(path, "subnqn"), &number);
		if (!name) {
			error_set(error,
				  "A discovery takes at most %d subsystems, so some are left out.",
				  MAX_SUBSYSTEMS);
			continue;
		}
		params = json_object_new_object();
		rpc_add_string(params, "name", name);
		rpc_add_copies(params, path);
		inherit_protection(params);
		apply(NVME_ATTACH, params, error);
		control_wake(discovery);
	}
}

static bool is_listed(const struct discovery *discovery, json_object *path)
{
	bool found = false;

	RPC_FOREACH(listed, discovery->listed) {
		found |= nvme_path_matches(path, listed);
	}
	return found;
}

/* A target that restarts lists nothing for a while, and that must not take disks from VMs. */
static bool is_obsolete(const struct discovery *discovery, struct config_entry *entry,
			json_object *path)
{
	struct bdev_nvme_subsystem *subsystem = bdev_nvme_find_subsystem(rpc_string(path, "name"));

	return entry->state == ENTRY_RUNNING && entry_call_count(entry) > 1 &&
	       !is_listed(discovery, path) && !nvme_find_path(subsystem, path)->controller;
}

/* The parameters that detach a path which it has attached, or NULL if there is none. */
static json_object *find_own_path(const struct discovery *discovery, bool only_obsolete)
{
	for (struct config_entry *entry = NULL; (entry = next_subsystem(entry));) {
		for (size_t i = 0; i < entry_call_count(entry); i++) {
			json_object *path = entry_call(entry, i), *params;

			if (!is_discovered_by(path, discovery->name) ||
			    (only_obsolete && !is_obsolete(discovery, entry, path)))
				continue;
			params = json_object_new_object();
			rpc_add_string(params, "name", rpc_string(path, "name"));
			rpc_add_string(params, "traddr", rpc_string(path, "traddr"));
			rpc_add_string(params, "trsvcid", rpc_string(path, "trsvcid"));
			return params;
		}
	}
	return NULL;
}

static int detach_own_paths(const struct discovery *discovery, bool only_obsolete,
			    struct error *error)
{
	json_object *params;
	int rc = 0;

	while (!rc && (params = find_own_path(discovery, only_obsolete)))
		rc = apply("bdev_nvme_detach_controller", params, error);
	return rc;
}

static void run_round(struct discovery *discovery)
{
	struct error error = { 0 };

	discovery->changed = false;
	refresh_log(discovery, &error);
	if (discovery->controller)
		attach_listed(discovery, &error);
	if (discovery->controller && !discovery->stopping)
		detach_own_paths(discovery, true, &error);
	if (error.text[0] && !discovery->stopping &&
	    strcmp(error.text, discovery->trouble.text) != 0)
		log_error("%s: discovery: %s", discovery->name, error.text);
	discovery->trouble = error;
	discovery->rounds++;
	control_wake(discovery);
}

static void work(struct message *message)
{
	struct discovery *discovery = container_of(message, struct discovery, work);
	uint64_t delay_ns = nvme_path_config(discovery->params).reconnect_delay_s * NS_PER_S;

	control_lock();
	while (!discovery->stopping) {
		run_round(discovery);
		control_wait_deadline(discovery,
				      discovery->stopping ||
					      (discovery->changed && !discovery->trouble.text[0]),
				      monotonic_ns() + delay_ns);
	}
	disconnect(discovery);
	control_unlock();
}

/* ---- Starting and stopping ---- */

static void tell_to_stop(struct discovery *discovery)
{
	discovery->stopping = true;
	control_wake(discovery);
}

/* Waits. With `error`, it also detaches its paths. */
static int end(struct discovery *discovery, struct error *error)
{
	int rc;

	TAILQ_REMOVE(&discoveries, discovery, link);
	tell_to_stop(discovery);
	workqueue_drain(&discovery->worker);
	refcount_drain(&discovery->refs);
	rc = error ? detach_own_paths(discovery, false, error) : 0;
	json_object_put(discovery->params);
	json_object_put(discovery->listed);
	json_object_put(discovery->names);
	free(discovery);
	return rc ? -EIO : 0;
}

static struct discovery *begin(json_object *params)
{
	struct discovery *discovery = xalloc(sizeof(*discovery));

	discovery->params = json_object_new_object();
	rpc_add_copies(discovery->params, params);
	discovery->name = rpc_string(discovery->params, "name");
	discovery->names = json_object_new_object();
	discovery->tcp = nvme_path_config(discovery->params).tcp;
	discovery->tcp.subnqn = NVME_DISCOVERY_NQN;
	discovery->tcp.cancelled = &discovery->stopping;
	TAILQ_INSERT_TAIL(&discoveries, discovery, link);
	workqueue_post(&discovery->worker, &discovery->work, work);
	return discovery;
}

/* One path to each subsystem will do: a service may list networks that this host is not on. */
static bool has_ended_well(const struct discovery *discovery)
{
	bool has_all = discovery->rounds && discovery->listed;

	RPC_FOREACH(path, discovery->listed) {
		has_all = has_all && find_subsystem(rpc_string(path, "subnqn"));
	}
	return has_all;
}

/* A configuration's later entries may need the disks. */
static int await_attaching(struct rpc_call *call, struct discovery *discovery)
{
	uint64_t timeout_ns = rpc_number(call->params, "attach_timeout_ms") * NS_PER_MS;

	if (nvme_is_starting(call) || (!timeout_ns && !rpc_bool(call->params, "wait_for_attach"))) {
		control_wait(discovery, discovery->rounds || discovery->stopping ||
						!config_is_source_of(call));
		return 0;
	}
	control_wait_deadline(discovery, has_ended_well(discovery) || discovery->stopping,
			      timeout_ns ? monotonic_ns() + timeout_ns : NO_DEADLINE);
	if (has_ended_well(discovery))
		return 0;
	return fail(&call->error, ETIMEDOUT, "Not all that '%s' lists was attached in time. %s",
		    discovery->name, discovery->trouble.text);
}

static int start(struct rpc_call *call)
{
	const char *name = rpc_string(call->params, "name");
	struct discovery *discovery;
	int rc;

	if (find_discovery(name))
		return fail(&call->error, EEXIST, "A discovery named '%s' is running already.",
			    name);
	discovery = begin(call->params);
	refcount_get(&discovery->refs);
	rc = await_attaching(call, discovery);
	refcount_put(&discovery->refs);
	if (rc && !discovery->stopping)
		end(discovery, &(struct error){ 0 });
	return rc;
}

static int stop(struct rpc_call *call)
{
	struct discovery *discovery = find_discovery(rpc_string(call->params, "name"));
	struct config_entry *entry = entry_find(START, call->params);

	if (!discovery && !entry)
		return fail(&call->error, ENODEV,
			    "There is no discovery named '%s'. bdev_nvme_get_discovery_info lists "
			    "them.",
			    rpc_string(call->params, "name"));
	entry_remove(entry);
	return discovery ? end(discovery, &call->error) : 0;
}

static int get_info(struct rpc_call *call)
{
	struct discovery *discovery;

	call->result = json_object_new_array();
	TAILQ_FOREACH(discovery, &discoveries, link) {
		json_object *listed = rpc_add_object(call->result, NULL);

		rpc_add_string(listed, "name", discovery->name);
		nvme_add_trid(listed, &discovery->tcp);
		rpc_add_array(listed, "referrals");
		rpc_add_bool(listed, "connected", discovery->controller);
		rpc_add_string(listed, "reason", discovery->trouble.text);
	}
	return 0;
}

static int prepare(struct rpc_call *call)
{
	if (!nvme_is_tcp(call->params))
		return fail(&call->error, EINVAL, "trtype must be TCP.");
	return name_check("discovery", rpc_string(call->params, "name"), &call->error)
		       ?: nvme_prepare_path(call);
}

/* Whether the name is <its name><number>n<number>. */
static bool may_lead_to(json_object *params, const char *disk)
{
	const char *name = rpc_string(params, "name");
	int end = 0;

	if (strncmp(disk, name, strlen(name)) == 0)
		sscanf(disk + strlen(name), "%*[0-9]n%*[0-9]%n", &end);
	return end && !disk[strlen(name) + end];
}

static void begin_stop(void)
{
	struct discovery *discovery;

	TAILQ_FOREACH(discovery, &discoveries, link)
		tell_to_stop(discovery);
}

static bool stop_all(void)
{
	while (!TAILQ_EMPTY(&discoveries))
		end(TAILQ_FIRST(&discoveries), NULL);
	return true;
}

static const struct entry_kind kinds[] = {
	{
		.method = START,
		.role = ENTRY_DISCOVERY,
		.key = "{name}",
		.prepare = prepare,
		.may_lead_to = may_lead_to,
		.begin_stop = begin_stop,
		.stop = stop_all,
	},
};
ENTRY_KINDS_REGISTER(kinds)

static const struct rpc_handler handlers[] = {
	{ START, start },
	{ "bdev_nvme_stop_discovery", stop },
	{ "bdev_nvme_get_discovery_info", get_info },
};
RPC_REGISTER(handlers)
