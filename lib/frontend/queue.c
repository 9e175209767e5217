/* A split ring, from the driver's side. */
#include <sys/eventfd.h>

#include "vm.h"

/* A driver that polls keeps its event index at least a quarter of the index range ahead. */
#define INDEX_QUARTERS 0xc000
#define INDEX_HALF     0x8000

static void say_when_to_interrupt(struct frontend_queue *queue, uint16_t seen)
{
	uint16_t event = queue->polling ? (seen & INDEX_QUARTERS) + INDEX_HALF : seen;

	if (queue->event_idx && event != queue->used_event) {
		queue->used_event = event;
		__atomic_store_n(&vring_used_event(&queue->ring), event, __ATOMIC_RELAXED);
	}
}

void frontend_queue_init(struct frontend_queue *queue, struct frontend *frontend, void *memory)
{
	*queue = (struct frontend_queue){
		.event_idx = frontend->config.event_idx,
		.polling = frontend->config.polling,
		.frontend = frontend,
	};
	queue->kick_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
	queue->call_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
	queue->error_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
	/* Laid out as Linux does on a modern device. */
	vring_init(&queue->ring, frontend->ring_size, memory, CACHE_LINE);
	if (queue->polling && !queue->event_idx)
		queue->ring.avail->flags = VRING_AVAIL_F_NO_INTERRUPT;
	say_when_to_interrupt(queue, 0);
}

void frontend_add(struct frontend_queue *queue, uint16_t head)
{
	queue->ring.avail->ring[queue->next_avail++ & (queue->ring.num - 1)] = head;
	queue->unannounced++;
}

void frontend_publish(struct frontend_queue *queue)
{
	__atomic_store_n(&queue->ring.avail->idx, queue->next_avail, __ATOMIC_RELEASE);
}

static bool wants_kick(const struct frontend_queue *queue)
{
	const struct vring *ring = &queue->ring;
	uint16_t oldest = queue->next_avail - MIN(queue->unannounced, ring->num);

	if (!queue->event_idx)
		return !(__atomic_load_n(&ring->used->flags, __ATOMIC_RELAXED) &
			 VRING_USED_F_NO_NOTIFY);
	return vring_need_event(__atomic_load_n(&vring_avail_event(ring), __ATOMIC_RELAXED),
				queue->next_avail, oldest);
}

void frontend_announce(struct frontend_queue *queue)
{
	if (!queue->unannounced)
		return;
	/* The back end asks for kicks and then looks at the index; we do the reverse. */
	atomic_thread_fence(memory_order_seq_cst);
	if (wants_kick(queue)) {
		eventfd_write(queue->kick_fd, 1);
		queue->kicks++;
	}
	queue->unannounced = 0;
}

uint16_t frontend_used_index(const struct frontend_queue *queue)
{
	return __atomic_load_n(&queue->ring.used->idx, __ATOMIC_ACQUIRE);
}

unsigned frontend_poll(struct frontend_queue *queue)
{
	uint16_t seen = frontend_used_index(queue);

	if (seen != queue->next_used)
		say_when_to_interrupt(queue, seen);
	return (uint16_t)(seen - queue->next_used);
}

uint32_t frontend_take(struct frontend_queue *queue)
{
	return queue->ring.used->ring[queue->next_used++ & (queue->ring.num - 1)].id;
}

uint64_t frontend_interrupts(struct frontend_queue *queue)
{
	eventfd_t count;

	if (!eventfd_read(queue->call_fd, &count))
		queue->interrupts += count;
	return queue->interrupts;
}
