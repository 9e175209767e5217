/*
 * <state folder>/<storage's UUID>.moved is one line, "1 M <own UUID> <UUID> 3 <other device>": the
 * version, the staleness, the identity with a digit of flags, and a name. All are read at the
 * start, so that no device waits for the folder as it is made.
 */
#include "move_record.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vscsi/control.h"

#define SUFFIX	   ".moved"
#define LINE_BYTES 256

enum {
	FLAG_CAN_UNMAP = 1,
	FLAG_UNMAP_ZEROES = 2,
};

static const char *state_folder;
static LIST_HEAD(, move_record) records;
static struct object_lock saving;

static struct move_record *find(const uuid_t storage)
{
	struct move_record *record;

	LIST_FOREACH(record, &records, link)
		if (uuid_compare(record->storage, storage) == 0)
			break;
	return record;
}

const struct move_record *move_record_find(const uuid_t storage)
{
	return find(storage);
}

static void remember(const struct move_record *fresh)
{
	struct move_record *old = find(fresh->storage), *record = xalloc(sizeof(*record));

	if (old)
		LIST_REMOVE(old, link);
	free(old);
	*record = *fresh;
	LIST_INSERT_HEAD(&records, record, link);
}

/* ---- Reading ---- */

bool move_record_parse(const char *line, struct move_record *record)
{
	char staleness, own[UUID_STR_LEN], uuid[UUID_STR_LEN], flags;
	int name_at = 0;

	if (sscanf(line, "1 %c %36s %36s %c%n", &staleness, own, uuid, &flags, &name_at) != 4 ||
	    !strchr("-MI", staleness) || !strchr("013", flags) || line[name_at] != ' ' ||
	    uuid_parse(own, record->own_uuid) || uuid_parse(uuid, record->identity.uuid))
		return false;
	record->staleness = (unsigned char)staleness;
	record->identity.can_unmap = (flags - '0') & FLAG_CAN_UNMAP;
	record->identity.unmap_zeroes = (flags - '0') & FLAG_UNMAP_ZEROES;
	snprintf(record->other, sizeof(record->other), "%s", line + name_at + 1);
	return true;
}

static void load(const char *name)
{
	struct move_record record = { 0 };
	char line[LINE_BYTES], *path;

	if (strlen(name) < UUID_STR_LEN || strcmp(name + UUID_STR_LEN - 1, SUFFIX) != 0 ||
	    uuid_parse_range(name, name + UUID_STR_LEN - 1, record.storage))
		return;
	path = xasprintf("%s/%s", state_folder, name);
	if (!file_read_line(path, line, sizeof(line)) || !move_record_parse(line, &record)) {
		record.staleness = STALE_DAMAGED_RECORD;
		uuid_clear(record.own_uuid);
	}
	remember(&record);
	free(path);
}

/* Returns 0 or an errno. */
static int load_all(void)
{
	DIR *listing = opendir(state_folder);
	const struct dirent *entry;
	int errnum;

	if (!listing)
		return errno == ENOENT ? 0 : errno;
	for (errno = 0; (entry = readdir(listing)); errno = 0)
		load(entry->d_name);
	errnum = errno;
	closedir(listing);
	return errnum;
}

int move_records_load(const char *folder, struct error *error)
{
	int errnum;

	state_folder = folder;
	errnum = folder ? load_all() : 0;
	if (errnum)
		return fail(error, errnum,
			    "Cannot list the state folder %s, which says what disks are stale: %s.",
			    folder, strerror(errnum));
	return 0;
}

/* ---- Writing ---- */

static int write_file(const struct move_record *record, struct error *error)
{
	char storage[UUID_STR_LEN], own[UUID_STR_LEN], uuid[UUID_STR_LEN], *path, *line;
	int rc;

	uuid_unparse_lower(record->storage, storage);
	uuid_unparse_lower(record->own_uuid, own);
	uuid_unparse_lower(record->identity.uuid, uuid);
	path = xasprintf("%s/%s" SUFFIX, state_folder, storage);
	line = xasprintf("1 %c %s %s %d %s\n", record->staleness, own, uuid,
			 record->identity.unmap_zeroes ? FLAG_CAN_UNMAP | FLAG_UNMAP_ZEROES
						       : record->identity.can_unmap,
			 record->other);
	rc = make_folders(state_folder, error) ?: file_replace(path, line, strlen(line), error);
	free(line);
	free(path);
	return rc;
}

static int save(const struct move_record *record, struct error *error)
{
	int rc = 0;

	object_lock(&saving);
	if (state_folder)
		WITHOUT_CONTROL_LOCK(rc = write_file(record, error));
	if (rc == 0)
		remember(record);
	object_unlock(&saving);
	return rc;
}

int move_record_release(struct bdev *bdev, struct error *error)
{
	struct move_record record;

	if (bdev->ephemeral)
		return 0;
	record = *find(bdev->storage);
	record.staleness = NOT_STALE;
	return save(&record, error);
}

int move_record_save(struct bdev *bdev, enum staleness staleness, const char *other,
		     struct error *error)
{
	struct move_record record = { .staleness = staleness, .identity = bdev_get_identity(bdev) };

	if (bdev->ephemeral)
		return 0;
	record.identity.read_only = false; /* so that making the device anew ends that */
	uuid_copy(record.storage, bdev->storage);
	uuid_copy(record.own_uuid, bdev_own_uuid(bdev));
	snprintf(record.other, sizeof(record.other), "%s", other);
	return save(&record, error);
}
