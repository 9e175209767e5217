/* NVMe drives. Every call is Control. Namespaces come and go by themselves, as <name>n<nsid>. */
#pragma once

#include "vscsi/bdev.h"

struct nvme_function;
struct nvme_smart_log;

struct bdev_nvme_config {
	const char *name;
	const char *address;
	struct nvme_function *(*open)(const char *address,
				      struct error *error); /* nvme_vfio_open */
	unsigned max_queues;				    /* 0: one for each reactor */
	unsigned max_disks;				    /* 0: no limit */
	void (*departed)(const char *name);		    /* optional: it is detaching itself */
	bool identify_by_serial; /* ignore the identifiers that its namespaces report */
};

/* It detaches itself when it is removed, or the kernel wants it back. */
struct bdev_nvme_drive {
	struct bdev_nvme_config config;
	struct nvme_controller *controller;
};

struct bdev_nvme_drive *bdev_nvme_attach(const struct bdev_nvme_config *config,
					 struct error *error); /* waits */
struct bdev_nvme_drive *bdev_nvme_find(const char *name, struct error *error);
struct bdev_nvme_drive *bdev_nvme_next(struct bdev_nvme_drive *previous); /* NULL starts and ends */

/* These wait. Detaching deletes the drive's devices, and is false if a last flush failed. */
bool bdev_nvme_detach(struct bdev_nvme_drive *drive);
bool bdev_nvme_detach_all(void);
void bdev_nvme_rescan(struct bdev_nvme_drive *drive); /* offers refused namespaces again */
int bdev_nvme_reset(struct bdev_nvme_drive *drive, struct error *error);
int bdev_nvme_read_health(struct bdev_nvme_drive *drive, struct nvme_smart_log *log,
			  struct error *error);

/* Both take a device of this driver. */
struct bdev_nvme_drive *bdev_nvme_drive_of(struct bdev *bdev);
const struct nvme_namespace *bdev_nvme_namespace_of(struct bdev *bdev);
