/* Starting and stopping a controller through its registers. */
#include "controller.h"

#define READY	      BIT(NVME_CSTS_RDY_SHIFT)
#define FATAL	      BIT(NVME_CSTS_CFS_SHIFT)
#define SHUTDOWN      NVME_SET(NVME_CSTS_SHST_MASK, CSTS_SHST)
#define SHUTDOWN_DONE NVME_SET(NVME_CSTS_SHST_CMPLT, CSTS_SHST)
#define ENABLE	      BIT(NVME_CC_EN_SHIFT)

#define HAS_CRTO 1 /* in CAP.CRMS */

#define READY_UNIT_NS		(500 * NS_PER_MS)
#define SHUTDOWN_NS		(10 * NS_PER_S)
#define AFTER_DISABLE_MS	2500
#define AFTER_FUNCTION_RESET_MS 2000
#define BETWEEN_HALTS_MS	1000

static uint32_t get(struct nvme_controller *controller, unsigned offset)
{
	return controller->function->ops->read(controller->function, offset);
}

static void put(struct nvme_controller *controller, unsigned offset, uint32_t value)
{
	controller->function->ops->write(controller->function, offset, value);
}

static void put64(struct nvme_controller *controller, unsigned offset, uint64_t value)
{
	put(controller, offset, value);
	put(controller, offset + 4, value >> 32);
}

static bool set_bus_master(struct nvme_controller *controller, bool on)
{
	bool done;

	WITHOUT_CONTROL_LOCK(
		done = controller->function->ops->set_bus_master(controller->function, on));
	return done;
}

uint32_t nvme_read_status(struct nvme_controller *controller)
{
	return get(controller, NVME_REG_CSTS);
}

void nvme_poll_kernel_request(struct nvme_controller *controller)
{
	struct nvme_function *function = controller->function;

	if (controller->info.wanted_back || !function->ops->is_wanted_back(function))
		return;
	log_error("%s: the kernel wants the drive back, as it is being removed from the bus or "
		  "unbound, so its disks go away",
		  controller->config.name);
	controller->info.wanted_back = true;
	WITHOUT_WAITING(controller->config.changed(controller->config.arg));
}

bool nvme_await_presence(struct nvme_controller *controller)
{
	uint64_t deadline_ns = monotonic_ns() + controller->ready_timeout_ns;

	for (unsigned round = 0; nvme_read_status(controller) == NVME_ABSENT;
	     control_pause(&round)) {
		if (controller->given_up)
			return false;
		nvme_poll_kernel_request(controller);
		controller->given_up = controller->info.wanted_back || monotonic_ns() > deadline_ns;
		WITHOUT_CONTROL_LOCK(
			controller->function->ops->enable_memory(controller->function));
	}
	controller->given_up = false;
	return true;
}

/* False on a time-out, on removal, or when a `fatal` bit is set. */
static bool await_status(struct nvme_controller *controller, uint32_t mask, uint32_t wanted,
			 uint32_t fatal, uint64_t timeout_ns)
{
	uint64_t deadline_ns = monotonic_ns() + timeout_ns;

	for (unsigned round = 0;; control_pause(&round)) {
		bool late = monotonic_ns() > deadline_ns;
		uint32_t status = nvme_read_status(controller);

		if (status == NVME_ABSENT && nvme_await_presence(controller))
			status = nvme_read_status(controller);
		if (status == NVME_ABSENT || status & fatal)
			return false;
		if ((status & mask) == wanted)
			return true;
		if (late)
			return false;
	}
}

static size_t doorbell_stride_bytes(const struct nvme_controller *controller)
{
	return 4 << NVME_CAP_DSTRD(controller->capabilities);
}

unsigned nvme_doorbell_pairs(const struct nvme_controller *controller)
{
	size_t bytes = MAX(controller->function->bar_bytes, NVME_DOORBELLS) - NVME_DOORBELLS;

	return bytes / (2 * doorbell_stride_bytes(controller));
}

int nvme_alloc_rings(struct nvme_controller *controller, struct nvme_rings *rings, unsigned id,
		     uint32_t entries, struct error *error)
{
	size_t stride_bytes = doorbell_stride_bytes(controller);
	uint8_t *doorbells = controller->function->bar + NVME_DOORBELLS + 2 * id * stride_bytes;

	return nvme_rings_alloc(rings, entries, doorbells, stride_bytes, error);
}

static uint64_t get64(struct nvme_controller *controller, unsigned offset)
{
	uint64_t low = get(controller, offset);

	return (uint64_t)get(controller, offset + 4) << 32 | low;
}

/* CRTO should never be the shorter of the two, but on some drives it is. */
static void learn_ready_timeout(struct nvme_controller *controller)
{
	uint64_t capabilities = get64(controller, NVME_REG_CAP);
	uint32_t timeouts =
		NVME_CAP_CRMS(capabilities) & HAS_CRTO ? get(controller, NVME_REG_CRTO) : 0;
	uint64_t units = MAX(NVME_CAP_TO(capabilities), NVME_CRTO_CRWMT(timeouts));

	if (capabilities != UINT64_MAX && timeouts != NVME_ABSENT)
		controller->ready_timeout_ns = (units + 1) * READY_UNIT_NS;
}

int nvme_read_capabilities(struct nvme_controller *controller, struct error *error)
{
	uint64_t capabilities;

	/* Opening a function resets it. */
	if (controller->quirks & NVME_QUIRK_DELAY_AFTER_FUNCTION_RESET)
		control_sleep_ms(AFTER_FUNCTION_RESET_MS);
	controller->capabilities = capabilities = get64(controller, NVME_REG_CAP);
	learn_ready_timeout(controller);
	controller->info.version = get(controller, NVME_REG_VS);

	if (capabilities == UINT64_MAX)
		return fail(error, ENODEV, "The drive does not answer. Check that it is in place.");
	/* Some drives name no command set at all. */
	if (NVME_CAP_CSS(capabilities) && !(NVME_CAP_CSS(capabilities) & NVME_CAP_CSS_NVM))
		return fail(error, ENOTSUP, "The drive lacks the NVM command set.");
	if (NVME_CAP_MPSMIN(capabilities))
		return fail(error, ENOTSUP,
			    "The drive needs memory pages of %u KiB, and guests have 4 KiB.",
			    4U << NVME_CAP_MPSMIN(capabilities));
	if (NVME_CAP_MQES(capabilities) == 0 || nvme_doorbell_pairs(controller) < 2)
		return fail(error, ENOTSUP, "The drive has no room for an I/O queue.");
	return 0;
}

static bool disable(struct nvme_controller *controller)
{
	uint32_t configuration =
		nvme_await_presence(controller) ? get(controller, NVME_REG_CC) : NVME_ABSENT;

	if (configuration == NVME_ABSENT)
		return false;
	/* Clearing the bit while the drive is still starting has undefined results. */
	if (configuration & ENABLE)
		await_status(controller, READY, READY, FATAL, controller->ready_timeout_ns);
	put(controller, NVME_REG_CC,
	    configuration & ~(ENABLE | NVME_SET(NVME_CC_SHN_MASK, CC_SHN)));
	if (controller->quirks & NVME_QUIRK_DELAY_AFTER_DISABLE)
		control_sleep_ms(AFTER_DISABLE_MS);
	return await_status(controller, READY | FATAL, 0, 0, controller->ready_timeout_ns);
}

static bool reset_function(struct nvme_controller *controller)
{
	bool done;

	WITHOUT_CONTROL_LOCK(done = controller->function->ops->reset(controller->function));
	if (done && controller->quirks & NVME_QUIRK_DELAY_AFTER_FUNCTION_RESET)
		control_sleep_ms(AFTER_FUNCTION_RESET_MS);
	return done;
}

void nvme_halt(struct nvme_controller *controller)
{
	while (!disable(controller)) {
		bool cut_off = set_bus_master(controller, false);

		if (reset_function(controller) || cut_off)
			return;
		log_error("%s: the drive cannot be stopped, so its requests must keep waiting",
			  controller->config.name);
		control_sleep_ms(BETWEEN_HALTS_MS);
	}
}

int nvme_enable(struct nvme_controller *controller, struct error *error)
{
	const struct nvme_rings *rings = &controller->admin.rings;
	uint32_t configuration =
		NVME_SET(NVME_LOG2_SQE_BYTES, CC_IOSQES) | NVME_SET(NVME_LOG2_CQE_BYTES, CC_IOCQES);

	/* If only its DMA was disabled, the drive still has its old commands. Keep DMA disabled. */
	if (nvme_read_status(controller) & (READY | FATAL) || get(controller, NVME_REG_CC) & ENABLE)
		return fail(error, EIO, "The drive does not obey a reset. Cycle its power.");
	if (!set_bus_master(controller, true))
		return fail(error, EIO, "The drive cannot be allowed to reach memory.");

	nvme_admin_clear(&controller->admin);
	put(controller, NVME_REG_AQA, (rings->entries - 1) << 16 | (rings->entries - 1));
	put64(controller, NVME_REG_ASQ, rings->sq_iova);
	put64(controller, NVME_REG_ACQ, rings->cq_iova);
	put(controller, NVME_REG_CC, configuration);
	learn_ready_timeout(controller); /* it may depend on that configuration */
	put(controller, NVME_REG_CC, configuration | ENABLE);
	if (!await_status(controller, READY, READY, FATAL, controller->ready_timeout_ns))
		return fail(error, EIO,
			    "The drive did not become ready (its status is %#x). Cycle its power.",
			    nvme_read_status(controller));
	/* The admin queue cannot be made without an interrupt. */
	put(controller, NVME_REG_INTMS, UINT32_MAX);
	return 0;
}

bool nvme_shut_down(struct nvme_controller *controller)
{
	uint64_t timeout_ns = MAX(controller->identity.rtd3e * NS_PER_US,
				  MIN(SHUTDOWN_NS, nvme_policy.admin_timeout_ns));

	if (!nvme_await_presence(controller) ||
	    (nvme_read_status(controller) & (READY | FATAL)) != READY)
		return false;
	put(controller, NVME_REG_CC,
	    get(controller, NVME_REG_CC) | NVME_SET(NVME_CC_SHN_NORMAL, CC_SHN));
	return await_status(controller, SHUTDOWN, SHUTDOWN_DONE, FATAL, timeout_ns);
}
