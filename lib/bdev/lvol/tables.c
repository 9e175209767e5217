/* Reading, writing and repairing the catalog and the map, from a control thread. */
#include <inttypes.h>
#include <string.h>

#include "transfer.h"

#define RUN_BLOCKS	   128 /* in one request; whole pairs */
#define REPAIR_INTERVAL_NS NS_PER_S
#define LAST_RETRY_NS	   (600 * NS_PER_S)

/* ---- Reading tables ---- */

struct run {
	uint32_t first, count;
	struct sector *copies[COPIES];
	bool unreadable[COPIES][RUN_BLOCKS];
};

static uint32_t run_length(const struct superblock *super, uint32_t first, uint32_t end)
{
	return MIN(MIN(end, format_group_of_block(super, first).end_block) - first, RUN_BLOCKS);
}

/* So that one bad block costs no other. Only a failure of the medium counts as damage. */
static int reread_by_block(struct lvol_store *store, struct run *run, unsigned copy,
			   struct error *error)
{
	struct transfer transfer;
	int rc = transfer_open(&transfer, store, 1, error);

	for (uint32_t i = 0; i < run->count && rc == 0; i++) {
		uint64_t offset = format_block_offset(&store->super, run->first + i, copy);
		void *block = transfer_add(&transfer, BDEV_READ, offset, BLOCK_BYTES);
		enum bdev_status status = transfer_run(&transfer);

		run->unreadable[copy][i] = status != BDEV_OK;
		if (status != BDEV_OK)
			memset(block, 0, BLOCK_BYTES);
		memcpy(run->copies[copy] + (size_t)i * SECTORS_PER_BLOCK, block, BLOCK_BYTES);
		transfer_reset(&transfer);
		/* Opening would give its content up, though the next read may succeed. */
		if (status == BDEV_CANCELLED || status == BDEV_NO_DEVICE ||
		    (run->unreadable[!copy][i] && !store->read_only && !store->claimed))
			rc = transfer_check(store, status, "read", error);
	}
	io_buffer_close(&transfer.buffer);
	return rc;
}

static void report(const struct lvol_store *store, struct findings *findings, uint32_t block,
		   unsigned damaged, bool lost)
{
	const struct superblock *super = &store->super;
	const char *table = block < super->catalog_blocks ? "catalog" : "map";

	if (lost)
		findings_add(findings, true,
			     "Both copies of the %s block at bytes %" PRIu64 " and %" PRIu64
			     " are damaged.",
			     table, format_block_offset(super, block, 0),
			     format_block_offset(super, block, 1));
	for (unsigned copy = 0; copy < COPIES && !lost; copy++)
		if (damaged & BIT(copy))
			findings_add(findings, false,
				     "The %s block at byte %" PRIu64
				     " is damaged or out of date. Its other copy is good.",
				     table, format_block_offset(super, block, copy));
}

static const struct sector *choose_sector(const struct superblock *super, struct table_block *block,
					  unsigned position,
					  const struct sector *const pair[COPIES])
{
	bool valid = format_sector_is_valid(super, block->number, position, pair[0]);
	unsigned best;

	assert(pair[0] && pair[1]);
	if (valid && memcmp(pair[0], pair[1], SECTOR_BYTES) == 0)
		return pair[0];
	if (!format_sector_is_valid(super, block->number, position, pair[1])) {
		block->stale |= valid ? BIT(1) : BOTH_COPIES;
		return valid ? pair[0] : NULL;
	}
	best = !valid || pair[1]->sequence > pair[0]->sequence;
	if (!valid || !format_same_content(super, block->number, pair[0], pair[1]))
		block->stale |= BIT(!best);
	return pair[best];
}

static void visit_run(const struct lvol_store *store, const struct run *run,
		      struct table_reader *reader)
{
	for (uint32_t i = 0; i < run->count; i++) {
		struct table_block block = { .number = run->first + i };
		bool lost = false;

		for (unsigned position = 0; position < SECTORS_PER_BLOCK; position++) {
			size_t at = (size_t)i * SECTORS_PER_BLOCK + position;
			const struct sector *pair[] = { run->copies[0] + at, run->copies[1] + at };

			block.sectors[position] =
				choose_sector(&store->super, &block, position, pair);
			lost |= !block.sectors[position];
		}
		if (block.stale)
			report(store, reader->findings, block.number, block.stale, lost);
		if (reader->visit)
			reader->visit(reader, &block);
	}
}

static int read_runs(struct transfer *transfer, uint32_t *next, uint32_t end,
		     struct table_reader *reader, struct error *error)
{
	struct lvol_store *store = transfer->store;
	struct run runs[MOST_REQUESTS / COPIES];
	unsigned count = 0;
	int rc = 0;

	transfer_reset(transfer);
	for (; count < ARRAY_SIZE(runs) && *next < end; *next += runs[count++].count) {
		runs[count] = (struct run){ *next, .count = run_length(&store->super, *next, end) };
		for (unsigned copy = 0; copy < COPIES; copy++)
			runs[count].copies[copy] =
				transfer_add(transfer, BDEV_READ,
					     format_block_offset(&store->super, *next, copy),
					     runs[count].count * BLOCK_BYTES);
	}
	if (store->claimed)
		commits_freeze(store);
	transfer_run(transfer);
	for (unsigned i = 0; i < transfer->count && rc == 0; i++)
		if (transfer->requests[i].io.status != BDEV_OK)
			rc = reread_by_block(store, &runs[i / COPIES], i % COPIES, error);
	if (store->claimed)
		commits_thaw(store);
	for (unsigned i = 0; i < count && rc == 0; i++)
		WITHOUT_CONTROL_LOCK(visit_run(store, &runs[i], reader));
	return rc;
}

int tables_read(struct lvol_store *store, uint32_t first, uint32_t end, struct table_reader *reader,
		struct error *error)
{
	struct transfer transfer;
	int rc = transfer_open(&transfer, store,
			       MIN(COPIES * (end - first), MOST_REQUESTS * RUN_BLOCKS), error);

	while (rc == 0 && first < end)
		rc = read_runs(&transfer, &first, end, reader, error);
	io_buffer_close(&transfer.buffer);
	return rc;
}

/* ---- Writing tables ---- */

static void add_empty_run(struct transfer *transfer, const struct superblock *super, uint32_t first,
			  uint32_t count, uint64_t sequence)
{
	for (unsigned copy = 0; copy < COPIES; copy++) {
		struct sector *sectors =
			transfer_add(transfer, BDEV_WRITE, format_block_offset(super, first, copy),
				     count * BLOCK_BYTES);

		for (uint32_t i = 0; i < count; i++)
			format_seal_block(super, first + i, sequence,
					  sectors + (size_t)i * SECTORS_PER_BLOCK);
	}
}

int tables_format(struct lvol_store *store, const struct superblock *super, uint32_t first,
		  struct error *error)
{
	uint32_t end = format_table_blocks(super);
	uint64_t sequence = store->sequence++;
	struct transfer transfer;
	int rc;

	if (first == end)
		return 0;
	rc = transfer_open(&transfer, store,
			   MIN(COPIES * (end - first), MOST_REQUESTS * RUN_BLOCKS), error);
	while (rc == 0 && first < end) {
		transfer_reset(&transfer);
		for (uint32_t count; first < end && transfer.count < MOST_REQUESTS;
		     first += count) {
			count = run_length(super, first, end);
			add_empty_run(&transfer, super, first, count, sequence);
		}
		rc = transfer_check(store, transfer_run(&transfer), "write to", error);
	}
	io_buffer_close(&transfer.buffer);
	return rc ?: store_flush(store, error);
}

static void encode_block(const struct lvol_store *store, uint32_t block, uint64_t sequence,
			 struct sector *sectors)
{
	const struct superblock *super = &store->super;

	memset(sectors, 0, BLOCK_BYTES);
	if (block >= super->catalog_blocks)
		map_encode_block(&store->map, block - super->catalog_blocks, sectors);
	for (unsigned i = 0; i < SECTORS_PER_BLOCK && block < super->catalog_blocks; i++) {
		const struct layer *layer = &store->layers[1 + block * SECTORS_PER_BLOCK + i];

		sectors[i].versions[0] = layer->entry;
		if (layer->staged.listed)
			sectors[i].versions[1] = layer->staged.entry;
	}
	format_seal_block(super, block, sequence, sectors);
}

/* While a copy that has been written waits for its flush. */
#define UNFLUSHED BIT(COPIES)

static enum bdev_status write_stale_blocks(struct transfer *transfer, uint32_t *next, uint32_t end,
					   unsigned copy, uint64_t sequence)
{
	struct lvol_store *store = transfer->store;
	uint32_t blocks[MOST_REQUESTS] = { 0 };
	enum bdev_status status;

	transfer_reset(transfer);
	for (; *next < end && transfer->count < MOST_REQUESTS; ++*next) {
		if (!(store->stale[*next] & BIT(copy)))
			continue;
		blocks[transfer->count] = *next;
		encode_block(store, *next, sequence,
			     transfer_add(transfer, BDEV_WRITE,
					  format_block_offset(&store->super, *next, copy),
					  BLOCK_BYTES));
	}
	status = transfer_run(transfer);
	for (unsigned i = 0; i < transfer->count; i++)
		if (transfer->requests[i].io.status == BDEV_OK)
			store->stale[blocks[i]] |= UNFLUSHED;
	return status;
}

static int rewrite_copy(struct transfer *transfer, uint32_t end, unsigned copy, uint64_t sequence,
			enum bdev_status *status, struct error *error)
{
	struct lvol_store *store = transfer->store;
	bool wrote = false;
	int rc;

	for (uint32_t next = 0; next < end; wrote |= transfer->count)
		*status = write_stale_blocks(transfer, &next, end, copy, sequence) ?: *status;
	rc = wrote ? store_flush(store, error) : 0;
	for (uint32_t block = 0; block < end && wrote; block++)
		if (store->stale[block] & UNFLUSHED)
			store->stale[block] &= rc ? ~UNFLUSHED : ~(UNFLUSHED | BIT(copy));
	return rc;
}

/* One copy after the other, so that a power cut cannot take the only good one. */
static int rewrite_stale(struct lvol_store *store, uint32_t end, enum bdev_status *status,
			 struct error *error)
{
	uint64_t sequence = store->sequence++;
	struct transfer transfer;
	int rc = transfer_open(&transfer, store, MOST_REQUESTS, error);

	for (unsigned copy = 0; copy < COPIES && rc == 0; copy++)
		rc = rewrite_copy(&transfer, end, copy, sequence, status, error);
	io_buffer_close(&transfer.buffer);
	return rc;
}

/* One good copy of each block will do. `status` is what rewrite_stale() made of it. */
static int check_rewritten(const struct lvol_store *store, uint32_t end, enum bdev_status status,
			   struct error *error)
{
	for (uint32_t block = 0; block < end && status != BDEV_OK; block++)
		if (store->stale[block] == BOTH_COPIES)
			return transfer_check(store, status, "write to", error);
	return 0;
}

int catalog_rewrite_stale(struct lvol_store *store, struct error *error)
{
	uint32_t end = store->super.catalog_blocks;
	enum bdev_status status = BDEV_OK;

	return rewrite_stale(store, end, &status, error)
		       ?: check_rewritten(store, end, status, error);
}

/* ---- Settling ---- */

void store_count_damage(struct lvol_store *store)
{
	uint32_t count = store->stale_superblocks != 0, end = format_table_blocks(&store->super);

	for (uint32_t block = 0; block < end; block++)
		count += store->stale[block] != 0;
	store->damaged_blocks = count;
}

int store_check_undamaged(const struct lvol_store *store, struct error *error)
{
	if (store->damaged_blocks)
		return fail(
			error, EIO,
			"%u metadata blocks have one copy that cannot be written. Replace '%s'.",
			store->damaged_blocks, store->base->name);
	return 0;
}

/* The superblock goes first, so that it disowns any transaction whose entries are then erased. */
int store_settle(struct lvol_store *store, struct error *error)
{
	uint32_t end = format_table_blocks(&store->super);
	enum bdev_status status = BDEV_OK;
	int rc;

	commits_freeze(store);
	rc = store_flush(store, error) ?: superblock_write(store, store->super, error);
	rc = rc ?: rewrite_stale(store, end, &status, error);
	if (rc == 0)
		store->writes_stopped = false;
	rc = rc ?: check_rewritten(store, end, status, error);
	store_count_damage(store);
	commits_note_settling(store, rc == 0	     ? BDEV_OK
				     : rc == -ENOSPC ? BDEV_NO_SPACE
						     : BDEV_IO_ERROR);
	commits_thaw(store);
	return rc;
}

static void settle_and_log(struct lvol_store *store)
{
	struct error error;

	if (store_settle(store, &error) || store_check_undamaged(store, &error))
		log_error("%s: %s%s", store->super.name, error.text,
			  store->writes_stopped ? " Writes to its volumes fail meanwhile."
			  : store->unsettled	? " It cannot be changed meanwhile, and writes to "
						  "the affected volumes fail."
						: "");
	else if (store->retry_ns)
		log_notice("%s: its metadata is repaired", store->super.name);
}

/* Nothing else may write those blocks again, and their other copies may fail too. */
static void retry_while_damaged(struct lvol_store *store)
{
	if (!store->damaged_blocks && !store->unsettled) {
		store->retry_ns = 0;
		return;
	}
	store->retry_ns = MIN(2 * store->retry_ns ?: REPAIR_INTERVAL_NS, LAST_RETRY_NS);
	if (!control_wait_deadline(&store->settler, store->settling_posted || store->closing,
				   monotonic_ns() + store->retry_ns))
		store_settle_soon(store);
}

static void settle_in_background(struct message *message)
{
	struct lvol_store *store = container_of(message, struct lvol_store, settling);

	control_lock();
	/* One copy that can never be written must not keep the store busy. */
	control_wait_deadline(&store->settler, store->unsettled || store->closing,
			      store->next_repair_ns);
	store->next_repair_ns = monotonic_ns() + REPAIR_INTERVAL_NS;
	object_lock(&store->tables_lock);
	store->settling_posted = false;
	settle_and_log(store);
	object_unlock(&store->tables_lock);
	retry_while_damaged(store);
	control_unlock();
}

void store_settle_soon(struct lvol_store *store)
{
	if (!atomic_exchange(&store->settling_posted, true))
		workqueue_post(&store->settler, &store->settling, settle_in_background);
	control_wake(&store->settler);
}

void store_repair_soon(struct lvol_store *store)
{
	store_count_damage(store);
	if (store->damaged_blocks || store->unsettled)
		store_settle_soon(store);
}
