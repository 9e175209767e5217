/*
 * Follows the writes to a device that is being copied to another, so that the copy can catch up.
 * No guest waits for the copy, and none waits for long for the destination. All Control.
 *
 * The device is divided into chunks, which start dirty. The copy makes a chunk clean before it
 * reads it, and a write makes it dirty when it ends. If guests dirty chunks faster than they are
 * copied, write-behind sends their writes to the destination too, so that clean chunks stay clean.
 */
#pragma once

#include "vscsi/bdev/range_lock.h"

/* Both wait for the requests under way on `source`. Stopping waits for `destination` too. */
struct write_tracker *write_tracker_start(struct bdev *source, struct bdev *destination,
					  struct error *error);
void write_tracker_stop(struct write_tracker *tracker);

int write_tracker_start_write_behind(struct write_tracker *tracker,
				     struct error *error); /* waits */

uint64_t write_tracker_dirty_bytes(const struct write_tracker *tracker);

/* The next blocks from `lba` on that need copying, with any short gaps. Empty if there are none. */
struct block_range write_tracker_next_dirty(const struct write_tracker *tracker, uint64_t lba);

/* Around each step of the copy. Once a step has begun, all of its chunks must be copied. */
void write_tracker_begin_copy(struct write_tracker *tracker, struct block_range range);
void write_tracker_end_copy(struct write_tracker *tracker); /* if one has begun */

uint64_t write_tracker_bytes_behind(const struct write_tracker *tracker); /* written so, in all */
bool write_tracker_is_idle(const struct write_tracker *tracker); /* no write-behind is under way */
enum bdev_status write_tracker_failure(const struct write_tracker *tracker); /* of a write-behind */

/* On a reactor, for a request that changes the source. */
enum bdev_result write_tracker_submit(struct write_tracker *tracker, struct bdev_io *io);
