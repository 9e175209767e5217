/* Files and kernel block devices. Every call is Control. */
#pragma once

#include "vscsi/bdev.h"

enum bdev_file_engine {
	BDEV_FILE_AIO,
	BDEV_FILE_URING,
};

struct bdev_file_config {
	const char *name;
	const char *path;
	uuid_t uuid;
	enum bdev_file_engine engine;
	uint32_t block_size; /* 0: a block device's own, or 512 for a file */
	bool read_only;
	bool shared; /* other processes or disks may write it too */
	bool raw;    /* whatever its first bytes look like */
};

struct bdev *bdev_file_create(const struct bdev_file_config *config,
			      struct error *error);	      /* waits */
int bdev_file_rescan(struct bdev *bdev, struct error *error); /* waits */
