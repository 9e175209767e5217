/* Opening a file or block device so that nobody else writes it, a dead daemon included. */
#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/statvfs.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "file.h"

/* QEMU's convention: a read lock on one of these bytes states what its holder does or forbids. */
#define READS_BYTE	    100
#define WRITES_BYTE	    101
#define FORBIDS_WRITES_BYTE 201
#define FIRST_INSTANCE_BYTE (INT64_C(1) << 40)

#define RETRY_US 2000
/* The kernel drops a closed file's locks a moment before its other claims. */
#define RIVAL_PATIENCE_NS      (100 * NS_PER_MS)
#define PREDECESSOR_PATIENCE_S 5

enum obstacle {
	NONE,
	CANNOT_OPEN,
	PREDECESSOR,
	RIVAL_WRITES,
	RIVAL_LOCKS,
	DEVICE_CLAIMED,
};

struct attempt {
	struct file_disk *disk;
	bool remote;
	int probe_fd; /* read-only */
	int open_errno;
	off_t instance_byte;
	char sibling[NAME_BYTES]; /* a disk of ours on the same file, or empty */
};

static pthread_mutex_t claimed_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, file_disk) claimed;

/* ---- Locks ---- */

static struct flock one_byte(short type, off_t byte)
{
	return (struct flock){ .l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1 };
}

/* A file system without locks has no conflicts to report. */
static bool take_byte(int fd, off_t byte)
{
	struct flock lock = one_byte(F_RDLCK, byte);

	return fcntl(fd, F_OFD_SETLK, &lock) == 0 || (errno != EAGAIN && errno != EACCES);
}

/* Somebody else's lock on that byte. Its type is F_UNLCK if there is none. */
static struct flock rival_lock(int fd, off_t byte)
{
	struct flock lock = one_byte(F_WRLCK, byte);

	return fcntl(fd, F_OFD_GETLK, &lock) ? one_byte(F_UNLCK, byte) : lock;
}

static bool rival_has(int fd, off_t byte)
{
	return rival_lock(fd, byte).l_type != F_UNLCK;
}

/*
 * Only this daemon and its earlier lives lock this byte, and the kernel keeps a dead one's lock
 * until its last I/O has ended. The boot ID tells apart hosts whose daemons have the same name.
 */
static off_t instance_byte(void)
{
	char boot_id[UUID_STR_LEN] = "";
	off_t byte = 0;
	uuid_t hash;

	file_read_line("/proc/sys/kernel/random/boot_id", boot_id, sizeof(boot_id));
	bdev_derive_uuid(hash, NULL, "lock %s %s", boot_id, bdev_instance());
	for (unsigned i = 0; i < 5; i++)
		byte = byte << 8 | hash[i];
	return FIRST_INSTANCE_BYTE + byte;
}

static bool predecessor_lingers(const struct attempt *attempt)
{
	struct flock lock = rival_lock(attempt->probe_fd, attempt->instance_byte);

	return lock.l_type == F_RDLCK && lock.l_start == attempt->instance_byte &&
	       !attempt->sibling[0];
}

/* Takes them before it looks for others', so that of two racing openers one at least gives way. */
static enum obstacle take_locks(const struct attempt *attempt, int fd)
{
	bool writes = !attempt->disk->bdev.read_only;
	bool taken = flock(fd, LOCK_SH | LOCK_NB) == 0 || errno != EWOULDBLOCK;

	/* A file server turns flock() into a lock on every byte. */
	if (attempt->remote)
		flock(fd, LOCK_UN);
	taken &= take_byte(fd, attempt->instance_byte) && take_byte(fd, READS_BYTE) &&
		 (!writes || take_byte(fd, WRITES_BYTE));
	if (attempt->disk->shared)
		return NONE;
	if (!taken || !take_byte(fd, FORBIDS_WRITES_BYTE))
		return RIVAL_LOCKS;
	if (rival_has(fd, WRITES_BYTE))
		return RIVAL_WRITES;
	return writes && rival_has(fd, FORBIDS_WRITES_BYTE) ? RIVAL_LOCKS : NONE;
}

/* ---- Writers that take no lock ---- */

static bool is_open_for_writing(const struct attempt *attempt)
{
	int fd = attempt->probe_fd;

	/* The kernel grants a lease only if nobody writes. Should it break, SIGURG is harmless. */
	if (!attempt->remote && fcntl(fd, F_SETSIG, SIGURG) == 0) {
		if (fcntl(fd, F_SETLEASE, F_RDLCK) == 0) {
			fcntl(fd, F_SETLEASE, F_UNLCK);
			return false;
		}
		if (errno == EAGAIN)
			return true;
	}
	return file_find_writer(attempt->disk->real_path);
}

/* Readers cannot keep O_EXCL, as they would shut each other out. */
static bool is_claimed_device(const struct file_disk *disk)
{
	int fd = open(disk->real_path, O_RDONLY | O_EXCL | O_CLOEXEC);

	if (fd < 0)
		return errno == EBUSY;
	close(fd);
	return false;
}

/* ---- Opening ---- */

static bool same_storage(const struct stat *a, const struct stat *b)
{
	if (S_ISBLK(a->st_mode) && S_ISBLK(b->st_mode))
		return a->st_rdev == b->st_rdev;
	return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static void find_sibling(struct attempt *attempt)
{
	struct file_disk *other;

	attempt->sibling[0] = 0;
	pthread_mutex_lock(&claimed_lock);
	LIST_FOREACH(other, &claimed, claimed)
		if (same_storage(&other->status, &attempt->disk->status))
			snprintf(attempt->sibling, NAME_BYTES, "%s", other->name);
	pthread_mutex_unlock(&claimed_lock);
}

static enum obstacle try_to_open(struct attempt *attempt)
{
	struct file_disk *disk = attempt->disk;
	bool exclusive_device = file_is_device(disk) && !attempt->disk->shared;
	int flags = disk->bdev.read_only ? O_RDONLY : O_RDWR | (exclusive_device ? O_EXCL : 0);
	enum obstacle obstacle;
	int fd;

	find_sibling(attempt);
	if (predecessor_lingers(attempt))
		return PREDECESSOR;
	if (!attempt->disk->shared && is_open_for_writing(attempt))
		return RIVAL_WRITES;
	if (exclusive_device && disk->bdev.read_only && is_claimed_device(disk))
		return DEVICE_CLAIMED;
	fd = open(disk->real_path, flags | O_CLOEXEC);
	if (fd < 0) {
		attempt->open_errno = errno;
		return errno == EBUSY ? DEVICE_CLAIMED : CANNOT_OPEN;
	}
	obstacle = take_locks(attempt, fd);
	if (obstacle == NONE)
		disk->fd = fd;
	else
		close(fd);
	return obstacle;
}

static enum obstacle open_patiently(struct attempt *attempt)
{
	uint64_t start_ns = monotonic_ns(), rival_since_ns = start_ns;

	for (;; usleep(RETRY_US)) {
		enum obstacle obstacle = try_to_open(attempt);
		uint64_t now_ns = monotonic_ns();

		if (obstacle == PREDECESSOR)
			rival_since_ns = now_ns;
		if (obstacle == NONE || obstacle == CANNOT_OPEN ||
		    now_ns - rival_since_ns > RIVAL_PATIENCE_NS ||
		    now_ns - start_ns > PREDECESSOR_PATIENCE_S * NS_PER_S)
			return obstacle;
	}
}

/* Returns text to free. */
static char *describe_rival(const struct attempt *attempt, enum obstacle obstacle)
{
	char path[32], name[32] = "";
	pid_t pid;

	if (attempt->sibling[0])
		return xasprintf("in use by the disk %s", attempt->sibling);
	pid = file_find_writer(attempt->disk->real_path);
	if (pid) {
		snprintf(path, sizeof(path), "/proc/%d/comm", pid);
		file_read_line(path, name, sizeof(name));
		return xasprintf("open for writing in process %d (%s)", pid, name);
	}
	if (obstacle == DEVICE_CLAIMED)
		return xstrdup("mounted or in exclusive use, or overlaps a device that is");
	return xstrdup(obstacle == RIVAL_LOCKS
			       ? "locked by another process"
			       : "open for writing in another process, host or loop device");
}

static int explain(const struct attempt *attempt, enum obstacle obstacle, struct error *error)
{
	const char *path = attempt->disk->path;
	char *rival;

	if (obstacle == CANNOT_OPEN)
		return fail(error, EACCES,
			    "Cannot open %s for writing: %s. Give the daemon's user access, or "
			    "make the disk read-only.",
			    path, strerror(attempt->open_errno));
	if (obstacle == PREDECESSOR)
		return fail(error, EBUSY,
			    "An earlier run of this daemon still has I/O to %s under way after %d "
			    "seconds. Check that storage, and try again once it responds.",
			    path, PREDECESSOR_PATIENCE_S);
	rival = describe_rival(attempt, obstacle);
	fail(error, EBUSY,
	     "%s is %s. Stop that use, or pass `shared` if both are meant to have it.", path,
	     rival);
	free(rival);
	return -EBUSY;
}

static void examine_medium(struct attempt *attempt)
{
	struct file_disk *disk = attempt->disk;
	struct statfs mount;
	int read_only = 0;

	if (file_is_device(disk)) {
		ioctl(attempt->probe_fd, BLKROGET, &read_only);
	} else if (fstatfs(attempt->probe_fd, &mount) == 0) {
		read_only = mount.f_flags & ST_RDONLY;
		attempt->remote =
			mount.f_type == NFS_SUPER_MAGIC || mount.f_type == CIFS_SUPER_MAGIC ||
			mount.f_type == SMB2_SUPER_MAGIC || mount.f_type == CEPH_SUPER_MAGIC;
	}
	if (read_only && !disk->bdev.read_only)
		log_notice("%s is read-only, because %s is", disk->name, disk->path);
	disk->bdev.read_only |= read_only;
}

int file_claim(struct file_disk *disk, struct error *error)
{
	struct attempt attempt = { .disk = disk };
	enum obstacle obstacle;

	attempt.instance_byte = instance_byte();
	attempt.probe_fd = open(disk->real_path, O_RDONLY | O_CLOEXEC);
	if (attempt.probe_fd < 0)
		return fail(error, EACCES, "Cannot open %s: %m. Give the daemon's user access.",
			    disk->path);
	examine_medium(&attempt);
	obstacle = open_patiently(&attempt);
	close(attempt.probe_fd);
	if (obstacle != NONE)
		return explain(&attempt, obstacle, error);

	pthread_mutex_lock(&claimed_lock);
	LIST_INSERT_HEAD(&claimed, disk, claimed);
	pthread_mutex_unlock(&claimed_lock);
	return 0;
}

void file_unclaim(struct file_disk *disk)
{
	close(disk->fd);
	pthread_mutex_lock(&claimed_lock);
	LIST_REMOVE(disk, claimed);
	pthread_mutex_unlock(&claimed_lock);
}
