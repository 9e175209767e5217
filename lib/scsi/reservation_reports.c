/* PERSISTENT RESERVE IN. */
#include "reservations.h"

enum report {
	READ_KEYS,
	READ_RESERVATION,
	REPORT_CAPABILITIES,
	READ_FULL_STATUS,
};

static void add_key(struct scsi_reply *reply, const struct scsi_registrant *registrant)
{
	uint8_t key[8];

	put64(key, registrant->key);
	scsi_reply_add(reply, key, sizeof(key));
}

static void add_reservation(struct scsi_reply *reply, const struct scsi_state *state)
{
	const struct scsi_registrant *holder = scsi_find_registrant(state, state->holder);
	uint8_t descriptor[16] = { [13] = state->type };

	put64(descriptor, holder ? holder->key : 0);
	scsi_reply_add(reply, descriptor, sizeof(descriptor));
}

/* virtio-scsi has no TransportID. iSCSI's holds a name, so tools can show the controller's. */
static void add_full_status(struct scsi_reply *reply, const struct scsi_state *state,
			    const struct scsi_registrant *registrant)
{
	size_t length = strcspn(registrant->initiator, "/"); /* without its daemon: see record.h */
	unsigned name_bytes = MAX(20, roundup(length + 1, 4));
	char name[NAME_BYTES] = "";
	bool holds = scsi_holds_reservation(state, registrant->initiator);
	uint8_t descriptor[28] = { [12] = holds, [13] = holds ? state->type : 0, [24] = 0x05 };

	put64(descriptor, registrant->key);
	put16(descriptor + 18, RELATIVE_TARGET_PORT);
	put32(descriptor + 20, 4 + name_bytes);
	put16(descriptor + 26, name_bytes);
	scsi_reply_add(reply, descriptor, sizeof(descriptor));
	memcpy(name, registrant->initiator, length);
	scsi_reply_add(reply, name, name_bytes);
}

static bool report_capabilities(struct scsi_task *task, const struct scsi_state *state,
				const struct bdev_reservation_abilities *abilities)
{
	uint8_t data[8] = {
		[1] = sizeof(data),
		[2] = 0x15, /* RESERVE and RELEASE as SPC-3 has them; ALL_TG_PT; APTPL */
		[3] = 0xb0 /* types follow; queries pass Write Exclusive */ |
		      state->survives_reboot,
		[4] = 0xea, /* all six types */
		[5] = 0x01,
	};

	if (abilities) {
		data[2] = 0x04 | abilities->can_persist;
		data[4] = abilities->types;
		data[5] = abilities->types >> 8;
	}
	return scsi_reply(task, cdb_length(task->cdb), data, sizeof(data));
}

bool scsi_report_reservations(struct scsi_task *task, const struct scsi_state *state,
			      const struct bdev_reservation_abilities *abilities)
{
	enum report action = task->cdb[1] & CDB_SERVICE_ACTION;
	struct scsi_reply reply;
	uint8_t header[8];

	if (state->reserver[0])
		return scsi_end(task, RESERVATION_CONFLICT);
	if (action == REPORT_CAPABILITIES)
		return report_capabilities(task, state, abilities);

	reply = scsi_reply_start(task, cdb_length(task->cdb), sizeof(header));
	if (action == READ_RESERVATION && state->type)
		add_reservation(&reply, state);
	for (unsigned i = 0; i < state->registrant_count; i++) {
		if (action == READ_KEYS)
			add_key(&reply, &state->registrants[i]);
		else if (action == READ_FULL_STATUS)
			add_full_status(&reply, state, &state->registrants[i]);
	}
	put32(header, state->generation);
	put32(header + 4, reply.bytes - sizeof(header));
	return scsi_reply_end(&reply, header, sizeof(header));
}

static void report_reloaded(struct scsi_sequence *seq)
{
	scsi_report_reservations(seq->task, scsi_state(seq->task), NULL);
	scsi_sequence_finish(seq);
}

static void reload_and_report(struct scsi_sequence *seq)
{
	scsi_sequence_reload(seq, report_reloaded);
}

bool scsi_persistent_reserve_in(struct scsi_task *task)
{
	if (task->chan->nexus->lu->in_cluster)
		return scsi_sequence_start(task, NO_BLOCKS, reload_and_report);
	if (scsi_is_offloaded(task->chan->nexus->lu, scsi_state(task)))
		return scsi_sequence_start(task, NO_BLOCKS, scsi_offload_in);
	return scsi_report_reservations(task, scsi_state(task), NULL);
}
