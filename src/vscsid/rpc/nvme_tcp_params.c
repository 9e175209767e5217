/* The parameters of paths over TCP, and the defaults that bdev_nvme_set_options gives them. */
#include <arpa/inet.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>

#include "config/keys.h"
#include "nvme.h"
#include "spdk/defaults.h"

#define DEFAULT_KEEP_ALIVE_MS	   5000
#define DEFAULT_CONNECT_TIMEOUT_US 5000000
#define DEFAULT_RECONNECT_DELAY_S  1
#define UUID_NQN_PREFIX		   "nqn.2014-08.org.nvmexpress:uuid:"

/* By the specification's IDs. */
static const char *const digest_names[] = { "", "sha256", "sha384", "sha512", NULL };
static const char *const group_names[] = { "null",	"ffdhe2048", "ffdhe3072", "ffdhe4096",
					   "ffdhe6144", "ffdhe8192", NULL };

static const char default_options[] =
	"{\"keep_alive_timeout_ms\": 0, \"command_quiesce_time_ms\": 2000,"
	" \"ctrlr_loss_timeout_sec\": 0, \"reconnect_delay_sec\": 0,"
	" \"fast_io_fail_timeout_sec\": 0, \"disable_auto_failback\": false,"
	" \"multipath_opts\": {\"policy\": \"active_passive\"},"
	" \"dhchap_digests\": [\"sha256\", \"sha384\", \"sha512\"], \"dhchap_dhgroups\": [\"null\","
	" \"ffdhe2048\", \"ffdhe3072\", \"ffdhe4096\", \"ffdhe6144\", \"ffdhe8192\"]}";

static json_object *options(void)
{
	static json_object *current;

	return current = current ?: json_tokener_parse(default_options);
}

/* The object that has this parameter of a path. */
static json_object *source_of(json_object *params, const char *key)
{
	return rpc_member(params, key) ? params : options();
}

static int64_t setting(json_object *params, const char *key)
{
	return rpc_number(source_of(params, key), key);
}

bool nvme_is_tcp(json_object *params)
{
	return !strcasecmp(rpc_string(params, "trtype") ?: "", "TCP");
}

void nvme_drop_tcp_params(json_object *params)
{
	json_object_object_foreach(params, key, value) {
		(void)value;
		if (rpc_bool(rpc_declared_param(NVME_ATTACH, key), "tcp"))
			json_object_object_del(params, key);
	}
}

/* ---- This host ---- */

/* Targets list it among their allowed hosts: never change it. */
static void derive_host_id(uuid_t id)
{
	bdev_derive_uuid(id, NULL, "nvme host %s", bdev_instance());
}

const char *nvme_host_nqn(void)
{
	static char nqn[sizeof(UUID_NQN_PREFIX) + UUID_STR_LEN] = UUID_NQN_PREFIX;
	uuid_t id;

	derive_host_id(id);
	uuid_unparse_lower(id, nqn + strlen(UUID_NQN_PREFIX));
	return nqn;
}

/* ---- Addresses ---- */

static const char *family_of(const char *address)
{
	return strchr(address, ':') ? "IPv6" : "IPv4";
}

static int prepare_ip(struct rpc_call *call, const char *key)
{
	struct addrinfo hints = { .ai_flags = AI_NUMERICHOST }, *found;
	const char *text = rpc_string(call->params, key);
	char usual[NVME_IP_BYTES];
	int rc;

	if (!text)
		return 0;
	/* The library also takes "10.1" and octal numbers, which are more likely mistakes. */
	rc = strchr(text, ':') || inet_pton(AF_INET, text, usual) == 1
		     ? getaddrinfo(text, NULL, &hints, &found)
		     : EAI_NONAME;
	if (rc == 0) {
		rc = getnameinfo(found->ai_addr, found->ai_addrlen, usual, sizeof(usual), NULL, 0,
				 NI_NUMERICHOST);
		freeaddrinfo(found);
	}
	if (rc)
		return fail(&call->error, EINVAL,
			    "%s must be an IPv4 or IPv6 address in digits, not '%.64s'.", key,
			    text);
	rpc_add_string(call->params, key, usual);
	return 0;
}

static int prepare_port(struct rpc_call *call, const char *key)
{
	const char *text = rpc_string(call->params, key);
	long port = text && !text[strspn(text, "0123456789")] ? strtol(text, NULL, 10) : 0;

	if (!text)
		return 0;
	if (port < 1 || port > UINT16_MAX)
		return fail(&call->error, EINVAL, "%s must be a port from 1 to 65535, not '%.32s'.",
			    key, text);
	rpc_add_format(call->params, key, "%ld", port);
	return 0;
}

static int check_nqn(struct rpc_call *call, const char *key)
{
	const char *nqn = rpc_string(call->params, key);

	if (nqn && (strncmp(nqn, "nqn.", strlen("nqn.")) != 0 || strlen(nqn) >= NVME_NQN_BYTES))
		return fail(&call->error, EINVAL,
			    "%s must begin with 'nqn.', and be at most %d bytes long.", key,
			    NVME_NQN_BYTES - 1);
	return 0;
}

int nvme_prepare_address(struct rpc_call *call)
{
	return prepare_ip(call, "traddr")
		       ?: prepare_ip(call, "hostaddr")
		       ?: prepare_port(call, "trsvcid")
		       ?: prepare_port(call, "hostsvcid")
		       ?: check_nqn(call, "subnqn") ?: check_nqn(call, "hostnqn");
}

static int prepare_family(struct rpc_call *call)
{
	const char *family = family_of(rpc_string(call->params, "traddr"));
	const char *own = rpc_string(call->params, "hostaddr");

	if (strcasecmp(rpc_string(call->params, "adrfam") ?: family, family) != 0 ||
	    (own && strcmp(family_of(own), family) != 0))
		return fail(&call->error, EINVAL,
			    "traddr is an %s address, and adrfam and hostaddr must agree with it.",
			    family);
	rpc_add_string(call->params, "trtype", "TCP");
	rpc_add_string(call->params, "adrfam", family);
	return 0;
}

bool nvme_path_matches(json_object *path, json_object *wanted)
{
	static const char *const keys[] = { "traddr", "trsvcid", "subnqn", "hostaddr",
					    "hostsvcid" };

	for (unsigned i = 0; i < ARRAY_SIZE(keys); i++)
		if (rpc_member(wanted, keys[i]) &&
		    !json_object_equal(rpc_member(wanted, keys[i]), rpc_member(path, keys[i])))
			return false;
	return true;
}

/* ---- Policies ---- */

int nvme_parse_policy(json_object *params, const char *min_io_key, struct bdev_nvme_policy *policy,
		      struct error *error)
{
	const char *name = rpc_string(params, "policy") ?: "active_passive";
	const char *selector = rpc_string(params, "selector") ?: "round_robin";
	int64_t min_io = rpc_member(params, min_io_key) ? rpc_number(params, min_io_key) : 1;
	bool is_active = !strcmp(name, "active_active"),
	     by_depth = !strcmp(selector, "queue_depth");

	if (!is_active && strcmp(name, "active_passive") != 0)
		return fail(error, EINVAL, "policy must be active_passive or active_active.");
	if (!by_depth && strcmp(selector, "round_robin") != 0)
		return fail(error, EINVAL, "selector must be round_robin or queue_depth.");
	if (min_io < 1 || min_io > UINT32_MAX)
		return fail(error, EINVAL, "%s must be a number of requests, from 1.", min_io_key);
	policy->selector = !is_active ? BDEV_NVME_ACTIVE_PASSIVE
			   : by_depth ? BDEV_NVME_QUEUE_DEPTH
				      : BDEV_NVME_ROUND_ROBIN;
	policy->min_io = policy->selector == BDEV_NVME_ROUND_ROBIN ? min_io : 1;
	return 0;
}

void nvme_add_policy(json_object *to, const char *policy_key, const char *min_io_key,
		     struct bdev_nvme_policy policy)
{
	bool is_active = policy.selector != BDEV_NVME_ACTIVE_PASSIVE;

	rpc_add_string(to, policy_key, is_active ? "active_active" : "active_passive");
	if (is_active)
		rpc_add_string(to, "selector",
			       policy.selector == BDEV_NVME_QUEUE_DEPTH ? "queue_depth"
									: "round_robin");
	if (policy.selector == BDEV_NVME_ROUND_ROBIN)
		rpc_add_number(to, min_io_key, policy.min_io);
}

/* The command line has the members of multipath_opts as parameters of their own. */
static int prepare_policy(struct rpc_call *call)
{
	static const char *const members[] = { "policy", "selector", "min_io" };
	json_object *params = call->params, *given = json_object_new_object();
	struct bdev_nvme_policy policy;
	int rc;

	if (rpc_member(params, "multipath_opts"))
		rpc_add_copies(given, rpc_member(params, "multipath_opts"));
	json_object_object_del(params, "multipath_opts");
	for (unsigned i = 0; i < ARRAY_SIZE(members); i++) {
		if (rpc_member(params, members[i]))
			rpc_add(given, members[i], json_object_get(rpc_member(params, members[i])));
		json_object_object_del(params, members[i]);
	}
	rc = nvme_parse_policy(given, "min_io", &policy, &call->error);
	if (rc == 0 && json_object_object_length(given))
		nvme_add_policy(rpc_add_object(params, "multipath_opts"), "policy", "min_io",
				policy);
	json_object_put(given);
	return rc;
}

/* ---- Paths ---- */

static int check_timeouts(json_object *params, struct error *error)
{
	int64_t loss_s = rpc_number(params, "ctrlr_loss_timeout_sec");

	if (loss_s > 0 && (rpc_number(params, "reconnect_delay_sec") > loss_s ||
			   rpc_number(params, "fast_io_fail_timeout_sec") > loss_s))
		return fail(error, EINVAL,
			    "reconnect_delay_sec and fast_io_fail_timeout_sec must not exceed "
			    "ctrlr_loss_timeout_sec.");
	return 0;
}

int nvme_prepare_path(struct rpc_call *call)
{
	json_object *params = call->params;

	if (!rpc_member(params, "trsvcid"))
		return fail(&call->error, EINVAL, "Give the target's port as trsvcid.");
	if (rpc_member(params, "dhchap_ctrlr_key") && !rpc_member(params, "dhchap_key"))
		return fail(&call->error, EINVAL, "dhchap_ctrlr_key needs dhchap_key too.");
	return nvme_prepare_address(call)
		       ?: prepare_family(call)
		       ?: prepare_policy(call) ?: check_timeouts(params, &call->error);
}

struct bdev_nvme_subsystem_config nvme_subsystem_config(json_object *params)
{
	struct bdev_nvme_subsystem_config config = {
		.name = rpc_string(params, "name"),
		.nqn = rpc_string(params, "subnqn"),
		.max_disks = rpc_number(params, "max_bdevs"),
		.identify_by_serial = rpc_bool(params, "identify_by_serial"),
		.write_back = rpc_bool(params, "write_back"),
		.exclusive = rpc_bool(params, "exclusive"),
		.no_failback = rpc_bool(options(), "disable_auto_failback"),
	};

	nvme_parse_policy(rpc_member(source_of(params, "multipath_opts"), "multipath_opts"),
			  "min_io", &config.policy, NULL);
	return config;
}

/* 0 if the list is empty, or has another name. */
static unsigned mask_of(json_object *list, const char *const *names)
{
	unsigned mask = 0;

	RPC_FOREACH(item, list) {
		unsigned id = 0;

		while (names[id] &&
		       (!*names[id] || strcmp(names[id], json_object_get_string(item)) != 0))
			id++;
		if (!names[id])
			return 0;
		mask |= BIT(id);
	}
	return mask;
}

/* SPDK saves 0 for each time-out that its user left alone, so 0 is the default here too. */
struct bdev_nvme_path_config nvme_path_config(json_object *params)
{
	uint64_t connect_us = rpc_number(params, "fabrics_connect_timeout_us");
	struct bdev_nvme_path_config config = {
		.tcp = {
			.address = rpc_string(params, "traddr"),
			.port = rpc_string(params, "trsvcid"),
			.host_address = rpc_string(params, "hostaddr"),
			.host_port = rpc_string(params, "hostsvcid"),
			.hostnqn = rpc_string(params, "hostnqn") ?: nvme_host_nqn(),
			.header_digest = rpc_bool(params, "hdgst"),
			.data_digest = rpc_bool(params, "ddgst"),
			.connect_timeout_ns = (connect_us ?: DEFAULT_CONNECT_TIMEOUT_US) * NS_PER_US,
			.keep_alive_ms = rpc_number(options(), "keep_alive_timeout_ms") ?: DEFAULT_KEEP_ALIVE_MS,
			.quiesce_ms = rpc_number(options(), "command_quiesce_time_ms"),
			.digests = mask_of(rpc_member(options(), "dhchap_digests"), digest_names),
			.dh_groups = mask_of(rpc_member(options(), "dhchap_dhgroups"), group_names),
		},
		.max_queues = rpc_number(params, "num_io_queues"),
		.reconnect_delay_s = setting(params, "reconnect_delay_sec") ?: DEFAULT_RECONNECT_DELAY_S,
		.fast_fail_s = setting(params, "fast_io_fail_timeout_sec"),
		.loss_timeout_s = MAX(setting(params, "ctrlr_loss_timeout_sec"), 0),
		.host_key = rpc_string(params, "dhchap_key"),
		.controller_key = rpc_string(params, "dhchap_ctrlr_key"),
		.read_key = keyring_read,
	};

	derive_host_id(config.tcp.host_id);
	return config;
}

/* ---- Options ---- */

static int check_names(struct rpc_call *call, const char *key, const char *const *names,
		       const char *allowed)
{
	json_object *list = rpc_member(call->params, key);

	if (list && !mask_of(list, names))
		return fail(&call->error, EINVAL, "%s must list some of %s.", key, allowed);
	return 0;
}

int nvme_set_tcp_options(struct rpc_call *call)
{
	int rc = check_names(call, "dhchap_digests", digest_names, "sha256, sha384 and sha512")
			 ?: check_names(call, "dhchap_dhgroups", group_names,
					"null and ffdhe2048, 3072, 4096, 6144 and 8192")
			 ?: prepare_policy(call) ?: check_timeouts(call->params, &call->error);

	if (rc)
		return rc;
	spdk_drop_default_keep_alive(call);
	json_object_object_foreach(call->params, key, value) {
		if (rpc_member(options(), key))
			rpc_add(options(), key, json_object_get(value));
	}
	return 0;
}

void nvme_add_tcp_options(json_object *params)
{
	rpc_add_copies(params, options());
}

bool nvme_tidy_tcp_options(json_object *params)
{
	json_object *defaults = json_tokener_parse(default_options);
	bool differ = false;

	json_object_object_foreach(defaults, key, value) {
		if (json_object_equal(value, rpc_member(params, key)))
			json_object_object_del(params, key);
		differ |= rpc_member(params, key) != NULL;
	}
	json_object_put(defaults);
	return differ;
}
