/* Moving a disk to another device while it is in use. */
#pragma once

#include "vscsi/bdev/job.h"

/* How the configuration follows a move. Each hook is Control. */
struct bdev_move_hooks {
	/* Whether it could follow now. Must not wait. */
	int (*check)(struct bdev *from, struct bdev *to, struct error *error);
	/* Just after check() and bdev_replace(). Must not wait. */
	void (*follow)(struct bdev *from, struct bdev *to);
	/* Waits. Writes it durably, even if it has not changed. NULL if it is not kept. */
	int (*save)(struct error *error);
};

struct bdev_move_config {
	struct bdev *from, *to;
	uint64_t bytes_per_s;
	bool unshared; /* other hosts can reach `from`, but the operator says that none uses it */
	struct bdev_move_hooks hooks;
	bool overwrite; /* whatever `to` holds */
};

/*
 * Control, waits. Starts a job that copies `from` over `to`, and then does bdev_replace().
 * Whichever of the two does not hold the whole disk is stale: see identity.h.
 */
int bdev_move_start(const struct bdev_move_config *config, uint64_t *id, struct error *error);

bool bdev_is_moving(const struct bdev *bdev); /* Control; as either end */

/* Control. At exit, while `save` still works. Waits for switches under way, and bars others. */
void bdev_moves_stop_switching(void);
