/*
 * Taking requests from the available ring. Everything that a request consists of was just written
 * by another core, and each part says where the next is. So a batch is taken in stages, and each
 * stage asks for all the cache lines that the next will need.
 */
#include "vq.h"
#include "vscsi/pinned_map.h"

/* A queue's turn ends with this much work, so that large requests buy no larger share. */
#define TURN_WORK	(128 * KiB)
#define DESCRIPTOR_WORK 256

/* With DMA a byte costs far less: its page is only checked and listed. See note_dma(). */
#define DMA_WORK_SHIFT	   5
#define DMA_TURNS_TO_TRUST 16
#define FEW_COPIED_BYTES   (16 * KiB)

#define SMALLEST_BLOCK_BYTES 512
#define TABLE_PREFETCH_BYTES 512 /* further on, the CPU prefetches by itself */

/* ---- Kicks ---- */

/* While we poll, the index that the guest must kick at is kept this far ahead of it. */
#define KICK_HORIZON	  0x8000
#define KICK_HORIZON_STEP 0x4000

static void tell_guest_about_kicks(struct vq *vq)
{
	struct vring_used *used = vq->config.used;
	uint16_t *field = &used->flags, value = vq->armed ? 0 : VRING_USED_F_NO_NOTIFY;

	if (vq_has_feature(vq, VIRTIO_RING_F_EVENT_IDX)) {
		field = (uint16_t *)&used->ring[vq->config.size];
		value = vq->next_avail + (vq->armed ? 0 : KICK_HORIZON);
	}
	ring_store(*field, value);
	if (vq->config.dirty_log)
		vq_mark_dirty(vq, field, sizeof(*field));
}

static void set_armed(struct source *source, bool armed)
{
	struct vq *vq = container_of(source, struct vq, source);

	vq->armed = armed;
	tell_guest_about_kicks(vq);
	/* Pairs with the guest's fence between posting a request and deciding whether to kick. */
	atomic_thread_fence(memory_order_seq_cst);
}

/* ---- Requests ---- */

void vq_break(struct vq *vq, const char *why)
{
	if (atomic_exchange(&vq->broken, true))
		return;
	log_error("%s: queue %u is stopped until the guest resets it: %s", vq->config.name,
		  vq->config.index, why);
	if (vq->config.error_fd >= 0)
		reactor_signal(vq->config.error_fd);
}

static inline bool is_replaying(const struct vq *vq)
{
	return vq->replay_next != vq->replay_count;
}

static bool has_work(struct source *source)
{
	struct vq *vq = container_of(source, struct vq, source);

	return ((ring_load(vq->config.avail->idx) != vq->next_avail && !vq->draining) ||
		is_replaying(vq)) &&
	       !vq->broken;
}

/* Copies out the next heads, without yet moving past them. */
static inline unsigned peek_heads(struct vq *vq, uint16_t *heads, unsigned most)
{
	const struct vq_config *config = &vq->config;
	const struct vring_desc *descriptors = config->descriptors;
	const uint16_t *ring = config->avail->ring;
	unsigned count, mask = config->size - 1;

	if (unlikely(is_replaying(vq))) {
		count = MIN(most, (unsigned)vq->replay_count - vq->replay_next);
		memcpy(heads, vq->replay + vq->replay_next, count * sizeof(*heads));
		return count;
	}
	if (unlikely(vq->draining))
		return 0;
	if ((uint16_t)(vq->seen_avail - vq->next_avail) < most)
		vq->seen_avail = ring_load(config->avail->idx);
	count = (uint16_t)(vq->seen_avail - vq->next_avail);
	if (unlikely(count > config->size)) {
		vq_break(vq, "the available index is further ahead than the ring is long");
		return 0;
	}
	count = MIN(count, most);
	for (unsigned i = 0, slot = vq->next_avail; i < count; i++) {
		heads[i] = ring_load(ring[slot++ & mask]);
		prefetch_to_read(&descriptors[heads[i] & mask]);
	}
	return count;
}

static inline void prefetch_indirect_table(struct vq *vq, uint16_t head)
{
	const volatile struct vring_desc *first =
		&vq->config.descriptors[head & (vq->config.size - 1)];
	void *table;

	if (!(first->flags & VRING_DESC_F_INDIRECT) || !vq_locate(vq, first->addr, 1, &table))
		return;
	prefetch_to_read(table);
	for (size_t at = CACHE_LINE; at < first->len && at < TABLE_PREFETCH_BYTES; at += CACHE_LINE)
		prefetch_to_read((uint8_t *)table + at);
}

/* NULL if VQ_MAX_DEPTH are in flight. */
static inline struct vq_request *spare_request(struct vq *vq)
{
	if (unlikely(SLIST_EMPTY(&vq->free_requests))) {
		struct vq_request *fresh = (struct vq_request *)vq->fresh_requests;

		if (vq->fresh_requests == vq->requests_end)
			return NULL;
		vq->fresh_requests += vq->request_stride;
		fresh->vq = vq;
		vq_use_inline_segments(fresh);
		SLIST_INSERT_HEAD(&vq->free_requests, fresh, link);
	}
	return SLIST_FIRST(&vq->free_requests);
}

/*
 * A loop of its own: a prefetch that misses the TLB stalls the core, and only page walks that are
 * this close together overlap.
 */
static inline void prefetch_buffers(const struct vq *vq)
{
	bool dma = vq->config.mem->dma_ready;

	for (size_t i = 0, count = vq->batch.count; i < count; i++) {
		const struct vq_request *request = vq->batch.requests[i];
		const struct iovec *first = request->segments, *last = request->end - 1;
		bool ends_in_data;

		if (unlikely(request->writable > last || request->writable == first))
			continue;
		/* The header may straddle two lines. */
		prefetch_to_read((uint8_t *)first->iov_base + CACHE_LINE / 2);
		/* The chain ends in the answer and then data, or the other way round. */
		ends_in_data = last->iov_len >= SMALLEST_BLOCK_BYTES;
		prefetch_to_write((ends_in_data ? request->writable : last)->iov_base);
		if (dma)
			pinned_map_prefetch((ends_in_data ? last : last - 1)->iov_base);
	}
}

static inline struct vq_request *take(struct vq *vq, uint16_t head)
{
	struct vq_request *request;

	if (unlikely(head >= vq->config.size || vq->busy[head])) {
		vq_break(vq, "a request's head is out of range, or in use already");
		return NULL;
	}
	request = spare_request(vq);
	if (unlikely(!request))
		return NULL;
	request->head = head;
	request->taken_ns = reactor_now_ns();
	if (unlikely(!vq_read_chain(vq, request))) {
		if (request->has_long_list)
			vq_return_long_list(request);
		return NULL;
	}
	SLIST_REMOVE_HEAD(&vq->free_requests, link);
	vq->busy[head] = HEAD_BUSY;
	inflight_begin(vq->config.records, head, vq->order++);
	/* The header is needed soonest, so it cannot wait for prefetch_buffers(). */
	prefetch_to_read(request->segments->iov_base);
	return request;
}

static inline size_t count_descriptors(const struct vq_request *request)
{
	return request->end - request->segments + request->empty_descriptors;
}

static inline void move_past(struct vq *vq, unsigned count)
{
	uint16_t before = vq->next_avail;

	if (unlikely(is_replaying(vq))) {
		vq->replay_next += count;
		return;
	}
	vq->next_avail += count;
	vq->source.polled[1] = &vq->config.avail->ring[vq->next_avail & (vq->config.size - 1)];
	if (unlikely((before ^ vq->next_avail) & KICK_HORIZON_STEP) && !vq->armed)
		tell_guest_about_kicks(vq);
}

/* ---- The stages ---- */

static inline unsigned find_heads(struct vq *vq, unsigned most)
{
	vq->batch.count = likely(!vq->broken) ? peek_heads(vq, vq->batch.heads, most) : 0;
	return vq->batch.count;
}

static unsigned poll_ring(struct source *source)
{
	return find_heads(container_of(source, struct vq, source), SOURCE_BATCH);
}

static void prefetch_tables(struct source *source)
{
	struct vq *vq = container_of(source, struct vq, source);

	for (unsigned i = 0; i < vq->batch.count; i++)
		prefetch_indirect_table(vq, vq->batch.heads[i]);
	/* With many VMs, these have left the cache since the last turn. */
	prefetch_to_read(vq->config.mem);
	prefetch_to_read(vq->config.records);
	prefetch_to_write(vq->config.counters);
}

static void take_requests(struct source *source)
{
	struct vq *vq = container_of(source, struct vq, source);
	unsigned found = vq->batch.count, count = 0;
	unsigned shift = vq->dma_turns == DMA_TURNS_TO_TRUST ? DMA_WORK_SHIFT : 0;
	uint64_t bytes = 0, descriptor_work = 0;

	if (unlikely(vq->config.mem->lost)) {
		vq_break(vq, VQ_MEMORY_LOST);
		found = 0;
	}
	while (count < found && (bytes >> shift) + descriptor_work < TURN_WORK) {
		struct vq_request *request = take(vq, vq->batch.heads[count]);

		if (unlikely(!request))
			break;
		bytes += request->readable_bytes + request->writable_bytes;
		descriptor_work += count_descriptors(request) * DESCRIPTOR_WORK;
		vq->batch.requests[count++] = request;
	}
	vq->batch.count = count;
	vq->batch.bytes = bytes;
	prefetch_buffers(vq);
	move_past(vq, count);
	counter_add(&vq->config.counters->started, count);
	counter_add(&vq->config.counters->work, (bytes >> shift) + descriptor_work);
}

/*
 * Whether a request is copied shows only once it has started. So a queue pays DMA's price after
 * several turns in which next to nothing was copied, and the full price again as soon as much is.
 */
static inline void note_dma(struct vq *vq, uint64_t dma_bytes)
{
	if (vq->batch.bytes > dma_bytes + FEW_COPIED_BYTES)
		vq->dma_turns = 0;
	else if (vq->dma_turns < DMA_TURNS_TO_TRUST && dma_bytes)
		vq->dma_turns++;
}

static void start_requests(struct source *source)
{
	struct vq *vq = container_of(source, struct vq, source);
	uint64_t checked_before = pinned_bytes_checked;

	if (unlikely(vq->config.mem->has_unmapped))
		vq_fail_unmapped(vq);
	vq->config.handler->start(vq, vq->batch.requests, vq->batch.count);
	note_dma(vq, pinned_bytes_checked - checked_before);
}

struct vq_request *vq_pull(struct vq *vq)
{
	if (find_heads(vq, 1))
		take_requests(&vq->source);
	return vq->batch.count ? vq->batch.requests[0] : NULL;
}

const struct source_ops vq_source_ops = {
	.poll = poll_ring,
	.stages = { prefetch_tables, take_requests, start_requests },
	.has_work = has_work,
	.set_armed = set_armed,
};
