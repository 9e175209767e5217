/*
 * What follows a disk to other storage, and what marks the copy that a move leaves behind.
 * All Control.
 */
#pragma once

#include "vscsi/bdev.h"

/* What guests remember. The core keeps each promise that the device's driver does not. */
struct bdev_identity {
	uuid_t uuid;
	bool can_unmap, unmap_zeroes, read_only;
};

struct bdev_identity bdev_get_identity(const struct bdev *bdev);

/*
 * Unlike bdev_find(), never by name: a volume that has been moved is still named by its old UUID.
 */
struct bdev *bdev_find_by_uuid(const uuid_t uuid);

/* Whether a move or the configuration has given it one. */
bool bdev_has_given_identity(const struct bdev *bdev);

/* The UUID that its driver gave it, which is what the call that makes it must ask for. */
const unsigned char *bdev_own_uuid(const struct bdev *bdev);

/* Fails if the device has a holder, or another has that UUID. */
int bdev_set_identity(struct bdev *bdev, const struct bdev_identity *identity, struct error *error);

/*
 * A device is stale if it holds the old copy of a disk that has moved, or part of a copy. Then only
 * a wipe or another move can hold it. Returns false, or true with a sentence in `why`.
 */
bool bdev_is_stale(const struct bdev *bdev, struct error *why);

/* For messages: a volume's own name is a UUID, and people know it by its alias. */
const char *bdev_shown_name(const struct bdev *bdev);

int bdev_accept_stale(struct bdev *bdev, struct error *error); /* waits; it is then not stale */

/* Waits. Drops what moves have recorded about storage that has been destroyed for good. */
void bdev_forget_storage(const uuid_t storage);
