/*
 * Devices that fail or delay requests, for tests. Every call is Control. A create call holds its
 * base, and returns NULL on failure.
 */
#pragma once

#include "vscsi/bdev.h"

/* ---- Injected errors ---- */

enum bdev_fault_kind {
	BDEV_FAULT_FAIL,
	BDEV_FAULT_HOLD, /* until the faults are cleared */
	BDEV_FAULT_CORRUPT,
	BDEV_FAULT_BUSY,
};

#define BDEV_FAULT_MAX_DEPTH 255

struct bdev_fault {
	enum bdev_fault_kind kind;
	enum bdev_status status; /* of BDEV_FAULT_FAIL */
	uint32_t count;		 /* of requests to strike */
	uint32_t queue_depth;	 /* strike only while a reactor has this many on the base */
	uint64_t corrupt_offset; /* of the byte, within a request */
	uint8_t corrupt_mask;
};

/* Makes EE_<base>. */
struct bdev *bdev_error_create(struct bdev *base, const uuid_t uuid, struct error *error);

/* `op` is READ, WRITE (which covers WRITE_ZEROES), UNMAP or FLUSH. Replaces that op's fault. */
void bdev_error_inject(struct bdev *bdev, enum bdev_op op, const struct bdev_fault *fault);

/* Ends every fault, and lets held requests go on to the base. */
void bdev_error_clear(struct bdev *bdev);
void bdev_error_clear_all(void);

/* ---- Added latency ---- */

enum bdev_latency {
	BDEV_LATENCY_AVG_READ,
	BDEV_LATENCY_P99_READ,
	BDEV_LATENCY_AVG_WRITE,
	BDEV_LATENCY_P99_WRITE,
	BDEV_LATENCY_COUNT,
};

#define BDEV_LATENCY_MAX_US UINT64_C(86400000000)

/* It starts with no latency. */
struct bdev *bdev_delay_create(struct bdev *base, const char *name, const uuid_t uuid,
			       struct error *error);

/* Also moves the deadlines of the requests that are held now. */
void bdev_delay_set(struct bdev *bdev, enum bdev_latency which, uint64_t latency_us);
uint64_t bdev_delay_get(struct bdev *bdev, enum bdev_latency which);
