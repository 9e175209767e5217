/* The task set: parking, finding and aborting commands that outlive scsi_execute(). */
#include "sequence.h"

static struct scsi_task_entry *entry_of(struct tracked_request *request)
{
	return container_of(request, struct scsi_task_entry, request);
}

static struct scsi_task *task_of(const struct scsi_task_entry *entry)
{
	struct bdev_io *io = entry->request.io;

	return entry->has_sequence ? container_of(io, struct scsi_sequence, base.io)->task
				   : container_of(io, struct scsi_task, io);
}

COLD bool scsi_park(struct scsi_task *task, enum scsi_wait wait)
{
	task->entry = (struct scsi_task_entry){ .request.io = &task->io,
						.abort_outcome = SCSI_COMPLETED,
						.parked = true,
						.wait = wait };
	TAILQ_INSERT_TAIL(&task->chan->parked[wait], &task->entry.request, link);
	return false;
}

static void unpark(struct scsi_task *task)
{
	TAILQ_REMOVE(&task->chan->parked[task->entry.wait], &task->entry.request, link);
	task->entry.parked = false;
}

void scsi_wake_first(struct tracked_requests *parked)
{
	struct scsi_task *task = task_of(entry_of(TAILQ_FIRST(parked)));

	unpark(task);
	if (scsi_dispatch(task))
		task->done(task);
}

void scsi_wake_unlocked(struct range_tracker *tracker)
{
	struct scsi_chan *chan = container_of(tracker, struct scsi_chan, tracker);

	while (!TAILQ_EMPTY(&chan->parked[WAIT_FOR_LOCK]))
		scsi_wake_first(&chan->parked[WAIT_FOR_LOCK]);
}

static void cancel(struct scsi_task *task, enum scsi_outcome outcome)
{
	if (!task->entry.parked) {
		bdev_cancel(task->entry.has_sequence ? task->entry.request.io : &task->io);
		return;
	}
	unpark(task);
	scsi_abandon(task, outcome);
	task->done(task);
}

void scsi_cancel(struct scsi_task *task)
{
	task->entry.cancelled = true;
	cancel(task, SCSI_CANCELLED);
}

/* ---- Searches, which control code runs on every reactor ---- */

struct search {
	struct scsi_lu *lu;
	const struct scsi_selection *which;
	void (*visit)(struct search *search, struct scsi_task_entry *entry);
	enum scsi_outcome abort_outcome;
	bool found;
};

static bool goes_as(const struct scsi_task_entry *entry, unsigned host)
{
	return !entry->parked && entry->request.io->flags >> BDEV_HOST_SHIFT == host;
}

/* A copy is also listed with each disk that it reads or writes. */
static bool is_forbidden(const struct scsi_chan *chan, const struct scsi_task_entry *entry)
{
	const struct scsi_task *task = task_of(entry);
	const struct scsi_command *command = scsi_commands_by_opcode[task->cdb[0]];
	unsigned fences = chan->conditions & ~(COND_ATTENTION | COND_STOPPED | COND_READ_ONLY);

	return entry != &task->entry || command->has_service_action ? fences
								    : fences & command->checks;
}

static void search_list(struct search *search, const struct scsi_chan *chan,
			struct tracked_requests *list)
{
	const struct scsi_selection *which = search->which;

	for (struct tracked_request *each = TAILQ_FIRST(list), *next; each; each = next) {
		struct scsi_task_entry *entry = entry_of(each);

		next = TAILQ_NEXT(each, link);
		if ((!which->by_tag || task_of(entry)->tag == which->tag) &&
		    (!which->by_host || goes_as(entry, which->host)) &&
		    (!which->only_forbidden || is_forbidden(chan, entry)) &&
		    !(which->skip_workqueue && entry->on_workqueue))
			search->visit(search, entry);
	}
}

static void search_here(void *arg)
{
	struct search *search = arg;
	struct scsi_chan *chan;

	LIST_FOREACH(chan, &search->lu->chans[reactor_self()].nexus_chans, link) {
		if (search->which->nexus_id && search->which->nexus_id != chan->nexus->id)
			continue;
		search_list(search, chan, &chan->tracker.running);
		for (unsigned wait = 0; wait < WAIT_COUNT; wait++)
			search_list(search, chan, &chan->parked[wait]);
	}
}

static bool run_search(struct search *search)
{
	reactors_call(search_here, search);
	return search->found;
}

static void abort_one(struct search *search, struct scsi_task_entry *entry)
{
	entry->abort_outcome = search->abort_outcome;
	cancel(task_of(entry), search->abort_outcome);
}

void scsi_abort(struct scsi_lu *lu, const struct scsi_selection *which,
		enum scsi_outcome abort_outcome)
{
	run_search(&(struct search){
		.lu = lu, .which = which, .visit = abort_one, .abort_outcome = abort_outcome });
}

static void note_any(struct search *search, struct scsi_task_entry *entry)
{
	search->found = true;
}

bool scsi_has_commands(struct scsi_lu *lu, const struct scsi_selection *which)
{
	return run_search(&(struct search){ .lu = lu, .which = which, .visit = note_any });
}

static void note_aborted(struct search *search, struct scsi_task_entry *entry)
{
	if (entry->abort_outcome == SCSI_COMPLETED)
		return;
	search->found = true;
	bdev_cancel(entry->request.io); /* it may have begun to wait since the abort */
}

void scsi_await_aborted(struct scsi_lu *lu, const struct scsi_selection *which)
{
	control_poll_until(
		!run_search(&(struct search){ .lu = lu, .which = which, .visit = note_aborted }));
}
