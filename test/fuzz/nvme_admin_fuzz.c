/*
 * A controller's identify data and logs as input. Most of their bytes are reserved, so each answer
 * is a count, and then that many offsets of two bytes with a value for each.
 */
#include <sanitizer/asan_interface.h>
#include <stdlib.h>
#include <string.h>

#include "nvme/controller.h"
#include "support/unit.h"

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes);

static const uint8_t *next, *end;

static void require(bool condition)
{
	if (!condition)
		abort();
}

static uint8_t take(void)
{
	return next < end ? *next++ : 0;
}

/* ASan guards the end of each answer. */
static void issue(struct nvme_controller *controller, struct nvme_command command, uint32_t bytes)
{
	uint8_t *answer = controller->admin.buffer;

	require(bytes <= NVME_FABRIC_ADMIN_BYTES);
	ASAN_POISON_MEMORY_REGION(answer, NVME_FABRIC_ADMIN_BYTES);
	ASAN_UNPOISON_MEMORY_REGION(answer, bytes);
	memset(answer, 0, bytes);
	controller->admin.broken = next == end;
	for (unsigned count = take(); count--;) {
		unsigned low = take(), offset = take() << 8 | low;

		answer[offset % bytes] = take();
	}
	nvme_admin_take(&controller->admin, &(struct nvme_completion){ .id = command.id });
}

static void await_answer(struct nvme_controller *controller)
{
}

static const struct nvme_transport transport = {
	.noun = "target",
	.is_fabric = true,
	.issue = issue,
	.await_answer = await_answer,
};

static void check_namespaces(struct nvme_controller *controller)
{
	for (struct nvme_namespace *ns = NULL; (ns = nvme_next_namespace(controller, ns));)
		if (ns->nblocks && !ns->refusal.text[0])
			require(ns->format.block_shift >= 9 && ns->format.block_shift <= 12 &&
				ns->nblocks <= (uint64_t)INT64_MAX >> ns->format.block_shift &&
				ns->atomic_blocks && ns->physical_blocks);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	unit_start_reactors();
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes)
{
	static alignas(PAGE_BYTES) uint8_t buffer[NVME_FABRIC_ADMIN_BYTES];
	static struct nvme_queue queue;
	struct nvme_controller controller = {
		.info = { .version = 0x10400,
			  .queue_count = 1,
			  .max_transfer_bytes = 8 * KiB,
			  .reports_ana = true },
		.identity = { .nanagrpid = 4, .nn = 4 },
		.admin.buffer = buffer,
		.queues = &(struct nvme_queue *){ &queue },
	};
	struct nvme_discovery_entry *entries;
	struct error error;

	next = input;
	end = input + bytes;
	nvme_controller_init(&controller, &transport, &(struct nvme_controller_config){ 0 });
	control_lock();
	while (next < end) {
		uint8_t choice = take() % 3;

		if (choice == 0)
			nvme_scan_namespaces(&controller, &error);
		else if (choice == 1)
			nvme_read_ana_log(&controller, &error);
		else if (nvme_read_discovery_log(&controller, &entries, &error) >= 0)
			free(entries);
		check_namespaces(&controller);
	}
	control_unlock();
	nvme_free_namespaces(&controller);
	return 0;
}
