/* Listings of controllers, their targets, and the reactors that serve their queues. */
#include <string.h>
#include <unistd.h>

#include "config/controller_state.h"
#include "host/cpus.h"
#include "stats.h"
#include "vscsi/vhost.h"

static void describe_queue(unsigned index, const struct vhost_queue_info *queue, bool histogram,
			   json_object *entry)
{
	struct reactor_info reactor;

	reactor_describe(queue->reactor, &reactor);
	rpc_add_number(entry, "queue", index);
	rpc_add_number(entry, "lcore", reactor.cpu);
	rpc_add_number(entry, "size", queue->size);
	rpc_add_number(entry, "in_flight", queue->in_flight);
	rpc_add_number(entry, "avail_index", queue->avail_index);
	rpc_add_number(entry, "used_index", queue->used_index);
	if (queue->used_event >= 0)
		rpc_add_number(entry, "used_event", queue->used_event);
	rpc_add_bool(entry, "broken", queue->broken);
	rpc_add_number(entry, "requests", queue->requests);
	rpc_add_number(entry, "interrupts", queue->interrupts);
	stats_describe_latency(queue->latency, histogram, entry);
}

static void describe_session(struct vhost_ctrlr *ctrlr, const struct vhost_info *info,
			     json_object *session)
{
	json_object *queues = json_object_new_array();
	struct vhost_queue_info queue;
	unsigned in_flight = 0;

	for (unsigned i = 0; i < info->queue_count; i++) {
		if (vhost_describe_queue(ctrlr, i, &queue)) {
			describe_queue(i, &queue, false, rpc_add_object(queues, NULL));
			in_flight += queue.in_flight;
		}
	}
	rpc_add_number(session, "vid", info->session_id);
	rpc_add_number(session, "id", info->session_id);
	rpc_add_format(session, "name", "%ss%u", info->name, info->session_id);
	rpc_add_bool(session, "started", rpc_length(queues));
	rpc_add_number(session, "max_queues", info->queue_count);
	rpc_add_number(session, "inflight_task_cnt", in_flight);
	rpc_add(session, "queues", queues);
}

/* The first LUN of the target after that of `lun`; NULL starts and ends. */
static const struct scsi_lun_config *next_target(struct scsi_port *port,
						 const struct scsi_lun_config *lun)
{
	const struct scsi_lun_config *next = lun;

	do
		next = port ? scsi_port_next(port, next) : NULL;
	while (lun && next && next->target == lun->target);
	return next;
}

static void describe_lun(const struct scsi_lun_config *lun, json_object *entry)
{
	rpc_add_number(entry, "id", lun->lun);
	rpc_add_string(entry, "bdev_name", lun->bdev->name);
	if (lun->read_only)
		rpc_add_bool(entry, "readonly", true);
	if (lun->serial)
		rpc_add_string(entry, "serial", lun->serial);
	if (lun->wwn)
		rpc_add_string(entry, "wwn", lun->wwn);
	if (!uuid_is_null(lun->host_id))
		rpc_add_uuid(entry, "hostid", lun->host_id);
}

static void describe_targets(struct scsi_port *port, unsigned id, json_object *targets)
{
	for (const struct scsi_lun_config *first = NULL; (first = next_target(port, first));) {
		json_object *entry = rpc_add_object(targets, NULL), *luns;

		rpc_add_number(entry, "scsi_dev_num", first->target);
		rpc_add_number(entry, "id", id++);
		rpc_add_format(entry, "target_name", "Target %u", first->target);
		luns = rpc_add_array(entry, "luns");
		for (const struct scsi_lun_config *lun = first; lun && lun->target == first->target;
		     lun = scsi_port_next(port, lun))
			describe_lun(lun, rpc_add_object(luns, NULL));
	}
}

static void describe_blk(struct vhost_ctrlr *ctrlr, json_object *block)
{
	bool read_only = false;
	struct bdev *bdev = vhost_blk_device(ctrlr, &read_only);

	rpc_add_bool(block, "readonly", read_only);
	rpc_add_string(block, "bdev", bdev ? bdev->name : NULL);
	rpc_add_string(block, "transport", "vhost_user_blk");
	if (vhost_blk_serial(ctrlr))
		rpc_add_string(block, "serial", vhost_blk_serial(ctrlr));
}

static void add_waiting_luns(const struct config_entry *controller, json_object *luns)
{
	const struct config_entry *part;

	TAILQ_FOREACH(part, &controller->children, sibling_link) {
		if (part->kind->role == ENTRY_LUN && part->state == ENTRY_WAITING) {
			json_object *lun = rpc_add_object(luns, NULL);

			rpc_add_copies(lun, part->params);
			json_object_object_del(lun, "ctrlr");
		}
	}
}

static void add_state(const char *name, json_object *entry)
{
	const struct config_entry *controller = entry_named(ENTRY_CONTROLLER, name);
	struct error reason;

	rpc_add_string(entry, "ctrlr", name);
	rpc_add_string(entry, "state", controller_state(name, &reason));
	rpc_add_string(entry, "reason", reason.text);
	if (controller && controller->waiting_luns)
		add_waiting_luns(controller, rpc_add_array(entry, "waiting_luns"));
}

/* A controller that does not exist yet. A blk controller is made only once its disk is there. */
static void describe_waiting(const struct config_entry *controller, json_object *entry)
{
	const char *disk = rpc_string(controller->params, "dev_name");
	json_object *specific, *block;

	add_state(controller->key, entry);
	rpc_add_array(entry, "sessions");
	specific = rpc_add_object(entry, "backend_specific");
	if (!disk) {
		rpc_add_array(specific, "scsi");
		return;
	}
	block = rpc_add_object(specific, "block");
	rpc_add_bool(block, "readonly", rpc_bool(controller->params, "readonly"));
	rpc_add_string(block, "bdev", disk);
}

static void list_waiting(const char *name, json_object *list)
{
	for (struct config_entry *each = NULL; (each = entry_next(ENTRY_CONTROLLER, each));)
		if (each->state == ENTRY_WAITING && !vhost_find(each->key, NULL) &&
		    (!name || !strcmp(each->key, vhost_name_in(name))))
			describe_waiting(each, rpc_add_object(list, NULL));
}

static void describe_controller(struct vhost_ctrlr *ctrlr, unsigned first_id, json_object *entry)
{
	json_object *sessions, *specific;
	struct vhost_info info;

	vhost_describe(ctrlr, &info);
	add_state(info.name, entry);
	rpc_add_string(entry, "cpumask", cpus_format(&info.cpus).text);
	rpc_add_number(entry, "delay_base_us", info.coalescing_delay_us);
	rpc_add_number(entry, "iops_threshold", info.coalescing_iops);
	rpc_add_string(entry, "socket", info.socket_path);
	rpc_add_number(entry, "failed_requests", info.failed_requests);
	sessions = rpc_add_array(entry, "sessions");
	if (info.connected)
		describe_session(ctrlr, &info, rpc_add_object(sessions, NULL));
	specific = rpc_add_object(entry, "backend_specific");
	if (vhost_scsi_port(ctrlr))
		describe_targets(vhost_scsi_port(ctrlr), first_id, rpc_add_array(specific, "scsi"));
	else
		describe_blk(ctrlr, rpc_add_object(specific, "block"));
}

/* A target's "id" is its place among the targets of all controllers. */
static int get_controllers(struct rpc_call *call)
{
	const char *name = rpc_string(call->params, "name");
	struct vhost_ctrlr *wanted = name ? vhost_find(name, &call->error) : NULL;
	unsigned id = 0;

	call->result = json_object_new_array();
	if (name && !wanted) {
		list_waiting(name, call->result);
		return rpc_length(call->result) ? 0 : -ENODEV;
	}
	for (struct vhost_ctrlr *ctrlr = NULL; (ctrlr = vhost_next(ctrlr));) {
		const struct scsi_lun_config *first = NULL;

		if (!wanted || ctrlr == wanted)
			describe_controller(ctrlr, id, rpc_add_object(call->result, NULL));
		if (ctrlr == wanted)
			break;
		while ((first = next_target(vhost_scsi_port(ctrlr), first)))
			id++;
	}
	if (!name)
		list_waiting(NULL, call->result);
	return 0;
}

static int get_scsi_devices(struct rpc_call *call)
{
	call->result = json_object_new_array();
	for (struct vhost_ctrlr *ctrlr = NULL; (ctrlr = vhost_next(ctrlr));) {
		const struct scsi_lun_config *first = NULL;

		while ((first = next_target(vhost_scsi_port(ctrlr), first))) {
			json_object *entry = rpc_add_object(call->result, NULL);

			rpc_add_number(entry, "id", rpc_length(call->result) - 1);
			rpc_add_format(entry, "device_name", "Target %u", first->target);
		}
	}
	return 0;
}

/* Where SPDK has any number of threads on a reactor, a reactor here shows as one. */
static void name_thread(unsigned reactor, const struct reactor_info *info, json_object *thread)
{
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	CPU_SET(info->cpu, &cpus);
	rpc_add_format(thread, "name", "reactor_%u", info->cpu);
	rpc_add_number(thread, "id", stats_thread_id(reactor));
	rpc_add_string(thread, "cpumask", cpus_format(&cpus).text + strlen("0x"));
}

static void describe_load(unsigned reactor, const struct reactor_info *info, bool histogram,
			  json_object *entry)
{
	rpc_add_number(entry, "lcore", info->cpu);
	rpc_add_number(entry, "busy", info->busy_ns);
	rpc_add_number(entry, "idle", info->idle_ns);
	rpc_add_number(entry, "requests", counter_read(&reactor_latency(reactor)->requests));
	stats_describe_latency(reactor_latency(reactor), histogram, entry);
	rpc_add_array(entry, "queues");
}

static void add_queues(struct vhost_ctrlr *ctrlr, bool histograms, json_object *by_reactor)
{
	struct vhost_queue_info queue;
	struct vhost_info info;

	vhost_describe(ctrlr, &info);
	for (unsigned i = 0; i < info.queue_count; i++) {
		json_object *reactor, *entry;

		if (!vhost_describe_queue(ctrlr, i, &queue))
			continue;
		reactor = json_object_array_get_idx(by_reactor, queue.reactor);
		entry = rpc_add_object(rpc_member(reactor, "queues"), NULL);
		rpc_add_string(entry, "ctrlr", info.name);
		describe_queue(i, &queue, histograms, entry);
	}
}

typedef void reactor_describer(unsigned reactor, const struct reactor_info *info,
			       json_object *entry);

/* A pass looks idle until it has ended, and monitors take a counter that falls for a restart. */
static uint64_t never_falling_idle_ns(unsigned reactor, uint64_t idle_ns)
{
	static uint64_t reported_ns[MAX_REACTORS];

	return reported_ns[reactor] = MAX(reported_ns[reactor], idle_ns);
}

static json_object *list_reactors(struct rpc_call *call, const char *key,
				  reactor_describer *describe)
{
	bool histograms = rpc_bool(call->params, "histograms");
	struct reactor_info info;
	json_object *list;

	call->result = json_object_new_object();
	rpc_add_number(call->result, "tick_rate", NS_PER_S);
	rpc_add_number(call->result, "pid", getpid());
	list = rpc_add_array(call->result, key);
	for (unsigned reactor = 0; reactor < reactor_count(); reactor++) {
		json_object *entry = rpc_add_object(list, NULL);

		reactor_describe(reactor, &info);
		info.idle_ns = never_falling_idle_ns(reactor, info.idle_ns);
		describe(reactor, &info, entry);
		describe_load(reactor, &info, histograms, entry);
	}
	for (struct vhost_ctrlr *ctrlr = NULL; (ctrlr = vhost_next(ctrlr));)
		add_queues(ctrlr, histograms, list);
	return list;
}

static void describe_reactor(unsigned reactor, const struct reactor_info *info, json_object *entry)
{
	json_object *thread = rpc_add_object(rpc_add_array(entry, "lw_threads"), NULL);

	name_thread(reactor, info, thread);
	rpc_add_number(thread, "elapsed", info->busy_ns + info->idle_ns);
	rpc_add_number(entry, "numa_id", info->numa_node);
	rpc_add_number(entry, "tid", info->tid);
	rpc_add_bool(entry, "in_interrupt", info->asleep);
}

static int get_reactors(struct rpc_call *call)
{
	list_reactors(call, "reactors", describe_reactor);
	return 0;
}

static int get_thread_stats(struct rpc_call *call)
{
	json_object *threads = list_reactors(call, "threads", name_thread);

	RPC_FOREACH(thread, threads) {
		rpc_add_number(thread, "active_pollers_count",
			       rpc_length(rpc_member(thread, "queues")));
		rpc_add_number(thread, "timed_pollers_count", 0);
		rpc_add_number(thread, "paused_pollers_count", 0);
	}
	return 0;
}

static const struct rpc_handler handlers[] = {
	{ "vhost_get_controllers", get_controllers },
	{ "scsi_get_devices", get_scsi_devices },
	{ "framework_get_reactors", get_reactors },
	{ "thread_get_stats", get_thread_stats },
};
RPC_REGISTER(handlers)
