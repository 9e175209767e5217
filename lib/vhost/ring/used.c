/* Returning requests: the used ring, the dirty log, and interrupts, each once for a batch. */
#include "vq.h"

#define LOG_PAGE_BYTES 4096
#define RATE_WINDOW_NS (10 * NS_PER_MS)

/* ---- The dirty log ---- */

void vq_mark_dirty(struct vq *vq, const volatile void *host, size_t bytes)
{
	const struct mem_region *region = mem_find_host(vq->config.mem, (const void *)host);
	const struct shared_map *log = vq->config.dirty_log;
	uint64_t start = region->guest_address + ((const uint8_t *)host - region->host);
	uint64_t page = start / LOG_PAGE_BYTES, end_page = howmany(start + bytes, LOG_PAGE_BYTES);

	if (unlikely(howmany(end_page, CHAR_BIT) > log->bytes)) {
		vq_break(vq, "the dirty log is too short for guest memory");
		end_page = log->bytes * CHAR_BIT;
	}
	while (page < end_page) {
		unsigned first = page % CHAR_BIT, count = MIN(CHAR_BIT - first, end_page - page);

		__atomic_fetch_or(&log->start[page / CHAR_BIT], (BIT(count) - 1) << first,
				  __ATOMIC_SEQ_CST);
		page += count;
	}
}

static void mark_request_dirty(const struct vq_request *request)
{
	for (const struct iovec *segment = request->writable; segment < request->end; segment++)
		vq_mark_dirty(request->vq, segment->iov_base, segment->iov_len);
}

/* ---- Interrupts ---- */

void vq_interrupt(struct vq *vq)
{
	vq->coalescer.last_interrupt_ns = reactor_now_ns();
	if (vq->config.call_fd < 0)
		return;
	counter_add(&vq->config.counters->interrupts, 1);
	if (unlikely(!reactor_signal(vq->config.call_fd))) {
		vq->config.call_fd = -1;
		vq_break(vq, "the front end made its interrupt eventfd block");
	}
}

void vq_interrupt_if_wanted(struct vq *vq)
{
	struct vring_avail *avail = vq->config.avail;
	uint16_t since = vq->judged_index;
	bool wanted;

	timer_stop(&vq->coalescer.timer);
	if (since == vq->used_index)
		return;
	vq->judged_index = vq->used_index;
	/* Pairs with the guest's fence between asking for an interrupt and looking at the ring. */
	atomic_thread_fence(memory_order_seq_cst);
	if (vq_has_feature(vq, VIRTIO_RING_F_EVENT_IDX))
		wanted = vring_need_event(ring_load(avail->ring[vq->config.size]), vq->used_index,
					  since);
	else
		wanted = !(ring_load(avail->flags) & VRING_AVAIL_F_NO_INTERRUPT);
	if (wanted)
		vq_interrupt(vq);
}

static void end_coalescing(struct timer *timer)
{
	vq_interrupt_if_wanted(container_of(timer, struct vq, coalescer.timer));
}

static bool is_above_threshold(struct vq *vq, uint64_t finished)
{
	uint64_t window_ns = reactor_now_ns() - vq->coalescer.window_start_ns;

	if (window_ns >= RATE_WINDOW_NS) {
		vq->coalescer.above_threshold =
			(finished - vq->coalescer.window_start_count) * NS_PER_S / window_ns >
			vq->config.coalescing.iops_threshold;
		vq->coalescer.window_start_ns = reactor_now_ns();
		vq->coalescer.window_start_count = finished;
	}
	return vq->coalescer.above_threshold;
}

/* Returns whether the interrupt is left to the timer. */
static bool coalesce(struct vq *vq)
{
	uint64_t finished = counter_read(&vq->config.counters->finished);
	uint64_t due_ns =
		vq->coalescer.last_interrupt_ns + vq->config.coalescing.delay_us * NS_PER_US;
	/* A guest with one request at a time can only be slowed by waiting. */
	bool alone = (uint16_t)(vq->used_index - vq->judged_index) == 1 &&
		     counter_read(&vq->config.counters->started) == finished;

	if (!is_above_threshold(vq, finished) || alone || due_ns <= reactor_now_ns())
		return false;
	if (!vq->coalescer.timer.running)
		timer_start(&vq->coalescer.timer, due_ns);
	return true;
}

/* ---- The used ring ---- */

/* The guest has these lines. Asked for now, those of all queues arrive side by side. */
static __attribute__((noinline)) void begin_batch(struct vq *vq)
{
	const struct vq_config *config = &vq->config;

	prefetch_to_write(&config->used->ring[vq->used_index & (config->size - 1)]);
	prefetch_to_write(&config->used->idx);
	prefetch_to_read(&config->avail->ring[config->size]);
	poller_wake(&vq->publisher);
}

static COLD void finish_unusual(struct vq_request *request)
{
	if (request->vq->config.dirty_log)
		mark_request_dirty(request);
	if (request->has_long_list)
		vq_return_long_list(request);
	poller_wake(&request->vq->publisher);
}

inline void vq_complete(struct vq_request *request, uint32_t written_bytes)
{
	struct vq *vq = request->vq;
	unsigned place = vq->staged_count++;

	vq->staged[place] = (struct vring_used_elem){ request->head, written_bytes };
	latency_record(&vq->config.counters->latency, request->taken_ns);
	SLIST_INSERT_HEAD(&vq->free_requests, request, link);
	/* Last, so that no register is saved for the call. */
	if (unlikely(vq->config.dirty_log || request->has_long_list))
		finish_unusual(request);
	else if (place == 0)
		begin_batch(vq);
}

void vq_reject(struct vq_request *request, const char *why)
{
	vq_break(request->vq, why);
	vq_complete(request, 0);
}

void vq_publish(struct vq *vq)
{
	const struct vring_used_elem *staged = vq->staged;
	struct vring_used *used = vq->config.used;
	inflight_t *records = vq->config.records;
	unsigned count = vq->staged_count, mask = vq->config.size - 1;
	uint16_t index = vq->used_index;

	if (count == 0)
		return;
	vq->staged_count = 0;
	counter_add(&vq->config.counters->finished, count);
	/* Any of them may have moved zeroes in place of the guest's data, so none is answered. */
	if (unlikely(vq->config.mem->lost)) {
		vq_break(vq, VQ_MEMORY_LOST);
		return;
	}
	for (unsigned i = 0; i < count; i++) {
		used->ring[index++ & mask] = staged[i];
		inflight_stage(records, staged[i].id);
	}
	ring_store(used->idx, index);
	/* A crash must not find them crossed off first. */
	atomic_signal_fence(memory_order_seq_cst);
	for (unsigned i = 0; i < count; i++) {
		inflight_end(records, staged[i].id);
		vq->busy[staged[i].id] = HEAD_FREE;
	}
	records->used_index = index;

	vq->used_index = index;
	vq->ever_used = true;
	if (unlikely(vq->config.dirty_log))
		vq_mark_dirty(vq, used, sizeof(*used) + vq->config.size * sizeof(used->ring[0]));
	if (likely(!vq->config.coalescing.delay_us) || !coalesce(vq))
		vq_interrupt_if_wanted(vq);
}

static enum poll_result publish_batch(struct poller *poller)
{
	struct vq *vq = container_of(poller, struct vq, publisher);

	/* A guest that gets answers will soon ask again, however long the disk took. */
	if (vq->config.handler->start)
		source_activate(&vq->source);
	vq_publish(vq);
	return POLL_DONE;
}

void vq_used_init(struct vq *vq)
{
	vq->used_index = vq->judged_index = ring_load(vq->config.used->idx);
	vq->publisher.poll = publish_batch;
	vq->coalescer.timer.expire = end_coalescing;
}
