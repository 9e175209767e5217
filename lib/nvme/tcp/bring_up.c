/* From no connection to a controller that is ready for I/O. */
#include <string.h>

#include "association.h"

#define MAX_TRANSFER_BYTES MiB
#define CAPSULE_UNIT_BYTES 16
#define KEEP_ALIVE_UNIT_MS 100
#define CQT_OFFSET	   386 /* of the command quiesce time, which libnvme does not name */

static bool is_discovery(const struct tcp_association *tcp)
{
	return tcp->controller.identity.cntrltype == NVME_CTRL_CNTRLTYPE_DISCOVERY ||
	       !strcmp(tcp->auth.subnqn, NVME_DISCOVERY_NQN);
}

/* ---- Identify ---- */

static int check_identity(const struct tcp_association *tcp, struct error *error)
{
	const struct nvme_id_ctrl *identity = &tcp->controller.identity;

	if (identity->cntlid != tcp->controller_id)
		return fail(error, EPROTO, "The target gave the controller two IDs, %u and %u.",
			    tcp->controller_id, identity->cntlid);
	if (is_discovery(tcp))
		return 0;
	if (strncmp(identity->subnqn, tcp->auth.subnqn, sizeof(identity->subnqn)) != 0)
		return fail(error, EPROTO,
			    "The target connected us to another subsystem than '%s'.",
			    tcp->auth.subnqn);
	if (!identity->kas)
		return fail(error, ENOTSUP,
			    "The target has no keep-alive timer, so a write on a dead path could "
			    "take effect at any time.");
	if (identity->ioccsz < sizeof(struct nvme_command) / CAPSULE_UNIT_BYTES ||
	    NVME_CAP_MQES(tcp->capabilities) == 0)
		return fail(error, EPROTO, "The target's I/O queues have no room for a command.");
	return 0;
}

int tcp_learn_limits(struct nvme_controller *controller, struct error *error)
{
	struct tcp_association *tcp = tcp_association_of(controller);
	const struct nvme_id_ctrl *identity = &controller->identity;
	struct nvme_controller_info *info = &controller->info;
	uint64_t capsule_bytes = (uint64_t)identity->ioccsz * CAPSULE_UNIT_BYTES;

	info->max_transfer_bytes = MIN(info->max_transfer_bytes, MAX_TRANSFER_BYTES);
	info->max_segments = UINT32_MAX;
	info->segment_align = 1;
	info->queue_depth = MIN(NVME_CAP_MQES(tcp->capabilities), TCP_CONNECTION_DEPTH);
	if (identity->maxcmd)
		info->queue_depth = MIN(info->queue_depth, identity->maxcmd);
	info->reports_ana = identity->cmic & NVME_CTRL_CMIC_MULTI_ANA_REPORTING;
	info->multi_controller = identity->cmic & NVME_CTRL_CMIC_MULTI_CTRL;
	/* Data in a capsule has no offset over TCP. A target that wants one gets none that way. */
	if (!identity->icdoff)
		tcp->in_capsule_bytes =
			MIN(capsule_bytes - sizeof(struct nvme_command), MAX_TRANSFER_BYTES);
	return check_identity(tcp, error);
}

/* ---- How long the controller may outlive its path ---- */

/*
 * The rule of section 9.6.2 of the base specification 2.1. A keep-alive that was on its way may
 * restart the timer just before it expires, and a timer that goes by traffic may notice only one
 * period later. The controller then needs its command quiesce time to end what it has begun.
 */
static uint64_t stop_time_ns(const struct tcp_association *tcp, uint64_t keep_alive_ms)
{
	const struct nvme_id_ctrl *identity = &tcp->controller.identity;
	unsigned periods = identity->ctratt & NVME_CTRL_CTRATT_TBKAS ? 3 : 2;
	uint16_t quiesce_ms;

	memcpy(&quiesce_ms, (const uint8_t *)identity + CQT_OFFSET, sizeof(quiesce_ms));
	return (periods * keep_alive_ms + (quiesce_ms ?: tcp->assumed_quiesce_ms)) * NS_PER_MS;
}

/* A target may round the time-out up, and may have a minimum that only this feature shows. */
static int learn_keep_alive(struct tcp_association *tcp, struct error *error)
{
	struct nvme_command command = { .opcode = nvme_admin_get_features,
					.dword10 = NVME_FEAT_FID_KATO };
	struct nvme_controller *controller = &tcp->controller;
	uint64_t step_ms = (uint64_t)MAX(controller->identity.kas, 1) * KEEP_ALIVE_UNIT_MS;
	uint64_t longest_ms = roundup((uint64_t)tcp->keep_alive_ms, step_ms);
	int rc = nvme_admin_run(controller, "Get Features", command, error);
	uint32_t granted_ms = rc ? tcp->keep_alive_ms : controller->admin.answer.result;

	if (rc && rc != -ENOTSUP)
		return rc;
	if (!granted_ms)
		return fail(error, EPROTO, "The target has turned its keep-alive timer off.");
	tcp->keep_alive_ms = MIN(tcp->keep_alive_ms, granted_ms);
	controller->info.keep_alive_ms = granted_ms;
	controller->info.stop_ns = stop_time_ns(tcp, MAX(longest_ms, granted_ms));
	return 0;
}

/* ---- The rest ---- */

static int alloc_queues(struct tcp_association *tcp, struct error *error)
{
	struct nvme_controller *controller = &tcp->controller;
	struct nvme_controller_info *info = &controller->info;
	int granted =
		nvme_request_queues(controller, reactor_count() * TCP_QUEUE_CONNECTIONS, error);

	if (granted < 0)
		return granted;
	info->queue_limit = granted;
	info->queue_count = MIN(info->queue_limit, reactor_count());
	tcp->last_queue_id = info->queue_count;
	controller->queues = xalloc(info->queue_count * sizeof(*controller->queues));
	for (unsigned i = 0; i < info->queue_count; i++)
		controller->queues[i] = &tcp_queue_create(controller->config.name, i,
							  info->queue_depth, tcp->wake_fd)
						 ->queue;
	return 0;
}

int tcp_bring_up(struct tcp_association *tcp, struct error *error)
{
	struct nvme_controller *controller = &tcp->controller;
	uint64_t started_ns = monotonic_ns();
	int rc = tcp_connect_queue(tcp, &tcp->admin, 0, error) ?: tcp_enable(tcp, error);

	if (rc)
		return rc;
	tcp->keep_alive_sent_ns = started_ns; /* the target's timer has run since Connect */
	rc = nvme_identify_controller(controller, error);
	if (rc || is_discovery(tcp))
		return rc ?: nvme_ask_for_events(controller, error);

	nvme_learn_command_limits(controller);
	rc = learn_keep_alive(tcp, error) ?: alloc_queues(tcp, error);
	rc = rc ?: nvme_ask_for_events(controller, error);
	rc = rc ?: nvme_scan_namespaces(controller, error);
	return rc ?: nvme_read_ana_log(controller, error);
}
