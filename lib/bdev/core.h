/* What the files of the block-device core share. Drivers do not include this. */
#pragma once

#include "driver.h"

#define BDEV_WRITING_OPS                                                                           \
	(BIT(BDEV_WRITE) | BIT(BDEV_UNMAP) | BIT(BDEV_WRITE_ZEROES) | BIT(BDEV_COPY) |             \
	 BIT(BDEV_WRITE_SAME) | BIT(BDEV_COMPARE_AND_WRITE))

struct op_counters {
	counter_t requests;
	counter_t blocks;
	struct latency latency;
};

enum budget_slot {
	BUDGET_OWN,
	BUDGET_GROUP,
	BUDGET_SLOTS,
};

struct throttle_queue {
	struct bdev_io_queue held; /* the first pays, and waits for the timer */
	struct timer timer;
	bool instalment_pending; /* the first has paid one that is not due yet */
};

/* One reactor's share in holding a device to its budgets. */
struct throttle {
	struct bdev_budget *budgets[BUDGET_SLOTS];	/* NULL where nothing is limited */
	uint64_t credit[BUDGET_SLOTS][BDEV_RATE_COUNT]; /* drawn and not yet spent */
	/* Reads and all else wait apart, so a limit on the one does not hold the other back. */
	struct throttle_queue queues[2];
};

/* One reactor's writes that wait for room. */
struct full_queue {
	struct bdev_io_queue waiting;
	struct timer timer;
	struct bdev_io *probe;			/* the one that is being retried, or NULL */
	void (*probe_done)(struct bdev_io *io); /* its own callback */
};

enum full_stage {
	FULL_NO_MORE,
	FULL_WAITING,
	FULL_FAILING,
};

/* Reactors write this only while the device is full. */
struct fullness {
	_Atomic uint64_t since_ns;   /* 0 while there is room */
	_Atomic uint64_t refused_ns; /* of the latest write that found none */
	_Atomic uint64_t writes_at_refusal;
	_Atomic int32_t timeout_s;
	atomic_bool review_posted;
	struct message review;

	/* Control. */
	int32_t own_timeout_s;
	enum full_stage announced;
};

/* For a device that was given the identity of one that promised more. */
enum unmap_way {
	UNMAP_BY_DRIVER,
	UNMAP_BY_ZEROING,
	UNMAP_IGNORED,
};

struct bdev_chan {
	/* What every request reads. */
	alignas(CACHE_LINE) enum bdev_result (*submit)(void *queue, struct bdev_io *io);
	void *queue;
	uint64_t nblocks;
	uint16_t special_ops;	      /* a bit for each that needs more than a range check */
	bool gated;		      /* see bdev_update_gate() */
	bool shaped;		      /* some requests may not fit */
	uint32_t outstanding;	      /* requests that were submitted here and have not ended */
	struct bdev_io_queue backlog; /* what the driver was too busy for */
	struct op_counters counters[BDEV_OP_COUNT];

	struct bdev *bdev;
	struct bdev_limits limits;  /* with every "no limit" spelled as a number */
	uint32_t max_direct_blocks; /* of a READ or WRITE that skips the splitter */
	counter_t errors;
	counter_t bounced_bytes;
	counter_t throttled_requests, throttled_ns;
	struct poller retry;
	bool throttled;
	unsigned pauses;
	enum unmap_way unmaps;
	struct write_tracker *tracker; /* while it is being moved */
	struct bdev_io_queue paused_requests;
	struct throttle throttle;
	struct full_queue full;
	bool watched; /* by cancel.c */
	LIST_ENTRY(bdev_chan) watched_link;
};

struct budget_user {
	struct bdev *bdev;
	struct bdev_budget *budget;
	LIST_ENTRY(budget_user) link;
};

struct bdev_core {
	TAILQ_ENTRY(bdev_core) link;
	struct bdev *bdev;
	bool deleting;
	TAILQ_ENTRY(bdev_core) graph_link;
	struct refcount references; /* of flushes and pauses */
	unsigned pauses;
	struct write_tracker *tracker;
	bool has_given_identity;
	struct bdev_identity own_identity; /* if so */
	struct budget_user budgets[BUDGET_SLOTS];
	struct bdev_children *splitter;	   /* NULL if no request needs it */
	struct buffer_pool *tuple_buffers; /* one for each of its children */
	struct bdev_histograms histograms;
	counter_t *buckets;
	uint64_t ended_at_last_tick;
	unsigned silent_ticks;
	struct fullness fullness;
	char *reasons[BDEV_STATE_COUNT]; /* NULL for a state that it is not in */
	struct bdev_chan chans[];	 /* one for each reactor */
};

typedef bool bdev_io_test(struct bdev_io *io);

/* channel.c. A request passes the throttle, is admitted, is split if need be, and is issued. */
int bdev_channels_open(struct bdev *bdev, struct error *error);
void bdev_channels_close(struct bdev *bdev);	    /* waits */
enum bdev_result bdev_resubmit(struct bdev_io *io); /* from the top, once it has failed */
enum bdev_result bdev_enter(struct bdev_chan *chan, struct bdev_io *io, uint64_t lba);
enum bdev_result bdev_admit(struct bdev_chan *chan, struct bdev_io *io);
enum bdev_result bdev_issue(struct bdev_chan *chan, struct bdev_io *io);

/* registry.c */
void bdev_list_uuid(struct bdev *bdev);
void bdev_unlist_uuid(struct bdev *bdev);

/* identity.c. The first two are for a device that is being registered. */
void bdev_take_identity(struct bdev *bdev, const struct bdev_identity *given);
void bdev_recall_identity(struct bdev *bdev); /* that a move has left its storage with */
void bdev_change_identity(struct bdev *bdev, const struct bdev_identity *identity);
void bdev_channel_keep_promises(struct bdev_chan *chan);

/* graph.c */
void bdev_graph_add(struct bdev *bdev);
void bdev_graph_remove(struct bdev *bdev);
unsigned bdev_height(struct bdev *bdev); /* 0 without bases, or one more than its highest base's */
struct bdev *bdev_next_above(struct bdev *bdev, struct bdev *previous); /* directly on `bdev` */
int bdev_hold_to_overwrite(struct bdev *bdev, struct bdev_holder *holder,
			   struct error *error); /* even if it is stale */
void bdev_evict_holders(struct bdev *bdev);	 /* waits until all have released it */

/* pause.c */
void bdev_update_gate(struct bdev_chan *chan);
void bdev_count_at_source(struct bdev_io *copy); /* once it is queued */
enum bdev_result bdev_admit_unless_paused(struct bdev_chan *chan, struct bdev_io *io);

/* For a read, by whoever has made `own_pauses` of the pauses. It skips those, and rate limits. */
enum bdev_result bdev_submit_past_gate(struct bdev_chan *chan, struct bdev_io *io,
				       unsigned own_pauses);

/* replace.c. Around bdev_replace(), for the holders at and above the device. */
int bdev_check_successor(struct bdev *old, struct bdev *successor, struct error *error);
int bdev_prepare_holders(struct bdev *old, const struct bdev *successor,
			 struct error *error); /* waits */
int bdev_check_holders_prepared(struct bdev *old, struct error *error);
void bdev_settle_holders(struct bdev *successor); /* waits */

/* sharing.c. Waits. Takes the marks of an unfenced holder along to its new storage. */
void bdev_user_rejoin(struct bdev_user *user);

/* state.c */
void bdev_states_free(struct bdev_core *core);

/* upkeep.c */
int bdev_upkeep_start(const struct bdev *bdev, struct error *error); /* if that needs it */
void bdev_upkeep_stop(void);					     /* waits */

/* loss.c */
void bdev_loss_show(struct bdev *bdev); /* as a state */

/* shape.c */
bool bdev_io_fits(const struct bdev_chan *chan, const struct bdev_io *io);
uint32_t bdev_most_blocks(const struct bdev_limits *limits, enum bdev_op op, uint64_t lba);

/* How many of the next `wanted` bytes the driver can take where they are. */
size_t bdev_usable_bytes(const struct bdev_limits *limits, const struct mem_table *mem,
			 struct io_cursor data, size_t wanted, uint32_t most_segments);

/* splitter.c */
int bdev_splitter_open(struct bdev *bdev, struct error *error);
void bdev_splitter_close(struct bdev *bdev);	    /* also if opening failed */
bool bdev_is_split_child(const struct bdev_io *io); /* of the device that it is at */
enum bdev_result bdev_split_request(struct bdev_io *io, bool write_out_zeroes);

/* throttle.c */
void bdev_throttle_open(struct bdev *bdev);
void bdev_throttle_close(struct bdev *bdev);
enum bdev_result bdev_throttle(struct bdev_chan *chan, struct bdev_io *io);
void bdev_throttle_take(struct bdev_chan *chan, bdev_io_test *wanted, struct bdev_io_queue *to);

/* full.c */
void bdev_full_forget(struct bdev_io *io); /* as it leaves its origin for another */
void bdev_full_open(struct bdev *bdev);
void bdev_full_close(struct bdev *bdev);		 /* waits */
enum bdev_result bdev_wait_for_room(struct bdev_io *io); /* BDEV_DONE if it is to fail */

/* cancel.c. It looks for cancelled requests only at channels that it has been told to watch. */
void bdev_cancel_unwatch(struct bdev_chan *chan);
void bdev_take_waiting(struct bdev_chan *chan, bdev_io_test *wanted, struct bdev_io_queue *to);
void bdev_take_from(struct bdev_io_queue *from, bdev_io_test *wanted, struct bdev_io_queue *to);

/* stats.c */
int bdev_histograms_open(struct bdev *bdev, struct error *error);
void bdev_histograms_close(struct bdev *bdev);

/* protection.c. These work on `io->pi.tuples`, which must be one segment. */
void bdev_pi_generate(const struct bdev *bdev, struct bdev_io *io);
enum bdev_status bdev_pi_verify(const struct bdev *bdev, struct bdev_io *io);
void bdev_pi_retag(const struct bdev *bdev, struct bdev_io *io, uint32_t ref_tag);

static inline struct bdev_io *bdev_io_parent(const struct bdev_io *io)
{
	return io->flags & BDEV_CHILD ? io->parent : NULL;
}

static inline struct bdev_io *bdev_io_root(struct bdev_io *io)
{
	while (bdev_io_parent(io))
		io = io->parent;
	return io;
}

/* Zeroing that frees blocks and writes none, so bandwidth limits let it pass. */
static inline bool bdev_zeroes_by_unmapping(const struct bdev *bdev, const struct bdev_io *io)
{
	return io->op == BDEV_WRITE_ZEROES && io->flags & BDEV_MAY_UNMAP && bdev->unmap_zeroes;
}

static inline bool bdev_op_has_data(enum bdev_op op)
{
	return op <= BDEV_WRITE;
}

static inline uint16_t bdev_special_ops(const struct bdev *bdev)
{
	return BIT(BDEV_COPY) | BIT(BDEV_QUERY_EXTENT) | (bdev->read_only ? BDEV_WRITING_OPS : 0);
}

/* Tuples are checked once, at the device that stores them. */
static inline bool bdev_checks_tuples(const struct bdev *bdev)
{
	return bdev->pi_type && bdev->driver->stores_pi;
}
