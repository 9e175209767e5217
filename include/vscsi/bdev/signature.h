/* Recognising what a device holds, before something overwrites it. */
#pragma once

#include "vscsi/bdev.h"

struct bdev_signature {
	char text[64]; /* such as "a partition table (gpt)"; empty if nothing is recognised */
};

/*
 * Control, waits. The caller keeps the device alive, as by holding it. It reads a few MiB at each
 * end, and knows what libblkid knows, and the labels of vscsid and SPDK.
 */
int bdev_find_signature(struct bdev *bdev, struct bdev_signature *found, struct error *error);
