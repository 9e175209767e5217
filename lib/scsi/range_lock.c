/*
 * The range lock, which keeps every other command off some blocks of a unit.
 *
 * Jobs queue for it on the unit's home reactor. The home tells every reactor the next range. Each
 * then parks new commands that overlap it, and answers once those that it had started are over.
 * While nothing is locked, other commands pay one bit of their gate.
 */
#include "job.h"

static void pass_on(struct scsi_lu *lu);

static struct scsi_lu *lu_of(const struct scsi_job *job)
{
	return job->task->path->nexus->lu;
}

/* ---- On the job's reactor ---- */

static void granted(struct message *message)
{
	struct scsi_job *job = container_of(message, struct scsi_job, message);
	/* It may have waited while a reservation changed hands. */
	enum scsi_verdict verdict = scsi_gate_verdict(job->task->path->gate & HEED_AS_WRITE);

	job->holds_lock = true;
	if (verdict)
		scsi_job_end(job, verdict);
	else
		job->next(job);
}

/* ---- On the home reactor ---- */

static void answered(struct message *message)
{
	struct scsi_lu *lu = container_of(message, struct scsi_local, lock_message)->lu;
	struct scsi_job *holder = lu->lock.holder;

	if (--lu->lock.answers_due)
		return;
	if (holder)
		reactor_post(holder->reactor, &holder->message, granted);
	else
		pass_on(lu);
}

static void requested(struct message *message)
{
	struct scsi_job *job = container_of(message, struct scsi_job, message);

	STAILQ_INSERT_TAIL(&lu_of(job)->lock.waiters, job, link);
	pass_on(lu_of(job));
}

static void released(struct message *message)
{
	struct scsi_lu *lu = container_of(message, struct scsi_lu, lock.release);

	lu->lock.holder = NULL;
	pass_on(lu);
}

/* ---- On every reactor ---- */

void scsi_lock_delayer_ended(struct scsi_local *local)
{
	if (--local->lock_delayers == 0)
		reactor_post(local->lu->home, &local->lock_message, answered);
}

static void close_path(struct scsi_path *path)
{
	struct scsi_claim *claim;

	path->gate |= GATE_LOCKED;
	TAILQ_FOREACH(claim, &path->running, link) {
		claim->delays_lock = ranges_overlap(claim->range, path->local->locked);
		path->local->lock_delayers += claim->delays_lock;
	}
}

static void range_changed(struct message *message)
{
	struct scsi_local *local = container_of(message, struct scsi_local, lock_message);
	struct scsi_path *path;

	/* Those that the last holder kept waiting go before the next, so nobody starves. */
	local->locked = NO_BLOCKS;
	LIST_FOREACH(path, &local->paths, link) {
		path->gate &= ~GATE_LOCKED;
		while (!TAILQ_EMPTY(&path->parked[WAIT_FOR_LOCK]))
			scsi_wake_first(&path->parked[WAIT_FOR_LOCK]);
	}

	local->locked = local->lu->lock.range;
	local->lock_delayers = 1;
	if (local->locked.nblocks)
		LIST_FOREACH(path, &local->paths, link)
			close_path(path);
	scsi_lock_delayer_ended(local);
}

/* On the home reactor. */
static void pass_on(struct scsi_lu *lu)
{
	struct scsi_lock *lock = &lu->lock;

	if (lock->holder || lock->answers_due)
		return;
	lock->holder = STAILQ_FIRST(&lock->waiters);
	if (lock->holder)
		STAILQ_REMOVE_HEAD(&lock->waiters, link);
	else if (!lock->range.nblocks)
		return;
	lock->range = lock->holder ? lock->holder->rest : NO_BLOCKS;
	lock->answers_due = reactor_count();
	for (unsigned i = 0; i < reactor_count(); i++)
		reactor_post(i, &lu->locals[i].lock_message, range_changed);
}

void scsi_job_lock(struct scsi_job *job, scsi_step *next)
{
	job->next = next;
	reactor_post(lu_of(job)->home, &job->message, requested);
}

void scsi_job_unlock(struct scsi_job *job)
{
	reactor_post(lu_of(job)->home, &lu_of(job)->lock.release, released);
}

struct idle_query {
	const struct scsi_lock *lock;
	bool idle;
};

static void look_at_lock(void *arg)
{
	struct idle_query *query = arg;

	query->idle = !query->lock->holder && !query->lock->answers_due;
}

bool scsi_lock_is_idle(struct scsi_lu *lu)
{
	struct idle_query query = { .lock = &lu->lock };

	reactor_call(lu->home, look_at_lock, &query);
	return query.idle;
}
