/* The model's admin commands. */
#include <string.h>

#include "nvme_model.h"

#define INVALID_FIELD 0x4002
#define ABORTED	      0x0007

static void put(uint8_t *page, size_t offset, uint64_t value, size_t bytes)
{
	memcpy(page + offset, &value, bytes);
}

static void identify_controller(const struct nvme_model *model, uint8_t *page)
{
	const struct model_config *config = &model->config;

	memset(page + 4, ' ', 68);
	memcpy(page + 4, "SERIAL", 6);
	page[10] = model->address[0];
	memcpy(page + 24, "Strict model", 12);
	memcpy(page + 64, "1.0", 3);
	page[77] = config->transfer_shift;
	put(page, 92, config->version_1_0 ? 0 : 0x100, 4);
	put(page, 512, 0x4466, 2);
	put(page, 516, config->version_1_0 ? 8 : 100000, 4);
	page[520] = config->optional_commands ? 0x0c : 0;
	page[525] = config->write_cache;
	put(page, 528, (config->atomic_blocks ?: 1) - 1, 2);
	page[536] = config->sgl;
	page[3072 + 3] = 5; /* a stripe of 128 KiB, to those who know the vendor */
}

static void identify_namespace(const struct model_namespace *ns, uint8_t *page)
{
	const unsigned format = 17; /* one that needs the high bits of the index */

	put(page, 0, ns->nblocks, 8);
	page[24] = (ns->atomic_blocks ? 0x02 : 0) | (ns->write_granularity_blocks ? 0x10 : 0);
	page[25] = format;
	page[26] = 0x21 | ns->interleaved << 4;
	page[29] = ns->pi_type;
	page[33] = ns->deallocates_to_ones ? 0x0a : 0x09;
	put(page, 36, ns->atomic_blocks - 1, 2);
	put(page, 46, ns->boundary_blocks, 2);
	put(page, 64, ns->write_granularity_blocks - 1, 2);
	put(page, 68, ns->write_granularity_blocks - 1, 2);
	memcpy(page + 104, ns->nguid, 16);
	memcpy(page + 120, ns->eui64, 8);
	put(page, 128 + 4 * format, ns->metadata_bytes | ns->block_shift << 16, 4);
}

static void describe_namespace(const struct model_namespace *ns, uint8_t *page)
{
	memcpy(page, (uint8_t[]){ 4, 1, 0, 0, ns->command_set, 3, 16, 0, 0 }, 9);
	memcpy(page + 9, ns->uuid, 16);
}

static uint16_t identify(struct nvme_model *model, const uint32_t *dword, uint8_t *page)
{
	const struct model_config *config = &model->config;
	unsigned what = dword[10], listed = 0;

	if (!model_require(model, what <= 1 || !config->version_1_0) ||
	    !model_require(model, what != 3 || !config->no_descriptor_list))
		return INVALID_FIELD;
	if (what < ARRAY_SIZE(model->faults.identify_failures) &&
	    model->faults.identify_failures[what]) {
		model->faults.identify_failures[what]--;
		return model->faults.failure_status;
	}
	if (what == 1)
		identify_controller(model, page);
	if (what == 6 && !config->zeroes_shift)
		return INVALID_FIELD;
	if (what == 6) {
		page[1] = config->zeroes_shift;
		put(page, 4, config->deallocate_blocks, 4);
	}
	for (const struct model_namespace *ns = config->namespaces;
	     ns < config->namespaces + MODEL_NAMESPACES; ns++) {
		if (what == 0 && ns->id == dword[1])
			identify_namespace(ns, page);
		if (what == 2 && ns->id > dword[1])
			put(page, 4 * listed++, ns->id, 4);
		if (what == 3 && ns->id == dword[1])
			describe_namespace(ns, page);
	}
	model_transfer(model, dword, page, 4096, true);
	return 0;
}

static void get_log(struct nvme_model *model, const uint32_t *dword, uint8_t *page)
{
	uint8_t log = dword[10];

	if (log == 2) {
		put(page, 1, 310, 2); /* kelvin */
		put(page, 5, 7, 1);   /* percent worn */
		put(page, 112, model->power_cycles, 8);
	}
	if (log == model->unread_log && !(dword[10] & 0x8000))
		model->unread_log = 0;
	if (model_require(model, dword[10] >> 16 < 1024))
		model_transfer(model, dword, page, ((dword[10] >> 16) + 1) * 4, true);
	model->counts.logs_read++;
}

static uint32_t set_feature(struct nvme_model *model, const uint32_t *dword)
{
	if (dword[10] == 0x0b) {
		model_require(model, !(dword[11] & 0x100) || !model->config.version_1_0);
		model->wanted_events = dword[11];
		return 0;
	}
	model_require(model, dword[10] == 0x07 && !model->cq[1].entries);
	model->granted_queues = model->config.queues;
	/* It has submission queues to spare. */
	return (model->granted_queues - 1) << 16 | (model->granted_queues + 2);
}

static bool is_blank(const uint8_t *memory, size_t bytes)
{
	return memory && !memory[0] && !memcmp(memory, memory + 1, bytes - 1);
}

static void create_queue(struct nvme_model *model, const uint32_t *dword, bool submits)
{
	struct model_ring ring = { .iova = model_qword(&dword[6]),
				   .entries = (dword[10] >> 16) + 1,
				   .phase = true };
	size_t bytes = ring.entries * (submits ? 64 : 16);
	uint16_t id = dword[10];
	uint32_t priority = model->config.wants_medium_priority ? 4 : 0;

	if (!model_require(model, id >= 1 && id <= model->granted_queues))
		return;
	model_require(model, ring.entries >= 2 && ring.entries <= model->config.queue_entries);
	model_require(model, ring.iova % 4096 == 0);
	model_require(model, is_blank(model_reach(model, ring.iova, bytes), bytes));
	/* Contiguous, with no interrupts. */
	model_require(model, dword[11] == (submits ? id << 16 | priority | 1U : 1U));
	model_require(model, !model->sq[id].entries && !!model->cq[id].entries == submits);
	*(submits ? &model->sq[id] : &model->cq[id]) = ring;
}

static void delete_queue(struct nvme_model *model, uint16_t id, bool submits)
{
	if (!model_require(model, id >= 1 && id <= model->granted_queues))
		return;
	model_require(model, model->cq[id].entries && !!model->sq[id].entries == submits);
	(submits ? model->sq : model->cq)[id].entries = 0;
}

/* Returns 0 if the command was aborted. */
static uint32_t abort_command(struct nvme_model *model, uint16_t queue, uint16_t id)
{
	model->counts.aborts++;
	for (unsigned i = 0; i < model->pending_count && model->faults.honours_aborts; i++) {
		if (model->pending[i].queue != queue || model->pending[i].dword[0] >> 16 != id)
			continue;
		model->pending[i] = model->pending[--model->pending_count];
		model_post(model, queue, id, ABORTED, 0);
		return 0;
	}
	return 1;
}

void model_execute_admin(struct nvme_model *model, const uint32_t *dword)
{
	uint8_t opcode = dword[0], page[4096] = { 0 };
	uint16_t status = 0;
	uint32_t result = 0;

	model_require(model, !(dword[0] & 0xc000));
	switch (opcode) {
	case 0x00:
	case 0x04:
		delete_queue(model, dword[10], opcode == 0x00);
		break;
	case 0x01:
	case 0x05:
		create_queue(model, dword, opcode == 0x01);
		break;
	case 0x02:
		get_log(model, dword, page);
		break;
	case 0x06:
		status = identify(model, dword, page);
		break;
	case 0x08:
		result = abort_command(model, dword[10], dword[10] >> 16);
		break;
	case 0x09:
		result = set_feature(model, dword);
		break;
	case 0x0c:
		model_require(model, model->event_command_id < 0);
		model->event_command_id = dword[0] >> 16;
		return;
	default:
		model_check(model, false, "an admin opcode that it has");
	}
	model_post(model, 0, dword[0] >> 16, status, result);
}
