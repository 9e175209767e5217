/* The results, as text or JSON. */
#include <json-c/json.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "run.h"

static const struct {
	const char *name;
	double percent;
} percentiles[] = {
	{ "p50", 50 }, { "p90", 90 }, { "p99", 99 }, { "p99.9", 99.9 }, { "p99.99", 99.99 },
};

static void add_vm(struct stats *sum, const struct vm *vm)
{
	for (unsigned i = 0; i < vm->stream_count; i++)
		stats_add(sum, vm->streams[i].measured);
}

static const struct stats *stats_of(const struct vm *vm, struct stats *space)
{
	memset(space, 0, sizeof(*space));
	add_vm(space, vm);
	return space;
}

static double per_request(const struct stats *stats, uint64_t amount)
{
	return (double)amount / MAX(stats_requests(stats), 1);
}

static double percentile_us(const struct stats *stats, double percent)
{
	return (double)stats_percentile_ns(stats, percent) / NS_PER_US;
}

static double busiest_share(const struct run *run)
{
	double share = 0;

	for (unsigned i = 0; i < run->worker_count; i++)
		share = MAX(share, run->workers[i].busy_share);
	return share;
}

/* ---- JSON ---- */

static void put_count(json_object *object, const char *key, uint64_t count)
{
	json_object_object_add(object, key, json_object_new_uint64(count));
}

static void put_real(json_object *object, const char *key, double value)
{
	json_object_object_add(object, key, json_object_new_double(value));
}

static void put_text(json_object *object, const char *key, const char *text)
{
	json_object_object_add(object, key, json_object_new_string(text));
}

static void put_flag(json_object *object, const char *key, bool flag)
{
	json_object_object_add(object, key, json_object_new_boolean(flag));
}

static json_object *with_stats(json_object *object, const struct stats *stats)
{
	static const char *const op_keys[FRONTEND_OP_COUNT] = {
		"reads",       "writes",       "fua_writes", "flushes", "unmaps",
		"write_sames", "write_zeroes", "compares",   "copies",
	};
	json_object *latency = json_object_new_object();

	put_real(object, "iops", stats->iops);
	put_real(object, "mib_per_s", stats->bytes_per_s / MiB);
	put_real(latency, "mean", per_request(stats, stats->total_ns) / NS_PER_US);
	for (unsigned i = 0; i < ARRAY_SIZE(percentiles); i++)
		put_real(latency, percentiles[i].name,
			 percentile_us(stats, percentiles[i].percent));
	put_real(latency, "max", (double)stats->max_ns / NS_PER_US);
	json_object_object_add(object, "latency_us", latency);
	put_real(object, "interrupts_per_io", per_request(stats, stats->interrupts));
	put_real(object, "kicks_per_io", per_request(stats, stats->kicks));
	put_count(object, "requests", stats_requests(stats));
	for (unsigned op = 0; op < FRONTEND_OP_COUNT; op++)
		put_count(object, op_keys[op], stats->requests[op]);
	put_count(object, "verified_reads", stats->verified);
	put_count(object, "retries", stats->retries);
	put_count(object, "interrupts", stats->interrupts);
	put_count(object, "kicks", stats->kicks);
	return object;
}

static json_object *describe(const struct vm *vm)
{
	const struct frontend_config *config = frontend_config(vm->frontend);
	json_object *object = json_object_new_object();

	put_text(object, "socket", vm->socket_path);
	put_text(object, "device", config->device == FRONTEND_BLK ? "blk" : "scsi");
	put_flag(object, "indirect", config->indirect);
	put_flag(object, "event_idx", config->event_idx);
	put_flag(object, "inflight", config->inflight);
	put_count(object, "reconnects", vm->reconnects);
	return object;
}

static void print_json(const struct run *run, const struct stats *total, struct stats *space)
{
	json_object *report = json_object_new_object(), *sockets = json_object_new_array();

	put_real(report, "seconds", run->measured_s);
	put_text(report, "completion", completion_names[run->options->completion]);
	put_real(report, "busiest_thread_share", busiest_share(run));
	json_object_object_add(report, "total", with_stats(json_object_new_object(), total));
	for (const struct vm *vm = run->vms; vm < run->vms + run->options->socket_count; vm++)
		json_object_array_add(sockets, with_stats(describe(vm), stats_of(vm, space)));
	json_object_object_add(report, "sockets", sockets);
	json_c_set_serialization_double_format("%.9g", JSON_C_OPTION_THREAD);
	fprintf(run->report, "%s\n",
		json_object_to_json_string_ext(report, JSON_C_TO_STRING_PRETTY |
							       JSON_C_TO_STRING_SPACED |
							       JSON_C_TO_STRING_NOSLASHESCAPE));
	json_object_put(report);
}

/* ---- Text ---- */

static void print_sockets(const struct run *run, struct stats *space)
{
	fprintf(run->report, "%12s %10s %10s %10s  %s\n", "IOPS", "MiB/s", "p50 us", "p99 us",
		"socket");
	for (const struct vm *vm = run->vms; vm < run->vms + run->options->socket_count; vm++) {
		const struct stats *stats = stats_of(vm, space);

		fprintf(run->report, "%12.0f %10.1f %10.2f %10.2f  %s\n", stats->iops,
			stats->bytes_per_s / MiB, percentile_us(stats, 50),
			percentile_us(stats, 99), vm->socket_path);
	}
	fputc('\n', run->report);
}

static void print_text(const struct run *run, const struct stats *total, struct stats *space)
{
	unsigned reconnects = 0;

	if (run->options->socket_count > 1)
		print_sockets(run, space);
	fprintf(run->report, "IOPS          %.0f\n", total->iops);
	fprintf(run->report, "bandwidth     %.1f MiB/s\n", total->bytes_per_s / MiB);
	fprintf(run->report, "latency, us   mean %.2f",
		per_request(total, total->total_ns) / NS_PER_US);
	for (unsigned i = 0; i < ARRAY_SIZE(percentiles); i++)
		fprintf(run->report, ", %s %.2f", percentiles[i].name,
			percentile_us(total, percentiles[i].percent));
	fprintf(run->report, ", max %.2f\n", (double)total->max_ns / NS_PER_US);
	fprintf(run->report, "per I/O       %.4f interrupts, %.4f kicks\n",
		per_request(total, total->interrupts), per_request(total, total->kicks));
	fprintf(run->report, "requests      %lu in %.2f s, %lu verified, %lu retried\n",
		stats_requests(total), run->measured_s, total->verified, total->retries);
	fprintf(run->report, "own load      %.0f%% on the busiest thread\n",
		100 * busiest_share(run));
	for (unsigned i = 0; i < run->options->socket_count; i++)
		reconnects += run->vms[i].reconnects;
	if (run->options->reconnect)
		fprintf(run->report, "reconnects    %u\n", reconnects);
}

void report_print(const struct run *run)
{
	struct stats *total = xalloc(sizeof(*total)), *space = xalloc(sizeof(*space));

	for (unsigned i = 0; i < run->options->socket_count; i++)
		add_vm(total, &run->vms[i]);
	if (run->options->json)
		print_json(run, total, space);
	else
		print_text(run, total, space);
	free(total);
	free(space);
}
