/* Reading and writing the two superblocks. */
#include <string.h>

#include "transfer.h"

#define SUPERBLOCKS_AREA (2 * LVOL_SECOND_SUPERBLOCK_AT)

static int fail_without_superblock(const struct lvol_store *store, const int results[COPIES],
				   struct error *error)
{
	const char *name = store->base->name;

	if (results[0] == -ENOENT && results[1] == -ENOENT)
		return fail(error, ENOENT, "'%s' holds no volume store.", name);
	if (results[0] == -EPROTONOSUPPORT || results[1] == -EPROTONOSUPPORT)
		return fail(error, EPROTONOSUPPORT,
			    "The volume store on '%s' was written by a later version. Upgrade.",
			    name);
	return fail(error, EIO,
		    "Both superblocks of the volume store on '%s' are damaged or unreadable.",
		    name);
}

static bool is_later(const struct superblock *a, const struct superblock *b)
{
	return uuid_compare(a->uuid, b->uuid) == 0 && a->sequence > b->sequence;
}

int superblock_read(struct lvol_store *store, struct superblock *super, unsigned *stale,
		    struct error *error)
{
	int results[COPIES] = { -ENOENT, -ENOENT }, rc;
	const struct superblock *copies[COPIES];
	struct transfer transfer;
	unsigned best;

	if (store->base->nblocks * store->base->block_size < SUPERBLOCKS_AREA)
		return fail_without_superblock(store, results, error);
	rc = transfer_open(&transfer, store, COPIES, error);
	if (rc)
		return rc;
	for (unsigned i = 0; i < COPIES; i++)
		copies[i] = transfer_add(&transfer, BDEV_READ, format_superblock_offset(i),
					 BLOCK_BYTES);
	transfer_run(&transfer);
	for (unsigned i = 0; i < COPIES; i++)
		results[i] =
			transfer.requests[i].io.status ? -EIO : format_check_superblock(copies[i]);
	best = results[0] || (!results[1] && is_later(copies[1], copies[0]));
	if (results[best] || results[!best] == -EPROTONOSUPPORT)
		rc = fail_without_superblock(store, results, error);
	*super = *copies[best];
	*stale = (results[!best] || memcmp(copies[0], copies[1], sizeof(*super)) != 0) << !best;
	store->first_superblock_is_damaged = results[0] != 0;
	io_buffer_close(&transfer.buffer);
	return rc;
}

/* Returns a bit for each of `copies` that was not written. */
static unsigned write_superblocks(struct transfer *transfer, const struct superblock *super,
				  unsigned copies, enum bdev_status *status)
{
	unsigned failed = 0, i = 0;

	transfer_reset(transfer);
	for (unsigned copy = 0; copy < COPIES; copy++) {
		if (!(copies & BIT(copy)))
			continue;
		memcpy(transfer_add(transfer, BDEV_WRITE, format_superblock_offset(copy),
				    BLOCK_BYTES),
		       super, sizeof(*super));
		transfer->requests[transfer->count - 1].io.flags |= BDEV_FUA;
	}
	*status = transfer_run(transfer) ?: *status;
	for (unsigned copy = 0; copy < COPIES; copy++)
		if (copies & BIT(copy) && transfer->requests[i++].io.status)
			failed |= BIT(copy);
	return failed;
}

/* One good copy will do, as its sequence number is the higher. */
int superblock_write(struct lvol_store *store, struct superblock super, struct error *error)
{
	unsigned first = writes_copies_in_turn(store->base) ? BIT(0) : BOTH_COPIES, failed;
	enum bdev_status status = BDEV_OK;
	struct transfer transfer;
	int rc = transfer_open(&transfer, store, COPIES, error);

	if (rc)
		return rc;
	super.sequence = store->sequence++;
	format_seal_superblock(&super);
	first = store->stale_superblocks ?: first;
	failed = write_superblocks(&transfer, &super, first, &status);
	failed |= write_superblocks(&transfer, &super, BOTH_COPIES & ~first, &status);
	io_buffer_close(&transfer.buffer);
	store->stale_superblocks = failed;
	if (failed != BOTH_COPIES)
		return 0;
	store->unsettled = store->writes_stopped = true;
	control_wake(&store->settler);
	return transfer_check(store, status, "write to", error);
}

/* With all that lies around them, so that nothing recognises the device's earlier content. */
int superblocks_erase(struct lvol_store *store, struct error *error)
{
	struct transfer transfer;
	int rc = transfer_open(&transfer, store, SUPERBLOCKS_AREA / BLOCK_BYTES, error);

	if (rc)
		return rc;
	transfer_add(&transfer, BDEV_WRITE, 0, SUPERBLOCKS_AREA);
	rc = transfer_check(store, transfer_run(&transfer), "write to", error);
	io_buffer_close(&transfer.buffer);
	return rc ?: store_flush(store, error);
}
