#include "controllers_save.h"

#include "cpus.h"
#include "devices.h"

static json_object *add_call(json_object *calls, const char *method, const struct vhost_info *info)
{
	json_object *params = rpc_add_call(calls, method);

	rpc_add_string(params, "ctrlr", info->name);
	return params;
}

void controllers_save_coalescing(json_object *calls, const struct vhost_info *info)
{
	json_object *params = add_call(calls, "vhost_controller_set_coalescing", info);

	rpc_add_number(params, "delay_base_us", info->coalescing_delay_us);
	rpc_add_number(params, "iops_threshold", info->coalescing_iops);
}

static json_object *save_creation(json_object *calls, const char *method,
				  const struct vhost_info *info)
{
	json_object *params = add_call(calls, method, info);

	/* One that may use every reactor still may under another -m. */
	if ((unsigned)CPU_COUNT(&info->cpus) != reactor_count())
		rpc_add_string(params, "cpumask", cpus_format(&info->cpus).text);
	if (info->coalescing_delay_us || info->coalescing_iops)
		controllers_save_coalescing(calls, info);
	return params;
}

void controllers_add_lun_options(json_object *to, const struct scsi_lun_config *lun)
{
	if (lun->read_only)
		rpc_add_bool(to, "readonly", true);
	if (lun->serial)
		rpc_add_string(to, "serial", lun->serial);
	if (lun->wwn)
		rpc_add_string(to, "wwn", lun->wwn);
}

static void save_lun(json_object *calls, const struct vhost_info *info,
		     const struct scsi_lun_config *lun)
{
	json_object *params = add_call(calls, "vhost_scsi_controller_add_target", info);

	rpc_add_number(params, "scsi_target_num", lun->target);
	rpc_add_string(params, "bdev_name", lun->bdev->name);
	if (lun->lun)
		rpc_add_number(params, "lun", lun->lun);
	controllers_add_lun_options(params, lun);
}

void controllers_save_scsi(json_object *calls)
{
	for (struct vhost_ctrlr *ctrlr = NULL; (ctrlr = vhost_next(ctrlr));) {
		struct scsi_port *port = vhost_scsi_port(ctrlr);
		struct vhost_info info;

		if (!port)
			continue;
		vhost_describe(ctrlr, &info);
		rpc_add_bool(save_creation(calls, "vhost_create_scsi_controller", &info), "delay",
			     true);
		for (const struct scsi_lun_config *lun = NULL; (lun = scsi_port_next(port, lun));)
			if (device_will_last(lun->bdev))
				save_lun(calls, &info, lun);
		if (info.started)
			add_call(calls, "vhost_start_scsi_controller", &info);
	}
}

void controllers_save_blk(json_object *calls)
{
	for (struct vhost_ctrlr *ctrlr = NULL; (ctrlr = vhost_next(ctrlr));) {
		bool read_only;
		struct bdev *bdev = vhost_blk_device(ctrlr, &read_only);
		struct vhost_info info;
		json_object *params;

		if (!bdev || !device_will_last(bdev))
			continue;
		vhost_describe(ctrlr, &info);
		params = save_creation(calls, "vhost_create_blk_controller", &info);
		rpc_add_string(params, "dev_name", bdev->name);
		rpc_add_bool(params, "readonly", read_only);
		if (vhost_blk_serial(ctrlr))
			rpc_add_string(params, "serial", vhost_blk_serial(ctrlr));
	}
}
