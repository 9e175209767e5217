/* What each disk was when it was last served, so that it comes back as that or not at all. */
#include <inttypes.h>
#include <stdlib.h>

#include "private.h"

int record_check(struct declared_disk *disk, const struct bdev *bdev, struct error *difference)
{
	const struct disk_record *was = disk->record;

	if (!was)
		return 0;
	if (uuid_compare(was->storage, bdev->storage))
		return fail(difference, EMEDIUMTYPE, "other storage is in its place.");
	if (uuid_compare(was->uuid, bdev->uuid))
		return fail(difference, EMEDIUMTYPE, "it has another UUID.");
	if (was->block_size != bdev->block_size || was->pi_type != bdev->pi_type)
		return fail(difference, EMEDIUMTYPE,
			    "it had %" PRIu32
			    "-byte blocks and protection type %u, and has %" PRIu32 " and %u.",
			    was->block_size, was->pi_type, bdev->block_size, bdev->pi_type);
	if (was->nblocks > bdev->nblocks)
		return fail(difference, EMEDIUMTYPE,
			    "it has shrunk from %" PRIu64 " to %" PRIu64 " blocks.", was->nblocks,
			    (uint64_t)bdev->nblocks);
	if (was->read_only != bdev->read_only)
		return fail(difference, EMEDIUMTYPE, "it has become %s.",
			    bdev->read_only ? "read-only" : "writable");
	return 0;
}

static struct disk_record *make_room(struct declared_disk *disk)
{
	entry_will_change(disk->maker);
	disk->record = disk->record ?: xalloc(sizeof(*disk->record));
	return disk->record;
}

void record_update(struct declared_disk *disk)
{
	const struct bdev *bdev = disk->bdev;
	struct disk_record *record;

	if (bdev->ephemeral) {
		record_forget(disk);
		return;
	}
	record = make_room(disk);
	*record = (struct disk_record){ .nblocks = bdev->nblocks,
					.block_size = bdev->block_size,
					.pi_type = bdev->pi_type,
					.read_only = bdev->read_only };
	uuid_copy(record->storage, bdev->storage);
	uuid_copy(record->uuid, bdev->uuid);
}

void record_forget(struct declared_disk *disk)
{
	if (disk->record)
		entry_will_change(disk->maker);
	free(disk->record);
	disk->record = NULL;
}

/* ---- In a saved file ---- */

json_object *records_save(const struct config_entry *entry)
{
	const struct declared_disk *disk;
	json_object *records = NULL;

	TAILQ_FOREACH(disk, &entry->disks, link) {
		const struct disk_record *record = disk->record;
		json_object *saved;

		if (!record)
			continue;
		records = records ?: json_object_new_array();
		saved = rpc_add_object(records, NULL);
		rpc_add_string(saved, "name", disk->name);
		if (disk->alias)
			rpc_add_string(saved, "alias", disk->alias);
		rpc_add_uuid(saved, "storage", record->storage);
		rpc_add_uuid(saved, "uuid", record->uuid);
		rpc_add_number(saved, "block_size", record->block_size);
		rpc_add_number(saved, "num_blocks", (int64_t)record->nblocks);
		rpc_add_number(saved, "dif_type", record->pi_type);
		rpc_add_bool(saved, "readonly", record->read_only);
	}
	return records;
}

static bool has_number(json_object *saved, const char *key, int64_t min, int64_t max)
{
	return json_object_is_type(rpc_member(saved, key), json_type_int) &&
	       rpc_number(saved, key) >= min && rpc_number(saved, key) <= max;
}

static bool parse(json_object *saved, struct disk_record *record)
{
	*record = (struct disk_record){ .nblocks = rpc_number(saved, "num_blocks"),
					.block_size = rpc_number(saved, "block_size"),
					.pi_type = rpc_number(saved, "dif_type"),
					.read_only = rpc_bool(saved, "readonly") };
	rpc_uuid(saved, "storage", record->storage);
	rpc_uuid(saved, "uuid", record->uuid);
	return rpc_string(saved, "name") && !uuid_is_null(record->storage) &&
	       !uuid_is_null(record->uuid) && has_number(saved, "num_blocks", 1, INT64_MAX) &&
	       has_number(saved, "block_size", 1, UINT32_MAX) &&
	       has_number(saved, "dif_type", 0, UINT8_MAX) &&
	       json_object_is_type(rpc_member(saved, "readonly"), json_type_boolean);
}

static int load_one(struct config_entry *entry, json_object *saved, struct error *error)
{
	struct declared_disk *disk;
	struct disk_record record;

	if (!parse(saved, &record))
		return fail(error, EINVAL,
			    "Its \"" CONFIG_RECORDS_KEY "\" is damaged. Restore it, or take it out "
			    "to serve the storage unchecked.");
	disk = disk_declare(rpc_string(saved, "name"), entry->kind->finds_disks ? entry : NULL);
	if (disk_find_maker(disk) != entry) {
		disk_free_if_unused(disk);
		return fail(error, EINVAL,
			    "Its \"" CONFIG_RECORDS_KEY "\" has '%.127s', which it does not make. "
			    "Use the same name in both, or take that out.",
			    rpc_string(saved, "name"));
	}
	*make_room(disk) = record;
	if (rpc_string(saved, "alias"))
		disk_set_alias(disk, rpc_string(saved, "alias"));
	return 0;
}

int records_load(struct config_entry *entry, json_object *records, struct error *error)
{
	int rc = 0;

	if (records && !json_object_is_type(records, json_type_array))
		return load_one(entry, NULL, error);
	RPC_FOREACH(saved, records) {
		rc = rc ?: load_one(entry, saved, error);
	}
	return rc;
}
