#include "flags.h"

#include <stdio.h>
#include <string.h>

#define FIRST_LONG_ONLY 1024

static struct spdk_option {
	const char *name;
	char letter;
	bool has_value;
	const char *instead; /* NULL if the flag can safely be ignored */
	bool given;
} spdk_options[] = {
	{ .name = "base-virtaddr", .has_value = true },
	{ .name = "disable-cpumask-locks" },
	{ .name = "enforce-numa" },
	{ .name = "huge-unlink", .letter = 'R' },
	{ .name = "interrupt-mode" },
	{ .name = "iova-mode", .has_value = true },
	{ .name = "limit-coredump", .letter = 'd' },
	{ .name = "main-core", .letter = 'p', .has_value = true },
	{ .name = "mem-channels", .letter = 'n', .has_value = true },
	{ .name = "msg-mempool-size", .has_value = true },
	{ .name = "num-trace-entries", .has_value = true },
	{ .name = "shm-id", .letter = 'i', .has_value = true },
	{ .name = "single-file-segments", .letter = 'g' },
	{ .name = "wait-for-rpc" },

	{ .name = "env-context", .has_value = true, .instead = "DPDK needs no arguments here." },
	{ .name = "json-ignore-init-errors",
	  .instead = "A load is all or nothing. Mend what --check-config finds." },
	{ .name = "lcores", .has_value = true, .instead = "Name the cores with -m." },
	{ .name = "no-rpc-server",
	  .instead = "Only the daemon's own user can open its RPC socket." },
	{ .name = "rpcs-allowed",
	  .has_value = true,
	  .instead = "Whoever can open the RPC socket can call every method." },
	{ .name = "tpoint-group",
	  .letter = 'e',
	  .has_value = true,
	  .instead = "There are no tracepoints. -L turns on debug lines." },
	{ .name = "vfio-vf-token",
	  .has_value = true,
	  .instead = "Leave the physical function to the kernel's driver." },
};

static int code_of(size_t index)
{
	return spdk_options[index].letter ?: FIRST_LONG_ONLY + (int)index;
}

struct option *options_with_spdks(const struct option *own, size_t count)
{
	struct option *all = xalloc((count + ARRAY_SIZE(spdk_options) + 1) * sizeof(*all));

	memcpy(all, own, count * sizeof(*own));
	for (size_t i = 0; i < ARRAY_SIZE(spdk_options); i++)
		all[count + i] = (struct option){
			.name = spdk_options[i].name,
			.has_arg = spdk_options[i].has_value ? required_argument : no_argument,
			.val = code_of(i),
		};
	return all;
}

int options_apply_spdks(int option, struct error *error)
{
	for (size_t i = 0; i < ARRAY_SIZE(spdk_options); i++) {
		struct spdk_option *spdk = &spdk_options[i];
		char letter[8] = "";

		if (code_of(i) != option)
			continue;
		spdk->given = true;
		if (!spdk->instead)
			return 0;
		if (spdk->letter)
			snprintf(letter, sizeof(letter), " (-%c)", spdk->letter);
		return fail(error, EINVAL, "SPDK's --%s%s is not supported: leave it out. %s",
			    spdk->name, letter, spdk->instead);
	}
	return fail(error, EINVAL, "--help lists the options.");
}

void options_report_spdks(void)
{
	char names[512];
	char *end = names;

	for (size_t i = 0; i < ARRAY_SIZE(spdk_options); i++)
		if (spdk_options[i].given)
			end = stpcpy(stpcpy(end, " --"), spdk_options[i].name);
	if (end != names)
		log_notice("these flags only tune SPDK, and have no effect:%s", names);
}
