/*
 * What is written, and checking it. Each sector holds its own number, the stamp of the write that
 * made it, and words that follow from both: so a lost, misplaced, torn or damaged write shows.
 */
#include <endian.h>
#include <isa-l/crc.h>
#include <string.h>

#include "load.h"

#define SECTOR_WORDS (FRONTEND_SECTOR_BYTES / sizeof(uint64_t))

struct sector {
	uint64_t number;
	uint64_t stamp;
	uint64_t words[SECTOR_WORDS - 2];
};

struct tuple {
	uint16_t guard;
	uint16_t app_tag;
	uint32_t ref_tag;
};

static struct sector *sector_of(const struct slot *slot, const struct frontend_buffer *buffer,
				uint32_t index)
{
	return (struct sector *)frontend_sector(&slot->request, buffer, index);
}

static uint32_t sector_count(const struct slot *slot)
{
	return slot->request.bytes / FRONTEND_SECTOR_BYTES;
}

static void fill_sector(struct sector *sector, uint64_t number, uint64_t stamp)
{
	uint64_t word = scramble(scramble(number) + stamp);

	sector->number = number;
	sector->stamp = stamp;
	for (unsigned i = 0; i < ARRAY_SIZE(sector->words); i++, word += GOLDEN_STEP)
		sector->words[i] = word;
}

static uint16_t guard_of(const struct slot *slot, const struct frontend_buffer *buffer,
			 uint32_t block)
{
	uint32_t per_block = sector_count(slot) / slot->disk->unit_blocks;
	uint16_t crc = 0;

	for (uint32_t i = block * per_block; i < (block + 1) * per_block; i++)
		crc = crc16_t10dif(crc, (uint8_t *)sector_of(slot, buffer, i),
				   FRONTEND_SECTOR_BYTES);
	return htobe16(crc);
}

static uint32_t ref_tag_of(const struct slot *slot, uint32_t block)
{
	return htobe32(slot->unit * slot->disk->unit_blocks + block);
}

static void fill_data(struct slot *slot)
{
	struct frontend_buffer *out = &slot->request.out;
	struct tuple *tuples = (struct tuple *)out->tuples;

	slot->generation = MAX(slot->generation + 1, 1);
	for (uint32_t i = 0; i < sector_count(slot); i++)
		fill_sector(sector_of(slot, out, i), slot->unit * sector_count(slot) + i,
			    slot->disk->stamp_base + slot->generation);
	for (uint32_t block = 0; slot->request.protect_flag && block < slot->disk->unit_blocks;
	     block++)
		tuples[block].guard = guard_of(slot, out, block);
}

void payload_init(struct slot *slot, const struct job *job)
{
	/* No page is first touched while the clock runs. */
	for (unsigned i = 0; i < job->config.segments; i++)
		memset(slot->request.in.segments[i], 0, slot->request.segment_bytes);
	fill_data(slot);
}

void payload_prepare(struct slot *slot, bool stamped)
{
	struct frontend_request *request = &slot->request;
	struct tuple *tuples = (struct tuple *)request->out.tuples;

	if (request->op == FRONTEND_READ && stamped) {
		/* What an earlier read left here must not pass for this one's data. */
		for (uint32_t i = 0; i < sector_count(slot); i++)
			sector_of(slot, &request->in, i)->number = UINT64_MAX;
	} else if (frontend_is_write(request->op)) {
		if (stamped)
			fill_data(slot);
		for (uint32_t block = 0; request->protect_flag && block < slot->disk->unit_blocks;
		     block++)
			tuples[block].ref_tag = ref_tag_of(slot, block);
	}
}

static int check_data(const struct slot *slot, uint32_t generation, struct error *error)
{
	for (uint32_t i = 0; i < sector_count(slot); i++) {
		const struct sector *found = sector_of(slot, &slot->request.in, i);
		uint64_t number = slot->unit * sector_count(slot) + i;
		struct sector expected;

		fill_sector(&expected, found->number, found->stamp);
		if (memcmp(found, &expected, sizeof(expected)) != 0)
			return fail(error, EILSEQ, "sector %lu is damaged, or was never written",
				    number);
		if (found->number != number)
			return fail(error, EILSEQ, "sector %lu holds the data of sector %lu",
				    number, found->number);
		if (generation && found->stamp != slot->disk->stamp_base + generation)
			return fail(error, EILSEQ, "sector %lu is not from its last write", number);
	}
	return 0;
}

static int check_tuples(const struct slot *slot, struct error *error)
{
	const struct tuple *tuples = (const struct tuple *)slot->request.in.tuples;

	for (uint32_t block = 0; block < slot->disk->unit_blocks; block++)
		if (tuples[block].guard != guard_of(slot, &slot->request.in, block) ||
		    (slot->disk->geometry.pi_type == 1 &&
		     tuples[block].ref_tag != ref_tag_of(slot, block)))
			return fail(error, EILSEQ, "block %lu came with a wrong protection tuple",
				    slot->unit * slot->disk->unit_blocks + block);
	return 0;
}

int payload_verify(struct slot *slot, const struct job *job, struct stats *stats,
		   struct error *error)
{
	uint32_t *generation = &slot->disk->generations[slot->unit];
	/* A job that changes nothing checks what an earlier run left. */
	bool expects_stamps = *generation || !(job->write_percent || job->unmap_percent);

	if (frontend_is_write(slot->request.op)) {
		*generation = slot->generation;
	} else if (slot->request.op == FRONTEND_UNMAP) {
		*generation = 0;
	} else if (slot->request.op == FRONTEND_READ && expects_stamps) {
		stats->verified++;
		if (check_data(slot, *generation, error))
			return -EILSEQ;
		return slot->request.protect_flag ? check_tuples(slot, error) : 0;
	}
	return 0;
}
