/*
 * Fences among the users of one piece of storage, who may share nothing else: other daemons, and
 * other devices of this one. Each user marks the storage as in use. One that shuts some VM out
 * marks it as fenced. Each sets its own mark before it looks for the other kind, so in a race the
 * fence or the new user is refused.
 */
#pragma once

#include "vscsi/bdev.h"

/* Control. For the device's holder. */
struct bdev_user *bdev_user_create(struct bdev *bdev);
void bdev_user_free(struct bdev_user *user);

/* Control. For a holder's `replaced` hook. */
void bdev_user_move(struct bdev_user *user, struct bdev *successor);

/*
 * Control. For its `moved` hook. The user is as if new, on the storage that is now under it.
 * Returns what it was, for clearing the old marks.
 */
struct bdev_user *bdev_user_renew(struct bdev_user *user);

/* False if only this daemon can reach the storage, so that the calls below do nothing. */
bool bdev_user_needs_marks(const struct bdev_user *user);

/* True if other hosts are meant to write the storage too. */
bool bdev_user_shares(const struct bdev_user *user);

bool bdev_is_shared(struct bdev *bdev); /* Control. The same, for a device with no user at hand. */

/* Names the device in this daemon on this host, and is the same after a restart. */
const unsigned char *bdev_user_local_id(const struct bdev_user *user);

/* Devices with the same layout are either the same device or do not overlap. */
const unsigned char *bdev_user_layout(const struct bdev_user *user);

/*
 * Users of one device that give the same `group` enforce each other's fences by their own means,
 * and count as one here. Devices of different layouts need different groups. Call it before
 * joining.
 */
void bdev_user_set_group(struct bdev_user *user, const uuid_t group);

/* ---- These block, so they run without the control lock, and one at a time for each user. ---- */

/*
 * -EBUSY if another user's fence stands. After any other failure the user may read, but must not
 * write. `has_fence`, which may be NULL, says whether a fence of its own stands.
 */
int bdev_join(struct bdev_user *user, bool *has_fence, struct error *error);
void bdev_leave(struct bdev_user *user);

/*
 * Keeps every other user off the device until bdev_unfence(), also while this daemon is down. Fails
 * if there is another user, or the storage cannot tell. Call bdev_unfence() after a failure too.
 */
int bdev_fence(struct bdev_user *user, struct error *error);
void bdev_unfence(struct bdev_user *user);

/* ---- Control, waits. For a holder that knows nothing of fences, and so must stay clear of all.
 * ---- */

/* Its marks then go along when storage under the holder is replaced. This one does not wait. */
void bdev_user_follow_moves(struct bdev_user *user, struct bdev_holder *holder);
void bdev_user_end(struct bdev_user *user); /* leaves, and frees it */

/* Holds the device and joins. NULL if it is fenced, or has been deleted meanwhile. */
struct bdev_user *bdev_hold_unfenced(struct bdev *bdev, struct bdev_holder *holder,
				     struct error *error);
void bdev_release_unfenced(struct bdev_user *user);

/* As bdev_hold_unfenced(), to overwrite the device, even if it is stale. It also fails if the
 * storage has another user.
 */
struct bdev_user *bdev_hold_alone(struct bdev *bdev, struct bdev_holder *holder,
				  struct error *error);
