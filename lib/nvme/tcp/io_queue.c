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

_Static_assert(TCP_QUEUE_CONNECTIONS *TCP_CONNECTION_DEPTH <= NVME_MAX_QUEUE_ENTRIES,
	       "a command's ID names its slot");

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
		/* It is about this controller alone, whatever the target says of retrying. */
		completion.status_and_phase &= ~(NVME_SC_DNR << 1);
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
	struct tcp_io_connection *io =
		container_of(connection, struct tcp_io_connection, connection);

	io->outstanding--;
	if (unlikely(nvme_status_type(nvme_status_of(completion)) == NVME_SCT_PATH))
		complete_with_path_error(io->queue, *completion);
	else
		nvme_complete(&io->queue->queue, completion);
}

static void note_crowding(struct tcp_queue *queue)
{
	if (!queue->wants_connection && ++queue->crowded > queue->queue.depth)
		raise_flag(queue, &queue->wants_connection);
}

/* The first with room: a light load then goes in one batch, and leaves the others idle. */
static struct tcp_io_connection *choose_connection(const struct tcp_queue *queue)
{
	struct tcp_io_connection *const *io = queue->connections;

	while ((*io)->outstanding == queue->connection_depth)
		io++;
	return *io;
}

static struct tcp_command *command_of(const struct nvme_slot *slot)
{
	const struct tcp_io_connection *io = slot->context;

	return &io->connection.commands[slot->command_id % NVME_MAX_QUEUE_ENTRIES];
}

static void start(struct nvme_channel *channel, struct nvme_request *request)
{
	struct tcp_queue *queue = tcp_queue_of(channel->queue);
	struct nvme_slot *slot = nvme_take_slot(&queue->queue, channel->ns, request);
	const struct io_vec *data = NULL;
	struct tcp_io_connection *io;
	struct tcp_command *command;
	enum nvme_payload payload;
	struct io_vec range;

	if (unlikely(!slot)) {
		note_crowding(queue);
		return;
	}
	slot->context = io = choose_connection(queue);
	slot->queue_id = io->queue_id;
	command = command_of(slot);
	payload = nvme_build(&command->entry, request, channel->ns, slot);
	if (likely(payload == NVME_PAYLOAD_DATA)) {
		data = request->data;
	} else if (payload == NVME_PAYLOAD_RANGE) {
		command->range = nvme_range_of(request);
		range = io_vec_over(&command->segment, &command->range, sizeof(command->range));
		data = &range;
	}
	tcp_enqueue(&io->connection, command, data, complete);
	io->outstanding++;
	if (!io->held++)
		io->held_since_ns = reactor_now_ns();
	io->progress_ns = io->started_ns = reactor_now_ns();
	io->next_try_ns = 0;
	poller_wake(&io->poller);
}

/* ---- Failing ---- */

static uint16_t verdict(const struct nvme_slot *slot)
{
	const struct tcp_io_connection *io = slot->context;

	return tcp_may_have_left(&io->connection, command_of(slot)) ? NVME_STATUS_UNANSWERED
								    : NVME_STATUS_NOT_SENT;
}

static void cut_off(struct tcp_queue *queue)
{
	nvme_cut_off(&queue->queue, NVME_STATUS_NOT_SENT, verdict);
}

static enum poll_result finish_refused(struct poller *poller)
{
	nvme_finish_refused(container_of(poller, struct nvme_queue, poller));
	return POLL_DONE;
}

/* ---- Polling ---- */

static bool is_batch_growing(const struct tcp_io_connection *io)
{
	return io->held && io->held < MIN(FULL_BATCH, io->outstanding) &&
	       reactor_now_ns() - io->started_ns < MAX_LULL_NS &&
	       reactor_now_ns() - io->held_since_ns < MAX_HOLD_NS;
}

static bool exchange(struct tcp_io_connection *io)
{
	bool sent = false;

	if (tcp_has_unsent(&io->connection) && !is_batch_growing(io)) {
		io->held = 0;
		sent = tcp_send(&io->connection);
	}
	return tcp_receive(&io->connection) || sent;
}

static void end_gap(struct timer *timer)
{
	poller_wake(&container_of(timer, struct tcp_io_connection, silence_timer)->poller);
}

static enum poll_result back_off(struct tcp_io_connection *io)
{
	uint64_t gap_ns = MIN((reactor_now_ns() - io->progress_ns) / SILENCE_PER_GAP, MAX_GAP_NS);

	io->next_try_ns = reactor_now_ns() + gap_ns;
	if (gap_ns < TIMER_GAP_NS)
		return POLL_WAITING;
	timer_start(&io->silence_timer, io->next_try_ns);
	return POLL_DONE;
}

static enum poll_result poll_connection(struct poller *poller)
{
	struct tcp_io_connection *io = container_of(poller, struct tcp_io_connection, poller);
	struct tcp_queue *queue = io->queue;
	bool progress;

	if (!queue->queue.running || !io->outstanding)
		return POLL_DONE;
	if (reactor_now_ns() < io->next_try_ns)
		return io->silence_timer.running ? POLL_DONE : POLL_WAITING;
	if (unlikely(io->silence_timer.running))
		timer_stop(&io->silence_timer);

	progress = exchange(io);
	if (unlikely(io->connection.failed)) {
		cut_off(queue);
		wake_watch(queue);
		return POLL_DONE;
	}
	if (unlikely(reactor_now_ns() >= queue->queue.next_check_ns)) {
		nvme_check_deadlines(&queue->queue);
		if (queue->queue.trouble)
			wake_watch(queue);
	}
	if (!progress)
		return back_off(io);
	io->progress_ns = reactor_now_ns();
	if (!queue->queue.outstanding)
		queue->crowded = 0;
	return io->outstanding ? POLL_PROGRESS : POLL_DONE;
}

/* ---- Control ---- */

struct tcp_queue *tcp_queue_create(const char *name, unsigned reactor, uint32_t connection_depth,
				   int wake_fd)
{
	struct tcp_queue *queue = xalloc(sizeof(*queue));

	nvme_queue_init(&queue->queue, name, reactor, 0);
	queue->queue.start = start;
	queue->queue.poller.poll = finish_refused;
	queue->queue.passes_path_errors = true;
	queue->connection_depth = connection_depth;
	queue->wake_fd = wake_fd;
	return queue;
}

static void add_here(void *arg)
{
	struct tcp_io_connection *io = arg;
	struct tcp_queue *queue = io->queue;

	queue->connections[queue->connection_count++] = io;
	queue->crowded = 0;
	queue->wants_connection = false;
	nvme_queue_deepen(&queue->queue, queue->connection_depth);
}

void tcp_queue_add(struct tcp_queue *queue, struct tcp_io_connection *io)
{
	io->queue = queue;
	io->poller.poll = poll_connection;
	io->silence_timer.expire = end_gap;
	reactor_call(queue->queue.reactor, add_here, io);
}

static void stop_here(void *arg)
{
	struct tcp_queue *queue = arg;

	for (unsigned i = 0; i < queue->connection_count; i++) {
		poller_cancel(&queue->connections[i]->poller);
		timer_stop(&queue->connections[i]->silence_timer);
	}
	cut_off(queue);
}

void tcp_queue_stop(struct tcp_queue *queue)
{
	reactor_call(queue->queue.reactor, stop_here, queue);
	for (unsigned i = 0; i < queue->connection_count; i++)
		tcp_connection_close(&queue->connections[i]->connection);
}

void tcp_io_connection_free(struct tcp_io_connection *io)
{
	tcp_connection_destroy(&io->connection);
	free(io);
}

void tcp_queue_free(struct tcp_queue *queue)
{
	nvme_queue_destroy(&queue->queue);
	for (unsigned i = 0; i < queue->connection_count; i++)
		tcp_io_connection_free(queue->connections[i]);
	free(queue);
}
