/* Lines go through a pipe that drops them when full, so a stuck stderr stalls only its copier. */
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "vscsi/util.h"

#define LINES_PER_SECOND 50 /* from one call site */
#define TEXT_BYTES	 768
#define STOP_PATIENCE_S	 2

static const char *const level_names[] = { "error", "warning", "notice", "info", "debug" };
static const char *const flag_names[] = { "bdev", "nvme", "reactor", "rpc", "scsi", "vhost" };

static _Atomic enum log_level threshold = LOG_LEVEL_NOTICE;
static _Atomic bool flags[LOG_FLAG_COUNT];
static _Atomic int output = STDERR_FILENO;
static int pipe_ends[2];
static pthread_t copier;

static void *copy_to_stderr(void *unused)
{
	char buffer[PIPE_BUF];
	ssize_t bytes;

	while ((bytes = read(pipe_ends[0], buffer, sizeof(buffer))) > 0)
		(void)!write(STDERR_FILENO, buffer, bytes);
	return NULL;
}

void log_start(void)
{
	if (pipe2(pipe_ends, O_CLOEXEC) || pthread_create(&copier, NULL, copy_to_stderr, NULL))
		return;
	pthread_setname_np(copier, "log");
	fcntl(pipe_ends[1], F_SETFL, O_NONBLOCK);
	output = pipe_ends[1];
}

void log_stop(void)
{
	struct timespec deadline = { .tv_sec = time(NULL) + STOP_PATIENCE_S };

	if (atomic_exchange(&output, STDERR_FILENO) == STDERR_FILENO)
		return;
	close(pipe_ends[1]);
	pthread_timedjoin_np(copier, NULL, &deadline);
}

void log_set_level(enum log_level level)
{
	threshold = level;
}

enum log_level log_get_level(void)
{
	return threshold;
}

int log_set_flag(const char *name, bool on, struct error *error)
{
	bool known = false;

	for (unsigned flag = 0; flag < LOG_FLAG_COUNT; flag++) {
		if (!strcmp(name, "all") || !strcmp(name, flag_names[flag])) {
			flags[flag] = on;
			known = true;
		}
	}
	if (!known)
		return fail(error, EINVAL,
			    "There is no log flag '%s'. Use all, bdev, nvme, reactor, rpc, scsi or "
			    "vhost.",
			    name);
	return 0;
}

const char *log_flag_name(enum log_flag flag)
{
	return flag_names[flag];
}

bool log_flag_is_set(enum log_flag flag)
{
	return flags[flag];
}

static void emit(enum log_level level, const char *text, bool last_for_now)
{
	char line[TEXT_BYTES * 4 + 128];
	struct timespec now;
	struct tm date;
	size_t length;

	clock_gettime(CLOCK_REALTIME, &now);
	length = strftime(line, sizeof(line), "%FT%T", gmtime_r(&now.tv_sec, &date));
	length += sprintf(line + length, ".%03ldZ %s: ", now.tv_nsec / 1000000, level_names[level]);
	for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
		if (*c < ' ' || *c == 0x7f)
			length += sprintf(line + length, "\\x%02x", *c);
		else
			line[length++] = *c;
	}
	length += sprintf(line + length, "%s\n",
			  last_for_now ? " (more like this are dropped for a second)" : "");
	(void)!write(output, line, length);
}

void log_line(struct log_site *site, enum log_level level, const char *format, ...)
{
	uint64_t second = monotonic_ns() / NS_PER_S;
	int saved_errno = errno;
	char text[TEXT_BYTES];
	uint32_t lines;
	va_list args;

	if (atomic_exchange(&site->second, second) != second)
		site->lines = 0;
	lines = ++site->lines;
	if (lines > LINES_PER_SECOND && level != LOG_LEVEL_DEBUG)
		return;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	emit(level, text, lines == LINES_PER_SECOND && level != LOG_LEVEL_DEBUG);
	errno = saved_errno;
}
