/* Who depends on whom: the devices under each device, and the users above it. */
#include "core.h"

/* Unlike the registry's list, this keeps a device that is being deleted until its I/O is over. */
static TAILQ_HEAD(, bdev_core) nodes = TAILQ_HEAD_INITIALIZER(nodes);

void bdev_graph_add(struct bdev *bdev)
{
	TAILQ_INSERT_TAIL(&nodes, bdev->core, graph_link);
}

void bdev_graph_remove(struct bdev *bdev)
{
	TAILQ_REMOVE(&nodes, bdev->core, graph_link);
}

/* ---- Bases ---- */

struct bdev *bdev_base(struct bdev *bdev, unsigned index)
{
	return bdev->driver->base ? bdev->driver->base(bdev, index) : NULL;
}

struct bdev *bdev_partition_base(struct bdev *bdev, uint64_t *start_lba)
{
	if (!bdev->driver->partition_start)
		return NULL;
	if (start_lba)
		*start_lba = bdev->driver->partition_start(bdev);
	return bdev_base(bdev, 0);
}

struct bdev *bdev_copy_source(const struct bdev_io *io, uint64_t *lba)
{
	struct bdev *bdev = io->source.bdev, *base;
	uint64_t start_lba;

	*lba = io->source.lba;
	for (; (base = bdev_partition_base(bdev, &start_lba)); bdev = base)
		*lba += start_lba;
	return bdev;
}

int bdev_check_comparable(struct bdev *bdev, struct bdev *since, struct error *error)
{
	if (!bdev->driver->check_comparable)
		return fail(error, EOPNOTSUPP,
			    "'%s' is not a snapshot, so it has no record of changed blocks.",
			    bdev->name);
	return bdev->driver->check_comparable(bdev, since, error);
}

unsigned bdev_height(struct bdev *bdev)
{
	unsigned height = 0;
	struct bdev *base;

	for (unsigned i = 0; (base = bdev_base(bdev, i)); i++) {
		unsigned above_base = bdev_height(base) + 1;

		height = MAX(height, above_base);
	}
	return height;
}

struct bdev *bdev_next_above(struct bdev *bdev, struct bdev *previous)
{
	struct bdev_core *node =
		previous ? TAILQ_NEXT(previous->core, graph_link) : TAILQ_FIRST(&nodes);
	struct bdev *base;

	for (; node; node = TAILQ_NEXT(node, graph_link))
		for (unsigned i = 0; (base = bdev_base(node->bdev, i)); i++)
			if (base == bdev)
				return node->bdev;
	return NULL;
}

bool bdev_is_above(struct bdev *upper, struct bdev *lower)
{
	struct bdev *base;

	for (unsigned i = 0; (base = bdev_base(upper, i)); i++)
		if (base == lower || bdev_is_above(base, lower))
			return true;
	return false;
}

bool bdev_bounds_io(struct bdev *bdev)
{
	struct bdev *base = bdev_base(bdev, 0);

	if (!base)
		return bdev->never_hangs;
	if (bdev->driver->stop_holding || bdev->driver->changes_bases)
		return false;
	for (unsigned i = 0; (base = bdev_base(bdev, i)); i++)
		if (!bdev_bounds_io(base))
			return false;
	return true;
}

/* ---- Holders ---- */

static int (*check_writer)(const struct bdev *bdev, struct error *error);

void bdev_check_writers_with(int (*check)(const struct bdev *bdev, struct error *error))
{
	check_writer = check;
}

static bool conflict(const struct bdev_holder *a, const struct bdev_holder *b)
{
	return (a->access == BDEV_WRITER && b->access != BDEV_LIVE_READER) ||
	       (b->access == BDEV_WRITER && a->access != BDEV_LIVE_READER);
}

int bdev_hold_to_overwrite(struct bdev *bdev, struct bdev_holder *holder, struct error *error)
{
	struct bdev_holder **place = &bdev->holder;

	if (bdev->core->deleting)
		return fail(error, ENODEV, "'%s' is being deleted.", bdev->name);
	for (const struct bdev_holder *other = bdev->holder; other; other = other->next)
		if (conflict(holder, other))
			return fail(error, EBUSY,
				    "'%s' is in use by %s '%s', and a second user could overwrite "
				    "its data. Remove that one first.",
				    bdev_shown_name(bdev), other->kind, other->name);
	if (holder->access == BDEV_WRITER && check_writer && check_writer(bdev, error))
		return -EBUSY;
	while (*place && holder->access != BDEV_WRITER)
		place = &(*place)->next;
	holder->next = *place;
	holder->evicted = holder->told = false;
	*place = holder;
	return 0;
}

int bdev_hold(struct bdev *bdev, struct bdev_holder *holder, struct error *error)
{
	if (bdev_is_stale(bdev, error))
		return error_set_errnum(error, ESTALE);
	return bdev_hold_to_overwrite(bdev, holder, error);
}

void bdev_release_holder(struct bdev *bdev, struct bdev_holder *holder)
{
	struct bdev_holder **place = &bdev->holder;

	while (*place && *place != holder)
		place = &(*place)->next;
	if (*place)
		*place = holder->next;
	control_wake(&bdev->holder);
}

void bdev_release(struct bdev *bdev)
{
	bdev_release_holder(bdev, bdev->holder);
}

void bdev_evict_holders(struct bdev *bdev)
{
	struct bdev_holder *holder = bdev->holder;

	while (holder) {
		if (holder->evicted) {
			holder = holder->next;
			continue;
		}
		holder->evicted = true;
		holder->evict(holder);
		holder = bdev->holder; /* it waited, so the list may have changed */
	}
	control_wait(&bdev->holder, !bdev->holder);
}
