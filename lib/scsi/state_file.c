/* A unit's state on disk: <state dir>/<the device's UUID>.lu, a header and a struct scsi_state. */
#include <fcntl.h>
#include <isa-l/crc.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "state.h"

#define MAGIC	     "vscsi-lu"
#define VERSION	     2
#define BOOT_ID_PATH "/proc/sys/kernel/random/boot_id"

/*
 * Little-endian. Version 1 ends after the last registrant. In version 2, `stopped_for` follows that
 * one at once. A file that does not need it is written as version 1, which 0.1.0 can read.
 */
struct state_file {
	char magic[8];
	uint32_t version;
	uint32_t crc; /* gzip's, of all that follows */
	char host[64];
	uuid_t boot;
	struct scsi_state state;
};

#define FIXED_BYTES offsetof(struct state_file, state.registrants)

_Static_assert(FIXED_BYTES == 384 && sizeof(struct scsi_registrant) == 136, "a stored layout");

static char *folder;

static struct {
	char host[64];
	uuid_t boot;
	uuid_t server;
} here;

void scsi_set_state_dir(const char *path)
{
	free(folder);
	folder = xstrdup(path);
}

static void look_around(void)
{
	char text[UUID_STR_LEN];

	if (!file_read_line(BOOT_ID_PATH, text, sizeof(text)) || uuid_parse(text, here.boot))
		log_warning(
			"cannot read %s, so every reservation will outlast a reboot of this host",
			BOOT_ID_PATH);
	gethostname(here.host, sizeof(here.host) - 1);
	uuid_generate_random(here.server);
}

static void look_around_once(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, look_around);
}

const unsigned char *scsi_this_server(void)
{
	look_around_once();
	return here.server;
}

static char *path_of(const uuid_t disk, const char *suffix)
{
	char name[UUID_STR_LEN];

	uuid_unparse_lower(disk, name);
	return xasprintf("%s/%s.%s", folder, name, suffix);
}

static size_t version_1_bytes(const struct state_file *file)
{
	return FIXED_BYTES + file->state.registrant_count * sizeof(struct scsi_registrant);
}

static size_t bytes_of(const struct state_file *file)
{
	return version_1_bytes(file) + (file->version == 2 ? sizeof(file->state.stopped_for) : 0);
}

static uint32_t crc_of(const struct state_file *file)
{
	return crc32_gzip_refl(0, (const uint8_t *)file + offsetof(struct state_file, host),
			       bytes_of(file) - offsetof(struct state_file, host));
}

/* From the stored layout to the one in memory. */
static void unpack(struct state_file *file)
{
	uint8_t *stored = (uint8_t *)file + version_1_bytes(file);

	memmove(file->state.stopped_for, stored, sizeof(file->state.stopped_for));
	memset(stored, 0, (uint8_t *)file->state.stopped_for - stored);
}

static void pack(struct state_file *file)
{
	file->version = scsi_stopped_count(&file->state) ? 2 : 1;
	memmove((uint8_t *)file + version_1_bytes(file), file->state.stopped_for,
		sizeof(file->state.stopped_for));
}

static bool is_sound(const struct scsi_state *state)
{
	bool sound = !state->reserver[NAME_BYTES - 1] && !state->holder[NAME_BYTES - 1];

	for (unsigned i = 0; i < state->registrant_count; i++)
		sound &= !state->registrants[i].initiator[NAME_BYTES - 1];
	return sound && (!state->holder[0] || scsi_find_registrant(state, state->holder));
}

static int read_file(const char *path, struct state_file *file, struct error *error)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	ssize_t bytes = fd < 0 ? -1 : read(fd, file, sizeof(*file));
	bool ours = memcmp(file->magic, MAGIC, sizeof(file->magic)) == 0;
	int rc = 0;

	if (bytes < 0 && (errno == ENOENT || errno == ENOTDIR))
		rc = -ENOENT;
	else if (bytes < 0)
		rc = fail(error, EIO, "Cannot read the disk's reservations from %s: %m.", path);
	else if (ours && file->version > VERSION)
		rc = fail(error, EPROTO,
			  "%s was written by a newer version of this program. Run that version, or "
			  "delete the file to drop the disk's reservations.",
			  path);
	else if (!ours || !file->version || file->state.registrant_count > MAX_REGISTRANTS ||
		 (size_t)bytes != bytes_of(file) || file->crc != crc_of(file) ||
		 !is_sound(&file->state))
		rc = fail(
			error, EILSEQ,
			"%s is damaged. Restore it, or delete it to drop the disk's reservations.",
			path);
	close_if_open(fd);
	return rc;
}

/* What a real disk forgets when it loses power. */
static void power_cycle(struct scsi_state *state)
{
	state->generation = 0;
	memset(state->stopped_for, 0, sizeof(state->stopped_for));
	memset(state, 0,
	       state->survives_reboot ? offsetof(struct scsi_state, generation) : sizeof(*state));
}

int scsi_state_load(const uuid_t disk, struct scsi_state *state, struct error *error)
{
	struct state_file file = { 0 };
	char *path;
	int rc;

	if (!folder)
		return -ENOENT;
	path = path_of(disk, "lu");
	rc = read_file(path, &file, error);
	free(path);
	if (rc)
		return rc;
	unpack(&file);
	look_around_once();
	/* Another host's boot ID says nothing: its VM may just have migrated here. */
	if (!strncmp(file.host, here.host, sizeof(here.host)) && uuid_compare(file.boot, here.boot))
		power_cycle(&file.state);
	*state = file.state;
	return 0;
}

int scsi_state_save(const uuid_t disk, const struct scsi_state *state, struct error *error)
{
	struct state_file file = { .magic = MAGIC, .state = *state };
	char *path = path_of(disk, "lu");
	int rc;

	look_around_once();
	memcpy(file.host, here.host, sizeof(file.host));
	uuid_copy(file.boot, here.boot);
	pack(&file);
	file.crc = crc_of(&file);
	rc = file_replace(path, &file, bytes_of(&file), error);
	free(path);
	return rc;
}

void scsi_state_touch(void)
{
	struct statvfs ignored;

	if (folder)
		statvfs(folder, &ignored);
}

int scsi_state_sync(void)
{
	int fd = folder ? open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
	bool synced = fd >= 0 && fsync(fd) == 0;

	close_if_open(fd);
	return synced ? 0 : -EIO;
}

bool scsi_state_exists(const uuid_t disk)
{
	char *path = folder ? path_of(disk, "lu") : NULL;
	bool exists = path && access(path, F_OK) == 0;

	free(path);
	return exists;
}

static int make_folder(struct error *error)
{
	if (!folder)
		return fail(error, ENOENT, "There is no state folder. Name one with --state-dir.");
	return make_folders(folder, error);
}

int scsi_state_open(const char *name, int access_mode, struct error *error)
{
	char *path;
	int fd = make_folder(error);

	if (fd < 0)
		return fd;
	path = xasprintf("%s/%s", folder, name);
	fd = open(path, access_mode | O_CREAT | O_CLOEXEC, 0600);
	if (fd < 0)
		fd = fail(error, EIO, "Cannot open %s: %m.", path);
	free(path);
	return fd;
}

/*
 * <layout>.id is a symbolic link to "1 <random UUID>", as a link appears whole and only once. Its
 * inode's number tells the folder from a copy of it. Fences on storage hold the result.
 */
int scsi_state_group(const uuid_t layout, uuid_t group, struct error *error)
{
	char text[2 * UUID_STR_LEN] = "1 ", *path, *name;
	struct stat link;
	int rc = make_folder(error);

	if (rc)
		return rc;
	path = path_of(layout, "id");
	uuid_generate_random(group);
	uuid_unparse_lower(group, text + 2);
	if ((lstat(path, &link) && symlink(text, path) && errno != EEXIST) || lstat(path, &link) ||
	    readlink(path, text, sizeof(text) - 1) < 0)
		rc = fail(error, EIO, "Cannot make the link %s: %m.", path);
	free(path);
	if (rc)
		return rc;
	name = xasprintf("%s %ju", text, (uintmax_t)link.st_ino);
	uuid_generate_sha1(group, layout, name, strlen(name));
	free(name);
	return 0;
}
