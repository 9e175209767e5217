/* Rate limits, as listings and saved configurations show them. All Control. */
#pragma once

#include "config/devices.h"

void qos_describe(struct bdev *bdev, json_object *listing);
void qos_save(struct bdev *bdev, json_object *calls);
void qos_leave_group(struct bdev *bdev);
