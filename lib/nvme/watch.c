/* Watching a controller: its events, and commands that are overdue. */
#include "controller.h"

#define SMART_EVENTS		0x1f
#define MAX_RESERVATION_NOTICES 256 /* a controller cannot count more */

/* `what` follows "the drive" or "the target". */
static void recover(struct nvme_controller *controller, enum nvme_blame blame, const char *what)
{
	struct error cause;

	error_set(&cause, "the %s %s", controller->transport->noun, what);
	controller->transport->recover(controller, blame, cause.text);
}

/* ---- Events. A controller reports no more of a kind until its log has been read. ---- */

int nvme_ask_for_events(struct nvme_controller *controller, struct error *error)
{
	uint32_t notices = controller->identity.oaes, events = notices & NVME_CTRL_OAES_DL;

	if (controller->queues)
		events = SMART_EVENTS | (notices & NVME_CTRL_OAES_NA);
	if (controller->info.reports_ana)
		events |= notices & NVME_CTRL_OAES_ANA;
	/* A controller that rejects this can still serve. */
	if (nvme_set_feature(controller, NVME_FEAT_FID_ASYNC_EVENT, events, error) == -EIO)
		return -EIO;
	nvme_admin_request_event(controller);
	return 0;
}

static bool is_persistent_error(uint32_t event)
{
	return (event & 7) == NVME_AER_ERROR &&
	       (event >> 8 & 0xff) == NVME_AER_ERROR_PERSISTENT_INTERNAL_ERROR;
}

static void read_event_log(struct nvme_controller *controller, uint32_t event)
{
	const struct nvme_smart_log *health = controller->admin.buffer;
	uint8_t type = event & 7, log = event >> 16;
	uint32_t log_bytes = log == NVME_LOG_LID_CHANGED_NS ? sizeof(struct nvme_ns_list)
			     : log == NVME_LOG_LID_ERROR    ? sizeof(struct nvme_error_log_page)
			     : log == NVME_LOG_LID_DISCOVER ? sizeof(struct nvmf_discovery_log)
							    : sizeof(*health);
	const char *name = controller->config.name, *noun = controller->transport->noun;
	struct error error;

	if (nvme_get_log(controller, log, 0, log_bytes, &error)) {
		log_warning("%s: cannot read the log of an event. %s", name, error.text);
	} else if (type == NVME_AER_SMART) {
		log_warning("%s: the %s warns of its health (critical warning %#04x)", name, noun,
			    health->critical_warning);
	} else if (log != NVME_LOG_LID_CHANGED_NS && log != NVME_LOG_LID_DISCOVER) {
		log_warning("%s: the %s reports the event %#08x", name, noun, event);
	}
}

static void follow_namespace_change(struct nvme_controller *controller)
{
	struct error error;

	if (nvme_scan_namespaces(controller, &error))
		log_warning("%s: cannot scan the namespaces. %s", controller->config.name,
			    error.text);
	if (controller->info.reports_ana)
		nvme_follow_ana_change(controller);
	else
		nvme_announce_change(controller);
}

/* Each read takes one notice off the log. */
static void read_reservation_notices(struct nvme_controller *controller)
{
	const struct nvme_resv_notification_log *notice = controller->admin.buffer;

	for (unsigned i = 0; i < MAX_RESERVATION_NOTICES; i++) {
		if (nvme_get_log(controller, NVME_LOG_LID_RESERVATION, 0, sizeof(*notice), NULL) ||
		    notice->rnlpt == NVME_RESV_NOTIFY_RNLPT_EMPTY)
			break;
		for (struct nvme_namespace *ns = NULL; (ns = nvme_next_namespace(controller, ns));)
			if (ns->id == notice->nsid &&
			    notice->rnlpt <= NVME_RESV_NOTIFY_RNLPT_RESERVATION_PREEMPTED)
				ns->reservation_notices |= BIT(notice->rnlpt);
	}
	nvme_announce_change(controller);
}

static void handle_event(struct nvme_controller *controller)
{
	uint8_t log = controller->admin.event >> 16;

	if (log == NVME_LOG_LID_ANA && controller->info.reports_ana)
		nvme_follow_ana_change(controller);
	else if (log == NVME_LOG_LID_RESERVATION)
		read_reservation_notices(controller);
	else
		read_event_log(controller, controller->admin.event);
	/* A discovery controller has no I/O queue that a namespace could use. */
	if (log == NVME_LOG_LID_CHANGED_NS && controller->queues)
		follow_namespace_change(controller);
	if (log == NVME_LOG_LID_DISCOVER) {
		controller->info.discovery_changes++;
		nvme_announce_change(controller);
	}
	nvme_admin_request_event(controller);
}

void nvme_check_events(struct nvme_controller *controller)
{
	if (!controller->admin.has_event)
		return;
	if (is_persistent_error(controller->admin.event))
		recover(controller, NVME_BLAME_NONE, "reports a persistent internal error");
	else
		handle_event(controller);
}

/* ---- Queues ---- */

static void check_queue(struct nvme_controller *controller, struct nvme_queue *queue)
{
	enum nvme_trouble trouble = atomic_exchange(&queue->trouble, NVME_TROUBLE_NONE);
	enum nvme_timeout_action action = nvme_policy.on_timeout;

	if (trouble == NVME_TROUBLE_NONE)
		return;
	if (trouble == NVME_TROUBLE_STRAY_COMPLETION) {
		recover(controller, NVME_BLAME_ALL, "completed a command that it never had");
	} else if (action == NVME_TIMEOUT_LOG) {
		log_warning("%s: a command is overdue", controller->config.name);
	} else if (action == NVME_TIMEOUT_ABORT && trouble == NVME_TROUBLE_OVERDUE) {
		log_warning("%s: a command is overdue; aborting it", controller->config.name);
		nvme_abort(controller, queue->overdue);
	} else {
		recover(controller, NVME_BLAME_OVERDUE, "has let a command time out");
	}
}

void nvme_check_queues(struct nvme_controller *controller)
{
	for (unsigned i = 0; i < controller->info.queue_count; i++)
		check_queue(controller, controller->queues[i]);
}

int nvme_start_watch(struct nvme_controller *controller, unsigned period_ms, void (*watch)(void *),
		     struct error *error)
{
	controller->watch = periodic_start("nvme_watch", period_ms, watch, controller);
	if (!controller->watch)
		return fail(error, EAGAIN, "Cannot start a thread to watch the %s.",
			    controller->transport->noun);
	return 0;
}
