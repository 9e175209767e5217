/* What the tests of volume stores share. All are Control, and abort on a failure. */
#pragma once

#include "power_cut_disk.h"
#include "vscsi/bdev/lvol.h"
#include "vscsi/reactor.h"

extern struct error rig_error; /* of the latest call that was given it */

/* For a result that is 0, or a pointer. */
#define MUST(call) rig_require((call) == 0, #call, __FILE__, __LINE__)
#define MUST_GET(call)                                                                             \
	({                                                                                         \
		__auto_type result_ = (call);                                                      \
		rig_require(result_, #call, __FILE__, __LINE__);                                   \
		result_;                                                                           \
	})
void rig_require(bool holds, const char *text, const char *file, int line);

/* ---- Stores and volumes ---- */

struct lvol_store *rig_create_store(struct bdev *base, uint32_t cluster_bytes);
struct lvol_store *rig_open_store(struct bdev *base);		 /* claimed and published */
struct lvol_store_info rig_store_info(struct lvol_store *store); /* once it has reclaimed all */

struct lvol *rig_create(struct lvol_store *store, const char *name, uint64_t bytes, bool thin);
struct lvol *rig_snapshot(struct lvol *volume, const char *name);
struct lvol_info rig_info(struct lvol *volume);
struct bdev *rig_bdev(struct lvol *volume);
int rig_inflate(struct lvol *volume, enum lvol_inflation_kind kind);

/* ---- Data. A sector's content names its offset and a stamp. With stamp 0 it is zeroes. ---- */

#define BAD_STAMP UINT32_MAX

void stamp_fill(void *buffer, uint64_t offset, size_t bytes, uint32_t stamp);
uint32_t stamp_of(const void *sector, uint64_t offset); /* or BAD_STAMP */

/* These wait, but not for room. `stamp` is for a WRITE. */
enum bdev_status rig_request(struct bdev *bdev, enum bdev_op op, uint8_t flags, uint64_t offset,
			     uint64_t bytes, uint32_t stamp);
void rig_write(struct lvol *volume, uint64_t offset, uint64_t bytes, uint32_t stamp);
void rig_unmap(struct lvol *volume, uint64_t offset, uint64_t bytes);
void *rig_read(struct bdev *bdev, uint64_t offset, uint64_t bytes); /* use free() */
bool rig_holds(struct lvol *volume, uint64_t offset, uint64_t bytes, uint32_t stamp);

/* ---- Requests that run while the test goes on ---- */

struct rig_io {
	struct bdev_io io;
	struct iovec segment;
	struct bdev *bdev;
	struct rig_io *then;		/* optional: is submitted as this one ends */
	_Atomic uint64_t issued, ended; /* by rig_clock; 0 until then */
	struct message message;
};

extern _Atomic uint64_t rig_clock;

void rig_io_prepare(struct rig_io *request, struct bdev *bdev, enum bdev_op op, uint64_t offset,
		    uint64_t bytes, uint32_t stamp);
void rig_io_start(struct rig_io *request, unsigned reactor);
enum bdev_status rig_io_wait(struct rig_io *request);
enum bdev_status rig_io_finish(struct rig_io *request); /* waits, and frees its buffer */
