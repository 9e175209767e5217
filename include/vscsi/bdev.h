/* Block devices, as their users see them. Drivers also need lib/bdev/driver.h. */
#pragma once

#include <uuid/uuid.h>

#include "vscsi/latency.h"
#include "vscsi/mem.h"

/* ---- Requests ---- */

enum bdev_op {
	BDEV_READ,
	BDEV_WRITE,
	BDEV_UNMAP,	   /* a hint: a device may leave any block as it is */
	BDEV_WRITE_ZEROES, /* works on every device */
	BDEV_FLUSH,	   /* covers every write that has completed, on any reactor; has no range */
	BDEV_COPY,	   /* an offload: on BDEV_UNSUPPORTED, read and write instead */
	BDEV_QUERY_EXTENT, /* describes the start of the range: see struct bdev_extent */
	BDEV_WRITE_SAME,   /* only with `can_write_same`; `data` is one block, in one segment */
	/*
	 * Only with BDEV_COMPARE_BY_DEVICE. One block, written durably. `data` holds the old block
	 * and then the new one, in one segment.
	 */
	BDEV_COMPARE_AND_WRITE,
	BDEV_OP_COUNT,
};

const char *bdev_op_name(enum bdev_op op); /* "read", "write_zeroes", ... */

enum bdev_io_flag {
	BDEV_FUA = 1 << 0,	   /* READ and WRITE only: after the other ops, flush */
	BDEV_MAY_UNMAP = 1 << 1,   /* WRITE_ZEROES only */
	BDEV_CHECK_GUARD = 1 << 2, /* these three matter only on a device with protection */
	BDEV_CHECK_REF_TAG = 1 << 3,
	BDEV_CHECK_APP_TAG = 1 << 4,
	BDEV_WAITED_FOR_ROOM = 1 << 5, /* private */
	/* Must not be left half done, so it never waits for room and is not cancelled part way. */
	BDEV_INDIVISIBLE = 1 << 6,
	BDEV_CHILD = 1 << 7,	    /* private: `parent` is set */
	BDEV_HOST_MASK = 0xf << 12, /* the number of its host: see bdev/hosts.h */
};

#define BDEV_HOST_SHIFT 12
#define BDEV_MAX_HOSTS	16

enum bdev_status {
	BDEV_OK,
	BDEV_IO_ERROR,
	BDEV_NO_SPACE,
	BDEV_NO_DEVICE,
	BDEV_OUT_OF_RANGE,
	BDEV_READ_ONLY,
	BDEV_UNSUPPORTED,
	BDEV_BAD_GUARD,
	BDEV_BAD_APP_TAG,
	BDEV_BAD_REF_TAG,
	BDEV_MISCOMPARE,
	BDEV_CONFLICT,	/* a reservation that the storage keeps forbids it */
	BDEV_CANCELLED, /* see bdev_cancel(); parts of it may have been done */
};

const char *bdev_status_text(enum bdev_status status); /* the cause, for the log */

#define BDEV_PI_BYTES 8 /* a block's T10 tuple: guard, application tag, reference tag */

struct bdev;
struct bdev_chan;
struct bdev_identity;

/* A run of blocks that are alike. What a driver leaves unset claims nothing about the content. */
struct bdev_extent {
	uint32_t nblocks; /* from 1 to the request's */
	bool allocated;	  /* if not, it is a hole */
	bool zeroes;	  /* it reads as zeroes, which a hole need not, as under encryption */
	bool unchanged;	  /* it reads as it does on `since` */
};

/* The caller owns the storage, and sets only what its op needs. */
struct bdev_io {
	uint8_t op;
	uint8_t status;
	uint16_t flags;
	uint32_t nblocks; /* at least 1, except for FLUSH */
	uint64_t lba;
	struct io_vec data; /* READ and WRITE: exactly nblocks long, in any shape */
	void (*done)(struct bdev_io *io);

	/* For drivers and the core. */
	uint64_t device_lba;	  /* on the device of `chan` */
	struct bdev_chan *chan;	  /* where the request is now */
	struct bdev_chan *origin; /* where it was submitted */
	uint64_t start_ns;
	uint32_t *counted_in; /* see bdev_forward_counted() */
	bool cancelled;	      /* not among the flags, which a driver's worker may be reading */
	STAILQ_ENTRY(bdev_io) link;

	union {
		/* READ and WRITE on a device with protection. */
		struct {
			/* One a block. With none (count 0), the core makes and strips them. */
			struct io_vec tuples;
			uint32_t ref_tag; /* type 1: of the first block, the low half of `lba` */
			uint16_t app_tag;
			uint16_t app_mask;
			/* Result of a BDEV_BAD_*, from the request's start. */
			uint32_t failed_block;
		} pi;
		/* COPY. The source has the same block size, and the ranges do not overlap. */
		struct {
			struct bdev *bdev;
			uint64_t lba;
			void (*done)(struct bdev_io *io); /* private */
		} source;
		/* QUERY_EXTENT. */
		struct {
			/*
			 * NULL, or a snapshot that the caller holds, and that has passed
			 * bdev_check_comparable(). Then the result has only a length and
			 * `unchanged`.
			 */
			struct bdev *since;
			struct bdev_extent extent; /* the result */
		};
		uint32_t mismatch_byte; /* the result of a BDEV_MISCOMPARE */
	};

	uint64_t scratch[10];	/* for whoever holds the request now; see bdev_io_scratch() */
	struct bdev_io *parent; /* see bdev_io_set_parent() */
};

enum bdev_result {
	BDEV_DONE,   /* `status` is final, and `done` will not run */
	BDEV_QUEUED, /* `done` runs once, later, on this reactor, never inside a submit */
	BDEV_BUSY,   /* from a driver to the core only: offer it again later */
};

/* A device as one reactor uses it. It lasts as long as the device. */
struct bdev_chan *bdev_channel(struct bdev *bdev, unsigned reactor);
struct bdev *bdev_of_channel(const struct bdev_chan *chan);

/* On the channel's reactor. Checks the range. Never fails for want of resources. */
enum bdev_result bdev_submit(struct bdev_chan *chan, struct bdev_io *io);

/*
 * On the request's reactor. If it waits at a rate limit, a pause, or for room or a path, it ends
 * soon with BDEV_CANCELLED. Otherwise nothing happens, even if it is not under way. It may begin to
 * wait later, so call this again until it has ended.
 */
void bdev_cancel(struct bdev_io *io);

/* ---- Devices ---- */

/* The request shapes that a driver takes. The core splits or bounces the rest. Zero: no limit. */
struct bdev_limits {
	uint32_t max_blocks; /* of a READ or WRITE */
	uint32_t max_unmap_blocks;
	uint32_t max_zero_blocks;
	uint32_t boundary_blocks;    /* no request with a range crosses a multiple of this */
	bool clears_across_boundary; /* but UNMAP and WRITE_ZEROES may */
	uint32_t max_segments;
	uint32_t address_align; /* of each segment; a power of two, at most a page */
	uint32_t length_align;	/* of each segment; a power of two, at most a block */
	bool whole_pages;	/* segments meet only at page edges, as in a PRP list */
	bool dma;		/* buffers must be in a table that is `dma_ready` */
};

/* Who can make a comparison and a write one atomic step. */
enum bdev_compare {
	BDEV_COMPARE_BY_CALLER, /* by keeping its other requests away */
	BDEV_COMPARE_BY_DEVICE, /* other hosts write it too, and it has BDEV_COMPARE_AND_WRITE */
	BDEV_COMPARE_NEVER,	/* other hosts write it too, and it lacks that op */
};

/* A device has one writer or any number of stable readers, and live readers beside either. */
enum bdev_access {
	BDEV_WRITER,
	BDEV_STABLE_READER, /* the content must not change, as under a clone */
	BDEV_LIVE_READER,   /* accepts that a writer changes it meanwhile */
};

/* A user of a device: a logical unit, a blk controller, or a device stacked on it. */
struct bdev_holder {
	const char *kind; /* for messages, such as "the RAID device" */
	const char *name;
	void (*resized)(struct bdev_holder *holder); /* Control; may be NULL */
	/* Control, waits. Stop using the device and release it, unless that has already begun. */
	void (*evict)(struct bdev_holder *holder);
	/*
	 * Control. Use `successor` and its channels from now on. bdev_replace() fails while this is
	 * NULL, as it should be while the holder uses the device without the control lock.
	 */
	void (*replaced)(struct bdev_holder *holder, struct bdev *successor);
	enum bdev_access access;
	/*
	 * Control, and both may wait. Optional, as a pair: its device, or any under that, is about
	 * to be replaced; and it has been, and is still paused. The first may refuse for now.
	 */
	int (*will_move)(struct bdev_holder *holder, const struct bdev *old,
			 const struct bdev *successor, struct error *error);
	void (*moved)(struct bdev_holder *holder);
	/* private */
	struct bdev_holder *next;
	struct bdev_user *user; /* see bdev_user_follow_moves() */
	bool evicted, told;
};

struct bdev {
	/* Set by the driver before it registers the device, and constant from then on. */
	const struct bdev_driver *driver;
	char name[NAME_BYTES];
	uuid_t uuid;	     /* the same wherever this content is served; see bdev_replace() */
	uuid_t storage;	     /* tells it from any other storage, whatever UUID the user gave */
	uint32_t block_size; /* a power of two from 512 to 4096 */
	uint32_t physical_block_size; /* 0 means block_size */
	uint32_t aligned_lba;	      /* the first block that starts a physical block */
	uint32_t unmap_granularity;   /* in blocks; 0 means 1 */
	uint32_t atomic_blocks; /* a write this long and this aligned survives power loss whole */
	bool atomic_unaligned;	/* and so does one that is not aligned */
	uint8_t pi_type;	/* 0, 1 or 3 */
	int numa_node;		/* -1 if none */
	bool read_only;
	bool ephemeral;	  /* its content ends with the process */
	bool write_cache; /* a write is durable only after a flush, or with FUA */
	bool rotational;
	bool can_unmap;
	bool unmap_zeroes; /* unmapped blocks read as zeroes, so zeroing with MAY_UNMAP is cheap */
	bool wants_dma;	   /* it, or a device under it, saves a copy if memory is `dma_ready` */
	bool can_write_same;
	bool never_hangs; /* its driver ends every request in bounded time; see bdev_bounds_io() */
	enum bdev_compare compare;
	struct bdev_limits limits;
	_Atomic uint64_t nblocks; /* may grow */

	/* Control. */
	struct bdev_holder *holder; /* the first, which is the writer if there is one */
	void *tag;		    /* for whoever asked for the device */
	char *alias;		    /* NULL, or from bdev_set_alias() */
	/* private */
	struct bdev_core *core;
	struct bdev_loss *loss;
};

/* A device with no identity of its own derives one from `instance` and its name. */
void bdev_set_instance(const char *instance);

/* A UUID from `parent` (which may be NULL) and the text alone. Stored: never change it. */
void bdev_derive_uuid(uuid_t uuid, const uuid_t parent, const char *format, ...) PRINTF_LIKE(3, 4);

/* What bdev_set_instance() was given: the same after a restart, and unique among live daemons. */
const char *bdev_instance(void);

/* Is told of every device that comes, grows or goes. Each hook is Control, and must not wait. */
struct bdev_watcher {
	/* May refuse a device that is about to be published. */
	int (*admit)(const struct bdev *bdev, const char *name, struct error *error);
	void (*added)(struct bdev *bdev);
	void (*resized)(struct bdev *bdev);
	void (*deleted)(struct bdev *bdev); /* as it is unpublished */
	/* Optional, before admit(). True if it has another identity for the device of this name. */
	bool (*identify)(const char *name, struct bdev_identity *identity);
};

void bdev_watch(const struct bdev_watcher *chosen);

/* Control. A second name, or NULL for none. It has a '/', so it is no device's own name. */
void bdev_set_alias(struct bdev *bdev, const char *alias);

/* Control. By name, alias or UUID; `error` may be NULL. */
struct bdev *bdev_find(const char *name, struct error *error);
struct bdev *bdev_next(struct bdev *previous); /* in order of creation; NULL starts and ends */
const char *bdev_driver_name(const struct bdev *bdev);	/* "malloc", "aio", ... */
const char *bdev_product_name(const struct bdev *bdev); /* "Malloc disk", ... */

/* Control. The devices that it is stacked on, from 0; NULL after the last. */
struct bdev *bdev_base(struct bdev *bdev, unsigned index);

bool bdev_is_above(struct bdev *upper, struct bdev *lower); /* Control */

/* Control. Whether no request can hang for good, on it or on the devices under it. */
bool bdev_bounds_io(struct bdev *bdev);

/* NULL unless the device is a plain range of one base. `start_lba` may be NULL. */
struct bdev *bdev_partition_base(struct bdev *bdev, uint64_t *start_lba);

/* Control. Fails unless QUERY_EXTENT on `bdev` can tell which blocks differ from `since`. */
int bdev_check_comparable(struct bdev *bdev, struct bdev *since, struct error *error);

/* For the log of a holder that is evicted. */
#define BDEV_GONE_UNDER_VM "is deleted while the VM is connected, so the VM's I/O to it will fail"

/* Control. Release only when no request of yours is left. */
int bdev_hold(struct bdev *bdev, struct bdev_holder *holder, struct error *error);
void bdev_release_holder(struct bdev *bdev, struct bdev_holder *holder); /* if it holds it */
void bdev_release(struct bdev *bdev);					 /* its writer */

/*
 * For a user that needs a device unchanged, but cannot hold it just now. If `check` fails, so does
 * a writer's hold. It is Control, and must not wait.
 */
void bdev_check_writers_with(int (*check)(const struct bdev *bdev, struct error *error));

/*
 * Control, waits until no request is under way on the device or on any device above it. New ones
 * wait, and those devices stay alive, until bdev_resume(). Pauses may overlap.
 */
struct bdev_pause *bdev_pause(struct bdev *bdev);
/* The same, but NULL and with nothing paused if monotonic_ns() reaches the deadline first. */
struct bdev_pause *bdev_pause_by(struct bdev *bdev, uint64_t deadline_ns);
void bdev_resume(struct bdev_pause *pause); /* Control */

/*
 * Control, while `old` is paused. Moves its holders and its waiting requests to `successor`, which
 * has no holder, and also takes its identity, rate limits and full timeout. `old` gets a new UUID.
 * The caller has seen to it that both have the same content; move.c does that, and the rest.
 */
int bdev_replace(struct bdev *old, struct bdev *successor, struct error *error);

/* Takes from `above`, a device over `old` or a copy of one, what `successor` could not keep. */
void bdev_promise_less(struct bdev *above, const struct bdev *old, const struct bdev *successor);

void bdev_rename(struct bdev *bdev, const char *name); /* Control; the name is valid and free */

/* Control, waits. Evicts the holders, flushes, and frees. False if the flush failed. */
bool bdev_delete(struct bdev *bdev);
bool bdev_delete_all(void);

/* Control, waits. A deletion waits for it in turn. */
enum bdev_status bdev_flush(struct bdev *bdev);

/* Not on a reactor, and without the control lock. Waits for `io`, but never for room. */
enum bdev_status bdev_submit_and_wait(struct bdev *bdev, struct bdev_io *io);

/* ---- States ---- */

/* From best to worst. */
enum bdev_state {
	BDEV_ONLINE,
	BDEV_DEGRADED,	  /* it works, but has lost some of its redundancy */
	BDEV_STALLED,	  /* its storage does not answer, or is being reset */
	BDEV_FULL,	  /* its storage has no room */
	BDEV_UNLINKED,	  /* its file has been deleted or replaced */
	BDEV_LOST_WRITES, /* writes that had completed may be gone */
	BDEV_FAILED,	  /* all of its I/O fails */
	BDEV_STATE_COUNT,
};

const char *bdev_state_name(enum bdev_state state); /* "online", "lost_writes", ... */

struct bdev_condition {
	enum bdev_state state;
	struct bdev *source; /* the device itself, or the one under it that is at fault */
	const char *reason;  /* lasts until the control lock is given up; empty while online */
};

/* Control. The worst state of the device and of those under it. */
struct bdev_condition bdev_condition(struct bdev *bdev);

/* ---- Lost writes ---- */

/*
 * Where the marks are kept; `path` must last. Without one, a mark ends with its device. While it
 * cannot be read, only ephemeral devices can be made, as any other could be a stale copy.
 */
void bdev_set_state_dir(const char *path);
const char *bdev_state_dir(void); /* may be NULL */

/* From any thread. Whether this very device is marked, and so fails every flush. */
bool bdev_has_lost_writes(const struct bdev *bdev);

/* Control, waits. Clears the mark, if there is one. Fails if the mark is on a base. */
int bdev_accept_loss(struct bdev *bdev, struct error *error);

/* ---- Statistics ---- */

struct bdev_stats {
	struct bdev_op_stats {
		uint64_t requests;
		uint64_t blocks;
		uint64_t total_ns, min_ns, max_ns; /* of requests submitted to this very device */
	} op[BDEV_OP_COUNT];
	uint64_t errors;
	uint64_t bounced_bytes;
	/* Waits at a rate limit, its own or that of a device under it. */
	uint64_t throttled_requests, throttled_ns;
};

enum bdev_stats_part {
	BDEV_STATS_TOTALS = 1 << 0,
	BDEV_STATS_EXTREMES = 1 << 1,
	BDEV_STATS_ERRORS = 1 << 2,
};

/* Control. `reactor` may be -1 for the sum of all. */
void bdev_get_stats(struct bdev *bdev, int reactor, struct bdev_stats *stats);
void bdev_reset_stats(struct bdev *bdev, unsigned parts);

#define BDEV_ALL_OPS (BIT(BDEV_OP_COUNT) - 1)

/* A new device keeps one of the usual shape for every op. */
struct bdev_histograms {
	uint16_t ops; /* a bit for each that has one */
	struct histogram_shape shape;
};

/* Control. Setting them resets their counts. */
int bdev_set_histograms(struct bdev *bdev, struct bdev_histograms wanted, struct error *error);
struct bdev_histograms bdev_get_histograms(const struct bdev *bdev);
const struct latency *bdev_latency(struct bdev *bdev, unsigned reactor, enum bdev_op op);

/* ---- Rate limits ---- */

enum bdev_rate {
	BDEV_RATE_IOS,
	BDEV_RATE_BYTES,
	BDEV_RATE_READ_BYTES,
	BDEV_RATE_WRITE_BYTES,
	BDEV_RATE_COUNT,
};

/* Rates per second, shared by all that draw on them. Zero: no limit. Control. */
struct bdev_budget *bdev_budget_create(void);
void bdev_budget_free(struct bdev_budget *budget); /* when no device draws on it */
void bdev_budget_set(struct bdev_budget *budget, enum bdev_rate rate, uint64_t per_second);
uint64_t bdev_budget_get(const struct bdev_budget *budget, enum bdev_rate rate);

/* Control. A device draws on a budget of its own, and on its group's if it has one. */
struct bdev_budget *bdev_own_budget(struct bdev *bdev);
struct bdev_budget *bdev_group_budget(struct bdev *bdev);
void bdev_set_group_budget(struct bdev *bdev, struct bdev_budget *budget); /* may be NULL */

/* ---- Full storage ---- */

#define BDEV_FULL_DEFAULT_S 60
#define BDEV_FULL_FOREVER   (-1)
#define BDEV_FULL_INHERIT   (-2) /* from the first device under it that has one, or the default */

/* Control. How long writes wait once the device is full, before they fail. */
void bdev_set_full_timeout(struct bdev *bdev, int32_t timeout_s);
int32_t bdev_own_full_timeout(const struct bdev *bdev);
int32_t bdev_full_timeout(const struct bdev *bdev); /* the one in force */

/* On its reactor, for a write that has found no room. False once that time has run out. */
bool bdev_may_wait_for_room(const struct bdev_io *io);
