/* A run from beginning to end. */
#include "run.h"

#include <stdlib.h>
#include <sys/resource.h>

static int open_vms(struct run *run, struct error *error)
{
	const struct options *options = run->options;
	struct vm *vm = run->vms;
	struct error cause;

	for (const struct job *job = options->jobs; job < options->jobs + options->job_count;
	     job++) {
		for (unsigned i = 0; i < job->socket_count; i++, vm++) {
			vm->job = job;
			vm->socket_path = job->sockets[i];
			if (vm_open(vm, scramble(scramble(options->seed) + (vm - run->vms)),
				    &cause))
				return vm_blame(vm, &cause, error);
		}
	}
	return 0;
}

bool run_and_report(struct run *run)
{
	unsigned vm_count = run->options->socket_count;
	struct error error;
	int result;

	raise_limit(RLIMIT_NOFILE); /* each VM takes about a dozen */
	run->vms = xalloc(vm_count * sizeof(*run->vms));
	result = open_vms(run, &error) ?: run_execute(run, &error);
	if (!result) {
		report_print(run);
		if (fflush(run->report))
			result = fail(&error, EIO, "cannot write the report: %m");
	}
	if (result)
		fprintf(run->messages, "vscsi-perf: %s\n", error.text);

	workers_free(run);
	for (unsigned i = 0; i < vm_count; i++)
		vm_close(&run->vms[i]);
	free(run->vms);
	return !result;
}
