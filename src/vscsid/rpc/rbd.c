/* Ceph: RBD images, and named ways to reach a cluster. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "config/devices.h"
#include "host/cpus.h"
#include "host/paths.h"
#include "vscsi/bdev/rbd.h"

#define DEFAULT_TIMEOUT_S 15

static json_object *clusters;	  /* by name, the parameters that registered each */
static struct refcount creations; /* disks being created on registered clusters */
static struct name_series default_names = { "Ceph", 0 };

/* ---- Reaching a cluster ---- */

static json_object *options_in(json_object *params)
{
	return rpc_member(params, "config") ?: rpc_member(params, "config_param");
}

static bool is_option_name(const char *name)
{
	size_t length = strlen(name);

	return islower(*name) && isalnum(name[length - 1]) &&
	       strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789_- ") == length;
}

/* The error does not show an invalid name, as that may be a misplaced secret key. */
static int check_options(json_object *options, struct error *error)
{
	if (!options)
		return 0;
	json_object_object_foreach(options, name, value) {
		if (!is_option_name(name))
			return fail(error, EINVAL,
				    "The name of a Ceph option has only small letters, digits and "
				    "underscores, as in mon_host.");
		if (!json_object_is_type(value, json_type_string))
			return fail(error, EINVAL, "The Ceph option '%s' must be a string.", name);
	}
	return 0;
}

/* It points into `params`, which have been checked. Free its `options`. */
static struct ceph_access access_in(json_object *params)
{
	json_object *options = options_in(params);
	struct ceph_access access = {
		.user = rpc_string(params, "user_id") ?: "admin",
		.config_file = rpc_string(params, "config_file"),
		.keyring = rpc_string(params, "key_file"),
		.timeout_s = rpc_number(params, "timeout_sec") ?: DEFAULT_TIMEOUT_S,
	};

	if (rpc_member(params, "core_mask"))
		cpus_parse(rpc_string(params, "core_mask"), &access.cpus, NULL);
	if (!options)
		return access;
	access.options = xalloc((json_object_object_length(options) + 1) * sizeof(*access.options));
	json_object_object_foreach(options, name, value) {
		access.options[access.option_count++] =
			(struct ceph_option){ name, json_object_get_string(value) };
	}
	return access;
}

/* Waits. Moves the option "key" to a private file, so that nothing that is kept or shown has it. */
static int put_key_away(json_object *options, struct error *error)
{
	const char *key = rpc_string(options, "key");
	char *folder, *path, name[UUID_STR_LEN];
	uuid_t digest = { 0 };
	int rc;

	if (!key)
		return 0;
	uuid_generate_sha1(digest, digest, key, strlen(key));
	uuid_unparse_lower(digest, name);
	folder = xasprintf("%s/ceph-keys", path_state_dir());
	path = xasprintf("%s/%s", folder, name);
	WITHOUT_CONTROL_LOCK(rc = make_folders(folder, error)
					  ?: file_replace(path, key, strlen(key), error));
	json_object_object_del(options, "key");
	rpc_add_string(options, "keyfile", path);
	free(folder);
	free(path);
	return rc;
}

/* Waits. A key is stored only once the cluster has accepted it. */
static int try_access(json_object *params, struct error *error)
{
	struct ceph_access access = access_in(params);
	int rc = ceph_check_access(&access, error);

	free(access.options);
	return rc ?: put_key_away(options_in(params), error);
}

/* ---- Clusters ---- */

static json_object *find_cluster(const char *name, struct error *error)
{
	json_object *cluster = rpc_member(clusters, name);

	if (!cluster && entry_named(ENTRY_CLUSTER, name))
		error_set(error, "The Ceph cluster '%s' is waiting. %s", name,
			  entry_reason(entry_named(ENTRY_CLUSTER, name)).text);
	else if (!cluster)
		error_set(error,
			  "No Ceph cluster is registered as '%s'. bdev_rbd_get_clusters_info lists "
			  "them.",
			  name);
	return cluster;
}

static void make_absolute(json_object *params, const char *key)
{
	char *path = rpc_member(params, key) ? path_absolute(rpc_string(params, key)) : NULL;

	if (path)
		rpc_add_string(params, key, path);
	free(path);
}

static int prepare_cluster(struct rpc_call *call)
{
	const char *mask = rpc_string(call->params, "core_mask");
	int rc = name_check("Ceph cluster", rpc_string(call->params, "name"), &call->error);

	if (mask)
		rc = rc ?: cpus_parse(mask, &(cpu_set_t){ 0 }, &call->error);
	make_absolute(call->params, "config_file");
	make_absolute(call->params, "key_file");
	return rc ?: check_options(options_in(call->params), &call->error);
}

static int register_cluster(struct rpc_call *call)
{
	const char *name = rpc_string(call->params, "name");
	int rc = 0;

	if (!rpc_member(clusters, name))
		rc = try_access(call->params, &call->error);
	if (rc)
		return rc;
	if (rpc_member(clusters, name))
		return fail(&call->error, EEXIST,
			    "A Ceph cluster is registered as '%s' already. Choose another name.",
			    name);
	clusters = clusters ?: json_object_new_object();
	rpc_add_copies(rpc_add_object(clusters, name), call->params);
	call->result = json_object_new_string(name);
	return 0;
}

static int unregister_cluster(struct rpc_call *call)
{
	const char *name = rpc_string(call->params, "name");
	struct config_entry *entry;

	if (rpc_member(clusters, name))
		refcount_drain(&creations);
	entry = entry_named(ENTRY_CLUSTER, name);
	if (!entry && !find_cluster(name, &call->error))
		return -ENOENT;
	if (entry && !TAILQ_EMPTY(&entry->children))
		return fail(&call->error, EBUSY,
			    "'%s' is on the Ceph cluster '%s'. Delete it first.",
			    TAILQ_FIRST(&entry->children)->key, name);
	entry_remove(entry);
	if (clusters)
		json_object_object_del(clusters, name);
	return 0;
}

static json_object *describe_cluster(json_object *cluster, json_object *entry)
{
	rpc_add_string(entry, "cluster_name", rpc_string(cluster, "name"));
	rpc_add_copies(entry, cluster);
	json_object_object_del(entry, "name");
	return entry;
}

static json_object *list_cluster(const struct config_entry *cluster, json_object *to)
{
	bool online = cluster->state == ENTRY_RUNNING;

	describe_cluster(cluster->params, to);
	if (!online) {
		rpc_add_string(to, "state", "waiting");
		rpc_add_string(to, "reason", entry_reason(cluster).text);
	}
	return to;
}

static int get_clusters_info(struct rpc_call *call)
{
	const char *wanted = rpc_string(call->params, "name");
	struct config_entry *cluster = wanted ? entry_named(ENTRY_CLUSTER, wanted) : NULL;

	if (wanted && !cluster) {
		find_cluster(wanted, &call->error);
		return -ENOENT;
	}
	call->result =
		cluster ? list_cluster(cluster, json_object_new_object()) : json_object_new_array();
	while (!wanted && (cluster = entry_next(ENTRY_CLUSTER, cluster)))
		if (cluster->state != ENTRY_NEW)
			list_cluster(cluster, rpc_add_object(call->result, NULL));
	return 0;
}

/* ---- Disks ---- */

/* Waits. `reach` has the parameters that say how to reach the cluster. */
static struct bdev *create_through(json_object *reach, struct rpc_call *call)
{
	struct ceph_access access = access_in(reach);
	struct bdev_rbd_config config = {
		.name = rpc_string(call->params, "name"),
		.access = &access,
		.pool = rpc_string(call->params, "pool_name"),
		.image = rpc_string(call->params, "rbd_name"),
		.block_size = rpc_number(call->params, "block_size"),
		.read_only = rpc_bool(call->params, "read_only"),
	};
	struct bdev *bdev;

	access.timeout_s = rpc_number(call->params, "timeout_sec") ?: access.timeout_s;
	rpc_uuid(call->params, "uuid", config.uuid);
	bdev = bdev_rbd_create(&config, &call->error);
	if (bdev)
		name_series_skip_taken(&default_names);
	free(access.options);
	return bdev;
}

static int create_on_cluster(struct rpc_call *call, const char *name)
{
	json_object *cluster = find_cluster(name, &call->error);
	struct bdev *bdev;

	if (!cluster)
		return -ENOENT;
	refcount_get(&creations);
	bdev = create_through(cluster, call);
	refcount_put(&creations);
	return device_created(bdev, call);
}

static int prepare_disk(struct rpc_call *call)
{
	const char *cluster = rpc_string(call->params, "cluster_name");

	device_choose_name(call, &default_names);
	if (cluster && (rpc_member(call->params, "user_id") || options_in(call->params)))
		return fail(&call->error, EINVAL,
			    "The cluster '%s' has its own user and options. Leave out user_id and "
			    "config.",
			    cluster);
	return check_options(options_in(call->params), &call->error);
}

static int hide_key(json_object *params, struct error *error)
{
	return put_key_away(options_in(params), error);
}

static int rbd_create(struct rpc_call *call)
{
	const char *cluster = rpc_string(call->params, "cluster_name");
	json_object *options = options_in(call->params);
	int rc = 0;

	if (cluster)
		return create_on_cluster(call, cluster);
	if (rpc_member(options, "key"))
		rc = try_access(call->params, &call->error);
	return rc ?: device_created(create_through(call->params, call), call);
}

static int rbd_resize(struct rpc_call *call)
{
	struct bdev *bdev = device_named(call, "name", "rbd");

	return bdev ? bdev_rbd_resize(bdev, rpc_number(call->params, "new_size") * MiB,
				      &call->error)
		    : -ENODEV;
}

static int rbd_delete(struct rpc_call *call)
{
	return device_delete(call, "rbd");
}

static void describe(struct bdev *bdev, json_object *params, json_object *specific)
{
	static const char *const shown_elsewhere[] = { "name", "uuid", "block_size" };
	const char *cluster = rpc_string(params, "cluster_name");
	json_object *entry = rpc_add_object(specific, "rbd");

	if (cluster)
		describe_cluster(rpc_member(clusters, cluster), entry);
	rpc_add_copies(entry, params);
	for (size_t i = 0; i < ARRAY_SIZE(shown_elsewhere); i++)
		json_object_object_del(entry, shown_elsewhere[i]);
}

static const struct entry_kind kinds[] = {
	{
		.method = "bdev_rbd_register_cluster",
		.role = ENTRY_CLUSTER,
		.key = "{name}",
		.opens_storage = true,
		.prepare = prepare_cluster,
		.hide_secrets = hide_key,
	},
	{
		.method = "bdev_rbd_create",
		.role = ENTRY_DEVICES,
		.key = "{name}",
		.driver = "rbd",
		.product = "Ceph Rbd Disk",
		.opens_storage = true,
		.prepare = prepare_disk,
		.hide_secrets = hide_key,
		.describe = describe,
	},
};
ENTRY_KINDS_REGISTER(kinds)

static const struct rpc_handler handlers[] = {
	{ "bdev_rbd_create", rbd_create },
	{ "bdev_rbd_resize", rbd_resize },
	{ "bdev_rbd_delete", rbd_delete },
	{ "bdev_rbd_register_cluster", register_cluster },
	{ "bdev_rbd_unregister_cluster", unregister_cluster },
	{ "bdev_rbd_get_clusters_info", get_clusters_info },
};
RPC_REGISTER(handlers)
