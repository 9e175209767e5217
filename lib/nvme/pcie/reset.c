/* Watching a drive for faults, and the resets that cure them. */
#include "pcie.h"

/* A drive that starts well but never completes anything must not hold requests for ever. */
#define MAX_RESETS_WITHOUT_PROGRESS 8

static void settle_cached_writes(struct nvme_controller *controller, bool saved)
{
	struct nvme_namespace *ns;

	TAILQ_FOREACH(ns, &controller->namespaces, link) {
		if (!saved && nvme_has_unflushed_writes(ns))
			ns->lost_writes = true;
		nvme_note_cache_empty(ns);
	}
	nvme_announce_change(controller);
}

/* A drive that is in trouble and cannot confirm that its cache is saved may have lost it. */
static void stop(struct nvme_controller *controller)
{
	struct nvme_pcie *pcie = nvme_pcie_of(controller);

	for (unsigned i = 0; i < controller->info.queue_count; i++)
		nvme_queue_pause(controller->queues[i]);
	nvme_enter_state(controller, NVME_RESETTING);
	settle_cached_writes(controller, nvme_shut_down(pcie) || !controller->info.write_cache);
	nvme_halt(pcie);
}

/* The drive is halted. */
static void abandon(struct nvme_controller *controller, const struct error *cause)
{
	struct nvme_pcie *pcie = nvme_pcie_of(controller);
	bool removed = nvme_read_status(pcie) == NVME_ABSENT;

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
	nvme_enter_state(controller, removed ? NVME_REMOVED : NVME_FAILED);
}

static int reset(struct nvme_controller *controller, enum nvme_blame blame, struct error *error)
{
	struct nvme_pcie *pcie = nvme_pcie_of(controller);
	int rc;

	stop(controller);
	controller->info.resets++;
	if (pcie->resets_without_progress > MAX_RESETS_WITHOUT_PROGRESS)
		rc = fail(error, EIO, "The drive has completed nothing through %d resets.",
			  MAX_RESETS_WITHOUT_PROGRESS);
	else
		rc = nvme_bring_up(pcie, error);
	if (rc) {
		nvme_halt(pcie);
		abandon(controller, error);
		return rc;
	}
	for (unsigned i = 0; i < controller->info.queue_count; i++)
		nvme_queue_resume(controller->queues[i], blame);
	log_notice("%s: the drive has been reset", controller->config.name);
	nvme_enter_state(controller, NVME_RUNNING);
	return 0;
}

int nvme_pcie_reset(struct nvme_controller *controller, struct error *error)
{
	struct nvme_pcie *pcie = nvme_pcie_of(controller);
	int rc;

	object_lock(&controller->lock);
	pcie->resets_without_progress = 0;
	error_set(&controller->info.trouble, "The drive is being reset, on request.");
	rc = reset(controller, NVME_BLAME_NONE, error);
	object_unlock(&controller->lock);
	return rc;
}

void nvme_pcie_recover(struct nvme_controller *controller, enum nvme_blame blame, const char *cause)
{
	struct nvme_pcie *pcie = nvme_pcie_of(controller);
	struct error error;

	log_error("%s: %s; resetting it", controller->config.name, cause);
	error_set(&controller->info.trouble, "The drive is being reset, because %s.", cause);
	for (unsigned i = 0; i < controller->info.queue_count; i++)
		if (atomic_exchange(&controller->queues[i]->answered, false))
			pcie->resets_without_progress = 0;
	pcie->resets_without_progress++;
	reset(controller, blame, &error);
}

static void check(struct nvme_pcie *pcie)
{
	struct nvme_controller *controller = &pcie->controller;
	uint32_t status = nvme_read_status(pcie);

	nvme_pcie_poll_admin(pcie);
	if (status == NVME_ABSENT)
		nvme_pcie_recover(controller, NVME_BLAME_ALL, "the drive does not answer");
	else if (NVME_CSTS_CFS(status) || !NVME_CSTS_RDY(status))
		nvme_pcie_recover(controller, NVME_BLAME_ALL, "the drive reports a fatal error");
	else if (controller->admin.broken)
		nvme_pcie_recover(controller, NVME_BLAME_NONE,
				  "the drive has lost an admin command");
	else
		nvme_check_events(controller);
	nvme_check_queues(controller);
}

void nvme_pcie_watch(void *arg)
{
	struct nvme_controller *controller = arg;
	struct nvme_pcie *pcie = nvme_pcie_of(controller);

	nvme_poll_kernel_request(pcie);
	/* Waits its turn, so that a stream of other calls cannot keep faults from being seen. */
	object_lock(&controller->lock);
	if (controller->info.state == NVME_RUNNING)
		check(pcie);
	else if (controller->info.state == NVME_FAILED && !nvme_await_presence(pcie))
		abandon(controller, &controller->info.trouble);
	object_unlock(&controller->lock);
}
