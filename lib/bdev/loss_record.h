/* The file that keeps a storage's mark of lost writes. Every function here blocks. */
#pragma once

#include "loss.h"

struct loss_record {
	enum bdev_loss_cause cause;
	uuid_t boot_id; /* of the host, when the storage was last opened for writing */
	uint64_t power_cycles;
};

struct loss_file {
	char *path;
	int storage_fd; /* the driver's, or -1 */
	bool used;
	ino_t inode; /* of the file, once it is used */
};

/* Without a file, the record has no cause and no boot ID. */
int loss_record_read(const struct loss_file *file, struct loss_record *record, struct error *error);

/* A record that is not `durable` still outlives the daemon, though not the host. */
int loss_record_write(struct loss_file *file, const struct loss_record *record, bool durable,
		      struct error *error);

/* Keeps a file that has a mark, or that another disk or daemon uses. */
void loss_record_remove(const struct loss_file *file);
