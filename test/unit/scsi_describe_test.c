/* What a SCSI disk says of itself, byte for byte. */
#include <string.h>

#include "support/initiator.h"
#include "support/unit.h"
#include "vscsi/bdev/memory.h"

#define ZEROES_16	"00000000000000000000000000000000"
#define TEST_UNIT_READY "00 00 00 00 00 00"

static struct initiator vm;
static struct bdev *disk;

static void set_up(uint64_t nblocks, uint32_t block_size, uint8_t pi_type)
{
	disk = make_ram_disk("0123456789abcdef", nblocks, block_size, pi_type);
	initiator_open(&vm, "vm", disk);
}

static void tear_down(void)
{
	scsi_port_disconnect(vm.port);
	scsi_port_free(vm.port);
	bdev_delete_all();
}

static void standard_inquiry(void)
{
	set_up(2048, 512, 0);
	CU_ASSERT(replies(&vm, "12 00 00 0024 00",
			  "00 00 06 12 5b 08 00 02 5653435349202020"
			  "5669727475616c206469736b20202020 30303031"));
	CU_ASSERT(replies(&vm, "12 00 00 0005 00", "00 00 06 12 5b"));
	CU_ASSERT(replies(&vm, "12 00 00 0000 00", ""));
	CU_ASSERT_EQUAL(send_cdb(&vm, "12 00 00 0024 00"), SAW_OUTCOME(SCSI_OVERRUN));
	CU_ASSERT_EQUAL(send_cdb(&vm, "12 00 80 0000 00"), 0x02052400);
	CU_ASSERT(sense_is(&vm, "70 00 05 00000000 0a 00000000 2400 00 c0 0002"));
	tear_down();
}

/* Guests find their disks by these, so they must be the same in every version. */
static void identity_is_pinned(void)
{
	set_up(2048, 512, 0);
	CU_ASSERT(replies(
		&vm, "12 01 80 00ff 00",
		"00 80 0020 3330333133323333333433353336333733383339363136323633363436353636"));
	CU_ASSERT(replies(&vm, "12 01 83 0018 00",
			  "00 83 0048 01 03 00 10 6025653a1be150d6a3b20511e01ca050"));
	tear_down();
}

static void chosen_identity(void)
{
	struct scsi_lun_config config = { .lun = 1,
					  .serial = "vol-7",
					  .wwn = "0x5000C500a1b2c3d4" };
	struct error error;

	set_up(2048, 512, 0);
	config.bdev = make_ram_disk("chosen", 8, 512, 0);
	CU_ASSERT_EQUAL(scsi_port_add(vm.port, &config, &error), 0);
	vm.lun = 1;
	CU_ASSERT(
		replies(&vm, "12 01 83 00ff 00",
			"00 83 0025 01030008 5000c500a1b2c3d4 0201000d 5653435349202020 766f6c2d37"
			"01140004 00000001"));

	config.lun = 2;
	CU_ASSERT_EQUAL(scsi_port_add(vm.port, &config, &error), -EEXIST);
	CU_ASSERT(strstr(error.text, "only once") != NULL);
	config.bdev = make_ram_disk("twin", 8, 512, 0);
	CU_ASSERT_EQUAL(scsi_port_add(vm.port, &config, &error), -EEXIST);
	CU_ASSERT(strstr(error.text, "already has that serial") != NULL);
	config.wwn = "6000c500a1b2c3d4";
	CU_ASSERT_EQUAL(scsi_port_add(vm.port, &config, &error), -EINVAL);
	config.wwn = NULL;
	config.serial = "line\nbreak";
	CU_ASSERT_EQUAL(scsi_port_add(vm.port, &config, &error), -EINVAL);
	CU_ASSERT_PTR_NULL(config.bdev->holder);
	tear_down();
}

static void limits_and_provisioning(void)
{
	set_up(2048, 4096, 0);
	CU_ASSERT(replies(&vm, "12 01 00 00ff 00", "00 00 0007 00 80 83 86 b0 b1 b2"));
	CU_ASSERT(replies(&vm, "12 01 b0 0004 00", "00 b0 003c"));
	CU_ASSERT(replies(&vm, "12 01 b0 00ff 00",
			  "00 b0 003c 01 40 0001 00002000 00000000 00000000 00100000 00000100"
			  "00000200 00000000 0000000000100000 00000020 00000000"
			  "00000000 00000000 00000000"));
	CU_ASSERT(replies(&vm, "12 01 b2 00ff 00", "00 b2 0004 00 e4 02 00"));
	CU_ASSERT_EQUAL(send_cdb(&vm, "12 01 b3 0000 00"), 0x02052400);
	tear_down();
}

static void capacity(void)
{
	struct bdev_memory_config huge = {
		.name = "huge", .nblocks = BIT(33), .block_size = 512, .physical_block_size = 4096
	};

	set_up(2048, 4096, 3);
	CU_ASSERT(replies(&vm, "25 00 00000000 0000 00 00", "000007ff 00001000"));
	CU_ASSERT(replies(&vm, "9e 10 0000000000000000 00000020 00 00",
			  "00000000000007ff 00001000 05 00 c000" ZEROES_16));
	tear_down();

	initiator_open(&vm, "vm", bdev_null_create(&huge, NULL));
	CU_ASSERT(replies(&vm, "25 00 00000000 0000 00 00", "ffffffff 00000200"));
	CU_ASSERT(replies(&vm, "9e 10 0000000000000000 00000010 00 00",
			  "00000001ffffffff 00000200 00 03 8000"));
	CU_ASSERT_EQUAL(send_cdb(&vm, "9c 00 0000000000000000 0000 0000 00 00"), 0x02052000);
	tear_down();
}

static void absent_luns_and_targets(void)
{
	struct scsi_lun_config config = { .target = 255, .lun = 255 };

	set_up(2048, 512, 0);
	config.bdev = make_ram_disk("far", 8, 512, 0);
	CU_ASSERT_EQUAL(scsi_port_add(vm.port, &config, NULL), 0);
	vm.target = 255;
	CU_ASSERT(replies(&vm, "12 00 00 0004 00", "7f 00 06 12"));
	CU_ASSERT(replies(&vm, "a0 00 00 000000 00000400 00 00",
			  "00000008 00000000 00ff000000000000"));
	CU_ASSERT_EQUAL(send_cdb(&vm, TEST_UNIT_READY), 0x02052500);
	vm.lun = 16383;
	CU_ASSERT(replies(&vm, "03 01 00 00 ff 00", "72 05 2500 00000000"));
	vm.target = 254;
	CU_ASSERT_EQUAL(send_cdb(&vm, TEST_UNIT_READY), SAW_OUTCOME(SCSI_NO_TARGET));

	vm.target = vm.lun = 0;
	config = (struct scsi_lun_config){ .lun = 3, .bdev = make_ram_disk("near", 8, 512, 0) };
	CU_ASSERT_EQUAL(scsi_port_add(vm.port, &config, NULL), 0);
	CU_ASSERT_EQUAL(send_cdb(&vm, TEST_UNIT_READY), 0x02063f0e);
	CU_ASSERT_EQUAL(send_cdb(&vm, TEST_UNIT_READY), SAW_GOOD);
	bdev_delete(config.bdev);
	CU_ASSERT(replies(&vm, "a0 00 00 000000 00000400 00 00",
			  "00000008 00000000 0000000000000000"));
	CU_ASSERT_EQUAL(send_cdb(&vm, TEST_UNIT_READY), SAW_GOOD);
	tear_down();
}

static void mode_sense(void)
{
	set_up(2048, 512, 0);
	CU_ASSERT(replies(&vm, "1a 00 3f 00 ff 00",
			  "37 00 10 08 00000800 00000200 010a 00000000000000000000"
			  "0812 0000" ZEROES_16 "0a0a 20 10 00 00 0000 ffff 0000"));
	CU_ASSERT(replies(&vm, "5a 10 4a 00 000000 00ff 00",
			  "0022 00 10 01 00 0010 0000000000000800 00000000 00000200"
			  "0a0a 04 00 08 00 0000 0000 0000"));
	CU_ASSERT_EQUAL(send_cdb(&vm, "1a 00 c8 00 00 00"), 0x02053900);
	CU_ASSERT_EQUAL(send_cdb(&vm, "1a 00 0a 02 00 00"), 0x02052400);
	tear_down();
}

static void mode_select(void)
{
	struct initiator other;
	uint8_t block[512] = { 0 };

	set_up(2048, 512, 0);
	initiator_open(&other, "other", disk);
	CU_ASSERT_EQUAL(
		send_list(&vm, "15 10 00 00 10 00", "00000000 0a0a 24 10 08 00 0000 ffff 0000"),
		SAW_GOOD);
	CU_ASSERT_EQUAL(send_cdb(&other, TEST_UNIT_READY), 0x02062a01);
	CU_ASSERT_EQUAL(send_data(&other, "0a 000000 01 00", block, 512), 0x02072702);
	CU_ASSERT(sense_is(&other, "72 07 2702 00000000"));
	CU_ASSERT(replies(&vm, "1a 08 0a 00 04 00", "0f 00 90 00"));

	/* The good page before the bad one has no effect. */
	CU_ASSERT_EQUAL(send_list(&vm, "15 10 00 00 1c 00",
				  "00000000 0a0a 20 10 00 00 0000 ffff 0000"
				  "010a 00 01 0000000000000000"),
			0x02052600);
	CU_ASSERT(sense_is(&vm, "72 05 2600 00000008 02 06 0000 80 0013 00"));
	CU_ASSERT_EQUAL(send_list(&vm, "15 10 00 00 07 00", "00000000 0a0a 20"), 0x02051a00);
	CU_ASSERT_EQUAL(send_list(&vm, "15 10 00 00 0c 00", "00000008 00000000 00001000"),
			0x02052600);

	/* It lasts until the last VM has gone. */
	scsi_port_disconnect(vm.port);
	CU_ASSERT_EQUAL(send_data(&other, "0a 000000 01 00", block, 512), 0x02072702);
	scsi_port_disconnect(other.port);
	CU_ASSERT_EQUAL(send_data(&other, "0a 000000 01 00", block, 512), SAW_GOOD);
	scsi_port_free(other.port);
	tear_down();
}

static void start_and_stop(void)
{
	set_up(2048, 512, 0);
	CU_ASSERT_EQUAL(send_cdb(&vm, "1b 00 00 00 00 00"), SAW_GOOD);
	CU_ASSERT_EQUAL(send_cdb(&vm, TEST_UNIT_READY), 0x02020402);
	CU_ASSERT_EQUAL(send_cdb(&vm, "28 00 00000000 00 0000 00"), 0x02020402);
	CU_ASSERT(replies(&vm, "03 00 00 00 ff 00", "70 00 02 00000000 0a 00000000 0402 00000000"));
	CU_ASSERT_EQUAL(send_cdb(&vm, "1b 00 00 00 03 00"), 0x02052400);
	CU_ASSERT_EQUAL(send_cdb(&vm, "1b 00 00 00 01 00"), SAW_GOOD);
	CU_ASSERT_EQUAL(send_cdb(&vm, TEST_UNIT_READY), SAW_GOOD);
	tear_down();
}

static void supported_commands(void)
{
	set_up(2048, 512, 0);
	CU_ASSERT(replies(&vm, "a3 0c 00 00 0000 00000014 00 00",
			  "000001e8 00000000 00000006 03000000 00000006"));
	CU_ASSERT(replies(&vm, "a3 0c 01 2a 0000 00000200 00 00",
			  "00 03 000a 2a fa ffffffff 3f ffff 00"));
	CU_ASSERT(replies(&vm, "a3 0c 02 9e 0012 00000200 00 00",
			  "00 03 0010 9e 12 ffffffffffffffff ffffffff 00 00"));
	CU_ASSERT(replies(&vm, "a3 0c 01 04 0000 00000200 00 00", "00 01 0000"));
	CU_ASSERT(replies(&vm, "a3 0d 00 000000 00000004 00 00", "dc 03 00 00"));
	CU_ASSERT_EQUAL(send_cdb(&vm, "04 00 00 00 00 00"), 0x02052000);
	CU_ASSERT_EQUAL(send_cdb(&vm, "9e 11"), 0x02052400);
	CU_ASSERT_EQUAL(send_cdb(&vm, "00 00 00 00 00 04"), 0x02052400);
	CU_ASSERT(sense_is(&vm, "70 00 05 00000000 0a 00000000 2400 00 c0 0005"));
	tear_down();
}

static void logs_and_defects(void)
{
	uint8_t blocks[1536] = { 0 };

	set_up(2048, 512, 0);
	CU_ASSERT_EQUAL(send_data(&vm, "0a 000000 03 00", blocks, sizeof(blocks)), SAW_GOOD);
	CU_ASSERT(replies(&vm, "4d 00 40 00 00 0000 00ff 00", "00 00 0004 00 02 03 19"));
	CU_ASSERT(replies(&vm, "4d 00 42 00 00 0000 00ff 00",
			  "82 00 0018 0005 20 08 0000000000000600 0006 20 08 0000000000000000"));
	CU_ASSERT(replies(
		&vm, "4d 00 59 00 00 0000 0020 00",
		"99 00 0050 0001 20 40 0000000000000000 0000000000000001 0000000000000003"));
	CU_ASSERT_EQUAL(send_cdb(&vm, "4d 00 42 00 00 0007 0000 00"), 0x02052400);
	CU_ASSERT(replies(&vm, "37 00 1b 00000000 0020 00", "00 1b 0000"));
	CU_ASSERT(replies(&vm, "b7 08 00000000 00000020 00 00", "00 08 0000 00000000"));
	tear_down();
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(standard_inquiry), TEST(identity_is_pinned),
		TEST(chosen_identity),	TEST(limits_and_provisioning),
		TEST(capacity),		TEST(absent_luns_and_targets),
		TEST(mode_sense),	TEST(mode_select),
		TEST(start_and_stop),	TEST(supported_commands),
		TEST(logs_and_defects), CU_TEST_INFO_NULL,
	};

	use_temporary_state_dir();
	return unit_main("scsi_describe", tests);
}
