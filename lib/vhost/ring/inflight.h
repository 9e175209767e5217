/*
 * In-flight records: which requests were taken from a ring and not yet returned. The front end
 * keeps them for the next daemon, so their layout, the protocol's own, must never change. It can
 * also write them, so nothing read from them is trusted.
 */
#pragma once

#include "vhost/protocol.h"

/* A new request's note is 0. This one is for a request of version 1, which kept no notes. */
#define INFLIGHT_NOTE_UNKNOWN UINT16_MAX

struct inflight_entry {
	union {
		struct {
			uint8_t in_flight;
			uint8_t unused;
			/* Since version 2, in the protocol's padding: how far the device got. */
			uint16_t note;
		};
		uint32_t progress; /* so that one store clears both */
	};
	uint16_t padding;
	uint16_t next; /* in the last batch */
	uint64_t order;
};

struct inflight_queue {
	uint64_t features;
	uint16_t version; /* 0 until it is first used */
	uint16_t size;
	uint16_t last_batch_head;
	uint16_t used_index;
	struct inflight_entry entries[];
};

/* Volatile keeps the stores in order, which is enough: only a later process reads them. */
typedef volatile struct inflight_queue inflight_t;

static inline size_t inflight_queue_bytes(unsigned size)
{
	return roundup(sizeof(struct inflight_queue) + size * sizeof(struct inflight_entry),
		       CACHE_LINE);
}

/* A sealed file for GET_INFLIGHT_FD, or -errno. Fills in the area's place. */
int inflight_create_file(struct vhost_inflight_area *area, struct error *error);

/*
 * Brings the records in line with the used ring, and lists the heads that are still to be served,
 * oldest first. Returns how many, or -errno.
 */
int inflight_recover(inflight_t *records, unsigned ring_size, uint16_t used_index, uint16_t *heads,
		     struct error *error);

static inline void inflight_begin(inflight_t *records, uint16_t head, uint64_t order)
{
	records->entries[head].order = order;
	records->entries[head].in_flight = 1;
}

/* For each head of a batch, before the used index shows it. */
static inline void inflight_stage(inflight_t *records, uint16_t head)
{
	records->entries[head].next = records->last_batch_head;
	records->last_batch_head = head;
}

/* For each head, after that; and then, last of all, set `used_index`. */
static inline void inflight_end(inflight_t *records, uint16_t head)
{
	records->entries[head].progress = 0;
}
