/* What the core offers to block-device drivers, and asks of them. */
#pragma once

#include "vscsi/bdev.h"
#include "vscsi/bdev/identity.h"

STAILQ_HEAD(bdev_io_queue, bdev_io);

/* NULL if the queue is empty. */
static inline struct bdev_io *bdev_io_dequeue(struct bdev_io_queue *queue)
{
	struct bdev_io *io = STAILQ_FIRST(queue);

	if (io)
		STAILQ_REMOVE_HEAD(queue, link);
	return io;
}

/* The core bounces data rather than split off less than this: a copy costs less than a command. */
#define BDEV_NEVER_SPLIT_BYTES (16 * KiB)

/* Of the requests that one queue has sent to the storage. */
struct bdev_progress {
	counter_t started, ended;
};

struct bdev_driver {
	const char *name;
	const char *product;

	/*
	 * Starts a request that is in range and within the device's limits, at `io->device_lba`.
	 * `io->status` is BDEV_OK on entry. `queue` is what open_queue() gave for this reactor.
	 * Only stage the request and wake a poller, so that a batch costs one doorbell or syscall.
	 *
	 * Answer an op that the device lacks with BDEV_UNSUPPORTED, at once or later. For
	 * WRITE_ZEROES the core then writes the zeroes, and for QUERY_EXTENT it answers
	 * "allocated".
	 *
	 * A write that ends with BDEV_NO_SPACE is submitted again later, so leave it as it came.
	 */
	enum bdev_result (*submit)(void *queue, struct bdev_io *io);

	/*
	 * The driver stores protection tuples. Each READ and WRITE then brings them in one segment,
	 * in the device's own form, `pi.ref_tag` included, and ready for DMA if the limits ask for
	 * it. The core checks them. Unmapped and zeroed blocks must read with valid tuples or all
	 * ones.
	 */
	bool stores_pi;

	/* The default for bdev_set_full_timeout(), if it is not 0. */
	int32_t full_timeout_s;

	/*
	 * Optional: without them the queue is the bdev. open_queue() is Control, and close_queue()
	 * runs on the reactor.
	 */
	void *(*open_queue)(struct bdev *bdev, unsigned reactor, struct error *error);
	void (*close_queue)(void *queue);

	/* Control. Optional: the core then reports BDEV_STALLED while the storage is silent. */
	const struct bdev_progress *(*progress)(void *queue);

	/* Control, and must not wait. Optional: runs once a second. */
	void (*tick)(struct bdev *bdev);

	/* Control. For a stacked device: its `index`th base, or NULL after the last. */
	struct bdev *(*base)(struct bdev *bdev, unsigned index);

	/* Its bases come and go while it is in use, so it must set `guards_bases` too. */
	bool changes_bases;

	/*
	 * Only for a partition, which is a range of one base and forwards every request unchanged:
	 * where it starts, in blocks. From any thread.
	 */
	uint64_t (*partition_start)(struct bdev *bdev);

	/*
	 * For a stacked device that has nothing of its own to flush, and passes WRITE_ZEROES on to
	 * its bases. The core then skips its last flush, and sets no buffers aside for zeroes.
	 */
	bool passes_through;

	/*
	 * Control. Optional: says whether QUERY_EXTENT can compare the device with `since`, which
	 * may be any device. The answer must hold for as long as both exist.
	 */
	int (*check_comparable)(struct bdev *bdev, struct bdev *since, struct error *error);

	/* Control. Optional: as deletion begins, lets go of requests that it holds on purpose. */
	void (*stop_holding)(struct bdev *bdev);

	/*
	 * Optional, for a driver that keeps requests waiting: ends those that may end and are
	 * cancelled. It runs on a reactor, after a bdev_cancel(). See bdev_cancel_watch().
	 */
	void (*end_cancelled)(void *queue);

	/* For storage that others can reach too: see marks.h. */
	const struct bdev_mark_ops *marks;

	/* For storage that keeps reservations for all hosts: see vscsi/bdev/reservations.h. */
	const struct bdev_record_ops *records;

	/* For storage that enforces reservations itself: see vscsi/bdev/hosts.h. */
	const struct bdev_host_ops *hosts;

	/* Its driver keeps other daemons off its bases, so its users leave no marks on them. */
	bool guards_bases;

	/*
	 * Control. Optional: drops its own evidence of lost writes, as the operator accepts them.
	 */
	void (*forget_loss)(struct bdev *bdev);

	/* Control; may wait. Frees the device, which is idle, flushed and has no queues. */
	void (*destroy)(struct bdev *bdev);
};

/*
 * Control. Names the device, checks that name, UUID and geometry are acceptable, and publishes it.
 * On failure the driver still owns it, and destroy() does not run.
 */
int bdev_register(struct bdev *bdev, const char *name, struct error *error);

/* The parts of those checks that a driver may want made before it allocates by size. */
int bdev_check_block_size(uint32_t block_size, struct error *error);
int bdev_check_geometry(const struct bdev *bdev, struct error *error);

/* Control. The part that a driver may want made before it touches any storage. */
int bdev_check_unused(const char *name, const uuid_t uuid, struct error *error);

/* Control. Tells the holders too. Fails if the device would shrink. */
int bdev_resize(struct bdev *bdev, uint64_t nblocks, struct error *error);

/*
 * Control. A device can be in several states at once. The reason is a sentence that names the
 * cause and the cure. Entering and leaving are logged, once each.
 */
void bdev_enter_state(struct bdev *bdev, enum bdev_state state, const char *format, ...)
	PRINTF_LIKE(3, 4);
void bdev_leave_state(struct bdev *bdev, enum bdev_state state);

/* Control. After a change of base, for a driver whose queues keep no requests or other state. */
void bdev_reopen_queues(struct bdev *bdev);

/* Gives a stacked device its base's geometry and promises, but no identity, size or limits. */
void bdev_inherit(struct bdev *bdev, const struct bdev *base);

/* What open_queue() gave for this channel. */
void *bdev_queue_of_channel(const struct bdev_chan *chan);

/* Ends a request for which submit() returned BDEV_QUEUED. Never from within submit(). */
void bdev_complete(struct bdev_io *io, enum bdev_status status);

/* For submit(): `return bdev_done(io, status);` */
static inline enum bdev_result bdev_done(struct bdev_io *io, enum bdev_status status)
{
	io->status = status;
	return BDEV_DONE;
}

/*
 * Passes a request on to a base device, for good. Never returns BDEV_BUSY. Outside submit(),
 * call bdev_complete() if it returns BDEV_DONE. Stacked devices answer COPY with BDEV_UNSUPPORTED
 * unless they are a plain offset, since a copy's source bypasses them.
 */
enum bdev_result bdev_forward(struct bdev_chan *base, struct bdev_io *io, uint64_t lba);

/*
 * The same for a READ or WRITE, from submit(), by a driver that must know when the base has
 * finished with it. It counts in `*in_flight`, which is this reactor's, until it ends or goes back
 * to wait for room. Only one device can count a request: if `io->counted_in` is set, use a child.
 */
enum bdev_result bdev_forward_counted(struct bdev_chan *base, struct bdev_io *io, uint64_t lba,
				      uint32_t *in_flight);

/*
 * A request that a driver makes on behalf of another must name it, after its flags are set and
 * before it is submitted. That is how the core finds whose request is waiting.
 */
static inline void bdev_io_set_parent(struct bdev_io *child, struct bdev_io *parent)
{
	child->flags |= BDEV_CHILD;
	child->parent = parent;
}

/* On its reactor, as a request begins to wait there: lets bdev_cancel() find the channel. */
void bdev_cancel_watch(struct bdev_chan *chan);
bool bdev_io_is_cancelled(struct bdev_io *io);

/* Whether it serves a bdev_submit_and_wait(), which nobody can cancel. */
bool bdev_io_blocks_thread(struct bdev_io *io);

/* For a COPY: the device under any partitions, and the LBA there. */
struct bdev *bdev_copy_source(const struct bdev_io *io, uint64_t *lba);

/* The request's scratch space as a `type`, from submit() until completion or forwarding. */
#define bdev_io_scratch(io, type)                                                                  \
	({                                                                                         \
		_Static_assert(sizeof(type) <= sizeof((io)->scratch), "too big for scratch");      \
		(type *)(io)->scratch;                                                             \
	})
#define bdev_io_of_scratch(pointer) container_of(pointer, struct bdev_io, scratch)
