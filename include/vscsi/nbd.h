/* Block devices served by the NBD protocol, on a UNIX socket or as one of the kernel's devices. */
#pragma once

#include "vscsi/bdev.h"

#define NBD_MAX_EXPORTS	    256
#define NBD_MAX_CONNECTIONS 16 /* of one export */

struct nbd_config {
	const char *path; /* of the socket, or of the kernel's device */
	struct bdev *bdev;
	/* Optional: an earlier snapshot, to list the blocks that have changed. */
	struct bdev *since;
	bool writable;
};

/* Control, waits. An export ends by itself when one of its devices is deleted. */
int nbd_export_on_socket(const struct nbd_config *config, struct error *error);
int nbd_export_to_kernel(const struct nbd_config *config, struct error *error);

/* Control. NULL unless it is being served. */
struct nbd_export *nbd_find(const char *path);
unsigned nbd_connection_count(const struct nbd_export *export);

/* Control, waits. Drops the clients, flushes what they wrote, and frees it even if that fails. */
int nbd_export_delete(struct nbd_export *export, struct error *error);

/* The first of the kernel's devices, from `number` on, that nobody serves; -1 if there is none. */
int nbd_find_idle_device(int number);
