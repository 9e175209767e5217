/* A unit's state on disk: <state dir>/<the device's UUID>.lu, a header and a struct scsi_state. */
#include <fcntl.h>
#include <isa-l/crc.h>
#include <isa-l/crc64.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "state.h"

#define MAGIC	     "vscsi-lu"
#define VERSION	     1
#define BOOT_ID_PATH "/proc/sys/kernel/random/boot_id"

/* Little-endian. It ends after the last registrant. */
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

static char *path_of(const uuid_t disk)
{
	char name[UUID_STR_LEN];

	uuid_unparse_lower(disk, name);
	return xasprintf("%s/%s.lu", folder, name);
}

static size_t bytes_of(const struct state_file *file)
{
	return FIXED_BYTES + file->state.registrant_count * sizeof(struct scsi_registrant);
}

static uint32_t crc_of(const struct state_file *file)
{
	return crc32_gzip_refl(0, (const uint8_t *)file + offsetof(struct state_file, host),
			       bytes_of(file) - offsetof(struct state_file, host));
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
	else if (!ours || file->version != VERSION || (size_t)bytes != bytes_of(file) ||
		 file->crc != crc_of(file) || !is_sound(&file->state))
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
	path = path_of(disk);
	rc = read_file(path, &file, error);
	free(path);
	if (rc)
		return rc;
	look_around_once();
	/* Another host's boot ID says nothing: its VM may just have migrated here. */
	if (!strncmp(file.host, here.host, sizeof(here.host)) && uuid_compare(file.boot, here.boot))
		power_cycle(&file.state);
	*state = file.state;
	return 0;
}

int scsi_state_save(const uuid_t disk, const struct scsi_state *state, struct error *error)
{
	struct state_file file = { .magic = MAGIC, .version = VERSION, .state = *state };
	char *path = path_of(disk);
	int rc;

	look_around_once();
	memcpy(file.host, here.host, sizeof(file.host));
	uuid_copy(file.boot, here.boot);
	file.crc = crc_of(&file);
	rc = file_replace(path, &file, bytes_of(&file), error);
	free(path);
	return rc;
}

static int open_in_folder(const char *name, struct error *error)
{
	char *path;
	int fd;

	if (!folder)
		return fail(error, ENOENT, "There is no state folder. Name one with --state-dir.");
	if (make_folders(folder, error))
		return -EACCES;
	path = xasprintf("%s/%s", folder, name);
	fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	if (fd < 0)
		fd = fail(error, EIO, "Cannot open %s: %m.", path);
	free(path);
	return fd;
}

int scsi_state_lock(struct error *error)
{
	int fd = open_in_folder("reservations.lock", error);

	if (fd < 0 || TEMP_FAILURE_RETRY(flock(fd, LOCK_EX)) == 0)
		return fd;
	error_set(error, "Cannot lock %s/reservations.lock: %m.", folder);
	close(fd);
	return -EIO;
}

void scsi_state_await_saves(void)
{
	int lock = scsi_state_lock(NULL);

	close_if_open(lock);
}

/* ---- Presence: a shared lock on one byte for each disk, all through one descriptor ---- */

static struct {
	pthread_mutex_t mutex;
	int fd; /* open while there are disks */
	int disk_count;
} presence = { PTHREAD_MUTEX_INITIALIZER, -1, 0 };

/* Daemons of every version must choose the same byte. Returns the type that fcntl() leaves. */
static int lock_byte(const uuid_t disk, int command, short type, struct error *error)
{
	struct flock lock = {
		.l_type = type,
		.l_start = (off_t)(crc64_ecma_refl(0, disk, sizeof(uuid_t)) >> 2),
		.l_len = 1,
	};
	int rc;

	pthread_mutex_lock(&presence.mutex);
	if (presence.fd < 0)
		presence.fd = open_in_folder("presence.lock", error);
	rc = MIN(presence.fd, 0);
	if (rc == 0 && fcntl(presence.fd, command, &lock))
		rc = fail(error, EIO, "Cannot lock %s/presence.lock: %m.", folder);
	if (command == F_OFD_SETLK)
		presence.disk_count += type == F_UNLCK ? -1 : 1;
	if (presence.disk_count == 0 && presence.fd >= 0) {
		close(presence.fd);
		presence.fd = -1;
	}
	pthread_mutex_unlock(&presence.mutex);
	return rc ? rc : lock.l_type;
}

int scsi_state_set_present(const uuid_t disk, bool present, struct error *error)
{
	int type = lock_byte(disk, F_OFD_SETLK, present ? F_RDLCK : F_UNLCK, error);

	return MIN(type, 0);
}

int scsi_state_check_alone(const uuid_t disk, struct error *error)
{
	int type = lock_byte(disk, F_OFD_GETLK, F_WRLCK, error);

	if (type < 0 || type == F_UNLCK)
		return MIN(type, 0);
	return fail(error, EBUSY,
		    "Another daemon is running a VM on this disk, and would not shut it out. Serve "
		    "all of the disk's VMs from one daemon.");
}
