/* Asymmetric namespace access: how well each namespace can be reached through this controller. */
#include <string.h>

#include "controller.h"

struct ana_log {
	const uint8_t *start;
	size_t bytes;
};

/* Room for every group and every namespace. Linux's target cannot give the log in pieces. */
static uint32_t log_bytes(const struct nvme_controller *controller)
{
	const struct nvme_id_ctrl *identity = &controller->identity;
	uint64_t bytes = sizeof(struct nvme_ana_log) +
			 (uint64_t)identity->nanagrpid * sizeof(struct nvme_ana_group_desc) +
			 (uint64_t)(identity->mnan ?: identity->nn) * sizeof(uint32_t);

	return MIN(bytes, MIN(controller->info.max_transfer_bytes, NVME_FABRIC_ADMIN_BYTES));
}

static bool is_state(uint8_t state)
{
	return state == NVME_ANA_STATE_CHANGE ||
	       (state >= NVME_ANA_STATE_OPTIMIZED && state <= NVME_ANA_STATE_PERSISTENT_LOSS);
}

/* Returns the IDs of the group at `*at` and moves on, or returns NULL if it is malformed. */
static const uint32_t *next_group(const struct ana_log *log, size_t *at,
				  struct nvme_ana_group_desc *group)
{
	const uint32_t *ids;

	if (log->bytes - *at < sizeof(*group))
		return NULL;
	memcpy(group, log->start + *at, sizeof(*group));
	*at += sizeof(*group);
	group->state &= 0xf;
	if (group->nnsids > (log->bytes - *at) / sizeof(*ids) || !is_state(group->state))
		return NULL;
	ids = (const uint32_t *)(log->start + *at);
	*at += group->nnsids * sizeof(*ids);
	return ids;
}

static unsigned count_groups(const struct ana_log *log)
{
	return ((const struct nvme_ana_log *)log->start)->ngrps;
}

static bool is_well_formed(const struct ana_log *log)
{
	size_t at = sizeof(struct nvme_ana_log);
	struct nvme_ana_group_desc group;

	for (unsigned i = 0; i < count_groups(log); i++)
		if (!next_group(log, &at, &group))
			return false;
	return true;
}

/* A group that lists the namespace counts for more than the one that Identify named earlier. */
static void apply(const struct ana_log *log, struct nvme_namespace *ns)
{
	uint8_t state = NVME_ANA_STATE_INACCESSIBLE;
	size_t at = sizeof(struct nvme_ana_log);

	for (unsigned i = 0; i < count_groups(log); i++) {
		struct nvme_ana_group_desc group = { 0 };
		const uint32_t *ids = next_group(log, &at, &group);

		for (uint32_t k = 0; ids && k < group.nnsids; k++)
			if (ids[k] == ns->id)
				ns->ana_group = group.grpid;
		if (group.grpid == ns->ana_group)
			state = group.state;
	}
	ns->ana_state = state;
}

int nvme_read_ana_log(struct nvme_controller *controller, struct error *error)
{
	struct ana_log log = { controller->admin.buffer, log_bytes(controller) };
	struct nvme_namespace *ns;
	int rc;

	if (!controller->info.reports_ana)
		return 0;
	rc = nvme_get_log(controller, NVME_LOG_LID_ANA, 0, log.bytes, error);
	if (rc)
		return rc;
	if (!is_well_formed(&log))
		return fail(error, EPROTO, "The target's ANA log is malformed.");
	TAILQ_FOREACH(ns, &controller->namespaces, link)
		apply(&log, ns);
	return 0;
}

static bool has_hidden_namespace(const struct nvme_controller *controller)
{
	const struct nvme_namespace *ns;

	TAILQ_FOREACH(ns, &controller->namespaces, link)
		if (!ns->nblocks && !ns->gone)
			return true;
	return false;
}

bool nvme_is_in_ana_transition(const struct nvme_controller *controller)
{
	const struct nvme_namespace *ns;

	TAILQ_FOREACH(ns, &controller->namespaces, link)
		if (ns->ana_state == NVME_ANA_STATE_CHANGE && !ns->gone)
			return true;
	return false;
}

void nvme_follow_ana_change(struct nvme_controller *controller)
{
	struct error error;

	if (!controller->info.reports_ana)
		return;
	if (nvme_read_ana_log(controller, &error)) {
		controller->transport->recover(controller, NVME_BLAME_NONE,
					       "its ANA log is malformed or cannot be read");
		return;
	}
	if (has_hidden_namespace(controller) && nvme_scan_namespaces(controller, &error))
		log_warning("%s: cannot scan the namespaces. %s", controller->config.name,
			    error.text);
	nvme_announce_change(controller);
}
