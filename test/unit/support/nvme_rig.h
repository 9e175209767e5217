/* The NVMe driver attached to a model, and a guest's memory to do I/O with. All is Control. */
#pragma once

#include "nvme_model.h"
#include "unit.h"
#include "vscsi/bdev.h"
#include "vscsi/bdev/nvme.h"

#define RIG_MEMORY_BYTES (8 * MiB)
#define RIG_SEGMENTS	 512

/* One namespace of 512-byte blocks. */
#define RIG_DISK .namespaces = { { .id = 1, .nblocks = 8192, .block_shift = 9 } }

/* Aborts after a minute, as nothing can be freed then. */
#define rig_wait_until(condition)                                                                  \
	for (uint64_t began_ns = monotonic_ns(); !(condition);)                                    \
	rig_pause(began_ns, #condition)
void rig_pause(uint64_t began_ns, const char *condition);

struct rig {
	struct nvme_model *model;
	struct bdev_nvme_drive *drive; /* "D"; NULL if it was refused, for this reason: */
	struct error error;
	struct bdev *disk; /* "Dn1" */
	uint8_t *memory;   /* random at first */
	struct mem_region region;
	struct mem_table table;
};

extern struct rig rig;

void rig_start(const struct model_config *config);
void rig_attach(void);

/* Requires that the driver broke no rule and left nothing pinned. Restores the default policy. */
void rig_stop(void);

struct rig_io {
	struct bdev_io io;
	struct iovec segments[RIG_SEGMENTS];
	struct bdev *bdev;
	unsigned reactor;
	_Atomic bool done;
};

/* `data` lies in the rig's memory, or is NULL for an op that has none. */
void rig_prepare(struct rig_io *request, struct bdev *bdev, enum bdev_op op, uint64_t lba,
		 uint32_t nblocks, void *data);
void rig_submit_here(struct rig_io *request);
void rig_submit(struct rig_io *request, unsigned reactor);
enum bdev_status rig_wait(struct rig_io *request);

/* All of that, on reactor 0. */
enum bdev_status rig_run(struct bdev *bdev, enum bdev_op op, unsigned flags, uint64_t lba,
			 uint32_t nblocks, void *data);
enum bdev_status rig_flush(struct bdev *bdev);
