/*
 * A unit's record, as storage might hold it. The input overwrites a valid one, and the checksum is
 * mended, so that the checks behind it are reached.
 */
#include <isa-l/crc.h>
#include <stdlib.h>

#include "scsi/record.h"

#define CHANGE_BYTES 3 /* an offset and a value */
#define CRC_OFFSET   12
#define ROOM_BYTES   (64 * KiB)

static struct scsi_record record;
static struct scsi_state view;

static struct bdev_record valid_record(void)
{
	view = (struct scsi_state){ .type = WRITE_EXCLUSIVE,
				    .holder = "a",
				    .registrant_count = 2,
				    .registrants = { { 1, "a" }, { 2, "b/0000000000000002" } },
				    .stopped_for = { 5 } };
	record = (struct scsi_record){ .serial = 3 };
	scsi_record_set_view(&record, 1, &view);
	scsi_record_set_receipt(&record, (struct scsi_receipt){ 1, 9 });
	return scsi_record_encode(&record);
}

/* What a daemon does with a record that it has accepted. */
static void use_record(void)
{
	scsi_record_view(&record, 1, &view);
	scsi_reservation_conditions(&view, "a");
	scsi_record_set_view(&record, 1, &view);
	scsi_record_move(&record, "b", 2, 1);
	scsi_record_add(&record, scsi_qualify("c", 1).text);
	scsi_record_set_receipt(&record, (struct scsi_receipt){ 7, 7 });
	free(scsi_record_encode(&record).data);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
	static uint8_t room[ROOM_BYTES];
	struct bdev_record stored = valid_record(), again;
	size_t start = CRC_OFFSET + sizeof(uint32_t);

	memset(room, 0, sizeof(room));
	memcpy(room, stored.data, stored.bytes);
	free(stored.data);
	for (size_t at = 2; at + CHANGE_BYTES <= bytes; at += CHANGE_BYTES)
		room[data[at] << 8 | data[at + 1]] = data[at + 2];
	if (bytes >= 2 && data[0] % 2)
		stored.bytes = data[0] / 2 << 8 | data[1];
	if (stored.bytes > start)
		memcpy(room + CRC_OFFSET,
		       &(uint32_t){ crc32_gzip_refl(0, room + start, stored.bytes - start) },
		       sizeof(uint32_t));
	stored.data = memcpy(xalloc(stored.bytes + 1), room, stored.bytes);
	if (scsi_record_decode(stored, &record, NULL) == 0) {
		again = scsi_record_encode(&record);
		if (again.bytes != stored.bytes || scsi_record_decode(again, &record, NULL))
			abort();
		free(again.data);
		use_record();
	}
	free(stored.data);
	return 0;
}
