/* Linked into the daemon in place of VFIO: any address is a strict model of a drive. */
#include <signal.h>
#include <stdlib.h>

#include "support/nvme_model.h"

static struct nvme_model *model;

/* On SIGUSR2. */
static void lose_next_admin_command(int unused)
{
	model->faults.admin_losses = 1;
}

/* $MODEL_NSIDS has a digit for each. */
static void add_namespaces(struct model_config *config)
{
	const char *ids = getenv("MODEL_NSIDS") ?: "1";

	for (unsigned i = 0; i < MODEL_NAMESPACES && ids[i]; i++)
		config->namespaces[i] = (struct model_namespace){ .id = ids[i] - '0',
								  .nblocks = MODEL_DATA_BYTES / 512,
								  .block_shift = 9 };
}

struct nvme_function *nvme_vfio_open(const char *address, struct error *error)
{
	struct model_config config = {
		.queue_entries = 64,
		.queues = 2,
		.transfer_shift = 5,
		.optional_commands = true,
		.write_cache = true,
		.reorders = true,
	};

	add_namespaces(&config);
	model = nvme_model_create(&config);
	signal(SIGUSR2, lose_next_admin_command);
	return nvme_model_open(model->address, error);
}

__attribute__((destructor)) static void fail_on_violations(void)
{
	if (model && model->counts.violations)
		abort();
}
