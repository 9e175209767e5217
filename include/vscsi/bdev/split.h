/* Equal parts of one device. Every call is Control. */
#pragma once

#include "vscsi/bdev.h"

/* Makes <base>p0 and on; `blocks_each` may be 0 for equal shares. */
int bdev_split_create(struct bdev *base, uint32_t count, uint64_t blocks_each, struct error *error);
int bdev_split_delete(struct bdev *base, struct error *error); /* waits */
