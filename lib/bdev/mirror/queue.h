/* One reactor's part of a mirror. Only io.c and view.c include this. */
#pragma once

#include "mirror.h"

#define MAX_TRANSFER_BYTES (128 * KiB)
#define MAX_CLEAR_BYTES	   (64 * MiB)

struct view {
	uint8_t attached;  /* these get every write */
	uint8_t in_sync;   /* a write has succeeded if one of these has it */
	uint8_t readable;  /* `in_sync`, less those that are about to be dropped */
	uint8_t preferred; /* only one, while they may differ */
	bool reads_direct; /* no member can hang on to a guest's memory */
	uint8_t refusal;   /* a status for all writes, while the stored record lacks a drop */
	struct member *members[MIRROR_SLOTS];
	struct bdev_chan *channels[MIRROR_SLOTS];
};

enum transfer_class {
	CLASS_UNBUFFERED,
	CLASS_PAGE,
	CLASS_MEDIUM,
	CLASS_LARGE,
	CLASS_CLEAR, /* few at a time, or they would queue on a member until they time out */
	CLASS_COUNT,
};

struct transfer_pools {
	struct buffer_pool *transfers[CLASS_COUNT];
	struct buffer_pool *buffers[CLASS_COUNT]; /* one for each transfer, or NULL */
	struct refcount users; /* transfers that were under way when these were replaced */
	/* Each reactor's transfers that have been used before. They keep their buffers. */
	struct spare_transfers {
		alignas(CACHE_LINE) struct transfer *first[CLASS_COUNT];
	} spares[];
};

struct mirror_child {
	struct bdev_io io;
	struct transfer *transfer;
	struct member *late_on;
	uint8_t bit; /* of its slot */
};

/*
 * One request on its way to the members. Unlike the core's children (child.h), these share one
 * buffer, and may outlive their parent if a member hangs.
 */
struct transfer {
	/* `io` is the parent; the range is empty unless it writes. */
	struct tracked_request tracked;
	struct mirror_queue *queue;
	struct transfer_pools *pools;
	struct iovec buffer; /* empty in a class without */
	const struct mem_table *buffer_table;
	struct transfer *next_spare;
	uint8_t class;
	uint8_t pending, succeeded, failed;
	uint8_t late; /* still running on members that were dropped */
	uint8_t reader;
	bool outlived_pools;
	uint64_t began_ns;
	struct mirror_child children[MIRROR_SLOTS];
};

struct mirror_queue {
	struct view view;
	struct transfer_pools *pools;
	uint64_t data_lba;
	unsigned region_shift;
	struct range_tracker tracker; /* has every transfer whose parent has not ended */
	struct timer watchdog;
	uint16_t reads[MIRROR_SLOTS]; /* in flight */
	unsigned last_reader;
	uint64_t next_read_lba;
	struct bdev_io_queue starved[CLASS_COUNT];
	struct bdev_io_queue held; /* for a range lock, or until their regions are dirty */
	struct poller poller;
	struct mirror *mirror;
	struct regions intent, written;
	struct reports reports;
};

#define FOR_EACH_REGION(region, queue, range)                                                      \
	for (unsigned region = (range).lba >> (queue)->region_shift;                               \
	     (uint64_t)region << (queue)->region_shift < (range).lba + (range).nblocks; region++)

static inline struct transfer *transfer_of(struct tracked_request *tracked)
{
	return container_of(tracked, struct transfer, tracked);
}

struct transfer_pools *transfer_pools_create(bool dma, struct error *error);
void transfer_pools_free(struct transfer_pools *pools);

/* On its reactor. */
void mirror_queue_open(struct mirror_queue *queue);
void mirror_queue_follow_view(struct mirror_queue *queue, enum bdev_status commit_status);
