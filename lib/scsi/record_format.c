/* A unit's record as it is stored: a header, and then its four lists. Little-endian. */
#include <isa-l/crc.h>

#include "record.h"

#define MAGIC	"vscsi-pr"
#define VERSION 1

struct header {
	char magic[8];
	uint32_t version;
	uint32_t crc; /* gzip's, of all that follows */
	uint64_t serial;
	uint64_t importer;
	uint64_t notices_to_all[NOTICE_COUNT];
	struct scsi_settings settings;
	uint32_t generation;
	uint8_t type;
	uint8_t survives_reboot;
	uint16_t unused;
	uint16_t registrant_count, stopped_count, initiator_count, receipt_count;
	char reserver[NAME_BYTES];
	char holder[NAME_BYTES];
};

_Static_assert(sizeof(struct header) == 360 && sizeof(struct scsi_initiator) == 176,
	       "a stored layout");

#define LIST_COUNT 4

struct list {
	size_t offset; /* in a struct scsi_record */
	size_t bytes, most_bytes;
};

#define LIST(member, count)                                                                        \
	(struct list)                                                                              \
	{                                                                                          \
		offsetof(struct scsi_record, member),                                              \
			(count) * sizeof(((struct scsi_record *)0)->member[0]),                    \
			sizeof(((struct scsi_record *)0)->member)                                  \
	}

/* Returns the size of the whole, or 0 if a list is too long. */
static size_t lay_out(const struct header *header, struct list lists[LIST_COUNT])
{
	size_t bytes = sizeof(*header);
	bool fits = true;

	lists[0] = LIST(state.registrants, header->registrant_count);
	lists[1] = LIST(state.stopped_for, header->stopped_count);
	lists[2] = LIST(initiators, header->initiator_count);
	lists[3] = LIST(receipts, header->receipt_count);
	for (unsigned i = 0; i < LIST_COUNT; i++) {
		fits &= lists[i].bytes <= lists[i].most_bytes;
		bytes += lists[i].bytes;
	}
	return fits ? bytes : 0;
}

static uint32_t crc_of(struct bdev_record stored)
{
	size_t start = offsetof(struct header, serial);

	return crc32_gzip_refl(0, (const uint8_t *)stored.data + start, stored.bytes - start);
}

struct bdev_record scsi_record_encode(const struct scsi_record *record)
{
	const struct scsi_state *state = &record->state;
	struct header header = {
		.magic = MAGIC,
		.version = VERSION,
		.serial = record->serial,
		.importer = record->importer,
		.settings = state->settings,
		.generation = state->generation,
		.type = state->type,
		.survives_reboot = state->survives_reboot,
		.registrant_count = state->registrant_count,
		.stopped_count = scsi_stopped_count(state),
		.initiator_count = record->initiator_count,
		.receipt_count = record->receipt_count,
	};
	struct list lists[LIST_COUNT];
	struct bdev_record stored = { .bytes = lay_out(&header, lists) };
	uint8_t *end;

	memcpy(header.notices_to_all, record->notices_to_all, sizeof(header.notices_to_all));
	memcpy(header.reserver, state->reserver, NAME_BYTES);
	memcpy(header.holder, state->holder, NAME_BYTES);
	stored.data = xalloc(stored.bytes);
	end = mempcpy(stored.data, &header, sizeof(header));
	for (unsigned i = 0; i < LIST_COUNT; i++)
		end = mempcpy(end, (const uint8_t *)record + lists[i].offset, lists[i].bytes);
	((struct header *)stored.data)->crc = crc_of(stored);
	return stored;
}

static void unpack(const struct header *header, const uint8_t *rest,
		   const struct list lists[LIST_COUNT], struct scsi_record *record)
{
	struct scsi_state *state = &record->state;

	record->serial = header->serial;
	record->importer = header->importer;
	memcpy(record->notices_to_all, header->notices_to_all, sizeof(header->notices_to_all));
	record->initiator_count = header->initiator_count;
	record->receipt_count = header->receipt_count;
	state->settings = header->settings;
	state->generation = header->generation;
	state->type = header->type;
	state->survives_reboot = header->survives_reboot;
	state->registrant_count = header->registrant_count;
	memcpy(state->reserver, header->reserver, NAME_BYTES);
	memcpy(state->holder, header->holder, NAME_BYTES);
	for (unsigned i = 0; i < LIST_COUNT; rest += lists[i++].bytes)
		memcpy((uint8_t *)record + lists[i].offset, rest, lists[i].bytes);
}

/* A name without its daemon would stand for a VM on every host. */
static bool is_name(const char *name)
{
	size_t length = strnlen(name, NAME_BYTES);

	return length < NAME_BYTES && is_zero(name + length, NAME_BYTES - length) &&
	       scsi_split_name(name, &(struct scsi_name){ "" }, &(uint64_t){ 0 });
}

static bool is_sound(const struct scsi_record *record)
{
	const struct scsi_state *state = &record->state;
	bool has_holder = state->type && state->type < WRITE_EXCLUSIVE_ALL_REGISTRANTS;
	bool sound = record->serial && record->serial < UINT64_MAX && state->survives_reboot <= 1 &&
		     (!state->type || scsi_is_reservation_type(state->type)) &&
		     (is_zero(state->reserver, NAME_BYTES) || is_name(state->reserver)) &&
		     (has_holder ? is_name(state->holder) : is_zero(state->holder, NAME_BYTES));

	for (unsigned i = 0; i < state->registrant_count; i++)
		sound &= is_name(state->registrants[i].initiator);
	for (unsigned i = 0; i < record->initiator_count; i++)
		sound &= is_name(record->initiators[i].name);
	return sound && (!has_holder || scsi_find_registrant(state, state->holder));
}

int scsi_record_decode(struct bdev_record stored, struct scsi_record *record, struct error *error)
{
	struct header header = { 0 };
	struct list lists[LIST_COUNT];
	bool ours;

	memset(record, 0, sizeof(*record));
	if (!stored.data)
		return 0;
	memcpy(&header, stored.data, MIN(stored.bytes, sizeof(header)));
	ours = memcmp(header.magic, MAGIC, sizeof(header.magic)) == 0;
	if (ours && header.version > VERSION)
		return fail(
			error, EPROTO,
			"The reservations on the disk's storage were written by a newer version "
			"of this program. Run that version.");
	if (ours && header.version && stored.bytes == lay_out(&header, lists) &&
	    header.crc == crc_of(stored)) {
		unpack(&header, (const uint8_t *)stored.data + sizeof(header), lists, record);
		if (is_sound(record) && scsi_stopped_count(&record->state) == header.stopped_count)
			return 0;
	}
	return fail(error, EILSEQ,
		    "The reservations on the disk's storage are damaged. To drop them, remove the "
		    "attribute vscsid.unit.<the disk's UUID> from the image's header.");
}
