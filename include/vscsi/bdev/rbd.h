/* Disks on Ceph's RBD images. In a build without them, every call fails and says so. */
#pragma once

#include "vscsi/bdev.h"

struct ceph_option {
	const char *name;
	const char *value; /* may be a key, so it is never shown */
};

/* How to reach a cluster. */
struct ceph_access {
	const char *user; /* without "client." */
	const char
		*config_file; /* NULL: Ceph's default one, unless the options name the monitors */
	const char *keyring;  /* may be NULL */
	struct ceph_option *options;
	size_t option_count;
	cpu_set_t cpus;	    /* for the connection's threads; if empty, those of the caller */
	unsigned timeout_s; /* for each answer while a disk opens or closes; never for its I/O */
};

struct bdev_rbd_config {
	const char *name;
	uuid_t uuid;
	const struct ceph_access *access;
	const char *pool;
	const char *image;
	uint32_t block_size;
	bool read_only;
};

/* All are Control, and wait. */
int ceph_check_access(const struct ceph_access *access, struct error *error);
struct bdev *bdev_rbd_create(const struct bdev_rbd_config *config, struct error *error);
int bdev_rbd_resize(struct bdev *bdev, uint64_t bytes, struct error *error); /* of this driver */
