/* The I/O path over TCP. */
#include "io_queue.h"

#include <stdlib.h>
#include <sys/eventfd.h>

#include "nvme/slots.h"

/*
 * Each look at a socket is a system call, which delays the reactor's other disks. So the gap
 * between two looks grows with the silence. A long gap is left to a timer, and the reactor may
 * sleep.
 */
#define SILENCE_PER_GAP 16
#define TIMER_GAP_NS	NS_PER_MS
#define MAX_GAP_NS	(20 * NS_PER_MS)

/*
 * A send costs as much as the rest of several requests, here and at the target. So while the target
 * has other work and requests keep coming, they are held back for a moment and sent together.
 */
#define FULL_BATCH  32
#define MAX_LULL_NS (2 * NS_PER_US)
#define MAX_HOLD_NS (20 * NS_PER_US)

COLD static void wake_watch(const struct tcp_queue *queue)
{
	eventfd_write(queue->wake_fd, 1);
}

COLD static void raise_flag(const struct tcp_queue *queue, _Atomic bool *flag)
{
	if (!atomic_exchange(flag, true))
		wake_watch(queue);
}

/* ---- Commands ---- */

COLD static void complete_with_path_error(struct tcp_queue *queue,
					  struct nvme_completion completion)
{
	switch (nvme_status_of(&completion)) {
	case NVME_STATUS(PATH, ANA_PERSISTENT_LOSS):
	case NVME_STATUS(PATH, ANA_INACCESSIBLE):
	case NVME_STATUS(PATH, ANA_TRANSITION):
		raise_flag(queue, &queue->saw_ana_status);
		break;
	/* Only we may say these. */
	case NVME_STATUS_GAVE_UP:
	case NVME_STATUS_NOT_SENT:
	case NVME_STATUS_UNANSWERED:
		completion.status_and_phase = NVME_STATUS(PATH, ANA_INTERNAL_PATH_ERROR) << 1;
		break;
	default:
		break;
	}
	nvme_complete(&queue->queue, &completion);
}

static void complete(struct tcp_connection *connection, const struct nvme_completion *completion)
{
	struct tcp_queue *queue = container_of(connection, struct tcp_queue, connection);

	if (unlikely(nvme_status_type(nvme_status_of(completion)) == NVME_SCT_PATH))
		complete_with_path_error(queue, *completion);
	else
		nvme_complete(&queue->queue, completion);
}

static void start(struct nvme_channel *channel, struct nvme_request *request)
{
	struct tcp_queue *queue = tcp_queue_of(channel->queue);
	struct nvme_slot *slot = nvme_take_slot(&queue->queue, channel->ns, request);
	const struct io_vec *data = NULL;
	struct tcp_command *command;
	enum nvme_payload payload;
	struct io_vec range;

	if (unlikely(!slot)) {
		if (!queue->wanted)
			raise_flag(queue, &queue->wanted);
		return;
	}
	command = slot->context;
	payload = nvme_build(&command->entry, request, channel->ns, slot);
	if (likely(payload == NVME_PAYLOAD_DATA)) {
		data = request->data;
	} else if (payload == NVME_PAYLOAD_RANGE) {
		command->range = nvme_range_of(request);
		range = io_vec_over(&command->segment, &command->range, sizeof(command->range));
		data = &range;
	}
	tcp_enqueue(&queue->connection, command, data, complete);
	if (!queue->held++)
		queue->held_since_ns = reactor_now_ns();
	queue->progress_ns = queue->started_ns = reactor_now_ns();
	queue->next_try_ns = 0;
	poller_wake(&queue->queue.poller);
}

/* ---- Failing ---- */

static uint16_t verdict(struct nvme_queue *queue, const struct nvme_slot *slot)
{
	return tcp_may_have_left(&tcp_queue_of(queue)->connection, slot->context)
		       ? NVME_STATUS_UNANSWERED
		       : NVME_STATUS_NOT_SENT;
}

static void stop_here(void *arg)
{
	struct tcp_queue *queue = arg;

	timer_stop(&queue->silence_timer);
	nvme_cut_off(&queue->queue, NVME_STATUS_NOT_SENT, verdict);
}

/* ---- Polling ---- */

static bool is_batch_growing(const struct tcp_queue *queue)
{
	return queue->held && queue->held < MIN(FULL_BATCH, queue->queue.outstanding) &&
	       reactor_now_ns() - queue->started_ns < MAX_LULL_NS &&
	       reactor_now_ns() - queue->held_since_ns < MAX_HOLD_NS;
}

static bool exchange(struct tcp_queue *queue)
{
	bool sent = false;

	if (tcp_has_unsent(&queue->connection) && !is_batch_growing(queue)) {
		queue->held = 0;
		sent = tcp_send(&queue->connection);
	}
	return tcp_receive(&queue->connection) || sent;
}

static void end_gap(struct timer *timer)
{
	poller_wake(&container_of(timer, struct tcp_queue, silence_timer)->queue.poller);
}

static enum poll_result back_off(struct tcp_queue *queue)
{
	uint64_t gap_ns =
		MIN((reactor_now_ns() - queue->progress_ns) / SILENCE_PER_GAP, MAX_GAP_NS);

	queue->next_try_ns = reactor_now_ns() + gap_ns;
	if (gap_ns < TIMER_GAP_NS)
		return POLL_WAITING;
	timer_start(&queue->silence_timer, queue->next_try_ns);
	return POLL_DONE;
}

static enum poll_result poll_queue(struct poller *poller)
{
	struct tcp_queue *queue = container_of(poller, struct tcp_queue, queue.poller);
	bool progress;

	if (unlikely(!STAILQ_EMPTY(&queue->queue.refused)))
		nvme_finish_refused(&queue->queue);
	if (!queue->queue.running || !queue->queue.outstanding)
		return POLL_DONE;
	if (reactor_now_ns() < queue->next_try_ns)
		return queue->silence_timer.running ? POLL_DONE : POLL_WAITING;
	if (unlikely(queue->silence_timer.running))
		timer_stop(&queue->silence_timer);

	progress = exchange(queue);
	if (unlikely(queue->connection.failed)) {
		stop_here(queue);
		wake_watch(queue);
		return POLL_DONE;
	}
	if (unlikely(reactor_now_ns() >= queue->queue.next_check_ns)) {
		nvme_check_deadlines(&queue->queue);
		if (queue->queue.trouble)
			wake_watch(queue);
	}
	if (!progress)
		return back_off(queue);
	queue->progress_ns = reactor_now_ns();
	return queue->queue.outstanding ? POLL_PROGRESS : POLL_DONE;
}

/* ---- Control ---- */

void tcp_queue_init(struct tcp_queue *queue, int wake_fd)
{
	queue->wake_fd = wake_fd;
	queue->silence_timer.expire = end_gap;
	queue->queue.start = start;
	queue->queue.poller.poll = poll_queue;
	queue->queue.passes_path_errors = true;
	for (uint32_t i = 0; i < queue->queue.depth; i++)
		queue->queue.slots[i].context = &queue->connection.commands[i];
}

void tcp_queue_stop(struct tcp_queue *queue)
{
	reactor_call(queue->queue.reactor, stop_here, queue);
	tcp_connection_close(&queue->connection);
	queue->connected = false;
}

void tcp_queue_free(struct tcp_queue *queue)
{
	nvme_queue_destroy(&queue->queue);
	tcp_connection_destroy(&queue->connection);
	free(queue);
}
