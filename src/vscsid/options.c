#include "options.h"

#include <ctype.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "host/cpus.h"
#include "host/pci_filter.h"
#include "host/socket_access.h"
#include "spdk/defaults.h"
#include "spdk/flags.h"

#define SHORT_OPTIONS "A:B:c:f:hL:m:r:s:S:uv" SPDK_SHORT_OPTIONS
#define EXIT_USAGE    2
#define MAX_HEAP_MIB  (1024 * 1024)
#define MAX_POLL_US   1000000

static const char usage[] =
	"Usage: vscsid [OPTION]...\n"
	"Serve disks to virtual machines over vhost-user. Configure it with vscsi-rpc.\n"
	"\n"
	"  -m, --cpumask CORES      run a reactor on each of these cores, given as 0xd or\n"
	"                           [0,2-3] (default: the first that it may use)\n"
	"      --always-poll        never let an idle reactor sleep\n"
	"      --poll-time US       poll an idle queue this long before waiting for its kick\n"
	"                           (default: 2000); lower it where reactors share cores\n"
	"  -S, --socket-dir DIR     where controllers' sockets go (default: this folder)\n"
	"      --socket-group NAME  the group of those sockets, for QEMU run by another user\n"
	"      --socket-mode OCTAL  their mode (default: 600, or 660 with a group)\n"
	"  -r, --rpc-socket PATH    the RPC socket (default: $XDG_RUNTIME_DIR/vscsid/rpc.sock,\n"
	"                           or else /tmp/vscsid-UID/rpc.sock)\n"
	"  -c, --json, --config FILE\n"
	"                           load this configuration at start\n"
	"      --keep-config FILE   save the configuration here after every change, and start\n"
	"                           from it, instead of from -c, once it exists\n"
	"      --check-config FILE  check a configuration, opening no disk, and exit\n"
	"      --state-dir DIR      where reservations, mirrors' records and keys are kept\n"
	"                           (default: $STATE_DIRECTORY, $XDG_STATE_HOME/vscsid\n"
	"                           or ~/.local/state/vscsid)\n"
	"  -f, --pid-file FILE      write the process ID here\n"
	"  -s, --mem-size MIB       the size of DPDK's heap, which holds no disk data\n"
	"      --huge-dir DIR       take RAM disks' memory from this hugetlbfs mount\n"
	"      --no-huge            use no reserved hugepages (the default)\n"
	"  -A, --pci-allowed ADDRESS\n"
	"                           attach no drive but this one; it may be repeated\n"
	"  -B, --pci-blocked ADDRESS\n"
	"                           never attach this drive; it may be repeated\n"
	"  -u, --no-pci             attach no drive\n"
	"      --spdk-defaults      give disks the serial numbers, WWNs and RAID layout that\n"
	"                           SPDK would, for scripts that set it up\n"
	"      --silence-noticelog  log only warnings and errors\n"
	"  -L, --logflag FLAG       log the debug lines of bdev, nvme, reactor, rpc, scsi,\n"
	"                           vhost or all\n"
	"  -h, --help               show this, and exit\n"
	"  -v, --version            show the version, and exit\n"
	"\n"
	"Example: vscsid -m '[2-3]' -S /run/vms --keep-config /var/lib/vscsid/config.json\n";

enum {
	ALWAYS_POLL = 256,
	CHECK_CONFIG,
	HUGE_DIR,
	KEEP_CONFIG,
	NO_HUGE,
	POLL_TIME,
	SOCKET_GROUP,
	SOCKET_MODE,
	SILENCE_NOTICES,
	SPDK_DEFAULTS,
	STATE_DIR,
};

static const struct option long_options[] = {
	{ "always-poll", no_argument, NULL, ALWAYS_POLL },
	{ "check-config", required_argument, NULL, CHECK_CONFIG },
	{ "config", required_argument, NULL, 'c' },
	{ "cpumask", required_argument, NULL, 'm' },
	{ "help", no_argument, NULL, 'h' },
	{ "huge-dir", required_argument, NULL, HUGE_DIR },
	{ "json", required_argument, NULL, 'c' },
	{ "keep-config", required_argument, NULL, KEEP_CONFIG },
	{ "logflag", required_argument, NULL, 'L' },
	{ "mem-size", required_argument, NULL, 's' },
	{ "no-huge", no_argument, NULL, NO_HUGE },
	{ "no-pci", no_argument, NULL, 'u' },
	{ "pci-allowed", required_argument, NULL, 'A' },
	{ "pci-blocked", required_argument, NULL, 'B' },
	{ "pid-file", required_argument, NULL, 'f' },
	{ "poll-time", required_argument, NULL, POLL_TIME },
	{ "rpc-socket", required_argument, NULL, 'r' },
	{ "silence-noticelog", no_argument, NULL, SILENCE_NOTICES },
	{ "socket-dir", required_argument, NULL, 'S' },
	{ "socket-group", required_argument, NULL, SOCKET_GROUP },
	{ "socket-mode", required_argument, NULL, SOCKET_MODE },
	{ "spdk-defaults", no_argument, NULL, SPDK_DEFAULTS },
	{ "state-dir", required_argument, NULL, STATE_DIR },
	{ "version", no_argument, NULL, 'v' },
};

static int parse_heap_size(const char *text, unsigned *mib, struct error *error)
{
	char *unit;
	uint64_t size = strtoull(text, &unit, 10);
	bool in_gib = !strcasecmp(unit, "G") || !strcasecmp(unit, "GB");
	bool in_mib = !*unit || !strcasecmp(unit, "M") || !strcasecmp(unit, "MB");

	if (!isdigit((unsigned char)*text) || !(in_gib || in_mib) ||
	    size > MAX_HEAP_MIB / (in_gib ? 1024 : 1))
		return fail(error, EINVAL, "-s takes a size such as 256, 256M or 1G, not '%s'.",
			    text);
	*mib = in_gib ? size * 1024 : size;
	return 0;
}

static int parse_poll_time(const char *text, unsigned *us, struct error *error)
{
	char *end;
	uint64_t value = strtoull(text, &end, 10);

	if (*end || value < 1 || value > MAX_POLL_US)
		return fail(error, EINVAL, "--poll-time takes 1 to %d microseconds, not '%s'.",
			    MAX_POLL_US, text);
	*us = value;
	return 0;
}

static int set_path(const char **path, struct error *error)
{
	if (!*optarg)
		return fail(error, EINVAL, "A path may not be empty.");
	if (*path)
		return fail(error, EINVAL, "'%s' and '%s' are given for one option. Keep one.",
			    *path, optarg);
	*path = optarg;
	return 0;
}

static int apply(int option, struct options *options, struct error *error)
{
	switch (option) {
	case 'm':
		return cpus_parse(optarg, &options->cpus, error);
	case 's':
		return parse_heap_size(optarg, &options->heap_mib, error);
	case 'L':
		return log_set_flag(optarg, true, error);
	case 'S':
		return set_path(&options->socket_dir, error);
	case 'r':
		return set_path(&options->rpc_socket, error);
	case 'c':
		return set_path(&options->config, error);
	case 'f':
		return set_path(&options->pid_file, error);
	case KEEP_CONFIG:
		return set_path(&options->kept_config, error);
	case CHECK_CONFIG:
		return set_path(&options->config_to_check, error);
	case STATE_DIR:
		return set_path(&options->state_dir, error);
	case HUGE_DIR:
		return set_path(&options->huge_dir, error);
	case SOCKET_GROUP:
		options->socket_group = optarg;
		return 0;
	case SOCKET_MODE:
		options->socket_mode = optarg;
		return 0;
	case NO_HUGE:
		options->no_huge = true;
		return 0;
	case POLL_TIME:
		return parse_poll_time(optarg, &options->poll_us, error);
	case ALWAYS_POLL:
		options->always_poll = true;
		return 0;
	case 'A':
	case 'B':
		return pci_filter_add(optarg, option == 'A', error);
	case 'u':
		pci_filter_block_all();
		return 0;
	case SPDK_DEFAULTS:
		spdk_use_defaults(NULL, true);
		return 0;
	case SILENCE_NOTICES:
		log_set_level(LOG_LEVEL_WARNING);
		return 0;
	case 'h':
		fputs(usage, stdout);
		exit(EXIT_SUCCESS);
	case 'v':
		puts(VERSION_TEXT);
		exit(EXIT_SUCCESS);
	default:
		return options_apply_spdks(option, error);
	}
}

void options_parse(int argc, char **argv, struct options *options)
{
	struct option *all = options_with_spdks(long_options, ARRAY_SIZE(long_options));
	struct error error;
	int option, rc = 0;

	*options = (struct options){ 0 };
	while (!rc && (option = getopt_long(argc, argv, SHORT_OPTIONS, all, NULL)) >= 0)
		rc = apply(option, options, &error);
	free(all);
	if (!rc && optind < argc)
		rc = fail(&error, EINVAL, "'%s' is not an option. Give a configuration with -c.",
			  argv[optind]);
	if (!rc && options->no_huge && options->huge_dir)
		rc = fail(&error, EINVAL, "--no-huge and --huge-dir contradict each other.");
	if (!rc)
		rc = socket_access_parse(options->socket_mode, options->socket_group,
					 &options->socket_access, &error);
	if (rc) {
		fprintf(stderr, "vscsid: %s\n", error.text);
		exit(EXIT_USAGE);
	}
	options_report_spdks();
	optind = 1; /* DPDK uses getopt too */
}
