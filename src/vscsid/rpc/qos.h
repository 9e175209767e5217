/* Rate limits, as listings show them. All Control. */
#pragma once

#include "config/devices.h"

void qos_describe(struct bdev *bdev, json_object *listing);
