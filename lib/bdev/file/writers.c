/* Who has a file open for writing, as far as /proc shows. */
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "file.h"

#define MOST_AGE_NS NS_PER_S

struct writer {
	SLIST_ENTRY(writer) link;
	pid_t pid;
	char *path;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static SLIST_HEAD(, writer) writers;
static uint64_t scanned_ns, scan_cost_ns, used_ns;

/* By the link's text: looking at the file itself would hang on a dead file server. */
static void note_if_written(pid_t pid, int folder, const char *fd_name)
{
	char path[PATH_MAX];
	ssize_t length = readlinkat(folder, fd_name, path, sizeof(path) - 1);
	struct writer *writer;
	struct stat link;

	if (length <= 0 || path[0] != '/' || fstatat(folder, fd_name, &link, AT_SYMLINK_NOFOLLOW) ||
	    !(link.st_mode & S_IWUSR))
		return;
	path[length] = 0;
	writer = xalloc(sizeof(*writer));
	writer->pid = pid;
	writer->path = xstrdup(path);
	SLIST_INSERT_HEAD(&writers, writer, link);
}

static void scan_process(pid_t pid)
{
	struct dirent *entry;
	char path[32];
	DIR *fds;

	snprintf(path, sizeof(path), "/proc/%d/fd", pid);
	fds = opendir(path);
	if (!fds)
		return;
	while ((entry = readdir(fds)))
		note_if_written(pid, dirfd(fds), entry->d_name);
	closedir(fds);
}

static uint64_t thread_time_ns(void)
{
	struct timespec used;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
	return used.tv_sec * NS_PER_S + used.tv_nsec;
}

static void scan(void)
{
	uint64_t start_ns = thread_time_ns();
	DIR *processes = opendir("/proc");
	struct dirent *entry;
	struct writer *writer;

	while ((writer = SLIST_FIRST(&writers))) {
		SLIST_REMOVE_HEAD(&writers, link);
		free(writer->path);
		free(writer);
	}
	if (!processes)
		return;
	while ((entry = readdir(processes))) {
		pid_t pid = strtol(entry->d_name, NULL, 10);

		if (pid > 0 && pid != getpid())
			scan_process(pid);
	}
	closedir(processes);
	scan_cost_ns = thread_time_ns() - start_ns;
	scanned_ns = monotonic_ns();
}

static pid_t look_up(const char *real_path)
{
	struct writer *writer;

	SLIST_FOREACH(writer, &writers, link)
		if (strcmp(writer->path, real_path) == 0)
			return writer->pid;
	return 0;
}

pid_t file_find_writer(const char *real_path)
{
	uint64_t now_ns;
	pid_t pid;

	pthread_mutex_lock(&lock);
	now_ns = monotonic_ns();
	/* Calls that come faster than a scan takes share one, or a restart would need seconds. */
	if (now_ns - used_ns > scan_cost_ns || now_ns - scanned_ns > MOST_AGE_NS ||
	    look_up(real_path))
		scan();
	pid = look_up(real_path);
	used_ns = monotonic_ns();
	pthread_mutex_unlock(&lock);
	return pid;
}
