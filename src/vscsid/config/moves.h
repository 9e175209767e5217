/* The configuration follows a disk that moves. */
#pragma once

#include "vscsi/bdev/move.h"

struct bdev_move_hooks config_move_hooks(void);
