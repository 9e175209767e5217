/*
 * What a mirror stores about itself, on each member and in the state folder. doc/mirrors.md has the
 * layout and the rules.
 */
#pragma once

#include <endian.h>
#include <string.h>

#include "vscsi/bdev/mirror.h"

#define MIRROR_SLOTS BDEV_MIRROR_MAX_MEMBERS
#define MAX_REGIONS  16384

/* Each place has two copies, which are written in turn, so that a torn write leaves one. */
#define RECORD_COPIES	  2
#define RECORD_COPY_BYTES (32 * KiB)
#define RECORD_AREA_BYTES (RECORD_COPIES * RECORD_COPY_BYTES)

/* A forced start adds this to the generation, and so outranks all that went before. */
#define FORCED_GENERATIONS BIT(32)

_Static_assert(__BYTE_ORDER == __LITTLE_ENDIAN, "records are stored as they are in memory");

/* ---- Bitmaps ---- */

#define REGION_WORDS (MAX_REGIONS / 64)

struct regions {
	uint64_t words[REGION_WORDS];
};

static inline bool regions_have(const struct regions *set, unsigned region)
{
	return set->words[region / 64] & BIT(region % 64);
}

static inline void regions_add(struct regions *set, unsigned region)
{
	set->words[region / 64] |= BIT(region % 64);
}

static inline void regions_remove(struct regions *set, unsigned region)
{
	set->words[region / 64] &= ~BIT(region % 64);
}

void regions_add_all(struct regions *set, const struct regions *added);
void regions_remove_all(struct regions *set, const struct regions *removed);
void regions_keep_only(struct regions *set, const struct regions *kept);
void regions_fill(struct regions *set, unsigned count);
unsigned regions_count(const struct regions *set);
unsigned regions_next(const struct regions *set, unsigned from); /* MAX_REGIONS if there is none */

/* ---- Records ---- */

enum slot_state {
	SLOT_EMPTY,
	SLOT_IN_SYNC,
	SLOT_BEHIND,
};

struct mirror_slot {
	uuid_t member_id;
	uint64_t generation; /* the last in which it got I/O */
	uint64_t sequence;   /* of the last record that it is known to have */
	uint64_t state;
	char name[NAME_BYTES]; /* only for the operator */
};

#define MIRROR_UNMAPS BIT(0)

struct mirror_header {
	char magic[8];
	uint32_t version;
	uint32_t checksum;
	uuid_t id;	  /* tells this mirror from any other */
	uuid_t uuid;	  /* what guests see by default */
	uuid_t owner;	  /* the daemon that served it last */
	uuid_t member_id; /* of the member that this copy is on */
	uint64_t generation, sequence;
	uint64_t nblocks;
	uint32_t block_size;
	uint32_t region_shift; /* of its size in blocks */
	uint32_t flags;
	uint32_t slot_count;
	struct mirror_slot slots[MIRROR_SLOTS];
	uint8_t zeroes[584];
};

struct mirror_record {
	struct mirror_header header;
	struct regions dirty;		     /* members may differ there after a crash */
	struct regions missed[MIRROR_SLOTS]; /* what else a member that is behind lacks */
};

enum record_content {
	RECORD_NONE,
	RECORD_FOUND,
	RECORD_DAMAGED,
	RECORD_NEWER, /* from a later version */
};

/* Fills up to RECORD_COPY_BYTES, and returns how many: a multiple of PAGE_BYTES. */
size_t mirror_record_encode(const struct mirror_record *record, const uuid_t member_id, void *copy);

/* Takes the newer valid copy in RECORD_AREA_BYTES, and says which one that is. */
enum record_content mirror_record_decode(const void *area, struct mirror_record *record,
					 unsigned *copy);

bool record_is_newer(const struct mirror_header *a, const struct mirror_header *b);
int record_find_slot(const struct mirror_header *header, const uuid_t member_id);    /* or -1 */
unsigned record_slots_in(const struct mirror_header *header, enum slot_state state); /* a mask */

static inline unsigned record_region_count(const struct mirror_header *header)
{
	return ((header->nblocks - 1) >> header->region_shift) + 1;
}

/* ---- folder.c: records in the state folder. These block. ---- */

/* -ENOENT if there is none, and -EIO if it cannot be read or is damaged. */
int folder_read(const uuid_t id, struct mirror_record *record, unsigned *copy, struct error *error);

/* Durable on success. Sets `*touched` if the file may have changed. */
int folder_write(const struct mirror_record *record, unsigned copy, bool *touched,
		 struct error *error);
bool folder_remove(const uuid_t id); /* whether it is durably gone */

/* A member without a label has a note, named after its storage, that says whose member it is. */
int folder_read_note(const uuid_t storage, uuid_t id, struct error *error);
int folder_write_note(const uuid_t storage, const uuid_t id, struct error *error);
void folder_remove_note(const uuid_t storage, const uuid_t id); /* if it names that mirror */

void folder_remove_all(const struct mirror_header *header); /* its record and its notes */
