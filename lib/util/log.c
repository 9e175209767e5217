/* Lines go through a pipe that drops them when full, so a stuck stderr stalls only its copier. */
#include <fcntl.h>
#include <isa-l/crc64.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <syslog.h>
#include <time.h>
#include <unistd.h>

#include "vscsi/util.h"

#define WINDOW_S	  5
#define LINES_PER_SUBJECT 20  /* in a window, from one call site, about one VM or disk */
#define LINES_PER_SITE	  200 /* in a window, about all together */
#define SUBJECTS	  1024
#define TEXT_BYTES	  768
#define NOTE_BYTES	  96
#define STOP_PATIENCE_S	  2

static const char *const level_names[] = { "error", "warning", "notice", "info", "debug" };
static const char *const flag_names[] = { "bdev", "nvme", "reactor", "rpc", "scsi", "vhost" };

static _Atomic enum log_level threshold = LOG_LEVEL_NOTICE;
static _Atomic bool flags[LOG_FLAG_COUNT];
static _Atomic int output = STDERR_FILENO;
static _Atomic unsigned lost_lines; /* for want of room in the pipe */
static bool to_journal;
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

/* As systemd.exec(5) has it. The variable alone may have been inherited. */
static bool stderr_is_journal(void)
{
	const char *journal = getenv("JOURNAL_STREAM");
	struct stat status;
	char ours[48];

	if (!journal || fstat(STDERR_FILENO, &status))
		return false;
	snprintf(ours, sizeof(ours), "%ju:%ju", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino);
	return !strcmp(journal, ours);
}

void log_start(void)
{
	to_journal = stderr_is_journal();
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

/* ---- Writing a line ---- */

/* The journal has its own clock, and takes the level as a number. */
static size_t write_prefix(char *line, size_t room, enum log_level level)
{
	struct timespec now;
	struct tm date;
	size_t length;

	if (to_journal)
		return snprintf(line, room, "<%d>", LOG_ERR + level);
	clock_gettime(CLOCK_REALTIME, &now);
	length = strftime(line, room, "%FT%T", gmtime_r(&now.tv_sec, &date));
	return length + snprintf(line + length, room - length,
				 ".%03ldZ %s: ", now.tv_nsec / 1000000, level_names[level]);
}

/* Those of ASCII, and the second set that UTF-8 has. */
static bool is_control(const unsigned char *c, const unsigned char *start)
{
	return *c < ' ' || *c == 0x7f || (*c == 0xc2 && (c[1] & 0xe0) == 0x80) ||
	       (c > start && c[-1] == 0xc2 && (*c & 0xe0) == 0x80);
}

static void emit(enum log_level level, const char *text, unsigned dropped, bool last_for_now)
{
	const unsigned char *start = (const unsigned char *)text;
	unsigned lost = atomic_exchange(&lost_lines, 0);
	char line[TEXT_BYTES * 4 + NOTE_BYTES * 4];
	size_t length = write_prefix(line, NOTE_BYTES, level);

	for (const unsigned char *c = start; *c; c++) {
		if (is_control(c, start))
			length += sprintf(line + length, "\\x%02x", *c);
		else
			line[length++] = *c;
	}
	if (dropped)
		length += sprintf(line + length, " (%u more like this were dropped)", dropped);
	if (last_for_now)
		length += sprintf(line + length, " (more like this are dropped for now)");
	if (lost)
		length +=
			sprintf(line + length, " (%u lines were lost, as nothing read them)", lost);
	line[length++] = '\n';
	if (write(output, line, length) < 0)
		lost_lines += lost + 1;
}

/* ---- Holding lines to a rate. Threads that race may let a line more or less through. ---- */

struct subject {
	_Atomic uint64_t key;
	struct log_site allowance;
};

static bool has_lapsed(const struct log_site *allowance, uint64_t now_ns)
{
	return now_ns >= allowance->window_end_ns;
}

/* How many more lines there is room for, this one among them. */
static unsigned draw(struct log_site *allowance, unsigned lines_per_window, uint64_t now_ns)
{
	unsigned used;

	if (has_lapsed(allowance, now_ns)) {
		allowance->window_end_ns = now_ns + WINDOW_S * NS_PER_S;
		allowance->lines = 0;
	}
	used = allowance->lines;
	if (used >= lines_per_window) {
		allowance->dropped++;
		return 0;
	}
	allowance->lines++;
	return lines_per_window - used;
}

/* NULL if its place is taken just now. */
static struct log_site *allowance_of(const struct log_site *site, const char *name, uint64_t now_ns)
{
	static struct subject subjects[SUBJECTS];
	uint64_t key = crc64_ecma_refl((uintptr_t)site, (const uint8_t *)name, strlen(name));
	struct subject *subject = &subjects[key % SUBJECTS];

	if (subject->key != key) {
		if (!has_lapsed(&subject->allowance, now_ns))
			return NULL;
		subject->key = key;
		subject->allowance.dropped = 0;
	}
	return &subject->allowance;
}

/* So one VM's flood of lines leaves room for those about another. */
static unsigned admit(struct log_site *site, const char *name, unsigned *dropped)
{
	uint64_t now_ns = monotonic_ns();
	struct log_site *subject = name ? allowance_of(site, name, now_ns) : NULL;
	unsigned own_room = subject ? draw(subject, LINES_PER_SUBJECT, now_ns) : UINT_MAX;
	unsigned site_room = own_room ? draw(site, LINES_PER_SITE, now_ns) : 0;

	if (site_room)
		*dropped = atomic_exchange(&site->dropped, 0) +
			   (subject ? atomic_exchange(&subject->dropped, 0) : 0);
	return MIN(own_room, site_room);
}

void log_line(struct log_site *site, enum log_level level, const char *format, ...)
{
	unsigned room = UINT_MAX, dropped = 0;
	int saved_errno = errno;
	char text[TEXT_BYTES];
	va_list args;

	if (level != LOG_LEVEL_DEBUG) {
		va_start(args, format);
		room = admit(site, strncmp(format, "%s", 2) ? NULL : va_arg(args, const char *),
			     &dropped);
		va_end(args);
	}
	if (room) {
		va_start(args, format);
		vsnprintf(text, sizeof(text), format, args);
		va_end(args);
		emit(level, text, dropped, room == 1);
	}
	errno = saved_errno;
}
