/* Statistics, as listings show them. All Control. */
#pragma once

#include "config/devices.h"

/* Adds the total, least and greatest latency, and with `histogram` the used part of that. */
void stats_describe_latency(const struct latency *latency, bool histogram, json_object *entry);

/* Sets `key` to the used part of the device's histogram of one op, if it keeps one and used it. */
void stats_describe_histogram(struct bdev *bdev, int reactor, enum bdev_op op, json_object *to,
			      const char *key);

/* SPDK's threads count from 1, and each reactor shows as one. */
static inline unsigned stats_thread_id(unsigned reactor)
{
	return reactor + 1;
}
