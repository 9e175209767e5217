/*
 * A simulated NVMe drive, as a library to preload into any daemon that uses VFIO. It answers the
 * VFIO ioctls and replaces nothing else. The drive must reach the daemon's queues and share a
 * thread with the guests, so vscsi-perf runs in the daemon's process too. See simulated.py.
 *
 * SIMULATOR_LATENCY_US is the time from a doorbell to the completion. The library's threads run on
 * the core SIMULATOR_CORE. Data moves only within the first SIMULATOR_KEPT_MIB.
 */
#pragma once

#include "vscsi/util.h"

#define DRIVE_QUEUES	    129 /* with the admin queue; SPDK takes one for each VM */
#define DRIVE_QUEUE_ENTRIES 4096
#define DRIVE_BLOCKS	    BIT(31) /* of 512 bytes */
#define DRIVE_BAR_BYTES	    (64 * KiB)

#define STATUS_INVALID_OPCODE 0x4001
#define STATUS_INVALID_FIELD  0x4002
#define STATUS_OUT_OF_RANGE   0x4080

struct command {
	uint8_t opcode, flags;
	uint16_t id;
	uint32_t namespace;
	uint64_t unused[2];
	uint64_t prp[2];
	uint32_t dword10, dword11, dword12, more[3];
};

struct completion_entry {
	uint32_t result, unused;
	uint32_t sq_head_and_id;
	uint32_t id_and_status;
};

/* A submission queue, and the completion queue of the same number. */
struct queue {
	const struct command *sq; /* NULL while there is none */
	struct completion_entry *cq;
	uint32_t sq_entries, cq_entries;
	uint32_t sq_head, sq_tail; /* a command leaves the queue as it completes */
	uint32_t cq_head, cq_tail;
	uint32_t phase;
	uint32_t id;
	uint32_t *sq_doorbell, *cq_doorbell;
};

/* vfio.c */
void *iommu_translate(uint64_t iova, size_t bytes); /* NULL unless it is all mapped */
unsigned long setting(const char *name);
void start_thread(void *(*function)(void *));
_Noreturn void give_up(const char *why);

/* drive.c */
void drive_start(uint8_t *bar);
uint64_t drive_completed(void); /* reads and writes */
void drive_create_cq(unsigned id, void *memory, uint32_t entries);
void drive_create_sq(unsigned id, const void *memory, uint32_t entries); /* NULL deletes it */

/* One other thread may play the I/O queues. Between such spells the drive's own thread does. */
void drive_take_over(void);
bool drive_poll(uint64_t now_ns);
void drive_hand_back(void);

/* medium.c */
uint64_t medium_start(void); /* returns how many blocks it keeps */
void medium_transfer(const struct command *command, uint64_t lba, bool is_write);

/* admin.c. Returns the status, or -1 for a command that stays outstanding. */
int admin_execute(const struct command *command, uint32_t *result);

/* guests.c */
void guests_start(void);
