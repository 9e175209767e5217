/* What a store keeps on its device, and where. doc/volume-format.md explains it. */
#pragma once

#include <endian.h>

#include "vscsi/bdev/lvol.h"

_Static_assert(__BYTE_ORDER == __LITTLE_ENDIAN, "these structures are stored as they are");

#define FORMAT_VERSION 1
#define COPIES	       2

#define SECTOR_BYTES	   512
#define BLOCK_BYTES	   4096 /* of metadata */
#define SECTORS_PER_BLOCK  (BLOCK_BYTES / SECTOR_BYTES)
#define RECORDS_PER_SECTOR 17
#define RECORDS_PER_BLOCK  (RECORDS_PER_SECTOR * SECTORS_PER_BLOCK)

#define MIN_CLUSTER_BYTES (4 * KiB)
#define MAX_CLUSTER_BYTES GiB
#define MAX_CLUSTERS	  LVOL_MAX_CLUSTERS
#define MAX_RECORDS	  (1U << 29)
#define MAX_LAYERS	  16384

struct superblock {
	char magic[8];
	uint32_t version;
	uint32_t checksum;
	uuid_t uuid;
	uuid_t owner;
	uint64_t sequence;
	uint64_t transaction;
	uint32_t block_size;
	uint32_t cluster_bytes;
	uint32_t clusters;
	uint32_t first_clusters; /* of group 0 */
	uint32_t catalog_blocks;
	uint32_t first_map_blocks;
	uint32_t clear_method;
	uint32_t reserved;
	char name[LVOL_NAME_BYTES];
	uint8_t padding[352];
};

enum layer_state {
	LAYER_FREE,
	LAYER_VOLUME,
	LAYER_SNAPSHOT,
	LAYER_DELETED,
};

struct __attribute__((packed)) external_id {
	uuid_t uuid;
	uint64_t bytes; /* 0 if there is none */
	uint32_t fingerprint;
};

struct __attribute__((packed)) catalog_entry {
	uint64_t transaction;
	uint64_t bytes;
	uint64_t created;
	uint64_t birth; /* the transaction that created the volume */
	uint32_t parent;
	uint8_t state;
	uint8_t thick;
	uint8_t read_only;
	uint8_t clear_method;
	uuid_t uuid;
	char name[LVOL_NAME_BYTES];
	struct external_id external;
	uint8_t padding[90];
};

struct __attribute__((packed)) stored_record {
	uint64_t present;
	uint64_t data;
	uint16_t layer;
	uint16_t partner_layer; /* of the record at this place in the partner block */
	uint32_t index;
	uint32_t cluster;
};

struct __attribute__((packed)) sector {
	uint32_t checksum;
	char magic[4];
	uuid_t store;
	uint64_t sequence;
	uint32_t number;
	union __attribute__((packed)) {
		struct catalog_entry versions[2];
		struct stored_record records[RECORDS_PER_SECTOR];
	};
};

_Static_assert(sizeof(struct superblock) == SECTOR_BYTES, "a stored layout");
_Static_assert(sizeof(struct sector) == SECTOR_BYTES, "a stored layout");
_Static_assert(2 * sizeof(struct catalog_entry) ==
		       RECORDS_PER_SECTOR * sizeof(struct stored_record),
	       "both kinds fill a sector");

/* ---- Layout. Table blocks are numbered from the catalog's first, on through the map. ---- */

/* Fills in the geometry, with the cluster and block sizes set. False if no data would fit. */
bool format_lay_out(struct superblock *super, uint64_t device_bytes, uint32_t max_layers);

/* How many clusters the store can span on a device of this size. Never fewer than it does. */
uint32_t format_clusters_within(const struct superblock *super, uint64_t device_bytes);

struct group {
	uint32_t first_cluster, first_data_cluster, end_cluster;
	uint32_t first_block, end_block;
};

uint32_t format_group_count(const struct superblock *super);
struct group format_group(const struct superblock *super, uint32_t number);
struct group format_group_of_block(const struct superblock *super, uint32_t block);

uint32_t format_table_blocks(const struct superblock *super);
uint32_t format_data_clusters(const struct superblock *super);
uint64_t format_block_offset(const struct superblock *super, uint32_t block, unsigned copy);

static inline uint64_t format_superblock_offset(unsigned copy)
{
	return copy * LVOL_SECOND_SUPERBLOCK_AT;
}

static inline uint32_t format_layers(const struct superblock *super)
{
	return super->catalog_blocks * SECTORS_PER_BLOCK;
}

static inline uint32_t format_records(const struct superblock *super)
{
	return (format_table_blocks(super) - super->catalog_blocks) * RECORDS_PER_BLOCK;
}

/* Map blocks come in pairs. If one is lost, its partner tells whose records it had. */
static inline uint32_t format_partner_block(const struct superblock *super, uint32_t block)
{
	return super->catalog_blocks + ((block - super->catalog_blocks) ^ 1);
}

/* What takes the place of a lost record. Its index is one that no volume has. */
static inline struct stored_record format_tombstone(uint16_t layer, uint32_t slot)
{
	return (struct stored_record){ .present = 1, .layer = layer, .index = MAX_CLUSTERS + slot };
}

/* ---- Checksums ---- */

uint32_t format_crc(const void *data, size_t bytes);

void format_seal_superblock(struct superblock *super);

/* 0, or -ENOENT without the magic, -EPROTONOSUPPORT for a later version, or -EIO. */
int format_check_superblock(const struct superblock *super);

/* Fills in the header of each of the block's sectors. */
void format_seal_block(const struct superblock *super, uint32_t block, uint64_t sequence,
		       struct sector *sectors);
bool format_sector_is_valid(const struct superblock *super, uint32_t block, unsigned position,
			    const struct sector *sector);
bool format_same_content(const struct superblock *super, uint32_t block, const struct sector *a,
			 const struct sector *b);

/* Of a sector of the catalog. The first returns NULL if both versions are uncommitted. */
const struct catalog_entry *format_current_entry(const struct superblock *super,
						 const struct sector *sector);
bool format_has_uncommitted(const struct superblock *super, const struct sector *sector);

int format_check_name(const char *kind, const char *name, struct error *error);
bool format_name_is_valid(const char stored[LVOL_NAME_BYTES]);
