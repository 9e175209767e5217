/*
 * Marking storage that has lost completed writes. The mark is kept in the state folder, and every
 * flush fails until the operator accepts the loss: the driver does the flush's work, and then asks
 * bdev_has_lost_writes(). Only a driver with a volatile cache needs this.
 */
#pragma once

#include "driver.h"

/* These letters are stored. */
enum bdev_loss_cause {
	BDEV_LOSS_NONE = '-',
	BDEV_LOSS_FAILED_FLUSH = 'F',
	BDEV_LOSS_FAILED_WRITEBACK = 'W',
	BDEV_LOSS_DRIVE_STOPPED = 'S',
	BDEV_LOSS_POWER_CYCLE = 'P',
	BDEV_LOSS_DAMAGED_RECORD = 'D',
};

/*
 * Control, waits. Before bdev_register(): loads the mark of `bdev->storage`, and records that the
 * storage is in use. `power_cycles` is the drive's own count, or 0 if it has none. The
 * storage's users find each other by locks on `storage_fd`, which is -1 if it can have only one.
 */
int bdev_loss_open(struct bdev *bdev, int storage_fd, uint64_t power_cycles, struct error *error);

/* Control, waits. The core calls it after the last flush, and a driver if it does not register. */
void bdev_loss_close(struct bdev *bdev);

/*
 * Control. The last user, in this boot of the host, ended without a flush. Its guests may still be
 * running and count on their writes, so the driver must flush before it serves.
 */
bool bdev_was_interrupted(const struct bdev *bdev);

/*
 * Control, waits. Call it before the failure is reported. Returns true once the mark is durable,
 * or false if the state folder refuses it; then saving is retried in the background.
 */
bool bdev_mark_loss(struct bdev *bdev, enum bdev_loss_cause cause);

/* Control, waits. For a count that has changed while the drive's cache held nothing to lose. */
void bdev_note_power_cycles(struct bdev *bdev, uint64_t power_cycles);
