/* Which requests the write log holds back. */
#include "bdev/nvme/write_log.h"
#include "support/unit.h"

#define WRITES 40

static struct write_log write_log;
static struct logged_write *blocks[MAX_REACTORS];

static void open_log(const uuid_t storage)
{
	int rc;

	write_log = (struct write_log){ 0 };
	rc = write_log_open(&write_log, storage, blocks, NULL);
	assert(rc == 0);
}

static bool must_wait(uint64_t lba, uint64_t nblocks)
{
	return write_log_find_conflict(&write_log, lba, nblocks, monotonic_ns()) == WRITE_MAY_LAND;
}

static uint32_t random_length(void)
{
	return 1 + unit_random(BIT(unit_random(22)));
}

static void check_edges(uint64_t lba, uint32_t nblocks)
{
	uint32_t length = random_length();

	CU_ASSERT(must_wait(lba - length + 1, length) && must_wait(lba + nblocks - 1, length));
	CU_ASSERT(must_wait(lba + unit_random(nblocks), 1) && must_wait(0, INT64_MAX));
	CU_ASSERT(!must_wait(lba - length, length) && !must_wait(lba + nblocks, length));
}

static void exactly_what_overlaps_waits_also_after_a_restart(void)
{
	uint32_t lengths[WRITES];
	uint64_t lbas[WRITES];
	uuid_t storage;

	uuid_generate(storage);
	open_log(storage);
	for (unsigned i = 0; i < WRITES; i++) {
		lbas[i] = (i + 1) * BIT(32) + unit_random(BIT(22));
		lengths[i] = random_length();
		write_log_begin(&blocks[0][i], lbas[i], lengths[i], 1, 1000000);
		CU_ASSERT(!must_wait(lbas[i], 1));
		write_log_note_unanswered(&write_log, &blocks[0][i]);
		check_edges(lbas[i], lengths[i]);
	}
	write_log_close(&write_log);

	open_log(storage);
	for (unsigned i = 0; i < WRITES; i++) {
		check_edges(lbas[i], lengths[i]);
		write_log_end(&write_log, &write_log.slots[i]);
		CU_ASSERT(!must_wait(lbas[i], lengths[i]));
	}
	CU_ASSERT_EQUAL(write_log.unanswered, 0);
	write_log_close(&write_log);
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(exactly_what_overlaps_waits_also_after_a_restart),
		CU_TEST_INFO_NULL,
	};

	return unit_main("nvme_write_log", tests);
}
