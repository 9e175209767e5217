#include "cpus.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define ISOLATED_LIST "/sys/devices/system/cpu/isolated"

static const char hex_digits[] = "0123456789abcdef";

static bool read_core(const char **text, unsigned long *core)
{
	char *end;

	*text += strspn(*text, " ");
	if (!isdigit((unsigned char)**text))
		return false;
	*core = strtoul(*text, &end, 10);
	*text = end + strspn(end, " ");
	return *core < CPU_SETSIZE;
}

/* Adds "0,2-3", which `ending` must follow. */
static bool add_list(const char *text, const char *ending, cpu_set_t *cpus)
{
	for (;; text++) {
		unsigned long first, last;

		if (!read_core(&text, &first))
			return false;
		last = first;
		if (*text == '-') {
			text++;
			if (!read_core(&text, &last) || last < first)
				return false;
		}
		for (; first <= last; first++)
			CPU_SET(first, cpus);
		if (*text != ',')
			return !strcmp(text, ending);
	}
}

static bool add_mask(const char *text, cpu_set_t *cpus)
{
	size_t core = 0;

	if (!strncasecmp(text, "0x", 2))
		text += 2;
	for (const char *c = text + strlen(text); c-- > text;) {
		const char *digit = strchr(hex_digits, tolower((unsigned char)*c));

		if (!digit || (*c != '0' && core >= CPU_SETSIZE))
			return false;
		for (unsigned bit = 0; bit < 4; bit++, core++)
			if ((digit - hex_digits) & BIT(bit))
				CPU_SET(core, cpus);
	}
	return true;
}

int cpus_parse(const char *text, cpu_set_t *cpus, struct error *error)
{
	CPU_ZERO(cpus);
	if ((*text == '[' ? add_list(text + 1, "]", cpus) : add_mask(text, cpus)) &&
	    CPU_COUNT(cpus))
		return 0;
	return fail(error, EINVAL,
		    "'%.100s' is not a set of cores. Give a hex mask such as 0xd, or a list such "
		    "as [0,2-3], with at least one core and none above %d.",
		    text, CPU_SETSIZE - 1);
}

struct cpus_text cpus_format(const cpu_set_t *cpus)
{
	struct cpus_text mask = { "0x" };
	size_t length = 2;

	for (int core = CPU_SETSIZE - 4; core >= 0; core -= 4) {
		unsigned digit = 0;

		for (unsigned bit = 0; bit < 4; bit++)
			digit |= !!CPU_ISSET(core + bit, cpus) << bit;
		if (digit || length > 2 || core == 0)
			mask.text[length++] = hex_digits[digit];
	}
	return mask;
}

/* The kernel leaves these out of every process's affinity, and they are the best for reactors. */
static void add_isolated(cpu_set_t *cpus)
{
	char line[4096];

	if (file_read_line(ISOLATED_LIST, line, sizeof(line)))
		add_list(line, "", cpus);
}

int cpus_reserve(cpu_set_t *for_reactors, struct error *error)
{
	cpu_set_t usable, others;

	if (sched_getaffinity(0, sizeof(others), &others))
		return fail(error, EINVAL, "Cannot learn which cores this process may use: %m.");
	usable = others;
	add_isolated(&usable);
	for (unsigned core = 0; core < CPU_SETSIZE; core++) {
		if (CPU_ISSET(core, &others) && !CPU_COUNT(for_reactors))
			CPU_SET(core, for_reactors);
		if (!CPU_ISSET(core, for_reactors))
			continue;
		if (!CPU_ISSET(core, &usable))
			return fail(error, EINVAL,
				    "This process may not use core %u. Keep -m within %s, or widen "
				    "its affinity or cpuset.",
				    core, cpus_format(&usable).text);
		CPU_CLR(core, &others);
	}
	if (CPU_COUNT(&others) && sched_setaffinity(0, sizeof(others), &others))
		return fail(error, EINVAL, "Cannot move off the reactors' cores: %m.");
	return 0;
}
