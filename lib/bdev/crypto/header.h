/* Reading the start of a base, before there is a device on it. */
#pragma once

#include "vscsi/bdev.h"

/* Keeps the base alive and unchanged. Deleting the base waits for header_reader_close(). */
struct header_reader {
	struct bdev_holder holder;
	struct bdev *base;
	atomic_bool evicted;
};

/* Control. `name` is that of the device to come, and must last. */
int header_reader_open(struct header_reader *reader, struct bdev *base, const char *name,
		       struct error *error);

/* Control. Fails if the base is being deleted. */
int header_reader_close(struct header_reader *reader, struct error *error);

/* Without the control lock. Both numbers are whole blocks. */
int header_read(const struct header_reader *reader, uint64_t offset, void *to, uint32_t bytes,
		struct error *error);

/* Without the control lock. 1 if the base begins as a LUKS volume does, 0 if not, or -errno. */
int header_is_luks(const struct header_reader *reader, struct error *error);
