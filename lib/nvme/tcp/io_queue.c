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
 * A send costs as much as the rest of several requests, here and at the target, and so does a
 * guest's interrupt. So while requests or answers keep coming, they are held back for a moment and
 * passed on together. A lone one never is.
 */
#define FULL_BATCH  128
#define MAX_LULL_NS (2 * NS_PER_US)
#define MAX_HOLD_NS (100 * NS_PER_US)

/*
 * Each answer buys its batch this much time. So a batch keeps growing only while answers come
 * faster than 350,000 a second of 4 KiB, or 43,000 of 64 KiB.
 */
#define HOLD_NS_PER_ANSWER 1500
#define BYTES_PER_HOLD_NS  3

_Static_assert(NVME_MAX_QUEUE_ENTRIES >= TCP_QUEUE_CONNECTIONS * TCP_CONNECTION_DEPTH,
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

COLD static uint16_t vet_path_error(struct tcp_queue *queue,
				    const struct nvme_completion *completion)
{
	switch (nvme_status_of(completion)) {
	case NVME_STATUS(PATH, ANA_PERSISTENT_LOSS):
	case NVME_STATUS(PATH, ANA_INACCESSIBLE):
	case NVME_STATUS(PATH, ANA_TRANSITION):
		raise_flag(queue, &queue->saw_ana_status);
		/* It is about this controller alone, whatever the target says of retrying. */
		return nvme_status_of(completion) << 1;
	/* Only we may say these. */
	case NVME_STATUS_GAVE_UP:
	case NVME_STATUS_NOT_SENT:
	case NVME_STATUS_UNANSWERED:
		return NVME_STATUS(PATH, ANA_INTERNAL_PATH_ERROR) << 1;
	default:
		return completion->status_and_phase;
	}
}

static void note_answer(struct tcp_connection *connection, const struct nvme_completion *completion)
{
	struct tcp_io_connection *io =
		container_of(connection, struct tcp_io_connection, connection);
	struct tcp_answer answer = { completion->id, completion->status_and_phase };
	struct tcp_queue *queue = io->queue;

	if (unlikely(nvme_status_type(nvme_status_of(completion)) == NVME_SCT_PATH))
		answer.status_and_phase = vet_path_error(queue, completion);
	if (!queue->answer_count)
		queue->answered_since_ns = reactor_now_ns();
	queue->answers[queue->answer_count++] = answer;
	queue->answered_bytes += connection->commands[answer.id % NVME_MAX_QUEUE_ENTRIES].bytes;
	io->outstanding--;
}

static void complete_answered(struct tcp_queue *queue)
{
	for (const struct tcp_answer *answer = queue->answers;
	     answer < queue->answers + queue->answer_count; answer++)
		nvme_complete(
			&queue->queue,
			&(struct nvme_completion){ .id = answer->id,
						   .status_and_phase = answer->status_and_phase });
	queue->answered_bytes = queue->answer_count = 0;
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
	tcp_enqueue(&io->connection, command, data, note_answer);
	io->outstanding++;
	if (!queue->held++)
		queue->held_since_ns = reactor_now_ns();
	queue->progress_ns = queue->started_ns = reactor_now_ns();
	queue->next_try_ns = 0;
	poller_wake(&queue->queue.poller);
}

/* ---- Failing ---- */

static uint16_t verdict(const struct nvme_slot *slot)
{
	const struct tcp_io_connection *io = slot->context;

	return tcp_may_have_left(&io->connection, command_of(slot)) ? NVME_STATUS_UNANSWERED
								    : NVME_STATUS_NOT_SENT;
}

static void stop_here(void *arg)
{
	struct tcp_queue *queue = arg;

	timer_stop(&queue->silence_timer);
	complete_answered(queue);
	nvme_cut_off(&queue->queue, NVME_STATUS_NOT_SENT, verdict);
}

/* ---- Polling ---- */

static bool is_batch_growing(const struct tcp_queue *queue)
{
	return queue->held && queue->held < FULL_BATCH && queue->queue.outstanding > 1 &&
	       reactor_now_ns() - queue->started_ns < MAX_LULL_NS &&
	       reactor_now_ns() - queue->held_since_ns < MAX_HOLD_NS;
}

static bool send_batches(struct tcp_queue *queue)
{
	bool sent = false;

	if (is_batch_growing(queue))
		return false;
	queue->held = 0;
	for (unsigned i = 0; i < queue->connection_count; i++)
		if (tcp_has_unsent(&queue->connections[i]->connection))
			sent |= tcp_send(&queue->connections[i]->connection);
	return sent;
}

static bool are_answers_gathering(const struct tcp_queue *queue)
{
	uint64_t hold_ns = queue->answer_count * HOLD_NS_PER_ANSWER +
			   queue->answered_bytes / BYTES_PER_HOLD_NS;

	return queue->answer_count > 1 && queue->answer_count < queue->queue.outstanding &&
	       reactor_now_ns() - queue->answered_since_ns < MIN(hold_ns, MAX_HOLD_NS);
}

static bool receive_batches(struct tcp_queue *queue)
{
	bool received = false;

	for (unsigned i = 0; i < queue->connection_count; i++)
		if (queue->connections[i]->outstanding)
			received |= tcp_receive(&queue->connections[i]->connection);
	if (!queue->answer_count || are_answers_gathering(queue))
		return received;
	complete_answered(queue);
	return true;
}

static bool has_failed(const struct tcp_queue *queue)
{
	for (unsigned i = 0; i < queue->connection_count; i++)
		if (unlikely(queue->connections[i]->connection.failed))
			return true;
	return false;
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

	progress = send_batches(queue);
	progress |= receive_batches(queue);
	if (has_failed(queue)) {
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
	if (queue->queue.outstanding)
		return POLL_PROGRESS;
	queue->crowded = 0;
	return POLL_DONE;
}

/* ---- Control ---- */

struct tcp_queue *tcp_queue_create(const char *name, unsigned reactor, uint32_t connection_depth,
				   int wake_fd)
{
	struct tcp_queue *queue = xalloc(sizeof(*queue));

	nvme_queue_init(&queue->queue, name, reactor, 0);
	queue->queue.start = start;
	queue->queue.poller.poll = poll_queue;
	queue->silence_timer.expire = end_gap;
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
	reactor_call(queue->queue.reactor, add_here, io);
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
