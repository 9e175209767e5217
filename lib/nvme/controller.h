/* What the parts of the driver share. Every function here is Control, and most wait. */
#pragma once

#include "queue.h"

enum nvme_quirk {
	NVME_QUIRK_DELAY_AFTER_FUNCTION_RESET = 1 << 0,
	NVME_QUIRK_DELAY_AFTER_DISABLE = 1 << 1,
	NVME_QUIRK_DELAY_AFTER_QUEUE_CREATION = 1 << 2,
	NVME_QUIRK_BROKEN_SGL = 1 << 3,
	NVME_QUIRK_BASIC_IDENTIFY = 1 << 4, /* only of the controller and of a namespace */
	NVME_QUIRK_VENDOR_STRIPE = 1 << 5,  /* the I/O boundary is in a vendor's byte */
	NVME_QUIRK_BROKEN_WRITE_ZEROES = 1 << 6,
	NVME_QUIRK_NO_DESCRIPTOR_LIST = 1 << 7,
	NVME_QUIRK_MEDIUM_PRIORITY = 1 << 8, /* it treats a queue with no priority as urgent */
};

unsigned nvme_quirks(uint16_t vendor_id, uint16_t device_id);

/* One command at a time, beside the standing request for events. */
struct nvme_admin {
	struct nvme_rings rings;
	struct nvme_memory page; /* the data of the last command */
	bool broken;		 /* a command is lost, so the page is not ours until a reset */
	uint16_t command_id;
	bool awaits_answer;
	struct nvme_completion answer;
	bool awaits_event, has_event;
	uint32_t event;
};

struct nvme_controller {
	struct nvme_function *function;
	struct nvme_controller_config config;
	struct nvme_controller_info info;
	uint64_t capabilities;
	uint64_t ready_timeout_ns;
	bool given_up; /* it was absent for a whole time-out, and has not answered since */
	unsigned quirks;
	struct nvme_id_ctrl identity;
	struct nvme_admin admin;
	struct nvme_queue **queues;
	TAILQ_HEAD(, nvme_namespace) namespaces;
	struct periodic *watch;
	struct object_lock lock;	  /* for the registers and the admin queue */
	unsigned resets_without_progress; /* in a row, with no completion in between */
};

/* ---- registers.c ---- */

#define NVME_ABSENT UINT32_MAX

uint32_t nvme_read_status(struct nvme_controller *controller);
void nvme_poll_kernel_request(struct nvme_controller *controller); /* sets `wanted_back` */

/* False if the registers stay out of reach for longer than a reset of the link can explain. */
bool nvme_await_presence(struct nvme_controller *controller);

int nvme_read_capabilities(struct nvme_controller *controller, struct error *error);
int nvme_alloc_rings(struct nvme_controller *controller, struct nvme_rings *rings, unsigned id,
		     uint32_t entries, struct error *error);
unsigned nvme_doorbell_pairs(const struct nvme_controller *controller);
int nvme_enable(struct nvme_controller *controller, struct error *error);

/* True if the drive confirms that its cache is on the medium. */
bool nvme_shut_down(struct nvme_controller *controller);

/* Returns only when the drive has forgotten its commands, or at least cannot reach memory. */
void nvme_halt(struct nvme_controller *controller);

/*
 * ---- admin.c ----
 * A command gives -ENXIO if its namespace is not active, -ENOTSUP if the drive does not have it,
 * -EAGAIN if the drive fails it in another way, and -EIO if the drive loses it.
 */

void nvme_admin_clear(struct nvme_admin *admin);
void nvme_admin_poll(struct nvme_admin *admin);
void nvme_admin_request_event(struct nvme_admin *admin);

/* The data is in the admin page. */
int nvme_identify(struct nvme_controller *controller, uint8_t what, uint32_t nsid,
		  struct error *error);
int nvme_get_log(struct nvme_controller *controller, uint8_t log, uint32_t bytes,
		 struct error *error);

/* The result is in the admin answer. */
int nvme_set_feature(struct nvme_controller *controller, uint8_t feature, uint32_t value,
		     struct error *error);
int nvme_create_queue(struct nvme_controller *controller, struct nvme_queue *queue,
		      struct error *error);
int nvme_delete_queue(struct nvme_controller *controller, const struct nvme_queue *queue);
int nvme_abort(struct nvme_controller *controller, uint16_t queue_id, uint16_t command_id);

/* ---- controller.c ---- */

bool nvme_has_modern_identify(const struct nvme_controller *controller);

/* From halted to ready for I/O, with the queues still paused. */
int nvme_bring_up(struct nvme_controller *controller, struct error *error);

/* ---- namespaces.c ---- */

int nvme_scan_namespaces(struct nvme_controller *controller, struct error *error);
void nvme_free_namespaces(struct nvme_controller *controller);

/* ---- watch.c ---- */

void nvme_watch(void *arg); /* a controller's periodic task */
