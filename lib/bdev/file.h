/* Disks on files and block devices: what the parts of the aio and uring drivers share. */
#pragma once

#include <pthread.h>
#include <sys/stat.h>

#include "driver.h"

#define FILE_HELPERS	16   /* blocking calls that one disk may have under way */
#define FILE_RING_SLOTS 1024 /* transfers that one reactor may have in the kernel */

enum file_access {
	FILE_DIRECT,
	FILE_CACHED,
	FILE_IN_MEMORY, /* a transfer is a copy, which the reactor makes at once */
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
	unsigned rescans; /* under way; Control */
	LIST_ENTRY(file_disk) claimed;

	alignas(CACHE_LINE) _Atomic unsigned long_calls; /* that may hold the inode's lock */

	alignas(CACHE_LINE) struct strand helpers[FILE_HELPERS];
	struct strand writers[FILE_HELPERS]; /* by reactor; they only start writes */
	struct strand flusher;
	pthread_mutex_t sync_lock;
	_Atomic uint64_t syncs_begun;
	bool sync_failed;
};

static inline bool file_is_device(const struct file_disk *disk)
{
	return S_ISBLK(disk->status.st_mode);
}

/* The disk behind a device, or NULL if another driver has it. */
struct file_disk *file_disk_of(struct bdev *bdev);

/* ---- Opening. These block, so they run without the control lock. ---- */

/* Opens `fd` and locks it. Turns `bdev.read_only` on if the medium is. */
int file_claim(struct file_disk *disk, bool shared, struct error *error);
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

/* ---- System calls that do a whole request, and may block ---- */

/* A sync that begins after this call covers every write that has ended. */
static inline uint64_t file_sync_mark(struct file_disk *disk)
{
	return atomic_load(&disk->syncs_begun);
}

/*
 * FUA that RWF_DSYNC cannot give: on a read, and where it would use up the page cache's one report
 * of a lost write.
 */
static inline bool file_needs_sync(const struct file_disk *disk, const struct bdev_io *io)
{
	return io->flags & BDEV_FUA && (io->op == BDEV_READ || disk->access != FILE_DIRECT);
}

uint64_t file_blocks_now(const struct file_disk *disk); /* from what the kernel has cached */
enum bdev_status file_sync(struct file_disk *disk, uint64_t mark);
enum bdev_status file_transfer(struct file_disk *disk, struct bdev_io *io);
enum bdev_status file_execute(struct file_disk *disk, struct bdev_io *io); /* any op but FLUSH */

/* Logs the failure. */
enum bdev_status file_failure(struct file_disk *disk, const struct bdev_io *io, int errnum);

/* ---- On a reactor ---- */

void *file_open_queue(struct bdev *bdev, unsigned reactor, struct error *error);
void file_close_queue(void *queue);
enum bdev_result file_submit(void *opaque, struct bdev_io *io);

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
	struct message message;
	struct file_queue *queue;
	struct file_ring *ring;
	int fd;
	int rw_flags;
	uint64_t offset;
	uint64_t sync_mark;
	STAILQ_ENTRY(file_request) link; /* for the engine */
	int refusal;
	atomic_bool handed_over;
};

struct file_engine {
	struct file_ring *(*open)(struct error *error);

	/* The ring always has room. Without RWF_NOWAIT, another thread must do the submitting. */
	void (*stage)(struct file_ring *ring, struct file_request *request);
	void (*submit)(struct file_ring *ring);
	bool (*reap)(struct file_ring *ring); /* true if anything ended */

	struct file_ring **rings; /* by reactor; made on first use and then kept */
};

extern const struct file_engine file_aio_engine, file_uring_engine;

/* For an engine that has no threads of its own. `start` gets the request's message. */
void file_start_on_helper(struct file_request *request, void (*start)(struct message *message));
bool file_may_start_together(struct file_request *one, struct file_request *other);

/* From reap(), with the bytes moved or -errno. */
void file_request_ended(struct file_request *request, int64_t result);

/* From any thread, for a transfer that the kernel did not take. */
void file_request_refused(struct file_request *request, int errnum);
