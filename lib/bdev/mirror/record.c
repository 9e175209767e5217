#include "record.h"

#include <isa-l/crc.h>
#include <stdlib.h>

#include "bdev/raid/raid.h"

#define VERSION 1

/* Far beyond any real count, and far from overflow. */
#define MOST_COUNT BIT(62)

_Static_assert(sizeof(struct mirror_header) + sizeof(struct regions) == PAGE_BYTES, "one page");
_Static_assert(sizeof(struct mirror_record) <= RECORD_COPY_BYTES, "a copy holds any record");

/* ---- Bitmaps ---- */

void regions_add_all(struct regions *set, const struct regions *added)
{
	for (unsigned i = 0; i < REGION_WORDS; i++)
		set->words[i] |= added->words[i];
}

void regions_remove_all(struct regions *set, const struct regions *removed)
{
	for (unsigned i = 0; i < REGION_WORDS; i++)
		set->words[i] &= ~removed->words[i];
}

void regions_keep_only(struct regions *set, const struct regions *kept)
{
	for (unsigned i = 0; i < REGION_WORDS; i++)
		set->words[i] &= kept->words[i];
}

void regions_fill(struct regions *set, unsigned count)
{
	for (unsigned region = 0; region < count; region++)
		regions_add(set, region);
}

unsigned regions_count(const struct regions *set)
{
	unsigned count = 0;

	for (unsigned i = 0; i < REGION_WORDS; i++)
		count += __builtin_popcountll(set->words[i]);
	return count;
}

unsigned regions_next(const struct regions *set, unsigned from)
{
	for (; from < MAX_REGIONS; from = (from | 63) + 1) {
		uint64_t rest = set->words[from / 64] >> from % 64;

		if (rest)
			return from + __builtin_ctzll(rest);
	}
	return MAX_REGIONS;
}

/* ---- Questions ---- */

bool record_is_newer(const struct mirror_header *a, const struct mirror_header *b)
{
	return a->generation == b->generation ? a->sequence > b->sequence
					      : a->generation > b->generation;
}

int record_find_slot(const struct mirror_header *header, const uuid_t member_id)
{
	for (int slot = 0; slot < MIRROR_SLOTS; slot++)
		if (header->slots[slot].state != SLOT_EMPTY &&
		    uuid_compare(header->slots[slot].member_id, member_id) == 0)
			return slot;
	return -1;
}

unsigned record_slots_in(const struct mirror_header *header, enum slot_state state)
{
	unsigned slots = 0;

	for (unsigned slot = 0; slot < MIRROR_SLOTS; slot++)
		slots |= (header->slots[slot].state == state) << slot;
	return slots;
}

/* ---- The stored form: the header, `dirty`, and `missed` of each slot that is behind ---- */

static size_t stored_bytes(const struct mirror_header *header)
{
	return PAGE_BYTES +
	       __builtin_popcount(record_slots_in(header, SLOT_BEHIND)) * sizeof(struct regions);
}

/* CRC-32C of all that follows the checksum. */
static uint32_t checksum(const void *copy, size_t bytes)
{
	size_t start = offsetof(struct mirror_header, id);

	return ~crc32_iscsi((uint8_t *)copy + start, (int)(bytes - start), ~0U);
}

size_t mirror_record_encode(const struct mirror_record *record, const uuid_t member_id, void *copy)
{
	size_t bytes = stored_bytes(&record->header), padded = roundup(bytes, PAGE_BYTES);
	struct mirror_header *header = copy;
	struct regions *next = copy + PAGE_BYTES;

	memcpy(copy, record, PAGE_BYTES);
	for (unsigned slot = 0; slot < MIRROR_SLOTS; slot++)
		if (header->slots[slot].state == SLOT_BEHIND)
			*next++ = record->missed[slot];
	memset(next, 0, padded - bytes);
	memcpy(header->magic, RAID_MIRROR_MAGIC, sizeof(header->magic));
	header->version = VERSION;
	uuid_copy(header->member_id, member_id);
	header->checksum = checksum(copy, bytes);
	return padded;
}

static bool slot_is_valid(const struct mirror_header *header, int index)
{
	const struct mirror_slot *slot = &header->slots[index];

	if (slot->state == SLOT_EMPTY)
		return is_zero(slot, sizeof(*slot));
	return slot->state <= SLOT_BEHIND && index < (int)header->slot_count &&
	       record_find_slot(header, slot->member_id) == index &&
	       slot->generation <= header->generation && slot->sequence <= header->sequence &&
	       (slot->state == SLOT_BEHIND || slot->generation == header->generation) &&
	       memchr(slot->name, 0, sizeof(slot->name)) && !name_check("member", slot->name, NULL);
}

static bool is_valid(const struct mirror_record *record)
{
	const struct mirror_header *header = &record->header;
	bool valid = header->generation < MOST_COUNT && header->sequence < MOST_COUNT &&
		     header->slot_count <= MIRROR_SLOTS && header->flags <= MIRROR_UNMAPS &&
		     header->block_size >= 512 && header->block_size <= PAGE_BYTES &&
		     powerof2(header->block_size) && header->region_shift < 48 &&
		     header->nblocks - 1 < (uint64_t)MAX_REGIONS << header->region_shift &&
		     header->nblocks <= MOST_COUNT / header->block_size &&
		     record_slots_in(header, SLOT_IN_SYNC) &&
		     regions_next(&record->dirty, record_region_count(header)) == MAX_REGIONS;

	for (int slot = 0; valid && slot < MIRROR_SLOTS; slot++)
		valid = slot_is_valid(header, slot) &&
			regions_next(&record->missed[slot], record_region_count(header)) ==
				MAX_REGIONS;
	return valid;
}

static enum record_content decode_copy(const void *copy, struct mirror_record *record)
{
	const struct mirror_header *header = &record->header;
	const struct regions *next = copy + PAGE_BYTES;

	memset(record, 0, sizeof(*record));
	memcpy(record, copy, PAGE_BYTES);
	if (memcmp(header->magic, RAID_MIRROR_MAGIC, sizeof(header->magic)) != 0)
		return RECORD_NONE;
	if (header->version > VERSION)
		return RECORD_NEWER;
	if (header->version != VERSION || header->checksum != checksum(copy, stored_bytes(header)))
		return RECORD_DAMAGED;
	for (unsigned slot = 0; slot < MIRROR_SLOTS; slot++)
		if (header->slots[slot].state == SLOT_BEHIND)
			record->missed[slot] = *next++;
	return is_valid(record) ? RECORD_FOUND : RECORD_DAMAGED;
}

enum record_content mirror_record_decode(const void *area, struct mirror_record *record,
					 unsigned *copy)
{
	struct mirror_record *second = xalloc(sizeof(*second));
	enum record_content of_first = decode_copy(area, record);
	enum record_content of_second = decode_copy(area + RECORD_COPY_BYTES, second);

	*copy = of_second == RECORD_FOUND &&
		(of_first != RECORD_FOUND || record_is_newer(&second->header, &record->header));
	if (*copy)
		*record = *second;
	free(second);
	if (of_first == RECORD_NEWER || of_second == RECORD_NEWER)
		return RECORD_NEWER;
	return *copy ? RECORD_FOUND : of_first ?: of_second;
}
