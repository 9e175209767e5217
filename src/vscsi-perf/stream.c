/* The requests of one queue: choosing, submitting and checking them. This is the hot loop. */
#include <stdlib.h>

#include "load.h"

#define OP_SHARE_BITS 24

/* A capped stream that was held up makes up for no more than this. */
#define CATCH_UP_NS (100 * NS_PER_MS)

static const char *const op_names[FRONTEND_OP_COUNT] = {
	"read",	      "write",	    "FUA write",	 "flush",	  "unmap",
	"WRITE SAME", "WRITE SAME", "COMPARE AND WRITE", "EXTENDED COPY",
};

/* ---- Choosing ---- */

static uint64_t next_random(struct stream *stream)
{
	return scramble(stream->random += GOLDEN_STEP);
}

static uint64_t scale(uint64_t random, uint64_t range)
{
	return (unsigned __int128)random * range >> 64;
}

static enum frontend_op choose_op(const struct stream *stream, uint64_t random)
{
	enum frontend_op op = FRONTEND_READ;

	while ((random & (BIT(OP_SHARE_BITS) - 1)) >= stream->op_limits[op])
		op++;
	return op;
}

/* False if the walk had ended; it then starts again. */
static bool step(struct walk *walk, const struct vm *vm, struct slot *slot)
{
	bool ended = false;

	if (walk->next >= vm->disks[walk->disk].units) {
		ended = ++walk->disk == vm->job->target_count;
		walk->disk = ended ? 0 : walk->disk;
		walk->next = walk->first;
	}
	slot->disk = &vm->disks[walk->disk];
	slot->unit = walk->next;
	walk->next += walk->stride;
	return !ended;
}

static void choose_place(struct stream *stream, struct slot *slot, uint64_t random)
{
	const struct job *job = stream->vm->job;
	const struct walk *own = &slot->own;

	if (job->sequential && job->verify) {
		step(&slot->own, stream->vm, slot);
		return;
	}
	if (job->sequential) {
		slot->disk = &stream->vm->disks[stream->position % job->target_count];
		slot->unit = stream->position++ / job->target_count % slot->disk->units;
		return;
	}
	if (job->target_count > 1)
		slot->disk = &stream->vm->disks[scale(next_random(stream), job->target_count)];
	if (likely(!job->verify))
		slot->unit = scale(random, slot->disk->units);
	else
		slot->unit = own->first +
			     own->stride * scale(random, howmany(slot->disk->units - own->first,
								 own->stride));
}

/* ---- Submitting ---- */

static inline void publish(struct stream *stream)
{
	if (stream->unpublished)
		frontend_publish(stream->queue);
	stream->unpublished = 0;
}

static inline void add(struct stream *stream, struct slot *slot)
{
	slot->in_flight = true;
	frontend_add(stream->queue, slot->request.head);
	if (++stream->unpublished == stream->batch)
		publish(stream);
}

static inline void submit(struct stream *stream, struct slot *slot, enum frontend_op op,
			  uint64_t now_ns)
{
	frontend_prepare(&slot->request, op, &slot->disk->geometry,
			 slot->unit * slot->disk->unit_blocks);
	if (unlikely(stream->has_payload))
		payload_prepare(slot, stream->vm->job->verify || stream->phase == PHASE_PREFILL);
	slot->start_ns = now_ns;
	add(stream, slot);
	counter_add(&stream->submitted, 1);
}

static inline void submit_next(struct stream *stream, struct slot *slot, uint64_t now_ns)
{
	uint64_t random = next_random(stream);

	choose_place(stream, slot, random);
	submit(stream, slot, choose_op(stream, random), now_ns);
}

uint64_t stream_due_ns(const struct stream *stream)
{
	if (!stream->parked_count || stream->phase >= PHASE_DRAIN)
		return UINT64_MAX;
	return stream->phase == PHASE_PREFILL ? 0 : stream->due_ns;
}

static __attribute__((noinline)) bool submit_parked(struct stream *stream, uint64_t now_ns)
{
	if (stream_due_ns(stream) > now_ns)
		return false;
	do {
		struct slot *slot = stream->parked[--stream->parked_count];

		if (stream->phase != PHASE_PREFILL) {
			submit_next(stream, slot, now_ns);
			stream->due_ns =
				MAX(stream->due_ns, now_ns - CATCH_UP_NS) + stream->interval_ns;
		} else if (step(&slot->own, stream->vm, slot)) {
			submit(stream, slot, FRONTEND_WRITE, now_ns);
		}
	} while (stream_due_ns(stream) <= now_ns);
	publish(stream);
	frontend_announce(stream->queue);
	return true;
}

/* ---- Completing ---- */

static COLD int blame(const struct slot *slot, const struct error *cause, struct error *error)
{
	const char *op = op_names[slot->request.op];
	uint64_t lba = slot->unit * slot->disk->unit_blocks;

	if (!slot->request.cdb)
		return fail(error, EIO, "%s at block %lu: %s", op, lba, cause->text);
	return fail(error, EIO, "%s at block %lu of target %u: %s", op, lba,
		    slot->disk->geometry.target, cause->text);
}

static COLD int retry_or_fail(struct stream *stream, struct slot *slot, struct error *error)
{
	struct error cause;

	if (!frontend_explain(&slot->request, &cause))
		return blame(slot, &cause, error);
	stream->stats->retries++;
	add(stream, slot);
	return 0;
}

static __attribute__((noinline)) int verify(struct stream *stream, struct slot *slot,
					    struct error *error)
{
	struct error cause;

	if (payload_verify(slot, stream->vm->job, stream->stats, &cause))
		return blame(slot, &cause, error);
	return 0;
}

static int complete(struct stream *stream, struct slot *slot, uint64_t now_ns, struct error *error)
{
	if (unlikely(!frontend_succeeded(&slot->request)))
		return retry_or_fail(stream, slot, error);
	if (unlikely(stream->vm->job->verify) && verify(stream, slot, error))
		return -EIO;
	stats_record(stream->stats, slot->request.op, now_ns - slot->start_ns);
	counter_add(&stream->completed, 1);
	if (likely(stream->free_running))
		submit_next(stream, slot, now_ns);
	else
		stream->parked[stream->parked_count++] = slot;
	return 0;
}

/* Takes all heads first, so that their cache misses overlap. */
static int reap(struct stream *stream, unsigned count, struct error *error)
{
	struct frontend_queue *queue = stream->queue;

	for (unsigned i = 0; i < count; i++) {
		uint32_t head = frontend_take(queue);
		struct slot *slot = head < queue->ring.num ? stream->slot_by_head[head] : NULL;

		if (unlikely(!slot || !slot->in_flight))
			return fail(error, EPROTO,
				    "the back end completed request %u, which was not in flight",
				    head);
		frontend_prefetch(&slot->request);
		slot->in_flight = false;
		stream->reaped[i] = slot;
	}
	return 0;
}

__attribute__((flatten)) enum stream_result stream_poll(struct stream *stream, uint64_t *now_ns,
							struct error *error)
{
	struct frontend_queue *queue = stream->queue;
	unsigned count = frontend_poll(queue);
	uint64_t batch_ns;

	if (!count) {
		frontend_announce(queue);
		return stream->parked_count && submit_parked(stream, *now_ns = monotonic_ns())
			       ? STREAM_WORKED
			       : STREAM_IDLE;
	}
	count = MIN(count, stream->most_reaped);
	*now_ns = batch_ns = monotonic_ns();
	if (reap(stream, count, error))
		return STREAM_FAILED;
	for (unsigned i = 0; i < count; i++)
		if (complete(stream, stream->reaped[i], batch_ns, error))
			return STREAM_FAILED;
	publish(stream);
	if (unlikely(stream->parked_count))
		submit_parked(stream, batch_ns);
	return STREAM_WORKED;
}

/* ---- Phases ---- */

bool stream_is_finished(const struct stream *stream)
{
	return counter_read(&stream->submitted) == counter_read(&stream->completed) &&
	       (stream->phase == PHASE_DRAIN ||
		(stream->phase == PHASE_PREFILL && !stream->parked_count));
}

static void park_all(struct stream *stream)
{
	unsigned depth = stream->vm->job->config.depth;

	for (unsigned i = 0; i < depth; i++) {
		struct slot *slot = &stream->slots[i];

		slot->own.next = slot->own.first;
		slot->own.disk = 0;
		slot->disk = stream->vm->disks;
		stream->parked[depth - 1 - i] = slot;
	}
	stream->parked_count = depth;
}

static void begin_measuring(struct stream *stream)
{
	stream->stats = stream->measured;
	stream->stats->interrupts = frontend_interrupts(stream->queue);
	stream->stats->kicks = stream->queue->kicks;
	stream->measure_start_ns = monotonic_ns();
}

static void end_measuring(struct stream *stream)
{
	struct stats *stats = stream->measured;

	stats_close(stats, monotonic_ns() - stream->measure_start_ns,
		    stream->vm->job->config.request_bytes);
	stats->interrupts = frontend_interrupts(stream->queue) - stats->interrupts;
	stats->kicks = stream->queue->kicks - stats->kicks;
	stream->stats = stream->unmeasured;
}

void stream_enter(struct stream *stream, enum phase phase)
{
	const struct job *job = stream->vm->job;

	if (phase == PHASE_WARMUP || (phase == PHASE_PREFILL && job->prefill))
		park_all(stream);
	/* Capped streams begin out of step, as separate VMs would. */
	if (phase == PHASE_WARMUP)
		stream->due_ns = monotonic_ns() + scale(next_random(stream), stream->interval_ns);
	if (phase == PHASE_MEASURE)
		begin_measuring(stream);
	if (phase == PHASE_DRAIN)
		end_measuring(stream);
	stream->phase = phase;
	stream->free_running =
		!stream->interval_ns && (phase == PHASE_WARMUP || phase == PHASE_MEASURE);
	stream->has_payload = job->verify || job->config.protection || phase == PHASE_PREFILL;
}

static void set_op_limits(struct stream *stream, const struct job *job)
{
	/* In hundredths of a percent. */
	unsigned shares[FRONTEND_OP_COUNT] = {
		[FRONTEND_READ] =
			100 * (100 - job->write_percent - job->flush_percent - job->unmap_percent),
		[FRONTEND_WRITE_FUA] = job->write_percent * job->fua_percent,
		[FRONTEND_FLUSH] = 100 * job->flush_percent,
		[FRONTEND_UNMAP] = 100 * job->unmap_percent,
	};
	uint64_t sum = 0;

	shares[job->write_op] = job->write_percent * (100 - job->fua_percent);
	for (unsigned op = 0; op < FRONTEND_OP_COUNT; op++) {
		sum += shares[op];
		stream->op_limits[op] = (sum << OP_SHARE_BITS) / 10000;
	}
}

void stream_init(struct stream *stream, struct vm *vm, unsigned index, uint64_t seed)
{
	const struct job *job = vm->job;
	unsigned depth = job->config.depth, queues = job->config.queues;
	struct frontend_queue *queue = frontend_queue(vm->frontend, index);

	*stream = (struct stream){
		.queue = queue,
		.vm = vm,
		.batch = job->batch,
		.most_reaped = UINT16_MAX,
		.slots = xalloc(depth * sizeof(struct slot)),
		.slot_by_head = xalloc(queue->ring.num * sizeof(struct slot *)),
		.reaped = xalloc(depth * sizeof(struct slot *)),
		.parked = xalloc(depth * sizeof(struct slot *)),
		.measured = xalloc(sizeof(struct stats)),
		.unmeasured = xalloc(sizeof(struct stats)),
		.random = scramble(seed + index),
		.position = vm->disks[0].units / queues * index * job->target_count,
		.interval_ns = job->rate_iops ? NS_PER_S * queues / job->rate_iops : 0,
	};
	stream->stats = stream->unmeasured;
	set_op_limits(stream, job);
	for (unsigned i = 0; i < depth; i++) {
		struct slot *slot = &stream->slots[i];

		frontend_request_init(&slot->request, queue, i);
		slot->own = (struct walk){ .first = index * depth + i, .stride = queues * depth };
		slot->disk = vm->disks;
		stream->slot_by_head[slot->request.head] = slot;
		payload_init(slot, job);
	}
}

void stream_free(struct stream *stream)
{
	free(stream->slots);
	free(stream->slot_by_head);
	free(stream->reaped);
	free(stream->parked);
	free(stream->measured);
	free(stream->unmeasured);
}
