/* Once a second: noticing storage that has stopped answering, and the drivers' own checks. */
#include "core.h"

#define TICK_MS	    1000
#define STALL_TICKS 5

static struct periodic *ticker;

static void check_progress(struct bdev *bdev)
{
	struct bdev_core *core = bdev->core;
	uint64_t started = 0, ended = 0;

	for (unsigned reactor = 0; reactor < reactor_count(); reactor++) {
		const struct bdev_progress *progress =
			bdev->driver->progress(bdev_channel(bdev, reactor)->queue);

		ended += counter_read(&progress->ended);
		started += counter_read(&progress->started);
	}
	if (started == ended || ended != core->ended_at_last_tick) {
		if (core->silent_ticks > STALL_TICKS)
			bdev_leave_state(bdev, BDEV_STALLED);
		core->silent_ticks = 0;
	} else if (core->silent_ticks++ == STALL_TICKS) {
		bdev_enter_state(
			bdev, BDEV_STALLED,
			"Its storage has answered no request for %d seconds. Requests wait "
			"until it does, so check the drive or the server.",
			STALL_TICKS);
	}
	core->ended_at_last_tick = ended;
}

static void tick(void *unused)
{
	for (struct bdev *bdev = NULL; (bdev = bdev_next(bdev));) {
		if (bdev->driver->progress)
			check_progress(bdev);
		if (bdev->driver->tick)
			bdev->driver->tick(bdev);
	}
}

int bdev_upkeep_start(const struct bdev *bdev, struct error *error)
{
	if (ticker || !(bdev->driver->progress || bdev->driver->tick))
		return 0;
	ticker = periodic_start("bdev-upkeep", TICK_MS, tick, NULL);
	return ticker ? 0 : fail(error, EAGAIN, "Cannot start a thread to watch the storage.");
}

void bdev_upkeep_stop(void)
{
	struct periodic *running = ticker;

	ticker = NULL;
	if (running)
		periodic_stop(running);
}
