/* Disks on files and block devices: what the parts of the aio and uring drivers share. */
#pragma once

#include <pthread.h>
#include <sys/stat.h>

#include "bdev/driver.h"
#include "vscsi/bdev/blocking.h"
#include "vscsi/bdev/file.h"
#include "vscsi/resident_map.h"

#define FILE_HELPERS		 16   /* blocking calls that one disk may have under way */
#define FILE_RING_SLOTS		 1024 /* transfers that one reactor may have in the kernel */
#define FILE_MOST_SLOTS_PER_DISK (FILE_RING_SLOTS / 4)
/* The kernel holds a batch back until it has prepared the last request, and the drive idles. */
#define FILE_MOST_PER_SUBMISSION 4
/* A worker can afford more system calls. The kernel does not hold back so small a batch. */
#define FILE_MOST_PER_WORKER_CALL 2
#define FILE_MOST_ALIGN		  (64 * KiB)

enum file_access {
	FILE_DIRECT,
	FILE_CACHED,
	FILE_IN_MEMORY, /* a transfer is a copy, so it needs no engine */
};

enum file_place {
	FILE_AT_PATH,
	FILE_MOVED,
	FILE_DELETED,
};

struct file_watch {
	struct file_system *system;
	struct message message;
	atomic_bool looking;
	enum file_place place; /* the workqueue's while it is looking */
	enum file_place reported;
	unsigned ticks;
};

/* Bytes that a helper is changing. */
struct file_range {
	off_t start, end;
	LIST_ENTRY(file_range) link;
};

struct file_disk {
	struct bdev bdev;
	const struct file_engine *engine;
	char name[NAME_BYTES]; /* known before the device is registered */
	char *path;	       /* as the user gave it */
	char *real_path;       /* canonical */
	struct stat status;
	int fd;
	bool shared;
	enum file_access access;
	uint32_t align[2]; /* of direct I/O, by READ or WRITE; it may exceed the block size */
	struct resident_map *map; /* of a file in memory; may be NULL */
	bool honours_nowait;
	bool size_is_cached; /* file_blocks_now() never waits */
	bool may_be_reflinked;
	SLIST_HEAD(, file_queue) queues;
	struct refcount refs;
	LIST_ENTRY(file_disk) claimed;

	alignas(CACHE_LINE) _Atomic unsigned partial_writes; /* under way */
	_Atomic unsigned clearing; /* requests under way that may punch a hole */

	alignas(CACHE_LINE) struct workqueue helpers[FILE_HELPERS];
	struct workqueue flusher;
	struct file_watch watch;
	pthread_mutex_t ranges_lock;
	pthread_cond_t range_unlocked;
	LIST_HEAD(, file_range) ranges;
	pthread_mutex_t sync_lock;
	_Atomic uint64_t syncs_begun;
};

static inline bool file_is_device(const struct file_disk *disk)
{
	return S_ISBLK(disk->status.st_mode);
}

/* The disk behind a device, or NULL if another driver has it. */
struct file_disk *file_disk_of(struct bdev *bdev);

/* ---- Opening. These block, so they run without the control lock. ---- */

/* Opens `fd` and locks it. Turns `bdev.read_only` on if the medium is. */
int file_claim(struct file_disk *disk, struct error *error);
void file_unclaim(struct file_disk *disk);

/* A process that has the canonical path open for writing, or 0 if none is visible. */
pid_t file_find_writer(const char *real_path);

/* Chooses the access, and fills in the geometry, limits and promises. */
int file_probe(struct file_disk *disk, uint32_t block_size, struct error *error);

/* Refuses an image in a container format, such as qcow2. */
int file_check_raw(const struct file_disk *disk, struct error *error);

/* Whether this very file carries the identity that file_identify() leaves on it. */
bool file_was_served(const struct file_disk *disk);

/* Sets `bdev.uuid` and `bdev.storage`. */
void file_identify(struct file_disk *disk);

/* A sysfs attribute of a block device or, failing that, of the drive that it is a part of. */
bool file_device_text(dev_t device, const char *attribute, char *text, size_t size);
uint64_t file_device_number(dev_t device, const char *attribute); /* 0 if there is none */

/* ---- Watching the path. Control. ---- */

void file_watch_tick(struct bdev *bdev);
void file_watch_stop(struct file_disk *disk); /* waits */

/* ---- Direct I/O in units larger than the disk's blocks ---- */

static inline bool file_has_partial_writes(const struct file_disk *disk)
{
	return disk->align[BDEV_WRITE] > disk->bdev.block_size;
}

static inline bool file_covers_whole_units(const struct file_disk *disk, const struct bdev_io *io)
{
	return !((io->device_lba * disk->bdev.block_size | io->data.bytes) &
		 (disk->align[io->op] - 1));
}

/* Whether the kernel takes this READ or WRITE as it is. Its segments need the drive's alignment. */
static inline bool file_is_aligned(const struct file_disk *disk, const struct bdev_io *io)
{
	size_t lengths = 0;

	if (likely(!file_has_partial_writes(disk)))
		return true;
	for (unsigned i = 0; i < io->data.count; i++)
		lengths |= io->data.iov[i].iov_len;
	return !(lengths & (disk->align[BDEV_READ] - 1)) && file_covers_whole_units(disk, io);
}

/* The rest may block. */
bool file_takes_any_write_now(const struct file_disk *disk);
bool file_has_writes_in_rings(const struct file_disk *disk);

/* Around whatever a helper changes. It covers the whole units that the request touches. */
void file_lock_range(struct file_disk *disk, const struct bdev_io *io, struct file_range *range);
void file_unlock_range(struct file_disk *disk, struct file_range *range);

/* Does not make a FUA write durable. */
enum bdev_status file_transfer_unaligned(struct file_disk *disk, struct bdev_io *io);

/* ---- System calls that do a whole request, and may block ---- */

/* A sync that begins after this call covers every write that has ended. */
static inline uint64_t file_sync_mark(struct file_disk *disk)
{
	return atomic_load(&disk->syncs_begun);
}

/*
 * FUA that RWF_DSYNC cannot give: on a read, and where it might use up the page cache's one report
 * of a lost write.
 */
static inline bool file_needs_sync(const struct file_disk *disk, const struct bdev_io *io)
{
	return io->flags & BDEV_FUA && disk->access != FILE_IN_MEMORY &&
	       (io->op == BDEV_READ || disk->access == FILE_CACHED || !file_is_aligned(disk, io));
}

uint64_t file_blocks_now(const struct file_disk *disk); /* from what the kernel has cached */
enum bdev_status file_sync(struct file_disk *disk, uint64_t mark);
enum bdev_status file_transfer(struct file_disk *disk, struct bdev_io *io);
enum bdev_status file_execute(struct file_disk *disk, struct bdev_io *io); /* any op but FLUSH */

/* As file_failure(), but first marks the disk if writes may be lost. */
enum bdev_status file_transfer_failure(struct file_disk *disk, const struct bdev_io *io,
				       int errnum);

/* Logs the failure. */
enum bdev_status file_failure(struct file_disk *disk, const struct bdev_io *io, int errnum);

/* ---- Lost writes ---- */

/* Control, waits. Loads the disk's mark, and flushes if its last user was killed. */
int file_check_for_loss(struct file_disk *disk, struct error *error);

/* Blocks. Marks the disk. */
void file_note_failed_sync(struct file_disk *disk, int errnum);

/* Blocks. As fsync() on another descriptor of its file, which also flushes the drive. */
int file_sync_through(struct file_disk *disk, int fd);

/* Whether a transfer's failure may be that of the flush inside RWF_DSYNC. */
bool file_may_have_failed_to_sync(const struct file_disk *disk, const struct bdev_io *io,
				  int errnum);

/* ---- On a reactor ---- */

void *file_open_queue(struct bdev *bdev, unsigned reactor, struct error *error);
void file_close_queue(void *opaque);
void file_free_queues(struct file_disk *disk); /* Control, waits. After they are closed. */
enum bdev_result file_submit(void *opaque, struct bdev_io *io);
const struct bdev_progress *file_progress(void *queue);

/* ---- Engines ---- */

/* One reactor's way into the kernel, for all its disks. An engine's own ring begins with it. */
struct file_ring {
	const struct file_engine *engine;
	struct poller poller;
	unsigned reactor;
	unsigned slots_used;
	unsigned unsubmitted; /* that the reactor starts itself */
};

/* A READ or WRITE as the kernel takes it. It lives in the request's scratch space. */
struct file_request {
	struct blocking_call call;
	struct file_queue *queue;
	struct file_ring *ring;
	int fd;
	int rw_flags;
	union {
		uint64_t offset;
		uint64_t sync_mark; /* of a FLUSH */
	};
	STAILQ_ENTRY(file_request) link; /* in a submitter's batch */
	int result; /* on its way between threads: the bytes moved, or -errno */
	bool missed_map;
	atomic_bool handed_over;
};

static inline struct file_request *file_request_of(struct blocking_call *call)
{
	return container_of(call, struct file_request, call);
}

struct file_disk *file_request_disk(const struct file_request *request);
void file_request_complete(struct file_request *request, enum bdev_status status);

struct file_engine {
	struct file_ring *(*open)(struct error *error);

	/* The ring always has room. Without RWF_NOWAIT, a thread of the kernel's must start it. */
	void (*stage)(struct file_ring *ring, struct file_request *request);
	void (*submit)(struct file_ring *ring);
	bool (*reap)(struct file_ring *ring); /* true if anything ended */

	/*
	 * Only if it has no such threads. On a submitter, starts the requests linked from `first`.
	 */
	void (*start)(struct file_request *first);

	struct file_ring **rings; /* by reactor; made on first use and then kept */
};

extern const struct file_engine file_aio_engine, file_uring_engine;

/* From reap(), with the bytes moved or -errno. */
void file_request_ended(struct file_request *request, int64_t result);

/* The same from any thread. */
void file_request_return(struct file_request *request, int result);

/*
 * Call it after opening a ring and before closing one. A new ring may get an old one's addresses,
 * and ThreadSanitizer does not see liburing map them, so this tells it which came first.
 */
void file_uring_order_mappings(void);

struct io_uring_sqe;
void file_uring_describe(struct io_uring_sqe *entry, struct file_request *request);

extern const struct bdev_mark_ops file_mark_ops;
