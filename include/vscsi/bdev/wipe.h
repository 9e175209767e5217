/* Wiping a device. */
#pragma once

#include "vscsi/bdev/job.h"

/*
 * Control, waits. Starts a job after which every block durably reads as zeroes. It is refused if
 * the device has a writer or a stable reader, or another daemon uses its storage.
 */
int bdev_wipe_start(struct bdev *bdev, uint64_t bytes_per_s, uint64_t *id, struct error *error);
