/*
 * How long a job rests between its steps.
 *
 * With a rate, it keeps to that and to nothing else. Without one, it does not rest while no guest
 * does any I/O. Otherwise it rests for a multiple of the time that it has worked, by what it shares
 * with those guests. It learns whether they use its storage while it rests, when no request there
 * is its own, and how much of its reactor they use.
 */
#include <string.h>
#include <time.h>

#include "core.h"
#include "job_private.h"

/* Time at rest for each unit of time at work. */
#define REST_BESIDE_GUESTS  1
#define REST_SHARED_STORAGE 11
#define REST_BUSY_REACTOR   49

/* Guests that use this much wait for all that a job takes. Below it, rests shrink in proportion. */
#define BUSY_REACTOR_LOAD 0.5

/* The slowest that a reactor copies, into new pages. A step that takes longer waits for storage. */
#define BYTES_PER_NS 1

#define MOST_HURRIES 3

/* A guest may well send nothing during one step. */
#define GUESTS_IDLE_NS (20 * NS_PER_MS)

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

		/* A RAM disk is only as busy as its reactors. */
		count += bdev && !bdev->ephemeral ? count_requests(bdev) : 0;
	}
	return count;
}

/* Moves the job to the reactor that guests have used least. */
static void look_at_reactors(struct job *job)
{
	struct pace *pace = &job->pace;
	uint64_t fewest = UINT64_MAX, now_ns = monotonic_ns();
	unsigned first = job->reactor;

	for (unsigned i = 0; i < reactor_count(); i++) {
		unsigned reactor = (first + i) % reactor_count();
		uint64_t batches = reactor_source_batches(reactor) - pace->batches[reactor];

		pace->batches[reactor] += batches;
		if (batches)
			pace->guests_idle_ns = now_ns + GUESTS_IDLE_NS;
		if (batches < fewest) {
			fewest = batches;
			job->reactor = reactor;
		}
	}
	pace->guests_active = now_ns < pace->guests_idle_ns;
}

static uint64_t reactor_busy_ns(unsigned reactor)
{
	struct reactor_info info;

	reactor_describe(reactor, &info);
	return info.busy_ns;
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

static uint64_t thread_cpu_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec * NS_PER_S + now.tv_nsec;
}

/*
 * Its own thread takes time from guests' vCPUs, and about as much from the reactor that wakes it.
 */
static uint64_t rest_for_processor(struct pace *pace, uint64_t bytes, uint64_t work_ns)
{
	uint64_t cpu_ns = 2 * (thread_cpu_ns() - pace->step_began_cpu_ns);
	uint64_t excused = MIN(pace->excused_bytes, bytes);
	double share = MIN(pace->reactor_load / BUSY_REACTOR_LOAD, 1) *
		       (1 - (double)excused / (double)MAX(bytes, 1));

	pace->excused_bytes -= excused;
	if (pace->lacks_dma)
		cpu_ns += MIN(work_ns, bytes / BYTES_PER_NS);
	return (uint64_t)((double)cpu_ns * share * REST_BUSY_REACTOR);
}

static uint64_t rest_for_step(struct pace *pace, uint64_t bytes)
{
	uint64_t work_ns = monotonic_ns() - pace->step_began_ns - pace->idle_ns;
	uint64_t rest_ns =
		work_ns * (pace->shares_storage ? REST_SHARED_STORAGE : REST_BESIDE_GUESTS);
	uint64_t for_processor_ns = rest_for_processor(pace, bytes, work_ns);

	rest_ns = MAX(rest_ns, for_processor_ns) >> pace->hurries;
	return rest_ns - MIN(rest_ns, pace->idle_ns);
}

/* It rests at least a little, or it would never learn what the guests use. */
static void yield_to_guests(struct job *job, uint64_t bytes)
{
	struct pace *pace = &job->pace;
	uint64_t rest_ns = rest_for_step(pace, bytes), requests, began_ns, busy_ns;

	pace->rest_due_ns += MAX(rest_ns, SHORTEST_REST_NS / 16);
	if (pace->rest_due_ns < SHORTEST_REST_NS)
		return;
	requests = count_storage_requests(pace);
	began_ns = monotonic_ns();
	busy_ns = reactor_busy_ns(job->reactor);
	rest_until(job, began_ns + MIN(pace->rest_due_ns, LONGEST_REST_NS));
	busy_ns = reactor_busy_ns(job->reactor) - busy_ns;
	rest_ns = monotonic_ns() - began_ns;
	pace->reactor_load = (double)busy_ns / (double)MAX(rest_ns, busy_ns + 1);
	pace->shares_storage = count_storage_requests(pace) != requests;
	pace->rest_due_ns = 0;
}

void job_excuse(struct job *job, uint64_t bytes)
{
	job->pace.excused_bytes = MIN(job->pace.excused_bytes + bytes, JOB_MAX_STEP_BYTES);
}

void job_hurry(struct job *job)
{
	job->pace.hurries = MIN(job->pace.hurries + 1, MOST_HURRIES);
}

static void begin_step(struct pace *pace)
{
	pace->step_began_ns = monotonic_ns();
	pace->step_began_cpu_ns = thread_cpu_ns();
	pace->idle_ns = 0;
}

void job_pace_begin(struct job *job)
{
	const struct bdev *bdev = bdev_find(job->info.device, NULL);

	if (bdev)
		job_pace_note(job, bdev);
	job->reactor = job->info.id % reactor_count();
	look_at_reactors(job);
	job->pace.guests_idle_ns = 0; /* those batches may be old */
	/* Until it has looked. */
	job->pace.shares_storage = job->pace.guests_active = true;
	job->pace.reactor_load = 1;
	begin_step(&job->pace);
}

int job_pace(struct job *job, uint64_t bytes)
{
	look_at_reactors(job);
	if (job->info.bytes_per_s)
		keep_to_rate(job, bytes);
	else if (job->pace.guests_active)
		yield_to_guests(job, bytes);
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
