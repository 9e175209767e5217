/* The model's data transfers and I/O commands. */
#include <endian.h>
#include <isa-l/crc.h>
#include <string.h>

#include "nvme_model.h"

#define INVALID_FIELD	  0x4002
#define INVALID_NAMESPACE 0x400b
#define GUARD_ERROR	  0x0282
#define REF_TAG_ERROR	  0x0284

/* In dword 12. */
#define FUA		(1U << 30)
#define MAKE_TUPLES	(1U << 29)
#define CHECK_GUARD	(1U << 28)
#define CHECK_REF_TAG	(1U << 26)
#define DEALLOCATE	(1U << 25)
#define PROTECTION_BITS (15U << 26)

/* ---- Transfers ---- */

struct transfer {
	struct nvme_model *model;
	uint8_t *data;
	size_t left;
	bool to_host;
};

static bool move(struct transfer *transfer, uint64_t iova, size_t bytes)
{
	void *host = model_reach(transfer->model, iova, bytes);

	if (!host || !model_require(transfer->model, bytes <= transfer->left))
		return false;
	memcpy(transfer->to_host ? host : transfer->data, transfer->to_host ? transfer->data : host,
	       bytes);
	transfer->data += bytes;
	transfer->left -= bytes;
	return true;
}

static bool move_page(struct transfer *transfer, uint64_t page)
{
	return model_require(transfer->model, page % 4096 == 0) &&
	       move(transfer, page, MIN(transfer->left, 4096));
}

static bool move_by_prps(struct transfer *transfer, uint64_t first, uint64_t second)
{
	struct nvme_model *model = transfer->model;

	if (!model_require(model, first % 4 == 0) ||
	    !move(transfer, first, MIN(transfer->left, 4096 - first % 4096)))
		return false;
	if (transfer->left == 0)
		return model_require(model, second == 0);
	if (transfer->left <= 4096)
		return move_page(transfer, second);
	for (uint64_t at = second; transfer->left;) {
		const uint64_t *entry = model_reach(model, at, 8);

		if (!entry || !model_require(model, at % 8 == 0))
			return false;
		at += 8;
		if (at % 4096 == 0 && transfer->left > 4096)
			at = *entry;
		else if (!move_page(transfer, *entry))
			return false;
	}
	return true;
}

static bool move_by_sgl(struct transfer *transfer, const uint32_t *descriptor)
{
	struct nvme_model *model = transfer->model;
	uint32_t count = 1;

	if (!model_require(model, model->config.sgl))
		return false;
	model->counts.with_sgl++;
	if (descriptor[3] == 0x30000000) {
		model_require(model, descriptor[0] % 8 == 0 && descriptor[2] % 16 == 0);
		count = descriptor[2] / 16;
		descriptor = model_reach(model, model_qword(descriptor), descriptor[2]);
	}
	for (; descriptor && count; count--, descriptor += 4) {
		model_require(model, descriptor[3] == 0);
		model_require(model,
			      model->config.sgl == 1 || (descriptor[0] | descriptor[2]) % 4 == 0);
		if (!move(transfer, model_qword(descriptor), descriptor[2]))
			return false;
	}
	return model_require(model, transfer->left == 0);
}

bool model_transfer(struct nvme_model *model, const uint32_t *dword, void *data, size_t bytes,
		    bool to_host)
{
	struct transfer transfer = { model, data, bytes, to_host };

	model_require(model, !(dword[0] & 0x8000));
	if (dword[0] & 0x4000)
		return move_by_sgl(&transfer, &dword[6]);
	return move_by_prps(&transfer, model_qword(&dword[6]), model_qword(&dword[8]));
}

/* ---- Commands ---- */

/* Blocks of a namespace, in its cache. */
struct range {
	const struct model_namespace *ns;
	struct model_store *store;
	uint64_t lba, nblocks;
	uint8_t *data, *tuples;
	size_t bytes;
};

void model_copy_store(struct model_store *store, bool to_medium)
{
	if (store->differ)
		memcpy(to_medium ? store->medium : store->cached,
		       to_medium ? store->cached : store->medium, MODEL_STORE_BYTES);
	store->differ = false;
}

static bool locate(struct nvme_model *model, struct range *range, uint64_t lba, uint64_t nblocks)
{
	range->lba = lba;
	range->nblocks = nblocks;
	range->bytes = nblocks << range->ns->block_shift;
	range->data = range->store->cached + (lba << range->ns->block_shift);
	range->tuples = range->store->cached + MODEL_DATA_BYTES + lba * 8;
	return model_require(model, nblocks && lba + nblocks <= range->ns->nblocks);
}

static void commit(struct nvme_model *model, const struct range *range, bool fua)
{
	struct model_store *store = range->store;

	if (model->config.write_cache && !fua) {
		store->differ = true;
		return;
	}
	memcpy(store->medium + (range->data - store->cached), range->data, range->bytes);
	memcpy(store->medium + (range->tuples - store->cached), range->tuples, range->nblocks * 8);
}

static uint16_t check_tuples(const struct range *range, const uint32_t *dword)
{
	size_t block_size = range->bytes / range->nblocks;

	for (uint32_t i = 0; i < range->nblocks; i++) {
		uint64_t tuple = be64toh(((uint64_t *)range->tuples)[i]);

		if ((uint16_t)(tuple >> 32) == 0xffff)
			continue;
		if (dword[12] & CHECK_GUARD &&
		    tuple >> 48 != crc16_t10dif(0, range->data + i * block_size, block_size))
			return GUARD_ERROR;
		if (dword[12] & CHECK_REF_TAG && (uint32_t)tuple != dword[14] + i)
			return REF_TAG_ERROR;
	}
	return 0;
}

static uint16_t move_tuples(struct nvme_model *model, const struct range *range,
			    const uint32_t *dword, bool to_host)
{
	struct transfer transfer = { model, range->tuples, range->nblocks * 8, to_host };

	if (!range->ns->pi_type)
		return model_require(model,
				     !(dword[12] & PROTECTION_BITS) && !model_qword(&dword[4]))
			       ? 0
			       : INVALID_FIELD;
	model_require(model, dword[4] % 4 == 0 && !(dword[12] & MAKE_TUPLES));
	model_require(model, range->ns->pi_type == 1 ? dword[14] == range->lba
						     : !(dword[12] & CHECK_REF_TAG));
	model->counts.with_checks += (dword[12] & CHECK_GUARD) != 0;
	move(&transfer, model_qword(&dword[4]), transfer.left);
	return check_tuples(range, dword);
}

static uint16_t read_or_write(struct nvme_model *model, const struct range *range,
			      const uint32_t *dword, bool reads)
{
	uint8_t shift = model->config.transfer_shift;
	uint16_t boundary = range->ns->boundary_blocks, status;

	model_require(model, !shift || range->bytes <= 4096U << shift);
	model_require(model, !boundary || range->lba % boundary + range->nblocks <= boundary);
	if (!model_transfer(model, dword, range->data, range->bytes, reads))
		return INVALID_FIELD;
	status = move_tuples(model, range, dword, reads);
	if (!reads)
		commit(model, range, dword[12] & FUA);
	return status;
}

static uint16_t write_zeroes(struct nvme_model *model, const struct range *range,
			     const uint32_t *dword)
{
	uint8_t shift = model->config.zeroes_shift;

	model_require(model, model->config.optional_commands && !model->config.broken_write_zeroes);
	model_require(model, !shift || range->bytes <= 4096U << shift);
	model_require(model,
		      (dword[12] & PROTECTION_BITS) == (range->ns->pi_type ? MAKE_TUPLES : 0));
	model->counts.deallocating_zeroes += (dword[12] & DEALLOCATE) != 0;
	memset(range->data, dword[12] & DEALLOCATE && range->ns->deallocates_to_ones ? 0xff : 0,
	       range->bytes);
	for (uint32_t i = 0; i < range->nblocks; i++)
		((uint64_t *)range->tuples)[i] = htobe64(dword[14] + i);
	commit(model, range, dword[12] & FUA);
	return 0;
}

static uint16_t deallocate(struct nvme_model *model, struct range *range, const uint32_t *dword)
{
	uint32_t limit = model->config.deallocate_blocks, wanted[4] = { 0 };

	model_require(model, model->config.optional_commands && dword[10] == 0 && dword[11] == 4);
	if (!model_transfer(model, dword, wanted, sizeof(wanted), false) ||
	    !locate(model, range, model_qword(&wanted[2]), wanted[1]))
		return INVALID_FIELD;
	model_require(model, wanted[0] == 0 && (!limit || wanted[1] <= limit));
	memset(range->data, 0, range->bytes);
	memset(range->tuples, 0xff, range->nblocks * 8);
	commit(model, range, false);
	return 0;
}

uint16_t model_execute_io(struct nvme_model *model, const uint32_t *dword)
{
	uint8_t opcode = dword[0];
	struct range range = { 0 };

	for (unsigned i = 0; i < MODEL_NAMESPACES; i++)
		if (model->config.namespaces[i].id == dword[1])
			range = (struct range){ .ns = &model->config.namespaces[i],
						.store = &model->stores[i] };
	if (!range.ns)
		return INVALID_NAMESPACE;
	if (opcode == 0x00) {
		model_require(model, !(dword[6] | dword[8] | dword[10] | dword[12]));
		model_copy_store(range.store, true);
		return 0;
	}
	if (opcode == 0x09)
		return deallocate(model, &range, dword);
	if (!locate(model, &range, model_qword(&dword[10]), (dword[12] & 0xffff) + 1) ||
	    !model_require(model, opcode == 0x01 || opcode == 0x02 || opcode == 0x08))
		return INVALID_FIELD;
	return opcode == 0x08 ? write_zeroes(model, &range, dword)
			      : read_or_write(model, &range, dword, opcode == 0x02);
}
