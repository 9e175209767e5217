/* Commands that read and write blocks. */
#include <stdio.h>
#include <string.h>

#include "support/initiator.h"
#include "support/unit.h"

#define BLOCKS	   2048
#define DISK_BYTES (BLOCKS * 512)

static struct initiator vm;
static uint8_t model[DISK_BYTES], buffer[DISK_BYTES];

static void set_up(uint8_t pi_type)
{
	initiator_open(&vm, "vm", make_ram_disk("disk", BLOCKS, 512, pi_type));
	unit_random_fill(model, sizeof(model));
	CU_ASSERT_EQUAL(send_data(&vm, "2a 00 00000000 00 0800 00", model, DISK_BYTES), SAW_GOOD);
}

static void check_and_tear_down(void)
{
	vm.lun = 0;
	CU_ASSERT_EQUAL(fetch_data(&vm, "28 00 00000000 00 0800 00", buffer, DISK_BYTES), SAW_GOOD);
	CU_ASSERT(memcmp(buffer, model, DISK_BYTES) == 0);
	scsi_port_free(vm.port);
	bdev_delete_all();
}

static uint8_t *block(unsigned lba)
{
	return model + lba * 512;
}

static void every_size_of_cdb(void)
{
	static const char *const writes[] = { "0a 000101 02 00", "2a 08 00000101 00 0002 00",
					      "aa 00 00000101 00000002 00 00",
					      "8a 00 0000000000000101 00000002 00 00" };
	static const char *const reads[] = { "88 00 0000000000000101 00000002 00 00",
					     "a8 08 00000101 00000002 00 00", "08 000101 02 00",
					     "28 00 00000101 00 0002 00" };

	set_up(0);
	for (unsigned i = 0; i < ARRAY_SIZE(writes); i++) {
		unit_random_fill(block(0x101), 1024);
		CU_ASSERT_EQUAL(send_data(&vm, writes[i], block(0x101), 1024), SAW_GOOD);
		CU_ASSERT_EQUAL(fetch_data(&vm, reads[i], buffer, 1024), SAW_GOOD);
		CU_ASSERT_EQUAL(vm.task.residual_bytes, 0);
		CU_ASSERT(memcmp(buffer, block(0x101), 1024) == 0);
	}
	CU_ASSERT_EQUAL(fetch_data(&vm, "08 000000 00 00", buffer, 256 * 512), SAW_GOOD);
	CU_ASSERT_EQUAL(vm.task.residual_bytes, 0);
	check_and_tear_down();
}

static void buffers_that_do_not_fit(void)
{
	set_up(0);
	CU_ASSERT_EQUAL(fetch_data(&vm, "28 00 00000000 00 0001 00", buffer, 700), SAW_GOOD);
	CU_ASSERT_EQUAL(vm.task.residual_bytes, 188);
	CU_ASSERT_EQUAL(buffer[512], 0xa5);
	CU_ASSERT_EQUAL(fetch_data(&vm, "28 00 00000000 00 0000 00", buffer, 512), SAW_GOOD);
	CU_ASSERT_EQUAL(vm.task.residual_bytes, 512);

	CU_ASSERT_EQUAL(send_data(&vm, "2a 00 00000000 00 0002 00", buffer, 1023),
			SAW_OUTCOME(SCSI_OVERRUN));
	CU_ASSERT_EQUAL(vm.task.residual_bytes, 1023);
	CU_ASSERT_EQUAL(fetch_data(&vm, "2a 00 00000000 00 0001 00", buffer, 512),
			SAW_OUTCOME(SCSI_OVERRUN));
	CU_ASSERT_EQUAL(send_data(&vm, "28 00 00000000 00 0001 00", buffer, 512),
			SAW_OUTCOME(SCSI_OVERRUN));
	CU_ASSERT_EQUAL(buffer[0], 0xa5);

	CU_ASSERT_EQUAL(send_data(&vm, "2a 00 000007ff 00 0002 00", buffer, 1024), 0x02052100);
	CU_ASSERT_EQUAL(vm.task.residual_bytes, 1024);
	CU_ASSERT_EQUAL(send_data(&vm, "8a 00 ffffffffffffffff 00000002 00 00", buffer, 1024),
			0x02052100);
	CU_ASSERT_EQUAL(send_data(&vm, "8a 00 0000000000000000 00800001 00 00", buffer, 512),
			0x02052100);
	CU_ASSERT_EQUAL(send_data(&vm, "2a 20 00000000 00 0001 00", buffer, 512), 0x02052400);
	check_and_tear_down();
}

static void unmap_and_status(void)
{
	set_up(0);
	CU_ASSERT_EQUAL(send_list(&vm, "42 00 00000000 00 0028 00",
				  "0026 0020 00000000 0000000000000010 00000008 00000000"
				  "00000000000007ff 00000002 00000000"),
			0x02052100);
	CU_ASSERT_EQUAL(send_list(&vm, "42 00 00000000 00 0004 00", "00000000"), 0x02051a00);
	CU_ASSERT_EQUAL(send_list(&vm, "42 00 00000000 00 0028 00",
				  "0026 0020 00000000 0000000000000020 00000010 00000000"
				  "0000000000000700 00000100 00000000"),
			SAW_GOOD);
	memset(block(0x20), 0, 0x10 * 512);
	memset(block(0x700), 0, 0x100 * 512);
	CU_ASSERT(replies(&vm, "9e 12 0000000000000008 00000400 00 00",
			  "00000044 00000000 0000000000000008 00000018 00000000"
			  "0000000000000020 00000010 01000000 0000000000000030 000006d0 00000000"
			  "0000000000000700 00000100 01000000"));
	CU_ASSERT(replies(&vm, "9e 12 0000000000000021 00000018 00 00",
			  "00000014 00000000 0000000000000021 0000000f 01000000"));
	check_and_tear_down();
}

static void write_same(void)
{
	set_up(0);
	/* Data that is not zero is written, even with UNMAP. */
	CU_ASSERT_EQUAL(send_data(&vm, "41 08 00000001 00 0500 00", block(0), 512), SAW_GOOD);
	for (unsigned lba = 1; lba <= 0x500; lba++)
		memcpy(block(lba), block(0), 512);
	CU_ASSERT_EQUAL(send_cdb(&vm, "93 09 0000000000000003 00000011 00 00"), SAW_GOOD);
	memset(block(3), 0, 0x11 * 512);
	CU_ASSERT_EQUAL(send_data(&vm, "93 00 0000000000000600 00000002 00 00", block(3), 512),
			SAW_GOOD);
	memset(block(0x600), 0, 1024);
	CU_ASSERT_EQUAL(send_data(&vm, "41 00 00000700 00 0000 00", block(0), 512), 0x02052400);
	CU_ASSERT_EQUAL(send_data(&vm, "41 00 00000700 00 0001 00", block(0), 1024), 0x02052400);
	CU_ASSERT_EQUAL(send_data(&vm, "41 00 00000700 00 0001 00", block(0), 256), 0x02052400);
	check_and_tear_down();
}

static void verify(void)
{
	set_up(0);
	CU_ASSERT_EQUAL(send_data(&vm, "2f 02 00000000 00 0800 00", model, DISK_BYTES), SAW_GOOD);
	CU_ASSERT_EQUAL(send_cdb(&vm, "2f 00 00000000 00 0800 00"), SAW_GOOD);
	model[0xabcde] ^= 1;
	CU_ASSERT_EQUAL(send_data(&vm, "2f 02 00000000 00 0800 00", model, DISK_BYTES), 0x020e1d00);
	CU_ASSERT(sense_is(&vm, "f0 00 0e 000abcde 0a 00000000 1d00 00000000"));
	CU_ASSERT_EQUAL(send_data(&vm, "2e 02 00000000 00 0800 00", model, DISK_BYTES), SAW_GOOD);
	CU_ASSERT_EQUAL(send_data(&vm, "2f 06 00000005 00 0001 00", block(5), 512), SAW_GOOD);
	CU_ASSERT_EQUAL(send_data(&vm, "2f 06 00000005 00 0002 00", block(5), 512), 0x020e1d00);
	check_and_tear_down();
}

static void atomic_commands(void)
{
	const char *compare = "89 00 0000000000000009 000000 02 00 00";

	set_up(0);
	memcpy(buffer, block(9), 1024);
	unit_random_fill(buffer + 1024, 1024);
	buffer[0x333] ^= 1;
	CU_ASSERT_EQUAL(send_data(&vm, compare, buffer, 2048), 0x020e1d00);
	CU_ASSERT(sense_is(&vm, "f0 00 0e 00000333 0a 00000000 1d00 00000000"));
	buffer[0x333] ^= 1;
	CU_ASSERT_EQUAL(send_data(&vm, compare, buffer, 4096), 0x02052400);
	CU_ASSERT_EQUAL(send_data(&vm, compare, buffer, 2048), SAW_GOOD);
	memcpy(block(9), buffer + 1024, 1024);

	unit_random_fill(buffer, 0x300 * 512);
	CU_ASSERT_EQUAL(
		send_data(&vm, "8b 00 0000000000000100 00000300 00 00", buffer, 0x300 * 512),
		SAW_GOOD);
	for (unsigned i = 0; i < 0x300 * 512; i++)
		block(0x100)[i] |= buffer[i];
	check_and_tear_down();
}

static uint32_t write_atomic(uint16_t lba, uint16_t nblocks)
{
	uint8_t cdb[SCSI_CDB_BYTES] = { 0x9c, [8] = lba >> 8, lba, [12] = nblocks >> 8, nblocks };
	uint32_t saw;

	unit_random_fill(buffer, nblocks * 512UL);
	saw = initiator_run(&vm, cdb, SCSI_TO_DEVICE, buffer, nblocks * 512);
	if (saw == SAW_GOOD)
		memcpy(block(lba), buffer, nblocks * 512UL);
	return saw;
}

/* Linux offers each power of two, naturally aligned, and may merge neighbours. */
static void atomic_writes(void)
{
	uint8_t page[64];

	set_up(0);
	for (unsigned nblocks = 1; nblocks <= 256; nblocks *= 2)
		CU_ASSERT(!write_atomic(nblocks, nblocks) && !write_atomic(3 * nblocks, nblocks));
	CU_ASSERT_EQUAL(write_atomic(128, 256), SAW_GOOD);
	CU_ASSERT_EQUAL(write_atomic(0, 257), 0x02052400);

	scsi_port_free(vm.port);
	bdev_next(NULL)->atomic_unaligned = false; /* as on a drive */
	initiator_open(&vm, "vm", bdev_next(NULL));
	CU_ASSERT_EQUAL(fetch_data(&vm, "12 01 b0 0040 00", page, sizeof(page)), SAW_GOOD);
	CU_ASSERT(!memcmp(page + 44, "\0\0\1\0\0\0\1\0\0\0\1\0", 12));
	for (unsigned nblocks = 1; nblocks <= 256; nblocks *= 2)
		CU_ASSERT_EQUAL(write_atomic(3 * nblocks, nblocks), SAW_GOOD);
	CU_ASSERT_EQUAL(write_atomic(255, 2), 0x02052400);
	check_and_tear_down();
}

/* Disk 0 is ours, and disk 1 has the given WWN. A segment is the indices, count and two LBAs. */
static uint32_t copy(const char *segments)
{
	uint8_t page[24], list[136], cdb[SCSI_CDB_BYTES] = { 0x83 };

	fetch_data(&vm, "12 01 83 0018 00", page, sizeof(page));
	from_hex(
		"07 00 0040 00000000 0000001c 00000000"
		"e4 00 0000 01030010 00000000000000000000000000000000 00000000 00000200"
		"e4 00 0000 01030008 50000000000000010000000000000000 00000000 00000000 02 00 0018",
		list);
	memcpy(list + 24, page + 8, 16);
	list[11] = 4 + from_hex(segments, list + 84);
	cdb[13] = 80 + list[11];
	return initiator_run(&vm, cdb, SCSI_TO_DEVICE, list, cdb[13]);
}

static void copy_within_a_disk(void)
{
	set_up(0);
	CU_ASSERT_EQUAL(copy("0000 0000 0000 0300 0000000000000010 0000000000000310"), SAW_GOOD);
	memmove(block(0x310), block(0x10), 0x300 * 512);
	CU_ASSERT(replies(&vm, "84 00 07 00000000000000 0000000c 00 00",
			  "00000008 01 0001 00 00060000"));
	CU_ASSERT_EQUAL(send_cdb(&vm, "84 00 07 00000000000000 00000000 00 00"), 0x02052400);
	CU_ASSERT_EQUAL(copy("0000 0000 0000 0002 0000000000000000 00000000000007ff"), 0x020a0000);
	CU_ASSERT_EQUAL(copy("0001 0000 0000 0001 0000000000000000 0000000000000000"), 0x020a0804);
	check_and_tear_down();
}

static void a_copy_may_not_overwrite_what_it_has_read(void)
{
	set_up(0);
	CU_ASSERT_EQUAL(copy("0000 0000 0000 0010 0000000000000010 000000000000001f"), 0x02052600);
	CU_ASSERT_EQUAL(copy("0000 0000 0000 0010 000000000000001f 0000000000000010"), 0x02052600);
	CU_ASSERT_EQUAL(copy("0000 0000 0000 0010 0000000000000010 0000000000000100 02 00 0018"
			     "0000 0000 0000 0001 0000000000000200 000000000000001f"),
			0x02052600);
	CU_ASSERT(sense_is(&vm, "70 00 05 00000000 0a 00000000 2600 00 80 0080"));

	/* It may read what it has written. */
	CU_ASSERT_EQUAL(copy("0000 0000 0000 0010 0000000000000010 0000000000000100 02 00 0018"
			     "0000 0000 0000 0010 0000000000000100 0000000000000020"),
			SAW_GOOD);
	memmove(block(0x100), block(0x10), 0x10 * 512UL);
	memmove(block(0x20), block(0x10), 0x10 * 512UL);
	check_and_tear_down();
}

static void copy_between_disks(void)
{
	struct scsi_lun_config config = { .target = 9, .wwn = "5000000000000001" };
	struct scsi_port *stranger = scsi_port_create("stranger", NULL, NULL);
	const char *there = "0000 0001 0000 0400 0000000000000003 0000000000000002";

	set_up(0);
	config.bdev = make_ram_disk("large blocks", 256, 4096, 1);
	CU_ASSERT_EQUAL(scsi_port_add(stranger, &config, NULL), 0);
	CU_ASSERT_EQUAL(copy(there), 0x020a0804);

	CU_ASSERT_EQUAL(scsi_port_add(vm.port, &config, NULL), 0);
	CU_ASSERT_EQUAL(copy("0000 0001 0000 0009 0000000000000000 0000000000000000"), 0x020a260a);
	CU_ASSERT_EQUAL(copy(there), SAW_GOOD);

	scsi_port_remove(vm.port, 9, SCSI_ALL_LUNS, NULL);
	config.read_only = true;
	CU_ASSERT_EQUAL(scsi_port_add(vm.port, &config, NULL), 0);
	CU_ASSERT_EQUAL(copy(there), 0x02072700);
	CU_ASSERT_EQUAL(copy("0001 0000 0000 0080 0000000000000002 0000000000000400"), SAW_GOOD);
	memmove(block(0x400), block(3), 0x400 * 512);
	scsi_port_free(stranger);
	check_and_tear_down();
}

/* One block of 0x01 bytes, which has the guard below, at LBA 5. */
static uint32_t write_with_tuple(unsigned protect_code, const char *tuple_hex)
{
	struct iovec segment;
	uint8_t tuple[8], data[512];
	char cdb[32];

	memset(data, 1, sizeof(data));
	from_hex(tuple_hex, tuple);
	vm.pi = io_vec_over(&segment, tuple, sizeof(tuple));
	snprintf(cdb, sizeof(cdb), "2a %02x 00000005 00 0001 00", (uint8_t)(protect_code << 5));
	return send_data(&vm, cdb, data, sizeof(data));
}

static void protection(void)
{
	struct iovec segment;
	uint8_t tuple[8];

	set_up(1);
	CU_ASSERT_EQUAL(write_with_tuple(1, "0000 0000 00000005"), 0x020b1001);
	CU_ASSERT(sense_is(&vm, "f0 00 0b 00000005 0a 00000000 1001 00000000"));
	CU_ASSERT_EQUAL(write_with_tuple(1, "0688 0000 00000006"), 0x020b1003);
	CU_ASSERT_EQUAL(write_with_tuple(6, "0688 0000 00000005"), 0x02052400);
	CU_ASSERT_EQUAL(write_with_tuple(3, "0000 0000 00000005"), SAW_GOOD);
	CU_ASSERT_EQUAL(fetch_data(&vm, "28 00 00000004 00 0002 00", buffer, 1024), 0x020b1001);
	CU_ASSERT_EQUAL(send_cdb(&vm, "2f 00 00000000 00 0800 00"), 0x020b1001);
	CU_ASSERT_EQUAL(write_with_tuple(1, "0688 1234 00000005"), SAW_GOOD);
	memset(block(5), 1, 512);
	vm.pi = io_vec_over(&segment, tuple, sizeof(tuple));
	CU_ASSERT_EQUAL(fetch_data(&vm, "28 20 00000005 00 0001 00", buffer, 512), SAW_GOOD);
	CU_ASSERT(memcmp(tuple, "\x06\x88\x12\x34\0\0\0\x05", 8) == 0);
	/* Tuples between the blocks are not offered, and must not be stored as data. */
	CU_ASSERT_EQUAL(send_data(&vm, "2a 20 00000000 00 0002 00", buffer, 1040), 0x02052400);
	check_and_tear_down();
}

static void application_tag(void)
{
	set_up(3);
	CU_ASSERT_EQUAL(write_with_tuple(1, "0688 1234 deadbeef"), SAW_GOOD);
	CU_ASSERT_EQUAL(send_list(&vm, "15 10 00 00 38 00",
				  "00000000 0a0a 20 10 00 a0 0000 ffff 0000"
				  "4a02 0024 000000000000000000000000"
				  "80 0000000000 4321 0000000000000000 0000000000000800"),
			SAW_GOOD);
	CU_ASSERT_EQUAL(fetch_data(&vm, "28 00 00000005 00 0001 00", buffer, 512), 0x020b1002);
	CU_ASSERT_EQUAL(write_with_tuple(1, "0688 1234 deadbeef"), 0x020b1002);
	CU_ASSERT_EQUAL(write_with_tuple(1, "0688 4321 deadbeef"), SAW_GOOD);
	CU_ASSERT_EQUAL(send_data(&vm, "2a 00 00000000 00 0800 00", model, DISK_BYTES), SAW_GOOD);
	check_and_tear_down();
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(every_size_of_cdb),
		TEST(buffers_that_do_not_fit),
		TEST(unmap_and_status),
		TEST(write_same),
		TEST(verify),
		TEST(atomic_commands),
		TEST(atomic_writes),
		TEST(copy_within_a_disk),
		TEST(a_copy_may_not_overwrite_what_it_has_read),
		TEST(copy_between_disks),
		TEST(protection),
		TEST(application_tag),
		CU_TEST_INFO_NULL,
	};

	use_temporary_state_dir();
	return unit_main("scsi_blocks", tests);
}
