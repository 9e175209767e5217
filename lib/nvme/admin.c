/* Admin commands. */
#include "controller.h"

#define EVENT_COMMAND_ID  0x8000 /* others count below it */
#define CONTIGUOUS	  1	 /* and, for a completion queue, no interrupts */
#define MEDIUM_PRIORITY	  (2 << 1)
#define AFTER_CREATION_MS 1
#define IDENTIFY_RETRIES  3
#define BEFORE_RETRY_MS	  20

void nvme_admin_clear(struct nvme_admin *admin)
{
	nvme_rings_clear(&admin->rings);
	admin->broken = false;
	admin->awaits_answer = false;
	admin->awaits_event = false;
	admin->has_event = false;
}

static void take(struct nvme_admin *admin, const struct nvme_completion *completion)
{
	if (admin->awaits_answer && completion->id == admin->command_id) {
		admin->awaits_answer = false;
		admin->answer = *completion;
	} else if (admin->awaits_event && completion->id == EVENT_COMMAND_ID) {
		admin->awaits_event = false;
		/* A drive that rejects the request is not asked again. */
		admin->has_event = !(completion->status_and_phase >> 1 & NVME_STATUS_MASK);
		admin->event = completion->result;
	} else {
		admin->broken = true;
	}
}

void nvme_admin_poll(struct nvme_admin *admin)
{
	const struct nvme_completion *completion;

	while (!admin->broken && (completion = nvme_rings_pop(&admin->rings))) {
		take(admin, completion);
		nvme_rings_ring_cq(&admin->rings);
	}
}

static void issue(struct nvme_admin *admin, const struct nvme_command *command)
{
	*nvme_rings_push(&admin->rings) = *command;
	nvme_rings_ring_sq(&admin->rings);
}

void nvme_admin_request_event(struct nvme_admin *admin)
{
	admin->has_event = false;
	admin->awaits_event = true;
	issue(admin,
	      &(struct nvme_command){ .opcode = nvme_admin_async_event, .id = EVENT_COMMAND_ID });
}

static void await_answer(struct nvme_controller *controller)
{
	uint64_t deadline_ns = monotonic_ns() + nvme_policy.admin_timeout_ns;
	struct nvme_admin *admin = &controller->admin;

	for (unsigned round = 0; admin->awaits_answer && !admin->broken;) {
		bool fatal;

		control_pause(&round);
		fatal = monotonic_ns() > deadline_ns || NVME_CSTS_CFS(nvme_read_status(controller));
		nvme_admin_poll(admin);
		admin->broken |= fatal && admin->awaits_answer;
	}
}

static int errno_of(uint16_t status)
{
	switch (status) {
	case NVME_STATUS(GENERIC, INVALID_NS):
		return ENXIO;
	case NVME_STATUS(GENERIC, INVALID_OPCODE):
	case NVME_STATUS(GENERIC, INVALID_FIELD):
		return ENOTSUP;
	default:
		return EAGAIN;
	}
}

static int run(struct nvme_controller *controller, const char *name, struct nvme_command command,
	       struct error *error)
{
	struct nvme_admin *admin = &controller->admin;
	uint16_t status;

	if (!admin->broken) {
		admin->command_id = (admin->command_id + 1) % EVENT_COMMAND_ID;
		admin->awaits_answer = true;
		command.id = admin->command_id;
		issue(admin, &command);
		await_answer(controller);
	}
	if (admin->broken)
		return fail(error, EIO, "The drive did not answer the command %s.", name);
	status = admin->answer.status_and_phase >> 1 & NVME_STATUS_MASK;
	if (status)
		return fail(error, errno_of(status),
			    "The drive rejected the command %s with status %#05x.", name, status);
	return 0;
}

int nvme_identify(struct nvme_controller *controller, uint8_t what, uint32_t nsid,
		  struct error *error)
{
	struct nvme_command command = {
		.opcode = nvme_admin_identify,
		.nsid = nsid,
		.prp = { controller->admin.page.iova },
		.dword10 = what,
	};

	for (unsigned retries = 0;; retries++) {
		int rc = run(controller, "Identify", command, error);

		if (rc != -EAGAIN || retries == IDENTIFY_RETRIES)
			return rc;
		control_sleep_ms(BEFORE_RETRY_MS);
	}
}

int nvme_get_log(struct nvme_controller *controller, uint8_t log, uint32_t bytes,
		 struct error *error)
{
	struct nvme_command command = {
		.opcode = nvme_admin_get_log_page,
		.nsid = NVME_NSID_ALL,
		.prp = { controller->admin.page.iova },
		.dword10 = (bytes / 4 - 1) << 16 | log,
	};

	return run(controller, "Get Log Page", command, error);
}

int nvme_set_feature(struct nvme_controller *controller, uint8_t feature, uint32_t value,
		     struct error *error)
{
	struct nvme_command command = {
		.opcode = nvme_admin_set_features,
		.dword10 = feature,
		.dword11 = value,
	};

	return run(controller, "Set Features", command, error);
}

int nvme_create_queue(struct nvme_controller *controller, struct nvme_queue *queue,
		      struct error *error)
{
	struct nvme_command command = {
		.opcode = nvme_admin_create_cq,
		.prp = { queue->rings.cq_iova },
		.dword10 = (queue->rings.entries - 1) << 16 | queue->id,
		.dword11 = CONTIGUOUS,
	};
	int rc;

	nvme_rings_clear(&queue->rings);
	rc = run(controller, "Create I/O Completion Queue", command, error);
	if (rc)
		return rc;
	command.opcode = nvme_admin_create_sq;
	command.prp[0] = queue->rings.sq_iova;
	command.dword11 = queue->id << 16 | CONTIGUOUS;
	if (controller->quirks & NVME_QUIRK_MEDIUM_PRIORITY)
		command.dword11 |= MEDIUM_PRIORITY;
	rc = run(controller, "Create I/O Submission Queue", command, error);
	if (controller->quirks & NVME_QUIRK_DELAY_AFTER_QUEUE_CREATION)
		control_sleep_ms(AFTER_CREATION_MS);
	return rc;
}

int nvme_delete_queue(struct nvme_controller *controller, const struct nvme_queue *queue)
{
	struct nvme_command command = { .opcode = nvme_admin_delete_sq, .dword10 = queue->id };
	int rc = run(controller, "Delete I/O Submission Queue", command, NULL);

	command.opcode = nvme_admin_delete_cq;
	return rc ? rc : run(controller, "Delete I/O Completion Queue", command, NULL);
}

int nvme_abort(struct nvme_controller *controller, uint16_t queue_id, uint16_t command_id)
{
	struct nvme_command command = {
		.opcode = nvme_admin_abort_cmd,
		.dword10 = (uint32_t)command_id << 16 | queue_id,
	};

	return run(controller, "Abort", command, NULL);
}
