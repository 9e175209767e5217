/* Who may listen on a path: the holder of the lock on <path>.lock. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "vscsi/util.h"

#define LOCK_SUFFIX ".lock"
#define PATH_BYTES  sizeof(((struct sockaddr_un *)NULL)->sun_path)

static int fail_in_use(const char *path, struct error *error)
{
	return fail(error, EADDRINUSE,
		    "Another running process serves the socket %s. Stop it, or use another path.",
		    path);
}

static int take_lock(const char *path, struct error *error)
{
	char lock_path[PATH_BYTES + sizeof(LOCK_SUFFIX)];
	struct stat status;

	snprintf(lock_path, sizeof(lock_path), "%s" LOCK_SUFFIX, path);
	for (;;) {
		int fd = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);

		if (fd < 0)
			return fail(error, EACCES,
				    "Cannot create the socket %s: %m. Use a folder that exists and "
				    "that this user may write.",
				    path);
		if (flock(fd, LOCK_EX | LOCK_NB)) {
			close(fd);
			return fail_in_use(path, error);
		}
		if (fstat(fd, &status) == 0 && status.st_nlink > 0)
			return fd;
		close(fd); /* its last holder removed it while we were opening it */
	}
}

static void drop_lock(const char *path, int claim)
{
	char lock_path[PATH_BYTES + sizeof(LOCK_SUFFIX)];

	snprintf(lock_path, sizeof(lock_path), "%s" LOCK_SUFFIX, path);
	unlink(lock_path);
	close(claim);
}

/* Other programs do not take our lock, so ask the socket itself. */
static bool is_dead(const char *path)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	bool dead;

	memcpy(address.sun_path, path, strlen(path));
	dead = connect(fd, (struct sockaddr *)&address, sizeof(address)) && errno == ECONNREFUSED;
	close(fd);
	return dead;
}

static int remove_stale(const char *path, struct error *error)
{
	struct stat status;

	if (lstat(path, &status))
		return 0;
	if (!S_ISSOCK(status.st_mode))
		return fail(error, EEXIST,
			    "%s exists and is not a socket. Move it, or use another path.", path);
	if (!is_dead(path))
		return fail_in_use(path, error);
	if (unlink(path))
		return fail(error, EACCES, "Cannot remove the dead socket %s: %m.", path);
	return 0;
}

int socket_path_claim(const char *path, struct error *error)
{
	int claim, rc;

	if (strlen(path) >= PATH_BYTES)
		return fail(error, ENAMETOOLONG,
			    "The socket path is %zu bytes long, and Linux allows %zu. Use a "
			    "shorter folder or name: %s",
			    strlen(path), PATH_BYTES - 1, path);
	claim = take_lock(path, error);
	if (claim < 0)
		return claim;
	rc = remove_stale(path, error);
	if (rc) {
		drop_lock(path, claim);
		return rc;
	}
	return claim;
}

void socket_path_release(const char *path, int claim)
{
	unlink(path);
	drop_lock(path, claim);
}

int socket_listen_privately(const char *path, struct error *error)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	memcpy(address.sun_path, path, strlen(path));
	/* bind() gives the file the socket's mode, so it is never open to others. */
	if (fd >= 0 && fchmod(fd, 0600) == 0 &&
	    bind(fd, (struct sockaddr *)&address, sizeof(address)) == 0 &&
	    listen(fd, SOMAXCONN) == 0)
		return fd;
	error_set(error, "Cannot listen on %s: %m.", path);
	close_if_open(fd);
	return -EIO;
}

void socket_note_accept(const char *path, int cause, bool *failing)
{
	if (cause == EAGAIN || cause == EINTR || cause == ECONNABORTED)
		return;
	if (cause && !*failing)
		log_error("%s: a connection has to wait, as it cannot be accepted: %s%s", path,
			  strerror(cause),
			  cause == EMFILE ? ". Raise the daemon's limit on open files (LimitNOFILE)"
					  : "");
	*failing = cause;
}
