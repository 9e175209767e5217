/* Giving a device another's identity, and telling whether it is stale. */
#include "core.h"
#include "move_record.h"

struct bdev_identity bdev_get_identity(const struct bdev *bdev)
{
	struct bdev_identity identity = { .can_unmap = bdev->can_unmap,
					  .unmap_zeroes = bdev->unmap_zeroes,
					  .read_only = bdev->read_only };

	uuid_copy(identity.uuid, bdev->uuid);
	return identity;
}

bool bdev_has_given_identity(const struct bdev *bdev)
{
	return bdev->core && bdev->core->has_given_identity;
}

const unsigned char *bdev_own_uuid(const struct bdev *bdev)
{
	return bdev_has_given_identity(bdev) ? bdev->core->own_identity.uuid : bdev->uuid;
}

/* ---- Taking one on ---- */

void bdev_take_identity(struct bdev *bdev, const struct bdev_identity *given)
{
	struct bdev_core *core = bdev->core;

	if (!core->has_given_identity)
		core->own_identity = bdev_get_identity(bdev);
	core->has_given_identity = true;
	uuid_copy(bdev->uuid, given->uuid);
	bdev->unmap_zeroes = core->own_identity.unmap_zeroes || given->unmap_zeroes;
	bdev->can_unmap = core->own_identity.can_unmap || given->can_unmap || given->unmap_zeroes;
	bdev->read_only = core->own_identity.read_only || given->read_only;
}

void bdev_recall_identity(struct bdev *bdev)
{
	const struct move_record *record = move_record_find(bdev->storage);
	const struct bdev *twin = bdev_find_by_uuid(bdev->uuid);
	struct bdev_identity fresh = { 0 };

	if (record && uuid_compare(record->own_uuid, bdev->uuid) == 0) {
		if (uuid_compare(record->identity.uuid, bdev->uuid))
			bdev_take_identity(bdev, &record->identity);
	} else if (bdev->ephemeral && twin && bdev_has_given_identity(twin)) {
		/* A RAM disk's UUID comes from its name, and an earlier one's has moved away. */
		uuid_generate_random(fresh.uuid);
		bdev_take_identity(bdev, &fresh);
	}
}

void bdev_channel_keep_promises(struct bdev_chan *chan)
{
	const struct bdev *bdev = chan->bdev;
	const struct bdev_identity *own = &bdev->core->own_identity;

	chan->unmaps = !bdev_has_given_identity(bdev)		? UNMAP_BY_DRIVER
		       : bdev->unmap_zeroes > own->unmap_zeroes ? UNMAP_BY_ZEROING
		       : bdev->can_unmap > own->can_unmap	? UNMAP_IGNORED
								: UNMAP_BY_DRIVER;
	bdev_update_gate(chan);
}

static void update_channel(void *arg)
{
	struct bdev *bdev = arg;
	struct bdev_chan *chan = bdev_channel(bdev, reactor_self());

	chan->special_ops = bdev_special_ops(bdev);
	bdev_channel_keep_promises(chan);
}

void bdev_change_identity(struct bdev *bdev, const struct bdev_identity *identity)
{
	bdev_unlist_uuid(bdev);
	bdev_take_identity(bdev, identity);
	bdev_list_uuid(bdev);
	reactors_call(update_channel, bdev);
}

int bdev_set_identity(struct bdev *bdev, const struct bdev_identity *identity, struct error *error)
{
	const struct bdev *twin = bdev_find_by_uuid(identity->uuid);

	if (bdev->holder)
		return fail(error, EBUSY, "'%s' is in use by %s '%s'. Remove that first.",
			    bdev->name, bdev->holder->kind, bdev->holder->name);
	if (twin && twin != bdev)
		return fail(error, EEXIST, "'%s' has that UUID already.", twin->name);
	bdev_change_identity(bdev, identity);
	return 0;
}

/* ---- Stale copies ---- */

const char *bdev_shown_name(const struct bdev *bdev)
{
	return bdev->alias ?: bdev->name;
}

static const char *other_of(const struct move_record *record)
{
	const struct bdev *other = bdev_find(record->other, NULL);

	return other ? bdev_shown_name(other) : record->other;
}

#define CURE "wipe this with bdev_wipe, or take it as it is with bdev_accept_change."

bool bdev_is_stale(const struct bdev *bdev, struct error *why)
{
	const struct move_record *record = bdev->ephemeral ? NULL : move_record_find(bdev->storage);

	if (!record || record->staleness == NOT_STALE)
		return false;
	if (record->staleness == STALE_MOVED_AWAY)
		error_set(
			why,
			"'%s' holds a stale copy of a disk that has moved to '%s'. Use that, " CURE,
			bdev_shown_name(bdev), other_of(record));
	else if (record->staleness == STALE_INCOMPLETE)
		error_set(why, "'%s' holds an unfinished copy of '%s'. Move a disk here, " CURE,
			  bdev_shown_name(bdev), other_of(record));
	else
		error_set(why,
			  "'%s' may hold a stale copy, as its .moved file in the state folder is "
			  "damaged. Restore that, " CURE,
			  bdev_shown_name(bdev));
	return true;
}

int bdev_accept_stale(struct bdev *bdev, struct error *error)
{
	int rc;

	if (!bdev_is_stale(bdev, NULL))
		return 0;
	refcount_get(&bdev->core->references);
	rc = move_record_save(bdev, NOT_STALE, "", error);
	refcount_put(&bdev->core->references);
	return rc;
}
