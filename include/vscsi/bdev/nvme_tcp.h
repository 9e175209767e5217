/*
 * NVMe subsystems over TCP, each with one or more paths. Namespaces come and go by themselves, as
 * <name>n<nsid>. Every call is Control.
 */
#pragma once

#include "vscsi/bdev.h"
#include "vscsi/nvme.h"
#include "vscsi/secret.h"

#define BDEV_NVME_MAX_PATHS 16

/* Among the paths in the best ANA state. */
enum bdev_nvme_selector {
	BDEV_NVME_ACTIVE_PASSIVE,
	BDEV_NVME_ROUND_ROBIN,
	BDEV_NVME_QUEUE_DEPTH,
};

struct bdev_nvme_policy {
	enum bdev_nvme_selector selector;
	uint32_t min_io; /* requests in a row on one path; 1 except for round robin */
};

/* ---- Subsystems ---- */

struct bdev_nvme_subsystem_config {
	const char *name, *nqn;
	struct bdev_nvme_policy policy; /* of each new disk */
	unsigned max_disks;		/* 0: no limit */
	bool identify_by_serial;
	bool write_back; /* writes go without FUA */
	bool exclusive;	 /* no other daemon or host uses it */
	bool no_failback;
};

struct bdev_nvme_subsystem {
	struct bdev_nvme_subsystem_config config;
	struct bdev_nvme_path *paths[BDEV_NVME_MAX_PATHS + 1]; /* in order; NULL after the last */
	struct refcount refs;				       /* detaching waits for these */
};

/* It has no path yet. */
struct bdev_nvme_subsystem *
bdev_nvme_create_subsystem(const struct bdev_nvme_subsystem_config *config, struct error *error);
struct bdev_nvme_subsystem *bdev_nvme_find_subsystem(const char *name);
struct bdev_nvme_subsystem *bdev_nvme_next_subsystem(struct bdev_nvme_subsystem *previous);

/* Offers refused namespaces again. */
void bdev_nvme_rescan_subsystem(struct bdev_nvme_subsystem *subsystem);

/* Why a disk may be missing. Empty if every path is up, and nothing is refused. */
struct error bdev_nvme_explain_absence(struct bdev_nvme_subsystem *subsystem);

/* Both wait, and are false if a last flush failed. */
bool bdev_nvme_detach_subsystem(struct bdev_nvme_subsystem *subsystem);
bool bdev_nvme_detach_subsystems(void);

/* At exit. No path connects from now on, and so no request waits long for one. */
void bdev_nvme_stop_connecting(void);

/* ---- Paths ---- */

struct bdev_nvme_path_config {
	struct nvme_tcp_config tcp; /* but for its secrets and `cancelled` */
	unsigned max_queues;
	uint32_t reconnect_delay_s;
	uint32_t fast_fail_s;	 /* requests wait this long for a path; 0: for ever */
	uint32_t loss_timeout_s; /* disks are kept this long without it; 0: for ever */

	/* Names, or NULL. Each connection reads them anew. */
	const char *host_key, *controller_key;
	struct secret *(*read_key)(const char *name, struct error *error); /* waits */
};

struct bdev_nvme_path {
	struct bdev_nvme_path_config config;
	struct nvme_controller *controller; /* NULL while it is down */
	struct error trouble;		    /* why it is down */
	uint16_t controller_id;		    /* its last */
	uint64_t attempts, disconnections;
};

/* It connects in the background, and again whenever it has failed. */
struct bdev_nvme_path *bdev_nvme_add_path(struct bdev_nvme_subsystem *subsystem,
					  const struct bdev_nvme_path_config *config,
					  struct error *error);

/* Waits for its next attempt. Fails unless that connects, and leads to the subsystem's disks. */
int bdev_nvme_await_path(struct bdev_nvme_path *path, struct error *error);

/* Waits until there is a disk, or every path has been tried once. */
void bdev_nvme_await_disks(struct bdev_nvme_subsystem *subsystem);

/* These wait. */
void bdev_nvme_remove_path(struct bdev_nvme_path *path);
int bdev_nvme_reconnect_path(struct bdev_nvme_path *path, struct error *error);
int bdev_nvme_read_path_health(struct bdev_nvme_path *path, struct nvme_smart_log *log,
			       struct nvme_controller_info *info, struct error *error);

bool bdev_nvme_path_is_lost(const struct bdev_nvme_path *path); /* past its `loss_timeout_s` */

/* ---- Disks ---- */

struct bdev *bdev_nvme_next_disk(struct bdev_nvme_subsystem *subsystem, struct bdev *previous);
struct bdev_nvme_subsystem *bdev_nvme_subsystem_of(struct bdev *bdev); /* NULL for other devices */

/* A path as one disk sees it. */
struct bdev_nvme_io_path {
	const struct nvme_namespace *ns; /* NULL unless the path is up, and lists its ID */
	bool accessible;
	bool current;	     /* new requests use it */
	const char *refusal; /* why that namespace is not this disk; or NULL */
};

/* These take a disk of a subsystem. */
uint32_t bdev_nvme_nsid_of(struct bdev *bdev);
struct bdev_nvme_io_path bdev_nvme_io_path(struct bdev *bdev, struct bdev_nvme_path *path);
struct bdev_nvme_policy bdev_nvme_policy_of(struct bdev *bdev);
void bdev_nvme_set_policy(struct bdev *bdev, struct bdev_nvme_policy policy);
void bdev_nvme_prefer_path(struct bdev *bdev, struct bdev_nvme_path *path);
unsigned bdev_nvme_unanswered_writes(struct bdev *bdev);
