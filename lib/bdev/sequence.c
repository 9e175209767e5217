/* How a sequence gets from one step to the next. */
#include "vscsi/bdev/sequence.h"

#include <string.h>

static void wake_up(struct timer *timer)
{
	struct bdev_sequence *seq = container_of(timer, struct bdev_sequence, timer);

	seq->next(seq);
}

void bdev_sequence_sleep(struct bdev_sequence *seq, uint64_t delay_ns, bdev_sequence_step *next)
{
	seq->next = next;
	seq->timer.expire = wake_up;
	timer_start(&seq->timer, reactor_now_ns() + delay_ns);
}

void bdev_sequence_prepare(struct bdev_sequence *seq, struct bdev_chan *chan, enum bdev_op op,
			   struct block_range range)
{
	uint32_t bytes = range.nblocks * bdev_of_channel(chan)->block_size;

	/* A null disk reads nothing, and the buffer may hold another guest's data. */
	if (op == BDEV_READ)
		memset(seq->buffer, 0, bytes);
	seq->io = (struct bdev_io){ .op = op,
				    .lba = range.lba,
				    .nblocks = range.nblocks,
				    .data = io_vec_over(&seq->segment, seq->buffer, bytes) };
}

static void request_ended(struct bdev_io *io)
{
	struct bdev_sequence *seq = container_of(io, struct bdev_sequence, io);

	seq->next(seq);
}

void bdev_sequence_submit(struct bdev_sequence *seq, struct bdev_chan *chan,
			  bdev_sequence_step *next)
{
	seq->next = next;
	seq->io.done = request_ended;
	if (seq->holds_lock)
		seq->io.flags |= BDEV_INDIVISIBLE;
	if (bdev_submit(chan, &seq->io) == BDEV_DONE)
		bdev_sequence_sleep(seq, 0, next);
}

static void lock_answered(struct range_lock_request *request, bool granted)
{
	struct bdev_sequence *seq = container_of(request, struct bdev_sequence, lock_request);

	seq->holds_lock = granted;
	seq->next(seq);
}

void bdev_sequence_lock(struct bdev_sequence *seq, struct range_lock *lock,
			struct block_range range, bdev_sequence_step *next)
{
	seq->next = next;
	seq->lock_request = (struct range_lock_request){ .range = range, .done = lock_answered };
	range_lock_acquire(lock, &seq->lock_request);
}

void bdev_sequence_unlock(struct bdev_sequence *seq)
{
	if (seq->holds_lock)
		range_lock_release(seq->lock_request.lock);
	seq->holds_lock = false;
}

static void run_work(struct blocking_call *call)
{
	struct bdev_sequence *seq = container_of(call, struct bdev_sequence, call);

	seq->work(seq);
}

static void work_done(struct blocking_call *call)
{
	struct bdev_sequence *seq = container_of(call, struct bdev_sequence, call);

	seq->next(seq);
}

void bdev_sequence_call(struct bdev_sequence *seq, struct workqueue *workqueue,
			bdev_sequence_step *work, bdev_sequence_step *next)
{
	static const struct blocking_ops ops = { .work = run_work, .done = work_done };

	seq->work = work;
	seq->next = next;
	blocking_call_start(&seq->call, workqueue, &ops);
}
