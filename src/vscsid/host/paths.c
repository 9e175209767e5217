#include "paths.h"

#include <fcntl.h>
#include <libgen.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static char *join(const char *folder, const char *name)
{
	return xasprintf("%s/%s", strcmp(folder, "/") != 0 ? folder : "", name);
}

char *path_absolute(const char *path)
{
	char folder[PATH_MAX];

	if (*path == '/' || !getcwd(folder, sizeof(folder)))
		return xstrdup(path);
	return join(folder, path);
}

char *path_in_real_folder(const char *path, struct error *error)
{
	const char *slash = strrchr(path, '/');
	char *copy = xstrdup(path), *real = NULL;
	char folder[PATH_MAX];

	if (realpath(dirname(copy), folder))
		real = join(folder, slash ? slash + 1 : path);
	else
		error_set(error, "Cannot reach the folder of %s: %m. Use one that exists.", path);
	free(copy);
	return real;
}

static const char *socket_dir = ".";

void path_set_socket_dir(const char *folder)
{
	socket_dir = folder;
}

char *path_in_socket_dir(const char *path)
{
	return *path == '/' ? xstrdup(path) : join(socket_dir, path);
}

/* As the XDG specification has it, a relative path counts as none. */
static const char *folder_from(const char *variable)
{
	const char *value = getenv(variable);

	return value && *value == '/' ? value : NULL;
}

static char *runtime_folder(void)
{
	const char *base = folder_from("XDG_RUNTIME_DIR");
	struct stat status;

	/* After `su` the variable may still name the previous user's folder. */
	if (base && stat(base, &status) == 0 && status.st_uid == geteuid())
		return join(base, "vscsid");
	return xasprintf("%s/vscsid-%u", folder_from("TMPDIR") ?: "/tmp", geteuid());
}

char *path_default_rpc_socket(struct error *error)
{
	char *folder = runtime_folder(), *path = NULL;
	struct stat status;

	if ((mkdir(folder, 0700) && errno != EEXIST) || lstat(folder, &status))
		error_set(error, "Cannot make the folder %s: %m. Name an RPC socket with -r.",
			  folder);
	else if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() || status.st_mode & 077)
		error_set(error,
			  "%s must be a folder of this user's, with mode 0700. Remove it, or name "
			  "an RPC socket with -r.",
			  folder);
	else
		path = join(folder, "rpc.sock");
	free(folder);
	return path;
}

static char *default_state_dir(void)
{
	const char *folder = folder_from("STATE_DIRECTORY");
	const struct passwd *user;

	if (folder) /* systemd's, which may be a list */
		return xasprintf("%.*s", (int)strcspn(folder, ":"), folder);
	folder = folder_from("XDG_STATE_HOME");
	if (folder)
		return join(folder, "vscsid");
	folder = folder_from("HOME");
	if (!folder && (user = getpwuid(geteuid())))
		folder = user->pw_dir;
	return join(folder ?: "/", ".local/state/vscsid");
}

static char *state_dir;

void path_set_state_dir(const char *chosen)
{
	state_dir = chosen ? path_absolute(chosen) : default_state_dir();
}

const char *path_state_dir(void)
{
	return state_dir;
}

int path_lock(const char *path, struct error *error)
{
	for (;;) {
		int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0644);
		int errnum = errno, rc = 0;
		struct stat status;

		if (fd < 0)
			return fail(error, errnum, "Cannot create %s: %m.", path);
		if (flock(fd, LOCK_EX | LOCK_NB))
			rc = fail(error, EBUSY,
				  "Another running daemon holds %s. Stop it, or use another path.",
				  path);
		else if (fstat(fd, &status) || !S_ISREG(status.st_mode))
			rc = fail(error, EINVAL, "%s is not a plain file. Use another path.", path);
		else if (status.st_nlink > 0) /* else its last holder has just removed it */
			return fd;
		close(fd);
		if (rc)
			return rc;
	}
}

void path_unlock(const char *path, int fd)
{
	unlink(path);
	close(fd);
}
