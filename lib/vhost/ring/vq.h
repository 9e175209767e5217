/* A running split virtqueue. It belongs to one reactor from vq_start() to vq_free(). */
#pragma once

#include <linux/virtio_ring.h>
#include <string.h>

#include "inflight.h"
#include "vscsi/latency.h"
#include "vscsi/mem.h"

#define VQ_MAX_SIZE	  32768
#define VQ_MAX_DEPTH	  4096 /* requests in flight; more wait in the ring */
#define VQ_MAX_SEGMENTS	  8192 /* of one request */
#define VQ_SPARE_SEGMENTS 8    /* at the end of each list, for vq_take() to split into */

/* A chain moves to a longer list of segments whenever it outgrows one. */
#define VQ_INLINE_SEGMENTS 44	/* inside the request: enough for 128 KiB in pages */
#define VQ_LONG_SEGMENTS   1040 /* one for each request: enough for Linux and Windows */
#define VQ_HUGE_SEGMENTS   (VQ_MAX_SEGMENTS + VQ_SPARE_SEGMENTS)
#define VQ_HUGE_LISTS	   8 /* shared by the queue's requests */

/* The first member of each device's own request. */
struct vq_request {
	struct vq *vq;
	struct iovec *segments;
	struct iovec *limit; /* of the list that `segments` is */
	struct iovec *next;  /* to be taken */
	struct iovec *writable;
	struct iovec *end;
	uint64_t taken_ns;
	uint32_t readable_bytes;
	uint32_t writable_bytes;
	uint16_t head;
	uint16_t empty_descriptors;
	bool has_long_list; /* or a huge one */
	SLIST_ENTRY(vq_request) link;
};

struct vq_handler {
	size_t request_bytes;
	/* Must vq_complete() each, now or later. NULL: buffers wait in the ring for vq_pull(). */
	void (*start)(struct vq *vq, struct vq_request *const *requests, unsigned count);
	/* Optional. See vq_cancel_waiting(). It is also given requests that are not under way. */
	void (*cancel)(struct vq_request *request);
	/* Completes one with an error, and touches only its answer. May be NULL. */
	void (*fail_request)(struct vq_request *request);
};

/* They outlast the vq, which is made anew whenever the front end changes something. */
struct vq_counters {
	alignas(CACHE_LINE) counter_t started;
	counter_t finished;
	counter_t work; /* bytes, and a charge for each descriptor */
	counter_t interrupts;
	struct latency latency;
};

struct vq_coalescing {
	uint32_t delay_us;
	uint32_t iops_threshold;
};

struct vq_config {
	const struct vq_handler *handler;
	void *device;
	uint64_t features;
	const struct mem_table *mem;
	struct vring_desc *descriptors;
	struct vring_avail *avail;
	struct vring_used *used;
	inflight_t *records;		    /* NULL if the front end keeps none */
	const struct shared_map *dirty_log; /* NULL unless the VM is migrating */
	struct vq_counters *counters;
	uint16_t size;
	int call_fd; /* each may be -1, and stays the caller's */
	int kick_fd;
	int error_fd;
	struct vq_coalescing coalescing;
	const char *name;
	unsigned index;
	unsigned reactor;
};

enum head_state {
	HEAD_FREE,
	HEAD_BUSY,
	HEAD_MARKED, /* busy, and has been since vq_mark_requests() */
};

struct vq_region {
	uint64_t guest_address;
	uint64_t bytes;
	uint8_t *host;
};

struct vq {
	struct source source;
	struct vq_config config;

	/* Taking requests. */
	uint16_t next_avail;
	uint16_t seen_avail; /* the guest's index when we last looked */
	uint16_t replay_next, replay_count;
	bool draining;
	bool armed;
	uint8_t dma_turns; /* in a row, whose data went by DMA */
	_Atomic bool broken;
	uint64_t order;
	struct vq_region low, high; /* the last ones used, below 4 GiB and above */
	uint8_t *busy;		    /* a head_state for each */
	uint16_t *replay;	    /* heads that an earlier daemon left unfinished */
	SLIST_HEAD(, vq_request) free_requests;
	struct {
		unsigned count; /* of heads found, and then of requests taken */
		uint64_t bytes;
		uint16_t heads[SOURCE_BATCH];
		struct vq_request *requests[SOURCE_BATCH];
	} batch;

	/* Returning them. */
	uint16_t used_index;
	uint16_t judged_index; /* up to here the guest has had any interrupt that it wanted */
	uint16_t staged_count;
	bool ever_used;
	struct vring_used_elem *staged;
	struct poller publisher;
	struct {
		struct timer timer;
		uint64_t last_interrupt_ns;
		uint64_t window_start_ns;
		uint64_t window_start_count;
		bool above_threshold;
	} coalescer;
	uint16_t *put_back; /* heads, for vq_rewind() */
	uint16_t put_back_count;

	/* All in one reservation, which costs only what is touched. */
	uint8_t *requests, *fresh_requests, *requests_end;
	size_t request_stride;
	struct iovec *long_lists, *huge_lists;
	uint8_t free_huge_lists; /* a bit for each */
	void *reservation;
	size_t reserved_bytes;
};

/* ---- Control (life.c) ---- */

struct vq *vq_start(const struct vq_config *config, struct error *error);

/* Takes no new request from now on. True once all that were taken are back with the guest. */
bool vq_drain(struct vq *vq);
void vq_cancel_drain(struct vq *vq);

/* True if the guest has posted a request that will be taken. */
bool vq_has_work(struct vq *vq);

/* True if no request is outstanding between two passes. */
bool vq_is_idle(struct vq *vq);

/* For waiting until the requests now in flight have ended, while new ones go on. */
void vq_mark_requests(struct vq *vq);
bool vq_has_marked_requests(struct vq *vq);

/* After a drain. Returns the index of the first request that was not taken. */
uint16_t vq_free(struct vq *vq);

void vq_set_eventfds(struct vq *vq, int call_fd, int error_fd);
void vq_set_coalescing(struct vq *vq, struct vq_coalescing coalescing);

/*
 * Gives the queue a turn, and shows the guest what has finished. All that it has posted by now has
 * started once the `started` counter has reached what this returns.
 */
uint64_t vq_catch_up(struct vq *vq);

/* ---- Taking requests (avail.c, chain.c) ---- */

extern const struct source_ops vq_source_ops;

/* The next posted buffer, or NULL. */
struct vq_request *vq_pull(struct vq *vq);

/* For a guest that breaks the ring's rules: nothing more is taken until the queue is restarted. */
void vq_break(struct vq *vq, const char *why) COLD;
#define VQ_MEMORY_LOST "guest memory has been taken away"

/* unmapped.c. Takes the requests with such a buffer out of the batch. */
void vq_fail_unmapped(struct vq *vq) __attribute__((noinline));

/* Copies and checks the chain at `request->head`. False if it broke the queue, or must wait. */
bool vq_read_chain(struct vq *vq, struct vq_request *request);

void vq_return_long_list(struct vq_request *request) COLD;

static inline void vq_use_inline_segments(struct vq_request *request)
{
	request->segments =
		(struct iovec *)((uint8_t *)request + request->vq->config.handler->request_bytes);
	request->limit = request->segments + VQ_INLINE_SEGMENTS - VQ_SPARE_SEGMENTS;
	request->has_long_list = false;
}

/* Most guests have two regions and use them at random, so a branch here would be mispredicted. */
static inline struct vq_region *vq_likely_region(struct vq *vq, uint64_t address)
{
	return __builtin_expect_with_probability(address >> 32, 0, 0.5) ? &vq->high : &vq->low;
}

/* False if the range is empty, or not all in the likely region. */
static inline bool vq_locate(struct vq *vq, uint64_t address, uint32_t bytes, void **host)
{
	const struct vq_region *region = vq_likely_region(vq, address);
	uint64_t offset = address - region->guest_address;

	if (unlikely(offset >= region->bytes || bytes - UINT64_C(1) >= region->bytes - offset))
		return false;
	*host = region->host + offset;
	return true;
}

/* Returns how many segments the next `bytes` are, after splitting the last if need be. */
uint32_t vq_end_segment_at(struct vq_request *request, size_t bytes) __attribute__((noinline));

/* The request's next `bytes`, readable ones first, wherever its descriptors happen to end. */
static inline struct io_vec vq_take(struct vq_request *request, uint32_t bytes)
{
	struct iovec *first = request->next;
	uint32_t count;

	if (!bytes)
		return (struct io_vec){ first, 0, 0, request->vq->config.mem };
	count = likely(first->iov_len == bytes) ? 1 : vq_end_segment_at(request, bytes);
	request->next = first + count;
	return (struct io_vec){ first, count, bytes, request->vq->config.mem };
}

/* The same for all that is left before `end`, which is `writable` or the request's own end. */
static inline struct io_vec vq_take_rest(struct vq_request *request, struct iovec *end,
					 uint32_t bytes)
{
	struct iovec *first = request->next;

	request->next = end;
	return (struct io_vec){ first, end - first, bytes, request->vq->config.mem };
}

/*
 * Takes a header, and returns it in one piece: where it is, or else gathered in `spare`. Copy each
 * field out once, and then call vq_header_copied(), before checking any.
 */
static inline const void *vq_take_header(struct vq_request *request, void *spare, uint32_t bytes)
{
	struct io_vec header = vq_take(request, bytes);

	if (likely(header.count == 1))
		return header.iov->iov_base;
	io_cursor_read(&(struct io_cursor){ header.iov, 0 }, spare, bytes);
	return spare;
}

/* Or the compiler may read the guest's original again. */
static inline void vq_header_copied(void)
{
	atomic_signal_fence(memory_order_seq_cst);
}

/* Writes the start of an answer. Inline, so that a constant length is a move or two. */
static inline void vq_write(const struct io_vec *answer, const void *from, uint32_t bytes)
{
	if (likely(answer->count == 1))
		memcpy(answer->iov->iov_base, from, bytes);
	else
		io_vec_write(answer, 0, from, bytes);
}

/* ---- Returning requests (used.c) ---- */

void vq_used_init(struct vq *vq);

/* The guest sees it by the end of this pass. */
void vq_complete(struct vq_request *request, uint32_t written_bytes);

/* For a request too short to hold an answer. */
void vq_reject(struct vq_request *request, const char *why) COLD;

void vq_publish(struct vq *vq);
void vq_interrupt(struct vq *vq);
void vq_interrupt_if_wanted(struct vq *vq);

/* After writing guest memory. */
void vq_mark_dirty(struct vq *vq, const volatile void *host, size_t bytes);

/* ---- Putting requests back (put_back.c) ---- */

/*
 * Control. Cancels the requests that wait at a rate limit or for room. Call it again and again
 * during a drain that will not be called off.
 */
void vq_cancel_waiting(struct vq *vq);

/* In place of vq_complete(), for such a request. The next vq takes it anew. */
void vq_put_back(struct vq_request *request) COLD;

/* On the reactor, after the drain. Returns those requests to the available ring. */
void vq_rewind(struct vq *vq);

static inline bool vq_has_feature(const struct vq *vq, unsigned feature)
{
	return vq->config.features & BIT(feature);
}

/* The guest changes ring fields as it likes, so each is read once. */
#define ring_load(field)	 __atomic_load_n(&(field), __ATOMIC_ACQUIRE)
#define ring_store(field, value) __atomic_store_n(&(field), value, __ATOMIC_RELEASE)
