/* Listing, cancelling and slowing jobs, and starting a wipe. */
#include "job.h"

#include "config/devices.h"
#include "vscsi/bdev/wipe.h"

/* A volume's name is its UUID, and people know it by its alias. */
static void add_alias(json_object *to, const char *key, const char *name)
{
	const struct bdev *bdev = bdev_find(name, NULL);

	if (bdev && bdev->alias)
		rpc_add_string(to, key, bdev->alias);
}

static void describe(const struct job_info *job, json_object *to)
{
	uint64_t end_ns = job->state == JOB_RUNNING ? monotonic_ns() : job->ended_ns;

	rpc_add_number(to, "id", job->id);
	rpc_add_string(to, "kind", job->kind);
	rpc_add_string(to, "name", job->device);
	add_alias(to, "alias", job->device);
	if (job->destination[0])
		rpc_add_string(to, "destination", job->destination);
	add_alias(to, "destination_alias", job->destination);
	rpc_add_string(to, "state", job_state_name(job->state));
	rpc_add_number(to, "done_bytes", job->done_bytes);
	rpc_add_number(to, "total_bytes", job->total_bytes);
	/* A job's last steps may be long, so only one that is done shows 100. */
	rpc_add_number(to, "percent",
		       job->state == JOB_DONE
			       ? 100
			       : MIN(99, job->done_bytes / (job->total_bytes / 100 + 1)));
	rpc_add_number(to, "mbytes_per_sec", job->bytes_per_s / MiB);
	rpc_add_number(to, "elapsed_ms", (end_ns - job->started_ns) / NS_PER_MS);
	if (job->state == JOB_FAILED)
		rpc_add_string(to, "error", job->error.text);
}

static int get_jobs(struct rpc_call *call)
{
	uint64_t id = rpc_number(call->params, "id");

	if (id && !job_find(id, &call->error))
		return -ENOENT;
	call->result = json_object_new_array();
	for (const struct job_info *job = NULL; (job = job_next(job));)
		if (!id || job->id == id)
			describe(job, rpc_add_object(call->result, NULL));
	return 0;
}

static int cancel(struct rpc_call *call)
{
	return job_cancel(rpc_number(call->params, "id"), &call->error);
}

static int set_rate(struct rpc_call *call)
{
	return job_set_rate(rpc_number(call->params, "id"), job_rate_of(call), &call->error);
}

static int wipe(struct rpc_call *call)
{
	struct bdev *bdev = device_named(call, "name", NULL);
	uint64_t id = 0;
	int rc = bdev ? device_check_unused(bdev, &call->error) : -ENODEV;

	rc = rc ?: bdev_wipe_start(bdev, job_rate_of(call), &id, &call->error);
	if (rc == 0)
		call->result = json_object_new_uint64(id);
	return rc;
}

static const struct rpc_handler handlers[] = {
	{ "job_get_jobs", get_jobs },
	{ "job_cancel", cancel },
	{ "job_set_rate", set_rate },
	{ "bdev_wipe", wipe },
};
RPC_REGISTER(handlers)
