/* The PDUs of NVMe/TCP. Their fields are little-endian, as is this host. */
#pragma once

#include <isa-l/crc.h>

#include "nvme/command.h"

enum pdu_type {
	PDU_IC_REQ = 0,
	PDU_IC_RESP = 1,
	PDU_H2C_TERM_REQ = 2,
	PDU_C2H_TERM_REQ = 3,
	PDU_CAPSULE_CMD = 4,
	PDU_CAPSULE_RESP = 5,
	PDU_H2C_DATA = 6,
	PDU_C2H_DATA = 7,
	PDU_R2T = 9,
};

/* The first two also ask for digests, and grant them. */
enum pdu_flag {
	PDU_HEADER_DIGEST = 1 << 0,
	PDU_DATA_DIGEST = 1 << 1,
	PDU_LAST = 1 << 2,
	PDU_SUCCESS = 1 << 3, /* no response follows this data */
};

/* Why a connection is terminated. */
enum pdu_error {
	PDU_INVALID_FIELD = 1,
	PDU_OUT_OF_SEQUENCE = 2,
	PDU_BAD_HEADER_DIGEST = 3,
	PDU_OUT_OF_RANGE = 4,
	PDU_UNSUPPORTED = 6,
};

#define PDU_DIGEST_BYTES     4
#define PDU_MAX_HEADER_BYTES 256 /* with its digest and padding */
#define PDU_MAX_ALIGNMENT    31
#define PDU_MIN_H2C_DATA     4096
#define PDU_ADMIN_IN_CAPSULE 8192 /* what any admin or fabrics command may carry */

/* The two kinds of SGL descriptor. */
#define PDU_SGL_IN_CAPSULE 0x01
#define PDU_SGL_TRANSPORT  0x5a

struct pdu_header {
	uint8_t type;
	uint8_t flags;
	uint8_t header_bytes; /* without the digest */
	uint8_t data_offset;
	uint32_t total_bytes;
};

/* ICReq and ICResp. */
struct pdu_initialize {
	struct pdu_header header;
	uint16_t version;
	uint8_t alignment; /* that the sender wants of data, in dwords less one */
	uint8_t digests;
	uint32_t limit; /* ICReq: R2Ts for one command, less one. ICResp: bytes in an H2CData. */
	uint8_t reserved[112];
};

struct pdu_terminate {
	struct pdu_header header;
	uint16_t error;
	uint8_t information[4];
	uint8_t reserved[10];
};

struct pdu_command {
	struct pdu_header header;
	struct nvme_command command;
};

struct pdu_response {
	struct pdu_header header;
	struct nvme_completion completion;
};

/* H2CData, C2HData and R2T. */
struct pdu_transfer {
	struct pdu_header header;
	uint16_t command_id;
	uint16_t tag;
	uint32_t offset;
	uint32_t bytes;
	uint32_t reserved;
};

_Static_assert(sizeof(struct pdu_initialize) == 128, "wire format");
_Static_assert(sizeof(struct pdu_terminate) == 24, "wire format");
_Static_assert(sizeof(struct pdu_command) == 72, "wire format");
_Static_assert(sizeof(struct pdu_response) == 24, "wire format");
_Static_assert(sizeof(struct pdu_transfer) == 24, "wire format");

/* CRC32C. `digest` is that of the bytes before these, or 0. */
static inline uint32_t pdu_digest(uint32_t digest, const void *data, size_t bytes)
{
	return ~crc32_iscsi((uint8_t *)data, (int)bytes, ~digest);
}
