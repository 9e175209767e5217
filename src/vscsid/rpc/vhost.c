/* Making and changing vhost-user controllers. */
#include <stdlib.h>

#include "config/devices.h"
#include "host/cpus.h"
#include "spdk/defaults.h"
#include "vscsi/vhost.h"

static struct vhost_ctrlr *controller_named(struct rpc_call *call)
{
	return vhost_find(rpc_string(call->params, "ctrlr"), &call->error);
}

static struct scsi_port *port_named(struct rpc_call *call)
{
	struct vhost_ctrlr *ctrlr = controller_named(call);

	if (ctrlr && !vhost_scsi_port(ctrlr))
		fail(&call->error, EINVAL,
		     "'%s' is a blk controller, which has no targets. Use a SCSI controller.",
		     rpc_string(call->params, "ctrlr"));
	return ctrlr ? vhost_scsi_port(ctrlr) : NULL;
}

static struct config_entry *declared_controller(struct rpc_call *call)
{
	return entry_named(ENTRY_CONTROLLER, vhost_name_in(rpc_string(call->params, "ctrlr")));
}

/* ---- Controllers ---- */

static int prepare_controller(struct rpc_call *call)
{
	const char *mask = rpc_string(call->params, "cpumask");

	return name_check("controller", rpc_string(call->params, "ctrlr"), &call->error)
		       ?: mask ? cpus_parse(mask, &(cpu_set_t){ 0 }, &call->error)
			       : 0;
}

static int prepare_blk_controller(struct rpc_call *call)
{
	spdk_default_blk_serial(call, rpc_string(call->params, "dev_name"));
	rpc_add_bool(call->params, "readonly", rpc_bool(call->params, "readonly"));
	return prepare_controller(call);
}

static int prepare_part(struct rpc_call *call)
{
	char *name = xstrdup(vhost_name_in(rpc_string(call->params, "ctrlr")));

	rpc_add_string(call->params, "ctrlr", name);
	free(name);
	return 0;
}

/* A controller that may use every reactor is saved with no mask, so it follows -m. */
static void note_mask(struct vhost_ctrlr *ctrlr, json_object *params)
{
	struct vhost_info info;

	vhost_describe(ctrlr, &info);
	json_object_object_del(params, "cpumask");
	if ((unsigned)CPU_COUNT(&info.cpus) != reactor_count())
		rpc_add_string(params, "cpumask", cpus_format(&info.cpus).text);
}

/* `bdev` is NULL for SCSI. Opening its socket is an entry of its own, which comes next. */
static int create(struct rpc_call *call, struct bdev *bdev)
{
	const char *name = rpc_string(call->params, "ctrlr");
	const char *serial = rpc_string(call->params, "serial");
	const char *mask = rpc_string(call->params, "cpumask");
	struct vhost_ctrlr *ctrlr;
	cpu_set_t given, *cpus = mask ? &given : NULL;

	if (mask && cpus_parse(mask, cpus, &call->error))
		return -EINVAL;
	ctrlr = bdev ? vhost_blk_create(name, cpus, bdev, rpc_bool(call->params, "readonly"),
					&call->error)
		     : vhost_scsi_create(name, cpus, &call->error);
	if (!ctrlr)
		return -EINVAL;
	if (serial && vhost_blk_set_serial(ctrlr, serial, &call->error)) {
		vhost_delete(ctrlr, NULL);
		return -EINVAL;
	}
	note_mask(ctrlr, call->params);
	return 0;
}

static int create_scsi_controller(struct rpc_call *call)
{
	return create(call, NULL);
}

static bool tidy_scsi_controller(json_object *params)
{
	rpc_add_bool(params, "delay", true);
	return true;
}

/* For a blk controller that has lost its disk. Its VM may still be connected. */
static int give_disk(struct vhost_ctrlr *ctrlr, struct bdev *bdev, struct rpc_call *call)
{
	const char *serial = rpc_string(call->params, "serial") ?: vhost_blk_serial(ctrlr);
	bool read_only = false;

	vhost_blk_device(ctrlr, &read_only);
	if (read_only != (rpc_bool(call->params, "readonly") || bdev->read_only))
		return fail(&call->error, EEXIST,
			    "The controller '%s' exists already, and is %s. Delete it first.",
			    rpc_string(call->params, "ctrlr"),
			    read_only ? "read-only" : "writable");
	if (serial)
		rpc_add_format(call->params, "serial", "%s", serial);
	note_mask(ctrlr, call->params);
	return vhost_blk_attach(ctrlr, bdev, rpc_string(call->params, "serial"), &call->error);
}

static int create_blk_controller(struct rpc_call *call)
{
	struct vhost_ctrlr *ctrlr = vhost_find(rpc_string(call->params, "ctrlr"), NULL);
	struct bdev *bdev = device_named(call, "dev_name", NULL);

	if (!bdev)
		return -ENODEV;
	if (ctrlr && !vhost_scsi_port(ctrlr) && !vhost_blk_device(ctrlr, NULL) && !call->undo)
		return give_disk(ctrlr, bdev, call);
	return create(call, bdev);
}

static int start_controller(struct rpc_call *call)
{
	struct vhost_ctrlr *ctrlr = controller_named(call);

	return ctrlr ? vhost_start(ctrlr, &call->error) : -ENODEV;
}

static int delete_controller(struct rpc_call *call)
{
	struct config_entry *entry = declared_controller(call);
	struct vhost_ctrlr *ctrlr = controller_named(call);

	if (!ctrlr && !entry)
		return -ENODEV;
	if (ctrlr && vhost_check_unused(ctrlr, &call->error))
		return -EBUSY;
	entry_remove(entry);
	return ctrlr ? vhost_delete(ctrlr, &call->error) : 0;
}

/* ---- LUNs ---- */

/* Also counts the targets whose disks are waiting. */
static unsigned first_free_target(const struct config_entry *controller)
{
	bool used[SCSI_MAX_TARGETS + 1] = { false };
	const struct config_entry *part;
	unsigned target = 0;

	TAILQ_FOREACH(part, &controller->children, sibling_link)
		if (part->kind->role == ENTRY_LUN)
			used[MIN(rpc_number(part->params, "scsi_target_num"), SCSI_MAX_TARGETS)] =
				true;
	while (target < SCSI_MAX_TARGETS && used[target])
		target++;
	return target;
}

static int prepare_lun(struct rpc_call *call)
{
	const struct config_entry *controller = declared_controller(call);
	int64_t target = rpc_number(call->params, "scsi_target_num");

	prepare_part(call);
	spdk_default_lun_identity(call, rpc_string(call->params, "bdev_name"));
	/* So that undoing this call removes this LUN alone. */
	rpc_add_number(call->params, "lun", rpc_number(call->params, "lun"));
	if (target >= 0 || !controller)
		return 0;
	target = first_free_target(controller);
	if (target == SCSI_MAX_TARGETS)
		return fail(
			&call->error, ENOSPC,
			"All %d targets of '%s' are in use. Add the disk as another LUN of one, "
			"or to another controller.",
			SCSI_MAX_TARGETS, rpc_string(call->params, "ctrlr"));
	rpc_add_number(call->params, "scsi_target_num", target);
	return 0;
}

static bool tidy_lun(json_object *params)
{
	if (!rpc_number(params, "lun"))
		json_object_object_del(params, "lun");
	if (!rpc_bool(params, "readonly"))
		json_object_object_del(params, "readonly");
	return true;
}

/* The port knows only the LUNs that are running. */
static int check_waiting_luns(struct rpc_call *call, const struct scsi_lun_config *config)
{
	const struct config_entry *controller = declared_controller(call), *part;

	if (!controller || entry_find(call->method, call->params))
		return 0; /* it is one of them */
	TAILQ_FOREACH(part, &controller->children, sibling_link) {
		struct scsi_lun_config waiting = { .serial = rpc_string(part->params, "serial"),
						   .wwn = rpc_string(part->params, "wwn") };
		uuid_t uuid;

		if (part->kind->role != ENTRY_LUN || part->state != ENTRY_WAITING)
			continue;
		disk_expected_uuid(part->uses->disk, uuid);
		if (scsi_lun_clashes(config, &waiting, uuid))
			return fail(&call->error, EEXIST,
				    "'%s' on '%s' is waiting, and has that serial number or WWN. "
				    "Choose another.",
				    part->uses->disk->name, controller->key);
	}
	return 0;
}

static int add_target(struct rpc_call *call)
{
	struct scsi_port *port = port_named(call);
	struct scsi_lun_config config = {
		.target = rpc_number(call->params, "scsi_target_num"),
		.lun = rpc_number(call->params, "lun"),
		.bdev = port ? device_named(call, "bdev_name", NULL) : NULL,
		.read_only = rpc_bool(call->params, "readonly"),
		.serial = rpc_string(call->params, "serial"),
		.wwn = rpc_string(call->params, "wwn"),
	};

	if (!config.bdev)
		return port ? -ENODEV : -call->error.errnum;
	rpc_uuid(call->params, "hostid", config.host_id);
	call->result = json_object_new_int(config.target);
	return check_waiting_luns(call, &config) ?: scsi_port_add(port, &config, &call->error);
}

/* Returns how many of them were waiting. */
static unsigned remove_lun_entries(struct config_entry *controller, int64_t target, int lun)
{
	unsigned waiting = 0;

	for (struct config_entry *part = TAILQ_FIRST(&controller->children), *next; part;
	     part = next) {
		next = TAILQ_NEXT(part, sibling_link);
		if (part->kind->role == ENTRY_LUN &&
		    rpc_number(part->params, "scsi_target_num") == target &&
		    (lun == SCSI_ALL_LUNS || rpc_number(part->params, "lun") == lun)) {
			waiting += part->state == ENTRY_WAITING;
			entry_remove(part);
		}
	}
	return waiting;
}

static int remove_target(struct rpc_call *call)
{
	int lun = rpc_member(call->params, "lun") ? rpc_number(call->params, "lun") : SCSI_ALL_LUNS;
	int64_t target = rpc_number(call->params, "scsi_target_num");
	struct config_entry *controller = declared_controller(call);
	unsigned waiting = controller ? remove_lun_entries(controller, target, lun) : 0;
	struct scsi_port *port = port_named(call);
	int rc = port ? scsi_port_remove(port, target, lun, &call->error) : -call->error.errnum;

	return waiting ? 0 : rc;
}

/* ---- Interrupts ---- */

static void add_coalescing_call(struct vhost_ctrlr *ctrlr, json_object *calls)
{
	json_object *params = rpc_add_call(calls, "vhost_controller_set_coalescing");
	struct vhost_info info;

	vhost_describe(ctrlr, &info);
	rpc_add_string(params, "ctrlr", info.name);
	rpc_add_number(params, "delay_base_us", info.coalescing_delay_us);
	rpc_add_number(params, "iops_threshold", info.coalescing_iops);
}

static int set_coalescing(struct rpc_call *call)
{
	struct vhost_ctrlr *ctrlr = controller_named(call);

	if (!ctrlr)
		return -ENODEV;
	if (call->undo)
		add_coalescing_call(ctrlr, call->undo);
	return vhost_set_coalescing(ctrlr, rpc_number(call->params, "delay_base_us"),
				    rpc_number(call->params, "iops_threshold"), &call->error);
}

/* A blk controller's entries go with its disk, but it keeps its coalescing for the next. */
static void save_coalescing(json_object *params, json_object *calls)
{
	const char *name = rpc_string(params, "ctrlr");
	struct vhost_ctrlr *ctrlr = vhost_find(name, NULL);
	struct vhost_info info = { 0 };

	/* An entry that is still there may be newer than what runs. */
	if (ctrlr && !entry_named(ENTRY_COALESCING, name))
		vhost_describe(ctrlr, &info);
	if (info.coalescing_delay_us || info.coalescing_iops)
		add_coalescing_call(ctrlr, calls);
}

static bool tidy_coalescing(json_object *params)
{
	return rpc_number(params, "delay_base_us") || rpc_number(params, "iops_threshold");
}

static const struct entry_kind kinds[] = {
	{
		.method = "vhost_create_scsi_controller",
		.role = ENTRY_CONTROLLER,
		.key = "{ctrlr}",
		.subsystem = "vhost_scsi",
		.prepare = prepare_controller,
		.tidy = tidy_scsi_controller,
	},
	{
		.method = "vhost_create_blk_controller",
		.role = ENTRY_CONTROLLER,
		.key = "{ctrlr}",
		.subsystem = "vhost_blk",
		.prepare = prepare_blk_controller,
		.save_settings = save_coalescing,
	},
	{
		.method = "vhost_controller_set_coalescing",
		.role = ENTRY_COALESCING,
		.key = "{ctrlr}",
		.prepare = prepare_part,
		.tidy = tidy_coalescing,
	},
	{
		.method = "vhost_scsi_controller_add_target",
		.role = ENTRY_LUN,
		.key = "{ctrlr}/{scsi_target_num}/{lun}",
		.prepare = prepare_lun,
		.tidy = tidy_lun,
	},
	{
		.method = "vhost_start_scsi_controller",
		.role = ENTRY_SOCKET,
		.key = "{ctrlr}",
		.prepare = prepare_part,
	},
};
ENTRY_KINDS_REGISTER(kinds)

static const struct rpc_handler handlers[] = {
	{ "vhost_create_scsi_controller", create_scsi_controller },
	{ "vhost_create_blk_controller", create_blk_controller },
	{ "vhost_start_scsi_controller", start_controller },
	{ "vhost_delete_controller", delete_controller },
	{ "vhost_scsi_controller_add_target", add_target },
	{ "vhost_scsi_controller_remove_target", remove_target },
	{ "vhost_controller_set_coalescing", set_coalescing },
};
RPC_REGISTER(handlers)
