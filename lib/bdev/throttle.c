/*
 * Rate limits. Each rate has a virtual clock that runs ahead as reactors draw credit from it, and
 * a request waits until real time has caught up with the credit that it spends.
 */
#include <stdlib.h>
#include <string.h>

#include "core.h"

/* A reactor draws this much at a time, so that a fast rate's clock is not written per request. */
#define GRANT_NS (50 * NS_PER_US)
/* How much unused time a user may make up for, so that a late guest still gets its rate. */
#define CATCH_UP_NS (10 * NS_PER_MS)

struct rate {
	alignas(CACHE_LINE) _Atomic uint64_t per_second;
	_Atomic uint64_t clock_ns;
};

struct bdev_budget {
	struct rate rates[BDEV_RATE_COUNT];
	LIST_HEAD(, budget_user) users;
};

/* In the scratch space of a request that is at a limit. */
struct hold {
	uint64_t since_ns;
};

/* ---- On a reactor ---- */

static void count_at(struct bdev_chan *chan, uint64_t requests, uint64_t waited_ns)
{
	counter_add(&chan->throttled_requests, requests);
	counter_add(&chan->throttled_ns, waited_ns);
}

/* At the device with the limit, and at those above it that the request was submitted to. */
static void count_wait(const struct bdev_io *io, uint64_t requests, uint64_t waited_ns)
{
	struct bdev_chan *limited = io->chan;

	count_at(limited, requests, waited_ns);
	for (; io; io = bdev_io_parent(io))
		if (io->origin && io->origin != limited)
			count_at(io->origin, requests, waited_ns);
}

/* Returns when `amount` may be spent. */
static uint64_t draw(struct rate *rate, uint64_t *credit, uint64_t amount)
{
	uint64_t per_second = atomic_load_explicit(&rate->per_second, memory_order_relaxed);
	uint64_t earliest_ns = reactor_now_ns() - CATCH_UP_NS;
	uint64_t grant, cost_ns, clock_ns;

	if (per_second == 0)
		return 0;
	if (*credit >= amount) {
		*credit -= amount;
		return 0;
	}
	grant = MAX(amount - *credit, per_second / (NS_PER_S / GRANT_NS));
	cost_ns = (double)grant * NS_PER_S / (double)per_second;
	clock_ns = atomic_load(&rate->clock_ns);
	while (!atomic_compare_exchange_weak(&rate->clock_ns, &clock_ns,
					     MAX(clock_ns, earliest_ns) + cost_ns))
		;
	*credit += grant - amount;
	return clock_ns;
}

static uint64_t bytes_written(const struct bdev_io *io)
{
	switch (io->op) {
	case BDEV_WRITE:
	case BDEV_WRITE_SAME:
	case BDEV_COMPARE_AND_WRITE:
		return (uint64_t)io->nblocks * io->chan->bdev->block_size;
	default:
		return 0;
	}
}

/* Returns when the request may go. */
static uint64_t pay(struct throttle *throttle, const struct bdev_io *io)
{
	uint64_t read_bytes = io->op == BDEV_READ ? io->data.bytes : 0;
	uint64_t write_bytes = bytes_written(io);
	const uint64_t amounts[BDEV_RATE_COUNT] = {
		[BDEV_RATE_IOS] = 1,
		[BDEV_RATE_BYTES] = read_bytes + write_bytes,
		[BDEV_RATE_READ_BYTES] = read_bytes,
		[BDEV_RATE_WRITE_BYTES] = write_bytes,
	};
	uint64_t due_ns = 0;

	for (unsigned slot = 0; slot < BUDGET_SLOTS; slot++) {
		for (unsigned i = 0; throttle->budgets[slot] && i < BDEV_RATE_COUNT; i++) {
			uint64_t ready_ns = draw(&throttle->budgets[slot]->rates[i],
						 &throttle->credit[slot][i], amounts[i]);

			due_ns = MAX(due_ns, ready_ns);
		}
	}
	return due_ns;
}

/* Pays, and starts the timer if the request must wait. */
static bool must_wait(struct lane *lane, const struct bdev_io *io)
{
	uint64_t due_ns = pay(&lane->chan->throttle, io);

	if (due_ns <= reactor_now_ns())
		return false;
	timer_start(&lane->timer, due_ns);
	return true;
}

enum bdev_result bdev_throttle(struct bdev_chan *chan, struct bdev_io *io)
{
	struct lane *lane = &chan->throttle.lanes[io->op == BDEV_READ];

	/* It comes back as reads and writes, which can be paced. */
	if (io->op == BDEV_COPY)
		return bdev_done(io, BDEV_UNSUPPORTED);
	if (STAILQ_EMPTY(&lane->held) && !must_wait(lane, io))
		return bdev_admit(chan, io);
	bdev_io_scratch(io, struct hold)->since_ns = reactor_now_ns();
	count_wait(io, 1, 0);
	STAILQ_INSERT_TAIL(&lane->held, io, link);
	return BDEV_QUEUED;
}

/* Lets the first held request go, and those after it that are due, or all. */
static void release(struct lane *lane, bool all)
{
	struct bdev_io_queue going = STAILQ_HEAD_INITIALIZER(going);
	struct bdev_io *io;

	/* Sorted out first, as a completion may submit more. */
	while ((io = STAILQ_FIRST(&lane->held))) {
		if (!STAILQ_EMPTY(&going) && must_wait(lane, io) && !all)
			break;
		STAILQ_REMOVE_HEAD(&lane->held, link);
		STAILQ_INSERT_TAIL(&going, io, link);
	}
	if (!io)
		timer_stop(&lane->timer);
	while ((io = STAILQ_FIRST(&going))) {
		STAILQ_REMOVE_HEAD(&going, link);
		count_wait(io, 0, reactor_now_ns() - bdev_io_scratch(io, struct hold)->since_ns);
		if (bdev_admit(lane->chan, io) == BDEV_DONE)
			bdev_complete(io, io->status);
	}
}

static void release_due(struct timer *timer)
{
	release(container_of(timer, struct lane, timer), false);
}

static void release_lanes(struct bdev_chan *chan, bool all)
{
	for (unsigned i = 0; i < ARRAY_SIZE(chan->throttle.lanes); i++)
		release(&chan->throttle.lanes[i], all);
}

static void release_all(void *bdev)
{
	release_lanes(bdev_channel(bdev, reactor_self()), true);
}

static bool limits_anything(const struct bdev_budget *budget)
{
	for (unsigned i = 0; budget && i < BDEV_RATE_COUNT; i++)
		if (budget->rates[i].per_second)
			return true;
	return false;
}

static void adopt_budgets(void *arg)
{
	struct bdev *bdev = arg;
	struct bdev_chan *chan = bdev_channel(bdev, reactor_self());
	struct throttle *throttle = &chan->throttle;

	chan->throttled = false;
	for (unsigned slot = 0; slot < BUDGET_SLOTS; slot++) {
		struct bdev_budget *budget = bdev->core->budgets[slot].budget;

		throttle->budgets[slot] = limits_anything(budget) ? budget : NULL;
		chan->throttled |= throttle->budgets[slot] != NULL;
	}
	memset(throttle->credit, 0, sizeof(throttle->credit));
	release_lanes(chan, false);
}

/* ---- Control ---- */

struct bdev_budget *bdev_budget_create(void)
{
	return xalloc(sizeof(struct bdev_budget));
}

void bdev_budget_free(struct bdev_budget *budget)
{
	free(budget);
}

uint64_t bdev_budget_get(const struct bdev_budget *budget, enum bdev_rate rate)
{
	return budget->rates[rate].per_second;
}

void bdev_budget_set(struct bdev_budget *budget, enum bdev_rate rate, uint64_t per_second)
{
	struct budget_user *user;

	if (atomic_exchange(&budget->rates[rate].per_second, per_second) == per_second)
		return;
	/* Debts run up at the old rate are forgiven. */
	budget->rates[rate].clock_ns = monotonic_ns();
	LIST_FOREACH(user, &budget->users, link)
		reactors_call(adopt_budgets, user->bdev);
}

static void join(struct bdev *bdev, enum budget_slot slot, struct bdev_budget *budget)
{
	struct budget_user *user = &bdev->core->budgets[slot];

	if (user->budget)
		LIST_REMOVE(user, link);
	user->bdev = bdev;
	user->budget = budget;
	if (budget)
		LIST_INSERT_HEAD(&budget->users, user, link);
}

struct bdev_budget *bdev_own_budget(struct bdev *bdev)
{
	return bdev->core->budgets[BUDGET_OWN].budget;
}

struct bdev_budget *bdev_group_budget(struct bdev *bdev)
{
	return bdev->core->budgets[BUDGET_GROUP].budget;
}

void bdev_set_group_budget(struct bdev *bdev, struct bdev_budget *budget)
{
	join(bdev, BUDGET_GROUP, budget);
	reactors_call(adopt_budgets, bdev);
}

void bdev_expedite(struct bdev *bdev)
{
	struct bdev *base;

	if (limits_anything(bdev_own_budget(bdev)) || limits_anything(bdev_group_budget(bdev)))
		reactors_call(release_all, bdev);
	for (unsigned i = 0; bdev->driver->base && (base = bdev->driver->base(bdev, i)); i++)
		bdev_expedite(base);
}

void bdev_throttle_open(struct bdev *bdev)
{
	join(bdev, BUDGET_OWN, bdev_budget_create());
	for (unsigned reactor = 0; reactor < reactor_count(); reactor++) {
		struct bdev_chan *chan = bdev_channel(bdev, reactor);

		for (unsigned i = 0; i < ARRAY_SIZE(chan->throttle.lanes); i++) {
			struct lane *lane = &chan->throttle.lanes[i];

			*lane = (struct lane){ .timer.expire = release_due, .chan = chan };
			STAILQ_INIT(&lane->held);
		}
	}
}

void bdev_throttle_close(struct bdev *bdev)
{
	join(bdev, BUDGET_GROUP, NULL);
	bdev_budget_free(bdev_own_budget(bdev));
}
