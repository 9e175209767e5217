/* Marks of lost writes that other daemons have made. */
#pragma once

#include "vscsi/bdev.h"

/*
 * Control, waits. Takes up the marks on the shared storage under these devices, any of which may be
 * deleted meanwhile.
 */
void bdev_reread_losses(struct bdev *const *bdevs, unsigned count);
