/* The controllers that exist, and the library's start and end. */
#include "ctrlr.h"

#include <stdlib.h>

#define TICK_MS		  50
#define MAX_COALESCING_US 1000000

static TAILQ_HEAD(, vhost_ctrlr) ctrlrs = TAILQ_HEAD_INITIALIZER(ctrlrs);
static struct refcount deletions; /* under way */
static char *socket_dir;
static struct socket_access socket_access;
static struct periodic *ticker;

struct vhost_ctrlr *vhost_next(struct vhost_ctrlr *previous)
{
	return previous ? TAILQ_NEXT(previous, link) : TAILQ_FIRST(&ctrlrs);
}

const char *vhost_name_in(const char *name)
{
	size_t length = socket_dir ? strlen(socket_dir) : 0;

	return length && !strncmp(name, socket_dir, length) && name[length] == '/'
		       ? name + length + 1
		       : name;
}

struct vhost_ctrlr *vhost_find(const char *name, struct error *error)
{
	struct vhost_ctrlr *ctrlr;

	assert(control_is_held());
	name = vhost_name_in(name);
	TAILQ_FOREACH(ctrlr, &ctrlrs, link)
		if (!strcmp(ctrlr->name, name))
			return ctrlr;
	fail(error, ENODEV, "There is no controller named '%s'. vhost_get_controllers lists them.",
	     name);
	return NULL;
}

static int choose_cpus(cpu_set_t *chosen, const cpu_set_t *asked, struct error *error)
{
	CPU_ZERO(chosen);
	for (unsigned reactor = 0; reactor < reactor_count(); reactor++) {
		struct reactor_info info;

		reactor_describe(reactor, &info);
		CPU_SET(info.cpu, chosen);
	}
	if (!asked)
		return 0;
	if (CPU_COUNT(asked) == 0)
		return fail(error, EINVAL,
			    "The controller's mask has no core in it. Name one of the daemon's.");
	for (unsigned cpu = 0; cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, asked) && !CPU_ISSET(cpu, chosen))
			return fail(error, EINVAL,
				    "Core %u has no reactor. A controller's mask must lie within "
				    "the daemon's -m.",
				    cpu);
	*chosen = *asked;
	return 0;
}

int ctrlr_init(struct vhost_ctrlr *ctrlr, const struct device_type *type, const char *name,
	       const cpu_set_t *cpus, struct error *error)
{
	int rc = name_check("controller", name, error);

	if (rc)
		return rc;
	if (vhost_find(name, NULL))
		return fail(error, EEXIST,
			    "A controller named '%s' exists already. Choose another name.", name);
	ctrlr->type = type;
	memcpy(ctrlr->name, name, strlen(name));
	return choose_cpus(&ctrlr->cpus, cpus, error);
}

void ctrlr_publish(struct vhost_ctrlr *ctrlr)
{
	ctrlr->socket_path = xasprintf("%s/%s", socket_dir, ctrlr->name);
	TAILQ_INSERT_TAIL(&ctrlrs, ctrlr, link);
}

int vhost_start(struct vhost_ctrlr *ctrlr, struct error *error)
{
	if (ctrlr->listener)
		return 0;
	ctrlr->listener = listener_open(ctrlr->socket_path, &socket_access, &session_listener_ops,
					ctrlr, &ctrlr->workqueue, error);
	return ctrlr->listener ? 0 : -(error->errnum ?: EIO);
}

static void destroy(struct vhost_ctrlr *ctrlr)
{
	refcount_get(&deletions);
	TAILQ_REMOVE(&ctrlrs, ctrlr, link);
	if (ctrlr->listener)
		listener_close(ctrlr->listener);
	free(ctrlr->socket_path);
	ctrlr->type->destroy(ctrlr);
	refcount_put(&deletions);
}

int vhost_check_unused(struct vhost_ctrlr *ctrlr, struct error *error)
{
	if (ctrlr->session && connection_is_alive(ctrlr->session->connection) &&
	    ctrlr->type->next_disk(ctrlr, &(const void *){ NULL }))
		return fail(error, EBUSY,
			    "A VM is connected to '%s'. Stop the VM, or unplug its device, first.",
			    ctrlr->name);
	return 0;
}

int vhost_delete(struct vhost_ctrlr *ctrlr, struct error *error)
{
	int rc = vhost_check_unused(ctrlr, error);

	if (rc == 0)
		destroy(ctrlr);
	return rc;
}

int vhost_set_coalescing(struct vhost_ctrlr *ctrlr, uint32_t delay_us, uint32_t iops_threshold,
			 struct error *error)
{
	if (delay_us > MAX_COALESCING_US)
		return fail(error, EINVAL,
			    "Interrupts can be held for at most %d microseconds, not %u.",
			    MAX_COALESCING_US, delay_us);
	ctrlr->coalescing = (struct vq_coalescing){ delay_us, iops_threshold };
	for (unsigned i = 0; i < MAX_QUEUES; i++)
		if (ctrlr_vq(ctrlr, i))
			vq_set_coalescing(ctrlr_vq(ctrlr, i), ctrlr->coalescing);
	return 0;
}

void vhost_describe(struct vhost_ctrlr *ctrlr, struct vhost_info *info)
{
	const struct session *session = ctrlr->session;
	const struct scsi_port *port = vhost_scsi_port(ctrlr);

	*info = (struct vhost_info){
		.name = ctrlr->name,
		.socket_path = ctrlr->socket_path,
		.cpus = ctrlr->cpus,
		.started = ctrlr->listener != NULL,
		.coalescing_delay_us = ctrlr->coalescing.delay_us,
		.coalescing_iops = ctrlr->coalescing.iops_threshold,
		.connected = session != NULL,
		.session_id = session ? session->id : 0,
		.queue_count = session ? session->queue_count : 0,
		.failed_requests = ctrlr->failed_requests + (port ? scsi_port_failures(port) : 0),
	};
}

bool vhost_describe_queue(struct vhost_ctrlr *ctrlr, unsigned index, struct vhost_queue_info *info)
{
	const struct vq *vq = ctrlr_vq(ctrlr, index);
	uint64_t finished;

	if (!vq)
		return false;
	finished = counter_read(&vq->config.counters->finished);
	*info = (struct vhost_queue_info){
		.reactor = vq->config.reactor,
		.size = vq->config.size,
		.in_flight = MIN(counter_read(&vq->config.counters->started) - finished,
				 vq->config.size),
		.broken = vq->broken,
		.avail_index = ring_load(vq->config.avail->idx),
		.used_index = ring_load(vq->config.used->idx),
		.used_event = vq_has_feature(vq, VIRTIO_RING_F_EVENT_IDX)
				      ? ring_load(vq->config.avail->ring[vq->config.size])
				      : -1,
		.requests = finished,
		.interrupts = counter_read(&vq->config.counters->interrupts),
		.latency = &vq->config.counters->latency,
	};
	return true;
}

static void tick(void *unused)
{
	struct vhost_ctrlr *ctrlr;

	balance_tick();
	TAILQ_FOREACH(ctrlr, &ctrlrs, link)
		if (ctrlr->session)
			WITHOUT_WAITING(maintenance_tick(ctrlr->session));
}

int vhost_init(const struct vhost_options *options, struct error *error)
{
	int rc = transport_init(options->heap_mib, error);

	if (rc)
		return rc;
	ticker = periodic_start("vhost-tick", TICK_MS, tick, NULL);
	if (!ticker)
		return fail(error, EAGAIN,
			    "Cannot start a thread. Raise this user's process limit.");
	socket_access = options->socket_access;
	socket_dir = xstrdup(options->socket_dir);
	return 0;
}

/* Waits. Each controller stops its own queues, on its workqueue. */
static void stop_all_queues(void)
{
	struct vhost_ctrlr *ctrlr;

	TAILQ_FOREACH(ctrlr, &ctrlrs, link) {
		ctrlr->daemon_leaving = true;
		if (ctrlr->session && session_is_running(ctrlr->session))
			maintenance_tick(ctrlr->session);
	}
	sessions_await_stop();
}

void vhost_shutdown(void)
{
	struct vhost_ctrlr *ctrlr;

	if (!ticker)
		return;
	periodic_stop(ticker);
	ticker = NULL;
	/* Before hanging up: from then on QEMU reads no dirty log, and may reuse the buffers. */
	stop_all_queues();
	TAILQ_FOREACH(ctrlr, &ctrlrs, link)
		if (ctrlr->listener)
			listener_stop(ctrlr->listener);
	while (!TAILQ_EMPTY(&ctrlrs))
		destroy(TAILQ_FIRST(&ctrlrs));
	refcount_drain(&deletions);
	free(socket_dir);
}
