/* Checks all of an EXTENDED COPY's list before any of it is carried out. */
#include "copy_list.h"

enum list_id_usage {
	HOLD_RESULT = 0,
	DISCARD_RESULT = 2,
	NO_LIST_ID = 3,
};

struct parser {
	struct scsi_task *task;
	uint8_t data[COPY_HEADER_BYTES + MAX_COPY_DESCRIPTOR_BYTES];
	unsigned disk_count;
	struct scsi_nexus *disks[MAX_COPY_DISKS]; /* NULL for one that cannot be reached */
};

static bool is_named(const struct scsi_nexus *nexus, const uint8_t *designation)
{
	const struct scsi_identity *identity = &nexus->lu->identity;

	return (get16(designation) & 0x0f3f) == NAA_DESIGNATOR &&
	       designation[3] == identity->naa_bytes &&
	       memcmp(designation + 4, identity->naa, identity->naa_bytes) == 0;
}

/* Only among the initiator's own disks. */
static struct scsi_nexus *find_disk(struct scsi_nexus *own, const uint8_t *designation)
{
	if (is_named(own, designation))
		return own;
	for (unsigned number = 0; number < SCSI_MAX_TARGETS; number++) {
		struct scsi_target *target = own->port->targets[number];

		for (unsigned lun = 0; target && lun < target->lun_limit; lun++) {
			struct scsi_nexus *nexus = target->luns[lun];

			if (nexus && is_named(nexus, designation))
				return nexus;
		}
	}
	return NULL;
}

static bool take_disks(struct parser *parser, unsigned bytes)
{
	struct scsi_task *task = parser->task;

	if (bytes > MAX_COPY_DISKS * COPY_DISK_BYTES)
		return scsi_end(task, TOO_MANY_TARGET_DESCRIPTORS);
	for (unsigned offset = 0; offset < bytes; offset += COPY_DISK_BYTES) {
		const uint8_t *descriptor = parser->data + COPY_HEADER_BYTES + offset;
		struct scsi_nexus *nexus;
		uint32_t block_size;

		if (descriptor[0] != COPY_BY_IDENTIFIER)
			return scsi_end(task, UNSUPPORTED_TARGET_DESCRIPTOR);
		if (bytes - offset < COPY_DISK_BYTES)
			return scsi_end(task, PARAMETER_LIST_LENGTH_ERROR);
		if (descriptor[1] & 0x1f)
			return scsi_end(task, INCORRECT_COPY_TARGET_TYPE);
		nexus = descriptor[1] & 0x20 /* NUL */ ? NULL
						       : find_disk(task->chan->nexus,
								   descriptor + 4);
		block_size = get32(descriptor + 28) & 0xffffff;
		if (nexus && block_size && block_size != nexus->lu->bdev->block_size)
			return scsi_bad_parameter(task, COPY_HEADER_BYTES + offset + 29);
		parser->disks[parser->disk_count++] = nexus;
	}
	return false;
}

static enum scsi_verdict take_segment(const struct parser *parser, const uint8_t *descriptor,
				      struct copy_segment *segment)
{
	enum copy_side counted = descriptor[1] & 0x02 /* DC */ ? DESTINATION : SOURCE;
	const struct scsi_nexus *disks[SIDE_COUNT];

	for (enum copy_side side = SOURCE; side < SIDE_COUNT; side++) {
		unsigned index = get16(descriptor + 4 + 2 * side);

		if (index >= parser->disk_count || !parser->disks[index])
			return UNREACHABLE_COPY_TARGET;
		disks[side] = parser->disks[index];
	}
	segment->bytes = get16(descriptor + 10) * disks[counted]->lu->bdev->block_size;

	for (enum copy_side side = SOURCE; side < SIDE_COUNT; side++) {
		const struct scsi_nexus *nexus = disks[side];
		const struct bdev *bdev = &nexus->lu->shown;
		struct block_range range = { get64(descriptor + 12 + 8 * side),
					     segment->bytes / bdev->block_size };
		enum scsi_verdict verdict = copy_verdict(&nexus->chans[reactor_self()], side);

		if (verdict)
			return verdict;
		if (segment->bytes % bdev->block_size)
			return UNEXPECTED_INEXACT_SEGMENT;
		if (!scsi_in_range(bdev, range))
			return COPY_ABORTED;
		segment->places[side] =
			(struct copy_place){ nexus->id, range.lba, nexus->config.target,
					     nexus->config.lun };
	}
	return GOOD;
}

/* After a crash the whole list runs again, so it must not overwrite what it has read. */
static bool last_overwrites_a_source(const struct copy_list *list, uint32_t block_size)
{
	const struct copy_segment *last = &list->segments[list->segment_count - 1];
	const struct copy_place *to = &last->places[DESTINATION];
	struct block_range written = { to->lba, last->bytes / block_size };

	for (const struct copy_segment *segment = list->segments; segment <= last; segment++) {
		const struct copy_place *from = &segment->places[SOURCE];
		struct block_range read = { from->lba, segment->bytes / block_size };

		if (from->nexus_id == to->nexus_id && ranges_overlap(read, written))
			return true;
	}
	return false;
}

static bool take_segments(const struct parser *parser, unsigned offset, unsigned bytes,
			  struct copy_list *list)
{
	struct scsi_task *task = parser->task;

	if (bytes > MAX_COPY_SEGMENTS * COPY_SEGMENT_BYTES)
		return scsi_end(task, TOO_MANY_SEGMENT_DESCRIPTORS);
	for (unsigned end = offset + bytes; offset < end; offset += COPY_SEGMENT_BYTES) {
		const uint8_t *descriptor = parser->data + offset;
		const struct scsi_nexus *destination;
		enum scsi_verdict verdict;

		if (descriptor[0] != COPY_BLOCK_TO_BLOCK)
			return scsi_end(task, UNSUPPORTED_SEGMENT_DESCRIPTOR);
		if (end - offset < COPY_SEGMENT_BYTES)
			return scsi_end(task, PARAMETER_LIST_LENGTH_ERROR);
		if (get16(descriptor + 2) != COPY_SEGMENT_BYTES - 4)
			return scsi_bad_parameter(task, offset + 2);
		verdict = take_segment(parser, descriptor, &list->segments[list->segment_count++]);
		if (verdict)
			return scsi_end(task, verdict);
		destination = parser->disks[get16(descriptor + 6)];
		if (last_overwrites_a_source(list, destination->lu->bdev->block_size))
			return scsi_bad_parameter(task, offset + 20);
	}
	return false;
}

bool scsi_take_copy_list(struct scsi_task *task, struct copy_list *list)
{
	struct parser parser = { .task = task };
	uint32_t bytes = cdb_length(task->cdb);
	uint64_t disk_bytes, segment_bytes;
	enum list_id_usage usage;

	io_vec_read(&task->data, 0, parser.data, MIN(bytes, sizeof(parser.data)));
	usage = parser.data[1] >> 3 & 0x03;
	disk_bytes = get16(parser.data + 2);
	segment_bytes = get32(parser.data + 8);
	list->has_id = usage != NO_LIST_ID;
	list->holds_result = usage == HOLD_RESULT;
	list->id = parser.data[0];
	list->segment_count = 0;

	if (disk_bytes + segment_bytes > MAX_COPY_DESCRIPTOR_BYTES ||
	    COPY_HEADER_BYTES + disk_bytes + segment_bytes > bytes)
		return scsi_end(task, PARAMETER_LIST_LENGTH_ERROR);
	if (usage != HOLD_RESULT && usage != DISCARD_RESULT && usage != NO_LIST_ID)
		return scsi_bad_parameter(task, 1);
	if (usage == NO_LIST_ID && list->id)
		return scsi_bad_parameter(task, 0);
	if (get32(parser.data + 12))
		return scsi_end(task, INLINE_DATA_LENGTH_EXCEEDED);
	return take_disks(&parser, disk_bytes) ||
	       take_segments(&parser, COPY_HEADER_BYTES + disk_bytes, segment_bytes, list);
}
