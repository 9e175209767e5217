/* What a controller can do, and the calls that are the same on any transport. */
#include "controller.h"

#include <string.h>

#define VERSION_1_1	  0x10100
#define MAX_SIZE_EXPONENT 19 /* in pages: 2 GiB */

void nvme_controller_init(struct nvme_controller *controller,
			  const struct nvme_transport *transport,
			  const struct nvme_controller_config *config)
{
	controller->transport = transport;
	controller->config = *config;
	TAILQ_INIT(&controller->namespaces);
}

void nvme_announce_change(struct nvme_controller *controller)
{
	WITHOUT_WAITING(controller->config.changed(controller->config.arg));
}

void nvme_enter_state(struct nvme_controller *controller, enum nvme_state state)
{
	controller->info.state = state;
	nvme_announce_change(controller);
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

	copy_text(info->model, identity->mn, sizeof(identity->mn));
	copy_text(info->serial, identity->sn, sizeof(identity->sn));
	copy_text(info->firmware, identity->fr, sizeof(identity->fr));
	info->vendor_id = identity->vid;
	info->controller_id = identity->cntlid;
	info->write_cache = identity->vwc & NVME_CTRL_VWC_PRESENT;
	info->can_deallocate = identity->oncs & NVME_CTRL_ONCS_DSM;
	info->max_transfer_bytes = limit_bytes(identity->mdts);
	info->max_deallocate_blocks = UINT32_MAX;
	/* The transfer limit should not apply to zeroing, but on some drives it does. */
	if (identity->oncs & NVME_CTRL_ONCS_WRITE_ZEROES &&
	    !(controller->quirks & NVME_QUIRK_BROKEN_WRITE_ZEROES))
		info->max_zero_bytes = limit_bytes(identity->mdts);
}

/* Only newer drives have these. */
void nvme_learn_command_limits(struct nvme_controller *controller)
{
	const struct nvme_id_ctrl_nvm *limits = controller->admin.buffer;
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

/* New firmware may change limits and features that the disks have already advertised. */
static bool is_same_drive(const struct nvme_id_ctrl *old, const struct nvme_id_ctrl *now)
{
	return !memcmp(old->sn, now->sn, sizeof(old->sn)) &&
	       !memcmp(old->mn, now->mn, sizeof(old->mn)) && old->mdts == now->mdts &&
	       old->vwc == now->vwc && !(old->sgls & ~now->sgls) && !(old->oncs & ~now->oncs);
}

int nvme_identify_controller(struct nvme_controller *controller, struct error *error)
{
	const struct nvme_id_ctrl *identity = controller->admin.buffer;
	int rc = nvme_identify(controller, NVME_IDENTIFY_CNS_CTRL, 0, error);

	if (rc)
		return rc;
	if (controller->queues && !is_same_drive(&controller->identity, identity))
		return fail(error, ESTALE,
			    "The drive's identity or limits have changed. Detach and attach it.");
	controller->identity = *identity;
	learn_identity(controller);
	return controller->transport->learn_limits(controller, error);
}

int nvme_request_queues(struct nvme_controller *controller, unsigned count, struct error *error)
{
	uint32_t granted;
	int rc;

	if (controller->config.max_queues)
		count = MIN(count, controller->config.max_queues);
	rc = nvme_set_feature(controller, NVME_FEAT_FID_NUM_QUEUES, (count - 1) << 16 | (count - 1),
			      error);
	if (rc)
		return rc;
	granted = controller->admin.answer.result;
	return MIN(count, MIN(granted >> 16, granted & 0xffff) + 1);
}

/* ---- For the user ---- */

const struct nvme_controller_info *nvme_info(const struct nvme_controller *controller)
{
	return &controller->info;
}

int nvme_reset(struct nvme_controller *controller, struct error *error)
{
	if (!controller->transport->reset)
		return fail(error, ENOTSUP, "A controller on a fabric is replaced, and not reset.");
	return controller->transport->reset(controller, error);
}

void nvme_close(struct nvme_controller *controller)
{
	controller->transport->close(controller);
}

int nvme_read_health(struct nvme_controller *controller, struct nvme_smart_log *log,
		     struct error *error)
{
	int rc;

	object_lock(&controller->lock);
	if (controller->info.state == NVME_RUNNING)
		rc = nvme_get_log(controller, NVME_LOG_LID_SMART, 0, sizeof(*log), error);
	else
		rc = fail(error, EIO, "The %s has failed. Try bdev_nvme_reset_controller.",
			  controller->transport->noun);
	if (rc == 0)
		memcpy(log, controller->admin.buffer, sizeof(*log));
	object_unlock(&controller->lock);
	return rc;
}
