/* SCSI's byte order, CDB shapes and sense codes. */
#pragma once

#include <endian.h>
#include <string.h>

#include "vscsi/scsi.h"

static inline uint16_t get16(const uint8_t *field)
{
	uint16_t value;

	memcpy(&value, field, sizeof(value));
	return be16toh(value);
}

static inline uint32_t get32(const uint8_t *field)
{
	uint32_t value;

	memcpy(&value, field, sizeof(value));
	return be32toh(value);
}

static inline uint64_t get64(const uint8_t *field)
{
	uint64_t value;

	memcpy(&value, field, sizeof(value));
	return be64toh(value);
}

static inline void put16(uint8_t *field, uint16_t value)
{
	value = htobe16(value);
	memcpy(field, &value, sizeof(value));
}

static inline void put32(uint8_t *field, uint32_t value)
{
	value = htobe32(value);
	memcpy(field, &value, sizeof(value));
}

static inline void put64(uint8_t *field, uint64_t value)
{
	value = htobe64(value);
	memcpy(field, &value, sizeof(value));
}

/* ---- CDBs ---- */

#define CDB_FUA		   0x08 /* in byte 1, as are the next two */
#define CDB_PROTECT	   0xe0
#define CDB_SERVICE_ACTION 0x1f

static inline unsigned cdb_bytes(const uint8_t *cdb)
{
	static const uint8_t by_group[8] = { 6, 10, 10, 0, 16, 12, 0, 0 };

	return by_group[cdb[0] >> 5];
}

/* Where a block command has its length. */
static inline unsigned cdb_length_field(const uint8_t *cdb)
{
	static const uint8_t by_group[8] = { 4, 7, 7, 0, 10, 6, 0, 0 };

	return by_group[cdb[0] >> 5];
}

/* The transfer, allocation or parameter list length of a command of the usual shape. */
static inline uint32_t cdb_length(const uint8_t *cdb)
{
	const uint8_t *field = cdb + cdb_length_field(cdb);

	return cdb_bytes(cdb) == 6 ? *field : cdb_bytes(cdb) == 10 ? get16(field) : get32(field);
}

static inline struct block_range cdb_range(const uint8_t *cdb)
{
	if (likely(cdb[0] >= 0x20 && cdb[0] < 0x80))
		return (struct block_range){ get32(cdb + 2), get16(cdb + 7) };
	if (cdb[0] >= 0xa0)
		return (struct block_range){ get32(cdb + 2), get32(cdb + 6) };
	if (cdb[0] >= 0x80)
		return (struct block_range){ get64(cdb + 2), get32(cdb + 10) };
	return (struct block_range){ get32(cdb) & 0x1fffff, cdb[4] ? cdb[4] : 256 };
}

/* ---- How a command ends: a status, a sense key, and an additional sense code ---- */

#define CHECK(key, code, qualifier) (0x02 << 24 | (key) << 16 | (code) << 8 | (qualifier))

enum scsi_verdict {
	GOOD = 0,
	BUSY = 0x08 << 24,
	RESERVATION_CONFLICT = 0x18 << 24,

	NOT_READY_START_NEEDED = CHECK(0x2, 0x04, 0x02),

	WRITE_ERROR = CHECK(0x3, 0x0c, 0x00),
	UNRECOVERED_READ_ERROR = CHECK(0x3, 0x11, 0x00),

	LOGICAL_UNIT_FAILURE = CHECK(0x4, 0x3e, 0x01),
	INTERNAL_TARGET_FAILURE = CHECK(0x4, 0x44, 0x00),

	OPERATION_IN_PROGRESS = CHECK(0x5, 0x00, 0x16),
	PARAMETER_LIST_LENGTH_ERROR = CHECK(0x5, 0x1a, 0x00),
	INVALID_OPCODE = CHECK(0x5, 0x20, 0x00),
	LBA_OUT_OF_RANGE = CHECK(0x5, 0x21, 0x00),
	INVALID_FIELD_IN_CDB = CHECK(0x5, 0x24, 0x00),
	LOGICAL_UNIT_NOT_SUPPORTED = CHECK(0x5, 0x25, 0x00),
	INVALID_FIELD_IN_PARAMETER_LIST = CHECK(0x5, 0x26, 0x00),
	INVALID_RELEASE = CHECK(0x5, 0x26, 0x04),
	TOO_MANY_TARGET_DESCRIPTORS = CHECK(0x5, 0x26, 0x06),
	UNSUPPORTED_TARGET_DESCRIPTOR = CHECK(0x5, 0x26, 0x07),
	TOO_MANY_SEGMENT_DESCRIPTORS = CHECK(0x5, 0x26, 0x08),
	UNSUPPORTED_SEGMENT_DESCRIPTOR = CHECK(0x5, 0x26, 0x09),
	INLINE_DATA_LENGTH_EXCEEDED = CHECK(0x5, 0x26, 0x0b),
	SAVING_NOT_SUPPORTED = CHECK(0x5, 0x39, 0x00),
	INSUFFICIENT_RESOURCES = CHECK(0x5, 0x55, 0x03),
	INSUFFICIENT_REGISTRATION_RESOURCES = CHECK(0x5, 0x55, 0x04),

	DEVICE_RESET_OCCURRED = CHECK(0x6, 0x29, 0x03),
	NEXUS_LOSS_OCCURRED = CHECK(0x6, 0x29, 0x07),
	MODE_PARAMETERS_CHANGED = CHECK(0x6, 0x2a, 0x01),
	RESERVATIONS_PREEMPTED = CHECK(0x6, 0x2a, 0x03),
	RESERVATIONS_RELEASED = CHECK(0x6, 0x2a, 0x04),
	REGISTRATIONS_PREEMPTED = CHECK(0x6, 0x2a, 0x05),
	CAPACITY_CHANGED = CHECK(0x6, 0x2a, 0x09),
	REPORTED_LUNS_CHANGED = CHECK(0x6, 0x3f, 0x0e),

	WRITE_PROTECTED = CHECK(0x7, 0x27, 0x00),
	SOFTWARE_WRITE_PROTECTED = CHECK(0x7, 0x27, 0x02),
	SPACE_ALLOCATION_FAILED = CHECK(0x7, 0x27, 0x07),

	COPY_ABORTED = CHECK(0xa, 0x00, 0x00),
	UNREACHABLE_COPY_TARGET = CHECK(0xa, 0x08, 0x04),
	INCORRECT_COPY_TARGET_TYPE = CHECK(0xa, 0x0d, 0x03),
	UNEXPECTED_INEXACT_SEGMENT = CHECK(0xa, 0x26, 0x0a),

	GUARD_CHECK_FAILED = CHECK(0xb, 0x10, 0x01),
	APP_TAG_CHECK_FAILED = CHECK(0xb, 0x10, 0x02),
	REF_TAG_CHECK_FAILED = CHECK(0xb, 0x10, 0x03),

	MISCOMPARE_DURING_VERIFY = CHECK(0xe, 0x1d, 0x00),
};
