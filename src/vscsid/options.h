/* The command line. */
#pragma once

#include <sched.h>

#include "vscsi/version.h"
#include "vscsi/vhost.h"

/* What was not given is empty, NULL or zero. */
struct options {
	cpu_set_t cpus;
	const char *socket_dir;
	const char *socket_mode;
	const char *socket_group;
	struct socket_access socket_access; /* what those two mean */
	const char *rpc_socket;
	const char *config;
	const char *kept_config;
	const char *config_to_check;
	const char *pid_file;
	const char *state_dir;
	const char *huge_dir;
	unsigned heap_mib;
	unsigned poll_us;
	bool no_huge;
	bool always_poll;
};

/* Exits after --help, --version or a mistake. Sets up the log, PCI filter and SPDK defaults. */
void options_parse(int argc, char **argv, struct options *options);
