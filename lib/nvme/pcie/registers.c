/* Starting and stopping a controller through its registers. */
#include "pcie.h"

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

static uint32_t get(struct nvme_pcie *pcie, unsigned offset)
{
	return pcie->function->ops->read(pcie->function, offset);
}

static void put(struct nvme_pcie *pcie, unsigned offset, uint32_t value)
{
	pcie->function->ops->write(pcie->function, offset, value);
}

static void put64(struct nvme_pcie *pcie, unsigned offset, uint64_t value)
{
	put(pcie, offset, value);
	put(pcie, offset + 4, value >> 32);
}

static bool set_bus_master(struct nvme_pcie *pcie, bool on)
{
	bool done;

	WITHOUT_CONTROL_LOCK(done = pcie->function->ops->set_bus_master(pcie->function, on));
	return done;
}

uint32_t nvme_read_status(struct nvme_pcie *pcie)
{
	return get(pcie, NVME_REG_CSTS);
}

void nvme_poll_kernel_request(struct nvme_pcie *pcie)
{
	struct nvme_function *function = pcie->function;

	if (pcie->controller.info.wanted_back || !function->ops->is_wanted_back(function))
		return;
	log_error("%s: the kernel wants the drive back, as it is being removed from the bus or "
		  "unbound, so its disks go away",
		  pcie->controller.config.name);
	pcie->controller.info.wanted_back = true;
	nvme_announce_change(&pcie->controller);
}

bool nvme_await_presence(struct nvme_pcie *pcie)
{
	uint64_t deadline_ns = monotonic_ns() + pcie->ready_timeout_ns;

	for (unsigned round = 0; nvme_read_status(pcie) == NVME_ABSENT; control_pause(&round)) {
		if (pcie->given_up)
			return false;
		nvme_poll_kernel_request(pcie);
		pcie->given_up = pcie->controller.info.wanted_back || monotonic_ns() > deadline_ns;
		WITHOUT_CONTROL_LOCK(pcie->function->ops->enable_memory(pcie->function));
	}
	pcie->given_up = false;
	return true;
}

/* False on a time-out, on removal, or when a `fatal` bit is set. */
static bool await_status(struct nvme_pcie *pcie, uint32_t mask, uint32_t wanted, uint32_t fatal,
			 uint64_t timeout_ns)
{
	uint64_t deadline_ns = monotonic_ns() + timeout_ns;

	for (unsigned round = 0;; control_pause(&round)) {
		bool late = monotonic_ns() > deadline_ns;
		uint32_t status = nvme_read_status(pcie);

		if (status == NVME_ABSENT && nvme_await_presence(pcie))
			status = nvme_read_status(pcie);
		if (status == NVME_ABSENT || status & fatal)
			return false;
		if ((status & mask) == wanted)
			return true;
		if (late)
			return false;
	}
}

static size_t doorbell_stride_bytes(const struct nvme_pcie *pcie)
{
	return 4 << NVME_CAP_DSTRD(pcie->capabilities);
}

unsigned nvme_doorbell_pairs(const struct nvme_pcie *pcie)
{
	size_t bytes = MAX(pcie->function->bar_bytes, NVME_DOORBELLS) - NVME_DOORBELLS;

	return bytes / (2 * doorbell_stride_bytes(pcie));
}

int nvme_alloc_rings(struct nvme_pcie *pcie, struct nvme_rings *rings, unsigned id,
		     uint32_t entries, struct error *error)
{
	size_t stride_bytes = doorbell_stride_bytes(pcie);
	uint8_t *doorbells = pcie->function->bar + NVME_DOORBELLS + 2 * id * stride_bytes;

	return nvme_rings_alloc(rings, entries, doorbells, stride_bytes, error);
}

static uint64_t get64(struct nvme_pcie *pcie, unsigned offset)
{
	uint64_t low = get(pcie, offset);

	return (uint64_t)get(pcie, offset + 4) << 32 | low;
}

/* CRTO should never be the shorter of the two, but on some drives it is. */
static void learn_ready_timeout(struct nvme_pcie *pcie)
{
	uint64_t capabilities = get64(pcie, NVME_REG_CAP);
	uint32_t timeouts = NVME_CAP_CRMS(capabilities) & HAS_CRTO ? get(pcie, NVME_REG_CRTO) : 0;
	uint64_t units = MAX(NVME_CAP_TO(capabilities), NVME_CRTO_CRWMT(timeouts));

	if (capabilities != UINT64_MAX && timeouts != NVME_ABSENT)
		pcie->ready_timeout_ns = (units + 1) * READY_UNIT_NS;
}

int nvme_read_capabilities(struct nvme_pcie *pcie, struct error *error)
{
	uint64_t capabilities;

	/* Opening a function resets it. */
	if (pcie->controller.quirks & NVME_QUIRK_DELAY_AFTER_FUNCTION_RESET)
		control_sleep_ms(AFTER_FUNCTION_RESET_MS);
	pcie->capabilities = capabilities = get64(pcie, NVME_REG_CAP);
	learn_ready_timeout(pcie);
	pcie->controller.info.version = get(pcie, NVME_REG_VS);

	if (capabilities == UINT64_MAX)
		return fail(error, ENODEV, "The drive does not answer. Check that it is in place.");
	/* Some drives name no command set at all. */
	if (NVME_CAP_CSS(capabilities) && !(NVME_CAP_CSS(capabilities) & NVME_CAP_CSS_NVM))
		return fail(error, ENOTSUP, "The drive lacks the NVM command set.");
	if (NVME_CAP_MPSMIN(capabilities))
		return fail(error, ENOTSUP,
			    "The drive needs memory pages of %u KiB, and guests have 4 KiB.",
			    4U << NVME_CAP_MPSMIN(capabilities));
	if (NVME_CAP_MQES(capabilities) == 0 || nvme_doorbell_pairs(pcie) < 2)
		return fail(error, ENOTSUP, "The drive has no room for an I/O queue.");
	return 0;
}

static bool disable(struct nvme_pcie *pcie)
{
	uint32_t configuration = nvme_await_presence(pcie) ? get(pcie, NVME_REG_CC) : NVME_ABSENT;

	if (configuration == NVME_ABSENT)
		return false;
	/* Clearing the bit while the drive is still starting has undefined results. */
	if (configuration & ENABLE)
		await_status(pcie, READY, READY, FATAL, pcie->ready_timeout_ns);
	put(pcie, NVME_REG_CC, configuration & ~(ENABLE | NVME_SET(NVME_CC_SHN_MASK, CC_SHN)));
	if (pcie->controller.quirks & NVME_QUIRK_DELAY_AFTER_DISABLE)
		control_sleep_ms(AFTER_DISABLE_MS);
	return await_status(pcie, READY | FATAL, 0, 0, pcie->ready_timeout_ns);
}

static bool reset_function(struct nvme_pcie *pcie)
{
	bool done;

	WITHOUT_CONTROL_LOCK(done = pcie->function->ops->reset(pcie->function));
	if (done && pcie->controller.quirks & NVME_QUIRK_DELAY_AFTER_FUNCTION_RESET)
		control_sleep_ms(AFTER_FUNCTION_RESET_MS);
	return done;
}

void nvme_halt(struct nvme_pcie *pcie)
{
	while (!disable(pcie)) {
		bool cut_off = set_bus_master(pcie, false);

		if (reset_function(pcie) || cut_off)
			return;
		log_error("%s: the drive cannot be stopped, so its requests must keep waiting",
			  pcie->controller.config.name);
		control_sleep_ms(BETWEEN_HALTS_MS);
	}
}

int nvme_enable(struct nvme_pcie *pcie, struct error *error)
{
	const struct nvme_rings *rings = &pcie->admin_rings;
	uint32_t configuration =
		NVME_SET(NVME_LOG2_SQE_BYTES, CC_IOSQES) | NVME_SET(NVME_LOG2_CQE_BYTES, CC_IOCQES);

	/* If only its DMA was disabled, the drive still has its old commands. Keep DMA disabled. */
	if (nvme_read_status(pcie) & (READY | FATAL) || get(pcie, NVME_REG_CC) & ENABLE)
		return fail(error, EIO, "The drive does not obey a reset. Cycle its power.");
	if (!set_bus_master(pcie, true))
		return fail(error, EIO, "The drive cannot be allowed to reach memory.");

	nvme_rings_clear(&pcie->admin_rings);
	nvme_admin_clear(&pcie->controller.admin);
	put(pcie, NVME_REG_AQA, (rings->entries - 1) << 16 | (rings->entries - 1));
	put64(pcie, NVME_REG_ASQ, rings->sq_iova);
	put64(pcie, NVME_REG_ACQ, rings->cq_iova);
	put(pcie, NVME_REG_CC, configuration);
	learn_ready_timeout(pcie); /* it may depend on that configuration */
	put(pcie, NVME_REG_CC, configuration | ENABLE);
	if (!await_status(pcie, READY, READY, FATAL, pcie->ready_timeout_ns))
		return fail(error, EIO,
			    "The drive did not become ready (its status is %#x). Cycle its power.",
			    nvme_read_status(pcie));
	/* The admin queue cannot be made without an interrupt. */
	put(pcie, NVME_REG_INTMS, UINT32_MAX);
	return 0;
}

bool nvme_shut_down(struct nvme_pcie *pcie)
{
	uint64_t timeout_ns = MAX(pcie->controller.identity.rtd3e * NS_PER_US,
				  MIN(SHUTDOWN_NS, nvme_policy.admin_timeout_ns));

	if (!nvme_await_presence(pcie) || (nvme_read_status(pcie) & (READY | FATAL)) != READY)
		return false;
	put(pcie, NVME_REG_CC, get(pcie, NVME_REG_CC) | NVME_SET(NVME_CC_SHN_NORMAL, CC_SHN));
	return await_status(pcie, SHUTDOWN, SHUTDOWN_DONE, FATAL, timeout_ns);
}
