/* RAM and null disks. Every call is Control, and a create call returns NULL on failure. */
#pragma once

#include "vscsi/bdev.h"

/* A null (all-zero) `uuid` means that the driver derives one. */
struct bdev_memory_config {
	const char *name;
	uuid_t uuid;
	uint64_t nblocks;
	uint32_t block_size;
	uint32_t physical_block_size; /* 0 means block_size */
	uint8_t pi_type;	      /* malloc only */
	bool overcommit;	      /* malloc only: RAM disks may together exceed the memory */
};

struct bdev *bdev_malloc_create(const struct bdev_memory_config *config, struct error *error);
struct bdev *bdev_null_create(const struct bdev_memory_config *config, struct error *error);
int bdev_null_resize(struct bdev *bdev, uint64_t nblocks, struct error *error);
