/* The clock, allocation, error text and other small things. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>

#include "vscsi/util.h"

uint64_t monotonic_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * NS_PER_S + now.tv_nsec;
}

static void *or_die(void *memory)
{
	if (!memory) {
		fputs("out of memory\n", stderr);
		abort();
	}
	return memory;
}

void *xalloc(size_t bytes)
{
	size_t rounded = roundup(MAX(bytes, 1), CACHE_LINE);

	return memset(or_die(aligned_alloc(CACHE_LINE, rounded)), 0, rounded);
}

char *xstrdup(const char *text)
{
	return or_die(strdup(text));
}

char *xasprintf(const char *format, ...)
{
	va_list args;
	char *text;

	va_start(args, format);
	if (vasprintf(&text, format, args) < 0)
		text = NULL;
	va_end(args);
	return or_die(text);
}

void error_set(struct error *error, const char *format, ...)
{
	struct error fresh; /* so that the old text may be one of the arguments */
	va_list args;

	if (!error)
		return;
	va_start(args, format);
	vsnprintf(fresh.text, sizeof(fresh.text), format, args);
	va_end(args);
	fresh.errnum = 0;
	*error = fresh;
}

int name_check(const char *kind, const char *name, struct error *error)
{
	size_t length = strlen(name);

	if (length == 0 || length >= NAME_BYTES)
		return fail(error, EINVAL, "A %s name must be 1 to %d bytes long, not %zu.", kind,
			    NAME_BYTES - 1, length);
	if (!strcmp(name, ".") || !strcmp(name, ".."))
		return fail(error, EINVAL, "'%s' cannot be a %s name. Choose another.", name, kind);
	for (const unsigned char *c = (const unsigned char *)name; *c; c++)
		if (*c < ' ' || *c == 0x7f || *c == '/')
			return fail(error, EINVAL,
				    "A %s name must not hold '/' or control characters.", kind);
	return 0;
}

bool is_zero(const void *memory, size_t bytes)
{
	const uint8_t *first = memory;

	return bytes == 0 || (*first == 0 && memcmp(first, first + 1, bytes - 1) == 0);
}

void raise_limit(int resource)
{
	struct rlimit limit;

	if (getrlimit(resource, &limit) == 0) {
		limit.rlim_cur = limit.rlim_max;
		setrlimit(resource, &limit);
	}
}
