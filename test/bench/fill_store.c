/*
 * fill_store FILE VOLUMES: deals every cluster of a closed store out to its first volumes,
 * as if they had written it all. Only the map is written, so the file stays sparse.
 */
#include <err.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "bdev/lvol/format.h"

static void write_block(int fd, const struct superblock *super, uint32_t block,
			struct sector *sectors)
{
	format_seal_block(super, block, UINT32_MAX, sectors);
	for (unsigned copy = 0; copy < COPIES; copy++)
		if (pwrite(fd, sectors, BLOCK_BYTES,
			   (off_t)format_block_offset(super, block, copy)) != BLOCK_BYTES)
			err(1, "write");
}

/* Each number below `count` comes up once, in no order, as in a store that has long been in use. */
static uint32_t scatter(uint32_t number, uint32_t count)
{
	return number * UINT64_C(2654435761) % count; /* a prime above any count */
}

/* The record at a place in a map block, without its partner's layer. */
static struct stored_record record_at(const struct superblock *super, uint32_t volumes,
				      uint32_t block, unsigned place)
{
	struct group group = format_group(super, 0);
	uint32_t count = group.end_cluster - group.first_data_cluster;
	uint32_t number = (block - super->catalog_blocks) * RECORDS_PER_BLOCK + place;

	if (number >= count)
		return (struct stored_record){ 0 };
	return (struct stored_record){ .present = UINT64_MAX,
				       .data = UINT64_MAX,
				       .layer = 1 + scatter(number, count) % volumes,
				       .index = scatter(number, count) / volumes,
				       .cluster = group.first_data_cluster + number };
}

static void fill(int fd, const struct superblock *super, uint32_t volumes)
{
	for (uint32_t block = super->catalog_blocks; block < format_table_blocks(super); block++) {
		uint32_t partner = format_partner_block(super, block);
		struct sector sectors[SECTORS_PER_BLOCK] = { 0 };

		for (unsigned i = 0; i < RECORDS_PER_BLOCK; i++) {
			struct stored_record record = record_at(super, volumes, block, i);

			record.partner_layer = record_at(super, volumes, partner, i).layer;
			sectors[i / RECORDS_PER_SECTOR].records[i % RECORDS_PER_SECTOR] = record;
		}
		write_block(fd, super, block, sectors);
	}
}

int main(int argc, char **argv)
{
	int fd = argc == 3 ? open(argv[1], O_RDWR) : -1;
	struct superblock super;

	if (fd < 0 || read(fd, &super, sizeof(super)) != sizeof(super) ||
	    format_check_superblock(&super))
		errx(2, "usage: fill_store FILE VOLUMES");
	fill(fd, &super, strtoul(argv[2], NULL, 10));
	return close(fd) != 0;
}
