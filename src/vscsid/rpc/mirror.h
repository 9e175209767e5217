/* What the RAID methods in raid.c do for a mirror. */
#pragma once

#include "config/redundancy.h"
#include "vscsi/bdev/mirror.h"

extern const struct redundancy mirror_redundancy;

bool is_mirror_call(json_object *params); /* those of bdev_raid_create */
int mirror_prepare(struct rpc_call *call);
struct bdev *mirror_create(struct rpc_call *call, enum bdev_raid_labels labels); /* waits */
void mirror_add_details(struct bdev *bdev, json_object *to);
