/*
 * Running entries. One worker takes the waiting ones in order. More are added while it is slow, so
 * storage that hangs holds up nothing but its own entry.
 */
#include <stdlib.h>
#include <unistd.h>

#include "private.h"

#define BUSY_TICK_US	  10000
#define IDLE_TICK_US	  100000
#define BRISK_PER_TICK	  8  /* add workers if fewer entries are taken in a tick */
#define MOST_SLOW_WORKERS 64 /* beyond this, they are added only while all of them hang */

#define FIRST_RETRY_NS	    (250 * NS_PER_MS)
#define RETRY_DOUBLINGS	    3
#define WITHHELD_RETRY_NS   (5 * NS_PER_S)
#define PATIENCE_AT_STOP_NS NS_PER_S

struct worker {
	struct workqueue workqueue;
	struct message message;
	bool busy;
	SLIST_ENTRY(worker) link;
};

_Thread_local struct attempt *current_attempt;

static struct entry_list due = TAILQ_HEAD_INITIALIZER(due);
static struct entry_list failed = TAILQ_HEAD_INITIALIZER(failed);
static SLIST_HEAD(, worker) workers;
static struct worker supervisor;
static unsigned due_count, busy_workers, taken_this_tick, untried;
static uint64_t last_end_ns;
static bool on;

/* ---- Queues ---- */

void entry_move_to(struct config_entry *entry, struct entry_list *queue)
{
	if (entry->queue)
		TAILQ_REMOVE(entry->queue, entry, queue_link);
	due_count += (queue == &due) - (entry->queue == &due);
	untried += entry->failures ? 0 : (queue == &due) - (entry->queue == &due);
	entry->queue = queue;
	if (!untried)
		control_wake(&rpc_wait_key);
	if (queue)
		TAILQ_INSERT_TAIL(queue, entry, queue_link);
}

void entry_cancel_attempts(struct config_entry *entry)
{
	entry_move_to(entry, NULL);
	if (entry->attempt)
		entry->attempt->entry = NULL;
	entry->attempt = NULL;
	control_wake(&rpc_wait_key);
}

static void supervise_soon(void);

static void retry_later(struct config_entry *entry, const struct error *failure)
{
	entry_move_to(entry, NULL);
	entry->failure = entry->failure ?: xalloc(sizeof(*entry->failure));
	*entry->failure = *failure;
	entry->retry_ns = monotonic_ns() +
			  (failure->errnum == EMEDIUMTYPE
				   ? WITHHELD_RETRY_NS
				   : FIRST_RETRY_NS << MIN(entry->failures, RETRY_DOUBLINGS));
	entry->failures++;
	entry_move_to(entry, &failed);
	supervise_soon();
}

void entry_lost(struct config_entry *entry, const char *cause)
{
	struct error failure;

	if (!entry || entry->state != ENTRY_RUNNING)
		return;
	error_set(&failure, "%s", cause);
	entry_set_state(entry, ENTRY_WAITING);
	retry_later(entry, &failure);
}

/* ---- One attempt ---- */

static void succeed(struct config_entry *entry, struct rpc_call *call)
{
	struct declared_disk *disk;
	struct config_entry *child;

	if (entry->failure)
		log_notice("%.*s: no longer waiting", entry_name_length(entry), entry->key);
	entry_move_to(entry, NULL);
	free(entry->failure);
	entry->failure = NULL;
	entry->failures = 0;
	entry_set_call(entry, entry_kind_of(call->method), call->params);
	entry_follow_its_bases(entry);
	entry_set_state(entry, ENTRY_RUNNING);
	TAILQ_FOREACH(disk, &entry->disks, link)
		if (disk->bdev && !disk->ready)
			disk_make_ready(disk);
	TAILQ_FOREACH(child, &entry->children, sibling_link)
		entry_wake(child);
}

void attempt_begin(struct attempt *attempt)
{
	entry_cancel_attempts(attempt->entry);
	attempt->entry->attempt = current_attempt = attempt;
}

void attempt_end(struct attempt *attempt)
{
	current_attempt = NULL;
	if (attempt->entry)
		attempt->entry->attempt = NULL;
	control_wake(&rpc_wait_key);
}

int attempt_run(struct attempt *attempt, struct rpc_call *call)
{
	struct config_entry *entry = attempt->entry;
	int rc;

	attempt_begin(attempt);
	rc = rpc_run(call);
	if (!attempt->entry && rc == 0) {
		config_undo(call);
		rc = rpc_fail(call, fail(&call->error, ECANCELED,
					 "Another call deleted or replaced it meanwhile."));
	}
	attempt_end(attempt);
	if (!attempt->entry)
		return rc;
	if (rc == 0)
		succeed(entry, call);
	else if (attempt->by_operator)
		entry_wake(entry); /* retry it with its old parameters */
	return rc;
}

/* Whether the call would always fail, whatever the state of the storage. */
static bool is_mistake(const struct config_entry *entry, const struct error *error)
{
	/* If it kept retrying, it would take the socket when the daemon that owns it restarts. */
	if (entry->kind->role == ENTRY_SOCKET ||
	    (entry->kind->role == ENTRY_EXPORT && error->errnum == EADDRINUSE))
		return true;
	if (entry->kind->opens_storage || (error->errnum != EINVAL && error->errnum != EEXIST))
		return false;
	for (unsigned i = 0; entry->kind->role == ENTRY_DEVICES && i < entry->use_count; i++)
		if (!entry->uses[i].disk->bdev || !entry->uses[i].disk->bdev->ephemeral)
			return false;
	return true;
}

static void report(struct config_entry *entry, const struct error *error)
{
	bool repeated = entry->failure && !strcmp(entry->failure->text, error->text);

	if (is_mistake(entry, error) && start_note_mistake(entry->origin, error))
		return;
	/* A withheld disk has been logged already. */
	if (!repeated && error->errnum != EMEDIUMTYPE)
		log_error("%.*s: waiting: %s", entry_name_length(entry), entry->key, error->text);
}

static void try_entry(struct config_entry *entry)
{
	struct attempt attempt = { .entry = entry };
	bool is_first = !entry->failures;
	struct rpc_call call = { .method = entry->kind->method,
				 .params = json_object_new_object(),
				 .notes = json_object_get(rpc_member(entry->origin, "notes")),
				 .afterwards = json_object_new_array() };

	rpc_add_copies(call.params, entry->params);
	config_use_own_names(&call);
	untried += is_first;
	if (attempt_run(&attempt, &call) == 0) {
		config_keep_soon();
	} else if (attempt.entry) {
		report(entry, &call.error);
		retry_later(entry, &call.error);
	}
	untried -= is_first;
	if (!untried)
		control_wake(&rpc_wait_key);
	if (is_first)
		last_end_ns = monotonic_ns();
	json_object_put(call.params);
	json_object_put(call.notes);
	json_object_put(call.afterwards);
	json_object_put(call.result);
}

/* ---- Workers ---- */

static void work(struct message *message)
{
	struct config_entry *entry;

	control_lock();
	while (on && (entry = TAILQ_FIRST(&due))) {
		entry_move_to(entry, NULL);
		taken_this_tick++;
		/* A blocked entry needs no retry: its blocker wakes it. */
		if (!entry_is_blocked(entry))
			try_entry(entry);
	}
	container_of(message, struct worker, message)->busy = false;
	busy_workers--;
	control_wake(&busy_workers);
	control_unlock();
}

static void add_workers(unsigned count)
{
	struct worker *worker = SLIST_FIRST(&workers);

	for (; count; count--) {
		while (worker && worker->busy)
			worker = SLIST_NEXT(worker, link);
		if (!worker) {
			worker = xalloc(sizeof(*worker));
			SLIST_INSERT_HEAD(&workers, worker, link);
		}
		worker->busy = true;
		busy_workers++;
		workqueue_post(&worker->workqueue, &worker->message, work);
	}
}

static void supervise(struct message *message)
{
	control_lock();
	while (on && (due_count || !TAILQ_EMPTY(&failed))) {
		unsigned tick_us = due_count ? BUSY_TICK_US : IDLE_TICK_US;
		uint64_t now_ns;

		taken_this_tick = 0;
		WITHOUT_CONTROL_LOCK(usleep(tick_us));
		if (taken_this_tick < (busy_workers < MOST_SLOW_WORKERS ? BRISK_PER_TICK : 1))
			add_workers(MIN(due_count, MAX(busy_workers, 1)));
		now_ns = monotonic_ns();
		for (struct config_entry *entry = TAILQ_FIRST(&failed), *next; entry;
		     entry = next) {
			next = TAILQ_NEXT(entry, queue_link);
			if (entry->retry_ns <= now_ns)
				entry_wake(entry);
		}
	}
	supervisor.busy = false;
	control_unlock();
}

static void supervise_soon(void)
{
	if (!on)
		return;
	if (due_count && !busy_workers)
		add_workers(1);
	if (!supervisor.busy) {
		supervisor.busy = true;
		workqueue_post(&supervisor.workqueue, &supervisor.message, supervise);
	}
}

void entry_wake(struct config_entry *entry)
{
	if (!entry || entry->state != ENTRY_WAITING || entry->attempt || entry->queue == &due)
		return;
	entry_move_to(entry, &due);
	supervise_soon();
}

void attempts_start(void)
{
	on = true;
	last_end_ns = monotonic_ns();
	supervise_soon();
}

bool attempts_are_on(void)
{
	return on;
}

unsigned attempts_untried(uint64_t *end_ns)
{
	*end_ns = last_end_ns;
	return untried + examinations_pending();
}

bool config_stop(void)
{
	uint64_t deadline_ns = monotonic_ns() + PATIENCE_AT_STOP_NS;
	bool ended;

	control_lock();
	on = false;
	for (enum entry_role role = 0; role < ENTRY_ROLE_COUNT; role++)
		for (struct config_entry *entry = NULL; (entry = entry_next(role, entry));)
			entry_cancel_attempts(entry);
	ended = control_wait_deadline(&busy_workers, !busy_workers, deadline_ns);
	control_unlock();
	return ended;
}
