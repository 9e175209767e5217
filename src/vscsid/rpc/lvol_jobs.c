/* The long work on volumes: inflating them, and shallow copies. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "config/devices.h"
#include "job.h"
#include "lvol.h"
#include "vscsi/bdev/job.h"
#include "vscsi/io_buffer.h"
#include "vscsi/sharing.h"

/* ---- Inflating ---- */

static int run_inflation(struct job *job, void *inflation, struct error *error)
{
	struct lvol_progress progress = { 0 };
	int rc;

	do {
		uint64_t copied_before = progress.copied_bytes;

		rc = lvol_inflation_step(inflation, &progress, error);
		job_set_progress(job, progress.done_bytes, progress.total_bytes);
		if (rc > 0 && job_pace(job, progress.copied_bytes - copied_before))
			rc = -ECANCELED;
	} while (rc > 0);
	lvol_inflation_end(inflation);
	control_wake(&rpc_wait_key);
	return rc;
}

static int await_job(uint64_t id, struct error *error)
{
	const struct job_info *job;

	control_wait(&rpc_wait_key,
		     !(job = job_find(id, NULL)) || job->state != JOB_RUNNING || rpc_is_stopping());
	job_stop(id);
	job = job_find(id, error);
	if (!job || job->state == JOB_DONE)
		return job ? 0 : -ENOENT;
	if (job->state == JOB_CANCELLED)
		return fail(error, ECANCELED,
			    "It was cancelled. The same call goes on from there.");
	*error = job->error;
	return -(error->errnum ?: EIO);
}

static int start_inflation(struct rpc_call *call, enum lvol_inflation_kind kind)
{
	struct lvol *volume = volume_named(call, rpc_string(call->params, "name"));
	struct job_spec spec = { .kind = kind == LVOL_INFLATE ? "inflate" : "decouple",
				 .device = rpc_string(call->params, "name"),
				 .bytes_per_s = job_rate_of(call),
				 .run = run_inflation };
	uint64_t id;

	if (!volume)
		return -ENODEV;
	spec.total_bytes = volume_info(volume).bytes;
	spec.arg = lvol_inflation_begin(volume, kind, &call->error);
	if (!spec.arg)
		return -EINVAL;
	id = job_start(&spec);
	if (!rpc_bool(call->params, "background"))
		return await_job(id, &call->error);
	call->result = json_object_new_int64((int64_t)id);
	return 0;
}

static int inflate(struct rpc_call *call)
{
	return start_inflation(call, LVOL_INFLATE);
}

static int decouple(struct rpc_call *call)
{
	return start_inflation(call, LVOL_DECOUPLE);
}

/*
 * ---- Shallow copies ----
 *
 * They write whole clusters, zeroes too, and so cannot use copy_range(). The destination may be a
 * volume that gets a parent afterwards, which would show through any hole.
 */

#define CLUSTERS_PER_TURN 64 /* that are counted under the control lock */

struct shallow_copy {
	uint64_t id; /* of its job */
	uint64_t copied_clusters, total_clusters;
	uint32_t cluster_bytes;
	struct copy_end {
		struct bdev_holder holder;
		struct bdev *bdev;
		struct shallow_copy *copy;
	} from, to;
	struct bdev_user *user; /* of `to` */
	char source[NAME_BYTES];
	struct uuid_text parent; /* of the source, at the start */
	LIST_ENTRY(shallow_copy) link;
};

static LIST_HEAD(, shallow_copy) copies;

static uint64_t size_of(const struct bdev *bdev)
{
	return bdev->nblocks * bdev->block_size;
}

/* Empty if it has none. */
static struct uuid_text parent_of(struct bdev *bdev)
{
	struct lvol_info info = volume_info(lvol_of_bdev(bdev));
	const unsigned char *uuid =
		info.parent ? volume_info(info.parent).uuid : info.external_uuid;

	return uuid ? uuid_text(uuid) : (struct uuid_text){ "" };
}

/* With another parent, other data counts as its own. */
static int check_same_parent(const struct shallow_copy *copy, struct error *error)
{
	if (strcmp(parent_of(copy->from.bdev).text, copy->parent.text) != 0)
		return fail(
			error, ESTALE,
			"The source's parent has changed, so the copy may lack data. Start again.");
	return 0;
}

/* Where the next cluster starts in which the source has anything of its own, or else its end. */
static uint64_t next_own_cluster(const struct shallow_copy *copy, uint64_t offset)
{
	struct bdev *from = copy->from.bdev;

	while (offset < size_of(from)) {
		struct bdev_extent extent =
			lvol_own_extent(lvol_of_bdev(from), offset / from->block_size);

		if (!extent.unchanged)
			return offset - offset % copy->cluster_bytes;
		offset += (uint64_t)extent.nblocks * from->block_size;
	}
	return size_of(from);
}

static int transfer(struct job *job, struct bdev *bdev, enum bdev_op op, uint64_t offset,
		    struct io_vec data, struct error *error)
{
	struct job_request request = { .bdev = bdev,
				       .io = { .op = op,
					       .lba = offset / bdev->block_size,
					       .nblocks = data.bytes / bdev->block_size,
					       .data = data } };

	return job_submit(job, &request, 1, error);
}

static int copy_cluster(struct job *job, struct shallow_copy *copy, uint64_t offset,
			const struct io_buffer *buffer, struct error *error)
{
	uint64_t end = MIN(offset + copy->cluster_bytes, size_of(copy->from.bdev));
	int rc = 0;

	for (uint32_t bytes; !rc && offset < end; offset += bytes) {
		struct iovec segment;
		struct io_vec data;

		bytes = MIN(job_step_bytes(job), end - offset);
		data = io_buffer_vec(buffer, &segment, 0, bytes);
		rc = transfer(job, copy->from.bdev, BDEV_READ, offset, data, error);
		rc = rc ?: transfer(job, copy->to.bdev, BDEV_WRITE, offset, data, error);
		if (!rc)
			job_advance(job, bytes);
		rc = rc ?: job_pace(job, bytes);
	}
	copy->copied_clusters += !rc;
	return rc;
}

static int run_shallow_copy(struct job *job, void *arg, struct error *error)
{
	struct shallow_copy *copy = arg;
	struct io_buffer buffer = { 0 };
	bool dma = copy->from.bdev->wants_dma || copy->to.bdev->wants_dma;
	int rc = io_buffer_open(&buffer, JOB_MAX_STEP_BYTES, dma, error);

	for (uint64_t offset = 0;
	     !rc && (offset = next_own_cluster(copy, offset)) < size_of(copy->from.bdev);
	     offset += copy->cluster_bytes)
		rc = copy_cluster(job, copy, offset, &buffer, error);
	rc = rc ?: check_same_parent(copy, error);
	rc = rc ?: job_submit_op(job, copy->to.bdev, BDEV_FLUSH, 0, NO_BLOCKS, error);
	io_buffer_close(&buffer);
	bdev_release_holder(copy->from.bdev, &copy->from.holder);
	bdev_release_unfenced(copy->user);
	return rc;
}

static void evict(struct bdev_holder *holder)
{
	job_stop(container_of(holder, struct copy_end, holder)->copy->id);
}

static void prepare_end(struct shallow_copy *copy, struct copy_end *end, enum bdev_access access)
{
	end->copy = copy;
	end->holder = (struct bdev_holder){ .kind = "the shallow copy of",
					    .name = copy->source,
					    .evict = evict,
					    .access = access };
}

/* The destination first, as that waits. */
static int hold_ends(struct shallow_copy *copy, struct error *error)
{
	prepare_end(copy, &copy->to, BDEV_WRITER);
	prepare_end(copy, &copy->from, BDEV_LIVE_READER);
	copy->user = bdev_hold_alone(copy->to.bdev, &copy->to.holder, error);
	if (!copy->user)
		return -EBUSY;
	copy->from.bdev = bdev_find(copy->source, error);
	if (copy->from.bdev && bdev_hold(copy->from.bdev, &copy->from.holder, error) == 0)
		return 0;
	bdev_release_unfenced(copy->user);
	return -ENODEV;
}

static int check_ends(struct lvol *volume, const struct bdev *to, struct error *error)
{
	struct lvol_info info = volume_info(volume);

	if (!info.bdev)
		return fail(error, ENODEV, "'%s' is withheld. %s", info.name, info.fault ?: "");
	if (!info.read_only)
		return fail(error, EPERM, "'%s' is writable. Copy a snapshot of it.", info.name);
	if (to->read_only)
		return fail(error, EROFS, "'%s' is read-only.", to->name);
	if (size_of(to) < info.bytes || info.bytes % to->block_size)
		return fail(error, EINVAL, "'%s' cannot hold %" PRIu64 " bytes in whole blocks.",
			    to->name, info.bytes);
	return device_check_unused(to, error);
}

static void forget_old_copies(void)
{
	for (struct shallow_copy *copy = LIST_FIRST(&copies), *next; copy; copy = next) {
		next = LIST_NEXT(copy, link);
		if (!job_find(copy->id, NULL)) {
			LIST_REMOVE(copy, link);
			free(copy);
		}
	}
}

/* Waits. A large volume takes seconds, for which it must not keep the control lock. */
static void count_own_clusters(struct shallow_copy *copy, uint64_t *bytes)
{
	uint64_t size = size_of(copy->from.bdev);

	for (uint64_t offset = 0; (offset = next_own_cluster(copy, offset)) < size;
	     offset += copy->cluster_bytes) {
		*bytes += MIN(copy->cluster_bytes, size - offset);
		if (++copy->total_clusters % CLUSTERS_PER_TURN == 0)
			control_pause(&(unsigned){ 0 });
	}
}

/* Waits. */
static void start_job(struct shallow_copy *copy)
{
	struct job_spec spec = { .kind = "shallow_copy",
				 .device = copy->from.bdev->name,
				 .destination = copy->to.bdev->name,
				 .run = run_shallow_copy,
				 .arg = copy };

	copy->parent = parent_of(copy->from.bdev);
	count_own_clusters(copy, &spec.total_bytes);
	forget_old_copies();
	copy->id = job_start(&spec);
	LIST_INSERT_HEAD(&copies, copy, link);
	if (copy->from.holder.evicted || copy->to.holder.evicted)
		job_cancel(copy->id, NULL);
}

static int start_shallow_copy(struct rpc_call *call)
{
	struct lvol *volume = volume_named(call, rpc_string(call->params, "src_lvol_name"));
	struct bdev *to = volume ? device_named(call, "dst_bdev_name", NULL) : NULL;
	struct shallow_copy *copy;

	if (!to || check_ends(volume, to, &call->error))
		return to ? -EINVAL : -ENODEV;
	copy = xalloc(sizeof(*copy));
	memcpy(copy->source, volume_info(volume).bdev->name, sizeof(copy->source));
	copy->to.bdev = to;
	copy->cluster_bytes = store_info(volume_info(volume).store).cluster_bytes;
	if (hold_ends(copy, &call->error)) {
		free(copy);
		return -EINVAL;
	}
	start_job(copy);
	call->result = json_object_new_object();
	rpc_add_number(call->result, "operation_id", copy->id);
	return 0;
}

static int check_shallow_copy(struct rpc_call *call)
{
	uint64_t id = rpc_number(call->params, "operation_id");
	const struct job_info *job = job_find(id, NULL);
	const struct shallow_copy *copy = LIST_FIRST(&copies);

	while (copy && copy->id != id)
		copy = LIST_NEXT(copy, link);
	if (!job || !copy)
		return fail(&call->error, ENODEV, "There is no shallow copy %" PRIu64 ".", id);
	call->result = json_object_new_object();
	rpc_add_number(call->result, "copied_clusters", copy->copied_clusters);
	rpc_add_number(call->result, "total_clusters",
		       MAX(copy->total_clusters, copy->copied_clusters));
	if (job->state == JOB_RUNNING || job->state == JOB_DONE) {
		rpc_add_string(call->result, "state",
			       job->state == JOB_DONE ? "complete" : "in progress");
		return 0;
	}
	rpc_add_string(call->result, "state", "error");
	rpc_add_string(call->result, "error",
		       job->state == JOB_FAILED ? job->error.text : "It was cancelled.");
	return 0;
}

static const struct rpc_handler handlers[] = {
	{ "bdev_lvol_inflate", inflate },
	{ "bdev_lvol_decouple_parent", decouple },
	{ "bdev_lvol_start_shallow_copy", start_shallow_copy },
	{ "bdev_lvol_check_shallow_copy", check_shallow_copy },
};
RPC_REGISTER(handlers)
