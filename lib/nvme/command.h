/* Commands and completions, as every transport carries them. */
#pragma once

#include "vscsi/nvme.h"

#define NVME_PSDT_SGL	    (1 << 6) /* in a command's flags */
#define NVME_STATUS_MASK    0x7ff
#define NVME_LOG2_SQE_BYTES 6
#define NVME_LOG2_CQE_BYTES 4

/* A command ID names a slot in its low bits. The rest tells that slot's uses apart. */
#define NVME_SLOT_BITS	       10
#define NVME_MAX_QUEUE_ENTRIES (1 << NVME_SLOT_BITS)

struct nvme_sgl_descriptor {
	uint64_t address;
	uint32_t bytes;
	uint8_t reserved[3];
	uint8_t type;
};

struct nvme_command {
	uint8_t opcode;
	uint8_t flags;
	uint16_t id;
	uint32_t nsid;
	uint64_t reserved;
	uint64_t metadata;
	union {
		uint64_t prp[2];
		struct nvme_sgl_descriptor sgl;
	};
	union {
		struct {
			uint32_t dword10, dword11, dword12, dword13, dword14, dword15;
		};
		struct {
			uint64_t lba;
			uint16_t last_block; /* the count, less one */
			uint16_t control;
			uint32_t hints;
			uint32_t ref_tag;
			uint16_t app_tag, app_mask;
		};
	};
};

struct nvme_completion {
	uint32_t result;
	uint32_t reserved;
	uint16_t sq_head, sq_id;
	uint16_t id;
	uint16_t status_and_phase;
};

_Static_assert(sizeof(struct nvme_command) == 1 << NVME_LOG2_SQE_BYTES, "wire format");
_Static_assert(sizeof(struct nvme_completion) == 1 << NVME_LOG2_CQE_BYTES, "wire format");

/* The status code type and code. */
static inline uint16_t nvme_status_of(const struct nvme_completion *completion)
{
	return completion->status_and_phase >> 1 & NVME_STATUS_MASK;
}

static inline unsigned nvme_status_type(uint16_t status)
{
	return (status & NVME_STATUS_MASK) >> NVME_SCT_SHIFT;
}
