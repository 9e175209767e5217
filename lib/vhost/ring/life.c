/* Handing a virtqueue to a reactor, changing it there, and taking it back. */
#include "vq.h"

/* Lays the parts out after the vq, and returns their end. With `vq` NULL it only measures. */
static size_t lay_out(struct vq *vq, const struct vq_config *config)
{
	size_t stride =
		roundup(config->handler->request_bytes + VQ_INLINE_SEGMENTS * sizeof(struct iovec),
			2 * CACHE_LINE) +
		CACHE_LINE; /* odd, to spread over the cache's sets */
	size_t depth = MIN(config->size, VQ_MAX_DEPTH);
	size_t busy = roundup(sizeof(*vq), CACHE_LINE);
	size_t staged = roundup(busy + config->size, CACHE_LINE);
	size_t requests = roundup(staged + config->size * sizeof(*vq->staged), CACHE_LINE);
	size_t records = requests + depth * stride;
	size_t replay = records + (config->records ? 0 : inflight_queue_bytes(config->size));
	size_t put_back = replay + config->size * sizeof(*vq->replay);
	size_t long_lists = roundup(put_back + config->size * sizeof(*vq->put_back), CACHE_LINE);
	size_t huge_lists = long_lists + depth * VQ_LONG_SEGMENTS * sizeof(struct iovec);

	if (vq) {
		uint8_t *start = (uint8_t *)vq;

		vq->staged = (struct vring_used_elem *)(start + staged);
		vq->replay = (uint16_t *)(start + replay);
		vq->put_back = (uint16_t *)(start + put_back);
		vq->busy = start + busy;
		/* Private records where the front end keeps none, so that requests need not ask. */
		vq->config.records = config->records ?: (inflight_t *)(start + records);
		vq->requests = vq->fresh_requests = start + requests;
		vq->requests_end = start + records;
		vq->request_stride = stride;
		vq->long_lists = (struct iovec *)(start + long_lists);
		vq->huge_lists = (struct iovec *)(start + huge_lists);
		vq->free_huge_lists = BIT(VQ_HUGE_LISTS) - 1;
	}
	return huge_lists + sizeof(struct iovec) * VQ_HUGE_LISTS * VQ_HUGE_SEGMENTS;
}

static bool is_polled(const struct vq *vq)
{
	return vq->config.handler->start;
}

static int recover(struct vq *vq, struct error *error)
{
	bool had_records = vq->config.records->version != 0;
	int count = inflight_recover(vq->config.records, vq->config.size, vq->used_index,
				     vq->replay, error);

	if (count < 0)
		return count;
	vq->ever_used |= had_records;
	if (is_polled(vq)) {
		vq->replay_count = count;
		vq->next_avail += count;
		/* Those that are not replayed before another crash must still sort first. */
		for (int i = 0; i < count; i++)
			inflight_begin(vq->config.records, vq->replay[i], vq->order++);
	} else {
		/* Its buffers are used in order, so they are simply still in the ring. */
		for (int i = 0; i < count; i++)
			inflight_end(vq->config.records, vq->replay[i]);
	}
	vq->seen_avail = vq->next_avail;
	return 0;
}

static void attach(void *arg)
{
	struct vq *vq = arg;

	if (is_polled(vq))
		source_add(&vq->source);
	/* The last daemon may have died before it could. */
	if (vq->ever_used)
		vq_interrupt(vq);
}

/* Queues that all began at the start of a page would compete for the same few cache sets. */
static size_t next_cache_colour(void)
{
	static _Atomic size_t queues;

	return queues++ * 5 * CACHE_LINE % (PAGE_BYTES - roundup(sizeof(struct vq), CACHE_LINE));
}

struct vq *vq_start(const struct vq_config *config, struct error *error)
{
	size_t colour = next_cache_colour(), bytes = colour + lay_out(NULL, config);
	uint8_t *reservation = mem_reserve(bytes, error);
	struct vq *vq;

	if (!reservation)
		return NULL;
	vq = (struct vq *)(reservation + colour);
	vq->config = *config;
	vq->reservation = reservation;
	vq->reserved_bytes = bytes;
	lay_out(vq, config);
	vq->source = (struct source){ .ops = &vq_source_ops,
				      .eventfd = config->kick_fd,
				      .polled = { &config->avail->idx, config->avail->ring } };
	vq_used_init(vq);
	/*
	 * Every request that was ever taken is in the used ring or in the records, so these say
	 * where to go on. The front end's base does not: cloud-hypervisor's can lie past requests
	 * that nobody has taken, and QEMU's before those that a stopping daemon has finished.
	 */
	vq->next_avail = vq->seen_avail = vq->used_index;
	vq->ever_used = vq->used_index != 0;
	if (config->records && recover(vq, error)) {
		mem_unreserve(reservation, bytes);
		return NULL;
	}
	reactor_call(config->reactor, attach, vq);
	return vq;
}

struct change {
	struct vq *vq;
	int call_fd, error_fd;
	struct vq_coalescing coalescing;
	bool idle;
	uint64_t posted;
};

static void check_idle(void *arg)
{
	struct change *change = arg;
	const struct vq_counters *counters = change->vq->config.counters;

	vq_publish(change->vq);
	change->idle = counter_read(&counters->started) == counter_read(&counters->finished);
}

bool vq_is_idle(struct vq *vq)
{
	struct change change = { .vq = vq };

	reactor_call(vq->config.reactor, check_idle, &change);
	return change.idle;
}

static void mark_requests(void *arg)
{
	struct vq *vq = arg;

	for (unsigned head = 0; head < vq->config.size; head++)
		if (vq->busy[head])
			vq->busy[head] = HEAD_MARKED;
}

void vq_mark_requests(struct vq *vq)
{
	reactor_call(vq->config.reactor, mark_requests, vq);
}

static void check_marks(void *arg)
{
	struct change *change = arg;

	change->idle = !memchr(change->vq->busy, HEAD_MARKED, change->vq->config.size);
}

bool vq_has_marked_requests(struct vq *vq)
{
	struct change change = { .vq = vq };

	reactor_call(vq->config.reactor, check_marks, &change);
	return !change.idle;
}

static void check_work(void *arg)
{
	struct change *change = arg;

	change->idle = !vq_source_ops.has_work(&change->vq->source);
}

bool vq_has_work(struct vq *vq)
{
	struct change change = { .vq = vq };

	reactor_call(vq->config.reactor, check_work, &change);
	return !change.idle;
}

static void check_drained(void *arg)
{
	struct change *change = arg;

	change->vq->draining = true;
	check_idle(change);
	/* What an earlier daemon took from the ring is ours to finish too. */
	change->idle &= !vq_source_ops.has_work(&change->vq->source);
}

bool vq_drain(struct vq *vq)
{
	struct change change = { .vq = vq };

	reactor_call(vq->config.reactor, check_drained, &change);
	return change.idle;
}

static void take_again(void *arg)
{
	struct vq *vq = arg;

	vq->draining = false;
	if (is_polled(vq))
		source_activate(&vq->source);
}

void vq_cancel_drain(struct vq *vq)
{
	reactor_call(vq->config.reactor, take_again, vq);
}

static void detach(void *arg)
{
	struct vq *vq = arg;

	poller_cancel(&vq->publisher);
	vq_rewind(vq);
	vq_interrupt_if_wanted(vq);
	if (is_polled(vq)) {
		source_remove(&vq->source);
		vq_source_ops.set_armed(&vq->source, true); /* as the next back end may expect */
	}
}

uint16_t vq_free(struct vq *vq)
{
	uint16_t base;

	reactor_call(vq->config.reactor, detach, vq);
	base = vq->next_avail;
	mem_unreserve(vq->reservation, vq->reserved_bytes);
	return base;
}

static void swap_eventfds(void *arg)
{
	struct change *change = arg;
	struct vq *vq = change->vq;
	bool new_call_fd = vq->config.call_fd != change->call_fd;

	vq->config.call_fd = change->call_fd;
	vq->config.error_fd = change->error_fd;
	/* QEMU may no longer be listening to the one that had the last interrupt. */
	if (new_call_fd && vq->ever_used)
		vq_interrupt(vq);
}

void vq_set_eventfds(struct vq *vq, int call_fd, int error_fd)
{
	reactor_call(vq->config.reactor, swap_eventfds,
		     &(struct change){ .vq = vq, .call_fd = call_fd, .error_fd = error_fd });
}

static void swap_coalescing(void *arg)
{
	struct change *change = arg;

	change->vq->config.coalescing = change->coalescing;
	vq_interrupt_if_wanted(change->vq);
}

void vq_set_coalescing(struct vq *vq, struct vq_coalescing coalescing)
{
	reactor_call(vq->config.reactor, swap_coalescing,
		     &(struct change){ .vq = vq, .coalescing = coalescing });
}

static void catch_up(void *arg)
{
	struct change *change = arg;
	struct vq *vq = change->vq;
	const counter_t *started = &vq->config.counters->started;
	uint16_t posted = ring_load(vq->config.avail->idx) - vq->next_avail;

	change->posted = counter_read(started) + (vq->replay_count - vq->replay_next) + posted;
	if (is_polled(vq) && vq_source_ops.has_work(&vq->source)) {
		source_activate(&vq->source);
		source_serve(&vq->source);
	}
	vq_publish(vq);
}

uint64_t vq_catch_up(struct vq *vq)
{
	struct change change = { .vq = vq };

	reactor_call(vq->config.reactor, catch_up, &change);
	return change.posted;
}
