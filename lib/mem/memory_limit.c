/* How much memory the host and the control groups let this process have. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysinfo.h>

#include "vscsi/mem.h"

/* The least that `group` or a group above it allows. Overwrites `group`. */
static uint64_t group_limit(const char *mount, char *group, const char *attribute)
{
	uint64_t least = UINT64_MAX;

	for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
		char path[PATH_MAX], text[32];

		*end = '\0';
		snprintf(path, sizeof(path), "%s%s/%s", mount, group, attribute);
		if (file_read_line(path, text, sizeof(text)) && strcmp(text, "max") != 0)
			least = MIN(least, strtoull(text, NULL, 10));
	}
	return least;
}

/* For a line of /proc/self/cgroup: "<number>:<controllers>:<group>". Version 2 lists none. */
static uint64_t hierarchy_limit(char *line)
{
	const char *controllers;

	strsep(&line, ":");
	controllers = strsep(&line, ":");
	if (!line)
		return UINT64_MAX;
	line[strcspn(line, "\n")] = '\0';
	if (!*controllers)
		return group_limit("/sys/fs/cgroup", line, "memory.max");
	if (strcmp(controllers, "memory") == 0)
		return group_limit("/sys/fs/cgroup/memory", line, "memory.limit_in_bytes");
	return UINT64_MAX;
}

uint64_t mem_limit(void)
{
	uint64_t least = (uint64_t)get_phys_pages() * PAGE_BYTES;
	FILE *groups = fopen("/proc/self/cgroup", "re");
	char line[PATH_MAX];

	if (!groups)
		return least;
	while (fgets(line, sizeof(line), groups)) {
		uint64_t limit = hierarchy_limit(line);

		least = MIN(least, limit);
	}
	fclose(groups);
	return least;
}
