/* A controller on any transport. Every function here is Control, and most wait. */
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

/* The slots of the admin queue. */
enum {
	NVME_ADMIN_COMMAND,
	NVME_ADMIN_EVENT,
	NVME_ADMIN_KEEP_ALIVE,
	NVME_ADMIN_SLOTS,
};

#define NVME_FABRIC_ADMIN_BYTES (256 * KiB) /* of the admin buffer; on PCIe it is a page */

/* One command at a time, beside the standing request for events. */
struct nvme_admin {
	void *buffer; /* the data of the last command; the transport's */
	bool broken;  /* a command is lost, so the buffer is not ours until a reset */
	uint16_t command_id;
	bool awaits_answer;
	struct nvme_completion answer;
	bool awaits_event, has_event;
	uint32_t event;
};

struct nvme_transport {
	const char *noun; /* for the other side, in messages */
	bool is_fabric;

	/* Sends an admin command that reads `bytes` into the admin buffer. It does not wait. */
	void (*issue)(struct nvme_controller *controller, struct nvme_command command,
		      uint32_t bytes);
	/*
	 * Gives completions to nvme_admin_take(), until that has the answer or the queue is broken.
	 */
	void (*await_answer)(struct nvme_controller *controller);

	/* Checks the new `identity`, and adds the transport's own limits to `info`. */
	int (*learn_limits)(struct nvme_controller *controller, struct error *error);
	/* `cause` is a clause, such as "the drive does not answer". */
	void (*recover)(struct nvme_controller *controller, enum nvme_blame blame,
			const char *cause);
	int (*reset)(struct nvme_controller *controller, struct error *error); /* optional */
	void (*close)(struct nvme_controller *controller);
};

/* A transport embeds this. */
struct nvme_controller {
	const struct nvme_transport *transport;
	struct nvme_controller_config config;
	struct nvme_controller_info info;
	unsigned quirks;
	struct nvme_id_ctrl identity;
	struct nvme_admin admin;
	struct nvme_queue **queues;
	TAILQ_HEAD(, nvme_namespace) namespaces;
	struct periodic *watch;
	struct object_lock lock; /* for the registers and the admin queue */
};

/*
 * ---- admin.c ----
 * A command gives -ENXIO if its namespace is not active, -ENOTSUP if the drive does not have it,
 * -EAGAIN if the drive fails it in another way, and -EIO if the drive loses it.
 */

void nvme_admin_clear(struct nvme_admin *admin);
void nvme_admin_take(struct nvme_admin *admin, const struct nvme_completion *completion);
void nvme_admin_request_event(struct nvme_controller *controller);

/* For a command with no data. The result is in the admin answer. */
int nvme_admin_run(struct nvme_controller *controller, const char *name,
		   struct nvme_command command, struct error *error);
int nvme_set_feature(struct nvme_controller *controller, uint8_t feature, uint32_t value,
		     struct error *error);
int nvme_abort(struct nvme_controller *controller, uint32_t ids); /* as a queue's `overdue` */

/* The data is in the admin buffer. */
int nvme_identify(struct nvme_controller *controller, uint8_t what, uint32_t nsid,
		  struct error *error);
int nvme_get_log(struct nvme_controller *controller, uint8_t log, uint32_t offset, uint32_t bytes,
		 struct error *error);

/* ---- controller.c ---- */

void nvme_controller_init(struct nvme_controller *controller,
			  const struct nvme_transport *transport,
			  const struct nvme_controller_config *config);
void nvme_announce_change(struct nvme_controller *controller);
void nvme_enter_state(struct nvme_controller *controller, enum nvme_state state);

bool nvme_has_modern_identify(const struct nvme_controller *controller);
int nvme_identify_controller(struct nvme_controller *controller, struct error *error);
void nvme_learn_command_limits(struct nvme_controller *controller);

/* Asks for `count`, or the user's limit. Returns how many it may have, or -errno. */
int nvme_request_queues(struct nvme_controller *controller, unsigned count, struct error *error);

/* ---- namespaces.c ---- */

int nvme_scan_namespaces(struct nvme_controller *controller, struct error *error);
void nvme_free_namespaces(struct nvme_controller *controller);

/* ---- ana.c. These do nothing unless the controller reports ANA. ---- */

int nvme_read_ana_log(struct nvme_controller *controller, struct error *error);
bool nvme_is_in_ana_transition(const struct nvme_controller *controller);
void nvme_follow_ana_change(struct nvme_controller *controller); /* may call `recover` */

/* ---- watch.c ---- */

/* Call it before a scan of the namespaces, so that no change can fall between the two. */
int nvme_ask_for_events(struct nvme_controller *controller, struct error *error);

/* For a transport's watch, which holds the lock. Both may call `recover`. */
void nvme_check_events(struct nvme_controller *controller);
void nvme_check_queues(struct nvme_controller *controller);

int nvme_start_watch(struct nvme_controller *controller, unsigned period_ms, void (*watch)(void *),
		     struct error *error);
