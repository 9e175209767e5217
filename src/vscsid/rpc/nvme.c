/* The RPC methods of NVMe drives. For subsystems over TCP they go on in nvme_tcp.c. */
#include "nvme.h"

#include <string.h>

#include "host/pci_filter.h"
#include "spdk/defaults.h"
#include "vscsi/bdev/nvme.h"
#include "vscsi/nvme.h"

#define ZERO_CELSIUS_KELVIN 273

static const char *const action_names[] = {
	[NVME_TIMEOUT_LOG] = "none",
	[NVME_TIMEOUT_RESET] = "reset",
	[NVME_TIMEOUT_ABORT] = "abort",
};

struct config_entry *nvme_entry_of(const char *drive)
{
	json_object *params = json_object_new_object();
	struct config_entry *entry;

	rpc_add_string(params, "name", drive);
	entry = entry_find(NVME_ATTACH, params);
	json_object_put(params);
	return entry && !strcmp(entry->kind->method, NVME_ATTACH) ? entry : NULL;
}

static struct bdev_nvme_drive *named_drive(struct rpc_call *call)
{
	const char *name = rpc_string(call->params, "name");
	struct bdev_nvme_drive *drive = bdev_nvme_find(name, &call->error);
	const struct config_entry *entry = drive ? NULL : nvme_entry_of(name);

	if (entry)
		error_set(&call->error, "The drive '%s' is waiting. %s", name,
			  entry_reason(entry).text);
	return drive;
}

/* ---- Attaching, detaching and resetting ---- */

static int prepare_tcp(struct rpc_call *call)
{
	const char *nqn = rpc_string(call->params, "subnqn");

	if (!nqn || !strcmp(nqn, NVME_DISCOVERY_NQN))
		return fail(
			&call->error, EINVAL,
			"Give the subsystem's NQN as subnqn, or use bdev_nvme_start_discovery.");
	return nvme_prepare_path(call);
}

static int prepare_attach(struct rpc_call *call)
{
	char address[NVME_ADDRESS_BYTES];

	if (rpc_member(call->params, "psk"))
		return fail(
			&call->error, ENOTSUP,
			"psk asks for TLS, which vscsid lacks, and it will not connect in plain "
			"text instead. Connect with nvme-cli, and use bdev_uring_create.");
	if (nvme_is_tcp(call->params))
		return prepare_tcp(call);
	if (strcasecmp(rpc_string(call->params, "trtype"), "PCIe") != 0)
		return fail(&call->error, EINVAL,
			    "trtype must be PCIe or TCP. For another fabric, connect with "
			    "nvme-cli, and "
			    "serve the disk with bdev_uring_create.");
	nvme_drop_tcp_params(call->params);
	if (nvme_parse_address(rpc_string(call->params, "traddr"), address, &call->error) ||
	    pci_filter_check(address, &call->error))
		return -EINVAL;
	rpc_add_string(call->params, "trtype", "PCIe");
	rpc_add_string(call->params, "traddr", address);
	return 0;
}

static void note_departure(const char *name)
{
	entry_lost(nvme_entry_of(name),
		   "The drive has been removed, or the kernel has taken it back.");
}

static int attach_drive(struct rpc_call *call)
{
	struct bdev_nvme_config config = {
		.name = rpc_string(call->params, "name"),
		.address = rpc_string(call->params, "traddr"),
		.departed = note_departure,
		.open = nvme_vfio_open,
		.max_queues = rpc_number(call->params, "num_io_queues"),
		.max_disks = rpc_number(call->params, "max_bdevs"),
		.identify_by_serial = rpc_bool(call->params, "identify_by_serial"),
	};
	struct bdev_nvme_drive *drive;

	drive = bdev_nvme_attach(&config, &call->error);
	if (!drive)
		return bdev_nvme_find(config.name, NULL) ? -EEXIST : -EINVAL;

	call->result = json_object_new_array();
	for (struct nvme_namespace *ns = NULL; (ns = nvme_next_namespace(drive->controller, ns));)
		if (ns->user)
			rpc_add_string(call->result, NULL, ((struct bdev *)ns->user)->name);
	return 0;
}

static int attach(struct rpc_call *call)
{
	if (nvme_is_tcp(call->params) && !bdev_nvme_find(rpc_string(call->params, "name"), NULL))
		return nvme_tcp_attach(call);
	return attach_drive(call);
}

static struct bdev_nvme_subsystem *named_subsystem(json_object *params)
{
	return bdev_nvme_find_subsystem(rpc_string(params, "name"));
}

static void rescan(json_object *params)
{
	struct bdev_nvme_drive *drive = bdev_nvme_find(rpc_string(params, "name"), NULL);

	if (drive)
		bdev_nvme_rescan(drive);
	else if (named_subsystem(params))
		bdev_nvme_rescan_subsystem(named_subsystem(params));
}

static int detach(struct rpc_call *call)
{
	const char *given_address = rpc_string(call->params, "traddr");
	struct bdev_nvme_drive *drive = named_drive(call);
	struct config_entry *entry = nvme_entry_of(rpc_string(call->params, "name"));
	const char *own_address = drive	  ? drive->config.address
				  : entry ? rpc_string(entry->params, "traddr")
					  : NULL;
	char address[NVME_ADDRESS_BYTES];

	if (entry && nvme_is_tcp(entry->params))
		return nvme_tcp_detach(call, entry);
	if (!own_address)
		return -ENODEV;
	if (given_address && nvme_parse_address(given_address, address, &call->error))
		return -EINVAL;
	if (given_address && strcmp(address, own_address) != 0)
		return fail(&call->error, ENODEV, "The drive '%s' is at %s, not at %s.",
			    rpc_string(call->params, "name"), own_address, address);
	entry_remove(entry);
	if (drive && !bdev_nvme_detach(drive))
		return fail(&call->error, EIO,
			    "'%s' is detached, but its last flush failed, so recent writes may be "
			    "lost. Check the drive, and the file systems on it.",
			    rpc_string(call->params, "name"));
	return 0;
}

static int reset(struct rpc_call *call)
{
	struct bdev_nvme_drive *drive = named_drive(call);
	uint16_t id;

	if (named_subsystem(call->params))
		return nvme_tcp_reset(call, named_subsystem(call->params));
	if (!drive)
		return -ENODEV;
	id = nvme_info(drive->controller)->controller_id;
	if (rpc_member(call->params, "cntlid") && rpc_number(call->params, "cntlid") != id)
		return fail(&call->error, ENODEV,
			    "The controller ID of '%s' is %u. Give that, or leave it out.",
			    drive->config.name, id);
	return bdev_nvme_reset(drive, &call->error);
}

/* ---- Options ---- */

static uint64_t timeout_ns(json_object *params, const char *key, uint64_t default_ns)
{
	return rpc_number(params, key) * NS_PER_US ?: default_ns;
}

static void add_options(json_object *params)
{
	rpc_add_string(params, "action_on_timeout", action_names[nvme_policy.on_timeout]);
	rpc_add_number(params, "timeout_us", nvme_policy.io_timeout_ns / NS_PER_US);
	rpc_add_number(params, "timeout_admin_us", nvme_policy.admin_timeout_ns / NS_PER_US);
	rpc_add_number(params, "bdev_retry_count", (int32_t)nvme_policy.retries);
	nvme_add_tcp_options(params);
}

static int set_options(struct rpc_call *call)
{
	const char *action = spdk_timeout_action(call->params);
	json_object *params = call->params;

	if (call->undo)
		add_options(rpc_add_call(call->undo, call->method));
	if (nvme_set_tcp_options(call))
		return -EINVAL;
	if (rpc_member(params, "timeout_us"))
		nvme_policy.io_timeout_ns =
			timeout_ns(params, "timeout_us", NVME_DEFAULT_IO_TIMEOUT_NS);
	if (rpc_member(params, "timeout_admin_us"))
		nvme_policy.admin_timeout_ns =
			timeout_ns(params, "timeout_admin_us", NVME_DEFAULT_ADMIN_TIMEOUT_NS);
	if (rpc_member(params, "bdev_retry_count"))
		nvme_policy.retries = rpc_number(params, "bdev_retry_count");
	for (unsigned i = 0; i < ARRAY_SIZE(action_names); i++)
		if (!strcmp(action, action_names[i]))
			nvme_policy.on_timeout = i;
	add_options(params); /* as earlier calls may have set the others */
	return 0;
}

static bool differ_from_defaults(json_object *params)
{
	return nvme_tidy_tcp_options(params) ||
	       timeout_ns(params, "timeout_us", NVME_DEFAULT_IO_TIMEOUT_NS) !=
		       NVME_DEFAULT_IO_TIMEOUT_NS ||
	       timeout_ns(params, "timeout_admin_us", NVME_DEFAULT_ADMIN_TIMEOUT_NS) !=
		       NVME_DEFAULT_ADMIN_TIMEOUT_NS ||
	       strcmp(rpc_string(params, "action_on_timeout") ?: "reset", "reset") != 0 ||
	       rpc_number(params, "bdev_retry_count") != NVME_DEFAULT_RETRIES;
}

/* ---- Listing ---- */

static void add_address(json_object *to, const struct bdev_nvme_drive *drive)
{
	rpc_add_string(to, "trtype", "PCIe");
	rpc_add_string(to, "traddr", drive->config.address);
}

void nvme_add_model(json_object *to, const struct nvme_controller_info *info)
{
	rpc_add_string(to, "model_number", info->model);
	rpc_add_string(to, "serial_number", info->serial);
	rpc_add_string(to, "firmware_revision", info->firmware);
}

static void add_namespace(json_object *list, const struct nvme_namespace *ns)
{
	json_object *entry = rpc_add_object(list, NULL);
	const struct bdev *bdev = ns->user;

	rpc_add_number(entry, "id", ns->id);
	rpc_add_string(entry, "bdev_name", bdev ? bdev->name : NULL);
	rpc_add_bool(entry, "lost_writes", bdev && bdev_has_lost_writes(bdev));
	if (ns->refusal.text[0])
		rpc_add_string(entry, "unusable", ns->refusal.text);
}

static void add_drive(json_object *list, const struct bdev_nvme_drive *drive)
{
	static const char *const states[] = {
		[NVME_RUNNING] = "enabled",
		[NVME_RESETTING] = "resetting",
		[NVME_FAILED] = "failed",
		[NVME_REMOVED] = "deleting",
	};
	const struct nvme_controller_info *info = nvme_info(drive->controller);
	json_object *entry = rpc_add_object(list, NULL), *path, *host, *namespaces;

	rpc_add_string(entry, "name", drive->config.name);
	rpc_add_string(entry, "state", "online");
	rpc_add_string(entry, "reason", "");
	path = rpc_add_object(rpc_add_array(entry, "ctrlrs"), NULL);
	rpc_add_string(path, "state", states[info->state]);
	add_address(rpc_add_object(path, "trid"), drive);
	rpc_add_number(path, "cntlid", info->controller_id);
	host = rpc_add_object(path, "host");
	rpc_add_string(host, "nqn", "");
	rpc_add_string(host, "addr", "");
	rpc_add_string(host, "svcid", "");
	if (info->numa_node >= 0)
		rpc_add_number(path, "numa_id", info->numa_node);
	rpc_add_number(path, "num_io_queues", info->queue_count);
	rpc_add_number(path, "queue_depth", info->queue_depth);
	rpc_add_number(path, "resets", info->resets);

	namespaces = rpc_add_array(entry, "namespaces");
	for (struct nvme_namespace *ns = NULL; (ns = nvme_next_namespace(drive->controller, ns));)
		if (!ns->gone)
			add_namespace(namespaces, ns);
}

static void add_waiting_drive(json_object *list, const struct config_entry *drive)
{
	json_object *entry = rpc_add_object(list, NULL);

	rpc_add_string(entry, "name", rpc_string(drive->params, "name"));
	rpc_add_string(entry, "state", "waiting");
	rpc_add_string(entry, "reason", entry_reason(drive).text);
	rpc_add_string(entry, "traddr", rpc_string(drive->params, "traddr"));
	rpc_add_array(entry, "ctrlrs");
	rpc_add_array(entry, "namespaces");
}

static int get_controllers(struct rpc_call *call)
{
	const char *name = rpc_string(call->params, "name");

	if (name && !named_drive(call) && !nvme_entry_of(name))
		return -ENODEV;
	call->result = json_object_new_array();
	for (struct bdev_nvme_drive *drive = NULL; (drive = bdev_nvme_next(drive));)
		if (!name || !strcmp(name, drive->config.name))
			add_drive(call->result, drive);
	for (struct bdev_nvme_subsystem *each = NULL; (each = bdev_nvme_next_subsystem(each));)
		if (!name || !strcmp(name, each->config.name))
			nvme_list_subsystem(call->result, each);
	for (struct config_entry *each = NULL; (each = entry_next(ENTRY_DEVICES, each));)
		if (each->state == ENTRY_WAITING && !strcmp(each->kind->method, NVME_ATTACH) &&
		    !named_subsystem(each->params) &&
		    (!name || !strcmp(name, rpc_string(each->params, "name"))))
			add_waiting_drive(call->result, each);
	return 0;
}

void nvme_add_identity(json_object *path, const struct nvme_controller_info *info)
{
	json_object *controller = rpc_add_object(path, "ctrlr_data");

	rpc_add_number(controller, "cntlid", info->controller_id);
	rpc_add_format(controller, "vendor_id", "0x%04x", info->vendor_id);
	nvme_add_model(controller, info);
	rpc_add_format(rpc_add_object(path, "vs"), "nvme_version", "%u.%u",
		       NVME_MAJOR(info->version), NVME_MINOR(info->version));
}

static void describe_drive(struct bdev *bdev, json_object *specific)
{
	const struct bdev_nvme_drive *drive = bdev_nvme_drive_of(bdev);
	json_object *path = rpc_add_object(rpc_add_array(specific, "nvme"), NULL);

	rpc_add_string(path, "pci_address", drive->config.address);
	add_address(rpc_add_object(path, "trid"), drive);
	nvme_add_identity(path, nvme_info(drive->controller));
	rpc_add_number(rpc_add_object(path, "ns_data"), "id", bdev_nvme_namespace_of(bdev)->id);
}

static void describe(struct bdev *bdev, json_object *params, json_object *specific)
{
	(bdev_nvme_subsystem_of(bdev) ? nvme_describe_paths : describe_drive)(bdev, specific);
}

/* ---- Health ---- */

/* The log counts in 128 bits. No drive lives to fill 64. */
static void add_count(json_object *to, const char *key, const uint8_t count[16])
{
	uint64_t halves[2];

	memcpy(halves, count, sizeof(halves));
	rpc_add(to, key, json_object_new_uint64(halves[1] ? UINT64_MAX : halves[0]));
}

static void add_health(json_object *to, const struct nvme_smart_log *log)
{
	rpc_add_number(to, "critical_warning", log->critical_warning);
	rpc_add_number(to, "temperature_celsius",
		       (log->temperature[1] << 8 | log->temperature[0]) - ZERO_CELSIUS_KELVIN);
	rpc_add_number(to, "available_spare_percentage", log->avail_spare);
	rpc_add_number(to, "available_spare_threshold_percentage", log->spare_thresh);
	rpc_add_number(to, "percentage_used", log->percent_used);
	add_count(to, "data_units_read", log->data_units_read);
	add_count(to, "data_units_written", log->data_units_written);
	add_count(to, "host_read_commands", log->host_reads);
	add_count(to, "host_write_commands", log->host_writes);
	add_count(to, "controller_busy_time", log->ctrl_busy_time);
	add_count(to, "power_cycles", log->power_cycles);
	add_count(to, "power_on_hours", log->power_on_hours);
	add_count(to, "unsafe_shutdowns", log->unsafe_shutdowns);
	add_count(to, "media_errors", log->media_errors);
	add_count(to, "num_err_log_entries", log->num_err_log_entries);
	rpc_add_number(to, "warning_temperature_time_minutes", log->warning_temp_time);
	rpc_add_number(to, "critical_composite_temperature_time_minutes", log->critical_comp_time);
	/* SPDK repeats this key, so that its clients see the last sensor. */
	for (unsigned i = 0; i < ARRAY_SIZE(log->temp_sensor); i++)
		if (log->temp_sensor[i])
			rpc_add_number(to, "temperature_sensor_celsius",
				       log->temp_sensor[i] - ZERO_CELSIUS_KELVIN);
}

static void report_health(struct rpc_call *call, const struct nvme_controller_info *info,
			  const char *address, const struct nvme_smart_log *log)
{
	call->result = json_object_new_object();
	nvme_add_model(call->result, info);
	rpc_add_string(call->result, "traddr", address);
	add_health(call->result, log);
}

/* From the first path that is up. */
static int get_subsystem_health(struct rpc_call *call, struct bdev_nvme_subsystem *subsystem)
{
	struct bdev_nvme_path *asked = subsystem->paths[0];
	struct nvme_controller_info info;
	struct nvme_smart_log log;
	int rc;

	for (unsigned i = 1; !asked->controller && subsystem->paths[i]; i++)
		asked = subsystem->paths[i];
	rc = bdev_nvme_read_path_health(asked, &log, &info, &call->error);
	if (rc == 0)
		report_health(call, &info, asked->config.tcp.address, &log);
	return rc;
}

static int get_health(struct rpc_call *call)
{
	struct bdev_nvme_subsystem *subsystem = named_subsystem(call->params);
	struct bdev_nvme_drive *drive = named_drive(call);
	struct nvme_smart_log log;
	int rc;

	if (subsystem && subsystem->paths[0])
		return get_subsystem_health(call, subsystem);
	rc = drive ? bdev_nvme_read_health(drive, &log, &call->error) : -ENODEV;
	if (rc == 0)
		report_health(call, nvme_info(drive->controller), drive->config.address, &log);
	return rc;
}

static bool detach_all(void)
{
	bool flushed = bdev_nvme_detach_all();

	return bdev_nvme_detach_subsystems() && flushed;
}

static const struct entry_kind kinds[] = {
	{
		.method = "bdev_nvme_set_options",
		.role = ENTRY_OPTIONS,
		.key = "nvme",
		.tidy = differ_from_defaults,
	},
	{
		.method = NVME_ATTACH,
		.role = ENTRY_DEVICES,
		.key = "{name}n#",
		.driver = "nvme",
		.product = "NVMe disk",
		.opens_storage = true,
		.prepare = prepare_attach,
		.rescan = rescan,
		.describe = describe,
		.check_addition = nvme_tcp_check_addition,
		.why_missing = nvme_tcp_why_missing,
		.begin_stop = bdev_nvme_stop_connecting,
		.stop = detach_all,
	},
};
ENTRY_KINDS_REGISTER(kinds)

static const struct rpc_handler nvme_handlers[] = {
	{ NVME_ATTACH, attach },
	{ "bdev_nvme_detach_controller", detach },
	{ "bdev_nvme_get_controllers", get_controllers },
	{ "bdev_nvme_reset_controller", reset },
	{ "bdev_nvme_get_controller_health_info", get_health },
	{ "bdev_nvme_set_options", set_options },
};
RPC_REGISTER(nvme_handlers)
