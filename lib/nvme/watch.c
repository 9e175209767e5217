/* Watching a controller: its events, its faults, and the resets that cure them. */
#include "controller.h"

/* A drive that starts well but never completes anything must not hold requests for ever. */
#define MAX_RESETS_WITHOUT_PROGRESS 8

static void enter(struct nvme_controller *controller, enum nvme_state state)
{
	controller->info.state = state;
	WITHOUT_WAITING(controller->config.changed(controller->config.arg));
}

/* ---- Resets ---- */

static void settle_cached_writes(struct nvme_controller *controller, bool saved)
{
	struct nvme_namespace *ns;

	TAILQ_FOREACH(ns, &controller->namespaces, link) {
		if (!saved && nvme_has_unflushed_writes(ns))
			ns->lost_writes = true;
		nvme_note_cache_empty(ns);
	}
	WITHOUT_WAITING(controller->config.changed(controller->config.arg));
}

/* A drive that is in trouble and cannot confirm that its cache is saved may have lost it. */
static void stop(struct nvme_controller *controller)
{
	for (unsigned i = 0; i < controller->info.queue_count; i++)
		nvme_queue_pause(controller->queues[i]);
	enter(controller, NVME_RESETTING);
	settle_cached_writes(controller,
			     nvme_shut_down(controller) || !controller->info.write_cache);
	nvme_halt(controller);
}

/* The drive is halted. */
static void abandon(struct nvme_controller *controller, const struct error *cause)
{
	bool removed = nvme_read_status(controller) == NVME_ABSENT;

	if (removed)
		error_set(&controller->info.trouble, "The drive has been removed.");
	else
		error_set(&controller->info.trouble, "%s bdev_nvme_reset_controller tries again.",
			  cause->text);
	log_error("%s: all requests fail from now on. %s", controller->config.name,
		  controller->info.trouble.text);
	for (unsigned i = 0; i < controller->info.queue_count; i++)
		nvme_queue_refuse(controller->queues[i],
				  removed ? NVME_STATUS_NO_DEVICE : NVME_STATUS_GAVE_UP);
	enter(controller, removed ? NVME_REMOVED : NVME_FAILED);
}

static int reset(struct nvme_controller *controller, enum nvme_blame blame, struct error *error)
{
	int rc;

	stop(controller);
	controller->info.resets++;
	if (controller->resets_without_progress > MAX_RESETS_WITHOUT_PROGRESS)
		rc = fail(error, EIO, "The drive has completed nothing through %d resets.",
			  MAX_RESETS_WITHOUT_PROGRESS);
	else
		rc = nvme_bring_up(controller, error);
	if (rc) {
		nvme_halt(controller);
		abandon(controller, error);
		return rc;
	}
	for (unsigned i = 0; i < controller->info.queue_count; i++)
		nvme_queue_resume(controller->queues[i], blame);
	log_notice("%s: the drive has been reset", controller->config.name);
	enter(controller, NVME_RUNNING);
	return 0;
}

int nvme_reset(struct nvme_controller *controller, struct error *error)
{
	int rc;

	object_lock(&controller->lock);
	controller->resets_without_progress = 0;
	error_set(&controller->info.trouble, "The drive is being reset, on request.");
	rc = reset(controller, NVME_BLAME_NONE, error);
	object_unlock(&controller->lock);
	return rc;
}

static void recover(struct nvme_controller *controller, enum nvme_blame blame, const char *cause)
{
	struct error error;

	log_error("%s: %s; resetting it", controller->config.name, cause);
	error_set(&controller->info.trouble, "The drive is being reset, because %s.", cause);
	for (unsigned i = 0; i < controller->info.queue_count; i++)
		if (atomic_exchange(&controller->queues[i]->answered, false))
			controller->resets_without_progress = 0;
	controller->resets_without_progress++;
	reset(controller, blame, &error);
}

/* ---- Events. The drive reports no more of a kind until its log has been read. ---- */

static bool is_persistent_error(uint32_t event)
{
	return (event & 7) == NVME_AER_ERROR &&
	       (event >> 8 & 0xff) == NVME_AER_ERROR_PERSISTENT_INTERNAL_ERROR;
}

static void handle_event(struct nvme_controller *controller)
{
	const struct nvme_smart_log *health = (void *)controller->admin.page.start;
	uint8_t type = controller->admin.event & 7, log = controller->admin.event >> 16;
	uint32_t log_bytes = log == NVME_LOG_LID_CHANGED_NS ? sizeof(struct nvme_ns_list)
			     : log == NVME_LOG_LID_ERROR    ? sizeof(struct nvme_error_log_page)
							    : sizeof(*health);
	const char *name = controller->config.name;
	struct error error;

	if (nvme_get_log(controller, log, log_bytes, &error)) {
		log_warning("%s: cannot read the log of an event. %s", name, error.text);
	} else if (type == NVME_AER_SMART) {
		log_warning("%s: the drive warns of its health (critical warning %#04x)", name,
			    health->critical_warning);
	} else if (log != NVME_LOG_LID_CHANGED_NS) {
		log_warning("%s: the drive reports the event %#08x", name, controller->admin.event);
	}
	if (log == NVME_LOG_LID_CHANGED_NS) {
		if (nvme_scan_namespaces(controller, &error))
			log_warning("%s: cannot scan the namespaces. %s", name, error.text);
		WITHOUT_WAITING(controller->config.changed(controller->config.arg));
	}
	nvme_admin_request_event(&controller->admin);
}

/* ---- The watch ---- */

static void check_queue(struct nvme_controller *controller, struct nvme_queue *queue)
{
	enum nvme_trouble trouble = atomic_exchange(&queue->trouble, NVME_TROUBLE_NONE);
	enum nvme_timeout_action action = nvme_policy.on_timeout;

	if (trouble == NVME_TROUBLE_NONE)
		return;
	if (trouble == NVME_TROUBLE_STRAY_COMPLETION) {
		recover(controller, NVME_BLAME_ALL,
			"the drive completed a command that it never had");
	} else if (action == NVME_TIMEOUT_LOG) {
		log_warning("%s: a command is overdue", controller->config.name);
	} else if (action == NVME_TIMEOUT_ABORT && trouble == NVME_TROUBLE_OVERDUE) {
		log_warning("%s: a command is overdue; aborting it", controller->config.name);
		nvme_abort(controller, queue->id, queue->overdue_id);
	} else {
		recover(controller, NVME_BLAME_OVERDUE, "the drive has let a command time out");
	}
}

static void check(struct nvme_controller *controller)
{
	uint32_t status = nvme_read_status(controller);

	nvme_admin_poll(&controller->admin);
	if (status == NVME_ABSENT)
		recover(controller, NVME_BLAME_ALL, "the drive does not answer");
	else if (NVME_CSTS_CFS(status) || !NVME_CSTS_RDY(status))
		recover(controller, NVME_BLAME_ALL, "the drive reports a fatal error");
	else if (controller->admin.broken)
		recover(controller, NVME_BLAME_NONE, "the drive has lost an admin command");
	else if (controller->admin.has_event && is_persistent_error(controller->admin.event))
		recover(controller, NVME_BLAME_NONE,
			"the drive reports a persistent internal error");
	else if (controller->admin.has_event)
		handle_event(controller);

	for (unsigned i = 0; i < controller->info.queue_count; i++)
		check_queue(controller, controller->queues[i]);
}

void nvme_watch(void *arg)
{
	struct nvme_controller *controller = arg;

	nvme_poll_kernel_request(controller);
	/* Waits its turn, so that a stream of other calls cannot keep faults from being seen. */
	object_lock(&controller->lock);
	if (controller->info.state == NVME_RUNNING)
		check(controller);
	else if (controller->info.state == NVME_FAILED && !nvme_await_presence(controller))
		abandon(controller, &controller->info.trouble);
	object_unlock(&controller->lock);
}
