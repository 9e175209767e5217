/* A controller on PCIe. Every function here is Control, and most wait. */
#pragma once

#include "nvme/controller.h"
#include "queue_pair.h"

struct nvme_pcie {
	struct nvme_controller controller;
	struct nvme_function *function;
	uint64_t capabilities;
	uint64_t ready_timeout_ns;
	bool given_up; /* it was absent for a whole time-out, and has not answered since */
	struct nvme_rings admin_rings;
	struct nvme_memory admin_page;
	unsigned resets_without_progress; /* in a row, with no completion in between */
};

static inline struct nvme_pcie *nvme_pcie_of(struct nvme_controller *controller)
{
	return container_of(controller, struct nvme_pcie, controller);
}

unsigned nvme_quirks(uint16_t vendor_id, uint16_t device_id);

/* ---- registers.c ---- */

#define NVME_ABSENT UINT32_MAX

uint32_t nvme_read_status(struct nvme_pcie *pcie);
void nvme_poll_kernel_request(struct nvme_pcie *pcie); /* sets `wanted_back` */

/* False if the registers stay out of reach for longer than a reset of the link can explain. */
bool nvme_await_presence(struct nvme_pcie *pcie);

int nvme_read_capabilities(struct nvme_pcie *pcie, struct error *error);
int nvme_alloc_rings(struct nvme_pcie *pcie, struct nvme_rings *rings, unsigned id,
		     uint32_t entries, struct error *error);
unsigned nvme_doorbell_pairs(const struct nvme_pcie *pcie);
int nvme_enable(struct nvme_pcie *pcie, struct error *error);

/* True if the drive confirms that its cache is on the medium. */
bool nvme_shut_down(struct nvme_pcie *pcie);

/* Returns only when the drive has forgotten its commands, or at least cannot reach memory. */
void nvme_halt(struct nvme_pcie *pcie);

/* ---- admin_queue.c ---- */

void nvme_pcie_issue(struct nvme_controller *controller, struct nvme_command command,
		     uint32_t bytes);
void nvme_pcie_await_answer(struct nvme_controller *controller);
void nvme_pcie_poll_admin(struct nvme_pcie *pcie);

int nvme_create_queue(struct nvme_controller *controller, struct nvme_queue *queue,
		      struct error *error);
int nvme_delete_queue(struct nvme_controller *controller, const struct nvme_queue *queue);

/* ---- drive.c ---- */

/* From halted to ready for I/O, with the queues still paused. */
int nvme_bring_up(struct nvme_pcie *pcie, struct error *error);

/* ---- reset.c ---- */

int nvme_pcie_reset(struct nvme_controller *controller, struct error *error);
void nvme_pcie_recover(struct nvme_controller *controller, enum nvme_blame blame,
		       const char *cause);
void nvme_pcie_watch(void *arg); /* a drive's periodic task */
