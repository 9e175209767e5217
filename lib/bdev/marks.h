/*
 * What a driver does for vscsi/sharing.h, if others can reach its storage. Marks only keep other
 * users away. Storage that can itself enforce a reservation among hosts needs none of them.
 */
#pragma once

#include "driver.h"

enum bdev_mark_kind {
	BDEV_MARK_IN_USE,
	BDEV_MARK_FENCED,
};

struct bdev_mark {
	enum bdev_mark_kind kind;
	uuid_t group;
	uuid_t user;
	uuid_t local_id;
	uint64_t first_byte, end_byte; /* on the driver's device */
};

/* All but is_shared() block, and run without the control lock. */
struct bdev_mark_ops {
	bool (*is_shared)(struct bdev *bdev);
	int (*set)(struct bdev *bdev, const struct bdev_mark *mark, struct error *error);
	void (*clear)(struct bdev *bdev, const struct bdev_mark *mark);
	/*
	 * -EBUSY if another user has a mark of this kind on any of these bytes. Sets `*is_set` if
	 * it sees this very mark.
	 */
	int (*find_rival)(struct bdev *bdev, const struct bdev_mark *mark, bool *is_set,
			  struct error *error);
};

/* A mark as part of an attribute's name. It is stored, and starts with its version. Free it. */
char *bdev_mark_text(const struct bdev_mark *mark);

/* True also for text that this version cannot read. */
bool bdev_mark_is_rival(const struct bdev_mark *mark, const char *text);
