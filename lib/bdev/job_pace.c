/*
 * How long a job rests between its steps.
 *
 * With a rate, it keeps to that and to nothing else. Without one, it does not rest while no guest
 * does any I/O. Otherwise it rests for a multiple of the time that it has worked, by what it shares
 * with those guests. It learns whether they use its storage while it rests, when no request there
 * is its own.
 */
#include <string.h>

#include "core.h"
#include "job_private.h"

/* Time at rest for each unit of time at work. */
#define REST_BESIDE_GUESTS  1
#define REST_SHARED_STORAGE 11
#define REST_SHARED_REACTOR 31

/* What a reactor reads and writes again without DMA. The rest of a step's time is the guests'. */
#define BYTES_PER_NS 4

#define SHORTEST_REST_NS NS_PER_MS
#define LONGEST_REST_NS	 (250 * NS_PER_MS) /* a step that stalls costs guests nothing */
#define RATE_SLACK_NS	 (100 * NS_PER_MS) /* how much unused time it may catch up */

#define MIN_STEP_BYTES	    (64 * KiB)
#define POLITE_STEP_BYTES   (512 * KiB)
#define STEPS_PER_S_AT_RATE 16

/* ---- What the guests do ---- */

void job_pace_note(struct job *job, const struct bdev *bdev)
{
	struct pace *pace = &job->pace;

	pace->lacks_dma |= !bdev->wants_dma;
	for (unsigned i = 0; i < pace->device_count; i++)
		if (strcmp(pace->devices[i], bdev->name) == 0)
			return;
	if (pace->device_count < JOB_MAX_DEVICES)
		memcpy(pace->devices[pace->device_count++], bdev->name, NAME_BYTES);
}

static uint64_t count_requests(struct bdev *bdev)
{
	struct bdev_stats stats;
	struct bdev *base;
	uint64_t count = 0;

	bdev_get_stats(bdev, -1, &stats);
	for (unsigned op = 0; op < BDEV_OP_COUNT; op++)
		count += stats.op[op].requests;
	for (unsigned i = 0; (base = bdev_base(bdev, i)); i++)
		count += count_requests(base);
	return count;
}

static uint64_t count_storage_requests(const struct pace *pace)
{
	uint64_t count = 0;

	for (unsigned i = 0; i < pace->device_count; i++) {
		struct bdev *bdev = bdev_find(pace->devices[i], NULL);

		count += bdev ? count_requests(bdev) : 0;
	}
	return count;
}

/* Moves the job to the reactor that guests have used least. Returns whether they used that one. */
static bool look_at_reactors(struct job *job)
{
	struct pace *pace = &job->pace;
	uint64_t fewest = UINT64_MAX;
	unsigned first = job->reactor;

	pace->guests_active = false;
	for (unsigned i = 0; i < reactor_count(); i++) {
		unsigned reactor = (first + i) % reactor_count();
		uint64_t batches = reactor_source_batches(reactor) - pace->batches[reactor];

		pace->batches[reactor] += batches;
		pace->guests_active |= batches > 0;
		if (batches < fewest) {
			fewest = batches;
			job->reactor = reactor;
		}
	}
	return fewest > 0;
}

/* ---- Resting ---- */

/* A new rate ends the rest too. */
static void rest_until(struct job *job, uint64_t deadline_ns)
{
	uint64_t bytes_per_s = job->info.bytes_per_s;

	control_wait_deadline(job, job->cancelled || job->info.bytes_per_s != bytes_per_s,
			      deadline_ns);
}

static void keep_to_rate(struct job *job, uint64_t bytes)
{
	struct pace *pace = &job->pace;

	if (!pace->rate_due_ns)
		pace->rate_due_ns = pace->step_began_ns;
	pace->rate_due_ns = MAX(pace->rate_due_ns, monotonic_ns() - RATE_SLACK_NS) +
			    (uint64_t)((double)bytes * NS_PER_S / job->info.bytes_per_s);
	rest_until(job, pace->rate_due_ns);
}

static uint64_t rest_for_step(const struct pace *pace, uint64_t bytes, bool shares_reactor)
{
	uint64_t work_ns = monotonic_ns() - pace->step_began_ns - pace->idle_ns;
	uint64_t rest_ns =
		work_ns * (pace->shares_storage ? REST_SHARED_STORAGE : REST_BESIDE_GUESTS);

	if (shares_reactor && pace->lacks_dma)
		rest_ns = MAX(rest_ns, MIN(work_ns, bytes / BYTES_PER_NS) * REST_SHARED_REACTOR);
	return rest_ns - MIN(rest_ns, pace->idle_ns);
}

/* It rests at least a little, or it would never learn who else uses its storage. */
static void yield_to_guests(struct job *job, uint64_t bytes, bool shares_reactor)
{
	struct pace *pace = &job->pace;
	uint64_t requests;

	pace->rest_due_ns += MAX(rest_for_step(pace, bytes, shares_reactor), SHORTEST_REST_NS / 16);
	if (pace->rest_due_ns < SHORTEST_REST_NS)
		return;
	requests = count_storage_requests(pace);
	rest_until(job, monotonic_ns() + MIN(pace->rest_due_ns, LONGEST_REST_NS));
	pace->shares_storage = count_storage_requests(pace) != requests;
	pace->rest_due_ns = 0;
}

static void begin_step(struct pace *pace)
{
	pace->step_began_ns = monotonic_ns();
	pace->idle_ns = 0;
}

void job_pace_begin(struct job *job)
{
	const struct bdev *bdev = bdev_find(job->info.device, NULL);

	if (bdev)
		job_pace_note(job, bdev);
	job->reactor = job->info.id % reactor_count();
	look_at_reactors(job);
	job->pace.shares_storage = job->pace.guests_active = true; /* until it has looked */
	begin_step(&job->pace);
}

int job_pace(struct job *job, uint64_t bytes)
{
	bool shares_reactor = look_at_reactors(job);

	if (job->info.bytes_per_s)
		keep_to_rate(job, bytes);
	else if (job->pace.guests_active)
		yield_to_guests(job, bytes, shares_reactor);
	begin_step(&job->pace);
	return job->cancelled ? -ECANCELED : 0;
}

uint32_t job_step_bytes(const struct job *job)
{
	uint64_t bytes_per_s = job->info.bytes_per_s;
	uint32_t bytes = job->pace.guests_active ? POLITE_STEP_BYTES : JOB_MAX_STEP_BYTES;

	while (bytes_per_s && bytes > MIN_STEP_BYTES && bytes > bytes_per_s / STEPS_PER_S_AT_RATE)
		bytes /= 2;
	return bytes;
}
