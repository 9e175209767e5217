/*
 * Rate limits. Each rate has a virtual clock that runs ahead as reactors draw credit from it, and
 * a request waits until real time has caught up with the credit that it spends.
 *
 * A large request pays in instalments before it goes. So a clock is never far ahead, and a request
 * that is cancelled leaves no debt for others to wait out.
 */
#include <stdlib.h>
#include <string.h>

#include "core.h"

/* A reactor draws this much at a time, so that a fast rate's clock is not written per request. */
#define GRANT_NS (50 * NS_PER_US)
/* How much unused time a user may make up for, so that a late guest still gets its rate. */
#define CATCH_UP_NS	 (10 * NS_PER_MS)
#define INSTALMENT_BYTES MiB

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
	uint64_t unpaid_bytes;
	uint32_t instalment_bytes; /* of the latest */
	bool paid;		   /* the latest was the last */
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

static uint64_t cost_of(uint64_t amount, uint64_t per_second)
{
	return (double)amount * NS_PER_S / (double)per_second;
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
	cost_ns = cost_of(grant, per_second);
	clock_ns = atomic_load(&rate->clock_ns);
	while (!atomic_compare_exchange_weak(&rate->clock_ns, &clock_ns,
					     MAX(clock_ns, earliest_ns) + cost_ns))
		;
	*credit += grant - amount;
	return clock_ns;
}

/*
 * Undoes draw(), whose type it has for settle(). The credit goes back too, as it may not be due
 * yet.
 */
static uint64_t give_back(struct rate *rate, uint64_t *credit, uint64_t amount)
{
	uint64_t per_second = atomic_load_explicit(&rate->per_second, memory_order_relaxed);
	uint64_t refund_ns, clock_ns = atomic_load(&rate->clock_ns);

	if (per_second == 0 || amount == 0)
		return 0;
	refund_ns = cost_of(amount + *credit, per_second);
	while (!atomic_compare_exchange_weak(&rate->clock_ns, &clock_ns,
					     clock_ns - MIN(clock_ns, refund_ns)))
		;
	*credit = 0;
	return 0;
}

static uint64_t bytes_moved(const struct bdev_io *io)
{
	const struct bdev *bdev = io->chan->bdev;

	if (io->op == BDEV_UNMAP || io->op == BDEV_QUERY_EXTENT ||
	    bdev_zeroes_by_unmapping(bdev, io))
		return 0;
	return (uint64_t)io->nblocks * bdev->block_size;
}

/*
 * Calls draw() or give_back() for each rate, with the latest instalment. Returns when that is due.
 */
static uint64_t settle(struct bdev_io *io, typeof(draw) *transfer)
{
	const struct hold *hold = bdev_io_scratch(io, struct hold);
	struct throttle *throttle = &io->chan->throttle;
	const uint64_t amounts[BDEV_RATE_COUNT] = {
		[BDEV_RATE_IOS] = hold->paid,
		[BDEV_RATE_BYTES] = hold->instalment_bytes,
		[BDEV_RATE_READ_BYTES] = io->op == BDEV_READ ? hold->instalment_bytes : 0,
		[BDEV_RATE_WRITE_BYTES] = io->op == BDEV_READ ? 0 : hold->instalment_bytes,
	};
	uint64_t due_ns = 0;

	for (unsigned slot = 0; slot < BUDGET_SLOTS; slot++) {
		for (unsigned i = 0; throttle->budgets[slot] && i < BDEV_RATE_COUNT; i++) {
			uint64_t ready_ns = transfer(&throttle->budgets[slot]->rates[i],
						     &throttle->credit[slot][i], amounts[i]);

			due_ns = MAX(due_ns, ready_ns);
		}
	}
	return due_ns;
}

/* Pays what it can. Returns true if the request may go, and otherwise starts the timer. */
static bool pay(struct throttle_queue *queue, struct bdev_io *io)
{
	struct hold *hold = bdev_io_scratch(io, struct hold);

	while (!hold->paid) {
		uint64_t due_ns;

		hold->instalment_bytes = MIN(hold->unpaid_bytes, INSTALMENT_BYTES);
		hold->unpaid_bytes -= hold->instalment_bytes;
		hold->paid = hold->unpaid_bytes == 0;
		due_ns = settle(io, draw);
		if (due_ns > reactor_now_ns()) {
			queue->instalment_pending = true;
			timer_start(&queue->timer, due_ns);
			return false;
		}
	}
	return true;
}

/* The flush as a VM pauses or leaves must not wait behind other VMs' writes. */
static bool is_daemons_flush(struct bdev_io *io)
{
	return io->op == BDEV_FLUSH && bdev_io_root(io)->flags & BDEV_INDIVISIBLE;
}

__attribute__((noinline)) enum bdev_result bdev_throttle(struct bdev_chan *chan, struct bdev_io *io)
{
	struct throttle_queue *queue = &chan->throttle.queues[io->op == BDEV_READ];

	/* It comes back as reads and writes, which can be paced. */
	if (io->op == BDEV_COPY)
		return bdev_done(io, BDEV_UNSUPPORTED);
	if (is_daemons_flush(io))
		return bdev_admit_unless_paused(chan, io);
	*bdev_io_scratch(io, struct hold) =
		(struct hold){ .since_ns = reactor_now_ns(), .unpaid_bytes = bytes_moved(io) };
	if (STAILQ_EMPTY(&queue->held) && pay(queue, io))
		return bdev_admit_unless_paused(chan, io);
	count_wait(io, 1, 0);
	STAILQ_INSERT_TAIL(&queue->held, io, link);
	bdev_cancel_watch(chan);
	return BDEV_QUEUED;
}

static void end_wait(struct bdev_io *io)
{
	count_wait(io, 0, reactor_now_ns() - bdev_io_scratch(io, struct hold)->since_ns);
}

/* One zeroing may take minutes to pay for, so the others go ahead after each instalment. */
static void take_turns(struct throttle_queue *queue)
{
	struct bdev_io *io = STAILQ_FIRST(&queue->held);

	if (io && !bdev_op_has_data(io->op) && !bdev_io_scratch(io, struct hold)->paid) {
		STAILQ_REMOVE_HEAD(&queue->held, link);
		STAILQ_INSERT_TAIL(&queue->held, io, link);
	}
}

/* Takes the first request's instalment as due, and lets go of all that can pay. */
static void release(struct throttle_queue *queue)
{
	struct bdev_io_queue going = STAILQ_HEAD_INITIALIZER(going);
	struct bdev_io *io;

	timer_stop(&queue->timer);
	queue->instalment_pending = false;
	/* Sorted out first, as a completion may submit more. */
	while ((io = STAILQ_FIRST(&queue->held)) && pay(queue, io)) {
		STAILQ_REMOVE_HEAD(&queue->held, link);
		STAILQ_INSERT_TAIL(&going, io, link);
	}
	while ((io = bdev_io_dequeue(&going))) {
		end_wait(io);
		if (bdev_admit_unless_paused(io->chan, io) == BDEV_DONE)
			bdev_complete(io, io->status);
	}
}

static void release_due(struct timer *timer)
{
	struct throttle_queue *queue = container_of(timer, struct throttle_queue, timer);

	take_turns(queue);
	release(queue);
}

static void take(struct throttle_queue *queue, bdev_io_test *wanted, struct bdev_io_queue *to)
{
	struct bdev_io_queue taken = STAILQ_HEAD_INITIALIZER(taken);
	struct bdev_io *first = STAILQ_FIRST(&queue->held), *io;

	bdev_take_from(&queue->held, wanted, &taken);
	STAILQ_FOREACH(io, &taken, link)
		end_wait(io);
	STAILQ_CONCAT(to, &taken);
	if (first == STAILQ_FIRST(&queue->held))
		return;
	if (queue->instalment_pending)
		settle(first, give_back);
	queue->instalment_pending = false;
	if (STAILQ_EMPTY(&queue->held))
		timer_stop(&queue->timer);
	else
		timer_start(&queue->timer, 0);
}

void bdev_throttle_take(struct bdev_chan *chan, bdev_io_test *wanted, struct bdev_io_queue *to)
{
	for (unsigned i = 0; i < ARRAY_SIZE(chan->throttle.queues); i++)
		take(&chan->throttle.queues[i], wanted, to);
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
	bdev_update_gate(chan);
	memset(throttle->credit, 0, sizeof(throttle->credit));
	for (unsigned i = 0; i < ARRAY_SIZE(throttle->queues); i++)
		release(&throttle->queues[i]);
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

void bdev_throttle_open(struct bdev *bdev)
{
	join(bdev, BUDGET_OWN, bdev_budget_create());
	for (unsigned reactor = 0; reactor < reactor_count(); reactor++) {
		struct bdev_chan *chan = bdev_channel(bdev, reactor);

		for (unsigned i = 0; i < ARRAY_SIZE(chan->throttle.queues); i++) {
			chan->throttle.queues[i].timer.expire = release_due;
			STAILQ_INIT(&chan->throttle.queues[i].held);
		}
	}
}

void bdev_throttle_close(struct bdev *bdev)
{
	join(bdev, BUDGET_GROUP, NULL);
	bdev_budget_free(bdev_own_budget(bdev));
}
