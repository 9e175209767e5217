#include <ctype.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "options.h"
#include "vscsi/version.h"

#define EXIT_USAGE	  2
#define MAX_QUEUES	  254
#define MAX_SEGMENTS	  4096
#define MAX_PAGE_SEGMENTS 126 /* the most that Linux sends */
#define MAX_BUFFERS	  65536
#define MAX_SCATTER_BYTES (1024 * 1024 * MiB)
#define MAX_REQUEST_BYTES (32 * MiB)
#define MAX_LUN		  16383
#define MAX_REAL	  1e9
#define HELP_COLUMN	  28

const char *const completion_names[] = { "spin", "sleep", "poll" };

enum key {
	KEY_SOCKET = 1, /* what getopt calls an operand */
	KEY_AND = 256,
	KEY_BATCH,
	KEY_BUFFERS,
	KEY_COMPLETION,
	KEY_CPUS,
	KEY_DEVICE,
	KEY_DIRECT,
	KEY_DIRTY_LOG,
	KEY_FLUSHES,
	KEY_FUA,
	KEY_HUGE_PAGES,
	KEY_JSON,
	KEY_LUN,
	KEY_NO_EVENT_IDX,
	KEY_NO_INFLIGHT,
	KEY_PREFILL,
	KEY_PROTECTION,
	KEY_QUEUES,
	KEY_RATE,
	KEY_RECONNECT,
	KEY_SCATTER,
	KEY_SEED,
	KEY_SEGMENTS,
	KEY_SEQUENTIAL,
	KEY_SPAN,
	KEY_TARGETS,
	KEY_THREADS,
	KEY_TIMEOUT,
	KEY_UNMAPS,
	KEY_VERIFY,
	KEY_VERSION,
	KEY_WARMUP,
	KEY_WRITE_WITH,
};

/* A row with no name is a heading. */
static const struct flag {
	const char *name;
	int key;
	const char *value;
	const char *help;
} flags[] = {
	{ .help = "The load on each socket" },
	{ "depth", 'd', "N", "requests in flight on each queue; 0 only connects (32)" },
	{ "queues", KEY_QUEUES, "N", "request queues (1)" },
	{ "size", 's', "BYTES", "of a request; k, m, g and t are powers of 1024 (4k)" },
	{ "segments", KEY_SEGMENTS, "N",
	  "separate pieces of memory in a request (1; see --scatter)" },
	{ "buffers", KEY_BUFFERS, "N", "that each place in a queue uses in turn (1)" },
	{ "sequential", KEY_SEQUENTIAL, NULL, "go through the disks in order, not at random" },
	{ "span", KEY_SPAN, "BYTES", "use only so much of each disk" },
	{ "rate", KEY_RATE, "IOPS", "send no more than this" },
	{ "targets", KEY_TARGETS, "LIST", "SCSI targets, such as 0,4-7 (0)" },
	{ "lun", KEY_LUN, "N", "of each target (0)" },
	{ "flushes", KEY_FLUSHES, "PERCENT", "of the requests are flushes" },
	{ "verify", KEY_VERIFY, NULL, "check that reads return what was last written" },
	{ .help = "Writing, which destroys the disks' data" },
	{ "writes", 'w', "PERCENT", "of the requests are writes; what is left over reads" },
	{ "fua", KEY_FUA, "PERCENT", "of the writes force unit access" },
	{ "write-with", KEY_WRITE_WITH, "COMMAND", "write, same, zeroes, compare or copy (write)" },
	{ "unmaps", KEY_UNMAPS, "PERCENT", "of the requests are unmaps" },
	{ "prefill", KEY_PREFILL, NULL, "first write each disk through" },
	{ .help = "The VM on each socket" },
	{ "device", KEY_DEVICE, "scsi|blk", "the kind of device (detected)" },
	{ "direct", KEY_DIRECT, NULL, "use no indirect descriptors" },
	{ "no-event-idx", KEY_NO_EVENT_IDX, NULL, "decline EVENT_IDX" },
	{ "no-inflight", KEY_NO_INFLIGHT, NULL, "decline in-flight tracking" },
	{ "protection", KEY_PROTECTION, NULL, "send and receive T10 protection tuples" },
	{ "dirty-log", KEY_DIRTY_LOG, NULL, "have written pages logged, as in a migration" },
	{ "huge-pages", KEY_HUGE_PAGES, NULL, "put guest memory on hugepages" },
	{ .help = "The whole run" },
	{ "and", KEY_AND, NULL, "begin another job, with its own sockets, load and VM" },
	{ "time", 't', "SECONDS", "to measure for; 0 waits for SIGINT or SIGTERM (5)" },
	{ "warmup", KEY_WARMUP, "SECONDS", "to run for before that (0.2)" },
	{ "completion", KEY_COMPLETION, "MODE", "spin, sleep, or poll with no interrupts (spin)" },
	{ "batch", KEY_BATCH, "N", "publish up to so many requests at once; Linux has 1 (8)" },
	{ "scatter", KEY_SCATTER, "BYTES",
	  "spread the VMs' requests, page by page, over so much memory" },
	{ "threads", KEY_THREADS, "N", "to share the queues among (one for each of --cpus)" },
	{ "cpus", KEY_CPUS, "LIST", "cores to pin the threads to" },
	{ "reconnect", KEY_RECONNECT, NULL, "carry on when a back end restarts" },
	{ "timeout", KEY_TIMEOUT, "SECONDS", "fail if a queue is stuck for so long (30)" },
	{ "seed", KEY_SEED, "N", "for the random choices (1)" },
	{ "json", KEY_JSON, NULL, "report in JSON" },
	{ "help", 'h', NULL, "show this text" },
	{ "version", KEY_VERSION, NULL, "show the version" },
};

static void print_help(void)
{
	puts("Usage: vscsi-perf [OPTION]... SOCKET... [--and [OPTION]... SOCKET...]...\n"
	     "Plays a VM on each vhost-user-scsi or vhost-user-blk SOCKET, and measures its I/O.\n"
	     "Example: vscsi-perf --depth 32 --cpus 1 ./vhost.0");
	for (const struct flag *flag = flags; flag < flags + ARRAY_SIZE(flags); flag++) {
		int width;

		if (!flag->name) {
			printf("\n%s:\n", flag->help);
			continue;
		}
		width = flag->key < KEY_AND ? printf("  -%c, ", flag->key) : printf("      ");
		width += printf("--%s %s", flag->name, flag->value ? flag->value : "");
		printf("%*s%s\n", HELP_COLUMN - width, "", flag->help);
	}
}

static _Noreturn PRINTF_LIKE(1, 2) void refuse(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	fputs("vscsi-perf: ", stderr);
	vfprintf(stderr, format, arguments);
	fputs("; see --help\n", stderr);
	va_end(arguments);
	exit(EXIT_USAGE);
}

/* ---- Values. Each reads getopt's `optarg`. ---- */

static const char *name_of(int key)
{
	const struct flag *flag = flags;

	while (flag->key != key)
		flag++;
	return flag->name;
}

static bool scan_number(const char **text, uint64_t *number)
{
	if (!isdigit((unsigned char)**text))
		return false;
	errno = 0;
	*number = strtoull(*text, (char **)text, 10);
	return !errno;
}

static uint64_t parse_number(int key, uint64_t least, uint64_t most)
{
	const char *text = optarg;
	uint64_t number;

	if (!scan_number(&text, &number) || *text || number < least || number > most)
		refuse("--%s takes a whole number from %lu to %lu, not '%s'", name_of(key), least,
		       most, optarg);
	return number;
}

static uint64_t parse_bytes(int key)
{
	static const char units[] = "kmgt";
	const char *text = optarg, *unit;
	uint64_t number;

	if (scan_number(&text, &number) && number) {
		if (!*text)
			return number;
		unit = strchr(units, tolower((unsigned char)*text));
		if (unit && !text[1] &&
		    !__builtin_mul_overflow(number, KiB << 10 * (unit - units), &number))
			return number;
	}
	refuse("--%s takes a size such as 512, 4k or 1m, not '%s'", name_of(key), optarg);
}

static double parse_real(int key, double least)
{
	char *end;
	double number = strtod(optarg, &end);

	if (end == optarg || *end || !(number >= least && number <= MAX_REAL))
		refuse("--%s takes a number from %g to %g, not '%s'", name_of(key), least, MAX_REAL,
		       optarg);
	return number;
}

static void parse_list(int key, unsigned limit, cpu_set_t *members)
{
	const char *text = optarg;
	uint64_t first, last;

	CPU_ZERO(members);
	while (scan_number(&text, &first)) {
		last = first;
		if (*text == '-' && (text++, !scan_number(&text, &last)))
			break;
		if (last < first || last >= limit)
			break;
		for (; first <= last; first++)
			CPU_SET(first, members);
		if (!*text)
			return;
		if (*text++ != ',')
			break;
	}
	refuse("--%s takes numbers below %u, listed as in 0,4-7, not '%s'", name_of(key), limit,
	       optarg);
}

static void parse_targets(struct job *job)
{
	cpu_set_t members;

	parse_list(KEY_TARGETS, MAX_TARGETS, &members);
	job->target_count = 0;
	for (unsigned target = 0; target < MAX_TARGETS; target++)
		if (CPU_ISSET(target, &members))
			job->targets[job->target_count++] = target;
}

static enum completion parse_completion(void)
{
	for (enum completion mode = COMPLETION_SPIN; mode <= COMPLETION_POLL; mode++)
		if (!strcmp(optarg, completion_names[mode]))
			return mode;
	refuse("--completion takes spin, sleep or poll, not '%s'", optarg);
}

static enum frontend_device parse_device(void)
{
	if (!strcmp(optarg, "scsi"))
		return FRONTEND_SCSI;
	if (!strcmp(optarg, "blk"))
		return FRONTEND_BLK;
	refuse("--device takes scsi or blk, not '%s'", optarg);
}

static enum frontend_op parse_write_op(void)
{
	static const char *const names[FRONTEND_OP_COUNT] = {
		[FRONTEND_WRITE] = "write",	    [FRONTEND_WRITE_SAME] = "same",
		[FRONTEND_WRITE_ZEROES] = "zeroes", [FRONTEND_COMPARE_AND_WRITE] = "compare",
		[FRONTEND_COPY] = "copy",
	};

	for (enum frontend_op op = 0; op < FRONTEND_OP_COUNT; op++)
		if (names[op] && !strcmp(optarg, names[op]))
			return op;
	refuse("--write-with takes write, same, zeroes, compare or copy, not '%s'", optarg);
}

/* ---- Options ---- */

static bool apply_to_vm(struct frontend_config *config, int key)
{
	switch (key) {
	case 'd':
		config->depth = parse_number(key, 0, FRONTEND_MAX_RING_SIZE);
		break;
	case KEY_QUEUES:
		config->queues = parse_number(key, 1, MAX_QUEUES);
		break;
	case 's':
		config->request_bytes = MIN(parse_bytes(key), UINT32_MAX);
		break;
	case KEY_SEGMENTS:
		config->segments = parse_number(key, 1, MAX_SEGMENTS);
		break;
	case KEY_BUFFERS:
		config->spare_buffers = parse_number(key, 1, MAX_BUFFERS) - 1;
		break;
	case KEY_DEVICE:
		config->device = parse_device();
		break;
	case KEY_DIRECT:
		config->indirect = false;
		break;
	case KEY_NO_EVENT_IDX:
		config->event_idx = false;
		break;
	case KEY_NO_INFLIGHT:
		config->inflight = false;
		break;
	case KEY_PROTECTION:
		config->protection = true;
		break;
	case KEY_DIRTY_LOG:
		config->dirty_log = true;
		break;
	case KEY_HUGE_PAGES:
		config->huge_pages = true;
		break;
	default:
		return false;
	}
	return true;
}

static bool apply_to_job(struct job *job, int key)
{
	switch (key) {
	case KEY_SOCKET:
		job->sockets[job->socket_count++] = optarg;
		break;
	case KEY_SEQUENTIAL:
		job->sequential = true;
		break;
	case KEY_SPAN:
		job->span_bytes = parse_bytes(key);
		break;
	case KEY_RATE:
		job->rate_iops = parse_real(key, 0.001);
		break;
	case KEY_TARGETS:
		parse_targets(job);
		break;
	case KEY_LUN:
		job->lun = parse_number(key, 0, MAX_LUN);
		break;
	case KEY_FLUSHES:
		job->flush_percent = parse_number(key, 0, 100);
		break;
	case 'w':
		job->write_percent = parse_number(key, 0, 100);
		break;
	case KEY_FUA:
		job->fua_percent = parse_number(key, 0, 100);
		break;
	case KEY_WRITE_WITH:
		job->write_op = parse_write_op();
		break;
	case KEY_UNMAPS:
		job->unmap_percent = parse_number(key, 0, 100);
		break;
	case KEY_PREFILL:
		job->prefill = true;
		break;
	case KEY_VERIFY:
		job->verify = true;
		break;
	default:
		return apply_to_vm(&job->config, key);
	}
	return true;
}

static void begin_job(struct options *options)
{
	struct job *job = &options->jobs[options->job_count++];

	*job = (struct job){
		.config = { .queues = 1,
			    .depth = 32,
			    .request_bytes = 4 * KiB,
			    .indirect = true,
			    .event_idx = true,
			    .inflight = true },
		.target_count = 1,
		.write_op = FRONTEND_WRITE,
		.sockets = job == options->jobs ? options->sockets
						: job[-1].sockets + job[-1].socket_count,
	};
}

static void apply_to_run(struct options *options, int key)
{
	switch (key) {
	case KEY_AND:
		begin_job(options);
		break;
	case 't':
		options->measure_s = parse_real(key, 0);
		break;
	case KEY_WARMUP:
		options->warmup_s = parse_real(key, 0);
		break;
	case KEY_TIMEOUT:
		options->timeout_s = parse_real(key, 0.001);
		break;
	case KEY_COMPLETION:
		options->completion = parse_completion();
		break;
	case KEY_BATCH:
		options->batch = parse_number(key, 1, FRONTEND_MAX_RING_SIZE);
		break;
	case KEY_SCATTER:
		options->scatter_bytes = parse_bytes(key);
		if (options->scatter_bytes > MAX_SCATTER_BYTES)
			refuse("--scatter can be at most 1t");
		break;
	case KEY_THREADS:
		options->threads = parse_number(key, 1, CPU_SETSIZE);
		break;
	case KEY_CPUS:
		parse_list(key, CPU_SETSIZE, &options->cpus);
		break;
	case KEY_RECONNECT:
		options->reconnect = true;
		break;
	case KEY_SEED:
		options->seed = parse_number(key, 0, UINT64_MAX);
		break;
	case KEY_JSON:
		options->json = true;
		break;
	case 'h':
		print_help();
		exit(EXIT_SUCCESS);
	case KEY_VERSION:
		printf("vscsi-perf %d.%d.%d\n", VSCSI_VERSION_MAJOR, VSCSI_VERSION_MINOR,
		       VSCSI_VERSION_PATCH);
		exit(EXIT_SUCCESS);
	default:
		exit(EXIT_USAGE); /* getopt has said why */
	}
}

static void check_other_write_op(const struct job *job)
{
	if (!job->write_percent)
		refuse("--write-with needs --writes");
	if (job->verify || job->fua_percent || job->config.protection || job->config.segments > 1)
		refuse("--verify, --fua, --protection and --segments need plain writes");
	if (job->write_op == FRONTEND_COMPARE_AND_WRITE && job->prefill)
		refuse("--write-with compare needs a disk of zeroes, so drop --prefill");
}

/* One for each page, or for each run of pages if those would be too many. */
static unsigned scattered_segments(const struct job *job)
{
	unsigned pages = job->config.request_bytes / PAGE_BYTES;
	unsigned count = MIN(pages, MAX_PAGE_SEGMENTS);

	if (job->config.request_bytes % PAGE_BYTES || job->write_op != FRONTEND_WRITE)
		return 1;
	while (pages % count)
		count--;
	return count;
}

static unsigned count_loaded_vms(const struct options *options)
{
	unsigned count = 0;

	for (unsigned i = 0; i < options->job_count; i++)
		count += options->jobs[i].config.depth ? options->jobs[i].socket_count : 0;
	return count;
}

static void finish_job(struct job *job, const struct options *options)
{
	struct frontend_config *config = &job->config;

	if (!job->socket_count)
		refuse("name a controller's socket%s",
		       options->job_count > 1 ? " in each job" : "");
	if (config->request_bytes > MAX_REQUEST_BYTES)
		refuse("--size can be at most %lum", MAX_REQUEST_BYTES / MiB);
	if (config->depth && options->scatter_bytes)
		config->scatter_bytes =
			MAX(options->scatter_bytes / MAX(count_loaded_vms(options), 1), 1);
	if (!config->segments)
		config->segments = config->scatter_bytes ? scattered_segments(job) : 1;
	if (config->spare_buffers && config->protection)
		refuse("--protection needs one buffer for each request, so drop --buffers");
	if (config->request_bytes % (config->segments * FRONTEND_SECTOR_BYTES))
		refuse("--size must be a multiple of %d bytes for each segment",
		       FRONTEND_SECTOR_BYTES);
	if (job->write_percent + job->flush_percent + job->unmap_percent > 100)
		refuse("--writes, --flushes and --unmaps add up to over 100 percent");
	if (job->fua_percent && !job->write_percent)
		refuse("--fua needs --writes");
	if (job->write_op != FRONTEND_WRITE)
		check_other_write_op(job);
	if (!config->depth && (job->prefill || job->verify))
		refuse("--prefill and --verify need a depth of at least 1");
	job->batch = options->batch;
	config->polling = options->completion == COMPLETION_POLL;
	config->timeout_ms = MIN(options->timeout_s * 1000, UINT32_MAX);
}

void options_parse(struct options *options, int argc, char **argv)
{
	struct option long_options[ARRAY_SIZE(flags)] = { 0 }, *next = long_options;
	int key;

	for (const struct flag *flag = flags; flag < flags + ARRAY_SIZE(flags); flag++)
		if (flag->name)
			*next++ = (struct option){ flag->name, !!flag->value, NULL, flag->key };
	*options = (struct options){
		.measure_s = 5, .warmup_s = 0.2, .timeout_s = 30, .seed = 1, .batch = 8
	};
	options->jobs = xalloc(argc * sizeof(*options->jobs));
	options->sockets = xalloc(argc * sizeof(*options->sockets));

	begin_job(options);
	while ((key = getopt_long(argc, argv, "-d:s:w:t:h", long_options, NULL)) != -1)
		if (!apply_to_job(&options->jobs[options->job_count - 1], key))
			apply_to_run(options, key);
	/* Whatever follows "--" is a socket. */
	while ((optarg = argv[optind++]))
		apply_to_job(&options->jobs[options->job_count - 1], KEY_SOCKET);

	for (unsigned i = 0; i < options->job_count; i++) {
		finish_job(&options->jobs[i], options);
		options->socket_count += options->jobs[i].socket_count;
	}
	if (!options->threads)
		options->threads = MAX(CPU_COUNT(&options->cpus), 1);
}

void options_free(struct options *options)
{
	free(options->jobs);
	free(options->sockets);
}
