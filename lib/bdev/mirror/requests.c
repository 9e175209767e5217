/*
 * Requests that control code makes of members. Unlike job_submit(), a wait can give up on a member
 * that hangs. Its request is then late, and all that it uses is kept until it has ended.
 */
#include <stdlib.h>

#include "mirror.h"

struct leftover {
	void (*release)(void *object);
	void *object;
	SLIST_ENTRY(leftover) link;
};

/* ---- Leftovers ---- */

void mirror_release_later(struct mirror *mirror, void (*release)(void *), void *object)
{
	struct leftover *leftover = xalloc(sizeof(*leftover));

	*leftover = (struct leftover){ .release = release, .object = object };
	SLIST_INSERT_HEAD(&mirror->leftovers, leftover, link);
}

static bool has_late_requests(const struct mirror *mirror)
{
	const struct member *member;

	TAILQ_FOREACH(member, &mirror->members, link)
		if (member->late_requests)
			return true;
	return false;
}

void mirror_release_leftovers(struct mirror *mirror)
{
	struct leftover *leftover;

	while ((leftover = SLIST_FIRST(&mirror->leftovers)) && !has_late_requests(mirror)) {
		SLIST_REMOVE_HEAD(&mirror->leftovers, link);
		leftover->release(leftover->object);
		free(leftover);
	}
}

/* ---- Batches ---- */

struct member_batch *member_batch_create(struct mirror *mirror, unsigned most_requests)
{
	struct member_batch *batch = xalloc(sizeof(*batch));

	batch->mirror = mirror;
	batch->requests = xalloc(most_requests * sizeof(*batch->requests));
	return batch;
}

static void end_request(struct bdev_io *io)
{
	struct member_request *request = container_of(io, struct member_request, io);
	struct member *member = request->member;
	const struct mirror *mirror = member->mirror;

	if (atomic_exchange(&request->stage, REQUEST_ENDED) == REQUEST_LATE)
		member->late_requests--;
	control_wake(mirror);
}

void member_batch_add(struct member_batch *batch, struct member *member, const struct bdev_io *io)
{
	struct member_request *request = &batch->requests[batch->count++];

	request->member = member;
	request->io = *io;
	request->io.flags |= BDEV_INDIVISIBLE;
	request->io.done = end_request;
	if (io->data.count) {
		request->segment = *io->data.iov;
		request->io.data.iov = &request->segment;
	}
	refcount_get(&member->users);
}

enum bdev_status member_batch_status(const struct member_batch *batch, unsigned index)
{
	const struct member_request *request = &batch->requests[index];

	return request->given_up ? BDEV_NO_DEVICE : request->io.status;
}

bool member_batch_is_late(const struct member_batch *batch)
{
	for (unsigned i = 0; i < batch->count; i++)
		if (batch->requests[i].given_up)
			return true;
	return false;
}

static void release_batch(void *object)
{
	struct member_batch *batch = object;

	free(batch->memory);
	free(batch->requests);
	free(batch);
}

void member_batch_free(struct member_batch *batch)
{
	for (unsigned i = 0; i < batch->count; i++)
		refcount_put(&batch->requests[i].member->users);
	if (member_batch_is_late(batch))
		mirror_release_later(batch->mirror, release_batch, batch);
	else
		release_batch(batch);
}

/* ---- Running them ---- */

static void submit_all(void *arg)
{
	struct member_batch *batch = arg;

	for (unsigned i = 0; i < batch->count; i++) {
		struct member_request *request = &batch->requests[i];

		if (bdev_submit(bdev_channel(request->member->bdev, reactor_self()),
				&request->io) == BDEV_DONE)
			end_request(&request->io);
	}
}

/* On the requests' reactor, so none of them ends meanwhile. */
static void give_up(void *arg)
{
	struct member_batch *batch = arg;

	for (unsigned i = 0; i < batch->count; i++) {
		struct member_request *request = &batch->requests[i];

		if (request->stage == REQUEST_ENDED)
			continue;
		request->stage = REQUEST_LATE;
		request->given_up = true;
		request->member->late_requests++;
		bdev_cancel(&request->io);
	}
}

static bool has_ended(const struct member_batch *batch)
{
	for (unsigned i = 0; i < batch->count; i++)
		if (batch->requests[i].stage != REQUEST_ENDED)
			return false;
	return true;
}

static void finish_within_timeout(struct member_batch *batch)
{
	uint64_t deadline_ns = monotonic_ns() + mirror_timeout_ns;

	if (!control_wait_deadline(batch->mirror, has_ended(batch), deadline_ns))
		reactor_call(0, give_up, batch);
}

void member_batch_run_briefly(struct member_batch *batch)
{
	reactor_call(0, submit_all, batch);
	finish_within_timeout(batch);
}

/* Whether the mirror could do without the members that have yet to answer. */
static bool can_go_on(const struct member_batch *batch)
{
	unsigned in_sync = mirror_in_sync(batch->mirror), awaited = 0;

	for (unsigned i = 0; i < batch->count; i++) {
		const struct member_request *request = &batch->requests[i];

		if (!member_is_attached(request->member) || !(in_sync & BIT(request->member->slot)))
			continue;
		if (request->stage != REQUEST_ENDED)
			awaited++;
		else if (request->io.status == BDEV_OK)
			return true;
	}
	return !awaited;
}

unsigned member_batch_run_on_slots(struct member_batch *batch)
{
	unsigned failed = 0;

	reactor_call(0, submit_all, batch);
	control_wait(batch->mirror, can_go_on(batch));
	finish_within_timeout(batch);
	for (unsigned i = 0; i < batch->count; i++)
		if (member_batch_status(batch, i) != BDEV_OK &&
		    member_is_attached(batch->requests[i].member))
			failed |= BIT(batch->requests[i].member->slot);
	return failed;
}

static void run_until_dropped(struct member_batch *batch, unsigned reactor)
{
	struct member *member = batch->requests[0].member;
	struct mirror *mirror = batch->mirror;

	reactor_call(reactor, submit_all, batch);
	while (!control_wait_deadline(mirror, has_ended(batch) || !member_is_attached(member),
				      monotonic_ns() + mirror_timeout_ns)) {
		object_lock(&mirror->lock);
		if (member_is_attached(member))
			mirror_drop_slow(mirror, BIT(member->slot));
		object_unlock(&mirror->lock);
	}
	if (!has_ended(batch))
		reactor_call(reactor, give_up, batch);
}

enum bdev_status member_submit(struct member *member, struct job *job, struct job_request *requests,
			       unsigned count, bool *late)
{
	struct member_batch *batch = member_batch_create(member->mirror, count);
	enum bdev_status status = BDEV_OK;

	for (unsigned i = 0; i < count; i++) {
		requests[i].bdev = member->bdev;
		member_batch_add(batch, member, &requests[i].io);
	}
	run_until_dropped(batch, job_prepare_requests(job, requests, count));
	for (unsigned i = 0; i < count; i++) {
		requests[i].io.status = member_batch_status(batch, i);
		if (requests[i].io.status == BDEV_OK && requests[i].io.op == BDEV_QUERY_EXTENT)
			requests[i].io.extent = batch->requests[i].io.extent;
		status = status ?: requests[i].io.status;
	}
	*late |= member_batch_is_late(batch);
	member_batch_free(batch);
	return status;
}
