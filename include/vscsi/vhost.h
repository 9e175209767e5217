/* vhost-user controllers: sockets that one VM at a time connects to. Every call is Control. */
#pragma once

#include <sys/types.h>

#include "vscsi/scsi.h"

#define OWN_GROUP ((gid_t)-1)

/* Permissions of controllers' sockets. Until they are set, a socket has what the umask leaves. */
struct socket_access {
	mode_t mode;
	gid_t group;
};

struct vhost_options {
	struct socket_access socket_access;
	const char *socket_dir; /* absolute */
	unsigned heap_mib;	/* for DPDK; 0 for the default */
};

/* After reactors_start(). DPDK's threads inherit the caller's CPU affinity and signal mask. */
int vhost_init(const struct vhost_options *options, struct error *error);

/* Waits. Finishes what guests have in flight, disconnects them, and deletes every controller. */
void vhost_shutdown(void);

struct vhost_ctrlr;

/* `cpus` must all have reactors; NULL means all that do. There is no socket until vhost_start(). */
struct vhost_ctrlr *vhost_scsi_create(const char *name, const cpu_set_t *cpus, struct error *error);
/* Waits, as does vhost_blk_attach(). Both fail while a SCSI reservation stands on the storage. */
struct vhost_ctrlr *vhost_blk_create(const char *name, const cpu_set_t *cpus, struct bdev *bdev,
				     bool read_only, struct error *error);

int vhost_start(struct vhost_ctrlr *ctrlr, struct error *error);

/* Fails while a connected VM has a disk. */
int vhost_check_unused(struct vhost_ctrlr *ctrlr, struct error *error);

/* Waits. Fails as vhost_check_unused() does. A SCSI controller's disks are removed from it. */
int vhost_delete(struct vhost_ctrlr *ctrlr, struct error *error);

/*
 * As in SPDK, a controller also answers to its socket's path. This returns the name, given either.
 */
const char *vhost_name_in(const char *name);

struct vhost_ctrlr *vhost_find(const char *name, struct error *error); /* `error` may be NULL */
struct vhost_ctrlr *vhost_next(struct vhost_ctrlr *previous);	       /* NULL starts and ends */

/* Add and remove disks through the port. NULL for a blk controller. */
struct scsi_port *vhost_scsi_port(struct vhost_ctrlr *ctrlr);

/* NULL for a SCSI controller, or once the device has been deleted. */
struct bdev *vhost_blk_device(struct vhost_ctrlr *ctrlr, bool *read_only);

/*
 * Gives a disk to a blk controller that has lost its own. While a VM is connected, the disk must
 * have the old one's block size, be no smaller, and take writes and discards if the old one did.
 * `serial` may be NULL, and is otherwise as for vhost_blk_set_serial().
 */
int vhost_blk_attach(struct vhost_ctrlr *ctrlr, struct bdev *bdev, const char *serial,
		     struct error *error);

/* Before vhost_start(). Until it is set, it reads as NULL, and comes from the device's UUID. */
int vhost_blk_set_serial(struct vhost_ctrlr *ctrlr, const char *serial, struct error *error);
const char *vhost_blk_serial(struct vhost_ctrlr *ctrlr);

/* Above `iops_threshold` on a queue, hold interrupts back for up to `delay_us`. Zero: never. */
int vhost_set_coalescing(struct vhost_ctrlr *ctrlr, uint32_t delay_us, uint32_t iops_threshold,
			 struct error *error);

struct vhost_info {
	const char *name;
	const char *socket_path;
	cpu_set_t cpus;
	bool started;
	uint32_t coalescing_delay_us;
	uint32_t coalescing_iops;
	bool connected;
	unsigned session_id;	  /* counts this controller's connections, from 0 */
	unsigned queue_count;	  /* one more than the highest queue that the front end has named */
	uint64_t failed_requests; /* by all its VMs so far, except their probes */
};

struct vhost_queue_info {
	unsigned reactor;
	unsigned size;
	unsigned in_flight;
	bool broken;
	uint16_t avail_index, used_index; /* as they stand in the guest's memory */
	int used_event; /* the used index after which the guest wants an interrupt, or -1 */
	uint64_t requests;
	uint64_t interrupts;
	const struct latency *latency; /* until the control lock is given up */
};

void vhost_describe(struct vhost_ctrlr *ctrlr, struct vhost_info *info);

/* False if that queue is not running. */
bool vhost_describe_queue(struct vhost_ctrlr *ctrlr, unsigned index, struct vhost_queue_info *info);
