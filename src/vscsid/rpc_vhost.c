/* Making and changing vhost-user controllers. */
#include "controllers_save.h"
#include "cpus.h"
#include "devices.h"
#include "spdk.h"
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

/* While a configuration loads, a VM that reconnects must not find a disk or a limit missing. */
static int start(struct vhost_ctrlr *ctrlr, struct rpc_call *call)
{
	struct vhost_info info;

	vhost_describe(ctrlr, &info);
	if (info.started)
		return 0;
	if (!call->afterwards)
		return vhost_start(ctrlr, &call->error);
	rpc_add_string(rpc_add_call(call->afterwards, "vhost_start_scsi_controller"), "ctrlr",
		       info.name);
	return 0;
}

/* `bdev` is NULL for SCSI. */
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
	if ((serial && vhost_blk_set_serial(ctrlr, serial, &call->error)) ||
	    (!rpc_bool(call->params, "delay") && start(ctrlr, call))) {
		vhost_delete(ctrlr, NULL);
		return -EINVAL;
	}
	return 0;
}

static int create_scsi_controller(struct rpc_call *call)
{
	return create(call, NULL);
}

static int create_blk_controller(struct rpc_call *call)
{
	struct bdev *bdev = device_named(call, "dev_name", NULL);

	if (!bdev)
		return -ENODEV;
	spdk_default_blk_serial(call, bdev->name);
	return create(call, bdev);
}

static int start_controller(struct rpc_call *call)
{
	struct vhost_ctrlr *ctrlr = controller_named(call);

	return ctrlr ? start(ctrlr, call) : -ENODEV;
}

static int delete_controller(struct rpc_call *call)
{
	struct vhost_ctrlr *ctrlr = controller_named(call);

	return ctrlr ? vhost_delete(ctrlr, &call->error) : -ENODEV;
}

static unsigned first_free_target(struct scsi_port *port)
{
	const struct scsi_lun_config *lun = NULL;
	unsigned target = 0;

	while ((lun = scsi_port_next(port, lun)) && lun->target <= target)
		target = lun->target + 1;
	return target;
}

static int add_target(struct rpc_call *call)
{
	int64_t target = rpc_number(call->params, "scsi_target_num");
	struct scsi_port *port = port_named(call);
	struct scsi_lun_config config = {
		.lun = rpc_number(call->params, "lun"),
		.bdev = port ? device_named(call, "bdev_name", NULL) : NULL,
		.read_only = rpc_bool(call->params, "readonly"),
	};

	if (!config.bdev)
		return port ? -ENODEV : -call->error.errnum;
	spdk_default_lun_identity(call, config.bdev->name);
	config.serial = rpc_string(call->params, "serial");
	config.wwn = rpc_string(call->params, "wwn");
	config.target = target < 0 ? first_free_target(port) : target;
	if (config.target == SCSI_MAX_TARGETS)
		return fail(
			&call->error, ENOSPC,
			"All %d targets of '%s' are in use. Add the disk as another LUN of one, "
			"or to another controller.",
			SCSI_MAX_TARGETS, rpc_string(call->params, "ctrlr"));
	/* So that undoing this call removes this LUN alone. */
	rpc_add_number(call->params, "scsi_target_num", config.target);
	rpc_add_number(call->params, "lun", config.lun);
	call->result = json_object_new_int(config.target);
	return scsi_port_add(port, &config, &call->error);
}

static int remove_target(struct rpc_call *call)
{
	struct scsi_port *port = port_named(call);
	int lun = rpc_member(call->params, "lun") ? rpc_number(call->params, "lun") : SCSI_ALL_LUNS;

	if (!port)
		return -call->error.errnum;
	return scsi_port_remove(port, rpc_number(call->params, "scsi_target_num"), lun,
				&call->error);
}

static int set_coalescing(struct rpc_call *call)
{
	struct vhost_ctrlr *ctrlr = controller_named(call);
	struct vhost_info info;

	if (!ctrlr)
		return -ENODEV;
	vhost_describe(ctrlr, &info);
	if (call->undo)
		controllers_save_coalescing(call->undo, &info);
	return vhost_set_coalescing(ctrlr, rpc_number(call->params, "delay_base_us"),
				    rpc_number(call->params, "iops_threshold"), &call->error);
}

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
