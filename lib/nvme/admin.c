/* Admin commands. */
#include "controller.h"

#define IDENTIFY_RETRIES 3
#define BEFORE_RETRY_MS	 20

void nvme_admin_clear(struct nvme_admin *admin)
{
	admin->broken = false;
	admin->awaits_answer = false;
	admin->awaits_event = false;
	admin->has_event = false;
}

void nvme_admin_take(struct nvme_admin *admin, const struct nvme_completion *completion)
{
	if (admin->awaits_answer && completion->id == admin->command_id) {
		admin->awaits_answer = false;
		admin->answer = *completion;
	} else if (admin->awaits_event && completion->id == NVME_ADMIN_EVENT) {
		admin->awaits_event = false;
		/* A drive that rejects the request is not asked again. */
		admin->has_event = !nvme_status_of(completion);
		admin->event = completion->result;
	} else {
		admin->broken = true;
	}
}

void nvme_admin_request_event(struct nvme_controller *controller)
{
	struct nvme_command command = { .opcode = nvme_admin_async_event, .id = NVME_ADMIN_EVENT };

	controller->admin.has_event = false;
	controller->admin.awaits_event = true;
	controller->transport->issue(controller, command, 0);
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
	       uint32_t bytes, struct error *error)
{
	const struct nvme_transport *transport = controller->transport;
	struct nvme_admin *admin = &controller->admin;
	uint16_t status;

	if (!admin->broken) {
		command.id = admin->command_id += NVME_MAX_QUEUE_ENTRIES;
		admin->awaits_answer = true;
		transport->issue(controller, command, bytes);
		transport->await_answer(controller);
	}
	if (admin->broken)
		return fail(error, EIO, "The %s did not answer the command %s.", transport->noun,
			    name);
	status = nvme_status_of(&admin->answer);
	if (status)
		return fail(error, errno_of(status),
			    "The %s rejected the command %s with status %#05x.", transport->noun,
			    name, status);
	return 0;
}

int nvme_admin_run(struct nvme_controller *controller, const char *name,
		   struct nvme_command command, struct error *error)
{
	return run(controller, name, command, 0, error);
}

int nvme_identify(struct nvme_controller *controller, uint8_t what, uint32_t nsid,
		  struct error *error)
{
	struct nvme_command command = {
		.opcode = nvme_admin_identify,
		.nsid = nsid,
		.dword10 = what,
	};

	for (unsigned retries = 0;; retries++) {
		int rc = run(controller, "Identify", command, NVME_IDENTIFY_DATA_SIZE, error);

		if (rc != -EAGAIN || retries == IDENTIFY_RETRIES)
			return rc;
		control_sleep_ms(BEFORE_RETRY_MS);
	}
}

int nvme_get_log(struct nvme_controller *controller, uint8_t log, uint32_t offset, uint32_t bytes,
		 struct error *error)
{
	struct nvme_command command = {
		.opcode = nvme_admin_get_log_page,
		.nsid = NVME_NSID_ALL,
		.dword10 = (bytes / 4 - 1) << 16 | log,
		.dword12 = offset,
	};

	return run(controller, "Get Log Page", command, bytes, error);
}

int nvme_set_feature(struct nvme_controller *controller, uint8_t feature, uint32_t value,
		     struct error *error)
{
	struct nvme_command command = {
		.opcode = nvme_admin_set_features,
		.dword10 = feature,
		.dword11 = value,
	};

	return run(controller, "Set Features", command, 0, error);
}

int nvme_abort(struct nvme_controller *controller, uint32_t ids)
{
	struct nvme_command command = {
		.opcode = nvme_admin_abort_cmd,
		.dword10 = ids,
	};

	return run(controller, "Abort", command, 0, NULL);
}
