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
#define REST_SHARED_STORAGE 15
#define REST_SHARED_REACTOR 31 /* if the reactor copies the job's data itself */

#define SHORTEST_REST_NS NS_PER_MS
#define LONGEST_REST_NS	 NS_PER_S	   /* a step that was stalled has cost the guests nothing */
#define RATE_SLACK_NS	 (100 * NS_PER_MS) /* how much unused time it may catch up */

#define MIN_STEP_BYTES	    (64 * KiB)
#define POLITE_STEP_BYTES   (512 * KiB)
#define STEPS_PER_S_AT_RATE 16

/* ---- What the guests do ---- */

void job_pace_note(struct job *job, const struct job_request *request)
{
	struct pace *pace = &job->pace;

	pace->copies_on_reactor |= !request->bdev->wants_dma && bdev_op_has_data(request->io.op);
	for (unsigned i = 0; i < pace->device_count; i++)
		if (strcmp(pace->devices[i], request->name) == 0)
			return;
	if (pace->device_count < JOB_MAX_DEVICES)
		memcpy(pace->devices[pace->device_count++], request->name, NAME_BYTES);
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

static void yield_to_guests(struct job *job, bool shares_reactor)
{
	struct pace *pace = &job->pace;
	unsigned multiple = shares_reactor && pace->copies_on_reactor ? REST_SHARED_REACTOR
			    : pace->shares_storage		      ? REST_SHARED_STORAGE
								      : REST_BESIDE_GUESTS;
	uint64_t now_ns = monotonic_ns(), requests;

	pace->unrested_ns += now_ns - pace->step_began_ns;
	if (pace->unrested_ns * multiple < SHORTEST_REST_NS)
		return;
	requests = count_storage_requests(pace);
	rest_until(job, now_ns + MIN(pace->unrested_ns * multiple, LONGEST_REST_NS));
	pace->shares_storage = count_storage_requests(pace) != requests;
	pace->unrested_ns = 0;
	pace->copies_on_reactor = false;
}

void job_pace_begin(struct job *job)
{
	job->reactor = job->info.id % reactor_count();
	look_at_reactors(job);
	job->pace.step_began_ns = monotonic_ns();
}

int job_pace(struct job *job, uint64_t bytes)
{
	bool shares_reactor = look_at_reactors(job);

	if (job->info.bytes_per_s)
		keep_to_rate(job, bytes);
	else if (job->pace.guests_active)
		yield_to_guests(job, shares_reactor);
	job->pace.step_began_ns = monotonic_ns();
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
