/* How long writes wait when storage is full. */
#pragma once

#include "devices.h"

void full_timeout_save(struct bdev *bdev, json_object *calls);
