/* How long writes wait when storage is full. */
#pragma once

#include "config/devices.h"

void full_timeout_save(struct bdev *bdev, json_object *calls);
