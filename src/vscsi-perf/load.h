/* The VMs, and the streams of requests on their queues. */
#pragma once

#include "options.h"
#include "stats.h"

/* A disk is used in units of the request size. */
struct disk {
	struct frontend_disk geometry;
	uint64_t units;
	uint32_t unit_blocks;
	uint64_t stamp_base;   /* differs between disks and between runs */
	uint32_t *generations; /* of each unit's last write, when verifying; 0 if unknown */
};

/* The units first, first + stride and so on, of each disk in turn. */
struct walk {
	uint64_t first, stride;
	uint64_t next;
	unsigned disk;
};

struct slot {
	alignas(CACHE_LINE) uint64_t start_ns;
	bool in_flight;
	struct frontend_request request;
	struct disk *disk;
	uint64_t unit;
	uint32_t generation; /* counts its writes */
	struct walk own;     /* units that no other slot has, so that their content is known */
};

enum phase {
	PHASE_PREFILL,
	PHASE_WARMUP,
	PHASE_MEASURE,
	PHASE_DRAIN,
	PHASE_ABORT,
};

struct stream {
	/* The worker's. */
	alignas(CACHE_LINE) struct frontend_queue *queue;
	struct vm *vm;
	struct slot **slot_by_head;
	struct slot **reaped;
	struct slot **parked; /* not in flight */
	unsigned parked_count;
	unsigned batch, unpublished;
	unsigned most_reaped; /* in one poll */
	enum phase phase;
	bool free_running; /* each completion is followed by a request at once */
	bool has_payload;  /* data or tuples must be made for each write */
	uint64_t random;
	uint32_t op_limits[FRONTEND_OP_COUNT]; /* cumulative shares */
	uint64_t position; /* of a sequential load, which takes a unit of each disk in turn */
	uint64_t interval_ns, due_ns; /* of the rate cap */
	uint64_t measure_start_ns;
	struct slot *slots;
	struct stats *stats; /* of this phase */
	struct stats *measured, *unmeasured;
	counter_t submitted, completed;

	/* The supervisor's. */
	alignas(CACHE_LINE) uint64_t seen_completed;
	uint64_t seen_moving_ns;
};

struct vm {
	const char *socket_path;
	const struct job *job;
	struct frontend *frontend;
	struct disk *disks;
	struct stream *streams;
	unsigned stream_count;
	unsigned reconnects;
};

/* vm.c */
int vm_open(struct vm *vm, uint64_t seed, struct error *error);
void vm_close(struct vm *vm);
int vm_blame(const struct vm *vm, const struct error *cause, struct error *error);

/* stream.c */
enum stream_result {
	STREAM_IDLE,
	STREAM_WORKED,
	STREAM_FAILED,
};

void stream_init(struct stream *stream, struct vm *vm, unsigned index, uint64_t seed);
void stream_free(struct stream *stream);
void stream_enter(struct stream *stream, enum phase phase);

/* If it worked, `*now_ns` is when it began to. */
enum stream_result stream_poll(struct stream *stream, uint64_t *now_ns, struct error *error);
bool stream_is_finished(const struct stream *stream);
uint64_t stream_due_ns(const struct stream *stream); /* when it next submits unprompted, if ever */

/* payload.c */
void payload_init(struct slot *slot, const struct job *job);
void payload_prepare(struct slot *slot, bool stamped);
/* Notes what a completed request did to its unit, or checks what it read. */
int payload_verify(struct slot *slot, const struct job *job, struct stats *stats,
		   struct error *error);

/* SplitMix64's output function. */
static inline uint64_t scramble(uint64_t value)
{
	value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
	value = (value ^ value >> 27) * 0x94d049bb133111eb;
	return value ^ value >> 31;
}

#define GOLDEN_STEP 0x9e3779b97f4a7c15
