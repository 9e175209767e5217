/* The calls that would make the controllers as they are. All Control. */
#pragma once

#include "vscsi/rpc.h"
#include "vscsi/vhost.h"

void controllers_save_scsi(json_object *calls);
void controllers_save_blk(json_object *calls);
void controllers_save_coalescing(json_object *calls, const struct vhost_info *info);

/* Those that differ from their defaults. Listings show them by the same names. */
void controllers_add_lun_options(json_object *to, const struct scsi_lun_config *lun);
