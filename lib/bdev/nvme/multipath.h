/* What the files for subsystems over TCP share. All is Control. */
#pragma once

#include "router.h"
#include "vscsi/bdev/hosts.h"

struct subsystem {
	struct bdev_nvme_subsystem shown;
	char *name, *nqn;
	bool listed; /* until it is being detached */
	bool was_connected, flush_failed;
	struct path *by_index[BDEV_NVME_MAX_PATHS]; /* also those that are being removed */
	TAILQ_HEAD(, multipath_disk) disks;
	TAILQ_HEAD(, host) hosts;      /* of all its disks */
	struct object_lock hosts_lock; /* for removing their paths */
	struct error refusal;	       /* of the last namespace that could not become a disk */

	/* Deleting a disk waits for its requests, which need the paths' workers. */
	struct workqueue deleter;
	struct message deletion;
	bool deletion_posted;
	TAILQ_ENTRY(subsystem) link;
};

struct path {
	struct bdev_nvme_path shown;
	struct subsystem *subsystem;
	unsigned index;
	char *label;		  /* for messages */
	uint64_t controller_name; /* in write logs */
	uint64_t down_since_ns;
	bool changed, must_reconnect, removed;
	_Atomic bool cancelled; /* it connects no more */
	struct refcount refs;
	struct object_lock controller_lock; /* for using the controller while waiting */
	struct workqueue worker;
	struct message work;
};

static inline struct subsystem *subsystem_of(struct bdev_nvme_subsystem *shown)
{
	return container_of(shown, struct subsystem, shown);
}

static inline struct path *path_of(struct bdev_nvme_path *shown)
{
	return container_of(shown, struct path, shown);
}

/* ---- subsystem.c ---- */

extern uint64_t subsystems_exit_ns; /* when the daemon began to exit; 0 before that */

void subsystem_update(struct subsystem *subsystem);		   /* its disks follow its paths */
void subsystem_delete_unwanted_disks(struct subsystem *subsystem); /* in the background */

/* ---- path.c ---- */

/* As bdev_nvme_add_path(), at an index that is free. */
struct path *path_start(struct subsystem *subsystem, unsigned index,
			const struct bdev_nvme_path_config *config);

/* ---- multipath_disk.c ---- */

/* What a path was to a disk when it was last connected. */
enum membership {
	MEMBERSHIP_UNKNOWN,
	MEMBERSHIP_JOINED,
	MEMBERSHIP_ABSENT,
};

/* What must be the same on every path. It has no padding. */
struct namespace_identity {
	uint8_t uuid[16], nguid[16], eui64[8];
};

struct multipath_disk {
	struct bdev bdev;
	struct subsystem *subsystem;
	uint32_t nsid;
	struct namespace_identity identity;
	uuid_t first_uuid; /* bdev_replace() may give the device another */
	struct member {
		enum membership membership;
		struct nvme_namespace *ns; /* whose `user` is this disk; or NULL */
		const char *refusal;
	} members[BDEV_NVME_MAX_PATHS];
	struct bdev_nvme_policy policy;
	int preferred; /* the index of a path, or -1 */
	uint64_t pathless_since_ns;
	bool unwanted;
	bool has_explained_wait;
	struct routing routing; /* as the reactors have it */
	struct router *router;	/* all the hosts of a disk share it */
	struct host *host;	/* NULL for host 0, whose disk is the block device */
	unsigned host_number;
	uint8_t reservation_capabilities;
	TAILQ_ENTRY(multipath_disk) link;
};

static inline struct multipath_disk *disk_of(struct bdev *bdev)
{
	return container_of(bdev, struct multipath_disk, bdev);
}

int multipath_add_disk(struct path *path, struct nvme_namespace *ns, struct error *error);

/* Joins the paths that lead to it, stops using those that do not, and tells the reactors. */
void multipath_follow_paths(struct multipath_disk *disk);

/* No request is left on the path's controller, which is about to be closed. */
void multipath_release_path(struct multipath_disk *disk, const struct path *path);

/* ---- hosts.c ---- */

/*
 * A VM that uses a disk's reservations. It connects to the subsystem anew under its own identifier,
 * so it has a copy of the subsystem, of each path, and of that one disk. None of these is listed.
 */
struct host {
	struct bdev_host_config config;
	struct multipath_disk *origin;
	struct subsystem subsystem;
	struct multipath_disk disk;
	path_mask usable; /* when it was last told of a change */
	bool closing;
	TAILQ_ENTRY(host) link;
};

int host_open(struct bdev *bdev, const struct bdev_host_config *config, struct error *error);
void host_close(struct bdev *bdev, unsigned number); /* waits */

/* Hosts have the paths of their subsystem, at the same indexes. */
void hosts_add_path(const struct path *path);
void hosts_remove_path(const struct path *path); /* waits */

void hosts_follow_disk(struct multipath_disk *disk); /* its size, its policy, and its end */
void host_pass_on_notices(struct host *host);

/* ---- reservations.c ---- */

extern const struct bdev_host_ops bdev_nvme_host_ops;

/* `bytes` covers the header at least. */
int bdev_nvme_parse_report(const struct nvme_resv_status *status, size_t bytes,
			   struct bdev_reservation_report *report, struct error *error);
