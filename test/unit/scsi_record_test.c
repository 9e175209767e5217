/* The record that storage keeps of a unit: its bytes, and each daemon's view of it. */
#include <isa-l/crc.h>
#include <stdio.h>
#include <stdlib.h>

#include "scsi/record.h"
#include "support/unit.h"

#define HERE  0x0123456789abcdef
#define THERE 2
#define NAME  "vm/0123456789abcdef"

static struct scsi_record record;
static struct scsi_state view;

#define PUT(offset, text) memcpy(bytes + (offset), text, sizeof(text) - 1)

static uint8_t bytes[360 + 136 + 8 + 176 + 16];

static void mend_crc(void)
{
	uint32_t crc = crc32_gzip_refl(0, bytes + 16, sizeof(bytes) - 16);

	memcpy(bytes + 12, &crc, sizeof(crc));
}

static void write_version_1(void)
{
	memset(bytes, 0, sizeof(bytes));
	PUT(0, "vscsi-pr\1");
	PUT(16, "\x09");			   /* the serial */
	PUT(72, "\x04");			   /* when the mode last changed */
	PUT(80, "\2");				   /* write through */
	PUT(88, "\7\0\0\0\5\1\0\0\1\0\1\0\1\0\1"); /* the generation, type, APTPL and counts */
	PUT(232, NAME);				   /* the holder */
	PUT(360, "\xa1\0\0\0\0\0\0\0" NAME);
	PUT(496, "\x33");
	PUT(504, NAME);
	PUT(632, "\x08"); /* when its commands were last aborted */
	PUT(680, "\xef\xcd\xab\x89\x67\x45\x23\x01\x55");
	mend_crc();
}

static int decode(size_t length)
{
	return scsi_record_decode((struct bdev_record){ bytes, length }, &record, NULL);
}

static void version_1_is_pinned(void)
{
	struct bdev_record again;

	write_version_1();
	CU_ASSERT_EQUAL_FATAL(decode(sizeof(bytes)), 0);
	CU_ASSERT(record.serial == 9 && record.notices_to_all[NOTICE_MODE_CHANGED] == 4);
	CU_ASSERT_EQUAL(scsi_record_find(&record, NAME)->notices[NOTICE_ABORT], 8);
	CU_ASSERT_EQUAL(scsi_record_receipt(&record, HERE), 0x55);
	scsi_record_view(&record, HERE, &view);
	CU_ASSERT(view.generation == 7 && view.type == 5 && view.survives_reboot);
	CU_ASSERT(view.settings.cache_mode == CACHE_WRITE_THROUGH);
	CU_ASSERT(view.registrants[0].key == 0xa1 && view.stopped_for[0] == (0x33 ^ HERE));
	CU_ASSERT(scsi_holds_reservation(&view, "vm"));

	scsi_record_set_view(&record, HERE, &view);
	again = scsi_record_encode(&record);
	CU_ASSERT(again.bytes == sizeof(bytes) && !memcmp(again.data, bytes, sizeof(bytes)));
	free(again.data);
}

static void damage_and_newer_versions_are_refused(void)
{
	/* A type, a count, the holder, a registrant's daemon, and an initiator's padding. */
	const size_t offsets[] = { 92, 97, 232, 370, 631 };

	write_version_1();
	for (size_t length = 1; length < sizeof(bytes); length++)
		CU_ASSERT_EQUAL(decode(length), -EILSEQ);
	bytes[360]++;
	CU_ASSERT_EQUAL(decode(sizeof(bytes)), -EILSEQ);
	bytes[8] = 2;
	CU_ASSERT_EQUAL(decode(sizeof(bytes)), -EPROTO);
	for (size_t i = 0; i < ARRAY_SIZE(offsets); i++) {
		write_version_1();
		bytes[offsets[i]] = 'x';
		mend_crc();
		CU_ASSERT_EQUAL(decode(sizeof(bytes)), -EILSEQ);
	}
}

static void an_initiator_is_on_one_daemon_at_a_time(void)
{
	write_version_1();
	decode(sizeof(bytes));
	record.state.stopped_for[0] = scsi_stop_entry("vm") ^ HERE;
	scsi_record_view(&record, THERE, &view);
	CU_ASSERT(scsi_reservation_conditions(&view, "vm") && !scsi_is_stopped(&view, "vm"));
	scsi_record_move(&record, "vm", HERE, THERE);
	scsi_record_view(&record, THERE, &view);
	CU_ASSERT(scsi_holds_reservation(&view, "vm") && scsi_is_stopped(&view, "vm"));
	scsi_record_view(&record, HERE, &view);
	CU_ASSERT(scsi_reservation_conditions(&view, "vm") && !scsi_is_stopped(&view, "vm"));
}

static void full_lists_drop_the_oldest_that_can_go(void)
{
	write_version_1();
	decode(sizeof(bytes));
	for (uint64_t daemon = 1; daemon <= MAX_INITIATORS; daemon++) {
		scsi_record_add(&record, scsi_qualify("other", daemon).text);
		scsi_record_set_receipt(&record, (struct scsi_receipt){ daemon, daemon });
	}
	CU_ASSERT(record.initiator_count == MAX_INITIATORS && record.receipt_count == MAX_RECEIPTS);
	CU_ASSERT(scsi_record_find(&record, NAME) &&
		  !scsi_record_find(&record, scsi_qualify("other", 1).text));
	CU_ASSERT(!scsi_record_receipt(&record, HERE) &&
		  scsi_record_receipt(&record, MAX_INITIATORS - MAX_RECEIPTS + 1));
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(version_1_is_pinned),
		TEST(damage_and_newer_versions_are_refused),
		TEST(an_initiator_is_on_one_daemon_at_a_time),
		TEST(full_lists_drop_the_oldest_that_can_go),
		CU_TEST_INFO_NULL,
	};

	return unit_main("scsi_record", tests);
}
