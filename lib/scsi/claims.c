/* Commands that outlive scsi_execute(): keeping track of them, parking them, aborting them. */
#include "job.h"

static struct scsi_claim *claim_of(struct tracked_request *request)
{
	return container_of(request, struct scsi_claim, request);
}

static struct scsi_task *task_of(const struct scsi_claim *claim)
{
	struct bdev_io *io = claim->request.io;

	return claim->has_job ? container_of(io, struct scsi_job, base.io)->task
			      : container_of(io, struct scsi_task, io);
}

COLD bool scsi_park(struct scsi_task *task, enum scsi_wait wait)
{
	task->claim = (struct scsi_claim){
		.request.io = &task->io, .fate = SCSI_COMPLETED, .parked = true, .wait = wait
	};
	TAILQ_INSERT_TAIL(&task->path->parked[wait], &task->claim.request, link);
	return false;
}

static void unpark(struct scsi_task *task)
{
	TAILQ_REMOVE(&task->path->parked[task->claim.wait], &task->claim.request, link);
	task->claim.parked = false;
}

void scsi_wake_first(struct tracked_requests *parked)
{
	struct scsi_task *task = task_of(claim_of(TAILQ_FIRST(parked)));

	unpark(task);
	if (scsi_dispatch(task))
		task->done(task);
}

void scsi_wake_unlocked(struct range_tracker *tracker)
{
	struct scsi_path *path = container_of(tracker, struct scsi_path, tracker);

	while (!TAILQ_EMPTY(&path->parked[WAIT_FOR_LOCK]))
		scsi_wake_first(&path->parked[WAIT_FOR_LOCK]);
}

static void cancel(struct scsi_task *task, enum scsi_outcome outcome)
{
	if (!task->claim.parked) {
		bdev_cancel(task->claim.has_job ? task->claim.request.io : &task->io);
		return;
	}
	unpark(task);
	scsi_abandon(task, outcome);
	task->done(task);
}

void scsi_cancel(struct scsi_task *task)
{
	task->claim.cancelled = true;
	cancel(task, SCSI_CANCELLED);
}

/* ---- Searches, which Control runs on every reactor ---- */

struct search {
	struct scsi_lu *lu;
	const struct scsi_selection *which;
	void (*visit)(struct search *search, struct scsi_claim *claim);
	enum scsi_outcome fate;
	bool found;
};

static void search_list(struct search *search, struct tracked_requests *list)
{
	const struct scsi_selection *which = search->which;

	for (struct tracked_request *each = TAILQ_FIRST(list), *next; each; each = next) {
		struct scsi_claim *claim = claim_of(each);

		next = TAILQ_NEXT(each, link);
		if ((!which->by_tag || task_of(claim)->tag == which->tag) &&
		    !(which->spare_workqueue && claim->on_workqueue))
			search->visit(search, claim);
	}
}

static void search_here(void *arg)
{
	struct search *search = arg;
	struct scsi_path *path;

	LIST_FOREACH(path, &search->lu->locals[reactor_self()].paths, link) {
		if (search->which->nexus_id && search->which->nexus_id != path->nexus->id)
			continue;
		search_list(search, &path->tracker.running);
		for (unsigned wait = 0; wait < WAIT_COUNT; wait++)
			search_list(search, &path->parked[wait]);
	}
}

static bool run_search(struct search *search)
{
	reactors_call(search_here, search);
	return search->found;
}

static void abort_one(struct search *search, struct scsi_claim *claim)
{
	claim->fate = search->fate;
	cancel(task_of(claim), search->fate);
}

void scsi_abort(struct scsi_lu *lu, const struct scsi_selection *which, enum scsi_outcome fate)
{
	run_search(&(struct search){ .lu = lu, .which = which, .visit = abort_one, .fate = fate });
}

static void note_any(struct search *search, struct scsi_claim *claim)
{
	search->found = true;
}

bool scsi_has_commands(struct scsi_lu *lu, const struct scsi_selection *which)
{
	return run_search(&(struct search){ .lu = lu, .which = which, .visit = note_any });
}

static void note_aborted(struct search *search, struct scsi_claim *claim)
{
	if (claim->fate == SCSI_COMPLETED)
		return;
	search->found = true;
	bdev_cancel(claim->request.io); /* it may have begun to wait since the abort */
}

void scsi_await_aborted(struct scsi_lu *lu, const struct scsi_selection *which)
{
	control_poll_until(
		!run_search(&(struct search){ .lu = lu, .which = which, .visit = note_aborted }));
}
