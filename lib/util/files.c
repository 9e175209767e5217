/* Reading small files, and making files and folders that survive a crash. */
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vscsi/util.h"

void close_if_open(int fd)
{
	if (fd >= 0)
		close(fd);
}

bool file_read_line(const char *path, char *text, size_t size)
{
	FILE *file = fopen(path, "re");

	if (!file)
		return false;
	if (!fgets(text, size, file))
		text[0] = 0;
	fclose(file);
	text[strcspn(text, "\n")] = 0;
	return text[0];
}

bool sync_parent_folder(const char *path)
{
	char *copy = xstrdup(path);
	int fd = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	bool synced = fd >= 0 && fsync(fd) == 0;

	close_if_open(fd);
	free(copy);
	return synced;
}

static bool write_all(int fd, const char *content, size_t bytes)
{
	while (bytes) {
		ssize_t written = write(fd, content, bytes);

		if (written < 0)
			return false;
		content += written;
		bytes -= written;
	}
	return true;
}

int file_replace(const char *path, const void *content, size_t bytes, struct error *error)
{
	char *draft = xasprintf("%s.XXXXXX", path);
	int fd = mkostemp(draft, O_CLOEXEC);
	int rc = 0;

	if (fd < 0 || !write_all(fd, content, bytes) || fsync(fd) || rename(draft, path) ||
	    !sync_parent_folder(path)) {
		rc = fail(error, EIO, "Cannot write %s: %m.", path);
		unlink(draft);
	}
	close_if_open(fd);
	free(draft);
	return rc;
}

int make_folders(const char *path, struct error *error)
{
	char *copy;
	int rc;

	if (access(path, F_OK) == 0)
		return 0;
	if (errno != ENOENT)
		return fail(error, EACCES, "Cannot reach the folder %s: %m.", path);
	copy = xstrdup(path);
	rc = make_folders(dirname(copy), error);
	free(copy);
	if (rc == 0 && ((mkdir(path, 0700) && errno != EEXIST) || !sync_parent_folder(path)))
		rc = fail(error, EACCES, "Cannot make the folder %s: %m.", path);
	return rc;
}
