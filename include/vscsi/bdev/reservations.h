/*
 * Storage that keeps a record of a logical unit's reservations for every host that serves the
 * unit. The daemons enforce what it says.
 */
#pragma once

#include "vscsi/bdev.h"

/* A logical unit as one daemon serves it. The caller owns it, and fills in all but `driver`. */
struct bdev_member {
	struct bdev *keeper; /* from bdev_reservation_keeper() */
	uuid_t unit;	     /* the same on every host */
	uint64_t daemon;     /* the same after a restart */

	/*
	 * Control, waits. Loads the record and enforces it. If the daemon `was_cut_off`, the device
	 * holds its requests back meanwhile, and ends those that are cancelled.
	 */
	void (*reload)(struct bdev_member *member, bool was_cut_off);
	uint32_t (*answer)(struct bdev_member *member, const char *question); /* Control */

	void *driver;
};

struct bdev_record {
	void *data; /* NULL if there is none */
	size_t bytes;
};

struct bdev_answer {
	uint64_t daemon;
	uint32_t value;
};

/* These block, and run without the control lock. -EAGAIN means that the device is reconnecting. */
struct bdev_record_ops {
	/* From now on, the member reloads at each spread(), or is cut off. It may be repeated. */
	int (*join)(struct bdev_member *member, struct error *error);
	void (*leave)(struct bdev_member *member); /* also after a join() that failed */

	/* False while the member may have missed a spread(). This one does not block. */
	bool (*is_current)(struct bdev_member *member);

	/* The data is untrusted. Free it. */
	int (*load)(struct bdev_member *member, struct bdev_record *record, struct error *error);

	/* Atomic and durable. -ESTALE if the stored record is no longer `old`. */
	int (*replace)(struct bdev_member *member, struct bdev_record old, struct bdev_record new,
		       struct error *error);

	/*
	 * Returns 0 once every other member has reloaded, or can no longer reach the storage.
	 * `is_reserved` means that a reservation decides what one that comes back may write.
	 */
	int (*spread)(struct bdev_member *member, bool is_reserved, struct error *error);

	/* Returns how many other members answered, up to `most`. */
	int (*ask)(struct bdev_member *member, const char *question, struct bdev_answer *answers,
		   unsigned most, struct error *error);
};

/*
 * Control. The device that keeps the reservations of a unit on `bdev`: itself, or one under
 * partitions, encryption and other devices with one fixed base. NULL if there is none.
 */
struct bdev *bdev_reservation_keeper(struct bdev *bdev);

const struct bdev_record_ops *bdev_record_ops(const struct bdev *keeper);
