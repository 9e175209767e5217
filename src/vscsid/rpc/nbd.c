/* NBD exports: on sockets, and as the kernel's devices. */
#include <stdlib.h>
#include <string.h>

#include "config/devices.h"
#include "host/paths.h"
#include "vscsi/nbd.h"

#define ON_SOCKET "nbd_export_create"
#define TO_KERNEL "nbd_start_disk"

/* ---- Both kinds. An entry's key is its path, as the operator gave it. ---- */

static struct config_entry *next_entry(const char *method, struct config_entry *entry)
{
	do
		entry = entry_next(ENTRY_EXPORT, entry);
	while (entry && (entry->state == ENTRY_NEW || strcmp(entry->kind->method, method) != 0));
	return entry;
}

static bool is_same_path(const char *a, const char *b)
{
	char *full_a = path_in_socket_dir(a), *full_b = path_in_socket_dir(b);
	bool same = !strcmp(full_a, full_b);

	free(full_a);
	free(full_b);
	return same;
}

static struct config_entry *find_entry(const char *method, const char *path, struct error *error)
{
	struct config_entry *entry = next_entry(method, NULL);

	while (entry && !is_same_path(entry->key, path))
		entry = next_entry(method, entry);
	if (!entry)
		fail(error, ENODEV, "Nothing is exported as '%.200s'. %s lists what is.", path,
		     strcmp(method, ON_SOCKET) != 0 ? "nbd_get_disks" : "nbd_get_exports");
	return entry;
}

static struct nbd_export *find_export(const char *path)
{
	char *full = path_in_socket_dir(path);
	struct nbd_export *export = nbd_find(full);

	free(full);
	return export;
}

static int create(struct rpc_call *call, const char *path, struct nbd_config config,
		  typeof(nbd_export_on_socket) *start)
{
	char *full = path_in_socket_dir(path);
	int rc;

	config.path = full;
	rc = start(&config, &call->error);
	free(full);
	return rc;
}

/* An attempt that is undone has an export and no entry. */
static int remove_export(struct rpc_call *call, const char *method, const char *path)
{
	struct config_entry *entry = find_entry(method, path, &call->error);
	struct nbd_export *export = find_export(path);
	const char *other_method = strcmp(method, ON_SOCKET) != 0 ? ON_SOCKET : TO_KERNEL;

	if (!entry && (!export || find_entry(other_method, path, NULL)))
		return -ENODEV;
	entry_remove(entry);
	return export ? nbd_export_delete(export, &call->error) : 0;
}

static json_object *describe(const struct config_entry *entry, json_object *list)
{
	const struct nbd_export *export = find_export(entry->key);
	json_object *item = rpc_add_object(list, NULL);

	rpc_add_copies(item, entry->params);
	rpc_add_bool(item, "writable", !entry->kind->only_reads(entry->params));
	rpc_add_string(item, "state", entry->state == ENTRY_RUNNING ? "online" : "waiting");
	if (entry->state != ENTRY_RUNNING)
		rpc_add_string(item, "reason", entry_reason(entry).text);
	rpc_add_number(item, "connections", export ? nbd_connection_count(export) : 0);
	return item;
}

/* ---- On sockets ---- */

static bool export_only_reads(json_object *params)
{
	return !rpc_bool(params, "writable");
}

static int prepare_export(struct rpc_call *call)
{
	const char *path = rpc_string(call->params, "path");
	const struct config_entry *twin = find_entry(ON_SOCKET, path, NULL);

	if (!*path || path[strlen(path) - 1] == '/')
		return fail(&call->error, EINVAL, "The path must end with the socket's name.");
	/* Two entries for one socket would race for it at each start. */
	if (twin)
		rpc_add_string(call->params, "path", twin->key);
	return 0;
}

static int create_export(struct rpc_call *call)
{
	struct nbd_config config = { .bdev = device_named(call, "bdev_name", NULL),
				     .writable = !export_only_reads(call->params) };

	if (!config.bdev)
		return -ENODEV;
	if (rpc_member(call->params, "changed_since") &&
	    !(config.since = device_named(call, "changed_since", NULL)))
		return -ENODEV;
	return create(call, rpc_string(call->params, "path"), config, nbd_export_on_socket);
}

static int delete_export(struct rpc_call *call)
{
	return remove_export(call, ON_SOCKET, rpc_string(call->params, "path"));
}

static int get_exports(struct rpc_call *call)
{
	call->result = json_object_new_array();
	for (struct config_entry *entry = NULL; (entry = next_entry(ON_SOCKET, entry));) {
		char *path = path_in_socket_dir(entry->key);

		rpc_add_string(describe(entry, call->result), "path", path);
		free(path);
	}
	return 0;
}

/* ---- As the kernel's devices ---- */

static bool disk_only_reads(json_object *params)
{
	return rpc_bool(params, "readonly");
}

static int choose_device(struct rpc_call *call)
{
	if (rpc_member(call->params, "nbd_device"))
		return 0;
	for (int number = 0; (number = nbd_find_idle_device(number)) >= 0; number++) {
		rpc_add_format(call->params, "nbd_device", "/dev/nbd%d", number);
		if (!find_entry(TO_KERNEL, rpc_string(call->params, "nbd_device"), NULL))
			return 0;
	}
	return fail(&call->error, ENODEV,
		    "The host has no free /dev/nbd device. Run 'modprobe nbd', or use "
		    "nbd_export_create.");
}

static int start_disk(struct rpc_call *call)
{
	struct bdev *bdev = device_named(call, "bdev_name", NULL);
	const char *path = rpc_string(call->params, "nbd_device");

	if (!bdev)
		return -ENODEV;
	if (bdev->read_only)
		rpc_add_bool(call->params, "readonly", true);
	call->result = json_object_new_string(path);
	return create(
		call, path,
		(struct nbd_config){ .bdev = bdev, .writable = !disk_only_reads(call->params) },
		nbd_export_to_kernel);
}

static int stop_disk(struct rpc_call *call)
{
	return remove_export(call, TO_KERNEL, rpc_string(call->params, "nbd_device"));
}

static int get_disks(struct rpc_call *call)
{
	const char *wanted = rpc_string(call->params, "nbd_device");

	if (wanted && !find_entry(TO_KERNEL, wanted, &call->error))
		return -ENODEV;
	call->result = json_object_new_array();
	for (struct config_entry *entry = NULL; (entry = next_entry(TO_KERNEL, entry));)
		if (!wanted || is_same_path(entry->key, wanted))
			describe(entry, call->result);
	return 0;
}

static const struct entry_kind kinds[] = {
	{
		.method = ON_SOCKET,
		.role = ENTRY_EXPORT,
		.key = "{path}",
		.subsystem = "nbd",
		.prepare = prepare_export,
		.only_reads = export_only_reads,
	},
	{
		.method = TO_KERNEL,
		.role = ENTRY_EXPORT,
		.key = "{nbd_device}",
		.subsystem = "nbd",
		.opens_storage = true,
		.prepare = choose_device,
		.only_reads = disk_only_reads,
	},
};
ENTRY_KINDS_REGISTER(kinds)

static const struct rpc_handler handlers[] = {
	{ ON_SOCKET, create_export },	    { "nbd_export_delete", delete_export },
	{ "nbd_get_exports", get_exports }, { TO_KERNEL, start_disk },
	{ "nbd_stop_disk", stop_disk },	    { "nbd_get_disks", get_disks },
};
RPC_REGISTER(handlers)
