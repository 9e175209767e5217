/* A mirror's files in the state folder. A record is overwritten in place, so it needs no room. */
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "record.h"

static char *path_of(const uuid_t uuid)
{
	char name[UUID_STR_LEN];

	uuid_unparse_lower(uuid, name);
	return xasprintf("%s/mirrors/%s", bdev_state_dir(), name);
}

static int make_folder(struct error *error)
{
	char *path = xasprintf("%s/mirrors", bdev_state_dir());
	int rc = make_folders(path, error);

	free(path);
	return rc;
}

/* It syncs what a killed daemon may have left unwritten, as the caller is about to rely on it. */
static int read_file(const uuid_t name, void *content, size_t bytes, struct error *error)
{
	char *path = path_of(name);
	int fd = open(path, O_RDONLY | O_CLOEXEC), rc = 0;

	if (fd < 0 || pread(fd, content, bytes, 0) < 0)
		rc = fail(error, errno == ENOENT || errno == ENOTDIR ? ENOENT : EIO,
			  "Cannot read %s: %m.", path);
	else
		fdatasync(fd);
	close_if_open(fd);
	free(path);
	return rc;
}

static int report_damage(const uuid_t name, struct error *error)
{
	char *path = path_of(name);
	int rc = fail(error, EIO, "%s is damaged, or from a later version of vscsid.", path);

	free(path);
	return rc;
}

/* ---- Records ---- */

int folder_read(const uuid_t id, struct mirror_record *record, unsigned *copy, struct error *error)
{
	void *area = xalloc(RECORD_AREA_BYTES);
	int rc = read_file(id, area, RECORD_AREA_BYTES, error);

	if (rc == 0 && (mirror_record_decode(area, record, copy) != RECORD_FOUND ||
			uuid_compare(record->header.id, id)))
		rc = report_damage(id, error);
	free(area);
	return rc;
}

static int create_file(const char *path, struct error *error)
{
	void *zeroes = xalloc(RECORD_AREA_BYTES);
	int rc = make_folder(error) ?: file_replace(path, zeroes, RECORD_AREA_BYTES, error);

	free(zeroes);
	return rc;
}

int folder_write(const struct mirror_record *record, unsigned copy, bool *touched,
		 struct error *error)
{
	char *path = path_of(record->header.id);
	void *content = xalloc(RECORD_COPY_BYTES);
	ssize_t bytes = mirror_record_encode(record, (uuid_t){ 0 }, content);
	int rc = access(path, F_OK) ? create_file(path, error) : 0;
	int fd = rc ? -1 : open(path, O_WRONLY | O_CLOEXEC);

	*touched |= fd >= 0;
	if (rc == 0 && (fd < 0 || pwrite(fd, content, bytes, copy * RECORD_COPY_BYTES) != bytes ||
			fdatasync(fd)))
		rc = fail(error, EIO, "Cannot write %s: %m.", path);
	close_if_open(fd);
	free(content);
	free(path);
	return rc;
}

bool folder_remove(const uuid_t id)
{
	char *path = path_of(id);
	bool gone = unlink(path) == 0 ? sync_parent_folder(path) : errno == ENOENT;

	free(path);
	return gone;
}

/* ---- Notes: one line, "1 <the mirror's ID>" ---- */

#define NOTE_PREFIX "1 "

int folder_read_note(const uuid_t storage, uuid_t id, struct error *error)
{
	char text[sizeof(NOTE_PREFIX) + UUID_STR_LEN] = "", *start = text + strlen(NOTE_PREFIX);
	int rc = read_file(storage, text, sizeof(text) - 1, error);

	if (rc == 0 && (strncmp(text, NOTE_PREFIX, strlen(NOTE_PREFIX)) != 0 ||
			uuid_parse_range(start, start + UUID_STR_LEN - 1, id)))
		return report_damage(storage, error);
	return rc;
}

int folder_write_note(const uuid_t storage, const uuid_t id, struct error *error)
{
	char *path = path_of(storage), *text, name[UUID_STR_LEN];
	int rc;

	uuid_unparse_lower(id, name);
	text = xasprintf(NOTE_PREFIX "%s\n", name);
	rc = make_folder(error) ?: file_replace(path, text, strlen(text), error);
	free(text);
	free(path);
	return rc;
}

void folder_remove_note(const uuid_t storage, const uuid_t id)
{
	uuid_t named;

	if (folder_read_note(storage, named, NULL) == 0 && uuid_compare(named, id) == 0)
		folder_remove(storage);
}

void folder_remove_all(const struct mirror_header *header)
{
	for (unsigned slot = 0; slot < header->slot_count; slot++)
		folder_remove_note(header->slots[slot].member_id, header->id);
	folder_remove(header->id);
}
