/* Opening a controller, bringing it up, and closing it. */
#include "controller.h"

#include <stdlib.h>
#include <string.h>

#define ADMIN_ENTRIES	  64 /* a whole page of commands, which some drives insist on */
#define WATCH_PERIOD_MS	  100
#define VERSION_1_1	  0x10100
#define SGL_ANY_ALIGNMENT 1
#define SGL_DWORD_ALIGNED 2
#define SMART_EVENTS	  0x1f
#define MAX_SIZE_EXPONENT 19 /* in pages: 2 GiB */

const struct nvme_controller_info *nvme_info(const struct nvme_controller *controller)
{
	return &controller->info;
}

/* ---- What the drive can do ---- */

bool nvme_has_modern_identify(const struct nvme_controller *controller)
{
	return controller->info.version >= VERSION_1_1 &&
	       !(controller->quirks & NVME_QUIRK_BASIC_IDENTIFY);
}

/* From a padded field that is one byte shorter than `text`. */
static void copy_text(char *text, const char *field, size_t bytes)
{
	while (bytes && (field[bytes - 1] == ' ' || field[bytes - 1] == '\0'))
		bytes--;
	for (size_t i = 0; i < bytes; i++)
		text[i] = field[i] >= ' ' && field[i] <= '~' ? field[i] : '?';
	text[bytes] = '\0';
}

/* Size limits are powers of two, in pages. Zero means none. */
static uint32_t limit_bytes(uint8_t exponent)
{
	return (uint32_t)PAGE_BYTES
	       << (exponent ? MIN(exponent, MAX_SIZE_EXPONENT) : MAX_SIZE_EXPONENT);
}

static void learn_identity(struct nvme_controller *controller)
{
	const struct nvme_id_ctrl *identity = &controller->identity;
	struct nvme_controller_info *info = &controller->info;
	unsigned sgl = controller->quirks & NVME_QUIRK_BROKEN_SGL
			       ? 0
			       : identity->sgls & NVME_CTRL_SGLS_SUPPORTED;

	copy_text(info->model, identity->mn, sizeof(identity->mn));
	copy_text(info->serial, identity->sn, sizeof(identity->sn));
	copy_text(info->firmware, identity->fr, sizeof(identity->fr));
	info->vendor_id = identity->vid;
	info->controller_id = identity->cntlid;
	info->write_cache = identity->vwc & NVME_CTRL_VWC_PRESENT;
	info->can_deallocate = identity->oncs & NVME_CTRL_ONCS_DSM;
	info->max_transfer_bytes = MIN(limit_bytes(identity->mdts), NVME_MAX_TRANSFER_BYTES);
	info->max_deallocate_blocks = UINT32_MAX;
	/* The transfer limit should not apply to zeroing, but on some drives it does. */
	if (identity->oncs & NVME_CTRL_ONCS_WRITE_ZEROES &&
	    !(controller->quirks & NVME_QUIRK_BROKEN_WRITE_ZEROES))
		info->max_zero_bytes = limit_bytes(identity->mdts);
	if (sgl == SGL_ANY_ALIGNMENT || sgl == SGL_DWORD_ALIGNED)
		info->max_segments = NVME_MAX_SGL_SEGMENTS;
	info->segment_align = sgl == SGL_ANY_ALIGNMENT ? 1 : 4;
}

/* Only newer drives have these. */
static void learn_command_limits(struct nvme_controller *controller)
{
	const struct nvme_id_ctrl_nvm *limits = (void *)controller->admin.page.start;
	struct nvme_controller_info *info = &controller->info;

	if (!nvme_has_modern_identify(controller) ||
	    nvme_identify(controller, NVME_IDENTIFY_CNS_CSI_CTRL, 0, NULL))
		return;
	if (limits->wzsl && info->max_zero_bytes)
		info->max_zero_bytes = limit_bytes(limits->wzsl);
	if (limits->dmrsl)
		info->max_deallocate_blocks = limits->dmrsl;
	if (limits->dmsl)
		info->max_deallocate_blocks = MIN(info->max_deallocate_blocks, limits->dmsl);
}

/* A drive that does not say can still serve. */
static void learn_power_cycles(struct nvme_controller *controller)
{
	const struct nvme_smart_log *log = (void *)controller->admin.page.start;
	uint64_t count = 0;

	if (nvme_get_log(controller, NVME_LOG_LID_SMART, sizeof(*log), NULL) == 0)
		memcpy(&count, log->power_cycles, sizeof(count));
	controller->info.power_cycles = count;
}

/* New firmware may change limits and features that the disks have already advertised. */
static bool is_same_drive(const struct nvme_id_ctrl *old, const struct nvme_id_ctrl *now)
{
	return !memcmp(old->sn, now->sn, sizeof(old->sn)) &&
	       !memcmp(old->mn, now->mn, sizeof(old->mn)) && old->mdts == now->mdts &&
	       old->vwc == now->vwc && !(old->sgls & ~now->sgls) && !(old->oncs & ~now->oncs);
}

static int identify(struct nvme_controller *controller, struct error *error)
{
	const struct nvme_id_ctrl *identity = (void *)controller->admin.page.start;
	int rc = nvme_identify(controller, NVME_IDENTIFY_CNS_CTRL, 0, error);

	if (rc)
		return rc;
	if (controller->queues && !is_same_drive(&controller->identity, identity))
		return fail(error, ESTALE,
			    "The drive's identity or limits have changed. Detach and attach it.");
	controller->identity = *identity;
	learn_identity(controller);
	learn_command_limits(controller);
	learn_power_cycles(controller);
	return 0;
}

/* ---- Queues ---- */

static int alloc_queue(struct nvme_controller *controller, unsigned index, struct error *error)
{
	struct nvme_queue *queue = controller->queues[index];
	int rc;

	queue->id = index + 1;
	queue->reactor = index;
	queue->name = controller->config.name;
	WITHOUT_CONTROL_LOCK(rc = nvme_alloc_rings(controller, &queue->rings, queue->id,
						   controller->info.queue_depth + 1, error)
					  ?: nvme_queue_init(queue, error));
	return rc;
}

static int alloc_queues(struct nvme_controller *controller, unsigned count, struct error *error)
{
	int rc = 0;

	controller->info.queue_depth =
		MIN(NVME_CAP_MQES(controller->capabilities), NVME_MAX_QUEUE_ENTRIES - 1);
	controller->queues = xalloc(count * sizeof(*controller->queues));
	for (unsigned i = 0; i < count && rc == 0; i++) {
		controller->queues[controller->info.queue_count++] =
			xalloc(sizeof(struct nvme_queue));
		rc = alloc_queue(controller, i, error);
	}
	return rc;
}

static int set_up_queues(struct nvme_controller *controller, struct error *error)
{
	unsigned count = MIN(reactor_count(), nvme_doorbell_pairs(controller) - 1);
	uint32_t granted;
	int rc;

	if (controller->config.max_queues)
		count = MIN(count, controller->config.max_queues);
	rc = nvme_set_feature(controller, NVME_FEAT_FID_NUM_QUEUES, (count - 1) << 16 | (count - 1),
			      error);
	if (rc)
		return rc;
	granted = controller->admin.answer.result;
	count = MIN(count, MIN(granted >> 16, granted & 0xffff) + 1);

	if (!controller->queues)
		rc = alloc_queues(controller, count, error);
	else if (count < controller->info.queue_count)
		rc = fail(error, ESTALE,
			  "The drive grants fewer queues than before. Detach and attach it.");
	for (unsigned i = 0; i < controller->info.queue_count && rc == 0; i++)
		rc = nvme_create_queue(controller, controller->queues[i], error);
	return rc;
}

/* ---- Life cycle ---- */

static int ask_for_events(struct nvme_controller *controller, struct error *error)
{
	uint32_t events = SMART_EVENTS | (controller->identity.oaes & NVME_CTRL_OAES_NA);

	/* A drive that rejects this can still serve. */
	if (nvme_set_feature(controller, NVME_FEAT_FID_ASYNC_EVENT, events, error) == -EIO)
		return -EIO;
	nvme_admin_request_event(&controller->admin);
	return 0;
}

int nvme_bring_up(struct nvme_controller *controller, struct error *error)
{
	int rc = nvme_enable(controller, error);

	if (rc == 0)
		rc = identify(controller, error);
	if (rc == 0)
		rc = set_up_queues(controller, error);
	/* Before the scan, so that no change can fall between the two. */
	if (rc == 0)
		rc = ask_for_events(controller, error);
	return rc ? rc : nvme_scan_namespaces(controller, error);
}

static int alloc_admin(struct nvme_controller *controller, struct error *error)
{
	int rc;

	WITHOUT_CONTROL_LOCK(
		rc = nvme_alloc_rings(controller, &controller->admin.rings, 0, ADMIN_ENTRIES, error)
			     ?: nvme_memory_alloc(&controller->admin.page, PAGE_BYTES, error));
	return rc;
}

/* Blocks. */
static void release_hardware(struct nvme_controller *controller)
{
	struct nvme_function *function = controller->function;

	function->ops->set_bus_master(function, false);
	for (unsigned i = 0; i < controller->info.queue_count; i++) {
		nvme_queue_free(controller->queues[i]);
		free(controller->queues[i]);
	}
	nvme_memory_free(&controller->admin.page);
	nvme_memory_free(&controller->admin.rings.memory);
	function->ops->close(function);
}

/* The drive must be halted, or never have been given an address in our memory. */
static void destroy(struct nvme_controller *controller)
{
	WITHOUT_CONTROL_LOCK(release_hardware(controller));
	nvme_free_namespaces(controller);
	free(controller->queues);
	free(controller);
}

static int start(struct nvme_controller *controller, struct error *error)
{
	int rc;

	nvme_halt(controller);
	rc = nvme_bring_up(controller, error);
	if (rc)
		return rc;
	controller->watch = periodic_start("nvme_watch", WATCH_PERIOD_MS, nvme_watch, controller);
	if (!controller->watch)
		return fail(error, EAGAIN, "Cannot start a thread to watch the drive.");
	for (unsigned i = 0; i < controller->info.queue_count; i++)
		nvme_queue_resume(controller->queues[i], NVME_BLAME_NONE);
	return 0;
}

struct nvme_controller *nvme_open(struct nvme_function *function,
				  const struct nvme_controller_config *config, struct error *error)
{
	struct nvme_controller *controller = xalloc(sizeof(*controller));

	controller->function = function;
	controller->config = *config;
	controller->quirks = nvme_quirks(function->vendor_id, function->device_id);
	controller->info.numa_node = function->numa_node;
	TAILQ_INIT(&controller->namespaces);

	if (nvme_read_capabilities(controller, error) == 0 && alloc_admin(controller, error) == 0) {
		if (start(controller, error) == 0)
			return controller;
		nvme_halt(controller);
	}
	destroy(controller);
	return NULL;
}

void nvme_close(struct nvme_controller *controller)
{
	periodic_stop(controller->watch);
	if (controller->info.state == NVME_RUNNING) {
		for (unsigned i = 0; i < controller->info.queue_count; i++) {
			nvme_queue_pause(controller->queues[i]);
			nvme_delete_queue(controller, controller->queues[i]);
		}
		if (!nvme_shut_down(controller))
			log_warning("%s: the drive did not confirm its shutdown",
				    controller->config.name);
		nvme_halt(controller);
	}
	destroy(controller);
}

int nvme_read_health(struct nvme_controller *controller, struct nvme_smart_log *log,
		     struct error *error)
{
	int rc;

	object_lock(&controller->lock);
	if (controller->info.state == NVME_RUNNING)
		rc = nvme_get_log(controller, NVME_LOG_LID_SMART, sizeof(*log), error);
	else
		rc = fail(error, EIO, "The drive has failed. Try bdev_nvme_reset_controller.");
	if (rc == 0)
		memcpy(log, controller->admin.page.start, sizeof(*log));
	object_unlock(&controller->lock);
	return rc;
}
