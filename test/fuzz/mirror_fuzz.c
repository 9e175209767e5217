/*
 * A mirror's label, as a member or the state folder might hold it. The input overwrites a valid
 * one, and the checksum is mended, so that the checks behind it are reached.
 */
#include <isa-l/crc.h>
#include <stdlib.h>

#include "bdev/mirror/record.h"

#define CHANGE_BYTES 3 /* an offset and a value */

static struct mirror_record record, again;
static uint8_t area[RECORD_AREA_BYTES];

static void write_valid_copies(void)
{
	record = (struct mirror_record){ .header = {
						 .generation = 5,
						 .sequence = 9,
						 .nblocks = 1000,
						 .block_size = 512,
						 .region_shift = 4,
						 .slot_count = 2,
						 .slots = { { { 1 }, 5, 8, SLOT_IN_SYNC, "a" },
							    { { 2 }, 4, 6, SLOT_BEHIND, "b" } } } };
	memset(area, 0, sizeof(area));
	for (unsigned copy = 0; copy < RECORD_COPIES; copy++)
		mirror_record_encode(&record, (uuid_t){ 1 }, area + copy * RECORD_COPY_BYTES);
}

static void mend_checksum(uint8_t *copy)
{
	struct mirror_header header;
	size_t start = offsetof(struct mirror_header, id), bytes = PAGE_BYTES;

	memcpy(&header, copy, sizeof(header));
	bytes += __builtin_popcount(record_slots_in(&header, SLOT_BEHIND)) * sizeof(struct regions);
	header.checksum = ~crc32_iscsi(copy + start, (int)(bytes - start), ~0U);
	memcpy(copy, &header, start);
}

/* What the driver relies on. */
static bool is_usable(void)
{
	const struct mirror_header *header = &record.header;
	unsigned count = record_region_count(header);
	bool usable = count >= 1 && count <= MAX_REGIONS && header->slot_count <= MIRROR_SLOTS &&
		      header->nblocks <= INT64_MAX / header->block_size &&
		      record_slots_in(header, SLOT_IN_SYNC) &&
		      regions_next(&record.dirty, count) == MAX_REGIONS;

	for (int slot = 0; slot < MIRROR_SLOTS; slot++)
		usable &= strnlen(header->slots[slot].name, NAME_BYTES) < NAME_BYTES &&
			  regions_next(&record.missed[slot], count) == MAX_REGIONS &&
			  (header->slots[slot].state == SLOT_EMPTY ||
			   record_find_slot(header, header->slots[slot].member_id) == slot);
	return usable;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
	unsigned copy;

	write_valid_copies();
	for (size_t at = 1; at + CHANGE_BYTES <= bytes; at += CHANGE_BYTES)
		area[data[at] << 8 | data[at + 1]] = data[at + 2];
	for (copy = 0; bytes && copy < RECORD_COPIES; copy++)
		if (data[0] & BIT(copy))
			mend_checksum(area + copy * RECORD_COPY_BYTES);
	if (mirror_record_decode(area, &record, &copy) != RECORD_FOUND)
		return 0;
	if (!is_usable())
		abort();
	memset(area, 0, sizeof(area));
	mirror_record_encode(&record, record.header.member_id, area);
	if (mirror_record_decode(area, &again, &copy) != RECORD_FOUND ||
	    memcmp(&record, &again, sizeof(record)) != 0)
		abort();
	return 0;
}
