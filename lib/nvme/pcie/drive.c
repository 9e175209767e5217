/* Opening a drive, bringing it up, and closing it. */
#include <stdlib.h>
#include <string.h>

#include "pcie.h"

#define ADMIN_ENTRIES	  64 /* a whole page of commands, which some drives insist on */
#define WATCH_PERIOD_MS	  100
#define SGL_ANY_ALIGNMENT 1
#define SGL_DWORD_ALIGNED 2

/* ---- What the drive can do ---- */

static int learn_limits(struct nvme_controller *controller, struct error *error)
{
	struct nvme_controller_info *info = &controller->info;
	unsigned sgl = controller->quirks & NVME_QUIRK_BROKEN_SGL
			       ? 0
			       : controller->identity.sgls & NVME_CTRL_SGLS_SUPPORTED;

	info->max_transfer_bytes = MIN(info->max_transfer_bytes, NVME_MAX_TRANSFER_BYTES);
	if (sgl == SGL_ANY_ALIGNMENT || sgl == SGL_DWORD_ALIGNED)
		info->max_segments = NVME_MAX_SGL_SEGMENTS;
	info->segment_align = sgl == SGL_ANY_ALIGNMENT ? 1 : 4;
	return 0;
}

/* A drive that does not say can still serve. */
static void learn_power_cycles(struct nvme_controller *controller)
{
	const struct nvme_smart_log *log = controller->admin.buffer;
	uint64_t count = 0;

	if (nvme_get_log(controller, NVME_LOG_LID_SMART, 0, sizeof(*log), NULL) == 0)
		memcpy(&count, log->power_cycles, sizeof(count));
	controller->info.power_cycles = count;
}

/* ---- Queues ---- */

static int alloc_queues(struct nvme_pcie *pcie, unsigned count, struct error *error)
{
	struct nvme_controller *controller = &pcie->controller;
	uint32_t depth = MIN(NVME_CAP_MQES(pcie->capabilities), NVME_MAX_QUEUE_ENTRIES - 1);
	int rc = 0;

	controller->info.queue_depth = depth;
	controller->queues = xalloc(count * sizeof(*controller->queues));
	for (unsigned i = 0; i < count && rc == 0; i++) {
		struct nvme_queue_pair *pair = xalloc(sizeof(*pair));

		nvme_queue_init(&pair->queue, controller->config.name, i, depth);
		controller->queues[controller->info.queue_count++] = &pair->queue;
		WITHOUT_CONTROL_LOCK(
			rc = nvme_alloc_rings(pcie, &pair->rings, pair->queue.id, depth + 1, error)
				     ?: nvme_pair_init(pair, error));
	}
	return rc;
}

static int set_up_queues(struct nvme_pcie *pcie, struct error *error)
{
	struct nvme_controller *controller = &pcie->controller;
	int count = nvme_request_queues(controller,
					MIN(reactor_count(), nvme_doorbell_pairs(pcie) - 1), error);
	int rc = 0;

	if (count < 0)
		return count;
	if (!controller->queues)
		rc = alloc_queues(pcie, count, error);
	else if ((unsigned)count < controller->info.queue_count)
		rc = fail(error, ESTALE,
			  "The drive grants fewer queues than before. Detach and attach it.");
	for (unsigned i = 0; i < controller->info.queue_count && rc == 0; i++)
		rc = nvme_create_queue(controller, controller->queues[i], error);
	return rc;
}

/* ---- Life cycle ---- */

int nvme_bring_up(struct nvme_pcie *pcie, struct error *error)
{
	struct nvme_controller *controller = &pcie->controller;
	int rc = nvme_enable(pcie, error) ?: nvme_identify_controller(controller, error);

	if (rc)
		return rc;
	nvme_learn_command_limits(controller);
	learn_power_cycles(controller);
	rc = set_up_queues(pcie, error) ?: nvme_ask_for_events(controller, error);
	return rc ?: nvme_scan_namespaces(controller, error);
}

static int alloc_admin(struct nvme_pcie *pcie, struct error *error)
{
	int rc;

	WITHOUT_CONTROL_LOCK(
		rc = nvme_alloc_rings(pcie, &pcie->admin_rings, 0, ADMIN_ENTRIES, error)
			     ?: nvme_memory_alloc(&pcie->admin_page, PAGE_BYTES, error));
	pcie->controller.admin.buffer = pcie->admin_page.start;
	return rc;
}

/* Blocks. */
static void release_hardware(struct nvme_pcie *pcie)
{
	struct nvme_function *function = pcie->function;

	function->ops->set_bus_master(function, false);
	for (unsigned i = 0; i < pcie->controller.info.queue_count; i++)
		nvme_pair_free(nvme_pair_of(pcie->controller.queues[i]));
	nvme_memory_free(&pcie->admin_page);
	nvme_memory_free(&pcie->admin_rings.memory);
	function->ops->close(function);
}

/* The drive must be halted, or never have been given an address in our memory. */
static void destroy(struct nvme_pcie *pcie)
{
	WITHOUT_CONTROL_LOCK(release_hardware(pcie));
	nvme_free_namespaces(&pcie->controller);
	free(pcie->controller.queues);
	free(pcie);
}

static int start(struct nvme_pcie *pcie, struct error *error)
{
	struct nvme_controller *controller = &pcie->controller;
	int rc;

	nvme_halt(pcie);
	rc = nvme_bring_up(pcie, error)
		     ?: nvme_start_watch(controller, WATCH_PERIOD_MS, nvme_pcie_watch, error);
	for (unsigned i = 0; i < controller->info.queue_count && rc == 0; i++)
		nvme_queue_resume(controller->queues[i], NVME_BLAME_NONE);
	return rc;
}

static void close_drive(struct nvme_controller *controller)
{
	struct nvme_pcie *pcie = nvme_pcie_of(controller);

	periodic_stop(controller->watch);
	if (controller->info.state == NVME_RUNNING) {
		for (unsigned i = 0; i < controller->info.queue_count; i++) {
			nvme_queue_pause(controller->queues[i]);
			nvme_delete_queue(controller, controller->queues[i]);
		}
		if (!nvme_shut_down(pcie))
			log_warning("%s: the drive did not confirm its shutdown",
				    controller->config.name);
		nvme_halt(pcie);
	}
	destroy(pcie);
}

static const struct nvme_transport transport = {
	.noun = "drive",
	.issue = nvme_pcie_issue,
	.await_answer = nvme_pcie_await_answer,
	.learn_limits = learn_limits,
	.recover = nvme_pcie_recover,
	.reset = nvme_pcie_reset,
	.close = close_drive,
};

struct nvme_controller *nvme_open(struct nvme_function *function,
				  const struct nvme_controller_config *config, struct error *error)
{
	struct nvme_pcie *pcie = xalloc(sizeof(*pcie));
	struct nvme_controller *controller = &pcie->controller;

	nvme_controller_init(controller, &transport, config);
	pcie->function = function;
	controller->quirks = nvme_quirks(function->vendor_id, function->device_id);
	controller->info.numa_node = function->numa_node;

	if (nvme_read_capabilities(pcie, error) == 0 && alloc_admin(pcie, error) == 0) {
		if (start(pcie, error) == 0)
			return controller;
		nvme_halt(pcie);
	}
	destroy(pcie);
	return NULL;
}
