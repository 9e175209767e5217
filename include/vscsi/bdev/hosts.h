/*
 * Storage that keeps and enforces persistent reservations itself, and tells its users apart by host
 * identifier, as an NVMe namespace does. A request goes as the host that its flags name. Host 0 is
 * the daemon, which never registers.
 */
#pragma once

#include "vscsi/bdev.h"

#define BDEV_MAX_REGISTRANTS 128

/* Types are numbered as in SCSI, and 0 is none. */
struct bdev_reservation_report {
	uint32_t generation;
	uint8_t type;
	bool persists; /* through a power loss */
	unsigned count;
	struct bdev_registrant {
		uuid_t host_id;
		uint64_t key;
		bool holds;
	} registrants[BDEV_MAX_REGISTRANTS];
};

struct bdev_reservation_abilities {
	uint16_t types; /* a bit for each */
	bool can_persist;
};

enum bdev_reservation_action {
	BDEV_REGISTER,
	BDEV_REPLACE_KEY,
	BDEV_UNREGISTER,
	BDEV_RESERVE,
	BDEV_PREEMPT,
	BDEV_PREEMPT_AND_ABORT,
	BDEV_RELEASE,
	BDEV_CLEAR,
};

struct bdev_reservation_command {
	enum bdev_reservation_action action;
	uint8_t type;
	uint64_t key;	     /* the host's own */
	uint64_t action_key; /* the new one, or the one to preempt */
	bool persist;	     /* for the first three actions */
};

/* After any of these, the command has no further effect. */
enum bdev_reservation_result {
	BDEV_RESERVATION_DONE,
	BDEV_RESERVATION_CONFLICT,
	BDEV_RESERVATION_NOT_SENT,
	BDEV_RESERVATION_FAILED,     /* but it may have had some effect */
	BDEV_RESERVATION_UNANSWERED, /* the same */
};

/* What the storage has told a host. It tells it nothing while it is not connected. */
enum bdev_notice {
	BDEV_NOTICE_RELEASED = 1 << 0,
	BDEV_NOTICE_CLEARED = 1 << 1,
	BDEV_NOTICE_PREEMPTED = 1 << 2,
};

struct bdev_host_config {
	uuid_t id;
	const char *name; /* for messages */
	/* Control; must not wait. The host has been told of a change, or may have missed one. */
	void (*changed)(void *arg, unsigned notices);
	void *arg;
};

/* All Control. Only the device's writer may use them. */
struct bdev_host_ops {
	struct bdev_reservation_abilities (*abilities)(struct bdev *bdev);

	/* Returns the host's number, or -errno. It connects in the background. */
	int (*open)(struct bdev *bdev, const struct bdev_host_config *config, struct error *error);
	void (*close)(struct bdev *bdev, unsigned host); /* waits; it must have no request left */

	/*
	 * Both wait: for a connection, but only for `patience_ns`, and then for any command that an
	 * earlier daemon left unanswered. Without patience they wait for neither. A report that
	 * could not be asked for gives -EAGAIN. Only one send() may run at a time on a device.
	 */
	int (*report)(struct bdev *bdev, unsigned host, uint64_t patience_ns,
		      struct bdev_reservation_report *report, struct error *error);
	enum bdev_reservation_result (*send)(struct bdev *bdev, unsigned host, uint64_t patience_ns,
					     const struct bdev_reservation_command *command,
					     struct error *error);
};

/* From any thread. NULL unless the device is such storage. */
const struct bdev_host_ops *bdev_host_ops(const struct bdev *bdev);
