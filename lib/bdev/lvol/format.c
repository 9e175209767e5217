#include "format.h"

#include <isa-l/crc.h>
#include <string.h>

#define TABLES_AT	 (128 * KiB)
#define GROUP_CLUSTERS	 8192
#define GROUP_MAP_BLOCKS 76 /* 1.25 records a cluster */

#define FEWEST_LAYERS	     2048
#define FEWEST_SPARE_RECORDS 128
#define MOST_SPARE_RECORDS   (512 * KiB)

/* ---- Layout ---- */

static uint64_t clusters_for(const struct superblock *super, uint64_t bytes)
{
	return howmany(bytes, super->cluster_bytes);
}

static uint64_t first_group_blocks(const struct superblock *super)
{
	return (uint64_t)super->catalog_blocks + super->first_map_blocks;
}

static uint64_t first_metadata_clusters(const struct superblock *super)
{
	return clusters_for(super, TABLES_AT + COPIES * first_group_blocks(super) * BLOCK_BYTES);
}

static uint32_t later_metadata_clusters(const struct superblock *super)
{
	return clusters_for(super, COPIES * GROUP_MAP_BLOCKS * BLOCK_BYTES);
}

bool format_lay_out(struct superblock *super, uint64_t device_bytes, uint32_t max_layers)
{
	uint64_t clusters = MIN(device_bytes / super->cluster_bytes, MAX_CLUSTERS);
	uint64_t spare = MIN(MIN(7 * clusters, device_bytes / PAGE_BYTES), MOST_SPARE_RECORDS);
	uint64_t layers = MAX(device_bytes / LVOL_DEFAULT_CLUSTER_BYTES, FEWEST_LAYERS);

	super->clusters = super->first_clusters = clusters;
	super->catalog_blocks = howmany(MIN(max_layers ?: layers, MAX_LAYERS), SECTORS_PER_BLOCK);
	super->first_map_blocks =
		2 * howmany(clusters + clusters / 4 + spare + FEWEST_SPARE_RECORDS,
			    2 * RECORDS_PER_BLOCK);
	return first_metadata_clusters(super) < clusters;
}

uint32_t format_clusters_within(const struct superblock *super, uint64_t device_bytes)
{
	uint32_t clusters = MIN(device_bytes / super->cluster_bytes, MAX_CLUSTERS), in_last;

	if (clusters <= super->clusters)
		return super->clusters;
	in_last = (clusters - super->first_clusters) % GROUP_CLUSTERS;
	return in_last > later_metadata_clusters(super) ? clusters : clusters - in_last;
}

uint32_t format_group_count(const struct superblock *super)
{
	return 1 + howmany(super->clusters - super->first_clusters, GROUP_CLUSTERS);
}

struct group format_group(const struct superblock *super, uint32_t number)
{
	struct group group = { .first_data_cluster = first_metadata_clusters(super),
			       .end_cluster = super->first_clusters,
			       .end_block = first_group_blocks(super) };

	if (number == 0)
		return group;
	group.first_cluster = super->first_clusters + (number - 1) * GROUP_CLUSTERS;
	group.first_data_cluster = group.first_cluster + later_metadata_clusters(super);
	group.end_cluster = MIN(group.first_cluster + GROUP_CLUSTERS, super->clusters);
	group.first_block = first_group_blocks(super) + (number - 1) * GROUP_MAP_BLOCKS;
	group.end_block = group.first_block + GROUP_MAP_BLOCKS;
	return group;
}

struct group format_group_of_block(const struct superblock *super, uint32_t block)
{
	uint32_t first = first_group_blocks(super);

	return format_group(super, block < first ? 0 : 1 + (block - first) / GROUP_MAP_BLOCKS);
}

uint32_t format_table_blocks(const struct superblock *super)
{
	return first_group_blocks(super) + (format_group_count(super) - 1) * GROUP_MAP_BLOCKS;
}

uint32_t format_data_clusters(const struct superblock *super)
{
	return super->clusters - first_metadata_clusters(super) -
	       (format_group_count(super) - 1) * later_metadata_clusters(super);
}

uint64_t format_block_offset(const struct superblock *super, uint32_t block, unsigned copy)
{
	struct group group = format_group_of_block(super, block);
	uint64_t start = (uint64_t)group.first_cluster * super->cluster_bytes ?: TABLES_AT;
	uint64_t blocks = copy * (group.end_block - group.first_block) + block - group.first_block;

	return start + blocks * BLOCK_BYTES;
}

/* ---- Superblocks ---- */

uint32_t format_crc(const void *data, size_t bytes)
{
	return ~crc32_iscsi((uint8_t *)data, bytes, ~0U);
}

static uint32_t superblock_checksum(struct superblock super)
{
	super.checksum = 0;
	return format_crc(&super, sizeof(super));
}

void format_seal_superblock(struct superblock *super)
{
	memcpy(super->magic, LVOL_MAGIC, sizeof(super->magic));
	super->version = FORMAT_VERSION;
	super->checksum = superblock_checksum(*super);
}

static bool is_size_within(uint32_t bytes, uint32_t least, uint32_t most)
{
	return bytes >= least && bytes <= most && powerof2(bytes);
}

/* Its records then stay below MAX_RECORDS, however far it grows. */
static bool has_valid_geometry(const struct superblock *super)
{
	struct group last;

	if (!is_size_within(super->block_size, SECTOR_BYTES, BLOCK_BYTES) ||
	    !is_size_within(super->cluster_bytes, MIN_CLUSTER_BYTES, MAX_CLUSTER_BYTES) ||
	    super->clusters > MAX_CLUSTERS || super->first_clusters > super->clusters ||
	    super->catalog_blocks - 1 >= MAX_LAYERS / SECTORS_PER_BLOCK ||
	    super->first_map_blocks % 2 ||
	    super->first_map_blocks - 1 >=
		    (super->first_clusters / 2 * 3 + 2 * MOST_SPARE_RECORDS) / RECORDS_PER_BLOCK ||
	    first_metadata_clusters(super) >= super->first_clusters)
		return false;
	last = format_group(super, format_group_count(super) - 1);
	return last.first_data_cluster < last.end_cluster;
}

int format_check_superblock(const struct superblock *super)
{
	if (memcmp(super->magic, LVOL_MAGIC, sizeof(super->magic)) != 0)
		return -ENOENT;
	if (super->checksum != superblock_checksum(*super))
		return -EIO;
	if (super->version > FORMAT_VERSION)
		return -EPROTONOSUPPORT;
	if (super->version != FORMAT_VERSION || !has_valid_geometry(super) ||
	    super->clear_method > LVOL_CLEAR_WRITE_ZEROES || !format_name_is_valid(super->name) ||
	    super->sequence > INT64_MAX || super->transaction > INT64_MAX)
		return -EIO;
	return 0;
}

/* ---- Sectors of the tables ---- */

static void set_place(const struct superblock *super, uint32_t block, unsigned position,
		      struct sector *sector)
{
	bool in_catalog = block < super->catalog_blocks;

	memcpy(sector->magic, in_catalog ? "VCAT" : "VMAP", sizeof(sector->magic));
	memcpy(sector->store, super->uuid, sizeof(uuid_t));
	sector->number =
		(in_catalog ? block : block - super->catalog_blocks) * SECTORS_PER_BLOCK + position;
}

static uint32_t sector_checksum(const struct sector *sector)
{
	return format_crc(sector->magic, SECTOR_BYTES - offsetof(struct sector, magic));
}

void format_seal_block(const struct superblock *super, uint32_t block, uint64_t sequence,
		       struct sector *sectors)
{
	for (unsigned i = 0; i < SECTORS_PER_BLOCK; i++) {
		set_place(super, block, i, &sectors[i]);
		sectors[i].sequence = sequence;
		sectors[i].checksum = sector_checksum(&sectors[i]);
	}
}

bool format_sector_is_valid(const struct superblock *super, uint32_t block, unsigned position,
			    const struct sector *sector)
{
	struct sector expected;

	set_place(super, block, position, &expected);
	return memcmp(sector->magic, expected.magic, sizeof(sector->magic)) == 0 &&
	       memcmp(sector->store, expected.store, sizeof(uuid_t)) == 0 &&
	       sector->number == expected.number && sector->sequence <= INT64_MAX &&
	       sector->checksum == sector_checksum(sector);
}

const struct catalog_entry *format_current_entry(const struct superblock *super,
						 const struct sector *sector)
{
	bool second_is_later = sector->versions[1].transaction > sector->versions[0].transaction;
	const struct catalog_entry *later = &sector->versions[second_is_later];
	const struct catalog_entry *earlier = &sector->versions[!second_is_later];

	if (later->transaction <= super->transaction)
		return later;
	return earlier->transaction <= super->transaction ? earlier : NULL;
}

bool format_has_uncommitted(const struct superblock *super, const struct sector *sector)
{
	return MAX(sector->versions[0].transaction, sector->versions[1].transaction) >
	       super->transaction;
}

/* A repaired copy of the catalog lacks the versions that are no longer current. */
bool format_same_content(const struct superblock *super, uint32_t block, const struct sector *a,
			 const struct sector *b)
{
	const struct catalog_entry *of_a, *of_b;

	if (block >= super->catalog_blocks || format_has_uncommitted(super, a) ||
	    format_has_uncommitted(super, b))
		return memcmp(a->records, b->records, sizeof(a->records)) == 0;
	of_a = format_current_entry(super, a);
	of_b = format_current_entry(super, b);
	return (of_a->state == LAYER_FREE && of_b->state == LAYER_FREE) ||
	       memcmp(of_a, of_b, sizeof(*of_a)) == 0;
}

/* ---- Names ---- */

int format_check_name(const char *kind, const char *name, struct error *error)
{
	if (strnlen(name, LVOL_NAME_BYTES) == LVOL_NAME_BYTES)
		return fail(error, EINVAL, "The name of a %s may have at most %d bytes.", kind,
			    LVOL_NAME_BYTES - 1);
	return name_check(kind, name, error);
}

bool format_name_is_valid(const char stored[LVOL_NAME_BYTES])
{
	return format_check_name("volume", stored, NULL) == 0;
}
