/* Reservations among three initiators, and the file that keeps them. */
#include <isa-l/crc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "support/initiator.h"
#include "support/unit.h"

#define READ_KEYS	 "5e 00 0000000000 0400 00"
#define READ_RESERVATION "5e 01 0000000000 0400 00"

enum {
	REGISTER,
	RESERVE,
	RELEASE,
	CLEAR,
	PREEMPT,
	PREEMPT_AND_ABORT,
	REGISTER_AND_IGNORE,
};

static struct initiator a, b, c;
static struct bdev *disk;
static char *state_path;

static void connect_all(void)
{
	initiator_open(&a, "a", disk);
	initiator_open(&b, "b", disk);
	initiator_open(&c, "c", disk);
}

static void free_all(void)
{
	scsi_port_free(a.port);
	scsi_port_free(b.port);
	scsi_port_free(c.port);
}

static void make_disk(void)
{
	unlink(state_path);
	disk = make_ram_disk("0123456789abcdef", 64, 512, 0);
}

static void tear_down(void)
{
	free_all();
	bdev_delete_all();
}

static uint32_t out(struct initiator *from, uint8_t action, uint8_t type, uint8_t key,
		    uint8_t action_key)
{
	uint8_t cdb[SCSI_CDB_BYTES] = { 0x5f, action, type, [8] = 24 };
	uint8_t list[24] = { [7] = key, [15] = action_key };

	return initiator_run(from, cdb, SCSI_TO_DEVICE, list, sizeof(list));
}

/* With a and b registered. */
static void set_up(void)
{
	make_disk();
	connect_all();
	CU_ASSERT_EQUAL(out(&a, REGISTER, 0, 0, 0xa), SAW_GOOD);
	CU_ASSERT_EQUAL(out(&b, REGISTER_AND_IGNORE, 0, 0x77, 0xb), SAW_GOOD);
}

static uint32_t ready(struct initiator *from)
{
	return send_cdb(from, "00 00 00 00 00 00");
}

static bool may(struct initiator *from, const char *access)
{
	uint8_t block[512];
	uint32_t reading = fetch_data(from, "08 000000 01 00", block, sizeof(block));
	uint32_t writing = send_data(from, "0a 000000 01 00", block, sizeof(block));

	return reading == (strchr(access, 'r') ? SAW_GOOD : SAW_CONFLICT) &&
	       writing == (strchr(access, 'w') ? SAW_GOOD : SAW_CONFLICT);
}

static void six_types(void)
{
	static const struct {
		uint8_t type;
		const char *registrant, *stranger;
		uint32_t after_release;
	} cases[] = {
		{ 1, "r", "r", SAW_GOOD },    { 3, "", "", SAW_GOOD },
		{ 5, "rw", "r", 0x02062a04 }, { 6, "rw", "", 0x02062a04 },
		{ 7, "rw", "r", 0x02062a04 }, { 8, "rw", "", 0x02062a04 },
	};

	set_up();
	for (unsigned i = 0; i < ARRAY_SIZE(cases); i++) {
		uint8_t type = cases[i].type;

		CU_ASSERT_EQUAL(out(&a, RESERVE, type, 0xa, 0), SAW_GOOD);
		CU_ASSERT(may(&a, "rw") && may(&b, cases[i].registrant) &&
			  may(&c, cases[i].stranger));
		CU_ASSERT_EQUAL(ready(&c), SAW_GOOD);
		CU_ASSERT_EQUAL(out(&b, RESERVE, type, 0xb, 0),
				type >= 7 ? SAW_GOOD : SAW_CONFLICT);
		CU_ASSERT_EQUAL(out(&a, RELEASE, type == 1 ? 3 : 1, 0xa, 0), 0x02052604);
		CU_ASSERT_EQUAL(out(&a, RELEASE, type, 0xa, 0), SAW_GOOD);
		CU_ASSERT_EQUAL(ready(&b), cases[i].after_release);
		CU_ASSERT(may(&a, "rw") && may(&b, "rw") && may(&c, "rw"));
	}
	CU_ASSERT_EQUAL(out(&a, RESERVE, 2, 0xa, 0), 0x02052400);
	CU_ASSERT_EQUAL(out(&a, RESERVE, 1, 0xb, 0), SAW_CONFLICT);
	CU_ASSERT_EQUAL(out(&c, RESERVE, 1, 0, 0), SAW_CONFLICT);
	tear_down();
}

static void reports(void)
{
	set_up();
	CU_ASSERT(replies(&c, READ_RESERVATION, "00000002 00000000"));
	out(&b, RESERVE, 5, 0xb, 0);
	CU_ASSERT(replies(&c, READ_KEYS, "00000002 00000010 000000000000000a 000000000000000b"));
	CU_ASSERT(replies(&c, READ_RESERVATION,
			  "00000002 00000010 000000000000000b 00000000 00 05 0000"));
	CU_ASSERT(replies(&c, "5e 02 0000000000 0400 00", "0008 15 b0 ea01 0000"));
	CU_ASSERT(replies(&c, "5e 03 0000000000 0400 00",
			  "00000002 00000060"
			  "000000000000000a 00000000 00 00 00000000 0001 00000018"
			  "05 00 0014 6100000000000000000000000000000000000000"
			  "000000000000000b 00000000 01 05 00000000 0001 00000018"
			  "05 00 0014 6200000000000000000000000000000000000000"));
	tear_down();
}

static void preempting(void)
{
	set_up();
	out(&c, REGISTER, 0, 0, 0xc);
	out(&a, RESERVE, 5, 0xa, 0);
	CU_ASSERT_EQUAL(out(&b, PREEMPT, 3, 0xb, 0x99), SAW_CONFLICT);
	CU_ASSERT_EQUAL(out(&b, PREEMPT, 3, 0xb, 0), 0x02052600);
	CU_ASSERT_EQUAL(out(&b, PREEMPT_AND_ABORT, 3, 0xb, 0xa), SAW_GOOD);
	CU_ASSERT_EQUAL(ready(&a), 0x02062a05);
	CU_ASSERT_EQUAL(ready(&c), 0x02062a04);
	CU_ASSERT(may(&a, "") && may(&b, "rw") && may(&c, ""));

	/* With all registrants, key 0 takes it from everybody. */
	CU_ASSERT_EQUAL(out(&b, PREEMPT, 8, 0xb, 0xb), SAW_GOOD);
	CU_ASSERT_EQUAL(ready(&c), 0x02062a04);
	CU_ASSERT_EQUAL(out(&c, PREEMPT, 1, 0xc, 0), SAW_GOOD);
	CU_ASSERT_EQUAL(ready(&b), 0x02062a05);
	CU_ASSERT(replies(&a, READ_KEYS, "00000006 00000008 000000000000000c"));
	CU_ASSERT(may(&b, "r"));
	tear_down();
}

static void leaving_and_clearing(void)
{
	set_up();
	out(&a, RESERVE, 8, 0xa, 0);
	CU_ASSERT_EQUAL(out(&a, REGISTER, 0, 0xb, 0), SAW_CONFLICT);
	CU_ASSERT_EQUAL(out(&a, REGISTER, 0, 0xa, 0), SAW_GOOD);
	CU_ASSERT(may(&a, "") && may(&b, "rw"));
	CU_ASSERT_EQUAL(out(&b, REGISTER, 0, 0xb, 0), SAW_GOOD);
	CU_ASSERT(may(&a, "rw"));

	out(&a, REGISTER, 0, 0, 0xa);
	out(&b, REGISTER, 0, 0, 0xb);
	out(&a, RESERVE, 3, 0xa, 0);
	CU_ASSERT_EQUAL(scsi_manage(b.port, SCSI_LOGICAL_UNIT_RESET, 0, 0, 0), SCSI_TMF_COMPLETE);
	CU_ASSERT(ready(&a) == 0x02062903 && ready(&b) == 0x02062903 && ready(&c) == 0x02062903);
	CU_ASSERT(may(&b, ""));
	CU_ASSERT_EQUAL(out(&b, CLEAR, 0, 0xb, 0), SAW_GOOD);
	CU_ASSERT(ready(&a) == 0x02062a03 && may(&a, "rw") && may(&c, "rw"));
	CU_ASSERT(replies(&a, READ_KEYS, "00000007 00000000"));
	tear_down();
}

static void reserve_and_release(void)
{
	make_disk();
	connect_all();
	CU_ASSERT_EQUAL(send_cdb(&a, "16"), SAW_GOOD);
	CU_ASSERT(send_cdb(&b, "56") == SAW_CONFLICT && send_cdb(&b, "17") == SAW_GOOD);
	CU_ASSERT(may(&a, "rw") && may(&b, "") && ready(&b) == SAW_CONFLICT);
	CU_ASSERT(replies(&b, "12 00 00 0001 00", "00"));
	CU_ASSERT_EQUAL(out(&a, REGISTER, 0, 0, 0xa), SAW_CONFLICT);

	free_all(); /* as in a restart */
	connect_all();
	CU_ASSERT(may(&b, ""));
	scsi_port_disconnect(a.port);
	CU_ASSERT_EQUAL(send_cdb(&b, "16"), SAW_GOOD);
	scsi_manage(c.port, SCSI_LOGICAL_UNIT_RESET, 0, 0, 0);
	CU_ASSERT(ready(&c) == 0x02062903 && may(&c, "rw"));

	out(&c, REGISTER, 0, 0, 0xc);
	CU_ASSERT_EQUAL(send_cdb(&c, "16"), SAW_CONFLICT);
	tear_down();
}

static void write_through_outlasts_the_last_initiator(void)
{
	uint8_t page[24];

	make_disk();
	disk->write_cache = true;
	initiator_open(&a, "a", disk);
	CU_ASSERT_EQUAL(fetch_data(&a, "1a 08 08 00 18 00", page, sizeof(page)), SAW_GOOD);
	CU_ASSERT_EQUAL(page[6] & 0x04, 0x04);
	memset(page, 0, 4);
	page[6] &= ~0x04;
	CU_ASSERT_EQUAL(send_data(&a, "15 10 00 00 18 00", page, sizeof(page)), SAW_GOOD);

	scsi_port_disconnect(a.port);
	scsi_port_resume(a.port);
	CU_ASSERT_EQUAL(fetch_data(&a, "1a 08 08 00 18 00", page, sizeof(page)), SAW_GOOD);
	CU_ASSERT_EQUAL(page[6] & 0x04, 0);
	scsi_port_free(a.port);
	bdev_delete_all();
}

static void a_reader_cannot_shut_others_out(void)
{
	struct initiator reader = { .port = scsi_port_create("reader", NULL, NULL) };

	make_disk();
	connect_all();
	scsi_port_add(reader.port, &(struct scsi_lun_config){ .bdev = disk, .read_only = true },
		      NULL);
	CU_ASSERT_EQUAL(send_cdb(&reader, "16"), 0x02072700);
	CU_ASSERT_EQUAL(send_cdb(&reader, "1b 00 00 00 00 00"), 0x02072700);
	CU_ASSERT_EQUAL(out(&reader, REGISTER, 0, 0, 1), 0x02072700);
	scsi_manage(reader.port, SCSI_LOGICAL_UNIT_RESET, 0, 0, 0);
	CU_ASSERT(ready(&reader) == 0x02062903 && may(&a, "rw"));
	scsi_port_free(reader.port);
	tear_down();
}

/* Version 1: stopped, at generation 9, with "a" holding type 3 under key 0x1122334455667788. */
static void make_file(uint8_t file[520], const char *host, bool aptpl)
{
	uint32_t crc;

	memset(file, 0, 520);
	from_hex("76736373692d6c75 01000000", file);
	memcpy(file + 16, host, strlen(host));
	from_hex("0102030405060708090a0b0c0d0e0f10", file + 80); /* a boot that is not this one */
	from_hex("00 00 00 01 00 00 0000", file + 112);
	from_hex(aptpl ? "09000000 03 01 0100 61" : "09000000 03 00 0100 61", file + 248);
	from_hex("8877665544332211 61", file + 384);
	crc = crc32_gzip_refl(0, file + 16, 504);
	memcpy(file + 12, &crc, sizeof(crc));
}

static void start_from_file(const char *host, bool aptpl)
{
	uint8_t file[520];

	make_disk();
	make_file(file, host, aptpl);
	file_replace(state_path, file, sizeof(file), NULL);
	connect_all();
}

static void stored_state_is_pinned(void)
{
	char host[64] = { 0 };

	start_from_file("another host", false);
	CU_ASSERT(replies(&b, READ_RESERVATION,
			  "00000009 00000010 1122334455667788 00000000 00 03 0000"));
	CU_ASSERT_EQUAL(ready(&a), 0x02020402);
	tear_down();

	gethostname(host, sizeof(host) - 1);
	start_from_file(host, true);
	CU_ASSERT(replies(&b, READ_KEYS, "00000000 00000008 1122334455667788"));
	CU_ASSERT(may(&a, "rw") && may(&b, ""));
	tear_down();

	start_from_file(host, false);
	CU_ASSERT(replies(&b, READ_KEYS, "00000000 00000000"));
	CU_ASSERT(may(&b, "rw"));
	tear_down();
}

/* Version 2: the same, but stopped for "b" alone. */
static void a_stop_is_one_initiators_own(void)
{
	uint8_t file[520 + 1024] = { 0 };
	uint32_t crc;

	make_disk();
	make_file(file, "another host", false);
	file[8] = 2;
	file[115] = 0;
	from_hex("31d482859efea874", file + 520);
	crc = crc32_gzip_refl(0, file + 16, sizeof(file) - 16);
	memcpy(file + 12, &crc, sizeof(crc));
	file_replace(state_path, file, sizeof(file), NULL);
	connect_all();
	CU_ASSERT(may(&a, "rw") && ready(&b) == 0x02020402 && ready(&c) == SAW_GOOD);

	CU_ASSERT_EQUAL(send_cdb(&a, "1b 00 00 00 00 00"), SAW_GOOD);
	CU_ASSERT_EQUAL(send_cdb(&c, "1b 00 00 00 01 00"), SAW_GOOD);
	CU_ASSERT_EQUAL(send_cdb(&b, "1b 00 00 00 01 00"), SAW_GOOD);
	free_all(); /* as in a restart */
	connect_all();
	CU_ASSERT(ready(&a) == 0x02020402 && ready(&b) == SAW_GOOD && ready(&c) == SAW_GOOD);
	CU_ASSERT(may(&b, ""));
	scsi_port_disconnect(a.port);
	scsi_port_resume(a.port);
	CU_ASSERT(may(&a, "rw"));
	tear_down();
}

static bool is_refused(const uint8_t *file, size_t bytes, const char *reason)
{
	struct scsi_port *port = scsi_port_create("a", NULL, NULL);
	struct error error;
	int rc;

	file_replace(state_path, file, bytes, NULL);
	rc = scsi_port_add(port, &(struct scsi_lun_config){ .bdev = disk }, &error);
	scsi_port_free(port);
	return rc && strstr(error.text, reason) && strstr(error.text, state_path);
}

static void bad_files_are_refused(void)
{
	uint8_t file[520];

	make_disk();
	make_file(file, "another host", false);
	CU_ASSERT(is_refused(file, 0, "damaged") && is_refused(file, 519, "damaged"));
	file[390] ^= 1;
	CU_ASSERT(is_refused(file, sizeof(file), "damaged"));
	file[8] = 3;
	CU_ASSERT(is_refused(file, sizeof(file), "newer version"));
	bdev_delete_all();
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(six_types),
		TEST(reports),
		TEST(preempting),
		TEST(leaving_and_clearing),
		TEST(reserve_and_release),
		TEST(write_through_outlasts_the_last_initiator),
		TEST(a_reader_cannot_shut_others_out),
		TEST(stored_state_is_pinned),
		TEST(a_stop_is_one_initiators_own),
		TEST(bad_files_are_refused),
		CU_TEST_INFO_NULL,
	};

	state_path =
		xasprintf("%s/30313233-3435-3637-3839-616263646566.lu", use_temporary_state_dir());
	return unit_main("scsi_reservations", tests);
}
