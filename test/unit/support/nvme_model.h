/*
 * A strict NVMe controller, on a thread of its own. It counts as a violation whatever the
 * specification forbids a host, and shares no constant or structure with the driver.
 */
#pragma once

#include <pthread.h>

#include "vscsi/nvme.h"

#define MODEL_NAMESPACES 4
#define MODEL_QUEUES	 9 /* with the admin queue */

struct model_namespace {
	uint32_t id; /* 0 if there is none */
	uint64_t nblocks;
	uint8_t block_shift;
	uint8_t metadata_bytes, pi_type;
	bool interleaved;
	uint8_t command_set;
	uint8_t uuid[16], nguid[16], eui64[8];
	bool deallocates_to_ones; /* though it takes the Deallocate bit in Write Zeroes */
	uint16_t boundary_blocks, write_granularity_blocks, atomic_blocks;
};

/* Zero is the least that a drive may offer, or else a usual value. */
struct model_config {
	uint16_t vendor_id, device_id;
	bool version_1_0;
	unsigned ready_ms; /* to start, to stop and to shut down */
	unsigned doorbell_shift;
	unsigned min_page_shift;
	unsigned queue_entries;
	unsigned queues;
	uint8_t transfer_shift; /* MDTS */
	uint8_t sgl;		/* 1: any alignment, 2: dwords */
	bool optional_commands;
	uint8_t zeroes_shift; /* WZSL */
	uint32_t deallocate_blocks;
	bool write_cache; /* which a reset drops, unless the drive was shut down first */
	bool reorders;
	bool left_starting;	/* by its last user */
	uint16_t atomic_blocks; /* AWUPF */
	uint16_t ready_units;	/* CRTO, in 500 ms; CAP.TO is always 1 */
	uint8_t command_sets;	/* flips these bits of CAP.CSS, which has NVM */

	/* As some real drives stray. */
	bool broken_write_zeroes, no_descriptor_list, wants_medium_priority;
	unsigned deaf_ms; /* CSTS must not be read for this long after a disable */
	struct model_namespace namespaces[MODEL_NAMESPACES];
};

/* A test may set these at any time. */
struct model_faults {
	_Atomic bool stalls;	   /* takes I/O commands, and leaves them for later */
	_Atomic unsigned losses;   /* this many I/O commands never complete */
	_Atomic unsigned failures; /* this many end with `failure_status` */
	_Atomic uint16_t failure_status;
	_Atomic bool completes_twice; /* the last command, in place of the next */
	_Atomic bool fatal;	      /* until it is disabled */
	_Atomic bool honours_aborts;
	_Atomic unsigned admin_losses;
	_Atomic unsigned identify_failures[4]; /* by CNS; these end with `failure_status` too */
	_Atomic bool ignores_shutdown, ignores_disable, ignores_enable;
	_Atomic bool ignores_function_reset, ignores_bus_master;
	_Atomic bool wanted_back;
	_Atomic unsigned absent_reads; /* this many reads of CSTS find the link down */
};

struct model_counts {
	_Atomic unsigned violations;
	_Atomic unsigned fetched, executed, with_sgl, with_checks, deallocating_zeroes;
	_Atomic unsigned by_opcode[256];	     /* I/O commands */
	_Atomic unsigned sq_doorbells, cq_doorbells; /* of I/O queues; close writes may merge */
	_Atomic unsigned enables, function_resets, aborts, logs_read;
	_Atomic unsigned orderly_shutdowns; /* with every I/O queue deleted first */
	_Atomic bool open;
};

struct model_command {
	uint32_t dword[16];
	uint16_t queue;
	bool lost;
};

struct model_ring {
	uint64_t iova;
	uint32_t entries; /* 0 if it does not exist */
	uint32_t head, tail;
	bool phase;
};

/* What reads see, and what a loss of power would leave. Tuples follow all the data. */
struct model_store {
	uint8_t *cached, *medium;
	bool differ;
};

#define MODEL_DATA_BYTES  (4 * MiB)
#define MODEL_STORE_BYTES (MODEL_DATA_BYTES + MODEL_DATA_BYTES / 64)

struct nvme_model {
	struct nvme_function function;
	char address[8];
	struct model_config config;
	struct model_faults faults;
	struct model_counts counts;
	struct model_store stores[MODEL_NAMESPACES];

	/* The rest is the model's own, under its lock. */
	pthread_mutex_t lock;
	pthread_t thread;
	_Atomic bool stopping;
	int bar_fd;
	struct shared_map *bar;
	bool removed, memory_disabled, bus_master, ready, shut_down;
	uint32_t registers[32];
	uint64_t changed_ns, deaf_until_ns;
	uint64_t power_cycles;
	unsigned granted_queues;
	struct model_ring sq[MODEL_QUEUES], cq[MODEL_QUEUES];
	struct model_command pending[MODEL_QUEUES * 1024];
	unsigned pending_count;
	uint16_t last_completed_id;
	unsigned short random_state[3];
	uint32_t wanted_events, event, unread_log;
	int event_command_id; /* -1 if none waits */
};

struct nvme_model *nvme_model_create(const struct model_config *config);
void nvme_model_free(struct nvme_model *model);

/* In place of nvme_vfio_open(), with the model's `address`. */
struct nvme_function *nvme_model_open(const char *address, struct error *error);

/* Does all that the doorbells ask for. Its thread does this now and then, until `stopping`. */
void nvme_model_step(struct nvme_model *model);

/* Pulls the drive: registers read as all ones, and touching the BAR raises SIGBUS. */
void nvme_model_remove(struct nvme_model *model);

/* Puts it back, once the driver has closed it. That is a power cycle. */
void nvme_model_insert(struct nvme_model *model);

/* Behind the driver's back. It clears Memory Enable and Bus Master Enable. */
void nvme_model_reset_link(struct nvme_model *model, bool cycles_power);

/* With `announce`, an asynchronous event tells of it. */
void nvme_model_change_namespace(struct nvme_model *model, unsigned index,
				 const struct model_namespace *ns, bool announce);
void nvme_model_warn_of_health(struct nvme_model *model);
void nvme_model_report_error(struct nvme_model *model, uint8_t kind); /* by an event */

/* Whether the medium has these bytes, and so would after a loss of power. */
bool nvme_model_medium_has(struct nvme_model *model, unsigned index, uint64_t offset,
			   const void *data, size_t bytes);

/* ---- Among the model's files ---- */

/* Counts a violation unless `holds`, and returns `holds`. */
#define model_require(model, holds) model_check(model, holds, #holds)
bool model_check(struct nvme_model *model, bool holds, const char *rule);

void *model_reach(struct nvme_model *model, uint64_t iova, size_t bytes);
void model_post(struct nvme_model *model, unsigned queue, uint16_t id, uint16_t status,
		uint32_t result);
bool model_transfer(struct nvme_model *model, const uint32_t *dword, void *data, size_t bytes,
		    bool to_host);
void model_copy_store(struct model_store *store, bool to_medium);
uint16_t model_execute_io(struct nvme_model *model, const uint32_t *dword);
void model_execute_admin(struct nvme_model *model, const uint32_t *dword);

static inline uint64_t model_qword(const uint32_t *dword)
{
	return (uint64_t)dword[1] << 32 | dword[0];
}
