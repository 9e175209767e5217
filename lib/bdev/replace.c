/* Putting one device in another's place, under its users. */
#include <stdlib.h>

#include "core.h"
#include "vscsi/sharing.h"

/* ---- Whether it can ---- */

static bool keeps_data(struct bdev *bdev)
{
	struct bdev *base = bdev_base(bdev, 0);
	bool keeps = base || !bdev->ephemeral || bdev->unmap_zeroes; /* all but a null disk */

	for (unsigned i = 0; (base = bdev_base(bdev, i)); i++)
		keeps &= keeps_data(base);
	return keeps;
}

static bool is_in_stack(struct bdev *each, struct bdev *bottom)
{
	return each == bottom || bdev_is_above(each, bottom);
}

/* Whether growth would reach a reader that needs its content to stay as it is. */
static bool has_fixed_size(struct bdev *bdev)
{
	for (struct bdev *each = NULL; (each = bdev_next(each));)
		for (const struct bdev_holder *holder = each->holder; holder; holder = holder->next)
			if (holder->access == BDEV_STABLE_READER &&
			    each->nblocks == bdev->nblocks && is_in_stack(each, bdev))
				return true;
	return false;
}

static bool is_under_changing_bases(struct bdev *bdev)
{
	for (struct bdev *each = NULL; (each = bdev_next(each));)
		if (each->driver->changes_bases && bdev_is_above(each, bdev))
			return true;
	return false;
}

/* Why `successor` cannot do for the users of `old`, or NULL. */
static const char *shortfall(struct bdev *old, struct bdev *successor)
{
	if (old->core->deleting || successor->core->deleting)
		return "one of them is being deleted";
	if (successor == old || uuid_compare(successor->storage, old->storage) == 0)
		return "they are the same storage";
	if (bdev_is_above(successor, old))
		return "it depends on that device";
	if (successor->block_size != old->block_size || successor->pi_type != old->pi_type)
		return "its blocks have another size or protection type";
	if (successor->nblocks < old->nblocks)
		return "it is smaller";
	if (successor->nblocks > old->nblocks && has_fixed_size(old))
		return "it is larger, and the base of clones must keep its size";
	if (bdev_is_shared(successor) && is_under_changing_bases(old))
		return "other hosts can reach it, so it cannot be under a device that changes its "
		       "bases";
	if (successor->read_only > old->read_only)
		return "it is read-only";
	if (successor->ephemeral > old->ephemeral || keeps_data(successor) < keeps_data(old))
		return "it would lose the data";
	return NULL;
}

int bdev_check_successor(struct bdev *old, struct bdev *successor, struct error *error)
{
	const char *reason = shortfall(old, successor);

	if (reason)
		return fail(error, EINVAL, "'%s' cannot take the place of '%s': %s.",
			    bdev_shown_name(successor), bdev_shown_name(old), reason);
	for (const struct bdev_holder *holder = old->holder; holder; holder = holder->next)
		if (!holder->replaced)
			return fail(error, EBUSY,
				    "'%s' is in use by %s '%s', which cannot follow it now.",
				    old->name, holder->kind, holder->name);
	return 0;
}

/* ---- Promises that the successor cannot keep ---- */

/* Whether `successor` could cut a write that `old` keeps whole. */
static bool tears_more(const struct bdev *old, const struct bdev *successor)
{
	uint32_t whole = MIN(old->atomic_blocks, old->limits.max_blocks ?: UINT32_MAX);

	return whole > 1 && (successor->atomic_blocks < whole || successor->atomic_blocks % whole ||
			     successor->atomic_unaligned < old->atomic_unaligned ||
			     successor->limits.boundary_blocks % whole ||
			     (successor->limits.max_blocks ?: UINT32_MAX) < whole);
}

void bdev_promise_less(struct bdev *above, const struct bdev *old, const struct bdev *successor)
{
	if (successor->write_cache > above->write_cache)
		above->write_cache = true;
	if (successor->can_write_same < above->can_write_same)
		above->can_write_same = false;
	if (above->atomic_blocks > 1 && tears_more(old, successor))
		above->atomic_blocks = 1;
	if (above->compare == BDEV_COMPARE_BY_DEVICE && successor->compare != above->compare)
		above->compare = BDEV_COMPARE_BY_CALLER;
}

static void update_devices_above(const struct bdev *old, struct bdev *successor)
{
	for (struct bdev *above = NULL; (above = bdev_next(above));) {
		if (!bdev_is_above(above, successor))
			continue;
		bdev_promise_less(above, old, successor);
		if (successor->wants_dma > above->wants_dma)
			above->wants_dma = true;
		if (successor->ephemeral < above->ephemeral)
			above->ephemeral = false;
		if (successor->compare != BDEV_COMPARE_BY_CALLER &&
		    above->compare == BDEV_COMPARE_BY_CALLER && above->driver->passes_through)
			above->compare = BDEV_COMPARE_NEVER;
	}
}

/* ---- Telling the holders of a whole stack. Their hooks wait, so the lists may change. ---- */

static void forget_who_was_told(struct bdev *bottom)
{
	for (struct bdev *each = NULL; (each = bdev_next(each));)
		for (struct bdev_holder *holder = each->holder; holder; holder = holder->next)
			holder->told &= !is_in_stack(each, bottom);
}

static struct bdev_holder *find_untold(struct bdev *bottom)
{
	for (struct bdev *each = NULL; (each = bdev_next(each));)
		for (struct bdev_holder *holder = each->holder; holder; holder = holder->next)
			if (!holder->told && (holder->will_move || holder->user) &&
			    is_in_stack(each, bottom))
				return holder;
	return NULL;
}

int bdev_prepare_holders(struct bdev *old, const struct bdev *successor, struct error *error)
{
	struct bdev_holder *holder;
	int rc = 0;

	forget_who_was_told(old);
	while (rc == 0 && (holder = find_untold(old))) {
		holder->told = true;
		rc = holder->will_move ? holder->will_move(holder, old, successor, error) : 0;
	}
	return rc;
}

int bdev_check_holders_prepared(struct bdev *old, struct error *error)
{
	return find_untold(old) ? fail(error, EAGAIN, "'%s' has a new user.", old->name) : 0;
}

void bdev_settle_holders(struct bdev *successor)
{
	struct bdev_holder *holder;

	forget_who_was_told(successor);
	while ((holder = find_untold(successor))) {
		holder->told = true;
		if (holder->user)
			bdev_user_rejoin(holder->user);
		else
			holder->moved(holder);
	}
}

/* ---- Replacing ---- */

struct replacement {
	struct bdev *old, *successor;
};

static bool is_any(struct bdev_io *io)
{
	return true;
}

static void move_waiting_requests(void *arg)
{
	const struct replacement *replacement = arg;
	struct bdev_chan *from = bdev_channel(replacement->old, reactor_self());
	struct bdev_chan *to = bdev_channel(replacement->successor, reactor_self());
	struct bdev_io_queue moving = STAILQ_HEAD_INITIALIZER(moving);
	struct bdev_io *io;

	bdev_take_waiting(from, is_any, &moving);
	while ((io = bdev_io_dequeue(&moving))) {
		uint64_t lba = io->origin == from ? io->lba : io->device_lba;

		if (io->origin == from) {
			bdev_full_forget(io);
			from->outstanding--;
			to->outstanding++;
			io->origin = to;
		}
		io->status = BDEV_OK;
		if (bdev_enter(to, io, lba) == BDEV_DONE)
			bdev_complete(io, io->status);
	}
}

struct reopening {
	struct bdev *bdev;
	void *queues[MAX_REACTORS];
};

static void change_queue(void *arg)
{
	const struct reopening *reopening = arg;
	struct bdev_chan *chan = bdev_channel(reopening->bdev, reactor_self());

	reopening->bdev->driver->close_queue(chan->queue);
	chan->queue = reopening->queues[reactor_self()];
}

void bdev_reopen_queues(struct bdev *bdev)
{
	struct reopening reopening = { .bdev = bdev };

	if (!bdev_channel(bdev, 0)->queue)
		return; /* its deletion has closed them */
	for (unsigned reactor = 0; reactor < reactor_count(); reactor++)
		reopening.queues[reactor] = bdev->driver->open_queue(bdev, reactor, NULL);
	reactors_call(change_queue, &reopening);
}

static void copy_limits(struct bdev *old, struct bdev *successor)
{
	for (enum bdev_rate rate = 0; rate < BDEV_RATE_COUNT; rate++)
		bdev_budget_set(bdev_own_budget(successor), rate,
				bdev_budget_get(bdev_own_budget(old), rate));
	bdev_set_group_budget(successor, bdev_group_budget(old));
	bdev_set_full_timeout(successor, bdev_own_full_timeout(old));
}

/* Serial numbers and reservations go by the UUID, also for users that come later. */
static void hand_over_identity(struct bdev *old, struct bdev *successor)
{
	struct bdev_identity identity = bdev_get_identity(old), fresh = { 0 };

	uuid_generate_random(fresh.uuid);
	bdev_change_identity(old, &fresh);
	bdev_change_identity(successor, &identity);
}

int bdev_replace(struct bdev *old, struct bdev *successor, struct error *error)
{
	int rc = bdev_check_successor(old, successor, error);

	assert(old->core->pauses);
	if (rc)
		return rc;
	if (successor->holder)
		return fail(error, EINVAL, "'%s' is in use.", successor->name);
	hand_over_identity(old, successor);
	WITHOUT_WAITING(copy_limits(old, successor));
	successor->holder = old->holder;
	old->holder = NULL;
	for (struct bdev_holder *holder = successor->holder; holder; holder = holder->next)
		WITHOUT_WAITING(holder->replaced(holder, successor));
	update_devices_above(old, successor);
	reactors_call(move_waiting_requests, &(struct replacement){ old, successor });
	for (struct bdev_holder *holder = successor->holder; holder; holder = holder->next)
		if (holder->resized && successor->nblocks > old->nblocks)
			holder->resized(holder);
	return 0;
}
