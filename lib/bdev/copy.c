/*
 * A step either copies a few MiB through the buffer, or zeroes a run that the source says reads as
 * zeroes. A step of zeroes costs some devices nothing and others as much as writing, so it grows
 * only while it is quick.
 */
#include "vscsi/bdev/copy.h"

#include <stdlib.h>

#include "vscsi/io_buffer.h"

#define REQUEST_BYTES	   (256 * KiB)
#define MAX_REQUESTS	   32
#define GRAIN_BYTES	   (4 * KiB) /* the least that is looked at for being all zeroes */
#define MAX_ZEROES_BYTES   GiB
#define QUICK_STEP_NS	   (2 * NS_PER_MS)
#define TUPLE_BUFFER_BYTES (JOB_MAX_STEP_BYTES / 512 * BDEV_PI_BYTES)

struct copy_state {
	struct io_buffer buffer; /* the data of a step, and then its tuples */
	uint32_t block_size;
	bool with_tuples;
	uint64_t zeroes_bytes; /* the most that the next step may zero */
	bool is_amid_data;     /* so the next step is read without asking for holes */

	struct block_range step;
	uint64_t paced_bytes;
	unsigned count;
	struct job_request requests[MAX_REQUESTS];
	struct iovec segments[MAX_REQUESTS][2];
};

/* ---- Requests ---- */

/* The devices are filled in last, since one may be replaced during any wait. */
static int submit_all(struct copy *copy, bool to_destination, struct error *error)
{
	struct copy_state *state = copy->state;
	struct bdev *bdev = to_destination ? copy->to : copy->from;
	unsigned count = state->count;
	int rc;

	state->count = 0;
	for (unsigned i = 0; i < count; i++) {
		state->requests[i].bdev = bdev;
		state->requests[i].ignores_limits = copy->ignores_limits && !to_destination;
		state->requests[i].own_pauses = copy->from_is_paused;
		state->requests[i].io.lba += to_destination ? copy->to_lba : copy->from_lba;
	}
	if (!count)
		return 0;
	rc = copy->submit ? copy->submit(copy, state->requests, count, error)
			  : job_submit(copy->job, state->requests, count, error);
	if (rc == -EIO)
		copy->failed = to_destination ? copy->to : copy->from;
	return rc;
}

static void add_request(struct copy_state *state, enum bdev_op op, struct block_range range)
{
	struct iovec *segments = state->segments[state->count];
	struct bdev_io *io = &state->requests[state->count++].io;
	uint64_t first = range.lba - state->step.lba;

	*io = (struct bdev_io){ .op = op, .lba = range.lba, .nblocks = range.nblocks };
	if (op == BDEV_WRITE_ZEROES)
		io->flags = BDEV_MAY_UNMAP;
	if (op != BDEV_READ && op != BDEV_WRITE)
		return;
	io->data = io_buffer_vec(&state->buffer, &segments[0], first * state->block_size,
				 range.nblocks * state->block_size);
	if (!state->with_tuples)
		return;
	io->pi.ref_tag = range.lba;
	io->pi.tuples = io_buffer_vec(&state->buffer, &segments[1],
				      JOB_MAX_STEP_BYTES + first * BDEV_PI_BYTES,
				      range.nblocks * BDEV_PI_BYTES);
}

/* How many blocks from the start of `range` are known to read as zeroes. */
static int count_zeroes(struct copy *copy, bool on_destination, struct block_range range,
			uint64_t *nblocks, struct error *error)
{
	const struct bdev_extent *extent = &copy->state->requests[0].io.extent;
	int rc;

	add_request(copy->state, BDEV_QUERY_EXTENT, range);
	rc = submit_all(copy, on_destination, error);
	*nblocks = rc == 0 && extent->zeroes ? extent->nblocks : 0;
	return rc;
}

/* ---- A step of data ---- */

static struct block_range first_bytes(const struct copy_state *state, struct block_range range,
				      uint64_t bytes)
{
	return (struct block_range){ range.lba, MIN(range.nblocks, bytes / state->block_size) };
}

static struct block_range after(struct block_range range, uint64_t nblocks)
{
	return (struct block_range){ range.lba + nblocks, range.nblocks - nblocks };
}

static int read_step(struct copy *copy, struct error *error)
{
	struct copy_state *state = copy->state;

	for (struct block_range rest = state->step, piece; rest.nblocks;
	     rest = after(rest, piece.nblocks)) {
		piece = first_bytes(state, rest, REQUEST_BYTES);
		add_request(state, BDEV_READ, piece);
	}
	return submit_all(copy, false, error);
}

static bool holds_zeroes(const struct copy_state *state, struct block_range range)
{
	return is_zero(state->buffer.data + (range.lba - state->step.lba) * state->block_size,
		       range.nblocks * state->block_size);
}

/* Zeroed blocks would lose their application tags. */
static bool finds_zeroes(const struct copy *copy)
{
	return !copy->state->with_tuples && copy->to->can_unmap;
}

static bool has_zero_grain(const struct copy *copy)
{
	struct block_range rest = copy->state->step, grain;

	for (; finds_zeroes(copy) && rest.nblocks; rest = after(rest, grain.nblocks)) {
		grain = first_bytes(copy->state, rest, GRAIN_BYTES);
		if (holds_zeroes(copy->state, grain))
			return true;
	}
	return false;
}

/* The blocks at the start of `rest` that are all zeroes, or that all have data. */
static struct block_range next_run(const struct copy *copy, struct block_range rest, bool *zeroes)
{
	const struct copy_state *state = copy->state;
	struct block_range run = first_bytes(state, rest, GRAIN_BYTES);

	if (!finds_zeroes(copy)) {
		*zeroes = false;
		return first_bytes(state, rest, REQUEST_BYTES);
	}
	*zeroes = holds_zeroes(state, run);
	if (!*zeroes)
		rest = first_bytes(state, rest, REQUEST_BYTES);
	while (run.nblocks < rest.nblocks) {
		struct block_range grain =
			first_bytes(state, after(rest, run.nblocks), GRAIN_BYTES);

		if (holds_zeroes(state, grain) != *zeroes)
			break;
		run.nblocks += grain.nblocks;
	}
	return run;
}

static int write_step(struct copy *copy, struct error *error)
{
	struct copy_state *state = copy->state;
	struct block_range rest = state->step;
	bool has_zeroes = has_zero_grain(copy);
	uint64_t blank = 0;
	int rc = has_zeroes ? count_zeroes(copy, true, rest, &blank, error) : 0;

	state->is_amid_data = finds_zeroes(copy) && !has_zeroes;
	while (rc == 0 && rest.nblocks) {
		bool zeroes;
		struct block_range run = next_run(copy, rest, &zeroes);

		rest = after(rest, run.nblocks);
		if (!zeroes || rest.lba > state->step.lba + blank)
			add_request(state, zeroes ? BDEV_WRITE_ZEROES : BDEV_WRITE, run);
		if (state->count == MAX_REQUESTS || !rest.nblocks)
			rc = submit_all(copy, true, error);
	}
	return rc;
}

static int copy_data(struct copy *copy, struct error *error)
{
	copy->state->paced_bytes = copy->state->step.nblocks * copy->state->block_size;
	return read_step(copy, error) ?: write_step(copy, error);
}

/* ---- A step of zeroes ---- */

/* Shortens the step to what is blank already, and `zeroes_bytes` more. */
static int write_zeroes(struct copy *copy, struct error *error)
{
	struct copy_state *state = copy->state;
	struct block_range dirty;
	uint64_t began_ns, blank;
	int rc = count_zeroes(copy, true, state->step, &blank, error);

	if (rc || blank == state->step.nblocks)
		return rc;
	dirty = first_bytes(state, after(state->step, blank), state->zeroes_bytes);
	state->step.nblocks = blank + dirty.nblocks;
	if (!copy->to->unmap_zeroes)
		state->paced_bytes = dirty.nblocks * state->block_size;
	began_ns = monotonic_ns();
	add_request(state, BDEV_WRITE_ZEROES, dirty);
	rc = submit_all(copy, true, error);
	if (monotonic_ns() - began_ns > 4 * QUICK_STEP_NS)
		state->zeroes_bytes = MAX(state->zeroes_bytes / 2, JOB_MAX_STEP_BYTES);
	else if (monotonic_ns() - began_ns < QUICK_STEP_NS)
		state->zeroes_bytes = MIN(state->zeroes_bytes * 2, MAX_ZEROES_BYTES);
	return rc;
}

/* ---- The loop ---- */

/* The source may have been written since the step was chosen, so this asks again. */
static int copy_hole(struct copy *copy, struct error *error)
{
	struct copy_state *state = copy->state;
	int rc = count_zeroes(copy, false, state->step, &state->step.nblocks, error);

	return rc || !state->step.nblocks ? rc : write_zeroes(copy, error);
}

static int take_step(struct copy *copy, struct block_range *rest, struct block_range step,
		     int (*work)(struct copy *, struct error *), struct error *error)
{
	struct copy_state *state = copy->state;
	struct range_lock *lock = copy->lock;
	int rc = lock ? job_lock_range(copy->job, lock, step) : 0;

	if (rc)
		return rc;
	state->step = step;
	state->paced_bytes = 0;
	if (copy->copying)
		copy->copying(copy, step);
	rc = work(copy, error);
	if (rc == 0 && copy->copied && state->step.nblocks)
		copy->copied(copy, state->step);
	if (lock)
		range_lock_release(lock);
	if (rc)
		return rc;
	*rest = after(*rest, state->step.nblocks);
	job_advance(copy->job, state->step.nblocks * state->block_size);
	return copy->from_is_paused ? 0 : job_pace(copy->job, state->paced_bytes);
}

/* Empty if it is shorter than `data`. That is asked first, as a long answer can be slow. */
static int find_hole(struct copy *copy, struct block_range range, struct block_range data,
		     struct block_range *hole, struct error *error)
{
	int rc = count_zeroes(copy, false, data, &hole->nblocks, error);

	hole->lba = range.lba;
	if (rc || hole->nblocks < data.nblocks) {
		hole->nblocks = 0;
		return rc;
	}
	return count_zeroes(copy, false, first_bytes(copy->state, range, MAX_ZEROES_BYTES),
			    &hole->nblocks, error);
}

int copy_range(struct copy *copy, struct block_range range, struct error *error)
{
	int rc = 0;

	copy->failed = NULL;
	while (rc == 0 && range.nblocks) {
		uint32_t bytes =
			copy->from_is_paused ? JOB_MAX_STEP_BYTES : job_step_bytes(copy->job);
		struct block_range data = first_bytes(copy->state, range, bytes), hole = NO_BLOCKS;

		if (!copy->state->is_amid_data)
			rc = find_hole(copy, range, data, &hole, error);
		if (rc == 0)
			rc = hole.nblocks ? take_step(copy, &range, hole, copy_hole, error)
					  : take_step(copy, &range, data, copy_data, error);
	}
	return rc;
}

int copy_zeroes(struct copy *copy, struct block_range range, struct error *error)
{
	struct copy_state *state = copy->state;
	int rc = 0;

	copy->failed = NULL;
	while (rc == 0 && range.nblocks)
		rc = take_step(copy, &range, first_bytes(state, range, MAX_ZEROES_BYTES),
			       write_zeroes, error);
	return rc;
}

int copy_open(struct copy *copy, struct job *job, struct error *error)
{
	struct copy_state *state = xalloc(sizeof(*state));
	const struct bdev *from = copy->from, *to = copy->to;
	bool dma = from && (from->wants_dma || to->wants_dma);
	int rc = 0;

	copy->job = job;
	copy->state = state;
	state->block_size = to->block_size;
	state->with_tuples = from && from->pi_type && from->pi_type == to->pi_type;
	state->zeroes_bytes = JOB_MAX_STEP_BYTES;
	if (from)
		WITHOUT_CONTROL_LOCK(rc = io_buffer_open(&state->buffer,
							 JOB_MAX_STEP_BYTES + TUPLE_BUFFER_BYTES,
							 dma, error));
	return rc;
}

void copy_close(struct copy *copy)
{
	if (copy->state)
		io_buffer_close(&copy->state->buffer);
	free(copy->state);
	copy->state = NULL;
}
