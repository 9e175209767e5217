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
#include <unistd.h>

#include "vscsi/reactor.h"

#define SUFFIX	   ".moved"
#define LINE_BYTES 256
#define RETRY_US   250000

enum {
	FLAG_CAN_UNMAP = 1,
	FLAG_UNMAP_ZEROES = 2,
};

static const char *state_folder;
static LIST_HEAD(, move_record) records;
static struct object_lock saving;
static _Atomic int listing_errnum; /* while it is set, only list_again() touches the records */
static bool reads_by_name;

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
	return listing_errnum ? NULL : find(storage);
}

static void forget(const uuid_t storage)
{
	struct move_record *record = find(storage);

	if (record)
		LIST_REMOVE(record, link);
	free(record);
}

static void remember(const struct move_record *fresh)
{
	struct move_record *record = xalloc(sizeof(*record));

	forget(fresh->storage);
	*record = *fresh;
	LIST_INSERT_HEAD(&records, record, link);
}

static char *path_of(const uuid_t storage)
{
	char name[UUID_STR_LEN];

	uuid_unparse_lower(storage, name);
	return xasprintf("%s/%s" SUFFIX, state_folder, name);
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

static void load(const uuid_t storage)
{
	struct move_record record = { 0 };
	char line[LINE_BYTES], *path = path_of(storage);

	uuid_copy(record.storage, storage);
	if (!file_read_line(path, line, sizeof(line)) || !move_record_parse(line, &record)) {
		record.staleness = STALE_DAMAGED_RECORD;
		uuid_clear(record.own_uuid);
	}
	remember(&record);
	free(path);
}

static bool is_record(const char *name, uuid_t storage)
{
	return strlen(name) >= UUID_STR_LEN && strcmp(name + UUID_STR_LEN - 1, SUFFIX) == 0 &&
	       uuid_parse_range(name, name + UUID_STR_LEN - 1, storage) == 0;
}

/* Returns 0 or an errno. */
static int load_all(void)
{
	DIR *listing = opendir(state_folder);
	const struct dirent *entry;
	uuid_t storage;
	int errnum;

	reads_by_name = !listing && errno == EACCES;
	if (!listing)
		return errno == ENOENT || errno == ENOTDIR || reads_by_name ? 0 : errno;
	for (errno = 0; (entry = readdir(listing)); errno = 0)
		if (is_record(entry->d_name, storage))
			load(storage);
	errnum = errno;
	closedir(listing);
	return errnum;
}

static void list_again(struct message *message)
{
	do {
		usleep(RETRY_US);
		listing_errnum = load_all();
	} while (listing_errnum != 0);
}

void move_records_load(const char *folder)
{
	static struct workqueue lister;
	static struct message message;

	state_folder = folder;
	listing_errnum = folder ? load_all() : 0;
	if (listing_errnum)
		workqueue_post(&lister, &message, list_again);
}

/* This blocks, but only for a folder that has answered, and whose permissions forbid a listing. */
static int load_by_name(const uuid_t storage)
{
	char *path = path_of(storage);
	int errnum = access(path, R_OK) ? errno : 0;

	if (!errnum)
		load(storage);
	free(path);
	return errnum == ENOENT ? 0 : errnum;
}

int move_record_look_up(const uuid_t storage, struct error *error)
{
	int errnum = listing_errnum;

	if (!errnum && reads_by_name && !find(storage))
		errnum = load_by_name(storage);
	if (!errnum)
		return 0;
	return fail(error, EIO,
		    "Cannot read the state folder %s, which says what disks are stale: %s.",
		    state_folder, strerror(errnum));
}

/* ---- Writing ---- */

static int write_file(const struct move_record *record, struct error *error)
{
	char own[UUID_STR_LEN], uuid[UUID_STR_LEN], *path = path_of(record->storage), *line;
	int rc;

	uuid_unparse_lower(record->own_uuid, own);
	uuid_unparse_lower(record->identity.uuid, uuid);
	line = xasprintf("1 %c %s %s %d %s\n", record->staleness, own, uuid,
			 record->identity.unmap_zeroes ? FLAG_CAN_UNMAP | FLAG_UNMAP_ZEROES
						       : record->identity.can_unmap,
			 record->other);
	rc = make_folders(state_folder, error) ?: file_replace(path, line, strlen(line), error);
	free(line);
	free(path);
	return rc;
}

static int remove_file(const struct move_record *record, struct error *error)
{
	char *path = path_of(record->storage);
	int rc = 0;

	if ((unlink(path) && errno != ENOENT) || !sync_parent_folder(path))
		rc = errno == ENOENT ? 0 : fail(error, EIO, "Cannot remove %s: %m.", path);
	free(path);
	return rc;
}

/* Storage that is not stale, and has its own identity, needs no record. */
static int save(const struct move_record *record, struct error *error)
{
	bool matters = record->staleness != NOT_STALE ||
		       uuid_compare(record->own_uuid, record->identity.uuid);
	int rc = 0;

	object_lock(&saving);
	if (state_folder)
		WITHOUT_CONTROL_LOCK(rc = (matters ? write_file : remove_file)(record, error));
	if (rc == 0 && matters)
		remember(record);
	else if (rc == 0)
		forget(record->storage);
	object_unlock(&saving);
	return rc;
}

void bdev_forget_storage(const uuid_t storage)
{
	struct move_record record = { .staleness = NOT_STALE };

	uuid_copy(record.storage, storage);
	if (move_record_find(storage))
		save(&record, NULL);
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
