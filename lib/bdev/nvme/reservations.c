/* A namespace's reservation commands. */
#include <stdlib.h>

#include "multipath.h"

#define TYPE_SHIFT    8	 /* in dword 10 of Acquire and Release */
#define PERSIST_SHIFT 30 /* in that of Register */
#define EXTENDED_DATA 1	 /* in dword 11 of Report: host identifiers have 128 bits */

/* A target may list a host once for each of its controllers. */
#define MAX_REPORT_BYTES (32 * KiB)

static const uint8_t scsi_types[] = {
	[NVME_RESERVATION_RTYPE_WE] = 1,   [NVME_RESERVATION_RTYPE_EA] = 3,
	[NVME_RESERVATION_RTYPE_WERO] = 5, [NVME_RESERVATION_RTYPE_EARO] = 6,
	[NVME_RESERVATION_RTYPE_WEAR] = 7, [NVME_RESERVATION_RTYPE_EAAR] = 8,
};

static uint32_t nvme_type_of(uint8_t scsi_type)
{
	uint32_t type = ARRAY_SIZE(scsi_types) - 1;

	while (type && scsi_types[type] != scsi_type)
		type--;
	return type;
}

static struct bdev_reservation_abilities abilities(struct bdev *bdev)
{
	uint8_t capabilities = disk_of(bdev)->reservation_capabilities;
	struct bdev_reservation_abilities found = { .can_persist =
							    capabilities & NVME_NS_RESCAP_PTPL };

	for (unsigned type = 1; type < ARRAY_SIZE(scsi_types); type++)
		found.types |= capabilities & BIT(type) ? BIT(scsi_types[type]) : 0;
	return found;
}

/* ---- Running a command ---- */

static bool was_not_executed(uint16_t status)
{
	return status == NVME_STATUS_NOT_SENT || status == NVME_STATUS_NO_DEVICE ||
	       status == NVME_STATUS(PATH, ANA_PERSISTENT_LOSS) ||
	       status == NVME_STATUS(PATH, ANA_INACCESSIBLE) ||
	       status == NVME_STATUS(PATH, ANA_TRANSITION);
}

/* Gives NVME_STATUS_NOT_SENT if no path took it in time. */
static uint16_t run(struct multipath_disk *disk, unsigned host, uint64_t patience_ns,
		    struct nvme_request request)
{
	bool changes = request.opcode != nvme_cmd_resv_report;
	uint64_t deadline_ns;

	if (!patience_ns && router_command_may_land(disk->router))
		return NVME_STATUS_NOT_SENT;
	control_poll_until(!router_command_may_land(disk->router));
	deadline_ns = monotonic_ns() + patience_ns;
	for (unsigned round = 0;; control_pause(&round)) {
		uint16_t status = router_run_command(disk->router, host, request, changes);

		if (changes ? !was_not_executed(status)
			    : !was_not_executed(status) &&
				      status >> NVME_SCT_SHIFT != NVME_SCT_PATH)
			return status;
		if (monotonic_ns() >= deadline_ns || disk->unwanted || subsystems_exit_ns)
			return NVME_STATUS_NOT_SENT;
	}
}

/* ---- Reports ---- */

static struct bdev_registrant *find_or_add(struct bdev_reservation_report *report, const uuid_t id)
{
	for (unsigned i = 0; i < report->count; i++)
		if (uuid_compare(report->registrants[i].host_id, id) == 0)
			return &report->registrants[i];
	if (report->count == BDEV_MAX_REGISTRANTS)
		return NULL;
	uuid_copy(report->registrants[report->count].host_id, id);
	return &report->registrants[report->count++];
}

int bdev_nvme_parse_report(const struct nvme_resv_status *status, size_t bytes,
			   struct bdev_reservation_report *report, struct error *error)
{
	const struct nvme_registered_ctrl_ext *entries = (const void *)(status + 1);
	unsigned count = status->regctl[0] | status->regctl[1] << 8;

	if (status->rtype >= ARRAY_SIZE(scsi_types))
		return fail(error, EPROTO,
			    "The target reports a reservation of the unknown type %u.",
			    status->rtype);
	*report = (struct bdev_reservation_report){ .generation = status->gen,
						    .type = scsi_types[status->rtype],
						    .persists = status->ptpls & 1 };
	for (unsigned i = 0; i < count; i++) {
		bool was_read = sizeof(*status) + (i + 1) * sizeof(*entries) <= bytes;
		struct bdev_registrant *registrant =
			was_read ? find_or_add(report, entries[i].hostid) : NULL;

		if (!registrant)
			return fail(error, E2BIG,
				    "The target reports %u registrants, which is too many.", count);
		registrant->key = entries[i].rkey;
		registrant->holds |= entries[i].rcsts & 1;
	}
	return 0;
}

static int read_report(struct bdev *bdev, unsigned host, uint64_t patience_ns,
		       struct bdev_reservation_report *report, struct error *error)
{
	uint32_t bytes =
		MIN(MAX_REPORT_BYTES, (uint64_t)bdev->limits.max_blocks * bdev->block_size);
	struct nvme_resv_status *buffer = xalloc(bytes);
	struct iovec segment;
	struct io_vec data = io_vec_over(&segment, buffer, bytes);
	uint16_t status = run(disk_of(bdev), host, patience_ns,
			      (struct nvme_request){ .opcode = nvme_cmd_resv_report,
						     .dword10 = bytes / 4 - 1,
						     .dword11 = EXTENDED_DATA,
						     .data = &data });
	int rc;

	if (status == NVME_STATUS_NOT_SENT)
		rc = fail(error, EAGAIN, "No path leads to the target.");
	else if (status)
		rc = fail(error, EIO, "The target failed Reservation Report with status %#05x.",
			  status);
	else
		rc = bdev_nvme_parse_report(buffer, bytes, report, error);
	free(buffer);
	return rc;
}

/* ---- Changes ---- */

static struct nvme_request request_for(const struct bdev_reservation_command *command,
				       bool can_persist)
{
	static const struct {
		uint8_t opcode, action;
	} codes[] = {
		[BDEV_REGISTER] = { nvme_cmd_resv_register, NVME_RESERVATION_RREGA_REGISTER_KEY },
		[BDEV_REPLACE_KEY] = { nvme_cmd_resv_register, NVME_RESERVATION_RREGA_REPLACE_KEY },
		[BDEV_UNREGISTER] = { nvme_cmd_resv_register,
				      NVME_RESERVATION_RREGA_UNREGISTER_KEY },
		[BDEV_RESERVE] = { nvme_cmd_resv_acquire, NVME_RESERVATION_RACQA_ACQUIRE },
		[BDEV_PREEMPT] = { nvme_cmd_resv_acquire, NVME_RESERVATION_RACQA_PREEMPT },
		[BDEV_PREEMPT_AND_ABORT] = { nvme_cmd_resv_acquire,
					     NVME_RESERVATION_RACQA_PREEMPT_AND_ABORT },
		[BDEV_RELEASE] = { nvme_cmd_resv_release, NVME_RESERVATION_RRELA_RELEASE },
		[BDEV_CLEAR] = { nvme_cmd_resv_release, NVME_RESERVATION_RRELA_CLEAR },
	};
	struct nvme_request request = { .opcode = codes[command->action].opcode,
					.dword10 = codes[command->action].action };
	uint32_t persistence =
		command->persist ? NVME_RESERVATION_CPTPL_PERSIST : NVME_RESERVATION_CPTPL_CLEAR;

	if (request.opcode != nvme_cmd_resv_register)
		request.dword10 |= nvme_type_of(command->type) << TYPE_SHIFT;
	else if (can_persist)
		request.dword10 |= persistence << PERSIST_SHIFT;
	return request;
}

static enum bdev_reservation_result result_of(uint16_t status, struct error *error)
{
	switch (status) {
	case 0:
		return BDEV_RESERVATION_DONE;
	case NVME_STATUS(GENERIC, RESERVATION_CONFLICT):
		return BDEV_RESERVATION_CONFLICT;
	case NVME_STATUS_NOT_SENT:
		return BDEV_RESERVATION_NOT_SENT;
	case NVME_STATUS_UNANSWERED:
		error_set(error, "Its path failed before the target answered.");
		return BDEV_RESERVATION_UNANSWERED;
	default:
		error_set(error, "The target answered with status %#05x.", status);
		return BDEV_RESERVATION_FAILED;
	}
}

static enum bdev_reservation_result send_command(struct bdev *bdev, unsigned host,
						 uint64_t patience_ns,
						 const struct bdev_reservation_command *command,
						 struct error *error)
{
	struct nvme_request request = request_for(command, abilities(bdev).can_persist);
	uint64_t keys[2] = { command->key, command->action_key };
	struct iovec segment;
	struct io_vec data = io_vec_over(&segment, keys,
					 request.opcode == nvme_cmd_resv_release ? sizeof(keys[0])
										 : sizeof(keys));

	request.data = &data;
	return result_of(run(disk_of(bdev), host, patience_ns, request), error);
}

const struct bdev_host_ops bdev_nvme_host_ops = { abilities, host_open, host_close, read_report,
						  send_command };
