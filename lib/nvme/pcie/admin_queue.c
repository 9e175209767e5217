/* A drive's admin queue, and the commands that only PCIe has. */
#include "pcie.h"

#define CONTIGUOUS	  1 /* and, for a completion queue, no interrupts */
#define MEDIUM_PRIORITY	  (2 << 1)
#define AFTER_CREATION_MS 1

void nvme_pcie_poll_admin(struct nvme_pcie *pcie)
{
	struct nvme_admin *admin = &pcie->controller.admin;
	const struct nvme_completion *completion;

	while (!admin->broken && (completion = nvme_rings_pop(&pcie->admin_rings))) {
		nvme_admin_take(admin, completion);
		nvme_rings_ring_cq(&pcie->admin_rings);
	}
}

void nvme_pcie_issue(struct nvme_controller *controller, struct nvme_command command,
		     uint32_t bytes)
{
	struct nvme_pcie *pcie = nvme_pcie_of(controller);

	assert(bytes <= PAGE_BYTES);
	if (bytes)
		command.prp[0] = pcie->admin_page.iova;
	*nvme_rings_push(&pcie->admin_rings) = command;
	nvme_rings_ring_sq(&pcie->admin_rings);
}

void nvme_pcie_await_answer(struct nvme_controller *controller)
{
	uint64_t deadline_ns = monotonic_ns() + nvme_policy.admin_timeout_ns;
	struct nvme_pcie *pcie = nvme_pcie_of(controller);
	struct nvme_admin *admin = &controller->admin;

	for (unsigned round = 0; admin->awaits_answer && !admin->broken;) {
		bool fatal;

		control_pause(&round);
		fatal = monotonic_ns() > deadline_ns || NVME_CSTS_CFS(nvme_read_status(pcie));
		nvme_pcie_poll_admin(pcie);
		admin->broken |= fatal && admin->awaits_answer;
	}
}

int nvme_create_queue(struct nvme_controller *controller, struct nvme_queue *queue,
		      struct error *error)
{
	struct nvme_queue_pair *pair = nvme_pair_of(queue);
	struct nvme_command command = {
		.opcode = nvme_admin_create_cq,
		.prp = { pair->rings.cq_iova },
		.dword10 = (pair->rings.entries - 1) << 16 | queue->id,
		.dword11 = CONTIGUOUS,
	};
	int rc;

	nvme_pair_clear(pair);
	rc = nvme_admin_run(controller, "Create I/O Completion Queue", command, error);
	if (rc)
		return rc;
	command.opcode = nvme_admin_create_sq;
	command.prp[0] = pair->rings.sq_iova;
	command.dword11 = queue->id << 16 | CONTIGUOUS;
	if (controller->quirks & NVME_QUIRK_MEDIUM_PRIORITY)
		command.dword11 |= MEDIUM_PRIORITY;
	rc = nvme_admin_run(controller, "Create I/O Submission Queue", command, error);
	if (controller->quirks & NVME_QUIRK_DELAY_AFTER_QUEUE_CREATION)
		control_sleep_ms(AFTER_CREATION_MS);
	return rc;
}

int nvme_delete_queue(struct nvme_controller *controller, const struct nvme_queue *queue)
{
	struct nvme_command command = { .opcode = nvme_admin_delete_sq, .dword10 = queue->id };
	int rc = nvme_admin_run(controller, "Delete I/O Submission Queue", command, NULL);

	command.opcode = nvme_admin_delete_cq;
	return rc ? rc : nvme_admin_run(controller, "Delete I/O Completion Queue", command, NULL);
}
